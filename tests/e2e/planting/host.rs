//! The causes that are planted in a process on this host, whatever its device.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::{Case, Plant};
use crate::support::{Command, Process, TestBed, emulator_library};

const ORDINARY_THREADS: usize = 24;

fn set_real_time_priority() -> bool {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is to a valid value, and 0 is the calling thread.
    #[expect(unsafe_code)]
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) == 0
    }
}

/// Without the privilege, ordinary threads keep the core busy instead.
fn occupy(core: usize, length: Duration, is_partial: bool) {
    let until = Instant::now() + length;
    let spin = |needs_priority: bool| {
        let mut cores = CpuSet::new();
        cores.set(core).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cores).unwrap();
        let may_spin = !needs_priority || set_real_time_priority();
        while may_spin && Instant::now() < until {}
    };
    std::thread::scope(|scope| {
        if !is_partial {
            scope.spawn(|| spin(true)).join().unwrap();
        }
        for _ in (0..ORDINARY_THREADS).take_while(|_| Instant::now() < until) {
            scope.spawn(|| spin(false));
        }
    });
}

impl Case {
    /// Prepares the command of the end at which the cause is planted.
    pub fn prepare(&self, command: Command, bed: TestBed) -> Command {
        if self.plant != Plant::SlowReceiver {
            return command;
        }
        let mut libraries = vec![emulator_library().with_file_name("libslow_receiver.so")];
        libraries.extend((bed == TestBed::Emulator).then(emulator_library));
        command
            .env("LD_PRELOAD", std::env::join_paths(libraries).unwrap())
            .env("SLOW_RECEIVER_NS", self.receive_cost.as_nanos().to_string())
    }

    /// Plants any cause that is not the network's in `process`, which polls on `core`.
    pub fn plant_on_host(&self, process: &Process, core: usize) {
        match self.plant {
            Plant::Frozen => process.pause(self.length),
            Plant::BusyCore => occupy(core, self.length, self.is_partial),
            Plant::SlowReceiver => {
                process.signal(Signal::SIGUSR1);
                sleep(self.length);
                process.signal(Signal::SIGUSR2);
            }
            Plant::Nothing => {}
            other => panic!("{other:?} is planted in the network"),
        }
    }
}
