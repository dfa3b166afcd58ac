//! Makes the checks' runs, and tells a run that failed from a server that has gone.

use std::time::{Duration, Instant};

use crate::connect::udp_port;
use crate::error::{Error, ErrorKind, Result};
use crate::peer::{Client, Observer};
use crate::plan::{Datapath, Direction, LinkLayer, Op, Pattern, Plan, Request, Side, Wait};
use crate::report::Source;
use crate::stats::{Distribution, Summary};
use crate::trace::{HostInfo, RunInfo};

pub const SMALL_BYTES: u32 = 64;
pub const BULK_BYTES: u32 = 64 << 10;
pub const FIRST_UDP_PORT: u16 = 49_153;
/// The first run can be on a dead path, so it is tried so many times: while the server has never answered, and in all.
const MAX_UNANSWERED_TRIES: usize = 4;
const MAX_FIRST_TRIES: usize = 10;
/// A first run that fails sooner than this, without having reached the server, was not waiting for a packet.
const MIN_NETWORK_FAILURE: Duration = Duration::from_millis(500);
/// 537 ms, so that a link that is only slow or busy does not run out of retries.
const PATIENT_ACK_TIMEOUT: u8 = 17;

/// One run.
pub struct Probe {
    pub summary: Summary,
    pub error: Option<Error>,
    /// Why an earlier try of the same run failed.
    pub earlier_error: Option<Error>,
}

impl Probe {
    pub fn info(&self) -> &RunInfo {
        self.summary.info.as_ref().expect("it is of a run")
    }

    pub fn round_trips(&self) -> Option<Distribution> {
        let replies = self.summary.stream(Side::Client, Direction::Rx);
        replies.filter(|_| self.error.is_none())?.figures.rtt_ns
    }

    /// Whether it got as far as its messages. If not, a limit stopped it, and it says nothing about the link.
    pub fn has_started(&self) -> bool {
        (self.info().client.as_ref()).is_some_and(|end| end.polling.is_some())
    }
}

pub struct Prober<'a> {
    pub client: &'a Client,
    /// What every run starts from.
    pub plan: Plan,
    /// Whether either end's device is emulated, so that the link shares its CPU with the hosts' other work.
    pub is_software: bool,
    pub is_infiniband: bool,
}

impl<'a> Prober<'a> {
    /// Makes the first run, which shows what the two ends are.
    pub fn connect(client: &'a Client, flags: &Plan) -> Result<(Self, RunInfo)> {
        let mut prober = Self {
            client,
            plan: Plan {
                udp_port: None,
                ..flags.clone()
            },
            is_software: true,
            is_infiniband: false,
        };
        // Without a port each of a run's connections gets its own, and one dead path among them fails it.
        let ports = udp_port::ports_from(flags.udp_port.unwrap_or(FIRST_UDP_PORT));
        let mut ports = ports.take(if flags.flow_label.is_none() {
            MAX_FIRST_TRIES
        } else {
            0
        });
        let (mut tries, mut max_tries) = (0, MAX_UNANSWERED_TRIES);
        let info = loop {
            let started = Instant::now();
            let trace = client.run(&prober.greeting(), &mut ())?;
            tries += 1;
            if trace.info.server.is_some() {
                max_tries = MAX_FIRST_TRIES;
            }
            let was_waiting =
                trace.info.client.is_some() || started.elapsed() > MIN_NETWORK_FAILURE;
            match trace.error {
                None => break trace.info,
                Some(error)
                    if error.kind() == ErrorKind::Failed && was_waiting && tries < max_tries =>
                {
                    prober.plan.common_udp_port = ports.next();
                }
                Some(error) => return Err(error),
            }
        };
        let ends = || Side::ALL.iter().filter_map(|&side| info.end(side));
        prober.is_software = ends().any(|end| end.software);
        prober.is_infiniband = ends().any(|end| end.link_layer() == Some(LinkLayer::InfiniBand));
        if (ends().filter_map(HostInfo::link_layer)).all(|link| link != LinkLayer::Iwarp) {
            prober.plan.ack_timeout = flags.ack_timeout.or(Some(PATIENT_ACK_TIMEOUT));
        }
        if flags.flow_label.is_none() {
            let ports = info.client.as_ref().map(|end| &end.udp_ports);
            prober.plan.common_udp_port = ports.and_then(|ports| ports.first().copied());
        }
        Ok((prober, info))
    }

    /// A workload without a count or a duration yet.
    pub fn request(&self, pattern: Pattern, size: u32) -> Request {
        // Busy polling would take the core that a software device needs to move the messages.
        let sleeps = self.is_software && self.plan.datapath == Datapath::Verbs;
        let plan = Plan {
            pattern,
            size,
            wait: if sleeps { Wait::Event } else { Wait::Poll },
            ..self.plan.clone()
        };
        Request {
            plan,
            ..Request::default()
        }
    }

    fn greeting(&self) -> Request {
        let mut request = self.request(Pattern::Pingpong, SMALL_BYTES);
        request.plan.count = Some(4);
        request
    }

    pub fn pingpong(&self, duration: Duration) -> Request {
        let mut request = self.request(Pattern::Pingpong, SMALL_BYTES);
        request.plan.duration_ns = Some(duration.as_nanos() as u64);
        request.plan.warmup = 2;
        request
    }

    /// Writes that fill the link from `sender`. A software device gets fewer at once, or a slow link would take seconds
    /// to drain.
    pub fn bulk(&self, sender: Side, duration: Duration) -> Request {
        let mut request = self.request(Pattern::Stream, BULK_BYTES);
        let (connections, depth) = if self.is_software { (1, 4) } else { (2, 32) };
        request.depth = Some(depth);
        request.plan = Plan {
            op: Op::Write,
            connections,
            reversed: sender == Side::Server,
            duration_ns: Some(duration.as_nanos() as u64),
            ..request.plan
        };
        request
    }

    /// Makes a run. It fails if the checks cannot go on.
    pub fn probe(&self, request: &Request) -> Result<Probe> {
        let probe = self.run(request, &mut ())?;
        if probe.error.is_some() {
            self.require_server()?;
        }
        Ok(probe)
    }

    /// Repeats a run that fails once it has started, since a server that was stopped or restarted is no fault of the link.
    pub fn probe_twice(&self, request: &Request) -> Result<Probe> {
        let first = self.probe(request)?;
        if first.error.is_none() || !first.has_started() {
            return Ok(first);
        }
        Ok(Probe {
            earlier_error: first.error,
            ..self.probe(request)?
        })
    }

    /// If this run fails, the caller must call [`Self::require_server`] once it has no other run going.
    pub fn run(&self, request: &Request, observer: &mut impl Observer) -> Result<Probe> {
        let trace = self.client.run(request, observer)?;
        self.client.interrupt.check()?;
        Ok(Probe {
            summary: (Source::of_run(&trace.info, &trace).summarise()).into_result()?,
            error: trace.error,
            earlier_error: None,
        })
    }

    /// Fails unless the server still answers.
    pub fn require_server(&self) -> Result<()> {
        let error = self.client.run(&self.greeting(), &mut ())?.error;
        self.client.interrupt.check()?;
        error.map_or(Ok(()), |error| {
            Err(error.within("the server stopped answering during the checks"))
        })
    }
}
