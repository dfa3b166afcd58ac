//! One background thread that does a task at intervals for all who have subscribed to it.
//!
//! A server can have a thousand runs at once, and a thread for each would cost more than they do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{ThreadClock, spawn};

/// The interval is stretched to keep the thread's CPU time below one part in this many.
const MIN_IDLE_FACTOR: u32 = 10;

pub trait PeriodicTask: 'static {
    type Subscriber: Send + Sync;
    /// The thread's name.
    const NAME: &str;

    /// Called on the task's thread.
    fn new() -> Self;
    /// The time that this subscriber wants between rounds.
    fn interval(subscriber: &Self::Subscriber) -> Duration;
    /// Does one round. It was due `interval` after the start of the last.
    fn run(&mut self, subscribers: &[Arc<Self::Subscriber>], interval: Duration);
}

struct PeriodicState<S> {
    subscribers: Vec<Arc<S>>,
    /// Present while the thread runs.
    thread: Option<Thread>,
}

/// The thread runs only while there are subscribers.
pub struct Periodic<T: PeriodicTask>(Mutex<PeriodicState<T::Subscriber>>);

/// Locks a mutex whose contents stay usable even if a thread panicked while it held them.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: PeriodicTask> Periodic<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(PeriodicState {
            subscribers: Vec::new(),
            thread: None,
        }))
    }

    /// The calling thread must not be pinned, since a thread that it starts would share its core.
    pub fn subscribe(&'static self, subscriber: T::Subscriber) -> Subscription<T> {
        let subscriber = Arc::new(subscriber);
        let mut state = lock(&self.0);
        state.subscribers.push(subscriber.clone());
        match &state.thread {
            Some(thread) => thread.unpark(),
            None => {
                let started = spawn(T::NAME, || self.serve());
                state.thread = started.ok().map(|handle| handle.thread().clone());
            }
        }
        Subscription {
            periodic: self,
            subscriber,
            is_served: state.thread.is_some(),
        }
    }

    /// The subscribers, or `None` if there are none and the thread is to end.
    fn subscribers(&self) -> Option<Vec<Arc<T::Subscriber>>> {
        let mut state = lock(&self.0);
        if state.subscribers.is_empty() {
            state.thread = None;
            return None;
        }
        Some(state.subscribers.clone())
    }

    fn serve(&self) {
        let mut task = T::new();
        let own_clock = ThreadClock::of_this_thread();
        let cpu_time = || own_clock.cpu_time().unwrap_or_default();
        // The cheapest of the last rounds is taken, since the first ones run on cold caches.
        let mut costs = [Duration::ZERO; 4];
        let mut last_round = Instant::now();
        let mut cpu_time_before = cpu_time();
        while let Some(subscribers) = self.subscribers() {
            let wanted = subscribers.iter().map(|one| T::interval(one)).min();
            let affordable = costs.iter().min().map(|cost| *cost * MIN_IDLE_FACTOR);
            let interval = wanted.max(affordable).unwrap_or_default();
            if let Some(left) = interval.checked_sub(last_round.elapsed()) {
                drop(subscribers);
                std::thread::park_timeout(left);
                continue;
            }
            last_round = Instant::now();
            task.run(&subscribers, interval);
            let cpu_time_after = cpu_time();
            costs.rotate_left(1);
            costs[0] = cpu_time_after.saturating_sub(cpu_time_before);
            cpu_time_before = cpu_time_after;
        }
    }
}

/// Dropping it ends the subscription.
pub struct Subscription<T: PeriodicTask> {
    periodic: &'static Periodic<T>,
    pub subscriber: Arc<T::Subscriber>,
    /// False if the thread could not be started. That costs evidence, and is no reason to fail a run.
    pub is_served: bool,
}

impl<T: PeriodicTask> Drop for Subscription<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.periodic.0);
        state
            .subscribers
            .retain(|other| !Arc::ptr_eq(other, &self.subscriber));
        if let Some(thread) = state
            .thread
            .as_ref()
            .filter(|_| state.subscribers.is_empty())
        {
            thread.unpark();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::thread::ThreadId;

    use super::*;

    struct Report;

    impl PeriodicTask for Report {
        type Subscriber = (Duration, Sender<ThreadId>);
        const NAME: &str = "report";

        fn new() -> Self {
            Self
        }

        fn interval(subscriber: &Self::Subscriber) -> Duration {
            subscriber.0
        }

        fn run(&mut self, subscribers: &[Arc<Self::Subscriber>], _: Duration) {
            for subscriber in subscribers {
                let _ = subscriber.1.send(std::thread::current().id());
            }
        }
    }

    #[test]
    fn one_thread_serves_all_at_the_shortest_interval_and_ends_with_the_last() {
        static REPORTS: Periodic<Report> = Periodic::new();
        const DEADLINE: Duration = Duration::from_secs(60);
        let subscribe = |interval| {
            let (sender, rounds) = channel();
            (REPORTS.subscribe((interval, sender)), rounds)
        };
        let (hourly, hourly_rounds) = subscribe(Duration::from_secs(3600));
        let (eager, eager_rounds) = subscribe(Duration::from_millis(1));
        assert_eq!(
            hourly_rounds.recv_timeout(DEADLINE).unwrap(),
            eager_rounds.recv_timeout(DEADLINE).unwrap()
        );

        drop((eager, hourly));
        let started = Instant::now();
        while lock(&REPORTS.0).thread.is_some() {
            assert!(started.elapsed() < DEADLINE);
            std::thread::sleep(Duration::from_millis(1));
        }
        let (_again, rounds) = subscribe(Duration::from_millis(1));
        rounds.recv_timeout(DEADLINE).unwrap();
    }
}
