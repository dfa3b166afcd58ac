//! The flags that apply only to this host, and are not sent to the peer.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::link::PATH_HEADING;
use crate::connect::LocalChoice;
use crate::engine::Core;
use crate::error::Result;
use crate::os::Interrupt;
use crate::output::print_warning;
use crate::peer::{Client, Destination, HostSettings};
use crate::plan::{Connect, DEFAULT_PORT};
use crate::rdma::{DeviceName, LocalAddress, parse_cpu_list};
use crate::trace::{SpoolDir, Warning};

#[derive(Clone, Debug)]
struct CpuList(Vec<usize>);

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct HostArgs {
    /// Use this device
    #[arg(short, long, value_name = "NAME[:PORT]", help_heading = "This host")]
    device: Option<DeviceName>,

    /// Use this local address
    #[arg(short, long, value_name = "ADDRESS", help_heading = "This host")]
    bind: Option<String>,

    /// With TCP, use this entry of the port's GID table [default: one that suits the other end's]
    #[arg(long, value_name = "N", help_heading = "This host")]
    gid_index: Option<u8>,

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
            gid_index: self.gid_index,
            only_ipv6_gids: false,
        }
    }

    fn chooses_no_port(&self, connect: Connect) -> bool {
        self.device.is_none() && (self.bind.is_none() || connect == Connect::Tcp)
    }

    pub fn settings(&self) -> Result<HostSettings> {
        let cpus = self.cpus.clone().map_or_else(Vec::new, |list| list.0);
        let spool = SpoolDir::new(self.spool_dir.as_deref());
        Core::check(&cpus)?;
        if self.spool_dir.is_some() {
            spool.create(0)?;
        }
        Ok(HostSettings {
            cpus,
            spool,
            gpus: Vec::new(),
        })
    }
}

/// The server to connect to, and this host's flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct ClientArgs {
    /// Where `cqtrace serve` runs: a name, or an IPv4 or IPv6 address on an RDMA interface, or with
    /// --connect tcp on any interface
    #[arg(value_name = "HOST", required_unless_present = "loopback", value_hint = ValueHint::Hostname)]
    server: Option<String>,

    /// Run both ends here, on the first active device
    #[arg(long, conflicts_with = "server", help_heading = "Connection")]
    loopback: bool,

    /// The server's port [default: 7472]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Connection")]
    port: Option<u16>,

    /// The server's device [default: one that suits this end's]
    #[arg(long, value_name = "NAME[:PORT]", help_heading = PATH_HEADING)]
    peer_device: Option<DeviceName>,

    #[command(flatten)]
    host: HostArgs,
}

impl ClientArgs {
    /// The server as the user named it.
    pub fn server_name(&self) -> &str {
        self.server.as_deref().unwrap_or("loopback")
    }

    /// A client for many runs. It warns at once if `--loopback` will not use the best port.
    pub fn client(&self, connect: Connect, interrupt: Interrupt) -> Result<Client> {
        let client = self.client_for_one_run(connect, interrupt)?;
        // If there is no usable address, the first run says so.
        if self.loopback
            && connect == Connect::Cm
            && self.host.chooses_no_port(connect)
            && let Ok([first, ..]) = LocalAddress::usable(None).as_deref()
            && let Some(warning) = self.slower_port_warning(&first.device, first.port, connect)
        {
            print_warning(&warning);
        }
        Ok(client)
    }

    /// The warning for having used this port, unless the user chose it with a flag or by giving the server's address. A
    /// host's name is no such choice, since it usually stands for the management network's address. Over TCP, so does an address.
    pub fn slower_port_warning(&self, device: &str, port: u8, connect: Connect) -> Option<Warning> {
        let is_address = |host: &str| host.contains(':') || host.parse::<Ipv4Addr>().is_ok();
        let dialled = self.server.as_deref().filter(|_| connect == Connect::Cm);
        if !self.host.chooses_no_port(connect)
            || self.peer_device.is_some()
            || dialled.is_some_and(is_address)
        {
            return None;
        }
        let mut warning = LocalAddress::slower_port_warning(device, port, connect)?;
        if dialled.is_some() && !warning.remedy.contains("--connect tcp") {
            warning.remedy += ", with the server's address on that port's network";
        }
        Some(warning)
    }

    /// The caller adds [`Self::slower_port_warning`] to the run's own warnings.
    pub fn client_for_one_run(&self, connect: Connect, interrupt: Interrupt) -> Result<Client> {
        let destination = match &self.server {
            Some(name) => Destination::Host {
                name: name.clone(),
                port: self.port.unwrap_or(DEFAULT_PORT),
            },
            None => Destination::Loopback { port: self.port },
        };
        let client = Client {
            destination,
            local: self.host.local(),
            peer_device: self.peer_device.clone(),
            host: self.host.settings()?,
            interrupt,
        };
        client.check(connect)?;
        Ok(client)
    }
}
