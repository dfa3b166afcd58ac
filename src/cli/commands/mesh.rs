//! `cqtrace mesh`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint};
use ipnet::IpNet;

use crate::cli::export::parse_each;
use crate::cli::host::HostArgs;
use crate::cli::workload::WorkloadArgs;
use crate::error::{Error, Result};
use crate::mesh::{InterfaceChoice, Launch, Rank, Schedule, Topology};
use crate::os::Interrupt;
use crate::units::parse_duration;

const EXAMPLES: &str = "\
Start one rank for each host or NIC. The lowest surviving rank prints the result and gives the exit status.
The launchers' flags in the examples give each rank enough cores, and keep the job running if a rank dies.

Examples:
  srun -N 16 -c 4 --no-kill -K0 -W0 cqtrace mesh --pattern pingpong --out latency
  mpirun --map-by node --bind-to none -n 16 --enable-recovery cqtrace mesh \\
      --pattern stream -S 1M --duration 1s --out bw
  srun -N 16 -c 4 --no-kill -K0 -W0 cqtrace mesh \\
      --topology incast --pattern stream --wait event --duration 5s --out incast
  srun -N 16 --ntasks-per-node 4 -c 4 --no-kill -K0 -W0 \\
      sh -c 'exec cqtrace mesh --rails --device mlx5_$SLURM_LOCALID --out rails'";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct MeshArgs {
    /// A new folder that all ranks share, for meeting and for the results
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Mesh")]
    out: PathBuf,

    /// Who sends to whom
    #[arg(long, default_value = "pairs", help_heading = "Mesh")]
    topology: Topology,

    /// The rank that an incast sends to [default: 0]
    #[arg(long, value_name = "RANK", help_heading = "Mesh")]
    target: Option<usize>,

    /// With a rank on each NIC, pair only those on the same rail of different hosts
    #[arg(long, help_heading = "Mesh")]
    rails: bool,

    /// Use each host's address in this range, such as 192.0.2.0/24
    #[arg(long, value_name = "RANGE", help_heading = "Mesh")]
    subnet: Option<IpNet>,

    /// Go on without a rank that has not started after this long
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_duration, help_heading = "Mesh")]
    start_timeout: Duration,

    /// This process's number from 0, without a launcher
    #[arg(long, value_name = "N", requires = "ranks", help_heading = "Mesh")]
    rank: Option<usize>,

    /// The number of ranks, without a launcher
    #[arg(long, value_name = "N", requires = "rank", help_heading = "Mesh")]
    ranks: Option<usize>,

    /// Exit with status 3 unless this holds for every pair, as in 'p99<20us'; can be repeated
    #[arg(long, value_name = "EXPR", help_heading = "Mesh")]
    require: Vec<String>,

    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    host: HostArgs,
}

impl MeshArgs {
    pub fn run(self) -> Result<()> {
        let request = self.workload.request();
        let thresholds = parse_each(&self.require)?;
        request.fit(&[])?;
        self.host.local().check(request.plan.connect)?;
        if self.target.is_some() && self.topology != Topology::Incast {
            return Err(Error::usage("--target goes with --topology incast")
                .help("add that, or leave it out"));
        }
        let launch = match self.rank.zip(self.ranks) {
            Some((rank, ranks)) => Launch {
                rank,
                ranks,
                job: String::new(),
            },
            None => Launch::from_environment()?,
        };
        let schedule = Schedule {
            ranks: launch.ranks,
            topology: self.topology,
            target: self.target.unwrap_or(0),
            rails: self.rails,
        };
        schedule.check()?;
        schedule.check_rank(launch.rank)?;
        let rank = Rank {
            launch,
            schedule,
            folder: self.out,
            request,
            interface: InterfaceChoice {
                local: self.host.local(),
                subnet: self.subnet,
            },
            host: self.host.settings(),
            thresholds,
            start_timeout: self.start_timeout,
            interrupt: Interrupt::from_signals()?,
        };
        rank.run()
    }
}
