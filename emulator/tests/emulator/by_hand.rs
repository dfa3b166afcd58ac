//! QPs that are connected without rdma_cm, and what each wrong attribute does.

use std::io::Write;

use crate::scenario::{eventually, passes};
use crate::support::by_hand::*;
use crate::support::*;
use crate::sys::*;

type Mistake = fn(&mut ibv_qp_attr, &mut ibv_qp_attr);

/// The status of one send of `len` bytes.
fn send_status((client, server): (Endpoint, Endpoint), len: usize) -> ibv_wc_status {
    server.post_receives(1, 8192);
    assert_eq!(client.post(1, &[client.sge(0, len)], |_| ()), 0);
    let status = client.send_cq.next().status;
    if status == IBV_WC_RETRY_EXC_ERR {
        assert!(server.recv_cq.poll().is_none());
    }
    status
}

#[test]
fn a_connection_needs_no_rdma_cm() {
    passes("NO_CM=1", || {
        assert!(c!(rdma_create_event_channel()).is_null());
        assert_eq!(errno(), libc::ENOENT);
        for recv_queue in [RecvQueue::PerQp, RecvQueue::Srq, RecvQueue::TagMatchingSrq] {
            let config = Config {
                recv_queue,
                wc_flags: Some(IBV_WC_STANDARD_FLAGS),
                ..RC
            };
            let (client, server) = pair_by_hand(config, None, |_, _| ());
            server.post_receives(1, 64);
            client.send(7, b"hello");
            assert_eq!(client.send_cq.next_status(), (7, IBV_WC_SUCCESS));
            assert_eq!(server.recv_cq.next().byte_len, 5);
            assert_eq!(server.load(0, 5), b"hello");
        }
    });
}

#[test]
fn each_transition_takes_exactly_its_attributes() {
    passes("", || {
        let endpoint = Endpoint::unconnected(RC);
        let attr = attributes(endpoint.address(None), endpoint.qp_num());
        assert_eq!(endpoint.modify(IBV_QPS_RTR, attr, TO_RTR), libc::EINVAL);
        for (state, mask) in [
            (IBV_QPS_INIT, TO_INIT),
            (IBV_QPS_RTR, TO_RTR),
            (IBV_QPS_RTS, TO_RTS),
        ] {
            for flag in (0..21).map(|bit| 1 << bit).filter(|flag| mask & flag != 0) {
                assert_eq!(endpoint.modify(state, attr, mask & !flag), libc::EINVAL);
            }
            assert_eq!(
                endpoint.modify(state, attr, mask | IBV_QP_QKEY),
                libc::EINVAL
            );
            assert_eq!(endpoint.modify(state, attr, mask), 0);
        }
        assert_eq!(
            endpoint.modify(IBV_QPS_RTS, attr, IBV_QP_TIMEOUT),
            libc::EINVAL
        );
        assert_eq!(endpoint.modify(IBV_QPS_RTS, attr, IBV_QP_MIN_RNR_TIMER), 0);
    });
}

#[test]
fn values_out_of_range_are_refused() {
    passes("mlx5-roce", || {
        let refusal = |change: fn(&mut ibv_qp_attr)| {
            let endpoint = Endpoint::unconnected(RC);
            let mut attr = attributes(endpoint.address(Some(3)), 1);
            change(&mut attr);
            endpoint.bring_up(attr).unwrap_err()
        };
        let at_rtr = (IBV_QPS_RTR, libc::EINVAL);
        assert_eq!(
            refusal(|attr| attr.port_num = 2),
            (IBV_QPS_INIT, libc::EINVAL)
        );
        assert_eq!(
            refusal(|attr| attr.pkey_index = 1),
            (IBV_QPS_INIT, libc::EINVAL)
        );
        assert_eq!(refusal(|attr| attr.ah_attr.is_global = 0), at_rtr);
        assert_eq!(refusal(|attr| attr.ah_attr.port_num = 0), at_rtr);
        assert_eq!(refusal(|attr| attr.ah_attr.grh.sgid_index = 200), at_rtr);
        // An IPv6 source for an IPv4 destination.
        assert_eq!(refusal(|attr| attr.ah_attr.grh.sgid_index = 1), at_rtr);
        assert_eq!(
            refusal(|attr| attr.ah_attr.grh.sgid_index = 4),
            (IBV_QPS_RTR, libc::ENODATA)
        );
        assert_eq!(
            refusal(|attr| attr.ah_attr.grh.dgid.raw = 0xffff_c000_0201_u128.to_be_bytes()),
            (IBV_QPS_RTR, libc::ETIMEDOUT)
        );
        assert_eq!(refusal(|attr| attr.path_mtu = 6), at_rtr);
        assert_eq!(refusal(|attr| attr.max_dest_rd_atomic = 17), at_rtr);
        assert_eq!(
            refusal(|attr| attr.max_rd_atomic = 17),
            (IBV_QPS_RTS, libc::EINVAL)
        );
    });
}

#[test]
fn iwarp_cannot_be_connected_by_hand() {
    passes("iwarp", || {
        let endpoint = Endpoint::unconnected(RC);
        let attr = attributes(endpoint.address(Some(0)), endpoint.qp_num());
        assert_eq!(endpoint.bring_up(attr), Err((IBV_QPS_RTS, libc::EINVAL)));
    });
}

#[test]
fn a_wrong_address_number_or_partition_runs_out_of_retries() {
    passes("", || {
        let mistakes: [Mistake; 9] = [
            |client, _| client.ah_attr.dlid ^= 1,
            |_, server| server.ah_attr.dlid ^= 1,
            |client, _| client.ah_attr.grh.dgid.raw = [7; 16],
            |client, _| client.ah_attr.grh.sgid_index = 1,
            |client, _| client.dest_qp_num += 100,
            |_, server| server.dest_qp_num += 100,
            |client, _| client.sq_psn += 1,
            |client, _| client.pkey_index = 1,
            // Two limited members of one partition.
            |client, server| (client.pkey_index, server.pkey_index) = (2, 2),
        ];
        for mistake in mistakes {
            assert_eq!(
                send_status(pair_by_hand(RC, Some(0), mistake), 8),
                IBV_WC_RETRY_EXC_ERR
            );
        }
        let other_partition: Mistake =
            |client, server| (client.pkey_index, server.pkey_index) = (1, 1);
        assert_eq!(
            send_status(pair_by_hand(RC, Some(0), other_partition), 8),
            IBV_WC_SUCCESS
        );
    });
    passes("mlx5-roce", || {
        let version_1: Mistake = |client, _| client.ah_attr.grh.sgid_index = 2;
        assert_eq!(
            send_status(pair_by_hand(RC, Some(3), version_1), 8),
            IBV_WC_RETRY_EXC_ERR
        );
    });
}

#[test]
fn a_wrong_path_mtu_fails_only_long_messages() {
    passes("MTU=512", || {
        let too_large = || pair_by_hand(RC, None, |_, _| ());
        assert_eq!(send_status(too_large(), 512), IBV_WC_SUCCESS);
        assert_eq!(send_status(too_large(), 513), IBV_WC_RETRY_EXC_ERR);
        let unequal = || pair_by_hand(RC, None, |client, _| client.path_mtu = IBV_MTU_256);
        assert_eq!(send_status(unequal(), 256), IBV_WC_SUCCESS);
        assert_eq!(send_status(unequal(), 257), IBV_WC_REM_INV_REQ_ERR);
    });
}

#[test]
fn a_responder_without_resources_refuses_reads() {
    passes("", || {
        let (client, server) = pair_by_hand(RC, None, |_, server| server.max_dest_rd_atomic = 0);
        client.post(1, &[client.sge(0, 8)], |wr| {
            wr.opcode = IBV_WR_RDMA_READ;
            wr.wr.rdma.remote_addr = server.sge(0, 8).addr;
            wr.wr.rdma.rkey = server.sge(0, 8).lkey;
        });
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_REM_INV_REQ_ERR));
    });
}

#[test]
fn a_query_returns_what_was_set() {
    passes("", || {
        let (client, _) = pair_by_hand(RC, Some(0), |client, _| {
            client.ah_attr.sl = 3;
            client.ah_attr.grh.flow_label = 0x1234;
            client.ah_attr.grh.traffic_class = 104;
            client.pkey_index = 1;
            client.sq_psn = 0x0100_0002;
        });
        let ibv_qp_attr {
            ah_attr,
            qp_state,
            path_mtu,
            pkey_index,
            timeout,
            sq_psn,
            ..
        } = client.query();
        assert_eq!(
            (
                ah_attr.sl,
                ah_attr.grh.flow_label,
                ah_attr.grh.traffic_class
            ),
            (3, 0x1234, 104)
        );
        assert_eq!(
            (qp_state, path_mtu, pkey_index, timeout, sq_psn),
            (IBV_QPS_RTS, IBV_MTU_1024, 1, 10, 2)
        );
    });
}

#[test]
fn a_failed_qp_works_again_after_a_reset() {
    passes("FAULT=send-error=1", || {
        let (client, server) = pair_by_hand(RC, None, |_, _| ());
        client.post_receives(3, 64);
        client.send(1, b"lost");
        let attr = eventually(|| Some(client.query()).filter(|attr| attr.qp_state == IBV_QPS_ERR));
        assert_eq!(client.modify(IBV_QPS_RESET, attr, IBV_QP_STATE), 0);
        assert!(client.send_cq.poll().or(client.recv_cq.poll()).is_none());
        client.bring_up(attr).unwrap();
        assert_eq!(send_status((client, server), 8), IBV_WC_SUCCESS);
        assert_eq!(send_status((server, client), 8), IBV_WC_SUCCESS);
    });
}

#[test]
fn a_datagram_without_a_grh_still_skips_40_bytes() {
    passes("", || {
        let (client, server) = pair_by_hand(UD, None, |client, _| client.ah_attr.sl = 5);
        server.post_receives(2, 64);
        client.post(0, &[client.sge(0, 9)], |wr| wr.wr.ud.remote_qkey = 1);
        client.send(1, b"ping");
        let wc = server.recv_cq.next();
        assert_eq!((wc.byte_len, wc.wc_flags, wc.sl), (44, 0, 5));
        assert_eq!(wc.slid, query_port(client.context()).lid);
        assert_eq!(server.load(40, 4), b"ping");
    });
}

#[test]
fn a_roce_datagram_can_be_answered_through_each_gid() {
    passes("mlx5-roce", || {
        // The first byte of an IPv4 header, or an IPv6 header's next header: the BTH for version 1, or UDP.
        for (index, offset, byte) in [
            (0, 6, 0x1b),
            (1, 6, 17),
            (2, 6, 0x1b),
            (3, 20, 0x45),
            (7, 6, 17),
        ] {
            let (client, mut server) = pair_by_hand(UD, Some(index), |_, _| ());
            server.post_receives(1, 64);
            client.post_receives(1, 64);
            client.send(1, b"ping");
            let mut wc = server.recv_cq.next();
            assert_eq!(server.load(offset, 1), [byte]);
            let ah = c!(ibv_create_ah_from_wc(
                server.pd,
                &mut wc,
                (*server.mr).addr.cast(),
                1
            ));
            server.ud_destination = Some((ah, wc.src_qp));
            server.send(2, b"pong");
            assert_eq!(client.recv_cq.next().wc_flags, IBV_WC_GRH);
            assert_eq!(client.load(offset, 1), [byte]);
        }
    });
}

#[test]
fn an_address_selects_the_extra_delay() {
    passes("ADDRESS=127.0.0.3 DELAY_TO=127.0.0.3=20000000", || {
        let pair = pair_by_hand(RC, None, |_, _| ());
        let start = now();
        assert_eq!(send_status(pair, 8), IBV_WC_SUCCESS);
        assert!(now() - start >= 40_000_000);
    });
}

#[test]
fn every_context_gets_asynchronous_events() {
    passes("EVENTS=/proc/self/fd/100", || {
        let (reader, mut writer) = std::io::pipe().unwrap();
        c!(libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&reader), 100));
        let contexts = [open_device(), open_device()];
        writer.write_all(b"port-down\n").unwrap();
        for context in contexts {
            assert!(is_readable(c!((*context).async_fd), 30_000));
            let mut event = ibv_async_event::default();
            assert_eq!(c!(ibv_get_async_event(context, &mut event)), 0);
            assert_eq!(event.event_type, IBV_EVENT_PORT_ERR);
        }
    });
}
