//! Made-up timelines, in which the cause is known.

mod timeline;

use proptest::prelude::*;

use self::timeline::{MS, Timeline, US, period};
use super::{Cause, Incident};
use crate::plan::Side::{Client, Server};
use crate::plan::{Direction, Side, Transport};
use crate::trace::{StallKind, Status, StreamTotals};

#[track_caller]
fn only_incident(timeline: &Timeline, cause: Cause, side: Option<Side>) -> Incident {
    let incidents = timeline.incidents();
    let found: Vec<_> = incidents.iter().map(|it| (it.cause, it.side)).collect();
    assert_eq!(found, [(cause, side)], "{incidents:#?}");
    incidents[0].clone()
}

#[track_caller]
fn assert_says(incident: &Incident, words: &str) {
    let text = incident.evidence.join(" ");
    assert!(text.contains(words), "{text}");
}

#[test]
fn jitter_is_no_incident_and_the_floor_is_a_millisecond_beyond_usual() {
    let mut timeline = Timeline::new();
    timeline.delay(Client, 100 * MS..200 * MS, 990 * US);
    assert_eq!(timeline.incidents(), []);
    timeline.delay(Client, 300 * MS..301 * MS, 1010 * US);
    assert_eq!(timeline.incidents().len(), 1);
}

#[test]
fn slow_is_three_times_usual_where_that_is_more_than_the_floor() {
    let incidents = |extra_ns| {
        let mut timeline = Timeline::new();
        timeline.one_way_ns = 2 * MS;
        timeline.delay(Client, 300 * MS..400 * MS, extra_ns);
        timeline.incidents().len()
    };
    assert_eq!([incidents(3900 * US), incidents(4100 * US)], [0, 1]);
}

#[test]
fn a_frozen_receiver_is_named_with_and_without_nic_stamps() {
    for has_stamps in [true, false] {
        let mut timeline = Timeline::new();
        timeline.has_stamps = has_stamps;
        timeline.connections = 4;
        timeline.stall(Server, 200 * MS..500 * MS, StallKind::OffCpu);
        let incident = only_incident(&timeline, Cause::HostStall, Some(Server));
        // Those posted in the last millisecond of the stall were not slow.
        assert_eq!(incident.messages, 4 * 299);
        assert_eq!(incident.connections, [0, 1, 2, 3]);
        assert_eq!(
            (incident.start_ns, incident.duration_ns, incident.worst_ns),
            (200 * MS, 300 * MS, Some(300 * MS))
        );
        assert_eq!(
            incident.evidence[..2],
            [
                "The server did not run: its polling thread was off the CPU for 300 ms.",
                "No device counter moved."
            ]
        );
    }
}

#[test]
fn a_stalled_sender_is_named_and_its_queue_belongs_to_the_same_incident() {
    let mut timeline = Timeline::new();
    timeline.stall(Client, 200 * MS..300 * MS, StallKind::CoreWait);
    // The messages that fell due meanwhile leave in a burst, and wait behind each other.
    timeline.delay(Client, 300 * MS..320 * MS, 30 * MS);
    let incident = only_incident(&timeline, Cause::HostStall, Some(Client));
    assert_says(
        &incident,
        "other tasks had its polling thread's core for 100 ms",
    );
    assert!(incident.messages > 140);
}

#[test]
fn a_stall_of_both_ends_has_no_side() {
    let mut timeline = Timeline::new();
    timeline.stall(Client, 200 * MS..300 * MS, StallKind::OffCpu);
    timeline.stall(Server, 200 * MS..300 * MS, StallKind::OffCpu);
    only_incident(&timeline, Cause::HostStall, None);
}

#[test]
fn a_stall_that_delays_only_the_next_post_is_an_incident_of_an_unpaced_run() {
    let mut timeline = Timeline::new();
    timeline.info.plan.rate = None;
    timeline.stall(Client, 200 * MS + 500 * US..300 * MS, StallKind::OffCpu);
    let incident = only_incident(&timeline, Cause::HostStall, Some(Client));
    assert_eq!(
        (incident.messages, incident.worst_ns),
        (1, Some(99_500 * US))
    );
}

#[test]
fn a_long_stall_is_an_incident_even_where_messages_usually_take_longer() {
    let mut timeline = Timeline::new();
    timeline.has_stamps = false;
    timeline.one_way_ns = 100 * MS;
    timeline.stall(Server, 400 * MS..480 * MS, StallKind::OffCpu);
    only_incident(&timeline, Cause::HostStall, Some(Server));
}

#[test]
fn a_stall_on_another_thread_is_not_the_cause() {
    let mut timeline = Timeline::new();
    timeline.delay(Client, 200 * MS..210 * MS, 80 * MS);
    let threads = &mut timeline.evidence(Server).threads;
    threads.push(threads[0].clone());
    threads[1].stalls.push(crate::trace::HostStall {
        period: period(200 * MS..300 * MS),
        kind: StallKind::OffCpu,
    });
    only_incident(&timeline, Cause::NetworkDelay, Some(Client));
}

#[test]
fn a_short_stall_within_a_long_delay_does_not_take_the_blame() {
    let mut timeline = Timeline::new();
    timeline.has_stamps = false;
    timeline.delay(Client, 200 * MS..400 * MS, 60 * MS);
    timeline.stall(Server, 300 * MS..310 * MS, StallKind::CoreWait);
    only_incident(&timeline, Cause::NetworkDelay, Some(Client));
}

#[test]
fn a_nic_stamp_clears_a_receiver_that_stalled_while_the_message_was_still_on_its_way() {
    let mut timeline = Timeline::new();
    timeline.delay(Client, 200 * MS..201 * MS, 40 * MS);
    timeline.stall(Server, 205 * MS..235 * MS, StallKind::OffCpu);
    timeline.counter(Client, "local_ack_timeout_err", 200 * MS..300 * MS, 1);
    only_incident(&timeline, Cause::Retransmission, None);
}

#[test]
fn short_stalls_on_the_cpu_all_through_the_run_explain_nothing() {
    let mut timeline = Timeline::new();
    timeline.has_stamps = false;
    for start in (0..1000).map(|index| index * MS + 300 * US) {
        timeline.stall(Client, start..start + 600 * US, StallKind::OnCpu);
    }
    timeline.delay(Client, 200 * MS..300 * MS, 50 * MS);
    only_incident(&timeline, Cause::NetworkDelay, Some(Client));
}

#[test]
fn a_slow_receiver_is_behind_and_not_stalled() {
    for has_stamps in [true, false] {
        let mut timeline = Timeline::new();
        timeline.has_stamps = has_stamps;
        timeline.backlog(200 * MS..400 * MS);
        let credit_waits = &mut timeline.evidence(Client).threads[0].credit_waits;
        credit_waits.periods.push(period(300 * MS..390 * MS));
        let incident = only_incident(&timeline, Cause::ReceiverBehind, Some(Server));
        assert_says(&incident, "The client waited for credits for 90.0 ms");
    }
}

#[test]
fn a_backlog_beside_retransmissions_decides_nothing_without_nic_stamps() {
    let mut timeline = Timeline::new();
    timeline.has_stamps = false;
    timeline.backlog(200 * MS..400 * MS);
    timeline.counter(Client, "packet_seq_err", 200 * MS..300 * MS, 5);
    assert_says(
        &only_incident(&timeline, Cause::Unknown, None),
        "NIC timestamps",
    );
}

#[test]
fn a_delay_is_put_on_the_direction_that_had_it() {
    // The server sends only ACKs.
    for sender in [Client, Server] {
        let mut timeline = Timeline::new();
        timeline.delay(sender, 200 * MS..300 * MS, 20 * MS);
        let incident = only_incident(&timeline, Cause::NetworkDelay, Some(sender));
        assert_says(
            &incident,
            &format!("from the {sender} to the {}", sender.other()),
        );
    }
}

#[test]
fn no_direction_is_named_if_the_clocks_error_could_hide_it() {
    let mut timeline = Timeline::new();
    timeline.clock_bound_ns = 25 * MS;
    timeline.delay(Client, 200 * MS..300 * MS, 20 * MS);
    only_incident(&timeline, Cause::NetworkDelay, None);
}

#[test]
fn counters_that_move_with_a_delay_give_its_cause() {
    for (side, name, cause, sender) in [
        (
            Client,
            "packet_seq_err",
            Cause::Retransmission,
            Some(Client),
        ),
        (
            Server,
            "out_of_sequence",
            Cause::Retransmission,
            Some(Client),
        ),
        (Client, "rx_prio3_pause", Cause::Congestion, Some(Client)),
        (Server, "np_cnp_sent", Cause::Congestion, Some(Client)),
        // This counter is about the server's packets, and the one-way times say the opposite.
        (Server, "rx_prio3_pause", Cause::Congestion, None),
        (Server, "symbol_error", Cause::Unknown, None),
    ] {
        let mut timeline = Timeline::new();
        timeline.delay(Client, 200 * MS..300 * MS, 20 * MS);
        timeline.counter(side, name, 200 * MS..300 * MS, 7);
        let incident = only_incident(&timeline, cause, sender);
        assert_says(&incident, &format!("the {side}'s {name} by 7"));
    }
}

#[test]
fn a_counter_is_no_cause_if_it_moved_at_another_time_or_all_the_time() {
    let delayed = || {
        let mut timeline = Timeline::new();
        timeline.delay(Client, 210 * MS..250 * MS, 20 * MS);
        timeline
    };
    let mut elsewhere = delayed();
    elsewhere.counter(Client, "packet_seq_err", 700 * MS..800 * MS, 7);
    only_incident(&elsewhere, Cause::NetworkDelay, Some(Client));

    let mut coarse = delayed();
    coarse.counter(Client, "packet_seq_err", 0..5000 * MS, 7);
    only_incident(&coarse, Cause::Unknown, None);

    for (rise_meanwhile, cause, side) in [
        (120, Cause::Unknown, None),
        (900, Cause::Congestion, Some(Client)),
    ] {
        let mut steady = delayed();
        for start in (0..10).map(|index| index * 100 * MS) {
            let rise = if start == 200 * MS {
                rise_meanwhile
            } else {
                100
            };
            steady.counter(Client, "port_xmit_wait", start..start + 100 * MS, rise);
        }
        only_incident(&steady, cause, side);
    }
}

#[test]
fn a_stall_outranks_the_retries_of_a_software_device_but_not_those_of_a_nic() {
    for (is_software, cause) in [(true, Cause::HostStall), (false, Cause::Retransmission)] {
        let mut timeline = Timeline::new();
        timeline.info.server.as_mut().unwrap().software = is_software;
        timeline.delay(Client, 200 * MS..201 * MS, 250 * MS);
        timeline.stall(Server, 200 * MS..260 * MS, StallKind::CoreWait);
        timeline.counter(Client, "completer_retry_err", 400 * MS..500 * MS, 1);
        let worst = &timeline.incidents()[0];
        assert_eq!(worst.cause, cause);
    }
}

#[test]
fn the_network_is_not_blamed_unless_both_hosts_are_shown_to_have_run() {
    let delayed = |change: fn(&mut Timeline)| {
        let mut timeline = Timeline::new();
        timeline.delay(Client, 200 * MS..300 * MS, 20 * MS);
        change(&mut timeline);
        only_incident(&timeline, Cause::Unknown, None)
    };
    let old_server = delayed(|timeline| drop(timeline.info.evidence.pop()));
    assert_says(&old_server, "no record of the server's stalls");
    let unwatched = delayed(|timeline| timeline.evidence(Server).threads[0].min_stall_ns = None);
    assert_says(&unwatched, "--wait poll would decide it");
    let coarse =
        delayed(|timeline| timeline.evidence(Client).threads[0].min_stall_ns = Some(8 * MS));
    assert_says(&coarse, "under 8.00 ms were not all recorded");
}

#[test]
fn a_queue_that_grows_by_small_steps_is_not_put_on_the_network() {
    let mut timeline = Timeline::new();
    timeline.one_way_ns = MS;
    for step in 0..100 {
        let start = (200 + step) * MS;
        timeline.delay(Client, start..start + MS, step * 200 * US);
    }
    assert_says(
        &only_incident(&timeline, Cause::Unknown, None),
        "would decide it",
    );
}

#[test]
fn a_trace_without_evidence_names_only_what_its_stamps_show() {
    for has_stamps in [true, false] {
        let mut timeline = Timeline::new();
        timeline.has_stamps = has_stamps;
        timeline.stall(Server, 200 * MS..500 * MS, StallKind::OffCpu);
        timeline.info.evidence.clear();
        let incident = if has_stamps {
            only_incident(&timeline, Cause::HostStall, Some(Server))
        } else {
            only_incident(&timeline, Cause::Unknown, None)
        };
        assert_says(&incident, "300 ms");
    }
}

#[test]
fn a_software_devices_brief_delay_is_jitter_and_a_lasting_one_is_not() {
    let incidents = |until_ms: i64| {
        let mut timeline = Timeline::new();
        timeline.info.client.as_mut().unwrap().software = true;
        timeline.delay(Client, 200 * MS..until_ms * MS, 5 * MS);
        timeline.incidents().len()
    };
    assert_eq!([incidents(220), incidents(500)], [0, 1]);
}

#[test]
fn a_software_devices_jitter_is_not_put_on_the_network_when_it_adds_up() {
    let causes = |is_software| {
        let mut timeline = Timeline::new();
        timeline.info.client.as_mut().unwrap().software = is_software;
        timeline.delay(Client, 200 * MS..201 * MS, 15 * MS);
        timeline.delay(Client, 201 * MS..202 * MS, 29 * MS);
        Vec::from_iter(timeline.incidents().iter().map(|incident| incident.cause))
    };
    assert_eq!(causes(false), [Cause::NetworkDelay]);
    assert_eq!(causes(true), []);
}

#[test]
fn lost_and_unsent_messages_rank_above_slow_ones() {
    let mut timeline = Timeline::new();
    timeline.info.plan.transport = Transport::Ud;
    timeline.stall(Server, 100 * MS..300 * MS, StallKind::OffCpu);
    timeline.lost = vec![600, 601, 640];
    timeline.stall(Client, 900 * MS..2500 * MS, StallKind::OffCpu);
    timeline.count = 900;
    timeline.info.totals.push(StreamTotals {
        side: Client,
        direction: Direction::Tx,
        messages: 900,
        lost: 0,
        duplicates: 0,
        reordered: 0,
        unexpected: 0,
        errors: 0,
        unsent: Some(100),
        first_posted_ns: Some(0),
        last_polled_ns: Some(900 * MS),
        timed_from_ns: Some(0),
        timed_until_ns: Some(1000 * MS),
    });
    let describe = |it: &Incident| {
        (
            it.cause,
            it.side,
            it.messages,
            it.lost,
            it.unsent,
            it.worst_ns,
        )
    };
    assert_eq!(
        timeline
            .incidents()
            .iter()
            .map(describe)
            .collect::<Vec<_>>(),
        [
            (Cause::HostStall, Some(Client), 100, 0, 100, None),
            (Cause::Loss, Some(Client), 3, 3, 0, None),
            (Cause::HostStall, Some(Server), 199, 0, 0, Some(200 * MS)),
        ]
    );
}

#[test]
fn only_the_worst_hundred_are_listed_and_the_rest_are_counted() {
    let mut timeline = Timeline::new();
    timeline.count = 6000;
    for index in 0..120 {
        let start = index * 50 * MS;
        timeline.stall(Server, start..start + 2 * MS + index * US, StallKind::OnCpu);
    }
    let found = timeline.find(&timeline.rows());
    assert_eq!((found.listed.len(), found.omitted), (100, 20));
    assert_eq!(found.listed[0].worst_ns, Some(2119 * US));
    assert_eq!(found.listed[99].worst_ns, Some(2020 * US));
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    /// A file or a server can hold any number, and overflow panics in this build.
    #[test]
    fn any_times_give_incidents_that_end_after_they_start(
        times in prop::collection::vec(
            prop_oneof![any::<i64>(), Just(i64::MAX), Just(i64::MIN), 0..50 * MS],
            160,
        ),
        is_paced: bool,
    ) {
        let mut times = times.into_iter().cycle();
        let mut next = || times.next().unwrap();
        let mut timeline = Timeline::new();
        timeline.count = 12;
        timeline.info.plan.rate = is_paced.then_some(1000.0);
        let mut rows = timeline.rows();
        for row in &mut rows {
            for time in [&mut row.scheduled_ns, &mut row.posted_ns, &mut row.completed_ns,
                &mut row.polled_ns, &mut row.latency_ns, &mut row.clock_bound_ns] {
                *time = Some(next());
            }
            if next() % 5 == 0 {
                row.status = Status::Lost;
            }
        }
        for side in [Client, Server, Client, Server] {
            let mut any_period = || crate::trace::Period {
                start_ns: crate::clock::RunNs::new(next()),
                duration_ns: next(),
            };
            timeline.counter(side, "np_cnp_sent", 0..1, u64::MAX);
            let evidence = timeline.evidence(side);
            evidence.watched = any_period();
            evidence.counters.last_mut().unwrap().period = any_period();
            let thread = &mut evidence.threads[0];
            thread.stalls.push(crate::trace::HostStall { period: any_period(), kind: StallKind::OffCpu });
            thread.backlogs.periods.push(any_period());
            thread.credit_waits.periods.push(any_period());
            thread.min_stall_ns = Some(next());
        }
        for incident in timeline.find(&rows).listed {
            prop_assert!(incident.duration_ns >= 0 && !incident.evidence.is_empty());
        }
    }
}
