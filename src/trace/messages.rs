//! Matches the posts and completions of one connection and direction, from its journal and the other
//! end's. This is the step that must go in order. It converts no time.

use super::parts::PART_ROWS;
use super::replay::{Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent};
use super::rows::{EndView, JournalStream};
use super::{Sampler, Status, WcValues};
use crate::error::Result;
use crate::plan::{Direction, Pattern, Side, Timestamps};

/// What the journals hold for one row.
#[derive(Clone, Copy)]
pub(super) struct MatchedMessage {
    pub seq: u64,
    pub status: Status,
    pub posted: Option<Posted>,
    pub completed: Option<Completed>,
}

/// The messages of one part.
#[derive(Default)]
pub(super) struct Messages {
    pub list: Vec<MatchedMessage>,
    /// With `--wc-fields`, one for each completion.
    pub wc: Vec<WcValues>,
    /// Where round trips are timed, one for each completion: the request that it answers.
    pub requests: Vec<Option<Posted>>,
}

struct Matcher<'a> {
    stream: JournalStream<'a>,
    has_wc: bool,
    messages: &'a mut Messages,
    flush: &'a mut dyn FnMut(&mut Messages) -> Result<()>,
}

/// Fills `messages` and calls `flush` for each part of the stream, also for one that an error ends.
pub(super) fn match_messages<'a>(
    stream: JournalStream<'a>,
    replay: Replay,
    messages: &'a mut Messages,
    flush: &'a mut dyn FnMut(&mut Messages) -> Result<()>,
) -> Result<()> {
    let mut matcher = Matcher {
        stream,
        has_wc: !stream.plan.wc_fields.is_empty(),
        messages,
        flush,
    };
    let matched = match stream.entry.direction {
        Direction::Tx => matcher.match_sends(replay),
        Direction::Rx => matcher.match_receives(replay),
    };
    matcher.end_part().and(matched)
}

impl<'a> Matcher<'a> {
    #[cold]
    fn end_part(&mut self) -> Result<()> {
        if self.messages.list.is_empty() {
            return Ok(());
        }
        let flushed = (self.flush)(self.messages);
        self.messages.list.clear();
        self.messages.wc.clear();
        self.messages.requests.clear();
        flushed
    }

    #[inline(always)]
    fn add(&mut self, message: MatchedMessage) -> Result<()> {
        self.messages.list.push(message);
        match self.messages.list.len() {
            PART_ROWS => self.end_part(),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn add_uncompleted(&mut self, seq: u64, posted: Option<Posted>, status: Status) -> Result<()> {
        self.add(MatchedMessage {
            seq,
            status,
            posted,
            completed: None,
        })
    }

    #[inline(always)]
    fn add_completed(
        &mut self,
        posted: Option<Posted>,
        completed: Completed,
        wc: &WcValues,
        status: Status,
    ) -> Result<()> {
        if self.has_wc {
            self.messages.wc.push(*wc);
        }
        self.add(MatchedMessage {
            seq: completed.seq,
            status,
            posted,
            completed: Some(completed),
        })
    }

    #[inline(never)]
    fn match_sends(&mut self, mut replay: Replay) -> Result<()> {
        let mut outstanding = Outstanding::default();
        let signal_every = u64::from(self.stream.plan.signal_every);
        let done_below = self.stream.entry.counts.settled_below;
        // Every `signal_every`th send is signalled, and so is the stream's last.
        let is_unsignalled = |seq: u64| {
            signal_every > 1 && !(seq + 1).is_multiple_of(signal_every) && seq + 1 < done_below
        };
        // Outstanding sends below `next_completed` will get no completion, nor will unsignalled ones.
        let is_settled =
            |seq: u64, next_completed: u64| seq < next_completed || is_unsignalled(seq);
        let settle = |matcher: &mut Self, outstanding: &mut Outstanding, next_completed| {
            while let Some(posted) = outstanding.pop_if(|seq| is_settled(seq, next_completed)) {
                let status = if is_unsignalled(posted.seq) {
                    Status::Unsignalled
                } else {
                    Status::Incomplete
                };
                matcher.add_uncompleted(posted.seq, Some(posted), status)?;
            }
            Ok(())
        };
        while let Some(event) = replay.next()? {
            match event {
                ReplayEvent::Posted(posted) => {
                    outstanding.push(posted)?;
                    if signal_every != 1 {
                        settle(self, &mut outstanding, 0)?;
                    }
                }
                ReplayEvent::Completed(completed) => {
                    let is_own = |seq| seq == completed.seq;
                    let mut posted = outstanding.pop_if(|seq| is_own(seq) && !is_unsignalled(seq));
                    if posted.is_none() {
                        settle(self, &mut outstanding, completed.seq)?;
                        posted = outstanding.pop_if(is_own);
                    }
                    self.add_completed(posted, completed, &replay.wc, completed.status.into())?;
                }
            }
        }
        settle(self, &mut outstanding, u64::MAX)
    }

    #[inline(never)]
    fn match_receives(&mut self, replay: Replay) -> Result<()> {
        let JournalStream {
            plan,
            end,
            other,
            entry,
        } = self.stream;
        let posts_of = |end: &'a EndView| {
            let (_, sends) = end.recording.stream(entry.connection, Direction::Tx)?;
            Some(Posts::new(sends))
        };
        let mut posts = other.and_then(posts_of);
        let is_pingpong = plan.pattern == Pattern::Pingpong;
        let has_round_trips = is_pingpong
            && end.recording.manifest.side == Side::Client
            && plan.timestamps != Timestamps::Off;
        let mut requests = has_round_trips.then_some(end).and_then(posts_of);
        // Only datagrams get lost. On a reliable connection a gap is a completion that the library dropped.
        let missing = if plan.transport.can_lose() {
            Status::Lost
        } else {
            Status::Incomplete
        };
        let sampler = Sampler::new(plan, entry.connection);

        let mut arrivals = OrderedArrivals::new(replay, entry.counts.furthest_behind);
        let mut next_seq = 0;
        let mut posted = None;
        loop {
            let arrival = arrivals.next()?;
            let seq = arrival.map_or(entry.counts.settled_below, |arrival| arrival.seq);
            let is_duplicate = arrival.is_some() && seq < next_seq;
            if let Some(posts) = &mut posts {
                let mut skip = |it: Posted| self.add_uncompleted(it.seq, Some(it), missing);
                if arrival.is_some() && !is_duplicate {
                    posted = posts.take(seq, skip)?;
                } else {
                    while let Some(skipped) = posts.next_below(seq)? {
                        skip(skipped)?;
                    }
                }
            } else if !is_pingpong && other.is_none() && end.is_reference {
                // Without the sender's journal, gaps in `seq` give the missing messages. That does
                // not hold for ping-pong, where only the other end knows whether a reply was ever
                // sent. Nor is it done for the other end's journal, whose gaps can be any size.
                for skipped in
                    (next_seq..seq).filter(|&seq| sampler.is_none_or(|sampler| sampler.keeps(seq)))
                {
                    self.add_uncompleted(skipped, None, missing)?;
                }
            }
            let Some(arrival) = arrival else {
                return Ok(());
            };
            next_seq = seq + 1;
            if let Some(requests) = &mut requests {
                let mut request = None;
                if !is_duplicate {
                    request = requests.take(seq, |_| Ok(()))?;
                }
                self.messages.requests.push(request);
            }
            let status = if is_duplicate {
                Status::Duplicate
            } else {
                arrival.status.into()
            };
            self.add_completed(posted, arrival, arrivals.wc(), status)?;
        }
    }
}
