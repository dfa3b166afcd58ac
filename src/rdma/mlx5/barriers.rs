//! Ordering between the CPU and the NIC. The barriers between threads that Rust has do not reach a device on arm64, or
//! write-combining memory on x86-64.

pub use self::target::*;

#[cfg(target_arch = "x86_64")]
mod target {
    use std::arch::asm;

    pub const ARE_KNOWN: bool = true;

    /// The NIC sees earlier writes to memory before later ones. x86-64 keeps those in order, so this binds only the compiler.
    #[inline(always)]
    pub fn order_writes() {
        // SAFETY: it is no instruction at all.
        unsafe { asm!("", options(nostack, preserves_flags)) };
    }

    /// Earlier reads of what the NIC wrote are done before later reads and writes. x86-64 keeps that order too.
    #[inline(always)]
    pub fn order_reads() {
        order_writes();
    }

    /// Earlier writes leave the CPU before any later one, those to a write-combining register too.
    #[inline(always)]
    pub fn flush_writes() {
        // SAFETY: a barrier has no preconditions.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) };
    }

    /// Writes 64 bytes to a register in rising order, so that they combine into one PCIe write.
    ///
    /// # Safety
    /// Both addresses are aligned, and valid for 64 bytes.
    #[inline(always)]
    pub unsafe fn write_block(register: *mut u64, block: *const u64) {
        for word in 0..8 {
            // SAFETY: the caller's promise.
            unsafe { register.add(word).write_volatile(block.add(word).read()) };
        }
    }
}

/// See x86-64's for what each does.
#[cfg(target_arch = "aarch64")]
mod target {
    use std::arch::asm;

    pub const ARE_KNOWN: bool = true;

    #[inline(always)]
    pub fn order_writes() {
        // SAFETY: a barrier has no preconditions.
        unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) };
    }

    #[inline(always)]
    pub fn order_reads() {
        // SAFETY: as above.
        unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) };
    }

    #[inline(always)]
    pub fn flush_writes() {
        // SAFETY: as above.
        unsafe { asm!("dsb st", options(nostack, preserves_flags)) };
    }

    /// One instruction, since some arm64 cores do not combine separate stores.
    ///
    /// # Safety
    /// Both addresses are aligned, and valid for 64 bytes.
    #[inline(always)]
    pub unsafe fn write_block(register: *mut u64, block: *const u64) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(
                "ld1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{block}]",
                "st1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{register}]",
                block = in(reg) block,
                register = in(reg) register,
                out("v0") _, out("v1") _, out("v2") _, out("v3") _,
                options(nostack, preserves_flags),
            );
        }
    }
}

/// The data path is refused here, so none of these is called.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod target {
    pub const ARE_KNOWN: bool = false;

    pub fn order_writes() {
        unreachable!("this architecture has no direct data path")
    }

    pub use self::{order_writes as flush_writes, order_writes as order_reads};

    pub unsafe fn write_block(_: *mut u64, _: *const u64) {
        order_writes()
    }
}
