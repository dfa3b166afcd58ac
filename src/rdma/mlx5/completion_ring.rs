//! Reads CQEs, and decodes each into what libmlx5's extended CQ would give.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Rings, barriers, expose};
use crate::error::Result;
use crate::rdma::{Completions, CqeExtras, CqeFields, Qp};
use crate::sys;

/// The part of a CQE that has its fields. In a 128-byte CQE it is the second half.
const FIELDS_BYTES: usize = size_of::<sys::mlx5_cqe64>();
const OWNER: u8 = 1;
const SCATTERED: u8 = (sys::MLX5_INLINE_SCATTER_32 | sys::MLX5_INLINE_SCATTER_64) as u8;
/// QP numbers and the consumer index have 24 bits.
const LOW_24: u32 = 0xff_ffff;

/// One work queue whose CQEs come here.
#[derive(Clone, Copy)]
struct WorkQueue {
    qp_num: u32,
    /// Its [`Rings`] has these, and the ring's `qps` keeps that alive.
    wr_ids: *const AtomicU64,
    mask: usize,
    rings: *const Rings,
}

impl WorkQueue {
    const NONE: Self = Self {
        qp_num: u32::MAX,
        wr_ids: std::ptr::null(),
        mask: 0,
        rings: std::ptr::null(),
    };

    /// # Safety
    /// This is not [`Self::NONE`].
    #[inline(always)]
    unsafe fn wr_id(&self, cqe: &sys::mlx5_cqe64) -> u64 {
        let index = usize::from(u16::from_be(cqe.wqe_counter)) & self.mask;
        // SAFETY: the index is masked to the array's length.
        unsafe { (*self.wr_ids.add(index)).load(Relaxed) }
    }
}

/// A CQ of only send CQEs or only receive CQEs.
pub struct CompletionRing {
    /// The fields of the first CQE.
    first: *const u8,
    stride: usize,
    /// The number of CQEs, which is a power of two. The owner bit flips at each pass through them.
    entries: u32,
    doorbell_record: *mut u32,
    consumed: u32,
    has_sends: bool,
    /// That of the last CQE, since the next is usually the same QP's.
    recent: WorkQueue,
    /// In the order of their numbers.
    queues: Vec<WorkQueue>,
    qps: Vec<Arc<Qp>>,
}

impl CompletionRing {
    /// # Safety
    /// `cq` has never been polled, is on a device that has passed `check_direct`, and outlives the result.
    pub unsafe fn new(cq: *mut sys::ibv_cq, has_sends: bool) -> Result<Self> {
        let mut ring = sys::mlx5dv_cq::default();
        let mut objects = sys::mlx5dv_obj::default();
        (objects.cq.in_, objects.cq.out) = (cq, &raw mut ring);
        // SAFETY: the caller's promise.
        unsafe { expose(objects, sys::MLX5DV_OBJ_CQ)? };
        let stride = ring.cqe_size as usize;
        Ok(Self {
            first: ring.buf.cast::<u8>().wrapping_add(stride - FIELDS_BYTES),
            stride,
            entries: ring.cqe_cnt,
            doorbell_record: ring.dbrec,
            consumed: 0,
            has_sends,
            recent: WorkQueue::NONE,
            queues: Vec::new(),
            qps: Vec::new(),
        })
    }

    /// Lets this ring take the CQEs of a QP that posts directly.
    pub fn add(&mut self, qp: &Arc<Qp>) {
        let rings = qp.rings().expect("it posts directly");
        let wr_ids = if self.has_sends {
            &rings.send.wr_ids
        } else {
            &rings.receive.wr_ids
        };
        let queue = WorkQueue {
            qp_num: qp.number(),
            wr_ids: wr_ids.as_ptr(),
            mask: wr_ids.len() - 1,
            rings,
        };
        let place = self
            .queues
            .partition_point(|other| other.qp_num < queue.qp_num);
        self.queues.insert(place, queue);
        self.qps.push(qp.clone());
    }

    /// The last byte of the CQE with this number, which has its opcode and its owner bit, if the NIC has written it.
    #[inline(always)]
    fn peek(&self, number: u32) -> Option<(*const sys::mlx5_cqe64, u8)> {
        let cqe = self
            .first
            .wrapping_add((number & (self.entries - 1)) as usize * self.stride);
        // SAFETY: the index is inside the ring. The NIC may write the byte at any time.
        let op_own = unsafe { cqe.add(offset_of!(sys::mlx5_cqe64, op_own)).read_volatile() };
        let is_ours = (op_own & OWNER != 0) == (number & self.entries != 0);
        (is_ours && u32::from(op_own >> 4) != sys::MLX5_CQE_INVALID).then_some((cqe.cast(), op_own))
    }

    /// Fills `found`, which is empty, and returns 0 or an error number.
    #[inline(always)]
    pub fn poll(&mut self, wanted: CqeFields, found: &mut Completions) -> c_int {
        if self.peek(self.consumed).is_none() {
            return 0;
        }
        self.read_batch(wanted, found)
    }

    #[inline(never)]
    fn read_batch(&mut self, wanted: CqeFields, found: &mut Completions) -> c_int {
        let is_common = wanted
            .difference(CqeFields::BYTE_LEN | CqeFields::TIMESTAMP)
            .is_empty();
        let usual_opcode = if self.has_sends {
            sys::MLX5_CQE_REQ
        } else {
            sys::MLX5_CQE_RESP_SEND
        };
        // No CQE has this value once its owner bit is masked, so an uncommon set of fields sends all to `decode`.
        let usual = if is_common {
            (usual_opcode << 4) as u8
        } else {
            OWNER
        };
        let start = self.consumed;
        let mut number = start;
        let mut queue = self.recent;
        let mut status = 0;
        for (entry, extras) in found.entries.iter_mut().zip(&mut found.extras) {
            let Some((cqe, op_own)) = self.peek(number) else {
                break;
            };
            barriers::order_reads();
            // SAFETY: the CQE is the CPU's until the doorbell record passes it.
            let cqe = unsafe { &*cqe };
            let qp_num = u32::from_be(cqe.sop_drop_qpn) & LOW_24;
            if qp_num != queue.qp_num {
                let Some(other) = self.queue_of(qp_num) else {
                    status = libc::EIO;
                    break;
                };
                queue = other;
            }
            let wc = &mut entry.0;
            // SAFETY: a queue with a 24-bit number is a real one.
            wc.wr_id = unsafe { queue.wr_id(cqe) };
            wc.status = sys::IBV_WC_SUCCESS;
            wc.byte_len = u32::from_be(cqe.byte_cnt);
            extras.ticks = u64::from_be(cqe.timestamp);
            if op_own & !OWNER != usual {
                self.decode(cqe, queue.rings, wc, extras);
            }
            number = number.wrapping_add(1);
        }
        // The NIC may reuse the CQEs once the record passes them, so the reads must be done.
        barriers::order_reads();
        // SAFETY: the CQ is alive, and only this ring writes its record.
        unsafe {
            self.doorbell_record
                .write_volatile((number & LOW_24).to_be())
        };
        (self.consumed, self.recent) = (number, queue);
        found.len = number.wrapping_sub(start) as usize;
        status
    }

    #[inline(never)]
    fn queue_of(&self, qp_num: u32) -> Option<WorkQueue> {
        let place = self.queues.binary_search_by_key(&qp_num, |it| it.qp_num);
        Some(self.queues[place.ok()?])
    }

    /// Fills in all else that a CQE has: its failure, or its other fields and any payload that came inside it.
    #[inline(never)]
    fn decode(
        &self,
        cqe: &sys::mlx5_cqe64,
        rings: *const Rings,
        wc: &mut sys::ibv_wc,
        extras: &mut CqeExtras,
    ) {
        let request_and_qp = u32::from_be(cqe.sop_drop_qpn);
        wc.qp_num = request_and_qp & LOW_24;
        let with_immediate = sys::IBV_WC_WITH_IMM;
        (wc.opcode, wc.wc_flags) = match (u32::from(cqe.op_own >> 4), request_and_qp >> 24) {
            (sys::MLX5_CQE_REQ, sys::MLX5_OPCODE_RDMA_READ) => (sys::IBV_WC_RDMA_READ, 0),
            (sys::MLX5_CQE_REQ, sys::MLX5_OPCODE_RDMA_WRITE | sys::MLX5_OPCODE_RDMA_WRITE_IMM) => {
                (sys::IBV_WC_RDMA_WRITE, 0)
            }
            (sys::MLX5_CQE_REQ, _) => (sys::IBV_WC_SEND, 0),
            (sys::MLX5_CQE_RESP_SEND, _) => (sys::IBV_WC_RECV, 0),
            (sys::MLX5_CQE_RESP_SEND_IMM, _) => (sys::IBV_WC_RECV, with_immediate),
            (sys::MLX5_CQE_RESP_WR_IMM, _) => (sys::IBV_WC_RECV_RDMA_WITH_IMM, with_immediate),
            (sys::MLX5_CQE_REQ_ERR | sys::MLX5_CQE_RESP_ERR, _) => {
                // SAFETY: these opcodes mean that the 64 bytes are an error CQE.
                let error = unsafe { &*std::ptr::from_ref(cqe).cast::<sys::mlx5_err_cqe>() };
                (wc.status, wc.vendor_err) =
                    (status_of(error.syndrome), error.vendor_err_synd.into());
                return;
            }
            _ => {
                (wc.status, wc.vendor_err) = (sys::IBV_WC_GENERAL_ERR, 0);
                return;
            }
        };
        // SAFETY: every member of the union is plain bytes, and this one applies without tag matching.
        let packet = unsafe { &cqe.__bindgen_anon_1.__bindgen_anon_1 };
        let flags_and_peer = u32::from_be(packet.flags_rqpn);
        if flags_and_peer >> 28 & 3 != 0 {
            wc.wc_flags |= sys::IBV_WC_GRH;
        }
        wc.__bindgen_anon_1.imm_data = cqe.imm_inval_pkey;
        wc.src_qp = flags_and_peer & LOW_24;
        wc.sl = (flags_and_peer >> 24 & 0xf) as u8;
        wc.slid = u16::from_be(packet.slid);
        wc.dlid_path_bits = packet.ml_path & 0x7f;
        extras.cvlan = u16::from_be(packet.vlan_info);
        extras.flow_tag = request_and_qp & LOW_24;
        // A read's response comes in its CQE only on a QP with `sq_sig_all` or one of mlx5dv's flags, and these have neither.
        if cqe.op_own & SCATTERED != 0 && !self.has_sends {
            // SAFETY: `qps` keeps the rings alive.
            (wc.status, wc.vendor_err) = (self.scatter(cqe, unsafe { &*rings }), 0);
        }
    }

    /// Copies a small payload, which the NIC put in the CQE to save a DMA, to its WQE's buffer. Returns the status.
    fn scatter(&self, cqe: &sys::mlx5_cqe64, rings: &Rings) -> u32 {
        let (buffer, buffer_bytes) = rings.receive.buffer(u16::from_be(cqe.wqe_counter));
        // Up to 32 bytes replace the first fields. Up to 64 are in the first half of a 128-byte CQE.
        let (before_fields, room) = match u32::from(cqe.op_own) & sys::MLX5_INLINE_SCATTER_32 {
            0 => (self.stride - FIELDS_BYTES, self.stride - FIELDS_BYTES),
            _ => (0, 32),
        };
        let bytes = u32::from_be(cqe.byte_cnt);
        if bytes > buffer_bytes || bytes as usize > room {
            return sys::IBV_WC_LOC_LEN_ERR;
        }
        let fields = self.first.with_addr(std::ptr::from_ref(cqe).addr());
        // SAFETY: the payload lies inside the CQE, and the WQE's SGE in an MR that its chain holds.
        unsafe { buffer.copy_from_nonoverlapping(fields.sub(before_fields), bytes as usize) };
        sys::IBV_WC_SUCCESS
    }
}

fn status_of(syndrome: u8) -> u32 {
    match u32::from(syndrome) {
        sys::MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => sys::IBV_WC_LOC_LEN_ERR,
        sys::MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR => sys::IBV_WC_LOC_QP_OP_ERR,
        sys::MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => sys::IBV_WC_LOC_PROT_ERR,
        sys::MLX5_CQE_SYNDROME_WR_FLUSH_ERR => sys::IBV_WC_WR_FLUSH_ERR,
        sys::MLX5_CQE_SYNDROME_MW_BIND_ERR => sys::IBV_WC_MW_BIND_ERR,
        sys::MLX5_CQE_SYNDROME_BAD_RESP_ERR => sys::IBV_WC_BAD_RESP_ERR,
        sys::MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR => sys::IBV_WC_LOC_ACCESS_ERR,
        sys::MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => sys::IBV_WC_REM_INV_REQ_ERR,
        sys::MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => sys::IBV_WC_REM_ACCESS_ERR,
        sys::MLX5_CQE_SYNDROME_REMOTE_OP_ERR => sys::IBV_WC_REM_OP_ERR,
        sys::MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => sys::IBV_WC_RETRY_EXC_ERR,
        sys::MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => sys::IBV_WC_RNR_RETRY_EXC_ERR,
        sys::MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => sys::IBV_WC_REM_ABORT_ERR,
        _ => sys::IBV_WC_GENERAL_ERR,
    }
}
