//! One polling thread's CQs, MRs and QPs, while its connections are being made.

use std::sync::{Arc, OnceLock};

use super::buffers::Buffers;
use super::message::Numbering;
use super::queues::Queues;
use super::resources::{RecvQueue, SendQueue, WorkerResources};
use super::send_limits::check_send_queue;
use super::wr_builder::verbs_posting;
use super::{Capture, ChannelSettings, Core, Fault, Journal, MessageChannel, credits};
use crate::error::{Error, Result};
use crate::plan::{Direction, Plan, RelaxedOrdering, Side, Wait};
use crate::rdma::{
    AddressHandle, Addressing, Completions, DatagramPeer, Gpu, Pd, Placement, Posting, Qp, QpOwner,
    QpSettings, QpType, RemoteMr, ScatterToCqe, SendKind, SendWrChain, Srq, SrqKind, Xrcd,
    no_thread_domain,
};
use crate::trace::{RecordStore, Sampler};

/// The state that all of an end's polling threads share.
pub struct RunContext {
    pub plan: Plan,
    pub side: Side,
    pub pd: Arc<Pd>,
    pub capture: Capture,
    pub xrcd: Option<Arc<Xrcd>>,
    /// Opened with the first buffers, so that no GPU is used for a plan that exceeds a limit.
    placement: OnceLock<Placement>,
}

impl RunContext {
    /// Fails if the device cannot hold the plan's send queues.
    pub fn new(plan: Plan, side: Side, pd: &Arc<Pd>, capture: Capture) -> Result<Arc<Self>> {
        if plan.is_direct(side) {
            pd.device().check_direct()?;
        }
        if plan.sends(side) {
            check_send_queue(pd, &plan)?;
        }
        // With relaxed ordering, a write's last byte could arrive before the others.
        if plan.relaxed_ordering == Some(RelaxedOrdering::Off) || plan.polls_memory() {
            pd.disable_relaxed_ordering();
        }
        let xrcd = (plan.transport.properties().uses_xrc_domain)
            .then(|| Xrcd::open(pd.device()))
            .transpose()?;
        Ok(Arc::new(Self {
            plan,
            side,
            pd: pd.clone(),
            capture,
            xrcd,
            placement: OnceLock::new(),
        }))
    }

    fn open_placement(&self, tick: &mut impl FnMut() -> Result<()>) -> Result<&Placement> {
        if let Some(placement) = self.placement.get() {
            return Ok(placement);
        }
        let bytes = Buffers::total_bytes(&self.plan, self.side);
        let placement = Placement::open(self.plan.memory_of(self.side), bytes, tick)?;
        Ok(self.placement.get_or_init(|| placement))
    }

    /// The GPU that has this end's buffers, once there are any.
    pub fn gpu(&self) -> Option<&Gpu> {
        match self.placement.get()? {
            Placement::Gpu(gpu) => Some(gpu),
            Placement::Host | Placement::HugePages { .. } => None,
        }
    }
}

/// Which directions of its connection a QP carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpRole {
    Both,
    Sends,
    Receives,
}

/// A new data QP.
pub struct DataQp {
    pub qp: Arc<Qp>,
    /// On an XRC target, the SRQ number that the sender must put in its WRs. Otherwise 0.
    pub srq_number: u32,
}

/// The parts of one connection that have been created so far.
struct ConnectionSetup {
    send_qp: Option<Arc<Qp>>,
    /// On UD and XRC this is known only once the other end has accepted.
    addressing: Option<Addressing>,
    recv_queue: Option<RecvQueue>,
    tx_journal: Option<Journal>,
    rx_journal: Option<Journal>,
}

pub struct WorkerSetup {
    context: Arc<RunContext>,
    core: Core,
    /// The PDs of this thread's data QPs, and of its credit QP.
    qp_pd: Arc<Pd>,
    credit_pd: Arc<Pd>,
    numbering: Numbering,
    connections: Vec<ConnectionSetup>,
    credit_channel: Option<MessageChannel>,
    /// The SRQ that the thread's connections share with `--srq`.
    shared_srq: Option<Arc<Srq>>,
    queues: Queues,
    buffers: Buffers,
    scatter: ScatterToCqe,
    /// The other end's MR for this thread's writes, reads and atomics, or with `mr_per_connection` each connection's.
    pub targets: Vec<RemoteMr>,
    /// First messages whose CQEs are still to be polled. See [`Self::send_first_messages`].
    first_messages_left: usize,
}

impl WorkerSetup {
    /// `tick` is called now and then, since mapping the buffers and the records' memory can take
    /// seconds.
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
        let placement = context.open_placement(tick)?;
        // Memory is placed on the NUMA node of the core that first touches it.
        let _affinity = core.pin_temporarily()?;
        let numbering = Numbering {
            thread,
            threads: plan.threads,
            warmup: plan.warmup,
        };
        let count = plan.connections_of(thread).count();
        let sleeps = plan.wait == Wait::Event || plan.is_passive(*side);
        let queues = Queues::new(pd.device(), plan, *side, capture, count, sleeps)?;
        let buffers = Buffers::new(pd, placement, plan, *side, numbering, count, tick)?;
        let shared_srq = if plan.srq {
            Some(Srq::new(pd, count as u32 * plan.rx_depth, SrqKind::Basic)?)
        } else {
            None
        };

        // In a thread domain, mlx5 locks neither a QP nor its doorbell, and no other thread contends for that.
        let thread_domain = pd.for_one_thread();
        let (qp_pd, credit_pd) = match thread_domain {
            // libmlx5 posts the credits, and must not share a doorbell register with the direct path.
            Some(domain) if plan.is_direct(*side) => (domain, pd.clone()),
            None if plan.is_direct(*side) => return Err(no_thread_domain(pd.device())),
            Some(domain) => (domain.clone(), domain),
            None => (pd.clone(), pd.clone()),
        };

        let mut journal = |connection, direction| -> Result<Option<Journal>> {
            if !plan.has_stream(*side, direction) {
                return Ok(None);
            }
            let layout = capture.layout(direction);
            let words = layout.journal_words(plan, *side, direction, plan.max_count().unwrap_or(0));
            let writer = store.writer((connection, direction), words, tick)?;
            Ok(Some(Journal::new(
                writer,
                layout.clone(),
                Sampler::new(plan, connection),
            )))
        };
        let mut connections = Vec::with_capacity(count);
        for connection in plan.connections_of(thread) {
            connections.push(ConnectionSetup {
                send_qp: None,
                addressing: (QpType::from(plan.transport) == QpType::Rc)
                    .then_some(Addressing::Connected),
                recv_queue: None,
                tx_journal: journal(connection, Direction::Tx)?,
                rx_journal: journal(connection, Direction::Rx)?,
            });
        }
        Ok(Self {
            context: context.clone(),
            core,
            qp_pd,
            credit_pd,
            numbering,
            connections,
            credit_channel: None,
            shared_srq,
            queues,
            buffers,
            scatter: placement.scatter_to_cqe(),
            targets: vec![RemoteMr::default()],
            first_messages_left: 0,
        })
    }

    /// The MR that the other end's writes, reads and atomics address on this thread's connection at `index`.
    pub fn sink(&self, index: usize) -> RemoteMr {
        if self.context.plan.op.is_addressed() {
            let offset = self.buffers.sink_slots.first_offset(index);
            self.buffers.sink.remote_at(offset)
        } else {
            RemoteMr::default()
        }
    }

    /// How this thread posts its messages, if it has any, once its QPs exist.
    pub fn posting_name(&self) -> Option<&'static str> {
        let RunContext { plan, side, .. } = &*self.context;
        let qp = self.connections.first()?.send_qp.as_ref();
        Some(
            qp.filter(|_| plan.sends(*side))?
                .posting_name(plan.wire_size()),
        )
    }

    pub fn create_credit_qp(&mut self, owner: QpOwner) -> Result<Arc<Qp>> {
        let _affinity = self.core.pin_temporarily()?;
        let settings = ChannelSettings {
            name: "the credit connection",
            message_bytes: credits::MESSAGE_BYTES,
            dialled: self.context.side == Side::Client,
            channel: self.queues.channel.as_ref(),
            label: Queues::CREDIT_CQ_LABEL,
        };
        let channel = MessageChannel::new(owner, &self.credit_pd, &settings)?;
        Ok(self.credit_channel.insert(channel).qp().clone())
    }

    /// Creates a QP for this thread's connection at `index`.
    pub fn create_data_qp(&mut self, index: usize, role: QpRole, owner: QpOwner) -> Result<DataQp> {
        let RunContext {
            plan,
            side,
            pd,
            xrcd,
            ..
        } = &*self.context;
        // The provider first touches a queue as it creates it, which decides its NUMA node.
        let _affinity = self.core.pin_temporarily()?;
        let cqs = self.queues.pair_of(index);
        let sends = role != QpRole::Receives && plan.sends(*side);
        let receives =
            role != QpRole::Sends && plan.sends(side.other()) && plan.consumes_receives();
        let own_srq_kind = match (xrcd, plan.tags) {
            _ if role != QpRole::Receives => None,
            (Some(domain), _) => Some(SrqKind::Xrc {
                domain,
                cq: &cqs.receive,
            }),
            (None, Some(tags)) => Some(SrqKind::TagMatching {
                tags,
                cq: &cqs.receive,
            }),
            (None, None) => None,
        };
        let srq = match own_srq_kind {
            Some(kind) => Some(Srq::new(pd, plan.recv_queue_size(), kind)?),
            None => self.shared_srq.clone(),
        };
        let settings = QpSettings {
            send_cq: &cqs.send,
            receive_cq: &cqs.receive,
            sends: if sends { plan.send_queue_size() } else { 1 },
            receives: if receives { plan.rx_depth } else { 1 },
            inline: if sends { plan.inline_bytes() } else { 0 },
            srq: srq.as_ref(),
        };
        let posting = match sends {
            _ if plan.is_direct(*side) => Posting::Direct,
            true => verbs_posting(plan),
            false => Posting::List,
        };
        let qp = Qp::for_data(owner, &self.qp_pd, &settings, posting, self.scatter)?;
        if posting == Posting::Direct {
            let cqs = self.queues.pair_of_mut(index);
            cqs.send.read_directly(&qp, Direction::Tx)?;
            cqs.receive.read_directly(&qp, Direction::Rx)?;
        }
        let srq_number = match &srq {
            Some(srq) if xrcd.is_some() => srq.number()?,
            _ => 0,
        };

        let connection = &mut self.connections[index];
        if sends || role == QpRole::Both {
            connection.send_qp = Some(qp.clone());
        }
        if role != QpRole::Sends {
            let queue = connection.recv_queue.insert(RecvQueue {
                qp: qp.clone(),
                srq,
            });
            if role == QpRole::Both && *side == Side::Server {
                queue
                    .wr_chain(&self.buffers, index, 0)
                    .post(1, || (0, None))?;
                self.first_messages_left += 1;
            }
        }
        Ok(DataQp { qp, srq_number })
    }

    /// Records the destination of a connection that this end initiated, once the other end has
    /// accepted it.
    pub fn established(
        &mut self,
        index: usize,
        peer: Option<&DatagramPeer>,
        remote_srq: u32,
    ) -> Result<()> {
        let addressing = match QpType::from(self.context.plan.transport) {
            QpType::Rc => Addressing::Connected,
            QpType::Xrc => Addressing::Xrc { remote_srq },
            QpType::Ud => {
                let peer =
                    peer.ok_or_else(|| Error::failed("rdma_cm gave no address for datagrams"))?;
                Addressing::Datagram(Arc::new(AddressHandle::new(&self.context.pd, peer)?))
            }
        };
        self.connections[index].addressing = Some(addressing);
        Ok(())
    }

    /// Sends a zero-length message on each bidirectional QP, since iWARP requires the end that
    /// initiated a connection to send first.
    pub fn send_first_messages(&mut self) -> Result<()> {
        if self.context.plan.has_unidirectional_qps() {
            return Ok(());
        }
        for connection in &self.connections {
            // A client that only receives still sends this one.
            let receiving = connection.recv_queue.as_ref().map(|queue| &queue.qp);
            let Some(qp) = connection.send_qp.as_ref().or(receiving) else {
                continue;
            };
            let mut empty = SendWrChain::new(
                qp,
                &Addressing::Connected,
                SendKind::SEND,
                1,
                &self.buffers.source,
                0,
                0,
            )?;
            empty.post(0, 1)?;
            self.first_messages_left += 1;
        }
        Ok(())
    }

    /// Polls for the CQEs of the first messages, and returns how many have yet to complete.
    pub fn poll_first_messages(&mut self) -> Result<usize, Fault> {
        let mut cqes = Completions::with_capacity(16);
        for pair in &mut self.queues.pairs {
            let cq = if self.context.side == Side::Client {
                &mut pair.send
            } else {
                &mut pair.receive
            };
            while self.first_messages_left > 0 && cq.poll(&mut cqes)? > 0 {
                if let Some(failed) = cqes.entries().iter().find(|cqe| !cqe.succeeded()) {
                    return Err(Fault::of_completion(failed, "a connection's first message"));
                }
                self.first_messages_left = self.first_messages_left.saturating_sub(cqes.count());
            }
        }
        Ok(self.first_messages_left)
    }

    /// Completes the set-up. Fails if any connection has not been made.
    pub fn finish(self) -> Result<WorkerResources> {
        let missing = || {
            Error::failed("the run began before all of its connections were made")
                .help("this is a fault in cqtrace: please report it")
        };
        let RunContext { plan, side, .. } = &*self.context;
        let mut send_queues = Vec::new();
        let mut recv_queues = Vec::new();
        for connection in self.connections {
            if let Some(journal) = connection.tx_journal {
                let qp = connection.send_qp.ok_or_else(missing)?;
                let addressing = connection.addressing.ok_or_else(missing)?;
                send_queues.push(SendQueue {
                    qp,
                    addressing,
                    journal,
                });
            }
            if plan.sends(side.other()) {
                let queue = connection.recv_queue.ok_or_else(missing)?;
                recv_queues.push((queue, connection.rx_journal));
            }
        }
        Ok(WorkerResources {
            credit_channel: self.credit_channel.ok_or_else(missing)?,
            context: self.context,
            core: self.core,
            numbering: self.numbering,
            send_queues,
            recv_queues,
            queues: self.queues,
            buffers: self.buffers,
            targets: self.targets,
        })
    }
}
