//! Records, the spool, and joining both ends into rows.

mod clock_mapping;
mod columns;
mod device_event;
mod evidence;
mod join;
pub mod journal;
mod journal_rows;
mod message_times;
mod messages;
mod parallel;
mod parts;
mod period_set;
pub mod read;
mod recording;
mod replay;
mod ring;
mod row;
mod rows;
mod run_info;
mod spool;
mod spooler;
mod stamps;
mod store;
mod stored;
pub mod survey;
mod untrusted;
mod warning;
mod wc_status;

pub use self::clock_mapping::PeerClockSource;
pub use self::columns::{CellValue, Column, ColumnType};
pub use self::device_event::{DeviceEventKind, DeviceEvents};
pub use self::evidence::{
    CounterSample, Evidence, HostStall, Period, PeriodList, StallKind, ThreadEvidence,
};
pub use self::join::Trace;
pub use self::journal::{JournalLayout, Sampler};
pub use self::message_times::MessageTimes;
pub use self::parts::{AddRow, OnOneThread, Part, PartChoice, Rows, gather_parts};
pub use self::period_set::{PeriodSet, clamp_time, overlap_ns};
pub use self::recording::{Recording, RecordingManifest, StreamCounts, StreamEntry};
pub use self::ring::{Ring, RingReader};
pub use self::row::{Batch, Row, Status, WcValues};
pub use self::run_info::{
    ClockMethod, HostInfo, NicClockInfo, PcieLink, PeerClock, PollingCost, RunInfo, RunStatus,
    Setup, StreamTotals, Versions,
};
pub use self::spool::{Quota, SpoolDir, SpoolFile};
pub use self::spooler::Destinations;
pub use self::store::{MAX_IN_MEMORY, PoolShape, RecordStore, Writer};
pub use self::stored::Stored;
pub use self::untrusted::join_untrusted;
pub use self::warning::{Warning, WarningCode, WarningKind};
pub use self::wc_status::WcStatus;
