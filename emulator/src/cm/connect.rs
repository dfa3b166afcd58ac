//! The handshake: request, reply and ready, or reject; and disconnecting.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::address::{port_name, wildcard};
use super::event::{self, CmEvent};
use super::id::{self, Id, State};
use crate::errno::{Result, or_minus_one, require};
use crate::fabric::LinkId;
use crate::fabric::address::Gid;
use crate::fabric::message::*;
use crate::fault::{self, Kind};
use crate::nic::{self, Nic};
use crate::profile::MAX_READS;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::verbs::qp::Qp;
use crate::wire::queue;

// InfiniBand's reasons for a reject.
const TIMED_OUT: i32 = 4;
const NO_LISTENER: i32 = 8;
const BY_APPLICATION: i32 = 28;

/// How much private data a message of this kind holds.
fn private_room(kind: u32, qp_type: u32) -> u8 {
    match (kind, qp_type == IBV_QPT_UD) {
        _ if SETTINGS.profile.is_iwarp() => 255,
        (REQUEST, false) => 56,
        (REPLY, false) => 196,
        (_, false) => 148,
        (REQUEST, true) => 180,
        (_, true) => 136,
    }
}

/// A message with the program's parameters, checked against the device's limits.
fn compose(id: Id, kind: u32, param: &rdma_conn_param) -> Result<Message> {
    let mut message = Message::new(kind, 0);
    require(
        param.private_data_len <= private_room(kind, id.raw.qp_type()),
        libc::EINVAL,
    )?;
    if !param.private_data.is_null() {
        message.private_len = param.private_data_len;
        // SAFETY: the program says that it is this long.
        let data = unsafe {
            std::slice::from_raw_parts(param.private_data.cast(), param.private_data_len.into())
        };
        message.private[..data.len()].copy_from_slice(data);
    }
    // The largest value asks for the most that the device can do.
    let reads = |count| match count {
        u8::MAX => Ok(MAX_READS),
        _ => require(count <= MAX_READS, libc::EINVAL).map(|()| count),
    };
    message.responder_resources = reads(param.responder_resources)?;
    message.initiator_depth = reads(param.initiator_depth)?;
    message.retry_count = param.retry_count.min(7);
    message.rnr_retry_count = param.rnr_retry_count.min(7);
    message.port_space = id.raw.ps();
    message.qp_type = id.raw.qp_type();
    message.qp_num = id.qp.get().map_or(param.qp_num, |qp| qp.raw.qp_num());
    Ok(message)
}

fn defaults(responder_resources: u8, initiator_depth: u8) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources,
        initiator_depth,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    }
}

fn tell_partner(nic: &mut Nic, id: Id, message: Message) {
    if let Some((link, to)) = id.partner.get()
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

/// The event for a message, with its numbers turned to the receiver's point of view.
fn event_for(id: Id, kind: rdma_cm_event_type, status: c_int, message: &Message) -> CmEvent {
    let mut event = CmEvent::new(id, kind, status);
    if id.raw.qp_type() != IBV_QPT_UD {
        event.raw.get_mut().param.conn = rdma_conn_param {
            responder_resources: message.initiator_depth,
            initiator_depth: message.responder_resources,
            retry_count: message.retry_count,
            rnr_retry_count: message.rnr_retry_count,
            qp_num: message.qp_num,
            ..Default::default()
        };
    }
    let padded = private_room(message.kind, id.raw.qp_type());
    let reported_len = if SETTINGS.profile.is_iwarp() {
        message.private_len
    } else {
        padded
    };
    event.with_private_data(&message.private[..message.private_len.into()], reported_len)
}

/// Notes which NIC the other end is on, and returns its address.
fn meet_partner(nic: &Nic, id: Id) -> Option<Gid> {
    let gid = Gid::new(
        nic.fabric
            .links
            .get(&id.partner.get()?.0)?
            .peer
            .as_ref()?
            .node,
        id.remote.get()?.ip(),
    );
    id.raw.set_dgid(gid.to_c());
    Some(gid)
}

/// Makes the id's QP ready to send. `theirs` is the other end's request or reply.
fn start_qp(id: Id, gid: Option<Gid>, theirs: &Message, issues: u8, serves: u8) {
    let (Some(qp), Some(gid)) = (id.qp.get().filter(|qp| !qp.has_failed()), gid) else {
        return;
    };
    qp.passive.set(theirs.kind == REQUEST);
    let remote_reads = if serves > 0 {
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
    } else {
        0
    };
    let attr = ibv_qp_attr {
        ah_attr: gid.to_ah_attr(),
        dest_qp_num: theirs.qp_num,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE | remote_reads,
        timeout: id.ack_timeout.get(),
        retry_cnt: id.request.get().retry_count,
        rnr_retry: theirs.rnr_retry_count,
        max_rd_atomic: issues,
        max_dest_rd_atomic: serves,
        ..*qp.attr.borrow()
    };
    qp.attr.replace(attr);
    qp.set_state(IBV_QPS_RTS);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: Id, param: Option<&rdma_conn_param>) -> c_int {
    let started = nic::set_up("rdma_connect", |nic| {
        let (State::RouteResolved, Some(local), Some(remote)) =
            (id.state.get(), id.local.get(), id.remote.get())
        else {
            return Err(libc::EINVAL);
        };
        let request = compose(
            id,
            REQUEST,
            param.unwrap_or(&defaults(MAX_READS, MAX_READS)),
        )?;
        id.request.set(Message {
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
                id.state.set(State::Connecting);
                id.partner.set(Some((link, 0)));
            }
            Err(libc::ECONNREFUSED | libc::EPIPE | libc::ECONNRESET) => {
                rejected(nic, id, &reject_message(NO_LISTENER))
            }
            Err(errno) => return Err(errno),
        }
        tell_partner(nic, id, id.request.get());
        Ok(())
    });
    or_minus_one(started.and_then(|()| event::finish(id)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: Id, param: Option<&rdma_conn_param>) -> c_int {
    let datagram = id.raw.qp_type() == IBV_QPT_UD;
    let started = nic::set_up("rdma_accept", |nic| {
        require(id.state.get() == State::Requested, libc::EINVAL)?;
        let request = id.request.get();
        let reply = compose(
            id,
            REPLY,
            param.unwrap_or(&defaults(
                request.initiator_depth,
                request.responder_resources,
            )),
        )?;
        if !datagram {
            start_qp(
                id,
                meet_partner(nic, id),
                &request,
                reply.initiator_depth,
                reply.responder_resources,
            );
        }
        tell_partner(nic, id, reply);
        id.state.set(if datagram {
            State::Finished
        } else {
            State::Accepted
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
        require(id.state.get() == State::Requested, libc::EINVAL)?;
        let reject = compose(
            id,
            REJECT,
            &rdma_conn_param {
                private_data,
                private_data_len,
                ..Default::default()
            },
        )?;
        tell_partner(
            nic,
            id,
            Message {
                status: BY_APPLICATION,
                ..reject
            },
        );
        id.state.set(State::Finished);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: Id) -> c_int {
    let started = nic::with(|nic| {
        require(id.raw.qp_type() != IBV_QPT_UD, libc::EINVAL)?;
        let state = id.state.get();
        hang_up(nic, id);
        if let Some(qp) = id.qp.get() {
            queue::fail(nic, qp);
        }
        require(
            matches!(
                state,
                State::Accepted | State::Connected | State::Disconnected
            ),
            libc::EINVAL,
        )
    });
    // The event of a disconnection is raised once, and an earlier call may have had it.
    // SAFETY: only this library sets the field.
    let had_event = unsafe { id.raw.event().as_ref() }
        .is_some_and(|kept| kept.event == RDMA_CM_EVENT_DISCONNECTED);
    or_minus_one(started.and_then(|()| if had_event { Ok(()) } else { event::finish(id) }))
}

fn hang_up(nic: &mut Nic, id: Id) {
    if matches!(id.state.get(), State::Accepted | State::Connected) {
        tell_partner(nic, id, Message::new(DISCONNECT, 0));
        disconnected(nic, id);
    }
}

fn disconnected(nic: &mut Nic, id: Id) {
    id.state.set(State::Disconnected);
    CmEvent::new(id, RDMA_CM_EVENT_DISCONNECTED, 0).raise();
    if let Some(qp) = id.qp.get()
        && SETTINGS.profile.is_iwarp()
    {
        queue::fail(nic, qp);
    }
}

/// On iWARP a QP and its connection end together.
pub fn stream_ended(nic: &mut Nic, qp: Qp) {
    if let Some(&id) = nic
        .cm
        .ids
        .get(&qp.cm_id.get())
        .filter(|id| matches!(id.state.get(), State::Accepted | State::Connected))
    {
        tell_partner(nic, id, Message::new(DISCONNECT, 0));
        id.state.set(State::Disconnected);
        CmEvent::new(id, RDMA_CM_EVENT_DISCONNECTED, 0).raise();
    }
}

/// Tells the other end what the kernel would when an id goes without a word.
pub fn abandon(nic: &mut Nic, id: Id) {
    match id.state.get() {
        State::Requested => tell_partner(nic, id, reject_message(BY_APPLICATION)),
        State::Accepted | State::Connected if id.raw.qp_type() != IBV_QPT_XRC_RECV => {
            tell_partner(nic, id, Message::new(DISCONNECT, 0));
        }
        _ => {}
    }
    id.state.set(State::Finished);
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

fn rejected(nic: &mut Nic, id: Id, message: &Message) {
    let (kind, status) = match message.status {
        BY_APPLICATION if id.raw.qp_type() == IBV_QPT_UD => (RDMA_CM_EVENT_UNREACHABLE, 2),
        _ if id.raw.qp_type() == IBV_QPT_UD => (RDMA_CM_EVENT_UNREACHABLE, 1),
        _ if SETTINGS.profile.is_iwarp() => (RDMA_CM_EVENT_REJECTED, -libc::ECONNREFUSED),
        reason => (RDMA_CM_EVENT_REJECTED, reason),
    };
    id.state.set(State::Finished);
    event_for(id, kind, status, message).raise();
    if let Some(qp) = id.qp.get().filter(|qp| qp.raw.qp_type() != IBV_QPT_UD) {
        queue::fail(nic, qp);
    }
}

/// A process has gone, and the kernel has destroyed its ids.
pub fn link_closed(nic: &mut Nic, link: LinkId) {
    let on_link = |id: &Id| {
        id.partner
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
            State::Connecting => rejected(nic, id, &reject_message(NO_LISTENER)),
            State::Requested | State::Accepted if id.raw.qp_type() != IBV_QPT_UD => {
                rejected(nic, id, &reject_message(TIMED_OUT));
            }
            State::Connected => disconnected(nic, id),
            _ => {}
        }
    }
}

pub fn receive(nic: &mut Nic, link: LinkId, message: &Message) {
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
        if requested(nic, link, message).is_err() {
            refuse(nic, NO_LISTENER);
        }
        return;
    }
    let id = nic
        .cm
        .ids
        .get(&message.to)
        .copied()
        .filter(|id| id.partner.get().is_some_and(|partner| partner.0 == link));
    match (message.kind, id.map(|id| (id, id.state.get()))) {
        (REPLY, Some((id, State::Connecting))) if is_reply_lost(id) => {
            tell_partner(nic, id, id.request.get())
        }
        (REPLY, Some((id, State::Connecting))) => replied(nic, id, link, message),
        (REPLY, _) => refuse(nic, TIMED_OUT),
        (READY, Some((id, State::Accepted))) => {
            id.state.set(State::Connected);
            CmEvent::new(id, RDMA_CM_EVENT_ESTABLISHED, 0).raise();
        }
        (REJECT, Some((id, State::Connecting | State::Accepted))) => rejected(nic, id, message),
        (DISCONNECT, Some((id, State::Accepted | State::Connected))) => disconnected(nic, id),
        _ => {}
    }
}

/// The kernel then repeats the lookup, which the other end takes for a new one.
fn is_reply_lost(id: Id) -> bool {
    id.raw.qp_type() == IBV_QPT_UD
        && fault::strikes(Kind::LoseLookupReply, "a reply", None).is_some()
}

fn requested(nic: &mut Nic, link: LinkId, request: &Message) -> Result {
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
        id.state.get() == State::Listening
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
    id.state.set(State::Requested);
    id.partner.set(Some((link, request.from)));
    id.request.set(*request);
    id.ack_timeout.set(listener.ack_timeout.get());
    meet_partner(nic, id);
    let mut event = event_for(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, request);
    event.owner = listener;
    event.raw.get_mut().listen_id = listener.as_c();
    event.raise();
    Ok(())
}

fn replied(nic: &mut Nic, id: Id, link: LinkId, reply: &Message) {
    id.partner.set(Some((link, reply.from)));
    let gid = meet_partner(nic, id);
    let mut event = event_for(id, RDMA_CM_EVENT_ESTABLISHED, 0, reply);
    if id.raw.qp_type() == IBV_QPT_UD {
        id.state.set(State::Finished);
        event.raw.get_mut().param.ud.ah_attr = gid.unwrap_or_default().to_ah_attr();
        event.raw.get_mut().param.ud.qp_num = reply.qp_num;
        event.raw.get_mut().param.ud.qkey = RDMA_UDP_QKEY;
    } else {
        id.state.set(State::Connected);
        start_qp(
            id,
            gid,
            reply,
            reply
                .responder_resources
                .min(id.request.get().initiator_depth),
            reply.initiator_depth,
        );
        tell_partner(nic, id, Message::new(READY, 0));
        if id.qp.get().is_none() {
            event.raw.get_mut().event = RDMA_CM_EVENT_CONNECT_RESPONSE;
        }
    }
    event.raise();
}
