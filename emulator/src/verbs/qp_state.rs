//! `ibv_modify_qp` and `ibv_query_qp`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use super::qp::Qp;
use super::{address, transitions};
use crate::errno::{Result, or_code, require};
use crate::nic::{self, Nic};
use crate::profile::MAX_RD_ATOMIC;
use crate::report;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::wire::queue;

/// QP numbers and PSNs have 24 bits, and the kernel drops the rest.
const LOW_24_BITS: u32 = 0xff_ffff;

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Qp, attr: &ibv_qp_attr, mask: u32) -> c_int {
    or_code(nic::set_up("ibv_modify_qp", |nic| {
        modify(nic, qp, attr, mask)
    }))
}

fn modify(nic: &mut Nic, qp: Qp, attr: &ibv_qp_attr, mask: u32) -> Result {
    let from = qp.raw.state();
    let to = if mask & IBV_QP_STATE == 0 {
        from
    } else {
        attr.qp_state
    };
    let mask = transitions::check(qp.raw.qp_type(), from, to, mask)?;
    check_values(attr, mask)?;
    if SETTINGS.profile.is_iwarp() {
        // An iWARP QP can send only over the TCP connection that rdma_cm gives it.
        require(to != IBV_QPS_RTS || from == IBV_QPS_RTS, libc::EINVAL)?;
    } else if mask & IBV_QP_AV != 0 {
        qp.av.set(nic.resolve(&attr.ah_attr)?);
    }
    store(&mut qp.attr.borrow_mut(), attr, mask);
    if to == IBV_QPS_RTR {
        report::note_call(|| {
            let attr = qp.attr.borrow();
            format!(
                "modify_qp qp={} pkey_index={} path_mtu={} {}",
                qp.raw.qp_num(),
                attr.pkey_index,
                if attr.path_mtu == 0 {
                    0
                } else {
                    128 << attr.path_mtu
                },
                address::describe(&attr.ah_attr)
            )
        });
    }
    match to {
        IBV_QPS_ERR => queue::fail(nic, qp),
        IBV_QPS_RESET => reset(nic, qp),
        _ => qp.set_state(to),
    }
    Ok(())
}

fn check_values(attr: &ibv_qp_attr, mask: u32) -> Result {
    require(mask & IBV_QP_ALT_PATH == 0, libc::EOPNOTSUPP)?;
    let checks = [
        (IBV_QP_PORT, attr.port_num == 1),
        (
            IBV_QP_PKEY_INDEX,
            usize::from(attr.pkey_index) < SETTINGS.pkeys.len(),
        ),
        // A path MTU above the port's active one is accepted, and its larger packets are lost.
        (
            IBV_QP_PATH_MTU,
            (IBV_MTU_256..=IBV_MTU_4096).contains(&attr.path_mtu),
        ),
        (IBV_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic <= MAX_RD_ATOMIC),
        (
            IBV_QP_MAX_DEST_RD_ATOMIC,
            attr.max_dest_rd_atomic <= MAX_RD_ATOMIC,
        ),
    ];
    let is_valid = |(flag, in_range)| mask & flag == 0 || in_range;
    require(checks.into_iter().all(is_valid), libc::EINVAL)
}

/// Copies the attributes in `mask`. As on mlx5, a value too wide for its field loses its upper bits.
fn store(kept: &mut ibv_qp_attr, given: &ibv_qp_attr, mask: u32) {
    macro_rules! copy {
        ($($flag:ident => $field:ident $(& $bits:expr)?,)*) => {
            $(if mask & $flag != 0 { kept.$field = given.$field $(& $bits)?; })*
        };
    }
    copy! {
        IBV_QP_ACCESS_FLAGS => qp_access_flags,
        IBV_QP_PKEY_INDEX => pkey_index,
        IBV_QP_PORT => port_num,
        IBV_QP_QKEY => qkey,
        IBV_QP_AV => ah_attr,
        IBV_QP_PATH_MTU => path_mtu,
        IBV_QP_DEST_QPN => dest_qp_num & LOW_24_BITS,
        IBV_QP_RQ_PSN => rq_psn & LOW_24_BITS,
        IBV_QP_SQ_PSN => sq_psn & LOW_24_BITS,
        IBV_QP_MIN_RNR_TIMER => min_rnr_timer & 31,
        IBV_QP_TIMEOUT => timeout & 31,
        IBV_QP_RETRY_CNT => retry_cnt & 7,
        IBV_QP_RNR_RETRY => rnr_retry & 7,
        IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
        IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
    }
}

/// Empties both queues without completions, and forgets the attributes.
fn reset(nic: &mut Nic, qp: Qp) {
    qp.attr.take();
    qp.av.take();
    qp.set_state(IBV_QPS_RESET);
    qp.pending_sends.take();
    for cq in qp.cqs() {
        cq.collect(nic);
    }
    qp.purge_cqes(nic);
    qp.routes.take();
    qp.unpolled_sends.set(0);
    qp.unsignalled_sends.set(0);
    let posted = qp.recvs_posted.get();
    qp.mapped.taken.store(posted, SeqCst);
    qp.recvs_completed.set(posted);
    qp.recvs_polled.set(posted);
    qp.flushed.set(false);
    qp.failed.store(false, SeqCst);
    // Collecting a failed receive has put the QP into the error state.
    qp.set_state(IBV_QPS_RESET);
}

/// With flag 1 the answer is a mask, whose two bits mean whole messages and aligned 128 bytes.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(qp: Qp, _: ibv_wr_opcode, flags: u32) -> c_int {
    // libibverbs promises nothing on other processors, which may reorder the CPU's reads.
    let is_ordered = cfg!(any(target_arch = "x86", target_arch = "x86_64"))
        && SETTINGS.profile.data_in_order
        && qp.mapped.state.load(SeqCst) == IBV_QPS_RTS;
    match flags {
        0 if is_ordered => 1,
        1 if is_ordered => 0b11,
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Qp,
    attr: &mut ibv_qp_attr,
    _mask: u32,
    init: &mut ibv_qp_init_attr,
) -> c_int {
    or_code(nic::set_up("ibv_query_qp", |_| {
        let state = qp.mapped.state.load(SeqCst);
        let cap = qp.cap;
        *attr = ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            cap,
            ..*qp.attr.borrow()
        };
        // irdma's driver does not use the ACK timeout, and leaves it 0 here.
        if SETTINGS.profile.name.starts_with("irdma") {
            attr.timeout = 0;
        }
        *init = ibv_qp_init_attr {
            qp_context: qp.raw.qp_context(),
            send_cq: qp.raw.send_cq(),
            recv_cq: qp.raw.recv_cq(),
            srq: qp.raw.srq(),
            cap,
            qp_type: qp.raw.qp_type(),
            sq_sig_all: qp.signal_all.into(),
        };
        Ok(())
    }))
}
