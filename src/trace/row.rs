//! One message as one end saw it: a line of the CSV.

use crate::plan::{Direction, Side, WcField};
use crate::trace::WcStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    Ok,
    /// Sent without a completion of its own. A later completion showed that it was done.
    Unsignalled,
    Lost,
    Duplicate,
    /// Posted, but no completion for it was seen.
    Incomplete,
    Flushed,
    Failed(WcStatus),
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unsignalled => "unsignalled",
            Self::Lost => "lost",
            Self::Duplicate => "duplicate",
            Self::Incomplete => "incomplete",
            Self::Flushed => "flushed",
            Self::Failed(status) => status.name(),
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [
            Self::Ok,
            Self::Unsignalled,
            Self::Lost,
            Self::Duplicate,
            Self::Incomplete,
            Self::Flushed,
        ]
        .into_iter()
        .find(|status| status.name().eq_ignore_ascii_case(name))
        .or_else(|| WcStatus::from_name(name).map(Self::from))
    }
}

impl From<WcStatus> for Status {
    fn from(status: WcStatus) -> Self {
        match status {
            WcStatus::SUCCESS => Self::Ok,
            WcStatus::FLUSHED => Self::Flushed,
            failure => Self::Failed(failure),
        }
    }
}

/// The poll that returned a completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// Unique on its side, across both directions and all threads.
    pub number: u64,
    pub index: u32,
    pub size: u32,
}

/// The work completion's fields that were requested, are supported by the device, and are valid.
#[derive(Clone, Copy, Debug, Default)]
pub struct WcValues {
    present: u16,
    values: [u64; WcField::ALL.len()],
}

impl WcValues {
    pub fn get(&self, field: WcField) -> Option<u64> {
        (self.present & (1 << field as u16) != 0).then(|| self.values[field as usize])
    }

    pub fn set(&mut self, field: WcField, value: u64) {
        self.present |= 1 << field as u16;
        self.values[field as usize] = value;
    }

    pub fn clear(&mut self) {
        self.present = 0;
    }
}

/// Times are nanoseconds since the run's start on the client's clock, and can be negative by the
/// clock's error. `None` is "not measured".
#[derive(Clone, Debug)]
pub struct Row {
    pub side: Side,
    pub connection: u32,
    pub direction: Direction,
    pub seq: u64,
    pub bytes: u32,
    pub status: Status,
    /// Earlier messages still outstanding on the connection when this one was posted.
    pub in_flight: Option<u32>,
    pub batch: Option<Batch>,
    pub scheduled_ns: Option<i64>,
    pub posted_ns: Option<i64>,
    pub completed_ns: Option<i64>,
    pub nic_ticks: Option<u64>,
    pub polled_ns: Option<i64>,
    pub latency_ns: Option<i64>,
    pub clock_bound_ns: Option<i64>,
    pub rtt_ns: Option<i64>,
    /// Only where the NIC stamps completions but its clock cannot be read: the stamp, unwrapped and
    /// scaled. Differences on one side mean something; the value itself does not.
    pub nic_elapsed_ns: Option<i64>,
    /// On tagged `rx` rows: whether a posted tag matched the message.
    pub expected: Option<bool>,
    pub wc: WcValues,
}

impl Row {
    /// Whether both are of one connection and direction at one end.
    #[inline(always)]
    pub fn shares_stream_with(&self, other: &Self) -> bool {
        (self.connection, self.side, self.direction)
            == (other.connection, other.side, other.direction)
    }

    /// A row with nothing measured.
    pub fn new(side: Side, connection: u32, direction: Direction) -> Self {
        Self {
            side,
            connection,
            direction,
            seq: 0,
            bytes: 0,
            status: Status::Incomplete,
            in_flight: None,
            batch: None,
            scheduled_ns: None,
            posted_ns: None,
            completed_ns: None,
            nic_ticks: None,
            polled_ns: None,
            latency_ns: None,
            clock_bound_ns: None,
            rtt_ns: None,
            nic_elapsed_ns: None,
            expected: None,
            wc: WcValues::default(),
        }
    }
}
