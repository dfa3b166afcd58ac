//! A server's manifest and journals, through the decoder, the rows and the statistics.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(trace) = cqtrace::trace::join_untrusted(bytes) {
        let _ = cqtrace::stats::summarise(&trace.facts, &trace)
            .map(|summary| cqtrace::output::summary_text(&summary));
    }
});
