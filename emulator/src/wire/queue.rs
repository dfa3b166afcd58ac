//! A QP's send queue: transmitting WRs in order, retrying, timing out and flushing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::TransmitError;
use super::send_wr::{Payload, SendWr};
use super::transmit::{Timing, transmit};
use crate::clock::{self, NEVER};
use crate::fault::{self, FaultKind};
use crate::nic::Nic;
use crate::settings::SETTINGS;
use crate::shared::cqe::{Cqe, FREES_RECEIVE, FREES_SENDS};
use crate::shared::directory::{LINK_DOWN, LINK_SILENT};
use crate::sys::*;
use crate::verbs::cq::Cq;
use crate::verbs::qp::Qp;
use crate::verbs::scatter_to_cqe;

/// How often waiting WRs are retried when no thread polls.
const RETRY_NS: u64 = 1_000_000;
const UNLIMITED_RNR_RETRIES: u8 = 7;

pub fn submit(nic: &mut Nic, qp: Qp, mut wr: SendWr) {
    let len = Some(wr.len);
    wr.assign_faults(qp.raw.qp_type() == IBV_QPT_UD);
    qp.unpolled_sends.update(|n| n.wrapping_add(1));
    let follows_flight = qp
        .pending_sends
        .borrow()
        .back()
        .is_some_and(|last| last.transmitted.is_some());
    wr.transmitted = follows_flight.then(clock::now);
    qp.pending_sends.borrow_mut().push_back(wr);
    if follows_flight || qp.pending_sends.borrow().len() == 1 {
        advance(nic, qp);
    }
    let triggered = |nic: &mut Nic, kind| {
        fault::triggered(kind, "after a message", len).inspect(|_| land_writes(nic, qp))
    };
    for (kind, state) in [
        (FaultKind::LinkDown, LINK_DOWN),
        (FaultKind::LinkSilent, LINK_SILENT),
    ] {
        if triggered(nic, kind).is_some() {
            nic.host.directory.link.store(state, SeqCst);
        }
    }
    if let Some(fault) = triggered(nic, FaultKind::Signal) {
        fault.send_signal();
    }
    if triggered(nic, FaultKind::Remove).is_some() {
        nic.remove_device();
    }
}

/// When the QP's oldest WR arrives, if it is a write in flight.
fn next_arrival(qp: Qp) -> Option<u64> {
    match qp.pending_sends.borrow().front()?.waiting? {
        (TransmitError::InFlight(arrives), _) => Some(arrives),
        _ => None,
    }
}

/// Waits for the writes in flight, so that a fault which follows a message does not overtake it.
fn land_writes(nic: &mut Nic, qp: Qp) {
    while let Some(arrives) = next_arrival(qp) {
        std::thread::sleep(Duration::from_nanos(arrives.saturating_sub(clock::now())));
        advance(nic, qp);
    }
}

/// Puts back a WR that must wait. The WRs behind it leave when it does, and are sent again if it is.
fn put_back(qp: Qp, wr: SendWr, transmitted: Option<u64>) {
    let has_changed = wr.transmitted != transmitted;
    let mut pending = qp.pending_sends.borrow_mut();
    pending.push_front(wr);
    if has_changed {
        pending
            .iter_mut()
            .for_each(|wr| wr.transmitted = transmitted);
    }
}

/// Takes the oldest waiting WR. This is a function so that the borrow ends before the body of a `while let`.
fn next_pending_send(qp: Qp) -> Option<SendWr> {
    qp.pending_sends.borrow_mut().pop_front()
}

/// Transmits a QP's waiting WRs until one must wait, and flushes them if the QP has failed.
pub fn advance(nic: &mut Nic, qp: Qp) {
    if !qp.has_failed() && next_arrival(qp).is_some_and(|arrives| arrives > clock::now()) {
        return schedule_retry(nic, qp);
    }
    while !qp.has_failed()
        && let Some(mut wr) = next_pending_send(qp)
    {
        let posted = wr.transmitted.unwrap_or_else(clock::now);
        let (status, vendor_err) = match transmit(nic, qp, &wr, posted) {
            Ok(timing) => {
                complete(nic, qp, &wr, timing, IBV_WC_SUCCESS, 0);
                continue;
            }
            Err(TransmitError::Failed(status, vendor_err)) => (status, vendor_err),
            Err(error @ TransmitError::InFlight(_)) => {
                wr.waiting = Some((error, posted));
                put_back(qp, wr, Some(posted));
                return schedule_retry(nic, qp);
            }
            Err(error) => match retry_exceeded_status(nic, qp, &mut wr, error) {
                Some(status) => (status, 0),
                None => {
                    put_back(qp, wr, None);
                    return schedule_retry(nic, qp);
                }
            },
        };
        let now = clock::now();
        complete(
            nic,
            qp,
            &wr,
            Timing {
                posted: now,
                due: now,
            },
            status,
            vendor_err,
        );
        enter_error_state(nic, qp);
    }
    nic.qps_to_retry.remove(&qp.raw.qp_num());
    if qp.has_failed() {
        flush(nic, qp);
    }
}

/// The error status for a WR that has used up its RNR or transport retries, or `None` if it may wait longer.
fn retry_exceeded_status(
    nic: &Nic,
    qp: Qp,
    wr: &mut SendWr,
    error: TransmitError,
) -> Option<ibv_wc_status> {
    let ibv_qp_attr {
        timeout,
        retry_cnt,
        rnr_retry,
        ..
    } = *qp.attr.borrow();
    let routes = qp.routes.borrow();
    let peers = routes.values().map(|route| &route.peer.host);
    let silent = peers
        .chain([&nic.host])
        .any(|host| host.directory.link.load(SeqCst) == LINK_SILENT);
    let rnr_timer = routes
        .get(&wr.destination)
        .map_or(0, |route| route.qp.connection.min_rnr_timer.load(Relaxed));
    let (timeout_ns, status) = match error {
        TransmitError::Rnr if rnr_retry != UNLIMITED_RNR_RETRIES => (
            u64::from(rnr_retry) * rnr_timer_ns(rnr_timer),
            IBV_WC_RNR_RETRY_EXC_ERR,
        ),
        TransmitError::NoAck if timeout != 0 && !silent => (
            (4096 << timeout.min(31)) * (u64::from(retry_cnt) + 1),
            IBV_WC_RETRY_EXC_ERR,
        ),
        _ => (NEVER, IBV_WC_SUCCESS),
    };
    let now = clock::now();
    let since = match wr.waiting {
        Some((earlier, since)) if earlier == error => since,
        _ => now,
    };
    wr.waiting = Some((error, since));
    (now - since >= timeout_ns).then_some(status)
}

/// Decodes `min_rnr_timer`. From 2 on, the time doubles every second code, and 0 (rdma_cm's) stands for 32.
fn rnr_timer_ns(code: u8) -> u64 {
    match if code == 0 { 32 } else { code } {
        1 => 10_000,
        code => (20_000 + 10_000 * u64::from(code % 2)) << (code / 2 - 1),
    }
}

fn complete(
    nic: &mut Nic,
    qp: Qp,
    wr: &SendWr,
    timing: Timing,
    status: ibv_wc_status,
    vendor_err: u32,
) {
    qp.last_send_due.set(qp.last_send_due.get().max(timing.due));
    qp.unsignalled_sends.update(|n| n + 1);
    if !wr.signalled && status == IBV_WC_SUCCESS {
        return;
    }
    let Some(cq) = qp.send_cq else {
        return;
    };
    let completion = Cqe {
        due: qp.last_send_due.get(),
        posted: timing.posted,
        wr_id: wr.wr_id,
        status,
        vendor_err,
        opcode: wr.opcode(),
        scatter_to: scatter_address(nic, qp, wr),
        byte_len: wr.len,
        qp_num: qp.raw.qp_num(),
        round_trip_ns: (timing.due - timing.posted) as u32,
        frees: FREES_SENDS,
        queue: qp.raw.qp_num(),
        amount: qp.unsignalled_sends.take(),
        ..Cqe::default()
    };
    cq.add(nic, completion);
}

/// Where polling would copy the response to a read or an atomic, or 0.
fn scatter_address(nic: &Nic, qp: Qp, wr: &SendWr) -> u64 {
    match &wr.payload {
        Payload::Registered(sges)
            if wr.has_response() && qp.mapped.scatters_to_cqe.load(Relaxed) != 0 =>
        {
            scatter_to_cqe::address(&nic.host.directory, &sges[0], wr.len as usize)
        }
        _ => 0,
    }
}

fn enter_error_state(nic: &mut Nic, qp: Qp) {
    qp.set_state(IBV_QPS_ERR);
    if !qp.failed.swap(true, SeqCst) && SETTINGS.profile.is_iwarp() {
        crate::cm::connect::stream_ended(nic, qp);
    }
}

/// Puts a QP into the error state, from any thread.
pub fn fail(nic: &mut Nic, qp: Qp) {
    enter_error_state(nic, qp);
    advance(nic, qp);
}

fn flush(nic: &mut Nic, qp: Qp) {
    let now = clock::now();
    while let Some(wr) = next_pending_send(qp) {
        complete(
            nic,
            qp,
            &wr,
            Timing {
                posted: now,
                due: now,
            },
            IBV_WC_WR_FLUSH_ERR,
            0,
        );
    }
    if qp.srq.is_some() {
        return;
    }
    let Some(cq) = qp.recv_cq else {
        return;
    };
    cq.collect(nic);
    qp.flushed.set(true);
    while qp.recvs_completed.get() != qp.recvs_posted.get() {
        let completion = Cqe {
            due: qp.last_recv_due.get().max(now),
            wr_id: qp.mapped.recv_ring().peek(qp.recvs_completed.get()).0,
            status: IBV_WC_WR_FLUSH_ERR,
            qp_num: qp.raw.qp_num(),
            frees: FREES_RECEIVE,
            queue: qp.raw.qp_num(),
            ..Cqe::default()
        };
        qp.recvs_completed.update(|n| n.wrapping_add(1));
        cq.add(nic, completion);
    }
}

fn schedule_retry(nic: &mut Nic, qp: Qp) {
    nic.qps_to_retry.insert(qp.raw.qp_num());
    for cq in [qp.send_cq, qp.recv_cq].into_iter().flatten() {
        cq.needs_retry.store(true, Relaxed);
    }
    // A polling thread lands its own writes, and waking the service thread for each would slow it down.
    let may_sleep = qp.cqs().any(Cq::has_channel);
    let arrives = next_arrival(qp).filter(|_| may_sleep);
    nic.fabric
        .wake_at(arrives.unwrap_or_else(|| clock::now() + RETRY_NS));
}

pub fn retry_for_poller(nic: &mut Nic, cq: Cq) {
    cq.needs_retry.store(false, Relaxed);
    retry(nic, |qp| qp.send_cq == Some(cq) || qp.recv_cq == Some(cq));
}

pub fn retry_in_background(nic: &mut Nic) {
    retry(nic, |_| true);
}

fn retry(nic: &mut Nic, wanted: impl Fn(Qp) -> bool) {
    let mut from = 0;
    while let Some(&number) = nic.qps_to_retry.range(from..).next() {
        from = number + 1;
        let qp = nic.qps[&number];
        if wanted(qp) {
            advance(nic, qp);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_timers_are_those_of_the_specification() {
        let microseconds = [0, 1, 2, 5, 12, 31].map(|code| super::rnr_timer_ns(code) / 1000);
        assert_eq!(microseconds, [655_360, 10, 20, 60, 640, 491_520]);
    }
}
