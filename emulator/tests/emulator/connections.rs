//! rdma_cm, and the lifetimes of objects.

use crate::scenario::{passes, reports};
use crate::support::*;
use crate::sys::*;

#[test]
fn only_loopback_addresses_are_on_the_device() {
    passes("", || {
        assert_eq!(Id::new(RC).bind("192.0.2.1:0"), Err(libc::ENODEV));
        let near = Id::new(RC);
        let far = Id::new(RC);
        near.bind("127.1.2.3:0").unwrap();
        assert!(!near.raw().verbs.is_null());
        assert_ne!(
            c!(near.raw().route.addr.__bindgen_anon_1.src_sin.sin_port),
            0
        );
        far.resolve_address("192.0.2.1");
        assert_eq!(
            far.expect(RDMA_CM_EVENT_ADDR_ERROR).raw.status,
            -libc::ENODEV
        );
    });
}

#[test]
fn one_listener_serves_both_families_and_holds_its_port() {
    passes("", || {
        let listener = Id::listening(RC);
        assert_eq!(
            Id::new(RC).bind(&format!("127.0.0.1:{PORT}")),
            Err(libc::EADDRINUSE)
        );
        for (address, family) in [("127.0.0.9", libc::AF_INET), ("::1", libc::AF_INET6)] {
            Endpoint::connecting(Config { address, ..RC });
            let peer = listener.next_request().raw().route.addr.__bindgen_anon_2;
            assert_eq!(c!(peer.dst_addr.sa_family), family as u16);
        }
    });
}

#[test]
fn private_data_is_padded_except_on_iwarp() {
    for (profile, lengths) in [("mlx5", [56, 196]), ("iwarp", [3, 3])] {
        passes(profile, || {
            let listener = Id::listening(RC);
            let client = Endpoint::new(Id::new(RC).resolve(RC), RC);
            assert_eq!(client.id.connect(RC, b"ask"), 0);
            let request = listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
            Endpoint::new(Id(request.raw.id), RC).id.accept(RC, b"yes");
            let reply = client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
            assert_eq!(
                [&request.private[..3], &reply.private[..3]],
                [b"ask", b"yes"]
            );
            assert_eq!([request.private.len(), reply.private.len()], lengths);
        });
    }
    passes("mlx5", || {
        assert_eq!(
            (Id::new(RC).resolve(RC).connect(RC, &[0; 57]), errno()),
            (-1, libc::EINVAL)
        )
    });
}

#[test]
fn refusals_look_as_they_do_on_each_network() {
    let cases = [
        ("mlx5", RC, RDMA_CM_EVENT_REJECTED, [8, 28]),
        ("irdma", UD, RDMA_CM_EVENT_UNREACHABLE, [1, 2]),
        (
            "iwarp",
            RC,
            RDMA_CM_EVENT_REJECTED,
            [-libc::ECONNREFUSED; 2],
        ),
    ];
    for (profile, config, kind, statuses) in cases {
        passes(profile, || {
            let nobody = Endpoint::connecting(config).id.expect(kind);
            let listener = Id::listening(config);
            let client = Endpoint::connecting(config);
            assert_eq!(
                c!(rdma_reject(
                    listener.next_request().0,
                    b"no".as_ptr().cast(),
                    2
                )),
                0
            );
            let refusal = client.id.expect(kind);
            assert_eq!([nobody.raw.status, refusal.raw.status], statuses);
            assert!(refusal.private.starts_with(b"no"));
        });
    }
}

#[test]
fn only_its_own_disconnect_flushes_a_qp() {
    passes("", || {
        let (client, server) = pair(RC);
        server.post_receives(2, 64);
        assert_eq!(c!(rdma_disconnect(client.id.0)), 0);
        client.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        server.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        assert!(server.recv_cq.poll().is_none());
        assert_eq!(c!(rdma_disconnect(server.id.0)), 0);
        assert_eq!(
            [(); 2].map(|()| server.recv_cq.next_status()),
            [0, 1].map(|wr_id| (wr_id, IBV_WC_WR_FLUSH_ERR))
        );
    });
}

#[test]
fn objects_in_use_cannot_be_destroyed() {
    passes("", || {
        let (_, server) = pair(Config {
            channel: true,
            recv_queue: RecvQueue::Srq,
            ..RC
        });
        assert_eq!(c!(ibv_destroy_srq(server.srq)), libc::EBUSY);
        assert_eq!(c!(ibv_destroy_cq(server.send_cq.0)), libc::EBUSY);
        assert_eq!(
            c!(ibv_destroy_comp_channel((*server.send_cq.0).channel)),
            libc::EBUSY
        );
        assert_eq!(c!(ibv_dealloc_pd(server.pd)), libc::EBUSY);
    });
}

#[test]
fn leaks_are_reported_at_exit() {
    reports(
        "LEAKS=1",
        "leaked 2 CQ, 1 MR, 1 PD, 1 QP, 1 event channel, 1 id\n",
        || pair(RC).0.destroy(),
    );
    reports("LEAKS=1", "no leaks", || {
        <[Endpoint; 2]>::from(pair_with_message(RC))
            .into_iter()
            .for_each(Endpoint::destroy)
    });
}

#[test]
fn the_locked_memory_limit_can_be_enforced() {
    passes("MEMLOCK=1", || {
        let id = Id::new(RC).resolve(RC);
        let limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        assert_eq!(c!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit)), 0);
        assert_eq!(
            (Endpoint::without_qp(id, RC).mr.is_null(), errno()),
            (true, libc::ENOMEM)
        );
    });
}
