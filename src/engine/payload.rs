//! The payloads for `--verify`. Their bytes depend on the sender, the connection, the message and
//! the offset.

use crate::error::{Error, Result};
use crate::plan::Side;
use crate::rdma::MemoryRegion;
use crate::splitmix::mix;

const BLOCK_BYTES: usize = 512;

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

    fn for_each_block(self, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let mut block = [0; BLOCK_BYTES];
        for start in (0..self.bytes).step_by(BLOCK_BYTES) {
            let length = BLOCK_BYTES.min(self.bytes - start);
            let words = block[..length.next_multiple_of(8)].chunks_exact_mut(8);
            for (word, position) in words.zip(start as u64 / 8..) {
                let value = mix(self.seed.wrapping_add(position)) ^ self.flip;
                word.copy_from_slice(&value.to_le_bytes());
            }
            visit(start, &block[..length])?;
        }
        Ok(())
    }

    pub fn write(self, mr: &MemoryRegion, offset: usize) {
        let copy = |start, block: &[u8]| {
            mr.write(offset + start, block);
            Ok(())
        };
        self.for_each_block(copy).expect("copying cannot fail");
    }

    pub fn check(self, mr: &MemoryRegion, offset: usize) -> Result<()> {
        let mut found = [0; BLOCK_BYTES];
        self.for_each_block(|start, expected| {
            let found = &mut found[..expected.len()];
            mr.read(offset + start, found);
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
        })
    }
}

#[cold]
pub fn corrupted(what: String) -> Error {
    Error::failed(what).help(
        "data changed on its way: suspect the NIC, its firmware, PCIe or memory, and see dmesg",
    )
}
