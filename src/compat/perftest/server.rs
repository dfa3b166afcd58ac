//! The end that listens. It serves one client's runs, prints what that client sends it, and exits.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::StandIn;
use super::notes::{ClientNote, Entry, KEEP_ALIVE_INTERVAL, NoteAnswer, NoteContent};
use super::pairing::{Introduction, Pairing};
use super::text::{Printout, WAITING, remark};
use crate::connect::{ForeignPeer, Listening};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, lock, spawn_scoped, wait_for_input};
use crate::output::print;
use crate::peer::{Limits, Served, Server, ServerSettings};
use crate::plan::{Connect, Side};
use crate::units::format_duration;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// The state that the notes' threads, the listener and the watchdog share.
struct ServedTest {
    own: Introduction,
    printout: Printout,
    /// The client that has introduced itself, and when it was last known to be there.
    client: Option<(u64, Instant)>,
    outcome: Option<Result<()>>,
    stop: Interrupt,
}

impl ServedTest {
    /// Only the first outcome counts, and none that a signal caused.
    fn end(&mut self, outcome: Result<()>) {
        if !self.stop.is_raised() {
            self.outcome = Some(outcome);
            self.stop.raise();
        }
    }

    fn take_note(&mut self, note: Value) -> NoteAnswer {
        let note: ClientNote = serde_json::from_value(note).map_err(|cause| {
            Error::failed(format!("the client's note is not understood: {cause}"))
                .help("install the same release of cqtrace on both hosts")
        })?;
        let is_hello = matches!(note.content, NoteContent::Hello(_));
        if !self
            .client
            .map_or(is_hello, |(client, _)| client == note.client)
        {
            return Err(Error::failed("it serves one client, and this is another")
                .help("start a server for each client, each with its own -p"));
        }
        let answer = self.take_content(note.content);
        self.client = Some((note.client, Instant::now()));
        answer.inspect_err(|error| self.end(Err(error.clone())))
    }

    fn take_content(&mut self, content: NoteContent) -> NoteAnswer {
        match content {
            NoteContent::Hello(client) => {
                let pairing = Pairing::new(*client, self.own.clone())?;
                self.printout.follow(pairing.as_seen_by(Side::Server));
                self.print(Vec::from_iter(
                    pairing.overruled(Side::Server).map(Entry::Remark),
                ))?;
                return Ok(Some(self.own.clone()));
            }
            NoteContent::Print(entries) => self.print(entries)?,
            NoteContent::End(entries, error) => {
                self.print(entries)?;
                let as_own = |error: Error| {
                    error
                        .within("the client reports")
                        .of_kind(ErrorKind::Failed)
                };
                self.end(error.map(as_own).map_or(Ok(()), Err));
            }
        }
        Ok(None)
    }

    fn print(&mut self, entries: Vec<Entry>) -> Result<()> {
        entries
            .into_iter()
            .try_for_each(|entry| self.printout.add(entry))
    }

    /// A stray connection, such as a check that the port is open, ends nothing.
    fn take_served(&mut self, served: &Served) {
        let error = served
            .error
            .clone()
            .map(|error| error.of_kind(ErrorKind::Failed));
        let is_wrong_program = match served.foreign {
            Some(ForeignPeer::OtherProgram) => self.own.line.connect() == Connect::Cm,
            other => other.is_some(),
        };
        match (error, self.client, served.plan.is_some()) {
            (Some(error), _, true) => self.end(Err(error)),
            (Some(error), None, false) if is_wrong_program => self.end(Err(
                error.help("run the same release of cqtrace at both ends")
            )),
            (Some(error), None, false) => remark(&format!("a connection failed: {error}")),
            // `cqtrace run` sends no notes, and makes one run.
            (None, None, true) => self.end(Ok(())),
            _ => {}
        }
    }

    /// A run has deadlines of its own. This is the deadline for the time between runs.
    fn check_client(&mut self, is_connected: bool, timeout: Duration) {
        match &mut self.client {
            Some((_, seen)) if is_connected => *seen = Instant::now(),
            Some((_, seen)) if seen.elapsed() > timeout + KEEP_ALIVE_INTERVAL => {
                let waited = format_duration(timeout);
                self.end(Err(Error::failed(format!(
                    "the client has been gone for {waited}, without ending the test"
                ))
                .help("see what became of it, and run both ends again")));
            }
            _ => {}
        }
    }
}

/// With `-z`, either line may hold an option that needs TCP, so the server listens in both ways.
fn listening(end: &StandIn) -> Result<Listening> {
    let line = &end.line;
    let with = |connect| Listening::with(connect, &end.port.choice(line, connect), line.port);
    if line.has_cm_qps || end.port.is_iwarp {
        return with(Connect::Cm);
    }
    let mut listening = with(Connect::Tcp)?;
    if line.has_cm_exchange {
        listening.cm = with(Connect::Cm)?.cm;
    }
    Ok(listening)
}

fn watch(test: &Mutex<ServedTest>, clients: &AtomicUsize, end: &StandIn) {
    while !end.interrupt.is_raised() {
        let waited = wait_for_input([end.interrupt.as_fd()], WATCH_INTERVAL);
        let mut test = lock(test);
        test.check_client(clients.load(Relaxed) > 0, end.additions.timeout);
        if let Err(error) = waited {
            test.end(Err(error));
        }
    }
}

pub fn run(end: &StandIn) -> Result<()> {
    let additions = &end.additions;
    if !additions.paths.is_empty() || !additions.thresholds.is_empty() || additions.is_verbose {
        remark(
            "the trace goes to the end that names the host, so exports, --require and --verbose count only there",
        );
    }
    let test = Arc::new(Mutex::new(ServedTest {
        own: end.introduction(),
        printout: Printout::open(&end.line, false)?,
        client: None,
        outcome: None,
        stop: end.interrupt.clone(),
    }));
    let for_notes = test.clone();
    let answer =
        move |note| serde_json::to_value(lock(&for_notes).take_note(note)).unwrap_or_default();
    let server = Server::bind(ServerSettings {
        listening: listening(end)?,
        host: end.host.clone(),
        limits: Limits::default(),
        allow: Vec::new(),
        once: false,
        notes: Some(Arc::new(answer)),
    })?;
    if end.line.only_figure.is_none() {
        print(WAITING)?;
    }
    let clients = server.clients();
    let served = std::thread::scope(|scope| {
        spawn_scoped(scope, "watch", || watch(&test, &clients, end))?;
        server.serve(&end.interrupt, &|served| lock(&test).take_served(served))
    });
    let mut test = lock(&test);
    let outcome = test
        .outcome
        .take()
        .unwrap_or_else(|| served.and(end.interrupt.check()));
    test.printout.close(outcome)
}
