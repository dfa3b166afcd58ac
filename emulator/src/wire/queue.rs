//! A QP's requests in order: sending, waiting, giving up and flushing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::request::Request;
use super::transmit::{Timing, transmit};
use super::{Setback, express};
use crate::clock::{self, NEVER};
use crate::fault::{self, Kind};
use crate::nic::Nic;
use crate::settings::SETTINGS;
use crate::shared::completion::{Completion, FREES_RECEIVE, FREES_SENDS};
use crate::shared::directory::{LINK_DOWN, LINK_SILENT};
use crate::sys::*;
use crate::verbs::cq::Cq;
use crate::verbs::qp::Qp;

/// How often waiting sends are tried again when nobody polls.
const RETRY_NS: u64 = 1_000_000;
/// The RNR timer that rdma_cm sets.
const RNR_TIMER_NS: u64 = 655_360_000;
const UNLIMITED_RNR_RETRIES: u8 = 7;

pub fn submit(nic: &mut Nic, qp: Qp, mut request: Request) {
    let len = Some(request.len);
    request.draw_faults(qp.raw.qp_type() == IBV_QPT_UD);
    qp.backlog.borrow_mut().push_back(request);
    if qp.backlog.borrow().len() == 1 {
        advance(nic, qp);
    }
    for (kind, state) in [(Kind::LinkDown, LINK_DOWN), (Kind::LinkSilent, LINK_SILENT)] {
        if fault::strikes(kind, "after a message", len).is_some() {
            nic.host.directory.link.store(state, SeqCst);
        }
    }
    if let Some(fault) = fault::strikes(Kind::Signal, "after a message", len) {
        fault.send_signal();
    }
    if fault::strikes(Kind::Remove, "after a message", len).is_some() {
        nic.remove_device();
    }
}

/// A function, so that the borrow ends before the body of a `while let`.
fn next_request(qp: Qp) -> Option<Request> {
    qp.backlog.borrow_mut().pop_front()
}

/// Does as much of a QP's work as can be done now.
pub fn advance(nic: &mut Nic, qp: Qp) {
    express::suspend(qp);
    while !qp.has_failed()
        && let Some(mut request) = next_request(qp)
    {
        let (status, vendor_err) = match transmit(nic, qp, &request) {
            Ok(timing) => {
                complete(nic, qp, &request, timing, IBV_WC_SUCCESS, 0);
                continue;
            }
            Err(Setback::Failed(status, vendor_err)) => (status, vendor_err),
            Err(setback) => match give_up(nic, qp, &mut request, setback) {
                Some(status) => (status, 0),
                None => {
                    qp.backlog.borrow_mut().push_front(request);
                    return make_restless(nic, qp);
                }
            },
        };
        let now = clock::now();
        complete(
            nic,
            qp,
            &request,
            Timing {
                left: now,
                due: now,
            },
            status,
            vendor_err,
        );
        enter_error_state(nic, qp);
    }
    nic.restless.remove(&qp.raw.qp_num());
    if qp.has_failed() {
        flush(nic, qp)
    } else {
        express::reopen(qp)
    }
}

/// The status with which a request ends, once it has waited for as long as the QP's retries allow.
fn give_up(nic: &Nic, qp: Qp, request: &mut Request, setback: Setback) -> Option<ibv_wc_status> {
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
    let (patience, status) = match setback {
        Setback::NoReceive if rnr_retry != UNLIMITED_RNR_RETRIES => (
            u64::from(rnr_retry) * RNR_TIMER_NS,
            IBV_WC_RNR_RETRY_EXC_ERR,
        ),
        Setback::NoAnswer if timeout != 0 && !silent => (
            (4096 << timeout.min(31)) * (u64::from(retry_cnt) + 1),
            IBV_WC_RETRY_EXC_ERR,
        ),
        _ => (NEVER, IBV_WC_SUCCESS),
    };
    let now = clock::now();
    let since = match request.waiting {
        Some((earlier, since)) if earlier == setback => since,
        _ => now,
    };
    request.waiting = Some((setback, since));
    (now - since >= patience).then_some(status)
}

fn complete(
    nic: &mut Nic,
    qp: Qp,
    request: &Request,
    timing: Timing,
    status: ibv_wc_status,
    vendor_err: u32,
) {
    qp.last_due.set(qp.last_due.get().max(timing.due));
    qp.unreported.update(|n| n + 1);
    if !request.signalled && status == IBV_WC_SUCCESS {
        return;
    }
    let Some(cq) = qp.send_cq else {
        return;
    };
    let completion = Completion {
        due: qp.last_due.get(),
        posted: timing.left,
        wr_id: request.wr_id,
        status,
        vendor_err,
        opcode: request.opcode(),
        byte_len: request.len,
        qp_num: qp.raw.qp_num(),
        round_trip_ns: (timing.due - timing.left) as u32,
        frees: FREES_SENDS,
        queue: qp.raw.qp_num(),
        amount: qp.unreported.take(),
        ..Completion::default()
    };
    if qp.express.eligible && status == IBV_WC_SUCCESS {
        cq.express
            .sent
            .add(completion.wr_id, completion.qp_num, completion.opcode);
    } else {
        cq.add(nic, completion);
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
    if qp.belongs_to_poller() {
        make_restless(nic, qp)
    } else {
        advance(nic, qp)
    }
}

fn flush(nic: &mut Nic, qp: Qp) {
    let now = clock::now();
    while let Some(request) = next_request(qp) {
        complete(
            nic,
            qp,
            &request,
            Timing {
                left: now,
                due: now,
            },
            IBV_WC_WR_FLUSH_ERR,
            0,
        );
    }
    let (Some(cq), None) = (qp.recv_cq, qp.srq) else {
        return;
    };
    cq.collect(nic);
    qp.flushed.set(true);
    while qp.arrived.get() != qp.posted.get() {
        let completion = Completion {
            due: qp.last_arrival.get().max(now),
            wr_id: qp.endpoint.ring().peek(qp.arrived.get()).0,
            status: IBV_WC_WR_FLUSH_ERR,
            qp_num: qp.raw.qp_num(),
            frees: FREES_RECEIVE,
            queue: qp.raw.qp_num(),
            ..Completion::default()
        };
        qp.arrived.update(|n| n.wrapping_add(1));
        cq.add(nic, completion);
    }
}

fn make_restless(nic: &mut Nic, qp: Qp) {
    nic.restless.insert(qp.raw.qp_num());
    for cq in [qp.send_cq, qp.recv_cq].into_iter().flatten() {
        cq.restless.store(true, Relaxed);
    }
    if !qp.belongs_to_poller() {
        nic.fabric.wake_at(clock::now() + RETRY_NS);
    }
}

pub fn retry_for_poller(nic: &mut Nic, cq: Cq) {
    cq.restless.store(false, Relaxed);
    retry(nic, |qp| qp.send_cq == Some(cq) || qp.recv_cq == Some(cq));
}

pub fn retry_in_background(nic: &mut Nic) {
    retry(nic, |qp| !qp.belongs_to_poller());
}

fn retry(nic: &mut Nic, wanted: impl Fn(Qp) -> bool) {
    let mut from = 0;
    while let Some(&number) = nic.restless.range(from..).next() {
        from = number + 1;
        let qp = nic.qps[&number];
        if wanted(qp) {
            advance(nic, qp);
        }
    }
}
