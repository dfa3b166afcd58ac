//! The flags that concern only the host that they are given on.

use crate::error::{Error, Result};
use crate::os::check_signals;
use crate::plan::Memory;
use crate::rdma::Gpu;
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
    /// These settings, for a server that offers these GPUs. Each is opened once now, so that a wrong number shows at
    /// start-up, but is held only during a run that uses it.
    pub fn offering(self, gpus: Vec<Memory>) -> Result<Self> {
        for &gpu in &gpus {
            Gpu::open(gpu, &mut check_signals)?;
        }
        Ok(Self { gpus, ..self })
    }

    /// Refuses a client's choice of this server's memory, if that is a GPU that is not offered.
    pub(super) fn check_offered(&self, memory: Memory) -> Result<()> {
        if !memory.is_gpu() || self.gpus.contains(&memory) {
            return Ok(());
        }
        let offered: Vec<String> = self.gpus.iter().map(Memory::to_string).collect();
        let offered = match offered.join(",") {
            list if list.is_empty() => "no GPU".to_owned(),
            list => format!("only {list}"),
        };
        Err(Error::unsupported(format!(
            "{memory} is not offered: the server offers {offered} (--gpus)"
        ))
        .help(format!(
            "start it as `cqtrace serve --gpus {memory}`, or change --peer-memory"
        )))
    }
}
