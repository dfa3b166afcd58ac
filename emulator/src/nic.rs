//! This process's NIC, and the one lock that guards it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::clock::{CLOCK, NEVER};
use crate::cm::ConnectionManager;
use crate::errno::{Result, require};
use crate::fabric::address::AddressVector;
use crate::fabric::port::{GidEntry, Port};
use crate::fabric::{Fabric, service};
use crate::fault::{self, FaultKind};
use crate::report::{ObjectCounts, TruthFile};
use crate::settings::SETTINGS;
use crate::shared::directory::{HostMemory, NumberAllocator};
use crate::sys::*;
use crate::verbs::async_events::{self, AsyncEvents};
use crate::verbs::cq::Cq;
use crate::verbs::domain::Pd;
use crate::verbs::qp::Qp;
use crate::verbs::srq::Srq;
use crate::wire;

static NIC: Mutex<Option<Nic>> = Mutex::new(None);
static STARTED_BY: AtomicU32 = AtomicU32::new(0);

pub struct Nic {
    pub host: HostMemory,
    pub fabric: Fabric,
    pub port: Port,
    pub gid_table: Vec<Option<GidEntry>>,
    pub cm: ConnectionManager,
    pub async_events: AsyncEvents,
    /// CQs by their offset in the memory file, which is how peers identify them.
    pub cqs: BTreeMap<u64, Cq>,
    pub qps: BTreeMap<u32, Qp>,
    pub srqs: BTreeMap<u32, Srq>,
    /// QPs with sends to try again or requests to flush.
    pub qps_to_retry: BTreeSet<u32>,
    /// Armed CQs with a CQE that is not yet due. They are checked when the timer expires.
    pub cqs_awaiting_timer: BTreeSet<u64>,
    pub queue_numbers: NumberAllocator,
    pub keys: NumberAllocator,
    last_domain: u32,
    /// The open XRCDs that belong to a file, by its device and inode.
    pub xrcds_by_inode: BTreeMap<(u64, u64), Pd>,
    pub locked_bytes: u64,
    pub removed: bool,
    pub live_objects: ObjectCounts,
    pub truth: Option<TruthFile>,
}

// SAFETY: the `Rc`s and cells that the NIC reaches are used under its lock, or by the one thread that polls; see
// `Handle`.
unsafe impl Send for Nic {}

fn lock() -> MutexGuard<'static, Option<Nic>> {
    NIC.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` under the lock. Only for calls on an existing object, since the NIC must have started.
pub fn with<T>(work: impl FnOnce(&mut Nic) -> T) -> T {
    work(
        lock()
            .as_mut()
            .expect("an object exists, so the NIC has started"),
    )
}

/// Runs a set-up call under the lock. Starts the NIC if necessary, and applies any fault that the call triggers.
pub fn set_up<T>(call: &str, work: impl FnOnce(&mut Nic) -> Result<T>) -> Result<T> {
    let mut guard = lock();
    let nic = match &mut *guard {
        Some(nic) => nic,
        empty => empty.insert(Nic::start()?),
    };
    if let Some(fault) = fault::triggered(FaultKind::SignalAtCall, call, None) {
        fault.send_signal();
    }
    if fault::triggered(FaultKind::RemoveAtCall, call, None).is_some() {
        nic.remove_device();
    }
    if let Some(fault) = fault::triggered(FaultKind::FailCall, call, None) {
        return Err(fault.errno);
    }
    require(!nic.removed, libc::ENODEV)?;
    work(nic)
}

/// Waits for another thread to acknowledge events, as the real libraries do, but aborts after two seconds.
pub fn await_acknowledgements(call: &str, unacknowledged: impl Fn() -> u32) {
    for _ in 0..2000 {
        if with(|_| unacknowledged()) == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    crate::report::abort(&format!(
        "{call} with unacknowledged events, which would hang"
    ));
}

impl Nic {
    fn start() -> Result<Self> {
        LazyLock::force(&CLOCK);
        let host = HostMemory::create()?;
        let mut fabric = Fabric::join()?;
        let port = Port::own(fabric.node);
        host.describe(port);
        fabric.thread = Some(service::spawn(&fabric)?);
        STARTED_BY.store(std::process::id(), Relaxed);
        // SAFETY: the handler is a plain function in a library that is never unloaded.
        unsafe { libc::atexit(at_exit) };
        Ok(Self {
            host,
            fabric,
            port,
            gid_table: port.own_gid_table(),
            cm: ConnectionManager::default(),
            async_events: AsyncEvents::default(),
            cqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps_to_retry: BTreeSet::new(),
            cqs_awaiting_timer: BTreeSet::new(),
            queue_numbers: NumberAllocator::new(port.node),
            keys: NumberAllocator::new(port.node),
            last_domain: 0,
            xrcds_by_inode: BTreeMap::new(),
            locked_bytes: 0,
            removed: false,
            live_objects: ObjectCounts::default(),
            truth: SETTINGS.truth.as_deref().map(TruthFile::open),
        })
    }

    /// Allocates a number for a PD or an XRCD.
    pub fn new_domain(&mut self) -> u32 {
        self.last_domain += 1;
        self.last_domain
    }

    /// Checks an address, and connects to its process so that the first message need not wait.
    pub fn resolve(&mut self, attr: &ibv_ah_attr) -> Result<AddressVector> {
        let av = AddressVector::resolve(&self.gid_table, self.port, attr)?;
        // If no process has the address, messages to it are lost.
        let _ = self.fabric.peer(&self.host, av.node);
        Ok(av)
    }

    pub fn remove_device(&mut self) {
        if !self.removed {
            self.removed = true;
            async_events::raise(self, IBV_EVENT_DEVICE_FATAL);
            crate::cm::connect::device_removed(self);
            for qp in self.qps.values().copied().collect::<Vec<_>>() {
                wire::queue::fail(self, qp);
            }
        }
    }

    pub fn link_is_down(&self) -> bool {
        self.host.directory.link.load(SeqCst) != crate::shared::directory::LINK_UP
    }

    pub fn timer_expired(&mut self) {
        self.fabric.timer_deadline = NEVER;
        wire::queue::retry_in_background(self);
        for offset in std::mem::take(&mut self.cqs_awaiting_timer) {
            self.check_cq(offset);
        }
    }

    pub fn check_cq(&mut self, offset: u64) {
        if let Some(&cq) = self.cqs.get(&offset) {
            cq.update_ready(self);
        }
    }
}

/// Gives up after a second, because a signal handler may call `exit` on the thread that holds the lock.
fn lock_with_timeout() -> Option<MutexGuard<'static, Option<Nic>>> {
    for _ in 0..1000 {
        if let Ok(guard) = NIC.try_lock() {
            return Some(guard);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    None
}

extern "C" fn at_exit() {
    // A forked child has the handler but not the thread.
    if STARTED_BY.load(Relaxed) != std::process::id() {
        return;
    }
    let Some(mut guard) = lock_with_timeout() else {
        return;
    };
    let Some(nic) = guard.as_mut() else { return };
    if let Some(truth) = &mut nic.truth {
        truth.flush();
    }
    if SETTINGS.report_leaks {
        nic.live_objects.report();
    }
    // Stop the service thread, or leak checkers would report its memory.
    let thread = nic.fabric.thread.take();
    nic.fabric.wake_at(0);
    drop(guard);
    if let Some(thread) = thread {
        let _ = thread.join();
    }
}
