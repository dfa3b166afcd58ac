//! Which attributes each change of a QP's state must have and may have, as Linux enforces them.

use crate::errno::{Result, require};
use crate::sys::*;

/// What only a QP that answers requests has, and what only one that makes them has.
const RESPONDER: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
const REQUESTER: u32 = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;

/// Checks a transition, and returns the attributes of `mask` that take effect.
pub fn check(qp_type: ibv_qp_type, from: ibv_qp_state, to: ibv_qp_state, mask: u32) -> Result<u32> {
    // Each half of an XRC connection ignores the other half's attributes.
    let ignored = match qp_type {
        IBV_QPT_XRC_SEND => RESPONDER,
        IBV_QPT_XRC_RECV => REQUESTER,
        _ => 0,
    };
    let (required, optional) = attributes(qp_type == IBV_QPT_UD, from, to)?;
    let (required, mask) = (required & !ignored, mask & !ignored);
    require(
        mask & required == required && mask & !(required | optional | IBV_QP_STATE) == 0,
        libc::EINVAL,
    )?;
    Ok(mask)
}

/// The required and the optional attributes.
fn attributes(datagrams: bool, from: ibv_qp_state, to: ibv_qp_state) -> Result<(u32, u32)> {
    let protection = if datagrams {
        IBV_QP_QKEY
    } else {
        IBV_QP_ACCESS_FLAGS
    };
    let connected = |attributes| if datagrams { 0 } else { attributes };
    let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | protection;
    let running = IBV_QP_CUR_STATE
        | protection
        | connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE | IBV_QP_MIN_RNR_TIMER);
    Ok(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (initial, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, initial),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | RESPONDER),
            IBV_QP_PKEY_INDEX | protection | connected(IBV_QP_ALT_PATH),
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (
            IBV_QP_SQ_PSN | connected(IBV_QP_TIMEOUT | REQUESTER),
            running,
        ),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => return Err(libc::EOPNOTSUPP),
        (IBV_QPS_RESET, IBV_QPS_ERR) => return Err(libc::EINVAL),
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        _ => return Err(libc::EINVAL),
    })
}
