//! What an end's connections share, once the first of them has found its device.

use std::sync::Arc;

use super::connection::CompatConnection;
use super::{CompatPlan, Tool, VendorLines};
use crate::clock::{Anchor, NicFit, TickSpan};
use crate::connect::describe;
use crate::engine::Journal;
use crate::engine::{Capture, LoopRecords, Recorder};
use crate::error::{Error, Result};
use crate::os::MemoryCgroup;
use crate::plan::DeviceCaps;
use crate::plan::{Direction, GRH_BYTES, LinkLayer, Side, Timestamps};
use crate::rdma::{Access, CmId, CqeFields, Device, MemoryRegion, Pd};
use crate::trace::{HostInfo, MAX_IN_MEMORY, PollingCost, RecordStore, Trace, WarningKind};
use crate::units::format_size;

pub struct CompatContext {
    pub pd: Arc<Pd>,
    pub capture: Capture,
    pub payload: Arc<MemoryRegion>,
    /// For each connection: one more than the count where it fits, to catch an end that sends too many.
    pub receives: u32,
    pub receive_bytes: u32,
    end: HostInfo,
    store: RecordStore,
    recorder: Recorder,
    polling: Option<PollingCost>,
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
        let max_receives = check_device(test, &pd.caps(end.port)?)?;

        // On InfiniBand a reply is addressed from the completion alone.
        let needs_path = test.tool == Tool::Udaddy
            && test.side() == Side::Server
            && end.link_layer() == Some(LinkLayer::InfiniBand);
        let path = if needs_path {
            CqeFields::SLID | CqeFields::SL | CqeFields::DLID_PATH_BITS
        } else {
            CqeFields::empty()
        };
        let capture = Capture::choose(&pd, plan, path)?;
        capture.describe_in(&mut end);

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
        let recorder = Recorder::start(plan, test.side(), &capture, &device, end.port, anchor);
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
            recorder,
            polling: None,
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
        if self.recorder.is_sample_due() {
            self.recorder.sample_clocks();
        }
    }

    /// `usage` is the thread's while it moved the messages.
    pub fn set_polling_cost(&mut self, usage: PollingCost, longest_gap: TickSpan) {
        let longest_poll_gap_ns = self.recorder.first_scale.span_ns(longest_gap);
        self.polling = Some(PollingCost {
            longest_poll_gap_ns,
            ..usage
        });
    }

    /// Puts all that was measured into the trace. Also gives the vendor's lines, if the NIC's clock allows them.
    pub fn conclude(
        self,
        side: Side,
        connections: Vec<CompatConnection>,
        trace: &mut Trace,
    ) -> Option<VendorLines> {
        let Self {
            capture,
            mut end,
            store,
            recorder,
            polling,
            ..
        } = self;
        trace.facts.started_unix_ns = recorder.started_unix.get();
        let busy_polls = connections.iter().map(CompatConnection::busy_polls).sum();
        let streams = connections
            .into_iter()
            .flat_map(CompatConnection::into_streams)
            .collect();
        let (recording, warnings) = recorder.finish(
            store,
            LoopRecords {
                streams,
                polling,
                busy_polls,
            },
            &mut end,
        );
        if end.software {
            trace.warn(&WarningKind::SoftwareDevice {
                devices: end.device.clone(),
            });
        }
        for warning in &warnings {
            trace.warn(warning);
        }
        *trace.facts.end_mut(side) = Some(end);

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
