//! `ibv_modify_qp` and `ibv_query_qp`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use super::qp::Qp;
use crate::errno::{or_code, require};
use crate::nic;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::wire::queue;

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Qp, attr: &ibv_qp_attr, mask: u32) -> c_int {
    or_code(nic::set_up("ibv_modify_qp", |nic| {
        let from = qp.raw.state();
        let connected = qp.raw.qp_type() != IBV_QPT_UD;
        let to = if mask & IBV_QP_STATE == 0 {
            from
        } else {
            attr.qp_state
        };
        let needed = match (from, to) {
            (IBV_QPS_INIT, IBV_QPS_RTR) if connected => IBV_QP_AV | IBV_QP_DEST_QPN,
            (IBV_QPS_RESET | IBV_QPS_INIT, IBV_QPS_INIT) | (IBV_QPS_INIT, IBV_QPS_RTR) => 0,
            (IBV_QPS_RTR | IBV_QPS_RTS, IBV_QPS_RTS) | (_, IBV_QPS_ERR) => 0,
            _ => return Err(libc::EINVAL),
        };
        require(mask & needed == needed, libc::EINVAL)?;
        let mut qp_attr = qp.attr.borrow_mut();
        macro_rules! copy {
            ($($flag:ident => $field:ident),*) => {
                $(if mask & $flag != 0 { qp_attr.$field = attr.$field; })*
            };
        }
        copy!(IBV_QP_ACCESS_FLAGS => qp_access_flags, IBV_QP_PORT => port_num, IBV_QP_QKEY => qkey);
        copy!(IBV_QP_AV => ah_attr);
        copy!(IBV_QP_PATH_MTU => path_mtu, IBV_QP_DEST_QPN => dest_qp_num, IBV_QP_MIN_RNR_TIMER => min_rnr_timer);
        copy!(IBV_QP_TIMEOUT => timeout, IBV_QP_RETRY_CNT => retry_cnt, IBV_QP_RNR_RETRY => rnr_retry);
        copy!(IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic);
        drop(qp_attr);
        if needed != 0 {
            // Connect to the peer now, so that the first send need not wait. If there is no peer, the send times out.
            let _ = nic.fabric.peer(&nic.host, qp.destination().gid.node);
        }
        if to == IBV_QPS_ERR {
            queue::fail(nic, qp)
        } else {
            qp.set_state(to)
        }
        Ok(())
    }))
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
