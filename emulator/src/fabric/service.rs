//! The emulator's service thread. It sleeps until a peer connects, sends a message or exits, or the timer expires.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use super::message::{HELLO, Message, QP_ERROR, WAKE};
use super::peer::Peer;
use super::socket::Socket;
use super::{FIRST_LINK, Fabric, PeerLinkId, TIMER};
use crate::errno::{Result, from_io};
use crate::nic::{self, Nic};
use crate::shared::directory::LINK_UP;
use crate::{cm, wire};

pub fn spawn(fabric: &Fabric) -> Result<JoinHandle<()>> {
    let epoll = fabric.epoll.as_raw_fd();
    let builder = std::thread::Builder::new()
        .name("emulated-nic".to_owned())
        .stack_size(1 << 18);
    // SAFETY: the sets are this function's own. The thread inherits a full mask, so that it takes none of the
    // program's signals.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = builder.spawn(move || serve(epoll));
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.map_err(from_io)
    }
}

fn serve(epoll: RawFd) {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 16];
    let mut running = true;
    while running {
        // SAFETY: `events` has room for 16.
        let count = unsafe { libc::epoll_wait(epoll, events.as_mut_ptr(), 16, -1) };
        if count < 0 && crate::errno::last() != libc::EINTR {
            return;
        }
        nic::with(|nic| {
            for event in &events[..count.max(0) as usize] {
                match event.u64 {
                    TIMER => nic.timer_expired(),
                    link @ FIRST_LINK.. => read_link(nic, link),
                    listener => accept_peers(nic, listener as RawFd),
                }
            }
            running = nic.fabric.thread.is_some();
        });
    }
}

pub fn accept_peers(nic: &mut Nic, listener: RawFd) {
    while nic.fabric.listeners.contains(&listener)
        && let Ok(socket) = Socket::accept(listener)
    {
        // This fails if the peer only wanted the listener's process id, and has already closed the socket.
        let _ = nic.fabric.add_link(&nic.host, socket, false);
    }
}

fn read_link(nic: &mut Nic, id: PeerLinkId) {
    while let Some(link) = nic.fabric.links.get_mut(&id) {
        link.flush();
        match link.socket.receive() {
            Ok((Message { kind: HELLO, .. }, files)) => {
                if handle_hello(nic, id, files).is_err() {
                    close(nic, id);
                }
            }
            Ok((Message { kind: WAKE, to, .. }, _)) => nic.check_cq(to),
            Ok((
                Message {
                    kind: QP_ERROR, to, ..
                },
                _,
            )) => {
                if let Some(&qp) = nic.qps.get(&(to as u32)) {
                    wire::queue::fail(nic, qp);
                }
            }
            Ok((message, _)) => cm::connect::receive(nic, id, &message),
            Err(libc::EAGAIN) => return,
            // A reset is reported once, ahead of messages that can still be read.
            Err(libc::ECONNRESET | libc::EINTR) => {}
            Err(_) => close(nic, id),
        }
    }
}

fn handle_hello(nic: &mut Nic, id: PeerLinkId, files: Vec<OwnedFd>) -> Result {
    let [file, memory] = <[OwnedFd; 2]>::try_from(files).map_err(|_| libc::EMFILE)?;
    let peer = Peer::new(id, file.into(), memory.into())?;
    let link = nic
        .fabric
        .links
        .get_mut(&id)
        .expect("the greeting came over it");
    link.node = Some(peer.node);
    link.peer = Some(Rc::new(peer));
    wire::queue::retry_in_background(nic);
    Ok(())
}

fn close(nic: &mut Nic, id: PeerLinkId) {
    let Some(link) = nic.fabric.links.remove(&id) else {
        return;
    };
    // rdma_cm is not told about a socket that never sent `HELLO`, which only asked for the listener's process id. Nor
    // is it told while either port is down.
    let mut notify_cm = (link.dialled || link.peer.is_some()) && !nic.link_is_down();
    if let Some(peer) = link.peer {
        peer.dead.set(true);
        notify_cm &= peer.host.directory.link.load(SeqCst) == LINK_UP;
        // If both processes dialled at once there are two links, and the peer has exited only when both are closed.
        if nic.fabric.peers().all(|other| other.node != peer.node) {
            for cq in nic.cqs.values() {
                cq.mapped.header.close_rings_of(peer.node);
            }
        }
    }
    if notify_cm {
        cm::connect::link_closed(nic, id);
    }
}
