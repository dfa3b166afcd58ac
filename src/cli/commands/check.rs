//! `cqtrace check`.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use crate::check::{Check, CheckFiles};
use crate::cli::host::ClientArgs;
use crate::cli::link::{LinkArgs, byte};
use crate::error::Result;
use crate::os::Interrupt;

const EXAMPLES: &str = "\
The status is 0 if nothing failed, 3 if a check did, and 1 if they could not run.

Examples:
  cqtrace check node1                                 In about ten seconds
  cqtrace check node1 --paths 64                      On a fabric with many equal-cost paths
  cqtrace check node1 --tos 104 --probe-tos 192       Does that traffic class protect small messages?";

#[derive(Args, Debug)]
#[command(
    after_help = EXAMPLES,
    mut_arg("timeout", |flag| flag.default_value("3s")),
    mut_arg("udp_port", |flag| flag.help("The first UDP source port to try [default: 49153]")),
)]
pub struct CheckArgs {
    /// On RoCE v2, how many UDP source ports to try
    #[arg(long, default_value = "16", value_name = "N", value_parser = clap::value_parser!(u16).range(0..=4096), help_heading = "Checks")]
    paths: u16,

    /// Also send the small messages beside the bulk stream with this type of service
    #[arg(long, value_name = "N", value_parser = byte, help_heading = "Checks")]
    probe_tos: Option<u8>,

    /// Write the verdicts as JSON; - is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    json: Option<PathBuf>,

    /// Write them as a page
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    html: Option<PathBuf>,

    /// Write them for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    prometheus: Option<PathBuf>,

    #[command(flatten)]
    link: LinkArgs,
    #[command(flatten)]
    client: ClientArgs,
}

impl CheckArgs {
    pub fn run(self) -> Result<()> {
        let plan = self.link.plan();
        let check = Check {
            client: (self.client).client(plan.connect, Interrupt::from_signals()?)?,
            server: self.client.server_name().to_owned(),
            plan,
            paths: self.paths.into(),
            probe_tos: self.probe_tos,
        };
        check.check_flags()?;
        let files = CheckFiles::create(self.json, self.html, self.prometheus, &check.server)?;
        files.publish(&check.run())
    }
}
