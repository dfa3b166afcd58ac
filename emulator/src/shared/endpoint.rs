//! A QP or an SRQ as senders see it: its state, and its posted receives.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::directory::Host;
use super::segment::{Atomics, OwnLine, Segment};
use super::tags::{TAG_WORDS, Tags};
use crate::errno::{Result, require};
use crate::profile::MAX_SGE;
use crate::sys::*;

#[repr(C)]
pub struct Header {
    /// 0 once it is destroyed.
    pub number: AtomicU32,
    pub qp_type: AtomicU32,
    pub state: AtomicU32,
    pub domain: AtomicU32,
    pub xrc_domain: AtomicU32,
    pub qkey: AtomicU32,
    pub access: AtomicU32,
    /// The SRQ that holds this QP's receives, or 0.
    pub srq: AtomicU32,
    /// The offset of the inbox where receives complete, or 0.
    pub inbox: AtomicU64,
    pub takes_express: AtomicU32,
    /// Set once anything has arrived.
    pub heard: AtomicU32,
    ring_len: AtomicU32,
    max_sge: AtomicU32,
    max_tags: AtomicU32,
    tag_phase: AtomicU64,
    pub taken: AtomicU32,
    pub posted: OwnLine<AtomicU32>,
}

// SAFETY: only atomic integers.
unsafe impl Atomics for Header {}

/// A scatter or gather list. Unused entries have no length.
pub type Spans = [ibv_sge; MAX_SGE];

#[derive(Clone, Copy, Default)]
pub struct Receive {
    pub wr_id: u64,
    pub spans: Spans,
}

impl Receive {
    /// Pairs each part of a message with the place where it lands, or gives `None` if the message does not fit.
    pub fn scatter<'a>(
        &self,
        mut bytes: &'a [u8],
    ) -> Option<impl Iterator<Item = (ibv_sge, &'a [u8])>> {
        let room: usize = self.spans.iter().map(|span| span.length as usize).sum();
        (bytes.len() <= room).then_some(self.spans.into_iter().filter_map(move |span| {
            let part = bytes.split_off(..bytes.len().min(span.length as usize))?;
            (!part.is_empty()).then_some((
                ibv_sge {
                    length: part.len() as u32,
                    ..span
                },
                part,
            ))
        }))
    }
}

/// The body is a ring of receives, each a `wr_id` and two words for each SGE, and then the tags.
pub struct Endpoint {
    segment: Segment<Header>,
    // Copied out of the header, which turns to zeros when the owner destroys the queue.
    mask: u32,
    stride: u32,
    max_tags: u32,
}

impl Endpoint {
    pub fn create(
        host: &Host,
        number: u32,
        max_wr: u32,
        max_sge: u32,
        max_tags: u32,
    ) -> Result<Self> {
        let ring_len = max_wr.next_power_of_two();
        let max_sge = max_sge.max(1);
        let words = (ring_len * (1 + 2 * max_sge)) as usize + max_tags as usize * TAG_WORDS;
        let segment = host.allocate::<Header>(8 * words)?;
        segment.ring_len.store(ring_len, Relaxed);
        segment.max_sge.store(max_sge, Relaxed);
        segment.max_tags.store(max_tags, Relaxed);
        segment.number.store(number, Relaxed);
        host.directory.queue(number).store(segment.offset, Release);
        Self::from_segment(segment, number)
    }

    pub fn open(host: &Host, number: u32) -> Result<Self> {
        let offset = host.directory.queue(number).load(Acquire);
        require(offset != 0, libc::ENOENT)?;
        Self::from_segment(Segment::open(&host.file, offset)?, number)
    }

    fn from_segment(segment: Segment<Header>, number: u32) -> Result<Self> {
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
    pub fn ring(&self) -> Ring<'_> {
        Ring {
            words: self.segment.body(),
            mask: self.mask,
            stride: self.stride,
        }
    }

    /// Posts receive number `index`, for the owner.
    pub fn post(&self, index: u32, wr_id: u64, spans: &[ibv_sge]) {
        let entry = self.ring().entry(index);
        entry[0].store(wr_id, Relaxed);
        for (position, words) in entry[1..].chunks_exact(2).enumerate() {
            store_span(
                &words[0],
                &words[1],
                &spans.get(position).copied().unwrap_or_default(),
            );
        }
        self.posted.0.store(index.wrapping_add(1), Release);
    }

    pub fn receive(&self, index: u32) -> Receive {
        let entry = self.ring().entry(index);
        let mut receive = Receive {
            wr_id: entry[0].load(Relaxed),
            ..Receive::default()
        };
        for (span, words) in receive.spans.iter_mut().zip(entry[1..].chunks_exact(2)) {
            *span = load_span(&words[0], &words[1]);
        }
        receive
    }

    /// Takes the oldest receive, for a sender.
    pub fn take(&self) -> Option<Receive> {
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

/// The receives, in a form that a loop can keep in registers.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    words: &'a [AtomicU64],
    mask: u32,
    stride: u32,
}

impl<'a> Ring<'a> {
    #[inline]
    fn entry(self, index: u32) -> &'a [AtomicU64] {
        let start = ((index & self.mask) * self.stride) as usize;
        // SAFETY: `create` made room for the whole ring, and an entry has at least three words.
        unsafe {
            std::hint::assert_unchecked(self.stride >= 3);
            self.words
                .get_unchecked(start..start + self.stride as usize)
        }
    }

    /// A receive's `wr_id` and its first span.
    #[inline]
    pub fn peek(self, index: u32) -> (u64, ibv_sge) {
        let entry = self.entry(index);
        (entry[0].load(Relaxed), load_span(&entry[1], &entry[2]))
    }

    /// The receives from `index` to the ring's end, if each has room for just one SGE.
    #[inline(always)]
    pub fn simple_from(self, index: u32) -> &'a [[AtomicU64; 3]] {
        if self.stride == 3 {
            &self.words.as_chunks().0[(index & self.mask) as usize..=self.mask as usize]
        } else {
            &[]
        }
    }
}

impl Deref for Endpoint {
    type Target = Header;

    fn deref(&self) -> &Header {
        &self.segment
    }
}

#[inline]
pub fn store_span(address: &AtomicU64, rest: &AtomicU64, span: &ibv_sge) {
    let ibv_sge { addr, length, lkey } = *span;
    address.store(addr, Relaxed);
    rest.store((u64::from(lkey) << 32) | u64::from(length), Relaxed);
}

#[inline]
pub fn load_span(address: &AtomicU64, rest: &AtomicU64) -> ibv_sge {
    let rest = rest.load(Relaxed);
    ibv_sge {
        addr: address.load(Relaxed),
        length: rest as u32,
        lkey: (rest >> 32) as u32,
    }
}
