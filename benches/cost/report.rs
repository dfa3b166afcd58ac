//! The results, with the machine and the versions that gave them.

use std::fs;
use std::path::Path;
use std::time::{Instant, SystemTime};

use serde_json::{Map, Value, json};

use crate::Result;
use crate::figure::{Figure, Verdict};
use crate::process::first_line;

const PREAMBLE: &str = "\
# What cqtrace costs

Written by `scripts/bench`; docs/performance.md has the method. These are CPU costs, on the real libmlx5 over a stand-in
for the NIC, and not any NIC's rate. Each is the median of its rounds, with that median's 95% confidence interval in brackets.
A target is undecided if the interval has values on both sides of it.";

pub struct Report {
    started: Instant,
    setting: Vec<(&'static str, String)>,
    sections: Vec<(&'static str, Vec<Figure>)>,
    failed_gates: Vec<String>,
    profiles: String,
}

/// The value on the first line of a file in /proc that starts with `key`.
fn proc_value(file: &str, key: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let value = text
        .lines()
        .find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim()));
    Ok(value.unwrap_or("unknown").to_owned())
}

impl Report {
    pub fn new(cqtrace: &Path, python: &Path) -> Result<Self> {
        let cpu = |key| proc_value("/proc/cpuinfo", key);
        let kind = if cpu("flags")?.contains("hypervisor") {
            ", virtual"
        } else {
            ""
        };
        let cores = std::thread::available_parallelism()?;
        let commit = first_line("git", &["describe", "--always", "--dirty"])
            .unwrap_or_else(|_| "unknown".to_owned());
        let setting = vec![
            (
                "date",
                humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            ),
            (
                "processor",
                format!(
                    "{} (family {}), {cores} cores{kind}",
                    cpu("model name")?,
                    cpu("cpu family")?
                ),
            ),
            ("memory", proc_value("/proc/meminfo", "MemTotal")?),
            ("kernel", first_line("uname", &["-sr"])?),
            (
                "cqtrace",
                format!("{}, commit {commit}", first_line(cqtrace, &["--version"])?),
            ),
            ("compiler", first_line("rustc", &["--version"])?),
            ("perftest", first_line("ib_send_bw", &["--version"])?),
            (
                "libmlx5",
                first_line("dpkg-query", &["--show", "ibverbs-providers"])?.replace('\t', " "),
            ),
            (
                "DuckDB",
                first_line(python, &["-c", "import duckdb; print(duckdb.__version__)"])?,
            ),
            ("valgrind", first_line("valgrind", &["--version"])?),
        ];
        Ok(Self {
            started: Instant::now(),
            setting,
            sections: Vec::new(),
            failed_gates: Vec::new(),
            profiles: String::new(),
        })
    }

    pub fn section(&mut self, title: &'static str) {
        println!("\n{title}\n{}", Figure::HEADING);
        self.sections.push((title, Vec::new()));
    }

    /// Adds a figure and prints it at once, because the benchmark takes minutes.
    pub fn add(&mut self, figure: Figure) {
        println!("{figure}");
        let (_, figures) = self.sections.last_mut().expect("a section comes first");
        figures.push(figure);
    }

    /// Adds a figure that fails the benchmark unless it meets its target.
    pub fn add_gate(&mut self, figure: Figure) {
        if figure.verdict != Some(Verdict::Met) {
            self.failed_gates.push(figure.measure.clone());
        }
        self.add(figure);
    }

    pub fn check_gates(&self) -> Result<()> {
        if self.failed_gates.is_empty() {
            return Ok(());
        }
        Err(format!(
            "a polling loop must have none of these: {}",
            self.failed_gates.join("; ")
        )
        .into())
    }

    pub fn profiles(&self) -> &str {
        &self.profiles
    }

    pub fn add_profile(&mut self, title: &str, lines: &str) {
        self.profiles += &format!("{title}\n{lines}\n");
    }

    pub fn save(&mut self, folder: &Path) -> Result<()> {
        let duration = format!("{} s", self.started.elapsed().as_secs());
        self.setting.push(("duration", duration));
        let mut page = format!("{PREAMBLE}\n");
        for (title, figures) in &self.sections {
            page += &format!("\n## {title}\n\n{}\n", Figure::HEADING);
            page.extend(figures.iter().map(|figure| format!("{figure}\n")));
        }
        page += "\n## Setting\n\n| | |\n|---|---|\n";
        page.extend(
            self.setting
                .iter()
                .map(|(name, value)| format!("| {name} | {value} |\n")),
        );
        let setting: Map<String, Value> = self
            .setting
            .iter()
            .map(|(name, value)| (name.to_string(), json!(value)))
            .collect();
        let sections = Vec::from_iter(
            self.sections
                .iter()
                .map(|(title, figures)| json!({ "title": title, "figures": figures })),
        );
        let samples =
            serde_json::to_string_pretty(&json!({ "setting": setting, "sections": sections }))?;

        fs::create_dir_all(folder)?;
        fs::write(folder.join("README.md"), page)?;
        fs::write(folder.join("samples.json"), samples + "\n")?;
        Ok(fs::write(
            folder.join("profile.txt"),
            self.profiles.trim_end().to_owned() + "\n",
        )?)
    }
}
