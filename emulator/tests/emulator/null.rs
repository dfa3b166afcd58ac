//! The `null` profile's express path keeps order and contents.

use crate::scenario::{eventually, passes};
use crate::support::*;
use crate::sys::*;

#[test]
fn short_and_long_messages_stay_in_order_round_the_ring() {
    for (settings, wc_flags) in [
        ("null", None),
        ("null-extended", Some(IBV_WC_EX_WITH_BYTE_LEN)),
    ] {
        passes(settings, || {
            let (client, server) = pair(Config { wc_flags, ..RC });
            let next = |cq: Cq| match wc_flags {
                None => {
                    let wc = cq.next();
                    (wc.wr_id, wc.byte_len)
                }
                Some(_) => {
                    let len = cq.next_field(cq.ex().read_byte_len);
                    (cq.ex().wr_id, len)
                }
            };
            for round in 0..300usize {
                let lengths = [round % 70, 4096, 4097 - round % 3, 64, round];
                let contents = |index: usize| {
                    (0..lengths[index])
                        .map(|at| (at + round + index) as u8)
                        .collect::<Vec<_>>()
                };
                // In every other round the sends have to wait.
                let early = round % 2 == 0;
                server.post_receives(if early { 5 } else { 0 }, 5000);
                for (index, len) in lengths.into_iter().enumerate() {
                    client.store(index * 5000, &contents(index));
                    assert_eq!(
                        client.post(index as u64, &[client.sge(index * 5000, len)], |_| ()),
                        0
                    );
                }
                server.post_receives(if early { 0 } else { 5 }, 5000);
                assert_eq!([(); 5].map(|()| next(client.send_cq).0), [0, 1, 2, 3, 4]);
                for (index, len) in lengths.into_iter().enumerate() {
                    assert_eq!(next(server.recv_cq), (index as u64, len as u32));
                    assert_eq!(server.load(index * 5000, len), contents(index));
                }
            }
        });
    }
}

#[test]
fn a_full_ring_holds_sends_back_and_loses_none() {
    passes("null", || {
        let (client, server) = pair(RC);
        (0..32).for_each(|wr_id| assert_eq!(server.post_receive(wr_id, &[server.sge(0, 4096)]), 0));
        (0..32).for_each(|wr_id| assert_eq!(client.post(wr_id, &[client.sge(0, 4096)], |_| ()), 0));
        let mut sent = std::iter::from_fn(|| client.send_cq.poll()).count();
        assert!(sent < 32);
        for wr_id in 0..32 {
            let received = eventually(|| {
                sent += usize::from(client.send_cq.poll().is_some());
                server.recv_cq.poll()
            });
            assert_eq!(received.wr_id, wr_id);
        }
        assert_eq!(
            sent + std::iter::from_fn(|| client.send_cq.poll()).count(),
            32
        );
    });
}

#[test]
fn what_has_arrived_comes_before_an_error_or_a_flush() {
    passes("null", || {
        let (client, server) = pair(RC);
        server.post_receives(3, 4);
        client.send(1, b"fits");
        client.send(2, b"too long");
        let expected = [
            (0, IBV_WC_SUCCESS),
            (1, IBV_WC_LOC_LEN_ERR),
            (2, IBV_WC_WR_FLUSH_ERR),
        ];
        assert_eq!([(); 3].map(|()| server.recv_cq.next_status()), expected);

        let (client, server) = pair(RC);
        server.post_receives(2, 4);
        client.send(1, b"fits");
        c!(rdma_disconnect(server.id.0));
        assert_eq!(
            [(); 2].map(|()| server.recv_cq.next_status()),
            [(0, IBV_WC_SUCCESS), (1, IBV_WC_WR_FLUSH_ERR)]
        );
    });
}

#[test]
fn a_buffer_that_is_sent_again_arrives_as_it_was_each_time() {
    passes("null", || {
        for (len, max_recv_sge) in [(32, 1), (50, 1), (64, 1), (65, 1), (200, 1), (200, 2)] {
            let (client, server) = pair(Config { max_recv_sge, ..RC });
            for round in 0..3 * len {
                server.post_receives(7, len);
                // Half are repeats, and the others differ in one byte. In the later rounds all are repeats.
                let contents = |index: usize| {
                    (0..len)
                        .map(|at| u8::from(at == round) * (index / 2) as u8)
                        .collect::<Vec<_>>()
                };
                for index in 0..7 {
                    client.store(index / 4 * 256, &contents(index));
                    assert_eq!(
                        client.post(0, &[client.sge(index / 4 * 256, len)], |wr| wr.send_flags =
                            0),
                        0
                    );
                }
                for index in 0..7 {
                    assert_eq!(server.recv_cq.next_status(), (index as u64, IBV_WC_SUCCESS));
                    assert_eq!(server.load(index * len, len), contents(index));
                    server.store(index * len, &vec![0xff; len]);
                }
            }
        }
    });
}

#[test]
fn a_repeat_that_is_too_long_for_its_receive_fails() {
    passes("null", || {
        let (client, server) = pair(Config {
            max_recv_sge: 1,
            ..RC
        });
        for (wr_id, room) in [(0, 64), (1, 64), (2, 63)] {
            assert_eq!(server.post_receive(wr_id, &[server.sge(0, room)]), 0);
            client.send(wr_id, &[7; 64]);
        }
        let expected = [
            (0, IBV_WC_SUCCESS),
            (1, IBV_WC_SUCCESS),
            (2, IBV_WC_LOC_LEN_ERR),
        ];
        assert_eq!([(); 3].map(|()| server.recv_cq.next_status()), expected);
    });
}
