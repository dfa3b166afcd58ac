//! A ring of a CQ's successful send CQEs on the express path.

use std::cell::Cell;
use std::mem::MaybeUninit;

use super::ExpressCqe;
use crate::sys::*;

#[derive(Clone, Copy, Default)]
struct Entry {
    wr_id: u64,
    qp_num: u32,
    opcode: ibv_wc_opcode,
}

impl Entry {
    #[inline(always)]
    fn success(self) -> ExpressCqe {
        let Self {
            wr_id,
            qp_num,
            opcode,
        } = self;
        ExpressCqe {
            wr_id,
            qp_num,
            opcode,
            byte_len: 0,
            imm: 0,
            flags: 0,
        }
    }
}

pub struct SendCqes {
    ring: Box<[Cell<Entry>]>,
    mask: usize,
    /// How many CQEs have been added, and how many polled.
    added: Cell<usize>,
    polled: Cell<usize>,
}

impl SendCqes {
    pub fn with_capacity(completions: usize) -> Self {
        let capacity = completions.next_power_of_two();
        Self {
            ring: vec![Cell::default(); capacity].into(),
            mask: capacity - 1,
            added: Cell::new(0),
            polled: Cell::new(0),
        }
    }

    /// Adds a CQE. The next poll detects an overrun.
    #[inline(always)]
    pub fn add(&self, wr_id: u64, qp_num: u32, opcode: ibv_wc_opcode) {
        let place = self.added.get() & self.mask;
        self.added.update(|n| n + 1);
        let entry = Entry {
            wr_id,
            qp_num,
            opcode,
        };
        // SAFETY: the length is a power of two, and one more than the mask.
        unsafe { self.ring.get_unchecked(place).set(entry) };
    }

    /// Takes up to `max`, as far as the ring's end.
    #[inline(always)]
    fn take(&self, max: usize) -> &[Cell<Entry>] {
        let waiting = self.added.get() - self.polled.get();
        let first = self.polled.get() & self.mask;
        if waiting > self.ring.len() {
            crate::report::abort("CQ overrun: more sends completed than it holds");
        }
        let count = waiting.min(max).min(self.ring.len() - first);
        self.polled.update(|n| n + count);
        &self.ring[first..first + count]
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.added.get() == self.polled.get()
    }

    #[inline(always)]
    pub fn take_one(&self) -> Option<ExpressCqe> {
        if self.is_empty() {
            None
        } else {
            self.take(1).first().map(|entry| entry.get().success())
        }
    }

    #[inline(never)]
    pub fn take_into(&self, into: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let taken = self.take(into.len());
        let Some(first) = taken.first() else { return 0 };
        let template = first.get().success().to_whole_c();
        for (place, entry) in into.iter_mut().zip(taken) {
            let entry = entry.get();
            *place = template;
            // SAFETY: it has just been written.
            let wc = unsafe { place.assume_init_mut() };
            wc.wr_id = entry.wr_id;
            wc.qp_num = entry.qp_num;
            wc.opcode = entry.opcode;
        }
        taken.len()
    }

    pub fn forget(&self, qp_num: u32) {
        let waiting: Vec<ExpressCqe> = std::iter::from_fn(|| self.take_one()).collect();
        for kept in waiting.into_iter().filter(|send| send.qp_num != qp_num) {
            self.add(kept.wr_id, kept.qp_num, kept.opcode);
        }
    }
}
