//! `cqtrace compare`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};

use crate::cli::export::parse_each;
use crate::cli::folder::Folder;
use crate::error::{Error, Result};
use crate::mesh;
use crate::output::export::ExportPaths;
use crate::output::{ChangeReport, Detail, print_warning};
use crate::report::{Companion, Saved, publish};
use crate::stats::{Comparer, Outcome, Summary, plan_settings};
use crate::sweep::{self, Scale};

const EXAMPLES: &str = "\
Examples:
  cqtrace compare before.json after.json
  cqtrace compare before/ after/ --require 'tx.p99<+10%' --require 'bits_per_second>-5%'";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct CompareArgs {
    /// A summary, a trace, or the folder of a sweep or a mesh
    #[arg(value_hint = ValueHint::AnyPath)]
    old: PathBuf,

    /// The new measurement, in any of those forms
    #[arg(value_hint = ValueHint::AnyPath)]
    new: PathBuf,

    /// Show every statistic, not only the main ones
    #[arg(long)]
    all: bool,

    /// Save a row for each point and statistic; - is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    csv: Option<PathBuf>,

    /// Exit with status 3 unless a change ('p99<+10%') or a new value ('p99<20us') meets its limit;
    /// can be repeated
    #[arg(long, value_name = "EXPR")]
    require: Vec<String>,
}

enum ComparedInput {
    Run(Outcome),
    Sweep(sweep::SweepResults),
    Mesh(mesh::MeshResults),
}

impl ComparedInput {
    fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(match Folder::open(path)? {
                Folder::Sweep(sweep) => Self::Sweep(sweep),
                Folder::Mesh(mesh) => Self::Mesh(mesh),
            });
        }
        let summary = Saved::open(path, Companion::Beside)?.summarise()?;
        summary.notices.iter().for_each(print_warning);
        Ok(Self::Run(Outcome::of(summary)))
    }

    fn varying(&self) -> Vec<&sweep::Parameter> {
        if let Self::Sweep(sweep) = self {
            sweep.grid().varying().collect()
        } else {
            Vec::new()
        }
    }

    /// Each point's runs, named by the point's values of `settings`. A value is taken from the
    /// sweep's flags, or else from the plan that ran.
    fn points(&self, settings: &BTreeMap<&str, (String, Scale)>) -> Vec<(String, &[Outcome])> {
        let all: Vec<&[Outcome]> = match self {
            Self::Run(run) => vec![std::slice::from_ref(run)],
            Self::Sweep(sweep) => sweep.points.iter().map(Vec::as_slice).collect(),
            Self::Mesh(_) => Vec::new(),
        };
        let name = |point: usize, runs: &[Outcome]| {
            let plan = runs
                .iter()
                .find_map(|run| run.summary.as_deref().and_then(Summary::plan));
            let ran = plan.map(plan_settings).unwrap_or_default();
            let values = settings.iter().map(|(&key, (title, scale))| {
                let given = if let Self::Sweep(sweep) = self {
                    sweep.given(point, key)
                } else {
                    None
                };
                let value = given.or_else(|| Some(&ran.iter().find(|setting| setting.0 == key)?.1));
                format!(
                    "{title} {}",
                    value
                        .filter(|value| !value.is_empty())
                        .map_or("none".into(), |value| scale.label(value))
                )
            });
            values.collect::<Vec<_>>().join(", ")
        };
        all.into_iter()
            .enumerate()
            .map(|(point, runs)| (name(point, runs), runs))
            .collect()
    }
}

/// Points are matched on every setting that varies on either side.
fn compare_points(
    old: &ComparedInput,
    new: &ComparedInput,
    comparer: &mut Comparer,
    report: &mut ChangeReport,
) -> Result<()> {
    let varying = old.varying().into_iter().chain(new.varying());
    let settings = varying
        .map(|parameter| {
            (
                parameter.name.as_str(),
                (parameter.title(), parameter.scale),
            )
        })
        .collect();
    let old = old.points(&settings);
    let new = new.points(&settings);
    let before: BTreeMap<&String, &[Outcome]> =
        old.iter().map(|(name, runs)| (name, *runs)).collect();
    for (name, runs) in &new {
        match before.get(name) {
            Some(earlier) => report.add(
                name,
                &comparer.compare(
                    if name.is_empty() { "the run" } else { name },
                    earlier,
                    runs,
                ),
            )?,
            None => comparer.omit_unjudged(format!("{name}: only in the new")),
        }
    }
    let now: BTreeSet<&String> = new.iter().map(|(name, _)| name).collect();
    for (name, _) in old.iter().filter(|(name, _)| !now.contains(name)) {
        comparer.omit(format!("{name}: only in the old"));
    }
    Ok(())
}

/// Pairs are matched on their hosts and devices, one sender at a time.
fn compare_pairs(
    old: &mesh::MeshResults,
    new: &mesh::MeshResults,
    comparer: &mut Comparer,
    report: &mut ChangeReport,
) -> Result<()> {
    let old_names = old.stable_names();
    let new_names = new.stable_names();
    if old.schedule.topology != new.schedule.topology {
        comparer.differences.insert(format!(
            "topology: {} → {}",
            old.schedule.topology, new.schedule.topology
        ));
    }
    for (from, sender) in new_names.iter().enumerate() {
        let before = old_names
            .iter()
            .position(|name| name == sender)
            .map(|from| old.sent_by(from))
            .transpose()?;
        let before: BTreeMap<&String, Outcome> = before
            .into_iter()
            .flatten()
            .map(|(to, run)| (&old_names[to], run))
            .collect();
        for (to, run) in new.sent_by(from)? {
            let name = format!("{sender} → {}", new_names[to]);
            match before.get(&new_names[to]) {
                Some(earlier) => report.add(
                    &name,
                    &comparer.compare(&name, std::slice::from_ref(earlier), &[run]),
                )?,
                None => comparer.omit_unjudged(format!("{name}: only in the new")),
            }
        }
    }
    for name in old_names.iter().filter(|name| !new_names.contains(name)) {
        comparer.omit(format!("{name}: only in the old"));
    }
    Ok(())
}

impl CompareArgs {
    pub fn run(&self) -> Result<()> {
        let mut comparer = Comparer::new(parse_each(&self.require)?);
        let paths = ExportPaths::csv(self.csv.clone());
        for input in [&self.old, &self.new] {
            paths.check_not_overwriting(input)?;
            if let Some(json) = Companion::Beside.path(input) {
                paths.check_not_overwriting(&json)?;
            }
        }
        let old = ComparedInput::open(&self.old)?;
        let new = ComparedInput::open(&self.new)?;
        let is_one_point = !matches!(new, ComparedInput::Mesh(_))
            && old.varying().is_empty()
            && new.varying().is_empty();
        let detail = if self.all {
            Detail::All
        } else if is_one_point {
            Detail::Streams
        } else {
            Detail::KeyFigures
        };
        let mut report = ChangeReport::open(detail, self.csv.as_deref())?;
        match (&old, &new) {
            (ComparedInput::Mesh(old), ComparedInput::Mesh(new)) => {
                compare_pairs(old, new, &mut comparer, &mut report)?
            }
            (ComparedInput::Mesh(_), _) | (_, ComparedInput::Mesh(_)) => {
                return Err(Error::usage("only one of the two is a mesh")
                    .help("compare a mesh with another mesh"));
            }
            _ => compare_points(&old, &new, &mut comparer, &mut report)?,
        }
        publish(&report.finish(&comparer)?, &paths)?;
        comparer.verdict()
    }
}
