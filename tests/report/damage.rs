//! Seeded property tests: whatever a file holds, `report` gives a result or an error, never a panic.

use std::fs;
use std::sync::LazyLock;

use cqtrace::internals::Threshold;
use cqtrace::internals::report_on_bytes;
use cqtrace::internals::{Pattern, Plan};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::made_up::{Run, plan};

/// A trace and its JSON.
static SAMPLES: LazyLock<[String; 2]> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    Run::new(Plan {
        pattern: Pattern::Pingpong,
        rate: Some(1e5),
        ..plan(2, 4)
    })
    .save(folder.path(), "t.csv");
    ["t.csv", "t.csv.json"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap())
});

fn extreme() -> impl Strategy<Value = i64> + Clone {
    prop_oneof![
        select(vec![0, 1, -1, i64::MAX, i64::MIN]),
        (any::<i64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)
    ]
}

/// The terminal's text, once it is checked that the page can be drawn or that the error has a remedy.
fn sound_report(bytes: &[u8]) -> cqtrace::internals::Result<String> {
    let (text, page) =
        report_on_bytes(bytes).inspect_err(|error| assert!(error.remedy().is_some(), "{error}"))?;
    assert!(!page.contains("NaN"), "{page}");
    Ok(text)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400, rng_seed: RngSeed::Fixed(7472), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn spliced_bytes_never_panic(
        sample in 0..2usize,
        splices in prop::collection::vec((any::<Index>(), 0..12usize, "(?s)[-0-9,;\"\r\n.eE]{0,6}|.{0,3}"), 1..4),
    ) {
        let mut bytes = SAMPLES[sample].clone().into_bytes();
        for (place, length, text) in splices {
            let start = place.index(bytes.len());
            bytes.splice(start..bytes.len().min(start + length), text.bytes());
        }
        let _ = sound_report(&bytes);
    }

    #[test]
    fn any_times_at_all_are_summarised(
        rows in prop::collection::vec((0..3u32, any::<bool>(), prop::array::uniform7(prop::option::weighted(0.8, extreme()))), 0..30),
    ) {
        let mut text = "side,connection,direction,seq,bytes,status,scheduled_ns,posted_ns,completed_ns,latency_ns,\
                        clock_bound_ns,rtt_ns,nic_elapsed_ns\n".to_owned();
        if rows.len() % 2 == 0 {
            text = text.replace("latency_ns", "polled_ns");
        }
        for (seq, (connection, sent, times)) in rows.iter().enumerate() {
            let times = times.map(|time| time.map(|time| (time >> 3).to_string()).unwrap_or_default()).join(",");
            text += &format!("client,{connection},{},{seq},4294967295,ok,{times}\n", if *sent { "tx" } else { "rx" });
        }
        let shown = sound_report(text.as_bytes()).unwrap();
        let title = format!("A trace of {} row", rows.len());
        prop_assert!(shown.contains(&title));
    }

    #[test]
    fn any_numbers_in_a_summary_are_shown_or_refused(changes in prop::collection::vec((any::<Index>(), extreme()), 1..40)) {
        let mut lines: Vec<String> = SAMPLES[1].lines().map(str::to_owned).collect();
        for (place, number) in changes {
            let line = place.get_mut(&mut lines);
            if let Some((key, _)) = line.split_once(": ").filter(|(_, value)| value.starts_with(|c: char| c.is_ascii_digit())) {
                let number = if key.contains("_ns") { number } else { number & i64::MAX };
                *line = format!("{key}: {number}{}", if line.ends_with(',') { "," } else { "" });
            }
        }
        let _ = sound_report(lines.concat().as_bytes());
    }

    #[test]
    fn no_text_panics_the_threshold_parser(text in "(client\\.|rtt\\.|p99|lost|\\PC){0,3}[<>=]{0,3}[-0-9.e]{0,8}\\PC{0,3}") {
        prop_assert!(text.parse::<Threshold>().map_or_else(|error| error.exit_status() == 2, |parsed| parsed.limit.is_finite()));
    }
}
