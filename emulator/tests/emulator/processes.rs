//! Peers that are stopped or killed, many connections, and many clients.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::rig::*;
use crate::scenario::{eventually, passes};
use crate::sys::*;

/// A process that starts on its body when told to. It must be made before this one's first call to the emulator.
struct Child(libc::pid_t);

impl Child {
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
        let receiver = Child::stopped(|| {
            let end = End::dialling(RC).established();
            end.expect_messages(3, 64);
            c!(libc::raise(libc::SIGSTOP));
            assert_eq!([(); 3].map(|()| end.receives.next().byte_len), [5; 3]);
            assert_eq!(end.load(128, 5), b"hello");
        });
        let listener = Id::listening(RC);
        receiver.resume();
        let sender = End::accepting(listener, RC).established();
        receiver.wait();
        for wr_id in 0..3 {
            sender.send(wr_id, b"hello");
            assert_eq!(sender.sends.outcome(), (wr_id, IBV_WC_SUCCESS));
        }
        receiver.resume();
        assert_eq!(receiver.wait(), 0);
    });
}

#[test]
fn a_killed_peer_disconnects_and_sends_run_out_of_retries() {
    passes("", || {
        let peer = Child::stopped(flood);
        let listener = Id::listening(RC);
        peer.resume();
        let end = End::accepting(listener, RC).established();
        peer.signal(libc::SIGKILL);
        end.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        end.send(1, b"hello");
        assert_eq!(end.sends.outcome(), (1, IBV_WC_RETRY_EXC_ERR));
    });
}

fn flood() {
    let end = End::dialling(RC).established();
    end.store(0, &[1; 64]);
    loop {
        end.post(0, &[end.span(0, 64)], |_| ());
        end.sends.poll();
    }
}

#[test]
fn a_sender_stopped_at_any_instant_holds_up_no_other() {
    passes("", || {
        let senders = [(); 2].map(|()| Child::stopped(flood));
        let listener = Id::listening(RC);
        let plan = Plan {
            receives: Receives::Shared,
            ..RC
        };
        senders[0].resume();
        let server = End::accepting(listener, plan);
        senders[1].resume();
        let second = server.with_qp(listener.next_request(), plan).unwrap();
        second.id.accept(plan, b"");
        server.expect_messages(32, 64);
        let receive_from = |end: End| loop {
            let wc = server.receives.next();
            server.post_receive(0, &[server.span(0, 64)]);
            if wc.qp_num == c!((*end.id.raw().qp).qp_num) {
                break assert_eq!(wc.status, IBV_WC_SUCCESS);
            }
        };
        senders[1].signal(libc::SIGSTOP);
        for _ in 0..5 {
            for (running, end) in senders.iter().zip([server, second]) {
                running.resume();
                (0..100).for_each(|_| receive_from(end));
                running.signal(libc::SIGSTOP);
            }
        }
    });
}

#[test]
fn a_thousand_connections_need_few_descriptors() {
    for profile in ["mlx5", "null"] {
        passes(profile, || {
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
            let plan = Plan { cqe: 2000, ..RC };
            let (client, server) = pair(plan);
            let listener = Id::listening(plan);
            let ids: Vec<_> = (0..1100)
                .map(|_| Id::on(client.id.raw().channel, plan).resolve(plan))
                .collect();
            let clients: Vec<_> = ids
                .into_iter()
                .map(|id| client.with_qp(id, plan).unwrap())
                .collect();
            clients
                .iter()
                .for_each(|client| assert_eq!(client.id.connect(plan, b""), 0));
            let ids: Vec<_> = (0..1100)
                .map(|_| Id(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).raw.id))
                .collect();
            for (wr_id, id) in (0..).zip(ids) {
                server
                    .with_qp(id, plan)
                    .unwrap()
                    .post_receive(wr_id, &[server.span(0, 64)]);
                id.accept(plan, b"");
            }
            let clients: Vec<_> = clients.into_iter().map(End::established).collect();
            clients.iter().for_each(|client| client.send(0, b"hello"));
            (0..1100)
                .for_each(|wr_id| assert_eq!(server.receives.outcome(), (wr_id, IBV_WC_SUCCESS)));
        });
    }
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
        let clients = [(); 20].map(|()| Child::stopped(flood));
        let listener = Id::listening(RC);
        let idle = resources();
        let mut blocks = None;
        for client in clients {
            client.resume();
            let end = End::accepting(listener, RC).established();
            end.expect_messages(1, 64);
            end.send(0, b"never received");
            assert_eq!(end.receives.outcome(), (0, IBV_WC_SUCCESS));
            client.signal(libc::SIGKILL);
            end.id.expect(RDMA_CM_EVENT_DISCONNECTED);
            end.destroy();
            let after =
                eventually(|| Some(resources()).filter(|now| (now.0, now.1) == (idle.0, idle.1)));
            assert_eq!(after.2, *blocks.get_or_insert(after.2));
        }
    });
}
