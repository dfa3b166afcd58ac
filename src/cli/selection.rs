//! The flags that narrow a report to a part of the run.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::Args;

use crate::error::{Error, Result};
use crate::stats::Selection;
use crate::units::{format_duration, parse_duration};

#[derive(Args, Debug)]
#[command(next_help_heading = "Selection", about = None, long_about = None)]
pub struct SelectionArgs {
    /// Only the messages that completed at or after this time since the run's start, as in 2.4s
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    from: Option<Duration>,

    /// Only the messages that completed before this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    to: Option<Duration>,

    /// Only these connections, as in 3 or 0,4-7; can be repeated
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_range)]
    connection: Vec<(u16, u16)>,
}

/// `3`, `4-7` or, as `sweep` writes it, `4..7`. Both ends are included.
fn parse_range(text: &str) -> Result<(u16, u16), String> {
    let range = text.split_once("..").or(text.split_once('-'));
    let (first, last) = range.unwrap_or((text, text));
    let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
    first
        .zip(last)
        .filter(|(first, last)| first <= last)
        .ok_or_else(|| "expected connection numbers, such as 3 or 0,4-7".to_owned())
}

impl SelectionArgs {
    /// `None` if no flag was given.
    pub fn selection(&self) -> Result<Option<Selection>> {
        let from = self.from.unwrap_or_default();
        if let Some(to) = self.to.filter(|&to| to <= from) {
            let [from, to] = [from, to].map(format_duration);
            return Err(
                Error::usage(format!("the selection from {from} to {to} is empty"))
                    .help("--to is a time since the run's start, and must be later than --from"),
            );
        }
        let nanos = |time: Duration| i64::try_from(time.as_nanos()).unwrap_or(i64::MAX);
        let ranges = self.connection.iter();
        let connections: BTreeSet<u32> = ranges
            .flat_map(|&(first, last)| first.into()..=last.into())
            .collect();
        let selection = Selection {
            from_ns: self.from.map(nanos),
            to_ns: self.to.map(nanos),
            connections: (!connections.is_empty()).then(|| Vec::from_iter(connections)),
        };
        Ok((selection != Selection::default()).then_some(selection))
    }
}
