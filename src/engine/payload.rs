//! The payloads for `--verify`. Their bytes depend on the sender, the connection, the message and
//! the offset.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::plan::Side;
use crate::rdma::{GpuBuffer, MemoryRegion};
use crate::splitmix::mix;

const BLOCK_BYTES: usize = 512;
/// A copy to or from a GPU costs microseconds however small it is, so those are large.
const GPU_BLOCK_BYTES: usize = 1 << 20;
/// PCIe orders only the writes that go to one device, so a CQE can reach the host's memory before its data reaches the
/// GPU's. This is far longer than any write stays in a PCIe fabric.
const GPU_ARRIVAL_TIMEOUT: Duration = Duration::from_millis(20);
/// A device may place a write's last byte before the others, and a software device can be preempted in between.
const WRITE_ARRIVAL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Payload {
    seed: u64,
    bytes: usize,
    /// XORed into every word: zero, or all ones to invert the payload.
    flip: u64,
}

impl Payload {
    pub fn new(owner: Side, connection: u32, number: u64, bytes: u32) -> Self {
        Self {
            seed: mix((owner as u64) << 63 | u64::from(connection) << 48 | number),
            bytes: bytes as usize,
            flip: 0,
        }
    }

    /// The payload with every bit inverted. A buffer is filled with it before a read, so that a
    /// read that transfers nothing fails the check.
    pub fn opposite(self) -> Self {
        Self {
            flip: !self.flip,
            ..self
        }
    }

    /// Makes the payload in `block`, a piece at a time. The block's length is a multiple of 8.
    #[inline(always)]
    fn for_each_block(
        self,
        block: &mut [u8],
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for start in (0..self.bytes).step_by(block.len()) {
            let length = block.len().min(self.bytes - start);
            let words = block[..length.next_multiple_of(8)].chunks_exact_mut(8);
            for (word, position) in words.zip(start as u64 / 8..) {
                let value = mix(self.seed.wrapping_add(position)) ^ self.flip;
                word.copy_from_slice(&value.to_le_bytes());
            }
            visit(start, &block[..length])?;
        }
        Ok(())
    }

    fn gpu_block(self) -> Vec<u8> {
        vec![0; self.bytes.next_multiple_of(8).clamp(8, GPU_BLOCK_BYTES)]
    }

    /// Only a GPU's driver can make this fail.
    pub fn write(self, mr: &MemoryRegion, offset: usize) -> Result<()> {
        if let Some(buffer) = mr.gpu_buffer() {
            return self.write_to_gpu(buffer, offset);
        }
        self.for_each_block(&mut [0; BLOCK_BYTES], |start, block| {
            mr.write(offset + start, block);
            Ok(())
        })
    }

    #[inline(never)]
    fn write_to_gpu(self, buffer: &GpuBuffer, offset: usize) -> Result<()> {
        self.for_each_block(&mut self.gpu_block(), |start, block| {
            buffer.write(offset + start, block)
        })
    }

    pub fn check(self, mr: &MemoryRegion, offset: usize) -> Result<()> {
        if let Some(buffer) = mr.gpu_buffer() {
            return self.check_in_gpu(buffer, offset);
        }
        let mut found = [0; BLOCK_BYTES];
        self.for_each_block(&mut [0; BLOCK_BYTES], |start, expected| {
            let found = &mut found[..expected.len()];
            mr.read(offset + start, found);
            compare(start, expected, found)
        })
    }

    /// As [`Self::check`], for a write of which only the last byte is known to have come.
    pub fn check_while_arriving(self, mr: &MemoryRegion, offset: usize) -> Result<()> {
        when_arrived(WRITE_ARRIVAL_TIMEOUT, || self.check(mr, offset))
    }

    #[inline(never)]
    fn check_in_gpu(self, buffer: &GpuBuffer, offset: usize) -> Result<()> {
        let mut found = self.gpu_block();
        self.for_each_block(&mut self.gpu_block(), |start, expected| {
            let found = &mut found[..expected.len()];
            when_arrived(GPU_ARRIVAL_TIMEOUT, || {
                buffer.read(offset + start, found)?;
                compare(start, expected, found)
            })
        })
    }
}

/// Repeats a check until it passes, or its data has had time to arrive. No WR can reuse the slot meanwhile, so only the
/// missing data can change it.
fn when_arrived(timeout: Duration, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        // The time is read first, so that the last check starts after the deadline.
        let is_last = Instant::now() > deadline;
        let checked = check();
        if checked.is_ok() || is_last {
            return checked;
        }
    }
}

#[inline]
fn compare(start: usize, expected: &[u8], found: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let at = found
        .iter()
        .zip(expected)
        .position(|(found, expected)| found != expected)
        .expect("they differ");
    Err(corrupted(format!(
        "the payload differs at offset {}: expected {:#04x}, found {:#04x}",
        start + at,
        expected[at],
        found[at]
    )))
}

/// Fills the buffer that an atomic returns its result in.
pub fn write_word(mr: &MemoryRegion, offset: usize, word: u64) -> Result<()> {
    match mr.gpu_buffer() {
        Some(buffer) => buffer.write(offset, &word.to_ne_bytes())?,
        None => mr.write(offset, &word.to_ne_bytes()),
    }
    Ok(())
}

/// Checks an atomic's result.
pub fn check_word(mr: &MemoryRegion, offset: usize, expected: u64) -> Result<()> {
    let mut found = [0; 8];
    let compare = |found| match u64::from_ne_bytes(found) {
        found if found == expected => Ok(()),
        found => Err(corrupted(format!(
            "the atomic returned {found} at offset 0 instead of {expected}"
        ))),
    };
    match mr.gpu_buffer() {
        Some(buffer) => when_arrived(GPU_ARRIVAL_TIMEOUT, || {
            buffer.read(offset, &mut found)?;
            compare(found)
        }),
        None => compare(mr.read_array(offset)),
    }
}

#[cold]
pub fn corrupted(what: String) -> Error {
    Error::failed(what).help(
        "data changed on its way: suspect the NIC, its firmware, PCIe or memory, and see dmesg",
    )
}
