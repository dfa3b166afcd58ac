//! The asynchronous events of each context, and the pipe through which a test causes them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::SeqCst;

use crate::clock;
use crate::errno::{Result, or_minus_one};
use crate::events::{self, Events};
use crate::nic::{self, Nic};
use crate::report;
use crate::settings::{SETTINGS, number};
use crate::shared::directory::{LINK_DOWN, LINK_SILENT, LINK_UP};
use crate::sys::*;
use crate::wire::queue;

#[derive(Default)]
pub struct AsyncEvents {
    /// Each context's queue, by its `async_fd`.
    queues: BTreeMap<c_int, Events<ibv_event_type>>,
    /// The port's state as the last event gave it.
    is_port_down: bool,
    is_reading_pipe: bool,
}

/// Makes a context's queue, and returns its descriptor.
pub fn open(nic: &mut Nic) -> Result<c_int> {
    let queue = Events::new()?;
    let fd = queue.fd();
    report_port_state(nic);
    nic.async_events.queues.insert(fd, queue);
    if let Some(pipe) = &SETTINGS.event_pipe
        && !std::mem::replace(&mut nic.async_events.is_reading_pipe, true)
    {
        std::thread::spawn(move || {
            let lines = File::open(pipe).map(|pipe| BufReader::new(pipe).lines());
            let lines = lines.unwrap_or_else(|error| {
                report::abort(&format!("cannot open EMULATED_NIC_EVENTS: {error}"))
            });
            for line in lines.map_while(std::io::Result::ok) {
                nic::with(|nic| cause(nic, &line));
                report::note(&format!("event {line}"));
            }
        });
    }
    Ok(fd)
}

pub fn close(nic: &mut Nic, fd: c_int) {
    nic.async_events.queues.remove(&fd);
}

pub fn raise(nic: &Nic, kind: ibv_event_type) {
    for queue in nic.async_events.queues.values() {
        queue.push(kind);
    }
}

/// Raises an event if the port's state is not the one last reported.
fn report_port_state(nic: &mut Nic) {
    let is_down = nic.link_is_down();
    if std::mem::replace(&mut nic.async_events.is_port_down, is_down) != is_down {
        raise(
            nic,
            if is_down {
                IBV_EVENT_PORT_ERR
            } else {
                IBV_EVENT_PORT_ACTIVE
            },
        );
    }
}

fn cause(nic: &mut Nic, line: &str) {
    let mut words = line.split(' ');
    let name = words.next().unwrap_or_default();
    let mut nanos = || {
        number::<u64>(words.next().unwrap_or_default())
            .unwrap_or_else(|why| report::abort(&format!("cannot use the event `{line}`: {why}")))
    };
    let mut set_link = |state| {
        nic.host.directory.link.store(state, SeqCst);
        report_port_state(nic);
    };
    match name {
        "port-down" => set_link(LINK_DOWN),
        "port-up" => set_link(LINK_UP),
        // The link is never down for a peer to see, as when a flap is shorter than a retransmission.
        "port-flap" => {
            raise(nic, IBV_EVENT_PORT_ERR);
            raise(nic, IBV_EVENT_PORT_ACTIVE);
        }
        // As mlx5 does, the queues are flushed, and peers hear nothing more.
        "fatal" => {
            nic.host.directory.link.store(LINK_SILENT, SeqCst);
            nic.async_events.is_port_down = true;
            raise(nic, IBV_EVENT_DEVICE_FATAL);
            for qp in nic.qps.values().copied().collect::<Vec<_>>() {
                queue::fail(nic, qp);
            }
        }
        "failover" => nic.cm.report_failover(),
        "slow" => {
            let disturbance = &nic.host.directory.disturbance;
            disturbance.slow_ns.store(nanos(), SeqCst);
            disturbance.slow_until.store(clock::now() + nanos(), SeqCst);
        }
        "lossy" => {
            let disturbance = &nic.host.directory.disturbance;
            disturbance
                .lossy_until
                .store(clock::now() + nanos(), SeqCst);
        }
        _ => report::abort(&format!("no event is called `{name}`")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: *const ibv_context,
    into: &mut ibv_async_event,
) -> c_int {
    // A fault takes the link down without an event.
    nic::with(report_port_state);
    // SAFETY: the program passes a context that is open.
    let fd = unsafe { (*context).async_fd };
    let kind = events::wait(fd, |nic| nic.async_events.queues.get(&fd)?.pop());
    or_minus_one(kind.map(|event_type| {
        *into = ibv_async_event {
            element: ibv_async_event__bindgen_ty_1 { port_num: 1 },
            event_type,
        }
    }))
}

/// Only the events of a QP, a CQ or an SRQ are counted, and none is emulated.
#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(_: *mut ibv_async_event) {}
