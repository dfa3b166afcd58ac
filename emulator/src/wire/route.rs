//! The mappings and delays that a QP needs to reach a remote QP.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{TransmitError, TransmitResult, failed};
use crate::fabric::address::AddressVector;
use crate::fabric::message::{Message, QP_ERROR};
use crate::fabric::peer::Peer;
use crate::fabric::port::pkeys_match;
use crate::nic::Nic;
use crate::shared::cq::RemoteCq;
use crate::shared::directory::LINK_UP;
use crate::shared::queue::MappedQueue;
use crate::sys::*;
use crate::verbs::qp::Qp;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub av: AddressVector,
    pub qp_num: u32,
    pub srq_num: u32,
    pub qkey: u32,
}

pub struct Route {
    pub peer: Rc<Peer>,
    pub qp_num: u32,
    pub qp: Rc<MappedQueue>,
    /// The queue that holds the receive WRs: the remote QP itself, or an SRQ.
    pub recv_queue: Rc<MappedQueue>,
    pub recv_queue_num: u32,
    pub remote_cq: Option<Rc<RemoteCq>>,
    delay_out: u64,
    delay_back: u64,
}

impl Route {
    /// Returns the route to `destination`, if the remote QP can respond now.
    pub fn find(nic: &mut Nic, qp: Qp, destination: Destination) -> TransmitResult<Rc<Self>> {
        let known = qp.routes.borrow().get(&destination).cloned();
        let route = match known {
            Some(route) => route,
            None => {
                let route = Rc::new(Self::open(nic, qp, destination)?);
                let mut routes = qp.routes.borrow_mut();
                routes.retain(|_, route| !route.is_gone());
                routes.insert(destination, route.clone());
                route
            }
        };
        if route.is_gone()
            || nic.link_is_down()
            || route.peer.host.directory.link.load(SeqCst) != LINK_UP
        {
            return Err(TransmitError::NoAck);
        }
        match route.qp.state.load(SeqCst) {
            IBV_QPS_RTR | IBV_QPS_RTS if route.is_accepted(nic, qp, &destination.av) => Ok(route),
            // The passive side may send before the active side's service thread has handled the reply and left INIT.
            IBV_QPS_INIT if route.is_from_cm() && qp.raw.qp_type() != IBV_QPT_UD => {
                Err(TransmitError::Busy)
            }
            _ => Err(TransmitError::NoAck),
        }
    }

    pub fn is_from_cm(&self) -> bool {
        self.qp.has_cm_id.load(Relaxed) != 0
    }

    /// Whether packets arrive and the remote QP takes them, and for a connection whether its ACKs come back.
    fn is_accepted(&self, nic: &Nic, qp: Qp, av: &AddressVector) -> bool {
        if self.is_from_cm() && av.cm_gid().is_some() {
            return true;
        }
        let remote = &self.qp.connection;
        let arrives = nic.port.reaches(self.peer.port, av)
            && pkeys_match(
                qp.mapped.connection.pkey.load(Relaxed),
                remote.pkey.load(Relaxed),
            );
        if qp.raw.qp_type() == IBV_QPT_UD {
            return arrives;
        }
        let back = remote.return_path();
        // A connected QP takes packets only between the two GIDs of its own path, in its own version of RoCE.
        let is_same_path = av.grh.zip(back.grh).is_none_or(|(out, back)| {
            (out.sgid, out.dgid, out.gid_type) == (back.dgid, back.sgid, back.gid_type)
        });
        arrives
            && is_same_path
            && self.peer.port.reaches(nic.port, &back)
            && remote.dest_qp_num.load(Relaxed) == qp.raw.qp_num()
            && remote.rq_psn.load(Relaxed) == qp.attr.borrow().sq_psn
    }

    /// The largest packet that both ports pass.
    pub fn mtu_bytes(&self, nic: &Nic) -> u32 {
        nic.port.mtu_bytes().min(self.peer.port.mtu_bytes())
    }

    fn open(nic: &mut Nic, qp: Qp, destination: Destination) -> TransmitResult<Self> {
        let unreachable = |errno| {
            if errno == libc::ENOMEM {
                TransmitError::Busy
            } else {
                TransmitError::NoAck
            }
        };
        let peer = nic
            .fabric
            .peer(&nic.host, destination.av.node)
            .map_err(unreachable)?
            .ok_or(TransmitError::Busy)?;
        let map_queue = |number| {
            peer.queues
                .get(number, || MappedQueue::open(&peer.host, number))
        };
        let target = map_queue(destination.qp_num).map_err(unreachable)?;
        let xrc = qp.raw.qp_type() == IBV_QPT_XRC_SEND;
        let expected_type = if xrc {
            IBV_QPT_XRC_RECV
        } else {
            qp.raw.qp_type()
        };
        if target.qp_type.load(Relaxed) != expected_type {
            return Err(TransmitError::NoAck);
        }

        let recv_queue_num = match target.srq.load(Relaxed) {
            _ if xrc => destination.srq_num,
            0 => destination.qp_num,
            srq => srq,
        };
        let same_domain =
            |srq: &Rc<MappedQueue>| srq.xrc_domain.load(Relaxed) == target.xrc_domain.load(Relaxed);
        let recv_queue = match map_queue(recv_queue_num) {
            Ok(recv_queue)
                if !xrc || recv_queue_num != destination.qp_num && same_domain(&recv_queue) =>
            {
                recv_queue
            }
            _ if xrc => return failed(IBV_WC_REM_INV_REQ_ERR),
            _ => return Err(TransmitError::NoAck),
        };

        let cq_offset = [&recv_queue, &target]
            .map(|queue| queue.recv_cq.load(Relaxed))
            .into_iter()
            .find(|cq_offset| *cq_offset != 0);
        let remote_cq = |cq_offset| {
            peer.cqs.get(cq_offset, || {
                RemoteCq::open(&peer.host, cq_offset, nic.fabric.node)
            })
        };
        let local = &nic.host.directory;
        let remote = &peer.host.directory;
        Ok(Self {
            remote_cq: cq_offset.map(remote_cq).transpose().map_err(unreachable)?,
            delay_out: local.delay_towards(remote, destination.av.cm_gid().map(|gid| gid.ip_bits)),
            delay_back: remote.delay_towards(local, qp.ip_bits.get()),
            qp_num: destination.qp_num,
            qp: target,
            recv_queue,
            recv_queue_num,
            peer,
        })
    }

    /// When a packet that leaves at `sent` arrives, and when its ACK is back.
    pub fn times(&self, nic: &Nic, sent: u64) -> (u64, u64) {
        let arrived = sent + self.delay_out + nic.host.directory.disturbance.delay_at(sent);
        let back = self.delay_back + self.peer.host.directory.disturbance.delay_at(arrived);
        (arrived, arrived + back)
    }

    fn is_gone(&self) -> bool {
        self.peer.dead.get() || self.qp.is_destroyed()
    }

    /// Puts the peer's QP into the error state, as its NIC would on refusing a request.
    pub fn fail_remote_qp(&self, nic: &mut Nic) {
        self.qp.state.store(IBV_QPS_ERR, SeqCst);
        nic.fabric
            .send(self.peer.link, Message::new(QP_ERROR, self.qp_num.into()));
    }

    /// The PD in which the peer checks rkeys. An XRC QP has none, and uses its SRQ's.
    pub fn domain(&self) -> u32 {
        if self.qp.qp_type.load(Relaxed) == IBV_QPT_XRC_RECV {
            self.recv_queue.domain.load(Relaxed)
        } else {
            self.qp.domain.load(Relaxed)
        }
    }
}
