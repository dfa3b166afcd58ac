//! The `null` profile's short cut keeps order and contents.

use crate::rig::*;
use crate::scenario::{eventually, passes};
use crate::sys::*;

#[test]
fn short_and_long_messages_stay_in_order_round_the_ring() {
    for (settings, fields) in [
        ("null", None),
        ("null-extended", Some(IBV_WC_EX_WITH_BYTE_LEN)),
    ] {
        passes(settings, || {
            let (client, server) = pair(Plan { fields, ..RC });
            let next = |cq: Cq| match fields {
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
                server.expect_messages(if early { 5 } else { 0 }, 5000);
                for (index, len) in lengths.into_iter().enumerate() {
                    client.store(index * 5000, &contents(index));
                    assert_eq!(
                        client.post(index as u64, &[client.span(index * 5000, len)], |_| ()),
                        0
                    );
                }
                server.expect_messages(if early { 0 } else { 5 }, 5000);
                assert_eq!([(); 5].map(|()| next(client.sends).0), [0, 1, 2, 3, 4]);
                for (index, len) in lengths.into_iter().enumerate() {
                    assert_eq!(next(server.receives), (index as u64, len as u32));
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
        (0..32)
            .for_each(|wr_id| assert_eq!(server.post_receive(wr_id, &[server.span(0, 4096)]), 0));
        (0..32)
            .for_each(|wr_id| assert_eq!(client.post(wr_id, &[client.span(0, 4096)], |_| ()), 0));
        let mut sent = std::iter::from_fn(|| client.sends.poll()).count();
        assert!(sent < 32);
        for wr_id in 0..32 {
            let received = eventually(|| {
                sent += usize::from(client.sends.poll().is_some());
                server.receives.poll()
            });
            assert_eq!(received.wr_id, wr_id);
        }
        assert_eq!(
            sent + std::iter::from_fn(|| client.sends.poll()).count(),
            32
        );
    });
}

#[test]
fn what_has_arrived_comes_before_an_error_or_a_flush() {
    passes("null", || {
        let (client, server) = pair(RC);
        server.expect_messages(3, 4);
        client.send(1, b"fits");
        client.send(2, b"too long");
        let expected = [
            (0, IBV_WC_SUCCESS),
            (1, IBV_WC_LOC_LEN_ERR),
            (2, IBV_WC_WR_FLUSH_ERR),
        ];
        assert_eq!([(); 3].map(|()| server.receives.outcome()), expected);

        let (client, server) = pair(RC);
        server.expect_messages(2, 4);
        client.send(1, b"fits");
        c!(rdma_disconnect(server.id.0));
        assert_eq!(
            [(); 2].map(|()| server.receives.outcome()),
            [(0, IBV_WC_SUCCESS), (1, IBV_WC_WR_FLUSH_ERR)]
        );
    });
}

#[test]
fn a_buffer_that_is_sent_again_arrives_as_it_was_each_time() {
    passes("null", || {
        for (len, receive_spans) in [(32, 1), (50, 1), (64, 1), (65, 1), (200, 1), (200, 2)] {
            let (client, server) = pair(Plan {
                receive_spans,
                ..RC
            });
            for round in 0..3 * len {
                server.expect_messages(7, len);
                // Half are repeats, and the others differ in one byte. In the later rounds all are repeats.
                let contents = |index: usize| {
                    (0..len)
                        .map(|at| u8::from(at == round) * (index / 2) as u8)
                        .collect::<Vec<_>>()
                };
                for index in 0..7 {
                    client.store(index / 4 * 256, &contents(index));
                    assert_eq!(
                        client.post(0, &[client.span(index / 4 * 256, len)], |wr| wr
                            .send_flags =
                            0),
                        0
                    );
                }
                for index in 0..7 {
                    assert_eq!(server.receives.outcome(), (index as u64, IBV_WC_SUCCESS));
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
        let (client, server) = pair(Plan {
            receive_spans: 1,
            ..RC
        });
        for (wr_id, room) in [(0, 64), (1, 64), (2, 63)] {
            assert_eq!(server.post_receive(wr_id, &[server.span(0, room)]), 0);
            client.send(wr_id, &[7; 64]);
        }
        let expected = [
            (0, IBV_WC_SUCCESS),
            (1, IBV_WC_SUCCESS),
            (2, IBV_WC_LOC_LEN_ERR),
        ];
        assert_eq!([(); 3].map(|()| server.receives.outcome()), expected);
    });
}
