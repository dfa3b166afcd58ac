//! One rank's schedule: it sends when it is its turn, and reports if no lower rank can.

use std::time::{Duration, Instant};

use super::interface::{RankInterface, dialled_from};
use super::liveness::{Liveness, MAX_POLL_INTERVAL, RankStatus, WaitOutcome};
use super::rails::are_paired;
use super::shared_dir::{Member, RunEntry, SharedDir};
use super::{Rank, Topology};
use crate::clock::unix_now_ns;
use crate::error::{Error, Result};
use crate::output::{ProgressDisplay, print_error};
use crate::peer::{Client, Destination, HostSettings, Observer};
use crate::report::Source;
use crate::stats::Outcome;
use crate::trace::{RunInfo, Trace};

/// In an incast, a sender reaches this step once it is connected.
const READY: u32 = 1;
const FINISHED: u32 = u32::MAX - 1;
pub const REPORTED: u32 = u32::MAX;
/// How far ahead an incast's target sets the start, so that every sender has read it in time.
const START_DELAY: Duration = Duration::from_millis(500);

/// A rank that has joined and is listening.
pub struct RankRun<'a> {
    pub rank: &'a Rank,
    pub shared_dir: &'a SharedDir,
    pub liveness: &'a Liveness<'a>,
    pub local: RankInterface,
    pub member: &'a Member,
    pub host: HostSettings,
}

pub enum Conclusion {
    /// This rank reported on the mesh, and exits with this verdict.
    Reported(Result<()>),
    AnotherRankReported,
}

impl RankRun<'_> {
    pub fn measure(&self) -> Result<()> {
        let own = self.rank.launch.rank;
        let schedule = self.rank.schedule;
        self.liveness.reach(0)?;
        match schedule.topology {
            Topology::Pairs => self.measure_pairs()?,
            Topology::Incast if own == schedule.target => {
                for sender in (0..schedule.ranks).filter(|&sender| sender != own) {
                    self.liveness.wait_for(sender, READY)?;
                }
                self.liveness.update(|state| {
                    state.start_unix_ns = unix_now_ns() + START_DELAY.as_nanos() as i64
                })?;
            }
            Topology::Incast => {
                if self.is_paired_with(schedule.target, 0)? {
                    self.send(schedule.target, 0)?;
                }
            }
        }
        self.liveness.reach(FINISHED)
    }

    /// A round has two steps: the lower rank of a pair sends, and then the higher.
    fn measure_pairs(&self) -> Result<()> {
        let own = self.rank.launch.rank;
        let schedule = self.rank.schedule;
        let mut bar = (own == 0).then(ProgressDisplay::new);
        let rounds = schedule.partners(own).count() as u64;
        for (partner, round) in schedule.partners(own).zip(0u32..) {
            if let Some(bar) = &mut bar {
                bar.update("Rounds", round.into(), Some(rounds));
            }
            let Some(partner) = partner else { continue };
            if !self.is_paired_with(partner, 2 * round)? {
                continue;
            }
            for (step, sends) in [(2 * round, own < partner), (2 * round + 1, own > partner)] {
                self.liveness.reach(step)?;
                if sends {
                    self.send(partner, step)?;
                } else {
                    self.liveness.wait_for(partner, step + 1)?;
                }
            }
        }
        Ok(())
    }

    /// Whether `--rails` keeps the pair that begins at `step`. That is known only once the other rank has started.
    fn is_paired_with(&self, other: usize, step: u32) -> Result<bool> {
        if !self.rank.schedule.rails {
            return Ok(true);
        }
        // This releases the previous partner, which would otherwise wait for the other rank too.
        self.liveness.reach(step)?;
        self.liveness.wait_for(other, 0)?;
        let other = self.shared_dir.member(other)?;
        Ok(other.is_some_and(|other| are_paired(self.member, &other)))
    }

    /// Runs against a rank once it has reached this step, unless it is gone.
    fn send(&self, to: usize, step: u32) -> Result<()> {
        let is_there = self.liveness.wait_for(to, step)? == WaitOutcome::Reached;
        self.liveness.check_not_gone()?;
        let Some(member) = self.shared_dir.member(to)?.filter(|_| is_there) else {
            return Ok(());
        };
        let client = Client {
            destination: Destination::Host {
                name: dialled_from(member.address, self.local.address),
                port: member.port,
            },
            local: self.local.choice.clone(),
            peer_device: None,
            host: self.host.clone(),
            interrupt: self.rank.interrupt.clone(),
        };
        let target = (self.rank.schedule.topology == Topology::Incast).then_some(to);
        let mut starter = IncastStart {
            liveness: self.liveness,
            target,
            connected: None,
            next_poll: Instant::now(),
            start: None,
        };
        let trace = client
            .run(&self.rank.request, &mut starter)
            .unwrap_or_else(|refusal| {
                let mut trace =
                    Trace::new(RunInfo::new(self.rank.request.plan.clone(), unix_now_ns()));
                trace.fail(refusal);
                trace
            });

        // If the rows cannot be read, the summary is marked as failed.
        let summary = self
            .liveness
            .computing(|| Source::of_run(&trace.info, &trace).summarise().summary);
        let summary = Outcome::of(summary).summary.expect("it was just given one");
        self.shared_dir
            .append(self.rank.launch.rank, &RunEntry { to, summary })?;
        self.rank.interrupt.check()
    }

    /// The lowest surviving rank waits for the others to finish, and then reports.
    pub fn conclude(&self) -> Result<Conclusion> {
        let own = self.rank.launch.rank;
        for lower in 0..own {
            if self.liveness.wait_for(lower, REPORTED)? == WaitOutcome::Reached {
                return Ok(Conclusion::AnotherRankReported);
            }
        }
        for higher in own + 1..self.rank.schedule.ranks {
            self.liveness.wait_for(higher, FINISHED)?;
        }
        self.liveness.check_not_gone()?;
        let verdict = self.liveness.computing(|| self.rank.report());
        // Print the error now: once the other ranks exit, the launcher may stop showing output.
        let verdict = verdict
            .inspect_err(print_error)
            .map_err(Error::already_shown);
        self.liveness.reach(REPORTED)?;
        Ok(Conclusion::Reported(verdict))
    }
}

/// Holds a sender of an incast, connected, until the time that the target sets for all.
struct IncastStart<'a> {
    liveness: &'a Liveness<'a>,
    target: Option<usize>,
    connected: Option<Instant>,
    next_poll: Instant,
    start: Option<Instant>,
}

impl Observer for IncastStart<'_> {
    fn progress(&mut self, _: &str, _: u64, _: Option<u64>) {
        self.liveness.note_progress();
    }

    /// If the shared folder fails, the run starts anyway, and the next step reports the failure.
    fn may_start(&mut self) -> bool {
        let Some(target) = self.target else {
            return true;
        };
        if self.connected.is_none() && self.liveness.reach(READY).is_err() {
            return true;
        }
        let waited = self.connected.get_or_insert_with(Instant::now).elapsed();
        if self.start.is_none() && Instant::now() >= self.next_poll {
            self.next_poll = Instant::now() + MAX_POLL_INTERVAL;
            self.start = match self.liveness.poll(target, READY, waited) {
                Ok(RankStatus::NotYet) => None,
                Ok(RankStatus::Ready(state)) => {
                    // A host whose clock is wrong starts at once, or at most the delay late.
                    let left = state.start_unix_ns.saturating_sub(unix_now_ns()).max(0) as u64;
                    Some(Instant::now() + Duration::from_nanos(left).min(START_DELAY))
                }
                Ok(RankStatus::Gone) | Err(_) => Some(Instant::now()),
            };
        }
        self.start.is_some_and(|start| Instant::now() >= start)
    }
}
