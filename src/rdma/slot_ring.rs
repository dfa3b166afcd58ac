//! Stepping a WR's buffer through equal slots of an MR, at the cost of an addition and a comparison.

use super::MemoryRegion;

/// Equal slots that follow each other in an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotRange {
    pub first_offset: usize,
    pub stride: usize,
    pub count: usize,
}

/// The addresses of a [`SlotRange`], in rotation.
#[derive(Clone, Copy)]
pub(super) struct SlotRing {
    current: u64,
    first: u64,
    last: u64,
    stride: u64,
}

impl SlotRing {
    /// Starts at the first slot. Panics unless `bytes` in each slot lie inside the MR.
    pub fn new(buffer: &MemoryRegion, slots: SlotRange, bytes: u32) -> Self {
        let last_offset = (slots.count.checked_sub(1))
            .and_then(|steps| {
                steps
                    .checked_mul(slots.stride)?
                    .checked_add(slots.first_offset)
            })
            .expect("there is a last slot");
        let first = buffer.sge(slots.first_offset, bytes).addr;
        Self {
            current: first,
            first,
            last: buffer.sge(last_offset, bytes).addr,
            stride: slots.stride as u64,
        }
    }

    /// A ring that never moves.
    pub fn at(address: u64) -> Self {
        Self {
            current: address,
            first: address,
            last: address,
            stride: 0,
        }
    }

    pub fn current(&self) -> u64 {
        self.current
    }

    /// Moves to the next slot, and returns its address.
    #[inline(always)]
    pub fn advance(&mut self) -> u64 {
        self.current = if self.current == self.last {
            self.first
        } else {
            self.current + self.stride
        };
        self.current
    }
}
