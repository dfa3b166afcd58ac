//! The way from a QP to one of a peer's.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Attempt, Setback, failed};
use crate::fabric::address::Gid;
use crate::fabric::message::{BROKEN, Message};
use crate::fabric::peer::Peer;
use crate::nic::Nic;
use crate::shared::directory::LINK_UP;
use crate::shared::endpoint::Endpoint;
use crate::shared::inbox::Outlet;
use crate::sys::*;
use crate::verbs::qp::Qp;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub gid: Gid,
    pub qp_num: u32,
    pub srq_num: u32,
    pub qkey: u32,
}

pub struct Route {
    pub peer: Rc<Peer>,
    pub qp_num: u32,
    pub qp: Rc<Endpoint>,
    /// Where the receives are: the QP itself, or an SRQ.
    pub receives: Rc<Endpoint>,
    pub receives_num: u32,
    pub outlet: Option<Rc<Outlet>>,
    pub express: bool,
    pub delay_out: u64,
    pub delay_back: u64,
}

impl Route {
    /// The route to a QP that is able to answer now.
    pub fn find(nic: &mut Nic, qp: Qp, destination: Destination) -> Attempt<Rc<Self>> {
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
            return Err(Setback::NoAnswer);
        }
        match route.qp.state.load(SeqCst) {
            IBV_QPS_RTR | IBV_QPS_RTS => Ok(route),
            // The passive side may send before the other's service thread has read its reply.
            IBV_QPS_INIT if qp.raw.qp_type() != IBV_QPT_UD => Err(Setback::Busy),
            _ => Err(Setback::NoAnswer),
        }
    }

    fn open(nic: &mut Nic, qp: Qp, destination: Destination) -> Attempt<Self> {
        let unreachable = |errno| {
            if errno == libc::ENOMEM {
                Setback::Busy
            } else {
                Setback::NoAnswer
            }
        };
        let peer = nic
            .fabric
            .peer(&nic.host, destination.gid.node)
            .map_err(unreachable)?
            .ok_or(Setback::Busy)?;
        let endpoint = |number| {
            peer.endpoints
                .get(number, || Endpoint::open(&peer.host, number))
        };
        let target = endpoint(destination.qp_num).map_err(unreachable)?;
        let xrc = qp.raw.qp_type() == IBV_QPT_XRC_SEND;
        let expected_type = if xrc {
            IBV_QPT_XRC_RECV
        } else {
            qp.raw.qp_type()
        };
        if target.qp_type.load(Relaxed) != expected_type {
            return Err(Setback::NoAnswer);
        }

        let receives_num = match target.srq.load(Relaxed) {
            _ if xrc => destination.srq_num,
            0 => destination.qp_num,
            srq => srq,
        };
        let same_domain =
            |srq: &Rc<Endpoint>| srq.xrc_domain.load(Relaxed) == target.xrc_domain.load(Relaxed);
        let receives = match endpoint(receives_num) {
            Ok(receives)
                if !xrc || receives_num != destination.qp_num && same_domain(&receives) =>
            {
                receives
            }
            _ if xrc => return failed(IBV_WC_REM_INV_REQ_ERR),
            _ => return Err(Setback::NoAnswer),
        };

        let express = qp.express.eligible && target.takes_express.load(Relaxed) != 0;
        let lane_owner = match qp.send_cq {
            Some(cq) if express => Some(cq.inbox.shared.offset),
            _ => None,
        };
        let inbox = [&receives, &target]
            .map(|queue| queue.inbox.load(Relaxed))
            .into_iter()
            .find(|inbox| *inbox != 0);
        let outlet = |inbox| {
            peer.outlets.get((inbox, lane_owner), || {
                Outlet::open(&peer.host, inbox, nic.fabric.node, express)
            })
        };
        let here = &nic.host.directory;
        let there = &peer.host.directory;
        Ok(Self {
            outlet: inbox.map(outlet).transpose().map_err(unreachable)?,
            delay_out: here.delay_towards(there, destination.gid.tag),
            delay_back: there.delay_towards(here, qp.address_tag.get()),
            qp_num: destination.qp_num,
            qp: target,
            receives,
            receives_num,
            express,
            peer,
        })
    }

    fn is_gone(&self) -> bool {
        self.peer.dead.get() || self.qp.is_destroyed()
    }

    /// Puts the peer's QP into the error state, as its NIC would on refusing a request.
    pub fn break_peer(&self, nic: &mut Nic) {
        self.qp.state.store(IBV_QPS_ERR, SeqCst);
        nic.fabric
            .send(self.peer.link, Message::new(BROKEN, self.qp_num.into()));
    }

    /// The protection domain in which the peer checks keys. An XRC QP has none, and uses its SRQ's.
    pub fn domain(&self) -> u32 {
        if self.qp.qp_type.load(Relaxed) == IBV_QPT_XRC_RECV {
            self.receives.domain.load(Relaxed)
        } else {
            self.qp.domain.load(Relaxed)
        }
    }
}
