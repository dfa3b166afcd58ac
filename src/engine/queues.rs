//! A polling thread's CQs, and sleeping until one of them has something.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::Capture;
use crate::error::Result;
use crate::os::wait_for_input;
use crate::plan::{CqSharing, Plan, Side};
use crate::rdma::Arming;
use crate::rdma::{CompChannel, Cq, CqSettings, Device};

pub struct CqPair {
    pub send: Cq,
    pub receive: Cq,
}

pub struct Queues {
    pub pairs: Vec<CqPair>,
    /// Only for a thread that sleeps.
    pub channel: Option<Arc<CompChannel>>,
}

impl Queues {
    /// The label of the credit connection's CQ. The pairs' are their places, counting each CQ.
    pub const LINK_LABEL: usize = usize::MAX;

    pub fn new(
        device: &Arc<Device>,
        plan: &Plan,
        side: Side,
        capture: &Capture,
        connections: usize,
        sleeps: bool,
    ) -> Result<Self> {
        let channel = sleeps.then(|| CompChannel::new(device)).transpose()?;
        let (count, sharers) = if plan.cq == CqSharing::Shared {
            (1, connections as u32)
        } else {
            (connections, 1)
        };
        // An unused direction still has the hello to complete.
        let sends = if plan.sends(side) {
            plan.send_queue_size()
        } else {
            1
        };
        let receives = if plan.sends(side.other()) && plan.consumes_receives() {
            plan.rx_depth + plan.tag_completions()
        } else {
            1
        };
        let cq = |read, each: u32, label| {
            let (format, vector) = (capture.format, plan.comp_vector.unwrap_or(0));
            Cq::new(
                device,
                &CqSettings {
                    format,
                    read,
                    size: each * sharers,
                    channel: channel.as_ref(),
                    label,
                    vector,
                },
            )
        };
        let pair = |at| {
            Ok(CqPair {
                send: cq(capture.tx_read, sends, 2 * at)?,
                receive: cq(capture.rx_read, receives, 2 * at + 1)?,
            })
        };
        Ok(Self {
            pairs: (0..count).map(pair).collect::<Result<_>>()?,
            channel,
        })
    }

    pub fn pair_of(&self, index: usize) -> &CqPair {
        &self.pairs[index % self.pairs.len()]
    }

    /// Arms every CQ, and says whether any was not armed. If so, all must be polled again before sleeping.
    pub fn arm(&mut self, link: &mut Cq) -> Result<bool> {
        let mut all = self
            .pairs
            .iter_mut()
            .flat_map(|pair| [&mut pair.send, &mut pair.receive])
            .chain([link]);
        all.try_fold(false, |any, cq| Ok(any | (cq.arm()? == Arming::JustArmed)))
    }

    pub fn sleep(&mut self, link: &mut Cq, timeout: Duration) -> Result<()> {
        let Some(channel) = &self.channel else {
            return Ok(());
        };
        wait_for_input([channel.as_fd()], timeout)?;
        while let Some(label) = channel.next_fired()? {
            match self.pairs.get_mut(label / 2) {
                Some(pair) if label % 2 == 0 => pair.send.fired(),
                Some(pair) => pair.receive.fired(),
                None => link.fired(),
            }
        }
        Ok(())
    }

    pub fn busy_polls(&self) -> u64 {
        self.pairs
            .iter()
            .map(|pair| pair.send.busy_polls() + pair.receive.busy_polls())
            .sum()
    }
}
