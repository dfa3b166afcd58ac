//! Runs cqtrace and perftest with equal settings and one core for each side, and reads their results.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::Result;
use crate::figure::median;
use crate::process::Process;

/// perftest turns inline sends off on devices that it does not know, so neither tool uses them.
const CQTRACE: &str = "--size 64 --inline 0 --rx-depth 512 --signal-every 1 --timeout 60s";
const PERFTEST: &str =
    "--size 64 --inline_size 0 --rx-depth 512 --rdma_cm --use_old_post_send --CPU-freq";
pub const SIDES: [&str; 2] = ["client", "server"];
const DEPTH: u32 = 128;
/// cqtrace reposts a poll's receive WRs in one call, so perftest is given a receive post list too.
const RECEIVE_LIST: u32 = 16;

/// Programs to run each end under, with their arguments.
#[derive(Default)]
pub struct Wrappers {
    pub client: Vec<String>,
    pub server: Vec<String>,
}

impl Wrappers {
    /// The same device with extended CQs, which cqtrace uses where it can.
    pub fn extended_cqs() -> Self {
        let profile = || {
            ["env", "EMULATED_NIC=null-extended"]
                .map(str::to_owned)
                .into()
        };
        Self {
            client: profile(),
            server: profile(),
        }
    }
}

/// A test environment: a device, and the two cores that use it.
pub struct Environment {
    cqtrace: PathBuf,
    emulator: Option<PathBuf>,
    address: &'static str,
    cores: [usize; 2],
    scratch: TempDir,
}

impl Environment {
    pub fn emulated(programs: &Path) -> Result<Self> {
        // The spool and the CSV go to the scratch folder, and /tmp is often in memory.
        let scratch =
            tempfile::tempdir_in(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))?;
        Self::new(
            programs,
            Some(programs.join("libemulated_nic.so")),
            "127.0.0.1",
            scratch,
        )
    }

    pub fn in_lab(programs: &Path) -> Result<Self> {
        std::env::var_os("LAB_HOST")
            .ok_or("this is not the lab, and its address means nothing here")?;
        Self::new(programs, None, "192.0.2.1", tempfile::tempdir()?)
    }

    fn new(
        programs: &Path,
        emulator: Option<PathBuf>,
        address: &'static str,
        scratch: TempDir,
    ) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::this())?;
        let mut usable = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        let cores = usable
            .next()
            .zip(usable.next())
            .ok_or("the benchmark needs two cores")?
            .into();
        Ok(Self {
            cqtrace: programs.join("cqtrace"),
            emulator,
            address,
            cores,
            scratch,
        })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn start(
        &self,
        side: usize,
        wrapper: &[String],
        program: &Path,
        args: &str,
    ) -> Result<Process> {
        let mut command = Command::new("taskset");
        command
            .arg("--cpu-list")
            .arg(self.cores[side].to_string())
            .args(wrapper);
        command
            .arg(program)
            .args(args.split_whitespace())
            .current_dir(self.scratch());
        if let Some(emulator) = &self.emulator {
            let fabric = format!("bench-{}", std::process::id());
            command
                .env("LD_PRELOAD", emulator)
                .env("EMULATED_NIC", "null")
                .env("EMULATED_NIC_FABRIC", fabric);
            command.env("EMULATED_NIC_LISTENER_WAIT_MS", "60000");
        }
        Process::start(
            &mut command,
            &self.scratch().join(format!("printed-{side}")),
        )
    }

    fn cqtrace(&self, flags: &str, wrappers: &Wrappers) -> Result<Run> {
        self.watched_cqtrace(flags, wrappers, |_| ())
            .map(|(run, ())| run)
    }

    /// `watch` is given both ends' process ids while they run.
    pub fn watched_cqtrace<T>(
        &self,
        flags: &str,
        wrappers: &Wrappers,
        watch: impl FnOnce([u32; 2]) -> T,
    ) -> Result<(Run, T)> {
        let server = self.start(
            0,
            &wrappers.server,
            &self.cqtrace,
            "serve --once --spool-dir .",
        )?;
        let args = format!(
            "run {} {CQTRACE} {flags} --spool-dir . --json summary.json",
            self.address
        );
        let client = self.start(1, &wrappers.client, &self.cqtrace, &args)?;
        let seen = watch([client.id(), server.id()]);
        client.finish()?;
        let exited = SystemTime::now();
        server.finish()?;
        let summary = serde_json::from_slice(&std::fs::read(self.scratch().join("summary.json"))?)?;
        Ok((Run { summary, exited }, seen))
    }

    /// Runs a stream of about `count` messages in all, and checks that each has its two rows.
    pub fn stream(
        &self,
        count: u64,
        connections: u64,
        flags: &str,
        wrappers: &Wrappers,
    ) -> Result<Run> {
        let each = count / connections;
        let flags = format!(
            "--pattern stream --poll-batch 16 --depth {DEPTH} --count {each} --connections {connections} {flags}"
        );
        let run = self.cqtrace(&flags, wrappers)?;
        if run.rows()? == (2 * each * connections) as f64 {
            Ok(run)
        } else {
            Err(format!("{flags} lost rows").into())
        }
    }

    /// Runs a ping-pong with the depth and the poll batch that `ib_send_lat` uses.
    pub fn pingpong(&self, count: u64, wrappers: &Wrappers) -> Result<RoundTrips> {
        let run = self.cqtrace(
            &format!("--pattern pingpong --poll-batch 1 --depth 1 --count {count}"),
            wrappers,
        )?;
        Ok(RoundTrips {
            median_ns: run.number("/streams/1/rtt_ns/p50")?,
            mean_cycle_ns: 1e9 / run.rate()?,
        })
    }

    /// Runs a perftest server and client, and returns the client's output.
    fn perftest(&self, program: &str, flags: &str, client_wrapper: &[String]) -> Result<String> {
        let program = Path::new(program);
        let args = format!("{PERFTEST} {flags}");
        let server = self.start(0, &[], program, &args)?;
        // perftest's client does not wait for its server to listen. The emulator waits for it; in the lab, wait here.
        let lists_a_listener = || {
            Ok::<_, std::io::Error>(
                String::from_utf8_lossy(
                    &Command::new("rdma")
                        .args(["resource", "show", "cm_id"])
                        .output()?
                        .stdout,
                )
                .contains("LISTEN"),
            )
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.emulator.is_none() && !lists_a_listener()? && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
        let printed = self
            .start(
                1,
                client_wrapper,
                program,
                &format!("{args} {}", self.address),
            )?
            .finish()?;
        server.finish().map(|_| printed)
    }

    /// Returns `ib_send_bw`'s messages a second. With `--noPeak` it times no individual message.
    pub fn ib_send_bw(&self, count: u64, post_list: u32, client_wrapper: &[String]) -> Result<f64> {
        let lists = format!("--post_list {post_list} --recv_post_list {RECEIVE_LIST}");
        let flags = format!("--iters {count} --tx-depth {DEPTH} --cq-mod 1 --noPeak {lists}");
        let printed = self.perftest("ib_send_bw", &flags, client_wrapper)?;
        let result = printed
            .lines()
            .skip_while(|line| !line.contains("MsgRate[Mpps]"))
            .nth(1)
            .unwrap_or_default();
        let millions = result
            .split_whitespace()
            .nth(4)
            .ok_or_else(|| format!("no message rate in:\n{printed}"))?;
        Ok(millions.parse::<f64>()? * 1e6)
    }

    /// Uses `ib_send_lat`'s samples, each half a round trip, because it rounds their median ("typical") to 10 ns.
    pub fn ib_send_lat(&self, count: u64) -> Result<RoundTrips> {
        let printed = self.perftest(
            "ib_send_lat",
            &format!("--iters {count} --report-unsorted"),
            &[],
        )?;
        let sample = |line: &str| {
            let (number, micros) = line.split_once(", ")?;
            number
                .parse::<u64>()
                .ok()
                .and(micros.parse::<f64>().ok())
                .map(|half| 2000.0 * half)
        };
        let samples: Vec<f64> = printed.lines().filter_map(sample).collect();
        if samples.len() as u64 != count - 1 {
            return Err(format!(
                "ib_send_lat printed {} samples for {count} round trips",
                samples.len()
            )
            .into());
        }
        Ok(RoundTrips {
            median_ns: median(&samples),
            mean_cycle_ns: samples.iter().sum::<f64>() / samples.len() as f64,
        })
    }
}

pub struct RoundTrips {
    pub median_ns: f64,
    /// The mean time from one request's post to the next request's.
    pub mean_cycle_ns: f64,
}

/// A run of cqtrace.
pub struct Run {
    summary: Value,
    exited: SystemTime,
}

impl Run {
    pub fn number(&self, pointer: &str) -> Result<f64> {
        let number = self.summary.pointer(pointer).and_then(Value::as_f64);
        number.ok_or_else(|| format!("the summary has no {pointer}").into())
    }

    /// The client's sends a second.
    pub fn rate(&self) -> Result<f64> {
        self.number("/streams/0/messages_per_second")
    }

    /// The rows of a stream run: the client's sends and the server's receives.
    pub fn rows(&self) -> Result<f64> {
        Ok(self.number("/streams/0/rows")? + self.number("/streams/1/rows")?)
    }

    /// Rows a second from the last message to the client's exit, which includes fetching the server's records.
    pub fn rows_per_second(&self) -> Result<f64> {
        let ended_ns =
            self.number("/started_unix_ns")? + self.number("/totals/0/last_polled_ns")?;
        let exited = self.exited.duration_since(SystemTime::UNIX_EPOCH)?;
        Ok(self.rows()? / (exited.as_secs_f64() - ended_ns / 1e9))
    }

    /// A figure of the polling loop, summed over both ends.
    fn polling(&self, key: &str) -> Result<f64> {
        Ok(self.number(&format!("/client/polling/{key}"))?
            + self.number(&format!("/server/polling/{key}"))?)
    }

    /// Fails unless the run spooled to disk exactly when `expected` says so.
    pub fn spooled(self, expected: bool) -> Result<Self> {
        let bytes = self.polling("spooled_bytes")?;
        if (bytes > 0.0) == expected {
            Ok(self)
        } else {
            Err(format!("a run spooled {bytes} bytes").into())
        }
    }
}
