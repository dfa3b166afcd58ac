//! Which rank this process is, from the variables that its launcher set.

use crate::error::{Error, Result};

/// For each launcher, the variables that hold the rank, the number of ranks and the job's id.
/// `mpirun` comes first, because inside a Slurm allocation its ranks also inherit Slurm's
/// variables, which do not describe them.
const LAUNCHERS: [(&str, &str, &[&str]); 3] = [
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        &["PMIX_NAMESPACE"],
    ),
    ("PMI_RANK", "PMI_SIZE", &["PMI_JOBID"]),
    (
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    ),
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
        let launch = LAUNCHERS.iter().find_map(|&(rank, ranks, job)| {
            let job = job
                .iter()
                .filter_map(|name| variable(name))
                .collect::<Vec<_>>()
                .join(".");
            Some(Self {
                rank: number(rank)?,
                ranks: number(ranks)?,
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
    fn a_batch_script_without_srun_is_no_rank() {
        assert_eq!(
            launch("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=77"),
            None
        );
    }
}
