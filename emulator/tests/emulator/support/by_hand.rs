//! QPs that are connected with `ibv_modify_qp`.

use std::net::Ipv6Addr;
use std::ptr::null_mut;

use super::*;

pub const TO_INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
pub const TO_RTR: u32 = IBV_QP_STATE
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub const TO_RTS: u32 = IBV_QP_STATE
    | IBV_QP_SQ_PSN
    | IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_MAX_QP_RD_ATOMIC;

pub fn open_device() -> *mut ibv_context {
    let list = c!(ibv_get_device_list(null_mut()));
    let context = c!(ibv_open_device(*list));
    c!(ibv_free_device_list(list));
    context
}

pub fn query_port(context: *mut ibv_context) -> ibv_port_attr {
    let mut attr = ibv_port_attr::default();
    assert_eq!(c!(ibv_query_port(context, 1, (&raw mut attr).cast())), 0);
    attr
}

pub fn query_gid(context: *mut ibv_context, index: u8) -> Ipv6Addr {
    let mut gid = ibv_gid::default();
    assert_eq!(c!(ibv_query_gid(context, 1, index.into(), &mut gid)), 0);
    unsafe { gid.raw }.into()
}

/// An address with a GRH if `gids` has the source's index and the destination's GID.
pub fn address(dlid: u16, gids: Option<(u8, Ipv6Addr)>) -> ibv_ah_attr {
    let mut attr = ibv_ah_attr {
        dlid,
        port_num: 1,
        ..Default::default()
    };
    if let Some((sgid_index, dgid)) = gids {
        attr.is_global = 1;
        attr.grh.sgid_index = sgid_index;
        attr.grh.dgid.raw = dgid.octets();
        attr.grh.hop_limit = 255;
    }
    attr
}

/// Every attribute of a connection. A send that gets no ACK fails after 8 ms.
pub fn attributes(ah_attr: ibv_ah_attr, dest_qp_num: u32) -> ibv_qp_attr {
    ibv_qp_attr {
        ah_attr,
        dest_qp_num,
        port_num: 1,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC,
        qkey: RDMA_UDP_QKEY,
        path_mtu: IBV_MTU_1024,
        rq_psn: 0x12_3456,
        sq_psn: 0x12_3456,
        max_rd_atomic: 1,
        max_dest_rd_atomic: 1,
        min_rnr_timer: 12,
        timeout: 10,
        retry_cnt: 1,
        rnr_retry: 7,
        ..Default::default()
    }
}

impl Endpoint {
    /// An endpoint on a context of its own, whose QP is in RESET.
    pub fn unconnected(config: Config) -> Self {
        let endpoint = Self::on_context(open_device(), config);
        let qp_type = if config.datagrams {
            IBV_QPT_UD
        } else {
            IBV_QPT_RC
        };
        let qp = c!(ibv_create_qp(
            endpoint.pd,
            &mut endpoint.qp_attributes(qp_type, config)
        ));
        assert!(!qp.is_null());
        Self { qp, ..endpoint }
    }

    pub fn context(self) -> *mut ibv_context {
        unsafe { (*self.pd).context }
    }

    pub fn qp_num(self) -> u32 {
        unsafe { (*self.qp).qp_num }
    }

    /// This process's address: its LID, and its GID at `gid_index` if there is one.
    pub fn address(self, gid_index: Option<u8>) -> ibv_ah_attr {
        let gids = gid_index.map(|index| (index, query_gid(self.context(), index)));
        address(query_port(self.context()).lid, gids)
    }

    pub fn modify(self, qp_state: ibv_qp_state, attr: ibv_qp_attr, mask: u32) -> i32 {
        let attr = ibv_qp_attr { qp_state, ..attr };
        exported!(ibv_modify_qp(self.qp, &raw const attr, mask) -> i32)
    }

    /// Takes the QP to RTS, or returns the state that it could not reach and the errno.
    pub fn bring_up(self, attr: ibv_qp_attr) -> Result<(), (ibv_qp_state, i32)> {
        let masks = match unsafe { (*self.qp).qp_type } {
            IBV_QPT_UD => [
                TO_INIT & !IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY,
                IBV_QP_STATE,
                IBV_QP_STATE | IBV_QP_SQ_PSN,
            ],
            _ => [TO_INIT, TO_RTR, TO_RTS],
        };
        for (state, mask) in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .into_iter()
            .zip(masks)
        {
            match self.modify(state, attr, mask) {
                0 => {}
                errno => return Err((state, errno)),
            }
        }
        Ok(())
    }

    pub fn query(self) -> ibv_qp_attr {
        let mut attr = ibv_qp_attr::default();
        assert_eq!(
            c!(ibv_query_qp(
                self.qp,
                &mut attr,
                -1,
                &mut ibv_qp_init_attr::default()
            )),
            0
        );
        attr
    }
}

/// A client and a server in this process. `adjust` may change the attributes of each, in that order.
pub fn pair_by_hand(
    config: Config,
    gid_index: Option<u8>,
    adjust: impl FnOnce(&mut ibv_qp_attr, &mut ibv_qp_attr),
) -> (Endpoint, Endpoint) {
    let mut client = Endpoint::unconnected(Config {
        recv_queue: RecvQueue::PerQp,
        ..config
    });
    let server = Endpoint::unconnected(config);
    let [mut of_client, mut of_server] =
        [server, client].map(|peer| attributes(peer.address(gid_index), peer.qp_num()));
    adjust(&mut of_client, &mut of_server);
    client.bring_up(of_client).unwrap();
    server.bring_up(of_server).unwrap();
    if config.datagrams {
        let ah = c!(ibv_create_ah(client.pd, &mut of_client.ah_attr));
        client.ud_destination = Some((ah, of_client.dest_qp_num));
    }
    (client, server)
}
