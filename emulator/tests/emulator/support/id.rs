//! rdma_cm's ids and events.

use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;

use super::*;

#[derive(Clone, Copy)]
pub struct Id(pub *mut rdma_cm_id);

/// An event that has been acknowledged.
pub struct Event {
    pub raw: rdma_cm_event,
    pub private: Vec<u8>,
}

fn socket_address(ip: &str, port: u16) -> rdma_addr__bindgen_ty_1 {
    let mut all = rdma_addr__bindgen_ty_1::default();
    all.src_sin.sin_port = port.to_be();
    match ip.parse().unwrap() {
        IpAddr::V4(ip) => {
            all.src_sin.sin_family = libc::AF_INET as _;
            all.src_sin.sin_addr.s_addr = ip.to_bits().to_be();
        }
        IpAddr::V6(ip) => {
            all.src_sin6.sin6_family = libc::AF_INET6 as _;
            all.src_sin6.sin6_addr.s6_addr = ip.octets();
        }
    }
    all
}

impl Id {
    pub fn on(channel: *mut rdma_event_channel, config: Config) -> Self {
        let mut id = null_mut();
        let ps = if config.datagrams {
            RDMA_PS_UDP
        } else {
            RDMA_PS_TCP
        };
        assert_eq!(c!(rdma_create_id(channel, &mut id, null_mut(), ps)), 0);
        Self(id)
    }

    pub fn new(config: Config) -> Self {
        Self::on(c!(rdma_create_event_channel()), config)
    }

    pub fn raw(self) -> rdma_cm_id {
        unsafe { *self.0 }
    }

    pub fn bind(self, address: &str) -> Result<(), i32> {
        let address: SocketAddr = address.parse().unwrap();
        let mut address = socket_address(&address.ip().to_string(), address.port());
        if c!(rdma_bind_addr(self.0, (&raw mut address).cast())) == 0 {
            Ok(())
        } else {
            Err(errno())
        }
    }

    pub fn listening(config: Config) -> Self {
        let id = Self::new(config);
        id.bind(&format!("[::]:{PORT}")).unwrap();
        assert_eq!(c!(rdma_listen(id.0, 1024)), 0);
        id
    }

    pub fn resolve_address(self, ip: &str) {
        let mut address = socket_address(ip, PORT);
        assert_eq!(
            c!(rdma_resolve_addr(
                self.0,
                null_mut(),
                (&raw mut address).cast(),
                1000
            )),
            0
        );
    }

    pub fn resolve(self, config: Config) -> Self {
        self.resolve_address(config.address);
        self.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        assert_eq!(c!(rdma_resolve_route(self.0, 1000)), 0);
        self.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        self
    }

    pub fn connect(self, config: Config, private: &[u8]) -> i32 {
        c!(rdma_connect(self.0, &mut parameters(config, private)))
    }

    pub fn accept(self, config: Config, private: &[u8]) {
        assert_eq!(c!(rdma_accept(self.0, &mut parameters(config, private))), 0);
    }

    /// Takes the next event of this id's channel, which must be of this kind.
    #[track_caller]
    pub fn expect(self, kind: rdma_cm_event_type) -> Event {
        let mut event = null_mut();
        assert_eq!(c!(rdma_get_cm_event(self.raw().channel, &mut event)), 0);
        let (raw, param) = unsafe { (*event, (*event).param.conn) };
        let private = (0..param.private_data_len.into())
            .map(|at| unsafe { *param.private_data.cast::<u8>().add(at) });
        let private = private.collect();
        c!(rdma_ack_cm_event(event));
        assert_eq!(raw.event, kind);
        Event { raw, private }
    }

    /// The id of the next connection request, migrated to a channel of its own.
    pub fn next_request(self) -> Self {
        let id = Self(self.expect(RDMA_CM_EVENT_CONNECT_REQUEST).raw.id);
        assert_eq!(
            c!(rdma_migrate_id(id.0, API.rdma_create_event_channel())),
            0
        );
        id
    }
}

fn parameters(config: Config, private: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private.as_ptr().cast(),
        private_data_len: private.len() as u8,
        responder_resources: 1,
        initiator_depth: 1,
        retry_count: 1,
        rnr_retry_count: config.rnr_retry,
        ..Default::default()
    }
}
