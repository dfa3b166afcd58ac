//! When preloaded, each receive WR that the process posts between a SIGUSR1 and a SIGUSR2 costs it
//! `SLOW_RECEIVER_NS` of CPU time.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The start of `ibv_recv_wr`.
#[repr(C)]
struct RecvWr {
    wr_id: u64,
    next: *const RecvWr,
}

type PostRecv = unsafe extern "C" fn(*mut c_void, *const RecvWr, *mut c_void) -> c_int;
type AllocPd = unsafe extern "C" fn(*mut PostRecv) -> *mut c_void;

/// The place of `ops.post_recv` among the pointers that `ibv_context` starts with.
const POST_RECV_SLOT: usize = 27;

static IS_SLOW: AtomicBool = AtomicBool::new(false);
static REAL: OnceLock<(PostRecv, Duration)> = OnceLock::new();

extern "C" fn switch(signal: c_int) {
    IS_SLOW.store(signal == libc::SIGUSR1, Relaxed);
}

unsafe extern "C" fn post_recv(qp: *mut c_void, first: *const RecvWr, bad: *mut c_void) -> c_int {
    let (real, cost) = REAL.get().expect("it was set before this was installed");
    let mut wr = first;
    while !wr.is_null() && IS_SLOW.load(Relaxed) {
        let started = Instant::now();
        while started.elapsed() < *cost {}
        // SAFETY: the caller passes a valid list.
        wr = unsafe { (*wr).next };
    }
    // SAFETY: the arguments are the caller's own.
    unsafe { real(qp, first, bad) }
}

/// `ibv_post_recv` is an inline call through the context, so the context is changed when it is first used.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut PostRecv) -> *mut c_void {
    let cost = std::env::var("SLOW_RECEIVER_NS").ok();
    let cost = cost.and_then(|nanos| nanos.parse().ok());
    let cost = Duration::from_nanos(cost.expect("SLOW_RECEIVER_NS is a number"));
    // SAFETY: the context is open, the handler only stores to an atomic, and the next library's
    // function has this signature.
    unsafe {
        let slot = context.add(POST_RECV_SLOT);
        REAL.get_or_init(|| (*slot, cost));
        *slot = post_recv;
        for signal in [libc::SIGUSR1, libc::SIGUSR2] {
            libc::signal(signal, switch as *const () as libc::sighandler_t);
        }
        let next = libc::dlsym(libc::RTLD_NEXT, c"ibv_alloc_pd".as_ptr());
        std::mem::transmute::<*mut c_void, AllocPd>(next)(context)
    }
}
