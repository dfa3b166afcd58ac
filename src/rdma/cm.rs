//! rdma_cm's ids.

mod path;

use std::ffi::c_int;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::address::{is_tentative, no_rdma_address, scoped_like, to_c, to_std};
use super::failure::{errno_result, rdma_failure};
use super::quirks::{limit_blocking_connect, limit_wait_for_ibacm};
use super::{CmEvent, CmEventKind, Device, EventChannel, Qp, QpType};
use crate::error::{Error, Result};
use crate::sys::{self, Functions};

fn check_status(status: c_int, action: &str) -> Result<()> {
    errno_result(status).map_err(|error| rdma_failure(action, &error))
}

/// rdma_cm's port spaces. Each has its own port numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum PortSpace {
    Tcp = sys::RDMA_PS_TCP,
    Udp = sys::RDMA_PS_UDP,
    Ib = sys::RDMA_PS_IB,
    Ipoib = sys::RDMA_PS_IPOIB,
}

impl From<QpType> for PortSpace {
    fn from(qp_type: QpType) -> Self {
        match qp_type {
            QpType::Rc => Self::Tcp,
            QpType::Ud => Self::Udp,
            QpType::Xrc => Self::Ib,
        }
    }
}

/// Identifies the id that an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdKey(pub(super) usize);

#[derive(Clone, Copy, Default)]
pub struct ConnectParams<'a> {
    pub private_data: &'a [u8],
    /// The reads and atomics that each end may have outstanding.
    pub outstanding_reads: u8,
    /// The QP number to send, for an id that has no QP of its own.
    pub qp_num: u32,
}

impl ConnectParams<'_> {
    fn to_c(self) -> sys::rdma_conn_param {
        const MAX_RETRIES: u8 = 7;
        sys::rdma_conn_param {
            private_data: if self.private_data.is_empty() {
                ptr::null()
            } else {
                self.private_data.as_ptr().cast()
            },
            private_data_len: self
                .private_data
                .len()
                .try_into()
                .expect("private data has a one-byte length"),
            responder_resources: self.outstanding_reads,
            initiator_depth: self.outstanding_reads,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            qp_num: self.qp_num,
            ..Default::default()
        }
    }
}

pub struct CmId {
    raw: NonNull<sys::rdma_cm_id>,
    cm: &'static Functions,
    /// The channel that its events go to.
    channel: Mutex<Arc<EventChannel>>,
}

// SAFETY: librdmacm allows calls on an id from any thread.
unsafe impl Send for CmId {}
// SAFETY: librdmacm writes the id's fields in some calls, and when it reads an event. Those calls and every reading of a
// field hold the lock of the id's channel: see `locked`.
unsafe impl Sync for CmId {}

impl CmId {
    /// # Safety
    /// `raw` is an id on `channel` that nothing else owns.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id, channel: &Arc<EventChannel>) -> Self {
        Self {
            raw: NonNull::new(raw).expect("librdmacm gave an id"),
            cm: channel.cm,
            channel: Mutex::new(channel.clone()),
        }
    }

    fn channel_slot(&self) -> MutexGuard<'_, Arc<EventChannel>> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn channel(&self) -> Arc<EventChannel> {
        self.channel_slot().clone()
    }

    /// Runs `access` while no other thread can read or write the id's fields.
    fn locked<T>(&self, access: impl FnOnce(*mut sys::rdma_cm_id) -> T) -> T {
        let channel = self.channel_slot();
        let _ids = channel.lock_ids();
        access(self.raw())
    }

    /// Creates an unbound id. Its QP will be UD in the UDP and IPoIB port spaces, and otherwise RC.
    pub fn new(channel: &Arc<EventChannel>, port_space: PortSpace) -> Result<Self> {
        let space = port_space as u32;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open, and on success the new id is ours.
        unsafe {
            let status =
                (channel.cm.rdma_create_id)(channel.raw.as_ptr(), &mut raw, ptr::null_mut(), space);
            check_status(status, "create an rdma_cm id")?;
            Ok(Self::adopt(raw, channel))
        }
    }

    /// Creates an XRC id that is bound to `local`, ready to resolve an address.
    pub fn xrc_sender(channel: &Arc<EventChannel>, local: SocketAddr) -> Result<Self> {
        Self::xrc(channel, local, sys::IBV_QPT_XRC_SEND)
    }

    /// Creates an XRC id that is bound to `local`, ready to listen.
    pub fn xrc_receiver(channel: &Arc<EventChannel>, local: SocketAddr) -> Result<Self> {
        Self::xrc(channel, local, sys::IBV_QPT_XRC_RECV)
    }

    /// Only `rdma_create_ep` can create an XRC id. A sender's is made as a passive one too, which is only bound: an
    /// active one would have its route resolved before a ToS could be set.
    fn xrc(
        channel: &Arc<EventChannel>,
        local: SocketAddr,
        qp_type: sys::ibv_qp_type,
    ) -> Result<Self> {
        let (mut from, from_length) = to_c(local);
        let mut hints = sys::rdma_addrinfo {
            ai_flags: sys::RAI_PASSIVE as c_int,
            ai_family: from.ss_family.into(),
            ai_qp_type: qp_type as c_int,
            ai_port_space: sys::RDMA_PS_IB as c_int,
            ai_src_len: from_length,
            ai_src_addr: (&raw mut from).cast(),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the address outlives the call. The new id is ours, and is on the channel once migrated.
        let id = unsafe {
            let status =
                (channel.cm.rdma_create_ep)(&mut raw, &mut hints, ptr::null_mut(), ptr::null_mut());
            check_status(status, "create an XRC endpoint")?;
            Self::adopt(raw, channel)
        };
        id.migrate(channel)?;
        Ok(id)
    }

    fn raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.as_ptr()
    }

    pub fn key(&self) -> IdKey {
        IdKey(self.raw().addr())
    }

    /// The id's verbs context, which is null until the id is bound to a device.
    pub(super) fn context(&self) -> *mut sys::ibv_context {
        // SAFETY: the id is alive.
        self.locked(|id| unsafe { (*id).verbs })
    }

    pub fn is_on(&self, device: &Device) -> bool {
        self.context() == device.context()
    }

    /// The device's port.
    pub fn port(&self) -> u8 {
        // SAFETY: the id is alive.
        self.locked(|id| unsafe { (*id).port_num })
    }

    fn route(&self) -> sys::rdma_addr {
        // SAFETY: the id is alive.
        self.locked(|id| unsafe { (*id).route.addr })
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        let route = self.route();
        // SAFETY: the union is full-sized storage that starts with its family.
        let address =
            unsafe { SockaddrStorage::from_raw((&raw const route.__bindgen_anon_1).cast(), None) }?;
        to_std(&address).map(|address| scoped_like(address, address))
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        let route = self.route();
        // SAFETY: the union is full-sized storage that starts with its family.
        let address =
            unsafe { SockaddrStorage::from_raw((&raw const route.__bindgen_anon_2).cast(), None) }?;
        Some(scoped_like(to_std(&address)?, self.local_address()?))
    }

    pub fn gid(&self) -> Ipv6Addr {
        // SAFETY: both unions have no invalid values.
        unsafe { self.route().addr.ibaddr.sgid.raw }.into()
    }

    /// Moves the id, with its pending events, to another channel.
    pub fn migrate(&self, to: &Arc<EventChannel>) -> Result<()> {
        let mut channel = self.channel_slot();
        let ids = channel.lock_ids();
        // SAFETY: both are alive, and no event of this id is unacknowledged.
        let status = unsafe { (self.cm.rdma_migrate_id)(self.raw(), to.raw.as_ptr()) };
        check_status(status, "migrate an rdma_cm id")?;
        drop(ids);
        *channel = to.clone();
        Ok(())
    }

    pub(super) fn qp_type(&self) -> QpType {
        // SAFETY: the id is alive.
        match self.locked(|id| unsafe { (*id).qp_type }) {
            sys::IBV_QPT_UD => QpType::Ud,
            sys::IBV_QPT_XRC_SEND | sys::IBV_QPT_XRC_RECV => QpType::Xrc,
            _ => QpType::Rc,
        }
    }

    /// # Safety
    /// Everything that the attributes point to outlives the QP.
    pub(super) unsafe fn create_qp(
        &self,
        attributes: &mut sys::ibv_qp_init_attr_ex,
    ) -> io::Result<NonNull<sys::ibv_qp>> {
        // SAFETY: the id is alive, and the caller vouches for the attributes.
        self.locked(|id| unsafe {
            errno_result((self.cm.rdma_create_qp_ex)(id, attributes))?;
            Ok(NonNull::new((*id).qp).expect("rdma_create_qp_ex sets the id's QP"))
        })
    }

    /// # Safety
    /// The id has a QP, which nothing uses any more.
    pub(super) unsafe fn destroy_qp(&self) {
        // SAFETY: the caller vouches for the QP.
        self.locked(|id| unsafe { (self.cm.rdma_destroy_qp)(id) });
    }

    fn set_option<T>(&self, name: u32, mut value: T, action: &str) -> Result<()> {
        let set = self.cm.rdma_set_option;
        let level = sys::RDMA_OPTION_ID as c_int;
        let status = self.locked(|id| {
            // SAFETY: the id is alive, and the length passed is the size of `value`.
            unsafe {
                set(
                    id,
                    level,
                    name as c_int,
                    (&raw mut value).cast(),
                    size_of::<T>(),
                )
            }
        });
        check_status(status, action)
    }

    /// Call this before resolving the route.
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID_TOS, tos, "set the type of service")
    }

    /// Call this before connecting or accepting.
    pub fn set_ack_timeout(&self, exponent: u8) -> Result<()> {
        self.set_option(
            sys::RDMA_OPTION_ID_ACK_TIMEOUT,
            exponent,
            "set the ACK timeout",
        )
    }

    /// Leaves IPv4 requests to a separate listener, whatever the host's default. Call this before
    /// binding to `::`.
    pub fn set_ipv6_only(&self) -> Result<()> {
        self.set_option::<c_int>(sys::RDMA_OPTION_ID_AFONLY, 1, "listen on IPv6 alone")
    }

    /// Creates an id that is bound to `local`, whose port others that are made like this can have too.
    pub fn sharing(
        channel: &Arc<EventChannel>,
        port_space: PortSpace,
        local: SocketAddr,
    ) -> Result<Self> {
        let id = Self::new(channel, port_space)?;
        id.set_option::<c_int>(sys::RDMA_OPTION_ID_REUSEADDR, 1, "share a source port")?;
        id.bind(local)
            .map_err(|error| rdma_failure(format_args!("bind {local}"), &error))?;
        Ok(id)
    }

    /// Binds an id to the device that has this address, only to receive its device-removal event.
    pub fn watching(channel: &Arc<EventChannel>, mut address: SocketAddr) -> Option<Self> {
        address.set_port(0);
        let watcher = Self::new(channel, PortSpace::Tcp).ok()?;
        watcher.bind(address).ok()?;
        Some(watcher)
    }

    /// A key that is the same for all ids on one device.
    pub fn device_key(&self) -> usize {
        self.context().addr()
    }

    pub(super) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let (mut address, _) = to_c(address);
        self.locked(|id| {
            // SAFETY: the address outlives the call.
            errno_result(unsafe { (self.cm.rdma_bind_addr)(id, (&raw mut address).cast()) })
        })
    }

    /// Binds and listens. Port 0 takes any free port.
    pub fn listen_on(&self, address: SocketAddr) -> Result<()> {
        let not_rdma = || {
            no_rdma_address(format!(
                "{} is not on an RDMA interface of this host",
                address.ip()
            ))
        };
        let mut any_port = address;
        any_port.set_port(0);
        let explain = |error: io::Error| {
            // A clash with a wildcard listener can also be reported as an address that is not available.
            let is_bindable = || {
                Self::new(&self.channel(), PortSpace::Tcp)
                    .is_ok_and(|other| other.bind(any_port).is_ok())
            };
            match error.raw_os_error() {
                Some(libc::EADDRNOTAVAIL) if is_tentative(any_port) => Error::failed(format!(
                    "{} has not passed IPv6's duplicate address detection",
                    address.ip()
                ))
                .help(
                    "try again in a few seconds; `ip address` shows it as tentative or dadfailed",
                ),
                Some(libc::EADDRNOTAVAIL | libc::ENODEV | libc::ENOENT) if !is_bindable() => {
                    not_rdma()
                }
                Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL) => {
                    Error::failed(format!("port {} is in use", address.port())).help(
                        "choose another with --port, or stop its owner: \
                         `rdma resource show cm_id` names it",
                    )
                }
                Some(libc::EACCES) => rdma_failure(format_args!("listen on {address}"), &error)
                    .help("ports below 1024 are for root: choose another with --port"),
                _ => rdma_failure(format_args!("listen on {address}"), &error),
            }
        };
        self.bind(address).map_err(explain)?;
        if !address.ip().is_unspecified() && self.context().is_null() {
            return Err(not_rdma());
        }
        self.start_listening().map_err(explain)
    }

    /// Listens on an id that is already bound.
    pub fn listen(&self) -> Result<()> {
        self.start_listening()
            .map_err(|error| rdma_failure("listen", &error))
    }

    fn start_listening(&self) -> io::Result<()> {
        const BACKLOG: c_int = 1024;
        // SAFETY: the id is alive.
        self.locked(|id| errno_result(unsafe { (self.cm.rdma_listen)(id, BACKLOG) }))
    }

    pub fn resolve_address(
        &self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let mut from = from.map(to_c);
        let (mut to, _) = to_c(to);
        let from = from
            .as_mut()
            .map_or(ptr::null_mut(), |(from, _)| (&raw mut *from).cast());
        let resolve = self.cm.rdma_resolve_addr;
        self.locked(|id| {
            // SAFETY: the addresses outlive the call.
            errno_result(unsafe {
                resolve(id, from, (&raw mut to).cast(), timeout.as_millis() as c_int)
            })
        })
    }

    pub fn resolve_route(&self, timeout: Duration) -> io::Result<()> {
        let resolve = |id| {
            // SAFETY: the id is alive.
            errno_result(unsafe { (self.cm.rdma_resolve_route)(id, timeout.as_millis() as c_int) })
        };
        limit_wait_for_ibacm(timeout, || self.locked(resolve))
    }

    /// Sends the request for `qp`, which is this id's. If the request fails within the call, as it can on Soft-iWARP, the
    /// event that other devices would give is returned.
    pub fn connect(
        &self,
        qp: &Qp,
        params: ConnectParams,
        timeout: Duration,
    ) -> Result<Option<CmEvent>> {
        let _alarm = limit_blocking_connect(qp.pd.device(), timeout)?;
        // SAFETY: the private data outlives the call, which copies it.
        let connecting = self
            .locked(|id| errno_result(unsafe { (self.cm.rdma_connect)(id, &mut params.to_c()) }));
        let Err(error) = connecting else {
            return Ok(None);
        };
        let (kind, errno) = match error.raw_os_error() {
            Some(errno @ (libc::ECONNREFUSED | libc::ECONNRESET)) => (CmEventKind::Rejected, errno),
            Some(errno @ (libc::ETIMEDOUT | libc::EHOSTUNREACH)) => {
                (CmEventKind::Unreachable, errno)
            }
            Some(libc::EINTR) => (CmEventKind::Unreachable, libc::ETIMEDOUT),
            _ => return Err(rdma_failure("connect", &error)),
        };
        Ok(Some(CmEvent {
            id: self.key(),
            kind,
            status: -errno,
            private_data: Vec::new(),
        }))
    }

    pub fn accept(&self, params: ConnectParams) -> Result<()> {
        self.locked(|id| {
            check_status(
                // SAFETY: the private data outlives the call, which copies it.
                unsafe { (self.cm.rdma_accept)(id, &mut params.to_c()) },
                "accept a connection",
            )
        })
    }

    /// A failure is ignored: dropping the id rejects the request too, only without the reason.
    pub fn reject(&self, private_data: &[u8]) {
        let params = ConnectParams {
            private_data,
            ..Default::default()
        }
        .to_c();
        self.locked(|id| {
            // SAFETY: the private data outlives the call, which copies it.
            unsafe { (self.cm.rdma_reject)(id, params.private_data, params.private_data_len) }
        });
    }

    /// A failure is ignored: it means that the id is not connected.
    pub fn disconnect(&self) {
        if self.qp_type() != QpType::Ud {
            // SAFETY: the id is alive.
            self.locked(|id| unsafe { (self.cm.rdma_disconnect)(id) });
        }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: a QP holds an `Arc` of its id, so the QP is already destroyed. Events are
        // acknowledged when they are read.
        unsafe { (self.cm.rdma_destroy_id)(self.raw()) };
    }
}
