//! Watches the polling threads from outside.
//!
//! A thread that busy-polls sees its own stalls as gaps between its clock readings, and its CPU
//! time only says where it was. A thread that sleeps cannot tell a stall from a quiet link. So the
//! watching thread wakes often, reads how long the sleeper has waited for a core, and notices when
//! its own sleep overran because the whole process did not run.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{LogLimits, PeriodLog};
use crate::clock::{HostClock, HostScale, TickSpan, Ticks};
use crate::os::{Periodic, PeriodicTask, Subscription, ThreadClock, lock};

const SLEEPER_INTERVAL: Duration = Duration::from_millis(2);
const POLLER_INTERVAL: Duration = Duration::from_millis(100);

/// A period in which a thread that busy-polls lost CPU time.
#[derive(Clone)]
pub struct CpuLoss {
    pub start: Ticks,
    pub end: Ticks,
    pub off_cpu: Duration,
    /// The part of that which it spent waiting for a core.
    pub core_wait: Duration,
}

/// What was seen of one thread.
pub enum Observations {
    Poller {
        losses: Vec<CpuLoss>,
        /// Smaller losses may be missing.
        min_loss: Duration,
    },
    Sleeper {
        core_waits: PeriodLog,
        /// When neither it nor the watching thread ran.
        pauses: PeriodLog,
        /// The longest time planned between two looks. A shorter pause can be missed.
        interval: Duration,
    },
}

impl Observations {
    /// What was seen in several periods, as if in one. Returns `None` if there are none.
    pub fn merged<'a>(
        all: impl Iterator<Item = &'a Self> + Clone,
        limits: LogLimits,
    ) -> Option<Self> {
        let (mut all_losses, mut coarsest) = (Vec::new(), Duration::ZERO);
        let (mut all_waits, mut all_pauses) = (Vec::new(), Vec::new());
        for one in all.clone() {
            match one {
                Self::Poller { losses, min_loss } => {
                    all_losses.extend_from_slice(losses);
                    coarsest = coarsest.max(*min_loss);
                }
                Self::Sleeper {
                    core_waits,
                    pauses,
                    interval,
                } => {
                    all_waits.push(core_waits);
                    all_pauses.push(pauses);
                    coarsest = coarsest.max(*interval);
                }
            }
        }
        Some(match all.into_iter().next()? {
            Self::Poller { .. } => Self::Poller {
                losses: all_losses,
                min_loss: coarsest,
            },
            Self::Sleeper { .. } => Self::Sleeper {
                core_waits: PeriodLog::merged(all_waits.into_iter(), limits),
                pauses: PeriodLog::merged(all_pauses.into_iter(), limits),
                interval: coarsest,
            },
        })
    }
}

#[derive(Clone, Copy)]
struct CpuReading {
    at: Ticks,
    cpu_time: Duration,
    core_wait: Duration,
}

impl CpuReading {
    fn of(thread: &ThreadClock) -> Option<Self> {
        let core_wait = thread.core_wait()?;
        Some(Self {
            cpu_time: thread.cpu_time()?,
            at: HostClock::get().read(),
            core_wait,
        })
    }
}

/// How the watching thread itself fared since its last round.
#[derive(Clone, Copy)]
struct Round {
    interval: Duration,
    own_core_wait: Duration,
    /// Whether the process has only one core, so that what keeps one thread from it keeps all.
    has_one_core: bool,
}

struct WatchedThread {
    clock: ThreadClock,
    last: CpuReading,
    last_interval: Duration,
    observations: Observations,
}

struct ThreadSubscriber {
    sleeps: bool,
    scale: HostScale,
    limits: LogLimits,
    /// Present while the thread's loop runs.
    thread: Mutex<Option<WatchedThread>>,
}

impl ThreadSubscriber {
    fn first_min_loss(&self) -> Duration {
        Duration::from_nanos(self.scale.span_ns(self.limits.min) / 2)
    }

    fn observe(&self, thread: &mut WatchedThread, round: Round) {
        let Some(now) = CpuReading::of(&thread.clock) else {
            return;
        };
        let last = std::mem::replace(&mut thread.last, now);
        thread.last_interval = round.interval;
        let elapsed = Duration::from_nanos(self.scale.span_ns(now.at.since_reading(last.at)));
        let off_cpu = elapsed.saturating_sub(now.cpu_time.saturating_sub(last.cpu_time));
        let core_wait = now.core_wait.saturating_sub(last.core_wait);
        let before_now = |time| now.at + TickSpan(-self.scale.span_ticks(time).0);

        match &mut thread.observations {
            Observations::Poller { losses, min_loss } => {
                if off_cpu >= *min_loss {
                    losses.push(CpuLoss {
                        start: last.at,
                        end: now.at,
                        off_cpu,
                        core_wait,
                    });
                }
                if losses.len() >= 2 * self.limits.entries {
                    losses.sort_by_key(|loss| Reverse(loss.off_cpu));
                    *min_loss = losses[self.limits.entries].off_cpu;
                    losses.truncate(self.limits.entries);
                }
            }
            Observations::Sleeper {
                core_waits,
                pauses,
                interval,
            } => {
                *interval = round.interval.max(*interval);
                // The wait ended at some time since the last look. If this look is late, the
                // watching thread most likely waited as long.
                let ago = round.interval.min(elapsed) / 2;
                core_waits.offer(before_now(ago + core_wait), before_now(ago));

                let overrun = off_cpu.saturating_sub(round.interval);
                let own_wait = round.own_core_wait.min(overrun);
                pauses.offer(before_now(overrun), before_now(own_wait));
                if round.has_one_core {
                    core_waits.offer(before_now(own_wait), now.at);
                }
            }
        }
    }
}

struct ThreadWatcher {
    own_clock: ThreadClock,
    own_core_wait: Duration,
    has_one_core: bool,
}

impl PeriodicTask for ThreadWatcher {
    type Subscriber = ThreadSubscriber;
    const NAME: &str = "stalls";

    fn new() -> Self {
        let own_clock = ThreadClock::of_this_thread();
        Self {
            own_core_wait: own_clock.core_wait().unwrap_or_default(),
            own_clock,
            has_one_core: std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1),
        }
    }

    fn interval(subscriber: &ThreadSubscriber) -> Duration {
        if subscriber.sleeps {
            SLEEPER_INTERVAL
        } else {
            POLLER_INTERVAL
        }
    }

    fn run(&mut self, subscribers: &[Arc<ThreadSubscriber>], interval: Duration) {
        let before = self.own_core_wait;
        if subscribers.iter().any(|subscriber| subscriber.sleeps) {
            self.own_core_wait = self.own_clock.core_wait().unwrap_or(before);
        }
        let round = Round {
            interval,
            own_core_wait: self.own_core_wait.saturating_sub(before),
            has_one_core: self.has_one_core,
        };
        for subscriber in subscribers {
            if let Some(thread) = &mut *lock(&subscriber.thread) {
                // Another run's sleeper can make the rounds more frequent than this thread needs.
                let since_last = HostClock::get().read().since_reading(thread.last.at);
                if subscriber.sleeps
                    || since_last >= subscriber.scale.span_ticks(POLLER_INTERVAL / 2)
                {
                    subscriber.observe(thread, round);
                }
            }
        }
    }
}

/// The watch on one polling thread.
pub struct ThreadWatch(Subscription<ThreadWatcher>);

impl ThreadWatch {
    /// Call it on the thread that starts the polling thread.
    pub fn new(sleeps: bool, scale: HostScale, limits: LogLimits) -> Self {
        static WATCHER: Periodic<ThreadWatcher> = Periodic::new();
        Self(WATCHER.subscribe(ThreadSubscriber {
            sleeps,
            scale,
            limits,
            thread: Mutex::new(None),
        }))
    }

    /// Call it on the polling thread, just before its loop.
    pub fn begin(&self) {
        let subscriber = &self.0.subscriber;
        let limits = subscriber.limits;
        let observations = if subscriber.sleeps {
            Observations::Sleeper {
                core_waits: PeriodLog::new(limits),
                pauses: PeriodLog::new(limits),
                interval: SLEEPER_INTERVAL,
            }
        } else {
            Observations::Poller {
                losses: Vec::new(),
                min_loss: subscriber.first_min_loss(),
            }
        };
        let clock = ThreadClock::of_this_thread();
        let first = CpuReading::of(&clock).filter(|_| self.0.is_served);
        *lock(&subscriber.thread) = first.map(|last| WatchedThread {
            clock,
            last,
            last_interval: SLEEPER_INTERVAL,
            observations,
        });
    }

    pub fn sleeps(&self) -> bool {
        self.0.subscriber.sleeps
    }

    /// Takes what has been seen so far, if the loop is running and can be watched.
    pub fn take_so_far(&self) -> Option<Observations> {
        let subscriber = &self.0.subscriber;
        Some(match &mut lock(&subscriber.thread).as_mut()?.observations {
            Observations::Poller { losses, min_loss } => Observations::Poller {
                losses: std::mem::take(losses),
                min_loss: std::mem::replace(min_loss, subscriber.first_min_loss()),
            },
            Observations::Sleeper {
                core_waits,
                pauses,
                interval,
            } => Observations::Sleeper {
                core_waits: core_waits.take(subscriber.limits),
                pauses: pauses.take(subscriber.limits),
                interval: std::mem::replace(interval, SLEEPER_INTERVAL),
            },
        })
    }

    /// Call it on the polling thread, just after its loop. Returns `None` if the thread could not be watched.
    pub fn end(&self) -> Option<Observations> {
        let subscriber = &self.0.subscriber;
        let mut thread = lock(&subscriber.thread).take()?;
        // A stall that ends the run is over before the watching thread's next round.
        let round = Round {
            interval: thread.last_interval,
            own_core_wait: Duration::ZERO,
            has_one_core: false,
        };
        subscriber.observe(&mut thread, round);
        Some(thread.observations)
    }
}
