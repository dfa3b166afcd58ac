//! Peers that are stopped or killed, many connections, and many clients.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::scenario::{eventually, passes};
use crate::support::*;
use crate::sys::*;

/// A forked process that runs its body once resumed. Fork it before this process first calls the emulator.
struct ForkedChild(libc::pid_t);

impl ForkedChild {
    fn stopped(body: impl FnOnce()) -> Self {
        let child = Self(c!(libc::fork()));
        if child.0 == 0 {
            c!(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL));
            c!(libc::raise(libc::SIGSTOP));
            c!(libc::_exit(
                catch_unwind(AssertUnwindSafe(body)).is_err().into()
            ));
        }
        child.wait();
        child
    }

    fn resume(&self) {
        c!(libc::kill(self.0, libc::SIGCONT));
    }

    fn signal(&self, signal: i32) {
        c!(libc::kill(self.0, signal));
        self.wait();
    }

    /// Waits until it stops or exits, and returns the status.
    fn wait(&self) -> i32 {
        let mut status = 0;
        assert_eq!(
            c!(libc::waitpid(self.0, &mut status, libc::WUNTRACED)),
            self.0
        );
        status
    }
}

#[test]
fn a_stopped_receivers_buffers_still_complete() {
    passes("", || {
        let receiver = ForkedChild::stopped(|| {
            let endpoint = Endpoint::connecting(RC).established();
            endpoint.post_receives(3, 64);
            c!(libc::raise(libc::SIGSTOP));
            assert_eq!([(); 3].map(|()| endpoint.recv_cq.next().byte_len), [5; 3]);
            assert_eq!(endpoint.load(128, 5), b"hello");
        });
        let listener = Id::listening(RC);
        receiver.resume();
        let sender = Endpoint::accepting(listener, RC).established();
        receiver.wait();
        for wr_id in 0..3 {
            sender.send(wr_id, b"hello");
            assert_eq!(sender.send_cq.next_status(), (wr_id, IBV_WC_SUCCESS));
        }
        receiver.resume();
        assert_eq!(receiver.wait(), 0);
    });
}

#[test]
fn a_killed_peer_disconnects_and_sends_run_out_of_retries() {
    passes("", || {
        let peer = ForkedChild::stopped(flood);
        let listener = Id::listening(RC);
        peer.resume();
        let endpoint = Endpoint::accepting(listener, RC).established();
        peer.signal(libc::SIGKILL);
        endpoint.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        endpoint.send(1, b"hello");
        assert_eq!(endpoint.send_cq.next_status(), (1, IBV_WC_RETRY_EXC_ERR));
    });
}

fn flood() {
    let endpoint = Endpoint::connecting(RC).established();
    endpoint.store(0, &[1; 64]);
    loop {
        endpoint.post(0, &[endpoint.sge(0, 64)], |_| ());
        endpoint.send_cq.poll();
    }
}

#[test]
fn a_sender_stopped_at_any_instant_holds_up_no_other() {
    passes("", || {
        let senders = [(); 2].map(|()| ForkedChild::stopped(flood));
        let listener = Id::listening(RC);
        let config = Config {
            recv_queue: RecvQueue::Srq,
            ..RC
        };
        senders[0].resume();
        let server = Endpoint::accepting(listener, config);
        senders[1].resume();
        let second = server.with_qp(listener.next_request(), config).unwrap();
        second.id.accept(config, b"");
        server.post_receives(32, 64);
        let receive_from = |endpoint: Endpoint| loop {
            let wc = server.recv_cq.next();
            server.post_receive(0, &[server.sge(0, 64)]);
            if wc.qp_num == c!((*endpoint.id.raw().qp).qp_num) {
                break assert_eq!(wc.status, IBV_WC_SUCCESS);
            }
        };
        senders[1].signal(libc::SIGSTOP);
        for _ in 0..5 {
            for (running, endpoint) in senders.iter().zip([server, second]) {
                running.resume();
                (0..100).for_each(|_| receive_from(endpoint));
                running.signal(libc::SIGSTOP);
            }
        }
    });
}

#[test]
fn a_thousand_connections_need_few_descriptors() {
    passes("", || {
        assert_eq!(
            c!(libc::setrlimit(
                libc::RLIMIT_NOFILE,
                &libc::rlimit {
                    rlim_cur: 64,
                    rlim_max: 64
                }
            )),
            0
        );
        let config = Config { cqe: 2000, ..RC };
        let (client, server) = pair(config);
        let listener = Id::listening(config);
        let ids: Vec<_> = (0..1100)
            .map(|_| Id::on(client.id.raw().channel, config).resolve(config))
            .collect();
        let clients: Vec<_> = ids
            .into_iter()
            .map(|id| client.with_qp(id, config).unwrap())
            .collect();
        clients
            .iter()
            .for_each(|client| assert_eq!(client.id.connect(config, b""), 0));
        let ids: Vec<_> = (0..1100)
            .map(|_| Id(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).raw.id))
            .collect();
        for (wr_id, id) in (0..).zip(ids) {
            server
                .with_qp(id, config)
                .unwrap()
                .post_receive(wr_id, &[server.sge(0, 64)]);
            id.accept(config, b"");
        }
        let clients: Vec<_> = clients.into_iter().map(Endpoint::established).collect();
        clients.iter().for_each(|client| client.send(0, b"hello"));
        (0..1100)
            .for_each(|wr_id| assert_eq!(server.recv_cq.next_status(), (wr_id, IBV_WC_SUCCESS)));
    });
}

/// Descriptors, shared mappings, and the blocks that the emulator's memory file holds.
fn resources() -> (usize, usize, u64) {
    use std::os::unix::fs::MetadataExt;
    let descriptors: Vec<_> = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let is_ours = |text: &str| text.contains("memfd:emulated-nic");
    let files = descriptors.iter().filter(|path| {
        path.read_link()
            .is_ok_and(|file| is_ours(&file.to_string_lossy()))
    });
    let blocks = files
        .filter_map(|path| path.metadata().ok())
        .map(|file| file.blocks())
        .sum();
    let mappings = std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .filter(|line| is_ours(line))
        .count();
    (descriptors.len(), mappings, blocks)
}

#[test]
fn clients_leave_nothing_behind_in_a_server() {
    passes("", || {
        let clients = [(); 20].map(|()| ForkedChild::stopped(flood));
        let listener = Id::listening(RC);
        let mut idle = resources();
        // The first connection opens rdma_cm's context, which keeps its `async_fd`.
        idle.0 += 1;
        let mut blocks = None;
        for client in clients {
            client.resume();
            let endpoint = Endpoint::accepting(listener, RC).established();
            endpoint.post_receives(1, 64);
            endpoint.send(0, b"never received");
            assert_eq!(endpoint.recv_cq.next_status(), (0, IBV_WC_SUCCESS));
            client.signal(libc::SIGKILL);
            endpoint.id.expect(RDMA_CM_EVENT_DISCONNECTED);
            endpoint.destroy();
            let after =
                eventually(|| Some(resources()).filter(|now| (now.0, now.1) == (idle.0, idle.1)));
            assert_eq!(after.2, *blocks.get_or_insert(after.2));
        }
    });
}
