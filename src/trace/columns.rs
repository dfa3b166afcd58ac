//! The CSV's columns, for its writer and its reader.

use super::RunInfo;
use crate::choice::choice;
use crate::plan::{Op, WcField};

choice! {
    /// In the file's order. Those up to `rtt_ns` are always there.
    Column {
        Side = "side",
        Connection = "connection",
        Direction = "direction",
        Seq = "seq",
        Bytes = "bytes",
        Status = "status",
        InFlight = "in_flight",
        Batch = "batch",
        BatchIndex = "batch_index",
        BatchSize = "batch_size",
        Scheduled = "scheduled_ns",
        Posted = "posted_ns",
        Completed = "completed_ns",
        NicTicks = "nic_ticks",
        Polled = "polled_ns",
        Latency = "latency_ns",
        ClockBound = "clock_bound_ns",
        Rtt = "rtt_ns",
        NicElapsed = "nic_elapsed_ns",
        Expected = "expected",
    }
}

/// The columns that only some traces have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraColumns {
    pub nic_elapsed: bool,
    pub expected: bool,
    pub wc: Vec<WcField>,
}

impl ExtraColumns {
    pub fn of_run(facts: &RunInfo) -> Self {
        let mut nic_clocks = [&facts.client, &facts.server]
            .into_iter()
            .flatten()
            .flat_map(|end| &end.nic_clock);
        Self {
            nic_elapsed: nic_clocks.any(|clock| clock.measured_hz.is_none()),
            expected: facts.plan.op == Op::Tagged,
            wc: WcField::ALL
                .iter()
                .copied()
                .filter(|field| facts.plan.wc_fields.contains(field))
                .collect(),
        }
    }

    pub fn wc_name(field: WcField) -> String {
        format!("wc_{}", field.name().replace('-', "_"))
    }

    /// The names of all columns.
    pub fn header(&self) -> Vec<String> {
        let present = Column::ALL.iter().filter(|column| match column {
            Column::NicElapsed => self.nic_elapsed,
            Column::Expected => self.expected,
            _ => true,
        });
        present
            .map(Column::to_string)
            .chain(self.wc.iter().copied().map(Self::wc_name))
            .collect()
    }
}
