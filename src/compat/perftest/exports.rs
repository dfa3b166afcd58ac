//! cqtrace's own outputs of each run: the exports, the thresholds, the incidents and the warnings.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::Additions;
use crate::error::{Error, Result};
use crate::output::export::{ExportPaths, Exports};
use crate::output::run::{Verbosity, summary_text, warnings_text};
use crate::report::{Finalised, Outputs, Source, finalise};
use crate::stats::Summary;
use crate::trace::Trace;
use crate::units::format_plural;

const MAX_INCIDENTS: usize = 3;

/// `t.csv.gz` becomes `t-4096.csv.gz`. Standard output, a pipe or a device keeps its name.
fn path_for_size(path: &Path, size: u32) -> PathBuf {
    let is_stream = path == Path::new("-")
        || path.starts_with("/dev/fd")
        || path == Path::new("/dev/stdout")
        || path.metadata().is_ok_and(|file| !file.is_file());
    let Some(name) = path.file_name().filter(|_| !is_stream) else {
        return path.to_owned();
    };
    let name = name.as_bytes();
    let dot = (1..name.len())
        .find(|&at| name[at] == b'.')
        .unwrap_or(name.len());
    let sized = [&name[..dot], format!("-{size}").as_bytes(), &name[dot..]].concat();
    path.with_file_name(OsString::from_vec(sized))
}

pub struct RunExports<'a> {
    additions: &'a Additions,
    /// The codes of the warnings that have been given, since most would repeat for each row.
    warned_of: HashSet<String>,
    /// A failed export or a missed threshold. It is reported once the table is complete.
    first_failure: Option<Error>,
}

impl<'a> RunExports<'a> {
    pub fn new(additions: &'a Additions) -> Self {
        Self {
            additions,
            warned_of: HashSet::new(),
            first_failure: None,
        }
    }

    /// Creates a run's files, which have `size` in their names if it is given.
    pub fn open(&self, size: Option<u32>) -> Result<Outputs> {
        let given = &self.additions.paths;
        let paths = given
            .formats()
            .fold(ExportPaths::default(), |paths, format| {
                let path = given
                    .get(format)
                    .expect("it has a path for each of its formats");
                paths.with(
                    format,
                    size.map_or_else(|| path.to_owned(), |size| path_for_size(path, size)),
                )
            });
        Ok(Outputs {
            exports: Exports::open(&paths)?,
            thresholds: self.additions.thresholds.clone(),
            shows_summary: false,
            verbosity: Verbosity::Brief,
        })
    }

    /// Writes the files, and returns the lines for standard error.
    pub fn write(&mut self, trace: &Trace, outputs: Outputs) -> Vec<String> {
        let Finalised { summary, result } = finalise(Source::of_run(&trace.info, trace), outputs);
        self.first_failure = self.first_failure.take().or(result.err());
        if self.additions.is_verbose {
            let text =
                summary_text(&summary, Verbosity::Full) + &warnings_text(&summary, Verbosity::Full);
            let unstyled = anstream::adapter::strip_str(&text).to_string();
            return unstyled.lines().map(str::to_owned).collect();
        }
        let mut lines = incident_lines(&summary);
        let warnings: Vec<_> = summary
            .warnings()
            .filter(|it| !self.warned_of.contains(&it.code))
            .collect();
        for warning in warnings {
            self.warned_of.insert(warning.code.clone());
            lines.push(format!(
                "warning: {}",
                super::text::translated(&warning.message)
            ));
        }
        lines
    }

    pub fn into_outcome(self) -> Result<()> {
        self.first_failure.map_or(Ok(()), Err)
    }
}

fn incident_lines(summary: &Summary) -> Vec<String> {
    let incidents = summary.listed_incidents();
    let mut lines: Vec<String> = (incidents.iter().take(MAX_INCIDENTS))
        .map(|incident| {
            let evidence = incident.evidence.first().map_or("", String::as_str);
            format!(
                "incident, {}: {} {evidence}",
                incident.cause.with_side(incident.side),
                incident.headline()
            )
        })
        .collect();
    let more = (incidents.len() - lines.len()) as u64 + summary.incidents_omitted;
    if more > 0 {
        lines.push(format!(
            "and {}: see --verbose or --html",
            format_plural(more, "lesser incident")
        ));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_goes_before_every_extension_of_a_regular_file() {
        for (given, expected) in [
            ("out.d/t.csv.gz", "out.d/t-64.csv.gz"),
            ("trace", "trace-64"),
            (".t.json", ".t-64.json"),
            ("-", "-"),
            ("/dev/null", "/dev/null"),
        ] {
            assert_eq!(path_for_size(Path::new(given), 64), Path::new(expected));
        }
    }
}
