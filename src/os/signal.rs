//! A signal's disposition.
#![allow(unsafe_code)]

use std::ffi::c_int;

/// Whether the signal is ignored, as SIGHUP is under `nohup`.
pub fn is_signal_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
