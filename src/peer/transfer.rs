//! Brings the server's records to the client.

use super::control::Control;
use super::fetch_space::RecordSink;
use super::protocol::{Frame, kind, malformed};
use crate::engine::Fault;
use crate::error::Result;
use crate::plan::{Plan, Side};
use crate::trace::{Recording, RecordingManifest, Stored};

pub fn send_records(control: &mut Control, journals: &[Stored]) -> Result<(), Fault> {
    let body_bytes = control.record_frame_bytes();
    let mut body = Vec::with_capacity(body_bytes);
    for journal in journals {
        let mut reader = journal.reader();
        while let words @ [_, ..] = reader.next_words(body_bytes / 8)? {
            body.clear();
            body.extend(words.iter().flat_map(|word| word.to_le_bytes()));
            control.send_frame(kind::RECORDS, &body)?;
            control.note_progress();
        }
    }
    Ok(())
}

/// The bytes that a manifest announces, if it is one for this plan.
pub fn announced_bytes(manifest: &RecordingManifest, plan: &Plan) -> Result<u64> {
    manifest
        .check_streams(plan)
        .filter(|_| manifest.side == Side::Server)
        .ok_or_else(|| malformed("its report is of another plan"))
}

/// `received` is told the bytes so far.
pub fn receive_records(
    control: &mut Control,
    manifest: RecordingManifest,
    mut sink: RecordSink,
    mut received: impl FnMut(u64),
) -> Result<Recording, Fault> {
    let mut journals = Vec::new();
    let mut bytes = 0;
    for stream in &manifest.streams {
        let mut journal = Stored::default();
        let mut left = stream.words;
        while left > 0 {
            match control.receive_frame()? {
                Frame::Records(words) if words.len() as u64 <= left => {
                    left -= words.len() as u64;
                    bytes += 8 * words.len() as u64;
                    sink.append(&mut journal, words)?;
                    received(bytes);
                }
                _ => return Err(malformed("its records are not those that it announced").into()),
            }
        }
        journals.push(journal);
    }
    Ok(Recording { manifest, journals })
}
