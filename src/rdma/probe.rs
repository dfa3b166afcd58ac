//! Finds out what a device can do by trying it: attributes leave much out, and some mislead.

use std::sync::Arc;

use super::{Cq, CqFormat, CqSettings, CqeFields, Device, Pd, Xrcd};
use super::{CqFlag, Qp, QpOwner, QpSettings, QpType};
use crate::error::Result;
use crate::plan::DeviceCaps;
use crate::sys;

impl Pd {
    /// Creates a QP with room for one WR, and destroys it.
    fn try_qp(self: &Arc<Self>, cq: &Cq, qp_type: QpType, inline: u32) -> Result<()> {
        let settings = QpSettings {
            send_cq: cq,
            receive_cq: cq,
            sends: 1,
            receives: 1,
            inline,
            srq: None,
        };
        Qp::new(QpOwner::Verbs(qp_type), self, &settings).map(drop)
    }

    pub fn caps(self: &Arc<Self>, port: u8) -> Result<DeviceCaps> {
        let device = self.device();
        let (limits, tags, port) = (
            &device.attributes.orig_attr,
            &device.attributes.tm_caps,
            device.port(port)?,
        );
        let cq = Cq::new(device, &CqSettings::small(CqFormat::PLAIN))?;
        // If even this fails, a refusal below would say nothing about the device.
        self.try_qp(&cq, QpType::Rc, 0)?;
        let sizes: Vec<u32> = (1..=DeviceCaps::MAX_INLINE).collect();
        let whole = |limit: i32| limit.max(0) as u32;
        Ok(DeviceCaps {
            name: device.name(),
            iwarp: device.is_iwarp(),
            mtu: port.mtu,
            max_message: port.max_message,
            max_qp: whole(limits.max_qp),
            max_qp_wr: whole(limits.max_qp_wr),
            max_cqe: whole(limits.max_cqe),
            max_srq_wr: if limits.max_srq > 0 {
                whole(limits.max_srq_wr)
            } else {
                0
            },
            max_inline: sizes.partition_point(|&size| self.try_qp(&cq, QpType::Rc, size).is_ok())
                as u32,
            max_outstanding_reads: device.max_outstanding_reads(),
            // Every tag has its list operation outstanding at first, and a sync needs one more.
            max_tags: tags.max_num_tags.min(tags.max_ops.saturating_sub(1)),
            comp_vectors: device.comp_vectors(),
            ud: !device.is_iwarp() && self.try_qp(&cq, QpType::Ud, 0).is_ok(),
            xrc: Xrcd::open(device).is_ok(),
            atomics: limits.atomic_cap != sys::IBV_ATOMIC_NONE,
            // Only posting would tell, and iWARP's base protocol has neither.
            send_immediate: !device.is_iwarp(),
            write_immediate: !device.is_iwarp(),
        })
    }

    /// Whether a queue pair can complete on CQs of this format. A firmware that lacks a timestamp
    /// format accepts the CQ and refuses only the queue pair.
    pub fn accepts(self: &Arc<Self>, format: CqFormat) -> bool {
        Cq::new(self.device(), &CqSettings::small(format))
            .and_then(|cq| self.try_qp(&cq, QpType::Rc, 0))
            .is_ok()
    }

    /// An extended format with exactly these fields, without its lock where the device allows.
    pub fn extended_format(self: &Arc<Self>, fields: CqeFields) -> Option<CqFormat> {
        [true, false]
            .into_iter()
            .map(|single_threaded| CqFormat::extended(fields, single_threaded))
            .find(|&format| self.accepts(format))
    }
}

impl Device {
    /// Whether extended CQs can be created with this flag.
    pub fn accepts_cq_flag(self: &Arc<Self>, flag: CqFlag) -> bool {
        let format = CqFormat {
            creation_flags: flag as u32,
            ..CqFormat::extended(CqeFields::NONE, false)
        };
        Cq::new(self, &CqSettings::small(format)).is_ok()
    }
}
