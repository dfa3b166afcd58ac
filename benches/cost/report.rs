//! The results, with the machine and the versions that gave them.

use std::fs;
use std::path::Path;
use std::time::{Instant, SystemTime};

use serde_json::{Map, Value, json};

use crate::Result;
use crate::figure::Figure;
use crate::process::first_line;

const PREAMBLE: &str = "\
# What cqtrace costs

Written by `scripts/bench`; docs/performance.md has the method. These figures show the tools' own cost on emulated
devices, not any NIC's speed. Each is a median, with the minimum and maximum of its rounds in brackets.";

pub struct Report {
    started: Instant,
    setting: Vec<(&'static str, String)>,
    figures: Vec<Figure>,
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
    pub fn new(programs: &Path) -> Result<Self> {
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
                format!(
                    "{}, commit {commit}",
                    first_line(programs.join("cqtrace"), &["--version"])?
                ),
            ),
            ("compiler", first_line("rustc", &["--version"])?),
            ("perftest", first_line("ib_send_bw", &["--version"])?),
            ("valgrind", first_line("valgrind", &["--version"])?),
        ];
        println!("{}", Figure::HEADING);
        Ok(Self {
            started: Instant::now(),
            setting,
            figures: Vec::new(),
            profiles: String::new(),
        })
    }

    pub fn note(&mut self, name: &'static str, value: String) {
        self.setting.push((name, value));
    }

    /// Adds a figure and prints it at once, because the benchmark takes minutes.
    pub fn add(&mut self, figure: Figure) {
        println!("{figure}");
        self.figures.push(figure);
    }

    pub fn add_profile(&mut self, title: &str, lines: &str) {
        self.profiles += &format!("{title}\n{lines}\n");
    }

    pub fn save(mut self, folder: &Path) -> Result<()> {
        self.note(
            "duration",
            format!("{} s", self.started.elapsed().as_secs()),
        );
        let mut page = format!("{PREAMBLE}\n\n{}\n", Figure::HEADING);
        page.extend(self.figures.iter().map(|figure| format!("{figure}\n")));
        page += "\n| Setting | |\n|---|---|\n";
        page.extend(
            self.setting
                .iter()
                .map(|(name, value)| format!("| {name} | {value} |\n")),
        );
        let setting: Map<String, Value> = self
            .setting
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let samples =
            serde_json::to_string_pretty(&json!({ "setting": setting, "figures": self.figures }))?;

        fs::create_dir_all(folder)?;
        fs::write(folder.join("README.md"), page)?;
        fs::write(folder.join("samples.json"), samples + "\n")?;
        Ok(fs::write(
            folder.join("profile.txt"),
            self.profiles.trim_end().to_owned() + "\n",
        )?)
    }
}
