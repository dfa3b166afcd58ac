//! Reads the server's clock between two readings of the client's.

use std::time::{Duration, Instant};

use super::control::Control;
use crate::clock::{HostClock, Reading};
use crate::engine::Fault;

/// A burst ends at its count, or once it has taken its time and has its least.
pub struct Burst {
    least: u32,
    most: u32,
    time: Duration,
}

impl Burst {
    /// Before and after the run. The first probes only wake the server and warm the caches.
    pub const IDLE: Self = Self {
        least: 4,
        most: 64,
        time: Duration::from_millis(60),
    };
    /// During a long run, where both ends' polling should be disturbed as little as possible.
    pub const UNDER_LOAD: Self = Self {
        least: 1,
        most: 4,
        time: Duration::from_millis(1),
    };

    /// The narrowest probe.
    pub fn send(&self, control: &mut Control) -> Result<Reading, Fault> {
        let (clock, started, mut narrowest) = (HostClock::get(), Instant::now(), None::<Reading>);
        for sent in 1.. {
            let more = sent < self.least || (sent < self.most && started.elapsed() < self.time);
            control.wait_for_room()?;
            let (before, sending, _) = clock.bracket(|| control.send_probe(more));
            let echo = sending.and_then(|()| {
                // Straight to polling, since all that comes before it widens the probe.
                control.wait(None, Duration::ZERO)?;
                control.wait_until(|control| control.echo)
            });
            control.stop_polling();
            let (value, after) = echo?;
            narrowest = narrowest
                .into_iter()
                .chain([Reading {
                    before,
                    value,
                    after,
                }])
                .min_by_key(Reading::width);
            if !more {
                break;
            }
        }
        Ok(narrowest.expect("at least one probe"))
    }
}
