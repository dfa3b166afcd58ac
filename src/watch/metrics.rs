//! The metrics of a watch. Their names and labels are only ever added to.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::error::Result;
use crate::explain::Cause;
use crate::intervals::IntervalFigures;
use crate::os::lock;
use crate::output::MetricsFile;

pub struct WatchMetrics {
    /// The lock keeps an older text from replacing a newer one.
    file: Option<Mutex<MetricsFile>>,
    latency: Histogram,
    messages: Counter,
    lost: Counter,
    unexamined: Counter,
    incidents: Family<[(&'static str, &'static str); 1], Counter>,
    outages: Counter,
    peer_up: Gauge,
    updated: Gauge<f64, AtomicU64>,
}

impl WatchMetrics {
    pub fn new(file: Option<MetricsFile>) -> Self {
        let mut metrics = Self {
            file: None,
            // From 1 us to 17 s.
            latency: Histogram::new(exponential_buckets(1e-6, 2.0, 25)),
            messages: Counter::default(),
            lost: Counter::default(),
            unexamined: Counter::default(),
            incidents: Family::default(),
            outages: Counter::default(),
            peer_up: Gauge::default(),
            updated: Gauge::default(),
        };
        // Prometheus cannot see the rise of a series that first appears at 1.
        for cause in Cause::ALL {
            metrics.incidents_of(*cause).inc_by(0);
        }
        metrics.file = file.map(|file| Mutex::new(metrics.register_in(file)));
        metrics
    }

    fn register_in(&self, mut file: MetricsFile) -> MetricsFile {
        let registry = &mut file.registry;
        let help = "Round trips in ping-pong, or else the time from post to completion";
        registry.register("latency_seconds", help, self.latency.clone());
        for (name, help, counter) in [
            ("messages", "Sends that completed", &self.messages),
            ("lost_messages", "Datagrams that never came", &self.lost),
            (
                "unexamined_messages",
                "Messages that came too fast for incidents to be looked for among them",
                &self.unexamined,
            ),
            (
                "outages",
                "Times that the connection was lost",
                &self.outages,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("incidents", "Incidents, by cause", self.incidents.clone());
        registry.register(
            "peer_up",
            "Whether the server is connected",
            self.peer_up.clone(),
        );
        let help = "When the last interval ended";
        registry.register("watch_timestamp_seconds", help, self.updated.clone());
        file
    }

    fn incidents_of(&self, cause: Cause) -> Counter {
        (self.incidents.get_or_create(&[("cause", cause.name())])).clone()
    }

    pub fn record_time(&self, nanos: i64) {
        if self.file.is_some() {
            self.latency.observe(nanos as f64 / 1e9);
        }
    }

    pub fn add_interval(&self, interval: &IntervalFigures) {
        self.messages.inc_by(interval.messages);
        self.lost.inc_by(interval.lost);
        (self.updated).set((interval.unix_ns + interval.duration_ns) as f64 / 1e9);
    }

    pub fn add_incidents<'a>(&self, causes: impl Iterator<Item = &'a Cause>) {
        for cause in causes {
            self.incidents_of(*cause).inc();
        }
    }

    pub fn add_unexamined(&self, messages: u64) {
        self.unexamined.inc_by(messages);
    }

    pub fn add_outage(&self) {
        self.outages.inc();
    }

    pub fn set_up(&self, is_up: bool) {
        self.peer_up.set(is_up.into());
    }

    pub fn save(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| lock(file).save())
    }
}
