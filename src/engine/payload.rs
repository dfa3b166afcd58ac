//! `--verify`: bytes that differ with the sender, the connection, the message and the offset.

use crate::error::{Error, Result};
use crate::plan::Side;
use crate::rdma::MemoryRegion;
use crate::splitmix::mix;

const BLOCK: usize = 512;

#[derive(Clone, Copy)]
pub struct Payload {
    seed: u64,
    bytes: usize,
    /// All ones to get the opposite of every bit.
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

    /// What a buffer holds before a read, so that a read that moves nothing cannot pass.
    pub fn opposite(self) -> Self {
        Self {
            flip: !self.flip,
            ..self
        }
    }

    fn for_each_block(self, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let mut block = [0; BLOCK];
        (0..self.bytes).step_by(BLOCK).try_for_each(|start| {
            let length = BLOCK.min(self.bytes - start);
            for (word, position) in block[..length.next_multiple_of(8)]
                .chunks_exact_mut(8)
                .zip(start as u64 / 8..)
            {
                word.copy_from_slice(
                    &(mix(self.seed.wrapping_add(position)) ^ self.flip).to_le_bytes(),
                );
            }
            visit(start, &block[..length])
        })
    }

    pub fn write(self, buffer: &MemoryRegion, offset: usize) {
        let copy = |start, block: &[u8]| {
            buffer.write(offset + start, block);
            Ok(())
        };
        self.for_each_block(copy).expect("copying cannot fail");
    }

    pub fn check(self, buffer: &MemoryRegion, offset: usize) -> Result<()> {
        let mut found = [0; BLOCK];
        self.for_each_block(|start, expected| {
            let found = &mut found[..expected.len()];
            buffer.read(offset + start, found);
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
