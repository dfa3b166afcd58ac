//! Which rank this process is, from the variables that its launcher set.

use crate::error::{Error, Result};

/// The variables that a launcher sets.
struct Launcher {
    /// One that only this launcher sets, where the others' names are common ones.
    marker: Option<&'static str>,
    rank: &'static str,
    ranks: &'static str,
    job: &'static [&'static str],
}

/// Innermost first, because ranks also inherit the variables of whatever started their launcher, which do not describe
/// them: `torchrun` is often run by `srun` or `mpirun`, and `mpirun` inside a Slurm allocation.
const LAUNCHERS: [Launcher; 5] = [
    // torchrun's run id is `none` unless the user gives one, so it does not tell jobs apart.
    Launcher {
        marker: Some("TORCHELASTIC_RUN_ID"),
        rank: "RANK",
        ranks: "WORLD_SIZE",
        job: &[],
    },
    Launcher {
        marker: None,
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        marker: None,
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        job: &["PMI_JOBID"],
    },
    Launcher {
        marker: None,
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
    // Without torchrun these come last, since job scripts export them before they call a launcher.
    Launcher {
        marker: None,
        rank: "RANK",
        ranks: "WORLD_SIZE",
        job: &[],
    },
];

#[derive(Debug, PartialEq)]
pub struct Launch {
    pub rank: usize,
    pub ranks: usize,
    /// The job's id, or empty if the launcher gives none.
    pub job: String,
}

impl Launch {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(&|name| std::env::var(name).ok())
    }

    fn from_variables(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| variable(name)?.trim().parse().ok();
        let launch = LAUNCHERS.iter().find_map(|launcher| {
            if let Some(marker) = launcher.marker {
                variable(marker)?;
            }
            let job = launcher
                .job
                .iter()
                .filter_map(|name| variable(name))
                .collect::<Vec<_>>()
                .join(".");
            Some(Self {
                rank: number(launcher.rank)?,
                ranks: number(launcher.ranks)?,
                job,
            })
        });
        launch.ok_or_else(|| {
            Error::usage("no launcher has given this process a rank")
                .help("start it with srun or mpirun, or give each process --rank and --ranks")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str) -> Option<(usize, usize, String)> {
        let value = |name: &str| {
            variables
                .split(' ')
                .find_map(|set| Some(set.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Launch::from_variables(&value)
            .ok()
            .map(|launch| (launch.rank, launch.ranks, launch.job))
    }

    #[test]
    fn the_innermost_launcher_decides() {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=0";
        assert_eq!(launch(srun), Some((1, 2, "77.0".into())));
        assert_eq!(
            launch(&format!("{srun} PMI_RANK=5 PMI_SIZE=8")),
            Some((5, 8, String::new()))
        );
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=9";
        assert_eq!(
            launch(&format!("{srun} {mpirun}")),
            Some((3, 4, "9".into()))
        );
    }

    #[test]
    fn torchruns_workers_outrank_srun_and_a_scripts_exports_do_not() {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77";
        let exported = "RANK=13 WORLD_SIZE=16";
        let worker = Some((13, 16, String::new()));
        assert_eq!(
            launch(&format!("{srun} {exported} TORCHELASTIC_RUN_ID=none")),
            worker
        );
        assert_eq!(
            launch(&format!("{srun} {exported}")),
            Some((1, 2, "77".into()))
        );
        assert_eq!(launch(exported), worker);
    }

    #[test]
    fn a_batch_script_without_srun_is_no_rank() {
        assert_eq!(
            launch("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=77"),
            None
        );
    }
}
