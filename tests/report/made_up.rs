//! Runs that never happened, so that a test can choose every time in them.

use std::path::{Path, PathBuf};

use cqtrace::internals::{
    Batch, ClockMethod, Evidence, HostInfo, NicClockInfo, PeerClock, PollingCost, Row, RunInfo,
    Setup, Status, StreamTotals,
};
use cqtrace::internals::{Direction, Pattern, Plan, Side, Timestamps};
use cqtrace::internals::{ExportPaths, Outputs, Source, finalise};
use cqtrace::internals::{Result, Summary, summarise};
use serde_json::json;

pub const BOUND_NS: i64 = 300;

pub struct Run {
    pub info: RunInfo,
    pub rows: Vec<Row>,
}

pub fn plan(connections: u32, count: u64) -> Plan {
    Plan {
        connections,
        count: Some(count),
        size: 256,
        ..Plan::default()
    }
}

fn end(host: &str, address: &str) -> HostInfo {
    HostInfo {
        host: host.into(),
        address: address.into(),
        device: "made_up0".into(),
        port: 1,
        link: "RoCE".into(),
        link_bits_per_second: Some(100_000_000_000),
        mtu: 4096,
        software: true,
        timestamp_source: Some(Timestamps::Nic),
        timestamp_reason: "its stamps passed the checks".into(),
        nic_clock: Some(NicClockInfo {
            measured_hz: Some(1e9),
            bound_ns: Some(80),
            ..Default::default()
        }),
        polling: Some(PollingCost {
            cpu_percent: 99.6,
            clock_read_ns: 9.0,
            longest_poll_gap_ns: 4100,
            ..Default::default()
        }),
        ..HostInfo::default()
    }
}

/// A message is posted every 10 us and is 2 to 3 us on the wire; one in a hundred takes up to 40 us more.
/// The acknowledgement takes 2 us, and the poll up to 500 ns.
fn row(plan: &Plan, side: Side, connection: u32, direction: Direction, seq: u64) -> Row {
    let sender = if direction == Direction::Tx {
        side
    } else {
        side.other()
    };
    let mut random =
        fastrand::Rng::with_seed((seq << 20) + u64::from(2 * connection) + sender as u64);
    let wire = 2000
        + random.i64(0..500)
        + random.i64(0..500)
        + if random.u8(0..100) == 0 {
            random.i64(0..40_000)
        } else {
            0
        };
    let is_reply = plan.pattern == Pattern::Pingpong && sender == Side::Server;
    let requested = 5000 + 10_000 * seq as i64 + i64::from(connection);
    let posted = requested + if is_reply { 4000 } else { 0 };
    let completed = posted + wire + if direction == Direction::Tx { 2000 } else { 0 };
    Row {
        seq,
        bytes: plan.size,
        status: Status::Ok,
        in_flight: (direction == Direction::Tx).then_some(0),
        batch: Some(Batch {
            number: seq,
            index: 0,
            size: 1,
        }),
        scheduled_ns: plan.is_paced(sender).then_some(posted - 100),
        posted_ns: Some(posted),
        completed_ns: Some(completed),
        nic_ticks: Some(completed as u64 + 7_000_000_000),
        polled_ns: Some(completed + random.i64(100..500)),
        latency_ns: Some(completed - posted),
        clock_bound_ns: (direction == Direction::Rx).then_some(BOUND_NS),
        rtt_ns: (is_reply && direction == Direction::Rx).then_some(completed - requested),
        ..Row::new(side, connection, direction)
    }
}

impl Run {
    pub fn new(plan: Plan) -> Self {
        let count = plan.count.unwrap();
        let mut rows = Vec::new();
        let mut info = RunInfo::new(plan.clone(), 1_700_000_000_000_000_000);
        for (side, direction) in plan.streams() {
            for connection in 0..plan.connections {
                rows.extend((0..count).map(|seq| row(&plan, side, connection, direction, seq)));
            }
            let own = || {
                rows.iter()
                    .filter(|row| (row.side, row.direction) == (side, direction))
            };
            info.totals.push(StreamTotals {
                side,
                direction,
                messages: count * u64::from(plan.connections),
                lost: 0,
                duplicates: 0,
                reordered: 0,
                unexpected: 0,
                errors: 0,
                unsent: None,
                timed_from_ns: None,
                timed_until_ns: None,
                first_posted_ns: own().filter_map(|row| row.posted_ns).min(),
                last_polled_ns: own().filter_map(|row| row.polled_ns).max(),
            });
        }
        rows.sort_by_key(|row| (row.side, row.connection, row.direction, row.seq));
        info.client = Some(end("alpha", "192.0.2.2"));
        info.server = Some(end("beta", "192.0.2.1"));
        info.clock = PeerClock {
            started_monotonic_ns: Some(5_000_000_000),
            method: Some(ClockMethod::Probes),
            offset_ns: Some(3_600_000_000_000),
            offset_bound_ns: Some(BOUND_NS),
            drift_ppm: Some(1.5),
            ..PeerClock::default()
        };
        let [
            resolve_addr_ns,
            resolve_route_ns,
            create_qp_ns,
            connect_ns,
            total_ns,
        ] = [40_000, 25_000, 900_000, 1_400_000, 4_200_000].map(Some);
        info.setup = Setup {
            resolve_addr_ns,
            resolve_route_ns,
            create_qp_ns,
            connect_ns,
            total_ns,
        };
        Self { info, rows }
    }

    /// A paced stream of 30,000 whose sender pauses for 50 ms before message 10,000, and then takes
    /// 10,000 messages to catch up.
    pub fn with_a_pause() -> Self {
        let mut run = Self::new(Plan {
            pattern: Pattern::Stream,
            rate: Some(1e5),
            ..plan(1, 30_000)
        });
        for row in run
            .rows
            .iter_mut()
            .filter(|row| (10_000..20_000).contains(&row.seq))
        {
            let late = 5000 * (20_000 - row.seq as i64);
            for time in [
                &mut row.posted_ns,
                &mut row.completed_ns,
                &mut row.polled_ns,
            ] {
                *time = time.map(|time| time + late);
            }
        }
        run
    }

    /// [`Run::with_a_pause`], with the evidence of a client that was stopped. A counter of the
    /// server's rises later.
    pub fn with_a_stall() -> Self {
        let mut run = Self::with_a_pause();
        let end = |side, stalls, counters| {
            let none = json!({"min_ns": 250_000, "periods": []});
            let evidence = json!({
                "side": side,
                "watched": {"start_ns": 0, "duration_ns": 301_000_000},
                "threads": [{
                    "sleeps": false, "min_stall_ns": 250_000, "stalls": stalls,
                    "credit_waits": none, "backlogs": none,
                }],
                "counter_names": ["np_cnp_sent"],
                "counters": counters,
            });
            serde_json::from_value::<Evidence>(evidence).unwrap()
        };
        let stall =
            json!([{"start_ns": 100_000_000, "duration_ns": 50_000_000, "kind": "off-cpu"}]);
        let rise = json!([{"start_ns": 220_000_000, "duration_ns": 50_000_000, "rises": {"np_cnp_sent": 7}}]);
        run.info.evidence = vec![
            end("client", stall, json!([])),
            end("server", json!([]), rise),
        ];
        run
    }

    pub fn summary(&self) -> Summary {
        summarise(&self.info, &self.rows[..]).unwrap()
    }

    pub fn export(&self, outputs: Outputs) -> Result<()> {
        finalise(Source::of_run(&self.info, &self.rows[..]), outputs).result
    }

    /// Writes a trace and its JSON.
    pub fn save(&self, folder: &Path, name: &str) -> PathBuf {
        let paths = ExportPaths::csv(Some(folder.join(name)));
        self.export(Outputs::files(&paths).unwrap()).unwrap();
        folder.join(name)
    }
}
