//! Reads the folder of a sweep or a mesh as a user would.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use serde_json::Value;

use super::{World, is_available, on_path};

#[path = "../../report/browser.rs"]
mod browser;

pub type Cells = HashMap<String, String>;

#[track_caller]
pub fn number(row: &Cells, column: &str) -> f64 {
    row[column]
        .parse()
        .unwrap_or_else(|_| panic!("{column} is no number in {row:?}"))
}

impl World {
    #[track_caller]
    pub fn sheet(&self, name: &str) -> Vec<Cells> {
        csv::Reader::from_path(self.path(name))
            .unwrap()
            .into_deserialize()
            .map(Result::unwrap)
            .collect()
    }

    #[track_caller]
    pub fn json_file(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// The whole lines of a file that is being written.
    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(name)).unwrap_or_default();
        let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        lines.map(|it| serde_json::from_str(it).unwrap()).collect()
    }

    /// The sum of the series in a Prometheus file that have this name and contain `label`.
    pub fn metric(&self, file: &str, name: &str, label: &str) -> Option<f64> {
        let text = std::fs::read_to_string(self.path(file)).ok()?;
        let is_wanted =
            |line: &&str| line.starts_with(&format!("{name}{{")) && line.contains(label);
        let values = text.lines().filter(is_wanted);
        (values.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()))
            .reduce(|sum, value| sum + value)
    }

    #[track_caller]
    pub fn assert_promtool_accepts(&self, file: &str) {
        if is_available("promtool", on_path("promtool")) {
            let command = self.command("sh -c").env("LD_PRELOAD", "");
            let script = format!("promtool check metrics < {file}");
            command.arg(script).run().succeeds();
        }
    }

    /// The traces in a watch's folder, in order of time, each with its summary.
    pub fn kept_traces(&self, folder: &str) -> Vec<(String, Value)> {
        let files = std::fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<String> = (files.flatten())
            .map(|file| format!("{folder}/{}", file.file_name().display()))
            .filter(|name| name.ends_with(".csv"))
            .collect();
        names.sort();
        // The watch may remove a trace at any time.
        let summary = |name: String| {
            let json = std::fs::read(self.path(format!("{name}.json"))).ok()?;
            Some((name, serde_json::from_slice(&json).unwrap()))
        };
        names.into_iter().filter_map(summary).collect()
    }

    /// The name and verdict of each check in a JSON that failed or warned.
    pub fn named_checks(&self, file: &str) -> Vec<String> {
        let report = self.json_file(file);
        let checks = report["checks"].as_array().unwrap().iter();
        (checks.filter(|check| check["verdict"] == "fail" || check["verdict"] == "warn"))
            .map(|check| format!("{} {}", check["name"], check["verdict"]).replace('"', ""))
            .collect()
    }

    /// A new named pipe, open for both reading and writing so that neither waits for the other.
    pub fn pipe(&self, name: &str) -> File {
        nix::unistd::mkfifo(&self.path(name), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.path(name))
            .unwrap()
    }

    /// The page's DOM as Chromium parses it, or `None` if Chromium is not installed.
    pub fn browse(&self, name: &str) -> Option<String> {
        let found = browser::BROWSERS
            .into_iter()
            .find(|browser| on_path(browser));
        is_available("Chromium", found.is_some())
            .then(|| browser::document(found.unwrap(), &self.path(name)))
    }
}
