//! Identifiers: making, moving and destroying them, and their options.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use super::connect;
use super::event::{self, Channel};
use crate::errno::{Result, or_minus_one, require};
use crate::fabric::LinkId;
use crate::fabric::message::Message;
use crate::fabric::socket::Socket;
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::sys::*;
use crate::verbs::qp::Qp;

/// 4.096 µs x 2^14 is 67 ms a try.
const DEFAULT_ACK_TIMEOUT: u8 = 14;

pub type Id = Handle<Identifier>;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The passive side, before and after it accepts.
    Requested,
    Accepted,
    Connected,
    Disconnected,
    /// Rejected, or a datagram lookup that has been answered.
    Finished,
}

#[repr(C)]
pub struct Identifier {
    pub raw: rdma_cm_id,
    pub serial: u64,
    pub state: State,
    pub channel: Channel,
    pub synchronous: bool,
    pub unacknowledged: u32,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    /// The names that hold its port.
    pub ports: Vec<Socket>,
    pub only_its_family: bool,
    pub ack_timeout: u8,
    pub qp: Option<Qp>,
    /// The link to the other end, and that end's serial number.
    pub partner: Option<(LinkId, u64)>,
    /// The connection request, whichever side made it.
    pub request: Message,
    /// What `rdma_get_request` makes each new id's QP from.
    pub qp_template: Option<ibv_qp_init_attr>,
}

pub fn create(
    nic: &mut Nic,
    channel: Option<Channel>,
    context: *mut c_void,
    ps: u32,
    qp_type: u32,
) -> Result<Id> {
    require(
        [RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB].contains(&ps),
        libc::EINVAL,
    )?;
    let synchronous = channel.is_none();
    let channel = channel.map_or_else(|| Channel::create(nic), Ok)?.hold();
    nic.cm.last_serial += 1;
    let id = Id::new(Identifier {
        raw: rdma_cm_id {
            channel: channel.as_c(),
            context,
            ps,
            qp_type,
            ..Default::default()
        },
        serial: nic.cm.last_serial,
        state: State::Idle,
        channel,
        synchronous,
        unacknowledged: 0,
        local: None,
        remote: None,
        ports: Vec::new(),
        only_its_family: false,
        ack_timeout: DEFAULT_ACK_TIMEOUT,
        qp: None,
        partner: None,
        request: Message::new(0, 0),
        qp_template: None,
    });
    nic.cm.ids.insert(id.serial, id);
    nic.census.add("id");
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
    channel: Option<Channel>,
    into: &mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    let id = nic::set_up("rdma_create_id", |nic| {
        create(nic, channel, context, ps, default_qp_type(ps))
    });
    or_minus_one(id.map(|id| *into = id.as_c()))
}

pub fn destroy(nic: &mut Nic, id: Id) {
    connect::abandon(nic, id);
    event::discard(nic, id);
    for port in &id.ports {
        // A process that has dialled this port may be using that link for other ports too.
        crate::fabric::service::answer_calls(nic, port.fd());
        nic.fabric
            .listeners
            .retain(|listener| *listener != port.fd());
    }
    id.channel.release(nic);
    nic.cm.ids.remove(&id.serial);
    nic.census.remove("id");
    // SAFETY: no event names it, and the program gives it up or never saw it.
    unsafe { id.free() };
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_id(id: Id) -> c_int {
    event::acknowledge_kept(id);
    nic::await_acknowledgements("rdma_destroy_id", || id.unacknowledged);
    nic::with(|nic| destroy(nic, id));
    0
}

/// Moves an id and the events that wait for it. A listener takes along the ids of requests that are waiting.
pub fn move_to(nic: &mut Nic, mut id: Id, channel: Channel) {
    let mut old = std::mem::replace(&mut id.channel, channel.hold());
    let moving = id;
    id.raw.channel = channel.as_c();
    for event in old.events.withdraw(|event| event.owner == moving) {
        event.raise();
        if event.id != moving {
            move_to(nic, event.id, channel);
        }
    }
    old.release(nic);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(mut id: Id, channel: Option<Channel>) -> c_int {
    event::acknowledge_kept(id);
    nic::await_acknowledgements("rdma_migrate_id", || id.unacknowledged);
    or_minus_one(nic::set_up("rdma_migrate_id", |nic| {
        let destination = channel.map_or_else(|| Channel::create(nic), Ok)?;
        move_to(nic, id, destination);
        id.synchronous = channel.is_none();
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    mut id: Id,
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
                require(matches!(id.state, State::Idle | State::Bound), libc::EINVAL)?;
                id.only_its_family = value.iter().any(|byte| *byte != 0);
            }
            RDMA_OPTION_ID_ACK_TIMEOUT => {
                require(
                    [IBV_QPT_RC, IBV_QPT_XRC_SEND].contains(&id.raw.qp_type),
                    libc::EINVAL,
                )?;
                id.ack_timeout = value[0];
            }
            // The wire has no classes of service, and a port is free as soon as its id is gone.
            _ => {}
        }
        Ok(())
    }))
}
