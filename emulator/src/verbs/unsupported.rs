//! Verbs that are not modelled. They fail as on a provider that lacks them, since the real library would crash on the
//! emulator's objects. None reads its arguments.

use std::ffi::{c_int, c_void};

use crate::errno::{or_code, or_minus_one, or_null};
use crate::sys::IBV_REREG_MR_ERR_CMD;

macro_rules! refuse {
    ($returned:ty = $refusal:expr; $($name:ident),*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name() -> $returned {
            $refusal
        })*
    };
}

refuse!(c_int = or_code(Err(libc::EOPNOTSUPP));
    ibv_attach_mcast, ibv_detach_mcast, ibv_modify_srq, ibv_query_ece, ibv_resize_cq, ibv_set_ece);
refuse!(c_int = or_minus_one(Err(libc::EOPNOTSUPP));
    rdma_establish, rdma_get_remote_ece, rdma_init_qp_attr, rdma_join_multicast, rdma_join_multicast_ex,
    rdma_leave_multicast, rdma_notify, rdma_set_local_ece);
refuse!(*mut c_void = or_null(Err(libc::EOPNOTSUPP)).unwrap_or_default();
    ibv_import_device, ibv_import_dm, ibv_import_mr, ibv_import_pd);
refuse!(c_int = { or_code(Err(libc::EOPNOTSUPP)); IBV_REREG_MR_ERR_CMD }; ibv_rereg_mr);
// A kernel that has no index for a device gives the same.
refuse!(c_int = -1; ibv_get_device_index);
