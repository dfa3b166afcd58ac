//! One end's part in a run, as far as it is the same for the client and the server.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arrivals::ArrivalWatchdog;
use super::control::{Control, RdmaControl};
use super::fetch_space::OwnRecords;
use super::host_settings::HostSettings;
use super::limits::{Reservation, ResourceNeeds};
use super::path_check::PathCheck;
use super::storage::Storage;
use crate::clock::{Anchor, HostClock, UnixNs};
use crate::engine::{
    CLOCK_SAMPLE_INTERVAL, Capture, Core, Fault, Footprint, LoopRecords, Progress, RecentRecords,
    Recorder, RunContext, WorkerPool, WorkerSetup,
};
use crate::error::{Error, Result};
use crate::os::LOCKED_MEMORY_REMEDY;
use crate::plan::{Direction, Plan, Side};
use crate::rdma::{CqeFields, Pd, RemoteMr, locked_memory_limit};
use crate::trace::{Destinations, HostInfo, RecordStore, Recording, Ring, RingReader, WarningKind};
use crate::units::format_size;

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
    warnings: Vec<WarningKind>,
}

/// An end whose loops have run.
pub struct Measured {
    pub recording: Recording,
    pub started_unix: UnixNs,
    pub warnings: Vec<WarningKind>,
    pub fault: Option<Fault>,
    pub path_check: Option<PathCheck>,
    /// Present if the run was followed.
    pub recent: Option<Arc<RecentRecords>>,
    /// To be kept until the other end has finished too.
    pub resources: Vec<Box<dyn Send>>,
}

/// Who looks after an end while its loops run.
pub trait Supervisor {
    /// Called once the loops have started, if the run is followed.
    fn follow(&mut self, recent: &Arc<RecentRecords>);

    /// Called about ten times a second.
    fn look(
        &mut self,
        control: &mut Control,
        progress: Progress,
        spooled_bytes: u64,
    ) -> Result<(), Fault>;
}

/// What an end brings to a run besides its device.
#[derive(Clone, Copy)]
pub struct EndSettings<'a> {
    pub side: Side,
    pub host: &'a HostSettings,
    pub reservation: &'a Reservation,
    /// Whether this end's messages are to be counted and timed for each interval.
    pub has_intervals: bool,
}

impl EndSettings<'_> {
    /// Who reads this end's ring, if it has one.
    fn ring_readers(&self, plan: &Plan) -> Option<Vec<RingReader>> {
        let readers = [
            self.has_intervals.then_some(RingReader::Intervals),
            plan.watch.then_some(RingReader::Windows),
        ];
        let is_followed = self.has_intervals || plan.watch || plan.reports_loss;
        is_followed.then(|| readers.into_iter().flatten().collect())
    }
}

/// `queues` is 0 on a device whose queues may not count as locked memory.
fn check_locked_memory(buffers: u64, queues: u64) -> Result<()> {
    let needed = buffers.saturating_add(RdmaControl::LOCKED_BYTES);
    let and_queues = match queues {
        0 => String::new(),
        _ => format!(" and at least {} of queues", format_size(queues)),
    };
    match locked_memory_limit() {
        Some(limit) if needed.saturating_add(queues) > limit => Err(Error::failed(format!(
            "cannot register {} of buffers{and_queues}: the locked-memory limit is {} (RLIMIT_MEMLOCK)",
            format_size(needed),
            format_size(limit)
        ))
        .help(format!(
            "{LOCKED_MEMORY_REMEDY}, or lower --depth or --size"
        ))),
        _ => Ok(()),
    }
}

/// Chooses where the records go, and reserves all that the run needs. Also gives the spool's bytes among that.
fn reserve(
    reservation: &Reservation,
    plan: &Plan,
    footprint: &Footprint,
    max_record_bytes: Option<u64>,
    is_followed: bool,
) -> Result<(Storage, u64)> {
    let choose = || Storage::choose(plan, footprint, reservation.memory_share(), is_followed);
    let mut storage = choose();
    loop {
        // A timed run may not keep up with its --rate, so it takes spool as it goes, and fails when there is none.
        let spool = storage.spooled_pool(plan).map_or(0, |pool| {
            max_record_bytes.unwrap_or(pool.bytes().min(reservation.ledger.limits.spool))
        });
        let memory = footprint
            .buffers
            .saturating_add(footprint.queues)
            .saturating_add(storage.memory_bytes());
        let Err(refusal) = reservation.reserve(
            plan,
            ResourceNeeds {
                connections: plan.connections.into(),
                memory,
                outside_cgroup: footprint.outside_cgroup,
                spool,
            },
        ) else {
            return Ok((storage, spool));
        };
        // Another client may have taken the memory since the choice was made.
        let smaller = choose();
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
        plan: Plan,
        pd: &Arc<Pd>,
        settings: EndSettings,
        end: &mut HostInfo,
    ) -> Result<Self, Fault> {
        let EndSettings {
            side,
            host,
            reservation,
            ..
        } = settings;
        if side == Side::Server {
            host.check_offered(plan.peer_memory)?;
        }
        let capture = Capture::choose(pd, &plan, CqeFields::empty())?;
        capture.describe_in(end);
        let context = RunContext::new(plan, side, pd, capture)?;
        let plan = &context.plan;

        let footprint = Footprint::of(plan, side, &context.capture);
        let max_record_bytes = footprint.records.filter(|_| plan.count.is_some());
        let readers = settings.ring_readers(plan);
        let is_followed = readers.is_some();
        let (storage, to_spool) =
            reserve(reservation, plan, &footprint, max_record_bytes, is_followed)?;
        let locked_queues = if pd.device().locks_queues() {
            Footprint::min_queue_bytes(plan, side)
        } else {
            0
        };
        check_locked_memory(footprint.buffers - footprint.in_gpu, locked_queues)?;

        let mut fault = None;
        let mut tick = || {
            control.note_progress();
            control
                .poll()
                .map_err(|stopped| fault.insert(stopped).error.clone())
        };
        let mut warnings = Vec::new();
        let mut allocate = || {
            let mut destinations = Destinations::default();
            if storage.spooled_pool(plan).is_some() {
                let quota = reservation.spool_quota();
                destinations.file = Some(host.spool.create_within(to_spool, quota)?);
                let folder = host.spool.path().display().to_string();
                warnings.extend(
                    host.spool
                        .is_in_memory()
                        .then_some(WarningKind::SpoolInMemory { side, folder }),
                );
            }
            if let (Storage::Followed { ring_bytes, .. }, Some(readers)) = (storage, &readers) {
                let layouts = [Direction::Tx, Direction::Rx]
                    .map(|direction| context.capture.layout(direction).clone());
                let ring = Ring::new(plan, side, layouts, readers, ring_bytes);
                destinations.ring = Some(Arc::new(ring));
            }
            let mut store = match storage {
                Storage::InMemory { .. } => RecordStore::in_memory(),
                Storage::Spooled(pool) | Storage::Followed { pool, .. } => {
                    RecordStore::spooling(destinations, pool, &mut tick)?
                }
            };
            let nearby = pd.device().nearby_cpus();
            let worker = |thread: u32| {
                let core = Core::choose(thread as usize, &host.cpus, nearby.as_deref());
                tick()
                    .and_then(|()| WorkerSetup::new(&context, thread, core, &mut store, &mut tick))
            };
            Ok(((0..plan.threads).map(worker).collect::<Result<_>>()?, store))
        };
        let (workers, store) =
            allocate().map_err(|error: Error| fault.unwrap_or_else(|| error.into()))?;
        end.relaxed_ordering = Some(pd.has_relaxed_ordering());
        if let Some(gpu) = context.gpu() {
            end.gpu = Some(gpu.description());
            end.gpu_registration = gpu.registration().map(|way| way.to_string());
        }
        Ok(Self {
            context,
            workers,
            max_record_bytes,
            path_check: None,
            storage,
            store,
            warnings,
        })
    }

    /// The MR that the other end's writes, reads and atomics address on a connection.
    pub fn sink(&self, connection: u32) -> RemoteMr {
        let threads = self.context.plan.threads;
        self.workers[(connection % threads) as usize].sink((connection / threads) as usize)
    }

    pub fn own_records(&self) -> OwnRecords {
        match self.storage {
            Storage::InMemory { bytes } => OwnRecords::InMemory { bytes },
            Storage::Spooled(_) | Storage::Followed { .. } => OwnRecords::Spooled {
                max_bytes: self.max_record_bytes,
            },
        }
    }

    /// Sends or awaits every two-way connection's first message. The client calls this only after the server's
    /// `Connected`, since Soft-iWARP overlooks a message that arrives while it is still accepting.
    pub fn exchange_first_messages(&mut self, control: &mut Control) -> Result<(), Fault> {
        if self.context.side == Side::Client {
            self.workers
                .iter_mut()
                .try_for_each(WorkerSetup::send_first_messages)?;
        }
        let mut fewest = usize::MAX;
        loop {
            let left = self
                .workers
                .iter_mut()
                .map(WorkerSetup::poll_first_messages)
                .sum::<Result<usize, Fault>>()?;
            if left == 0 {
                return Ok(());
            }
            if left < fewest {
                fewest = left;
                control.note_progress();
            }
            control.poll()?;
            control.wait(None, Duration::from_micros(200))?;
        }
    }

    /// How this end posts its messages, if it has any, once its QPs exist.
    pub fn posting_name(&self) -> Option<String> {
        self.workers[0].posting_name().map(str::to_owned)
    }

    /// Runs the polling threads until they end or anything fails. Only a failure to start them is an error: a later one is
    /// in the result, beside the records.
    pub fn measure(
        self,
        control: &mut Control,
        anchor: Anchor,
        host: &mut HostInfo,
        supervisor: &mut impl Supervisor,
    ) -> Result<Measured, Fault> {
        let Self {
            context,
            workers,
            store,
            mut warnings,
            path_check,
            ..
        } = self;
        let plan = &context.plan;
        let side = context.side;
        let device = context.pd.device();
        let workers = workers
            .into_iter()
            .map(WorkerSetup::finish)
            .collect::<Result<_>>()?;
        let mut recorder = Recorder::start(plan, side, &context.capture, device, host.port, anchor);
        let started_unix = recorder.started_unix;
        let mut pool = WorkerPool::start(workers, recorder.first_scale)?;
        let recent = (store.ring())
            .map(|ring| RecentRecords::start(ring, &context, host.port, &recorder, &pool));
        if let Some(recent) = &recent {
            supervisor.follow(recent);
        }

        let mut fault = supervise(control, &mut pool, plan, &store, |control, progress| {
            if recorder.is_sample_due() {
                recorder.sample_clocks();
                supervisor.look(control, progress, store.spooled_bytes())?;
            }
            Ok(())
        })
        .err();
        // Both ends stop at once, so that each records what the other had in flight.
        if let Some(fault) = &fault {
            control.report(fault);
        }
        let result = pool.finish();
        let ended = HostClock::get().read();
        if let Some(own) = result.fault
            && fault
                .as_ref()
                .is_none_or(|known| own.certainty > known.certainty)
        {
            control.report(&own);
            fault = Some(own);
        }
        let mut fault = fault.map(|fault| control.root_cause(fault));
        control.note_progress();

        let records = LoopRecords {
            streams: result.streams,
            polling: Some(result.polling),
            logs: result.logs,
            busy_polls: result.busy_polls,
        };
        let (recording, polling_warnings) = recorder.finish(store, records, host);
        if let Some(recent) = &recent {
            recent.ended.get_or_init(|| ended);
        }
        warnings.extend(polling_warnings);
        if result.stale_datagrams > 0 {
            warnings.push(WarningKind::StaleDatagrams {
                side,
                count: result.stale_datagrams,
            });
        }
        let times = recording
            .manifest
            .streams
            .iter()
            .map(|stream| stream.counts.loss_waits)
            .sum();
        if times > 0 {
            warnings.push(WarningKind::WaitedForLostDatagrams {
                sender: side.other(),
                times,
            });
        }
        let unsent = recording
            .send_counts()
            .filter_map(|counts| counts.unsent)
            .sum();
        if unsent > 0 {
            warnings.push(WarningKind::ScheduleCutShort { side, unsent });
        }
        if device.port(host.port).is_ok_and(|port| !port.is_active()) {
            fault = fault.map(|fault| {
                fault.map(|error| error.noting(format_args!("the {side}'s port is down")))
            });
        }
        Ok(Measured {
            recording,
            started_unix,
            warnings,
            fault,
            path_check,
            recent,
            resources: result.resources,
        })
    }
}

/// Keeps the control connection alive until the polling threads end, and calls `on_wakeup` whenever this thread wakes.
fn supervise(
    control: &mut Control,
    pool: &mut WorkerPool,
    plan: &Plan,
    store: &RecordStore,
    mut on_wakeup: impl FnMut(&mut Control, Progress) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut previous = Progress::default();
    let mut arrivals = ArrivalWatchdog::new(plan, Instant::now());
    while !pool.has_finished() {
        let progress = pool.progress();
        if progress != previous {
            control.note_progress();
        }
        // Heartbeats can queue behind data, whose arrival shows just as well that the sender is alive.
        if progress.received != previous.received {
            control.note_peer_alive();
        }
        previous = progress;
        control.poll()?;
        if let Some(error) = store.failure() {
            return Err(error.into());
        }
        // If the other end has gone silent too, that is the better explanation, and `poll` is about to give it.
        if control.silence() < plan.timeout() / 2 {
            arrivals.check(progress, Instant::now())?;
        }
        on_wakeup(control, progress)?;
        control.wait(Some(pool.as_fd()), CLOCK_SAMPLE_INTERVAL)?;
    }
    Ok(())
}

/// How far the messages had got, for a run that failed: the connection that was furthest behind.
pub fn describe_progress(recording: &Recording, plan: &Plan) -> String {
    let streams = &recording.manifest.streams;
    let done = recording.messages();
    let Some(slowest) = streams.iter().min_by_key(|stream| stream.counts.messages) else {
        return "this end has no messages of its own".to_owned();
    };
    let verb = if slowest.direction == Direction::Tx {
        "sent"
    } else {
        "received"
    };
    let of = plan
        .count
        .map_or_else(String::new, |count| format!(" of {count}"));
    format!(
        "{done} messages were done here; connection {} had {verb} {}{of}",
        slowest.connection, slowest.counts.messages
    )
}
