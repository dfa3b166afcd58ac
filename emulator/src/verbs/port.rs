//! The queries of the port, and of its GID and P_Key tables.

use std::ffi::c_int;
use std::mem::offset_of;

use crate::errno::{Result, or_code, or_minus_one, require};
use crate::fabric::address::gid_to_c;
use crate::nic;
use crate::profile::{MAX_MESSAGE, Network, Quirk};
use crate::settings::SETTINGS;
use crate::sys::*;

/// `IBV_QPF_GRH_REQUIRED`, which verbs.h defines in a way that bindgen skips.
const GRH_REQUIRED: u8 = 1;
const LOOPBACK_IFINDEX: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(_: *mut ibv_context, port: u8, attr: *mut u8) -> c_int {
    let profile = &SETTINGS.profile;
    let port = nic::set_up("ibv_query_port", |nic| {
        require(port == 1, libc::EINVAL)?;
        let is_roce = profile.network == Network::Roce;
        let (state, phys_state) = if nic.link_is_down() {
            (IBV_PORT_DOWN, 3)
        } else {
            (IBV_PORT_ACTIVE, 5)
        };
        Ok(ibv_port_attr {
            state,
            phys_state,
            max_mtu: IBV_MTU_4096,
            active_mtu: profile.mtu(),
            gid_tbl_len: nic.gid_table.len() as c_int,
            port_cap_flags: IBV_PORT_CM_SUP | if is_roce { IBV_PORT_IP_BASED_GIDS } else { 0 },
            max_msg_sz: if profile.has(Quirk::NoMaxMessage) {
                0
            } else {
                MAX_MESSAGE
            },
            pkey_tbl_len: SETTINGS.pkeys.len() as u16,
            lid: nic.port.lid(),
            max_vl_num: 1,
            // Four lanes of 25 Gb/s.
            active_width: 2,
            active_speed: 32,
            link_layer: if profile.network == Network::InfiniBand {
                IBV_LINK_LAYER_INFINIBAND
            } else {
                IBV_LINK_LAYER_ETHERNET
            } as u8,
            flags: if is_roce || SETTINGS.grh_required {
                GRH_REQUIRED
            } else {
                0
            },
            ..Default::default()
        })
    });
    // SAFETY: callers of this symbol have at least the older struct, which ends before `port_cap_flags2`.
    or_code(port.map(|port| unsafe {
        attr.copy_from_nonoverlapping(
            (&raw const port).cast(),
            offset_of!(ibv_port_attr, port_cap_flags2),
        );
    }))
}

/// An entry of the GID table, or `None` if it is empty.
fn gid_entry(port_num: u32, gid_index: u32) -> Result<Option<ibv_gid_entry>> {
    require(port_num == 1, libc::EINVAL)?;
    let entry = nic::with(|nic| nic.gid_table.get(gid_index as usize).copied());
    Ok(entry.ok_or(libc::EINVAL)?.map(|entry| ibv_gid_entry {
        gid: gid_to_c(entry.gid),
        gid_index,
        port_num,
        gid_type: entry.gid_type,
        ndev_ifindex: match SETTINGS.profile.network {
            Network::InfiniBand => 0,
            _ => LOOPBACK_IFINDEX,
        },
    }))
}

/// An empty entry reads as zeros.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    _: *mut ibv_context,
    port: u8,
    index: u32,
    into: &mut ibv_gid,
) -> c_int {
    or_minus_one(gid_entry(port.into(), index).map(|entry| *into = entry.unwrap_or_default().gid))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    _: *mut ibv_context,
    port: u32,
    index: u32,
    into: &mut ibv_gid_entry,
    flags: u32,
    entry_size: usize,
) -> c_int {
    let entry = require(
        flags == 0 && entry_size >= size_of::<ibv_gid_entry>(),
        libc::EINVAL,
    )
    .and_then(|()| gid_entry(port, index)?.ok_or(libc::ENODATA));
    or_code(entry.map(|entry| *into = entry))
}

/// Returns how many entries are not empty, or a negative errno.
#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_table(
    _: *mut ibv_context,
    into: *mut ibv_gid_entry,
    max_entries: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    let entries = Vec::from_iter((0..).map_while(|index| gid_entry(1, index).ok()).flatten());
    if flags != 0 || entry_size < size_of::<ibv_gid_entry>() || entries.len() > max_entries {
        return -libc::EINVAL as isize;
    }
    for (index, entry) in entries.iter().enumerate() {
        // SAFETY: the program says that it has room for `max_entries` entries of this size.
        unsafe { into.byte_add(index * entry_size).write(*entry) };
    }
    entries.len() as isize
}

/// Private to rdma-core, and called by `ibv_devinfo` and perftest. 1 is RoCE v2, and 0 anything else.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    _: *mut ibv_context,
    port: u8,
    index: u32,
    kind: &mut u32,
) -> c_int {
    let is_v2 = |entry: ibv_gid_entry| entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    or_minus_one(gid_entry(port.into(), index).map(|entry| *kind = entry.is_some_and(is_v2).into()))
}

/// The P_Key is in network byte order.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(_: *mut ibv_context, port: u8, index: u32, into: &mut u16) -> c_int {
    let pkey = SETTINGS.pkeys.get(index as usize).filter(|_| port == 1);
    or_minus_one(pkey.map(|pkey| *into = pkey.to_be()).ok_or(libc::ENOENT))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(_: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    match SETTINGS.pkeys.iter().position(|own| own.to_be() == pkey) {
        Some(index) if port == 1 => index as c_int,
        _ => or_minus_one(Err(libc::ENOENT)),
    }
}
