//! A made-up stream from the client, one message each millisecond, and what happens to it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::clock::RunNs;
use crate::error::Result;
use crate::explain::{Incident, Incidents, Outline, StreamTimes, UsualTimes, find_incidents};
use crate::plan::{Direction, Pattern, Plan, Side};
use crate::trace::{
    CounterSample, Evidence, HostInfo, HostStall, MessageTimes, Part, PartChoice, Period,
    PollingCost, Row, Rows, RunInfo, StallKind, Status, ThreadEvidence,
};

pub const US: i64 = 1000;
pub const MS: i64 = 1000 * US;

pub fn period(range: Range<i64>) -> Period {
    Period::between(RunNs::new(range.start), RunNs::new(range.end))
}

pub struct Timeline {
    pub info: RunInfo,
    pub connections: u32,
    pub count: u64,
    pub one_way_ns: i64,
    pub has_stamps: bool,
    pub clock_bound_ns: i64,
    pub lost: Vec<u64>,
    /// When each side neither posts nor polls.
    silences: [Vec<Range<i64>>; 2],
    /// When what each side sends is delayed, and by how much.
    delays: [Vec<(Range<i64>, i64)>; 2],
}

impl Timeline {
    /// A second in which nothing happens.
    pub fn new() -> Self {
        let plan = Plan {
            pattern: Pattern::Stream,
            rate: Some(1000.0),
            ..Plan::default()
        };
        let mut info = RunInfo::new(plan, 0);
        for &side in Side::ALL {
            *info.end_mut(side) = Some(HostInfo {
                mtu: 4096,
                polling: Some(PollingCost::default()),
                ..HostInfo::default()
            });
            info.evidence.push(Evidence {
                side,
                watched: period(0..1000 * MS),
                threads: vec![ThreadEvidence {
                    min_stall_ns: Some(250 * US),
                    ..ThreadEvidence::default()
                }],
                counter_names: vec!["packet_seq_err".to_owned()],
                counters: Vec::new(),
            });
        }
        Self {
            info,
            connections: 1,
            count: 1000,
            one_way_ns: 2 * US,
            has_stamps: true,
            clock_bound_ns: 0,
            lost: Vec::new(),
            silences: Default::default(),
            delays: Default::default(),
        }
    }

    pub fn evidence(&mut self, side: Side) -> &mut Evidence {
        &mut self.info.evidence[side as usize]
    }

    pub fn stall(&mut self, side: Side, during: Range<i64>, kind: StallKind) {
        let period = period(during.clone());
        self.evidence(side).threads[0]
            .stalls
            .push(HostStall { period, kind });
        let host = self.info.end_mut(side).as_mut().unwrap();
        let longest_ns = &mut host.polling.as_mut().unwrap().longest_poll_gap_ns;
        *longest_ns = (*longest_ns).max(period.duration_ns as u64);
        self.silences[side as usize].push(during);
    }

    /// The server keeps polling, but reaches this period's messages only at its end.
    pub fn backlog(&mut self, during: Range<i64>) {
        let backlogs = &mut self.evidence(Side::Server).threads[0].backlogs;
        backlogs.periods.push(period(during.clone()));
        self.silences[Side::Server as usize].push(during);
    }

    pub fn delay(&mut self, sender: Side, during: Range<i64>, by_ns: i64) {
        self.delays[sender as usize].push((during, by_ns));
    }

    pub fn counter(&mut self, side: Side, name: &str, during: Range<i64>, rise: u64) {
        self.evidence(side).counters.push(CounterSample {
            period: period(during),
            rises: BTreeMap::from([(name.to_owned(), rise)]),
        });
    }

    /// The first moment from `time` on at which `side` acts.
    fn acts(&self, side: Side, time: i64) -> i64 {
        let silences = &self.silences[side as usize];
        let silence = silences.iter().find(|silence| silence.contains(&time));
        silence.map_or(time, |silence| silence.end)
    }

    fn arrives(&self, sender: Side, sent: i64) -> i64 {
        let delays = &self.delays[sender as usize];
        let delay = delays.iter().find(|(during, _)| during.contains(&sent));
        sent + self.one_way_ns + delay.map_or(0, |(_, by_ns)| *by_ns)
    }

    pub fn rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for (side, direction) in [(Side::Client, Direction::Tx), (Side::Server, Direction::Rx)] {
            for connection in 0..self.connections {
                let (mut arrived, mut acknowledged) = (0, 0);
                for seq in 0..self.count {
                    let due = seq as i64 * MS;
                    let posted = self.acts(Side::Client, due);
                    // A connection delivers in order.
                    arrived = self.arrives(Side::Client, posted).max(arrived);
                    acknowledged = self.arrives(Side::Server, arrived).max(acknowledged);
                    let mut row = Row {
                        seq,
                        bytes: 100,
                        status: Status::Lost,
                        in_flight: Some(0),
                        scheduled_ns: self.info.plan.rate.map(|_| due),
                        posted_ns: Some(posted),
                        ..Row::new(side, connection, direction)
                    };
                    match direction {
                        Direction::Tx => self.complete(&mut row, acknowledged),
                        Direction::Rx if self.lost.contains(&seq) => {}
                        Direction::Rx => self.complete(&mut row, arrived),
                    }
                    rows.push(row);
                }
            }
        }
        rows
    }

    fn complete(&self, row: &mut Row, at: i64) {
        let polled = self.acts(row.side, at);
        row.status = Status::Ok;
        row.completed_ns = self.has_stamps.then_some(at);
        row.polled_ns = Some(polled);
        row.latency_ns = row
            .posted_ns
            .map(|posted| row.completed_ns.unwrap_or(polled) - posted);
        row.clock_bound_ns = (row.direction == Direction::Rx).then_some(self.clock_bound_ns);
    }

    pub fn find(&self, rows: &[Row]) -> Incidents {
        let mut usual = UsualTimes::default();
        for (side, direction, trips) in [
            (Side::Client, Direction::Tx, 2),
            (Side::Server, Direction::Rx, 1),
        ] {
            let own = || rows.iter().filter(|row| row.side == side);
            let totals = own()
                .filter_map(MessageTimes::of)
                .map(|times| times.total_ns());
            let unsent = self.info.totals.iter().filter(|totals| totals.side == side);
            let times = StreamTimes {
                transit_ns: trips * self.one_way_ns,
                latency_ns: trips * self.one_way_ns,
                poll_delay_ns: 0,
                slowest_ns: totals.max().unwrap_or(0),
                clock_bound_ns: self.clock_bound_ns,
                lost: own().filter(|row| row.status == Status::Lost).count() as u64,
                unsent: unsent.filter_map(|totals| totals.unsent).sum(),
            };
            usual.set(side, direction, times);
        }
        let find = |part_rows| {
            let mut outline = Outline::default();
            rows.chunks(part_rows).for_each(|rows| outline.add(rows));
            let parts = Parts { rows, part_rows };
            find_incidents(&parts, &outline, Some(&self.info), &usual).unwrap()
        };
        // With parts this small, the search skips up to the very rows that are late.
        let (skipping, reading_all) = (find(3), find(usize::MAX));
        assert_eq!(skipping.listed, reading_all.listed);
        assert_eq!(skipping.omitted, reading_all.omitted);
        skipping
    }

    pub fn incidents(&self) -> Vec<Incident> {
        self.find(&self.rows()).listed
    }
}

struct Parts<'a> {
    rows: &'a [Row],
    part_rows: usize,
}

impl Rows for Parts<'_> {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        self.rows.for_each_row(visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        mut visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        let mut prepared = T::default();
        for (rows, number) in self.rows.chunks(self.part_rows).zip(0..) {
            if choice.has(number) {
                prepare(rows, &mut prepared);
                visit(Part { number, rows }, &prepared)?;
            }
        }
        Ok(())
    }
}
