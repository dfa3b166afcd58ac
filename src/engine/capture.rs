//! What an end reads from each CQE: the CQ's format, and the source of its timestamps.

use std::sync::Arc;

use crate::clock::NicCounter;
use crate::error::{Error, Result};
use crate::plan::{Direction, Plan, Timestamps, WcField};
use crate::rdma::{CqFormat, CqeFields, Pd};
use crate::trace::{HostInfo, JournalLayout};

/// The shortest wrap period accepted of a NIC's counter. A faster one could wrap while a CQE waits
/// to be polled.
const MIN_PERIOD_NS: f64 = 10e6;

#[derive(Clone)]
pub struct Capture {
    pub format: CqFormat,
    pub tx_read: CqeFields,
    pub rx_read: CqeFields,
    pub tx_layout: JournalLayout,
    pub rx_layout: JournalLayout,
    pub counter: Option<NicCounter>,
    /// The chosen source, which is never `auto`. The timestamps are checked after the run, and may
    /// still be rejected then.
    pub source: Timestamps,
    /// Why that source was chosen, for the summary.
    pub reason: String,
}

/// The CQE fields that must be read to report `field`.
fn fields_for(field: WcField) -> CqeFields {
    match field {
        WcField::Opcode => CqeFields::OPCODE,
        WcField::Flags => CqeFields::FLAGS,
        WcField::Imm => CqeFields::IMM | CqeFields::FLAGS,
        WcField::QpNum => CqeFields::QP_NUM,
        WcField::SrcQp => CqeFields::SRC_QP,
        WcField::Slid => CqeFields::SLID,
        WcField::Sl => CqeFields::SL,
        WcField::DlidPathBits => CqeFields::DLID_PATH_BITS,
        WcField::PkeyIndex => CqeFields::PKEY_INDEX,
        WcField::Cvlan => CqeFields::CVLAN,
        WcField::FlowTag => CqeFields::FLOW_TAG,
        WcField::Tag => CqeFields::TM_INFO,
        WcField::VendorErr => CqeFields::NONE,
    }
}

/// Whether `field` is defined in a successful CQE. Drivers leave stale data in the other fields.
fn is_valid(field: WcField, direction: Direction, plan: &Plan) -> bool {
    let is_rx = direction == Direction::Rx;
    match field {
        WcField::Opcode | WcField::Flags | WcField::QpNum => true,
        WcField::Slid | WcField::Sl | WcField::DlidPathBits | WcField::Cvlan | WcField::FlowTag => {
            is_rx
        }
        WcField::SrcQp | WcField::PkeyIndex => is_rx && plan.transport.is_datagram(),
        WcField::Imm => is_rx && plan.has_immediate(),
        WcField::Tag => is_rx && plan.op.is_tagged(),
        WcField::VendorErr => false,
    }
}

/// The fields that the loop needs in every receive CQE.
fn needed_to_receive(plan: &Plan) -> CqeFields {
    let mut fields = CqeFields::BYTE_LEN;
    if plan.srq {
        fields |= CqeFields::QP_NUM;
    }
    if plan.has_immediate() {
        fields |= CqeFields::IMM | CqeFields::FLAGS;
    }
    if plan.op.is_tagged() {
        fields |= CqeFields::TM_INFO | CqeFields::OPCODE | CqeFields::FLAGS;
    }
    fields
}

impl Capture {
    /// Chooses by trying CQ formats on the device. `also` are further fields that the caller needs
    /// in every receive CQE.
    pub fn choose(pd: &Arc<Pd>, plan: &Plan, also: CqeFields) -> Result<Self> {
        let needed = needed_to_receive(plan) | also;
        let name = pd.device().name();
        let mut format = pd.extended_format(needed).unwrap_or(CqFormat::PLAIN);
        if !format.fields.contains(needed) {
            return Err(
                Error::unsupported(format!("{name}'s completions have no tags"))
                    .help("use --op send"),
            );
        }
        let mut stamps = CqeFields::NONE;
        let mut counter = None;
        let (source, reason) = match plan.timestamps {
            asked @ (Timestamps::Host | Timestamps::Off) => (asked, "asked for".to_owned()),
            asked => match stamped_format(pd, format, asked == Timestamps::Wallclock) {
                Ok(stamped) => {
                    format = stamped.format;
                    stamps = stamped.stamps;
                    counter = Some(stamped.counter);
                    match asked {
                        Timestamps::Auto => (
                            Timestamps::Nic,
                            "the device stamps its completions".to_owned(),
                        ),
                        _ => (asked, "asked for".to_owned()),
                    }
                }
                Err(lack) if asked == Timestamps::Auto => {
                    (Timestamps::Host, format!("the device {lack}"))
                }
                Err(lack) => {
                    return Err(Error::unsupported(format!(
                        "--timestamps {asked} cannot work: {name} {lack}"
                    ))
                    .help("use --timestamps host, or auto to let each end choose"));
                }
            },
        };

        // Fields are added one at a time, since a device may refuse only certain combinations. For
        // example, mlx4 refuses SLID together with timestamps.
        for &field in &plan.wc_fields {
            let is_missing = !format.fields.contains(fields_for(field));
            if format.extended && is_missing && is_valid(field, Direction::Rx, plan) {
                format = pd
                    .extended_format(format.fields | fields_for(field))
                    .unwrap_or(format);
            }
        }
        let layout = |direction| {
            if direction == Direction::Rx && plan.polls_memory() {
                return JournalLayout::default();
            }
            let is_offered = |&field: &WcField| {
                is_valid(field, direction, plan) && format.fields.contains(fields_for(field))
            };
            JournalLayout {
                ticks: stamps.contains(CqeFields::TIMESTAMP),
                wallclock: stamps.contains(CqeFields::WALLCLOCK),
                matched: direction == Direction::Rx && plan.op.is_tagged(),
                fields: plan.wc_fields.iter().copied().filter(is_offered).collect(),
            }
        };
        let read = |layout: &JournalLayout| {
            layout
                .fields
                .iter()
                .fold(stamps, |read, &field| read | fields_for(field))
        };
        let tx_layout = layout(Direction::Tx);
        let rx_layout = layout(Direction::Rx);
        Ok(Self {
            format,
            tx_read: read(&tx_layout),
            rx_read: read(&rx_layout) | needed,
            tx_layout,
            rx_layout,
            counter,
            source,
            reason,
        })
    }

    /// Records the choice in the summary.
    pub fn describe_in(&self, host: &mut HostInfo) {
        host.extended_cq = self.format.extended;
        host.timestamp_source = Some(self.source);
        host.timestamp_reason.clone_from(&self.reason);
    }

    pub fn layout(&self, direction: Direction) -> &JournalLayout {
        match direction {
            Direction::Tx => &self.tx_layout,
            Direction::Rx => &self.rx_layout,
        }
    }
}

/// A CQ format with completion timestamps.
struct StampedFormat {
    format: CqFormat,
    /// The timestamp fields among those of `format`.
    stamps: CqeFields,
    counter: NicCounter,
}

/// Adds timestamps to `format`. The error says what the device lacks, worded to follow the device's
/// name.
fn stamped_format(
    pd: &Arc<Pd>,
    format: CqFormat,
    wallclock: bool,
) -> Result<StampedFormat, &'static str> {
    let counter = NicCounter {
        mask: pd.device().timestamp_mask(),
        khz: pd.device().clock_khz(),
    };
    if !format.extended {
        return Err("has no extended CQs, and so no completion timestamps");
    }
    if counter.mask == 0 {
        return Err("has no completion timestamps");
    }
    // irdma advertises a mask and accepts the flags, then returns a round-trip time.
    if counter.khz == 0 || counter.period_ns() < MIN_PERIOD_NS {
        return Err("has no clock behind its completion timestamps");
    }
    // With both flags, the free-running counter can check the wall clock. mlx5 in real-time mode
    // accepts only the wall-clock flag.
    let choices: &[CqeFields] = if wallclock {
        &[
            CqeFields::TIMESTAMP | CqeFields::WALLCLOCK,
            CqeFields::WALLCLOCK,
        ]
    } else {
        &[CqeFields::TIMESTAMP]
    };
    for &stamps in choices {
        if let Some(format) = pd.extended_format(format.fields | stamps) {
            return Ok(StampedFormat {
                format,
                stamps,
                counter,
            });
        }
    }
    Err(if wallclock {
        "refuses wall-clock timestamps"
    } else {
        "refuses free-running completion timestamps"
    })
}
