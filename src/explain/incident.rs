//! An incident, as the summary's JSON holds it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::choice::choice;
use crate::plan::Side;
use crate::trace::clamp_time;
use crate::units::{format_count, format_ns, format_plural};

choice! {
    Cause {
        /// That host did not poll or post when it could have.
        HostStall = "host-stall",
        /// The receiver ran, but too slowly.
        ReceiverBehind = "receiver-behind",
        /// Retry or sequence counters moved with it.
        Retransmission = "retransmission",
        /// Pause or ECN counters moved with it.
        Congestion = "congestion",
        /// Datagrams never came.
        Loss = "loss",
        /// Both hosts are shown to have been running, and no counter moved.
        NetworkDelay = "network-delay",
        /// The evidence does not decide.
        Unknown = "unknown",
    }
}

/// Messages that were slow, lost or never sent, at about the same time and for the same cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// From when the first of them was due or posted, until the last was polled.
    pub start_ns: i64,
    pub duration_ns: i64,
    /// Including those that were lost or never sent.
    pub messages: u64,
    pub lost: u64,
    pub unsent: u64,
    /// The longest time among them. Missing if all were lost or never sent.
    pub worst_ns: Option<i64>,
    /// The usual time of the stream that had the longest.
    pub usual_ns: Option<i64>,
    pub connections: Vec<u32>,
    pub cause: Cause,
    /// The host at fault, or for the network's causes the end that sent.
    pub side: Option<Side>,
    /// Sentences. The first gives the cause, and stands alone. Those from a file are not trusted.
    pub evidence: Vec<String>,
}

impl Cause {
    /// Whether an incident's side is the host at fault, and not the end that sent.
    pub fn is_a_hosts(self) -> bool {
        matches!(self, Self::HostStall | Self::ReceiverBehind)
    }

    /// `host-stall on the server`, `loss from the client`.
    pub fn with_side(self, side: Option<Side>) -> String {
        match side {
            Some(side) if self.is_a_hosts() => format!("{self} on the {side}"),
            Some(side) => format!("{self} from the {side}"),
            None => self.to_string(),
        }
    }
}

impl Incident {
    /// As numbers that cannot overflow, whatever a file said.
    pub fn period(&self) -> Range<i64> {
        let start = clamp_time(self.start_ns);
        start..start + clamp_time(self.duration_ns).max(0)
    }

    /// What happened, without why: `At 2.41 s, 612 messages on 4 connections took up to 301 ms.`
    pub fn headline(&self) -> String {
        format!("At {}, {}.", format_ns(self.start_ns), self.fate())
    }

    /// `612 messages on 4 connections took up to 301 ms`.
    pub fn fate(&self) -> String {
        let slow = self.messages.saturating_sub(self.severity().0);
        let took = self.worst_ns.filter(|_| slow > 0).map(|worst_ns| {
            let up_to = if slow > 1 { "up to " } else { "" };
            (slow, format!("took {up_to}{}", format_ns(worst_ns)))
        });
        let befell = |count: u64, fate: &str| {
            let verb = if count == 1 { "was" } else { "were" };
            (count > 0).then(|| (count, format!("{verb} {fate}")))
        };
        let fates = [
            befell(self.lost, "lost"),
            took,
            befell(self.unsent, "never sent"),
        ];
        let place = match self.connections[..] {
            [] => String::new(),
            [only] => format!(" on connection {only}"),
            _ => format!(" on {} connections", self.connections.len()),
        };
        let mut fates = fates.into_iter().flatten();
        let (count, fate) = fates
            .next()
            .unwrap_or((self.messages, "came late".to_owned()));
        let others: String = fates
            .map(|(count, fate)| format!(", and {} more {fate}", format_count(count)))
            .collect();
        format!("{}{place} {fate}{others}", format_plural(count, "message"))
    }

    /// Greater for a worse incident.
    pub fn severity(&self) -> (u64, Option<i64>) {
        (self.lost.saturating_add(self.unsent), self.worst_ns)
    }
}
