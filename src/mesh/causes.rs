//! Gathers the runs' worst incidents by the host or the link that they point to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::MeshResults;
use super::summary::MeshSummary;
use crate::plan::Side;
use crate::stats::WorstIncident;
use crate::units::{format_count, format_ns, format_plural};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Host(usize),
    /// From the sender to the receiver.
    Path(usize, usize),
    /// The side is not known. The lower rank comes first.
    Pair(usize, usize),
}

impl Place {
    fn of(incident: &WorstIncident, client: usize, server: usize) -> Self {
        let (own, other) = match incident.side {
            Some(Side::Client) => (client, server),
            Some(Side::Server) => (server, client),
            None => return Self::Pair(client.min(server), client.max(server)),
        };
        if incident.cause.is_a_hosts() {
            Self::Host(own)
        } else {
            Self::Path(own, other)
        }
    }
}

impl MeshResults {
    /// `host-stall on rank 2: the worst incident of 6 runs, up to 301 ms`, with the worst first.
    pub(super) fn causes(&self, mesh: &MeshSummary) -> Vec<String> {
        let ranks = self.schedule.ranks;
        let mut places = BTreeMap::<_, (u64, WorstIncident)>::new();
        for (at, pair) in mesh.pairs.iter().enumerate() {
            let Some(incident) = pair.and_then(|pair| pair.worst_incident) else {
                continue;
            };
            let place = Place::of(&incident, at / ranks, at % ranks);
            let key = (place, incident.cause.name());
            let (runs, worst) = places.entry(key).or_insert((0, incident));
            *runs += 1;
            if incident.severity() > worst.severity() {
                *worst = incident;
            }
        }
        let mut places = Vec::from_iter(places);
        places.sort_by_key(|(_, (_, worst))| Reverse(worst.severity()));

        let describe = |((place, cause), (runs, worst)): (_, (u64, WorstIncident))| {
            let place = match place {
                Place::Host(rank) => format!("on {}", self.name(rank)),
                Place::Path(from, to) => format!("from {} to {}", self.name(from), self.name(to)),
                Place::Pair(a, b) => format!("between {} and {}", self.name(a), self.name(b)),
            };
            let size = match worst.severity() {
                (0, worst_ns) => format_ns(worst_ns.unwrap_or(0)),
                (missing, _) => format!("{} lost or never sent", format_count(missing)),
            };
            let runs = format_plural(runs, "run");
            format!("{cause} {place}: the worst incident of {runs}, up to {size}")
        };
        places.into_iter().map(describe).collect()
    }
}
