//! The steps of a run, in the originals' order and with their progress lines.

use std::time::{Duration, Instant};

use super::cm_connections::CmConnections;
use super::connection::{CompatConnection, Poller};
use super::{CompatPlan, Tool, VendorLines};
use crate::clock::unix_now_ns;
use crate::engine::{Fault, Phase, ThreadUsage};
use crate::error::{Error, ErrorKind, Result};
use crate::os::Interrupt;
use crate::plan::{Direction, Side};
use crate::rdma::pause_before_first_send;
use crate::trace::{RunInfo, Trace};
use crate::units::format_duration;

/// The interval between reads of rdma_cm events. Each is a system call, so it is made only when a
/// round of polls found nothing.
const EVENT_CHECK_INTERVAL: Duration = Duration::from_millis(5);
/// How long to wait for CQEs still in flight after a disconnection, a failure or the last datagram.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// Runs this end, and passes each progress line to `print`. A failure is recorded in the trace,
/// with whatever was measured before it.
pub fn run(
    config: &CompatPlan,
    interrupt: &Interrupt,
    print: &mut dyn FnMut(&str),
) -> (Trace, Option<VendorLines>) {
    let mut trace = Trace::new(RunInfo::new(config.plan.clone(), unix_now_ns()));
    let mut run = match CmConnections::new(config, interrupt) {
        Ok(cm) => CompatRun {
            config,
            cm,
            poller: Poller::new(),
            phase: Phase::Connecting,
            deferred_lines: Vec::new(),
            print,
        },
        Err(error) => {
            trace.fail(error);
            return (trace, None);
        }
    };
    if let Err(fault) = run.run_steps() {
        trace.fail(run.diagnose(fault));
    }
    run.print_deferred_lines();
    let CmConnections {
        context,
        connections,
        setup,
        ..
    } = run.cm;
    trace.info.setup = setup;
    let lines =
        context.and_then(|context| context.conclude(config.side(), connections, &mut trace));
    (trace, lines)
}

struct CompatRun<'a> {
    config: &'a CompatPlan,
    cm: CmConnections<'a>,
    poller: Poller,
    phase: Phase,
    /// Progress lines to print after the transfer, since printing between a post and its poll would
    /// count as latency.
    deferred_lines: Vec<&'static str>,
    print: &'a mut dyn FnMut(&str),
}

impl CompatRun<'_> {
    fn print_deferred_lines(&mut self) {
        self.deferred_lines.drain(..).for_each(&mut self.print);
    }

    fn run_steps(&mut self) -> Result<(), Fault> {
        let tool = self.config.tool;
        let side = self.config.side();
        if side == Side::Server {
            self.cm.listen()?;
            (self.print)(&format!("{}: starting server", tool.label()));
            self.cm.accept_all()?;
        } else {
            (self.print)(&format!("{}: starting client", tool.label()));
            (self.print)(&format!("{}: connecting", tool.label()));
            self.cm.dial_all()?;
        }
        if self.config.count() > 0 {
            self.measure()?;
            self.print_deferred_lines();
        }
        self.cm.stop_listening();
        match tool {
            Tool::Ucmatose => self.disconnect(),
            Tool::Udaddy => {
                self.poll_for(DRAIN_TIME)?;
                self.poller.check_fault()
            }
        }
    }

    /// Transfers the messages and records this thread's CPU usage, even if the transfer fails.
    fn measure(&mut self) -> Result<(), Fault> {
        if let Some(context) = &self.cm.context
            && self.config.side() == self.config.tool.first_sender()
        {
            pause_before_first_send(context.pd.device());
        }
        let usage = ThreadUsage::start();
        let outcome = self.transfer();
        if let Some(context) = &mut self.cm.context {
            context.set_polling_cost(usage.finish(), self.poller.longest_gap());
        }
        outcome
    }

    fn transfer(&mut self) -> Result<(), Fault> {
        let tool = self.config.tool;
        if self.config.side() == tool.first_sender() {
            self.deferred_lines.push("initiating data transfers");
            self.post_all()?;
            if tool == Tool::Ucmatose {
                self.deferred_lines.push("completing sends");
            }
            self.await_all(Direction::Tx)?;
            self.deferred_lines.push("receiving data transfers");
            self.await_all(Direction::Rx)?;
        } else {
            self.deferred_lines.push("receiving data transfers");
            self.await_all(Direction::Rx)?;
            self.deferred_lines.push("sending replies");
            if tool == Tool::Udaddy {
                self.cm.stop_listening();
                for connection in &mut self.cm.connections {
                    connection.address_to_sender()?;
                }
            }
            self.post_all()?;
            self.await_all(Direction::Tx)?;
        }
        self.deferred_lines.push("data transfers complete");
        Ok(())
    }

    fn post_all(&mut self) -> Result<(), Fault> {
        self.phase = Phase::Sending;
        // A QP in the error state refuses posts. That is only a symptom: its CQEs give the cause.
        for connection in &mut self.cm.connections {
            connection
                .post_all(self.config.count())
                .map_err(Fault::symptom)?;
        }
        Ok(())
    }

    /// Polls every connection once, and returns whether there were any CQEs.
    fn poll_each(&mut self) -> Result<bool> {
        let mut found_any = false;
        for connection in &mut self.cm.connections {
            found_any |= connection.poll(self.config, &mut self.poller)?;
        }
        Ok(found_any)
    }

    /// Polls for `time`, and then for as long as CQEs keep coming, up to the plan's timeout.
    fn poll_for(&mut self, time: Duration) -> Result<(), Fault> {
        let until = Instant::now() + time;
        let deadline = Instant::now() + self.config.plan.timeout();
        loop {
            let is_over = Instant::now() >= until;
            if self.poll_each()? && Instant::now() < deadline {
                continue;
            }
            if is_over {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn first_incomplete(&self, direction: Direction) -> Option<&CompatConnection> {
        self.cm
            .connections
            .iter()
            .find(|connection| connection.completed(direction) < self.config.count())
    }

    fn await_all(&mut self, direction: Direction) -> Result<(), Fault> {
        self.phase = if direction == Direction::Tx {
            Phase::Sending
        } else {
            Phase::Receiving
        };
        let mut last_check = Instant::now();
        let mut last_progress = Instant::now();
        let mut has_progressed = false;
        // Posting every message takes a long time, which must not count as a gap between polls.
        self.poller.pause();
        while self.first_incomplete(direction).is_some() {
            self.poller.note_round();
            let found_any = self.poll_each()?;
            self.poller.check_fault()?;
            has_progressed |= found_any;
            if found_any || last_check.elapsed() < EVENT_CHECK_INTERVAL {
                continue;
            }
            // Idle time is counted only up to the previous check, so that a pause of this process
            // is not mistaken for a stall of the other end.
            let idle = last_check - last_progress;
            has_progressed |= self.cm.handle_events()? > 0;
            last_check = Instant::now();
            if std::mem::take(&mut has_progressed) {
                last_progress = last_check;
            } else {
                self.check_stall(direction, idle)?;
            }
        }
        Ok(())
    }

    /// The first connection whose other end disconnected before sending all of its messages.
    fn first_disconnected_early(&self) -> Option<&CompatConnection> {
        self.cm.connections.iter().find(|connection| {
            connection.peer_has_left && connection.completed(Direction::Rx) < self.config.count()
        })
    }

    fn check_stall(&self, direction: Direction, idle: Duration) -> Result<(), Fault> {
        let timeout = self.config.plan.timeout();
        // Sends can still be acknowledged, or fail with a better reason, after the other end has disconnected.
        let error = if self.first_disconnected_early().is_some() && idle >= DRAIN_TIME {
            Error::failed("the other end disconnected")
        } else if self.first_incomplete(direction).is_some() && idle >= timeout {
            Error::failed(format!("nothing happened for {}", format_duration(timeout)))
        } else {
            return Ok(());
        };
        Err(Fault::symptom(error.help(match self.config.tool {
            Tool::Ucmatose => {
                "give both ends the same -c, -C and -S, and see the other end's output"
            }
            Tool::Udaddy => {
                "give both ends the same -c, -C and -S; if they match, datagrams were lost, \
                 which `cqtrace run --transport ud` counts"
            }
        })))
    }

    fn disconnect(&mut self) -> Result<(), Fault> {
        self.phase = Phase::Disconnecting;
        if self.config.migrate {
            (self.print)("migrating to new event channel");
            self.cm.migrate()?;
        }
        let is_server = self.config.side() == Side::Server;
        let timeout = self.config.plan.timeout();
        if is_server {
            (self.print)("cmatose: disconnecting");
        }
        let mut last_progress = Instant::now();
        loop {
            let idle = last_progress.elapsed();
            let has_progressed = self.cm.handle_events()? > 0;
            // Keep polling, to detect an end that sends more messages than expected.
            self.poll_each()?;
            self.poller.check_fault()?;
            if self.cm.disconnect() {
                break;
            }
            if has_progressed {
                last_progress = Instant::now();
            } else if idle >= timeout {
                let message = format!(
                    "the other end did not disconnect within {}",
                    format_duration(timeout)
                );
                return Err(Error::failed(message)
                    .help("give both ends the same -c and -C, and see its output")
                    .into());
            }
            self.cm.wait_for_event(EVENT_CHECK_INTERVAL)?;
        }
        if is_server {
            (self.print)("disconnected");
        }
        Ok(())
    }

    /// Describes the first connection with messages outstanding, if the transfer had begun.
    fn describe_progress(&self) -> Option<String> {
        let mut connection = self.first_disconnected_early();
        if self.phase != Phase::Connecting {
            connection = connection
                .or_else(|| self.first_incomplete(Direction::Rx))
                .or_else(|| self.first_incomplete(Direction::Tx));
        }
        let connection = connection?;
        let number = connection.number();
        let count = self.config.count();
        let sent = connection.completed(Direction::Tx);
        let received = connection.completed(Direction::Rx);
        Some(format!(
            "connection {number} had received {received} of {count} messages, and sent {sent}"
        ))
    }

    /// Drains the CQs, whose remaining CQEs may show the real cause of `fault`, and returns the
    /// error to report.
    fn diagnose(&mut self, fault: Fault) -> Error {
        let is_interrupted = fault.error.kind() == ErrorKind::Interrupted;
        let mut error = fault.error.clone();
        self.poller.fault = Some(fault);
        if !self.cm.connections.is_empty()
            && self.poll_for(DRAIN_TIME).is_ok()
            && !is_interrupted
            && let Some(most_serious) = self.poller.fault.take()
        {
            error = most_serious.error;
        }
        if let Some(removal) = self.cm.removal_error()
            && !is_interrupted
        {
            error = removal;
        }
        if let Some(progress) = self.describe_progress() {
            error = error.noting(progress);
        }
        self.phase.prefix_failure(error)
    }
}
