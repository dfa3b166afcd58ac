//! The handshake: request, reply and ready, or reject; and disconnecting.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::address::{port_name, wildcard};
use super::event::{self, CmEvent};
use super::id::{self, Id, IdState};
use super::parameters::{build_message, defaults, event_for};
use super::path;
use crate::errno::{Result, or_minus_one, require};
use crate::fabric::PeerLinkId;
use crate::fabric::address::{AddressVector, CmGid};
use crate::fabric::message::*;
use crate::fault::{self, FaultKind};
use crate::nic::{self, Nic};
use crate::profile::MAX_RD_ATOMIC;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::verbs::qp::Qp;
use crate::wire::queue;

// InfiniBand CM reject reasons.
const REJ_TIMEOUT: i32 = 4;
const REJ_INVALID_SERVICE_ID: i32 = 8;
const REJ_CONSUMER_DEFINED: i32 = 28;

fn send_to_peer(nic: &mut Nic, id: Id, message: Message) {
    if let Some((link, to)) = id.remote_id.get()
        && !nic.link_is_down()
    {
        nic.fabric.send(
            link,
            Message {
                to,
                from: id.serial,
                ..message
            },
        );
    }
}

fn reject_message(status: i32) -> Message {
    Message {
        status,
        ..Message::new(REJECT, 0)
    }
}

/// Sets the id's destination GID from the peer's node and address, and returns it.
fn resolve_peer_gid(nic: &Nic, id: Id) -> Option<CmGid> {
    let gid = CmGid::new(
        nic.fabric
            .links
            .get(&id.remote_id.get()?.0)?
            .peer
            .as_ref()?
            .node,
        id.remote.get()?.ip(),
    );
    id.raw.set_dgid(gid.to_c());
    Some(gid)
}

/// Moves the id's QP to RTS. `peer_message` is the peer's request or reply.
fn start_qp(
    nic: &Nic,
    id: Id,
    gid: Option<CmGid>,
    peer_message: &Message,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
) {
    let (Some(qp), Some(gid)) = (id.qp.get().filter(|qp| !qp.has_failed()), gid) else {
        return;
    };
    qp.passive.set(peer_message.kind == REQUEST);
    let remote_reads = if max_dest_rd_atomic > 0 {
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
    } else {
        0
    };
    let mut ah_attr = gid.to_ah_attr();
    if let Some(path) = id.resolved_path() {
        (ah_attr.sl, ah_attr.grh.traffic_class) = (path.sl, path.traffic_class);
    }
    let av = AddressVector::resolve(&nic.gid_table, nic.port, &ah_attr);
    qp.av.set(av.unwrap_or_default());
    let attr = ibv_qp_attr {
        ah_attr,
        dest_qp_num: peer_message.qp_num,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE | remote_reads,
        path_mtu: id
            .resolved_path()
            .map_or(SETTINGS.profile.mtu(), |path| path.mtu.into()),
        timeout: id.ack_timeout.get(),
        retry_cnt: id.request.get().retry_count,
        rnr_retry: peer_message.rnr_retry_count,
        max_rd_atomic,
        max_dest_rd_atomic,
        ..*qp.attr.borrow()
    };
    qp.attr.replace(attr);
    qp.set_state(IBV_QPS_RTS);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: Id, param: Option<&rdma_conn_param>) -> c_int {
    let started = nic::set_up("rdma_connect", |nic| {
        let (IdState::RouteResolved, Some(local), Some(remote)) =
            (id.state.get(), id.local.get(), id.remote.get())
        else {
            return Err(libc::EINVAL);
        };
        let request = build_message(
            id,
            REQUEST,
            param.unwrap_or(&defaults(MAX_RD_ATOMIC, MAX_RD_ATOMIC)),
        )?;
        id.request.set(Message {
            status: path::encode(id.resolved_path()),
            source: local.into(),
            destination: remote.into(),
            ..request
        });
        let mut dial = |ip| {
            nic.fabric
                .dial(&nic.host, &port_name(id.raw.ps(), ip, remote.port()))
        };
        let deadline = Instant::now() + Duration::from_millis(SETTINGS.listener_wait_ms);
        let dialled = loop {
            match dial(remote.ip()).or_else(|_| dial(wildcard(remote.ip()))) {
                Err(libc::ECONNREFUSED) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                outcome => break outcome,
            }
        };
        match dialled {
            Ok(link) => {
                id.state.set(IdState::Connecting);
                id.remote_id.set(Some((link, 0)));
            }
            Err(libc::ECONNREFUSED | libc::EPIPE | libc::ECONNRESET) => {
                handle_reject(nic, id, &reject_message(REJ_INVALID_SERVICE_ID))
            }
            Err(errno) => return Err(errno),
        }
        send_to_peer(nic, id, id.request.get());
        Ok(())
    });
    or_minus_one(started.and_then(|()| event::finish(id)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: Id, param: Option<&rdma_conn_param>) -> c_int {
    let datagram = id.raw.qp_type() == IBV_QPT_UD;
    let started = nic::set_up("rdma_accept", |nic| {
        require(id.state.get() == IdState::Requested, libc::EINVAL)?;
        let request = id.request.get();
        let reply = build_message(
            id,
            REPLY,
            param.unwrap_or(&defaults(
                request.initiator_depth,
                request.responder_resources,
            )),
        )?;
        if !datagram {
            start_qp(
                nic,
                id,
                resolve_peer_gid(nic, id),
                &request,
                reply.initiator_depth,
                reply.responder_resources,
            );
        }
        send_to_peer(nic, id, reply);
        id.state.set(if datagram {
            IdState::Finished
        } else {
            IdState::Accepted
        });
        Ok(())
    });
    or_minus_one(started.and_then(|()| if datagram { Ok(()) } else { event::finish(id) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_reject(
    id: Id,
    private_data: *const std::ffi::c_void,
    private_data_len: u8,
) -> c_int {
    or_minus_one(nic::with(|nic| {
        require(id.state.get() == IdState::Requested, libc::EINVAL)?;
        let reject = build_message(
            id,
            REJECT,
            &rdma_conn_param {
                private_data,
                private_data_len,
                ..Default::default()
            },
        )?;
        send_to_peer(
            nic,
            id,
            Message {
                status: REJ_CONSUMER_DEFINED,
                ..reject
            },
        );
        id.state.set(IdState::Finished);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: Id) -> c_int {
    let started = nic::with(|nic| {
        require(id.raw.qp_type() != IBV_QPT_UD, libc::EINVAL)?;
        let state = id.state.get();
        disconnect(nic, id);
        if let Some(qp) = id.qp.get() {
            queue::fail(nic, qp);
        }
        require(
            matches!(
                state,
                IdState::Accepted | IdState::Connected | IdState::Disconnected
            ),
            libc::EINVAL,
        )
    });
    // `DISCONNECTED` is raised only once, so do not wait for it if an earlier call has already received it.
    // SAFETY: only this library sets the field.
    let had_event = unsafe { id.raw.event().as_ref() }
        .is_some_and(|kept| kept.event == RDMA_CM_EVENT_DISCONNECTED);
    or_minus_one(started.and_then(|()| if had_event { Ok(()) } else { event::finish(id) }))
}

fn disconnect(nic: &mut Nic, id: Id) {
    if matches!(id.state.get(), IdState::Accepted | IdState::Connected) {
        send_to_peer(nic, id, Message::new(DISCONNECT, 0));
        handle_disconnect(nic, id);
    }
}

fn handle_disconnect(nic: &mut Nic, id: Id) {
    id.state.set(IdState::Disconnected);
    CmEvent::new(id, RDMA_CM_EVENT_DISCONNECTED, 0).raise();
    if let Some(qp) = id.qp.get()
        && SETTINGS.profile.is_iwarp()
    {
        queue::fail(nic, qp);
    }
}

/// Disconnects the id of a QP that has failed, because on iWARP a QP and its connection end together.
pub fn stream_ended(nic: &mut Nic, qp: Qp) {
    if let Some(&id) = nic
        .cm
        .ids
        .get(&qp.cm_id.get())
        .filter(|id| matches!(id.state.get(), IdState::Accepted | IdState::Connected))
    {
        send_to_peer(nic, id, Message::new(DISCONNECT, 0));
        id.state.set(IdState::Disconnected);
        CmEvent::new(id, RDMA_CM_EVENT_DISCONNECTED, 0).raise();
    }
}

/// Sends the reject or disconnect that the kernel sends when an id is destroyed without either.
pub fn abandon(nic: &mut Nic, id: Id) {
    match id.state.get() {
        IdState::Requested => send_to_peer(nic, id, reject_message(REJ_CONSUMER_DEFINED)),
        IdState::Accepted | IdState::Connected if id.raw.qp_type() != IBV_QPT_XRC_RECV => {
            send_to_peer(nic, id, Message::new(DISCONNECT, 0));
        }
        _ => {}
    }
    id.state.set(IdState::Finished);
}

pub fn device_removed(nic: &mut Nic) {
    for id in nic
        .cm
        .ids
        .values()
        .copied()
        .filter(|id| !id.raw.verbs().is_null())
        .collect::<Vec<_>>()
    {
        abandon(nic, id);
        CmEvent::new(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0).raise();
    }
}

fn handle_reject(nic: &mut Nic, id: Id, message: &Message) {
    let (kind, status) = match message.status {
        REJ_CONSUMER_DEFINED if id.raw.qp_type() == IBV_QPT_UD => (RDMA_CM_EVENT_UNREACHABLE, 2),
        _ if id.raw.qp_type() == IBV_QPT_UD => (RDMA_CM_EVENT_UNREACHABLE, 1),
        _ if SETTINGS.profile.is_iwarp() => (RDMA_CM_EVENT_REJECTED, -libc::ECONNREFUSED),
        reason => (RDMA_CM_EVENT_REJECTED, reason),
    };
    id.state.set(IdState::Finished);
    event_for(id, kind, status, message).raise();
    if let Some(qp) = id.qp.get().filter(|qp| qp.raw.qp_type() != IBV_QPT_UD) {
        queue::fail(nic, qp);
    }
}

/// Handles the exit of a peer process as if the kernel had destroyed its ids.
pub fn link_closed(nic: &mut Nic, link: PeerLinkId) {
    let on_link = |id: &Id| {
        id.remote_id
            .get()
            .is_some_and(|(its_link, _)| its_link == link)
    };
    for id in nic
        .cm
        .ids
        .values()
        .copied()
        .filter(on_link)
        .collect::<Vec<_>>()
    {
        match id.state.get() {
            IdState::Connecting => handle_reject(nic, id, &reject_message(REJ_INVALID_SERVICE_ID)),
            IdState::Requested | IdState::Accepted if id.raw.qp_type() != IBV_QPT_UD => {
                handle_reject(nic, id, &reject_message(REJ_TIMEOUT));
            }
            IdState::Connected => handle_disconnect(nic, id),
            _ => {}
        }
    }
}

pub fn receive(nic: &mut Nic, link: PeerLinkId, message: &Message) {
    if nic.link_is_down() {
        return;
    }
    let refuse = |nic: &mut Nic, status| {
        nic.fabric.send(
            link,
            Message {
                to: message.from,
                ..reject_message(status)
            },
        )
    };
    if message.kind == REQUEST {
        if handle_request(nic, link, message).is_err() {
            refuse(nic, REJ_INVALID_SERVICE_ID);
        }
        return;
    }
    let id = nic.cm.ids.get(&message.to).copied().filter(|id| {
        id.remote_id
            .get()
            .is_some_and(|remote_id| remote_id.0 == link)
    });
    match (message.kind, id.map(|id| (id, id.state.get()))) {
        (REPLY, Some((id, IdState::Connecting))) if is_reply_lost(id) => {
            send_to_peer(nic, id, id.request.get())
        }
        (REPLY, Some((id, IdState::Connecting))) => handle_reply(nic, id, link, message),
        (REPLY, _) => refuse(nic, REJ_TIMEOUT),
        (READY, Some((id, IdState::Accepted))) => {
            id.state.set(IdState::Connected);
            CmEvent::new(id, RDMA_CM_EVENT_ESTABLISHED, 0).raise();
        }
        (REJECT, Some((id, IdState::Connecting | IdState::Accepted))) => {
            handle_reject(nic, id, message)
        }
        (DISCONNECT, Some((id, IdState::Accepted | IdState::Connected))) => {
            handle_disconnect(nic, id)
        }
        _ => {}
    }
}

/// Whether a fault drops this reply to a UD lookup. The kernel then repeats the lookup, which the peer sees as new.
fn is_reply_lost(id: Id) -> bool {
    id.raw.qp_type() == IBV_QPT_UD
        && fault::triggered(FaultKind::LoseLookupReply, "a reply", None).is_some()
}

fn handle_request(nic: &mut Nic, link: PeerLinkId, request: &Message) -> Result {
    require(!nic.removed, libc::ENODEV)?;
    let destination = SocketAddr::from(request.destination);
    let qp_type = if request.qp_type == IBV_QPT_XRC_SEND {
        IBV_QPT_XRC_RECV
    } else {
        request.qp_type
    };
    let listens = |id: &Id| {
        let reaches = |local: SocketAddr| {
            let any = local.ip().is_unspecified()
                && (local.is_ipv4() == destination.is_ipv4() || id.ports.borrow().len() > 1);
            local.port() == destination.port()
                && (any || local.ip().to_canonical() == destination.ip())
        };
        id.state.get() == IdState::Listening
            && (id.raw.ps(), id.raw.qp_type()) == (request.port_space, qp_type)
            && id.local.get().is_some_and(reaches)
    };
    let listener = nic
        .cm
        .ids
        .values()
        .copied()
        .find(listens)
        .ok_or(libc::ECONNREFUSED)?;
    let id = id::create(
        nic,
        Some(listener.channel.get()),
        listener.raw.context(),
        listener.raw.ps(),
        qp_type,
    )?;
    id.set_local(nic, destination);
    id.set_remote(request.source.into());
    id.state.set(IdState::Requested);
    id.remote_id.set(Some((link, request.from)));
    id.request.set(*request);
    // A UD lookup carries no path.
    id.set_path(path::decode(request.status).filter(|_| qp_type != IBV_QPT_UD));
    id.ack_timeout.set(listener.ack_timeout.get());
    resolve_peer_gid(nic, id);
    let mut event = event_for(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, request);
    event.owner = listener;
    event.raw.get_mut().listen_id = listener.as_c();
    event.raise();
    Ok(())
}

fn handle_reply(nic: &mut Nic, id: Id, link: PeerLinkId, reply: &Message) {
    id.remote_id.set(Some((link, reply.from)));
    let gid = resolve_peer_gid(nic, id);
    let mut event = event_for(id, RDMA_CM_EVENT_ESTABLISHED, 0, reply);
    if id.raw.qp_type() == IBV_QPT_UD {
        id.state.set(IdState::Finished);
        event.raw.get_mut().param.ud.ah_attr = gid.unwrap_or_default().to_ah_attr();
        event.raw.get_mut().param.ud.qp_num = reply.qp_num;
        event.raw.get_mut().param.ud.qkey = RDMA_UDP_QKEY;
    } else {
        id.state.set(IdState::Connected);
        start_qp(
            nic,
            id,
            gid,
            reply,
            reply
                .responder_resources
                .min(id.request.get().initiator_depth),
            reply.initiator_depth,
        );
        send_to_peer(nic, id, Message::new(READY, 0));
        if id.qp.get().is_none() {
            event.raw.get_mut().event = RDMA_CM_EVENT_CONNECT_RESPONSE;
        }
    }
    event.raise();
}
