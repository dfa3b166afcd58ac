//! The device, its contexts and its queries.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::sync::LazyLock;

use super::{async_events, cq, domain, poll, post, qp, srq, tag_list};
use crate::clock::{self, CLOCK};
use crate::errno::{or_code, or_null};
use crate::handle::{Handle, entry};
use crate::nic::{self, Nic};
use crate::profile::*;
use crate::settings::SETTINGS;
use crate::shared::directory::SLOTS;
use crate::sys::*;

static DEVICE: LazyLock<ibv_device> = LazyLock::new(|| {
    let profile = &SETTINGS.profile;
    let (node_type, transport_type) = if profile.is_iwarp() {
        (IBV_NODE_RNIC, IBV_TRANSPORT_IWARP)
    } else {
        (IBV_NODE_CA, IBV_TRANSPORT_IB)
    };
    let name = text(&format!("emulated_{}", profile.name.replace('-', "_")));
    let nowhere = text("/nonexistent/emulated-nic");
    ibv_device {
        node_type,
        transport_type,
        name,
        dev_name: name,
        dev_path: nowhere,
        ibdev_path: SETTINGS.sysfs_folder.as_deref().map_or(nowhere, text),
        ..Default::default()
    }
});

fn text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |byte| *byte as c_char))
}

pub type Context = Handle<verbs_context>;

impl Context {
    /// The `ibv_context` that the program holds, which is the last field of the `verbs_context`.
    pub fn tail(self) -> *mut ibv_context {
        self.as_c::<ibv_context>()
            .wrapping_byte_add(offset_of!(verbs_context, context))
    }
}

pub fn new_context(nic: &mut Nic) -> Context {
    let profile = &SETTINGS.profile;
    let mut extended = verbs_context {
        sz: size_of::<verbs_context>(),
        ..Default::default()
    };
    extended.query_device_ex = entry!(query_device_ex);
    extended.create_qp_ex = entry!(qp::create_qp_ex);
    if profile.wc_flags.is_some() {
        extended.create_cq_ex = entry!(cq::create_cq_ex);
    }
    if profile.clock_query {
        extended.query_rt_values = entry!(query_rt_values);
    }
    if profile.xrc {
        extended.open_xrcd = entry!(domain::open_xrcd);
        extended.close_xrcd = entry!(domain::close_xrcd);
        extended.create_srq_ex = entry!(srq::create_srq_ex);
        extended.get_srq_num = entry!(srq::get_srq_num);
    }
    if profile.thread_domains {
        extended.alloc_td = entry!(domain::alloc_td);
        extended.dealloc_td = entry!(domain::dealloc_td);
        extended.alloc_parent_domain = entry!(domain::alloc_parent_domain);
    }
    if profile.tag_matching {
        extended.post_srq_ops = entry!(tag_list::post_srq_ops);
    }

    let context = &mut extended.context;
    context.device = std::ptr::from_ref(&*DEVICE).cast_mut();
    context.cmd_fd = -1;
    // A process that has no descriptor left gets no events.
    context.async_fd = async_events::open(nic).unwrap_or(-1);
    context.num_comp_vectors = COMP_VECTORS as c_int;
    // This marks a context as the tail of a `verbs_context`.
    context.abi_compat = std::ptr::without_provenance_mut(usize::MAX);
    context.ops.poll_cq = entry!(poll::poll_cq);
    context.ops.req_notify_cq = entry!(cq::req_notify_cq);
    context.ops.post_srq_recv = entry!(post::post_srq_recv);
    context.ops.post_send = entry!(post::post_send);
    context.ops.post_recv = entry!(post::post_recv);
    Handle::new(extended)
}

/// A list that ends in a null pointer, as both libraries return them.
pub type List<T> = Box<[*mut T; 2]>;

pub fn list<T>(nic: &mut Nic, only: *mut T, count: Option<&mut c_int>) -> List<T> {
    nic.live_objects.add("device list");
    if let Some(count) = count {
        *count = 1;
    }
    Box::new([only, std::ptr::null_mut()])
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> Option<List<ibv_device>> {
    or_null(nic::set_up("ibv_get_device_list", |nic| {
        Ok(list(nic, std::ptr::from_ref(&*DEVICE).cast_mut(), count))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: Option<List<ibv_device>>) {
    if list.is_some() {
        nic::with(|nic| nic.live_objects.remove("device list"));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: &ibv_device) -> u64 {
    nic::with(|nic| guid(nic))
}

fn guid(nic: &Nic) -> u64 {
    nic.port.guid().to_be()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(_: &ibv_device) -> *mut ibv_context {
    let opened = nic::set_up("ibv_open_device", |nic| {
        nic.live_objects.add("context");
        Ok(new_context(nic).tail())
    });
    or_null(opened).unwrap_or_default()
}

/// # Safety
/// `context` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    nic::with(|nic| {
        if nic.cm.context.is_some_and(|own| own.tail() == context) {
            crate::report::abort("ibv_close_device on rdma_cm's own context");
        }
        // SAFETY: the program passes a context that is open.
        async_events::close(nic, unsafe { (*context).async_fd });
        nic.live_objects.remove("context");
    });
    // SAFETY: it is the tail of what `ibv_open_device` made, and the caller does not use it again.
    unsafe {
        if let Some(whole) = Context::from_c(context.byte_sub(offset_of!(verbs_context, context))) {
            whole.free();
        }
    }
    0
}

fn attributes(nic: &Nic) -> ibv_device_attr_ex {
    let profile = &SETTINGS.profile;
    let many = SLOTS as c_int;
    let reads = MAX_RD_ATOMIC.into();
    let sge = MAX_SGE as c_int;
    let srq = |limit| if profile.srq { limit } else { 0 };
    let device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | if profile.xrc { IBV_DEVICE_XRC } else { 0 };
    let orig_attr = ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        vendor_id: profile.vendor_id,
        node_guid: guid(nic),
        sys_image_guid: guid(nic),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        max_qp: many,
        max_qp_wr: MAX_WR as c_int,
        device_cap_flags,
        max_sge: profile.max_send_sge() as c_int,
        max_sge_rd: sge,
        max_cq: many,
        max_cqe: MAX_CQE as c_int,
        max_mr: many,
        max_pd: many,
        max_qp_rd_atom: reads,
        max_res_rd_atom: many * reads,
        max_qp_init_rd_atom: reads,
        atomic_cap: if profile.atomics {
            IBV_ATOMIC_HCA
        } else {
            IBV_ATOMIC_NONE
        },
        max_ah: if profile.is_iwarp() { 0 } else { many },
        max_srq: srq(many),
        max_srq_wr: srq(MAX_WR as c_int),
        max_srq_sge: srq(sge),
        max_pkeys: SETTINGS.pkeys.len() as u16,
        phys_port_cnt: 1,
        ..Default::default()
    };
    // `IBV_TM_CAP_RC` advertises rendezvous, which is not emulated, so it is set only on request.
    let tm_caps = ibv_tm_caps {
        max_rndv_hdr_size: 0,
        max_num_tags: MAX_TAGS,
        flags: if SETTINGS.advertise_tm_cap_rc {
            IBV_TM_CAP_RC
        } else {
            0
        },
        max_ops: MAX_WR,
        max_sge: 1,
    };
    ibv_device_attr_ex {
        orig_attr,
        completion_timestamp_mask: CLOCK.mask,
        hca_core_clock: profile.clock_khz,
        device_cap_flags_ex: device_cap_flags.into(),
        tm_caps: if profile.tag_matching {
            tm_caps
        } else {
            ibv_tm_caps::default()
        },
        phys_port_cnt_ex: 1,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(_: *mut ibv_context, attr: &mut ibv_device_attr) -> c_int {
    or_code(
        nic::set_up("ibv_query_device", |nic| Ok(attributes(nic))).map(|all| *attr = all.orig_attr),
    )
}

extern "C" fn query_device_ex(
    _: *mut ibv_context,
    _input: *const u32,
    attr: *mut u8,
    len: usize,
) -> c_int {
    // SAFETY: the caller's struct has `len` bytes, and may be older or newer than this one.
    or_code(
        nic::set_up("ibv_query_device_ex", |nic| Ok(attributes(nic))).map(|all| unsafe {
            attr.write_bytes(0, len);
            attr.copy_from_nonoverlapping((&raw const all).cast(), len.min(size_of_val(&all)));
        }),
    )
}

extern "C" fn query_rt_values(_: *mut ibv_context, values: &mut ibv_values_ex) -> c_int {
    if values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
        return libc::EINVAL;
    }
    if values.comp_mask != 0 {
        values.raw_clock = libc::timespec {
            tv_sec: 0,
            tv_nsec: CLOCK.ticks(clock::now()) as _,
        };
    }
    0
}
