//! The resources of one polling thread once its connections are made, and building its loop from
//! them.

use std::sync::Arc;

use super::buffers::Buffers;
use super::evidence::LogLimits;
use super::loop_clock::LoopClock;
use super::message::Numbering;
use super::pacing::Pacer;
use super::pool::{WorkerResult, WorkerSignals};
use super::queues::Queues;
use super::receiver::{Receiver, RecvConnection};
use super::recv_mode::{
    Datagrams, NumberedQueue, Ordered, Pooled, RecvMode, RecvValidator, Tagged, Written,
};
use super::sender::{SendConnection, Sender};
use super::worker::Worker;
use super::wr_builder::{WrBuilder, send_kind};
use super::{Core, Journal, MessageChannel, RunContext};
use crate::clock::{HostClock, HostScale};
use crate::error::Result;
use crate::rdma::{Addressing, Qp, RecvWrChain, RemoteMr, SendKind, SendWrChain, Srq};

/// The sending half of a connection.
pub(super) struct SendQueue {
    pub qp: Arc<Qp>,
    pub addressing: Addressing,
    pub journal: Journal,
}

/// The receiving half of a connection. Receive WRs are posted to the SRQ if there is one.
pub(super) struct RecvQueue {
    pub qp: Arc<Qp>,
    pub srq: Option<Arc<Srq>>,
}

impl RecvQueue {
    /// A chain of receive WRs of `bytes` each, which point at the first buffer of the connection at
    /// `index`.
    pub fn wr_chain(&self, buffers: &Buffers, index: usize, bytes: u32) -> RecvWrChain {
        let offset = if bytes > 0 {
            buffers.sink_slots.first_offset(index)
        } else {
            0
        };
        let mut chain = match &self.srq {
            Some(srq) => RecvWrChain::for_srq(srq, &buffers.sink, offset, bytes),
            None => RecvWrChain::for_qp(&self.qp, &buffers.sink, offset, bytes),
        };
        if let Some(slots) = buffers.sink_slots.spread(index).filter(|_| bytes > 0) {
            chain.rotate_through(slots);
        }
        chain
    }
}

pub struct WorkerResources {
    pub(super) context: Arc<RunContext>,
    pub(super) core: Core,
    pub(super) numbering: Numbering,
    /// One for each connection, or none if this end does not send.
    pub(super) send_queues: Vec<SendQueue>,
    /// One for each connection, or none if the other end does not send. One-sided operations have
    /// no journal.
    pub(super) recv_queues: Vec<(RecvQueue, Option<Journal>)>,
    pub(super) credit_channel: MessageChannel,
    pub(super) queues: Queues,
    pub(super) buffers: Buffers,
    pub(super) targets: Vec<RemoteMr>,
}

impl WorkerResources {
    /// Runs the loop on this thread, with the [`RecvMode`] that suits the plan.
    pub(super) fn run(self, scale: HostScale, signals: &WorkerSignals) -> Result<WorkerResult> {
        let RunContext { plan, side, .. } = &*self.context.clone();
        let validator = RecvValidator::new(plan, *side, self.numbering, &self.buffers);
        if plan.polls_memory() {
            let mode = Written::new(plan, *side, self.recv_queues.len(), validator);
            return self.run_with(mode, scale, signals);
        }
        // A write's payload goes to the address in the sender's WR, so its receive WR needs no
        // buffer.
        let slots = if plan.op.is_addressed() {
            None
        } else {
            Some(self.buffers.sink_slots)
        };
        let recv_bytes = slots.map_or(0, |slots| slots.size);
        let with_receives = if plan.consumes_receives() {
            &self.recv_queues[..]
        } else {
            &[]
        };
        let mut chains = with_receives
            .iter()
            .enumerate()
            .map(|(index, (queue, _))| queue.wr_chain(&self.buffers, index, recv_bytes));
        let rx_depth = plan.rx_depth.into();

        if plan.srq
            && let Some(chain) = chains.next()
        {
            let qp_numbers: Vec<u32> = with_receives
                .iter()
                .map(|(queue, _)| queue.qp.number())
                .collect();
            let has_own_buffers = slots.is_some() && plan.verify;
            let mode = Pooled::new(chain, validator, &qp_numbers, rx_depth, has_own_buffers);
            return self.run_with(mode, scale, signals);
        }
        if plan.op.is_tagged() {
            let mode = Tagged::new(plan, chains.collect(), validator);
            return self.run_with(mode, scale, signals);
        }
        let queues = chains
            .map(|chain| NumberedQueue::new(chain, slots))
            .collect();
        if plan.transport.can_lose() {
            let mode = Datagrams::new(plan, queues, validator);
            return self.run_with(mode, scale, signals);
        }
        let mode = Ordered {
            queues,
            validator,
            rx_depth,
        };
        self.run_with(mode, scale, signals)
    }

    fn send_connection(
        &self,
        index: usize,
        queue: SendQueue,
        clock: &LoopClock,
    ) -> Result<SendConnection> {
        let RunContext { plan, side, .. } = &*self.context;
        let chain = |kind, offset, bytes| {
            SendWrChain::new(
                &queue.qp,
                &queue.addressing,
                kind,
                plan.post_list,
                &self.buffers.source,
                offset,
                bytes,
            )
        };
        let messages = chain(
            send_kind(plan),
            self.buffers.source_slots.first_offset(index),
            plan.wire_size(),
        )?;
        let mut announcements = None;
        if plan.announces_writes() {
            let empty_sends = announcements.insert(chain(SendKind::SEND, 0, 0)?);
            for wr in 0..plan.post_list as usize {
                empty_sends.set_signalled(wr, false);
            }
        }
        let pacer = Pacer::new(
            plan,
            *side,
            self.numbering.connection(index),
            clock.ticks_per_second(),
        );
        Ok(SendConnection::new(
            plan,
            messages,
            announcements,
            queue.journal,
            pacer,
        ))
    }

    fn run_with<M: RecvMode + Send + 'static>(
        mut self,
        recv_mode: M,
        scale: HostScale,
        signals: &WorkerSignals,
    ) -> Result<WorkerResult> {
        self.core.pin()?;
        let clock = LoopClock::new(
            HostClock::get(),
            scale,
            LogLimits::new(self.context.plan.threads, &scale),
        );
        let send_queues = std::mem::take(&mut self.send_queues)
            .into_iter()
            .enumerate();
        let sending = send_queues
            .map(|(index, queue)| self.send_connection(index, queue, &clock))
            .collect::<Result<_>>()?;
        let RunContext { plan, side, .. } = &*self.context;
        let receiving = self
            .recv_queues
            .iter_mut()
            .map(|(_, journal)| RecvConnection::new(plan, journal.take()))
            .collect();

        let wr_builder = WrBuilder::new(plan, *side, self.numbering, &self.buffers, &self.targets);
        let sender = Sender::new(plan, *side, self.numbering, wr_builder, sending, &clock);
        let receiver = Receiver::new(plan, self.numbering, receiving, recv_mode, &clock);
        let mut worker = Worker::new(
            plan,
            sender,
            receiver,
            self.queues,
            self.credit_channel,
            clock,
        );
        worker.post_first_receives()?;
        let mut result = WorkerResult::of_running(worker, self.numbering, signals);
        result
            .resources
            .push(Box::new((self.recv_queues, self.core)));
        Ok(result)
    }
}
