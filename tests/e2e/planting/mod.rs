//! Plants a cause in a run at a random time, size and end, and checks what the run says about it.
//!
//! By default each cause is planted once, and must be named or, where [`may_be_undecided`], not
//! be misnamed. `scripts/plant-causes` sets
//! `CQTRACE_PLANT_RUNS` and `CQTRACE_PLANT_SEED`, and counts the verdicts that are printed.

mod case;
mod host;

use std::ops::Range;

use nix::time::{ClockId, clock_gettime};
use serde_json::Value;

pub use self::case::{Case, Plant};
use crate::support::TestBed;

/// A finished run.
pub struct Planted {
    pub summary: Value,
    /// When the cause was there, on the planting host's CLOCK_MONOTONIC_RAW.
    pub period: Range<i64>,
}

/// Waits for the case's time, and returns the period for which `plant` ran.
pub fn at_its_time(case: &Case, plant: impl FnOnce()) -> Range<i64> {
    let now = || {
        let time = clock_gettime(ClockId::CLOCK_MONOTONIC_RAW).unwrap();
        std::time::Duration::from(time).as_nanos() as i64
    };
    std::thread::sleep(case.after);
    let start = now();
    plant();
    start..now()
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Right,
    /// No incident, the cause `unknown`, or the right cause without a side.
    Undecided,
    /// The machine stalled by itself, at another time, for longer than what was planted.
    Outranked,
    Wrong,
}

impl Planted {
    fn incidents(&self) -> impl Iterator<Item = &Value> {
        self.summary["incidents"].as_array().unwrap().iter()
    }

    fn is_at_planted_time(&self, case: &Case, incident: &Value) -> bool {
        let clock = |key: &str| self.summary["clock"][key].as_i64().unwrap();
        let offset = if case.side == "server" {
            clock("offset_ns")
        } else {
            0
        };
        let [start, duration] =
            ["start_ns", "duration_ns"].map(|key| incident[key].as_i64().unwrap());
        let start = start + clock("started_monotonic_ns") + offset;
        start <= self.period.end && self.period.start <= start + duration
    }

    fn judge(&self, case: &Case, incident: Option<&Value>) -> Verdict {
        let Some(incident) = incident else {
            return match case.plant {
                Plant::Nothing => Verdict::Right,
                _ => Verdict::Undecided,
            };
        };
        let (cause, side) = (&incident["cause"], &incident["side"]);
        let is_planted_time = self.is_at_planted_time(case, incident);
        let has_cause = is_planted_time && cause == case.plant.expected_cause();
        if has_cause && side == case.side {
            Verdict::Right
        } else if cause == "unknown" || has_cause && side.is_null() {
            Verdict::Undecided
        } else if cause == "host-stall" && !is_planted_time {
            Verdict::Outranked
        } else {
            Verdict::Wrong
        }
    }

    /// The incident that decides the verdict. With nothing planted, it is any but a host's stall.
    fn deciding_incident(&self, case: &Case, is_counting: bool) -> Option<&Value> {
        let mut incidents = self.incidents();
        match case.plant {
            Plant::Nothing => (incidents.filter(|it| it["cause"] != "host-stall"))
                .min_by_key(|it| it["cause"] == "unknown"),
            _ if is_counting => incidents.next(),
            // A test must not fail because a busy machine stalled at some other time.
            _ => incidents.find(|incident| self.is_at_planted_time(case, incident)),
        }
    }
}

/// In the lab, QEMU's own stalls and retries can leave the evidence for these two in doubt. Then
/// `unknown` is the right answer for one run, and `scripts/plant-causes` counts how often it is given.
fn may_be_undecided(bed: TestBed, plant: Plant) -> bool {
    match plant {
        Plant::Nothing => true,
        Plant::SlowReceiver | Plant::Delay => bed != TestBed::Emulator,
        _ => false,
    }
}

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap())
}

/// `run` makes one run with the case's cause planted in it.
pub fn plant_causes(bed: TestBed, run: impl Fn(&Case) -> Planted) {
    let runs = setting("CQTRACE_PLANT_RUNS");
    let mut plants = Plant::all_on(bed);
    // When this machine holds up QEMU's cable, that is a real delay of the lab's network.
    plants.retain(|plant| runs.is_some() || bed == TestBed::Emulator || *plant != Plant::Nothing);
    let first_seed = setting("CQTRACE_PLANT_SEED").unwrap_or(0);
    for seed in first_seed..first_seed + runs.unwrap_or(plants.len() as u64) {
        let case = Case::new(bed, plants[seed as usize % plants.len()], seed);
        let planted = run(&case);
        let incident = planted.deciding_incident(&case, runs.is_some());
        let verdict = planted.judge(&case, incident);
        let flags = case.flags.split_whitespace().collect::<Vec<_>>().join(" ");
        let said = incident.map_or("none".to_owned(), |it| {
            format!("{} {}", it["cause"], it["side"])
        });
        println!(
            "\nplanted\t{bed:?}\t{:?}\t{verdict:?}\t{}\t{}\t{}\t{}\t{flags}",
            case.plant,
            case.seed,
            case.side,
            case.length.as_millis(),
            said.replace('"', "")
        );
        if verdict != Verdict::Right {
            println!("{}", incident.unwrap_or(&Value::Null));
        }
        let is_acceptable = verdict == Verdict::Right
            || verdict == Verdict::Undecided && may_be_undecided(bed, case.plant);
        assert!(runs.is_some() || is_acceptable, "{case:?}: {incident:#?}");
    }
}

/// The flag that keeps a run's trace, if `CQTRACE_PLANT_KEEP` names a folder for it.
pub fn keep_flag(case: &Case) -> String {
    let folder = std::env::var("CQTRACE_PLANT_KEEP").ok();
    (folder.filter(|folder| !folder.is_empty())).map_or_else(String::new, |folder| {
        format!("--parquet {folder}/{}.parquet", case.seed)
    })
}
