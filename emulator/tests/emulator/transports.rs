//! Every operation moves the right bytes, and fails as it would on hardware.

use std::ptr::null_mut;

use crate::scenario::passes;
use crate::support::*;
use crate::sys::*;

fn one_sided(opcode: ibv_wr_opcode, target: ibv_sge) -> impl FnOnce(&mut ibv_send_wr) {
    move |wr| {
        wr.opcode = opcode;
        wr.wr.rdma.remote_addr = target.addr;
        wr.wr.rdma.rkey = target.lkey;
    }
}

#[test]
fn sends_gather_scatter_and_carry_immediates() {
    passes("", || {
        let (client, server) = pair(RC);
        assert_eq!(
            server.post_receive(5, &[server.sge(0, 2), server.sge(100, 9)]),
            0
        );
        assert_eq!(server.post_receive(6, &[]), 0);
        client.store(0, b"abc-def");
        let with_imm = |wr: &mut ibv_send_wr| {
            wr.opcode = IBV_WR_SEND_WITH_IMM;
            wr.__bindgen_anon_1.imm_data = 77;
        };
        assert_eq!(
            client.post(1, &[client.sge(0, 3), client.sge(4, 3)], with_imm),
            0
        );
        assert_eq!(client.post(2, &[], |_| ()), 0);
        let wc = server.recv_cq.next();
        assert_eq!(
            (
                wc.wr_id,
                wc.byte_len,
                wc.wc_flags,
                c!(wc.__bindgen_anon_1.imm_data)
            ),
            (5, 6, IBV_WC_WITH_IMM, 77)
        );
        assert_eq!([server.load(0, 2), server.load(100, 4)].concat(), b"abcdef");
        assert_eq!(server.recv_cq.next_status(), (6, IBV_WC_SUCCESS));
    });
}

#[test]
fn writes_reads_and_atomics_reach_the_peers_memory() {
    passes("", || {
        let (client, server) = pair(RC);
        server.post_receives(1, 0);
        client.store(0, &40u64.to_ne_bytes());
        let word = server.sge(64, 8);
        let atomic = |opcode, compare_add, swap| {
            move |wr: &mut ibv_send_wr| {
                wr.opcode = opcode;
                wr.wr.atomic.remote_addr = word.addr;
                wr.wr.atomic.rkey = word.lkey;
                wr.wr.atomic.compare_add = compare_add;
                wr.wr.atomic.swap = swap;
            }
        };
        client.post(
            0,
            &[client.sge(0, 8)],
            one_sided(IBV_WR_RDMA_WRITE_WITH_IMM, word),
        );
        client.post(
            1,
            &[client.sge(8, 8)],
            atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0),
        );
        client.post(
            2,
            &[client.sge(16, 8)],
            atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 41, 1),
        );
        client.post(
            3,
            &[client.sge(24, 8)],
            atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 42, 7),
        );
        client.post(4, &[client.sge(32, 8)], one_sided(IBV_WR_RDMA_READ, word));
        let opcodes = [
            IBV_WC_RDMA_WRITE,
            IBV_WC_FETCH_ADD,
            IBV_WC_COMP_SWAP,
            IBV_WC_COMP_SWAP,
            IBV_WC_RDMA_READ,
        ];
        assert_eq!([(); 5].map(|()| client.send_cq.next().opcode), opcodes);
        assert_eq!(
            client.load(8, 32),
            [40u64, 42, 42, 7].map(u64::to_ne_bytes).concat()
        );
        let wc = server.recv_cq.next();
        assert_eq!((wc.opcode, wc.byte_len), (IBV_WC_RECV_RDMA_WITH_IMM, 8));
    });
}

#[test]
fn keys_and_lengths_are_checked() {
    passes("", || {
        let (client, server) = pair(RC);
        server.post_receives(1, 64);
        client.post(
            1,
            &[client.sge(0, 8)],
            one_sided(IBV_WR_RDMA_WRITE, server.sge(BUFFER_BYTES - 7, 8)),
        );
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_REM_ACCESS_ERR));
        assert_eq!(server.recv_cq.next_status(), (0, IBV_WC_WR_FLUSH_ERR));

        let (client, server) = pair(RC);
        client.post(1, &[server.sge(0, 8)], |_| ());
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_LOC_PROT_ERR));

        let (client, server) = pair(RC);
        let read_only = c!(ibv_reg_mr(server.pd, (*server.mr).addr, 64, 0));
        server.post_receive(
            0,
            &[Endpoint {
                mr: read_only,
                ..server
            }
            .sge(0, 64)],
        );
        client.send(1, b"hello");
        assert_eq!(
            [client.send_cq.next_status(), server.recv_cq.next_status()],
            [(1, IBV_WC_REM_OP_ERR), (0, IBV_WC_LOC_PROT_ERR)]
        );

        let (client, server) = pair(RC);
        server.post_receives(2, 4);
        client.send(1, b"hello");
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_REM_INV_REQ_ERR));
        assert_eq!(
            [(); 2].map(|()| server.recv_cq.next_status()),
            [(0, IBV_WC_LOC_LEN_ERR), (1, IBV_WC_WR_FLUSH_ERR)]
        );
    });
}

#[test]
fn queue_slots_are_freed_only_by_polling() {
    passes("", || {
        let (client, server) = pair(Config { depth: 2, ..RC });
        server.post_receives(2, 64);
        assert_eq!(client.post(1, &[], |wr| wr.send_flags = 0), 0);
        assert_eq!(client.post(2, &[], |_| ()), 0);
        assert_eq!(
            [client.post(3, &[], |_| ()), server.post_receive(2, &[])],
            [libc::ENOMEM; 2]
        );
        assert_eq!(
            [
                client.send_cq.next_status().0,
                server.recv_cq.next_status().0
            ],
            [2, 0]
        );
        assert_eq!(
            [
                server.post_receive(2, &[]),
                client.post(3, &[], |_| ()),
                client.post(4, &[], |_| ())
            ],
            [0; 3]
        );
    });
}

#[test]
fn a_send_waits_for_a_receive_only_if_the_peer_allows_retries() {
    passes("", || {
        let (client, server) = pair(RC);
        client.store(0, b"inline");
        client.post(1, &[client.sge(0, 6)], |wr| {
            wr.send_flags |= IBV_SEND_INLINE
        });
        client.store(0, b"reused");
        assert!(client.send_cq.poll().is_none());
        server.post_receives(1, 64);
        assert_eq!(
            (server.recv_cq.next_status(), server.load(0, 6)),
            ((0, IBV_WC_SUCCESS), b"inline".to_vec())
        );

        let (client, _) = pair(Config { rnr_retry: 0, ..RC });
        client.send(1, b"hello");
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_RNR_RETRY_EXC_ERR));
    });
    passes("iwarp", || {
        let (client, server) = pair(RC);
        client.send(1, b"hello");
        assert_eq!(client.send_cq.next_status(), (1, IBV_WC_REM_INV_REQ_ERR));
        server.id.expect(RDMA_CM_EVENT_DISCONNECTED);
    });
}

#[test]
fn a_datagram_has_a_grh_and_can_be_answered() {
    passes("", || {
        let (client, server) = pair(UD);
        client.send(0, b"nobody is ready");
        assert_eq!(client.send_cq.next_status(), (0, IBV_WC_SUCCESS));
        server.post_receives(1, 64);
        client.post_receives(1, 64);
        client.send(1, b"ping");
        let mut wc = server.recv_cq.next();
        assert_eq!((wc.byte_len, server.load(40, 4)), (44, b"ping".to_vec()));
        let ah = c!(ibv_create_ah_from_wc(
            server.pd,
            &mut wc,
            (*server.mr).addr.cast(),
            1
        ));
        Endpoint {
            ud_destination: Some((ah, wc.src_qp)),
            ..server
        }
        .send(2, b"pong");
        assert_eq!(
            (client.recv_cq.next().byte_len, client.load(40, 4)),
            (44, b"pong".to_vec())
        );
        server.post(3, &[server.sge(0, 4097)], |wr| wr.wr.ud.ah = ah);
        assert_eq!(
            [(); 2].map(|()| server.send_cq.next_status()),
            [(2, IBV_WC_SUCCESS), (3, IBV_WC_LOC_LEN_ERR)]
        );
    });
}

#[test]
fn connections_share_an_srq() {
    passes("", || {
        let (first, server) = pair(Config {
            recv_queue: RecvQueue::Srq,
            ..RC
        });
        let listener = Id::listening(RC);
        let second = Endpoint::connecting(RC);
        let other = server.with_qp(listener.next_request(), RC).unwrap();
        other.id.accept(RC, b"");
        server.post_receives(2, 64);
        second.established().send(0, b"two");
        first.send(0, b"one");
        let arrivals = [(); 2]
            .map(|()| server.recv_cq.next())
            .map(|wc| (wc.wr_id, wc.qp_num));
        assert_eq!(
            arrivals,
            [
                (0, c!((*other.id.raw().qp).qp_num)),
                (1, c!((*server.id.raw().qp).qp_num))
            ]
        );
    });
}

/// An XRC id, made as a synchronous endpoint and then moved to a channel.
fn xrc_id(qp_type: ibv_qp_type) -> Id {
    let ai_flags = if qp_type == IBV_QPT_XRC_RECV {
        RAI_PASSIVE as i32
    } else {
        0
    };
    let hints = rdma_addrinfo {
        ai_flags,
        ai_qp_type: qp_type as i32,
        ai_port_space: RDMA_PS_IB as i32,
        ..Default::default()
    };
    let mut info = null_mut();
    let mut id = null_mut();
    assert_eq!(
        c!(rdma_getaddrinfo(
            c"127.0.0.1".as_ptr(),
            c"7000".as_ptr(),
            &hints,
            &mut info
        )),
        0
    );
    assert_eq!(c!(rdma_create_ep(&mut id, info, null_mut(), null_mut())), 0);
    assert_eq!(c!(rdma_migrate_id(id, API.rdma_create_event_channel())), 0);
    Id(id)
}

#[test]
fn xrc_reaches_only_srqs_of_the_targets_domain() {
    passes("", || {
        let listener = xrc_id(IBV_QPT_XRC_RECV);
        assert_eq!(c!(rdma_listen(listener.0, 1)), 0);
        let client = Endpoint::new(xrc_id(IBV_QPT_XRC_SEND), RC);
        assert_eq!(client.id.connect(RC, b""), 0);
        let server = Endpoint::without_qp(listener.next_request(), RC);
        let context = server.id.raw().verbs;
        let verbs = extended(server.id.raw().verbs);
        let [(xrcd, own), (_, foreign)] = [(); 2].map(|()| {
            let xrcd = c!(verbs.open_xrcd.unwrap()(
                context,
                &mut ibv_xrcd_init_attr {
                    comp_mask: 3,
                    fd: -1,
                    oflags: libc::O_CREAT
                }
            ));
            let attr = ibv_srq_attr {
                max_wr: 1,
                max_sge: 1,
                srq_limit: 0,
            };
            let pd = server.pd;
            let cq = server.recv_cq.0;
            let mut attr = ibv_srq_init_attr_ex {
                attr,
                comp_mask: 15,
                srq_type: IBV_SRQT_XRC,
                pd,
                xrcd,
                cq,
                ..Default::default()
            };
            let srq = c!(verbs.create_srq_ex.unwrap()(context, &mut attr));
            let mut number = 0;
            assert_eq!(c!(verbs.get_srq_num.unwrap()(srq, &mut number)), 0);
            Endpoint { srq, ..server }.post_receives(1, 64);
            (xrcd, number)
        });
        let mut attr = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd,
            ..Default::default()
        };
        assert_eq!(c!(rdma_create_qp_ex(server.id.0, &mut attr)), 0);
        server.id.accept(RC, b"");
        client.established();
        for (wr_id, srq) in [(1, own), (2, foreign)] {
            assert_eq!(
                client.post(wr_id, &[client.sge(0, 9)], |wr| wr
                    .qp_type
                    .xrc
                    .remote_srqn = srq),
                0
            );
        }
        assert_eq!(
            [(); 2].map(|()| client.send_cq.next_status()),
            [(1, IBV_WC_SUCCESS), (2, IBV_WC_REM_INV_REQ_ERR)]
        );
        assert_eq!(server.recv_cq.next().byte_len, 9);
        assert_eq!(c!(verbs.close_xrcd.unwrap()(xrcd)), libc::EBUSY);
    });
}

/// Posts a signalled list operation, for a tag whose low byte is ignored.
fn list_operation(endpoint: Endpoint, opcode: u32, tag: u64, seen: u32) -> i32 {
    let mut sge = endpoint.sge(1024, 8192);
    let mut op = ibv_ops_wr {
        opcode,
        flags: (IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC) as i32,
        ..Default::default()
    };
    op.tm.unexpected_cnt = seen;
    op.tm.add.recv_wr_id = tag;
    op.tm.add.sg_list = &raw mut sge;
    op.tm.add.num_sge = 1;
    op.tm.add.tag = tag;
    op.tm.add.mask = !0xff;
    c!(extended(endpoint.id.raw().verbs).post_srq_ops.unwrap()(
        endpoint.srq,
        &mut op,
        &mut null_mut()
    ))
}

fn send_tagged(endpoint: Endpoint, tag: u64, payload: &[u8]) {
    endpoint.send(
        0,
        &[
            &[IBV_TMH_EAGER as u8, 0, 0, 0, 0, 0, 0, 9],
            &tag.to_be_bytes(),
            payload,
        ]
        .concat(),
    );
}

/// The `wr_id`, opcode, flags, length and tag of the next completion.
fn next_tagged(cq: Cq) -> (u64, u32, u32, u32, u64) {
    cq.await_batch();
    let ex = cq.ex();
    let mut info = ibv_wc_tm_info::default();
    c!(ex.read_tm_info.unwrap()(cq.0.cast(), &mut info));
    let fields = (
        ex.wr_id,
        cq.read(ex.read_opcode),
        cq.read(ex.read_wc_flags),
        cq.read(ex.read_byte_len),
        info.tag,
    );
    cq.end_poll();
    fields
}

const TAGGED: Config = Config {
    recv_queue: RecvQueue::TagMatchingSrq,
    wc_flags: Some(IBV_WC_EX_WITH_TM_INFO | IBV_WC_EX_WITH_BYTE_LEN),
    ..RC
};
const MATCHED: u32 = IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID;

#[test]
fn a_tag_matches_once_and_a_long_match_completes_twice() {
    passes("", || {
        let (client, server) = pair(TAGGED);
        let added = [0x100, 0x200, 0x300].map(|tag| list_operation(server, IBV_WR_TAG_ADD, tag, 0));
        assert_eq!(added, [0, 0, libc::ENOMEM]);
        assert_eq!(
            [(); 2].map(|()| next_tagged(server.recv_cq).1),
            [IBV_WC_TM_ADD; 2]
        );
        send_tagged(client, 0x207, b"short");
        assert_eq!(
            next_tagged(server.recv_cq),
            (0x200, IBV_WC_TM_RECV, MATCHED, 5, 0x207)
        );
        assert_eq!(server.load(1024, 5), b"short");
        send_tagged(client, 0x101, &[1; 5000]);
        let (_, _, flags, _, tag) = next_tagged(server.recv_cq);
        assert_eq!((flags, tag), (IBV_WC_TM_MATCH, 0x101));
        assert_eq!(
            next_tagged(server.recv_cq),
            (0x100, IBV_WC_TM_RECV, IBV_WC_TM_DATA_VALID, 5000, !0x101)
        );
        server.post_receives(1, 64);
        send_tagged(client, 0x207, b"again");
        assert_eq!(next_tagged(server.recv_cq), (0, IBV_WC_TM_RECV, 0, 21, 0));
    });
}

#[test]
fn tags_wait_until_software_has_seen_unexpected_messages() {
    passes("DELAY_NS=0", || {
        let (client, server) = pair(TAGGED);
        server.post_receives(3, 64);
        client.send(0, &[0; 16]);
        assert_eq!(next_tagged(server.recv_cq).1, IBV_WC_TM_NO_TAG);
        send_tagged(client, 0x100, b"early");
        assert_eq!(next_tagged(server.recv_cq).2, 0);
        list_operation(server, IBV_WR_TAG_ADD, 0x100, 0);
        assert_eq!(next_tagged(server.recv_cq).2, IBV_WC_TM_SYNC_REQ);
        send_tagged(client, 0x100, b"still early");
        assert_eq!(next_tagged(server.recv_cq).2, 0);
        list_operation(server, IBV_WR_TAG_SYNC, 0, 2);
        assert_eq!(next_tagged(server.recv_cq), (0, IBV_WC_TM_SYNC, 0, 0, 0));
        send_tagged(client, 0x100, b"on time");
        assert_eq!(next_tagged(server.recv_cq).2, MATCHED);
    });
}
