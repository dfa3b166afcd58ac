//! Connections to the other processes: one socket to each, however many QPs there are.

pub mod address;
pub mod message;
pub mod peer;
pub mod port;
pub mod service;
pub mod socket;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::thread::JoinHandle;

use self::message::{HELLO, Message};
use self::peer::Peer;
use self::socket::{Socket, owned};
use crate::clock::{self, NEVER, SECOND};
use crate::errno::{Result, checked, from_io};
use crate::shared::directory::HostMemory;

/// Node numbers are LIDs, and those above this one are for multicast.
const LAST_NODE: u32 = 0xbfff;

/// The timer's epoll token. A listening socket's token is its descriptor, and a link's is its id.
const TIMER: u64 = 1 << 32;
const FIRST_LINK: PeerLinkId = TIMER + 1;

pub type PeerLinkId = u64;

pub struct PeerLink {
    socket: Socket,
    pid: libc::pid_t,
    dialled: bool,
    /// The peer's node number, known once it has been dialled by number or has sent `HELLO`.
    node: Option<u16>,
    pub peer: Option<Rc<Peer>>,
    /// Messages that did not fit in the socket, because the peer is stopped or busy.
    unsent: VecDeque<Message>,
}

pub struct Fabric {
    pub node: u16,
    /// Descriptors of the listening sockets.
    pub listeners: Vec<RawFd>,
    pub links: BTreeMap<PeerLinkId, PeerLink>,
    pub thread: Option<JoinHandle<()>>,
    /// The true time at which the timer expires.
    pub timer_deadline: u64,
    next_link: PeerLinkId,
    /// `/proc/self/mem`. Handing this over lets a peer reach registered memory with no right to trace this process.
    memory: File,
    epoll: OwnedFd,
    timer: OwnedFd,
    _name: Socket,
}

impl Fabric {
    pub fn join() -> Result<Self> {
        let candidates =
            (0..LAST_NODE).map(|step| ((std::process::id() + step) % LAST_NODE + 1) as u16);
        let mut claims =
            candidates.map(|node| Socket::claim(&format!("node/{node}")).map(|name| (node, name)));
        let (node, name) = claims
            .find(|claim| !matches!(claim, Err(libc::EADDRINUSE)))
            .unwrap_or(Err(libc::EADDRINUSE))?;
        let memory = File::options()
            .read(true)
            .write(true)
            .open("/proc/self/mem")
            .map_err(from_io)?;
        // SAFETY: the call takes no pointer.
        let epoll = owned(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) })?;
        // SAFETY: the call takes no pointer.
        let timer =
            owned(unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC) })?;
        name.listen()?;
        let fabric = Self {
            node,
            listeners: vec![name.fd()],
            links: BTreeMap::new(),
            thread: None,
            timer_deadline: NEVER,
            next_link: FIRST_LINK,
            memory,
            epoll,
            timer,
            _name: name,
        };
        fabric.watch(fabric.listeners[0], fabric.listeners[0] as u64)?;
        fabric.watch(fabric.timer.as_raw_fd(), TIMER)?;
        Ok(fabric)
    }

    fn watch(&self, fd: RawFd, token: u64) -> Result {
        let events = (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLET) as u32;
        let mut event = libc::epoll_event { events, u64: token };
        // SAFETY: `event` outlives the call.
        checked(unsafe {
            libc::epoll_ctl(self.epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, &mut event)
        })
        .map(drop)
    }

    pub fn listen(&mut self, socket: &Socket) -> Result {
        socket.listen()?;
        self.watch(socket.fd(), socket.fd() as u64)?;
        self.listeners.push(socket.fd());
        Ok(())
    }

    /// Makes the service thread wake no later than `time`.
    pub fn wake_at(&mut self, time: u64) {
        if time < self.timer_deadline {
            self.timer_deadline = time;
            let wait = time.saturating_sub(clock::now()).max(1);
            let it_value = libc::timespec {
                tv_sec: (wait / SECOND) as _,
                tv_nsec: (wait % SECOND) as _,
            };
            let setting = libc::itimerspec {
                it_value,
                it_interval: libc::timespec {
                    tv_sec: 0,
                    tv_nsec: 0,
                },
            };
            // SAFETY: `setting` outlives the call.
            unsafe {
                libc::timerfd_settime(self.timer.as_raw_fd(), 0, &setting, std::ptr::null_mut())
            };
        }
    }

    /// The link to whichever process listens under `name`. This does not wait for that process.
    pub fn dial(&mut self, host: &HostMemory, name: &str) -> Result<PeerLinkId> {
        let socket = Socket::dial(name)?;
        let pid = socket.trusted_pid()?;
        // Reuse an existing link, unless it was accepted and has had no `HELLO`: that may be a duplicate like this
        // socket, about to be closed.
        match self
            .links
            .iter()
            .find(|(_, link)| link.pid == pid && (link.dialled || link.peer.is_some()))
        {
            Some((id, _)) => Ok(*id),
            None => self.add_link(host, socket, true),
        }
    }

    fn add_link(&mut self, host: &HostMemory, socket: Socket, dialled: bool) -> Result<PeerLinkId> {
        let id = self.next_link;
        let pid = socket.trusted_pid()?;
        self.next_link += 1;
        socket.send(
            Message::new(HELLO, 0),
            Some([host.file.as_raw_fd(), self.memory.as_raw_fd()]),
        )?;
        self.watch(socket.fd(), id)?;
        self.links.insert(
            id,
            PeerLink {
                socket,
                pid,
                dialled,
                node: None,
                peer: None,
                unsent: VecDeque::new(),
            },
        );
        Ok(id)
    }

    /// The process with this node number. `None` until its `HELLO` has arrived, and an error if there is no such
    /// process.
    pub fn peer(&mut self, host: &HostMemory, node: u16) -> Result<Option<Rc<Peer>>> {
        let known = self
            .links
            .iter()
            .find(|(_, link)| link.node == Some(node))
            .map(|(id, _)| *id);
        let id = match known {
            Some(id) => id,
            None => self.dial(host, &format!("node/{node}"))?,
        };
        let link = self.links.get_mut(&id).expect("it was just found or made");
        link.node.get_or_insert(node);
        Ok(link.peer.clone())
    }

    pub fn peers(&self) -> impl Iterator<Item = &Rc<Peer>> {
        self.links.values().filter_map(|link| link.peer.as_ref())
    }

    /// Sends without blocking. A message for a process that has exited is dropped.
    pub fn send(&mut self, link: PeerLinkId, message: Message) {
        if let Some(link) = self.links.get_mut(&link) {
            link.unsent.push_back(message);
            link.flush();
        }
    }
}

impl PeerLink {
    fn flush(&mut self) {
        while self
            .unsent
            .front()
            .is_some_and(|message| self.socket.send(*message, None) != Err(libc::EAGAIN))
        {
            self.unsent.pop_front();
        }
    }
}
