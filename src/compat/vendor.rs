//! The two kinds of line that a vendor's variant of ucmatose prints, in ticks of the NIC's clock.
//!
//! That program reads the NIC's clock after each post and poll, which takes microseconds each time.
//! Here those values are the host's readings, converted through the clock fit.

use std::path::Path;

use crate::clock::{HostNs, NicFit};
use crate::error::Result;
use crate::output::OutputFile;
use crate::plan::Direction;
use crate::trace::{Batch, Row, Rows};

pub struct VendorLines {
    fit: NicFit,
    /// The timeline's zero on the host's clock.
    zero_ns: HostNs,
}

enum VendorEvent {
    Post,
    Completion {
        connection: u32,
        direction: Direction,
        seq: u64,
        batch: Batch,
        stamp: u64,
    },
}

impl VendorLines {
    pub(super) fn new(fit: NicFit, zero_ns: HostNs) -> Self {
        Self { fit, zero_ns }
    }

    /// Prints the lines to standard output in time order. A failed CQE has no timestamp, and so no
    /// line.
    pub fn print(&self, rows: &impl Rows) -> Result<()> {
        let mut events = Vec::new();
        rows.for_each_row(|row| {
            if let Some(ns) = row.posted_ns {
                events.push((ns, VendorEvent::Post));
            }
            if let (Some(ns), Some(batch), Some(stamp)) = (row.polled_ns, row.batch, row.nic_ticks)
            {
                let &Row {
                    connection,
                    direction,
                    seq,
                    ..
                } = row;
                events.push((
                    ns,
                    VendorEvent::Completion {
                        connection,
                        direction,
                        seq,
                        batch,
                        stamp,
                    },
                ));
            }
            Ok(())
        })?;
        events.sort_by_key(|&(ns, _)| ns);

        let mut stdout = OutputFile::create(Path::new("-"))?;
        for (ns, event) in events {
            let now = self.fit.ticks_at(self.zero_ns + ns).0;
            let line = match event {
                VendorEvent::Post => format!("Event: Post send was called in {now}\n"),
                VendorEvent::Completion {
                    connection,
                    direction,
                    seq,
                    batch: Batch { index, size, .. },
                    stamp,
                } => format!(
                    "connection {connection}, batch {}, packet {index}/{size} {direction}, \
                     queried: {now}, timestamp: {stamp}\n",
                    seq.saturating_sub(index.into())
                ),
            };
            stdout.append(line.as_bytes())?;
        }
        stdout.commit()
    }
}
