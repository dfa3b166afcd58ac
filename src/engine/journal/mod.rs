//! Writes what the polling loop records. `trace/journal.rs` has the format.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::Ticks;
use crate::plan::WcField;
use crate::rdma::{Completion, Completions, CqeExtras};
use crate::trace::journal::{
    DUE, FAILED, KIND_BITS, NEXT_COMPLETION, NEXT_POST, POLLED, POSTED, POSTED_LIST,
};
use crate::trace::{JournalLayout, Sampler, Writer};

/// One poll of a CQ that returned CQEs to record.
#[derive(Clone, Copy)]
pub struct Poll<'a> {
    pub at: Ticks,
    pub number: u64,
    pub found: &'a Completions,
}

pub struct Journal {
    words: Writer,
    next_completion: u64,
    sampler: Option<Sampler>,
    has_details: bool,
    /// Whether the only detail is the NIC's timestamp, as it is by default.
    has_only_ticks: bool,
    layout: JournalLayout,
}

impl Journal {
    pub fn new(words: Writer, layout: JournalLayout, sampler: Option<Sampler>) -> Self {
        Self {
            words,
            next_completion: 0,
            sampler,
            has_details: layout.words() > 0,
            has_only_ticks: layout.ticks && layout.words() == 1,
            layout,
        }
    }

    pub fn into_writer(self) -> Writer {
        self.words
    }

    #[inline(always)]
    fn entry(&mut self, kind: u64, value: u64) {
        self.words.push(value << KIND_BITS | kind);
    }

    /// Records a post of `count` messages from `seq` on, made while `in_flight` others were
    /// outstanding.
    #[inline(always)]
    pub fn posted(&mut self, seq: u64, count: u32, in_flight: u64, at: Ticks, due: Option<Ticks>) {
        match self.sampler {
            None => self.write_post(count, at, due),
            Some(sampler) => {
                self.sample_posts(sampler, seq..seq + u64::from(count), in_flight, at, due)
            }
        }
    }

    /// Reserves a word for each of the next single posts, in a run that is neither paced nor sampled. It gives `wanted`
    /// words, or fewer at the end of a chunk, but at least one. Each takes a [`Journal::post_word`], and
    /// [`Journal::keep_posts`] must be called afterwards.
    #[inline(always)]
    pub fn room_for_posts(&mut self, wanted: usize) -> &[AtomicU64] {
        self.words.room(wanted)
    }

    #[inline(always)]
    pub fn post_word(at: Ticks) -> u64 {
        at.0 << KIND_BITS | POSTED
    }

    /// Commits the first `count` words from [`Journal::room_for_posts`].
    #[inline(always)]
    pub fn keep_posts(&mut self, count: usize) {
        self.words.keep(count);
    }

    #[inline(always)]
    fn write_post(&mut self, count: u32, at: Ticks, due: Option<Ticks>) {
        if let Some(due) = due {
            self.entry(DUE, due.0);
        }
        if count == 1 {
            self.entry(POSTED, at.0);
        } else {
            self.entry(POSTED_LIST, at.0);
            self.words.push(count.into());
        }
    }

    #[inline(never)]
    fn sample_posts(
        &mut self,
        sampler: Sampler,
        seqs: std::ops::Range<u64>,
        in_flight: u64,
        at: Ticks,
        due: Option<Ticks>,
    ) {
        for (seq, in_flight) in seqs.zip(in_flight..).filter(|&(seq, _)| sampler.keeps(seq)) {
            self.renumber(seq, in_flight);
            self.write_post(1, at, due);
        }
    }

    /// Records the `seq` of the next post, when it does not follow the last one recorded.
    pub fn renumber(&mut self, seq: u64, in_flight: u64) {
        self.entry(NEXT_POST, seq);
        self.words.push(in_flight);
    }

    /// Records that `count` CQEs of the poll, from `index` on, completed consecutive messages from
    /// `seq` on.
    #[inline(always)]
    pub fn completed(&mut self, seq: u64, poll: Poll, index: usize, count: usize) {
        let Some(sampler) = self.sampler else {
            return self.write_completions(seq, poll, index, count);
        };
        for (seq, index) in (seq..)
            .zip(index..index + count)
            .filter(|&(seq, _)| sampler.keeps(seq))
        {
            self.write_completions(seq, poll, index, 1);
        }
    }

    /// Records a failed CQE, whether or not its message is in the sample.
    #[cold]
    pub fn failed(&mut self, seq: u64, poll: Poll, index: usize) {
        let completion = &poll.found.entries()[index];
        self.entry(
            FAILED,
            u64::from(completion.raw().vendor_err) << 8 | u64::from(completion.status().0),
        );
        self.write_completions(seq, poll, index, 1);
    }

    #[inline(always)]
    fn write_completions(&mut self, seq: u64, poll: Poll, index: usize, count: usize) {
        if seq != self.next_completion {
            self.entry(NEXT_COMPLETION, seq);
        }
        self.next_completion = seq + count as u64;
        self.entry(POLLED, poll.at.0);
        let size = poll.found.count();
        self.words
            .push(poll.number << 24 | ((size - 1) << 16 | index << 8 | (count - 1)) as u64);
        if self.has_only_ticks {
            self.write_ticks(&poll.found.extras()[index..index + count]);
        } else if self.has_details {
            self.write_details(poll.found, index..index + count);
        }
    }

    #[inline(always)]
    fn write_ticks(&mut self, mut extras: &[CqeExtras]) {
        while !extras.is_empty() {
            let room = self.words.room(extras.len());
            let count = room.len();
            for (word, extras) in room.iter().zip(extras) {
                word.store(extras.ticks, Relaxed);
            }
            self.words.keep(count);
            extras = &extras[count..];
        }
    }

    #[inline(never)]
    fn write_details(&mut self, found: &Completions, indices: std::ops::Range<usize>) {
        let Self { words, layout, .. } = self;
        for (completion, extras) in found.entries()[indices.clone()]
            .iter()
            .zip(&found.extras()[indices])
        {
            if layout.ticks {
                words.push(extras.ticks);
            }
            if layout.wallclock {
                words.push(extras.wallclock);
            }
            if layout.matched {
                words.push(completion.is_tag_match().into());
            }
            for &field in &layout.fields {
                words.push(field_value(field, completion, extras));
            }
        }
    }
}

fn field_value(field: WcField, completion: &Completion, extras: &CqeExtras) -> u64 {
    let wc = completion.raw();
    match field {
        WcField::Opcode => wc.opcode.into(),
        WcField::Flags => wc.wc_flags.into(),
        WcField::Imm => completion.immediate().unwrap_or_default().into(),
        WcField::QpNum => wc.qp_num.into(),
        WcField::SrcQp => wc.src_qp.into(),
        WcField::Slid => wc.slid.into(),
        WcField::Sl => wc.sl.into(),
        WcField::DlidPathBits => wc.dlid_path_bits.into(),
        WcField::PkeyIndex => wc.pkey_index.into(),
        WcField::Cvlan => extras.cvlan.into(),
        WcField::FlowTag => extras.flow_tag.into(),
        WcField::Tag => extras.tag,
        WcField::VendorErr => wc.vendor_err.into(),
    }
}

#[cfg(test)]
mod round_trip;
