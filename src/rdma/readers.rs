//! Reading completions out of an extended CQ, where each field costs a call.

use std::ffi::c_int;

use super::{Completions, CqeExtras, CqeFields};
use crate::sys;

/// Whether the CQ has a function to read each of `fields`. The inline readers in verbs.h do not
/// check for null, and a provider may accept a flag without supplying its reader.
pub(super) fn has_readers(cq: &sys::ibv_cq_ex, fields: CqeFields) -> bool {
    let always = cq.start_poll.is_some() && cq.next_poll.is_some() && cq.end_poll.is_some();
    [
        (CqeFields::NONE, always && cq.read_vendor_err.is_some()),
        (CqeFields::OPCODE, cq.read_opcode.is_some()),
        (CqeFields::FLAGS, cq.read_wc_flags.is_some()),
        (CqeFields::BYTE_LEN, cq.read_byte_len.is_some()),
        (CqeFields::IMM, cq.read_imm_data.is_some()),
        (CqeFields::QP_NUM, cq.read_qp_num.is_some()),
        (CqeFields::SRC_QP, cq.read_src_qp.is_some()),
        (CqeFields::SLID, cq.read_slid.is_some()),
        (CqeFields::SL, cq.read_sl.is_some()),
        (CqeFields::DLID_PATH_BITS, cq.read_dlid_path_bits.is_some()),
        (CqeFields::TIMESTAMP, cq.read_completion_ts.is_some()),
        (
            CqeFields::WALLCLOCK,
            cq.read_completion_wallclock_ns.is_some(),
        ),
        (CqeFields::CVLAN, cq.read_cvlan.is_some()),
        (CqeFields::FLOW_TAG, cq.read_flow_tag.is_some()),
        (CqeFields::TM_INFO, cq.read_tm_info.is_some()),
    ]
    .into_iter()
    .all(|(field, present)| present || !fields.contains(field))
}

/// # Safety
/// `cq` has passed [`has_readers`], and is not inside a poll.
#[inline(always)]
pub(super) unsafe fn start_poll(cq: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { (*cq).start_poll.unwrap_unchecked()(cq, &mut sys::ibv_poll_cq_attr { comp_mask: 0 }) }
}

/// Reads CQEs until `found` is full or `next_poll` fails, and then ends the poll. Returns the last
/// status of `next_poll`, or 0.
///
/// # Safety
/// A poll of `cq` has just started, and it has a reader for each of `wanted`.
#[inline(never)]
pub(super) unsafe fn read_batch(
    cq: *mut sys::ibv_cq_ex,
    wanted: impl Fn() -> CqeFields,
    found: &mut Completions,
) -> c_int {
    let entries = found.entries.as_mut_ptr_range();
    let mut status = 0;
    let mut entry = entries.start;
    let mut extras = found.extras.as_mut_ptr();
    // SAFETY: the caller's promise. Fields are read only after a start or a next that succeeded, and `found` has room
    // for at least one completion, and extras for each.
    unsafe {
        while status == 0 {
            read_current(cq, wanted(), &mut (*entry).0, &mut *extras);
            entry = entry.add(1);
            extras = extras.add(1);
            if entry == entries.end {
                break;
            }
            status = (*cq).next_poll.unwrap_unchecked()(cq);
        }
        (*cq).end_poll.unwrap_unchecked()(cq);
        found.len = entry.offset_from_unsigned(entries.start);
    }
    status
}

/// Copies one field, if it is among those wanted.
macro_rules! read_field {
    ($cq:ident, $wanted:ident, $field:ident, $reader:ident => $destination:expr) => {
        if $wanted.contains(CqeFields::$field) {
            $destination = (*$cq).$reader.unwrap_unchecked()($cq) as _;
        }
    };
}

/// # Safety
/// `cq` is inside a poll, and has a reader for each of `wanted`.
#[inline(always)]
pub(super) unsafe fn read_current(
    cq: *mut sys::ibv_cq_ex,
    wanted: CqeFields,
    wc: &mut sys::ibv_wc,
    extras: &mut CqeExtras,
) {
    // SAFETY: the caller's promise.
    unsafe {
        (wc.wr_id, wc.status) = ((*cq).wr_id, (*cq).status);
        if wc.status != sys::IBV_WC_SUCCESS {
            return read_failure(cq, wanted, wc);
        }
        read_field!(cq, wanted, BYTE_LEN, read_byte_len => wc.byte_len);
        read_field!(cq, wanted, TIMESTAMP, read_completion_ts => extras.ticks);
        if wanted.difference(CqeFields::BYTE_LEN | CqeFields::TIMESTAMP) != CqeFields::NONE {
            read_uncommon(cq, wanted, wc, extras);
        }
    }
}

/// Reads only what is valid in a failed completion.
///
/// # Safety
/// As for `read_current`.
#[cold]
unsafe fn read_failure(cq: *mut sys::ibv_cq_ex, wanted: CqeFields, wc: &mut sys::ibv_wc) {
    // SAFETY: the caller's promise.
    unsafe {
        read_field!(cq, wanted, QP_NUM, read_qp_num => wc.qp_num);
        wc.vendor_err = (*cq).read_vendor_err.unwrap_unchecked()(cq);
    }
}

/// # Safety
/// As for `read_current`.
#[inline(never)]
unsafe fn read_uncommon(
    cq: *mut sys::ibv_cq_ex,
    wanted: CqeFields,
    wc: &mut sys::ibv_wc,
    extras: &mut CqeExtras,
) {
    // SAFETY: the caller's promise.
    unsafe {
        read_field!(cq, wanted, QP_NUM, read_qp_num => wc.qp_num);
        read_field!(cq, wanted, WALLCLOCK, read_completion_wallclock_ns => extras.wallclock);
        read_field!(cq, wanted, OPCODE, read_opcode => wc.opcode);
        read_field!(cq, wanted, FLAGS, read_wc_flags => wc.wc_flags);
        read_field!(cq, wanted, IMM, read_imm_data => wc.__bindgen_anon_1.imm_data);
        read_field!(cq, wanted, SRC_QP, read_src_qp => wc.src_qp);
        read_field!(cq, wanted, SLID, read_slid => wc.slid);
        read_field!(cq, wanted, SL, read_sl => wc.sl);
        read_field!(cq, wanted, DLID_PATH_BITS, read_dlid_path_bits => wc.dlid_path_bits);
        read_field!(cq, wanted, CVLAN, read_cvlan => extras.cvlan);
        read_field!(cq, wanted, FLOW_TAG, read_flow_tag => extras.flow_tag);
        if wanted.contains(CqeFields::TM_INFO) {
            let mut matched = sys::ibv_wc_tm_info::default();
            (*cq).read_tm_info.unwrap_unchecked()(cq, &mut matched);
            extras.tag = matched.tag;
        }
    }
}
