//! `cqtrace serve`.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use clap::Args;
use ipnet::IpNet;

use crate::cli::host::HostArgs;
use crate::connect::Listening;
use crate::error::{Error, Result};
use crate::os::{Interrupt, STOP_TIMEOUT};
use crate::output::Logger;
use crate::peer::{Limits, Served, Server, ServerSettings};
use crate::plan::{Connect, DEFAULT_PORT, Memory, Plan};
use crate::rdma::LocalAddress;
use crate::units::{
    format_duration, format_nanos, format_size, parse_count, parse_duration, parse_size,
};

const EXAMPLES: &str = "\
There is no authentication: whoever can reach the port can use the link, the cores and the memory, up to the limits.

Examples:
  cqtrace serve                               On every RDMA address
  cqtrace serve -d mlx5_0 --cpus 4-7          On one device, with chosen cores
  cqtrace serve --tcp                         Also without rdma_cm, on every address
  cqtrace serve --allow 192.0.2.0/24 --once   One run, for that subnet alone";

fn range(text: &str) -> Result<IpNet, String> {
    let range = text
        .parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range.map_err(|_| "expected an address or a range, such as 192.0.2.0/24".to_owned())
}

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct ServeArgs {
    /// The port to listen on; 0 takes a free one, and the first line of the log says which
    #[arg(short, long, value_name = "N", default_value_t = DEFAULT_PORT)]
    port: u16,

    /// Also listen on that TCP port, for `--connect tcp`. That exposes the server beyond the RDMA fabric
    #[arg(long)]
    tcp: bool,

    /// Exit after one run, with status 1 if it failed
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    host: HostArgs,

    /// Serve only these addresses or ranges [default: anyone]
    #[arg(long, value_name = "RANGE", value_parser = range, value_delimiter = ',', help_heading = "Limits")]
    allow: Vec<IpNet>,

    /// Let clients have buffers in these GPUs, such as cuda:0,cuda:1 [default: none]
    #[arg(long, value_name = "LIST", value_parser = Memory::parse_gpu, value_delimiter = ',', help_heading = "Limits")]
    gpus: Vec<Memory>,

    /// Clients at once [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_clients: Option<u64>,

    /// Connections, over all clients [default: 65536]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_connections: Option<u64>,

    /// Memory for buffers, queues and records, over all clients [default: half of this host's]
    #[arg(long, value_name = "BYTES", value_parser = parse_size, help_heading = "Limits")]
    max_memory: Option<u64>,

    /// Spooled records, over all clients [default: 256GiB]
    #[arg(long, value_name = "BYTES", value_parser = parse_size, help_heading = "Limits")]
    max_spool: Option<u64>,

    /// The longest run [default: 7days]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Limits")]
    max_time: Option<Duration>,
}

impl ServeArgs {
    pub fn run(self) -> Result<()> {
        let defaults = Limits::default();
        let limits = Limits {
            clients: self.max_clients.unwrap_or(defaults.clients),
            connections: self.max_connections.unwrap_or(defaults.connections),
            memory: self.max_memory.unwrap_or(defaults.memory),
            spool: self.max_spool.unwrap_or(defaults.spool),
            time: self.max_time.unwrap_or(defaults.time),
        };
        let host = self.host.settings()?.offering(self.gpus)?;
        let stop = Interrupt::from_signals()?;
        let local = self.host.local();
        let listening = if self.tcp {
            Listening::in_both_ways(&local, self.port)?
        } else if local.gid_index.is_some() {
            return Err(Error::usage(
                "--gid-index goes with --tcp, since rdma_cm chooses the GID itself",
            )
            .help("add --tcp, or leave it out"));
        } else {
            Listening::with(Connect::Cm, &local, self.port)?
        };
        let mut server = Server::bind(ServerSettings {
            listening: listening.clone(),
            host,
            limits,
            allow: self.allow,
            once: self.once,
            notes: None,
        })?;
        let all = if listening.cm.is_empty() {
            Vec::new()
        } else {
            LocalAddress::all()?
        };
        // Listing the addresses opened their devices, so the server must watch those devices.
        for local in &all {
            server.watch_device_at(local.address);
        }
        let places = places(&listening, &all);
        let logger = Logger::start()?;
        logger.add(format!("listening on port {}: {places}", server.port()));
        let outcome = server.serve(&stop, &|served| logger.add(line(served)));
        // If nobody reads standard error, printing the error would block too.
        if logger.finish(STOP_TIMEOUT) {
            outcome
        } else {
            outcome.map_err(Error::already_shown)
        }
    }
}

/// Where the server listens, in words. `all` are this host's RDMA addresses.
fn places(listening: &Listening, all: &[LocalAddress]) -> String {
    let is_anywhere = |chosen: &[SocketAddr]| chosen.iter().all(|it| it.ip().is_unspecified());
    let is_served =
        |local: &&LocalAddress| is_anywhere(&listening.cm) || listening.cm.contains(&local.address);
    let known: Vec<String> = all
        .iter()
        .filter(is_served)
        .map(ToString::to_string)
        .collect();
    let over_cm = match &known[..] {
        _ if listening.cm.is_empty() => "without rdma_cm".to_owned(),
        [] => "no RDMA interface has an address yet".to_owned(),
        _ => known.join(", "),
    };
    match listening.tcp.first() {
        None => over_cm,
        Some(_) if is_anywhere(&listening.tcp) => format!("{over_cm}; over TCP, every address"),
        Some(address) => format!("{over_cm}; over TCP, {}", address.ip()),
    }
}

fn line(served: &Served) -> String {
    let mut line = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    line.extend(served.address.map(|address| format!(" {address}")));
    line.extend(served.host.as_ref().map(|host| format!(" ({host})")));
    line.extend(served.plan.as_ref().map(|plan| {
        let length = match plan.count {
            Some(count) => count.to_string(),
            None if plan.watch => "a watch".to_owned(),
            None => format_duration(plan.duration().unwrap_or_default()),
        };
        let Plan {
            connections,
            transport,
            op,
            pattern,
            ..
        } = plan;
        format!(
            " {transport} {op} {pattern}, {connections} x {length} x {}",
            format_size(plan.size.into())
        )
    }));
    match &served.error {
        None => format!(
            "{line}: complete, {} messages in {}",
            served.messages,
            format_nanos(served.elapsed.as_nanos() as f64)
        ),
        Some(error) => format!(
            "{line}: failed: {error}{}",
            error
                .remedy()
                .map_or_else(String::new, |help| format!("; help: {help}"))
        ),
    }
}
