//! Findings that explain the tail: the slowest messages, a stalled sender, the worst interval, and
//! a connection that stands out.

use serde::{Deserialize, Serialize};

use super::{ConnectionFigures, Figures, TimeSlices};
use crate::plan::Plan;
use crate::trace::{MessageTimes, Row};

const SLOWEST_KEPT: usize = 10;
pub(super) const MIN_STALL_NS: i64 = 1_000_000;
const MAX_INTERVALS: u64 = 128;

/// One message, and where its time went. The parts that are known add up to the total.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowMessage {
    pub connection: u32,
    pub seq: u64,
    /// When it was posted; for a round trip, when the request was.
    pub posted_ns: Option<i64>,
    pub total_ns: i64,
    pub post_delay_ns: Option<i64>,
    /// The round trip, or else the latency.
    pub transit_ns: i64,
    pub poll_delay_ns: Option<i64>,
}

impl SlowMessage {
    fn of(row: &Row) -> Option<Self> {
        let times = MessageTimes::of(row)?;
        Some(Self {
            connection: row.connection,
            seq: row.seq,
            posted_ns: times.posted_ns,
            total_ns: times.total_ns(),
            post_delay_ns: times.post_delay_ns,
            transit_ns: times.transit_ns,
            poll_delay_ns: times.poll_delay_ns,
        })
    }
}

/// The slowest messages so far, slowest first. In a tie, the earliest row is kept.
#[derive(Default)]
pub(super) struct Slowest(pub Vec<SlowMessage>);

impl Slowest {
    #[inline(always)]
    pub fn offer(&mut self, row: &Row) {
        let last = self.0.get(SLOWEST_KEPT - 1);
        if MessageTimes::of(row)
            .is_some_and(|times| last.is_none_or(|last| times.total_ns() > last.total_ns))
        {
            self.insert(row);
        }
    }

    #[cold]
    fn insert(&mut self, row: &Row) {
        if let Some(message) = SlowMessage::of(row) {
            self.0.truncate(SLOWEST_KEPT - 1);
            let place = (self.0).partition_point(|kept| kept.total_ns >= message.total_ns);
            self.0.insert(place, message);
        }
    }
}

/// Messages a second on one connection of a paced sender.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub asked: Option<f64>,
    /// The schedule's own rate, which differs from `asked` by chance with Poisson arrivals.
    pub scheduled: Option<f64>,
    pub achieved: Option<f64>,
}

/// The most that a paced sender fell behind from one row to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub connection: u32,
    pub seq: u64,
    pub scheduled_ns: i64,
    /// When it began, which is after `scheduled_ns` if the sender was already behind. Release 0.1.0
    /// did not save this.
    pub start_ns: Option<i64>,
    pub duration_ns: i64,
    pub in_flight: Option<u32>,
}

/// One post of a paced sender.
#[derive(Clone, Copy)]
struct PacedPost {
    connection: u32,
    seq: u64,
    scheduled_ns: i64,
    posted_ns: i64,
}

/// Compares a paced sender's posts with its schedule, to find its pace and its longest stall.
#[derive(Default)]
pub(super) struct Pacing {
    previous: Option<PacedPost>,
    /// The last post in time, over all connections.
    latest: Option<PacedPost>,
    steps: f64,
    scheduled_ns: f64,
    posted_ns: f64,
    pub stall: Option<Stall>,
}

impl Pacing {
    pub fn add(&mut self, row: &Row, scheduled_ns: i64, posted_ns: i64) {
        let post = PacedPost {
            connection: row.connection,
            seq: row.seq,
            scheduled_ns,
            posted_ns,
        };
        let delay = posted_ns.saturating_sub(scheduled_ns);
        let fell_behind = match self.previous.replace(post) {
            Some(previous) if previous.connection == row.connection => {
                self.steps += row.seq.saturating_sub(previous.seq) as f64;
                self.scheduled_ns += scheduled_ns.saturating_sub(previous.scheduled_ns) as f64;
                self.posted_ns += posted_ns.saturating_sub(previous.posted_ns) as f64;
                delay.saturating_sub(previous.posted_ns.saturating_sub(previous.scheduled_ns))
            }
            _ if row.seq == 0 => delay,
            _ => 0,
        };
        if self
            .latest
            .is_none_or(|latest| posted_ns >= latest.posted_ns)
        {
            self.latest = Some(post);
        }
        self.offer_stall(post, fell_behind, row.in_flight);
    }

    /// For a run that left messages unsent: the time from its last post to `end_ns` is a stall too,
    /// which no row shows.
    pub fn end_unfinished(&mut self, plan: &Plan, end_ns: i64) {
        let (Some(last), Some(rate)) = (self.latest, plan.rate) else {
            return;
        };
        let gap_ns = (1e9 / rate) as i64;
        let scheduled_ns = last.scheduled_ns.saturating_add(gap_ns);
        let next = PacedPost {
            seq: last.seq.saturating_add(1),
            scheduled_ns,
            posted_ns: end_ns,
            ..last
        };
        self.offer_stall(
            next,
            end_ns.saturating_sub(last.posted_ns).saturating_sub(gap_ns),
            None,
        );
    }

    fn offer_stall(&mut self, ended_by: PacedPost, duration_ns: i64, in_flight: Option<u32>) {
        if duration_ns >= MIN_STALL_NS
            && self
                .stall
                .as_ref()
                .is_none_or(|stall| duration_ns > stall.duration_ns)
        {
            let PacedPost {
                connection,
                seq,
                scheduled_ns,
                posted_ns,
            } = ended_by;
            let start_ns = Some(posted_ns.saturating_sub(duration_ns));
            self.stall = Some(Stall {
                connection,
                seq,
                scheduled_ns,
                start_ns,
                duration_ns,
                in_flight,
            });
        }
    }

    pub fn pace(&self, asked: Option<f64>) -> Option<Pace> {
        let over = |nanos: f64| (nanos > 0.0).then(|| self.steps * 1e9 / nanos);
        let pace = Pace {
            asked,
            scheduled: over(self.scheduled_ns),
            achieved: over(self.posted_ns),
        };
        (asked.is_some() || self.previous.is_some()).then_some(pace)
    }
}

/// The interval of the run in which the fewest messages completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub start_ns: i64,
    pub length_ns: i64,
    pub messages_per_second: f64,
    pub bits_per_second: f64,
}

impl Interval {
    /// Each row stands for `sample` messages.
    pub(super) fn worst(time_slices: &TimeSlices, sample: u64) -> Option<Self> {
        // With fewer rows in an interval, chance alone would make one look bad.
        let min_rows = if sample > 1 { 1000 } else { 100 };
        let rows: u64 = time_slices.slices().map(|(_, slice)| slice.messages).sum();
        let coarse = time_slices.at_most((rows / min_rows).min(MAX_INTERVALS) as usize);
        let slices: Vec<_> = coarse.slices().collect();
        // The first and last intervals are left out, since the run covers only part of each.
        let whole = slices
            .get(1..slices.len().saturating_sub(1))
            .filter(|whole| whole.len() >= 3)?;
        let &(start_ns, worst) = whole.iter().min_by_key(|(_, slice)| slice.messages)?;
        let per_second = |count: u64| count as f64 * sample as f64 * 1e9 / coarse.slice_ns() as f64;
        Some(Self {
            start_ns,
            length_ns: coarse.slice_ns(),
            messages_per_second: per_second(worst.messages),
            bits_per_second: 8.0 * per_second(worst.bytes),
        })
    }
}

/// A connection that is much worse than the others' median.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standout {
    pub connection: u32,
    pub statistic: StandoutFigure,
    pub value: f64,
    pub others: f64,
}

/// The figure in which a connection stands out. The percentiles are of the headline time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StandoutFigure {
    P50,
    P99,
    MessagesPerSecond,
    /// From a later release, whose files must still be readable.
    #[serde(untagged)]
    Unknown(String),
}

impl Standout {
    pub(super) fn find(connections: &[ConnectionFigures], one_way: bool) -> Option<Self> {
        let time = |figures: &Figures, min_count| {
            // A ratio of times that are mostly the clocks' error means nothing.
            let min_median = if one_way {
                figures.clock_bound_ns.unwrap_or(0)
            } else {
                0
            };
            figures
                .headline()
                .copied()
                .filter(|time| time.count >= min_count && time.p50 > min_median)
        };
        let rate = |figures: &Figures| {
            figures
                .messages_per_second
                .filter(|_| figures.messages >= Some(100))
        };
        Self::by(connections, StandoutFigure::P50, 2.0, |figures| {
            Some(time(figures, 20)?.p50 as f64)
        })
        .or_else(|| {
            Self::by(connections, StandoutFigure::P99, 3.0, |figures| {
                Some(time(figures, 1000)?.p99 as f64)
            })
        })
        .or_else(|| Self::by(connections, StandoutFigure::MessagesPerSecond, 0.5, rate))
    }

    /// The worst connection, if its value is beyond `ratio` times the others' median. A ratio above
    /// 1 looks for high values, and one below 1 for low values.
    fn by(
        connections: &[ConnectionFigures],
        statistic: StandoutFigure,
        ratio: f64,
        read: impl Fn(&Figures) -> Option<f64>,
    ) -> Option<Self> {
        let mut values: Vec<_> = connections
            .iter()
            .filter_map(|c| Some((read(&c.figures)?, c.connection)))
            .collect();
        values.sort_by(|a, b| {
            if ratio > 1.0 {
                a.0.total_cmp(&b.0)
            } else {
                b.0.total_cmp(&a.0)
            }
        });
        let (value, connection) = values.pop()?;
        let (others, _) = *values.get(values.len() / 2)?;
        let stands_out = if ratio > 1.0 {
            value >= ratio * others
        } else {
            value <= ratio * others
        };
        stands_out.then_some(Self {
            connection,
            statistic,
            value,
            others,
        })
    }
}
