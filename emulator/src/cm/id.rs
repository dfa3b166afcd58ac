//! rdma_cm ids: creating, migrating and destroying them, and their options.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use super::connect;
use super::event::{self, CmChannel};
use crate::c_struct::CStruct;
use crate::errno::{Result, or_minus_one, require};
use crate::fabric::PeerLinkId;
use crate::fabric::message::Message;
use crate::fabric::socket::Socket;
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::sys::*;
use crate::verbs::qp::Qp;

/// The ACK timeout of a subnet whose packet lifetime is 13: 4.096 µs x 2^14, or 67 ms for each try. Real ones have longer.
const DEFAULT_ACK_TIMEOUT: u8 = 14;

pub type Id = Handle<CmId>;

#[derive(Clone, Copy, PartialEq)]
pub enum IdState {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The passive side has a connection request, and has not yet accepted it.
    Requested,
    Accepted,
    Connected,
    Disconnected,
    /// Rejected, or a datagram lookup that has been answered.
    Finished,
}

#[repr(C)]
pub struct CmId {
    pub raw: CStruct<rdma_cm_id>,
    pub serial: u64,
    pub state: Cell<IdState>,
    pub channel: Cell<CmChannel>,
    pub synchronous: Cell<bool>,
    pub unacknowledged: Cell<u32>,
    pub local: Cell<Option<SocketAddr>>,
    pub remote: Cell<Option<SocketAddr>>,
    /// The bound sockets that reserve the id's port.
    pub ports: RefCell<Vec<Socket>>,
    pub af_only: Cell<bool>,
    pub ack_timeout: Cell<u8>,
    pub tos: Cell<u8>,
    /// What `route.path_rec` points to. Its MTU is 0 until there is a path.
    pub path: Cell<ibv_sa_path_rec>,
    pub qp: Cell<Option<Qp>>,
    /// The link to the peer, and the serial number of the peer's id.
    pub remote_id: Cell<Option<(PeerLinkId, u64)>>,
    /// The connection request, whichever side made it.
    pub request: Cell<Message>,
    /// The attributes with which `rdma_get_request` creates each new id's QP.
    pub qp_template: Cell<Option<ibv_qp_init_attr>>,
}

/// An id that is given no channel is synchronous, and gets a channel of its own.
fn given_or_new(nic: &mut Nic, channel: Option<CmChannel>) -> Result<CmChannel> {
    match channel {
        Some(channel) => Ok(channel),
        None => CmChannel::create(nic),
    }
}

pub fn create(
    nic: &mut Nic,
    channel: Option<CmChannel>,
    context: *mut c_void,
    ps: u32,
    qp_type: u32,
) -> Result<Id> {
    require(
        [RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB].contains(&ps),
        libc::EINVAL,
    )?;
    let synchronous = channel.is_none();
    let channel = given_or_new(nic, channel)?.hold();
    nic.cm.last_serial += 1;
    let id = Id::new(CmId {
        raw: CStruct::new(rdma_cm_id {
            channel: channel.as_c(),
            context,
            ps,
            qp_type,
            ..Default::default()
        }),
        serial: nic.cm.last_serial,
        state: Cell::new(IdState::Idle),
        channel: Cell::new(channel),
        synchronous: Cell::new(synchronous),
        unacknowledged: Cell::new(0),
        local: Cell::new(None),
        remote: Cell::new(None),
        ports: RefCell::new(Vec::new()),
        af_only: Cell::new(false),
        ack_timeout: Cell::new(DEFAULT_ACK_TIMEOUT),
        tos: Cell::new(0),
        path: Cell::default(),
        qp: Cell::new(None),
        remote_id: Cell::new(None),
        request: Cell::new(Message::new(0, 0)),
        qp_template: Cell::new(None),
    });
    nic.cm.ids.insert(id.serial, id);
    nic.live_objects.add("id");
    Ok(id)
}

pub fn default_qp_type(ps: u32) -> ibv_qp_type {
    if [RDMA_PS_UDP, RDMA_PS_IPOIB].contains(&ps) {
        IBV_QPT_UD
    } else {
        IBV_QPT_RC
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<CmChannel>,
    into: &mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    let id = nic::set_up("rdma_create_id", |nic| {
        create(nic, channel, context, ps, default_qp_type(ps))
    });
    or_minus_one(id.map(|id| *into = id.as_c()))
}

/// # Safety
/// `id` is not used afterwards.
pub unsafe fn destroy(nic: &mut Nic, id: Id) {
    connect::abandon(nic, id);
    event::discard(nic, id);
    for port in id.ports.borrow().iter() {
        // Accept pending sockets before closing the port: a peer may be using one as its link for other ports too.
        crate::fabric::service::accept_peers(nic, port.fd());
        nic.fabric
            .listeners
            .retain(|listener| *listener != port.fd());
    }
    // SAFETY: the id held this count, and is freed below.
    unsafe { id.channel.get().release(nic) };
    nic.cm.ids.remove(&id.serial);
    nic.live_objects.remove("id");
    // SAFETY: no event names it, and the caller does not use it again or never saw it.
    unsafe { id.free() };
}

/// # Safety
/// `id` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_id(id: Id) -> c_int {
    event::acknowledge_kept(id);
    nic::await_acknowledgements("rdma_destroy_id", || id.unacknowledged.get());
    // SAFETY: the caller gives up the id.
    nic::with(|nic| unsafe { destroy(nic, id) });
    0
}

/// Moves an id and its queued events to `channel`. A listener's queued connection requests move with their ids.
pub fn move_to(nic: &mut Nic, id: Id, channel: CmChannel) {
    let old = id.channel.replace(channel.hold());
    id.raw.set_channel(channel.as_c());
    for event in old.events.withdraw(|event| event.owner == id) {
        event.enqueue();
        if event.id != id {
            move_to(nic, event.id, channel);
        }
    }
    // SAFETY: the id held this count, and no longer points to the channel.
    unsafe { old.release(nic) };
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Id, channel: Option<CmChannel>) -> c_int {
    event::acknowledge_kept(id);
    nic::await_acknowledgements("rdma_migrate_id", || id.unacknowledged.get());
    or_minus_one(nic::set_up("rdma_migrate_id", |nic| {
        let destination = given_or_new(nic, channel)?;
        move_to(nic, id, destination);
        id.synchronous.set(channel.is_none());
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    id: Id,
    level: u32,
    name: u32,
    value: *const u8,
    len: usize,
) -> c_int {
    or_minus_one(nic::set_up("rdma_set_option", |_| {
        require(
            level == RDMA_OPTION_ID && name <= RDMA_OPTION_ID_ACK_TIMEOUT,
            libc::ENOSYS,
        )?;
        let is_int = [RDMA_OPTION_ID_REUSEADDR, RDMA_OPTION_ID_AFONLY].contains(&name);
        require(
            len == if is_int { size_of::<c_int>() } else { 1 },
            libc::EINVAL,
        )?;
        // SAFETY: the program says that the value is this long.
        let value = unsafe { std::slice::from_raw_parts(value, len) };
        match name {
            RDMA_OPTION_ID_AFONLY => {
                require(
                    matches!(id.state.get(), IdState::Idle | IdState::Bound),
                    libc::EINVAL,
                )?;
                id.af_only.set(value.iter().any(|byte| *byte != 0));
            }
            RDMA_OPTION_ID_ACK_TIMEOUT => {
                require(
                    [IBV_QPT_RC, IBV_QPT_XRC_SEND].contains(&id.raw.qp_type()),
                    libc::EINVAL,
                )?;
                id.ack_timeout.set(value[0]);
            }
            RDMA_OPTION_ID_TOS => id.tos.set(value[0]),
            // REUSEADDR has no effect: an active id holds its port only until it resolves an address.
            _ => {}
        }
        Ok(())
    }))
}
