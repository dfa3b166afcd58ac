//! A rank's part: it sends when it is its turn, and reports if no lower rank can.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::liveness::{Liveness, MAX_PAUSE, RankStatus};
use super::shared_dir::{RunEntry, SharedDir};
use super::{Rank, Topology};
use crate::clock::unix_now_ns;
use crate::connect::LocalChoice;
use crate::error::{Error, Result};
use crate::output::{ExportPaths, Exports, ProgressDisplay, print_error};
use crate::peer::{Client, Destination, HostSettings, Observer};
use crate::rdma::LocalAddress;
use crate::stats::Outcome;
use crate::trace::{RunInfo, Trace};

/// The step of an incast at which a sender is connected, and the target has set the time.
const READY: u32 = 1;
const FINISHED: u32 = u32::MAX - 1;
pub const REPORTED: u32 = u32::MAX;
/// Enough for every sender of an incast to have read the time.
const START_DELAY: Duration = Duration::from_millis(500);

/// A rank that has joined and is listening.
pub struct RankRun<'a> {
    pub rank: &'a Rank,
    pub shared_dir: &'a SharedDir,
    pub liveness: &'a Liveness<'a>,
    pub local: LocalAddress,
    pub host: HostSettings,
}

impl RankRun<'_> {
    pub fn measure(&self) -> Result<()> {
        let (own, layout) = (self.rank.launch.rank, self.rank.layout);
        self.liveness.reach(0)?;
        match layout.topology {
            Topology::Pairs => self.meet_everyone()?,
            Topology::Incast if own == layout.target => {
                for sender in (0..layout.ranks).filter(|&sender| sender != own) {
                    self.liveness.wait_for(sender, READY)?;
                }
                self.liveness.update(|state| {
                    state.start_unix_ns = unix_now_ns() + START_DELAY.as_nanos() as i64
                })?;
            }
            Topology::Incast => self.send(layout.target, 0)?,
        }
        self.liveness.reach(FINISHED)
    }

    /// A round has two steps: the lower rank of a pair sends, and then the higher.
    fn meet_everyone(&self) -> Result<()> {
        let (own, layout) = (self.rank.launch.rank, self.rank.layout);
        let (mut bar, rounds) = (
            (own == 0).then(ProgressDisplay::new),
            layout.partners(own).count() as u64,
        );
        for (partner, round) in layout.partners(own).zip(0u32..) {
            bar.iter_mut()
                .for_each(|bar| bar.update("Rounds", round.into(), Some(rounds)));
            let Some(partner) = partner else { continue };
            for (step, sends) in [(2 * round, own < partner), (2 * round + 1, own > partner)] {
                self.liveness.reach(step)?;
                if sends {
                    self.send(partner, step)?
                } else {
                    self.liveness.wait_for(partner, step + 1).map(drop)?
                }
            }
        }
        Ok(())
    }

    /// Runs against a rank once it has reached this step, unless it is gone.
    fn send(&self, to: usize, step: u32) -> Result<()> {
        let is_there = self.liveness.wait_for(to, step)?;
        self.liveness.check_not_gone()?;
        let Some(member) = self.shared_dir.member(to)?.filter(|_| is_there) else {
            return Ok(());
        };
        let name = match member.address {
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                format!("{address}%{}", self.local.interface)
            }
            address => address.to_string(),
        };
        let client = Client {
            destination: Destination::Host {
                name,
                port: member.port,
            },
            local: LocalChoice {
                bind: Some(self.local.host()),
                device: None,
            },
            host: self.host.clone(),
            interrupt: self.rank.interrupt.clone(),
        };
        let target = (self.rank.layout.topology == Topology::Incast).then_some(to);
        let mut starter = IncastStart {
            liveness: self.liveness,
            target,
            connected: None,
            next_look: Instant::now(),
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
        let exports = Exports::open(&ExportPaths::default(), Vec::new())?;
        // If the rows cannot be read, the summary is marked as failed.
        let (summary, _) = self
            .liveness
            .computing(|| exports.finish_with_summary(&trace.facts, &trace));
        let summary = Outcome::of(summary).summary.expect("it was just given one");
        self.shared_dir
            .append(self.rank.launch.rank, &RunEntry { to, summary })?;
        self.rank.interrupt.check()
    }

    /// The lowest rank that lives reports, and the verdict inside is its alone.
    pub fn conclude(&self) -> Result<Result<()>> {
        let own = self.rank.launch.rank;
        for lower in 0..own {
            if self.liveness.wait_for(lower, REPORTED)? {
                return Ok(Ok(()));
            }
        }
        for higher in own + 1..self.rank.layout.ranks {
            self.liveness.wait_for(higher, FINISHED)?;
        }
        self.liveness.check_not_gone()?;
        let verdict = self.liveness.computing(|| self.rank.report());
        // Before the others end, and the launcher with them.
        let verdict = verdict
            .inspect_err(print_error)
            .map_err(Error::already_shown);
        self.liveness.reach(REPORTED).map(|()| verdict)
    }
}

/// Holds a sender of an incast, connected, until the time that the target sets for all.
struct IncastStart<'a> {
    liveness: &'a Liveness<'a>,
    target: Option<usize>,
    connected: Option<Instant>,
    next_look: Instant,
    start: Option<Instant>,
}

impl Observer for IncastStart<'_> {
    fn progress(&mut self, _: &str, _: u64, _: Option<u64>) {
        self.liveness.pulse();
    }

    /// If the folder fails it lets the run go, and the failure shows at the next step.
    fn may_start(&mut self) -> bool {
        let Some(target) = self.target else {
            return true;
        };
        if self.connected.is_none() && self.liveness.reach(READY).is_err() {
            return true;
        }
        let waited = self.connected.get_or_insert_with(Instant::now).elapsed();
        if self.start.is_none() && Instant::now() >= self.next_look {
            self.next_look = Instant::now() + MAX_PAUSE;
            self.start = match self.liveness.look(target, READY, waited) {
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
