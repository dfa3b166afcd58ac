//! `--perfetto`, as the schema in Perfetto's own Python package reads it.

use std::path::Path;

use cqtrace::internals::{Pattern, Plan};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::made_up::{Run, plan};
use crate::tools::{Outcome, python_with, report};

/// Checks the format's rules, and prints what each track holds.
const READ: &str = r#"
import collections, json
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
trace = Trace.FromString(open("t.pftrace", "rb").read())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "it has fields that the schema lacks"
paths, counters, last, begun, starts, ends = {}, set(), {}, {}, {}, {}
tracks = collections.defaultdict(list)
for packet in trace.packet:
    assert packet.trusted_packet_sequence_id > 0
    if packet.HasField("track_descriptor"):
        track = packet.track_descriptor
        assert track.uuid not in paths
        paths[track.uuid] = paths[track.parent_uuid] + [track.name] if track.parent_uuid else []
        if track.HasField("counter"):
            counters.add(track.uuid)
        continue
    event, at = packet.track_event, packet.timestamp
    uuid, name = event.track_uuid, "/".join(paths[event.track_uuid])
    assert at >= last.get(uuid, 0) and (uuid in counters) == (event.type == TrackEvent.TYPE_COUNTER)
    last[uuid] = at
    if event.type == TrackEvent.TYPE_COUNTER:
        tracks[name].append([at, event.counter_value])
    elif event.type == TrackEvent.TYPE_SLICE_END:
        begun.pop(uuid)[1] = at
    else:
        assert uuid not in begun, "slices overlap"
        notes = {note.name: note.int_value for note in event.debug_annotations}
        tracks[name].append([at, at, event.name, notes.get("seq")])
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            begun[uuid] = tracks[name][-1]
        message = (name.split("connection ")[-1][:-3], notes.get("seq"))
        starts.update({flow: (message, at, name) for flow in event.flow_ids})
        ends.update({flow: (message, at, name) for flow in event.terminating_flow_ids})
assert not begun and starts.keys() == ends.keys()
for flow, (message, at, name) in starts.items():
    assert ends[flow][0] == message and at < ends[flow][1] and name[:6] != ends[flow][2][:6]
print(json.dumps({"tracks": tracks, "arrows": len(starts)}))
"#;

/// The timeline, and what `report` said while making it.
fn timeline(folder: &Path, flags: &[&str]) -> Option<(Value, String)> {
    let mut python = python_with("perfetto")?;
    let made = report(
        folder,
        &[&["t.csv", "--perfetto", "t.pftrace"], flags].concat(),
    );
    made.assert_says(0, "");
    let read = Outcome::of(python.current_dir(folder).args(["-c", READ])).json();
    Some((read, made.stderr))
}

fn track<'a>(timeline: &'a Value, name: &str) -> &'a [Value] {
    let events = timeline["tracks"][name].as_array();
    events.unwrap_or_else(|| panic!("there is no track {name}"))
}

#[test]
fn a_short_run_has_every_message_with_its_arrow_and_the_evidence() {
    let (folder, run) = (tempdir().unwrap(), Run::with_a_stall());
    run.save(folder.path(), "t.csv");
    let Some((timeline, said)) = timeline(folder.path(), &[]) else {
        return;
    };
    assert!(!said.contains("--perfetto"), "{said}");
    assert_eq!(timeline["arrows"], 30_000);
    let (sent, received) = (&run.rows[7], &run.rows[30_007]);
    assert_eq!(
        track(&timeline, "client: alpha made_up0/connection 0 tx")[7],
        json!([sent.posted_ns, sent.polled_ns, "send", 7])
    );
    assert_eq!(
        track(&timeline, "server: beta made_up0/connection 0 rx")[7],
        json!([received.completed_ns, received.polled_ns, "receive", 7])
    );
    assert_eq!(
        track(&timeline, "client: alpha made_up0/thread 0 stalls"),
        [json!([100_000_000, 150_000_000, "stall: off-cpu", null])]
    );
    assert_eq!(
        track(&timeline, "server: beta made_up0/np_cnp_sent"),
        [json!([220_000_000, 0]), json!([270_000_000, 7])]
    );
    assert_eq!(
        track(&timeline, "incidents")[0][2],
        "host-stall on the client"
    );

    let (part, _) = self::timeline(folder.path(), &["--to", "10ms"]).unwrap();
    let names = Vec::from_iter(part["tracks"].as_object().unwrap().keys());
    assert_eq!(
        (names.len(), &part["arrows"]),
        (2, &json!(1000)),
        "{names:?}"
    );
    report(folder.path(), &["t.csv.json", "--perfetto", "p"]).assert_says(2, "has no rows");
}

#[test]
fn a_long_run_keeps_its_incidents_or_else_its_start_and_says_so() {
    let mut run = Run::new(Plan {
        pattern: Pattern::Stream,
        ..plan(1, 110_000)
    });
    let seqs = |run: &Run, words: &str| {
        let folder = tempdir().unwrap();
        run.save(folder.path(), "t.csv");
        let (timeline, said) = timeline(folder.path(), &[])?;
        let note = track(&timeline, "left out")[0][2].as_str().unwrap();
        assert!(note.contains(words) && said.contains(note), "{said}");
        let sends = track(&timeline, "client: alpha made_up0/connection 0 tx");
        assert_eq!(timeline["arrows"], sends.len());
        Some(Vec::from_iter(
            sends.iter().map(|send| send[3].as_u64().unwrap()),
        ))
    };
    let Some(first) = seqs(&run, "of the run's 220,000 rows: the first") else {
        return;
    };
    assert!(first.len() > 50_000 && first.iter().copied().eq(0..first.len() as u64));

    let slow = &mut run.rows[100_000];
    for time in [
        &mut slow.completed_ns,
        &mut slow.polled_ns,
        &mut slow.latency_ns,
    ] {
        *time = time.map(|time| time + 40_000_000);
    }
    // The incident lasts 40 ms, and 10 ms is kept on each side.
    let around = seqs(&run, "around its worst 1 incident").unwrap();
    assert!(around.iter().copied().eq(99_000..=105_000), "{around:?}");
}
