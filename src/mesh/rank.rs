//! How one rank joins a mesh, and how it leaves.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use super::interface::{InterfaceChoice, RankInterface};
use super::liveness::{Liveness, WaitOutcome};
use super::rails::Rail;
use super::rank_run::{Conclusion, REPORTED, RankRun};
use super::resources::{check_open_files, few_cores_warning};
use super::shared_dir::{Creation, Departure, Member, MeshManifest, SharedDir, StateFile};
use super::{Launch, MeshResults, Schedule, Topology};
use crate::connect::Listening;
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, allowed_cores, boot_id, open_file_limit, spawn_scoped};
use crate::output::export::ExportPaths;
use crate::output::print_error;
use crate::peer::{HostSettings, Limits, Server, ServerSettings, host_name};
use crate::plan::Request;
use crate::rdma::LocalAddress;
use crate::stats::Threshold;
use crate::trace::Warning;

pub struct Rank {
    pub launch: Launch,
    pub schedule: Schedule,
    pub folder: PathBuf,
    pub request: Request,
    pub interface: InterfaceChoice,
    /// An error here affects only this host, so it is kept until the other ranks have been told.
    pub host: Result<HostSettings>,
    pub thresholds: Vec<Threshold>,
    pub start_timeout: Duration,
    pub interrupt: Interrupt,
}

/// Whether a rank was given the same flags and version as the one that wrote `mesh.json`.
enum Agreement {
    Same,
    Differs,
}

struct ListeningRank {
    server: Server,
    local: RankInterface,
    host: HostSettings,
    member: Member,
}

impl Rank {
    fn manifest(&self) -> MeshManifest {
        let Request {
            plan,
            depth,
            rx_depth,
            inline,
            tags,
        } = &self.request;
        let mut workload = serde_json::json!(plan);
        for (key, asked) in [
            ("depth", depth),
            ("rx_depth", rx_depth),
            ("inline", inline),
            ("tags", tags),
        ] {
            workload[key] = (*asked).into();
        }
        MeshManifest::new(self.launch.job.clone(), self.schedule, workload)
    }

    /// For an incast's target, the senders that it is certain to have. With `--rails` they are not known yet.
    fn incast_senders(&self) -> Option<usize> {
        let Schedule {
            ranks,
            topology,
            target,
            rails,
        } = self.schedule;
        (topology == Topology::Incast && target == self.launch.rank).then_some(if rails {
            1
        } else {
            ranks - 1
        })
    }

    fn warnings(&self, local: &LocalAddress, host: &HostSettings) -> Vec<Warning> {
        let mut warnings = Vec::new();
        if self.interface.is_default() {
            warnings.extend(LocalAddress::slower_port_warning(
                &local.device,
                local.port,
                self.request.plan.connect,
            ));
        }
        if let Some(allowed) = allowed_cores() {
            // --cpus can name cores outside the affinity, if the cpuset has them.
            let cores = BTreeSet::from_iter(allowed.iter().chain(&host.cpus)).len();
            warnings.extend(few_cores_warning(
                &self.request.plan,
                self.incast_senders(),
                cores,
            ));
        }
        warnings
    }

    fn listen(&self) -> Result<ListeningRank> {
        let plan = &self.request.plan;
        let host = self.host.clone()?;
        if let Some(senders) = self.incast_senders() {
            check_open_files(plan, senders, open_file_limit())?;
        }
        let local = self.interface.choose(plan)?;
        let gpus = Vec::from_iter(Some(plan.peer_memory).filter(|memory| memory.is_gpu()));
        let limits = Limits {
            clients: 2 * self.schedule.ranks as u64,
            ..Limits::default()
        };
        let settings = ServerSettings {
            listening: Listening::at(plan.connect, vec![local.address], local.choice.clone(), 0),
            host: host.clone().offering(gpus)?,
            limits,
            allow: Vec::new(),
            once: false,
            notes: None,
        };
        let server = Server::bind(settings)?;
        let member = Member {
            host: host_name(),
            device: local.port.device.clone(),
            address: local.address.ip(),
            port: server.port(),
            link: Some(local.port.link),
            rail: Rail::new(&local.port, &local.all_ports, boot_id()),
            warnings: self.warnings(&local.port, &host),
        };
        Ok(ListeningRank {
            server,
            local,
            host,
            member,
        })
    }

    /// Claims this rank's number in the folder, unless the folder is another job's.
    fn join(&self, shared_dir: &SharedDir, liveness: &Liveness) -> Result<Agreement> {
        let rank = self.launch.rank;
        let ours = self.manifest();
        let is_first = shared_dir.create(&ours)? == Creation::Created;
        let theirs = shared_dir.manifest()?;
        let may_be_ours = theirs.job == ours.job
            && theirs.schedule.ranks == ours.schedule.ranks
            && matches!(shared_dir.state(rank)?, StateFile::Missing);
        if may_be_ours {
            liveness.check_not_gone()?;
            // Without a job id, only a heartbeat tells this job's files from a killed job's.
            let is_ours =
                is_first || !ours.job.is_empty() || liveness.sees_heartbeat(self.schedule.ranks)?;
            if is_ours && shared_dir.claim(rank)? == Creation::Created {
                return Ok(if theirs == ours {
                    Agreement::Same
                } else {
                    Agreement::Differs
                });
            }
        }
        Err(Error::usage(format!(
            "{} holds the files of another job",
            self.folder.display()
        ))
        .help("choose a new --out for each job, or delete that folder"))
    }

    pub fn run(&self) -> Result<()> {
        let shared_dir = SharedDir {
            folder: self.folder.clone(),
        };
        let rank = self.launch.rank;
        let liveness = Liveness::new(
            &shared_dir,
            rank,
            &self.interrupt,
            self.request.plan.timeout(),
            self.start_timeout,
        );
        let listening = self.listen();
        let stop = Interrupt::manual()?;
        let listening = match self.join(&shared_dir, &liveness)? {
            Agreement::Same => listening,
            Agreement::Differs => Err(Error::usage(
                "its flags or its version differ from those in mesh.json",
            )
            .help("give every rank the same")),
        };

        std::thread::scope(|scope| {
            let _stop_on_drop = StopOnDrop(&stop);
            // Even a rank that cannot measure writes heartbeats, because later ranks may join only
            // after seeing one.
            spawn_scoped(scope, "heartbeat", || liveness.beat_until(&stop))?;
            let ListeningRank {
                server,
                local,
                host,
                member,
            } = match listening {
                Ok(listening) => listening,
                Err(error) => return self.fail_after_others(&shared_dir, &liveness, error),
            };
            // The server's errors can be ignored here, since each run's client records them.
            spawn_scoped(scope, "listen", || drop(server.serve(&stop, &|_| ())))?;
            let rank_run = RankRun {
                rank: self,
                shared_dir: &shared_dir,
                liveness: &liveness,
                local,
                member: &member,
                host,
            };
            let outcome = shared_dir
                .announce(rank, &member)
                .and_then(|()| rank_run.measure())
                .and_then(|()| rank_run.conclude());
            match outcome {
                Ok(Conclusion::Reported(verdict)) => verdict,
                Ok(Conclusion::AnotherRankReported) => Ok(()),
                Err(error) => self.leave(&shared_dir, error),
            }
        })
    }

    /// For a rank that cannot start. Launchers end the whole job when one rank fails, so this one
    /// exits only once the others are done.
    fn fail_after_others(
        &self,
        shared_dir: &SharedDir,
        liveness: &Liveness,
        error: Error,
    ) -> Result<()> {
        let reason = format!("could not start on {}: {error}", host_name());
        shared_dir.declare_gone(self.launch.rank, &Departure::Failed(reason))?;
        let error = error.within(format_args!("rank {} on {}", self.launch.rank, host_name()));
        print_error(&error);
        for other in 0..self.schedule.ranks {
            if liveness.wait_for(other, REPORTED)? == WaitOutcome::Reached {
                break;
            }
        }
        Err(error.already_shown())
    }

    /// Records why this rank stops early. The last rank to leave reports the results so far.
    fn leave(&self, shared_dir: &SharedDir, error: Error) -> Result<()> {
        let reason = match error.kind() {
            ErrorKind::Interrupted => Departure::Interrupted,
            _ => Departure::Failed(format!("stopped: {error}")),
        };
        let is_gone = |rank| shared_dir.gone(rank).is_ok_and(|reason| reason.is_some());
        if shared_dir.declare_gone(self.launch.rank, &reason).is_ok()
            && (0..self.schedule.ranks).all(is_gone)
            && let Err(error) = self.report()
        {
            print_error(&error);
        }
        Err(error.within(format_args!("rank {}", self.launch.rank)))
    }

    pub(super) fn report(&self) -> Result<()> {
        let paths = ExportPaths::in_folder(&self.folder);
        let results = MeshResults::load(&self.folder)?;
        results.present(&paths, &self.thresholds)?.verdict()
    }
}

/// Stops the heartbeat and server threads, even after a panic.
struct StopOnDrop<'a>(&'a Interrupt);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.raise();
    }
}
