//! The page that `--html` writes.

use cqtrace::internals::run_page;
use cqtrace::internals::summarise;
use cqtrace::internals::{Direction, Side};
use cqtrace::internals::{Error, Result};
use cqtrace::internals::{Row, Rows, Warning};

use crate::browser::{BROWSERS, document};
use crate::made_up::{Run, plan};
use crate::tools::find_tool;

const MARKUP: &str = "</dd></svg><script>document.write('ran')</script><img src=\"x\">";

/// Ten million rows on 1,024 connections. Their latencies make stripes, which cost the most to draw.
struct Striped(Row);

impl Rows for Striped {
    fn for_each_row(&self, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let mut row = self.0.clone();
        for place in 0..4096 {
            (row.side, row.connection, row.direction) = (
                Side::ALL[place / 2048],
                place as u32 / 2 % 1024,
                Direction::ALL[place % 2],
            );
            for seq in 0..2442 {
                let is_outlier = (place, seq) == (777, 1234);
                let latency = if is_outlier {
                    777_000_000_000
                } else {
                    3 << (row.connection % 36)
                };
                let done = 1_000_000_000_000 + 6800 * seq;
                (row.seq, row.posted_ns, row.latency_ns) =
                    (seq as u64, Some(done - latency), Some(latency));
                (row.completed_ns, row.polled_ns) = (Some(done), Some(done + 200));
                visit(&row)?;
            }
        }
        Ok(())
    }
}

#[test]
fn ten_million_rows_stay_under_2_mb_and_keep_their_outlier() {
    let run = Run::new(plan(1, 1));
    let page = run_page(&summarise(&run.info, &Striped(run.rows[0].clone())).unwrap());
    assert!(page.len() < 2_000_000, "{} bytes", page.len());
    assert!(page.contains("max 777 s (conn 388, seq 1234)"));
}

#[test]
fn a_lone_message_keeps_its_own_mark_beneath_a_slower_one() {
    let mut run = Run::new(plan(1, 5000));
    (run.rows[2000].latency_ns, run.rows[2001].latency_ns) = (Some(1_000_000), Some(90_000_000));
    let summary = run.summary();
    let bands = summary.streams[0]
        .time_slices
        .slices()
        .flat_map(|(_, slice)| slice.bands());
    // An eighth of the octaves from 2^19 and from 2^26.
    assert_eq!(
        bands.filter(|band| band.0 > 100_000).collect::<Vec<_>>(),
        [(983_040, 1_048_575), (83_886_080, 92_274_687)]
    );
}

#[test]
fn the_page_starts_with_the_answer_and_has_a_close_view_of_the_incident() {
    let page = run_page(&Run::with_a_stall().summary());
    let answer = page.find("The client did not run").unwrap();
    assert!(answer < page.find("<svg").unwrap());
    // Two streams' latency, the throughput and the close view.
    assert_eq!(page.matches("class=\"band\"").count(), 4);
    let (_, view) = page
        .split_once("Incident 1: host-stall on the client")
        .unwrap();
    let (view, _) = view.split_once("</figure>").unwrap();
    for part in [
        "class=\"scatter",
        ">client stalls<",
        ">server stalls<",
        ">server counters<",
        "stall, off-cpu: 50.0 ms from 100.000 ms",
        "np_cnp_sent +7",
    ] {
        assert!(view.contains(part), "{part}");
    }
}

/// Needs Chromium.
#[test]
fn a_browser_shows_every_chart_and_a_peers_text_as_text() {
    let Some(browser) = find_tool(&BROWSERS, &["--version"]) else {
        return;
    };
    let (folder, mut run) = (tempfile::tempdir().unwrap(), Run::new(plan(4, 1000)));
    let server = run.info.server.as_mut().unwrap();
    server.host = MARKUP.into();
    server.counters.insert(MARKUP.into(), 1);
    run.info.warnings.push(Warning {
        code: MARKUP.into(),
        message: MARKUP.into(),
        remedy: MARKUP.into(),
    });
    run.info.mark_failed(&Error::failed(MARKUP));
    let path = folder.path().join("run.html");
    std::fs::write(&path, run_page(&run.summary())).unwrap();

    let dom = document(browser, &path);
    // Over time and by connection for four streams; percentiles, throughput and two breakdowns.
    assert_eq!(dom.matches("</svg></figure>").count(), 12);
    assert_eq!(dom.matches("&lt;script&gt;").count(), 6);
    for text in [
        "time since the run's start",
        ">10 us<",
        ">p99.9<",
        "connection 3: p50 2.5",
    ] {
        assert!(dom.contains(text), "{text}");
    }
}
