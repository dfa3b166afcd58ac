//! Address handles.

use std::ffi::c_int;

use super::domain::Pd;
use crate::errno::{Result, or_minus_one, or_null, require};
use crate::fabric::address::{AddressVector, CmGid, gid_to_c};
use crate::fabric::port::GidEntry;
use crate::handle::Handle;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::wire::grh::{self, GRH_BYTES};
use crate::{nic, report};

pub type Ah = Handle<AddressHandle>;

#[repr(C)]
pub struct AddressHandle {
    raw: ibv_ah,
    pd: Pd,
    pub av: AddressVector,
}

/// The fields that choose a path, for `EMULATED_NIC_CALLS`.
pub fn describe(attr: &ibv_ah_attr) -> String {
    format!(
        "sl={} grh={} sgid_index={} traffic_class={} flow_label={}",
        attr.sl,
        attr.is_global != 0,
        attr.grh.sgid_index,
        attr.grh.traffic_class,
        attr.grh.flow_label
    )
}

fn create(call: &str, pd: Pd, attr: &ibv_ah_attr) -> Result<Ah> {
    nic::set_up(call, |nic| {
        require(!SETTINGS.profile.is_iwarp(), libc::EOPNOTSUPP)?;
        let av = nic.resolve(attr)?;
        report::note_call(|| format!("create_ah {}", describe(attr)));
        nic.live_objects.add("AH");
        pd.users.update(|n| n + 1);
        Ok(Ah::new(AddressHandle {
            raw: ibv_ah {
                context: pd.raw.context,
                pd: pd.as_c(),
                handle: 0,
            },
            pd,
            av,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Pd, attr: &ibv_ah_attr) -> Option<Ah> {
    or_null(create("ibv_create_ah", pd, attr))
}

/// The address that answers a datagram. `header` is read only if the completion says that there is one.
fn reply_address(wc: &ibv_wc, header: *const [u8; GRH_BYTES], port_num: u8) -> Result<ibv_ah_attr> {
    let mut attr = ibv_ah_attr {
        dlid: wc.slid,
        sl: wc.sl,
        src_path_bits: wc.dlid_path_bits,
        port_num,
        ..Default::default()
    };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(attr);
    }
    // SAFETY: the flag says that the buffer starts with a GRH.
    let grh = grh::decode(unsafe { &*header }).ok_or(libc::EPROTONOSUPPORT)?;
    let is_v2 = |gid_type| gid_type == IBV_GID_TYPE_ROCE_V2;
    let received_it = |entry: &Option<GidEntry>| {
        entry.is_some_and(|entry| {
            entry.gid == grh.dgid && is_v2(entry.gid_type) == is_v2(grh.gid_type)
        })
    };
    let sgid_index = match CmGid::from_gid(grh.dgid) {
        Some(_) => 0,
        None => nic::with(|nic| nic.gid_table.iter().position(received_it)).ok_or(libc::ENOENT)?,
    };
    attr.is_global = 1;
    attr.grh = ibv_global_route {
        dgid: gid_to_c(grh.sgid),
        flow_label: grh.flow_label,
        sgid_index: sgid_index as u8,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
    };
    Ok(attr)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    _: *mut ibv_context,
    port: u8,
    wc: &ibv_wc,
    header: *const [u8; GRH_BYTES],
    into: &mut ibv_ah_attr,
) -> c_int {
    or_minus_one(reply_address(wc, header, port).map(|attr| *into = attr))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Pd,
    wc: &ibv_wc,
    header: *const [u8; GRH_BYTES],
    port: u8,
) -> Option<Ah> {
    or_null(
        reply_address(wc, header, port).and_then(|attr| create("ibv_create_ah_from_wc", pd, &attr)),
    )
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
