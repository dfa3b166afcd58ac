//! Maps a sequence on several threads, and consumes the results in the sequence's order.
//!
//! The calling thread produces the inputs. Any thread maps one, and the thread that finishes the
//! oldest result consumes it, so a result is mostly read from the cache that it was written to.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};
use crate::os::{MemoryCgroup, lock, spawn_scoped};

/// Producing and consuming each run on one thread at a time, so more threads would only wait.
const MAX_THREADS: usize = 8;
/// The other threads must not run out of inputs while the producing thread maps one.
const PENDING_PER_THREAD: usize = 4;
/// What a thread's pending inputs and results can take, when each is a part of a trace.
const BYTES_PER_THREAD: u64 = 12 << 20;
/// A sequence that is no longer than this is done before a thread would have started.
const INPUTS_BEFORE_THREADS: u64 = 4;

/// Takes an input, and leaves a used one in its place so that its memory is kept. An error means
/// that no more are wanted.
pub(super) type Feed<'a, I> = dyn FnMut(&mut I) -> Result<()> + 'a;

/// One for each core that the affinity and the cgroup allow, as far as the cgroup has memory.
fn allowed_threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let affordable = MemoryCgroup::available_bytes() / BYTES_PER_THREAD;
    (cores.min(MAX_THREADS) as u64).min(affordable).max(1) as usize
}

struct WorkQueues<I, O> {
    /// Those that no thread has taken yet, each with its number.
    inputs: VecDeque<(u64, I)>,
    /// A place for each input that has not been consumed. It is empty while the input waits or is
    /// mapped, and again while its result is consumed, which keeps other threads from consuming.
    results: VecDeque<Option<O>>,
    consumed: u64,
    spare_inputs: Vec<I>,
    spare_results: Vec<O>,
    failure: Option<Error>,
    is_closed: bool,
}

type Locked<'a, I, O> = MutexGuard<'a, WorkQueues<I, O>>;
type Consume<'a, O> = dyn FnMut(&mut O) -> Result<()> + Send + 'a;

struct Workers<'a, I, O> {
    queues: Mutex<WorkQueues<I, O>>,
    has_input: Condvar,
    has_consumed: Condvar,
    map: &'a (dyn Fn(&mut I, &mut O) + Sync),
    consume: Mutex<&'a mut Consume<'a, O>>,
}

/// Releases the other threads when one leaves, which in a panic would otherwise wait for ever.
struct CloseOnDrop<'a, 'b, I, O>(&'a Workers<'b, I, O>);

impl<I, O> Drop for CloseOnDrop<'_, '_, I, O> {
    fn drop(&mut self) {
        let mut queues = lock(&self.0.queues);
        queues.is_closed = true;
        if std::thread::panicking() {
            queues.failure = Some(Error::failed("a thread that reads rows has panicked"));
        }
        self.0.has_input.notify_all();
        self.0.has_consumed.notify_all();
    }
}

impl<I: Default, O: Default> Workers<'_, I, O> {
    /// Maps the oldest input, and consumes every result that is then next in order. If there is no
    /// input, it waits for `event` instead. `own` is the last result that this thread used.
    fn work_or_wait<'a>(
        &'a self,
        mut queues: Locked<'a, I, O>,
        own: &mut Option<O>,
        event: &Condvar,
    ) -> Locked<'a, I, O> {
        let Some((number, mut input)) = queues.inputs.pop_front() else {
            return event.wait(queues).unwrap_or_else(PoisonError::into_inner);
        };
        let spare = own.take().or_else(|| queues.spare_results.pop());
        drop(queues);
        let mut result = spare.unwrap_or_default();
        (self.map)(&mut input, &mut result);

        let mut queues = lock(&self.queues);
        queues.spare_inputs.push(input);
        let place = (number - queues.consumed) as usize;
        queues.results[place] = Some(result);
        while queues.failure.is_none()
            && let Some(mut result) = queues.results.front_mut().and_then(Option::take)
        {
            drop(queues);
            let outcome = lock(&self.consume)(&mut result);
            queues = lock(&self.queues);
            queues.results.pop_front();
            queues.consumed += 1;
            queues.spare_results.extend(own.replace(result));
            if let Err(error) = outcome {
                queues.failure = Some(error);
            }
            self.has_consumed.notify_one();
        }
        queues
    }

    fn work_until_closed(&self) {
        let _close = CloseOnDrop(self);
        let mut own = None;
        let mut queues = lock(&self.queues);
        while !queues.is_closed && queues.failure.is_none() {
            queues = self.work_or_wait(queues, &mut own, &self.has_input);
        }
    }

    fn submit(&self, number: u64, input: &mut I) {
        let mut queues = lock(&self.queues);
        let spare = queues.spare_inputs.pop().unwrap_or_default();
        let input = std::mem::replace(input, spare);
        queues.inputs.push_back((number, input));
        queues.results.push_back(None);
        drop(queues);
        self.has_input.notify_one();
    }

    fn work_until_at_most(&self, pending: usize, own: &mut Option<O>) -> Result<()> {
        let mut queues = lock(&self.queues);
        while queues.results.len() > pending && queues.failure.is_none() {
            queues = self.work_or_wait(queues, own, &self.has_consumed);
        }
        queues.failure.clone().map_or(Ok(()), Err)
    }
}

/// Gives `consume` what `map` makes of each input that `produce` feeds. Both are handed used values
/// to overwrite. The outcome is that of one thread doing it all in turn, including which error
/// comes first.
pub(super) fn map_in_order<I: Default + Send, O: Default + Send>(
    produce: impl FnOnce(&mut Feed<'_, I>) -> Result<()>,
    map: impl Fn(&mut I, &mut O) + Sync,
    consume: impl FnMut(&mut O) -> Result<()> + Send,
) -> Result<()> {
    map_on_threads(&allowed_threads, produce, map, consume)
}

fn map_on_threads<I: Default + Send, O: Default + Send>(
    threads: &dyn Fn() -> usize,
    produce: impl FnOnce(&mut Feed<'_, I>) -> Result<()>,
    map: impl Fn(&mut I, &mut O) + Sync,
    mut consume: impl FnMut(&mut O) -> Result<()> + Send,
) -> Result<()> {
    let workers = Workers {
        queues: Mutex::new(WorkQueues {
            inputs: VecDeque::new(),
            results: VecDeque::new(),
            consumed: 0,
            spare_inputs: Vec::new(),
            spare_results: Vec::new(),
            failure: None,
            is_closed: false,
        }),
        has_input: Condvar::new(),
        has_consumed: Condvar::new(),
        map: &map,
        consume: Mutex::new(&mut consume),
    };
    std::thread::scope(|scope| {
        let _close = CloseOnDrop(&workers);
        let mut own = None;
        let mut submitted = 0;
        let mut max_pending = 0;
        let produced = produce(&mut |input| {
            if submitted == INPUTS_BEFORE_THREADS {
                // A thread that cannot be started leaves its share to the others.
                let start = |_| spawn_scoped(scope, "rows", || workers.work_until_closed()).ok();
                max_pending = match (1..threads()).map_while(start).count() {
                    0 => 0,
                    started => (started + 1) * PENDING_PER_THREAD,
                };
            }
            workers.submit(submitted, input);
            submitted += 1;
            workers.work_until_at_most(max_pending, &mut own)
        });
        workers.work_until_at_most(0, &mut own).and(produced)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    const THREADS: [usize; 3] = [1, 2, MAX_THREADS];

    fn count_to(end: u64) -> impl FnOnce(&mut Feed<'_, u64>) -> Result<()> {
        move |feed| (0..end).try_for_each(|mut number| feed(&mut number))
    }

    fn square(number: &mut u64, square: &mut u64) {
        if number.is_multiple_of(7) {
            std::thread::yield_now();
        }
        *square = number.pow(2);
    }

    #[test]
    fn results_keep_their_order_and_few_are_pending() {
        for threads in THREADS {
            let consumed = AtomicU64::new(0);
            let produce = |feed: &mut Feed<'_, u64>| {
                (0..500).try_for_each(|mut number| {
                    let pending = number - consumed.load(Ordering::SeqCst);
                    assert!(pending <= (threads * PENDING_PER_THREAD) as u64);
                    feed(&mut number)
                })
            };
            let consume = |square: &mut u64| {
                assert_eq!(*square, consumed.fetch_add(1, Ordering::SeqCst).pow(2));
                Ok(())
            };
            map_on_threads(&|| threads, produce, square, consume).unwrap();
            assert_eq!(consumed.into_inner(), 500);
        }
    }

    #[test]
    fn inputs_are_mapped_on_several_threads_at_once() {
        let all_mapping = Barrier::new(3);
        let mapping = Mutex::new(std::collections::HashSet::new());
        let map = |number: &mut u64, _: &mut ()| {
            if (10..13).contains(number) {
                all_mapping.wait();
                lock(&mapping).insert(std::thread::current().id());
            }
        };
        map_on_threads(&|| 3, count_to(100), map, |_| Ok(())).unwrap();
        assert_eq!(lock(&mapping).len(), 3);
    }

    #[test]
    fn the_earliest_error_wins_and_everything_before_it_is_consumed() {
        for (threads, fails_at) in THREADS
            .into_iter()
            .flat_map(|n| [(n, 40), (n, 99), (n, 100)])
        {
            let produce =
                |feed: &mut Feed<'_, u64>| count_to(100)(feed).and(Err(Error::failed("produce")));
            let mut consumed = 0;
            let consume = |_: &mut u64| {
                if consumed == fails_at {
                    return Err(Error::failed("consume"));
                }
                consumed += 1;
                Ok(())
            };
            let error = map_on_threads(&|| threads, produce, square, consume).unwrap_err();
            let expected = if fails_at < 100 { "consume" } else { "produce" };
            assert_eq!((error.message(), consumed), (expected, fails_at));
        }
    }

    #[test]
    fn a_panic_in_any_stage_reaches_the_caller() {
        for (threads, stage) in THREADS.into_iter().flat_map(|n| [(n, 0), (n, 1), (n, 2)]) {
            let pass = |at, number: u64| {
                assert_ne!((at, number), (stage, 50));
                number
            };
            let outcome = std::panic::catch_unwind(|| {
                map_on_threads(
                    &|| threads,
                    |feed| (0..500).try_for_each(|number| feed(&mut pass(0, number))),
                    |input: &mut u64, result: &mut u64| *result = pass(1, *input),
                    |result| {
                        pass(2, *result);
                        Ok(())
                    },
                )
            });
            assert!(outcome.is_err(), "{threads} threads, stage {stage}");
        }
    }
}
