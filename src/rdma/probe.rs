//! Finds a device's capabilities by trying them, since its attributes omit some and misreport
//! others.

use std::sync::Arc;

use super::{
    Cq, CqFlag, CqFormat, CqSettings, CqeFields, Device, Pd, Qp, QpOwner, QpSettings, QpType, Xrcd,
};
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
        let limits = &device.attributes.orig_attr;
        let tags = &device.attributes.tm_caps;
        let port = device.port(port)?;
        let cq = Cq::new(device, &CqSettings::small(CqFormat::PLAIN))?;
        // If a minimal QP cannot be created, the failures below would say nothing about the
        // device's capabilities.
        self.try_qp(&cq, QpType::Rc, 0)?;
        let sizes: Vec<u32> = (1..=DeviceCaps::MAX_INLINE).collect();
        let unsigned = |limit: i32| limit.max(0) as u32;
        Ok(DeviceCaps {
            name: device.name(),
            iwarp: device.is_iwarp(),
            mtu: port.mtu,
            max_message: port.max_message,
            max_qp: unsigned(limits.max_qp),
            max_qp_wr: unsigned(limits.max_qp_wr),
            max_cqe: unsigned(limits.max_cqe),
            max_srq_wr: if limits.max_srq > 0 {
                unsigned(limits.max_srq_wr)
            } else {
                0
            },
            max_inline: sizes.partition_point(|&size| self.try_qp(&cq, QpType::Rc, size).is_ok())
                as u32,
            max_outstanding_reads: device.max_outstanding_reads(),
            // At the start every tag has an add operation outstanding, and a sync needs one more.
            max_tags: tags.max_num_tags.min(tags.max_ops.saturating_sub(1)),
            comp_vectors: device.comp_vectors(),
            ud: !device.is_iwarp() && self.try_qp(&cq, QpType::Ud, 0).is_ok(),
            xrc: Xrcd::open(device).is_ok(),
            atomics: limits.atomic_cap != sys::IBV_ATOMIC_NONE,
            // Only posting a WR would test these. iWARP's base protocol has no immediate data.
            send_immediate: !device.is_iwarp(),
            write_immediate: !device.is_iwarp(),
        })
    }

    /// Whether a QP can use CQs of this format. Firmware that lacks a timestamp format accepts the
    /// CQ and refuses only the QP.
    pub fn accepts(self: &Arc<Self>, format: CqFormat) -> bool {
        Cq::new(self.device(), &CqSettings::small(format))
            .and_then(|cq| self.try_qp(&cq, QpType::Rc, 0))
            .is_ok()
    }

    /// An extended format with exactly these fields, single-threaded if the device allows that.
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
