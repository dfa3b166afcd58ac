//! Every parser of a flag's value.
#![no_main]

use cqtrace::internals::*;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (
        parse_size(text).map(format_size),
        parse_count(text),
        parse_rate(text),
    );
    let _ = (
        parse_duration(text).map(format_duration),
        expand_every_way(text),
    );
    let _ = (
        parse_cpu_list(text),
        text.parse::<DeviceName>(),
        text.parse::<Threshold>(),
    );
});
