//! The `ibv_wr_*` functions, which build WRs one call at a time and post them all or none.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::extended::this_thread;
use super::post;
use super::qp::Qp;
use crate::errno::{Result, require};
use crate::handle::entry;
use crate::nic;
use crate::report::abort;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::wire::queue;

/// The WRs between `wr_start` and `wr_complete`.
#[derive(Default)]
pub struct Batch {
    /// The thread that is building, or 0. It stands for the send queue's lock, and guards `drafts`.
    owner: AtomicUsize,
    drafts: RefCell<Vec<Draft>>,
}

impl Batch {
    pub fn is_open_on_this_thread(&self) -> bool {
        self.owner.load(Relaxed) == this_thread()
    }
}

struct Draft {
    wr: ibv_send_wr,
    data: Option<Data>,
    /// A UD or XRC WR needs a destination of its own.
    lacks_destination: bool,
}

enum Data {
    Sges(Vec<ibv_sge>),
    Inline(Vec<u8>),
}

/// Refuses the operations that a QP of this type does not have.
pub fn check_operations(qp_type: ibv_qp_type, operations: u64) -> Result {
    let profile = &SETTINGS.profile;
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let rdma =
        IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let supported = match qp_type {
        IBV_QPT_UD => sends,
        _ if profile.atomics => sends | rdma | atomics,
        _ => sends | rdma,
    };
    require(
        profile.wr_builders
            && qp_type != IBV_QPT_XRC_RECV
            && operations & !u64::from(supported) == 0,
        libc::EOPNOTSUPP,
    )
}

/// As in libmlx5, a QP gets every function of its type, whichever it asked for, and the others stay null.
pub fn install(raw: &mut ibv_qp_ex) {
    raw.wr_start = entry!(wr_start);
    raw.wr_complete = entry!(wr_complete);
    raw.wr_abort = entry!(wr_abort);
    raw.wr_send = entry!(wr_send);
    raw.wr_send_imm = entry!(wr_send_imm);
    raw.wr_set_sge = entry!(wr_set_sge);
    raw.wr_set_sge_list = entry!(wr_set_sge_list);
    raw.wr_set_inline_data = entry!(wr_set_inline_data);
    raw.wr_set_inline_data_list = entry!(wr_set_inline_data_list);
    if raw.qp_base.qp_type == IBV_QPT_UD {
        raw.wr_set_ud_addr = entry!(wr_set_ud_addr);
        return;
    }
    raw.wr_rdma_write = entry!(wr_rdma_write);
    raw.wr_rdma_write_imm = entry!(wr_rdma_write_imm);
    raw.wr_rdma_read = entry!(wr_rdma_read);
    raw.wr_atomic_cmp_swp = entry!(wr_atomic_cmp_swp);
    raw.wr_atomic_fetch_add = entry!(wr_atomic_fetch_add);
    if raw.qp_base.qp_type == IBV_QPT_XRC_SEND {
        raw.wr_set_xrc_srqn = entry!(wr_set_xrc_srqn);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Qp) -> Option<Qp> {
    qp.has_wr_builders.then_some(qp)
}

extern "C" fn wr_start(qp: Qp) {
    if qp.batch.is_open_on_this_thread() {
        abort("wr_start was not paired with wr_complete or wr_abort, which deadlocks");
    }
    post::forbid_in_poll_batch();
    while qp
        .batch
        .owner
        .compare_exchange(0, this_thread(), Acquire, Relaxed)
        .is_err()
    {
        std::thread::yield_now();
    }
}

fn require_batch(qp: Qp, call: &str) {
    if !qp.batch.is_open_on_this_thread() {
        abort(&format!("{call} without wr_start"));
    }
}

extern "C" fn wr_abort(qp: Qp) {
    require_batch(qp, "wr_abort");
    qp.batch.drafts.borrow_mut().clear();
    qp.batch.owner.store(0, Release);
}

extern "C" fn wr_complete(qp: Qp) -> c_int {
    require_batch(qp, "wr_complete");
    let drafts = qp.batch.drafts.take();
    let posted = nic::with(|nic| {
        require(!nic.removed, libc::EIO)?;
        let sends = (0..)
            .zip(&drafts)
            .map(|(earlier, draft)| draft.with_wr(|wr| post::prepare_send(qp, wr, earlier)));
        for send in sends.collect::<Result<Vec<_>>>()? {
            queue::submit(nic, qp, send);
        }
        Result::Ok(())
    });
    qp.batch.owner.store(0, Release);
    posted.err().unwrap_or(0)
}

impl Draft {
    /// Lends the `ibv_send_wr` that says the same.
    fn with_wr<T>(&self, read: impl FnOnce(&ibv_send_wr) -> T) -> T {
        let (Some(data), false) = (&self.data, self.lacks_destination) else {
            abort("a WR was built without its data or its destination, which leaves a broken WQE");
        };
        let mut wr = self.wr;
        let sges = match data {
            Data::Sges(sges) => &sges[..],
            Data::Inline(bytes) => {
                wr.send_flags |= IBV_SEND_INLINE;
                &[ibv_sge {
                    addr: bytes.as_ptr() as u64,
                    length: bytes.len() as u32,
                    lkey: 0,
                }]
            }
        };
        wr.sg_list = sges.as_ptr().cast_mut();
        wr.num_sge = sges.len() as c_int;
        read(&wr)
    }
}

/// Begins a WR. Its `wr_id` and flags are those that the QP has at this call.
fn begin(qp: Qp, opcode: ibv_wr_opcode, fill: impl FnOnce(&mut ibv_send_wr)) {
    require_batch(qp, "a WR builder");
    let mut wr = ibv_send_wr {
        wr_id: qp.raw.wr_id(),
        // Only the setter decides whether data is inline.
        send_flags: qp.raw.wr_flags() & !IBV_SEND_INLINE,
        opcode,
        ..Default::default()
    };
    fill(&mut wr);
    let lacks_destination = qp.raw.qp_type() != IBV_QPT_RC;
    qp.batch.drafts.borrow_mut().push(Draft {
        wr,
        data: None,
        lacks_destination,
    });
}

fn begin_rdma(qp: Qp, opcode: ibv_wr_opcode, rkey: u32, remote_addr: u64, imm: u32) {
    begin(qp, opcode, |wr| {
        wr.wr.rdma.remote_addr = remote_addr;
        wr.wr.rdma.rkey = rkey;
        wr.__bindgen_anon_1.imm_data = imm;
    });
}

fn begin_atomic(
    qp: Qp,
    opcode: ibv_wr_opcode,
    rkey: u32,
    remote_addr: u64,
    [compare_add, swap]: [u64; 2],
) {
    begin(qp, opcode, |wr| {
        wr.wr.atomic.remote_addr = remote_addr;
        wr.wr.atomic.rkey = rkey;
        wr.wr.atomic.compare_add = compare_add;
        wr.wr.atomic.swap = swap;
    });
}

extern "C" fn wr_send(qp: Qp) {
    begin(qp, IBV_WR_SEND, |_| ());
}

extern "C" fn wr_send_imm(qp: Qp, imm: u32) {
    begin(qp, IBV_WR_SEND_WITH_IMM, |wr| {
        wr.__bindgen_anon_1.imm_data = imm
    });
}

extern "C" fn wr_rdma_write(qp: Qp, rkey: u32, remote_addr: u64) {
    begin_rdma(qp, IBV_WR_RDMA_WRITE, rkey, remote_addr, 0);
}

extern "C" fn wr_rdma_write_imm(qp: Qp, rkey: u32, remote_addr: u64, imm: u32) {
    begin_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, remote_addr, imm);
}

extern "C" fn wr_rdma_read(qp: Qp, rkey: u32, remote_addr: u64) {
    begin_rdma(qp, IBV_WR_RDMA_READ, rkey, remote_addr, 0);
}

extern "C" fn wr_atomic_cmp_swp(qp: Qp, rkey: u32, remote_addr: u64, compare: u64, swap: u64) {
    begin_atomic(
        qp,
        IBV_WR_ATOMIC_CMP_AND_SWP,
        rkey,
        remote_addr,
        [compare, swap],
    );
}

extern "C" fn wr_atomic_fetch_add(qp: Qp, rkey: u32, remote_addr: u64, add: u64) {
    begin_atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, remote_addr, [add, 0]);
}

/// Changes the WR that was begun last.
fn amend(qp: Qp, change: impl FnOnce(&mut Draft)) {
    require_batch(qp, "a WR setter");
    match qp.batch.drafts.borrow_mut().last_mut() {
        Some(draft) => change(draft),
        None => abort("a WR setter was called before its builder"),
    }
}

fn set_data(qp: Qp, data: Data) {
    amend(qp, |draft| {
        if draft.data.replace(data).is_some() {
            abort("a WR's data was set twice");
        }
    });
}

/// # Safety
/// `start` points to `len` items, or `len` is 0.
unsafe fn items<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, len) }
}

extern "C" fn wr_set_sge(qp: Qp, lkey: u32, addr: u64, length: u32) {
    set_data(qp, Data::Sges(vec![ibv_sge { addr, length, lkey }]));
}

extern "C" fn wr_set_sge_list(qp: Qp, count: usize, list: *const ibv_sge) {
    // SAFETY: the program says that the list is this long.
    set_data(qp, Data::Sges(unsafe { items(list, count) }.to_vec()));
}

extern "C" fn wr_set_inline_data(qp: Qp, bytes: *const u8, len: usize) {
    // SAFETY: the program says that the buffer is this long.
    set_data(qp, Data::Inline(unsafe { items(bytes, len) }.to_vec()));
}

extern "C" fn wr_set_inline_data_list(qp: Qp, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the program says that the list and each of its buffers are this long.
    let parts = unsafe {
        items(list, count)
            .iter()
            .flat_map(|part| items(part.addr.cast::<u8>(), part.length))
    };
    set_data(qp, Data::Inline(parts.copied().collect()));
}

extern "C" fn wr_set_ud_addr(qp: Qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
    amend(qp, |draft| {
        draft.wr.wr.ud.ah = ah;
        draft.wr.wr.ud.remote_qpn = remote_qpn;
        draft.wr.wr.ud.remote_qkey = remote_qkey;
        draft.lacks_destination = false;
    });
}

extern "C" fn wr_set_xrc_srqn(qp: Qp, remote_srqn: u32) {
    amend(qp, |draft| {
        draft.wr.qp_type.xrc.remote_srqn = remote_srqn;
        draft.lacks_destination = false;
    });
}
