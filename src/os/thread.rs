//! Starts named threads.

use std::io;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

use crate::error::{Error, Result};

fn spawn_failure(name: &str, error: &io::Error) -> Error {
    Error::failed(format!("cannot start the {name} thread: {error}")).help(
        "raise the limit on threads (`ulimit -u`, or the cgroup's pids.max) \
         or on memory (`ulimit -v`)",
    )
}

/// `name` is what `top -H` shows.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let thread = Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| spawn_failure(name, &error))
}

pub fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let thread = Builder::new()
        .name(name.to_owned())
        .spawn_scoped(scope, work);
    thread.map_err(|error| spawn_failure(name, &error))
}
