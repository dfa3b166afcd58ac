//! Send WRs, built once and posted many times.

mod builders;
mod list;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) use self::builders::ExtendedQp;
use self::list::WrList;
use super::failure::returned;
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

/// A send WR, in the form from which each way of posting takes it.
#[derive(Clone, Copy)]
pub(super) struct Wr {
    pub opcode: sys::ibv_wr_opcode,
    pub flags: u32,
    pub sge: sys::ibv_sge,
    /// In network order.
    pub immediate: u32,
    /// Whether the next two apply.
    pub is_addressed: bool,
    pub remote_address: u64,
    pub rkey: u32,
    /// For an atomic: what to add or to compare with, and what to swap in.
    pub operand: u64,
    pub swap: u64,
}

impl Wr {
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.flags & sys::IBV_SEND_INLINE != 0
    }

    fn set_flag(&mut self, flag: u32, on: bool) {
        self.flags = if on {
            self.flags | flag
        } else {
            self.flags & !flag
        };
    }

    /// Moves both of its addresses to the ring's next slot.
    #[inline(always)]
    fn rotate(&mut self, ring: &mut SlotRing) {
        let address = ring.advance();
        let step = address.wrapping_sub(self.sge.addr);
        self.sge.addr = address;
        self.remote_address = self.remote_address.wrapping_add(step);
    }
}

/// One way of posting WRs. The calls come in this order, with at least one `add`.
pub(super) trait PostBatch {
    /// # Safety
    /// The QP is alive, and no other thread posts to it.
    unsafe fn start(&mut self);

    /// # Safety
    /// The WR is of a kind that the QP has, and its SGE lies in a live MR. If it is inline, it fits the QP.
    unsafe fn add(&mut self, wr: &Wr, id: u64);

    /// Returns 0 or an error number.
    ///
    /// # Safety
    /// A WR has been added.
    unsafe fn complete(&mut self) -> c_int;
}

enum Method {
    List(WrList),
    Builders(ExtendedQp),
    /// The QP has rings of its own.
    Direct,
    /// See [`SendWrChain::fail_next_post`].
    Failed(Error),
}

/// Evaluates `$body`, once compiled for each way of posting, with `$batch` as that way's [`PostBatch`].
macro_rules! with_batch {
    ($chain:ident, $batch:ident => $body:expr, $error:ident => $failed:expr) => {
        match &mut $chain.method {
            Method::List($batch) => $body,
            Method::Builders(qp) => {
                let $batch = &mut qp.builder(&$chain.addressing);
                $body
            }
            Method::Direct => {
                let rings = $chain.qp.rings().expect("it posts directly");
                let $batch = &mut rings.send.writer();
                $body
            }
            Method::Failed($error) => $failed,
        }
    };
}

/// The send WRs of one post to one QP. The setters take a WR's place in the post.
pub struct SendWrChain {
    wrs: Box<[Wr]>,
    /// The slots that the first WR moves through. It has only one if that stays where it is.
    rotation: SlotRing,
    method: Method,
    kind: SendKind,
    qp: Arc<Qp>,
    buffer: Arc<MemoryRegion>,
    addressing: Addressing,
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
        match (qp.qp_type(), addressing) {
            (QpType::Rc, Addressing::Connected) | (QpType::Xrc, Addressing::Xrc { .. }) => {}
            (QpType::Ud, Addressing::Datagram(to)) if !kind.verb.is_addressed() => {
                qp.pd.device().assert_same(to.pd.device());
            }
            // The provider would follow a null or stray pointer to a UD WR's address handle.
            (qp_type, _) => panic!("a WR of {kind:?} is not addressed as {qp_type:?} requires"),
        }
        let method = match qp.extended_for(kind) {
            _ if qp.rings().is_some() => {
                assert!(!kind.verb.is_atomic(), "the direct path has no atomics");
                Method::Direct
            }
            // Providers differ in what they make of a WR without data that comes through `ibv_wr_*`.
            Some(extended) if bytes > 0 => Method::Builders(extended),
            _ => Method::List(WrList::new(qp, addressing, length as usize)?),
        };
        let wr = Wr {
            opcode: kind.opcode(),
            flags: sys::IBV_SEND_SIGNALED,
            sge: sys::ibv_sge::default(),
            immediate: 0,
            is_addressed: kind.verb.is_addressed(),
            remote_address: 0,
            rkey: 0,
            operand: 0,
            swap: 0,
        };
        let mut chain = Self {
            wrs: vec![wr; length as usize].into(),
            rotation: SlotRing::at(0),
            method,
            kind,
            qp: qp.clone(),
            buffer: buffer.clone(),
            addressing: addressing.clone(),
        };
        for index in 0..length as usize {
            chain.set_payload(index, offset, bytes);
        }
        Ok(chain)
    }

    pub fn set_payload(&mut self, index: usize, offset: usize, bytes: u32) {
        let is_inline = !self.kind.verb.fetches() && (1..=self.qp.inline()).contains(&bytes);
        let wr = &mut self.wrs[index];
        wr.sge = self.buffer.sge(offset, bytes);
        wr.set_flag(sys::IBV_SEND_INLINE, is_inline);
        self.rotation = SlotRing::at(self.wrs[0].sge.addr);
    }

    /// Makes [`Self::next_slot`] move the WR of a single post through these slots, and its remote address by as much.
    /// [`Self::set_payload`] ends that.
    pub fn rotate_through(&mut self, slots: SlotRange) {
        let wr = &mut self.wrs[0];
        // The NIC never sees the address of an inline send.
        if wr.is_addressed || !wr.is_inline() {
            self.rotation = SlotRing::new(&self.buffer, slots, wr.sge.length);
            wr.sge.addr = self.rotation.current();
        }
    }

    #[inline(always)]
    pub fn next_slot(&mut self) {
        self.wrs[0].rotate(&mut self.rotation);
    }

    pub fn set_signalled(&mut self, index: usize, signalled: bool) {
        self.wrs[index].set_flag(sys::IBV_SEND_SIGNALED, signalled);
    }

    /// `value` is in host order.
    pub fn set_immediate(&mut self, index: usize, value: u32) {
        self.wrs[index].immediate = value.to_be();
    }

    /// Sets the remote address and rkey of a write, a read or an atomic.
    pub fn set_target(&mut self, index: usize, target: RemoteMr, offset: usize) {
        let wr = &mut self.wrs[index];
        (wr.remote_address, wr.rkey) = (target.address.wrapping_add(offset as u64), target.key);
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
        self.set_target(index, target, offset);
        let wr = &mut self.wrs[index];
        (wr.operand, wr.swap) = (operand, swap);
    }

    /// Makes the next post send nothing and return `error`. A caller that could not fill a buffer reports it this way, so
    /// that the polling loop has no further result to test for each message.
    #[cold]
    pub fn fail_next_post(&mut self, error: Error) {
        if !matches!(self.method, Method::Failed(_)) {
            self.method = Method::Failed(error);
        }
    }

    /// Posts the first `count` WRs, with consecutive `wr_id`s from `first_id`.
    #[inline(never)]
    pub fn post(&mut self, first_id: u64, count: u32) -> Result<()> {
        assert!(count > 0);
        let wrs = &self.wrs[..count as usize];
        // SAFETY: the chain holds its QP and the MR of its SGEs, and `new` chose the way for the WRs' kind.
        let status = with_batch!(self, batch => unsafe {
            batch.start();
            // With a constant opcode, the choice among the builders is made once and not for each WR.
            match wrs[0].opcode {
                sys::IBV_WR_RDMA_WRITE => add_each(batch, wrs, first_id, sys::IBV_WR_RDMA_WRITE),
                sys::IBV_WR_SEND => add_each(batch, wrs, first_id, sys::IBV_WR_SEND),
                opcode => add_each(batch, wrs, first_id, opcode),
            }
            batch.complete()
        }, error => return Err(error.clone()));
        returned(status, "post a send")
    }

    /// [`Self::post`] for one WR, in the fewest instructions.
    #[inline(always)]
    pub fn post_first(&mut self, id: u64) -> Result<()> {
        let wr = &self.wrs[0];
        // SAFETY: as in `post`.
        let status = with_batch!(self, batch => unsafe {
            batch.start();
            batch.add(wr, id);
            batch.complete()
        }, error => return Err(error.clone()));
        returned(status, "post a send")
    }

    /// Posts the first WR once for each of `records`, with consecutive `wr_id`s from `first_id`, and moves it to the next
    /// slot each time. Each record is set to what `before_post` gave just before its post. Returns how many were posted,
    /// which is all unless there is an error.
    #[inline(always)]
    pub fn post_singly(
        &mut self,
        first_id: u64,
        records: &[AtomicU64],
        before_post: impl FnMut() -> u64,
    ) -> (usize, Result<()>) {
        let wr = &mut self.wrs[0];
        let rotation = &mut self.rotation;
        // SAFETY: as in `post`.
        let (count, status) = with_batch!(self, batch => unsafe {
            post_each(batch, wr, rotation, first_id, records, before_post)
        }, error => return (0, Err(error.clone())));
        (count, returned(status, "post a send"))
    }
}

/// # Safety
/// As for [`PostBatch::add`], for each WR, which has this opcode.
#[inline(always)]
unsafe fn add_each(
    batch: &mut impl PostBatch,
    wrs: &[Wr],
    first_id: u64,
    opcode: sys::ibv_wr_opcode,
) {
    for (wr, id) in wrs.iter().zip(first_id..) {
        // SAFETY: the caller's promise.
        unsafe { batch.add(&Wr { opcode, ..*wr }, id) };
    }
}

/// # Safety
/// As for [`PostBatch`]'s functions, for the WR in each slot of the rotation.
#[inline(always)]
unsafe fn post_each(
    batch: &mut impl PostBatch,
    wr: &mut Wr,
    rotation: &mut SlotRing,
    first_id: u64,
    records: &[AtomicU64],
    mut before_post: impl FnMut() -> u64,
) -> (usize, c_int) {
    // These copies can stay in registers, since no call or barrier can change them.
    let (mut next, mut ring) = (*wr, *rotation);
    let mut outcome = (records.len(), 0);
    for (record, id) in records.iter().zip(first_id..) {
        let value = before_post();
        // SAFETY: the caller's promise.
        let status = unsafe {
            batch.start();
            batch.add(&next, id);
            batch.complete()
        };
        if status != 0 {
            outcome = ((id - first_id) as usize, status);
            break;
        }
        // The record is stored after the post, because the doorbell waits for earlier stores and this one may miss the cache.
        record.store(value, Relaxed);
        next.rotate(&mut ring);
    }
    (wr.sge.addr, wr.remote_address, *rotation) = (next.sge.addr, next.remote_address, ring);
    outcome
}
