//! The polling loop and its parts: patterns, operations, transports, pacing and credits.

mod buffers;
mod capture;
mod compose;
mod cores;
mod crew;
mod fault;
mod intake;
mod lane;
mod link;
mod message;
mod meter;
mod missing;
mod notices;
mod outbound;
mod pacing;
mod payload;
mod queues;
mod receiver;
mod records;
mod sender;
mod wake;
mod worker;
mod worklist;

pub use self::capture::Capture;
pub use self::cores::Core;
pub use self::crew::{Crew, Outcome, Progress};
pub use self::fault::{Certainty, Fault};
pub use self::lane::{Bench, Lane, Role};
pub use self::link::{Link, LinkSettings};
pub use self::notices::max_message_bytes as max_credit_message_bytes;
pub use self::records::{ClockLog, Footprint, RecordedStream};
pub use self::wake::{Bell, wait_for_input};
