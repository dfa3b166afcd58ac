//! Windows: the messages of a few seconds of a watch, which both ends cut from their rings by `seq`.

use std::ops::Range;

use super::control::Control;
use super::protocol::{Message, WindowReport, WindowRequest, malformed};
use super::transfer;
use crate::clock::{HostClock, Ticks};
use crate::engine::{Fault, RecentRecords};
use crate::plan::{Direction, Pattern, Plan, Side};
use crate::trace::{HostInfo, Recording, RingReader};

/// The number of flows. The streams of one flow have the same messages, or in ping-pong their replies.
pub fn flow_count(plan: &Plan) -> usize {
    plan.connections as usize
        * if plan.pattern == Pattern::Exchange {
            2
        } else {
            1
        }
}

/// The flow that one of `side`'s streams belongs to.
pub fn flow_of(plan: &Plan, side: Side, (connection, direction): (u32, Direction)) -> usize {
    match plan.pattern {
        Pattern::Exchange => 2 * connection as usize + plan.initiator(side, direction) as usize,
        Pattern::Stream | Pattern::Pingpong => connection as usize,
    }
}

impl WindowRequest {
    /// Lowers each flow's end to what `side` had completed at `time`.
    pub fn limit_to(&mut self, recent: &RecentRecords, side: Side, time: Ticks) {
        let (plan, Some(until)) = (recent.plan(), &mut self.until) else {
            return;
        };
        for stream in recent.ring.streams() {
            let flow = flow_of(plan, side, stream);
            let completed = recent.ring.completed_before(stream, time);
            // A send is known to be done only once a signalled one has completed.
            let signalled = completed - completed % u64::from(plan.signal_every);
            until[flow] = until[flow].min(signalled).max(self.from[flow]);
        }
    }

    fn range_of(&self, flow: usize) -> Range<u64> {
        self.from[flow]..self.until.as_ref().map_or(u64::MAX, |until| until[flow])
    }

    /// Lets `side`'s ring drop what comes before the window.
    pub fn release_earlier(&self, recent: &RecentRecords, side: Side) {
        for stream in recent.ring.streams() {
            let from = self.from[flow_of(recent.plan(), side, stream)];
            recent.ring.release(RingReader::Windows, stream, from);
        }
    }

    /// `side`'s half of the window, unless it has been overwritten. The counters' rises in it are put in `end`.
    pub fn cut(&self, recent: &RecentRecords, side: Side, end: &mut HostInfo) -> Option<Recording> {
        let range_of = |stream| self.range_of(flow_of(recent.plan(), side, stream));
        let mut recording = recent.recording(range_of)?;
        end.counters = recent.add_evidence(&mut recording.manifest);
        Some(recording)
    }
}

/// The server's part: it sends its half of the window.
pub fn answer(
    control: &mut Control,
    mut request: WindowRequest,
    recent: Option<&RecentRecords>,
    end: &HostInfo,
) -> Result<(), Fault> {
    let fits = |recent: &&RecentRecords| {
        let mut lists = request.until.iter().chain([&request.from]);
        recent.plan().watch && lists.all(|list| list.len() == flow_count(recent.plan()))
    };
    let recent = (recent.filter(fits)).ok_or_else(|| malformed("its window is of another plan"))?;
    request.release_earlier(recent, Side::Server);
    request.limit_to(recent, Side::Server, HostClock::get().read());
    let mut end = end.clone();
    let recording = request.cut(recent, Side::Server, &mut end);
    control.without_stopping(|control| {
        let Some(Recording { manifest, journals }) = recording else {
            return control.send(&Message::Window(None));
        };
        control.send(&Message::Window(Some(Box::new(WindowReport {
            until: request.until,
            end,
            manifest,
        }))))?;
        transfer::send_records(control, &journals)
    })
}
