//! Binding, listening and resolving. The device has every loopback address and no other.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use super::event::{self, CmEvent};
use super::id::{Id, IdState};
use crate::errno::{Result, or_minus_one, require};
use crate::fabric::address::CmGid;
use crate::fabric::socket::Socket;
use crate::nic::{self, Nic};
use crate::sys::*;

const FIRST_EPHEMERAL_PORT: u64 = 32_768;
const EPHEMERAL_PORTS: u64 = 28_000;

pub fn from_c(address: *const sockaddr) -> Result<SocketAddr> {
    require(!address.is_null(), libc::EINVAL)?;
    // SAFETY: the family says which struct it is.
    unsafe {
        match c_int::from((*address).sa_family) {
            libc::AF_INET => {
                let address = address.cast::<sockaddr_in>().read_unaligned();
                Ok((
                    address.sin_addr.s_addr.to_ne_bytes(),
                    u16::from_be(address.sin_port),
                )
                    .into())
            }
            libc::AF_INET6 => {
                let address = address.cast::<sockaddr_in6>().read_unaligned();
                let ip = Ipv6Addr::from(address.sin6_addr.s6_addr);
                require(
                    !ip.is_unicast_link_local() || address.sin6_scope_id != 0,
                    libc::EINVAL,
                )?;
                Ok(SocketAddrV6::new(
                    ip,
                    u16::from_be(address.sin6_port),
                    0,
                    address.sin6_scope_id,
                )
                .into())
            }
            _ => Err(libc::EAFNOSUPPORT),
        }
    }
}

/// Converts an address to a `sockaddr_storage` and its length.
pub fn to_c(address: SocketAddr) -> (sockaddr_storage, u32) {
    let mut all = rdma_addr__bindgen_ty_1::default();
    let len = match address {
        SocketAddr::V4(address) => {
            all.src_sin.sin_family = libc::AF_INET as u16;
            all.src_sin.sin_port = address.port().to_be();
            all.src_sin.sin_addr.s_addr = address.ip().to_bits().to_be();
            size_of::<sockaddr_in>()
        }
        SocketAddr::V6(address) => {
            all.src_sin6.sin6_family = libc::AF_INET6 as u16;
            all.src_sin6.sin6_port = address.port().to_be();
            all.src_sin6.sin6_addr.s6_addr = address.ip().octets();
            all.src_sin6.sin6_scope_id = address.scope_id();
            size_of::<sockaddr_in6>()
        }
    };
    // SAFETY: the whole union was zeroed.
    (unsafe { all.src_storage }, len as u32)
}

pub fn port_name(ps: u32, ip: IpAddr, port: u16) -> String {
    format!("port/{ps:x}/{}/{port}", ip.to_canonical())
}

pub fn wildcard(ip: IpAddr) -> IpAddr {
    if ip.to_canonical().is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    }
}

fn localhost(ip: IpAddr) -> IpAddr {
    if ip.to_canonical().is_ipv4() {
        Ipv4Addr::LOCALHOST.into()
    } else {
        Ipv6Addr::LOCALHOST.into()
    }
}

fn is_on_device(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

impl Id {
    /// Sets the id's source address. Any address but a wildcard also binds the id to the device.
    pub fn set_local(self, nic: &mut Nic, local: SocketAddr) {
        self.local.set(Some(local));
        self.raw.set_src_addr(to_c(local).0);
        if !local.ip().is_unspecified() {
            self.raw.set_verbs(super::context(nic));
            self.raw.set_port_num(1);
            self.raw.set_pd(super::domains(nic).0.as_c());
            self.raw
                .set_sgid(CmGid::new(nic.fabric.node, local.ip()).to_c());
            self.raw.set_pkey(0xffff);
        }
    }

    pub fn set_remote(self, remote: SocketAddr) {
        self.remote.set(Some(remote));
        self.raw.set_dst_addr(to_c(remote).0);
    }

    /// The `attempt`th choice of a port for an id that has named none.
    fn ephemeral_port(self, nic: &Nic, attempt: u64) -> u16 {
        (FIRST_EPHEMERAL_PORT
            + (u64::from(nic.fabric.node) * 61 + self.serial + attempt) % EPHEMERAL_PORTS)
            as u16
    }
}

fn claim(id: Id, ip: IpAddr, port: u16) -> Result<Vec<Socket>> {
    let both_families = ip == Ipv6Addr::UNSPECIFIED && !id.af_only.get();
    let addresses = [
        Some(ip),
        both_families.then_some(Ipv4Addr::UNSPECIFIED.into()),
    ];
    let claim_one = |ip: IpAddr| {
        let rival = if ip.is_unspecified() {
            localhost(ip)
        } else {
            wildcard(ip)
        };
        drop(Socket::claim(&port_name(id.raw.ps(), rival, port))?);
        Socket::claim(&port_name(id.raw.ps(), ip, port))
    };
    addresses.into_iter().flatten().map(claim_one).collect()
}

fn bind(nic: &mut Nic, id: Id, mut address: SocketAddr) -> Result {
    require(id.state.get() == IdState::Idle, libc::EINVAL)?;
    require(
        address.ip().is_unspecified() || is_on_device(address.ip()),
        libc::ENODEV,
    )?;
    let any_port = address.port() == 0;
    let mut attempt = 0;
    *id.ports.borrow_mut() = loop {
        if any_port {
            address.set_port(id.ephemeral_port(nic, attempt));
        }
        match claim(id, address.ip(), address.port()) {
            Err(libc::EADDRINUSE) if any_port && attempt < EPHEMERAL_PORTS => attempt += 1,
            claimed => break claimed?,
        }
    };
    id.set_local(nic, address);
    id.state.set(IdState::Bound);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_bind_addr(id: Id, address: *const sockaddr) -> c_int {
    or_minus_one(nic::set_up("rdma_bind_addr", |nic| {
        bind(nic, id, from_c(address)?)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Id, _backlog: c_int) -> c_int {
    or_minus_one(nic::set_up("rdma_listen", |nic| {
        if id.state.get() == IdState::Idle {
            bind(nic, id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        require(id.state.get() == IdState::Bound, libc::EINVAL)?;
        if id.af_only.get() {
            id.ports.borrow_mut().truncate(1);
        }
        for port in id.ports.borrow().iter() {
            nic.fabric.listen(port)?;
        }
        id.state.set(IdState::Listening);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_resolve_addr(
    id: Id,
    source: *const sockaddr,
    destination: *const sockaddr,
    _ms: c_int,
) -> c_int {
    let started = nic::set_up("rdma_resolve_addr", |nic| {
        require(
            matches!(id.state.get(), IdState::Idle | IdState::Bound),
            libc::EINVAL,
        )?;
        let mut remote = from_c(destination)?;
        if remote.ip().is_unspecified() {
            remote.set_ip(localhost(remote.ip()));
        }
        let mut local = id
            .local
            .get()
            .or(from_c(source).ok())
            .unwrap_or((wildcard(remote.ip()), 0).into());
        require(
            local.ip().is_unspecified() || is_on_device(local.ip()),
            libc::ENODEV,
        )?;
        if !is_on_device(remote.ip()) {
            CmEvent::new(id, RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV).raise();
            return Ok(());
        }
        if local.ip().is_unspecified() {
            local.set_ip(remote.ip());
        }
        require(local.is_ipv4() == remote.is_ipv4(), libc::EINVAL)?;
        if local.port() == 0 {
            local.set_port(id.ephemeral_port(nic, 0));
        }
        // Release the port: nothing connects to an active id, and its socket would cost a descriptor for each
        // connection.
        id.ports.borrow_mut().clear();
        id.set_local(nic, local);
        id.set_remote(remote);
        id.state.set(IdState::AddressResolved);
        CmEvent::new(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0).raise();
        Ok(())
    });
    or_minus_one(started.and_then(|()| event::finish(id)))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_resolve_route(id: Id, _ms: c_int) -> c_int {
    let started = nic::set_up("rdma_resolve_route", |_| {
        require(id.state.get() == IdState::AddressResolved, libc::EINVAL)?;
        id.set_path(super::path::resolve(id));
        id.state.set(IdState::RouteResolved);
        CmEvent::new(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0).raise();
        Ok(())
    });
    or_minus_one(started.and_then(|()| event::finish(id)))
}
