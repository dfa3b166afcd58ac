//! The client's notes to the server.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::notes::{ClientNote, Entry, KEEP_ALIVE_INTERVAL, NoteAnswer, NoteContent};
use super::pairing::Introduction;
use crate::error::{Error, Result};
use crate::os::{Interrupt, spawn_scoped};
use crate::peer::Client;
use crate::plan::Plan;

/// Text is sent once this much waits. Even with every byte escaped, it is well within a note's limit.
const MAX_WAITING_BYTES: usize = 128 << 10;
/// After a failure the server has usually gone already, so the last note is tried only briefly.
const FAREWELL_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct NoteSender {
    client: Client,
    /// Says how to connect, and for how long to try.
    plan: Plan,
    id: u64,
}

impl NoteSender {
    fn send(&self, content: NoteContent) -> NoteAnswer {
        let note = serde_json::to_value(ClientNote {
            client: self.id,
            content,
        })
        .unwrap_or_default();
        let answer = self.client.exchange_note(&self.plan, &note)?;
        let answer: Option<NoteAnswer> = serde_json::from_value(answer).map_err(|cause| {
            Error::failed(format!("the server's answer is not understood: {cause}"))
                .help("install the same release of cqtrace on both hosts")
        })?;
        let as_own = |error: Error| {
            error
                .within("the server reports")
                .of_kind(crate::error::ErrorKind::Failed)
        };
        answer.unwrap_or(Ok(None)).map_err(as_own)
    }
}

/// Collects the server's output. For a `cqtrace serve`, which prints no table, it does nothing.
pub struct Outbox {
    sender: Option<NoteSender>,
    waiting: Vec<Entry>,
    waiting_bytes: usize,
}

impl Outbox {
    /// Introduces this end. Returns the server's introduction, unless that is a `cqtrace serve`.
    pub fn open(
        client: Client,
        own: Introduction,
        timeout: Duration,
    ) -> Result<(Self, Option<Introduction>)> {
        let plan = Plan {
            connect: own.line.connect(),
            timeout_ns: timeout.as_nanos() as u64,
            pkey_index: Some(own.line.pkey_index),
            ..Plan::default()
        };
        let sender = NoteSender {
            client,
            plan,
            id: fastrand::u64(..),
        };
        let server = sender.send(NoteContent::Hello(Box::new(own)))?;
        let outbox = Self {
            sender: server.is_some().then_some(sender),
            waiting: Vec::new(),
            waiting_bytes: 0,
        };
        Ok((outbox, server))
    }

    pub fn is_read(&self) -> bool {
        self.sender.is_some()
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        if let Entry::Text(text) = &entry {
            self.waiting_bytes += text.len();
        }
        self.waiting.push(entry);
        if self.waiting_bytes > MAX_WAITING_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.waiting_bytes = 0;
        let entries = std::mem::take(&mut self.waiting);
        match &self.sender {
            Some(sender) if !entries.is_empty() => {
                sender.send(NoteContent::Print(entries)).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Shows the server that this end is alive while `work` goes on, however long that takes.
    pub fn keep_alive<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Some(sender) = self.sender.clone() else {
            return work(self);
        };
        std::thread::scope(|scope| {
            let (_is_working, working) = mpsc::channel::<()>();
            // A server that has gone is reported by the next note that matters.
            spawn_scoped(scope, "keep-alive", move || {
                while working.recv_timeout(KEEP_ALIVE_INTERVAL) == Err(RecvTimeoutError::Timeout)
                    && sender.send(NoteContent::Print(Vec::new())).is_ok()
                {}
            })?;
            work(self)
        })
    }

    /// Tells the server the outcome, after which it exits.
    pub fn close(self, outcome: Result<()>) -> Result<()> {
        let Some(mut sender) = self.sender else {
            return outcome;
        };
        if outcome.is_err() {
            // The failure may be a signal, which would stop this note too.
            sender.client.interrupt = Interrupt::manual()?;
            sender.plan.timeout_ns = FAREWELL_TIMEOUT.as_nanos() as u64;
        }
        let sent = sender.send(NoteContent::End(self.waiting, outcome.clone().err()));
        outcome.and(sent.map(drop))
    }
}
