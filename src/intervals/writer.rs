//! Writes each interval as a line for people, and as one of JSON.

use std::time::{Duration, UNIX_EPOCH};

use super::{IntervalFigures, IntervalSink};
use crate::error::Result;
use crate::output::{LineFile, LiveConsole, print_warning};
use crate::plan::{Pattern, Plan};
use crate::trace::{Warning, WarningCode};
use crate::units::{Unit, format_count, format_ns};

pub struct IntervalWriter {
    file: Option<LineFile>,
    console: LiveConsole,
    is_watch: bool,
    /// What the times are, until the heading has been printed.
    heading: Option<&'static str>,
    has_warned: bool,
}

fn line(first: &str, cells: [&str; 6], last: &str) -> String {
    let [messages, throughput, p50, p99, max, lost] = cells;
    let line = format!(
        "{first:<20} {messages:>11} {throughput:>10} {p50:>8} {p99:>8} {max:>8} {lost:>7}  {last}"
    );
    line.trim_end().to_owned() + "\n"
}

impl IntervalWriter {
    pub fn new(plan: &Plan, file: Option<LineFile>, stdout_is_taken: bool) -> Result<Self> {
        let is_taken = stdout_is_taken || file.as_ref().is_some_and(LineFile::is_stdout);
        Ok(Self {
            console: LiveConsole::new(is_taken)?,
            file,
            is_watch: plan.watch,
            heading: Some(match plan.pattern {
                Pattern::Pingpong => "Round trips",
                Pattern::Stream | Pattern::Exchange => "Post to completion",
            }),
            has_warned: false,
        })
    }

    /// Whether a file has taken standard output, so that the lines for people go to standard error.
    pub fn leaves_stdout(&self) -> bool {
        !self.console.is_stdout()
    }

    fn text(&mut self, interval: &IntervalFigures) -> String {
        let titles = ["messages", "throughput", "p50", "p99", "max", "lost"];
        let heading = self.heading.take().map(|times| line(times, titles, ""));
        let when = if self.is_watch {
            let start = UNIX_EPOCH + Duration::from_nanos(interval.unix_ns.max(0) as u64);
            humantime::format_rfc3339_seconds(start).to_string()
        } else {
            let [start, length] =
                [interval.start_ns, interval.duration_ns].map(|it| it as f64 / 1e9);
            format!("{start:.2}-{:.2} s", start + length)
        };
        let [p50, p99, max] = match interval.latency_ns {
            Some(times) => [times.p50, times.p99, times.max].map(format_ns),
            None => ["-"; 3].map(str::to_owned),
        };
        let cells = [
            &format_count(interval.messages),
            &Unit::BitsPerSecond.format(interval.bits_per_second),
            &p50,
            &p99,
            &max,
            &format_count(interval.lost),
        ];
        let is_down = interval.peer_up == Some(false) && interval.messages == 0;
        let state = if is_down { "down" } else { "" };
        heading.unwrap_or_default() + &line(&when, cells.map(String::as_str), state)
    }
}

impl IntervalSink for IntervalWriter {
    fn write(&mut self, interval: &IntervalFigures) -> Result<()> {
        let saved = (self.file.as_mut()).map_or(Ok(()), |file| file.write_json(interval));
        if interval.latency_is_partial && !std::mem::replace(&mut self.has_warned, true) {
            print_warning(&Warning::new(
                WarningCode::RecordsOverwritten,
                "messages come faster than they can be read as the run goes on, so some intervals' \
                 percentiles leave out some of them",
                "keep fewer records with --sample",
            ));
        }
        let text = self.text(interval);
        saved.and(self.console.print(&text))
    }
}
