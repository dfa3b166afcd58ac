//! The part of a QP or SRQ that senders map: its state and its receive WRs.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::connection::Connection;
use super::directory::HostMemory;
use super::segment::{AllAtomic, CacheAligned, Segment};
use super::tags::{TAG_WORDS, Tags};
use crate::errno::{Result, require};
use crate::profile::MAX_SGE;
use crate::sys::*;

#[repr(C)]
pub struct QueueHeader {
    /// The QP's or SRQ's number, or 0 once it is destroyed.
    pub number: AtomicU32,
    pub qp_type: AtomicU32,
    pub state: AtomicU32,
    pub domain: AtomicU32,
    pub xrc_domain: AtomicU32,
    pub qkey: AtomicU32,
    pub access: AtomicU32,
    /// Set if rdma_cm connects the QP, in which case its attributes agree with its peer's.
    pub has_cm_id: AtomicU32,
    pub connection: Connection,
    pub scatters_to_cqe: AtomicU32,
    /// The SRQ that holds this QP's receives, or 0.
    pub srq: AtomicU32,
    /// The offset of the CQ on which receives complete, or 0.
    pub recv_cq: AtomicU64,
    /// Set once any message has arrived. iWARP's passive side may not send before that.
    pub has_received: AtomicU32,
    ring_len: AtomicU32,
    max_sge: AtomicU32,
    max_tags: AtomicU32,
    tag_phase: AtomicU64,
    pub taken: AtomicU32,
    pub posted: CacheAligned<AtomicU32>,
}

// SAFETY: the struct contains only atomic integers.
unsafe impl AllAtomic for QueueHeader {}

/// A scatter or gather list. Unused entries have no length.
pub type SgList = [ibv_sge; MAX_SGE];

#[derive(Clone, Copy, Default)]
pub struct RecvWr {
    pub wr_id: u64,
    pub sges: SgList,
}

impl RecvWr {
    /// Splits a message among the SGEs, or returns `None` if it does not fit.
    pub fn scatter<'a>(
        &self,
        mut bytes: &'a [u8],
    ) -> Option<impl Iterator<Item = (ibv_sge, &'a [u8])>> {
        let capacity: usize = self.sges.iter().map(|sge| sge.length as usize).sum();
        (bytes.len() <= capacity).then_some(self.sges.into_iter().filter_map(move |sge| {
            let part = bytes.split_off(..bytes.len().min(sge.length as usize))?;
            (!part.is_empty()).then_some((
                ibv_sge {
                    length: part.len() as u32,
                    ..sge
                },
                part,
            ))
        }))
    }
}

/// A mapping of a QP or SRQ. Its body is a ring of receive WRs, each a `wr_id` and two words for each SGE, followed by
/// the tag list.
pub struct MappedQueue {
    segment: Segment<QueueHeader>,
    // Copied out of the header, which turns to zeros when the owner destroys the queue.
    mask: u32,
    stride: u32,
    max_tags: u32,
}

impl MappedQueue {
    pub fn create(
        host: &HostMemory,
        number: u32,
        max_wr: u32,
        max_sge: u32,
        max_tags: u32,
    ) -> Result<Self> {
        let ring_len = max_wr.next_power_of_two();
        let max_sge = max_sge.max(1);
        let words = (ring_len * (1 + 2 * max_sge)) as usize + max_tags as usize * TAG_WORDS;
        let segment = host.allocate::<QueueHeader>(8 * words)?;
        segment.ring_len.store(ring_len, Relaxed);
        segment.max_sge.store(max_sge, Relaxed);
        segment.max_tags.store(max_tags, Relaxed);
        segment.number.store(number, Relaxed);
        host.directory.queue(number).store(segment.offset, Release);
        Self::from_segment(segment, number)
    }

    pub fn open(host: &HostMemory, number: u32) -> Result<Self> {
        let offset = host.directory.queue(number).load(Acquire);
        require(offset != 0, libc::ENOENT)?;
        Self::from_segment(Segment::open(&host.file, offset)?, number)
    }

    fn from_segment(segment: Segment<QueueHeader>, number: u32) -> Result<Self> {
        let [ring_len, max_sge, max_tags] =
            [&segment.ring_len, &segment.max_sge, &segment.max_tags]
                .map(|field| field.load(SeqCst));
        require(
            segment.number.load(SeqCst) == number && ring_len > 0 && max_sge > 0,
            libc::ENOENT,
        )?;
        Ok(Self {
            segment,
            mask: ring_len - 1,
            stride: 1 + 2 * max_sge,
            max_tags,
        })
    }

    pub fn is_destroyed(&self) -> bool {
        self.number.load(Acquire) == 0
    }

    #[inline]
    pub fn recv_ring(&self) -> RecvRing<'_> {
        RecvRing {
            words: self.segment.body(),
            mask: self.mask,
            stride: self.stride,
        }
    }

    /// Posts receive WR number `index`. Only the queue's owner calls this.
    pub fn post(&self, index: u32, wr_id: u64, sges: &[ibv_sge]) {
        let entry = self.recv_ring().entry(index);
        entry[0].store(wr_id, Relaxed);
        for (position, words) in entry[1..].chunks_exact(2).enumerate() {
            store_sge(
                &words[0],
                &words[1],
                &sges.get(position).copied().unwrap_or_default(),
            );
        }
        self.posted.0.store(index.wrapping_add(1), Release);
    }

    pub fn receive(&self, index: u32) -> RecvWr {
        let entry = self.recv_ring().entry(index);
        let mut receive = RecvWr {
            wr_id: entry[0].load(Relaxed),
            ..RecvWr::default()
        };
        for (sge, words) in receive.sges.iter_mut().zip(entry[1..].chunks_exact(2)) {
            *sge = load_sge(&words[0], &words[1]);
        }
        receive
    }

    /// Consumes the oldest receive WR. Senders call this.
    pub fn take(&self) -> Option<RecvWr> {
        loop {
            let index = self.taken.load(Acquire);
            if index == self.posted.0.load(Acquire) || self.is_destroyed() {
                return None;
            }
            let receive = self.receive(index);
            if self
                .taken
                .compare_exchange(index, index.wrapping_add(1), SeqCst, Relaxed)
                .is_ok()
            {
                return Some(receive);
            }
        }
    }

    pub fn has_receive(&self) -> bool {
        self.taken.load(Acquire) != self.posted.0.load(Acquire)
    }

    pub fn receives_left(&self) -> u32 {
        let taken = self.taken.load(Acquire);
        self.posted.0.load(Acquire).wrapping_sub(taken)
    }

    pub fn tags(&self) -> Option<Tags<'_>> {
        let words = &self.segment.body()[((self.mask + 1) * self.stride) as usize..];
        (self.max_tags > 0).then(|| {
            Tags::new(
                &self.tag_phase,
                &words[..self.max_tags as usize * TAG_WORDS],
            )
        })
    }
}

/// A view of the receive WRs that is small enough for a loop to keep in registers.
#[derive(Clone, Copy)]
pub struct RecvRing<'a> {
    words: &'a [AtomicU64],
    mask: u32,
    stride: u32,
}

impl<'a> RecvRing<'a> {
    #[inline]
    fn entry(self, index: u32) -> &'a [AtomicU64] {
        let start = ((index & self.mask) * self.stride) as usize;
        &self.words[start..start + self.stride as usize]
    }

    /// A receive WR's `wr_id` and its first SGE.
    #[inline]
    pub fn peek(self, index: u32) -> (u64, ibv_sge) {
        let entry = self.entry(index);
        (entry[0].load(Relaxed), load_sge(&entry[1], &entry[2]))
    }
}

impl Deref for MappedQueue {
    type Target = QueueHeader;

    fn deref(&self) -> &QueueHeader {
        &self.segment
    }
}

#[inline]
pub fn store_sge(address: &AtomicU64, length_and_lkey: &AtomicU64, sge: &ibv_sge) {
    let ibv_sge { addr, length, lkey } = *sge;
    address.store(addr, Relaxed);
    length_and_lkey.store((u64::from(lkey) << 32) | u64::from(length), Relaxed);
}

#[inline]
pub fn load_sge(address: &AtomicU64, length_and_lkey: &AtomicU64) -> ibv_sge {
    let length_and_lkey = length_and_lkey.load(Relaxed);
    ibv_sge {
        addr: address.load(Relaxed),
        length: length_and_lkey as u32,
        lkey: (length_and_lkey >> 32) as u32,
    }
}
