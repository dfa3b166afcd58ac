//! Private data, control frames, and the checks that a plan must pass.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    cqtrace::internals::decode_untrusted(bytes);
});
