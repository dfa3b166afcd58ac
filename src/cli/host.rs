//! The flags that apply only to this host, and are not sent to the peer.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use crate::connect::LocalChoice;
use crate::engine::Core;
use crate::error::Result;
use crate::os::Interrupt;
use crate::peer::{Client, Destination, HostSettings};
use crate::plan::DEFAULT_PORT;
use crate::rdma::{DeviceName, parse_cpu_list};
use crate::trace::SpoolDir;

#[derive(Clone, Debug)]
struct CpuList(Vec<usize>);

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct HostArgs {
    /// Use this device's addresses
    #[arg(short, long, value_name = "NAME[:PORT]", help_heading = "This host")]
    device: Option<DeviceName>,

    /// Use this local address
    #[arg(
        short,
        long,
        value_name = "ADDRESS",
        conflicts_with = "device",
        help_heading = "This host"
    )]
    bind: Option<String>,

    /// Cores for the polling threads, such as 2 or 4-7 [default: free ones near the NIC]
    #[arg(long, value_name = "LIST", value_parser = |text: &str| parse_cpu_list(text).map(CpuList), help_heading = "This host")]
    cpus: Option<CpuList>,

    /// Where records go that do not fit in memory [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "This host")]
    spool_dir: Option<PathBuf>,
}

impl HostArgs {
    pub fn local(&self) -> LocalChoice {
        LocalChoice {
            bind: self.bind.clone(),
            device: self.device.clone(),
        }
    }

    pub fn settings(&self) -> Result<HostSettings> {
        let cpus = self.cpus.clone().map_or_else(Vec::new, |list| list.0);
        let spool = SpoolDir::new(self.spool_dir.as_deref());
        Core::check(&cpus)?;
        if self.spool_dir.is_some() {
            spool.create(0)?;
        }
        Ok(HostSettings { cpus, spool })
    }
}

/// The server to connect to, and this host's flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct ClientArgs {
    /// Where `cqtrace serve` runs: a name, or an IPv4 or IPv6 address on an RDMA interface
    #[arg(value_name = "HOST", required_unless_present = "loopback", value_hint = ValueHint::Hostname)]
    server: Option<String>,

    /// Run both ends here, on the first active device
    #[arg(long, conflicts_with = "server", help_heading = "Connection")]
    loopback: bool,

    /// The server's port [default: 7472]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Connection")]
    port: Option<u16>,

    #[command(flatten)]
    host: HostArgs,
}

impl ClientArgs {
    pub fn client(&self, interrupt: Interrupt) -> Result<Client> {
        let destination = match &self.server {
            Some(name) => Destination::Host {
                name: name.clone(),
                port: self.port.unwrap_or(DEFAULT_PORT),
            },
            None => Destination::Loopback { port: self.port },
        };
        Ok(Client {
            destination,
            local: self.host.local(),
            host: self.host.settings()?,
            interrupt,
        })
    }
}
