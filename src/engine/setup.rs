//! All that one polling thread will use, put together while the connections are made.

use std::sync::Arc;

use super::buffers::Buffers;
use super::loop_clock::LoopClock;
use super::message::Numbering;
use super::pacing::Pacer;
use super::pool::{Shift, WorkerSignals};
use super::queues::Queues;
use super::receiver::{Receiver, RecvConnection};
use super::recv_mode::{
    Datagrams, NumberedQueue, Ordered, Pooled, RecvMode, RecvValidator, Tagged,
};
use super::sender::SendConnection;
use super::sender::Sender;
use super::worker::Worker;
use super::wr_builder::{WrBuilder, send_kind};
use super::{Capture, ChannelSettings, Core, Fault, MessageChannel, credits};
use crate::clock::{HostClock, HostScale};
use crate::error::{Error, Result};
use crate::plan::{Direction, Op, Plan, Side, Transport, Wait};
use crate::rdma::{
    AddressHandle, CmId, Completions, DatagramPeer, Pd, Qp, QpSettings, RecvWrChain, RemoteMr,
    SendKind, SendWrChain, Srq, SrqKind, Xrcd,
};
use crate::trace::{Journal, RecordStore, Sampler};

/// What an end's lanes share.
pub struct RunContext {
    pub plan: Plan,
    pub side: Side,
    pub pd: Arc<Pd>,
    pub capture: Capture,
    pub xrcd: Option<Arc<Xrcd>>,
}

/// What a queue pair does for its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Both,
    Sends,
    Receives,
}

#[derive(Default)]
struct Endpoint {
    sends: Option<SendWrChain>,
    announcements: Option<SendWrChain>,
    receives: Option<(Arc<Qp>, Option<Arc<Srq>>)>,
    tx_journal: Option<Journal>,
    rx_journal: Option<Journal>,
}

pub struct WorkerSetup {
    context: Arc<RunContext>,
    pub core: Core,
    numbering: Numbering,
    endpoints: Vec<Endpoint>,
    link: Option<MessageChannel>,
    pool: Option<Arc<Srq>>,
    queues: Queues,
    buffers: Buffers,
    /// The other end's sink.
    pub target: RemoteMr,
    hellos_left: usize,
}

impl WorkerSetup {
    /// `tick` is called now and then, since mapping the buffers and the records' memory can take seconds.
    pub fn new(
        context: &Arc<RunContext>,
        thread: u32,
        core: Core,
        store: &mut RecordStore,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let RunContext {
            plan,
            side,
            pd,
            capture,
            ..
        } = &**context;
        // Memory lies on the NUMA node of the core that first touches it.
        let _visit = core.visit()?;
        let numbering = Numbering {
            thread,
            threads: plan.threads,
            warmup: plan.warmup,
        };
        let connections = plan.connections_of(thread).count();
        // The target of reads or writes has nothing to poll for but their end.
        let is_passive = !plan.sends(*side) && !plan.consumes_receives();
        let queues = Queues::new(
            pd.device(),
            plan,
            *side,
            capture,
            connections,
            plan.wait == Wait::Event || is_passive,
        )?;
        let buffers = Buffers::new(pd, plan, *side, numbering, connections, tick)?;
        let pool = plan
            .srq
            .then(|| Srq::new(pd, connections as u32 * plan.rx_depth, SrqKind::Basic))
            .transpose()?;

        let mut journal = |connection, direction| -> Result<Option<Journal>> {
            if !plan.has_stream(*side, direction) {
                return Ok(None);
            }
            let layout = capture.layout(direction);
            let words = layout.journal_words(plan, *side, direction, plan.max_count().unwrap_or(0));
            let writer = store.writer(words, tick)?;
            Ok(Some(Journal::new(
                writer,
                layout.clone(),
                Sampler::new(plan, connection),
            )))
        };
        let endpoint = |connection| {
            let (tx_journal, rx_journal) = (
                journal(connection, Direction::Tx)?,
                journal(connection, Direction::Rx)?,
            );
            Ok(Endpoint {
                tx_journal,
                rx_journal,
                ..Endpoint::default()
            })
        };
        let endpoints = plan
            .connections_of(thread)
            .map(endpoint)
            .collect::<Result<_>>()?;
        let target = RemoteMr::default();
        Ok(Self {
            context: context.clone(),
            core,
            numbering,
            endpoints,
            link: None,
            pool,
            queues,
            buffers,
            target,
            hellos_left: 0,
        })
    }

    /// What the other end's writes, reads and atomics address.
    pub fn sink(&self) -> RemoteMr {
        if self.context.plan.op.is_addressed() {
            self.buffers.sink.remote()
        } else {
            RemoteMr::default()
        }
    }

    /// Makes `id` the thread's credit connection.
    pub fn attach_link(&mut self, id: &Arc<CmId>) -> Result<Arc<Qp>> {
        let settings = ChannelSettings {
            name: "the credit connection",
            message_bytes: credits::MESSAGE_BYTES,
            dialled: self.context.side == Side::Client,
            channel: self.queues.channel.as_ref(),
            label: Queues::LINK_LABEL,
        };
        Ok(self
            .link
            .insert(MessageChannel::new(id, &self.context.pd, &settings)?)
            .qp()
            .clone())
    }

    /// Gives `id` a queue pair for the connection at `index`. For an XRC receiver, says its SRQ's number.
    pub fn attach(&mut self, index: usize, role: Role, id: &Arc<CmId>) -> Result<(Arc<Qp>, u32)> {
        let RunContext {
            plan,
            side,
            pd,
            xrcd,
            ..
        } = &*self.context;
        let (pair, sends) = (
            self.queues.pair_of(index),
            role != Role::Receives && plan.sends(*side),
        );
        let receives = role != Role::Sends && plan.sends(side.other()) && plan.consumes_receives();
        let own_kind = match xrcd {
            Some(domain) => Some(SrqKind::Xrc {
                domain,
                cq: &pair.receive,
            }),
            None => plan.tags.map(|tags| SrqKind::TagMatching {
                tags,
                cq: &pair.receive,
            }),
        };
        let own_srq = own_kind
            .filter(|_| role == Role::Receives)
            .map(|kind| Srq::new(pd, plan.rx_depth, kind))
            .transpose()?;
        let settings = QpSettings {
            send_cq: &pair.send,
            receive_cq: &pair.receive,
            sends: if sends { plan.send_queue_size() } else { 1 },
            receives: if receives { plan.rx_depth } else { 1 },
            inline: if sends { plan.inline } else { 0 },
            srq: own_srq.as_ref().or(self.pool.as_ref()),
        };
        let (qp, endpoint) = (Qp::new(id, pd, &settings)?, &mut self.endpoints[index]);
        let srq_number = own_srq
            .as_ref()
            .filter(|_| xrcd.is_some())
            .map_or(Ok(0), |srq| srq.number())?;
        if sends {
            let (source, offset) = (
                &self.buffers.source,
                self.buffers.source_slots.first_offset(index),
            );
            endpoint.sends = Some(SendWrChain::new(
                &qp,
                send_kind(plan),
                plan.post_list,
                source,
                offset,
                plan.wire_size(),
            )?);
        }
        if sends && plan.announces_writes() {
            let mut list = SendWrChain::new(
                &qp,
                SendKind::Send,
                plan.post_list,
                &self.buffers.source,
                0,
                0,
            )?;
            list.places(plan.post_list)
                .for_each(|place| list.set_signalled(place, false));
            endpoint.announcements = Some(list);
        }
        if role != Role::Sends {
            endpoint.receives = Some((qp.clone(), own_srq));
        }
        if role == Role::Both && *side == Side::Server {
            self.receive_list(index, 0).post(1, || (0, None))?;
            self.hellos_left += 1;
        }
        Ok((qp, srq_number))
    }

    fn receive_list(&self, index: usize, bytes: u32) -> RecvWrChain {
        let (qp, own_srq) = self.endpoints[index]
            .receives
            .as_ref()
            .expect("the connection has been attached");
        let (sink, offset) = (
            &self.buffers.sink,
            if bytes > 0 {
                self.buffers.sink_slots.first_offset(index)
            } else {
                0
            },
        );
        match own_srq.as_ref().or(self.pool.as_ref()) {
            Some(srq) => RecvWrChain::for_srq(srq, sink, offset, bytes),
            None => RecvWrChain::for_qp(qp, sink, offset, bytes),
        }
    }

    /// The connection that this end dialled is up.
    pub fn established(
        &mut self,
        index: usize,
        peer: Option<&DatagramPeer>,
        srq_number: u32,
    ) -> Result<()> {
        let Endpoint {
            sends,
            announcements,
            ..
        } = &mut self.endpoints[index];
        let list = sends.as_mut().expect("the end that dials sends");
        match self.context.plan.transport {
            Transport::Ud => {
                let peer =
                    peer.ok_or_else(|| Error::failed("rdma_cm gave no address for datagrams"))?;
                list.set_destination(AddressHandle::new(&self.context.pd, peer)?);
            }
            Transport::Xrc => announcements
                .iter_mut()
                .chain([list])
                .for_each(|list| list.set_remote_srq(srq_number)),
            Transport::Rc => {}
        }
        Ok(())
    }

    /// Speaks first on each two-way connection, as iWARP requires of the end that dialled.
    pub fn send_hellos(&mut self) -> Result<()> {
        for list in self
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.sends)
            .filter(|_| !self.context.plan.has_unidirectional_qps())
        {
            SendWrChain::new(list.qp(), SendKind::Send, 1, &self.buffers.source, 0, 0)?.post(
                0,
                1,
                || (),
            )?;
            self.hellos_left += 1;
        }
        Ok(())
    }

    /// Polls for the hellos, and says how many have yet to complete.
    pub fn hellos_left(&mut self) -> Result<usize, Fault> {
        let mut found = Completions::with_room(16);
        for pair in &mut self.queues.pairs {
            let cq = if self.context.side == Side::Client {
                &mut pair.send
            } else {
                &mut pair.receive
            };
            while self.hellos_left > 0 && cq.poll(&mut found)? {
                if let Some(failed) = found.entries().iter().find(|hello| !hello.succeeded()) {
                    return Err(Fault::of_completion(failed, "a connection's first message"));
                }
                self.hellos_left = self.hellos_left.saturating_sub(found.entries().len());
            }
        }
        Ok(self.hellos_left)
    }

    /// Runs the loop on this thread, with the part that suits the transport.
    pub(super) fn work(self, scale: HostScale, signals: &WorkerSignals) -> Result<Shift> {
        let RunContext { plan, side, .. } = &*self.context.clone();
        let validator = RecvValidator::new(plan, *side, self.numbering, &self.buffers);
        let gets_messages = plan.sends(side.other()) && plan.consumes_receives();
        // A write's payload lands where the sender says, so its receive needs no buffer.
        let slots = Some(self.buffers.sink_slots).filter(|_| !plan.op.is_addressed());
        let list = |index| self.receive_list(index, slots.map_or(0, |slots| slots.size));
        let lists = (0..if gets_messages {
            self.endpoints.len()
        } else {
            0
        })
            .map(list);
        let rx_depth = plan.rx_depth.into();
        if plan.srq && gets_messages {
            let qp_numbers: Vec<u32> = self
                .endpoints
                .iter()
                .flat_map(|end| &end.receives)
                .map(|(qp, _)| qp.number())
                .collect();
            let recv_mode = Pooled::new(
                list(0),
                validator,
                &qp_numbers,
                rx_depth,
                slots.is_some() && plan.verify,
            );
            return self.work_with(recv_mode, scale, signals);
        }
        if plan.op == Op::Tagged {
            let recv_mode = Tagged::new(plan, lists.collect(), validator);
            return self.work_with(recv_mode, scale, signals);
        }
        let queues = lists.map(|list| NumberedQueue::new(list, slots)).collect();
        match plan.transport {
            Transport::Ud => {
                self.work_with(Datagrams::new(plan, queues, validator), scale, signals)
            }
            _ => self.work_with(
                Ordered {
                    queues,
                    validator,
                    rx_depth,
                },
                scale,
                signals,
            ),
        }
    }

    fn work_with<I: RecvMode + Send + 'static>(
        mut self,
        recv_mode: I,
        scale: HostScale,
        signals: &WorkerSignals,
    ) -> Result<Shift> {
        let (RunContext { plan, side, .. }, numbering) = (&*self.context, self.numbering);
        self.core.settle()?;
        let meter = LoopClock::new(HostClock::get(), scale);
        let (mut outbound, mut inbound) = (Vec::new(), Vec::new());
        for (index, endpoint) in self.endpoints.iter_mut().enumerate() {
            if let Some((list, journal)) = endpoint.sends.take().zip(endpoint.tx_journal.take()) {
                let pacer = Pacer::new(
                    plan,
                    *side,
                    numbering.connection(index),
                    meter.ticks_per_second(),
                );
                outbound.push(SendConnection::new(
                    plan,
                    list,
                    endpoint.announcements.take(),
                    journal,
                    pacer,
                ));
            }
            if plan.sends(side.other()) {
                inbound.push(RecvConnection::new(plan, endpoint.rx_journal.take()));
            }
        }
        let wr_builder = WrBuilder::new(plan, *side, numbering, &self.buffers, self.target);
        let sender = Sender::new(plan, *side, numbering, wr_builder, outbound, &meter);
        let receiver = Receiver::new(plan, numbering, inbound, recv_mode, &meter);
        let link = self.link.expect("the credit connection has been attached");
        let mut worker = Worker::new(plan, sender, receiver, self.queues, link, meter);
        worker.post_first_receives()?;
        Ok(Shift::work(
            worker,
            numbering,
            signals,
            (self.endpoints, self.core),
        ))
    }
}
