//! Takes a QP from RESET to RTS without rdma_cm. Each step's attributes are those that the kernel requires of its type.

use std::io;
use std::net::Ipv6Addr;

use super::failure::rdma_failure;
use super::{DatagramPeer, Qp, QpType};
use crate::error::Result;
use crate::sys;

/// perftest's Q_Key. Those with the top bit set need privileges.
const QKEY: u32 = 0x1111_1111;
/// 0.64 ms, as in perftest. Credits keep it from mattering.
const MIN_RNR_TIMER: u8 = 12;
/// The most that the field holds. For RNR it means no limit.
const MAX_RETRIES: u8 = 7;
const HOP_LIMIT: u8 = 255;

/// Where a QP sends from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpPort {
    pub port: u8,
    pub pkey_index: u16,
}

/// All that a QP needs to know of the way to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandPath {
    pub port: u8,
    /// 0 on RoCE.
    pub dlid: u16,
    pub sl: u8,
    /// Whether packets carry a GRH, or on RoCE v2 the IP header that stands for it. The next four go there.
    pub is_global: bool,
    pub sgid_index: u8,
    pub dgid: Ipv6Addr,
    pub traffic_class: u8,
    pub flow_label: u32,
    /// In bytes.
    pub mtu: u32,
    pub ack_timeout: u8,
    pub outstanding_reads: u8,
    /// The first PSN that this end sends, and the first that it expects.
    pub send_psn: u32,
    pub receive_psn: u32,
}

impl HandPath {
    fn address(&self) -> sys::ibv_ah_attr {
        let mut address = sys::ibv_ah_attr {
            dlid: self.dlid,
            sl: self.sl,
            port_num: self.port,
            is_global: self.is_global.into(),
            ..Default::default()
        };
        if self.is_global {
            address.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid {
                    raw: self.dgid.octets(),
                },
                flow_label: self.flow_label,
                sgid_index: self.sgid_index,
                hop_limit: HOP_LIMIT,
                traffic_class: self.traffic_class,
            };
        }
        address
    }

    /// The UD QP with this number at the end of the path.
    pub fn datagram_peer(&self, qp_num: u32) -> DatagramPeer {
        DatagramPeer {
            path: self.address(),
            qp_num,
            qkey: QKEY,
        }
    }
}

impl Qp {
    fn modify(&self, state: u32, attributes: &sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: state,
            ..*attributes
        };
        let mask = (mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the QP is alive, and the call only reads the attributes.
        match unsafe { (self.pd.device().verbs.ibv_modify_qp)(self.raw(), &mut attributes, mask) } {
            0 => Ok(()),
            -1 => Err(io::Error::last_os_error()),
            errno => Err(io::Error::from_raw_os_error(errno.abs())),
        }
    }

    pub(super) fn initialise(&self, port: QpPort) -> Result<()> {
        // Each MR has only the access that its plan needs, so the QP can allow any, as under rdma_cm.
        let mut access = sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_READ;
        if self.pd.device().attributes.orig_attr.atomic_cap != sys::IBV_ATOMIC_NONE {
            access |= sys::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let attributes = sys::ibv_qp_attr {
            port_num: port.port,
            pkey_index: port.pkey_index,
            qkey: QKEY,
            qp_access_flags: access,
            ..Default::default()
        };
        let by_type = match self.qp_type() {
            QpType::Ud => sys::IBV_QP_QKEY,
            QpType::Rc | QpType::Xrc => sys::IBV_QP_ACCESS_FLAGS,
        };
        let mask = sys::IBV_QP_PORT | sys::IBV_QP_PKEY_INDEX | by_type;
        self.modify(sys::IBV_QPS_INIT, &attributes, mask)
            .map_err(|error| rdma_failure("initialise a QP", &error))
    }

    /// Makes an initialised QP ready to receive and to send. On RoCE the kernel looks up the peer's MAC address here, which
    /// can take a second and fail.
    pub fn connect_by_hand(&self, path: &HandPath, peer_qp_num: u32) -> io::Result<()> {
        let attributes = sys::ibv_qp_attr {
            ah_attr: path.address(),
            path_mtu: (path.mtu / 128).ilog2(),
            dest_qp_num: peer_qp_num,
            rq_psn: path.receive_psn,
            sq_psn: path.send_psn,
            max_dest_rd_atomic: path.outstanding_reads,
            max_rd_atomic: path.outstanding_reads,
            min_rnr_timer: MIN_RNR_TIMER,
            timeout: path.ack_timeout,
            retry_cnt: MAX_RETRIES,
            rnr_retry: MAX_RETRIES,
            ..Default::default()
        };
        let connected =
            sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        let responder = sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        let requester = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        let (to_receive, to_send) = match self.qp_type() {
            QpType::Ud => (0, 0),
            QpType::Rc => (connected | responder, requester),
            QpType::Xrc if self.has_send_queue() => (connected, requester),
            QpType::Xrc => (connected | responder, sys::IBV_QP_TIMEOUT),
        };
        self.modify(sys::IBV_QPS_RTR, &attributes, to_receive)?;
        self.modify(sys::IBV_QPS_RTS, &attributes, to_send | sys::IBV_QP_SQ_PSN)
    }
}

/// What identifies a connected QP's packets, in both directions.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpNumbers {
    pub qp_num: u32,
    pub psn: u32,
    pub peer_qp_num: u32,
    pub peer_psn: u32,
}

impl Qp {
    /// As the driver reports them. It leaves at 0 those that it does not keep, such as a UD QP's peer.
    pub fn numbers(&self) -> QpNumbers {
        let mask = sys::IBV_QP_SQ_PSN | sys::IBV_QP_RQ_PSN | sys::IBV_QP_DEST_QPN;
        let attributes = self.query(mask).unwrap_or_default();
        QpNumbers {
            qp_num: self.number(),
            psn: attributes.sq_psn,
            peer_qp_num: attributes.dest_qp_num,
            peer_psn: attributes.rq_psn,
        }
    }
}
