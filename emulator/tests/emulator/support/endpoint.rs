//! Connected endpoints.

use std::ptr::null_mut;

use super::*;

/// One end of a connection, with a registered buffer.
#[derive(Clone, Copy)]
pub struct Endpoint {
    /// Null if the QP is connected by hand.
    pub id: Id,
    pub qp: *mut ibv_qp,
    pub pd: *mut ibv_pd,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: *mut ibv_srq,
    pub mr: *mut ibv_mr,
    /// Where datagrams go: an address handle and a QP number.
    pub ud_destination: Option<(*mut ibv_ah, u32)>,
}

impl Endpoint {
    pub fn without_qp(id: Id, config: Config) -> Self {
        Self {
            id,
            ..Self::on_context(id.raw().verbs, config)
        }
    }

    pub fn on_context(context: *mut ibv_context, config: Config) -> Self {
        let pd = c!(ibv_alloc_pd(context));
        let [send_cq, recv_cq] = [(); 2].map(|()| Cq::new(context, config).unwrap());
        let attr = ibv_srq_attr {
            max_wr: config.depth,
            max_sge: 1,
            srq_limit: 0,
        };
        let srq = match config.recv_queue {
            RecvQueue::PerQp => null_mut(),
            RecvQueue::Srq => c!(ibv_create_srq(
                pd,
                &mut ibv_srq_init_attr {
                    attr,
                    ..Default::default()
                }
            )),
            RecvQueue::TagMatchingSrq => {
                let comp_mask = IBV_SRQ_INIT_ATTR_TYPE
                    | IBV_SRQ_INIT_ATTR_PD
                    | IBV_SRQ_INIT_ATTR_CQ
                    | IBV_SRQ_INIT_ATTR_TM;
                let srq_type = IBV_SRQT_TM;
                let cq = recv_cq.0;
                let tm_cap = ibv_tm_cap {
                    max_num_tags: 2,
                    max_ops: 8,
                };
                let mut attr = ibv_srq_init_attr_ex {
                    attr,
                    comp_mask,
                    srq_type,
                    pd,
                    cq,
                    tm_cap,
                    ..Default::default()
                };
                unsafe { extended(context).create_srq_ex.unwrap()(context, &mut attr) }
            }
        };
        let access = IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC;
        let buffer = vec![0u64; BUFFER_BYTES / 8].leak().as_mut_ptr().cast();
        let mr = c!(ibv_reg_mr(pd, buffer, BUFFER_BYTES, access as i32));
        Self {
            id: Id(null_mut()),
            qp: null_mut(),
            pd,
            send_cq,
            recv_cq,
            srq,
            mr,
            ud_destination: None,
        }
    }

    pub fn qp_attributes(self, qp_type: ibv_qp_type, config: Config) -> ibv_qp_init_attr {
        let depth = config.depth;
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 2,
            max_recv_sge: config.max_recv_sge,
            max_inline_data: 64,
        };
        let send_cq = self.send_cq.0;
        let recv_cq = self.recv_cq.0;
        let srq = self.srq;
        ibv_qp_init_attr {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            ..Default::default()
        }
    }

    /// Shares this endpoint's PD, CQs, SRQ and MR with a new QP on `id`.
    pub fn with_qp(self, id: Id, config: Config) -> Result<Self, i32> {
        let mut attr = self.qp_attributes(id.raw().qp_type, config);
        if c!(rdma_create_qp(id.0, self.pd, &mut attr)) == 0 {
            Ok(Self {
                id,
                qp: id.raw().qp,
                ..self
            })
        } else {
            Err(errno())
        }
    }

    pub fn new(id: Id, config: Config) -> Self {
        Self::without_qp(id, config).with_qp(id, config).unwrap()
    }

    pub fn connecting(config: Config) -> Self {
        let endpoint = Self::new(Id::new(config).resolve(config), config);
        assert_eq!(endpoint.id.connect(config, b""), 0);
        endpoint
    }

    pub fn accepting(listener: Id, config: Config) -> Self {
        let endpoint = Self::new(listener.next_request(), config);
        endpoint.id.accept(config, b"");
        endpoint
    }

    pub fn established(mut self) -> Self {
        let event = self.id.expect(RDMA_CM_EVENT_ESTABLISHED).raw;
        if self.id.raw().qp_type == IBV_QPT_UD {
            let mut found = unsafe { event.param.ud };
            self.ud_destination =
                Some((c!(ibv_create_ah(self.pd, &mut found.ah_attr)), found.qp_num));
        }
        self
    }

    pub fn sge(self, offset: usize, len: usize) -> ibv_sge {
        unsafe {
            ibv_sge {
                addr: (*self.mr).addr as u64 + offset as u64,
                length: len as u32,
                lkey: (*self.mr).lkey,
            }
        }
    }

    pub fn store(self, offset: usize, bytes: &[u8]) {
        unsafe { (self.sge(offset, 0).addr as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn load(self, offset: usize, len: usize) -> Vec<u8> {
        unsafe { std::slice::from_raw_parts(self.sge(offset, 0).addr as *const u8, len).to_vec() }
    }

    pub fn post_receive(self, wr_id: u64, sges: &[ibv_sge]) -> i32 {
        let sg_list = sges.as_ptr().cast_mut();
        let num_sge = sges.len() as i32;
        let mut wr = ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list,
            num_sge,
        };
        let ops = unsafe { (*(*self.pd).context).ops };
        match self.srq.is_null() {
            true => unsafe { ops.post_recv.unwrap()(self.qp, &mut wr, &mut null_mut()) },
            false => unsafe { ops.post_srq_recv.unwrap()(self.srq, &mut wr, &mut null_mut()) },
        }
    }

    /// Posts `count` receive WRs. WR N has the buffer at offset N x `len`.
    pub fn post_receives(self, count: usize, len: usize) {
        (0..count).for_each(|index| {
            assert_eq!(
                self.post_receive(index as u64, &[self.sge(index * len, len)]),
                0
            )
        });
    }

    /// Posts a signalled send WR, after `adjust` has changed it.
    pub fn post(self, wr_id: u64, sges: &[ibv_sge], adjust: impl FnOnce(&mut ibv_send_wr)) -> i32 {
        let sg_list = sges.as_ptr().cast_mut();
        let num_sge = sges.len() as i32;
        let opcode = IBV_WR_SEND;
        let send_flags = IBV_SEND_SIGNALED;
        let mut wr = ibv_send_wr {
            wr_id,
            sg_list,
            num_sge,
            opcode,
            send_flags,
            ..Default::default()
        };
        if let Some((ah, remote_qpn)) = self.ud_destination {
            wr.wr.ud.ah = ah;
            wr.wr.ud.remote_qpn = remote_qpn;
            wr.wr.ud.remote_qkey = RDMA_UDP_QKEY;
        }
        adjust(&mut wr);
        unsafe { (*(*self.pd).context).ops.post_send.unwrap()(self.qp, &mut wr, &mut null_mut()) }
    }

    /// Sends `bytes` from a part of the buffer chosen by `wr_id`, so that a later send cannot overwrite a waiting one.
    pub fn send(self, wr_id: u64, bytes: &[u8]) {
        let offset = BUFFER_BYTES / 2 + wr_id as usize % 64 * 256;
        self.store(offset, bytes);
        assert_eq!(
            self.post(wr_id, &[self.sge(offset, bytes.len())], |_| ()),
            0
        );
    }

    pub fn destroy(self) {
        let channel = self.id.raw().channel;
        c!(rdma_destroy_qp(self.id.0));
        assert_eq!(
            [
                c!(ibv_dereg_mr(self.mr)),
                c!(ibv_destroy_cq(self.send_cq.0)),
                c!(ibv_destroy_cq(self.recv_cq.0))
            ],
            [0; 3]
        );
        assert_eq!(
            [c!(ibv_dealloc_pd(self.pd)), c!(rdma_destroy_id(self.id.0))],
            [0; 2]
        );
        c!(rdma_destroy_event_channel(channel));
    }
}

/// A client and a server in this process. The listener is gone afterwards.
pub fn pair(config: Config) -> (Endpoint, Endpoint) {
    let listener = Id::listening(config);
    let client = Endpoint::connecting(Config {
        recv_queue: RecvQueue::PerQp,
        ..config
    });
    let server = Endpoint::accepting(listener, config);
    let endpoints = (
        client.established(),
        if config.datagrams {
            server
        } else {
            server.established()
        },
    );
    let channel = listener.raw().channel;
    c!(rdma_destroy_id(listener.0));
    c!(rdma_destroy_event_channel(channel));
    endpoints
}

/// A pair with one message in the server's CQ.
pub fn pair_with_message(config: Config) -> (Endpoint, Endpoint) {
    let (client, server) = pair(config);
    server.post_receives(1, 64);
    client.send(1, b"hello");
    (client, server)
}
