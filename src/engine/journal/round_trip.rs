//! Writes generated runs into journals, and checks the replayed rows against what was written.

use proptest::prelude::*;

use super::*;
use crate::clock::{Anchor, HostScale, NicCounter, NicTicks, PeerTicks, Reading, Readings, Ticks};
use crate::plan::{Direction, Pattern, Plan, Side, Transport, WcField};
use crate::rdma::{Completions, CqeExtras};
use crate::sys;
use crate::trace::{
    Batch, PeerClockSource, RecordStore, Recording, RecordingManifest, Row, Rows, RunInfo, Status,
    Stored, StreamCounts, StreamEntry, Trace,
};

const SECOND: u64 = 1_000_000_000;

/// What a row should hold. One tick is a nanosecond on every clock.
#[derive(Clone, Debug, PartialEq)]
struct Expected {
    seq: u64,
    status: Status,
    in_flight: Option<u32>,
    scheduled_ns: Option<i64>,
    posted_ns: Option<i64>,
    polled_ns: Option<i64>,
    batch: Option<Batch>,
    qp_num: Option<u64>,
}

impl Expected {
    fn of(row: &Row) -> Self {
        let Row {
            seq,
            status,
            in_flight,
            scheduled_ns,
            posted_ns,
            polled_ns,
            batch,
            ..
        } = *row;
        Self {
            seq,
            status,
            in_flight,
            scheduled_ns,
            posted_ns,
            polled_ns,
            batch,
            qp_num: row.wc.get(WcField::QpNum),
        }
    }

    fn complete(&mut self, poll: Poll, index: usize, plan: &Plan) {
        self.status = Status::Ok;
        self.polled_ns = Some(poll.at.0 as i64);
        self.batch = Some(Batch {
            number: poll.number,
            index: index as u32,
            size: poll.found.count() as u32,
        });
        self.qp_num = (!plan.wc_fields.is_empty()).then_some(self.seq + 7);
    }
}

/// One end's store, with a single journal that is being written.
struct Writing {
    store: RecordStore,
    journal: Journal,
    layout: JournalLayout,
}

impl Writing {
    fn new(plan: &Plan, layout: JournalLayout) -> Self {
        let mut store = RecordStore::in_memory();
        // The size is far too small on purpose, so that entries straddle chunks.
        let writer = store.writer((0, Direction::Tx), 5, &mut || Ok(())).unwrap();
        Self {
            store,
            journal: Journal::new(writer, layout.clone(), Sampler::new(plan, 0)),
            layout,
        }
    }

    fn finish(self, side: Side, direction: Direction, counts: StreamCounts) -> Recording {
        let stored = self.store.close().collect(self.journal.into_writer());
        let manifest = RecordingManifest {
            side,
            scale: HostScale {
                start: Anchor::default(),
                ns_per_tick: 1.0,
            },
            started: Ticks(0),
            ended: Ticks(10 * SECOND),
            threads: 1,
            tx_layout: self.layout.clone(),
            rx_layout: self.layout,
            nic_counter: None,
            nic_readings: Readings::default(),
            realtime_readings: Readings::default(),
            evidence: None,
            streams: vec![StreamEntry {
                connection: 0,
                direction,
                counts,
                words: stored.words(),
            }],
        };
        Recording {
            manifest,
            journals: vec![stored],
        }
    }
}

fn completions(seqs: &[u64]) -> Completions {
    let completion = |&seq: &u64| {
        (
            sys::ibv_wc {
                qp_num: seq as u32 + 7,
                ..Default::default()
            },
            CqeExtras::default(),
        )
    };
    Completions::from_cqes(&seqs.iter().map(completion).collect::<Vec<_>>())
}

/// Records a poll as the loop does, with consecutive messages together.
fn record_poll(journal: &mut Journal, poll: Poll, seqs: &[u64]) {
    let mut index = 0;
    for consecutive in seqs.chunk_by(|a, b| a + 1 == *b) {
        journal.completed(consecutive[0], poll, index, consecutive.len());
        index += consecutive.len();
    }
}

fn write_sends(
    plan: &Plan,
    layout: JournalLayout,
    random: &mut fastrand::Rng,
) -> (Recording, Vec<Expected>) {
    let count = plan.count.unwrap();
    let mut writing = Writing::new(plan, layout);
    let mut rows: Vec<Expected> = Vec::new();
    let mut completed = 0;
    let mut now = 1000;
    for number in 0.. {
        now += random.u64(1..500);
        let posted = rows.len() as u64;
        let is_signalled =
            |seq: &u64| (seq + 1).is_multiple_of(plan.signal_every.into()) || seq + 1 == count;
        let seqs: Vec<u64> = (completed..posted)
            .filter(is_signalled)
            .take(random.usize(0..=256))
            .collect();
        if let Some(last) = seqs.last()
            && random.bool()
        {
            let poll = Poll {
                at: Ticks(now),
                number,
                found: &completions(&seqs),
            };
            record_poll(&mut writing.journal, poll, &seqs);
            for (index, &seq) in seqs.iter().enumerate() {
                rows[seq as usize].complete(poll, index, plan);
            }
            completed = last + 1;
        } else if posted < count {
            let list = u64::from(plan.post_list).min(count - posted);
            let due = plan.rate.map(|_| Ticks(now - random.u64(0..1000)));
            writing
                .journal
                .posted(posted, list as u32, posted - completed, Ticks(now), due);
            rows.extend((posted..posted + list).map(|seq| Expected {
                seq,
                status: Status::Unsignalled,
                in_flight: Some((seq - completed) as u32),
                scheduled_ns: due.map(|due| due.0 as i64),
                posted_ns: Some(now as i64),
                polled_ns: None,
                batch: None,
                qp_num: None,
            }));
        } else if completed == count {
            break;
        }
    }
    let counts = StreamCounts {
        messages: count,
        settled_below: count,
        ..StreamCounts::default()
    };
    (writing.finish(Side::Client, Direction::Tx, counts), rows)
}

/// Writes the receiver's journal. On UD some messages are lost and some are reordered.
fn write_receives(
    plan: &Plan,
    layout: JournalLayout,
    sent: &[Expected],
    random: &mut fastrand::Rng,
) -> (Recording, Vec<Expected>) {
    let mut order: Vec<u64> = (0..sent.len() as u64).collect();
    if plan.transport == Transport::Ud {
        order.retain(|_| random.u8(0..10) > 0);
        for neighbours in order.chunks_mut(5) {
            random.shuffle(neighbours);
        }
    }
    let highest_before = |at: usize| order[..at].iter().copied().max().unwrap_or(0);
    let furthest_behind = (0..order.len())
        .map(|at| highest_before(at).saturating_sub(order[at]))
        .max()
        .unwrap_or(0);

    let mut writing = Writing::new(plan, layout);
    let lost = |sent: &Expected| Expected {
        status: Status::Lost,
        polled_ns: None,
        batch: None,
        qp_num: None,
        ..sent.clone()
    };
    let mut rows: Vec<Expected> = sent.iter().map(lost).collect();
    for (seqs, number) in order.chunks(random.usize(1..=256)).zip(0..) {
        let poll = Poll {
            at: Ticks(SECOND + 100 * number),
            number,
            found: &completions(seqs),
        };
        record_poll(&mut writing.journal, poll, seqs);
        for (index, &seq) in seqs.iter().enumerate() {
            rows[seq as usize].complete(poll, index, plan);
        }
    }
    let counts = StreamCounts {
        messages: order.len() as u64,
        settled_below: sent.len() as u64,
        furthest_behind,
        ..StreamCounts::default()
    };
    (writing.finish(Side::Server, Direction::Rx, counts), rows)
}

fn plans() -> impl Strategy<Value = Plan> {
    let one_or = |other: std::ops::Range<u32>| prop_oneof![Just(1), other];
    let choices = (
        1..600u64,
        one_or(2..1025),
        one_or(2..9),
        one_or(2..6),
        any::<[bool; 3]>(),
    );
    choices.prop_map(
        |(count, post_list, signal_every, sample, [is_paced, is_ud, has_fields])| Plan {
            pattern: Pattern::Stream,
            count: Some(count),
            post_list: if is_paced { 1 } else { post_list },
            signal_every,
            sample: sample.into(),
            rate: is_paced.then_some(1e6),
            transport: if is_ud { Transport::Ud } else { Transport::Rc },
            wc_fields: if has_fields {
                vec![WcField::QpNum]
            } else {
                Vec::new()
            },
            ..Plan::default()
        },
    )
}

fn rows_of(trace: &Trace) -> crate::error::Result<Vec<Row>> {
    let mut rows = Vec::new();
    trace.for_each_row(|row| {
        rows.push(row.clone());
        Ok(())
    })?;
    Ok(rows)
}

proptest! {
    #![proptest_config(crate::seeded_cases(500))]

    #[test]
    fn what_was_written_is_replayed_and_fits_the_room_planned_for_it(plan in plans(), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let layout = JournalLayout { fields: plan.wc_fields.clone(), ..JournalLayout::default() };
        let (client, sent) = write_sends(&plan, layout.clone(), &mut random);
        let (server, received) = write_receives(&plan, layout.clone(), &sent, &mut random);
        for manifest in [&client.manifest, &server.manifest] {
            let stream = &manifest.streams[0];
            let count = plan.count.unwrap();
            let planned = layout.journal_words(&plan, manifest.side, stream.direction, count);
            prop_assert!(stream.words <= planned);
        }

        let mut trace = Trace::new(RunInfo::new(plan.clone(), 0));
        trace.join(client, Some((server, PeerClockSource::SameProcess)));
        let sampler = Sampler::new(&plan, 0);
        let expected: Vec<Expected> = sent
            .into_iter()
            .chain(received)
            .filter(|row| sampler.is_none_or(|sampler| sampler.keeps(row.seq)))
            .collect();
        let replayed: Vec<Expected> = rows_of(&trace).unwrap().iter().map(Expected::of).collect();
        prop_assert_eq!(replayed, expected);
    }

    #[test]
    fn a_damaged_journal_is_refused_or_gives_no_more_rows_than_its_words_can_hold(
        plan in plans(),
        seed: u64,
        damage in prop::collection::vec(
            (any::<prop::sample::Index>(), prop_oneof![0..4096u64, any::<u64>()]),
            1..4,
        ),
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (client, sent) = write_sends(&plan, JournalLayout::default(), &mut random);
        let (mut server, _) = write_receives(&plan, JournalLayout::default(), &sent, &mut random);
        let mut reader = server.journals[0].reader();
        let mut words: Vec<u64> =
            std::iter::from_fn(|| reader.next_word().unwrap()).chain([0]).collect();
        for (index, word) in damage {
            *index.get_mut(&mut words) = word;
        }
        let max_rows = 2 * sent.len() + 128 * words.len();
        server.journals[0] = Stored::default();
        server.journals[0].append_in_memory(words);

        let mut trace = Trace::new(RunInfo::new(plan, 0));
        trace.join(client, Some((server, PeerClockSource::SameProcess)));
        match rows_of(&trace) {
            Ok(rows) => prop_assert!(rows.len() <= max_rows),
            Err(error) => prop_assert_eq!(error.message(), "the records are damaged"),
        }
    }
}

#[test]
fn an_arrivals_bound_is_that_of_its_stamp_and_not_of_its_poll() {
    let plan = Plan {
        pattern: Pattern::Stream,
        count: Some(1),
        ..Plan::default()
    };
    let mut sending = Writing::new(&plan, JournalLayout::default());
    sending
        .journal
        .posted(0, 1, 0, Ticks(5 * SECOND - 3000), None);
    // Stamped halfway between the two probes, and polled only when the second was made.
    let mut receiving = Writing::new(
        &plan,
        JournalLayout {
            ticks: true,
            ..JournalLayout::default()
        },
    );
    let found = Completions::from_cqes(&[(
        sys::ibv_wc::default(),
        CqeExtras {
            ticks: 5 * SECOND,
            ..CqeExtras::default()
        },
    )]);
    receiving.journal.completed(
        0,
        Poll {
            at: Ticks(10 * SECOND),
            number: 0,
            found: &found,
        },
        0,
        1,
    );
    let mut server = receiving.finish(
        Side::Server,
        Direction::Rx,
        StreamCounts {
            settled_below: 1,
            ..StreamCounts::default()
        },
    );
    fn exact<T>(second: u64, value: fn(u64) -> T) -> Reading<T> {
        let now = second * SECOND;
        Reading {
            before: Ticks(now),
            value: value(now),
            after: Ticks(now),
        }
    }
    server.manifest.nic_counter = Some(NicCounter {
        mask: u64::MAX,
        khz: 1_000_000,
    });
    server
        .manifest
        .nic_readings
        .extend((0..=10).map(|second| exact(second, NicTicks)));

    let mut trace = Trace::new(RunInfo::new(plan, 0));
    let client = sending.finish(Side::Client, Direction::Tx, StreamCounts::default());
    trace.join(
        client,
        Some((
            server,
            PeerClockSource::Probes(&[0, 10].map(|second| exact(second, PeerTicks))),
        )),
    );
    let arrival = rows_of(&trace).unwrap().pop().unwrap();
    // 2 ppm of the 5 s to either probe, and a nanosecond of rounding for each of the two fits.
    assert_eq!(
        (arrival.latency_ns, arrival.clock_bound_ns),
        (Some(3000), Some(10_002))
    );
}
