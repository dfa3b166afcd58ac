//! Samples a port's counters through a run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::clock::{HostClock, HostScale, Monotonic, Ticks};
use crate::os::{Periodic, PeriodicTask, Subscription, lock};
use crate::rdma::{Counters, PortCounters};
use crate::trace::{CounterSample, Period};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this many samples with a rise, the nearest are joined.
const MAX_SAMPLES: usize = 1024;

/// The counters' values, at some time between `before` and `after`.
#[derive(Clone)]
struct CounterReading {
    before: Ticks,
    values: Counters,
    after: Ticks,
}

impl CounterReading {
    fn of(port: &PortCounters) -> Self {
        let (before, values, after) = HostClock::get().bracket(|| port.read());
        Self {
            before,
            values,
            after,
        }
    }
}

struct Rises {
    start: Ticks,
    end: Ticks,
    by_name: BTreeMap<String, u64>,
}

impl Rises {
    fn to_sample(&self, scale: &HostScale) -> CounterSample<Monotonic> {
        CounterSample {
            period: Period::between(scale.ns(self.start), scale.ns(self.end)),
            rises: self.by_name.clone(),
        }
    }
}

/// Joins the two neighbours that make the shortest sample.
fn join_nearest(samples: &mut Vec<Rises>) {
    let joined_length = |&index: &usize| samples[index].end.since(samples[index - 1].start);
    if let Some(index) = (1..samples.len()).min_by_key(joined_length) {
        let second = samples.remove(index);
        let first = &mut samples[index - 1];
        first.end = second.end;
        for (name, rise) in second.by_name {
            let total = first.by_name.entry(name).or_default();
            *total = total.saturating_add(rise);
        }
    }
}

struct CounterLog {
    last: CounterReading,
    samples: Vec<Rises>,
}

impl CounterLog {
    fn add(&mut self, reading: &CounterReading) {
        // The background thread may have begun this reading before the last one was made.
        if reading.before < self.last.after {
            return;
        }
        let by_name = reading.values.risen_since(&self.last.values);
        if !by_name.is_empty() {
            self.samples.push(Rises {
                start: self.last.before,
                end: reading.after,
                by_name,
            });
        }
        if self.samples.len() > MAX_SAMPLES {
            join_nearest(&mut self.samples);
        }
        self.last = reading.clone();
    }
}

struct CounterSubscriber {
    port: Arc<PortCounters>,
    log: Mutex<CounterLog>,
}

struct CounterSampler;

impl PeriodicTask for CounterSampler {
    type Subscriber = CounterSubscriber;
    const NAME: &str = "counters";

    fn new() -> Self {
        Self
    }

    fn interval(_: &CounterSubscriber) -> Duration {
        SAMPLE_INTERVAL
    }

    fn run(&mut self, subscribers: &[Arc<CounterSubscriber>], _: Duration) {
        let mut readings = BTreeMap::new();
        for subscriber in subscribers {
            let reading = readings
                .entry(Arc::as_ptr(&subscriber.port))
                .or_insert_with(|| CounterReading::of(&subscriber.port));
            lock(&subscriber.log).add(reading);
        }
    }
}

/// What a port's counters did in a run.
#[derive(Default)]
pub struct CounterResults {
    pub names: Vec<String>,
    pub totals: BTreeMap<String, u64>,
    pub samples: Vec<CounterSample<Monotonic>>,
}

pub struct CounterWatch {
    first: Counters,
    /// `None` if the port has no counters.
    subscription: Option<Subscription<CounterSampler>>,
}

impl CounterWatch {
    pub fn start(port: Arc<PortCounters>) -> Self {
        static SAMPLER: Periodic<CounterSampler> = Periodic::new();
        let first = CounterReading::of(&port);
        Self {
            first: first.values.clone(),
            subscription: (!port.is_empty()).then(|| {
                let log = Mutex::new(CounterLog {
                    last: first,
                    samples: Vec::new(),
                });
                SAMPLER.subscribe(CounterSubscriber { port, log })
            }),
        }
    }

    /// What the counters have done since `start`. Earlier samples are forgotten.
    pub fn since(&self, start: Ticks, scale: &HostScale) -> CounterResults {
        let mut results = CounterResults {
            names: self.first.names(),
            ..CounterResults::default()
        };
        if let Some(subscription) = &self.subscription {
            let samples = &mut lock(&subscription.subscriber.log).samples;
            samples.retain(|rises| rises.end.since(start).0 >= 0);
            results.samples = samples.iter().map(|it| it.to_sample(scale)).collect();
            for (name, &rise) in samples.iter().flat_map(|rises| &rises.by_name) {
                let total = results.totals.entry(name.clone()).or_default();
                *total = total.saturating_add(rise);
            }
        }
        results
    }

    pub fn finish(self, scale: &HostScale) -> CounterResults {
        let Some(subscription) = self.subscription else {
            return CounterResults::default();
        };
        let subscriber = subscription.subscriber.clone();
        drop(subscription);
        // Otherwise a short run's last reading would come from the cache that its first one filled.
        std::thread::sleep(subscriber.port.max_age);
        let last = CounterReading::of(&subscriber.port);
        let mut log = lock(&subscriber.log);
        log.add(&last);
        CounterResults {
            names: self.first.names(),
            totals: last.values.risen_since(&self.first),
            samples: log.samples.iter().map(|it| it.to_sample(scale)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_keeps_every_rise_and_spares_a_sample_that_stands_alone() {
        let sample = |start, rise| Rises {
            start: Ticks(start),
            end: Ticks(start + 10),
            by_name: BTreeMap::from([("np_cnp_sent".to_owned(), rise)]),
        };
        let mut samples = vec![sample(0, 1), sample(500, 2), sample(510, 4), sample(900, 8)];
        join_nearest(&mut samples);
        let describe = |rises: &Rises| (rises.start.0, rises.end.0, rises.by_name["np_cnp_sent"]);
        assert_eq!(
            samples.iter().map(describe).collect::<Vec<_>>(),
            [(0, 10, 1), (500, 520, 6), (900, 910, 8)]
        );
    }
}
