//! The test environments, and running programs in them with a deadline.

mod folder;
mod process;
mod trace;
mod valgrind;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use self::folder::number;
pub use self::process::{Command, Finished, Process};
pub use self::trace::{Row, Trace};
pub use self::valgrind::{is_under_valgrind, seconds, stretched};

pub const CQTRACE: &str = env!("CARGO_BIN_EXE_cqtrace");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestBed {
    Emulator,
    Rxe,
    Siw,
}

impl TestBed {
    pub fn current() -> Self {
        match std::env::var("CQTRACE_BED").as_deref() {
            Ok("emulator") | Err(_) => Self::Emulator,
            Ok("rxe") => Self::Rxe,
            Ok("siw") => Self::Siw,
            Ok(other) => panic!("there is no test environment called {other}"),
        }
    }

    pub fn ipv4(self) -> &'static str {
        if self == Self::Emulator {
            "127.0.0.1"
        } else {
            "192.0.2.1"
        }
    }

    pub fn ipv6(self) -> &'static str {
        if self == Self::Emulator {
            "::1"
        } else {
            "2001:db8::1"
        }
    }
}

/// The emulator's library. Cargo builds it beside this test, because it is a dev-dependency.
pub fn emulator_library() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libemulated_nic.so")
}

/// Calls `found` until it returns a value. The deadline is far longer than a loaded machine needs.
fn poll_until_deadline<T>(mut found: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + stretched(Duration::from_secs(120));
    loop {
        let value = found();
        if value.is_some() || Instant::now() > deadline {
            return value;
        }
        std::thread::sleep(Duration::from_millis(
            if TestBed::current() == TestBed::Emulator {
                2
            } else {
                20
            },
        ));
    }
}

#[track_caller]
pub fn eventually<T>(what: &str, found: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll_until_deadline(found) else {
        panic!("gave up waiting for {what}")
    };
    value
}

pub fn on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .any(|folder| folder.join(program).exists())
}

/// Returns `found`. A test that lacks an outside tool is skipped, or fails under `CQTRACE_REQUIRE_TOOLS=1`.
pub fn is_available(what: &str, found: bool) -> bool {
    if !found {
        assert!(
            std::env::var("CQTRACE_REQUIRE_TOOLS").as_deref() != Ok("1"),
            "this test needs {what}"
        );
        // Not `eprintln!`, which the test harness would hide.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped: a test needs {what}\n").as_bytes(),
        )
        .unwrap();
    }
    found
}

/// Release 0.1.0, which `scripts/build-released` builds.
pub fn released_program() -> Option<String> {
    let program = std::env::var("CQTRACE_RELEASED").ok();
    is_available("CQTRACE_RELEASED", program.is_some());
    program
}

pub fn has_tool(program: &str) -> bool {
    is_available(program, on_path(program))
}

/// The flags for each transport and wait mode that a test environment supports.
pub fn modes(bed: TestBed) -> Vec<String> {
    let transports: &[&str] = match bed {
        TestBed::Siw => &["rc"],
        TestBed::Rxe => &["rc", "ud"],
        TestBed::Emulator => &["rc", "ud", "xrc"],
    };
    let waits =
        |transport| ["poll", "event"].map(|wait| format!("--transport {transport} --wait {wait}"));
    transports.iter().flat_map(waits).collect()
}

/// Runs `test` for each case. On the emulator they all run at once, because they mostly wait.
pub fn in_each_case<T: Sync>(bed: TestBed, cases: &[T], test: impl Fn(&T) + Sync) {
    let threads = match bed {
        TestBed::Emulator if is_under_valgrind() => 2,
        TestBed::Emulator => cases.len(),
        _ => 1,
    };
    let next = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some(case) = cases.get(next.fetch_add(1, Relaxed)) {
                    test(case);
                }
            });
        }
    });
}

/// Calls `test` with a new [`World`] for each of its test environment's [`modes`].
pub fn in_every_mode(new_world: fn() -> World, test: impl Fn(&World, &str) + Sync) {
    let bed = new_world().bed;
    in_each_case(bed, &modes(bed), |mode| test(&new_world(), mode));
}

/// A folder in which programs run, and on the emulator a fabric of their own.
pub struct World {
    pub bed: TestBed,
    folder: tempfile::TempDir,
}

impl World {
    pub fn new() -> Self {
        Self {
            bed: TestBed::current(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn emulated() -> Self {
        Self {
            bed: TestBed::Emulator,
            ..Self::new()
        }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Builds a command from `line`, split at spaces. The word `cqtrace`, and `$CQTRACE` in a script, name the binary
    /// under test.
    pub fn command(&self, line: &str) -> Command {
        let program = valgrind::program();
        let words = line
            .split_whitespace()
            .map(|word| if word == "cqtrace" { &program } else { word });
        let command = Command::new(words, self.folder.path())
            .env("TMPDIR", self.folder.path())
            .env("CQTRACE", &program);
        match self.bed {
            TestBed::Emulator => command
                .env("LD_PRELOAD", emulator_library())
                .nic("FABRIC", self.folder.path().file_name().unwrap()),
            _ => command,
        }
    }

    pub fn cqtrace(&self, arguments: &str) -> Command {
        self.command(&format!("cqtrace {arguments}"))
    }

    /// `cqtrace serve` on a free port, to be given settings and then to [`Server::start`].
    pub fn server(&self, arguments: &str) -> Command {
        self.cqtrace(&format!("serve -p 0 {arguments}"))
    }

    pub fn serve(&self, arguments: &str) -> Server {
        Server::start(self.server(arguments))
    }

    /// As [`Self::server`], listening on TCP too. Outside the lab that is on loopback alone.
    pub fn tcp_server(&self, arguments: &str) -> Command {
        self.server(&format!("--tcp -b {} {arguments}", self.bed.ipv4()))
    }

    /// `cqtrace run` against the server, saving `t.csv` and `t.csv.json`.
    pub fn client(&self, server: &Server, arguments: &str) -> Command {
        self.cqtrace(&format!(
            "run {} -p {} --csv t.csv {arguments}",
            self.bed.ipv4(),
            server.port
        ))
    }

    /// The trace of a run that must succeed.
    #[track_caller]
    pub fn run(&self, server: &Server, arguments: &str) -> Trace {
        self.client(server, arguments).run().succeeds();
        self.trace()
    }

    /// The last `t.csv`, with its summary.
    pub fn trace(&self) -> Trace {
        Trace::read(&self.path("t.csv"))
    }
}

pub struct Server {
    pub process: Process,
    pub port: u16,
}

impl Server {
    /// Starts the server and waits until it listens.
    #[track_caller]
    pub fn start(command: Command) -> Self {
        let mut process = command.spawn();
        process.terminate_on_drop = is_under_valgrind();
        let log = process.wait_for("listening on port ");
        let port = log
            .split("listening on port ")
            .nth(1)
            .and_then(|rest| rest.split(':').next()?.parse().ok())
            .unwrap();
        Self { process, port }
    }
}
