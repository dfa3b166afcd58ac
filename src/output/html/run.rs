//! The page of one run.

use super::{Page, run_charts};
use crate::output::{notes, summary_tables};
use crate::stats::Summary;

pub fn run_page(summary: &Summary) -> String {
    let mut page = Page::new(&summary_tables::title(summary));
    if let Some(alarm) = summary_tables::alarm(summary) {
        page.alert(&alarm);
    }
    page.notes(&[notes::setting(summary), notes::findings(summary)].concat());
    for warning in summary.warnings() {
        page.alert(&format!(
            "Warning: {} ({})",
            warning.message, warning.remedy
        ));
    }
    page.table(&summary_tables::throughput(summary));
    page.table(&summary_tables::latency(summary, true));

    let streams = summary_tables::timed_streams(summary);
    let over_time: Vec<_> = streams
        .iter()
        .filter_map(|stream| run_charts::latency_over_time(summary, stream))
        .collect();
    if over_time.is_empty() && !summary.leading_streams().is_empty() {
        page.paragraph(
            "Charts over time need the trace, and this page was made from the summary alone.",
        );
    }
    let hint = "Every message lies in a shaded cell, so a lone mark is an outlier. Red dots add the waits to be posted \
                and polled, where those are long. Point at any chart for its values.";
    page.charts("Latency over time", hint, &over_time);
    let shapes = [
        run_charts::percentiles(summary),
        run_charts::throughput_over_time(summary),
    ];
    page.charts(
        "The tail and the throughput",
        "",
        &shapes.into_iter().flatten().collect::<Vec<_>>(),
    );
    page.charts("Where the time went", "", &run_charts::breakdown(summary));
    page.table(&summary_tables::slowest(summary, &streams, 10));
    let connections: Vec<_> = streams
        .iter()
        .filter_map(|stream| run_charts::connections(summary, stream))
        .collect();
    page.charts("Connections side by side", "", &connections);

    let method = notes::method(summary);
    if !method.is_empty() {
        page.heading("The measurement");
        page.notes(&method);
    }
    page.finish()
}
