//! Made-up streams from a client to a server, through the join and into rows.

use serde_json::json;

use crate::clock::{NicCounter, NicTicks, PeerTicks, Reading, Ticks};
use crate::plan::{Direction, Pattern, Plan, Side, Transport};
use crate::trace::journal::{KIND_BITS, POLLED, POSTED};
use crate::trace::{
    Column, Part, PartChoice, PeerClockSource, Recording, Row, Rows, RunInfo, Stored, StreamCounts,
    Trace, WarningCode,
};

const MS: u64 = 1_000_000;
const LENGTH: u64 = 20_000 * MS;
const DELAY: u64 = 2000;
const COUNT: u64 = LENGTH / MS - 10;

/// The server's clock at a time on the client's. A tick is a nanosecond on both.
fn on_server(ns: u64) -> u64 {
    5 * LENGTH + ns + ns / 10_000
}

/// The server's NIC's counter, which wraps four times.
fn on_nic(ns: u64) -> u64 {
    (ns - ns / 5000) & u64::from(u32::MAX)
}

fn recording(side: Side, direction: Direction, counts: StreamCounts, words: Vec<u64>) -> Recording {
    let clock = if side == Side::Client {
        |ns| ns
    } else {
        on_server
    };
    let manifest = json!({
        "side": side,
        "scale": {"start": {"ticks": 0, "ns": 0}, "ns_per_tick": 1.0},
        "started": clock(0),
        "ended": clock(LENGTH),
        "threads": 1,
        "tx_layout": {},
        "rx_layout": {"ticks": true},
        "nic_readings": {"kept": []},
        "realtime_readings": {"kept": []},
        "streams": [{"connection": 0, "direction": direction, "tally": counts, "words": words.len()}],
    });
    let mut journal = Stored::default();
    journal.append_in_memory(words);
    Recording {
        manifest: serde_json::from_value(manifest).unwrap(),
        journals: vec![journal],
    }
}

/// A message each millisecond, all times on the client's clock. Each is polled 1 ms less `DELAY`
/// after its post, so the next post shows how soon its credit came back. Only `is_prompt` ones differ.
struct MadeUpStream {
    plan: Plan,
    /// Whether the message is polled as soon as it arrives.
    is_prompt: fn(u64) -> bool,
    /// The server's clock jumps by this much halfway through.
    jump: u64,
    counts: StreamCounts,
    counter: Option<NicCounter>,
    is_counter_readable: bool,
    /// The delays of the probe after the run, in both directions.
    last_probe_delay: u64,
}

impl MadeUpStream {
    fn new() -> Self {
        Self {
            plan: Plan {
                pattern: Pattern::Stream,
                rx_depth: 1,
                ..Plan::default()
            },
            is_prompt: |seq| seq % 20 == 0,
            jump: 0,
            counts: StreamCounts::default(),
            counter: None,
            is_counter_readable: true,
            last_probe_delay: 30 * MS,
        }
    }

    fn posted(seq: u64) -> u64 {
        (seq + 1) * MS
    }

    fn polled(&self, seq: u64) -> u64 {
        Self::posted(seq)
            + if (self.is_prompt)(seq) {
                DELAY + 300
            } else {
                MS - DELAY
            }
    }

    fn join(&self) -> (Trace, Vec<Row>) {
        let on_server = |ns| on_server(ns) + if ns > LENGTH / 2 { self.jump } else { 0 };
        // Each send completes at once, as on UD, which is before it arrives.
        let sends = (0..COUNT)
            .map(Self::posted)
            .flat_map(|at| [at << KIND_BITS | POSTED, (at + 1) << KIND_BITS | POLLED, 0]);
        let receives = (0..COUNT).flat_map(|seq| {
            let stamp = on_nic(Self::posted(seq) + DELAY);
            [on_server(self.polled(seq)) << KIND_BITS | POLLED, 0, stamp]
        });
        let client = recording(
            Side::Client,
            Direction::Tx,
            StreamCounts::default(),
            sends.collect(),
        );
        let mut server = recording(Side::Server, Direction::Rx, self.counts, receives.collect());
        server.manifest.tx_layout.ticks = true;
        server.manifest.nic_counter = self.counter;
        if self.is_counter_readable {
            let reading = |at| Reading {
                before: Ticks(on_server(at) - 50),
                value: NicTicks(on_nic(at)),
                after: Ticks(on_server(at) + 50),
            };
            let times = (0..=LENGTH).step_by(100 * MS as usize);
            server.manifest.nic_readings.extend(times.map(reading));
        }
        let probes = [(DELAY, DELAY), (LENGTH, self.last_probe_delay)].map(|(at, delay)| Reading {
            before: Ticks(at - delay),
            value: PeerTicks(on_server(at)),
            after: Ticks(at + delay),
        });
        let mut trace = Trace::new(RunInfo::new(self.plan.clone(), 0));
        trace.join(client, Some((server, PeerClockSource::Probes(&probes))));
        let mut arrivals = Vec::new();
        let keep = |row: &Row| {
            arrivals.extend((row.direction == Direction::Rx).then(|| row.clone()));
            Ok(())
        };
        trace.for_each_row(keep).unwrap();
        assert_eq!(arrivals.len() as u64, COUNT);
        (trace, arrivals)
    }

    /// The largest bound of any row, each checked against the truth.
    #[track_caller]
    fn worst_bound(&self) -> i64 {
        let check = |row: Row| {
            let truth = match self.counter {
                Some(_) => DELAY,
                None => self.polled(row.seq) - Self::posted(row.seq),
            };
            let bound = row.clock_bound_ns.unwrap();
            assert!(
                (row.latency_ns.unwrap() - truth as i64).abs() <= bound,
                "{row:?}"
            );
            bound
        };
        self.join().1.into_iter().map(check).max().unwrap()
    }
}

const COUNTER: Option<NicCounter> = Some(NicCounter {
    mask: u32::MAX as u64,
    khz: 1_000_000,
});

#[test]
fn messages_and_the_posts_that_waited_for_credits_bound_the_two_directions() {
    assert!(MadeUpStream::new().worst_bound() < 3000);
}

#[test]
fn a_nics_stamp_gives_a_tight_limit_when_every_poll_is_late() {
    let mut stream = MadeUpStream {
        is_prompt: |_| false,
        ..MadeUpStream::new()
    };
    assert!(stream.worst_bound() > 400_000);
    stream.counter = COUNTER;
    assert!(stream.worst_bound() < 3000);
}

#[test]
fn credits_count_on_ud_only_if_the_receiver_says_that_none_was_granted_early() {
    let mut stream = MadeUpStream::new();
    stream.plan.transport = Transport::Ud;
    assert!(stream.worst_bound() > 1_000_000);
    stream.counts.credits_follow_polls = true;
    assert!(stream.worst_bound() < 3000);
}

#[test]
fn messages_show_a_jump_that_the_probes_take_for_drift() {
    let mut stream = MadeUpStream {
        last_probe_delay: DELAY,
        ..MadeUpStream::new()
    };
    for (jump, is_warned_of) in [(0, false), (MS, true)] {
        stream.jump = jump;
        assert_eq!(
            stream.join().0.info.has_warning(WarningCode::ClockJumped),
            is_warned_of
        );
        assert!(stream.worst_bound() >= jump as i64);
    }
}

#[test]
fn a_receivers_unreadable_counter_is_related_through_its_arrivals() {
    let stream = MadeUpStream {
        counter: COUNTER,
        is_counter_readable: false,
        ..MadeUpStream::new()
    };
    assert!(stream.worst_bound() < 10_000);
    for row in stream.join().1 {
        // The fastest poll, of 300 ns, is taken for none.
        let true_delay = stream.polled(row.seq) - MadeUpStream::posted(row.seq) - DELAY;
        let delay = row.polled_ns.unwrap() - row.completed_ns.unwrap();
        assert!((delay + 300 - true_delay as i64).abs() <= 20, "{row:?}");
        assert!(row.nic_elapsed_ns.is_some());
    }
}

#[test]
fn parts_have_the_rows_of_one_thread_also_when_reached_from_checkpoints() {
    let cells = |row: &Row| Vec::from_iter(Column::all().map(|column| column.value(row)));
    for is_counter_readable in [true, false] {
        let (trace, _) = MadeUpStream {
            counter: Some(NicCounter {
                mask: u32::MAX.into(),
                khz: 1_000_000,
            }),
            is_counter_readable,
            ..MadeUpStream::new()
        }
        .join();
        let rows = trace.for_several_passes();
        let parts = |choice: &PartChoice| {
            let mut parts = Vec::new();
            let prepare = |rows: &[Row], all: &mut Vec<_>| *all = rows.iter().map(cells).collect();
            let keep = |part: Part<'_>, all: &Vec<_>| {
                parts.push((part.number, all.clone()));
                Ok(())
            };
            rows.for_each_prepared_part(choice, prepare, keep).unwrap();
            parts
        };
        let all = parts(&PartChoice::all());
        let mut in_parts = all.iter().flat_map(|(_, rows)| rows);
        let compare = |row: &Row| {
            assert_eq!(Some(&cells(row)), in_parts.next());
            Ok(())
        };
        trace.for_each_row(compare).unwrap();
        assert_eq!((all.len(), in_parts.next()), (40, None));

        let mut choice = PartChoice::default();
        for parts in [3..5, 18..19, 27..28, 39..50] {
            choice.add(parts);
        }
        assert!(parts(&choice) == [3, 4, 18, 27, 39].map(|number| all[number].clone()));
    }
}
