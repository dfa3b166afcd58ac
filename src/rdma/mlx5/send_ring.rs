//! Writes send WQEs, and rings the doorbell.
//!
//! The ring is made of 64-byte blocks, and a WQE of 16-byte segments: control, then for RDMA the remote address, then
//! either an SGE or inline data. Only inline data can reach a second block, and so the ring's end. Fields are big-endian.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::{barriers, library_switch, wr_ids};
use crate::rdma::send::{PostBatch, Wr};
use crate::sys;

const BLOCK_BYTES: usize = sys::MLX5_SEND_WQE_BB as usize;
const SEGMENT_BYTES: usize = 16;
const INLINE_HEADER_BYTES: usize = 4;

/// What never changes about a ring.
#[derive(Clone, Copy)]
struct SendLayout {
    blocks: *mut u8,
    /// The number of blocks, less 1.
    mask: u32,
    doorbell_record: *mut u32,
    register: *mut u8,
    /// The size of each half of the register. Doorbells alternate between them.
    half_bytes: u32,
    /// The most segments of a WQE that is copied to the register (BlueFlame), which saves the NIC from fetching it. The
    /// first is for WQEs with an SGE, and the second for inline ones.
    max_blueflame_segments: [u32; 2],
    qp_num: u32,
}

pub struct SendRing {
    layout: SendLayout,
    /// Counts the blocks that have been posted.
    head: AtomicU32,
    /// The offset of the register's half that the next doorbell uses.
    half: Arc<AtomicU32>,
    /// Indexed by a WQE's first block.
    pub(super) wr_ids: Box<[AtomicU64]>,
}

impl SendRing {
    pub(super) fn new(queues: &sys::mlx5dv_qp, qp_num: u32, half: Arc<AtomicU32>) -> Self {
        // Users who turn BlueFlame off for libmlx5 mean it for this too.
        let when_inline = match library_switch("MLX5_SHUT_UP_BF") {
            Some(true) => 0,
            _ => queues.bf.size / SEGMENT_BYTES as u32,
        };
        let with_sge = match library_switch("MLX5_POST_SEND_PREFER_BF") {
            Some(false) => 0,
            _ => when_inline,
        };
        Self {
            layout: SendLayout {
                blocks: queues.sq.buf.cast(),
                mask: queues.sq.wqe_cnt - 1,
                doorbell_record: queues.dbrec.wrapping_add(sys::MLX5_SND_DBR as usize),
                register: queues.bf.reg.cast(),
                half_bytes: queues.bf.size,
                max_blueflame_segments: [with_sge, when_inline],
                qp_num,
            },
            head: AtomicU32::new(0),
            half,
            wr_ids: wr_ids(queues.sq.wqe_cnt),
        }
    }

    /// The ring's counters are the writer's until it is dropped. Nothing checks for room: as with verbs, the caller keeps
    /// no more WRs outstanding than the QP was created for.
    #[inline(always)]
    pub fn writer(&self) -> WqeWriter<'_> {
        WqeWriter {
            ring: self,
            layout: self.layout,
            wr_ids: self.wr_ids.as_ptr(),
            head: self.head.load(Relaxed),
            half: self.half.load(Relaxed),
            last: ptr::null(),
            blueflame_segments: 0,
        }
    }
}

/// A copy of all that posting needs, which the compiler can keep in registers across the barriers.
pub struct WqeWriter<'a> {
    ring: &'a SendRing,
    layout: SendLayout,
    wr_ids: *const AtomicU64,
    head: u32,
    half: u32,
    /// The batch's last WQE, or null before its first.
    last: *const u64,
    /// The size of the batch's only WQE if that goes by BlueFlame, and otherwise 0.
    blueflame_segments: u32,
}

fn opcode(wr: &Wr) -> u32 {
    match wr.opcode {
        sys::IBV_WR_SEND => sys::MLX5_OPCODE_SEND,
        sys::IBV_WR_SEND_WITH_IMM => sys::MLX5_OPCODE_SEND_IMM,
        sys::IBV_WR_RDMA_WRITE => sys::MLX5_OPCODE_RDMA_WRITE,
        sys::IBV_WR_RDMA_WRITE_WITH_IMM => sys::MLX5_OPCODE_RDMA_WRITE_IMM,
        _ => sys::MLX5_OPCODE_RDMA_READ,
    }
}

/// Two 32-bit fields as the word that holds them in memory.
#[inline(always)]
pub(super) fn fields(first: u32, second: u32) -> u64 {
    (u64::from(first) << 32 | u64::from(second)).to_be()
}

impl SendLayout {
    #[inline(always)]
    fn block(&self, counter: u32) -> *mut u64 {
        let offset = (counter & self.mask) as usize * BLOCK_BYTES;
        self.blocks.wrapping_add(offset).cast()
    }

    /// Copies a WR's payload to the segment at `start`, and returns the number of segments that it takes.
    ///
    /// # Safety
    /// `start` is in a WQE's first block, and the QP was created for this much inline data.
    #[inline(always)]
    unsafe fn write_inline(&self, start: *mut u64, sge: &sys::ibv_sge) -> u32 {
        let bytes = sge.length as usize;
        let payload = ptr::with_exposed_provenance::<u8>(sge.addr as usize);
        // SAFETY: the caller's promise. What does not fit before the ring's end goes at its start.
        unsafe {
            start
                .cast::<u32>()
                .write((sge.length | sys::MLX5_INLINE_SEG).to_be());
            let data = start.cast::<u8>().add(INLINE_HEADER_BYTES);
            let end = self.blocks.add((self.mask as usize + 1) * BLOCK_BYTES);
            let before_end = bytes.min(end.offset_from_unsigned(data));
            data.copy_from_nonoverlapping(payload, before_end);
            if before_end < bytes {
                (self.blocks).copy_from_nonoverlapping(payload.add(before_end), bytes - before_end);
            }
        }
        (INLINE_HEADER_BYTES + bytes).div_ceil(SEGMENT_BYTES) as u32
    }
}

impl PostBatch for WqeWriter<'_> {
    #[inline(always)]
    unsafe fn start(&mut self) {
        self.last = ptr::null();
    }

    #[inline(always)]
    unsafe fn add(&mut self, wr: &Wr, id: u64) {
        let layout = &self.layout;
        let wqe = layout.block(self.head);
        let is_inline = wr.is_inline();
        let mut segments = 1;
        // SAFETY: up to three segments fit the first block, and the index of `wr_ids` is masked to its length.
        unsafe {
            if wr.is_addressed {
                wqe.add(2).write(wr.remote_address.to_be());
                wqe.add(3).write(fields(wr.rkey, 0));
                segments += 1;
            }
            let data = wqe.add(2 * segments as usize);
            if is_inline {
                segments += layout.write_inline(data, &wr.sge);
            } else if wr.sge.length > 0 {
                data.write(fields(wr.sge.length, wr.sge.lkey));
                data.add(1).write(wr.sge.addr.to_be());
                segments += 1;
            }
            let is_signalled = wr.flags & sys::IBV_SEND_SIGNALED != 0;
            let flags = if is_signalled {
                sys::MLX5_WQE_CTRL_CQ_UPDATE
            } else {
                0
            };
            wqe.write(fields(
                (self.head & 0xffff) << 8 | opcode(wr),
                layout.qp_num << 8 | segments,
            ));
            wqe.add(1).write(fields(flags, u32::from_be(wr.immediate)));
            (*self.wr_ids.add((self.head & layout.mask) as usize)).store(id, Relaxed);
        }
        let [with_sge, when_inline] = layout.max_blueflame_segments;
        let fits = segments > 1 && segments <= if is_inline { when_inline } else { with_sge };
        self.blueflame_segments = if fits && self.last.is_null() {
            segments
        } else {
            0
        };
        self.last = wqe;
        self.head = self.head.wrapping_add(segments.div_ceil(4));
    }

    #[inline(always)]
    unsafe fn complete(&mut self) -> c_int {
        let layout = &self.layout;
        let register = layout
            .register
            .wrapping_add(self.half as usize)
            .cast::<u64>();
        // SAFETY: a WQE has been added, and one that goes by BlueFlame fits a half of the register, which only this
        // thread uses.
        unsafe {
            // The NIC may fetch a WQE as soon as the record covers it, and it reads the record once the doorbell rings.
            barriers::order_writes();
            layout
                .doorbell_record
                .write_volatile((self.head & 0xffff).to_be());
            barriers::flush_writes();
            match self.blueflame_segments.div_ceil(4) {
                0 => register.write_volatile(self.last.read()),
                1 => barriers::write_block(register, self.last),
                blocks => {
                    let first = self.head.wrapping_sub(blocks);
                    for block in 0..blocks {
                        let from = layout.block(first.wrapping_add(block));
                        barriers::write_block(register.add(8 * block as usize), from);
                    }
                }
            }
            // Otherwise the doorbell could wait in the write-combining buffer.
            barriers::flush_writes();
        }
        self.half ^= layout.half_bytes;
        0
    }
}

impl Drop for WqeWriter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.head.store(self.head, Relaxed);
        self.ring.half.store(self.half, Relaxed);
    }
}
