//! One end's part in a run, as far as it is the same for the client and the server.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arrivals::ArrivalWatchdog;
use super::control::Control;
use super::describe::{HostSettings, polling_concerns};
use super::fetch_space::OwnRecords;
use super::limits::{Reservation, ResourceNeeds};
use super::path_check::PathCheck;
use super::storage::Storage;
use crate::clock::{Anchor, HostClock};
use crate::engine::{
    Capture, ClockLog, Core, Fault, Footprint, Progress, RunContext, WorkerPool, WorkerSetup,
};
use crate::error::{Error, Result};
use crate::plan::{Direction, Plan, Side, Transport};
use crate::rdma::{CqeFields, Pd, Xrcd, locked_memory_limit};
use crate::trace::{HostInfo, RecordStore, Recording, WarningKind};
use crate::units::format_size;

const CLOCK_SAMPLES: Duration = Duration::from_millis(100);

/// An end that has allocated all that its plan needs.
pub struct Session {
    pub context: Arc<RunContext>,
    pub workers: Vec<WorkerSetup>,
    /// The most that a counted run's records take.
    pub max_record_bytes: Option<u64>,
    /// Present if both ends have agreed to one.
    pub path_check: Option<PathCheck>,
    storage: Storage,
    store: RecordStore,
    concerns: Vec<WarningKind>,
}

/// An end whose loops have run.
pub struct Measured {
    pub recording: Recording,
    pub started_unix_ns: i64,
    pub concerns: Vec<WarningKind>,
    pub fault: Option<Fault>,
    pub path_check: Option<PathCheck>,
    /// To be kept until the other end has finished too.
    pub resources: Vec<Box<dyn Send>>,
}

fn check_locked_memory(buffers: u64) -> Result<()> {
    let needed = buffers.saturating_add(Control::LOCKED_BYTES);
    match locked_memory_limit() {
        Some(limit) if needed > limit => Err(Error::failed(format!(
            "cannot register {} of buffers: the locked-memory limit is {}",
            format_size(needed),
            format_size(limit)
        ))
        .help("raise it with `ulimit -l unlimited`, or lower --depth or --size")),
        _ => Ok(()),
    }
}

/// Chooses where the records go, and reserves all that the run needs. Also gives the spool's bytes among that.
fn reserve(
    reservation: &Reservation,
    plan: &Plan,
    footprint: &Footprint,
    max_record_bytes: Option<u64>,
) -> Result<(Storage, u64)> {
    let mut storage = Storage::choose(plan, footprint, reservation.memory_share());
    loop {
        // A timed run may not keep up with its --rate, so it takes spool as it goes, and fails when there is none.
        let spool = match storage {
            Storage::InMemory { .. } => 0,
            Storage::Spooled(pool) => {
                max_record_bytes.unwrap_or(pool.bytes().min(reservation.ledger.limits.spool))
            }
        };
        let memory = footprint
            .buffers
            .saturating_add(footprint.queues)
            .saturating_add(storage.memory_bytes());
        let Err(refusal) = reservation.reserve(
            plan,
            ResourceNeeds {
                connections: plan.connections.into(),
                memory,
                spool,
            },
        ) else {
            return Ok((storage, spool));
        };
        // Another client may have taken the memory since the choice was made.
        let smaller = Storage::choose(plan, footprint, reservation.memory_share());
        if smaller.memory_bytes() >= storage.memory_bytes() {
            return Err(refusal);
        }
        storage = smaller;
    }
}

impl Session {
    /// Checks the plan against every limit before it allocates anything for it.
    pub fn prepare(
        control: &mut Control,
        side: Side,
        plan: Plan,
        pd: &Arc<Pd>,
        host: &HostSettings,
        reservation: &Reservation,
        end: &mut HostInfo,
    ) -> Result<Self, Fault> {
        let capture = Capture::choose(pd, &plan, CqeFields::NONE)?;
        (end.extended_cq, end.timestamp_source) = (capture.format.extended, Some(capture.source));
        end.timestamp_reason.clone_from(&capture.reason);

        let footprint = Footprint::of(&plan, side, &capture);
        let max_record_bytes = footprint.records.filter(|_| plan.count.is_some());
        let (storage, to_spool) = reserve(reservation, &plan, &footprint, max_record_bytes)?;
        check_locked_memory(footprint.buffers)?;

        let mut fault = None;
        let mut tick = || {
            control.watchdog.note_progress();
            control
                .pump()
                .map_err(|stopped| fault.insert(stopped).error.clone())
        };
        let mut concerns = Vec::new();
        let xrcd = (plan.transport == Transport::Xrc)
            .then(|| Xrcd::open(pd.device()))
            .transpose()?;
        let context = Arc::new(RunContext {
            plan,
            side,
            pd: pd.clone(),
            capture,
            xrcd,
        });
        let mut allocate = || {
            let mut store = RecordStore::in_memory();
            if let Storage::Spooled(pool) = storage {
                let file = host
                    .spool
                    .create_within(to_spool, reservation.spool_quota())?;
                store = RecordStore::spooling(file, pool, &mut tick)?;
                let folder = host.spool.path().display().to_string();
                concerns.extend(
                    host.spool
                        .is_in_memory()
                        .then_some(WarningKind::SpoolInMemory { side, folder }),
                );
            }
            let nearby = pd.device().nearby_cpus();
            let worker = |thread: u32| {
                let core = Core::choose(thread as usize, &host.cpus, nearby.as_deref());
                tick()
                    .and_then(|()| WorkerSetup::new(&context, thread, core, &mut store, &mut tick))
            };
            Ok((
                (0..context.plan.threads)
                    .map(worker)
                    .collect::<Result<_>>()?,
                store,
            ))
        };
        let (workers, store) =
            allocate().map_err(|error: Error| fault.unwrap_or_else(|| error.into()))?;
        Ok(Self {
            context,
            workers,
            max_record_bytes,
            path_check: None,
            storage,
            store,
            concerns,
        })
    }

    pub fn own_records(&self) -> OwnRecords {
        match self.storage {
            Storage::InMemory { bytes } => OwnRecords::InMemory { bytes },
            Storage::Spooled(_) => OwnRecords::Spooled {
                max_bytes: self.max_record_bytes,
            },
        }
    }

    /// Runs the polling threads until they end or anything fails. `watch` is called about ten times a second,
    /// with the progress and the bytes spooled.
    /// Only a failure to start them is an error: a later one is in the result, beside the records.
    pub fn measure(
        self,
        control: &mut Control,
        anchor: Anchor,
        end: &mut HostInfo,
        mut watch: impl FnMut(&mut Control, Progress, u64) -> Result<(), Fault>,
    ) -> Result<Measured, Fault> {
        let Self {
            context,
            workers,
            store,
            mut concerns,
            path_check,
            ..
        } = self;
        let (
            RunContext {
                plan,
                side,
                capture,
                ..
            },
            device,
        ) = (&*context, context.pd.device());
        let (mut clocks, counters) = (
            ClockLog::new(anchor, plan, device, capture),
            device.counters(end.port),
        );
        let read_cost = HostClock::get().read_cost();
        let (scale, started_unix_ns) = clocks.start();
        let mut pool = WorkerPool::start(workers, scale)?;

        let (mut seen, mut sampled) = (Progress::default(), Instant::now());
        let mut arrivals = ArrivalWatchdog::new(plan, Instant::now());
        let mut supervise = || -> Result<(), Fault> {
            while !pool.has_finished() {
                let progress = pool.progress();
                if progress != seen {
                    control.watchdog.note_progress();
                }
                // Heartbeats can queue behind data, which then shows just as well that the sender lives.
                if std::mem::replace(&mut seen, progress).received != progress.received {
                    control.watchdog.heard();
                }
                control.pump()?;
                store.failure().map_or(Ok(()), Err)?;
                // If the other end has gone silent too, that is the better explanation, and `pump` is about to give it.
                if control.watchdog.silence() < plan.timeout() / 2 {
                    arrivals.check(progress, Instant::now())?;
                }
                if sampled.elapsed() >= CLOCK_SAMPLES {
                    sampled = Instant::now();
                    clocks.sample();
                    watch(control, progress, store.spooled_bytes())?;
                }
                control.wait(Some(pool.as_fd()), CLOCK_SAMPLES)?;
            }
            Ok(())
        };
        let stopped = supervise().err();
        // Both ends stop at once, so that each records what the other had in flight.
        stopped.iter().for_each(|fault| control.report(fault));
        let mut outcome = pool.finish();
        let mut fault = stopped;
        if let Some(own) = outcome.fault.take().filter(|own| {
            fault
                .as_ref()
                .is_none_or(|known| own.certainty > known.certainty)
        }) {
            control.report(&own);
            fault = Some(own);
        }
        let mut fault = fault.map(|fault| control.explain(fault));
        control.watchdog.note_progress();

        let mut polling = outcome.polling;
        (polling.clock_read_ns, polling.spool_wait_ns) =
            (read_cost * scale.ns_per_tick, store.waited_ns());
        polling.cpus.sort_unstable();
        let (recording, spooled_bytes) =
            clocks.into_recording(*side, plan.threads, capture, store, outcome.streams);
        polling.spooled_bytes = spooled_bytes;
        concerns.extend(polling_concerns(
            *side,
            &polling,
            device.numa_node().zip(device.nearby_cpus()),
        ));
        concerns.extend((outcome.busy_polls > 0).then_some(WarningKind::BusyPolls {
            side: *side,
            polls: outcome.busy_polls,
        }));
        concerns.extend(
            (outcome.stale_datagrams > 0).then_some(WarningKind::StaleDatagrams {
                side: *side,
                count: outcome.stale_datagrams,
            }),
        );
        let unsent = recording
            .send_tallies()
            .filter_map(|tally| tally.unsent)
            .sum();
        concerns.extend((unsent > 0).then_some(WarningKind::ScheduleCutShort {
            side: *side,
            unsent,
        }));
        (end.polling, end.counters) = (
            Some(polling),
            device.counters(end.port).risen_since(&counters),
        );
        if device.port(end.port).is_ok_and(|port| !port.is_active()) {
            fault = fault.map(|fault| {
                fault.map(|error| error.noting(format_args!("the {side}'s port is down")))
            });
        }
        Ok(Measured {
            recording,
            started_unix_ns,
            concerns,
            fault,
            path_check,
            resources: outcome.resources,
        })
    }
}

/// How far the messages had got, for a run that failed: the connection that was furthest behind.
pub fn how_far(recording: &Recording, plan: &Plan) -> String {
    let streams = &recording.manifest.streams;
    let done = recording.messages();
    let Some(laggard) = streams.iter().min_by_key(|stream| stream.tally.messages) else {
        return "this end has no messages of its own".to_owned();
    };
    let verb = if laggard.direction == Direction::Tx {
        "sent"
    } else {
        "received"
    };
    let of = plan
        .count
        .map_or_else(String::new, |count| format!(" of {count}"));
    format!(
        "{done} messages were done here; connection {} had {verb} {}{of}",
        laggard.connection, laggard.tally.messages
    )
}
