//! What a summary says in words: what ran where, and what to know before trusting the figures.

use std::net::Ipv6Addr;

use crate::output::Note;
use crate::plan::{Direction, Memory, Pattern, Plan, Side, Timestamps, Wait};
use crate::stats::{Coverage, Stall, StandoutFigure, Stream, Summary};
use crate::trace::{ClockMethod, HostInfo, PollingCost, RunInfo};
use crate::units::{
    Unit, format_count, format_moment, format_nanos, format_ns, format_plural, format_size,
};

pub(super) fn joined(
    parts: impl IntoIterator<Item = Option<String>>,
    separator: &str,
) -> Option<String> {
    Some(
        parts
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(separator),
    )
    .filter(|text| !text.is_empty())
}

/// Describes both ends, or says it once if they are the same.
fn at_each_end(info: &RunInfo, describe: impl Fn(&HostInfo) -> Option<String>) -> Option<String> {
    match [Side::Client, Side::Server].map(|side| info.end(side).and_then(&describe)) {
        [Some(client), Some(server)] if client == server => Some(format!("both ends: {client}")),
        [client, server] => joined(
            [
                client.map(|text| format!("client: {text}")),
                server.map(|text| format!("server: {text}")),
            ],
            "; ",
        ),
    }
}

fn device(end: &HostInfo) -> String {
    let speed = end
        .link_bits_per_second
        .map(|bits| format!(" {}", Unit::BitsPerSecond.format(bits as f64)));
    let label = if end.software { " (emulated)" } else { "" };
    let HostInfo {
        host,
        address,
        device,
        port,
        link,
        mtu,
        ..
    } = end;
    format!(
        "{host} {address}, {device}:{port} {link}{}, MTU {mtu}{label}",
        speed.unwrap_or_default()
    )
}

fn timestamps(end: &HostInfo) -> Option<String> {
    let source = end.timestamp_source?;
    let reason = if end.timestamp_reason.is_empty() {
        String::new()
    } else {
        format!(" ({})", end.timestamp_reason)
    };
    let unreadable = match &end.nic_clock {
        Some(clock) if clock.measured_hz.is_none() && clock.bound_ns.is_some() => {
            "; the NIC's clock cannot be read, so the fastest polls relate it to the host's"
        }
        Some(clock) if clock.measured_hz.is_none() => {
            ", but the NIC's clock cannot be read, and this run's completions do not relate it to \
             the host's, so there is no completed_ns and latency runs to the poll; try a longer run"
        }
        _ => "",
    };
    Some(format!("{source}{reason}{unreadable}"))
}

fn nic_bound(info: &RunInfo) -> Option<String> {
    let bounds = Side::ALL
        .iter()
        .filter_map(|&side| info.end(side)?.nic_clock.as_ref()?.bound_ns);
    Some(format!("NIC to host clock ±{}", format_ns(bounds.max()?)))
}

/// What took effect for QPs that were connected by hand.
pub(super) fn path(info: &RunInfo) -> Option<String> {
    let client = info.client.as_ref().filter(|end| end.gid_index.is_some())?;
    let address = |end: &HostInfo| {
        let index = end.gid_index?;
        Some(match (end.lid, end.flow_label) {
            (Some(lid), None) => format!("LID {lid}"),
            (Some(lid), Some(_)) => format!("LID {lid} GID {index}"),
            (None, _) => {
                let address = end.gid.parse::<Ipv6Addr>().ok()?.to_canonical();
                format!("GID {index} ({address})")
            }
        })
    };
    let addresses = [Some(client), info.server.as_ref()].map(|end| end.and_then(address));
    joined(
        [
            joined(addresses, " to "),
            client.gid_type.clone().filter(|_| client.lid.is_none()),
            client.sl.map(|sl| format!("SL {sl}")),
            client.pkey.map(|pkey| format!("P_Key {pkey:#06x}")),
            (client.flow_label.filter(|&label| label > 0))
                .map(|label| format!("flow label {label}")),
        ],
        ", ",
    )
}

/// Where the buffers were, unless both ends' were ordinary pages.
pub(super) fn memory(info: &RunInfo) -> Option<String> {
    let [client, server] = [Side::Client, Side::Server].map(|side| {
        let end = info.end(side);
        let details = [
            end.and_then(|end| end.gpu.clone()),
            end.and_then(|end| end.gpu_registration.clone()),
        ];
        let details = joined(details, ", ").map(|details| format!(" ({details})"));
        format!(
            "{}{}",
            info.plan.memory_of(side),
            details.unwrap_or_default()
        )
    });
    let is_usual = [info.plan.memory, info.plan.peer_memory] == [Memory::Host; 2];
    (!is_usual).then(|| format!("client {client}, server {server}"))
}

/// What to add to a setting that did not take effect at both ends.
fn unless_applied(info: &RunInfo, is_applied: fn(&HostInfo) -> Option<bool>) -> &'static str {
    match [Side::Client, Side::Server].map(|side| info.end(side).and_then(is_applied)) {
        [Some(false), Some(true)] => " (not applied on the client)",
        [Some(true), Some(false)] => " (not applied on the server)",
        [Some(false), _] | [_, Some(false)] => " (not applied)",
        _ => "",
    }
}

/// The settings that differ from the defaults and that the title does not show.
fn settings(info: &RunInfo) -> Option<String> {
    let plan = &info.plan;
    let usual = Plan::default();
    joined(
        [
            (plan.threads > 1).then(|| format!("{} threads", plan.threads)),
            (plan.wait == Wait::Event).then(|| "waits for events".to_owned()),
            plan.mr_per_connection
                .then(|| "an MR for each connection".to_owned()),
            (plan.burst > 1).then(|| format!("bursts of {}", plan.burst)),
            plan.reversed.then(|| "the server sends".to_owned()),
            at_each_end(info, |end| {
                Some(format!("posts with {}", end.posting.as_ref()?))
            }),
            plan.srq.then(|| "SRQ".to_owned()),
            (plan.cq != usual.cq).then(|| format!("{} CQs", plan.cq)),
            (plan.post_list > 1).then(|| format!("posts {} at a time", plan.post_list)),
            (plan.signal_every > 1).then(|| format!("signals 1 in {}", plan.signal_every)),
            (plan.poll_batch != usual.poll_batch)
                .then(|| format!("polls {} at a time", plan.poll_batch)),
            plan.outstanding_reads
                .map(|reads| format!("up to {reads} reads or atomics outstanding")),
            plan.tags
                .map(|tags| format!("{} posted", format_plural(tags.into(), "tag"))),
            plan.tos
                .map(|tos| format!("ToS {tos}{}", unless_applied(info, |end| end.tos_applied))),
            plan.ack_timeout.map(|exponent| {
                let caveat = unless_applied(info, |end| end.ack_timeout_applied);
                format!("ACK timeout {exponent}{caveat}")
            }),
            (plan.warmup > 0).then(|| format!("warm-up of {}", format_count(plan.warmup))),
            plan.verify.then(|| "checks payloads".to_owned()),
        ],
        ", ",
    )
}

pub(super) fn labelled(
    notes: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> Vec<Note> {
    notes
        .into_iter()
        .filter_map(|(label, text)| Some((label, text?)))
        .collect()
}

/// What ran on which devices.
pub(super) fn setting(summary: &Summary) -> Vec<Note> {
    let Some(info) = &summary.info else {
        return Vec::new();
    };
    let end = |side| {
        Some(
            info.end(side)
                .map_or_else(|| "unknown: nothing was reported".to_owned(), device),
        )
    };
    let (client, server) = (end(Side::Client), end(Side::Server));
    let is_one_device = client == server;
    labelled([
        (if is_one_device { "Both ends" } else { "Client" }, client),
        ("Server", server.filter(|_| !is_one_device)),
        (
            "Timestamps",
            joined([at_each_end(info, timestamps), nic_bound(info)], "; "),
        ),
        ("Path", path(info)),
        ("Memory", memory(info)),
        ("Settings", settings(info)),
    ])
}

fn pace(summary: &Summary) -> Option<String> {
    // Three digits would hide a shortfall of half a percent.
    let rate = |rate: f64| {
        if rate < 1000.0 {
            format!("{rate:.3}")
        } else {
            Unit::Count.format(rate)
        }
    };
    let paces: Vec<_> = summary
        .streams
        .iter()
        .filter_map(|stream| Some((stream.side, stream.rate.as_ref()?)))
        .collect();
    let asked = paces
        .first()?
        .1
        .asked
        .map(|asked| format!("asked for {} msg/s a connection", rate(asked)));
    let achieved = paces.iter().map(|(side, pace)| {
        let achieved = pace.achieved?;
        let share = pace
            .scheduled
            .map(|scheduled| format!(" ({:.1}% of schedule)", 100.0 * achieved / scheduled));
        Some(format!(
            "{side} achieved {} msg/s{}",
            rate(achieved),
            share.unwrap_or_default()
        ))
    });
    joined([asked].into_iter().chain(achieved), "; ")
}

fn stall(summary: &Summary) -> Option<String> {
    let stalls = summary
        .streams
        .iter()
        .filter_map(|stream| Some((stream.side, stream.stall.as_ref()?)));
    let (side, stall) = stalls.max_by_key(|(_, stall)| stall.duration_ns)?;
    let cause = match summary.plan() {
        Some(plan) if plan.pattern == Pattern::Pingpong => {
            ": it was paused, or the reply before was late"
        }
        Some(plan) if stall.in_flight >= Some(plan.depth.saturating_sub(1)) => {
            ": it was paused, or its queue was full"
        }
        _ => "",
    };
    let when = match stall.start_ns {
        Some(start_ns) => format!("at {}", format_moment(start_ns)),
        None => format!(
            "before a message that was due at {}",
            format_moment(stall.scheduled_ns)
        ),
    };
    let Stall {
        duration_ns,
        connection,
        seq,
        ..
    } = *stall;
    Some(format!(
        "the {side}'s sender stalled for {} {when} (connection {connection}, seq {seq}){cause}",
        format_ns(duration_ns)
    ))
}

fn worst_interval(summary: &Summary) -> Option<String> {
    let intervals = summary.streams.iter().filter_map(|stream| {
        let interval = stream.worst_interval.as_ref()?;
        Some((
            interval.messages_per_second / stream.figures.messages_per_second?,
            stream,
            interval,
        ))
    });
    let (share, stream, interval) = intervals.min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(format!(
        "{} ran at {}{} ({:.0}% of its mean) in the {} interval from {}",
        stream.name(),
        if summary.coverage == Coverage::Sampled {
            "about "
        } else {
            ""
        },
        Unit::MessagesPerSecond.format(interval.messages_per_second),
        100.0 * share,
        format_ns(interval.length_ns),
        format_moment(interval.start_ns),
    ))
}

pub(super) fn standout(summary: &Summary) -> Option<String> {
    let mut streams = summary
        .headline_streams()
        .into_iter()
        .chain(&summary.streams);
    let (stream, standout) =
        streams.find_map(|stream: &Stream| Some((stream, stream.standout.as_ref()?)))?;
    let (what, unit) = match &standout.statistic {
        StandoutFigure::P50 => ("p50", Unit::Nanoseconds),
        StandoutFigure::P99 => ("p99", Unit::Nanoseconds),
        StandoutFigure::MessagesPerSecond => ("rate", Unit::MessagesPerSecond),
        StandoutFigure::Unknown(name) => (name.as_str(), Unit::Nanoseconds),
    };
    let value = unit.format(standout.value);
    let others = unit.format(standout.others);
    let port = summary.info.as_ref().and_then(|info| {
        // Both ends of a two-way connection use the port that the client got.
        let dialler = match stream.direction {
            _ if !info.plan.has_unidirectional_qps() => Side::Client,
            Direction::Tx => stream.side,
            Direction::Rx => stream.side.other(),
        };
        info.end(dialler)?
            .udp_ports
            .get(standout.connection as usize)
    });
    let port = port.map_or_else(String::new, |port| format!(" (UDP port {port})"));
    Some(format!(
        "connection {}{port} on {}: its {what} is {value}, the others' {others}",
        standout.connection,
        stream.name()
    ))
}

fn counters(end: &HostInfo) -> Option<String> {
    joined(
        end.counters
            .iter()
            .map(|(name, moved)| Some(format!("{name} +{}", format_count(*moved)))),
        ", ",
    )
}

fn sharing(info: &RunInfo) -> Option<String> {
    let others = [&info.client, &info.server]
        .into_iter()
        .flatten()
        .map(|end| end.other_clients)
        .max()?;
    (others > 0).then(|| {
        format!(
            "the server had {} active, which affects these figures",
            format_plural(others.into(), "other client")
        )
    })
}

fn sampling(plan: &Plan) -> Option<String> {
    let sample = format_count(plan.sample);
    match plan.timestamps {
        Timestamps::Off => {
            Some("--timestamps off: only counts and throughput were measured".to_owned())
        }
        _ if plan.sample > 1 => Some(format!(
            "latencies are sampled, 1 message in {sample}; counts and throughput are exact"
        )),
        _ => None,
    }
}

fn thresholds(summary: &Summary) -> Option<String> {
    let each = summary
        .thresholds
        .chunk_by(|a, b| a.require == b.require)
        .map(|verdicts| {
            Some(match verdicts.iter().find(|verdict| !verdict.met) {
                Some(missed) => format!("{} MISSED ({})", missed.require, missed.finding()),
                None => format!("{} met", verdicts[0].require),
            })
        });
    joined(each, "; ")
}

/// What the figures cover, and whether they meet the thresholds.
pub(super) fn caveats(summary: &Summary) -> Vec<Note> {
    let coverage = match summary.coverage {
        Coverage::Partial if summary.plan().is_some_and(|plan| plan.sample > 1) => Some(
            "the trace was sampled and has lost rows since, so counts and throughput are unknown"
                .to_owned(),
        ),
        Coverage::Partial => Some(
            "the trace has lost rows, and these figures describe those that are left".to_owned(),
        ),
        Coverage::Unknown => {
            Some("without its JSON, the run's plan, devices and outcome are unknown".to_owned())
        }
        Coverage::Whole | Coverage::Sampled => summary.plan().and_then(sampling),
    };
    let selection = summary
        .selection
        .as_ref()
        .map(|selection| format!("only {selection}; counters and warnings are the whole run's"));
    labelled([
        ("Selection", selection),
        ("Coverage", coverage),
        ("Required", thresholds(summary)),
    ])
}

/// What happened in the run that the tables do not show.
pub(super) fn findings(summary: &Summary) -> Vec<Note> {
    let info = summary.info.as_ref();
    labelled([
        ("Pace", pace(summary)),
        ("Stall", stall(summary)),
        ("Worst", worst_interval(summary)),
        (
            "Counters",
            info.and_then(|info| at_each_end(info, counters)),
        ),
        ("Shared", info.and_then(sharing)),
    ])
}

fn clocks(summary: &Summary) -> Option<String> {
    let method = summary
        .info
        .as_ref()
        .and_then(|info| match info.clock.method? {
            ClockMethod::Shared => None,
            ClockMethod::Synced => {
                Some("taken to be in step (--clocks-synced), so the bound is unknown".to_owned())
            }
            ClockMethod::Probes => {
                let bound = info
                    .clock
                    .offset_bound_ns
                    .map(|bound| format!(" ±{}", format_ns(bound)))
                    .unwrap_or_default();
                let drift_bound = info
                    .clock
                    .drift_bound_ppm
                    .map(|bound| format!(" ±{bound:.2}"))
                    .unwrap_or_default();
                let drift = info
                    .clock
                    .drift_ppm
                    .map(|drift| format!(", drift {drift:.2}{drift_bound} ppm"))
                    .unwrap_or_default();
                Some(format!(
                    "server's offset {}{bound}{drift}",
                    format_ns(info.clock.offset_ns?)
                ))
            }
        });
    let is_within_clock_error = |stream: &Stream| {
        stream.direction == Direction::Rx
            && stream.figures.clock_bound_ns.is_some()
            && stream.figures.latency_ns.is_some()
            && !stream.is_clear_of_clock_error()
    };
    let caution = "the bound exceeds the one-way median, so trust only changes in one-way time";
    joined(
        [
            method,
            summary
                .streams
                .iter()
                .any(is_within_clock_error)
                .then(|| caution.to_owned()),
        ],
        "; ",
    )
}

fn set_up(info: &RunInfo) -> Option<String> {
    let setup = &info.setup;
    let phases = [
        ("address", setup.resolve_addr_ns),
        ("route", setup.resolve_route_ns),
        ("QP", setup.create_qp_ns),
        ("connect", setup.connect_ns),
    ];
    let phases = joined(
        phases.map(|(name, nanos)| Some(format!("{name} {}", format_nanos(nanos? as f64)))),
        ", ",
    );
    let phases = phases
        .map(|phases| format!(" (each: {phases})"))
        .unwrap_or_default();
    Some(format!("{}{phases}", format_nanos(setup.total_ns? as f64)))
}

fn polling(polling: &PollingCost, plan: &Plan) -> Option<String> {
    let nanos = |nanos: u64| format_nanos(nanos as f64);
    let spool = format!(
        "spooled {} and waited {}",
        format_size(polling.spooled_bytes),
        nanos(polling.spool_wait_ns)
    );
    joined(
        [
            Some(format!("{:.0}% CPU", polling.cpu_percent)),
            plan.uses_credits()
                .then(|| format!("credit wait {}", nanos(polling.credit_wait_ns))),
            Some(format!(
                "clock read {}",
                format_nanos(polling.clock_read_ns)
            )),
            Some(format!(
                "longest poll gap {}",
                nanos(polling.longest_poll_gap_ns)
            )),
            (polling.spooled_bytes > 0 || polling.spool_wait_ns > 0).then_some(spool),
        ],
        ", ",
    )
}

/// How the figures were measured, and what the measuring cost.
pub(super) fn method(summary: &Summary) -> Vec<Note> {
    let info = summary.info.as_ref();
    let cost = |side| info.and_then(|info| polling(info.end(side)?.polling.as_ref()?, &info.plan));
    labelled([
        ("Clocks", clocks(summary)),
        ("Set-up", info.and_then(set_up)),
        ("Client", cost(Side::Client)),
        ("Server", cost(Side::Server)),
    ])
}
