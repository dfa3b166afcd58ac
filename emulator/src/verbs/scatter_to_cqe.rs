//! mlx5 puts a small payload into its CQE, and libmlx5 copies it to the buffer with the CPU when it polls.
//!
//! Here the payload is always in place already, so all that is left of the copy is its crash on device memory.

use crate::settings::SETTINGS;
use crate::shared::directory::Directory;
use crate::sys::*;

/// What fits in a CQE of the usual 64 bytes.
const MAX_BYTES: usize = 32;

/// libmlx5 reads the variable each time that it creates a QP.
pub fn is_enabled(qp_type: ibv_qp_type) -> bool {
    SETTINGS.profile.scatter_to_cqe
        && qp_type == IBV_QPT_RC
        && std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0")
}

/// The address for [`touch`] when `len` bytes arrive in `sge`, or 0 if the copy would not happen or could not crash.
pub fn address(owner: &Directory, sge: &ibv_sge, len: usize) -> u64 {
    if (1..=MAX_BYTES).contains(&len) && sge.length > 0 && owner.address_of(sge) != sge.addr {
        sge.addr
    } else {
        0
    }
}

pub fn touch(address: u64) {
    if address != 0 {
        let byte = address as *mut u8;
        // SAFETY: the program posted this address. If the CPU cannot reach it, the fault is the one that is emulated.
        unsafe { byte.write_volatile(byte.read_volatile()) };
    }
}
