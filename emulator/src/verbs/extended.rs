//! An extended CQ's poll batches and `read_*` functions. Misuse that crashes or hangs on hardware aborts here.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::cq::Cq;
use crate::clock::CLOCK;
use crate::fault::{self, FaultKind};
use crate::handle::entry;
use crate::report::abort;
use crate::shared::cqe::Cqe;
use crate::sys::*;

thread_local! {
    static OPEN_BATCHES: Cell<u32> = const { Cell::new(0) };
}

pub fn this_thread() -> usize {
    OPEN_BATCHES.with(|cell| std::ptr::from_ref(cell) as usize)
}

pub fn thread_is_in_batch() -> bool {
    OPEN_BATCHES.get() > 0
}

pub fn is_in_batch(cq: Cq) -> bool {
    cq.batch_owner.load(Relaxed) == this_thread()
}

pub fn forbid_in_batch(cq: Cq, call: &str) {
    if is_in_batch(cq) {
        abort(&format!(
            "{call} inside a poll batch: start_poll was not paired with end_poll"
        ));
    }
}

fn require_batch(cq: Cq, call: &str) {
    if !is_in_batch(cq) {
        abort(&format!("{call} without a successful start_poll"));
    }
}

pub fn install(raw: &mut ibv_cq_ex) {
    macro_rules! reader {
        ($name:ident, $flag:expr, $type:ty, $value:expr) => {{
            extern "C" fn read(cq: Cq) -> $type {
                check_read(cq, stringify!($name), $flag);
                let value: fn(&Cqe) -> $type = $value;
                value(&cq.current.borrow())
            }
            raw.$name = entry!(read);
        }};
    }
    const ALWAYS: u32 = 0;
    reader!(read_opcode, ALWAYS, u32, |current| current.opcode);
    reader!(read_vendor_err, ALWAYS, u32, |current| current.vendor_err);
    reader!(read_wc_flags, ALWAYS, u32, |current| current.flags);
    reader!(read_byte_len, IBV_WC_EX_WITH_BYTE_LEN, u32, |current| {
        current.byte_len
    });
    reader!(read_imm_data, IBV_WC_EX_WITH_IMM, u32, |current| current
        .imm);
    reader!(read_qp_num, IBV_WC_EX_WITH_QP_NUM, u32, |current| current
        .qp_num);
    reader!(read_src_qp, IBV_WC_EX_WITH_SRC_QP, u32, |current| current
        .src_qp);
    reader!(read_slid, IBV_WC_EX_WITH_SLID, u32, |current| current
        .slid
        .into());
    reader!(read_sl, IBV_WC_EX_WITH_SL, u8, |current| current.sl as u8);
    reader!(
        read_dlid_path_bits,
        IBV_WC_EX_WITH_DLID_PATH_BITS,
        u8,
        |_| 0
    );
    reader!(read_cvlan, IBV_WC_EX_WITH_CVLAN, u16, |_| 0);
    reader!(read_flow_tag, IBV_WC_EX_WITH_FLOW_TAG, u32, |_| 0);
    reader!(
        read_completion_ts,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
        u64,
        |current| CLOCK.timestamp(stamped(current))
    );
    reader!(read_completion_wallclock_ns, WALLCLOCK, u64, |current| {
        CLOCK.wallclock(stamped(current))
    });
    raw.read_tm_info = entry!(read_tm_info);
    raw.start_poll = entry!(start_poll);
    raw.next_poll = entry!(next_poll);
    raw.end_poll = entry!(end_poll);
}

const WALLCLOCK: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

fn check_read(cq: Cq, reader: &str, flag: u32) {
    if cq.wc_flags.unwrap_or(0) & flag != flag {
        abort(&format!(
            "{reader} on a CQ where that field was not requested"
        ));
    }
    require_batch(cq, reader);
}

fn stamped(completion: &Cqe) -> &Cqe {
    if completion.status != IBV_WC_SUCCESS {
        abort("a timestamp was read from a failed completion");
    }
    completion
}

extern "C" fn read_tm_info(cq: Cq, info: &mut ibv_wc_tm_info) {
    check_read(cq, "read_tm_info", IBV_WC_EX_WITH_TM_INFO);
    let current = cq.current.borrow();
    *info = ibv_wc_tm_info {
        tag: current.tag,
        priv_: current.app_ctx,
    };
}

extern "C" fn start_poll(cq: Cq, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    let Some(attr) = attr else {
        abort("start_poll with a null attribute")
    };
    if attr.comp_mask != 0 {
        return libc::EINVAL;
    }
    forbid_in_batch(cq, "start_poll");
    while cq
        .batch_owner
        .compare_exchange(0, this_thread(), Acquire, Relaxed)
        .is_err()
    {
        if cq.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
            abort("two threads are polling a single-threaded CQ");
        }
        std::thread::yield_now();
    }
    let wallclock = cq.wc_flags.unwrap_or(0) & WALLCLOCK != 0;
    let busy = |kind| wallclock && fault::triggered(kind, "start_poll", None).is_some();
    let taken = cq.when_ready(|nic| {
        if busy(FaultKind::Busy) {
            return Err(libc::EBUSY);
        }
        let completion = cq.pop(nic).ok_or(libc::EBUSY)?;
        if busy(FaultKind::BusyLose) {
            return Err(libc::EBUSY);
        }
        Ok(completion)
    });
    match taken.unwrap_or(Err(libc::ENOENT)) {
        Ok(completion) => {
            OPEN_BATCHES.set(OPEN_BATCHES.get() + 1);
            present(cq, completion)
        }
        Err(errno) => {
            cq.batch_owner.store(0, Release);
            errno
        }
    }
}

extern "C" fn next_poll(cq: Cq) -> c_int {
    require_batch(cq, "next_poll");
    match cq.when_ready(|nic| cq.pop(nic)).flatten() {
        Some(completion) => present(cq, completion),
        None => libc::ENOENT,
    }
}

extern "C" fn end_poll(cq: Cq) {
    require_batch(cq, "end_poll");
    OPEN_BATCHES.set(OPEN_BATCHES.get() - 1);
    cq.batch_owner.store(0, Release);
}

fn present(cq: Cq, completion: Cqe) -> c_int {
    cq.raw.set_wr_id(completion.wr_id);
    cq.raw.set_status(completion.status);
    cq.current.replace(completion);
    0
}
