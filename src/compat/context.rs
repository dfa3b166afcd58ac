//! What an end's connections share, once the first of them has found its device.

use std::sync::Arc;

use super::connection::CompatConnection;
use super::{CompatPlan, Tool, VendorLines};
use crate::clock::{Anchor, NicFit, TickSpan};
use crate::connect::{MadeConnection, describe};
use crate::engine::{Capture, Journal, LoopRecords, Recorder};
use crate::error::{Error, Result};
use crate::os::MemoryCgroup;
use crate::plan::{DeviceCaps, Direction, GRH_BYTES, LinkLayer, Side, Timestamps};
use crate::rdma::{Access, CmId, CqeFields, Device, MemoryRegion, Pd};
use crate::trace::{HostInfo, MAX_IN_MEMORY, PollingCost, RecordStore, Trace, WarningKind};
use crate::units::format_size;

pub struct CompatContext {
    pub pd: Arc<Pd>,
    pub capture: Capture,
    pub payload: Arc<MemoryRegion>,
    /// Receives to post on each connection: one more than the count where that fits, to detect an
    /// end that sends too many messages.
    pub receives: u32,
    pub receive_bytes: u32,
    end: HostInfo,
    store: RecordStore,
    recorder: Recorder,
    polling: Option<PollingCost>,
}

/// Refuses what the device cannot do, naming these tools' flags. Returns the most WRs that a queue
/// can hold.
fn check_device(config: &CompatPlan, pd: &Arc<Pd>, device: &DeviceCaps) -> Result<u32> {
    let name = &device.name;
    let max_wrs = device.max_qp_wr.min(device.max_cqe);
    if config.tool == Tool::Udaddy && !device.ud {
        return Err(Error::unsupported(format!("{name} has no UD transport"))
            .help("use `cqtrace ucmatose`"));
    }
    let sends = config.count().min(max_wrs.into()) as u32;
    let max_sends = pd
        .probe_send_queues(config.plan.transport.into())?
        .max_sends(sends, 0);
    if config.count() > max_sends.into() {
        return Err(Error::unsupported(format!(
            "-C {} is beyond {name}'s limit of {max_sends} WRs in a queue, \
             and {} posts every message at once",
            config.count(),
            config.tool.name()
        ))
        .help(format!(
            "use -C {max_sends} or less, or `cqtrace run`, which has no such limit"
        )));
    }
    config.plan.check_device(device)?;
    Ok(max_wrs)
}

impl CompatContext {
    /// Also starts the trace's timeline, since a message can arrive as soon as anything is connected.
    pub fn new(config: &CompatPlan, id: &Arc<CmId>, anchor: Anchor) -> Result<Self> {
        let plan = &config.plan;
        let device = Device::of(id)?;
        let pd = Pd::new(&device)?;
        let mut end = describe(&device, id)?;
        let max_receives = check_device(config, &pd, &pd.caps(end.port)?)?;

        // On InfiniBand a reply is addressed from the completion alone.
        let needs_path = config.tool == Tool::Udaddy
            && config.side() == Side::Server
            && end.link_layer() == Some(LinkLayer::InfiniBand);
        let path = if needs_path {
            CqeFields::SLID | CqeFields::SL | CqeFields::DLID_PATH_BITS
        } else {
            CqeFields::empty()
        };
        let capture = Capture::choose(&pd, plan, path)?;
        capture.describe_in(&mut end);

        let words = |direction| journal_words(config, &capture, direction);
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
        let payload = MemoryRegion::new(&pd, plan.size.into(), Access::LocalOnly)?;
        end.relaxed_ordering = Some(pd.has_relaxed_ordering());
        let recorder = Recorder::start(plan, config.side(), &capture, &device, end.port, anchor);
        Ok(Self {
            pd,
            capture,
            payload,
            receives: (config.count() as u32 + 1).min(max_receives),
            // A UD receive has room for any datagram, so that one of the wrong size is reported and
            // not dropped.
            receive_bytes: if config.tool == Tool::Udaddy {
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

    pub fn journal(&mut self, config: &CompatPlan, direction: Direction) -> Result<Journal> {
        let words = journal_words(config, &self.capture, direction);
        // Only a ring asks which connection a journal is of, and this store has none.
        let writer = self.store.writer((0, direction), words, &mut || Ok(()))?;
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

    /// Records the thread's CPU usage during the transfer, and its longest gap between polls.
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
            pd,
            capture,
            mut end,
            store,
            recorder,
            polling,
            ..
        } = self;
        trace.info.started_unix_ns = recorder.started_unix.get();
        let was_made =
            |connection: &&CompatConnection| connection.is_up || connection.peer_has_left;
        if let Some(first) = connections.first().filter(was_made) {
            let first = MadeConnection {
                id: first.id(),
                qp: first.qp(),
                is_dialled: side == Side::Client,
            };
            for warning in first.describe_in(&mut end, pd.device(), &trace.info.plan) {
                trace.warn(&warning);
            }
        }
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
                logs: Vec::new(),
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
        *trace.info.end_mut(side) = Some(end);

        let manifest = &recording.manifest;
        let fit = capture
            .counter
            .and_then(|nic| NicFit::new(nic, manifest.nic_readings.as_slice(), &manifest.scale));
        let lines = fit.map(|fit| VendorLines::new(fit, manifest.scale.ns(manifest.started)));
        trace.join(recording, None);
        // `join` validates the NIC's timestamps, and may have rejected them.
        let source = trace.info.end(side).and_then(|end| end.timestamp_source);
        if source == Some(Timestamps::Nic) {
            lines
        } else {
            None
        }
    }
}

fn journal_words(config: &CompatPlan, capture: &Capture, direction: Direction) -> u64 {
    capture
        .layout(direction)
        .journal_words(&config.plan, config.side(), direction, config.count())
}
