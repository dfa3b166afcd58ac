//! Connects a run's QPs by hand. Both ends list their QPs in the same order, so each is connected to the one in the same
//! place of the other end's list.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{ConnectionKey, Connector, DialledQps, create_qp, dialled_by, record_udp_ports};
use crate::connect::tcp::{ChosenPath, QpTraffic};
use crate::connect::{Purpose, udp_port};
use crate::engine::{DataQp, Fault, QpRole};
use crate::peer::control::Control;
use crate::peer::path_check::PathCheck;
use crate::peer::protocol::{Prepared, malformed};
use crate::peer::session::Session;
use crate::plan::{Plan, Side};
use crate::rdma::{GidType, Qp, QpOwner, QpType};
use crate::trace::{HostInfo, Setup, WarningKind};

/// perftest's, which is 67 ms.
const DEFAULT_ACK_TIMEOUT: u8 = 14;
/// With 268 ms for each of their eight tries, probes outlast a queue that the data QPs only just survive.
const MIN_PROBE_ACK_TIMEOUT: u8 = 16;

struct ListedQp {
    key: ConnectionKey,
    /// Whether this is the end that would dial it under rdma_cm. On a one-way connection, that end sends.
    is_dialled: bool,
    qp: DataQp,
}

pub struct HandConnector<'a> {
    path: &'a ChosenPath,
    qps: Vec<ListedQp>,
    dialled: DialledQps,
    creating: Duration,
    /// Of the data connections that this end dialled, if they are on RoCE v2.
    udp_ports: Vec<u16>,
}

impl<'a> HandConnector<'a> {
    /// Creates all of this end's QPs. `probes` is the one that it has already.
    pub fn new(
        control: &mut Control,
        path: &'a ChosenPath,
        probes: &Arc<Qp>,
        session: &mut Session,
    ) -> Result<Self, Fault> {
        let started = Instant::now();
        let context = session.context.clone();
        let mut dialled = DialledQps::default();
        let mut qps = vec![ListedQp {
            key: ConnectionKey {
                purpose: Purpose::Control,
                index: 0,
            },
            is_dialled: context.side == Side::Client,
            qp: DataQp {
                qp: probes.clone(),
                srq_number: 0,
            },
        }];
        for &side in Side::ALL {
            for key in dialled_by(session, side) {
                let is_dialled = side == context.side;
                let role = if is_dialled {
                    QpRole::Sends
                } else {
                    QpRole::Receives
                };
                let qp_type = match key.purpose {
                    Purpose::Data => context.plan.transport.into(),
                    _ => QpType::Rc,
                };
                let owner = QpOwner::ByHand(qp_type, path.qp_port());
                let qp = create_qp(session, key, role, owner).map_err(|error| error.within(key))?;
                if is_dialled {
                    dialled.note_created(key, &qp.qp);
                }
                qps.push(ListedQp {
                    key,
                    is_dialled,
                    qp,
                });
                control.note_progress();
                control.poll()?;
            }
        }
        Ok(Self {
            path,
            qps,
            dialled,
            creating: started.elapsed(),
            udp_ports: Vec::new(),
        })
    }
}

fn flow_label_of(key: ConnectionKey, plan: &Plan) -> u32 {
    let of_port = key.udp_port(plan).map(udp_port::label_of_port);
    of_port.or(plan.flow_label).unwrap_or(0)
}

fn traffic_of(key: ConnectionKey, session: &Session) -> QpTraffic {
    let plan = &session.context.plan;
    let data = QpTraffic {
        tos: plan.tos.unwrap_or(0),
        ack_timeout: plan.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT),
        outstanding_reads: key.outstanding_reads(plan),
        flow_label: flow_label_of(key, plan),
    };
    match key.purpose {
        Purpose::Data | Purpose::Credits => data,
        // As under rdma_cm, probes keep out of the data's traffic class, and so out of its queues.
        Purpose::Control => QpTraffic {
            tos: 0,
            ack_timeout: data.ack_timeout.max(MIN_PROBE_ACK_TIMEOUT),
            outstanding_reads: 0,
            ..data
        },
        Purpose::PathCheck => QpTraffic {
            ack_timeout: PathCheck::ack_timeout(&session.context.pd).unwrap_or(DEFAULT_ACK_TIMEOUT),
            ..data
        },
    }
}

impl Connector for HandConnector<'_> {
    fn announce(&self, prepared: &mut Prepared) {
        let numbers = |listed: &ListedQp| (listed.qp.qp.number(), listed.qp.srq_number);
        prepared.qps = self.qps.iter().map(numbers).collect();
    }

    fn connect(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        theirs: &Prepared,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Setup, Fault> {
        if theirs.qps.len() != self.qps.len() {
            return Err(malformed("it has another number of QPs").into());
        }
        let started = Instant::now();
        let context = session.context.clone();
        let total = self.qps.len() as u64;
        for ((listed, &(qp_num, srq_number)), made) in self.qps.iter().zip(&theirs.qps).zip(1..) {
            let path = self
                .path
                .for_qp(&context.plan, traffic_of(listed.key, session));
            (listed.qp.qp.connect_by_hand(&path, qp_num))
                .map_err(|error| self.path.refusal(&error))?;
            if listed.is_dialled {
                if listed.key.purpose == Purpose::Data
                    && self.path.gid().gid_type == GidType::RoceV2
                {
                    self.udp_ports
                        .push(udp_port::port_of_label(match path.flow_label {
                            0 => udp_port::label_of_qps(listed.qp.qp.number(), qp_num),
                            label => label,
                        }));
                }
                let peer = context
                    .plan
                    .transport
                    .is_datagram()
                    .then(|| path.datagram_peer(qp_num));
                (self
                    .dialled
                    .establish(session, listed.key, peer.as_ref(), srq_number))
                .map_err(|error| error.within(listed.key))?;
            }
            progress(made, total);
            control.note_progress();
            control.poll()?;
        }
        let connecting = started.elapsed();
        Ok(Setup {
            create_qp_ns: Some(self.creating.as_nanos() as u64 / (total - 1)),
            connect_ns: Some(connecting.as_nanos() as u64 / total),
            total_ns: Some((self.creating + connecting).as_nanos() as u64),
            ..Setup::default()
        })
    }

    fn dialled(&self) -> &DialledQps {
        &self.dialled
    }

    fn describe_in(&self, end: &mut HostInfo, session: &Session) -> Vec<WarningKind> {
        record_udp_ports(end, session, self.udp_ports.iter().copied().map(Some));
        let first_data = self
            .qps
            .iter()
            .filter(|it| it.key == ConnectionKey::FIRST_DATA);
        let listed = first_data
            .max_by_key(|it| it.is_dialled)
            .expect("a run has a connection");
        self.path
            .describe_in(end, &listed.qp.qp, listed.is_dialled, &session.context.plan)
    }
}
