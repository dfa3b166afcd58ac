//! The flags that concern only the host that they are given on.

use crate::trace::SpoolDir;

/// What each host chooses for itself, whatever the plan.
#[derive(Clone, Debug)]
pub struct HostSettings {
    /// For the polling threads. If empty, those near the NIC.
    pub cpus: Vec<usize>,
    pub spool: SpoolDir,
}
