//! The polling loop and its parts: patterns, operations, transports, pacing and credits.

mod buffers;
mod capture;
mod channel;
mod cores;
mod credits;
mod evidence;
mod fault;
mod footprint;
mod journal;
mod loop_clock;
mod message;
mod missing;
mod pacing;
mod payload;
mod phase;
mod pool;
mod queues;
mod receiver;
mod recent;
mod recorder;
mod recv_mode;
mod resources;
mod send_limits;
mod sender;
mod setup;
mod usage;
mod worker;
mod worklist;
mod wr_builder;

pub use self::capture::Capture;
pub use self::channel::{ChannelSettings, MessageChannel};
pub use self::cores::Core;
pub use self::credits::max_message_bytes as max_credit_message_bytes;
pub use self::fault::{Certainty, Fault};
pub use self::footprint::Footprint;
pub use self::journal::{Journal, Poll};
pub use self::phase::Phase;
pub use self::pool::{Progress, WorkerPool};
pub use self::receiver::LOSS_GRACE;
pub use self::recent::RecentRecords;
pub use self::recorder::{CLOCK_SAMPLE_INTERVAL, LoopRecords, RecordedStream, Recorder};
pub use self::resources::WorkerResources;
pub use self::setup::{DataQp, QpRole, RunContext, WorkerSetup};
pub use self::usage::ThreadUsage;

/// Whether a step of the polling loop found work. The loop may sleep only after idle steps.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Idle,
    Busy,
}
