//! Finds a device's capabilities by trying them, since its attributes omit some and misreport
//! others.

use std::io;
use std::sync::Arc;

use super::failure::rdma_failure;
use super::{
    Cq, CqFlag, CqFormat, CqSettings, CqeFields, Device, Pd, Posting, Qp, QpOwner, QpSettings,
    QpType, Srq, SrqKind, Xrcd,
};
use crate::error::Result;
use crate::plan::{DeviceCaps, TAG_SPARE_RECEIVES};
use crate::sys;

/// A device that grants this much inline data does not look at the size.
const IMPOSSIBLE_INLINE: u32 = 1 << 20;

/// Whether the device refused what was asked of it, as opposed to running out of something or failing.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS)
    )
}

/// The largest number up to `max` that `fits`, or 0. Every number below one that fits must fit too.
fn largest_fitting(max: u32, fits: impl Fn(u32) -> bool) -> u32 {
    if max == 0 || fits(max) {
        return max;
    }
    let mut fitting = 0;
    let mut too_large = max;
    while too_large - fitting > 1 {
        let middle = fitting.midpoint(too_large);
        if fits(middle) {
            fitting = middle;
        } else {
            too_large = middle;
        }
    }
    fitting
}

/// Finds what the send queues of one type of QP hold.
pub struct SendQueueProbe<'a> {
    pd: &'a Arc<Pd>,
    cq: Cq,
    qp_type: QpType,
    posting: Posting,
}

impl SendQueueProbe<'_> {
    /// On mlx5, a QP that is made for one kind of WR has smaller WQEs, and so holds more.
    pub fn for_posting(self, posting: Posting) -> Self {
        Self { posting, ..self }
    }

    fn try_qp(&self, sends: u32, inline: u32) -> io::Result<u32> {
        let Self { cq, qp_type, .. } = self;
        (self.pd).try_qp_for(cq, *qp_type, sends, inline, self.posting)
    }

    /// The most inline data that is granted, up to `wanted`. hns grants less than is asked instead of refusing.
    pub fn max_inline(&self, wanted: u32) -> u32 {
        largest_fitting(wanted, |inline| self.grants_inline(inline))
    }

    fn grants_inline(&self, inline: u32) -> bool {
        self.try_qp(1, inline)
            .is_ok_and(|granted| granted >= inline)
    }

    /// Whether the device has nothing against a queue of this size. Running out of memory says nothing about that.
    pub fn allows(&self, sends: u32, inline: u32) -> bool {
        if sends > self.advertised_sends() {
            return false;
        }
        // Soft-RoCE's limit is exact, and a queue of that size takes a gibibyte.
        let sends = if self.pd.device().may_be_rxe() {
            1
        } else {
            sends
        };
        match self.try_qp(sends, inline) {
            Ok(granted) => granted >= inline,
            Err(error) => !is_refusal(&error),
        }
    }

    /// The most WRs, up to `wanted`, that each have room for this much inline data. `max_qp_wr` is only an upper bound: on
    /// mlx5 it counts 64-byte blocks, of which an RC WR takes four or more.
    pub fn max_sends(&self, wanted: u32, inline: u32) -> u32 {
        let wanted = wanted.min(self.advertised_sends());
        largest_fitting(wanted, |sends| self.allows(sends, inline))
    }

    fn advertised_sends(&self) -> u32 {
        self.pd.device().attributes.orig_attr.max_qp_wr.max(0) as u32
    }
}

impl Pd {
    /// Creates a QP and destroys it. Returns how much of the inline size was granted.
    fn try_qp(
        self: &Arc<Self>,
        cq: &Cq,
        qp_type: QpType,
        sends: u32,
        inline: u32,
    ) -> io::Result<u32> {
        self.try_qp_for(cq, qp_type, sends, inline, Posting::List)
    }

    fn try_qp_for(
        self: &Arc<Self>,
        cq: &Cq,
        qp_type: QpType,
        sends: u32,
        inline: u32,
        posting: Posting,
    ) -> io::Result<u32> {
        let settings = QpSettings {
            send_cq: cq,
            receive_cq: cq,
            sends,
            receives: 1,
            inline,
            srq: None,
        };
        Qp::create_for(QpOwner::Verbs(qp_type), self, &settings, posting).map(|qp| qp.inline())
    }

    pub fn probe_send_queues(self: &Arc<Self>, qp_type: QpType) -> Result<SendQueueProbe<'_>> {
        Ok(SendQueueProbe {
            pd: self,
            cq: Cq::new(self.device(), &CqSettings::small(CqFormat::PLAIN))?,
            qp_type,
            posting: Posting::List,
        })
    }

    /// The tags that an SRQ can have. Firmware may advertise them on a port that needs a GRH, as RoCE's do, where libmlx5
    /// cannot connect the SRQ's command QP.
    fn max_tags(self: &Arc<Self>) -> u32 {
        let advertised = &self.device().attributes.tm_caps;
        // At the start every tag has an add operation outstanding, and a sync needs one more.
        let tags = (advertised.max_num_tags).min(advertised.max_ops.saturating_sub(1));
        let is_refused = || {
            let format = CqFormat::extended(CqeFields::TM_INFO, false);
            Cq::new(self.device(), &CqSettings::small(format)).is_ok_and(|cq| {
                let kind = SrqKind::TagMatching { tags: 1, cq: &cq };
                Srq::create(self, 1 + TAG_SPARE_RECEIVES, kind)
                    .is_err_and(|error| is_refusal(&error))
            })
        };
        if tags > 0 && is_refused() { 0 } else { tags }
    }

    pub fn caps(self: &Arc<Self>, port: u8) -> Result<DeviceCaps> {
        let device = self.device();
        let limits = &device.attributes.orig_attr;
        let port = device.port(port)?;
        let rc = self.probe_send_queues(QpType::Rc)?;
        // If a minimal QP cannot be created, the failures below would say nothing about the
        // device's capabilities.
        self.try_qp(&rc.cq, QpType::Rc, 1, 0)
            .map_err(|error| rdma_failure("create a QP", &error))?;
        let max_inline = match rc.max_inline(DeviceCaps::MAX_INLINE) {
            // MANA grants any size, and sends nothing inline.
            DeviceCaps::MAX_INLINE if rc.grants_inline(IMPOSSIBLE_INLINE) => 0,
            granted => granted,
        };
        let clamps_inline = self
            .try_qp(&rc.cq, QpType::Rc, 1, DeviceCaps::MAX_INLINE)
            .is_ok();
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
            max_inline,
            clamps_inline,
            preferred_inline: device.preferred_inline(),
            max_outstanding_reads: device.max_outstanding_reads(),
            max_tags: self.max_tags(),
            comp_vectors: device.comp_vectors(),
            ud: !device.is_iwarp() && self.try_qp(&rc.cq, QpType::Ud, 1, 0).is_ok(),
            xrc: Xrcd::open(device).is_ok(),
            atomics: limits.atomic_cap != sys::IBV_ATOMIC_NONE,
            send_immediate: device.has_send_immediate(),
            write_immediate: device.has_write_immediate(),
        })
    }

    /// Whether a QP can use CQs of this format. Firmware that lacks a timestamp format accepts the
    /// CQ and refuses only the QP.
    pub fn accepts(self: &Arc<Self>, format: CqFormat) -> bool {
        Cq::new(self.device(), &CqSettings::small(format))
            .is_ok_and(|cq| self.try_qp(&cq, QpType::Rc, 1, 0).is_ok())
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
