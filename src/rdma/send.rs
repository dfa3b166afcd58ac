//! Send requests, built once and posted many times.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::QpType;
use super::failure::{lacks, returned};
use super::{AddressHandle, MemoryRegion, Qp, RemoteMr};
use crate::error::Result;
use crate::plan::Verb;
use crate::sys;

/// A send WR's opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendKind {
    pub verb: Verb,
    /// Only sends and writes can have immediate data.
    pub has_immediate: bool,
}

impl SendKind {
    pub const SEND: Self = Self::plain(Verb::Send);

    pub const fn plain(verb: Verb) -> Self {
        Self {
            verb,
            has_immediate: false,
        }
    }

    fn opcode(self) -> sys::ibv_wr_opcode {
        match self.verb {
            Verb::Send if self.has_immediate => sys::IBV_WR_SEND_WITH_IMM,
            Verb::Send => sys::IBV_WR_SEND,
            Verb::Write if self.has_immediate => sys::IBV_WR_RDMA_WRITE_WITH_IMM,
            Verb::Write => sys::IBV_WR_RDMA_WRITE,
            Verb::Read => sys::IBV_WR_RDMA_READ,
            Verb::FetchAdd => sys::IBV_WR_ATOMIC_FETCH_AND_ADD,
            Verb::CmpSwap => sys::IBV_WR_ATOMIC_CMP_AND_SWP,
        }
    }
}

/// Where a QP's WRs go. Each type of QP needs its own kind.
#[derive(Clone)]
pub enum Addressing {
    /// RC: to the QP that it is connected to.
    Connected,
    Xrc {
        remote_srq: u32,
    },
    Datagram(Arc<AddressHandle>),
}

type PostSend = unsafe extern "C" fn(
    *mut sys::ibv_qp,
    *mut sys::ibv_send_wr,
    *mut *mut sys::ibv_send_wr,
) -> c_int;

/// A chain of requests for one queue pair. It runs backwards and ends at place 0, so that a post of any
/// length can start inside it and it never needs cutting. The setters take a place from [`SendWrChain::places`].
pub struct SendWrChain {
    requests: Vec<sys::ibv_send_wr>,
    raw_qp: *mut sys::ibv_qp,
    post_send: PostSend,
    sges: Vec<sys::ibv_sge>,
    kind: SendKind,
    qp: Arc<Qp>,
    buffer: Arc<MemoryRegion>,
    /// Keeps the address handle alive.
    _addressing: Addressing,
}

// SAFETY: the pointers lead into the list's own vectors and to objects that it holds.
unsafe impl Send for SendWrChain {}

impl SendWrChain {
    /// `length` signalled requests, each for the `bytes` at `offset`, inline if the queue pair allows.
    pub fn new(
        qp: &Arc<Qp>,
        addressing: &Addressing,
        kind: SendKind,
        length: u32,
        buffer: &Arc<MemoryRegion>,
        offset: usize,
        bytes: u32,
    ) -> Result<Self> {
        assert!(length > 0);
        let mut request = sys::ibv_send_wr {
            opcode: kind.opcode(),
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        match (qp.qp_type(), addressing) {
            (QpType::Rc, Addressing::Connected) => {}
            (QpType::Xrc, &Addressing::Xrc { remote_srq }) => {
                request.qp_type.xrc.remote_srqn = remote_srq
            }
            (QpType::Ud, Addressing::Datagram(to)) if !kind.verb.is_addressed() => {
                request.wr.ud = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                    ah: to.raw(),
                    remote_qpn: to.qp_num,
                    remote_qkey: to.qkey,
                };
            }
            // The provider would follow a null or stray pointer to a UD WR's address handle.
            (qp_type, _) => panic!("a WR of {kind:?} is not addressed as {qp_type:?} requires"),
        }
        let mut list = Self {
            requests: vec![request; length as usize],
            raw_qp: qp.raw(),
            post_send: qp
                .pd
                .device()
                .ops()
                .post_send
                .ok_or_else(|| lacks("way to post a send"))?,
            sges: vec![sys::ibv_sge::default(); length as usize],
            kind,
            qp: qp.clone(),
            buffer: buffer.clone(),
            _addressing: addressing.clone(),
        };
        for place in list.places(length) {
            let next = place
                .checked_sub(1)
                .map(|next| list.requests.as_mut_ptr().wrapping_add(next));
            list.requests[place].next = next.unwrap_or(ptr::null_mut());
            list.requests[place].sg_list = list.sges.as_mut_ptr().wrapping_add(place);
            list.set_payload(place, offset, bytes);
        }
        Ok(list)
    }

    /// The places that a post of `count` uses, in the order in which they are sent.
    #[inline]
    pub fn places(&self, count: u32) -> impl Iterator<Item = usize> + use<> {
        (0..count as usize).rev()
    }

    pub fn set_payload(&mut self, place: usize, offset: usize, bytes: u32) {
        let fetches = self.kind.verb.fetches();
        self.sges[place] = self.buffer.sge(offset, bytes);
        // Some NICs take a segment of length 0 for one of 2 GiB.
        self.requests[place].num_sge = c_int::from(bytes > 0);
        self.set_flag(
            place,
            sys::IBV_SEND_INLINE,
            !fetches && (1..=self.qp.inline()).contains(&bytes),
        );
    }

    fn set_flag(&mut self, place: usize, flag: u32, on: bool) {
        let flags = &mut self.requests[place].send_flags;
        *flags = if on { *flags | flag } else { *flags & !flag };
    }

    pub fn set_signalled(&mut self, place: usize, signalled: bool) {
        self.set_flag(place, sys::IBV_SEND_SIGNALED, signalled);
    }

    /// `value` is in host order.
    pub fn set_immediate(&mut self, place: usize, value: u32) {
        self.requests[place].__bindgen_anon_1.imm_data = value.to_be();
    }

    /// For writes and reads.
    pub fn set_target(&mut self, place: usize, target: RemoteMr, offset: usize) {
        self.assert_addressed();
        let remote_addr = target.address.wrapping_add(offset as u64);
        self.requests[place].wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
            remote_addr,
            rkey: target.key,
        };
    }

    /// `operand` is what to add or to compare with.
    pub fn set_atomic(
        &mut self,
        place: usize,
        target: RemoteMr,
        offset: usize,
        operand: u64,
        swap: u64,
    ) {
        self.assert_addressed();
        self.requests[place].wr.atomic = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
            remote_addr: target.address.wrapping_add(offset as u64),
            compare_add: operand,
            swap,
            rkey: target.key,
        };
    }

    /// The remote address shares a union with a UD WR's address handle, and a UD chain has only sends.
    fn assert_addressed(&self) {
        assert!(
            self.kind.verb.is_addressed(),
            "a send has no remote address"
        );
    }

    /// Numbers `count` requests from `first_id`, calls `at_last_moment`, and posts them.
    #[inline(always)]
    pub fn post<T>(
        &mut self,
        first_id: u64,
        count: u32,
        at_last_moment: impl FnOnce() -> T,
    ) -> Result<T> {
        assert!(count > 0);
        // SAFETY: `new` made at least one. Knowing so spares a single post its bounds check.
        unsafe { std::hint::assert_unchecked(!self.requests.is_empty()) };
        let requests = &mut self.requests[..count as usize];
        for (request, id) in requests.iter_mut().rev().zip(first_id..) {
            request.wr_id = id;
        }
        let (first, mut refused) = (
            requests.as_mut_ptr().wrapping_add(count as usize - 1),
            MaybeUninit::uninit(),
        );
        let value = at_last_moment();
        // SAFETY: the chain ends in null. It holds the MR that its SGEs lie in, and on UD the address handle that `new` set.
        let status = unsafe { (self.post_send)(self.raw_qp, first, refused.as_mut_ptr()) };
        returned(status, "post a send").map(|()| value)
    }
}
