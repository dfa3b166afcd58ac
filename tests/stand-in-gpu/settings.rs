//! The environment variables, and the faults and the log that they ask for.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

fn setting(name: &str) -> Option<String> {
    std::env::var(format!("STAND_IN_GPU_{name}")).ok()
}

pub fn is_set(name: &str) -> bool {
    setting(name).as_deref() == Some("1")
}

pub fn bus_ids() -> Vec<String> {
    let list = setting("BUS_IDS").unwrap_or_else(|| "0000:03:00.0,0000:8A:00.0".to_owned());
    list.split_terminator(',').map(str::to_owned).collect()
}

/// The number after the colon, if the setting names this function.
fn number_for(name: &str, function: &str) -> Option<u64> {
    setting(name)?
        .strip_prefix(function)?
        .strip_prefix(':')?
        .parse()
        .ok()
}

/// Applies `SLOW`, and says whether `FAIL` applies to this call.
pub fn must_fail(function: &str) -> bool {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    if let Some(millis) = number_for("SLOW", function) {
        std::thread::sleep(Duration::from_millis(millis));
    }
    number_for("FAIL", function).is_some_and(|first| CALLS.fetch_add(1, Relaxed) >= first)
}

pub fn log(line: String) {
    if let Some(path) = setting("LOG") {
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all((line + "\n").as_bytes()))
            .expect("the log can be written");
    }
}

/// Stores `text` as a C string of at most `length` bytes.
pub unsafe fn store_text(text: &str, to: *mut c_char, length: c_int) {
    let bytes = text.len().min(length as usize - 1);
    // SAFETY: the caller has room for `length` bytes.
    unsafe {
        to.copy_from(text.as_ptr().cast(), bytes);
        to.add(bytes).write(0);
    }
}
