//! The time window over which a throughput is measured.

use super::{Figures, Summary};
use crate::plan::Direction;
use crate::trace::WarningCode;
use crate::trace::{RunStatus, StreamTotals};

/// Part of the run's timeline. It is empty if it ends before it starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct TimeWindow {
    pub start_ns: i64,
    pub end_ns: i64,
}

impl TimeWindow {
    pub const EMPTY: Self = Self {
        start_ns: i64::MAX,
        end_ns: i64::MIN,
    };

    /// The duration of a complete, timed run.
    pub fn of_timed_run(totals: &StreamTotals) -> Option<Self> {
        Some(Self {
            start_ns: totals.timed_from_ns?,
            end_ns: totals.timed_until_ns?,
        })
    }

    #[must_use]
    pub fn covering(self, other: Self) -> Self {
        Self {
            start_ns: self.start_ns.min(other.start_ns),
            end_ns: self.end_ns.max(other.end_ns),
        }
    }

    pub fn length_ns(self) -> i64 {
        self.end_ns.saturating_sub(self.start_ns)
    }
}

impl Figures {
    /// Computes the throughput. A window that is empty, or that clock error made negative, gives
    /// none.
    pub(super) fn set_window(&mut self, window_ns: i64) {
        if window_ns > 0 {
            let per_second = |count: u64| count as f64 * 1e9 / window_ns as f64;
            self.window_ns = Some(window_ns);
            self.messages_per_second = self.messages.map(per_second);
            self.bits_per_second = self.bytes.map(|bytes| 8.0 * per_second(bytes));
        }
    }
}

impl Summary {
    /// Corrects a timed run that release 0.1.0 saved. It ended each window at the last completion,
    /// which overstated the throughput of a run that stalled until its end. Later summaries are
    /// left as they are.
    pub fn correct_timed_windows(&mut self) {
        if self.selection.is_some() {
            return;
        }
        let Some(info) = self
            .info
            .as_mut()
            .filter(|info| info.status == RunStatus::Complete)
        else {
            return;
        };
        let Some(duration_ns) = info
            .plan
            .duration_ns
            .and_then(|nanos| i64::try_from(nanos).ok())
        else {
            return;
        };
        if info
            .totals
            .iter()
            .any(|totals| totals.timed_from_ns.is_some())
        {
            return;
        }
        let saved = info.totals.clone();
        for totals in &mut info.totals {
            let sender = (
                info.plan.initiator(totals.side, totals.direction),
                Direction::Tx,
            );
            let sends = saved
                .iter()
                .find(|other| (other.side, other.direction) == sender);
            totals.timed_from_ns = sends.and_then(|sends| sends.first_posted_ns);
            totals.timed_until_ns = totals
                .timed_from_ns
                .map(|from| from.saturating_add(duration_ns));
        }
        let connections = f64::from(info.plan.connections);
        let is_cut_short = info.has_warning(WarningCode::ScheduleCutShort);
        for stream in &mut self.streams {
            let saved_window_ns = stream.figures.window_ns;
            let of_connections = stream
                .connections
                .iter_mut()
                .map(|connection| &mut connection.figures);
            for figures in of_connections.chain([&mut stream.figures]) {
                if figures
                    .window_ns
                    .is_some_and(|window_ns| window_ns < duration_ns)
                {
                    figures.set_window(duration_ns);
                }
            }
            // These were found from the rows, and so missed the stall. The trace, if it was kept, gives them again.
            if is_cut_short && stream.figures.window_ns != saved_window_ns {
                stream.worst_interval = None;
                stream.stall = None;
                if let Some(rate) = &mut stream.rate {
                    rate.achieved = stream
                        .figures
                        .messages_per_second
                        .map(|all| all / connections);
                }
            }
        }
    }
}
