//! A server's manifest and journals, through the decoder, the rows and the statistics.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(trace) = cqtrace::internals::join_untrusted(bytes) else {
        return;
    };
    // If the server's records were refused, only the client's are left. Here those are a copy of
    // the input, but in a real run they are trusted, and each gap in them becomes a row.
    if trace.error.is_none() {
        let _ = cqtrace::internals::summarise(&trace.info, &trace).map(|summary| {
            cqtrace::internals::summary_text(&summary, cqtrace::internals::Verbosity::Full)
        });
    }
});
