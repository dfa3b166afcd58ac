//! What the control connection carries, and how it is framed. No I/O happens here.
//!
//! A frame is one message of the transport: a byte for its kind, then its body. Messages are JSON, so that a
//! later release can add keys.

use serde::{Deserialize, Serialize};

use crate::engine::Fault;
use crate::error::{Error, Result};
use crate::plan::{DeviceCaps, Plan, PlanSupport};
use crate::rdma::RemoteMr;
use crate::trace::{HostInfo, RecordingManifest, Warning};

/// The transport's header and the frame's kind, rounded up to a word.
const FRAME_OVERHEAD: usize = 8;
/// InfiniBand's smallest MTU.
const MIN_MTU: usize = 256;
/// The largest body of a frame, which follows its kind.
pub const MAX_BODY_BYTES: usize = 16 * 1024 - FRAME_OVERHEAD;
pub const MAX_FRAME_BYTES: usize = 1 + MAX_BODY_BYTES;
/// The largest messages. A client's are small, while a server's report grows with the connections.
pub const MAX_FROM_CLIENT: usize = 2 << 20;
pub const MAX_FROM_SERVER: usize = 64 << 20;

/// In the order in which a run uses them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    /// From the client, which must speak first.
    Hello {
        host: String,
        timeout_ns: u64,
        #[serde(default)]
        features: ClientFeatures,
    },
    Welcome {
        end: Box<HostInfo>,
        #[serde(rename = "abilities")]
        caps: DeviceCaps,
        /// Release 0.1.0 does not send this.
        #[serde(default)]
        supports: Option<PlanSupport>,
    },
    Plan(Box<Plan>),
    /// From both, the server first.
    Prepared(Prepared),
    /// From the server: its half of the connections is up.
    Connected,
    Start,
    /// From the client in a watch, at any time from `Start` until `Fetch`.
    FetchWindow(WindowRequest),
    /// The answer, followed by its records. It is null if they have been overwritten.
    Window(Option<Box<WindowReport>>),
    /// From the server: its polling threads have ended.
    Done,
    /// From the client, if its check of the path found that only packets of up to this many bytes pass.
    MaxPacketBytes(u32),
    Fetch,
    /// Followed by the records of each of the manifest's streams in turn.
    Report(Box<Report>),
    /// From the client: the cause that both ends show, if the run failed.
    Bye(Option<Error>),
    /// From either, at any time.
    Failed(Fault),
    /// From the client in place of `Hello`, and then from the server: what two programs that make several runs tell each
    /// other between those. Only `Bye` follows.
    Note(serde_json::Value),
}

impl Message {
    /// The error for receiving this message when another was due.
    pub fn unexpected(&self) -> Error {
        let name = match self {
            Self::Hello { .. } => "hello",
            Self::Welcome { .. } => "welcome",
            Self::Plan(_) => "plan",
            Self::Prepared(_) => "prepared",
            Self::Connected => "connected",
            Self::Start => "start",
            Self::FetchWindow(_) => "fetch-window",
            Self::Window(_) => "window",
            Self::Done => "done",
            Self::MaxPacketBytes(_) => "max-packet-bytes",
            Self::Fetch => "fetch",
            Self::Report(_) => "report",
            Self::Bye(_) => "bye",
            Self::Failed(_) => "failed",
            Self::Note(_) => "note",
        };
        malformed(format_args!("`{name}` came out of turn"))
    }
}

/// What a client can do beyond release 0.1.0. A server uses only what the client names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientFeatures {
    /// It will dial a connection for checking the path, if the server offers one.
    pub path_check: bool,
    /// It reads [`Frame::Spooled`].
    pub spooled_frames: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prepared {
    /// Each thread's buffer for writes, reads and atomics, or with `mr_per_connection` each connection's.
    pub sinks: Vec<RemoteMr>,
    /// Where this end listens for one-way connections.
    pub port: Option<u16>,
    /// The most that its records can take, if that is known.
    pub record_bytes: Option<u64>,
    /// From a server that expects a connection for checking the path: the buffer to write and read.
    pub path_check: Option<RemoteMr>,
    /// Over TCP: the number of each of this end's QPs, and of its SRQ on an XRC target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub qps: Vec<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub end: HostInfo,
    /// Tells whether both ends are on one host.
    pub boot_id: String,
    pub warnings: Vec<Warning>,
    pub fault: Option<Fault>,
    pub manifest: RecordingManifest,
}

/// Part of a watch. A flow is one connection's messages one way, or in ping-pong both ways.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowRequest {
    /// The first `seq` of each flow. No earlier one will be asked for again.
    pub from: Vec<u64>,
    /// One past the last `seq` of each flow. Without this the run has ended, and all that follows is wanted.
    pub until: Option<Vec<u64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowReport {
    /// The request's, lowered to what the server has completed.
    pub until: Option<Vec<u64>>,
    pub end: HostInfo,
    pub manifest: RecordingManifest,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Message(Message),
    /// A number that rises whenever its sender makes progress.
    Heartbeat(u64),
    /// Asks for the server's clock. If more follow at once, the server polls for them.
    Probe {
        more: bool,
    },
    /// The server's clock, in its own ticks.
    Echo(u64),
    Records(Vec<u64>),
    /// The bytes of records that the server has spooled so far.
    Spooled(u64),
    /// The datagrams that the server has counted as lost so far.
    Lost(u64),
}

pub mod kind {
    /// A piece of a message that the next frames continue.
    pub const PART: u8 = 0;
    pub const MESSAGE: u8 = 1;
    pub const HEARTBEAT: u8 = 2;
    pub const PROBE: u8 = 3;
    pub const ECHO: u8 = 4;
    pub const RECORDS: u8 = 5;
    pub const SPOOLED: u8 = 6;
    pub const LOST: u8 = 7;
}

pub fn malformed(what: impl std::fmt::Display) -> Error {
    Error::failed(format!("the other end broke the protocol: {what}"))
        .help("install the same release of cqtrace on both hosts")
}

/// The largest bodies that this end puts into frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSizes {
    pub messages: usize,
    pub records: usize,
}

impl FrameSizes {
    pub const LARGEST: Self = Self {
        messages: MAX_BODY_BYTES,
        records: MAX_BODY_BYTES,
    };
    /// Messages fit a standard Ethernet frame, so that the ends can still talk on a path that drops larger packets.
    pub const ON_ETHERNET: Self = Self {
        messages: 1024 - FRAME_OVERHEAD,
        ..Self::LARGEST
    };

    /// Keeps every frame within one packet of this size.
    pub fn limit_to(&mut self, packet_bytes: u32) {
        let body = (packet_bytes as usize).max(MIN_MTU) - FRAME_OVERHEAD;
        self.messages = self.messages.min(body);
        self.records = self.records.min(body);
    }
}

/// A message's frames, as kinds and bodies.
pub fn frames(message: &Message, sizes: FrameSizes) -> Vec<(u8, Vec<u8>)> {
    let json = serde_json::to_vec(message).expect("messages have only string keys");
    let mut frames: Vec<(u8, Vec<u8>)> = json
        .chunks(sizes.messages)
        .map(|part| (kind::PART, part.to_vec()))
        .collect();
    frames.last_mut().expect("JSON is never empty").0 = kind::MESSAGE;
    frames
}

pub struct Decoder {
    parts: Vec<u8>,
    max_bytes: usize,
}

impl Decoder {
    /// Messages may have up to `max_bytes` bytes.
    pub fn new(max_bytes: usize) -> Self {
        Self {
            parts: Vec::new(),
            max_bytes,
        }
    }

    /// `None` for a piece of a message.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<Option<Frame>> {
        let (&kind, body) = bytes
            .split_first()
            .ok_or_else(|| malformed("an empty frame"))?;
        let number = || {
            body.try_into()
                .map(u64::from_le_bytes)
                .map_err(|_| malformed("a frame of the wrong length"))
        };
        Ok(Some(match kind {
            kind::PART | kind::MESSAGE if self.parts.len() + body.len() > self.max_bytes => {
                return Err(malformed("an overlong message"));
            }
            kind::PART => {
                self.parts.extend_from_slice(body);
                return Ok(None);
            }
            kind::MESSAGE => {
                self.parts.extend_from_slice(body);
                Frame::Message(
                    serde_json::from_slice(&std::mem::take(&mut self.parts)).map_err(malformed)?,
                )
            }
            kind::HEARTBEAT => Frame::Heartbeat(number()?),
            kind::PROBE => Frame::Probe {
                more: number()? != 0,
            },
            kind::ECHO => Frame::Echo(number()?),
            kind::SPOOLED => Frame::Spooled(number()?),
            kind::LOST => Frame::Lost(number()?),
            kind::RECORDS => match body.as_chunks() {
                (words @ [_, ..], []) => {
                    Frame::Records(words.iter().copied().map(u64::from_le_bytes).collect())
                }
                _ => return Err(malformed("records that are not whole words")),
            },
            unknown => return Err(malformed(format_args!("a frame of unknown kind {unknown}"))),
        }))
    }
}

/// Puts bytes through all that a peer's bytes go through before anything is allocated, for fuzzing.
/// Frames are separated by 0xff. Says how many were accepted.
pub fn decode_untrusted(bytes: &[u8]) -> usize {
    let _ = (
        crate::connect::PrivateData::decode(bytes),
        crate::connect::decode_rejection(bytes),
        crate::connect::PrivateData::decode_stream(bytes),
        crate::connect::tcp::answer_untrusted(bytes),
    );
    let mut decoder = Decoder::new(MAX_FROM_CLIENT);
    let is_accepted = |frame: &&[u8]| match decoder.decode(frame) {
        Ok(Some(Frame::Message(Message::Plan(plan)))) => plan
            .check()
            .map(|()| plan.check_device(&DeviceCaps::default()))
            .is_ok(),
        decoded => decoded.is_ok(),
    };
    bytes
        .split(|&byte| byte == 0xff)
        .take_while(is_accepted)
        .count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode_all(message: &Message, max_bytes: usize) -> Result<Vec<Option<Frame>>> {
        let mut decoder = Decoder::new(max_bytes);
        frames(message, FrameSizes::LARGEST)
            .into_iter()
            .map(|(kind, body)| decoder.decode(&[&[kind], &body[..]].concat()))
            .collect()
    }

    #[test]
    fn a_long_message_spans_frames_up_to_the_limit() {
        let message = Message::Hello {
            host: "x".repeat(40_000),
            timeout_ns: 1,
            features: ClientFeatures::default(),
        };
        assert_eq!(
            decode_all(&message, 50_000),
            Ok(vec![None, None, Some(Frame::Message(message.clone()))])
        );
        assert!(
            decode_all(&message, 30_000)
                .unwrap_err()
                .message()
                .contains("overlong")
        );
    }

    #[test]
    fn the_first_releases_messages_name_no_features_and_no_support() {
        let decode = |json: &str| {
            Decoder::new(1000)
                .decode(&[b"\x01", json.as_bytes()].concat())
                .unwrap()
                .unwrap()
        };
        let hello = Message::Hello {
            host: "a".to_owned(),
            timeout_ns: 5,
            features: ClientFeatures::default(),
        };
        assert_eq!(
            decode(r#"{"hello":{"host":"a","timeout_ns":5}}"#),
            Frame::Message(hello)
        );
        let welcome = decode(r#"{"welcome":{"end":{},"abilities":{}}}"#);
        assert!(matches!(
            welcome,
            Frame::Message(Message::Welcome { supports: None, .. })
        ));
    }

    #[test]
    fn a_plan_from_a_later_release_is_read_without_its_new_keys() {
        let frame = Decoder::new(1000).decode(b"\x01{\"plan\":{\"count\":5,\"novelty\":true}}");
        assert_eq!(
            frame,
            Ok(Some(Frame::Message(Message::Plan(Box::new(Plan {
                count: Some(5),
                ..Plan::default()
            })))))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(3000))]

        #[test]
        fn a_frame_is_accepted_only_if_its_length_suits_its_kind(kind in 0..9u8, body in prop::collection::vec(0..0xffu8, 0..20)) {
            let is_valid = match kind {
                0 => true,
                2..=4 | 6 | 7 => body.len() == 8,
                5 => body.len() == 8 || body.len() == 16,
                // Random bytes are no JSON message.
                _ => false,
            };
            prop_assert_eq!(decode_untrusted(&[&[kind], &body[..]].concat()), usize::from(is_valid));
        }

        #[test]
        fn no_numbers_in_a_plan_panic_its_checks(
            changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![0..5u64, Just(u32::MAX.into()), any::<u64>()]), 1..5),
        ) {
            let mut plan = serde_json::to_value(Plan { count: Some(1), ..Plan::default() }).unwrap();
            let fields = plan.as_object_mut().unwrap();
            let numeric: Vec<String> = fields.iter().filter(|(_, value)| value.is_number() || value.is_null()).map(|(key, _)| key.clone()).collect();
            for (field, value) in changes {
                fields[field.get(&numeric)] = value.into();
            }
            let is_valid = serde_json::from_value::<Plan>(plan.clone()).is_ok_and(|plan| plan.check().is_ok());
            prop_assert_eq!(decode_untrusted(format!("\x01{{\"plan\":{plan}}}").as_bytes()), usize::from(is_valid));
        }
    }
}
