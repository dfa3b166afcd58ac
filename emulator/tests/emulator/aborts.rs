//! Misuse that would crash or hang on hardware aborts the program, with the reason.

use std::ptr::null_mut;

use crate::scenario::{aborts, passes};
use crate::support::*;
use crate::sys::*;

#[test]
fn end_poll_after_an_empty_start() {
    aborts("", "end_poll without a successful start_poll", || {
        let (_, server) = pair(TIMESTAMPED);
        assert_eq!(server.recv_cq.start_poll(), libc::ENOENT);
        server.recv_cq.end_poll();
    });
}

#[test]
fn a_batch_left_open() {
    aborts("", "start_poll was not paired with end_poll", || {
        let (_, server) = pair_with_message(TIMESTAMPED);
        server.recv_cq.await_batch();
        server.recv_cq.start_poll();
    });
}

#[test]
fn a_null_poll_attribute() {
    aborts("", "null attribute", || {
        let cq = pair(TIMESTAMPED).1.recv_cq;
        c!(cq.ex().start_poll.unwrap()(cq.0.cast(), null_mut()));
    });
}

#[test]
fn a_post_inside_a_batch() {
    let post_in_batch = |depth| {
        let (client, server) = pair(Config {
            depth,
            ..TIMESTAMPED
        });
        server.post_receives(1, 64);
        client.send(1, b"hello");
        client.send_cq.await_batch();
        client.send(2, b"one");
        client.send(3, b"two");
    };
    aborts("", "a post inside a poll batch", || post_in_batch(2));
    passes("POST_IN_BATCH=1", || post_in_batch(2));
    aborts(
        "POST_IN_BATCH=1",
        "a post to a full queue inside a poll batch",
        || post_in_batch(1),
    );
}

#[test]
fn a_field_that_was_not_requested() {
    aborts(
        "",
        "read_byte_len on a CQ where that field was not requested",
        || {
            let cq = pair_with_message(TIMESTAMPED).1.recv_cq;
            cq.next_field(cq.ex().read_byte_len);
        },
    );
}

#[test]
fn a_stamp_of_a_failed_completion() {
    aborts(
        "FAULT=send-error=1",
        "timestamp was read from a failed completion",
        || {
            pair_with_message(TIMESTAMPED).0.send_cq.next_stamp();
        },
    );
}

#[test]
fn an_overrun_cq() {
    aborts(
        "DELAY_NS=0",
        "CQ overrun: 3 completions in a queue of 2",
        || {
            let (client, server) = pair(Config { cqe: 2, ..RC });
            server.post_receives(3, 64);
            (0..3).for_each(|wr_id| client.send(wr_id, b"hello"));
            server.recv_cq.poll();
        },
    );
}

#[test]
fn destroying_a_cq_with_an_unacknowledged_event() {
    aborts("", "ibv_destroy_cq with unacknowledged events", || {
        let (client, server) = pair(Config {
            channel: true,
            ..RC
        });
        server.recv_cq.arm();
        server.post_receives(1, 64);
        client.send(1, b"hello");
        server.recv_cq.get_event();
        server.destroy();
    });
}

#[test]
fn destroying_an_id_with_an_unacknowledged_event() {
    aborts("", "rdma_destroy_id with unacknowledged events", || {
        let id = Id::new(RC);
        id.resolve_address("127.0.0.1");
        c!(rdma_get_cm_event(id.raw().channel, &mut null_mut()));
        c!(rdma_destroy_id(id.0));
    });
}

#[test]
fn the_passive_side_sending_first_on_iwarp() {
    aborts("iwarp", "the passive side sent first", || {
        pair(RC).1.send(1, b"hello")
    });
    passes("iwarp", || {
        let (client, server) = pair_with_message(RC);
        client.post_receives(1, 64);
        server.send(2, b"reply");
        assert_eq!(client.recv_cq.next_status(), (0, IBV_WC_SUCCESS));
    });
}

#[test]
fn a_setting_that_cannot_be_read() {
    for setting in [
        "mlx6",
        "DELAY_NS=soon",
        "FAULT=drop=0",
        "FAULT=explode=1",
        "CLOCK_BITS=65",
    ] {
        aborts(setting, "cannot use EMULATED_NIC", || _ = Id::new(RC));
    }
}
