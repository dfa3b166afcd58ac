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

use crate::clock::Ticks;
use crate::plan::{Direction, Plan, Side, Timestamps, WcField};
use crate::splitmix::mix;

pub const KIND_BITS: u32 = Ticks::SPARE_BITS;
pub const POSTED: u64 = 0;
pub const POSTED_LIST: u64 = 1;
pub const DUE: u64 = 2;
pub const NEXT_POST: u64 = 3;
pub const NEXT_COMPLETION: u64 = 4;
pub const FAILED: u64 = 5;
pub const POLLED: u64 = 6;

/// The extra words that a journal holds for each completion, in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalLayout {
    pub ticks: bool,
    pub wallclock: bool,
    /// A word that says whether a tagged message was expected, that is, matched a posted tag.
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

    /// False on any device for the arrivals of write ping-pong, which have no CQE.
    pub fn has_stamps(&self) -> bool {
        self.ticks || self.wallclock
    }

    /// The largest layout that any device could need under this plan.
    pub fn largest(plan: &Plan) -> Self {
        Self {
            ticks: !matches!(plan.timestamps, Timestamps::Host | Timestamps::Off),
            wallclock: plan.timestamps == Timestamps::Wallclock,
            matched: plan.op.is_tagged(),
            fields: plan.wc_fields.clone(),
        }
    }

    /// The most words that one journal needs for `count` messages, unless the run goes wrong.
    pub fn journal_words(&self, plan: &Plan, side: Side, direction: Direction, count: u64) -> u64 {
        let is_sampled = plan.sample > 1;
        let is_ud = plan.transport.can_lose();
        let completion = 2 + self.words();
        let per_message = match direction {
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
        // The sampler's hash keeps only about one message in N, so leave a margin.
        let kept = if is_sampled {
            count.min(count / plan.sample * 5 / 4 + 256)
        } else {
            count
        };
        kept.saturating_mul(per_message)
            .saturating_add(completion + 8)
    }
}

/// Chooses the messages that `--sample` keeps. It uses a hash, so that both ends agree and no post
/// list or pattern aliases with the choice.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    salt: u64,
    max_hash: u64,
}

impl Sampler {
    pub fn new(plan: &Plan, connection: u32) -> Option<Self> {
        (plan.sample > 1).then(|| Self {
            salt: u64::from(connection) << 48,
            max_hash: u64::MAX / plan.sample,
        })
    }

    #[inline]
    pub fn keeps(&self, seq: u64) -> bool {
        mix(self.salt ^ seq) <= self.max_hash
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
        for index in 0..16 {
            let kept = (index..1_600_000)
                .step_by(16)
                .filter(|&seq| sampler.keeps(seq))
                .count();
            assert!((5900..6600).contains(&kept), "{kept} at {index}");
        }
    }
}
