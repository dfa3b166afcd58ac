//! A polling thread's CQs, and sleeping until one of them has a completion event.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::Capture;
use crate::error::Result;
use crate::os::wait_for_input;
use crate::plan::{CqSharing, Plan, Side};
use crate::rdma::{Arming, CompChannel, Cq, CqSettings, Device};

pub struct CqPair {
    pub send: Cq,
    pub receive: Cq,
}

pub struct Queues {
    pub pairs: Vec<CqPair>,
    /// The completion channel. Only a thread that sleeps has one.
    pub channel: Option<Arc<CompChannel>>,
}

impl Queues {
    /// The label of the credit connection's CQ in completion events. Pair `n` has the labels `2n`
    /// for its send CQ and `2n + 1` for its receive CQ.
    pub const CREDIT_CQ_LABEL: usize = usize::MAX;

    pub fn new(
        device: &Arc<Device>,
        plan: &Plan,
        side: Side,
        capture: &Capture,
        connections: usize,
        sleeps: bool,
    ) -> Result<Self> {
        let channel = if sleeps {
            Some(CompChannel::new(device)?)
        } else {
            None
        };
        let is_shared = plan.cq == CqSharing::Shared;
        let pair_count = if is_shared { 1 } else { connections };
        let qps_per_cq = if is_shared { connections as u32 } else { 1 };
        // The CQ of an unused direction still needs room for each connection's first message.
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
        let cq = |read, cqes_per_qp: u32, label| {
            Cq::new(
                device,
                &CqSettings {
                    format: capture.format,
                    read,
                    size: cqes_per_qp * qps_per_cq,
                    channel: channel.as_ref(),
                    label,
                    vector: plan.comp_vector.unwrap_or(0),
                },
            )
        };
        let pair = |index| {
            Ok(CqPair {
                send: cq(capture.tx_read, sends, 2 * index)?,
                receive: cq(capture.rx_read, receives, 2 * index + 1)?,
            })
        };
        Ok(Self {
            pairs: (0..pair_count).map(pair).collect::<Result<_>>()?,
            channel,
        })
    }

    pub fn pair_of(&self, index: usize) -> &CqPair {
        &self.pairs[index % self.pairs.len()]
    }

    pub fn pair_of_mut(&mut self, index: usize) -> &mut CqPair {
        let count = self.pairs.len();
        &mut self.pairs[index % count]
    }

    /// Arms every CQ. Returns `JustArmed` if any was not armed already. All must then be polled
    /// again before sleeping, since a CQE that came before the arming raises no event.
    pub fn arm(&mut self, credit_cq: &mut Cq) -> Result<Arming> {
        let data_cqs = self
            .pairs
            .iter_mut()
            .flat_map(|pair| [&mut pair.send, &mut pair.receive]);
        let mut arming = Arming::AlreadyArmed;
        for cq in data_cqs.chain([credit_cq]) {
            if cq.arm()? == Arming::JustArmed {
                arming = Arming::JustArmed;
            }
        }
        Ok(arming)
    }

    pub fn sleep(&mut self, credit_cq: &mut Cq, timeout: Duration) -> Result<()> {
        let Some(channel) = &self.channel else {
            return Ok(());
        };
        wait_for_input([channel.as_fd()], timeout)?;
        while let Some(label) = channel.next_event()? {
            match self.pairs.get_mut(label / 2) {
                Some(pair) if label % 2 == 0 => pair.send.note_event(),
                Some(pair) => pair.receive.note_event(),
                None => credit_cq.note_event(),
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
