//! One message as one end saw it: a line of the CSV.

use crate::error::Result;
use crate::plan::{Direction, Side, WcField};
use crate::rdma::WcStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    Ok,
    /// Sent without a completion of its own; a later one showed that it was done.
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

/// The completion's own fields, as far as they were asked for, offered and valid.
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

    /// Visits this row, and then those that its sequels stand for.
    #[inline(always)]
    pub fn with_sequels(&self, sequels: &[Sequel], mut visit: impl FnMut(&Self)) {
        visit(self);
        if sequels.is_empty() {
            return;
        }
        let mut row = self.clone();
        for sequel in sequels {
            (row.seq, row.in_flight) = (row.seq + 1, Some(sequel.in_flight));
            row.batch.iter_mut().for_each(|batch| batch.index += 1);
            (row.posted_ns, row.latency_ns) = (Some(sequel.posted_ns), Some(sequel.latency_ns));
            row.clock_bound_ns = sequel.clock_bound_ns;
            visit(&row);
        }
    }
}

/// Stands for a row that is the one before it but for these cells, and the next `seq` and `batch_index`. Only `ok` rows
/// with no times but a post's and a poll's have sequels. At the rates that make long traces most rows are sequels, which
/// take far less work. A new cell or measure must either be kept off them, by `may_have_sequels`, or be added here, to
/// [`Row::with_sequels`] and to the statistics' `add_sequels`.
#[derive(Clone, Copy, Debug)]
pub struct Sequel {
    pub in_flight: u32,
    pub posted_ns: i64,
    pub latency_ns: i64,
    pub clock_bound_ns: Option<i64>,
}

/// Something that can stream its rows, as often as asked.
pub trait Rows {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()>;

    /// The same rows, of which some may come as the sequels of another.
    fn for_each_group(&self, mut visit: impl FnMut(&Row, &[Sequel]) -> Result<()>) -> Result<()> {
        self.for_each_row(|row| visit(row, &[]))
    }
}

impl Rows for [Row] {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        self.iter().try_for_each(visit)
    }
}
