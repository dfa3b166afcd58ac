//! Stand-ins for other tools, with every message traced. `perftest` has its own folder, and the rest
//! is one end of rdma-core's `ucmatose` or `udaddy`.
//!
//! The protocols of those two have no plan, credits or headers: each end is told the numbers by its own flags,
//! posts all of its receives before connecting, and sends all of its messages at once.

mod cm_connections;
mod connection;
mod context;
pub mod perftest;
mod run;
mod vendor;

use std::net::SocketAddr;

pub use self::run::run;
pub use self::vendor::VendorLines;
use crate::error::Result;
use crate::plan::{Plan, Side};
use crate::rdma::{PortSpace, lookup_host};

/// The number of CQEs that the originals ask for in one poll.
pub const POLL_BATCH: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Ucmatose,
    Udaddy,
}

impl Tool {
    pub const ALL: [Self; 2] = [Self::Ucmatose, Self::Udaddy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ucmatose => "ucmatose",
            Self::Udaddy => "udaddy",
        }
    }

    /// What the original calls itself in its progress lines.
    fn label(self) -> &'static str {
        match self {
            Self::Ucmatose => "cmatose",
            Self::Udaddy => "udaddy",
        }
    }

    fn first_sender(self) -> Side {
        match self {
            Self::Ucmatose => Side::Server,
            Self::Udaddy => Side::Client,
        }
    }
}

/// The configuration of one end.
#[derive(Clone, Debug)]
pub struct CompatPlan {
    pub tool: Tool,
    pub plan: Plan,
    /// The server to connect to. If it is set, this end is the client.
    pub server: Option<String>,
    pub bind: Option<String>,
    pub port: u16,

    pub port_space: PortSpace,
    /// Whether to move the ids to a new event channel before disconnecting.
    pub migrate: bool,
}

impl CompatPlan {
    fn side(&self) -> Side {
        if self.server.is_some() {
            Side::Client
        } else {
            Side::Server
        }
    }

    /// Messages on each connection, in each direction.
    fn count(&self) -> u64 {
        self.plan.count.unwrap_or(0)
    }

    fn addresses_of(&self, host: Option<&str>, port: u16) -> Result<Vec<SocketAddr>> {
        match host {
            Some(host) => lookup_host(host, port, self.plan.timeout()),
            None => Ok(Vec::new()),
        }
    }
}
