//! The flags that concern only the host that they are given on.

use crate::error::Result;
use crate::plan::Memory;
use crate::trace::SpoolDir;

/// What each host chooses for itself, whatever the plan.
#[derive(Clone, Debug)]
pub struct HostSettings {
    /// For the polling threads. If empty, those near the NIC.
    pub cpus: Vec<usize>,
    pub spool: SpoolDir,
    /// The GPUs in which a server lets its clients have buffers.
    pub gpus: Vec<Memory>,
}

impl HostSettings {
    /// These settings, for a server that offers these GPUs.
    pub fn offering(self, gpus: Vec<Memory>) -> Result<Self> {
        Ok(Self { gpus, ..self })
    }
}
