//! rdma-core's C interface: bindgen's output, the inline verbs, and loading the libraries.
#![allow(unsafe_code)]

pub mod gpu;
pub mod inline;

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub use self::generated::*;
use crate::error::{Error, Result};

#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    nonstandard_style,
    unnecessary_transmutes
)]
mod generated {
    use libc::{
        pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage,
        socklen_t, timespec,
    };

    #[cfg(not(feature = "bindgen"))]
    include!("generated/types.rs");
    #[cfg(not(feature = "bindgen"))]
    include!("generated/functions.rs");
    #[cfg(feature = "bindgen")]
    include!(concat!(env!("OUT_DIR"), "/types.rs"));
    #[cfg(feature = "bindgen")]
    include!(concat!(env!("OUT_DIR"), "/functions.rs"));
}

/// The libraries' functions. They are loaded on first use, so commands that need no RDMA run without them.
pub fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
    FUNCTIONS.get_or_init(load).as_ref().map_err(Error::clone)
}

pub type RegMrIova2 =
    unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;

/// `ibv_reg_mr_iova2`, which libibverbs has had since v28. Optional access flags must go through it: it drops them for a
/// kernel that has none, which `ibv_reg_mr` did not at first.
pub fn reg_mr_iova2() -> Option<RegMrIova2> {
    static FUNCTION: OnceLock<Option<RegMrIova2>> = OnceLock::new();
    // SAFETY: the signature is that of verbs.h.
    *FUNCTION.get_or_init(|| unsafe { optional_function(c"ibv_reg_mr_iova2") })
}

pub type RegDmabufMr =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

/// `ibv_reg_dmabuf_mr`, which libibverbs has had since v34.
pub fn reg_dmabuf_mr() -> Option<RegDmabufMr> {
    static FUNCTION: OnceLock<Option<RegDmabufMr>> = OnceLock::new();
    // SAFETY: the signature is that of verbs.h.
    *FUNCTION.get_or_init(|| unsafe { optional_function(c"ibv_reg_dmabuf_mr") })
}

pub type QueryGidTable =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;

/// What `ibv_query_gid_table` calls, since v32.
pub fn query_gid_table() -> Option<QueryGidTable> {
    // SAFETY: the signature is that of verbs.h.
    unsafe { optional_function(c"_ibv_query_gid_table") }
}

pub type QpToQpEx = unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex;

/// `ibv_qp_to_qp_ex`, which came with `ibv_wr_*` in v24.
pub fn qp_to_qp_ex() -> Option<QpToQpEx> {
    static FUNCTION: OnceLock<Option<QpToQpEx>> = OnceLock::new();
    // SAFETY: the signature is that of verbs.h.
    *FUNCTION.get_or_init(|| unsafe { optional_function(c"ibv_qp_to_qp_ex") })
}

/// The two functions of mlx5dv.h that the direct data path needs.
pub struct Mlx5dv {
    pub is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    pub init_obj: unsafe extern "C" fn(*mut mlx5dv_obj, u64) -> c_int,
}

/// `None` if libmlx5 is not installed.
pub fn mlx5dv() -> Option<&'static Mlx5dv> {
    static FUNCTIONS: OnceLock<Option<Mlx5dv>> = OnceLock::new();
    // SAFETY: the library's initialiser has no preconditions, it is never unloaded, and the signatures are its header's.
    let load = || unsafe {
        let library = ManuallyDrop::new(Library::open(Some("libmlx5.so.1"), RTLD_NOW).ok()?);
        Some(Mlx5dv {
            is_supported: *library.get(b"mlx5dv_is_supported\0").ok()?,
            init_obj: *library.get(b"mlx5dv_init_obj\0").ok()?,
        })
    };
    FUNCTIONS.get_or_init(load).as_ref()
}

/// A function that older releases of rdma-core lack.
///
/// # Safety
/// `F` is a pointer to a function of that name's signature.
unsafe fn optional_function<F: Copy>(name: &CStr) -> Option<F> {
    functions().ok()?;
    // SAFETY: the caller vouches for the signature, and the libraries are never unloaded.
    let symbol = unsafe { Library::this().get::<F>(name.to_bytes_with_nul()) };
    symbol.ok().map(|function| *function)
}

fn load() -> Result<Functions> {
    let mut open_error = None;
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        // SAFETY: these libraries' initialisers have no preconditions, and they are never unloaded.
        match unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => std::mem::forget(library),
            Err(error) => open_error = open_error.or(Some(error)),
        }
    }
    // Looking in the whole process honours LD_PRELOAD and picks each symbol's default version.
    // SAFETY: the signatures come from the libraries' own headers.
    unsafe { Functions::from_library(Library::this()) }.map_err(|missing| {
        let cause = open_error.unwrap_or(missing);
        Error::failed(format!("cannot load rdma-core: {cause}")).help(
            "install it: `apt install libibverbs1 librdmacm1 ibverbs-providers` \
             or `dnf install libibverbs librdmacm`",
        )
    })
}
