//! What rdma_cm chose for a connection.

use std::ptr;
use std::time::Duration;

use super::CmId;
use crate::rdma::Qp;
use crate::rdma::address::to_c;
use crate::rdma::quirks::limit_wait_for_ibacm;
use crate::sys;

/// The part of a path record that the kernel gives a connection's QP or address handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathRecord {
    /// In bytes.
    pub mtu: u32,
    /// On RoCE, the ToS.
    pub traffic_class: u8,
    pub sl: u8,
    /// 0 before Linux 5.8.
    pub flow_label: u32,
    /// On RoCE, whether it is v2, which alone can cross a router.
    pub is_routable: bool,
}

impl CmId {
    /// The path of a resolved route or of a connection request. iWARP has none, nor has a UD lookup at the end that answers it.
    pub fn path(&self) -> Option<PathRecord> {
        // SAFETY: the id is alive, and owns the `num_paths` records at `path_rec`.
        let record = self.locked(|id| unsafe {
            let route = &(*id).route;
            route
                .path_rec
                .as_ref()
                .filter(|_| route.num_paths > 0)
                .copied()
        })?;
        let is_valid = (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&record.mtu.into());
        is_valid.then(|| PathRecord {
            mtu: 128 << record.mtu,
            traffic_class: record.traffic_class,
            sl: record.sl,
            flow_label: u32::from_be(record.flow_label),
            is_routable: record.hop_limit > 1,
        })
    }

    /// Whether the ibacm daemon gives this id's path. `rdma_resolve_route` asks it through the same call.
    pub fn has_path_from_ibacm(&self, timeout: Duration) -> bool {
        let (Some(from), Some(to)) = (self.local_address(), self.peer_address()) else {
            return false;
        };
        let ((mut from, ai_src_len), (mut to, ai_dst_len)) = (to_c(from), to_c(to));
        let hints = sys::rdma_addrinfo {
            ai_family: from.ss_family.into(),
            ai_src_len,
            ai_src_addr: (&raw mut from).cast(),
            ai_dst_len,
            ai_dst_addr: (&raw mut to).cast(),
            ..Default::default()
        };
        let mut found = ptr::null_mut();
        // SAFETY: the addresses outlive the call, and on success the answer is ours to read and to free.
        limit_wait_for_ibacm(timeout, || unsafe {
            if (self.cm.rdma_getaddrinfo)(ptr::null(), ptr::null(), &hints, &mut found) != 0 {
                return false;
            }
            let has_path = (*found).ai_route_len > 0;
            (self.cm.rdma_freeaddrinfo)(found);
            has_path
        })
    }
}

impl Qp {
    /// The ACK timeout's exponent, as the driver of a connected QP reports it.
    pub fn ack_timeout(&self) -> Option<u8> {
        Some(self.query(sys::IBV_QP_TIMEOUT).ok()?.timeout)
    }

    /// The traffic class of a connected QP, if its driver reports the address at all, which the right GID shows.
    pub fn traffic_class_to(&self, remote: std::net::Ipv6Addr) -> Option<u8> {
        let grh = self.query(sys::IBV_QP_AV).ok()?.ah_attr.grh;
        // SAFETY: both members of the union are plain bytes.
        (unsafe { grh.dgid.raw } == remote.octets()).then_some(grh.traffic_class)
    }
}
