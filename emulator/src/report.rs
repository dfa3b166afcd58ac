//! Reports for tests: misuse, triggered faults, leaks, and the true time of each completion.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::settings::SETTINGS;
use crate::shared::cqe::Cqe;
use crate::sys::IBV_WC_RECV;

/// Aborts a program for misuse that would hang, crash or give wrong results on real hardware.
#[cold]
pub fn abort(message: &str) -> ! {
    let _ = std::io::stderr().write_all(format!("emulated-nic: {message}\n").as_bytes());
    std::process::abort()
}

pub fn note(message: &str) {
    let line = format!("emulated-nic: {message}\n");
    let _ = match &SETTINGS.log {
        Some(path) => append_to(path).write_all(line.as_bytes()),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
}

/// With `EMULATED_NIC_CALLS`, reports an argument that changes a real NIC's speed and nothing here.
pub fn note_call(describe: impl FnOnce() -> String) {
    if SETTINGS.report_calls {
        note(&describe());
    }
}

/// The cores that the calling thread may run on, as the kernel lists them.
pub fn allowed_cpus() -> String {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let list = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    list.unwrap_or_default().trim().to_owned()
}

fn append_to(path: &Path) -> File {
    let file = File::options().create(true).append(true).open(path);
    file.unwrap_or_else(|error| abort(&format!("cannot write {}: {error}", path.display())))
}

/// How many objects of each kind the program holds.
#[derive(Default)]
pub struct ObjectCounts(BTreeMap<&'static str, usize>);

impl ObjectCounts {
    pub fn add(&mut self, kind: &'static str) {
        *self.0.entry(kind).or_default() += 1;
    }

    pub fn remove(&mut self, kind: &'static str) {
        self.0
            .entry(kind)
            .and_modify(|count| *count = count.saturating_sub(1));
    }

    pub fn report(&self) {
        let alive = self.0.iter().filter(|(_, count)| **count > 0);
        let alive: Vec<_> = alive
            .map(|(kind, count)| format!("{count} {kind}"))
            .collect();
        note(&if alive.is_empty() {
            "no leaks".to_owned()
        } else {
            format!("leaked {}", alive.join(", "))
        });
    }
}

/// The truth file. It is written in whole lines, so that processes can share one.
pub struct TruthFile {
    file: File,
    pid: u32,
    lines: Vec<u8>,
}

impl TruthFile {
    pub fn open(path: &Path) -> Self {
        if let Ok(mut file) = File::options().append(true).create_new(true).open(path) {
            let _ = file.write_all(b"pid,qp_num,wr_id,direction,bytes,posted_ns,true_ns,stamp\n");
        }
        Self {
            file: append_to(path),
            pid: std::process::id(),
            lines: Vec::new(),
        }
    }

    pub fn record(&mut self, completion: &Cqe, stamp: Option<u64>) {
        let Cqe {
            qp_num,
            wr_id,
            byte_len,
            posted,
            due,
            ..
        } = completion;
        let direction = if completion.opcode & IBV_WC_RECV == 0 {
            "tx"
        } else {
            "rx"
        };
        let pid = self.pid;
        let stamp = stamp.map(|stamp| stamp.to_string()).unwrap_or_default();
        let _ = writeln!(
            self.lines,
            "{pid},{qp_num},{wr_id},{direction},{byte_len},{posted},{due},{stamp}"
        );
        if self.lines.len() > 1 << 20 {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        if let Err(error) = self.file.write_all(&self.lines) {
            abort(&format!("cannot write the truth file: {error}"));
        }
        self.lines.clear();
    }
}
