//! The synchronous helpers: `rdma_getaddrinfo`, `rdma_create_ep` and `rdma_get_request`.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;

use super::address::{self, rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use super::event::{self, CmChannel, rdma_ack_cm_event};
use super::id::{self, Id, IdState, default_qp_type, rdma_destroy_id};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use crate::c_struct::CStruct;
use crate::errno::{Result, checked, or_minus_one, require};
use crate::handle::Handle;
use crate::nic;
use crate::settings::SETTINGS;
use crate::sys::*;

#[repr(C)]
struct AddressInfo {
    raw: CStruct<rdma_addrinfo>,
    source: CStruct<libc::sockaddr_storage>,
    destination: CStruct<libc::sockaddr_storage>,
    /// Stands for ibacm's `ibv_path_data`, which is left empty.
    route: CStruct<[u64; 9]>,
}

/// Resolves a host and service. The error is one of `getaddrinfo`'s codes, not an errno.
fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<SocketAddr> {
    let flag = |given, flag| {
        if hints.ai_flags as u32 & given == 0 {
            0
        } else {
            flag
        }
    };
    // SAFETY: zeros are empty hints, the strings are the program's, and the list is freed only after it is read.
    unsafe {
        let mut wanted: libc::addrinfo = std::mem::zeroed();
        let mut found = std::ptr::null_mut();
        wanted.ai_flags =
            flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
        wanted.ai_family = hints.ai_family;
        wanted.ai_socktype = libc::SOCK_STREAM;
        let code = libc::getaddrinfo(node, service, &wanted, &mut found);
        require(code == 0, code)?;
        let address = address::from_c((*found).ai_addr);
        libc::freeaddrinfo(found);
        address.map_err(|_| libc::EAI_FAMILY)
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    into: &mut *mut rdma_addrinfo,
) -> c_int {
    if let Err(errno) = nic::set_up("rdma_getaddrinfo", |_| Ok(())) {
        return or_minus_one(Err(errno));
    }
    let hints = hints.copied().unwrap_or_default();
    let hinted = |address, len| {
        if len == 0 {
            None
        } else {
            address::from_c(address).ok()
        }
    };
    let mut source = hinted(hints.ai_src_addr, hints.ai_src_len);
    let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len);
    if !node.is_null() || !service.is_null() {
        match look_up(node, service, &hints) {
            Ok(found) if hints.ai_flags as u32 & RAI_PASSIVE != 0 => source = Some(found),
            Ok(found) => destination = Some(found),
            Err(code) => return code,
        }
    }
    let Some(main) = destination.or(source) else {
        return or_minus_one(Err(libc::EINVAL));
    };
    let ai_port_space = match hints.ai_port_space as u32 {
        0 if hints.ai_qp_type as u32 == IBV_QPT_UD => RDMA_PS_UDP,
        0 => RDMA_PS_TCP,
        given => given,
    };
    let raw = rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: if main.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        },
        ai_qp_type: if hints.ai_qp_type == 0 {
            default_qp_type(ai_port_space) as c_int
        } else {
            hints.ai_qp_type
        },
        ai_port_space: ai_port_space as c_int,
        ..Default::default()
    };
    let storage = |address: Option<SocketAddr>| address::to_c(address.unwrap_or(main));
    let info = Handle::new(AddressInfo {
        raw: CStruct::new(raw),
        source: CStruct::new(storage(source).0),
        destination: CStruct::new(storage(destination).0),
        route: CStruct::new([0; 9]),
    });
    if source.is_some() {
        info.raw.set_ai_src_addr(info.source.as_ptr().cast());
        info.raw.set_ai_src_len(storage(source).1);
    }
    if destination.is_some() {
        info.raw.set_ai_dst_addr(info.destination.as_ptr().cast());
        info.raw.set_ai_dst_len(storage(destination).1);
        if SETTINGS.has_ibacm {
            // SAFETY: no reference into the struct exists, and the route lives as long as it does.
            unsafe {
                (*info.raw.as_ptr()).ai_route = info.route.as_ptr().cast();
                (*info.raw.as_ptr()).ai_route_len = size_of::<[u64; 9]>();
            }
        }
    }
    nic::with(|nic| nic.live_objects.add("address info"));
    *into = info.as_c();
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(info: Option<Box<AddressInfo>>) {
    if info.is_some() {
        nic::with(|nic| nic.live_objects.remove("address info"));
    }
}

/// The kernel refuses a length that is not exactly that of the address's family.
fn check_length(address: *const libc::sockaddr, length: u32) -> Result {
    if !SETTINGS.enforce_address_lengths || length == 0 {
        return Ok(());
    }
    let (_, exact) = address::to_c(address::from_c(address)?);
    require(length == exact, libc::EINVAL)
}

fn prepare(
    id: Id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> Result {
    check_length(info.ai_src_addr, info.ai_src_len)?;
    check_length(info.ai_dst_addr, info.ai_dst_len)?;
    let passive = info.ai_flags as u32 & RAI_PASSIVE != 0;
    if passive {
        checked(rdma_bind_addr(id, info.ai_src_addr))?;
    } else {
        checked(rdma_resolve_addr(
            id,
            info.ai_src_addr,
            info.ai_dst_addr,
            2000,
        ))?;
        checked(rdma_resolve_route(id, 2000))?;
    }
    if !pd.is_null() {
        id.raw.set_pd(pd);
    }
    if let Some(attr) = attr {
        attr.qp_type = id.raw.qp_type();
        if passive {
            id.qp_template.set(Some(*attr));
        } else {
            checked(rdma_create_qp(id, pd, attr))?;
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_ep(
    into: &mut *mut rdma_cm_id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    let ps = info.ai_port_space as u32;
    let qp_type = info.ai_qp_type as u32;
    let id = nic::set_up("rdma_create_ep", |nic| {
        id::create(nic, None, std::ptr::null_mut(), ps, qp_type)
    });
    or_minus_one(id.and_then(|id| {
        if let Err(errno) = prepare(id, info, pd, attr) {
            // SAFETY: the program has not been given the id.
            unsafe { rdma_destroy_ep(id) };
            return Err(errno);
        }
        *into = id.as_c();
        Ok(())
    }))
}

/// # Safety
/// `id` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: Id) {
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    // SAFETY: the caller gives up the id.
    unsafe { rdma_destroy_id(id) };
}

fn next_request(listener: Id) -> Result<Id> {
    require(
        listener.synchronous.get() && nic::with(|_| listener.state.get()) == IdState::Listening,
        libc::EINVAL,
    )?;
    event::acknowledge_kept(listener);
    let event = listener.channel.get().next_event()?;
    if event.raw.event() != RDMA_CM_EVENT_CONNECT_REQUEST {
        // SAFETY: the program has not been given the event.
        unsafe { rdma_ack_cm_event(Some(event)) };
        return Err(libc::EINVAL);
    }
    let id = event.id;
    id.raw.set_event(event.as_c());
    id.synchronous.set(true);
    let moved =
        nic::with(|nic| CmChannel::create(nic).map(|channel| id::move_to(nic, id, channel)));
    let prepared = moved.and_then(|()| match listener.qp_template.get() {
        Some(mut attr) => checked(rdma_create_qp(id, listener.raw.pd(), &mut attr)),
        None => Ok(0),
    });
    if let Err(errno) = prepared {
        // SAFETY: the program has not been given the id.
        unsafe { rdma_destroy_ep(id) };
        return Err(errno);
    }
    Ok(id)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_request(listener: Id, into: &mut *mut rdma_cm_id) -> c_int {
    or_minus_one(next_request(listener).map(|id| *into = id.as_c()))
}
