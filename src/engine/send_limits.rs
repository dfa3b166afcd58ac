//! Refuses a send queue that the device would refuse, with the limit that applies to this plan.

use std::sync::Arc;

use super::wr_builder::verbs_posting;
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::rdma::Pd;

/// No attribute gives these limits, which depend on the transport and on each other, so the queue is tried.
pub fn check_send_queue(pd: &Arc<Pd>, plan: &Plan) -> Result<()> {
    let probe = pd.probe_send_queues(plan.transport.into())?;
    let probe = probe.for_posting(verbs_posting(plan));
    let sends = plan.send_queue_size();
    let inline = plan.inline_bytes();
    if probe.allows(sends, inline) {
        return Ok(());
    }
    let name = pd.device().name();
    let transport = plan.transport.name().to_uppercase();
    let max_inline = probe.max_inline(inline);
    if max_inline < inline {
        return Err(Error::unsupported(format!(
            "--inline {} is beyond {name}'s limit of {max_inline}: \
             it cannot send more bytes inline on {transport}",
            plan.inline
        ))
        .help(format!("use --inline {max_inline} or less")));
    }
    let max_sends = probe.max_sends(sends, inline);
    let max_depth = plan.depth_within(max_sends);
    // Then the size is not what the device refuses, and creating the real QP will report what is.
    if max_sends == 0 || max_sends == sends {
        return Ok(());
    }
    let mut reason = format!("its {transport} send queues hold {max_sends} WRs");
    let mut remedy = format!("use --depth {max_depth} or less");
    if inline > 0 {
        reason += &format!(" of {inline} inline bytes");
        if probe.allows(sends, 0) {
            remedy += ", or --inline 0";
        }
    }
    Err(Error::unsupported(format!(
        "--depth {} is beyond {name}'s limit of {max_depth}: {reason}",
        plan.depth
    ))
    .help(remedy))
}
