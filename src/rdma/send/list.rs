//! Posting with `ibv_post_send`, which every provider has.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use super::{Addressing, PostBatch, Wr};
use crate::error::Result;
use crate::rdma::Qp;
use crate::rdma::failure::lacks;
use crate::sys;

type PostSend = unsafe extern "C" fn(
    *mut sys::ibv_qp,
    *mut sys::ibv_send_wr,
    *mut *mut sys::ibv_send_wr,
) -> c_int;

/// Room for a list of WRs, which are linked in advance.
pub struct WrList {
    wrs: Vec<sys::ibv_send_wr>,
    sges: Vec<sys::ibv_sge>,
    /// The number of WRs in the batch.
    count: usize,
    qp: *mut sys::ibv_qp,
    post_send: PostSend,
}

impl WrList {
    pub fn new(qp: &Qp, addressing: &Addressing, length: usize) -> Result<Self> {
        let mut wr = sys::ibv_send_wr::default();
        match addressing {
            Addressing::Connected => {}
            &Addressing::Xrc { remote_srq } => wr.qp_type.xrc.remote_srqn = remote_srq,
            Addressing::Datagram(to) => {
                wr.wr.ud = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                    ah: to.raw(),
                    remote_qpn: to.qp_num,
                    remote_qkey: to.qkey,
                };
            }
        }
        let post_send = qp.pd.device().ops().post_send;
        let mut list = Self {
            wrs: vec![wr; length],
            sges: vec![sys::ibv_sge::default(); length],
            count: 0,
            qp: qp.raw(),
            post_send: post_send.ok_or_else(|| lacks("post_send operation"))?,
        };
        for index in 0..length {
            list.wrs[index].next = list.wrs.as_mut_ptr().wrapping_add(index + 1);
            list.wrs[index].sg_list = list.sges.as_mut_ptr().wrapping_add(index);
        }
        Ok(list)
    }
}

impl PostBatch for WrList {
    #[inline(always)]
    unsafe fn start(&mut self) {
        self.count = 0;
    }

    #[inline(always)]
    unsafe fn add(&mut self, wr: &Wr, id: u64) {
        self.sges[self.count] = wr.sge;
        let raw = &mut self.wrs[self.count];
        self.count += 1;
        (raw.wr_id, raw.opcode, raw.send_flags) = (id, wr.opcode, wr.flags);
        // Some NICs treat an SGE length of 0 as 2 GiB, so an empty message has no SGE.
        raw.num_sge = c_int::from(wr.sge.length > 0);
        raw.__bindgen_anon_1.imm_data = wr.immediate;
        // The remote address shares a union with a UD WR's address handle, and a UD chain has only sends.
        match wr.opcode {
            _ if !wr.is_addressed => {}
            sys::IBV_WR_ATOMIC_FETCH_AND_ADD | sys::IBV_WR_ATOMIC_CMP_AND_SWP => {
                raw.wr.atomic = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                    remote_addr: wr.remote_address,
                    compare_add: wr.operand,
                    swap: wr.swap,
                    rkey: wr.rkey,
                };
            }
            _ => {
                raw.wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
                    remote_addr: wr.remote_address,
                    rkey: wr.rkey,
                };
            }
        }
    }

    #[inline(always)]
    unsafe fn complete(&mut self) -> c_int {
        let first = self.wrs.as_mut_ptr();
        let mut bad_wr = MaybeUninit::uninit();
        // SAFETY: a WR has been added, and the list ends in null during the call. The chain holds the QP, and on UD the
        // address handle.
        unsafe {
            let last = first.add(self.count - 1);
            (*last).next = ptr::null_mut();
            let status = (self.post_send)(self.qp, first, bad_wr.as_mut_ptr());
            (*last).next = last.add(1);
            status
        }
    }
}
