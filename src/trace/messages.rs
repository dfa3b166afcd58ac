//! Matches the posts and completions of one connection and direction, from its journal and the other
//! end's. This is the step that must go in order. It converts no time.

use super::parts::PART_ROWS;
use super::replay::{Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent};
use super::rows::{EndView, JournalStream};
use super::{Sampler, Status, WcValues};
use crate::error::Result;
use crate::plan::{Direction, Pattern, Side, Timestamps};

const MAX_PART_ROWS: usize = PART_ROWS * 3 / 2;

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

#[derive(Clone)]
pub(super) struct SendsCursor<'a> {
    replay: Replay<'a>,
    outstanding: Outstanding,
}

#[derive(Clone)]
pub(super) struct ReceivesCursor<'a> {
    arrivals: OrderedArrivals<'a>,
    /// The other end's.
    posts: Option<Posts<'a>>,
    /// This end's posts, where round trips are timed.
    requests: Option<Posts<'a>>,
    next_seq: u64,
    /// The last arrival's post, which its duplicates share.
    posted: Option<Posted>,
}

/// How far a stream has been matched. A clone goes on from the same place.
#[derive(Clone)]
pub(super) enum MatchCursor<'a> {
    Sends(Box<SendsCursor<'a>>),
    Receives(Box<ReceivesCursor<'a>>),
}

impl<'a> MatchCursor<'a> {
    pub fn at_start(stream: JournalStream<'a>) -> Self {
        let JournalStream {
            plan, end, entry, ..
        } = stream;
        let replay = Replay::new(stream.journal, end.recording.layout(entry.direction));
        if entry.direction == Direction::Tx {
            let outstanding = Outstanding::default();
            return Self::Sends(Box::new(SendsCursor {
                replay,
                outstanding,
            }));
        }
        let posts_of = |end: &'a EndView| {
            let (_, sends) = end.recording.stream(entry.connection, Direction::Tx)?;
            Some(Posts::new(sends))
        };
        let has_round_trips = plan.pattern == Pattern::Pingpong
            && end.recording.manifest.side == Side::Client
            && plan.timestamps != Timestamps::Off;
        Self::Receives(Box::new(ReceivesCursor {
            arrivals: OrderedArrivals::new(replay, entry.counts.furthest_behind),
            posts: stream.other.and_then(posts_of),
            requests: has_round_trips.then_some(end).and_then(posts_of),
            next_seq: 0,
            posted: None,
        }))
    }

    /// The memory that a clone takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Sends(sends) => size_of::<SendsCursor>() + sends.outstanding.bytes(),
            Self::Receives(receives) => {
                size_of::<ReceivesCursor>() + receives.arrivals.held_bytes()
            }
        }
    }

    /// Fills the empty `messages` and calls `flush` for each part, also for one that an error ends.
    /// Stops as soon as the cursor is between two parts. Returns false at the stream's end.
    pub fn advance(
        &mut self,
        stream: JournalStream<'_>,
        messages: &mut Messages,
        flush: &mut dyn FnMut(&mut Messages) -> Result<()>,
    ) -> Result<bool> {
        let mut matcher = Matcher {
            stream,
            has_wc: !stream.plan.wc_fields.is_empty(),
            messages: std::mem::take(messages),
            flush,
        };
        let has_more = match self {
            Self::Sends(sends) => matcher.match_sends(sends),
            Self::Receives(receives) => matcher.match_receives(receives),
        };
        let flushed = matcher.end_part();
        *messages = matcher.messages;
        flushed.and(has_more)
    }
}

struct Matcher<'a> {
    stream: JournalStream<'a>,
    has_wc: bool,
    messages: Messages,
    flush: &'a mut dyn FnMut(&mut Messages) -> Result<()>,
}

impl Matcher<'_> {
    #[cold]
    fn end_part(&mut self) -> Result<()> {
        if self.messages.list.is_empty() {
            return Ok(());
        }
        let flushed = (self.flush)(&mut self.messages);
        self.messages.list.clear();
        self.messages.wc.clear();
        self.messages.requests.clear();
        flushed
    }

    /// A part ends after a completion, where the cursor can stop. Only a long run of messages
    /// without one is cut elsewhere.
    fn has_whole_part(&self) -> bool {
        self.messages.list.len() >= PART_ROWS
    }

    #[inline(always)]
    fn add_uncompleted(&mut self, seq: u64, posted: Option<Posted>, status: Status) -> Result<()> {
        self.messages.list.push(MatchedMessage {
            seq,
            status,
            posted,
            completed: None,
        });
        match self.messages.list.len() {
            MAX_PART_ROWS.. => self.end_part(),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn add_completed(
        &mut self,
        posted: Option<Posted>,
        completed: Completed,
        wc: &WcValues,
        status: Status,
    ) {
        if self.has_wc {
            self.messages.wc.push(*wc);
        }
        self.messages.list.push(MatchedMessage {
            seq: completed.seq,
            status,
            posted,
            completed: Some(completed),
        });
    }

    #[inline(never)]
    fn match_sends(&mut self, sends: &mut SendsCursor) -> Result<bool> {
        let SendsCursor {
            replay,
            outstanding,
        } = sends;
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
                        settle(self, outstanding, 0)?;
                    }
                }
                ReplayEvent::Completed(completed) => {
                    let is_own = |seq| seq == completed.seq;
                    let mut posted = outstanding.pop_if(|seq| is_own(seq) && !is_unsignalled(seq));
                    if posted.is_none() {
                        settle(self, outstanding, completed.seq)?;
                        posted = outstanding.pop_if(is_own);
                    }
                    self.add_completed(posted, completed, &replay.wc, completed.status.into());
                    if self.has_whole_part() {
                        return Ok(true);
                    }
                }
            }
        }
        settle(self, outstanding, u64::MAX).map(|()| false)
    }

    #[inline(never)]
    fn match_receives(&mut self, receives: &mut ReceivesCursor) -> Result<bool> {
        let ReceivesCursor {
            arrivals,
            posts,
            requests,
            next_seq,
            posted,
        } = receives;
        let JournalStream {
            plan,
            end,
            other,
            entry,
            ..
        } = self.stream;
        let is_pingpong = plan.pattern == Pattern::Pingpong;
        // Only datagrams get lost. On a reliable connection a gap is a completion that the library dropped.
        let missing = if plan.transport.can_lose() {
            Status::Lost
        } else {
            Status::Incomplete
        };
        let sampler = Sampler::new(plan, entry.connection);

        loop {
            let arrival = arrivals.next()?;
            let seq = arrival.map_or(entry.counts.settled_below, |arrival| arrival.seq);
            let is_duplicate = arrival.is_some() && seq < *next_seq;
            if let Some(posts) = posts {
                let mut skip = |it: Posted| self.add_uncompleted(it.seq, Some(it), missing);
                if arrival.is_some() && !is_duplicate {
                    *posted = posts.take(seq, skip)?;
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
                    (*next_seq..seq).filter(|&seq| sampler.is_none_or(|sampler| sampler.keeps(seq)))
                {
                    self.add_uncompleted(skipped, None, missing)?;
                }
            }
            let Some(arrival) = arrival else {
                return Ok(false);
            };
            *next_seq = seq + 1;
            if let Some(requests) = requests {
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
            self.add_completed(*posted, arrival, arrivals.wc(), status);
            if self.has_whole_part() {
                return Ok(true);
            }
        }
    }
}
