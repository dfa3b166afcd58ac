//! What an end's connections share, once the first of them has found its device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::CompatConnection;
use super::{CompatPlan, Tool, VendorLines};
use crate::clock::{Anchor, NicFit};
use crate::engine::{Capture, ClockLog};
use crate::error::{Error, Result};
use crate::os::MemoryCgroup;
use crate::peer::describe;
use crate::plan::DeviceCaps;
use crate::plan::{Direction, GRH_BYTES, Side, Timestamps};
use crate::rdma::{Access, CmId, Counters, CqeFields, Device, MemoryRegion, Pd};
use crate::trace::{HostInfo, Journal, MAX_IN_MEMORY, RecordStore, Trace, WarningKind};
use crate::units::format_size;

const CLOCK_SAMPLES: Duration = Duration::from_millis(100);

pub struct CompatContext {
    pub pd: Arc<Pd>,
    pub capture: Capture,
    pub payload: Arc<MemoryRegion>,
    /// For each connection: one more than the count where it fits, to catch an end that sends too many.
    pub receives: u32,
    pub receive_bytes: u32,
    end: HostInfo,
    store: RecordStore,
    clocks: ClockLog,
    sampled: Instant,
    started_unix_ns: i64,
    counters: Counters,
}

/// Refuses what the device cannot do, in terms of these tools' flags, and gives the most requests in a queue.
fn check_device(test: &CompatPlan, device: &DeviceCaps) -> Result<u32> {
    let (name, most) = (&device.name, device.max_qp_wr.min(device.max_cqe));
    if test.tool == Tool::Udaddy && !device.ud {
        return Err(Error::unsupported(format!("{name} has no UD transport"))
            .help("use `cqtrace ucmatose`"));
    }
    if test.count() > most.into() {
        return Err(Error::unsupported(format!(
            "-C {} is beyond {name}: {} queues every message at once, and a queue holds {most}",
            test.count(),
            test.tool.name()
        ))
        .help(format!(
            "use -C {most} or less, or `cqtrace run`, which has no such limit"
        )));
    }
    test.plan.check_device(device).map(|()| most)
}

impl CompatContext {
    /// Also starts the trace's timeline, since a message can arrive as soon as anything is connected.
    pub fn new(test: &CompatPlan, id: &Arc<CmId>, anchor: Anchor) -> Result<Self> {
        let (plan, device) = (&test.plan, Device::of(id)?);
        let (pd, mut end) = (Pd::new(&device)?, describe(&device, id)?);
        let max_receives = check_device(test, &pd.abilities(end.port)?)?;

        // On InfiniBand a reply is addressed from the completion alone.
        let needs_path =
            test.tool == Tool::Udaddy && test.side() == Side::Server && end.link == "InfiniBand";
        let path = if needs_path {
            CqeFields::SLID | CqeFields::SL | CqeFields::DLID_PATH_BITS
        } else {
            CqeFields::NONE
        };
        let capture = Capture::choose(&pd, plan, path)?;
        (end.extended_cq, end.timestamp_source) = (capture.format.extended, Some(capture.source));
        end.timestamp_reason.clone_from(&capture.reason);

        let words = |direction| journal_words(test, &capture, direction);
        let records =
            8 * (words(Direction::Tx) + words(Direction::Rx)) * u64::from(plan.connections);
        if records > MAX_IN_MEMORY {
            return Err(Error::unsupported(format!(
                "the records would take {} of memory",
                format_size(records)
            ))
            .help("lower -c or -C, or use `cqtrace run`, which spools its records"));
        }
        if let Some(cgroup) = MemoryCgroup::tightest() {
            let receive_buffers =
                u64::from(plan.connections) * u64::from(plan.size.max(GRH_BYTES + end.mtu));
            cgroup.check(records + u64::from(plan.size) + receive_buffers)?;
        }
        let payload = MemoryRegion::new(&pd, plan.size.into(), Access::Nothing)?;
        let counters = device.counters(end.port);
        let mut clocks = ClockLog::new(anchor, plan, &device, &capture);
        let (_, started_unix_ns) = clocks.start();
        Ok(Self {
            pd,
            capture,
            payload,
            receives: (test.count() as u32 + 1).min(max_receives),
            // Room for any datagram, so that one of the wrong size can be named and not just lost.
            receive_bytes: if test.tool == Tool::Udaddy {
                GRH_BYTES + end.mtu
            } else {
                plan.size
            },
            end,
            store: RecordStore::in_memory(),
            clocks,
            sampled: Instant::now(),
            started_unix_ns,
            counters,
        })
    }

    pub fn journal(&mut self, test: &CompatPlan, direction: Direction) -> Result<Journal> {
        let writer = self.store.writer(
            journal_words(test, &self.capture, direction),
            &mut || Ok(()),
        )?;
        Ok(Journal::new(
            writer,
            self.capture.layout(direction).clone(),
            None,
        ))
    }

    pub fn sample_clocks_if_due(&mut self) {
        if self.sampled.elapsed() >= CLOCK_SAMPLES {
            self.sampled = Instant::now();
            self.clocks.sample();
        }
    }

    /// Puts all that was measured into the trace. Also gives the vendor's lines, if the NIC's clock allows them.
    pub fn conclude(
        self,
        side: Side,
        connections: Vec<CompatConnection>,
        trace: &mut Trace,
    ) -> Option<VendorLines> {
        let Self {
            pd,
            capture,
            mut end,
            store,
            clocks,
            started_unix_ns,
            counters,
            ..
        } = self;
        let polls = connections.iter().map(CompatConnection::busy_polls).sum();
        let streams = connections
            .into_iter()
            .flat_map(CompatConnection::into_streams)
            .collect();
        let (recording, _) = clocks.into_recording(side, 1, &capture, store, streams);
        end.counters = pd.device().counters(end.port).risen_since(&counters);

        let concerns = [
            end.software.then(|| WarningKind::SoftwareDevice {
                devices: end.device.clone(),
            }),
            (polls > 0).then_some(WarningKind::BusyPolls { side, polls }),
        ];
        concerns
            .iter()
            .flatten()
            .for_each(|concern| trace.warn(concern));
        (*trace.facts.end_mut(side), trace.facts.started_unix_ns) = (Some(end), started_unix_ns);

        let manifest = &recording.manifest;
        let fit = capture
            .counter
            .and_then(|nic| NicFit::new(nic, manifest.nic_readings.as_slice(), &manifest.scale));
        let lines = fit.map(|fit| VendorLines::new(fit, manifest.scale.ns(manifest.started)));
        trace.join(recording, None);
        // Joining examines the stamps, and may have rejected them.
        lines.filter(|_| {
            trace.facts.end(side).and_then(|end| end.timestamp_source) == Some(Timestamps::Nic)
        })
    }
}

fn journal_words(test: &CompatPlan, capture: &Capture, direction: Direction) -> u64 {
    capture
        .layout(direction)
        .journal_words(&test.plan, test.side(), direction, test.count())
}
