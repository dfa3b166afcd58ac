//! Reads a mesh's folder back, one sender at a time, since all of a large one would not fit in
//! memory.

use std::collections::HashMap;
use std::path::Path;

use super::Schedule;
use super::rails::are_paired;
use super::shared_dir::{Departure, Member, RunEntry, SharedDir};
use crate::error::Result;
use crate::output::folder::damaged;
use crate::stats::{Ending, Outcome};

pub struct MeshResults {
    shared_dir: SharedDir,
    pub schedule: Schedule,
    pub(super) members: Vec<Option<Member>>,
    /// Why each rank is gone, if it is.
    pub(super) gone: Vec<Option<Departure>>,
}

impl MeshResults {
    pub fn load(folder: &Path) -> Result<Self> {
        let shared_dir = SharedDir {
            folder: folder.to_owned(),
        };
        let schedule = shared_dir.manifest()?.schedule;
        let members = (0..schedule.ranks)
            .map(|rank| shared_dir.member(rank))
            .collect::<Result<_>>()?;
        let gone = (0..schedule.ranks)
            .map(|rank| shared_dir.gone(rank))
            .collect::<Result<_>>()?;
        Ok(Self {
            shared_dir,
            schedule,
            members,
            gone,
        })
    }

    /// Whether a pair was to be measured. A rank that never said where it is keeps all its pairs, since its rail is not known
    /// and its loss must fail the job.
    pub(super) fn measures(&self, from: usize, to: usize) -> bool {
        self.schedule.has_pair(from, to)
            && match (&self.members[from], &self.members[to]) {
                (Some(from), Some(to)) if self.schedule.rails => are_paired(from, to),
                _ => true,
            }
    }

    /// Every pair that was to be measured.
    pub(super) fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let ranks = self.schedule.ranks;
        (0..ranks)
            .flat_map(move |from| (0..ranks).map(move |to| (from, to)))
            .filter(|&(from, to)| self.measures(from, to))
    }

    /// `rank 3 (node7 mlx5_0)`.
    pub(super) fn name(&self, rank: usize) -> String {
        let place = self.members[rank]
            .as_ref()
            .map(|member| format!(" ({} {})", member.host, member.device));
        format!("rank {rank}{}", place.unwrap_or_default())
    }

    /// Each rank's name by host and device, for matching two jobs whose ranks are numbered
    /// differently.
    pub fn stable_names(&self) -> Vec<String> {
        let place = |member: &Member| format!("{} {}", member.host, member.device);
        let mut counts = HashMap::<String, usize>::new();
        for member in self.members.iter().flatten() {
            *counts.entry(place(member)).or_default() += 1;
        }
        let unique = |rank: usize| {
            self.members[rank]
                .as_ref()
                .map(place)
                .filter(|place| counts[place] == 1)
        };
        (0..self.schedule.ranks)
            .map(|rank| unique(rank).unwrap_or_else(|| self.name(rank)))
            .collect()
    }

    fn unmeasured(&self, from: usize, to: usize) -> Outcome {
        let gone = [from, to]
            .into_iter()
            .filter_map(|rank| Some((rank, self.gone[rank].as_ref()?)));
        // If one rank failed and the other was interrupted, the failure is the better explanation.
        let (ending, reason) =
            match gone.min_by_key(|&(_, reason)| *reason == Departure::Interrupted) {
                Some((rank, reason)) => {
                    let ending = match reason {
                        Departure::Interrupted => Ending::Interrupted,
                        Departure::Failed(_) => Ending::Failed,
                    };
                    (ending, format!("{} {reason}", self.name(rank)))
                }
                None => (
                    Ending::Interrupted,
                    "not measured: the job was ended, or is still running".to_owned(),
                ),
            };
        Outcome {
            ending,
            reason: Some(reason),
            summary: None,
        }
    }

    /// The outcome of each run that rank `from` was to make, with the rank that it was to send to.
    pub fn sent_by(&self, from: usize) -> Result<Vec<(usize, Outcome)>> {
        let text = self.shared_dir.read(from, "jsonl")?.unwrap_or_default();
        let mut found = HashMap::new();
        for (line, number) in text
            .split_inclusive('\n')
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty())
        {
            let wrong = |cause: &dyn ToString| {
                damaged(
                    &self.shared_dir.path(from, "jsonl"),
                    format!("line {number}: {}", cause.to_string()),
                )
            };
            let RunEntry { to, mut summary } = match serde_json::from_str(line) {
                Ok(entry) => entry,
                // The rank was killed while it wrote.
                Err(cause) if cause.is_eof() && !line.ends_with('\n') => break,
                Err(cause) => return Err(wrong(&cause)),
            };
            summary.correct_timed_windows();
            let is_expected =
                to < self.schedule.ranks && self.measures(from, to) && summary.info.is_some();
            if !is_expected || found.insert(to, Outcome::of(*summary)).is_some() {
                return Err(wrong(&"it is not a run of this mesh, or repeats one"));
            }
        }
        let partners = (0..self.schedule.ranks).filter(|&to| self.measures(from, to));
        Ok(partners
            .map(|to| {
                (
                    to,
                    found
                        .remove(&to)
                        .unwrap_or_else(|| self.unmeasured(from, to)),
                )
            })
            .collect())
    }
}
