//! One attempt at one request.

use std::sync::atomic::Ordering::Relaxed;

use super::deliver::{Arrival, GRH_BYTES, check_room, deliver};
use super::request::{Operation, Payload, Request};
use super::route::{Destination, Route};
use super::{Attempt, Setback, express, failed};
use crate::clock;
use crate::fabric::address::Gid;
use crate::fabric::peer::Denied;
use crate::fault::Fault;
use crate::nic::Nic;
use crate::settings::SETTINGS;
use crate::shared::completion::Completion;
use crate::shared::endpoint::Receive;
use crate::sys::*;
use crate::verbs::qp::Qp;

/// True times: when a request left, and when it completes.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub left: u64,
    pub due: u64,
}

/// A datagram, with its GRH.
pub struct Datagram {
    destination: Destination,
    imm: Option<u32>,
    bytes: Vec<u8>,
}

pub fn transmit(nic: &mut Nic, qp: Qp, request: &Request) -> Attempt<Timing> {
    let left = clock::now();
    check_local_keys(nic, qp, request)?;
    if qp.raw.qp_type() == IBV_QPT_UD {
        return send_datagram(nic, qp, request, left).map(|()| Timing { left, due: left });
    }
    let route = Route::find(nic, qp, request.destination)?;
    let due = left + route.delay_out + route.delay_back;
    if route.express
        && let Some(sent) = express::transmit(qp, &route, request)
    {
        return sent.map(|()| Timing { left, due });
    }

    // Before the message, which the peer may answer at once.
    route.qp.heard.store(1, Relaxed);
    let completion = completion(nic, qp, &route, request.imm, left, request.len as usize);
    let arrival = |opcode, bytes, forced_error| Arrival {
        completion: Completion {
            opcode,
            ..completion
        },
        bytes,
        posted_len: request.len as usize,
        forced_error,
    };
    if let Some(fault) = request.faults.error {
        return Err(inject(
            nic,
            &route,
            request,
            fault,
            arrival(IBV_WC_RECV, &[], Some(IBV_WC_LOC_LEN_ERR)),
        ));
    }
    let bytes;
    let result = match request.operation {
        Operation::Send => {
            bytes = request.bytes();
            deliver(nic, &route, arrival(IBV_WC_RECV, &bytes, None))
        }
        Operation::Write if request.imm.is_some() => write_with_imm(
            nic,
            &route,
            request,
            arrival(IBV_WC_RECV_RDMA_WITH_IMM, &[], None),
        ),
        Operation::Write => write(
            nic,
            &route,
            request,
            IBV_ACCESS_REMOTE_WRITE,
            &request.bytes(),
        ),
        Operation::Read => {
            read(nic, &route, request, IBV_ACCESS_REMOTE_READ).map(|bytes| land(request, &bytes))
        }
        Operation::FetchAdd(add) => atomic(nic, &route, request, |old| old.wrapping_add(add)),
        Operation::CompareSwap(compare, swap) => atomic(nic, &route, request, |old| {
            if old == compare { swap } else { old }
        }),
    };
    if route.express {
        express::resume(qp, &route);
    }
    if result == Err(Setback::NoReceive) && SETTINGS.profile.is_iwarp() {
        route.break_peer(nic);
        return failed(IBV_WC_REM_INV_REQ_ERR);
    }
    result.map(|()| Timing { left, due })
}

fn check_local_keys(nic: &Nic, qp: Qp, request: &Request) -> Attempt {
    let access = match request.operation {
        Operation::Send | Operation::Write => 0,
        // iWARP's read response is a write from the peer.
        _ if SETTINGS.profile.is_iwarp() => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        _ => IBV_ACCESS_LOCAL_WRITE,
    };
    let allowed = |span| {
        nic.host
            .directory
            .allows(span, qp.endpoint.domain.load(Relaxed), access)
    };
    match &request.payload {
        Payload::Registered(list) if !list.iter().all(allowed) => failed(IBV_WC_LOC_PROT_ERR),
        _ => Ok(()),
    }
}

/// The receiver's completion, as far as the sender knows it.
fn completion(
    nic: &Nic,
    qp: Qp,
    route: &Route,
    imm: Option<u32>,
    left: u64,
    len: usize,
) -> Completion {
    Completion {
        due: left + route.delay_out,
        posted: left,
        opcode: IBV_WC_RECV,
        flags: if imm.is_some() { IBV_WC_WITH_IMM } else { 0 },
        imm: imm.unwrap_or(0),
        byte_len: len as u32,
        src_qp: qp.raw.qp_num(),
        slid: crate::verbs::device::lid(nic.fabric.node).into(),
        round_trip_ns: (route.delay_out + route.delay_back) as u32,
        ..Completion::default()
    }
}

/// Fails a request on demand, and leaves the peer as the real cause of that status would.
fn inject(
    nic: &mut Nic,
    route: &Route,
    request: &Request,
    fault: &Fault,
    too_long: Arrival,
) -> Setback {
    if fault.status == IBV_WC_REM_INV_REQ_ERR && matches!(request.operation, Operation::Send) {
        // This fails, as it is meant to.
        let _ = deliver(nic, route, too_long);
    }
    if [
        IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_OP_ERR,
    ]
    .contains(&fault.status)
    {
        route.break_peer(nic);
    }
    Setback::Failed(fault.status, fault.vendor)
}

fn access_remote(
    nic: &mut Nic,
    route: &Route,
    access: u32,
    copy: impl FnOnce(&Nic) -> Result<(), Denied>,
) -> Attempt {
    let enabled = route.qp.access.load(Relaxed) & access != 0;
    let copied = if enabled { copy(nic) } else { Err(Denied::Key) };
    match copied {
        Ok(()) => Ok(()),
        Err(Denied::Gone) => Err(Setback::NoAnswer),
        Err(Denied::Key) => {
            route.break_peer(nic);
            failed(IBV_WC_REM_ACCESS_ERR)
        }
    }
}

fn write(nic: &mut Nic, route: &Route, request: &Request, access: u32, bytes: &[u8]) -> Attempt {
    access_remote(nic, route, access, |nic| {
        route
            .peer
            .write(&nic.host, &request.remote, route.domain(), access, bytes)
    })
}

/// Checks for a receive before writing, so that an RNR retry does not write twice.
fn write_with_imm(nic: &mut Nic, route: &Route, request: &Request, arrival: Arrival) -> Attempt {
    check_room(route)?;
    if !route.receives.has_receive() {
        return Err(Setback::NoReceive);
    }
    write(
        nic,
        route,
        request,
        IBV_ACCESS_REMOTE_WRITE,
        &request.bytes(),
    )?;
    deliver(nic, route, arrival)
}

fn read(nic: &mut Nic, route: &Route, request: &Request, access: u32) -> Attempt<Vec<u8>> {
    let mut bytes = vec![0; request.len as usize];
    access_remote(nic, route, access, |_| {
        route
            .peer
            .read(&request.remote, route.domain(), access, &mut bytes)
    })?;
    Ok(bytes)
}

fn atomic(nic: &mut Nic, route: &Route, request: &Request, change: impl Fn(u64) -> u64) -> Attempt {
    if !request.remote.addr.is_multiple_of(8) {
        route.break_peer(nic);
        return failed(IBV_WC_REM_INV_REQ_ERR);
    }
    let old = read(nic, route, request, IBV_ACCESS_REMOTE_ATOMIC)?;
    let new = change(u64::from_ne_bytes(
        old[..].try_into().expect("an atomic is 8 bytes long"),
    ));
    write(
        nic,
        route,
        request,
        IBV_ACCESS_REMOTE_ATOMIC,
        &new.to_ne_bytes(),
    )?;
    land(request, &old);
    Ok(())
}

/// Puts what a read or an atomic fetched into the request's own buffers.
fn land(request: &Request, bytes: &[u8]) {
    let Payload::Registered(spans) = request.payload else {
        return;
    };
    for (span, part) in (Receive { wr_id: 0, spans })
        .scatter(bytes)
        .into_iter()
        .flatten()
    {
        // SAFETY: the key has shown that this is registered memory of the program's.
        unsafe { (span.addr as *mut u8).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
    }
    if let Some(fault) = request.faults.corrupt
        && spans[0].length > 0
    {
        // SAFETY: a byte of the first span.
        unsafe {
            *(spans[0].addr as *mut u8).add(fault.offset.min(spans[0].length as usize - 1)) ^= 0xff
        };
    }
}

fn send_datagram(nic: &mut Nic, qp: Qp, request: &Request, left: u64) -> Attempt {
    if let Some(fault) = request.faults.error {
        return Err(Setback::Failed(fault.status, fault.vendor));
    }
    if request.len as usize > SETTINGS.profile.mtu_bytes() {
        return failed(IBV_WC_LOC_LEN_ERR);
    }
    let source = Gid {
        node: nic.fabric.node,
        tag: qp.address_tag.get(),
    };
    let destination = request.destination;
    let [length_high, length_low] = (request.len as u16).to_be_bytes();
    let grh_start = [0x60, 0, 0, 0, length_high, length_low, 0x1b, 64];
    let bytes = [
        &grh_start[..],
        &source.to_bytes(),
        &destination.gid.to_bytes(),
        &request.bytes(),
    ]
    .concat();
    let datagram = Datagram {
        destination,
        imm: request.imm,
        bytes,
    };
    if request.faults.swap && qp.overtaken.borrow().is_none() {
        qp.overtaken.replace(Some(datagram));
    } else if !request.faults.drop {
        // Losing a datagram is no error, but one must not be lost just because the emulator is not ready.
        if land_datagram(nic, qp, &datagram, left) == Err(Setback::Busy) {
            return Err(Setback::Busy);
        }
        if request.faults.duplicate {
            let _ = land_datagram(nic, qp, &datagram, left);
        }
        if let Some(delayed) = qp.overtaken.take() {
            let _ = land_datagram(nic, qp, &delayed, left);
        }
    }
    Ok(())
}

fn land_datagram(nic: &mut Nic, qp: Qp, datagram: &Datagram, left: u64) -> Attempt {
    let route = Route::find(nic, qp, datagram.destination)?;
    if route.qp.qkey.load(Relaxed) != datagram.destination.qkey {
        return Err(Setback::NoAnswer);
    }
    let mut completion = completion(nic, qp, &route, datagram.imm, left, datagram.bytes.len());
    completion.flags |= IBV_WC_GRH;
    let bytes = &datagram.bytes;
    let posted_len = datagram.bytes.len() - GRH_BYTES;
    deliver(
        nic,
        &route,
        Arrival {
            completion,
            bytes,
            posted_len,
            forced_error: None,
        },
    )
}
