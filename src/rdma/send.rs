//! Send WRs, built once and posted many times.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::failure::{lacks, returned};
use super::slot_ring::SlotRing;
use super::{AddressHandle, MemoryRegion, Qp, QpType, RemoteMr, SlotRange};
use crate::error::{Error, Result};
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

/// Stands in for the provider's function once a chain must post no more.
extern "C" fn refuse_to_post(
    _: *mut sys::ibv_qp,
    _: *mut sys::ibv_send_wr,
    _: *mut *mut sys::ibv_send_wr,
) -> c_int {
    libc::ECANCELED
}

/// How the WR at index 0 moves from one slot to the next.
struct Rotation {
    local: SlotRing,
    /// The remote address less the local one, if the WR has a remote address.
    remote_distance: Option<u64>,
}

/// A chain of send WRs for one QP. It is linked backwards and ends at index 0, so that a post of
/// any length can start inside it without relinking. The setters take an index from
/// [`SendWrChain::wr_indices`].
pub struct SendWrChain {
    wrs: Vec<sys::ibv_send_wr>,
    raw_qp: *mut sys::ibv_qp,
    post_send: PostSend,
    sges: Vec<sys::ibv_sge>,
    rotation: Option<Rotation>,
    kind: SendKind,
    qp: Arc<Qp>,
    buffer: Arc<MemoryRegion>,
    /// Keeps the address handle alive.
    _addressing: Addressing,
    /// See [`Self::fail_next_post`].
    failure: Option<Error>,
}

// SAFETY: the pointers point into the chain's own vectors and to objects that it holds.
unsafe impl Send for SendWrChain {}

impl SendWrChain {
    /// Builds `length` signalled WRs, each for the `bytes` at `offset`, and inline if the QP allows
    /// that.
    pub fn new(
        qp: &Arc<Qp>,
        addressing: &Addressing,
        kind: SendKind,
        length: u32,
        buffer: &Arc<MemoryRegion>,
        offset: usize,
        bytes: u32,
    ) -> Result<Self> {
        assert!(length > 0 && qp.has_send_queue());
        let mut wr = sys::ibv_send_wr {
            opcode: kind.opcode(),
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        match (qp.qp_type(), addressing) {
            (QpType::Rc, Addressing::Connected) => {}
            (QpType::Xrc, &Addressing::Xrc { remote_srq }) => {
                wr.qp_type.xrc.remote_srqn = remote_srq
            }
            (QpType::Ud, Addressing::Datagram(to)) if !kind.verb.is_addressed() => {
                qp.pd.device().assert_same(to.pd.device());
                wr.wr.ud = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                    ah: to.raw(),
                    remote_qpn: to.qp_num,
                    remote_qkey: to.qkey,
                };
            }
            // The provider would follow a null or stray pointer to a UD WR's address handle.
            (qp_type, _) => panic!("a WR of {kind:?} is not addressed as {qp_type:?} requires"),
        }
        let mut chain = Self {
            wrs: vec![wr; length as usize],
            raw_qp: qp.raw(),
            post_send: qp
                .pd
                .device()
                .ops()
                .post_send
                .ok_or_else(|| lacks("post_send operation"))?,
            sges: vec![sys::ibv_sge::default(); length as usize],
            rotation: None,
            kind,
            qp: qp.clone(),
            buffer: buffer.clone(),
            _addressing: addressing.clone(),
            failure: None,
        };
        for index in chain.wr_indices(length) {
            chain.wrs[index].next = if index == 0 {
                ptr::null_mut()
            } else {
                chain.wrs.as_mut_ptr().wrapping_add(index - 1)
            };
            chain.wrs[index].sg_list = chain.sges.as_mut_ptr().wrapping_add(index);
            chain.set_payload(index, offset, bytes);
        }
        Ok(chain)
    }

    /// The indices of the WRs that a post of `count` uses, in the order in which they are sent.
    #[inline]
    pub fn wr_indices(&self, count: u32) -> impl Iterator<Item = usize> + use<> {
        (0..count as usize).rev()
    }

    pub fn set_payload(&mut self, index: usize, offset: usize, bytes: u32) {
        let fetches = self.kind.verb.fetches();
        self.rotation = None;
        self.sges[index] = self.buffer.sge(offset, bytes);
        // Some NICs treat an SGE length of 0 as 2 GiB, so an empty message has no SGE.
        self.wrs[index].num_sge = c_int::from(bytes > 0);
        self.set_flag(
            index,
            sys::IBV_SEND_INLINE,
            !fetches && (1..=self.qp.inline()).contains(&bytes),
        );
    }

    /// Makes [`Self::next_slot`] move the WR of a single post through these slots, and its remote address by as much.
    /// [`Self::set_payload`] ends that.
    pub fn rotate_through(&mut self, slots: SlotRange) {
        let is_addressed = self.kind.verb.is_addressed();
        // The NIC never sees the address of an inline send.
        if !is_addressed && self.wrs[0].send_flags & sys::IBV_SEND_INLINE != 0 {
            return;
        }
        let local = SlotRing::new(&self.buffer, slots, self.sges[0].length);
        self.sges[0].addr = local.current();
        // SAFETY: the members for RDMA and for atomics both start with the remote address.
        let remote = is_addressed.then(|| unsafe { self.wrs[0].wr.rdma.remote_addr });
        self.rotation = Some(Rotation {
            local,
            remote_distance: remote.map(|remote| remote.wrapping_sub(local.current())),
        });
    }

    #[inline(always)]
    pub fn next_slot(&mut self) {
        let Some(rotation) = &mut self.rotation else {
            return;
        };
        // SAFETY: `new` built at least one WR and its SGE. The hint removes two bounds checks.
        unsafe { std::hint::assert_unchecked(!self.wrs.is_empty() && !self.sges.is_empty()) };
        let address = rotation.local.advance();
        self.sges[0].addr = address;
        if let Some(distance) = rotation.remote_distance {
            self.wrs[0].wr.rdma.remote_addr = address.wrapping_add(distance);
        }
    }

    fn set_flag(&mut self, index: usize, flag: u32, on: bool) {
        let flags = &mut self.wrs[index].send_flags;
        *flags = if on { *flags | flag } else { *flags & !flag };
    }

    pub fn set_signalled(&mut self, index: usize, signalled: bool) {
        self.set_flag(index, sys::IBV_SEND_SIGNALED, signalled);
    }

    /// `value` is in host order.
    pub fn set_immediate(&mut self, index: usize, value: u32) {
        self.wrs[index].__bindgen_anon_1.imm_data = value.to_be();
    }

    /// Sets the remote address and rkey of an RDMA write or read.
    pub fn set_target(&mut self, index: usize, target: RemoteMr, offset: usize) {
        self.assert_addressed();
        let remote_addr = target.address.wrapping_add(offset as u64);
        self.wrs[index].wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
            remote_addr,
            rkey: target.key,
        };
    }

    /// `operand` is what to add or to compare with.
    pub fn set_atomic(
        &mut self,
        index: usize,
        target: RemoteMr,
        offset: usize,
        operand: u64,
        swap: u64,
    ) {
        self.assert_addressed();
        self.wrs[index].wr.atomic = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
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

    /// Makes the next post send nothing and return `error`. A caller that could not fill a buffer reports it this way, so
    /// that the polling loop has no further result to test for each message.
    #[cold]
    pub fn fail_next_post(&mut self, error: Error) {
        self.post_send = refuse_to_post;
        self.failure.get_or_insert(error);
    }

    /// Gives `count` WRs consecutive `wr_id`s from `first_id`, calls `before_post`, and posts them.
    #[inline(always)]
    pub fn post<T>(
        &mut self,
        first_id: u64,
        count: u32,
        before_post: impl FnOnce() -> T,
    ) -> Result<T> {
        assert!(count > 0);
        // SAFETY: `new` built at least one WR. The hint removes the bounds check from a post of a
        // single WR.
        unsafe { std::hint::assert_unchecked(!self.wrs.is_empty()) };
        let wrs = &mut self.wrs[..count as usize];
        for (wr, id) in wrs.iter_mut().rev().zip(first_id..) {
            wr.wr_id = id;
        }
        let first = wrs.as_mut_ptr().wrapping_add(count as usize - 1);
        let mut bad_wr = MaybeUninit::uninit();
        let value = before_post();
        // SAFETY: the chain ends in null. It holds the MR that its SGEs lie in, and on UD the address handle that `new` set.
        let status = unsafe { (self.post_send)(self.raw_qp, first, bad_wr.as_mut_ptr()) };
        match returned(status, "post a send") {
            Ok(()) => Ok(value),
            Err(error) => Err(self.failure.take().unwrap_or(error)),
        }
    }
}
