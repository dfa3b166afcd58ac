//! The steps of a test, in the originals' order and with their progress lines.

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

/// Reading events is a system call, so it is done this seldom, and only when nothing has completed.
const EVENT_CHECKS: Duration = Duration::from_millis(5);
/// For completions that are already on their way: after a disconnection, a failure, or the last datagram.
const STRAGGLERS: Duration = Duration::from_millis(100);

/// Runs this end, giving each progress line to `say`. Any failure is in the trace, beside what was measured.
pub fn run(
    test: &CompatPlan,
    interrupt: &Interrupt,
    say: &mut dyn FnMut(&str),
) -> (Trace, Option<VendorLines>) {
    let mut trace = Trace::new(RunInfo::new(test.plan.clone(), unix_now_ns()));
    let mut script = match CmConnections::new(test, interrupt) {
        Ok(board) => CompatRun {
            test,
            board,
            poller: Poller::new(),
            phase: Phase::Connecting,
            held_lines: Vec::new(),
            say,
        },
        Err(error) => {
            trace.fail(error);
            return (trace, None);
        }
    };
    if let Err(fault) = script.perform() {
        trace.fail(script.explain(fault));
    }
    script.say_held_lines();
    let CmConnections {
        context,
        connections,
        setup,
        ..
    } = script.board;
    trace.facts.setup = setup;
    let lines = context.and_then(|context| context.conclude(test.side(), connections, &mut trace));
    (trace, lines)
}

struct CompatRun<'a> {
    test: &'a CompatPlan,
    board: CmConnections<'a>,
    poller: Poller,
    phase: Phase,
    /// Printed once the messages have moved, since printing between a post and its poll would count as latency.
    held_lines: Vec<&'static str>,
    say: &'a mut dyn FnMut(&str),
}

impl CompatRun<'_> {
    fn say_held_lines(&mut self) {
        self.held_lines.drain(..).for_each(&mut self.say);
    }

    fn perform(&mut self) -> Result<(), Fault> {
        let (tool, side) = (self.test.tool, self.test.side());
        if side == Side::Server {
            self.board.listen()?;
            (self.say)(&format!("{}: starting server", tool.label()));
            self.board.accept_all()?;
        } else {
            (self.say)(&format!("{}: starting client", tool.label()));
            (self.say)(&format!("{}: connecting", tool.label()));
            self.board.dial_all()?;
        }
        if self.test.count() > 0 {
            self.measure()?;
            self.say_held_lines();
        }
        self.board.stop_listening();
        match tool {
            Tool::Ucmatose => self.part(),
            Tool::Udaddy => self
                .poll_for(STRAGGLERS)
                .and_then(|()| self.poller.fault.take().map_or(Ok(()), Err)),
        }
    }

    /// Moves the messages, and records what that cost this thread, whether or not it succeeded.
    fn measure(&mut self) -> Result<(), Fault> {
        if let Some(context) = &self.board.context
            && self.test.side() == self.test.tool.first_sender()
        {
            pause_before_first_send(context.pd.device());
        }
        let usage = ThreadUsage::start();
        let outcome = self.move_messages();
        if let Some(context) = &mut self.board.context {
            context.set_polling_cost(usage.finish(), self.poller.longest_gap());
        }
        outcome
    }

    fn move_messages(&mut self) -> Result<(), Fault> {
        let tool = self.test.tool;
        if self.test.side() == tool.first_sender() {
            self.held_lines.push("initiating data transfers");
            self.post_all()?;
            self.held_lines
                .extend((tool == Tool::Ucmatose).then_some("completing sends"));
            self.await_all(Direction::Tx)?;
            self.held_lines.push("receiving data transfers");
            self.await_all(Direction::Rx)?;
        } else {
            self.held_lines.push("receiving data transfers");
            self.await_all(Direction::Rx)?;
            self.held_lines.push("sending replies");
            if tool == Tool::Udaddy {
                self.board.stop_listening();
                self.board
                    .connections
                    .iter_mut()
                    .try_for_each(CompatConnection::address_to_sender)?;
            }
            self.post_all()?;
            self.await_all(Direction::Tx)?;
        }
        self.held_lines.push("data transfers complete");
        Ok(())
    }

    fn post_all(&mut self) -> Result<(), Fault> {
        self.phase = Phase::Sending;
        // A queue pair that has failed refuses posts, and its completions say why.
        self.board
            .connections
            .iter_mut()
            .try_for_each(|each| each.post_all(self.test.count()))
            .map_err(Fault::symptom)
    }

    /// Says whether anything had completed.
    fn poll_each(&mut self) -> Result<bool> {
        self.board
            .connections
            .iter_mut()
            .try_fold(false, |any, each| {
                Ok(any | each.poll(self.test, &mut self.poller)?)
            })
    }

    fn poll_for(&mut self, time: Duration) -> Result<(), Fault> {
        let (until, longest) = (
            Instant::now() + time,
            Instant::now() + self.test.plan.timeout(),
        );
        loop {
            let is_over = Instant::now() >= until;
            if self.poll_each()? && Instant::now() < longest {
                continue;
            }
            if is_over {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn laggard(&self, direction: Direction) -> Option<&CompatConnection> {
        self.board
            .connections
            .iter()
            .find(|connection| connection.done(direction) < self.test.count())
    }

    fn await_all(&mut self, direction: Direction) -> Result<(), Fault> {
        self.phase = if direction == Direction::Tx {
            Phase::Sending
        } else {
            Phase::Receiving
        };
        let (mut checked, mut moved, mut has_moved) = (Instant::now(), Instant::now(), false);
        // Posting all messages takes long, and is no pause of the polling.
        self.poller.pause();
        while self.laggard(direction).is_some() {
            self.poller.note_round();
            let found_any = self.poll_each()?;
            self.poller.fault.take().map_or(Ok(()), Err)?;
            has_moved |= found_any;
            if found_any || checked.elapsed() < EVENT_CHECKS {
                continue;
            }
            // Time is counted only up to the last look, so a pause of this process never passes for the other's silence.
            let silence = checked - moved;
            has_moved |= self.board.take_events()?;
            checked = Instant::now();
            if std::mem::take(&mut has_moved) {
                moved = checked;
            } else {
                self.check_silence(direction, silence)?;
            }
        }
        Ok(())
    }

    /// A connection whose other end has left without sending all.
    fn deserted(&self) -> Option<&CompatConnection> {
        self.board
            .connections
            .iter()
            .find(|each| each.peer_has_left && each.done(Direction::Rx) < self.test.count())
    }

    fn check_silence(&self, direction: Direction, silence: Duration) -> Result<(), Fault> {
        let timeout = self.test.plan.timeout();
        // Sends can still be acknowledged, or fail with a better reason, after the other end has disconnected.
        let error = if self.deserted().is_some() && silence >= STRAGGLERS {
            Error::failed("the other end disconnected")
        } else if self.laggard(direction).is_some() && silence >= timeout {
            Error::failed(format!("nothing happened for {}", format_duration(timeout)))
        } else {
            return Ok(());
        };
        Err(Fault::symptom(error.help(match self.test.tool {
            Tool::Ucmatose => {
                "give both ends the same -c, -C and -S, and see the other end's output"
            }
            Tool::Udaddy => {
                "give both ends the same -c, -C and -S; if they have, datagrams were lost, \
                 which `cqtrace run --transport ud` counts"
            }
        })))
    }

    fn part(&mut self) -> Result<(), Fault> {
        self.phase = Phase::Disconnecting;
        if self.test.migrate {
            (self.say)("migrating to new event channel");
            self.board.migrate()?;
        }
        let (is_server, timeout) = (self.test.side() == Side::Server, self.test.plan.timeout());
        if is_server {
            (self.say)("cmatose: disconnecting");
        }
        let mut moved = Instant::now();
        loop {
            let silence = moved.elapsed();
            let has_moved = self.board.take_events()?;
            // A message too many may yet arrive.
            self.poll_each()?;
            self.poller.fault.take().map_or(Ok(()), Err)?;
            if self.board.disconnect() {
                break;
            }
            if has_moved {
                moved = Instant::now();
            } else if silence >= timeout {
                let message = format!(
                    "the other end did not disconnect within {}",
                    format_duration(timeout)
                );
                return Err(Error::failed(message)
                    .help("give both ends the same -c and -C, and see its output")
                    .into());
            }
            self.board.nap(EVENT_CHECKS)?;
        }
        if is_server {
            (self.say)("disconnected");
        }
        Ok(())
    }

    /// The first connection that had messages left, once they had begun to move.
    fn how_far(&self) -> Option<String> {
        let behind = |direction| {
            self.laggard(direction)
                .filter(|_| self.phase != Phase::Connecting)
        };
        let connection = self
            .deserted()
            .or_else(|| behind(Direction::Rx))
            .or_else(|| behind(Direction::Tx))?;
        let (number, count) = (connection.number(), self.test.count());
        let [sent, received] =
            [Direction::Tx, Direction::Rx].map(|direction| connection.done(direction));
        Some(format!(
            "connection {number} had received {received} of {count} messages, and sent {sent}"
        ))
    }

    /// Records what else has completed, among which may be the real cause.
    fn explain(&mut self, fault: Fault) -> Error {
        let is_interrupted = fault.error.kind() == ErrorKind::Interrupted;
        let mut error = fault.error.clone();
        self.poller.fault = Some(fault);
        if !self.board.connections.is_empty()
            && self.poll_for(STRAGGLERS).is_ok()
            && !is_interrupted
        {
            error = self
                .poller
                .fault
                .take()
                .map_or(error, |gravest| gravest.error);
        }
        error = self
            .board
            .removal()
            .filter(|_| !is_interrupted)
            .unwrap_or(error);
        if let Some(progress) = self.how_far() {
            error = error.noting(progress);
        }
        self.phase.prefix_failure(error)
    }
}
