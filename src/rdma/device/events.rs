//! A device's asynchronous events.
//!
//! librdmacm opens a device once for the whole process, so all of a server's runs share one queue of events. Whichever
//! run reads an event gives it to every run that it concerns.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};

use super::Device;
use super::bond::Bond;
use crate::clock::unix_now_ns;
use crate::rdma::Pd;
use crate::rdma::cm_channel::set_nonblocking;
use crate::sys;
use crate::trace::{DeviceEventKind, DeviceEvents};

/// Every run's log. Events are read only under this lock, so each log has them in order.
static LOGS: Mutex<Vec<Weak<EventLog>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One run's events. `context` and `pd` are addresses, and are only compared.
pub(super) struct EventLog {
    context: usize,
    pd: usize,
    port: u8,
    events: Mutex<DeviceEvents>,
    bond: Mutex<Option<Bond>>,
    /// The descriptor of a device that has gone is always readable, so it must no longer be waited for.
    is_closed: AtomicBool,
}

impl EventLog {
    fn push(&self, kind: DeviceEventKind) {
        let monotonic_ns = clock_gettime(ClockId::CLOCK_MONOTONIC_RAW)
            .map_or(0, |now| std::time::Duration::from(now).as_nanos() as i64);
        lock(&self.events).push(kind, unix_now_ns(), monotonic_ns);
    }

    fn check_bond_if(&self, is_wanted: impl FnOnce(&Bond) -> bool) {
        if let Some(bond) = lock(&self.bond).as_mut().filter(|bond| is_wanted(bond)) {
            for kind in bond.changes().into_iter().flatten() {
                self.push(kind);
            }
        }
    }
}

/// What an event is about.
#[derive(Clone, Copy)]
enum EventSubject {
    Device,
    Port(i32),
    /// A QP or an SRQ in the PD at this address.
    InPd(usize),
    /// A CQ, which has no PD to tell whose it is.
    Cq,
}

/// `None` for the events of normal operation, such as a QP's last WQE.
///
/// # Safety
/// The event is not yet acknowledged, which keeps its QP or SRQ alive.
unsafe fn classify(event: &sys::ibv_async_event) -> Option<(DeviceEventKind, EventSubject)> {
    use DeviceEventKind as Kind;
    // SAFETY: the event's type says which member of the union is set, and the caller vouches for the object.
    unsafe {
        let port = || EventSubject::Port(event.element.port_num);
        let qp = || EventSubject::InPd((*event.element.qp).pd.addr());
        let srq = || EventSubject::InPd((*event.element.srq).pd.addr());
        Some(match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => (Kind::DeviceFatal, EventSubject::Device),
            sys::IBV_EVENT_PORT_ERR => (Kind::PortDown, port()),
            sys::IBV_EVENT_PORT_ACTIVE => (Kind::PortUp, port()),
            sys::IBV_EVENT_LID_CHANGE => (Kind::LidChange, port()),
            sys::IBV_EVENT_PKEY_CHANGE => (Kind::PkeyChange, port()),
            sys::IBV_EVENT_GID_CHANGE => (Kind::GidChange, port()),
            sys::IBV_EVENT_SM_CHANGE => (Kind::SmChange, port()),
            sys::IBV_EVENT_CLIENT_REREGISTER => (Kind::ClientReregister, port()),
            sys::IBV_EVENT_QP_FATAL => (Kind::QpFatal, qp()),
            sys::IBV_EVENT_QP_REQ_ERR => (Kind::QpRequestError, qp()),
            sys::IBV_EVENT_QP_ACCESS_ERR => (Kind::QpAccessError, qp()),
            sys::IBV_EVENT_SRQ_ERR => (Kind::SrqError, srq()),
            sys::IBV_EVENT_CQ_ERR => (Kind::CqError, EventSubject::Cq),
            _ => return None,
        })
    }
}

impl Pd {
    /// From now on, the device keeps the events of this port and of this PD's queues. `address` is the port's, and tells
    /// whether it is a bond. Only the first call counts.
    pub fn watch_device_events(&self, port: u8, address: Option<IpAddr>) {
        let device = self.device();
        let bond = address.and_then(Bond::under);
        let is_open = device
            .async_fd()
            .is_some_and(|fd| set_nonblocking(fd).is_ok());
        let mut logs = lock(&LOGS);
        logs.retain(|log| log.strong_count() > 0);
        device.event_log.get_or_init(|| {
            // What is queued already happened before this run, perhaps while a server was idle.
            let is_open = is_open && device.distribute_events(&logs);
            let log = Arc::new(EventLog {
                context: device.context().addr(),
                pd: self.raw().addr(),
                port,
                events: Mutex::default(),
                bond: Mutex::new(bond),
                is_closed: AtomicBool::new(!is_open),
            });
            logs.push(Arc::downgrade(&log));
            log
        });
    }
}

impl Device {
    fn async_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the context is open, and keeps its descriptor open.
        unsafe {
            let fd = (*self.context()).async_fd;
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }

    /// Empties the queue, whose descriptor must be non-blocking. Returns whether more events can come.
    fn distribute_events(&self, logs: &[Weak<EventLog>]) -> bool {
        loop {
            let mut event = sys::ibv_async_event::default();
            Errno::clear();
            // SAFETY: the context is open. The event is acknowledged at once, so destroying its object never blocks for long.
            let classified = unsafe {
                if (self.verbs.ibv_get_async_event)(self.context(), &mut event) != 0 {
                    return matches!(Errno::last(), Errno::EAGAIN | Errno::EINTR);
                }
                let classified = classify(&event);
                (self.verbs.ibv_ack_async_event)(&mut event);
                classified
            };
            let Some((kind, subject)) = classified else {
                continue;
            };
            let on_device: Vec<_> = logs
                .iter()
                .filter_map(Weak::upgrade)
                .filter(|log| log.context == self.context().addr())
                .collect();
            let concerns = |log: &&Arc<EventLog>| match subject {
                EventSubject::Device => true,
                EventSubject::Port(port) => port == i32::from(log.port),
                EventSubject::InPd(pd) => pd == log.pd,
                EventSubject::Cq => on_device.len() == 1,
            };
            for log in on_device.iter().filter(concerns) {
                log.push(kind);
            }
        }
    }

    /// Readable when [`Device::read_events`] has something to read.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        let log = self.event_log.get()?;
        self.async_fd().filter(|_| !log.is_closed.load(Relaxed))
    }

    /// Takes in what has happened since the last call. It makes system calls, and never waits.
    pub fn read_events(&self) {
        let Some(log) = self.event_log.get() else {
            return;
        };
        if !log.is_closed.load(Relaxed) && !self.distribute_events(&lock(&LOGS)) {
            log.is_closed.store(true, Relaxed);
        }
        log.check_bond_if(Bond::is_check_due);
    }

    /// Records an event that came through rdma_cm.
    pub fn note_event(&self, kind: DeviceEventKind) {
        if let Some(log) = self.event_log.get() {
            log.push(kind);
        }
    }

    /// Whether such an event has been read.
    pub fn has_event(&self, kind: DeviceEventKind) -> bool {
        self.event_log
            .get()
            .is_some_and(|log| lock(&log.events).has(kind))
    }

    /// All events since [`Pd::watch_device_events`], up to now.
    pub fn events(&self) -> DeviceEvents {
        self.read_events();
        let Some(log) = self.event_log.get() else {
            return DeviceEvents::default();
        };
        log.check_bond_if(|_| true);
        lock(&log.events).clone()
    }
}
