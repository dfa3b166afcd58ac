//! Faults trigger where they are configured to, and both sides see what they would on hardware.

use crate::scenario::{eventually, passes, reports};
use crate::support::*;
use crate::sys::*;

const FLUSHED: u32 = IBV_WC_WR_FLUSH_ERR;

/// Sends `a`, `bb`, `c`, `dd` and `e`.
fn five_messages(config: Config) -> (Endpoint, Endpoint) {
    let (client, server) = pair(config);
    server.post_receives(8, 64);
    (0..)
        .zip(["a", "bb", "c", "dd", "e"])
        .for_each(|(wr_id, text)| client.send(wr_id, text.as_bytes()));
    (client, server)
}

fn statuses(cq: Cq) -> [(u32, u32); 5] {
    [(); 5]
        .map(|()| cq.next())
        .map(|wc| (wc.status, wc.vendor_err))
}

#[test]
fn a_send_fails_by_its_number_among_those_of_one_length() {
    reports(
        "FAULT=send-error=2:len=2:status=9:vendor=0x8a",
        "fault send-error=2 struck",
        || {
            let (client, server) = five_messages(RC);
            assert_eq!(
                statuses(client.send_cq),
                [(0, 0), (0, 0), (0, 0), (9, 0x8a), (FLUSHED, 0)]
            );
            assert_eq!(
                statuses(server.recv_cq),
                [
                    (0, 0),
                    (0, 0),
                    (0, 0),
                    (IBV_WC_LOC_LEN_ERR, 0),
                    (FLUSHED, 0)
                ]
            );
        },
    );
}

#[test]
fn a_receive_fails_and_the_sender_hears_of_it() {
    passes("FAULT=recv-error=3:len=1:status=4:vendor=0x33", || {
        let (client, server) = five_messages(RC);
        assert_eq!(
            statuses(server.recv_cq)[3..],
            [(0, 0), (IBV_WC_LOC_PROT_ERR, 0x33)]
        );
        assert_eq!(
            statuses(client.send_cq)[3..],
            [(0, 0), (IBV_WC_REM_OP_ERR, 0)]
        );
    });
}

#[test]
fn datagrams_are_dropped_repeated_and_swapped() {
    for (fault, arrivals) in [
        ("drop=1+5", "bcd"),
        ("duplicate=2", "abbcde"),
        ("swap=2,drop=5", "acbd"),
    ] {
        passes(&format!("DELAY_NS=0 FAULT={fault}"), || {
            let (client, server) = five_messages(UD);
            assert_eq!(statuses(client.send_cq), [(0, 0); 5]);
            let completions = std::iter::from_fn(|| server.recv_cq.poll());
            let letters: Vec<_> = completions
                .flat_map(|wc| server.load(wc.wr_id as usize * 64 + 40, 1))
                .collect();
            assert_eq!(letters, arrivals.as_bytes());
        });
    }
}

#[test]
fn one_byte_is_corrupted() {
    passes("FAULT=corrupt=2:offset=1", || {
        let (_, server) = five_messages(RC);
        assert_eq!(statuses(server.recv_cq), [(0, 0); 5]);
        assert_eq!(
            [server.load(64, 2), server.load(192, 2)],
            [[b'b', !b'b'], *b"dd"]
        );
    });
}

#[test]
fn a_link_goes_down() {
    passes("FAULT=link-down=3", || {
        let (client, _) = five_messages(RC);
        assert_eq!(
            statuses(client.send_cq)[2..],
            [(0, 0), (IBV_WC_RETRY_EXC_ERR, 0), (FLUSHED, 0)]
        );
    });
    passes("FAULT=link-silent=3 DELAY_NS=0", || {
        let (client, server) = five_messages(RC);
        c!(rdma_disconnect(server.id.0));
        assert!(!is_readable(c!((*client.id.raw().channel).fd), 300));
        assert_eq!(std::iter::from_fn(|| client.send_cq.poll()).count(), 3);
    });
}

#[test]
fn a_removed_device_flushes_refuses_and_can_be_cleaned_up() {
    reports("FAULT=remove=1 LEAKS=1", "no leaks", || {
        let (client, server) = pair(RC);
        client.post_receives(1, 64);
        client.send(1, b"hello");
        assert_eq!(client.recv_cq.next_status(), (0, FLUSHED));
        assert_eq!(client.post(2, &[], |_| ()), libc::EIO);
        assert_eq!(
            (c!(ibv_alloc_pd(client.id.raw().verbs)).is_null(), errno()),
            (true, libc::ENODEV)
        );
        for endpoint in [client, server] {
            endpoint.id.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
            endpoint.destroy();
        }
    });
}

#[test]
fn the_chosen_set_up_call_fails_and_is_named() {
    reports(
        "FAULT=fail-call=3:errno=13",
        "fault fail-call=3 struck rdma_bind_addr",
        || {
            let id = Id::new(RC);
            assert_eq!(
                [(); 2].map(|()| id.bind("127.0.0.1:0")),
                [Err(libc::EACCES), Ok(())]
            );
        },
    );
    passes("FAULT=remove-at-call=4", || {
        let id = Id::new(RC);
        id.bind("127.0.0.1:0").unwrap();
        assert_eq!((c!(rdma_listen(id.0, 1)), errno()), (-1, libc::ENODEV));
        id.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
    });
}

#[test]
fn a_busy_wall_clock_keeps_or_loses_the_completion() {
    for (fault, next) in [("busy=1", 0), ("busy-lose=1", 1)] {
        passes(&format!("FAULT={fault}"), || {
            let cq = five_messages(Config {
                wc_flags: Some(WALLCLOCK),
                ..RC
            })
            .1
            .recv_cq;
            assert_eq!(
                eventually(|| Some(cq.start_poll()).filter(|code| *code != libc::ENOENT)),
                libc::EBUSY
            );
            cq.await_batch();
            assert_eq!(cq.ex().wr_id, next);
        });
    }
}
