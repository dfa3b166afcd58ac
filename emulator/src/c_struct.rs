//! The C structs that the program reads, and may write, while the emulator holds them.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;

use libc::{sockaddr, sockaddr_storage};

use crate::sys::*;

/// A C struct that changes after the program has been given its address.
///
/// Its fields are copied in and out one at a time, and no reference into a shared struct is ever made. So a write
/// cannot invalidate a reference, and one thread may read a field while another writes a different one.
#[repr(transparent)]
pub struct CStruct<T>(UnsafeCell<T>);

impl<T> CStruct<T> {
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The whole struct, which can be changed freely until it is shared.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.get()
    }
}

/// Defines a getter for each field under `get`, and a setter for each field or nested field under `set`.
macro_rules! accessors {
    ($struct:ty {
        get { $($field:ident: $field_type:ty,)* }
        set { $($setter:ident($($path:ident).+): $value_type:ty,)* }
    }) => {
        impl CStruct<$struct> {
            $(#[inline(always)]
            pub fn $field(&self) -> $field_type {
                // SAFETY: `CStruct` is not `Sync` and lends no references, so this is like `Cell::get`.
                unsafe { (*self.as_ptr()).$field }
            })*
            $(#[inline(always)]
            pub fn $setter(&self, value: $value_type) {
                // SAFETY: `CStruct` is not `Sync` and lends no references, so this is like `Cell::set`.
                unsafe { (*self.as_ptr())$(.$path)+ = value }
            })*
        }
    };
}

accessors!(ibv_comp_channel {
    get {
        fd: c_int,
        refcnt: c_int,
    }
    set {
        set_refcnt(refcnt): c_int,
    }
});

accessors!(ibv_cq_ex {
    get {
        context: *mut ibv_context,
        cq_context: *mut c_void,
        cqe: c_int,
    }
    set {
        set_wr_id(wr_id): u64,
        set_status(status): ibv_wc_status,
    }
});

accessors!(ibv_qp {
    get {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        qp_num: u32,
        qp_type: ibv_qp_type,
        state: ibv_qp_state,
    }
    set {
        set_state(state): ibv_qp_state,
    }
});

accessors!(ibv_qp_ex {
    get {
        wr_id: u64,
        wr_flags: u32,
    }
    set {}
});

impl Deref for CStruct<ibv_qp_ex> {
    type Target = CStruct<ibv_qp>;

    fn deref(&self) -> &CStruct<ibv_qp> {
        // SAFETY: an `ibv_qp_ex` starts with an `ibv_qp`, and `CStruct` is transparent.
        unsafe { &*self.as_ptr().cast() }
    }
}

accessors!(rdma_cm_id {
    get {
        verbs: *mut ibv_context,
        context: *mut c_void,
        qp: *mut ibv_qp,
        ps: rdma_port_space,
        event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel,
        send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        pd: *mut ibv_pd,
        qp_type: ibv_qp_type,
    }
    set {
        set_verbs(verbs): *mut ibv_context,
        set_channel(channel): *mut rdma_event_channel,
        set_qp(qp): *mut ibv_qp,
        set_port_num(port_num): u8,
        set_event(event): *mut rdma_cm_event,
        set_send_cq_channel(send_cq_channel): *mut ibv_comp_channel,
        set_send_cq(send_cq): *mut ibv_cq,
        set_recv_cq_channel(recv_cq_channel): *mut ibv_comp_channel,
        set_recv_cq(recv_cq): *mut ibv_cq,
        set_srq(srq): *mut ibv_srq,
        set_pd(pd): *mut ibv_pd,
        set_src_addr(route.addr.__bindgen_anon_1.src_storage): sockaddr_storage,
        set_dst_addr(route.addr.__bindgen_anon_2.dst_storage): sockaddr_storage,
        set_sgid(route.addr.addr.ibaddr.sgid): ibv_gid,
        set_dgid(route.addr.addr.ibaddr.dgid): ibv_gid,
        set_pkey(route.addr.addr.ibaddr.pkey): u16,
    }
});

accessors!(rdma_cm_event {
    get {
        event: rdma_cm_event_type,
        status: c_int,
    }
    set {
        set_private_data(param.conn.private_data): *const c_void,
        set_private_data_len(param.conn.private_data_len): u8,
    }
});

accessors!(rdma_addrinfo {
    get {}
    set {
        set_ai_src_addr(ai_src_addr): *mut sockaddr,
        set_ai_src_len(ai_src_len): u32,
        set_ai_dst_addr(ai_dst_addr): *mut sockaddr,
        set_ai_dst_len(ai_dst_len): u32,
    }
});
