//! Runs cqtrace and perftest on the libmlx5 stand-in, with equal settings and one core for each end.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::Result;
use crate::process::Process;
use crate::run::Run;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/fake-mlx5");
const CQTRACE: &str =
    "--connect tcp --timestamps nic --size 64 --rx-depth 512 --timeout 60s --spool-dir .";
/// perftest's own depth and poll batch. With `--noPeak` it times no individual message.
const CQTRACE_STREAM: &str = "--pattern stream --inline 0 --depth 128 --poll-batch 16";
const PERFTEST_STREAM: &str = "--inline_size 0 --tx-depth 128 --noPeak";
pub const DATAPATHS: [&str; 2] = ["verbs", "mlx5"];
pub const SIDES: [&str; 2] = ["client", "server"];

/// What each of [`SIDES`] runs under: a program and its arguments, or nothing.
#[derive(Default)]
pub struct Wrappers([String; 2]);

impl Wrappers {
    pub fn each(for_side: impl Fn(&str) -> String) -> Self {
        Self(SIDES.map(for_side))
    }

    pub fn client(wrapper: &str) -> Self {
        Self([wrapper.to_owned(), String::new()])
    }
}

pub struct Environment {
    cqtrace: PathBuf,
    /// One for each of [`SIDES`].
    cores: [usize; 2],
    scratch: TempDir,
}

impl Environment {
    pub fn new(cqtrace: &Path) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::this())?;
        let mut usable = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        let cores = usable.next().zip(usable.next());
        let (server, client) = cores.ok_or("the benchmark needs two cores")?;
        // The spool and the CSV go to the scratch folder, and /tmp is often in memory.
        let parent = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        Ok(Self {
            cqtrace: cqtrace.canonicalize()?,
            cores: [client, server],
            scratch: tempfile::tempdir_in(parent)?,
        })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Reads and deletes a file in the scratch folder, so that a later run cannot be credited with it.
    pub fn take(&self, name: &str) -> Result<String> {
        let path = self.scratch().join(name);
        let text = fs::read_to_string(&path).map_err(|error| format!("no {name}: {error}"))?;
        fs::remove_file(path)?;
        Ok(text)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        Ok(fs::remove_file(self.scratch().join(name))?)
    }

    /// Deletes the logs whose names start with `prefix`, one for each thread, and returns the one that contains `mark`.
    pub fn take_thread_log(&self, prefix: &str, mark: &str) -> Result<String> {
        let mut marked = Vec::new();
        for entry in fs::read_dir(self.scratch())? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name.starts_with(prefix) {
                marked.extend(Some(self.take(&name)?).filter(|log| log.contains(mark)));
            }
        }
        let only = <[String; 1]>::try_from(marked);
        let [log] = only.map_err(|_| format!("not exactly one thread's log has {mark}"))?;
        Ok(log)
    }

    fn taskset(&self, cores: &[usize]) -> Command {
        let list = Vec::from_iter(cores.iter().map(usize::to_string)).join(",");
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &list]);
        command.current_dir(self.scratch());
        command
    }

    /// Runs a program on both cores and without the stand-in, and returns its output.
    pub fn on_both_cores(&self, wrapper: &str, program: &Path, args: &[&str]) -> Result<String> {
        let mut command = self.taskset(&self.cores);
        command.args(wrapper.split_whitespace());
        command.arg(program).args(args);
        Process::start(&mut command, &self.scratch().join("printed"))?.finish()
    }

    pub fn cqtrace_path(&self) -> &Path {
        &self.cqtrace
    }

    fn start(
        &self,
        side: usize,
        cores: &[usize],
        wrappers: &Wrappers,
        program: &Path,
        args: &str,
    ) -> Result<Process> {
        let mut command = self.taskset(cores);
        command.arg(STAND_IN);
        command.args(wrappers.0[side].split_whitespace());
        command.arg(program).args(args.split_whitespace());
        Process::start(&mut command, &self.scratch().join(SIDES[side]))
    }

    /// Starts a server on its core, and returns its port once it listens.
    fn serve(&self, wrappers: &Wrappers, program: &Path, args: &str) -> Result<(Process, u16)> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let args = format!("{args} --port {port}");
        let mut server = self.start(1, &self.cores[1..], wrappers, program, &args)?;
        // perftest's client does not wait for its server, and that takes any connection for its client's.
        server.wait_until(|| is_listening(port))?;
        Ok((server, port))
    }

    /// `watch` is given the process IDs of [`SIDES`] while they run.
    pub fn watched_cqtrace<T>(
        &self,
        flags: &str,
        wrappers: &Wrappers,
        watch: impl FnOnce([u32; 2]) -> T,
    ) -> Result<(Run, T)> {
        let serve = "serve --tcp --bind 127.0.0.1 --once --spool-dir .";
        let (server, port) = self.serve(wrappers, &self.cqtrace, serve)?;
        // Only the client's polling thread is pinned, since the summary uses both cores.
        let core = self.cores[0];
        let args =
            format!("run 127.0.0.1 -p {port} --cpus {core} {CQTRACE} {flags} --json run.json");
        let client = self.start(0, &self.cores, wrappers, &self.cqtrace, &args)?;
        let seen = watch([client.id(), server.id()]);
        client.finish()?;
        let exited = SystemTime::now();
        server.finish()?;
        Ok((Run::new(&self.take("run.json")?, exited)?, seen))
    }

    pub fn cqtrace(&self, flags: &str, wrappers: &Wrappers) -> Result<Run> {
        Ok(self.watched_cqtrace(flags, wrappers, |_| ())?.0)
    }

    pub fn stream_flags(flags: &str) -> String {
        format!("{CQTRACE_STREAM} {flags}")
    }

    pub fn stream(&self, flags: &str, wrappers: &Wrappers) -> Result<Run> {
        self.cqtrace(&Self::stream_flags(flags), wrappers)
    }

    /// Runs a perftest server and client, and returns the client's output.
    pub fn perftest(&self, program: &str, flags: &str, wrappers: &Wrappers) -> Result<String> {
        let program = Path::new(program);
        let args = format!("--size 64 --CPU-freq {flags}");
        let (server, port) = self.serve(wrappers, program, &args)?;
        let args = format!("{args} --port {port} 127.0.0.1");
        let client = self.start(0, &self.cores[..1], wrappers, program, &args)?;
        let printed = client.finish()?;
        server.finish().map(|_| printed)
    }

    /// The million messages a second of one of perftest's `_bw` programs.
    pub fn perftest_stream(&self, program: &str, flags: &str, wrappers: &Wrappers) -> Result<f64> {
        let printed = self.perftest(program, &format!("{PERFTEST_STREAM} {flags}"), wrappers)?;
        let mut lines = printed.lines();
        lines.find(|line| line.contains("MsgRate[Mpps]"));
        let rate = lines.next().and_then(|line| line.split_whitespace().nth(4));
        Ok(rate
            .ok_or_else(|| format!("no message rate in:\n{printed}"))?
            .parse()?)
    }
}

fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let local_port = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables
        .iter()
        .flatten()
        .flat_map(|table| table.lines())
        .any(|socket| {
            let fields = Vec::from_iter(socket.split_whitespace());
            matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&local_port))
        })
}
