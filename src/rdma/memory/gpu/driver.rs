//! What cqtrace needs of a vendor's driver.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::OwnedFd;

use crate::error::{Error, Result};
use crate::plan::Memory;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuIdentity {
    pub name: Memory,
    pub model: String,
    /// As sysfs spells it, such as `0000:3b:00.0`.
    pub pci_address: String,
}

pub struct DmaBuf {
    pub fd: OwnedFd,
    /// Where the exported range starts in it.
    pub offset: u64,
}

/// One open GPU. Any thread may call it. Each call has taken effect in the GPU's memory when it returns.
///
/// The unsafe methods require a range inside an allocation of this GPU that has not been freed.
pub trait GpuDriver: Send + Sync {
    fn identity(&self) -> &GpuIdentity;

    /// Whether the GPU has no memory of its own, so that its buffers are pinned host memory.
    fn is_integrated(&self) -> bool;

    /// Returns the address of new memory, whose contents are arbitrary.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Makes a whole new allocation ready for RDMA, and zeroes it.
    unsafe fn initialise(&self, address: u64, bytes: usize) -> Result<()>;

    unsafe fn free(&self, address: u64);

    unsafe fn copy_in(&self, address: u64, bytes: &[u8]) -> Result<()>;

    unsafe fn copy_out(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    unsafe fn export(&self, address: u64, bytes: usize) -> Result<DmaBuf>;

    /// Why `ibv_reg_mr` might not know this GPU's addresses, as a remedy.
    fn peermem_remedy(&self) -> &'static str;
}

/// The string that `fill` writes to a buffer of the given length.
pub fn text_from(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int - 1)?;
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    Ok(text.to_string_lossy().into_owned())
}

/// A driver's name for a status, or the number if it has none.
///
/// # Safety
/// `name` is null or a C string.
pub unsafe fn status_text(name: *const c_char, status: c_int) -> String {
    if name.is_null() {
        return format!("error {status}");
    }
    // SAFETY: the caller vouches for the string.
    unsafe { CStr::from_ptr(name) }
        .to_string_lossy()
        .into_owned()
}

/// Refuses a GPU whose number is not below `count`. `variable` is the one that hides GPUs from this driver.
pub fn check_number(gpu: Memory, number: u16, count: u16, variable: &str) -> Result<()> {
    if number < count {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "there is no {gpu}: the driver sees {count} GPU{}",
        if count == 1 { "" } else { "s" }
    ))
    .help(format!(
        "`cqtrace devices` lists them, and {variable} can hide some"
    )))
}

pub const OUT_OF_MEMORY_REMEDY: &str =
    "lower --connections, --depth or --size, or choose a GPU with more memory free";
