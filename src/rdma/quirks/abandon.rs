//! Giving up on connection requests that nobody answers.
//!
//! On Soft-iWARP the kernel destroys such a request only once its own timer has run out, and a process that holds the last
//! descriptor cannot exit until then. So a sleeping child shares the descriptors, and a thread does the destroying.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use crate::rdma::Qp;

/// Soft-iWARP waits 10 s for an MPA reply.
const OUTLASTING_SECONDS: &str = "12";

/// Lets go of queue pairs whose requests are unanswered, without waiting. They share a device and an event channel.
pub fn abandon_requests(mut unanswered: Vec<Arc<Qp>>) {
    unanswered.retain(|qp| qp.pd.device().is_siw());
    let Some(keeper) = unanswered.first().map(|qp| start_keeper(qp)) else {
        return;
    };
    // If the child or the thread cannot be had, the only cost is the wait.
    drop(crate::os::spawn("abandon", move || {
        drop(keeper.and_then(|mut keeper| keeper.wait()));
        drop(unanswered);
    }));
}

fn start_keeper(qp: &Qp) -> io::Result<Child> {
    // SAFETY: the queue pair keeps its device open.
    let device = unsafe { BorrowedFd::borrow_raw((*qp.pd.device().context()).cmd_fd) }
        .try_clone_to_owned()?;
    let id = qp.cm_id().ok_or(io::ErrorKind::NotConnected)?;
    let channel = id.channel().as_fd().try_clone_to_owned()?;
    Command::new("sleep")
        .arg(OUTLASTING_SECONDS)
        .stdin(channel)
        .stdout(device)
        .stderr(Stdio::null())
        .spawn()
}
