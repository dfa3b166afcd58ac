//! Opens a page in headless Chromium. The end-to-end tests use this file too.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

pub const BROWSERS: [&str; 3] = ["chromium", "chromium-browser", "google-chrome"];

/// The document as the browser understood it, which must refer to nothing outside itself.
pub fn document(browser: &str, page: &Path) -> String {
    let (profile, mut command) = (tempfile::tempdir().unwrap(), Command::new("timeout"));
    command.args([
        "120",
        browser,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
    ]);
    command.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    if page.metadata().unwrap().uid() == 0 {
        command.arg("--no-sandbox");
    }
    command.arg(format!("--user-data-dir={}", profile.path().display()));
    let shown = command
        .arg("--dump-dom")
        .arg(format!("file://{}", page.display()))
        .output()
        .unwrap();
    assert!(
        shown.status.success(),
        "{}",
        String::from_utf8_lossy(&shown.stderr)
    );
    let document = String::from_utf8(shown.stdout).unwrap();
    for outside in [
        "<script", "<img", "<link", "href=", "url(", "http:", "https:",
    ] {
        assert!(!document.contains(outside), "{outside}");
    }
    document
}
