//! Groups slow, lost and unsent messages into incidents, and gives each a cause. It reads only
//! rows and a [`RunInfo`], so a run and a later `report` agree. `docs/incidents.md` has the rules.
//!
//! 1. `late` finds the messages that were slow, by the rule in `usual`, where `outline` shows that
//!    there can be any.
//! 2. `hosts` names a suspect for each: a stall, a backlog, or else the path between the hosts.
//! 3. `groups` gathers those with one suspect that overlap in time, and adds their consequences.
//! 4. `judge` gives each group its cause, its side and its sentences.

mod counters;
mod groups;
mod hosts;
mod incident;
mod judge;
mod late;
mod outline;
mod position;
#[cfg(test)]
mod tests;
mod usual;

use self::groups::Groups;
use self::hosts::Hosts;
pub use self::incident::{Cause, Incident};
use self::late::LateFinder;
pub use self::outline::Outline;
pub use self::usual::{StreamTimes, UsualTimes};
use crate::error::Result;
use crate::trace::{Rows, RunInfo};

/// The most incidents that a summary lists.
const MAX_INCIDENTS: usize = 100;

#[derive(Default)]
pub struct Incidents {
    /// The worst first.
    pub listed: Vec<Incident>,
    /// At least this many smaller ones are left out.
    pub omitted: u64,
    /// The causes of those, as far as they were judged.
    pub omitted_causes: Vec<Cause>,
}

/// Finds a run's incidents in one pass over the parts of its rows in which there can be any.
///
/// `usual` must describe the whole run, even if `rows` are a part of it: inside an incident, slow is usual.
pub fn find_incidents(
    rows: &(impl Rows + ?Sized),
    outline: &Outline,
    info: Option<&RunInfo>,
    usual: &UsualTimes,
) -> Result<Incidents> {
    let hosts = Hosts::new(info);
    if !usual.has_late_messages() && !hosts.has_long_wait() {
        return Ok(Incidents::default());
    }
    let mut finder = LateFinder::new(&hosts, usual);
    outline.search(rows, &mut finder)?;
    let Groups { kept, dropped } = finder.finish();

    let mut listed: Vec<Incident> = kept
        .into_iter()
        .filter_map(|group| judge::judge(group, &hosts, usual))
        .collect();
    listed.sort_by_key(|incident| (std::cmp::Reverse(incident.severity()), incident.start_ns));
    let smaller = listed.drain(MAX_INCIDENTS.min(listed.len())..);
    let omitted_causes: Vec<_> = smaller.map(|incident| incident.cause).collect();
    Ok(Incidents {
        listed,
        omitted: dropped + omitted_causes.len() as u64,
        omitted_causes,
    })
}
