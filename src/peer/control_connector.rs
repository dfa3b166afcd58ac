//! Makes the control connection: finds the server's address, and waits for it to be listening.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::Control;
use crate::connect::{Dialer, Route, Step};
use crate::connect::{PrivateData, Purpose, decode_rejection};
use crate::connect::{RouteOutcome, keep_trying};
use crate::error::{Error, Result};
use crate::os::Interrupt;
use crate::os::wait_for_input;
use crate::plan::Side;
use crate::rdma::{CmEvent, CmEventKind, ConnectParams, Device, EventChannel, Pd};
use crate::units::format_duration;

const NOT_A_SERVER: &str =
    "run `cqtrace serve` there, on this --port; for ucmatose, use `cqtrace ucmatose`";

pub struct ControlConnector<'a> {
    pub run: u64,
    pub timeout: Duration,
    pub interrupt: &'a Interrupt,
}

impl ControlConnector<'_> {
    /// `waiting` is called whenever nobody is listening yet.
    pub fn connect(
        &self,
        routes: Vec<Route>,
        mut waiting: impl FnMut(),
    ) -> Result<(Control, Arc<Pd>)> {
        let remedy = "start `cqtrace serve` there, with the same --port";
        keep_trying(
            routes,
            self.timeout,
            self.interrupt,
            remedy,
            |route, deadline| {
                let attempt = self.attempt(route, deadline)?;
                if matches!(attempt, RouteOutcome::NobodyListening) {
                    waiting();
                }
                Ok(attempt)
            },
        )
    }

    fn attempt(&self, route: Route, deadline: Instant) -> Result<RouteOutcome<(Control, Arc<Pd>)>> {
        // The last try may start just before the deadline, and deserves its answer.
        let deadline = deadline.max(Instant::now() + Duration::from_secs(1));
        let channel = EventChannel::new()?;
        let mut dialer = Dialer::new(&channel, self.timeout.min(Duration::from_secs(4)));
        let (mut step, mut prepared) = (dialer.start((), route), None);
        loop {
            match step {
                Err(error) => return Ok(RouteOutcome::Unreachable(error)),
                Ok(Step::Wait) => {}
                Ok(Step::Prepare((), id)) => {
                    let pd = Pd::new(&Device::of(&id)?)?;
                    let control = Control::new(Side::Client, &id, &pd, &channel, self.timeout)?;
                    let greeting = PrivateData {
                        purpose: Purpose::Control,
                        run: self.run,
                        index: 0,
                    }
                    .encode();
                    let params = ConnectParams {
                        private_data: &greeting,
                        ..ConnectParams::default()
                    };
                    step = Ok(dialer.connect(control.qp(), params)?);
                    prepared = Some((control, pd));
                    continue;
                }
                Ok(Step::Established((), _, event)) => {
                    PrivateData::decode(&event.private_data)
                        .map_err(|stranger| stranger.error(listener(&route), NOT_A_SERVER))?;
                    let (mut control, pd) = prepared.expect("it had a queue pair to connect");
                    control.watchdog.heard();
                    control.watchdog.note_progress();
                    return Ok(RouteOutcome::Connected((control, pd)));
                }
                Ok(Step::Refused((), event)) if event.means_no_listener() => {
                    return Ok(RouteOutcome::NobodyListening);
                }
                Ok(Step::Refused((), event)) => return Err(refusal(&route, &event)),
            }
            step = loop {
                self.interrupt.check()?;
                if let Some(event) = channel.next_event()? {
                    break dialer.advance(event);
                }
                let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                    let waited = format_duration(self.timeout);
                    break Err(Error::failed(format!("{} did not answer a connection request within {waited}", route.to.ip()))
                        .help("check that it has an RDMA device at that address, that its server is not frozen, and that the link is up"));
                };
                wait_for_input([channel.as_fd(), self.interrupt.as_fd()], left)?;
            };
        }
    }
}

fn listener(route: &Route) -> String {
    format!("the program on {} port {}", route.to.ip(), route.to.port())
}

/// Why a request on this route was not accepted.
pub fn refusal(route: &Route, event: &CmEvent) -> Error {
    const BY_THE_PROGRAM: i32 = 28;
    match decode_rejection(&event.private_data) {
        Ok(reason) => reason.within(format_args!("{} refused the connection", route.to.ip())),
        Err(stranger) if PrivateData::is_from_cqtrace(&event.private_data) => {
            stranger.error(listener(route), NOT_A_SERVER)
        }
        Err(_)
            if matches!(event.kind, CmEventKind::Rejected) && matches!(-event.status, libc::ECONNRESET)
                || event.status == BY_THE_PROGRAM =>
        {
            Error::failed(format!(
                "{} rejected the connection without a reason: it is not cqtrace, or it has just ended",
                listener(route)
            ))
            .help(NOT_A_SERVER)
        }
        Err(_) => {
            Error::failed(format!("cannot connect to {} port {}: {}", route.to.ip(), route.to.port(), event.cause()))
                .help("check that the server is running, and that the link is up")
        }
    }
}
