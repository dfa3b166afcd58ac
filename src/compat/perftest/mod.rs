//! perftest's eight programs, as callers of a run.
//!
//! Both ends are cqtrace. They exchange their command lines, the client makes a run for each row of
//! the table, and it sends the server what that is to print. `docs/perftest.md` is the manual.

mod client;
mod exports;
mod figures;
mod line;
mod notes;
mod outbox;
mod own_port;
mod pairing;
mod program;
mod results;
mod server;
mod text;

use std::path::PathBuf;
use std::time::Duration;

pub use self::line::{CommandLine, Inquiry, OPTIONS, OwnFlag, PerftestOption};
use self::own_port::OwnPort;
use self::pairing::Introduction;
pub use self::program::Program;
use self::text::{in_perftests_words, remark};
use crate::engine::Core;
use crate::error::Result;
use crate::os::Interrupt;
use crate::output::export::ExportPaths;
use crate::peer::HostSettings;
use crate::stats::Threshold;
use crate::trace::SpoolDir;

/// The release of perftest whose options and output are followed.
pub const PERFTEST_RELEASE: &str = "6.29";

/// cqtrace's own flags.
pub struct Additions {
    pub paths: ExportPaths,
    pub thresholds: Vec<Threshold>,
    pub is_verbose: bool,
    pub timeout: Duration,
    pub spool_dir: Option<PathBuf>,
}

/// One end, once its command line has been checked against its host.
struct StandIn {
    line: CommandLine,
    additions: Additions,
    port: OwnPort,
    host: HostSettings,
    interrupt: Interrupt,
}

impl StandIn {
    fn new(mut line: CommandLine, additions: Additions) -> Result<Self> {
        let interrupt = Interrupt::from_signals()?;
        let port = OwnPort::find(&line)?;
        if let Some(bus_id) = &line.cuda_bus_id {
            line.gpu = Some(crate::rdma::cuda_gpu_at(bus_id)?);
        }
        Core::check(&line.cpus)?;
        let spool = SpoolDir::new(additions.spool_dir.as_deref());
        if additions.spool_dir.is_some() {
            spool.create(0)?;
        }
        let host = HostSettings {
            cpus: line.cpus.clone(),
            spool,
            gpus: Vec::new(),
        };
        let host = host.offering(Vec::from_iter(line.gpu))?;
        Ok(Self {
            line,
            additions,
            port,
            host,
            interrupt,
        })
    }

    fn introduction(&self) -> Introduction {
        Introduction {
            line: self.line.clone(),
            port_mtu: self.port.mtu,
            is_iwarp: self.port.is_iwarp,
        }
    }
}

/// Runs one end to completion.
pub fn run(line: CommandLine, additions: Additions) -> Result<()> {
    line.remarks.iter().for_each(|text| remark(text));
    let program = line.program;
    let outcome = StandIn::new(line, additions).and_then(|end| match &end.line.server {
        Some(server) => client::run(&end, server),
        None => server::run(&end),
    });
    outcome.map_err(|error| in_perftests_words(error, program))
}
