//! Reads the folder of a sweep or a mesh as a user would.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use serde_json::Value;

use super::{World, is_available, on_path};

#[path = "../../report/browser.rs"]
mod browser;

pub type Cells = HashMap<String, String>;

#[track_caller]
pub fn number(row: &Cells, column: &str) -> f64 {
    row[column]
        .parse()
        .unwrap_or_else(|_| panic!("{column} is no number in {row:?}"))
}

impl World {
    #[track_caller]
    pub fn sheet(&self, name: &str) -> Vec<Cells> {
        csv::Reader::from_path(self.path(name))
            .unwrap()
            .into_deserialize()
            .map(Result::unwrap)
            .collect()
    }

    #[track_caller]
    pub fn json_file(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// A new named pipe, open for both reading and writing so that neither waits for the other.
    pub fn pipe(&self, name: &str) -> File {
        nix::unistd::mkfifo(&self.path(name), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.path(name))
            .unwrap()
    }

    /// The page's DOM as Chromium parses it, or `None` if Chromium is not installed.
    pub fn browse(&self, name: &str) -> Option<String> {
        let found = browser::BROWSERS
            .into_iter()
            .find(|browser| on_path(browser));
        is_available("Chromium", found.is_some())
            .then(|| browser::document(found.unwrap(), &self.path(name)))
    }
}
