//! Posting with `ibv_wr_*`, which spares the provider from decoding a list of WRs.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use super::{Addressing, PostBatch, SendKind, Wr};
use crate::rdma::QpType;
use crate::sys;

impl SendKind {
    /// For `ibv_qp_init_attr_ex.send_ops_flags`, which has a bit for each opcode.
    pub(in crate::rdma) fn send_ops_flag(self) -> u64 {
        let flag = match self.opcode() {
            sys::IBV_WR_SEND => sys::IBV_QP_EX_WITH_SEND,
            sys::IBV_WR_SEND_WITH_IMM => sys::IBV_QP_EX_WITH_SEND_WITH_IMM,
            sys::IBV_WR_RDMA_WRITE => sys::IBV_QP_EX_WITH_RDMA_WRITE,
            sys::IBV_WR_RDMA_WRITE_WITH_IMM => sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
            sys::IBV_WR_RDMA_READ => sys::IBV_QP_EX_WITH_RDMA_READ,
            sys::IBV_WR_ATOMIC_FETCH_AND_ADD => sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
            _ => sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
        };
        flag.into()
    }
}

/// A QP that has every function that one kind of WR needs.
#[derive(Clone, Copy)]
pub struct ExtendedQp(NonNull<sys::ibv_qp_ex>);

impl ExtendedQp {
    /// The inline functions of verbs.h do not check for null, so this does.
    ///
    /// # Safety
    /// `qp` was created with this kind's flag, and outlives the result.
    pub unsafe fn of(qp: *mut sys::ibv_qp, qp_type: QpType, kind: SendKind) -> Option<Self> {
        // SAFETY: the caller's promise.
        let raw = NonNull::new(unsafe { sys::qp_to_qp_ex()?(qp) })?;
        // SAFETY: as above.
        let ex = unsafe { raw.as_ref() };
        let has_builder = match kind.opcode() {
            sys::IBV_WR_SEND => ex.wr_send.is_some(),
            sys::IBV_WR_SEND_WITH_IMM => ex.wr_send_imm.is_some(),
            sys::IBV_WR_RDMA_WRITE => ex.wr_rdma_write.is_some(),
            sys::IBV_WR_RDMA_WRITE_WITH_IMM => ex.wr_rdma_write_imm.is_some(),
            sys::IBV_WR_RDMA_READ => ex.wr_rdma_read.is_some(),
            sys::IBV_WR_ATOMIC_FETCH_AND_ADD => ex.wr_atomic_fetch_add.is_some(),
            _ => ex.wr_atomic_cmp_swp.is_some(),
        };
        let has_address = match qp_type {
            QpType::Rc => true,
            QpType::Ud => ex.wr_set_ud_addr.is_some(),
            QpType::Xrc => ex.wr_set_xrc_srqn.is_some(),
        };
        let has_data =
            ex.wr_set_sge.is_some() && (kind.verb.fetches() || ex.wr_set_inline_data.is_some());
        let has_batches = ex.wr_start.is_some() && ex.wr_complete.is_some();
        (has_builder && has_address && has_data && has_batches).then_some(Self(raw))
    }

    #[inline(always)]
    pub fn builder(self, addressing: &Addressing) -> WrBatch<'_> {
        WrBatch {
            qp: self.0.as_ptr(),
            addressing: Some(addressing).filter(|it| !matches!(it, Addressing::Connected)),
        }
    }
}

pub struct WrBatch<'a> {
    qp: *mut sys::ibv_qp_ex,
    /// `None` on RC.
    addressing: Option<&'a Addressing>,
}

/// Calls one of the QP's functions, which [`ExtendedQp::of`] has found to be there.
macro_rules! call {
    ($qp:ident.$function:ident($($argument:expr),*)) => {
        (*$qp).$function.unwrap_unchecked()($qp, $($argument),*)
    };
}

impl PostBatch for WrBatch<'_> {
    #[inline(always)]
    unsafe fn start(&mut self) {
        let qp = self.qp;
        // SAFETY: the QP is alive, and in no batch.
        unsafe { call!(qp.wr_start()) }
    }

    #[inline(always)]
    unsafe fn add(&mut self, wr: &Wr, id: u64) {
        let qp = self.qp;
        let Wr {
            rkey,
            remote_address: to,
            immediate,
            sge,
            ..
        } = *wr;
        // SAFETY: a batch has started, the WR is of the QP's kind, and the caller vouches for its SGE.
        unsafe {
            // Soft-RoCE needs the inline flag here too, and the other providers ignore it.
            ((*qp).wr_id, (*qp).wr_flags) = (id, wr.flags);
            match wr.opcode {
                sys::IBV_WR_RDMA_WRITE => call!(qp.wr_rdma_write(rkey, to)),
                sys::IBV_WR_SEND => call!(qp.wr_send()),
                sys::IBV_WR_RDMA_READ => call!(qp.wr_rdma_read(rkey, to)),
                sys::IBV_WR_SEND_WITH_IMM => call!(qp.wr_send_imm(immediate)),
                sys::IBV_WR_RDMA_WRITE_WITH_IMM => call!(qp.wr_rdma_write_imm(rkey, to, immediate)),
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    call!(qp.wr_atomic_fetch_add(rkey, to, wr.operand))
                }
                _ => call!(qp.wr_atomic_cmp_swp(rkey, to, wr.operand, wr.swap)),
            }
            match self.addressing {
                None | Some(Addressing::Connected) => {}
                Some(&Addressing::Xrc { remote_srq }) => call!(qp.wr_set_xrc_srqn(remote_srq)),
                Some(Addressing::Datagram(to)) => {
                    call!(qp.wr_set_ud_addr(to.raw(), to.qp_num, to.qkey))
                }
            }
            if wr.is_inline() {
                let payload = ptr::with_exposed_provenance_mut(sge.addr as usize);
                call!(qp.wr_set_inline_data(payload, sge.length as usize));
            } else {
                call!(qp.wr_set_sge(sge.lkey, sge.addr, sge.length));
            }
        }
    }

    #[inline(always)]
    unsafe fn complete(&mut self) -> c_int {
        let qp = self.qp;
        // SAFETY: a batch has started.
        unsafe { call!(qp.wr_complete()) }
    }
}
