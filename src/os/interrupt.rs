//! A request to stop, from Ctrl-C, SIGTERM, SIGHUP or another thread.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::signal::is_signal_ignored;
use crate::error::{Error, ErrorKind, Result};
use crate::os::os_failure;

/// The longest wait for a stalled operation after a request to stop.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// Signals this close together count as one request, because `timeout` signals its child and then
/// the whole process group.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(100);

/// The exit status that shells report for SIGINT.
const INTERRUPTED_STATUS: i32 = 130;

static FROM_SIGNALS: OnceLock<Interrupt> = OnceLock::new();

/// Fails if a signal has asked this process to stop.
pub fn check_signals() -> Result<()> {
    match FROM_SIGNALS.get() {
        Some(interrupt) => interrupt.check(),
        None => Ok(()),
    }
}

/// A stop flag with a descriptor that can be polled. Clones share the flag.
#[derive(Clone)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    /// The first socket becomes readable when the flag is raised, and stays readable.
    pipe: Arc<(UnixStream, UnixStream)>,
}

impl Interrupt {
    /// Creates a flag that only [`Interrupt::raise`] sets.
    pub fn manual() -> Result<Self> {
        let pipe = UnixStream::pair().map_err(|error| os_failure("create a pipe", &error))?;
        Ok(Self {
            raised: Arc::default(),
            pipe: Arc::new(pipe),
        })
    }

    /// Creates a flag that the first SIGINT, SIGTERM or SIGHUP sets. A later SIGINT or SIGTERM ends
    /// the process at once.
    pub fn from_signals() -> Result<Self> {
        let interrupt = Self::manual()?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let listen_for = |signal| -> io::Result<()> {
            // A second SIGHUP must not force an exit: when ssh drops, both the shell and the kernel
            // send one.
            if signal != SIGHUP {
                signal_hook::flag::register_conditional_shutdown(
                    signal,
                    INTERRUPTED_STATUS,
                    is_stopping.clone(),
                )?;
            }
            signal_hook::flag::register(signal, interrupt.raised.clone())?;
            signal_hook::low_level::pipe::register(signal, interrupt.pipe.1.try_clone()?).map(drop)
        };
        let signals: &[_] = if is_signal_ignored(SIGHUP) {
            &[SIGINT, SIGTERM]
        } else {
            &[SIGINT, SIGTERM, SIGHUP]
        };
        for &signal in signals {
            listen_for(signal).map_err(|error| os_failure("handle signals", &error))?;
        }
        let first = interrupt.clone();
        let await_first = move || {
            while poll(
                &mut [PollFd::new(first.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            ) == Err(Errno::EINTR)
            {}
            std::thread::sleep(DUPLICATE_SIGNAL_WINDOW);
            is_stopping.store(true, Ordering::SeqCst);
        };
        super::spawn("signals", await_first)?;
        Ok(FROM_SIGNALS.get_or_init(|| interrupt).clone())
    }

    pub fn raise(&self) {
        if !self.raised.swap(true, Ordering::SeqCst) {
            (&self.pipe.1)
                .write_all(&[0])
                .expect("an empty pipe takes a byte");
        }
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::SeqCst)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_raised() {
            Err(Error::new(ErrorKind::Interrupted, "interrupted"))
        } else {
            Ok(())
        }
    }
}

impl AsFd for Interrupt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.0.as_fd()
    }
}
