//! `cqtrace run`.

use clap::Args;

use crate::cli::export::ExportArgs;
use crate::cli::host::ClientArgs;
use crate::cli::workload::WorkloadArgs;
use crate::error::Result;
use crate::os::Interrupt;
use crate::output::ProgressDisplay;
use crate::peer::Observer;
use crate::report::finalise_run;

const EXAMPLES: &str = "\
Examples:
  cqtrace run node1 -c 4 -C 10k -S 4k --csv t.csv     Trace 4 connections, both ways
  cqtrace run node1 --pattern pingpong                Idle latency
  cqtrace run node1 --rate 100k --duration 10s        Latency at a set load
  cqtrace run node1 --connect tcp -d mlx5_0           Without rdma_cm, to `serve --tcp`
  cqtrace run --loopback -C 5 --print                 Both ends here, a line for each message";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    export: ExportArgs,
}

impl Observer for ProgressDisplay {
    fn progress(&mut self, phase: &str, done: u64, total: Option<u64>) {
        self.update(phase, done, total);
    }
}

impl RunArgs {
    pub fn run(self) -> Result<()> {
        let request = self.workload.request();
        request.fit(&[])?;
        let connect = request.plan.connect;
        let client = self
            .client
            .client_for_one_run(connect, Interrupt::from_signals()?)?;
        let outputs = self.export.open()?;
        let mut trace = client.run(&request, &mut ProgressDisplay::new())?;
        let end = trace.info.client.as_ref();
        let warning = end.and_then(|end| {
            self.client
                .slower_port_warning(&end.device, end.port, connect)
        });
        trace.info.warnings.extend(warning);
        finalise_run(&trace, outputs)
    }
}
