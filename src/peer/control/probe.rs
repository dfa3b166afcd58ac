//! Clock probes: each reads the server's clock between two readings of the client's.

use std::time::{Duration, Instant};

use super::{Control, PROBE_POLLING};
use crate::clock::{HostClock, PeerTicks, Reading};
use crate::engine::Fault;
use crate::peer::protocol::kind;

/// Probes sent back to back. A burst ends at `max_probes`, or once it has taken `time` and sent `min_probes`.
pub struct ProbeBurst {
    min_probes: u32,
    max_probes: u32,
    time: Duration,
}

impl ProbeBurst {
    /// Before and after the run. The first probes only wake the server and warm the caches.
    pub const IDLE: Self = Self {
        min_probes: 4,
        max_probes: 64,
        time: Duration::from_millis(60),
    };
    /// During a long run, where both ends' polling should be disturbed as little as possible.
    pub const UNDER_LOAD: Self = Self {
        min_probes: 1,
        max_probes: 4,
        time: Duration::from_millis(1),
    };
}

impl Control {
    /// Sends a burst, and returns the probe with the shortest round trip.
    pub fn probe_clock(&mut self, burst: &ProbeBurst) -> Result<Reading<PeerTicks>, Fault> {
        let started = Instant::now();
        let mut readings = Vec::with_capacity(burst.max_probes as usize);
        for sent in 1..=burst.max_probes {
            let more = sent < burst.min_probes
                || (sent < burst.max_probes && started.elapsed() < burst.time);
            let reading = self.probe_once(more);
            self.echo = None;
            self.busy_poll_until = Instant::now();
            readings.push(reading?);
            if !more {
                break;
            }
        }
        Ok(readings
            .into_iter()
            .min_by_key(Reading::width)
            .expect("a burst has at least one probe"))
    }

    fn probe_once(&mut self, more: bool) -> Result<Reading<PeerTicks>, Fault> {
        self.wait_for_room()?;
        self.transport.probe_fault().map_or(Ok(()), Err)?;
        self.echo = None;
        let body = u64::from(more).to_le_bytes();
        let (before, sending, _) =
            HostClock::get().bracket(|| self.transport.send(kind::PROBE, &body));
        sending.map_err(Fault::symptom)?;
        // This goes straight to busy-polling, since any work before that would widen the reading.
        self.busy_poll_until = Instant::now() + PROBE_POLLING;
        self.wait(None, Duration::ZERO)?;
        let echo = self.wait_until(|control| {
            (control.echo.map(Ok)).or_else(|| control.transport.probe_fault().map(Err))
        })??;
        Ok(Reading {
            before,
            value: echo.peer_clock,
            after: echo.arrived,
        })
    }
}
