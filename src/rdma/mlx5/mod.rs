//! The direct data path: it writes an RC QP's WQEs and reads its CQEs in the rings that `mlx5dv_init_obj` exposes.
//!
//! libmlx5 still creates and destroys the queues. It must never post to or poll one that is used here, since its own
//! counters of them stand still.

mod barriers;
mod completion_ring;
mod receive_ring;
mod send_ring;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub(super) use self::completion_ring::CompletionRing;
use self::receive_ring::ReceiveRing;
use self::send_ring::SendRing;
use super::Device;
use super::failure::returned;
use crate::error::{Error, Result};
use crate::sys;

/// The work queues of one QP. Their counters are atomic only so that a [`super::Qp`] can be shared: all of a thread
/// domain's QPs are used by one thread at a time.
pub(super) struct Rings {
    pub send: SendRing,
    pub receive: ReceiveRing,
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("--datapath mlx5 cannot work: {reason}"))
        .help("use --datapath verbs")
}

/// Whether one of libmlx5's variables is set, and if so whether to anything but 0.
fn library_switch(name: &str) -> Option<bool> {
    std::env::var_os(name).map(|value| value != "0")
}

impl Device {
    /// Fails unless this device's queues can be used directly.
    pub fn check_direct(&self) -> Result<()> {
        let name = self.name();
        if !barriers::ARE_KNOWN {
            return Err(refusal("it has memory barriers only for x86-64 and arm64"));
        }
        if std::env::var_os("MLX5_QP_SIGNATURE").is_some() {
            return Err(refusal(
                "MLX5_QP_SIGNATURE asks for WQE signatures, which it does not write",
            ));
        }
        // SAFETY: an open context keeps its device.
        let is_mlx5 =
            |library: &sys::Mlx5dv| unsafe { (library.is_supported)((*self.context()).device) };
        // libmlx5's test reads a field that only a real provider's device has.
        if self.is_software() || !sys::mlx5dv().is_some_and(is_mlx5) {
            return Err(refusal(format_args!("{name}'s driver is not mlx5")));
        }
        Ok(())
    }
}

/// The error for a thread that has no doorbell register of its own.
pub fn no_thread_domain(device: &Device) -> Error {
    refusal(format_args!(
        "{} has no thread domain left, and so no doorbell of its own for each thread",
        device.name()
    ))
}

/// # Safety
/// The members of `objects` that `kinds` names point to live objects of a device that has passed
/// [`Device::check_direct`], and to room for the answers.
unsafe fn expose(mut objects: sys::mlx5dv_obj, kinds: u32) -> Result<()> {
    let library = sys::mlx5dv().expect("the device was checked");
    // SAFETY: the caller's promise.
    let status = unsafe { (library.init_obj)(&mut objects, kinds.into()) };
    returned(status, "get at an mlx5 queue")
}

/// A `wr_id` for each entry of a work queue. The number of entries is a power of two.
fn wr_ids(entries: u32) -> Box<[AtomicU64]> {
    assert!(entries.is_power_of_two());
    // Any value but 0 makes the allocator map the pages now, and not at their first use in the loop.
    (0..entries).map(|_| AtomicU64::new(u64::MAX)).collect()
}

impl Rings {
    /// `blueflame_half` is shared by all QPs of the thread domain.
    ///
    /// # Safety
    /// `qp` is a new RC QP without an SRQ, on a device that has passed [`Device::check_direct`], in a thread domain
    /// whose QPs are all used this way. It outlives the result.
    pub unsafe fn of(qp: *mut sys::ibv_qp, blueflame_half: Arc<AtomicU32>) -> Result<Self> {
        let mut queues = sys::mlx5dv_qp::default();
        let mut objects = sys::mlx5dv_obj::default();
        (objects.qp.in_, objects.qp.out) = (qp, &raw mut queues);
        // SAFETY: the caller's promise.
        unsafe {
            expose(objects, sys::MLX5DV_OBJ_QP)?;
            Ok(Self {
                send: SendRing::new(&queues, (*qp).qp_num, blueflame_half),
                receive: ReceiveRing::new(&queues),
            })
        }
    }
}
