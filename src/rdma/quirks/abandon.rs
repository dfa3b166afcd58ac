//! Giving up on connection requests that nobody answers.
//!
//! On Soft-iWARP the kernel destroys such a request only when its own timer expires, and a process
//! that holds the last descriptor cannot exit until then. So a sleeping child process keeps the
//! descriptors open, and a background thread destroys the QPs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use crate::rdma::Qp;

/// How long the child sleeps, which must exceed the 10 s that Soft-iWARP waits for an MPA reply.
const CHILD_SLEEP_SECONDS: &str = "12";

/// Destroys QPs whose connection requests are unanswered, without blocking. They must share a
/// device and an event channel.
pub fn abandon_requests(mut unanswered: Vec<Arc<Qp>>) {
    unanswered.retain(|qp| qp.pd.device().is_siw());
    let Some(child) = unanswered.first().map(|qp| spawn_descriptor_holder(qp)) else {
        return;
    };
    // If the child or the thread cannot be started, the only cost is waiting for the kernel's
    // timer.
    drop(crate::os::spawn("abandon", move || {
        drop(child.and_then(|mut child| child.wait()));
        drop(unanswered);
    }));
}

fn spawn_descriptor_holder(qp: &Qp) -> io::Result<Child> {
    // SAFETY: the QP keeps its device open.
    let device = unsafe { BorrowedFd::borrow_raw((*qp.pd.device().context()).cmd_fd) }
        .try_clone_to_owned()?;
    let id = qp.cm_id().ok_or(io::ErrorKind::NotConnected)?;
    let channel = id.channel().as_fd().try_clone_to_owned()?;
    Command::new("sleep")
        .arg(CHILD_SLEEP_SECONDS)
        .stdin(channel)
        .stdout(device)
        .stderr(Stdio::null())
        .spawn()
}
