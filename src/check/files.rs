//! Shows and saves the verdicts.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};

use super::report::{CheckReport, CheckVerdict};
use crate::error::{Error, ErrorKind, Result};
use crate::output::export::{ExportPaths, html, json};
use crate::output::{
    Block, Document, MetricsFile, OutputFile, Table, print, print_error, print_to_stderr,
};
use crate::trace::HostInfo;
use crate::units::{Unit, format_ns};

pub struct CheckFiles {
    json: Option<OutputFile>,
    html: Option<OutputFile>,
    metrics: Option<MetricsFile>,
    takes_stdout: bool,
}

fn describe(end: &HostInfo) -> String {
    let rate = (end.link_bits_per_second.filter(|_| !end.software))
        .map_or("emulated".to_owned(), |rate| {
            Unit::BitsPerSecond.format(rate as f64)
        });
    format!(
        "{} {}:{}, {}, {rate}",
        end.host, end.device, end.port, end.link
    )
}

fn document(report: &CheckReport) -> Document {
    let mut table = Table::new(["Check", "Verdict", "Figure"]);
    table.word_columns = 3;
    let mut advice = Vec::new();
    for (name, outcome) in &report.checks {
        table.push([name.name(), outcome.verdict.name(), &outcome.figure]);
        if !outcome.advice.is_empty() {
            advice.push(format!("{name}: {}", outcome.advice.join(" ")));
        }
    }
    let ends = [("Client", &report.client), ("Server", &report.peer)].into_iter();
    Document {
        title: format!("The link to {}", report.host),
        error: (report.failure.as_ref()).map(|error| error.message().to_owned()),
        setting: (ends.filter_map(|(side, end)| Some((side, describe(end.as_ref()?))))).collect(),
        blocks: vec![Block::Table(table), Block::Sentences(advice)],
        ..Document::default()
    }
}

/// The page also lists every path.
fn page(report: &CheckReport) -> String {
    let mut table = Table::new(["UDP source port", "Verdict", "Median round trip"]);
    table.word_columns = 2;
    for path in &report.paths {
        let missing = match path.verdict {
            CheckVerdict::Skipped => "not tried",
            _ => "no answer",
        };
        let rtt = path.rtt_ns.map_or(missing.to_owned(), format_ns);
        table.push([path.udp_port.to_string(), path.verdict.to_string(), rtt]);
    }
    let mut document = document(report);
    if !table.rows.is_empty() {
        (document.blocks).extend([Block::Heading("Paths"), Block::Table(table)]);
    }
    document.to_html()
}

fn save_metrics(mut file: MetricsFile, report: &CheckReport) -> Result<()> {
    type Gauges = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;
    let [verdicts, paths, round_trips] = std::array::from_fn(|_| Gauges::default());
    for (name, outcome) in &report.checks {
        for &verdict in CheckVerdict::ALL {
            let labels = vec![
                ("check", name.to_string()),
                ("verdict", verdict.to_string()),
            ];
            (verdicts.get_or_create(&labels)).set(u8::from(verdict == outcome.verdict).into());
        }
    }
    for path in &report.paths {
        let labels = vec![("udp_port", path.udp_port.to_string())];
        (paths.get_or_create(&labels)).set(u8::from(path.verdict == CheckVerdict::Fail).into());
        if let Some(rtt_ns) = path.rtt_ns {
            round_trips.get_or_create(&labels).set(rtt_ns as f64 / 1e9);
        }
    }
    let registry = file.registry.sub_registry_with_prefix("check");
    registry.register(
        "verdict",
        "1 for each check's verdict, and 0 for the others",
        verdicts,
    );
    registry.register("path_failed", "Whether a path is slow or dead", paths);
    registry.register(
        "path_rtt_seconds",
        "A path's median round trip",
        round_trips,
    );
    let completed = ConstGauge::new(i64::from(report.failure.is_none()));
    registry.register("completed", "Whether the checks could run", completed);
    let started = ConstGauge::new(report.started_unix_ns as f64 / 1e9);
    registry.register("timestamp_seconds", "When the checks began", started);
    file.save()
}

impl CheckFiles {
    /// Checks the paths and creates the files, so that a mistake shows before the checks and not after.
    pub fn create(
        json: Option<PathBuf>,
        html: Option<PathBuf>,
        prometheus: Option<PathBuf>,
        server: &str,
    ) -> Result<Self> {
        let mut paths = ExportPaths::default();
        for (format, path) in [(&json::FORMAT, &json), (&html::FORMAT, &html)] {
            paths = path
                .iter()
                .fold(paths, |paths, path| paths.with(format, path));
        }
        paths.check_distinct(&[("--prometheus", prometheus.as_deref())])?;
        let metrics = (prometheus.map(|path| MetricsFile::create(&path, server))).transpose()?;
        Ok(Self {
            json: json.as_deref().map(OutputFile::create).transpose()?,
            html: html.as_deref().map(OutputFile::create).transpose()?,
            takes_stdout: paths.takes_stdout() || metrics.as_ref().is_some_and(|it| it.is_stdout()),
            metrics,
        })
    }

    /// The files are written even if the checks could not run, so that none keeps an earlier pass.
    pub fn publish(self, report: &CheckReport) -> Result<()> {
        let mut written = Vec::new();
        if let Some(mut file) = self.json {
            written.push(file.append_json(report).and_then(|()| file.commit()));
        }
        if let Some(mut file) = self.html {
            written.push((file.append(page(report).as_bytes())).and_then(|()| file.commit()));
        }
        written.extend(self.metrics.map(|file| save_metrics(file, report)));
        if report.peer.is_some() {
            let text = document(report).to_text();
            match self.takes_stdout {
                true => print_to_stderr(&text),
                false => written.push(print(&text)),
            }
        }
        let mut errors =
            (report.failure.clone().into_iter()).chain(written.into_iter().filter_map(Result::err));
        if let Some(first) = errors.next() {
            errors.for_each(|error| print_error(&error));
            return Err(first);
        }
        match (report.checks.values()).any(|outcome| outcome.verdict == CheckVerdict::Fail) {
            true => Err(Error::new(ErrorKind::Threshold, "a check failed").already_shown()),
            false => Ok(()),
        }
    }
}
