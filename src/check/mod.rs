//! `cqtrace check`: a few short runs, and a verdict on each thing that they show. `docs/check.md` has the rules.

mod bandwidth;
mod files;
mod latency;
mod load;
mod paths;
mod prober;
mod report;
mod setup;
mod sizes;

pub use self::files::CheckFiles;
use self::prober::Prober;
use self::report::{CheckName, CheckReport, CheckVerdict};
use crate::error::Result;
use crate::output::ProgressDisplay;
use crate::peer::Client;
use crate::plan::{Plan, Request};

pub struct Check {
    pub client: Client,
    /// As the user named it.
    pub server: String,
    /// How messages travel. Each run has a workload of its own.
    pub plan: Plan,
    pub paths: usize,
    pub probe_tos: Option<u8>,
}

impl Check {
    pub fn check_flags(&self) -> Result<()> {
        let plan = Plan {
            count: Some(1),
            ..self.plan.clone()
        };
        let request = Request {
            plan,
            ..Request::default()
        };
        request.fit(&[]).map(drop)
    }

    /// If the checks cannot go on, the report has those that were made, and the reason.
    pub fn run(&self) -> CheckReport {
        let mut report = CheckReport::new(&self.server);
        if let Err(error) = self.fill_in(&mut report) {
            report.failure = Some(error);
        }
        report
    }

    /// One fault is to fail one check, so each keeps to what those before it found to work.
    fn fill_in(&self, report: &mut CheckReport) -> Result<()> {
        let mut progress = ProgressDisplay::new();
        let mut begin = |name: CheckName| progress.update(&format!("Checking {name}"), 0, None);
        begin(CheckName::Setup);
        let (mut prober, info) = Prober::connect(&self.client, &self.plan)?;
        report.set(CheckName::Setup, setup::judge(&info));
        (report.client, report.peer) = (info.client, info.server);

        begin(CheckName::Paths);
        let (outcome, paths) = paths::check(&mut prober, &self.plan, self.paths)?;
        report.set(CheckName::Paths, outcome);
        report.paths = paths;

        begin(CheckName::Sizes);
        let (outcome, has_bulk_size) = sizes::check(&prober)?;
        report.set(CheckName::Sizes, outcome);

        begin(CheckName::Latency);
        let (outcome, idle_ns) = latency::check(&prober)?;
        report.set(CheckName::Latency, outcome);

        begin(CheckName::Bandwidth);
        let outcome = bandwidth::check(&prober, has_bulk_size)?;
        let is_link_slow = outcome.verdict == CheckVerdict::Fail;
        let stream_rate = outcome.numbers.get(bandwidth::TO_SERVER_KEY).copied();
        report.set(CheckName::Bandwidth, outcome);

        begin(CheckName::LatencyUnderLoad);
        let conditions = load::LoadConditions {
            idle_ns,
            has_bulk_size,
            is_link_slow,
            stream_rate,
            probe_tos: self.probe_tos,
        };
        report.set(
            CheckName::LatencyUnderLoad,
            load::check(&prober, conditions)?,
        );
        Ok(())
    }
}
