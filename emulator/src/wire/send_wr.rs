//! A send WR, validated and copied so that it can be queued.

use std::borrow::Cow;

use super::TransmitError;
use super::route::Destination;
use crate::errno::{Result, require};
use crate::fault::{self, Fault, FaultKind};
use crate::profile::{MAX_MESSAGE, MAX_SGE, Quirk};
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::directory::Directory;
use crate::shared::queue::SgList;
use crate::sys::*;
use crate::verbs::address::Ah;
use crate::verbs::post::sg_list;
use crate::verbs::qp::Qp;

pub enum Payload {
    Registered(SgList),
    Inline(Vec<u8>),
}

#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    Write,
    Read,
    FetchAdd(u64),
    CompareSwap(u64, u64),
}

pub struct SendWr {
    pub wr_id: u64,
    pub operation: Operation,
    pub signalled: bool,
    pub imm: Option<u32>,
    pub payload: Payload,
    pub len: u32,
    pub destination: Destination,
    /// The remote address, length and rkey (in `lkey`) of a write, read or atomic.
    pub remote: ibv_sge,
    pub faults: WrFaults,
    /// When the WR left, if it is in flight: a plain write that has not arrived, or any WR that follows one.
    pub transmitted: Option<u64>,
    /// Why the WR is waiting, and since when.
    pub waiting: Option<(TransmitError, u64)>,
}

/// The faults that a WR triggered when it was posted.
#[derive(Default)]
pub struct WrFaults {
    pub error: Option<&'static Fault>,
    pub corrupt: Option<&'static Fault>,
    pub drop: bool,
    pub duplicate: bool,
    pub swap: bool,
}

impl SendWr {
    pub fn new(qp: Qp, wr: &ibv_send_wr) -> Result<Self> {
        let profile = &SETTINGS.profile;
        let list = sg_list(
            wr.sg_list,
            wr.num_sge,
            qp.cap.max_send_sge.min(MAX_SGE as u32),
        )?;
        let len = list.iter().map(|sge| u64::from(sge.length)).sum::<u64>();
        require(len <= MAX_MESSAGE.into(), libc::EINVAL)?;
        let len = len as u32;
        let (operation, imm, remote) = operation(wr, len)?;
        let datagram = qp.raw.qp_type() == IBV_QPT_UD;
        let outbound = matches!(operation, Operation::Send | Operation::Write);
        let supported = match operation {
            Operation::Send => true,
            _ if datagram => false,
            Operation::Write => true,
            Operation::Read => qp.attr.borrow().max_rd_atomic > 0,
            _ => qp.attr.borrow().max_rd_atomic > 0 && profile.atomics && len == 8,
        };
        let may_have_imm = !profile.is_iwarp()
            || (profile.has(Quirk::WriteImmediate) && matches!(operation, Operation::Write));
        require(supported && (imm.is_none() || may_have_imm), libc::EINVAL)?;

        let payload = if outbound && wr.send_flags & IBV_SEND_INLINE != 0 {
            require(len <= qp.cap.max_inline_data, libc::ENOMEM)?;
            require(
                !profile.has(Quirk::InlineInSges) || len <= (16 * qp.cap.max_send_sge).max(32),
                libc::EINVAL,
            )?;
            // The CPU copies inline data, so it needs no key and cannot be device memory.
            Payload::Inline(gather(list, |sge| sge.addr).into_owned())
        } else {
            Payload::Registered(std::array::from_fn(|index| {
                list.get(index).copied().unwrap_or_default()
            }))
        };
        let signalled = qp.signal_all || wr.send_flags & IBV_SEND_SIGNALED != 0;
        let destination = destination(qp, wr)?;
        report::note_call(|| {
            let compare = match operation {
                Operation::CompareSwap(compare, _) => format!(" compare={compare}"),
                _ => String::new(),
            };
            format!(
                "post_send qp={} bytes={len} inline={} local={} remote={}{compare}",
                qp.raw.qp_num(),
                matches!(payload, Payload::Inline(_)),
                list.first().map_or(0, |sge| sge.addr),
                remote.addr
            )
        });
        let faults = WrFaults::default();
        Ok(Self {
            wr_id: wr.wr_id,
            operation,
            signalled,
            imm,
            payload,
            len,
            destination,
            remote,
            faults,
            transmitted: None,
            waiting: None,
        })
    }

    pub fn assign_faults(&mut self, datagram: bool) {
        let triggered = |kind| fault::triggered(kind, "a message", Some(self.len));
        self.faults = WrFaults {
            error: triggered(FaultKind::SendError),
            corrupt: triggered(FaultKind::Corrupt),
            drop: datagram && triggered(FaultKind::Drop).is_some(),
            duplicate: datagram && triggered(FaultKind::Duplicate).is_some(),
            swap: datagram && triggered(FaultKind::Swap).is_some(),
        };
    }

    /// Whether only the target's memory shows that the WR has arrived.
    pub fn is_plain_write(&self) -> bool {
        matches!(self.operation, Operation::Write) && self.imm.is_none()
    }

    pub fn has_response(&self) -> bool {
        !matches!(self.operation, Operation::Send | Operation::Write)
    }

    /// The payload to transmit. The caller must have checked the lkeys.
    pub fn bytes(&self, own: &Directory) -> Cow<'_, [u8]> {
        let mut bytes = match &self.payload {
            Payload::Registered(list) => gather(list, |sge| own.address_of(sge)),
            Payload::Inline(bytes) => Cow::Borrowed(&bytes[..]),
        };
        if let Some(fault) = self.faults.corrupt
            && let Some(last) = bytes.len().checked_sub(1)
        {
            bytes.to_mut()[fault.offset.min(last)] ^= 0xff;
        }
        bytes
    }

    pub fn opcode(&self) -> ibv_wc_opcode {
        match self.operation {
            Operation::Send => IBV_WC_SEND,
            Operation::Write => IBV_WC_RDMA_WRITE,
            Operation::Read => IBV_WC_RDMA_READ,
            Operation::FetchAdd(_) => IBV_WC_FETCH_ADD,
            Operation::CompareSwap(..) => IBV_WC_COMP_SWAP,
        }
    }
}

fn operation(wr: &ibv_send_wr, length: u32) -> Result<(Operation, Option<u32>, ibv_sge)> {
    // SAFETY: the opcode says which members of the unions are in use.
    unsafe {
        let imm = || Some(wr.__bindgen_anon_1.imm_data);
        let rdma = || ibv_sge {
            addr: wr.wr.rdma.remote_addr,
            length,
            lkey: wr.wr.rdma.rkey,
        };
        let atomic = &wr.wr.atomic;
        let word = || ibv_sge {
            addr: atomic.remote_addr,
            length,
            lkey: atomic.rkey,
        };
        Ok(match wr.opcode {
            IBV_WR_SEND => (Operation::Send, None, ibv_sge::default()),
            IBV_WR_SEND_WITH_IMM => (Operation::Send, imm(), ibv_sge::default()),
            IBV_WR_RDMA_WRITE => (Operation::Write, None, rdma()),
            IBV_WR_RDMA_WRITE_WITH_IMM => (Operation::Write, imm(), rdma()),
            IBV_WR_RDMA_READ => (Operation::Read, None, rdma()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => (Operation::FetchAdd(atomic.compare_add), None, word()),
            IBV_WR_ATOMIC_CMP_AND_SWP => (
                Operation::CompareSwap(atomic.compare_add, atomic.swap),
                None,
                word(),
            ),
            _ => return Err(libc::EINVAL),
        })
    }
}

fn destination(qp: Qp, wr: &ibv_send_wr) -> Result<Destination> {
    let connected = qp.destination();
    // SAFETY: the QP's type says which members of the unions are in use.
    unsafe {
        Ok(match qp.raw.qp_type() {
            IBV_QPT_UD => Destination {
                av: Ah::from_c(wr.wr.ud.ah).ok_or(libc::EINVAL)?.av,
                qp_num: wr.wr.ud.remote_qpn,
                // A Q_Key with its top bit set means the QP's own Q_Key.
                qkey: if wr.wr.ud.remote_qkey >> 31 == 0 {
                    wr.wr.ud.remote_qkey
                } else {
                    qp.attr.borrow().qkey
                },
                srq_num: 0,
            },
            IBV_QPT_XRC_SEND => Destination {
                srq_num: wr.qp_type.xrc.remote_srqn,
                ..connected
            },
            _ => connected,
        })
    }
}

fn gather(list: &[ibv_sge], address: impl Fn(&ibv_sge) -> u64) -> Cow<'_, [u8]> {
    // SAFETY: the program says that these are its buffers.
    let bytes = |sge: &ibv_sge| unsafe {
        std::slice::from_raw_parts(address(sge) as *const u8, sge.length as usize)
    };
    let mut parts = list.iter().filter(|sge| sge.length > 0).map(bytes);
    let mut whole = Cow::Borrowed(parts.next().unwrap_or_default());
    for part in parts {
        whole.to_mut().extend_from_slice(part);
    }
    whole
}
