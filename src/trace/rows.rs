//! Makes the rows of one connection and direction from its messages, by converting their times.

use super::clock_mapping::{ClockMapping, Placed};
use super::messages::{MatchedMessage, Messages};
use super::parts::RowBuffer;
use super::replay::{Completed, Posted};
use super::stamps::{Stamp, StampRange, Stamps};
use super::{Batch, JournalLayout, Recording, Row, Status, Stored, StreamEntry, WcStatus};
use crate::clock::{CountAtPoll, HostNs, NicNs, RunNs, Ticks};
use crate::error::Result;
use crate::plan::{Direction, Plan, Timestamps};

/// An end's recording, with what is needed to read its times.
pub(super) struct EndView {
    pub recording: Recording,
    pub timeline: ClockMapping,
    pub stamps: Stamps,
    /// Whether this process made the recording. Any other came over the network.
    pub is_reference: bool,
}

/// One connection and direction at one end.
#[derive(Clone, Copy)]
pub(super) struct JournalStream<'a> {
    pub plan: &'a Plan,
    pub end: &'a EndView,
    pub other: Option<&'a EndView>,
    pub entry: &'a StreamEntry,
    pub journal: &'a Stored,
}

/// It has its own copies of the clocks' fits, since each remembers where it was last read.
pub(super) struct RowMaker<'a> {
    stream: JournalStream<'a>,
    layout: &'a JournalLayout,
    timeline: ClockMapping,
    /// The timeline of the end that posted the messages.
    sender: ClockMapping,
    stamps: Stamps,
    /// The number of polling threads on this side, and the index of this stream's thread. Together
    /// they turn a thread's poll number into one that is unique on its side.
    threads: u64,
    thread_index: u64,
    is_timed: bool,
    /// The last poll's time, which most rows share with the row before.
    polled: PollTime,
}

/// A poll's time in ticks, in nanoseconds, on the run's timeline and on the NIC's counter.
#[derive(Clone, Copy)]
struct PollTime {
    ticks: Ticks,
    host_ns: HostNs,
    placed: Placed,
    count: CountAtPoll,
}

impl PollTime {
    #[inline(never)]
    fn of(ticks: Ticks, timeline: &ClockMapping, stamps: &Stamps) -> Self {
        let host_ns = timeline.host_ns(ticks);
        Self {
            ticks,
            host_ns,
            placed: timeline.place(host_ns),
            count: stamps.count_at_poll(host_ns),
        }
    }
}

/// The error bound of an interval whose ends are on two clocks, rounded up.
#[inline(always)]
fn joint_bound(here: Option<f64>, there: Option<f64>) -> Option<i64> {
    Some((here? + there? + 0.999) as i64)
}

impl<'a> RowMaker<'a> {
    pub fn new(stream: JournalStream<'a>) -> Self {
        let JournalStream { end, entry, .. } = stream;
        let manifest = &end.recording.manifest;
        let layout = end.recording.layout(entry.direction);
        let threads = u64::from(manifest.threads.max(1));
        let sender = match entry.direction {
            Direction::Tx => end,
            // Without the other end, no arrival has a post.
            Direction::Rx => stream.other.unwrap_or(end),
        };
        let timeline = end.timeline.clone();
        let stamps = if layout.has_stamps() {
            end.stamps.clone()
        } else {
            Stamps::Unused
        };
        Self {
            stream,
            layout,
            polled: PollTime::of(manifest.started, &timeline, &stamps),
            timeline,
            sender: sender.timeline.clone(),
            stamps,
            threads,
            thread_index: u64::from(entry.connection) % threads,
            is_timed: stream.plan.timestamps != Timestamps::Off,
        }
    }

    /// Whether a row depends on those before it, so that one maker must make all of the stream's.
    pub fn needs_every_message(&self) -> bool {
        self.stamps.counts_wraps()
    }

    pub fn make_rows(&mut self, messages: &Messages, buffer: &mut RowBuffer) -> Result<()> {
        let mut wc = messages.wc.iter();
        let mut requests = messages.requests.iter();
        for message in &messages.list {
            buffer.push_with(|row| {
                let posted = self.set_post(row, message);
                clear_completion(row);
                if let Some(completed) = &message.completed {
                    let done = self.set_completion(row, completed, posted);
                    if let Some(wc) = wc.next() {
                        row.wc = *wc;
                    }
                    if let Some(request) = requests.next() {
                        self.set_round_trip(row, request.as_ref(), done);
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Returns the time of the post, if it is known.
    #[inline(always)]
    fn set_post(&self, row: &mut Row, message: &MatchedMessage) -> Option<Placed> {
        row.side = self.stream.end.recording.manifest.side;
        row.connection = self.stream.entry.connection;
        row.direction = self.stream.entry.direction;
        row.seq = message.seq;
        row.bytes = self.stream.plan.size;
        row.status = message.status;
        row.in_flight = message.posted.map(|posted| posted.in_flight);
        row.scheduled_ns = None;
        row.posted_ns = None;
        let posted = message.posted.as_ref().filter(|_| self.is_timed)?;
        let placed = self.sender.place(self.sender.host_ns(posted.at));
        row.scheduled_ns = posted.due.map(|due| self.sender.at(due).get());
        row.posted_ns = Some(placed.ns.get());
        Some(placed)
    }

    /// Returns the time of a successful completion: its NIC stamp if it has one, or else its poll.
    #[inline(always)]
    fn set_completion(
        &mut self,
        row: &mut Row,
        completed: &Completed,
        posted: Option<Placed>,
    ) -> Option<RunNs> {
        let succeeded = completed.status == WcStatus::SUCCESS;
        let number = (completed.batch.number)
            .wrapping_mul(self.threads)
            .wrapping_add(self.thread_index);
        row.batch = Some(Batch {
            number,
            ..completed.batch
        });
        if succeeded && self.layout.matched {
            row.expected = Some(completed.matched);
        }
        if !self.is_timed {
            return None;
        }
        if completed.at != self.polled.ticks {
            self.polled = PollTime::of(completed.at, &self.timeline, &self.stamps);
        }
        row.polled_ns = Some(self.polled.placed.ns.get());
        if !succeeded {
            return None;
        }
        let stamped = match self.stamps {
            Stamps::Unused => None,
            _ => self.set_stamp(row, completed, posted),
        };
        let done = stamped.unwrap_or(self.polled.placed);
        if let Some(posted) = posted {
            row.latency_ns = Some(done.ns - posted.ns);
            if row.direction == Direction::Rx {
                row.clock_bound_ns = joint_bound(done.bound_ns, posted.bound_ns);
            }
        }
        Some(done.ns)
    }

    /// A reply's row has its request's scheduled time. A duplicate keeps its own.
    fn set_round_trip(&self, row: &mut Row, request: Option<&Posted>, done: Option<RunNs>) {
        if row.status == Status::Duplicate {
            return;
        }
        row.scheduled_ns = None;
        if let Some(request) = request
            && row.status == Status::Ok
        {
            row.scheduled_ns = request.due.map(|due| self.timeline.at(due).get());
            row.rtt_ns = done.map(|answered| answered - self.timeline.at(request.at));
        }
    }

    /// The earliest time at which the row's message can have completed, on this end's clock. That
    /// is the time of its post less the error between the two hosts' clocks, or the run's start if
    /// either is unknown.
    #[inline(always)]
    fn earliest_completion(&self, posted: Option<Placed>) -> HostNs {
        let polled = self.polled;
        let since_post = posted.and_then(|posted| {
            let clock_error = match self.stream.entry.direction {
                Direction::Rx => (polled.placed.bound_ns? + posted.bound_ns?) as i64,
                Direction::Tx => 0,
            };
            Some((polled.placed.ns - posted.ns).saturating_add(clock_error))
        });
        match since_post {
            Some(nanos) => polled.host_ns - nanos,
            None => (self.timeline).host_ns(self.stream.end.recording.manifest.started),
        }
    }

    /// Adds the NIC's stamp to the row. Returns its time on the run's timeline, if it passes its
    /// checks and can be converted.
    #[inline(always)]
    fn set_stamp(
        &mut self,
        row: &mut Row,
        completed: &Completed,
        posted: Option<Placed>,
    ) -> Option<Placed> {
        let range = StampRange {
            earliest_ns: self.earliest_completion(posted),
            polled_ns: self.polled.host_ns,
        };
        row.nic_ticks = Some(if self.layout.ticks {
            completed.ticks
        } else {
            completed.wallclock
        });
        let Stamp { located, elapsed } = self.stamps.convert(completed, range, self.polled.count);
        row.nic_elapsed_ns = elapsed.map(NicNs::get);
        let stamp = located?;
        // Take the bound at the stamp's time, not the poll's. The poll can be seconds later and
        // nearer to a clock probe, where the bound is smaller.
        let placed = self.timeline.place(stamp.ns);
        row.completed_ns = Some(placed.ns.get());
        Some(Placed {
            bound_ns: placed.bound_ns.map(|bound| bound + stamp.bound_ns),
            ..placed
        })
    }
}

#[inline(always)]
fn clear_completion(row: &mut Row) {
    row.batch = None;
    row.expected = None;
    row.completed_ns = None;
    row.nic_ticks = None;
    row.nic_elapsed_ns = None;
    row.polled_ns = None;
    row.latency_ns = None;
    row.clock_bound_ns = None;
    row.rtt_ns = None;
    row.wc.clear();
}
