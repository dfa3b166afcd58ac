//! One attempt to transmit one send WR.

use std::sync::atomic::Ordering::Relaxed;

use super::deliver::{Arrival, check_room, deliver};
use super::grh::{self, GRH_BYTES};
use super::route::{Destination, Route};
use super::send_wr::{Operation, Payload, SendWr};
use super::{TransmitError, TransmitResult, failed};
use crate::clock;
use crate::fabric::address::CmGid;
use crate::fabric::peer::AccessError;
use crate::fault::Fault;
use crate::nic::Nic;
use crate::settings::SETTINGS;
use crate::shared::cqe::Cqe;
use crate::shared::queue::RecvWr;
use crate::sys::*;
use crate::verbs::qp::Qp;

/// True times: when a WR left the sender, and when it completes.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub posted: u64,
    pub due: u64,
}

/// A datagram, with its GRH.
pub struct Datagram {
    destination: Destination,
    imm: Option<u32>,
    bytes: Vec<u8>,
}

/// `posted` is when the WR leaves, or when it left if it is in flight.
pub fn transmit(nic: &mut Nic, qp: Qp, wr: &SendWr, posted: u64) -> TransmitResult<Timing> {
    check_local_keys(nic, qp, wr)?;
    if qp.raw.qp_type() == IBV_QPT_UD {
        return send_datagram(nic, qp, wr, posted).map(|()| Timing {
            posted,
            due: posted,
        });
    }
    let route = Route::find(nic, qp, wr.destination)?;
    if !route.is_from_cm() {
        check_connection(nic, qp, &route, wr)?;
    }
    let (arrives, due) = route.times(nic, posted);
    if wr.is_plain_write() && arrives > clock::now() {
        return Err(TransmitError::InFlight(arrives));
    }

    // Set this before delivering, because the peer may answer the message at once.
    route.qp.has_received.store(1, Relaxed);
    let completion = Cqe {
        sl: wr.destination.av.sl.into(),
        ..completion(nic, qp, &route, wr.imm, posted, wr.len as usize)
    };
    let arrival = |opcode, bytes, forced_error| Arrival {
        completion: Cqe {
            opcode,
            ..completion
        },
        bytes,
        posted_len: wr.len as usize,
        forced_error,
    };
    if let Some(fault) = wr.faults.error {
        return Err(inject(
            nic,
            &route,
            wr,
            fault,
            arrival(IBV_WC_RECV, &[], Some(IBV_WC_LOC_LEN_ERR)),
        ));
    }
    let bytes;
    let result = match wr.operation {
        Operation::Send => {
            bytes = wr.bytes(&nic.host.directory);
            deliver(nic, &route, arrival(IBV_WC_RECV, &bytes, None))
        }
        Operation::Write if wr.imm.is_some() => write_with_imm(
            nic,
            &route,
            wr,
            arrival(IBV_WC_RECV_RDMA_WITH_IMM, &[], None),
        ),
        Operation::Write => write(
            nic,
            &route,
            wr,
            IBV_ACCESS_REMOTE_WRITE,
            &wr.bytes(&nic.host.directory),
        ),
        Operation::Read => read(nic, &route, wr, IBV_ACCESS_REMOTE_READ)
            .map(|bytes| scatter_response(nic, wr, &bytes)),
        Operation::FetchAdd(add) => atomic(nic, &route, wr, |old| old.wrapping_add(add)),
        Operation::CompareSwap(compare, swap) => {
            atomic(
                nic,
                &route,
                wr,
                |old| {
                    if old == compare { swap } else { old }
                },
            )
        }
    };
    if result == Err(TransmitError::Rnr) && SETTINGS.profile.is_iwarp() {
        route.fail_remote_qp(nic);
        return failed(IBV_WC_REM_INV_REQ_ERR);
    }
    result.map(|()| Timing { posted, due })
}

/// The mistakes in a hand-made connection that only some WRs show.
fn check_connection(nic: &mut Nic, qp: Qp, route: &Route, wr: &SendWr) -> TransmitResult {
    let remote = &route.qp.connection;
    let own_mtu = 128 << qp.attr.borrow().path_mtu;
    let remote_mtu = 128 << remote.path_mtu.load(Relaxed);
    let has_response = wr.has_response();
    if has_response && remote.max_dest_rd_atomic.load(Relaxed) == 0 {
        route.fail_remote_qp(nic);
        return failed(IBV_WC_REM_INV_REQ_ERR);
    }
    let packet = wr.len.min(if has_response { remote_mtu } else { own_mtu });
    if packet > route.mtu_bytes(nic) {
        return Err(TransmitError::NoAck);
    }
    // Each packet but the last must be exactly as long as its receiver's path MTU, and none may be longer.
    if own_mtu == remote_mtu || wr.len <= own_mtu.min(remote_mtu) {
        Ok(())
    } else if has_response {
        failed(IBV_WC_BAD_RESP_ERR)
    } else {
        route.fail_remote_qp(nic);
        failed(IBV_WC_REM_INV_REQ_ERR)
    }
}

fn check_local_keys(nic: &Nic, qp: Qp, wr: &SendWr) -> TransmitResult {
    let access = match wr.operation {
        Operation::Send | Operation::Write => 0,
        // iWARP's read response is a write from the peer.
        _ if SETTINGS.profile.is_iwarp() => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        _ => IBV_ACCESS_LOCAL_WRITE,
    };
    let allowed = |sge| {
        nic.host
            .directory
            .allows(sge, qp.mapped.domain.load(Relaxed), access)
    };
    match &wr.payload {
        Payload::Registered(list) if !list.iter().all(allowed) => failed(IBV_WC_LOC_PROT_ERR),
        _ => Ok(()),
    }
}

/// The receiver's CQE, with the fields that the sender knows.
fn completion(nic: &Nic, qp: Qp, route: &Route, imm: Option<u32>, posted: u64, len: usize) -> Cqe {
    let (arrived, acknowledged) = route.times(nic, posted);
    Cqe {
        due: arrived,
        posted,
        opcode: IBV_WC_RECV,
        flags: if imm.is_some() { IBV_WC_WITH_IMM } else { 0 },
        imm: imm.unwrap_or(0),
        byte_len: len as u32,
        src_qp: qp.raw.qp_num(),
        slid: nic.port.lid(),
        round_trip_ns: (acknowledged - posted) as u32,
        ..Cqe::default()
    }
}

/// Fails a WR for the `send-error` fault, and leaves the peer in the state that a real error of that status would.
fn inject(
    nic: &mut Nic,
    route: &Route,
    wr: &SendWr,
    fault: &Fault,
    too_long: Arrival,
) -> TransmitError {
    if fault.status == IBV_WC_REM_INV_REQ_ERR && matches!(wr.operation, Operation::Send) {
        // The delivery is meant to fail: it gives the peer's receive a length error.
        let _ = deliver(nic, route, too_long);
    }
    if [
        IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_OP_ERR,
    ]
    .contains(&fault.status)
    {
        route.fail_remote_qp(nic);
    }
    TransmitError::Failed(fault.status, fault.vendor)
}

fn access_remote(
    nic: &mut Nic,
    route: &Route,
    access: u32,
    copy: impl FnOnce(&Nic) -> Result<(), AccessError>,
) -> TransmitResult {
    let enabled = route.qp.access.load(Relaxed) & access != 0;
    let copied = if enabled {
        copy(nic)
    } else {
        Err(AccessError::Protection)
    };
    match copied {
        Ok(()) => Ok(()),
        Err(AccessError::PeerExited) => Err(TransmitError::NoAck),
        Err(AccessError::Protection) => {
            route.fail_remote_qp(nic);
            failed(IBV_WC_REM_ACCESS_ERR)
        }
    }
}

fn write(nic: &mut Nic, route: &Route, wr: &SendWr, access: u32, bytes: &[u8]) -> TransmitResult {
    access_remote(nic, route, access, |nic| {
        route.peer.write(
            &nic.host,
            &wr.remote,
            route.domain(),
            access,
            bytes,
            wr.is_plain_write()
                && !route
                    .peer
                    .host
                    .directory
                    .has_relaxed_ordering(wr.remote.lkey),
        )
    })
}

/// Checks for a receive before writing, so that an RNR retry does not write twice.
fn write_with_imm(nic: &mut Nic, route: &Route, wr: &SendWr, arrival: Arrival) -> TransmitResult {
    check_room(route)?;
    if !route.recv_queue.has_receive() {
        return Err(TransmitError::Rnr);
    }
    write(
        nic,
        route,
        wr,
        IBV_ACCESS_REMOTE_WRITE,
        &wr.bytes(&nic.host.directory),
    )?;
    deliver(nic, route, arrival)
}

fn read(nic: &mut Nic, route: &Route, wr: &SendWr, access: u32) -> TransmitResult<Vec<u8>> {
    let mut bytes = vec![0; wr.len as usize];
    access_remote(nic, route, access, |_| {
        route
            .peer
            .read(&wr.remote, route.domain(), access, &mut bytes)
    })?;
    Ok(bytes)
}

fn atomic(
    nic: &mut Nic,
    route: &Route,
    wr: &SendWr,
    change: impl Fn(u64) -> u64,
) -> TransmitResult {
    if !wr.remote.addr.is_multiple_of(8) {
        route.fail_remote_qp(nic);
        return failed(IBV_WC_REM_INV_REQ_ERR);
    }
    let old = read(nic, route, wr, IBV_ACCESS_REMOTE_ATOMIC)?;
    let new = change(u64::from_ne_bytes(
        old[..].try_into().expect("an atomic is 8 bytes long"),
    ));
    write(nic, route, wr, IBV_ACCESS_REMOTE_ATOMIC, &new.to_ne_bytes())?;
    scatter_response(nic, wr, &old);
    Ok(())
}

/// Copies the response to a read or an atomic into the WR's SGEs.
fn scatter_response(nic: &Nic, wr: &SendWr, bytes: &[u8]) {
    let Payload::Registered(sges) = wr.payload else {
        return;
    };
    let sges = sges.map(|sge| ibv_sge {
        addr: nic.host.directory.address_of(&sge),
        ..sge
    });
    for (sge, part) in (RecvWr { wr_id: 0, sges })
        .scatter(bytes)
        .into_iter()
        .flatten()
    {
        // SAFETY: the lkey check has shown that this is the program's registered memory.
        unsafe { (sge.addr as *mut u8).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
    }
    if let Some(fault) = wr.faults.corrupt
        && sges[0].length > 0
    {
        // SAFETY: the offset is within the first SGE.
        unsafe {
            *(sges[0].addr as *mut u8).add(fault.offset.min(sges[0].length as usize - 1)) ^= 0xff
        };
    }
}

fn send_datagram(nic: &mut Nic, qp: Qp, wr: &SendWr, posted: u64) -> TransmitResult {
    if let Some(fault) = wr.faults.error {
        return Err(TransmitError::Failed(fault.status, fault.vendor));
    }
    if wr.len as usize > SETTINGS.profile.mtu_bytes() {
        return failed(IBV_WC_LOC_LEN_ERR);
    }
    let destination = wr.destination;
    let header = destination.av.grh.map_or([0; GRH_BYTES], |mut grh| {
        if destination.av.cm_gid().is_some() {
            let ip_bits = qp.ip_bits.get().unwrap_or(0);
            grh.sgid = CmGid {
                node: nic.port.node,
                ip_bits,
            }
            .to_gid();
        }
        grh::encode(&grh, wr.len as usize)
    });
    let bytes = [&header[..], &wr.bytes(&nic.host.directory)].concat();
    let datagram = Datagram {
        destination,
        imm: wr.imm,
        bytes,
    };
    let is_lost = posted < nic.host.directory.disturbance.lossy_until.load(Relaxed);
    if wr.faults.swap && qp.delayed_datagram.borrow().is_none() {
        qp.delayed_datagram.replace(Some(datagram));
    } else if !wr.faults.drop && !is_lost {
        // A lost datagram is not an error, but retry if the only obstacle is that the emulator is not ready.
        if deliver_datagram(nic, qp, &datagram, posted) == Err(TransmitError::Busy) {
            return Err(TransmitError::Busy);
        }
        if wr.faults.duplicate {
            let _ = deliver_datagram(nic, qp, &datagram, posted);
        }
        if let Some(delayed) = qp.delayed_datagram.take() {
            let _ = deliver_datagram(nic, qp, &delayed, posted);
        }
    }
    Ok(())
}

fn deliver_datagram(nic: &mut Nic, qp: Qp, datagram: &Datagram, posted: u64) -> TransmitResult {
    let route = Route::find(nic, qp, datagram.destination)?;
    let Destination { av, qkey, .. } = datagram.destination;
    let posted_len = datagram.bytes.len() - GRH_BYTES;
    let fits = route.is_from_cm() || posted_len <= route.mtu_bytes(nic) as usize;
    if route.qp.qkey.load(Relaxed) != qkey || !fits {
        return Err(TransmitError::NoAck);
    }
    let mut completion = completion(nic, qp, &route, datagram.imm, posted, datagram.bytes.len());
    completion.sl = av.sl.into();
    if av.grh.is_some() {
        completion.flags |= IBV_WC_GRH;
    }
    let bytes = &datagram.bytes;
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
