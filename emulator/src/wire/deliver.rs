//! The responder's work: choosing a receive WR, filling its buffers and writing its CQE.

use std::sync::atomic::Ordering::Relaxed;

use super::route::Route;
use super::{TransmitError, TransmitResult, failed};
use crate::fabric::message::{Message, WAKE};
use crate::fabric::peer::AccessError;
use crate::nic::Nic;
use crate::profile::{MIN_TAG_RECEIVES, Quirk};
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::cq::RemoteCq;
use crate::shared::cqe::*;
use crate::shared::queue::RecvWr;
use crate::shared::tags::{TagMatch, Tags};
use crate::sys::*;
use crate::verbs::scatter_to_cqe;

/// A message to be delivered into a receive WR.
pub struct Arrival<'a> {
    /// The receiver's CQE, with the fields that the sender knows.
    pub completion: Cqe,
    pub bytes: &'a [u8],
    /// The length that the sender posted, which a fault's `len=` is compared with.
    pub posted_len: usize,
    /// Makes the receive fail with this status.
    pub forced_error: Option<ibv_wc_status>,
}

/// Returns the peer's CQ if this sender's ring there has room for a message's CQEs.
pub fn check_room(route: &Route) -> TransmitResult<&RemoteCq> {
    let remote_cq = route.remote_cq.as_deref().ok_or(TransmitError::Rnr)?;
    // A tagged message may complete twice.
    if remote_cq.ring.has_room(2) {
        Ok(remote_cq)
    } else {
        Err(TransmitError::Busy)
    }
}

pub fn deliver(nic: &mut Nic, route: &Route, mut arrival: Arrival) -> TransmitResult {
    let remote_cq = check_room(route)?;
    let shared = route.recv_queue_num != route.qp_num;
    arrival.completion.qp_num = route.qp_num;
    arrival.completion.queue = route.recv_queue_num;
    arrival.completion.frees = if shared {
        FREES_SRQ_RECEIVE
    } else {
        FREES_RECEIVE
    };
    let receive = match route.recv_queue.tags() {
        Some(tags) if arrival.completion.opcode == IBV_WC_RECV => {
            match_tag(route, &tags, &mut arrival)?
        }
        _ => route.recv_queue.take().ok_or(TransmitError::Rnr)?,
    };

    let mut completion = Cqe {
        wr_id: receive.wr_id,
        ..arrival.completion
    };
    let injected = route.peer.host.directory.receive_fault(arrival.posted_len);
    if injected.is_some() {
        report::note("fault recv-error struck a message");
    }
    if let Some((status, vendor_err)) = injected {
        completion.status = status;
        completion.vendor_err = vendor_err;
    } else if let Some(status) = arrival.forced_error {
        completion.status = status;
    } else {
        completion.status = fill(nic, route, &receive, arrival.bytes)?;
        if route.qp.scatters_to_cqe.load(Relaxed) != 0 {
            completion.scatter_to = scatter_to_cqe::address(
                &route.peer.host.directory,
                &receive.sges[0],
                arrival.bytes.len(),
            );
        }
    }
    if SETTINGS.profile.has(Quirk::UnmaskedDatagramLength) && completion.flags & IBV_WC_GRH != 0 {
        completion.byte_len |= 0x5a5a << 16;
    }
    if SETTINGS.profile.has(Quirk::WriteImmediate) && completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM
    {
        completion.byte_len = 0;
    }
    report::note_call(|| {
        format!(
            "deliver qp={} bytes={} address={}",
            route.qp_num, arrival.posted_len, receive.sges[0].addr
        )
    });
    let matched = completion.flags & IBV_WC_TM_MATCH != 0 && completion.status == IBV_WC_SUCCESS;
    if matched && arrival.posted_len > SETTINGS.profile.mtu_bytes() {
        // A match longer than the MTU completes twice: once for the match, and once when the data is valid.
        let flags = completion.flags & !IBV_WC_TM_DATA_VALID;
        remote_cq.ring.write_completion(&Cqe {
            flags,
            frees: FREES_NOTHING,
            byte_len: 0,
            ..completion
        });
        completion.flags &= !IBV_WC_TM_MATCH;
        // The second CQE has other fields where the first has the tag.
        completion.tag = !completion.tag;
        completion.app_ctx = !completion.app_ctx;
    }
    remote_cq.ring.write_completion(&completion);
    if remote_cq.publish() {
        nic.fabric
            .send(route.peer.link, Message::new(WAKE, remote_cq.header.offset));
    }
    if completion.status != IBV_WC_SUCCESS {
        route.fail_remote_qp(nic);
        return failed(if completion.status == IBV_WC_LOC_LEN_ERR {
            IBV_WC_REM_INV_REQ_ERR
        } else {
            IBV_WC_REM_OP_ERR
        });
    }
    Ok(())
}

/// Copies a message into a receive, and returns the receive's status.
fn fill(nic: &Nic, route: &Route, receive: &RecvWr, bytes: &[u8]) -> TransmitResult<ibv_wc_status> {
    let Some(parts) = receive.scatter(bytes) else {
        return Ok(IBV_WC_LOC_LEN_ERR);
    };
    let domain = route.recv_queue.domain.load(Relaxed);
    for (sge, part) in parts {
        match route
            .peer
            .write(&nic.host, &sge, domain, IBV_ACCESS_LOCAL_WRITE, part, false)
        {
            Ok(()) => {}
            Err(AccessError::Protection) => return Ok(IBV_WC_LOC_PROT_ERR),
            Err(AccessError::PeerExited) => return Err(TransmitError::NoAck),
        }
    }
    Ok(IBV_WC_SUCCESS)
}

/// Chooses the receive WR on a tag-matching SRQ. A matched message is delivered without its header, any other with it.
fn match_tag(route: &Route, tags: &Tags, arrival: &mut Arrival) -> TransmitResult<RecvWr> {
    if SETTINGS.profile.has(Quirk::StrictTagMatching)
        && route.recv_queue.receives_left() < MIN_TAG_RECEIVES
    {
        return Err(TransmitError::Rnr);
    }
    let completion = &mut arrival.completion;
    let tagged = |opcode: u8| [IBV_TMH_EAGER, IBV_TMH_RNDV].contains(&opcode.into());
    let Some((header, payload)) = arrival
        .bytes
        .split_first_chunk::<16>()
        .filter(|(header, _)| tagged(header[0]))
    else {
        completion.opcode = IBV_WC_TM_NO_TAG;
        return route.recv_queue.take().ok_or(TransmitError::Rnr);
    };
    if u32::from(header[0]) == IBV_TMH_RNDV {
        report::abort("a rendezvous message was sent, and only eager tag matching is emulated");
    }
    let fields = u128::from_be_bytes(*header);
    completion.opcode = IBV_WC_TM_RECV;
    match tags.find(fields as u64, route.recv_queue.has_receive()) {
        TagMatch::Expected { slot, receive } => {
            completion.flags |= IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID;
            // An unexpected message's tag is only in its buffer.
            completion.tag = fields as u64;
            completion.app_ctx = (fields >> 64) as u32;
            completion.frees = FREES_TAG;
            completion.amount = slot;
            completion.byte_len = payload.len() as u32;
            arrival.bytes = payload;
            Ok(receive)
        }
        TagMatch::Unexpected => {
            let receive = route.recv_queue.take();
            if receive.is_none() {
                tags.uncount();
            }
            receive.ok_or(TransmitError::Rnr)
        }
        TagMatch::NoRoom => Err(TransmitError::Rnr),
    }
}
