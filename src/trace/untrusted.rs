//! The entry point for fuzzing what a client does with its server's records.

use serde::Deserialize;

use super::{PeerClockSource, Recording, RecordingManifest, RunInfo, Stored, Trace};
use crate::clock::{PeerTicks, Reading, TickSpan, Ticks};
use crate::plan::{Plan, Side};

#[derive(Deserialize)]
struct Header {
    plan: Plan,
    manifest: RecordingManifest,
    echoes: [u64; 2],
}

/// Parses `bytes` as a line of JSON followed by the journals' words, and joins them into a trace.
/// The JSON holds a plan, the server's manifest, and the server's clock readings in two probes. The
/// client's recording is a copy of the server's, without its NIC stamps. Returns `None` if the
/// bytes are not of that form.
pub fn join_untrusted(bytes: &[u8]) -> Option<Trace> {
    let (header, words) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n')?);
    let Header {
        plan,
        mut manifest,
        echoes,
    } = serde_json::from_slice(header).ok()?;
    plan.check().ok()?;
    manifest.side = Side::Server;
    manifest.check_streams(&plan)?;
    let recording = |manifest: RecordingManifest| {
        let mut words = words[1..]
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes);
        let journal = |length: u64| {
            let mut journal = Stored::default();
            journal.append_in_memory(words.by_ref().take(length as usize).collect());
            journal
        };
        Recording {
            journals: manifest
                .streams
                .iter()
                .map(|stream| stream.words)
                .map(journal)
                .collect(),
            manifest,
        }
    };
    let client = recording(RecordingManifest {
        side: Side::Client,
        nic_counter: None,
        ..manifest.clone()
    });
    let probes = [(manifest.started, echoes[0]), (manifest.ended, echoes[1])].map(
        |(before, value): (Ticks, u64)| Reading {
            before,
            value: PeerTicks(value),
            after: before + TickSpan(1000),
        },
    );
    let mut trace = Trace::new(RunInfo::new(plan, 0));
    trace.join(
        client,
        Some((recording(manifest), PeerClockSource::Probes(&probes))),
    );
    Some(trace)
}
