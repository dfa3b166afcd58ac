//! The client's steps before the first message: agreeing on a plan, allocating, and connecting.

use std::time::Duration;

use super::{ClientRun, Destination, Observer};
use crate::engine::{Fault, Phase};
use crate::error::{Error, Result};
use crate::os::host_name;
use crate::peer::control::{Control, Endpoint, ProbeBurst, Way};
use crate::peer::data_connector::{prepare_connections, take_targets};
use crate::peer::fetch_space::FetchSpace;
use crate::peer::limits::{Ledger, Limits};
use crate::peer::mtu::MtuMismatch;
use crate::peer::path_check::PathCheck;
use crate::peer::protocol::{ClientFeatures, Message};
use crate::peer::session::{EndSettings, Session};
use crate::plan::{LinkLayer, Pattern, Plan, PlanSupport, Side, Transport};
use crate::trace::WarningKind;

fn no_udp_ports(device: &str) -> Error {
    Error::unsupported(format!("--udp-port cannot choose the UDP source port on {device}")).help(
        "it needs RoCE v2, Linux 5.8 or later, and a driver other than bnxt_re or mlx4: leave it out",
    )
}

impl<O: Observer> ClientRun<'_, O> {
    /// Learns what the server and its device can do, and sends it a plan that both ends can run.
    fn agree_on_plan(&mut self, control: &mut Control, endpoint: &Endpoint) -> Result<Plan, Fault> {
        let pd = &endpoint.pd;
        self.enter(Phase::AgreeingOnPlan);
        let is_remote = matches!(self.client.destination, Destination::Host { .. });
        let features = ClientFeatures {
            path_check: is_remote && pd.device().max_outstanding_reads() > 0,
            spooled_frames: true,
        };
        // This is sent first, since the server uses its default timeout until it has the client's.
        control.send(&Message::Hello {
            host: host_name(),
            timeout_ns: self.request.plan.timeout_ns,
            features,
        })?;
        let port = self.trace.info.client.insert(endpoint.describe()?).port;
        let ours = pd.caps(port)?;
        if self.request.plan.udp_port.is_some() && pd.device().port(port)?.link != LinkLayer::Roce {
            return Err(no_udp_ports(&ours.name).into());
        }
        let (server, theirs, supports) = match control.receive()? {
            Message::Welcome {
                end,
                caps,
                supports,
            } => (end, caps, supports),
            other => return Err(other.unexpected().into()),
        };
        control.set_peer_host(&server.host);
        self.server_is_first_release = supports.is_none();
        let server = self.trace.info.server.insert(*server);
        if let Some(mtu) = endpoint.imposed_mtu()?
            && server.link_layer() == Some(LinkLayer::Roce)
        {
            self.mtus = MtuMismatch::between(mtu, server.mtu);
        }

        let mut plan = self.request.fit(&[&ours, &theirs])?;
        // In ping-pong the client sees every loss itself, as a missing reply.
        plan.reports_loss = self.observer.has_intervals()
            && plan.transport.can_lose()
            && plan.pattern != Pattern::Pingpong;
        self.trace.info.plan = plan.clone();
        supports
            .unwrap_or_else(PlanSupport::of_first_release)
            .check(&plan, &server.versions.cqtrace)?;
        if let Some(mtus) = self.mtus {
            mtus.check(&plan)?;
            if let Some(limit) = mtus.control_limit() {
                control.limit_packets_to(limit);
                if self.server_is_first_release
                    && plan.streams().any(|(side, _)| side == Side::Server)
                {
                    return Err(mtus.records_error().into());
                }
            }
        }
        plan.check_device(&ours)?;
        if let Some(asked) = self.request.inline.filter(|asked| *asked > plan.inline) {
            let in_force = plan.inline;
            self.trace
                .warn(&WarningKind::InlineReduced { asked, in_force });
        }
        control.send(&Message::Plan(Box::new(plan.clone())))?;
        Ok(plan)
    }

    /// A server of release 0.1.0 sets no ToS on the XRC connections that it dials, and does not say so.
    fn check_first_releases_tos(&mut self) {
        let plan = &self.trace.info.plan;
        if let Some(tos) = plan.tos
            && self.server_is_first_release
            && plan.transport == Transport::Xrc
            && plan.sends(Side::Server)
        {
            self.server_ignores_tos = true;
            self.trace.warn(&WarningKind::TosNotApplied {
                tos,
                reason: "the server's release does not set it on the XRC messages that it sends",
            });
        }
    }

    pub(super) fn set_up(
        &mut self,
        control: &mut Control,
        endpoint: &Endpoint,
    ) -> Result<(Session, FetchSpace), Fault> {
        let pd = &endpoint.pd;
        let plan = self.agree_on_plan(control, endpoint)?;

        self.enter(Phase::Allocating);
        let prepared = match control.receive()? {
            Message::Prepared(prepared) => prepared,
            other => return Err(other.unexpected().into()),
        };
        let host = &self.client.host;
        let end = self.trace.info.client.as_mut().expect("just described");
        let settings = EndSettings {
            side: Side::Client,
            host,
            reservation: &Ledger::new(Limits::none()).admit(self.run)?,
            has_intervals: self.observer.has_intervals(),
        };
        let mut session = Session::prepare(control, plan, pd, settings, end)?;
        let space = FetchSpace::reserve(&host.spool, session.own_records(), prepared.record_bytes)?;
        session.path_check = prepared
            .path_check
            .map(|target| PathCheck::new(pd, target))
            .transpose()?;

        self.enter(Phase::MakingConnections);
        take_targets(&mut session, &prepared)?;
        let mut connector = prepare_connections(control, endpoint, &mut session, self.run)?;
        let mut made = |made, total| self.observer.progress(self.phase.name(), made, Some(total));
        self.trace.info.setup = connector.connect(control, &mut session, &prepared, &mut made)?;
        let end = self.trace.info.client.as_mut().expect("described");
        end.posting = session.posting_name();
        for warning in connector.describe_in(end, &session) {
            self.trace.warn(&warning);
        }
        let end = self.trace.info.client.as_ref().expect("described");
        if (self.request.plan.udp_port).is_some_and(|asked| end.udp_ports.first() != Some(&asked)) {
            return Err(no_udp_ports(&end.device).into());
        }
        self.check_first_releases_tos();
        connector.wait_for(&Message::Connected, control, &mut session)?;
        if let Way::ByHand(path) = &endpoint.way {
            // Nothing has crossed this path yet, so a wrong choice of port or GID first shows here.
            let explain = |fault: Fault| match fault.is_undelivered {
                true => path.silence().into(),
                false => fault,
            };
            control
                .probe_clock(&ProbeBurst::UNDER_LOAD)
                .map_err(explain)?;
        }
        session.exchange_first_messages(control)?;
        let mut qps = connector.dialled().addresses(&session, &prepared);
        self.observer.connected(&self.trace.info, &mut qps);
        drop(qps);

        self.enter(Phase::ProbingClocks);
        self.probe(control, &ProbeBurst::IDLE)?;
        while !self.observer.may_start() {
            control.note_progress();
            control.poll()?;
            control.wait(None, Duration::from_millis(1))?;
        }
        Ok((session, space))
    }
}
