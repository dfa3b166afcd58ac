//! The `null` profile's path for small RC sends: no lock, clock, system call or key check.
//!
//! The sender writes the payload into a ring that all QPs between two CQs share, and completes at once. The receiver
//! copies it to the next posted buffer when it polls. All other WRs take the ordinary path, in order.

mod receive;
mod send;
mod send_cqes;

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;

pub use self::receive::{next_receive, post_recv, receive_repeats, register, select_ring, unpack};
pub use self::send::{ExpressQp, post_send, reopen, resume, suspend, transmit};
use self::send_cqes::SendCqes;
use crate::sys::*;

/// A CQ's state for the express path.
pub struct ExpressCq {
    pub send_cqes: SendCqes,
    /// The ring being read, and whether it held only a few messages at its last refresh.
    current_ring: Cell<usize>,
    caught_up: Cell<bool>,
    /// Whether a spin for the peer has timed out since the last successful send.
    skip_spinning: Cell<bool>,
    pub doorbell_seen: AtomicU32,
}

impl ExpressCq {
    pub fn with_capacity(completions: usize) -> Self {
        let send_cqes = SendCqes::with_capacity(completions);
        let doorbell_seen = AtomicU32::new(0);
        Self {
            send_cqes,
            current_ring: Cell::new(0),
            caught_up: Cell::new(false),
            skip_spinning: Cell::new(false),
            doorbell_seen,
        }
    }
}

/// A successful completion.
pub struct ExpressCqe {
    pub wr_id: u64,
    pub qp_num: u32,
    pub opcode: ibv_wc_opcode,
    pub byte_len: u32,
    pub imm: u32,
    pub flags: u32,
}

impl ExpressCqe {
    #[inline(always)]
    pub fn to_c(&self) -> ibv_wc {
        let Self {
            wr_id,
            qp_num,
            opcode,
            byte_len,
            imm,
            flags,
        } = *self;
        let imm = ibv_wc__bindgen_ty_1 { imm_data: imm };
        ibv_wc {
            wr_id,
            qp_num,
            opcode,
            byte_len,
            __bindgen_anon_1: imm,
            wc_flags: flags,
            ..Default::default()
        }
    }

    /// A template for a loop to copy. `black_box` stops the compiler from writing the fields one by one.
    #[inline(always)]
    fn to_whole_c(&self) -> MaybeUninit<ibv_wc> {
        std::hint::black_box(MaybeUninit::new(self.to_c()))
    }
}

/// Spins without touching the other core's cache lines, for about 20 ns a pause.
fn spin(pauses: u32) {
    (0..pauses).for_each(|_| std::hint::spin_loop());
}
