//! How one rank joins a mesh, and how it leaves.

use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::liveness::Liveness;
use super::rank_run::{REPORTED, RankRun};
use super::shared_dir::{Member, MeshManifest, SharedDir};
use super::{Launch, MeshResults, Schedule};
use crate::connect::LocalChoice;
use crate::error::{Error, ErrorKind, Result};
use crate::os::Interrupt;
use crate::os::spawn_scoped;
use crate::output::folder::{REPORT_HTML, SUMMARY_CSV};
use crate::output::{ExportPaths, print_error};
use crate::peer::{HostSettings, Limits, Server, ServerSettings, host_name};
use crate::plan::Request;
use crate::rdma::{LocalAddress, no_rdma_address};
use crate::stats::Threshold;

/// `--device`, `--bind` and `--subnet`.
pub struct InterfaceChoice {
    pub local: LocalChoice,
    pub subnet: Option<IpNet>,
}

impl InterfaceChoice {
    fn choose(&self, timeout: Duration) -> Result<LocalAddress> {
        let (usable, named) = (
            LocalAddress::usable(self.local.device.as_ref())?,
            self.local.addresses(timeout)?,
        );
        let chosen = usable.into_iter().find(|local| {
            let address = local.address.ip();
            self.subnet.is_none_or(|subnet| subnet.contains(&address))
                && (named.is_empty() || named.iter().any(|named| named.ip() == address))
        });
        chosen.ok_or_else(|| {
            no_rdma_address(
                "no active RDMA address here matches --device, --bind and --subnet".into(),
            )
        })
    }
}

pub struct Rank {
    pub launch: Launch,
    pub layout: Schedule,
    pub folder: PathBuf,
    pub request: Request,
    pub interface: InterfaceChoice,
    /// A failure here is one host's, and must not stop the others.
    pub host: Result<HostSettings>,
    pub thresholds: Vec<Threshold>,
    pub start_timeout: Duration,
    pub interrupt: Interrupt,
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
        MeshManifest::new(self.launch.job.clone(), self.layout, workload)
    }

    fn listen(&self) -> Result<(Server, LocalAddress, HostSettings)> {
        let (host, local) = (
            self.host.clone()?,
            self.interface.choose(self.request.plan.timeout())?,
        );
        let limits = Limits {
            clients: 2 * self.layout.ranks as u64,
            ..Limits::default()
        };
        let settings = ServerSettings {
            addresses: vec![local.address],
            host: host.clone(),
            limits,
            allow: Vec::new(),
            once: false,
        };
        Ok((Server::bind(settings)?, local, host))
    }

    /// Takes this rank's place in the folder, unless that is another job's. Says whether the flags agree.
    fn join(&self, shared_dir: &SharedDir, liveness: &Liveness) -> Result<bool> {
        let (ours, rank) = (self.manifest(), self.launch.rank);
        let (is_first, theirs) = (shared_dir.found(&ours)?, shared_dir.manifest()?);
        let may_be_ours = (&theirs.job, theirs.layout.ranks) == (&ours.job, ours.layout.ranks)
            && shared_dir.state(rank)?.is_none();
        if may_be_ours {
            liveness.check_not_gone()?;
        }
        // Without an id, only a heartbeat tells this job's files from those of one that was killed.
        let is_vouched_for = is_first || !ours.job.is_empty();
        if may_be_ours
            && (is_vouched_for || liveness.sees_life(self.layout.ranks)?)
            && shared_dir.claim(rank)?
        {
            return Ok(theirs == ours);
        }
        Err(Error::usage(format!(
            "{} holds the files of another job",
            self.folder.display()
        ))
        .help("choose a new --out for each job, or delete that folder"))
    }

    pub fn run(&self) -> Result<()> {
        let (shared_dir, rank) = (
            SharedDir {
                folder: self.folder.clone(),
            },
            self.launch.rank,
        );
        let liveness = Liveness::new(
            &shared_dir,
            rank,
            &self.interrupt,
            self.request.plan.timeout(),
            self.start_timeout,
        );
        let (listening, stop) = (self.listen(), Interrupt::manual()?);
        let listening = match self.join(&shared_dir, &liveness)? {
            true => listening,
            false => Err(
                Error::usage("its flags or its version differ from those in mesh.json")
                    .help("give every rank the same"),
            ),
        };

        std::thread::scope(|scope| {
            let _stopping = Stopping(&stop);
            // Even a rank that sits out beats, since those that come later join only a job that lives.
            spawn_scoped(scope, "heartbeat", || liveness.beat_until(&stop))?;
            let (server, local, host) = match listening {
                Ok(listening) => listening,
                Err(error) => return self.sit_out(&shared_dir, &liveness, error),
            };
            let member = Member {
                host: host_name(),
                device: local.device.clone(),
                address: local.address.ip(),
                port: server.port(),
            };
            // Whatever goes wrong in a run that it serves reaches that run's client.
            spawn_scoped(scope, "listen", || drop(server.serve(&stop, &|_| ())))?;
            let part = RankRun {
                rank: self,
                shared_dir: &shared_dir,
                liveness: &liveness,
                local,
                host,
            };
            let outcome = shared_dir
                .announce(rank, &member)
                .and_then(|()| part.measure())
                .and_then(|()| part.conclude());
            outcome.unwrap_or_else(|error| self.leave(&shared_dir, error))
        })
    }

    /// Launchers end a whole job when one rank fails, so this one fails only once the others are done.
    fn sit_out(&self, shared_dir: &SharedDir, liveness: &Liveness, error: Error) -> Result<()> {
        shared_dir.declare_gone(
            self.launch.rank,
            &format!("could not start on {}: {error}", host_name()),
        )?;
        let error = error.within(format_args!("rank {} on {}", self.launch.rank, host_name()));
        print_error(&error);
        for other in 0..self.layout.ranks {
            if liveness.wait_for(other, REPORTED)? {
                break;
            }
        }
        Err(error.already_shown())
    }

    /// Says why this rank stops early. The last to go reports what there is.
    fn leave(&self, shared_dir: &SharedDir, error: Error) -> Result<()> {
        let is_interrupted = error.kind() == ErrorKind::Interrupted;
        let reason = if is_interrupted {
            MeshResults::INTERRUPTED.to_owned()
        } else {
            format!("stopped: {error}")
        };
        let is_gone = |rank| shared_dir.gone(rank).is_ok_and(|reason| reason.is_some());
        if shared_dir.declare_gone(self.launch.rank, &reason).is_ok()
            && (0..self.layout.ranks).all(is_gone)
        {
            self.report().err().inspect(print_error);
        }
        Err(error.within(format_args!("rank {}", self.launch.rank)))
    }

    pub(super) fn report(&self) -> Result<()> {
        let (csv, html) = (
            Some(self.folder.join(SUMMARY_CSV)),
            Some(self.folder.join(REPORT_HTML)),
        );
        MeshResults::load(&self.folder)?
            .present(
                &ExportPaths {
                    csv,
                    html,
                    ..ExportPaths::default()
                },
                &self.thresholds,
            )?
            .verdict()
    }
}

/// Ends the other threads, even after a panic.
struct Stopping<'a>(&'a Interrupt);

impl Drop for Stopping<'_> {
    fn drop(&mut self) {
        self.0.raise();
    }
}
