//! Address handles.

use std::ffi::c_int;

use super::memory::Pd;
use crate::errno::{Result, or_null, require};
use crate::fabric::address::Gid;
use crate::handle::Handle;
use crate::nic;
use crate::profile::Network;
use crate::settings::SETTINGS;
use crate::sys::*;

pub type Ah = Handle<AddressHandle>;

#[repr(C)]
pub struct AddressHandle {
    raw: ibv_ah,
    pd: Pd,
    pub gid: Gid,
}

fn create(call: &str, pd: Pd, gid: Gid, port: u8, global: bool) -> Result<Ah> {
    nic::set_up(call, |nic| {
        require(!SETTINGS.profile.is_iwarp(), libc::EOPNOTSUPP)?;
        require(
            port == 1 && (global || SETTINGS.profile.network == Network::InfiniBand),
            libc::EINVAL,
        )?;
        // Connect to the peer now, so that the first datagram need not wait. If there is no peer, datagrams are lost.
        let _ = nic.fabric.peer(&nic.host, gid.node);
        nic.live_objects.add("AH");
        pd.users.update(|n| n + 1);
        Ok(Ah::new(AddressHandle {
            raw: ibv_ah {
                context: pd.raw.context,
                pd: pd.as_c(),
                handle: 0,
            },
            pd,
            gid,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Pd, attr: &ibv_ah_attr) -> Option<Ah> {
    or_null(create(
        "ibv_create_ah",
        pd,
        Gid::from_ah_attr(attr),
        attr.port_num,
        attr.is_global != 0,
    ))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Pd,
    wc: &ibv_wc,
    grh: *const ibv_grh,
    port: u8,
) -> Option<Ah> {
    let global = wc.wc_flags & IBV_WC_GRH != 0;
    let gid = if global {
        // SAFETY: the flag says that the buffer starts with a GRH, though it may lie at any address.
        Gid::from_c(&unsafe { grh.read_unaligned() }.sgid)
    } else {
        Gid {
            node: wc.slid,
            ip_bits: 0,
        }
    };
    or_null(create("ibv_create_ah_from_wc", pd, gid, port, global))
}

/// # Safety
/// `ah` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: Ah) -> c_int {
    nic::with(|nic| {
        nic.live_objects.remove("AH");
        ah.pd.users.update(|n| n - 1);
        // SAFETY: the caller does not use the object again.
        unsafe { ah.free() };
    });
    0
}
