//! An incident, as the summary's JSON holds it.

use serde::{Deserialize, Serialize};

use crate::choice::choice;
use crate::plan::Side;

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

impl Incident {
    /// Greater for a worse incident.
    pub fn severity(&self) -> (u64, Option<i64>) {
        (self.lost.saturating_add(self.unsent), self.worst_ns)
    }
}
