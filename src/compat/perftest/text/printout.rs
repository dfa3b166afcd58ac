//! One end's output: its table, its JSON file, and the remarks that follow the table.

use serde_json::json;

use super::table::{BandwidthRow, FormattedRow, table_heading};
use super::{RULE, remark};
use crate::compat::perftest::figures::{CpuLoadLog, RowFigures};
use crate::compat::perftest::line::CommandLine;
use crate::compat::perftest::notes::{Entry, RowEntry};
use crate::error::{Error, Result};
use crate::output::{OutputFile, plain, print, print_to_stderr};

/// More remarks than this are printed at once, instead of after the table.
const MAX_HELD_REMARKS: usize = 256;

pub struct Printout {
    line: CommandLine,
    /// Whether an export has taken standard output.
    uses_stderr: bool,
    cpu_load: Option<CpuLoadLog>,
    /// `--out_json_file`, until the first row. It is created early so that a wrong path shows before the run.
    first_json: Option<OutputFile>,
    has_text: bool,
    remarks: Vec<String>,
    /// The highest bandwidth and message rate of any row, for `-w` and `-y`.
    best: Option<[f64; 2]>,
}

impl Printout {
    pub fn open(line: &CommandLine, uses_stderr: bool) -> Result<Self> {
        Ok(Self {
            line: line.clone(),
            uses_stderr,
            cpu_load: line.wants_cpu_load.then(CpuLoadLog::start).transpose()?,
            first_json: line
                .saves_json
                .then(|| OutputFile::create(&line.json_path))
                .transpose()?,
            has_text: false,
            remarks: Vec::new(),
            best: None,
        })
    }

    /// Takes the line with the workload that the ends have agreed on.
    pub fn follow(&mut self, line: CommandLine) {
        self.line = line;
    }

    fn print(&mut self, text: &str) -> Result<()> {
        self.has_text = true;
        if self.uses_stderr {
            print_to_stderr(text);
            return Ok(());
        }
        print(text)
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        match entry {
            Entry::Text(text) => {
                // The text may be the other end's.
                let escaped =
                    |line: &str| line.split('\t').map(plain).collect::<Vec<_>>().join("\t") + "\n";
                self.print(&text.lines().map(escaped).collect::<String>())
            }
            Entry::Row(row) => self.add_row(*row),
            Entry::Remark(text) => {
                self.remarks.push(text);
                if self.line.is_endless || self.remarks.len() > MAX_HELD_REMARKS {
                    self.print_remarks();
                }
                Ok(())
            }
        }
    }

    fn print_remarks(&mut self) {
        self.remarks.drain(..).for_each(|text| remark(&text));
    }

    fn add_row(&mut self, row: RowEntry) -> Result<()> {
        let line = &self.line;
        let log = self.cpu_load.as_ref().filter(|_| line.reports_cpu_load());
        let cpu_load = log.zip(row.window_ago).map(|(log, ago)| log.percent(ago));
        let format = |figures: &RowFigures| FormattedRow::new(line, row.size, figures, cpu_load);
        let FormattedRow { mut text, results } = format(&row.figures);
        if let RowFigures::Bandwidth { own, other } = row.figures {
            let sum = BandwidthRow::new(line, row.size, own, other);
            let [bandwidth, rate] = self.best.unwrap_or_default();
            self.best = Some([bandwidth.max(sum.average), rate.max(sum.mpps)]);
            if let Some(other) =
                other.filter(|_| line.reports_both && !line.all_sizes && !line.is_endless)
            {
                for (end, own) in [("Local", own), ("Remote", other)] {
                    let alone = format(&RowFigures::Bandwidth { own, other: None }).text;
                    text += &format!("{RULE}\n {end} results: \n{}{alone}", table_heading(line));
                }
            }
        }
        self.print(&text)?;
        if self.line.saves_json {
            let mut file = self
                .first_json
                .take()
                .map_or_else(|| OutputFile::create(&self.line.json_path), Ok)?;
            file.append_json(&json!({"test_info": row.test_info, "results": results}))?;
            file.commit()?;
        }
        Ok(())
    }

    /// Ends the table unless the test has failed, prints the remarks, and judges `-w` and `-y`.
    pub fn close(&mut self, outcome: Result<()>) -> Result<()> {
        let has_table = self.has_text && self.line.only_figure.is_none();
        let outcome = outcome.and_then(|()| if has_table { self.print(RULE) } else { Ok(()) });
        self.print_remarks();
        outcome?;
        let limits = [
            ("bandwidth", "-w", self.line.min_bandwidth),
            ("message rate", "-y", self.line.min_message_rate),
        ];
        for ((figure, option, limit), best) in
            limits.into_iter().zip(self.best.into_iter().flatten())
        {
            if let Some(limit) = limit.filter(|&limit| best < limit) {
                return Err(Error::failed(format!(
                    "the {figure}, {best:.6}, is below {option} {limit}"
                ))
                .help("--verbose and --html at the client show what limited it"));
            }
        }
        Ok(())
    }
}
