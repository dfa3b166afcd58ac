//! A server's manifest and journals, through the decoder, the rows and the statistics.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(trace) = cqtrace::internals::join_untrusted(bytes) {
        let _ = cqtrace::internals::summarise(&trace.info, &trace)
            .map(|summary| cqtrace::internals::summary_text(&summary));
    }
});
