//! Turns off mlx5's scatter-to-CQE for single QPs.
//!
//! With it, a small payload arrives inside the CQE and libmlx5 copies it to the buffer with the CPU, which crashes on a
//! GPU's memory. rdma_cm's QPs cannot take mlx5dv's flag, so the only switch is a variable that libmlx5 reads whenever it
//! creates a QP. `setenv` is not safe beside other threads, so the variable is added once and its value's byte is changed.

use std::ffi::c_char;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering::SeqCst};
use std::sync::{OnceLock, PoisonError, RwLock};

const VARIABLE: &str = "MLX5_SCATTER_TO_CQE";

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Held for writing while the variable is 0, so that no other QP is created then.
static CREATING_QP: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScatterToCqe {
    /// As the provider and the user's environment decide.
    Allowed,
    Off,
}

impl ScatterToCqe {
    /// Calls `create_qp` with this setting in force.
    pub(in crate::rdma) fn during<T>(self, create_qp: impl FnOnce() -> T) -> T {
        if self == Self::Allowed {
            let _shared = CREATING_QP.read().unwrap_or_else(PoisonError::into_inner);
            return create_qp();
        }
        static VALUE: OnceLock<&AtomicU8> = OnceLock::new();
        let _alone = CREATING_QP.write().unwrap_or_else(PoisonError::into_inner);
        let value = VALUE.get_or_init(add_variable);
        let usual = value.swap(b'0', SeqCst);
        let qp = create_qp();
        value.store(usual, SeqCst);
        qp
    }
}

/// Puts the variable first in the environment, with the meaning that it has now, and returns its value's one byte.
///
/// The list is replaced by a copy and the old one is left intact, so a `getenv` on another thread is safe with either.
fn add_variable() -> &'static AtomicU8 {
    let is_off = std::env::var_os(VARIABLE).is_some_and(|value| value == "0");
    let entry = format!("{VARIABLE}={}\0", u8::from(!is_off));
    let entry: &[AtomicU8] = Vec::leak(entry.bytes().map(AtomicU8::new).collect());
    let mut entries = vec![entry.as_ptr().cast::<c_char>().cast_mut()];
    // SAFETY: `environ` is an aligned pointer that lives as long as the process, and cqtrace changes it only here.
    let list = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut next = list.load(SeqCst);
    // SAFETY: the list is null or ends with a null pointer, and the loop stops there.
    while let Some(&old) = unsafe { next.as_ref() }.filter(|old| !old.is_null()) {
        entries.push(old);
        next = next.wrapping_add(1);
    }
    entries.push(ptr::null_mut());
    list.store(entries.leak().as_mut_ptr(), SeqCst);
    &entry[VARIABLE.len() + 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_qp_sees_its_own_setting_while_other_threads_create_theirs() {
        let is_off = || std::env::var(VARIABLE).as_deref() == Ok("0");
        let is_off_by_user = is_off();
        let path = std::env::var_os("PATH");
        std::thread::scope(|scope| {
            for setting in [ScatterToCqe::Allowed, ScatterToCqe::Off] {
                scope.spawn(move || {
                    for _ in 0..20_000 {
                        let expected = is_off_by_user || setting == ScatterToCqe::Off;
                        assert_eq!(setting.during(is_off), expected);
                    }
                });
            }
        });
        assert_eq!(std::env::var_os("PATH"), path);
    }
}
