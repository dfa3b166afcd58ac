//! What an end reads from each completion: the CQ's format, and the source of its timestamps.

use std::sync::Arc;

use crate::clock::NicCounter;
use crate::error::{Error, Result};
use crate::plan::{Direction, Plan, Timestamps, WcField};
use crate::rdma::{CqFormat, CqeFields, Pd};
use crate::trace::HostInfo;
use crate::trace::JournalLayout;

/// A counter that wraps faster than this could wrap while a completion waits to be polled.
const MIN_PERIOD_NS: f64 = 10e6;

#[derive(Clone)]
pub struct Capture {
    pub format: CqFormat,
    pub tx_read: CqeFields,
    pub rx_read: CqeFields,
    pub tx_layout: JournalLayout,
    pub rx_layout: JournalLayout,
    pub counter: Option<NicCounter>,
    /// Never `auto`. The stamps themselves are examined after the run, which can still overrule this.
    pub source: Timestamps,
    pub reason: String,
}

/// What must be read to have a field.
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

/// Whether a field of a successful completion means anything. Drivers leave the others as they find them.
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

/// What the loop needs of every receive.
fn needed_to_receive(plan: &Plan) -> CqeFields {
    let when = |needed: bool, fields| if needed { fields } else { CqeFields::NONE };
    CqeFields::BYTE_LEN
        | when(plan.srq, CqeFields::QP_NUM)
        | when(plan.has_immediate(), CqeFields::IMM | CqeFields::FLAGS)
        | when(
            plan.op.is_tagged(),
            CqeFields::TM_INFO | CqeFields::OPCODE | CqeFields::FLAGS,
        )
}

impl Capture {
    /// Decides by trying the device. `also` are fields that the caller must have in every receive.
    pub fn choose(pd: &Arc<Pd>, plan: &Plan, also: CqeFields) -> Result<Self> {
        let needed = needed_to_receive(plan) | also;
        let (name, mut format) = (
            pd.device().name(),
            pd.extended_format(needed).unwrap_or(CqFormat::PLAIN),
        );
        if !format.fields.contains(needed) {
            return Err(
                Error::unsupported(format!("{name}'s completions have no tags"))
                    .help("use --op send"),
            );
        }
        let (mut stamps, mut counter) = (CqeFields::NONE, None);
        let (source, reason) = match plan.timestamps {
            asked @ (Timestamps::Host | Timestamps::Off) => (asked, "asked for".to_owned()),
            asked => match stamped_format(pd, format, asked == Timestamps::Wallclock) {
                Ok(stamped) => {
                    (format, stamps, counter) = (stamped.0, stamped.1, Some(stamped.2));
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

        // One at a time, since a device can refuse a field only in some company: mlx4, SLID with timestamps.
        for &field in plan
            .wc_fields
            .iter()
            .filter(|&&field| is_valid(field, Direction::Rx, plan))
        {
            if format.extended && !format.fields.contains(fields_for(field)) {
                format = pd
                    .extended_format(format.fields | fields_for(field))
                    .unwrap_or(format);
            }
        }
        let layout = |direction| {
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
        let (tx_layout, rx_layout) = (layout(Direction::Tx), layout(Direction::Rx));
        let (tx_read, rx_read) = (read(&tx_layout), read(&rx_layout) | needed);
        Ok(Self {
            format,
            tx_read,
            rx_read,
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

/// `format` with timestamps added, the fields that those are, and their counter; or what the device lacks.
fn stamped_format(
    pd: &Arc<Pd>,
    format: CqFormat,
    wallclock: bool,
) -> Result<(CqFormat, CqeFields, NicCounter), &'static str> {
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
    // With both flags the counter can check the wall clock. mlx5's real-time mode takes only the one.
    let choices: &[CqeFields] = if wallclock {
        &[
            CqeFields::TIMESTAMP | CqeFields::WALLCLOCK,
            CqeFields::WALLCLOCK,
        ]
    } else {
        &[CqeFields::TIMESTAMP]
    };
    let accepted = choices
        .iter()
        .find_map(|&stamps| Some((pd.extended_format(format.fields | stamps)?, stamps, counter)));
    accepted.ok_or(if wallclock {
        "refuses wall-clock timestamps"
    } else {
        "refuses free-running completion timestamps"
    })
}
