//! What the polling loop writes: for each connection and direction, a journal of 64-bit words.
//!
//! Messages are numbered by position, and consecutive completions from one poll share an entry, so
//! a send costs from 9 to 24 bytes. The server's journals go to the client as they are, which makes
//! this format part of the wire protocol.
//!
//! | Entry | First word, above the 3-bit kind | Then |
//! |---|---|---|
//! | `POSTED` | time | |
//! | `POSTED_LIST` | time | the number posted |
//! | `DUE` | the next post's scheduled time | |
//! | `NEXT_POST` | the next post's `seq` | messages in flight before it |
//! | `NEXT_COMPLETION` | the next completion's `seq` | |
//! | `FAILED` | the next completion's vendor code and status | |
//! | `POLLED` | time | the poll's number, size, first index and count; then the layout's words for each |

use serde::{Deserialize, Serialize};

use super::store::Writer;
use crate::clock::Ticks;
use crate::plan::{Direction, Op, Plan, Side, Timestamps, Transport, WcField};
use crate::rdma::{Completion, Completions, CqeExtras};
use crate::splitmix::mix;

pub(super) const KIND_BITS: u32 = Ticks::SPARE_BITS;
pub(super) const POSTED: u64 = 0;
pub(super) const POSTED_LIST: u64 = 1;
pub(super) const DUE: u64 = 2;
pub(super) const NEXT_POST: u64 = 3;
pub(super) const NEXT_COMPLETION: u64 = 4;
pub(super) const FAILED: u64 = 5;
pub(super) const POLLED: u64 = 6;

/// The words that each completion has of its own, in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalLayout {
    pub ticks: bool,
    pub wallclock: bool,
    /// Whether a tagged message was expected.
    pub matched: bool,
    pub fields: Vec<WcField>,
}

impl JournalLayout {
    pub fn words(&self) -> u64 {
        u64::from(self.ticks)
            + u64::from(self.wallclock)
            + u64::from(self.matched)
            + self.fields.len() as u64
    }

    /// The most words that a device could give each completion under this plan.
    pub fn largest(plan: &Plan) -> Self {
        Self {
            ticks: !matches!(plan.timestamps, Timestamps::Host | Timestamps::Off),
            wallclock: plan.timestamps == Timestamps::Wallclock,
            matched: plan.op == Op::Tagged,
            fields: plan.wc_fields.clone(),
        }
    }

    /// The most words that one journal needs for `count` messages, unless the run goes wrong.
    pub fn journal_words(&self, plan: &Plan, side: Side, direction: Direction, count: u64) -> u64 {
        let is_sampled = plan.sample > 1;
        let is_ud = plan.transport == Transport::Ud;
        let completion = 2 + self.words();
        let each = match direction {
            Direction::Rx => completion + u64::from(is_sampled || is_ud),
            Direction::Tx => {
                let renumbered = if is_sampled || (is_ud && side == Side::Server) {
                    3
                } else {
                    0
                };
                let completion = if plan.signal_every > 1 {
                    (completion + 1).div_ceil(plan.signal_every.into())
                } else {
                    completion
                };
                1 + u64::from(plan.is_paced(side)) + renumbered + completion
            }
        };
        // A hash keeps about one in N, not exactly.
        let kept = if is_sampled {
            count.min(count / plan.sample * 5 / 4 + 256)
        } else {
            count
        };
        kept.saturating_mul(each).saturating_add(completion + 8)
    }
}

/// `--sample`: chooses by a hash, so that both ends agree and no post list or pattern aliases with it.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    salt: u64,
    most: u64,
}

impl Sampler {
    pub fn new(plan: &Plan, connection: u32) -> Option<Self> {
        (plan.sample > 1).then(|| Self {
            salt: u64::from(connection) << 48,
            most: u64::MAX / plan.sample,
        })
    }

    #[inline]
    pub fn keeps(&self, seq: u64) -> bool {
        mix(self.salt ^ seq) <= self.most
    }
}

/// A poll that returned messages.
#[derive(Clone, Copy)]
pub struct Poll<'a> {
    pub at: Ticks,
    pub number: u64,
    pub found: &'a Completions,
}

pub struct PostPlace<'a>(&'a mut u64);

impl PostPlace<'_> {
    #[inline(always)]
    pub fn set(self, at: Ticks) {
        *self.0 = at.0 << KIND_BITS | POSTED;
    }
}

pub struct Journal {
    words: Writer,
    next_completion: u64,
    sampler: Option<Sampler>,
    has_details: bool,
    layout: JournalLayout,
}

impl Journal {
    pub fn new(words: Writer, layout: JournalLayout, sampler: Option<Sampler>) -> Self {
        Self {
            words,
            next_completion: 0,
            sampler,
            has_details: layout.words() > 0,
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

    /// `count` messages from `seq` on were posted, behind `in_flight` others.
    #[inline(always)]
    pub fn posted(&mut self, seq: u64, count: u32, in_flight: u64, at: Ticks, due: Option<Ticks>) {
        match self.sampler {
            None => self.write_post(count, at, due),
            Some(sampler) => {
                self.sample_posts(sampler, seq..seq + u64::from(count), in_flight, at, due)
            }
        }
    }

    /// Places for the times of the next single posts, in a run that is not paced or sampled: `wanted`, or fewer but
    /// at least one. [`Journal::keep_posts`] must follow.
    #[inline(always)]
    pub fn post_places(&mut self, wanted: usize) -> impl Iterator<Item = PostPlace<'_>> {
        self.words.room(wanted).iter_mut().map(PostPlace)
    }

    /// This many of those posts were made.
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

    /// The next post is not the one after the last.
    pub fn renumber(&mut self, seq: u64, in_flight: u64) {
        self.entry(NEXT_POST, seq);
        self.words.push(in_flight);
    }

    /// The poll's completions from `index` on were `count` consecutive messages from `seq` on.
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

    /// A failure is recorded whether or not it is in the sample.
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
        if self.has_details {
            self.write_details(poll.found, index..index + count);
        }
    }

    #[inline(never)]
    fn write_details(&mut self, found: &Completions, places: std::ops::Range<usize>) {
        let Self { words, layout, .. } = self;
        for (completion, extras) in found.entries()[places.clone()]
            .iter()
            .zip(&found.extras()[places])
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
            layout
                .fields
                .iter()
                .for_each(|&field| words.push(field_value(field, completion, extras)));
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
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_even_across_a_post_lists_places() {
        let sampler = Sampler::new(
            &Plan {
                sample: 16,
                ..Plan::default()
            },
            3,
        )
        .unwrap();
        for place in 0..16 {
            let kept = (place..1_600_000)
                .step_by(16)
                .filter(|&seq| sampler.keeps(seq))
                .count();
            assert!((5900..6600).contains(&kept), "{kept} at {place}");
        }
    }
}
