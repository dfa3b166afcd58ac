//! Every parser of a flag's value.
#![no_main]

use cqtrace::{rdma, stats, sweep, units};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (
        units::parse_size(text).map(units::format_size),
        units::parse_count(text),
        units::parse_rate(text),
    );
    let _ = (
        units::parse_duration(text).map(units::format_duration),
        sweep::expand_every_way(text),
    );
    let _ = (
        rdma::parse_cpu_list(text),
        text.parse::<rdma::DeviceName>(),
        text.parse::<stats::Threshold>(),
    );
});
