//! What counts as usual in a watch. A window's own medians would not do, since an incident can fill most of it.

use std::time::{Duration, Instant};

use crate::explain::UsualTimes;

/// Times that have been slow for this long become the usual ones.
const MAX_SLOW_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Baseline {
    times: Option<UsualTimes>,
    slow_since: Option<Instant>,
}

impl Baseline {
    pub fn times(&self) -> Option<UsualTimes> {
        self.times.clone()
    }

    /// Takes in a finished window's times. Returns whether slow ones have just become usual.
    pub fn update(&mut self, times: UsualTimes, now: Instant) -> bool {
        let is_slow = (self.times.as_ref()).is_some_and(|usual| times.is_slow_beside(usual));
        if is_slow && now - *self.slow_since.get_or_insert(now) < MAX_SLOW_TIME {
            return false;
        }
        (self.times, self.slow_since) = (Some(times), None);
        is_slow
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::explain::StreamTimes;
    use crate::plan::{Direction, Side};

    #[test]
    fn slow_times_become_usual_only_after_a_minute() {
        let times = |transit_ns| {
            let mut usual = UsualTimes::default();
            let times = StreamTimes {
                transit_ns,
                ..StreamTimes::default()
            };
            usual.set(Side::Client, Direction::Rx, times);
            usual
        };
        let (mut baseline, start) = (Baseline::default(), Instant::now());
        for (seconds, transit_ns, usual_ns, has_changed) in [
            (0, 5_000, 5_000, false),
            (1, 6_000, 6_000, false),
            (2, 9_000_000, 6_000, false),
            (50, 7_000, 7_000, false),
            (70, 9_000_000, 7_000, false),
            (129, 9_000_000, 7_000, false),
            (130, 9_000_000, 9_000_000, true),
        ] {
            let now = start + Duration::from_secs(seconds);
            assert_eq!(baseline.update(times(transit_ns), now), has_changed);
            assert_eq!(baseline.times(), Some(times(usual_ns)), "at {seconds} s");
        }
    }
}
