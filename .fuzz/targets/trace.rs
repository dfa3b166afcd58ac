//! A saved trace, through the reader, the statistics and the reports.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = cqtrace::internals::report_on_bytes(bytes);
});
