//! One QP: posting its messages, and checking and recording their CQEs.

use std::sync::Arc;

use super::context::CompatContext;
use super::{CompatPlan, POLL_BATCH, Tool};
use crate::clock::{HostClock, TickSpan, Ticks};
use crate::engine::{Fault, Journal, Poll, RecordedStream};
use crate::error::{Error, Result};
use crate::plan::{Direction, GRH_BYTES, Verb};
use crate::rdma::{
    Access, AddressHandle, Addressing, CmId, Completion, Completions, Cq, CqSettings, DatagramPeer,
    MemoryRegion, Qp, QpOwner, QpSettings, RecvWrChain, SendKind, SendWrChain,
};
use crate::trace::{StreamCounts, WcStatus};

/// The polling state that all connections share, and the most serious fault found so far.
pub struct Poller {
    clock: HostClock,
    found: Completions,
    polls: u64,
    last_poll: Option<Ticks>,
    longest_gap: TickSpan,
    pub fault: Option<Fault>,
}

impl Poller {
    pub fn new() -> Self {
        Self {
            clock: HostClock::get(),
            found: Completions::with_capacity(POLL_BATCH as usize),
            polls: 0,
            last_poll: None,
            longest_gap: TickSpan::default(),
            fault: None,
        }
    }

    /// Records the start of a round of polls. Call [`Poller::pause`] before a deliberate wait, so
    /// that it does not count as a gap.
    pub fn note_round(&mut self) {
        let now = self.clock.read();
        if let Some(last) = self.last_poll.replace(now) {
            self.longest_gap = self.longest_gap.max(now.since(last));
        }
    }

    /// Fails with the recorded fault, if there is one, and clears it.
    pub fn check_fault(&mut self) -> Result<(), Fault> {
        match self.fault.take() {
            Some(fault) => Err(fault),
            None => Ok(()),
        }
    }

    pub fn pause(&mut self) {
        self.last_poll = None;
    }

    /// The longest time between two rounds of polls.
    pub fn longest_gap(&self) -> TickSpan {
        self.longest_gap
    }

    /// Polls `cq` once. If it had CQEs, returns them and the slot in which to report their faults.
    fn poll(&mut self, cq: &mut Cq) -> Result<Option<(Poll<'_>, &mut Option<Fault>)>> {
        if cq.poll(&mut self.found)? == 0 {
            return Ok(None);
        }
        let at = self.clock.read_ordered();
        let number = self.polls;
        self.polls += 1;
        Ok(Some((
            Poll {
                at,
                number,
                found: &self.found,
            },
            &mut self.fault,
        )))
    }
}

/// One direction's CQ and records. Each WR's `wr_id` is its message's number.
struct RecordedCq {
    cq: Cq,
    journal: Journal,
    counts: StreamCounts,
}

pub struct CompatConnection {
    number: u32,
    id: Arc<CmId>,
    qp: Arc<Qp>,
    payload: Arc<MemoryRegion>,
    size: u32,
    /// The send WR. On UD it is `None` until the other end's address is known.
    sends: Option<SendWrChain>,
    receive_buffer: Arc<MemoryRegion>,
    tx: RecordedCq,
    rx: RecordedCq,
    posted: u64,
    /// The latest receive CQE, from which udaddy's server addresses its replies.
    last_received: Option<Completion>,
    /// After a message of the wrong size no more are recorded, since rows take their size from the plan.
    has_wrong_size: bool,
    pub is_up: bool,
    pub peer_has_left: bool,
}

impl CompatConnection {
    /// Creates the QP and posts its receives, so that it is ready to connect or accept.
    pub fn new(
        config: &CompatPlan,
        context: &mut CompatContext,
        number: u32,
        id: &Arc<CmId>,
    ) -> Result<Self> {
        let sends = config.count() as u32;
        let receives = context.receives;
        let tx_read = context.capture.tx_read;
        let rx_read = context.capture.rx_read;
        let mut stream = |direction, read, size| -> Result<RecordedCq> {
            let settings = CqSettings {
                read,
                size,
                ..CqSettings::small(context.capture.format)
            };
            let cq = Cq::new(context.pd.device(), &settings)?;
            Ok(RecordedCq {
                cq,
                journal: context.journal(config, direction)?,
                counts: StreamCounts::default(),
            })
        };
        let tx = stream(Direction::Tx, tx_read, sends)?;
        let rx = stream(Direction::Rx, rx_read, receives)?;
        let settings = QpSettings {
            send_cq: &tx.cq,
            receive_cq: &rx.cq,
            sends,
            receives,
            inline: 0,
            srq: None,
        };
        let qp = Qp::new(QpOwner::Cm(id.clone()), &context.pd, &settings)?;

        let receive_buffer =
            MemoryRegion::new(&context.pd, context.receive_bytes.into(), Access::LocalOnly)?;
        let mut ids = 0..;
        RecvWrChain::for_qp(&qp, &receive_buffer, 0, context.receive_bytes)
            .post(receives, || (ids.next().unwrap_or(0), None))?;
        let sends = match config.tool {
            Tool::Ucmatose => Some(SendWrChain::new(
                &qp,
                &Addressing::Connected,
                SendKind::SEND,
                1,
                &context.payload,
                0,
                config.plan.size,
            )?),
            Tool::Udaddy => None,
        };
        Ok(Self {
            number,
            id: id.clone(),
            qp,
            payload: context.payload.clone(),
            size: config.plan.size,
            sends,
            receive_buffer,
            tx,
            rx,
            posted: 0,
            last_received: None,
            has_wrong_size: false,
            is_up: false,
            peer_has_left: false,
        })
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn id(&self) -> &CmId {
        &self.id
    }

    pub fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    /// Messages that have completed without error.
    pub fn completed(&self, direction: Direction) -> u64 {
        match direction {
            Direction::Tx => self.tx.counts.messages,
            Direction::Rx => self.rx.counts.messages,
        }
    }

    pub fn address_to(&mut self, context: &CompatContext, peer: &DatagramPeer) -> Result<()> {
        self.prepare_datagrams(AddressHandle::new(&context.pd, peer)?)
    }

    fn prepare_datagrams(&mut self, to: AddressHandle) -> Result<()> {
        let kind = SendKind {
            verb: Verb::Send,
            has_immediate: true,
        };
        let mut sends = SendWrChain::new(
            &self.qp,
            &Addressing::Datagram(Arc::new(to)),
            kind,
            1,
            &self.payload,
            0,
            self.size,
        )?;
        sends.set_immediate(0, self.qp.number());
        self.sends = Some(sends);
        Ok(())
    }

    /// Addresses replies to the sender of the last datagram, whose immediate data holds the
    /// sender's QP number.
    pub fn address_to_sender(&mut self) -> Result<()> {
        let qp_num = self.last_received.and_then(|last| last.immediate());
        let (Some(received), Some(qp_num)) = (self.last_received, qp_num) else {
            return Err(Error::failed(format!(
                "the datagrams on connection {} do not name their sender",
                self.number
            ))
            .help("run udaddy or `cqtrace udaddy` at the other end"));
        };
        self.prepare_datagrams(AddressHandle::for_reply(
            &self.qp,
            &received,
            &self.receive_buffer,
            qp_num,
        )?)
    }

    pub fn post_all(&mut self, count: u64) -> Result<()> {
        let clock = HostClock::get();
        let sends = self
            .sends
            .as_mut()
            .ok_or_else(|| Error::failed("rdma_cm gave no address for datagrams"))?;
        for seq in 0..count {
            let at = clock.read();
            sends.post(seq, 1)?;
            self.tx.journal.posted(seq, 1, seq, at, None);
            self.tx.counts.first_posted.get_or_insert(at);
            self.posted += 1;
        }
        Ok(())
    }

    /// Polls each CQ once, and returns whether there were any CQEs.
    pub fn poll(&mut self, config: &CompatPlan, poller: &mut Poller) -> Result<bool> {
        let has_outstanding_sends = self.tx.counts.messages < self.posted;
        let found_sends = has_outstanding_sends && self.poll_sends(poller)?;
        let found_receives = self.poll_receives(config, poller)?;
        Ok(found_sends | found_receives)
    }

    fn poll_sends(&mut self, poller: &mut Poller) -> Result<bool> {
        let RecordedCq {
            cq,
            journal,
            counts,
        } = &mut self.tx;
        let Some((poll, fault)) = poller.poll(cq)? else {
            return Ok(false);
        };
        for (index, completion) in poll.found.entries().iter().enumerate() {
            let seq = completion.id();
            if completion.succeeded() {
                journal.completed(seq, poll, index, 1);
                counts.messages += 1;
                counts.settled_below = seq + 1;
                counts.last_polled = Some(poll.at);
            } else {
                journal.failed(seq, poll, index);
                let what = format_args!("the send on connection {}, message {seq}", self.number);
                Fault::of_completion(completion, what).keep_if_more_certain(fault);
            }
        }
        Ok(true)
    }

    fn poll_receives(&mut self, config: &CompatPlan, poller: &mut Poller) -> Result<bool> {
        let RecordedCq {
            cq,
            journal,
            counts,
        } = &mut self.rx;
        let number = self.number;
        let Some((poll, fault)) = poller.poll(cq)? else {
            return Ok(false);
        };
        let size = config.plan.size;
        let header = if config.tool == Tool::Udaddy {
            GRH_BYTES
        } else {
            0
        };
        for (index, completion) in poll.found.entries().iter().enumerate() {
            let completion = &if config.tool == Tool::Udaddy {
                completion.of_datagram()
            } else {
                *completion
            };
            let seq = completion.id();
            let is_flush = completion.status() == WcStatus::FLUSHED;
            let what = || format!("the receive on connection {number}, message {seq}");
            if seq >= config.count() {
                if !is_flush {
                    let message = format!(
                        "connection {number} received more than the {seq} messages expected"
                    );
                    Fault::from(Error::failed(message).help("give both ends the same -C"))
                        .keep_if_more_certain(fault);
                }
            } else if !completion.succeeded() {
                // A flushed receive never held a message.
                if !is_flush {
                    journal.failed(seq, poll, index);
                    counts.errors += 1;
                }
                Fault::of_completion(completion, what()).keep_if_more_certain(fault);
            } else if completion.byte_len() != size + header {
                self.has_wrong_size = true;
                let bytes = completion.byte_len().saturating_sub(header);
                let message = format!("{} has {bytes} bytes, not {size}", what());
                Fault::from(Error::failed(message).help("give both ends the same -S"))
                    .keep_if_more_certain(fault);
            } else if !self.has_wrong_size {
                journal.completed(seq, poll, index, 1);
                counts.messages += 1;
                counts.settled_below = seq + 1;
                counts.last_polled = Some(poll.at);
                self.last_received = Some(*completion);
            }
        }
        Ok(true)
    }

    pub fn busy_polls(&self) -> u64 {
        self.tx.cq.busy_polls() + self.rx.cq.busy_polls()
    }

    /// Disconnects, and keeps only the records.
    pub fn into_streams(mut self) -> [RecordedStream; 2] {
        self.tx.counts.errors = self.posted - self.tx.counts.messages;
        [(Direction::Tx, self.tx), (Direction::Rx, self.rx)].map(
            |(
                direction,
                RecordedCq {
                    journal, counts, ..
                },
            )| RecordedStream {
                connection: self.number,
                direction,
                counts,
                journal,
            },
        )
    }
}
