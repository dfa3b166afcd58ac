//! The iterations, peak and average of a bandwidth test.

use serde::{Deserialize, Serialize};

use super::timed::{CompletionCounter, TimedCount};
use super::{EndFigures, RowFigures, for_each_of, too_few_messages};
use crate::compat::perftest::line::CommandLine;
use crate::error::Result;
use crate::plan::{Direction, Side};
use crate::trace::Rows;
use crate::units::format_count;

/// The peak needs every post and completion in memory, at 24 bytes for each message.
const MAX_MESSAGES_FOR_PEAK: u64 = 1 << 21;

/// One end's figures, in messages a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MessageRates {
    /// Over all QPs.
    pub iterations: u64,
    /// 0 if it was not measured, as in perftest.
    pub peak: f64,
    pub average: f64,
}

/// The highest rate over any range of messages, from the post of its first to the completion of its
/// last. Messages are numbered over all QPs, in the order of posting and of completing.
///
/// Each pass finds the range that most exceeds the best rate so far (Dinkelbach's method), so a few
/// passes replace a search of all pairs.
pub(super) fn peak_rate(mut posts: Vec<i64>, mut completions: Vec<(i64, u64)>) -> f64 {
    posts.sort_unstable();
    completions.sort_unstable();
    let mut best_per_ns = 0.0;
    loop {
        // The best range's excess over `best_per_ns`, in messages, and its rate.
        let mut best_range = (0.0, best_per_ns);
        let excess = |messages: usize, span_ns: f64| messages as f64 - best_per_ns * span_ns;
        let (mut first, mut done) = (0, 0);
        for &(polled, messages) in &completions {
            let until = posts.len().min(done + messages as usize);
            for candidate in done..until {
                if excess(
                    candidate - first,
                    posts[candidate] as f64 - posts[first] as f64,
                ) < 0.0
                {
                    first = candidate;
                }
            }
            done = until;
            let Some(&posted) = posts.get(first).filter(|&&posted| posted < polled) else {
                continue;
            };
            let span_ns = polled as f64 - posted as f64;
            if excess(done - first, span_ns) > best_range.0 {
                best_range = (
                    excess(done - first, span_ns),
                    (done - first) as f64 / span_ns,
                );
            }
        }
        if best_range.1 <= best_per_ns {
            return best_per_ns * 1e9;
        }
        best_per_ns = best_range.1;
    }
}

/// The rates of a run with a count. A sender's time runs from its first post, and a receiver's from
/// its first poll.
fn counted_rates(
    rows: &(impl Rows + ?Sized),
    stream: (Side, Direction),
    has_peak: bool,
) -> Result<MessageRates> {
    let (mut posts, mut completions) = (Vec::new(), Vec::new());
    let (mut first_post, mut first_poll, mut last_poll) = (i64::MAX, i64::MAX, i64::MIN);
    let mut iterations = 0;
    let mut counter = CompletionCounter::default();
    for_each_of(rows, stream, |row| {
        first_post = first_post.min(row.posted_ns.unwrap_or(i64::MAX));
        let completion = counter.count(row);
        if let Some((polled, messages)) = completion {
            (first_poll, last_poll) = (first_poll.min(polled), last_poll.max(polled));
            iterations += messages;
        }
        if has_peak && (posts.len() as u64) < MAX_MESSAGES_FOR_PEAK {
            posts.extend(row.posted_ns);
            completions.extend(completion);
        }
        Ok(())
    })?;
    // If one poll returned every receive, only the sender's first post gives a start.
    let start = match stream.1 {
        Direction::Rx if first_poll < last_poll => first_poll,
        _ => first_post,
    };
    if last_poll <= start {
        return Err(too_few_messages());
    }
    Ok(MessageRates {
        iterations,
        peak: peak_rate(posts, completions),
        average: iterations as f64 * 1e9 / (last_poll as f64 - start as f64),
    })
}

pub(super) fn measure(
    rows: &(impl Rows + ?Sized),
    line: &CommandLine,
    side: Side,
) -> Result<EndFigures> {
    let sends = line.is_bidirectional || side == line.active_side();
    let direction = if sends { Direction::Tx } else { Direction::Rx };
    let mut hidden = Vec::new();
    let mut window_ns = None;
    let (own, other) = if let Some(iterations) = line.iterations() {
        let mut has_peak = sends && line.measures_peak();
        if has_peak && iterations * u64::from(line.qps) > MAX_MESSAGES_FOR_PEAK {
            has_peak = false;
            let limit = format_count(MAX_MESSAGES_FOR_PEAK);
            hidden.push(format!(
                "the peak is not measured over more than {limit} messages"
            ));
        }
        let rates = |side| counted_rates(rows, (side, direction), has_peak);
        (
            rates(side)?,
            line.is_bidirectional
                .then(|| rates(side.other()))
                .transpose()?,
        )
    } else {
        // Where both ends see both directions, each counts its receives among its iterations.
        let counts_both = line.is_bidirectional && !line.op.is_one_sided();
        let directions = if counts_both {
            Direction::ALL
        } else {
            &[direction]
        };
        let count = |side| TimedCount::of(rows, line, side, directions);
        let rates = |count: &TimedCount| MessageRates {
            iterations: count.inside,
            peak: 0.0,
            average: count.inside as f64 / count.seconds(),
        };
        let own = count(side)?;
        let other = (line.is_bidirectional && !counts_both)
            .then(|| count(side.other()))
            .transpose()?;
        hidden.extend(own.hidden(line));
        window_ns = Some(own.window_ns.clone());
        (rates(&own), other.as_ref().map(rates))
    };
    Ok(EndFigures {
        row: RowFigures::Bandwidth { own, other },
        gaps: None,
        window_ns,
        hidden,
    })
}
