//! Makes the control connection: finds the server's address, and waits for it to be listening.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::{Control, Endpoint, FrameQp, RdmaControl, control_over_tcp};
use crate::connect::tcp::{self, LocalPort};
use crate::connect::{
    DialOutcome, DialRequest, Dialer, PrivateData, Purpose, Route, RouteOutcome,
    connect_with_retries, decode_rejection,
};
use crate::error::{Error, Result};
use crate::os::{Interrupt, wait_for_input};
use crate::plan::Side;
use crate::rdma::{CmEvent, CmId, DeviceName, EventChannel};
use crate::units::format_duration;

const NOT_A_SERVER: &str =
    "run `cqtrace serve` there, on this --port; for ucmatose, use `cqtrace ucmatose`";
const KERNEL_REJECTIONS: &str = "If it is running, check that its --bind or --device has this \
    address, that it is in this address's network namespace and can open its device, that the \
    route back uses the same interface, and that both hosts use the same RoCE version";

pub struct ControlConnector<'a> {
    pub run: u64,
    pub timeout: Duration,
    pub interrupt: &'a Interrupt,
}

impl ControlConnector<'_> {
    /// `waiting` is called whenever nobody is listening yet.
    pub fn over_cm(
        &self,
        routes: Vec<Route>,
        waiting: impl FnMut(),
    ) -> Result<(Control, Endpoint)> {
        let remedy = "start `cqtrace serve` there, with the same --port";
        self.retrying(routes, remedy, waiting, |route, deadline| {
            self.attempt(route, deadline)
        })
    }

    /// `ports` are those that this end offers.
    pub fn over_tcp(
        &self,
        routes: Vec<Route>,
        ports: &[LocalPort],
        peer_device: Option<&DeviceName>,
        waiting: impl FnMut(),
    ) -> Result<(Control, Endpoint)> {
        let remedy = "start `cqtrace serve --tcp` there, with the same --port";
        let (stream, path) = self.retrying(routes, remedy, waiting, |route, deadline| {
            tcp::dial(
                route,
                self.run,
                ports,
                peer_device,
                deadline,
                self.interrupt,
            )
        })?;
        let probes = FrameQp::for_probes(Side::Client, &path)?;
        Ok(control_over_tcp(
            Side::Client,
            stream,
            path,
            probes,
            self.timeout,
        ))
    }

    fn retrying<T>(
        &self,
        routes: Vec<Route>,
        remedy: &str,
        mut waiting: impl FnMut(),
        attempt: impl Fn(Route, Instant) -> Result<RouteOutcome<T>>,
    ) -> Result<T> {
        connect_with_retries(
            routes,
            self.timeout,
            self.interrupt,
            remedy,
            |route, deadline| {
                let attempt = attempt(route, deadline)?;
                if matches!(attempt, RouteOutcome::NobodyListening) {
                    waiting();
                }
                Ok(attempt)
            },
        )
    }

    fn attempt(
        &self,
        route: Route,
        deadline: Instant,
    ) -> Result<RouteOutcome<(Control, Endpoint)>> {
        let channel = EventChannel::new()?;
        let mut dialer = Dialer::new(&channel, self.timeout.min(Duration::from_secs(4)));
        let is_resolved = Cell::new(false);
        let mut prepared = None;
        let mut prepare = |(), id: &Arc<CmId>| {
            is_resolved.set(true);
            let (_, endpoint) = prepared.insert(RdmaControl::open(
                Side::Client,
                id,
                &channel,
                None,
                self.timeout,
            )?);
            let private_data = PrivateData {
                purpose: Purpose::Control,
                run: self.run,
                index: 0,
            }
            .encode();
            Ok(DialRequest {
                qp: endpoint.qp.clone(),
                private_data,
                outstanding_reads: 0,
            })
        };
        let mut progress = dialer.start((), route).map(|()| None);
        let outcome = loop {
            match progress {
                Ok(Some(outcome)) => break outcome,
                Ok(None) => {}
                Err(error) if is_resolved.get() => return Err(error),
                Err(error) => return Ok(RouteOutcome::Unreachable(suggesting_tcp(error))),
            }
            let Some(event) = self.next_event(&channel, deadline)? else {
                return Ok(RouteOutcome::Unreachable(suggesting_tcp(
                    self.unanswered(&route),
                )));
            };
            progress = dialer.advance(event, &mut prepare);
        };
        match outcome {
            DialOutcome::Established { event, .. } => {
                PrivateData::decode(&event.private_data)
                    .map_err(|foreign| foreign.error(listener(&route), NOT_A_SERVER))?;
                let (mut control, endpoint) = prepared.expect("it had a QP to connect");
                control.note_peer_alive();
                control.note_progress();
                Ok(RouteOutcome::Connected((control, endpoint)))
            }
            DialOutcome::Refused { event, .. } if event.means_no_listener() => {
                Ok(RouteOutcome::NobodyListening)
            }
            DialOutcome::Refused { event, .. } => Err(refusal(&route, &event)),
        }
    }

    fn next_event(
        &self,
        channel: &Arc<EventChannel>,
        deadline: Instant,
    ) -> Result<Option<CmEvent>> {
        // Each step gets time for its answer, even if the try began just before the deadline or creating the QP was slow.
        let deadline = deadline.max(Instant::now() + Duration::from_secs(1));
        loop {
            self.interrupt.check()?;
            let left = deadline.saturating_duration_since(Instant::now());
            let event = channel.next_event()?;
            if event.is_some() || left.is_zero() {
                return Ok(event);
            }
            wait_for_input([channel.as_fd(), self.interrupt.as_fd()], left)?;
        }
    }

    fn unanswered(&self, route: &Route) -> Error {
        let waited = format_duration(self.timeout);
        let to = route.to.ip();
        Error::failed(format!(
            "{to} did not answer a connection request within {waited}"
        ))
        .help(route.help_or(
            "check that it has an RDMA device at that address, that its server is not frozen, \
             and that the link is up",
        ))
    }
}

/// For an address that rdma_cm cannot reach.
fn suggesting_tcp(error: Error) -> Error {
    match error.remedy() {
        Some(remedy) if !remedy.contains("--connect tcp") => {
            let remedy = format!(
                "{remedy}. To dial any of the server's addresses, use `serve --tcp` and `--connect tcp`"
            );
            error.help(remedy)
        }
        _ => error,
    }
}

fn listener(route: &Route) -> String {
    format!("the program on {} port {}", route.to.ip(), route.to.port())
}

/// Why a request on this route was not accepted.
pub fn refusal(route: &Route, event: &CmEvent) -> Error {
    let (to, port) = (route.to.ip(), route.to.port());
    match decode_rejection(&event.private_data) {
        Ok(reason) => reason.within(format_args!("{to} refused the connection")),
        Err(foreign) if PrivateData::is_from_cqtrace(&event.private_data) => {
            foreign.error(listener(route), NOT_A_SERVER)
        }
        Err(_) if event.is_plain_rejection() => Error::failed(format!(
            "{to} port {port} rejected the connection without a reason: the program there is \
             not cqtrace or has just ended, or that host's kernel did not pass the request on"
        ))
        .help(route.help_or(&format!("{NOT_A_SERVER}. {KERNEL_REJECTIONS}"))),
        Err(_) => {
            let usual = if event.means_invalid_gid() {
                "check that both hosts use the same RoCE version (`cma_roce_mode`) and VLAN, \
                 and that the server has a route back"
            } else {
                "check that the server is running, and that the link is up"
            };
            Error::failed(format!(
                "cannot connect to {to} port {port}: {}",
                event.cause()
            ))
            .help(route.help_or(usual))
        }
    }
}
