//! When a write's data appears at a target that only watches its memory.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Acquire;

use crate::scenario::{eventually, passes};
use crate::support::*;
use crate::sys::*;

const DELAY_NS: u64 = 20_000_000;
const DELAYED: &str = "DELAY_NS=20000000";

fn write(from: Endpoint, to: Endpoint, offset: usize, len: usize) {
    let posted = from.post(offset as u64, &[from.sge(offset, len)], |wr| {
        wr.opcode = IBV_WR_RDMA_WRITE;
        wr.wr.rdma.remote_addr = to.sge(offset, 0).addr;
        wr.wr.rdma.rkey = to.sge(offset, 0).lkey;
    });
    assert_eq!(posted, 0);
}

fn byte(endpoint: Endpoint, offset: usize) -> &'static AtomicU8 {
    c!(AtomicU8::from_ptr(endpoint.sge(offset, 0).addr as *mut u8))
}

#[test]
fn data_appears_after_the_delay_whether_or_not_the_writer_polls() {
    passes(DELAYED, || {
        for (polls, channel) in [(true, false), (false, false), (false, true)] {
            let (client, server) = pair(Config { channel, ..RC });
            client.store(0, &[7]);
            let start = now();
            write(client, server, 0, 1);
            eventually(|| {
                if polls {
                    client.send_cq.poll();
                }
                (byte(server, 0).load(Acquire) == 7).then_some(())
            });
            assert!(now() - start >= DELAY_NS);
        }
    });
}

#[test]
fn writes_in_flight_together_each_take_one_round_trip() {
    // At 1 GHz a stamp is in nanoseconds.
    passes(&format!("{DELAYED} CLOCK_KHZ=1000000"), || {
        let (client, server) = pair(TIMESTAMPED);
        server.post_receives(1, 64);
        client.store(100, &[1; 8]);
        let start = now();
        (100..108).for_each(|offset| write(client, server, offset, 1));
        client.send(0, b"done");
        let posting = now() - start;

        let received = server.recv_cq.next_stamp();
        assert_eq!(server.load(100, 8), [1; 8]);
        let stamps = [(); 9].map(|()| client.send_cq.next_stamp());
        assert!(stamps.is_sorted() && stamps[8] - stamps[0] <= posting);
        assert_eq!(stamps[8] - received, DELAY_NS);
    });
}

#[test]
fn the_last_byte_proves_the_whole_message() {
    passes("", || {
        const LEN: usize = 6000;
        let (client, server) = pair(RC);
        let [first, last] = [0, LEN - 1].map(|offset| byte(server, offset));
        let middle = byte(server, LEN - 100);
        for round in 1..=200 {
            client.store(0, &[round; LEN]);
            let target = std::thread::spawn(move || {
                let deadline = now() + 30_000_000_000;
                while last.load(Acquire) != round {
                    assert!(now() < deadline);
                }
                [middle, first].map(|byte| byte.load(Acquire))
            });
            write(client, server, 0, LEN);
            client.send_cq.next();
            assert_eq!(target.join().unwrap(), [round; 2]);
        }
    });
}

#[test]
fn a_fault_after_a_write_does_not_overtake_it() {
    passes(&format!("{DELAYED} FAULT=link-down=1"), || {
        let (client, server) = pair(RC);
        write(client, server, 0, 1);
        assert_eq!(client.send_cq.next_status(), (0, IBV_WC_SUCCESS));
    });
}

#[test]
fn only_mlx5_promises_data_in_order() {
    for (profile, promise) in [("mlx5", cfg!(target_arch = "x86_64")), ("irdma", false)] {
        passes(profile, || {
            let qp = pair(RC).0.qp;
            let answer = exported!(ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, 0u32) -> i32);
            assert_eq!(answer, promise.into());
        });
    }
}
