//! The polling loop and its parts: patterns, operations, transports, pacing and credits.

mod buffers;
mod capture;
mod channel;
mod cores;
mod credits;
mod fault;
mod loop_clock;
mod message;
mod missing;
mod pool;
mod recv_mode;
mod setup;
mod wr_builder;

mod pacing;
mod payload;
mod queues;
mod receiver;
mod records;
mod sender;

mod worker;
mod worklist;

pub use self::capture::Capture;
pub use self::channel::{ChannelSettings, MessageChannel};
pub use self::cores::Core;
pub use self::credits::max_message_bytes as max_credit_message_bytes;
pub use self::fault::{Certainty, Fault};
pub use self::pool::{Progress, WorkerPool};
pub use self::records::{ClockLog, Footprint, RecordedStream};
pub use self::setup::{Role, RunContext, WorkerSetup};
