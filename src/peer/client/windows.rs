//! The client's part in a watch: about once a second it fetches both ends' newest messages, as a trace.
//!
//! A window starts where the one before the last ended, so an incident has a second of messages before it. A window whose
//! end is not quiet grows instead of moving on, so an incident is whole, and is in only one window that is finished.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::diagnose::joint_warnings;
use crate::clock::{HostClock, PeerTicks, Reading, TickSpan, Ticks, unix_now_ns};
use crate::engine::{Fault, LOSS_GRACE, RecentRecords};
use crate::peer::control::{Control, ProbeBurst};
use crate::peer::fetch_space::RecordSink;
use crate::peer::protocol::{Message, WindowReport, WindowRequest, malformed};
use crate::peer::transfer;
use crate::peer::window::{flow_count, flow_of};
use crate::plan::{Direction, Pattern, Side};
use crate::trace::{PeerClockSource, Recording, RunInfo, Trace};

const WINDOW_INTERVAL: Duration = Duration::from_secs(1);
/// An incident that ends this shortly before the last window's end may go on in the new messages.
const QUIET_TIME: Duration = Duration::from_millis(250);
/// How often a window may grow. None is fetched while nothing completes, so a long stall does not use these up.
const MAX_GROWTHS: u32 = 10;
/// The most recorded messages that a window gains at once. One that has twice as many stops growing.
const MAX_NEW_MESSAGES: u64 = 200_000;
/// The most recorded messages that a window shares with the one before it.
const MAX_OVERLAP: u64 = 50_000;
/// Twice the largest ring, since a slice can be longer than what it was cut from.
const MAX_SERVER_BYTES: u64 = 256 << 20;
const MAX_PROBES: usize = 32;

pub struct WatchWindow {
    pub trace: Trace,
    /// An incident that ends after this time may still be going on.
    pub recent_from_ns: i64,
    /// Whether the next window can have these messages again, with those that follow.
    pub can_grow: bool,
}

/// The end of each flow at one time.
#[derive(Clone)]
struct WindowEdge {
    at: Ticks,
    seqs: Vec<u64>,
}

/// Both halves of a window, in their own ticks.
pub(super) struct WindowHalves {
    info: RunInfo,
    ours: Recording,
    theirs: Option<Recording>,
}

pub(super) enum Fetched {
    NotDue,
    Window(Box<WatchWindow>),
    /// So many messages were overwritten before they could be fetched.
    Skipped(u64),
}

pub(super) struct Windows {
    recent: Arc<RecentRecords>,
    /// Where the next window starts.
    start: WindowEdge,
    /// Where the last one ended, and the one before it.
    last_end: WindowEdge,
    end_before: WindowEdge,
    /// How often the window has grown since it last moved on.
    growths: u32,
    last_fetch: Instant,
    /// `None` if the server is in this process.
    probes: Option<VecDeque<Reading<PeerTicks>>>,
    /// Whether the server's `Done` came during an exchange.
    pub server_is_done: bool,
}

/// The time between `early` and `late` at which `is_early` stops being true.
fn bisect(mut early: Ticks, mut late: Ticks, is_early: impl Fn(Ticks) -> bool) -> Ticks {
    for _ in 0..20 {
        let middle = early + TickSpan(late.since(early).0 / 2);
        *if is_early(middle) {
            &mut early
        } else {
            &mut late
        } = middle;
    }
    late
}

fn messages_between(start: &[u64], end: &[u64]) -> u64 {
    // A flow of which the client has no records has no end, until the server has given it one.
    let known = start.iter().zip(end).filter(|&(_, &end)| end != u64::MAX);
    known.fold(0, |sum, (start, end)| {
        sum.saturating_add(end.saturating_sub(*start))
    })
}

impl Windows {
    pub fn new(recent: &Arc<RecentRecords>, probes: Option<&[Reading<PeerTicks>]>) -> Self {
        let start = WindowEdge {
            at: recent.started,
            seqs: vec![0; flow_count(recent.plan())],
        };
        Self {
            recent: recent.clone(),
            last_end: start.clone(),
            end_before: start.clone(),
            start,
            growths: 0,
            last_fetch: Instant::now(),
            probes: probes.map(|probes| probes.iter().copied().collect()),
            server_is_done: false,
        }
    }

    fn request_until(&self, time: Ticks) -> WindowRequest {
        let mut request = WindowRequest {
            from: self.start.seqs.clone(),
            until: Some(vec![u64::MAX; self.start.seqs.len()]),
        };
        request.limit_to(&self.recent, Side::Client, time);
        request
    }

    fn recorded_between(&self, start: &WindowEdge, end: &[u64]) -> u64 {
        messages_between(&start.seqs, end) / self.recent.plan().sample
    }

    fn seqs_at(&self, time: Ticks) -> Vec<u64> {
        self.request_until(time).until.unwrap_or_default()
    }

    /// The latest time up to `latest` at which a window would not have too many new messages.
    fn end_within_limit(&self, latest: Ticks) -> Ticks {
        let fits =
            |time| self.recorded_between(&self.last_end, &self.seqs_at(time)) <= MAX_NEW_MESSAGES;
        match fits(latest) {
            true => latest,
            false => bisect(self.last_end.at, latest, fits),
        }
    }

    /// The edge, no earlier than `earliest`, from which there are at most `messages` recorded ones until `end`.
    fn edge_before(&self, end: &WindowEdge, messages: u64, earliest: &WindowEdge) -> WindowEdge {
        let is_too_early = |edge: &WindowEdge| self.recorded_between(edge, &end.seqs) > messages;
        let edge_at = |at| {
            let mut edge = self.edge_at(at);
            for ((seq, low), high) in edge.seqs.iter_mut().zip(&earliest.seqs).zip(&end.seqs) {
                *seq = (*seq).min(*high).max(*low);
            }
            edge
        };
        match is_too_early(earliest) {
            true => edge_at(bisect(earliest.at, end.at, |at| is_too_early(&edge_at(at)))),
            false => earliest.clone(),
        }
    }

    /// Where the flows were at a time, without asking the server.
    fn edge_at(&self, at: Ticks) -> WindowEdge {
        let mut seqs = self.seqs_at(at);
        // The server's reads and writes keep about the pace of the client's, whose flow comes just before.
        for flow in 1..seqs.len() {
            if seqs[flow] == u64::MAX {
                seqs[flow] = seqs[flow - 1].max(self.start.seqs[flow]);
            }
        }
        WindowEdge { at, seqs }
    }

    /// No message after the last window completed before this time. A flow's end can lag the window's, while it waits
    /// for a signalled send or for the datagram that overtakes a lost one.
    fn new_messages_from(&self) -> Ticks {
        let (ring, plan) = (&self.recent.ring, self.recent.plan());
        let last_poll = |stream| {
            let seq = self.last_end.seqs[flow_of(plan, Side::Client, stream)];
            (ring.last_poll_before(stream, seq)).unwrap_or(self.recent.started)
        };
        (ring.streams().map(last_poll)).fold(self.last_end.at, Ticks::min)
    }

    /// While nothing completes the window stays where it is, so that it has the messages before the stall.
    fn has_new_messages(&self, request: &WindowRequest) -> bool {
        let until = request.until.as_deref().unwrap_or_default();
        messages_between(&self.last_end.seqs, until) > 0
    }

    /// Fetches the next window, if it is time to. [`Self::move_on`] must follow one.
    pub fn fetch(&mut self, control: &mut Control, info: &RunInfo) -> Result<Fetched, Fault> {
        let mut latest = self.recent.ring.complete_until();
        if info.plan.transport.can_lose() {
            // A datagram that is only late must not look lost.
            latest = self.recent.before(latest, 2 * LOSS_GRACE);
        }
        let at = self.end_within_limit(latest.max(self.last_end.at));
        if at >= latest && self.last_fetch.elapsed() < WINDOW_INTERVAL {
            return Ok(Fetched::NotDue);
        }
        let mut request = self.request_until(at);
        if !self.has_new_messages(&request) {
            return Ok(Fetched::NotDue);
        }
        self.last_fetch = Instant::now();
        self.probe(control)?;
        let Some(halves) = self.exchange(control, info, &mut request)? else {
            return Ok(Fetched::Skipped(self.skip_to(self.edge_at(latest))));
        };
        // The server lowers the ends to what has arrived.
        if !self.has_new_messages(&request) {
            return Ok(Fetched::NotDue);
        }
        let seqs = request.until.unwrap_or_default();
        let scale = self.recent.scale();
        let quiet_from = self.recent.before(self.new_messages_from(), QUIET_TIME);
        let window = WatchWindow {
            recent_from_ns: scale.ns(quiet_from) - scale.ns(halves.ours.manifest.started),
            can_grow: self.growths < MAX_GROWTHS
                && self.recorded_between(&self.start, &seqs) < 2 * MAX_NEW_MESSAGES,
            trace: self.join(halves),
        };
        self.end_before = std::mem::replace(&mut self.last_end, WindowEdge { at, seqs });
        Ok(Fetched::Window(Box::new(window)))
    }

    /// Chooses where the next window starts.
    pub fn move_on(&mut self, could_grow: bool, ended_quietly: bool) {
        if could_grow && !ended_quietly {
            self.growths += 1;
            return;
        }
        self.growths = 0;
        self.start = match ended_quietly {
            true => self.edge_before(&self.last_end, MAX_OVERLAP, &self.end_before),
            false => self.last_end.clone(),
        };
    }

    /// Gives up the messages before `edge`, and returns how many of them were in no finished window.
    fn skip_to(&mut self, edge: WindowEdge) -> u64 {
        let examined = match std::mem::take(&mut self.growths) {
            0 => &self.last_end,
            _ => &self.start,
        };
        let skipped = messages_between(&examined.seqs, &edge.seqs);
        (self.start, self.last_end) = (edge.clone(), edge);
        skipped
    }

    /// Gives up what would make the last window too long, if the windows have fallen behind. Returns how many that is.
    pub fn skip_to_last(&mut self) -> u64 {
        let end = self.edge_at(HostClock::get().read());
        let start = self.edge_before(&end, MAX_NEW_MESSAGES, &self.last_end);
        match start.seqs == self.last_end.seqs {
            true => 0,
            false => self.skip_to(start),
        }
    }

    fn probe(&mut self, control: &mut Control) -> Result<(), Fault> {
        if let Some(probes) = &mut self.probes {
            probes.push_back(control.probe_clock(&ProbeBurst::UNDER_LOAD)?);
            probes.drain(..probes.len().saturating_sub(MAX_PROBES));
        }
        Ok(())
    }

    /// Gets the server's half, and cuts this end's to match. Returns `None` if either has been overwritten.
    fn exchange(
        &mut self,
        control: &mut Control,
        info: &RunInfo,
        request: &mut WindowRequest,
    ) -> Result<Option<WindowHalves>, Fault> {
        request.release_earlier(&self.recent, Side::Client);
        let mut info = info.clone();
        let theirs = control.without_stopping(|control| {
            control.send(&Message::FetchWindow(request.clone()))?;
            let report = loop {
                match control.receive()? {
                    Message::Done => self.server_is_done = true,
                    Message::Window(None) => return Ok(None),
                    Message::Window(Some(report)) => break *report,
                    other => return Err(other.unexpected().into()),
                }
            };
            let WindowReport {
                until,
                end,
                manifest,
            } = report;
            let bytes = transfer::announced_bytes(&manifest, &info.plan)?;
            if bytes > MAX_SERVER_BYTES || !request.allows(until.as_deref()) {
                return Err(malformed("its window is not the one that was asked for").into());
            }
            (request.until, info.server) = (until, Some(end));
            let sink = RecordSink::in_memory(bytes);
            transfer::receive_records(control, manifest, sink, |_| ()).map(Some)
        })?;
        Ok(theirs.and_then(|theirs| self.with_ours(request, info, Some(theirs))))
    }

    fn with_ours(
        &self,
        request: &WindowRequest,
        mut info: RunInfo,
        theirs: Option<Recording>,
    ) -> Option<WindowHalves> {
        let mut ours = request.cut(&self.recent, Side::Client, info.client.as_mut()?)?;
        if theirs.is_none() && info.plan.sample > 1 && info.plan.pattern == Pattern::Exchange {
            // Without the sender's records a gap is a missing message, and a window's numbers hide which were sampled.
            let streams = ours.manifest.streams.drain(..).zip(ours.journals);
            (ours.manifest.streams, ours.journals) = streams
                .filter(|(stream, _)| stream.direction == Direction::Tx)
                .unzip();
        }
        Some(WindowHalves { info, ours, theirs })
    }

    /// The last messages of a run that has ended, with the server's half if that can be had.
    pub fn fetch_last(&mut self, control: &mut Control, info: &RunInfo) -> Option<WindowHalves> {
        let mut request = WindowRequest {
            from: self.start.seqs.clone(),
            until: None,
        };
        let both = match control.is_broken() {
            true => None,
            // Whatever made this fail shows again when the server's report is fetched.
            false => self.exchange(control, info, &mut request).ok().flatten(),
        };
        both.or_else(|| self.with_ours(&request, info.clone(), None))
    }

    /// Makes a window the trace of a run that lasted as long as it does.
    pub fn join(&self, halves: WindowHalves) -> Trace {
        self.join_into(Trace::new(halves.info.clone()), halves)
    }

    /// As [`Self::join`], into a trace that already says how the run ended.
    pub fn join_into(&self, mut trace: Trace, halves: WindowHalves) -> Trace {
        let WindowHalves { info, ours, theirs } = halves;
        for &side in Side::ALL {
            if let (Some(end), Some(in_window)) = (trace.info.end_mut(side), info.end(side)) {
                end.counters.clone_from(&in_window.counters);
                // These figures are of the whole run.
                end.polling = None;
            }
        }
        let manifest = &ours.manifest;
        let since_start = |time: Ticks| manifest.scale.span_ns(time.since(manifest.started));
        let counts = || manifest.streams.iter().map(|stream| &stream.counts);
        let began = counts()
            .filter_map(|it| it.first_posted)
            .map(since_start)
            .max();
        let ended = counts()
            .filter_map(|it| it.last_polled)
            .map(since_start)
            .max();
        let length_ns = ended.unwrap_or(0).saturating_sub(began.unwrap_or(0));
        trace.info.plan.duration_ns = Some((length_ns / 1_000_000).max(1) * 1_000_000);
        trace.info.started_unix_ns = unix_now_ns() - since_start(HostClock::get().read()) as i64;
        for warning in joint_warnings(&trace.info, false) {
            trace.warn(&warning);
        }
        let probes: Option<Vec<_>> = self.probes.clone().map(Vec::from);
        let link =
            (probes.as_deref()).map_or(PeerClockSource::SameProcess, PeerClockSource::Probes);
        trace.join(ours, theirs.map(|theirs| (theirs, link)));
        trace
    }
}

impl WindowRequest {
    /// Whether the server may answer with these ends.
    fn allows(&self, answered: Option<&[u64]>) -> bool {
        let (Some(asked), Some(answered)) = (&self.until, answered) else {
            return self.until.is_none() && answered.is_none();
        };
        let mut flows = self.from.iter().zip(asked).zip(answered);
        answered.len() == asked.len()
            && flows.all(|((from, asked), end)| (from..=asked).contains(&end) && *end != u64::MAX)
    }
}
