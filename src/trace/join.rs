//! Joins both ends' recordings into one trace.

use super::clock_mapping::{ClockMapping, PeerClockSource, PostsOfPeer, ProbedClock};
use super::rows::{EndView, JournalStream};
use super::stamps::{self, Stamps};
use super::{
    ClockMethod, PeerClock, Recording, RunInfo, RunStatus, StreamCounts, StreamTotals, WarningKind,
};
use crate::clock::RunNs;
use crate::error::Error;
use crate::plan::{Direction, Side, Timestamps};

/// A run's result: its metadata, and rows that are decoded from the journals as they are read.
pub struct Trace {
    pub info: RunInfo,
    /// Why the run is not complete.
    pub error: Option<Error>,
    ends: Vec<EndView>,
}

impl Trace {
    /// A trace without rows so far.
    pub fn new(info: RunInfo) -> Self {
        Self {
            info,
            error: None,
            ends: Vec::new(),
        }
    }

    /// Marks the run as failed. Only the first error is kept, because later ones are its
    /// consequences.
    pub fn fail(&mut self, error: Error) {
        if self.info.status == RunStatus::Complete {
            self.info.mark_failed(&error);
            self.error = Some(error);
        }
    }

    pub fn warn(&mut self, warning: &WarningKind) {
        self.info.warnings.push(warning.to_warning());
    }

    /// Adds the ends' recordings. `reference`'s clock defines the timeline.
    pub fn join(&mut self, reference: Recording, other: Option<(Recording, PeerClockSource)>) {
        let timeline = ClockMapping::of_reference(&reference);
        let zero = timeline.host_ns(reference.manifest.started);
        let probed = other.and_then(|(other, link)| self.add_other(&reference, other, &link));
        self.add_end(reference, timeline, true);

        let mut warnings = Vec::new();
        if let Some((mut probed, synced)) = probed {
            if let [other, reference] = &mut self.ends[..] {
                probed.narrow(&self.info.plan, reference, other);
                other.timeline = probed.mapping(&other.recording);
            }
            // This needs the bound that the probes give, even if the rows will not use their fit.
            self.relate_unreadable_clocks();
            if let Some(other) = self.ends.iter_mut().find(|end| !end.is_reference) {
                if let Some(synced) = synced {
                    other.timeline = synced;
                }
                self.info.clock = probed.describe(other, &mut warnings);
                // The offset is by definition the difference between the two ends' readings of one moment.
                let started = other.timeline.host_ns(other.recording.manifest.started);
                let on_timeline = other.timeline.place(started).ns;
                self.info.clock.offset_ns = Some(started - (zero + on_timeline.get()));
            }
        } else {
            self.relate_unreadable_clocks();
        }
        self.info.clock.started_monotonic_ns = Some(zero.get());
        self.ends.sort_by_key(|end| end.recording.manifest.side);
        self.info.totals = self
            .info
            .plan
            .streams()
            .filter_map(|(side, direction)| self.totals(side, direction))
            .collect();
        let evidence_of = |end: &EndView| {
            let manifest = &end.recording.manifest;
            let evidence = manifest.evidence.as_ref()?;
            Some(evidence.placed(manifest.side, |time| end.timeline.place(time).ns))
        };
        self.info.evidence = self.ends.iter().filter_map(evidence_of).collect();
        for warning in &warnings {
            self.warn(warning);
        }
    }

    /// Adds the end that is not the reference. If it has a clock of its own, returns the probes' fit
    /// of that, and with `--clocks-synced` the mapping that the rows are to use.
    fn add_other(
        &mut self,
        reference: &Recording,
        other: Recording,
        link: &PeerClockSource,
    ) -> Option<(ProbedClock, Option<ClockMapping>)> {
        let PeerClockSource::Probes(probes) = link else {
            self.info.clock = PeerClock {
                method: Some(ClockMethod::Shared),
                offset_ns: Some(0),
                offset_bound_ns: Some(0),
                drift_ppm: Some(0.0),
                drift_bound_ppm: Some(0.0),
                ..PeerClock::default()
            };
            self.add_end(other, ClockMapping::of_reference(reference), false);
            return None;
        };
        let is_synced = self.info.plan.clocks_synced;
        let synced = ClockMapping::synced(reference, &other).filter(|_| is_synced);
        let probed = ProbedClock::new(reference, &other, probes);
        let Some(probed) = probed.filter(|_| synced.is_some() == is_synced) else {
            self.fail(
                Error::failed(
                    "no reading relates the server's clock to the client's, \
                     so its records are left out",
                )
                .help("repeat the run"),
            );
            return None;
        };
        let timeline = probed.mapping(&other);
        self.add_end(other, timeline, false);
        Some((probed, synced))
    }

    /// Relates each NIC's clock that nothing else has to its host's, through the messages.
    fn relate_unreadable_clocks(&mut self) {
        for index in 0..self.ends.len() {
            let end = &self.ends[index];
            let side = end.recording.manifest.side;
            let to_receiver = end.timeline.inverse();
            let peer = self.end(side.other()).map(|peer| PostsOfPeer {
                recording: &peer.recording,
                timeline: &peer.timeline,
                to_receiver: &to_receiver,
            });
            let Some((stamps, bound_ns)) =
                stamps::relate_by_messages(&end.recording, &end.stamps, peer)
            else {
                continue;
            };
            self.ends[index].stamps = stamps;
            if let Some(clock) = self
                .info
                .end_mut(side)
                .as_mut()
                .and_then(|host| host.nic_clock.as_mut())
            {
                clock.bound_ns = Some(bound_ns);
            }
        }
    }

    fn add_end(&mut self, recording: Recording, timeline: ClockMapping, is_reference: bool) {
        let side = recording.manifest.side;
        let assessment = match stamps::examine(&recording) {
            Ok(assessment) => assessment,
            Err(error) => {
                return self.fail(error.within(format_args!("reading the {side}'s records")));
            }
        };
        let mut stamps = Stamps::Unused;
        if let Some(assessment) = assessment {
            if let Some(end) = self.info.end_mut(side) {
                end.timestamp_source = Some(assessment.source);
                end.nic_clock = assessment.clock;
                if let Some(reason) = &assessment.fallback {
                    end.timestamp_reason.clone_from(reason);
                }
            }
            match assessment.fallback {
                Some(reason) if self.info.plan.timestamps == Timestamps::Nic => self.fail(
                    Error::unsupported(format!("on the {side}, {reason}"))
                        .help("use --timestamps host, or a newer rdma-core"),
                ),
                Some(reason) => self.warn(&WarningKind::StampsRejected {
                    side,
                    reason,
                    instead: assessment.source,
                }),
                None => {}
            }
            stamps = assessment.stamps;
        }
        self.ends.push(EndView {
            recording,
            timeline,
            stamps,
            is_reference,
        });
    }

    fn end(&self, side: Side) -> Option<&EndView> {
        self.ends
            .iter()
            .find(|end| end.recording.manifest.side == side)
    }

    /// The span of a complete, timed run on one side: from when its first connection could send
    /// recorded messages until its last connection's duration was up.
    fn timed_span(&self, side: Side) -> Option<(i64, i64)> {
        if self.info.status != RunStatus::Complete {
            return None;
        }
        let duration_ns = self.info.plan.duration_ns?;
        let end = self.end(side)?;
        let starts = || {
            end.recording
                .send_counts()
                .filter_map(|counts| Some(end.timeline.at(counts.first_posted?).get()))
        };
        Some((
            starts().min()?,
            starts().max()?.saturating_add_unsigned(duration_ns),
        ))
    }

    fn unsent(&self, end: &EndView) -> Option<u64> {
        let plan = &self.info.plan;
        let can_fall_short =
            plan.duration_ns.is_some() && plan.is_paced(end.recording.manifest.side);
        if self.info.status != RunStatus::Complete || !can_fall_short {
            return None;
        }
        end.recording
            .send_counts()
            .try_fold(0u64, |sum, counts| Some(sum.saturating_add(counts.unsent?)))
    }

    fn totals(&self, side: Side, direction: Direction) -> Option<StreamTotals> {
        let end = self.end(side)?;
        let sender = if direction == Direction::Tx {
            Some(end)
        } else {
            self.end(side.other())
        };
        let streams = || {
            end.recording
                .manifest
                .streams
                .iter()
                .filter(|stream| stream.direction == direction)
        };
        let sum = |count: &dyn Fn(u32, &StreamCounts) -> u64| {
            streams()
                .map(|stream| count(stream.connection, &stream.counts))
                .fold(0, u64::saturating_add)
        };
        let sent = |connection| Some(*sender?.recording.stream(connection, Direction::Tx)?.0);
        let can_lose = direction == Direction::Rx && self.info.plan.transport.can_lose();
        // A reply that was never sent, because its request was lost, does not count as lost.
        let lost = |connection, counts: &StreamCounts| {
            counts
                .settled_below
                .min(sent(connection).map_or(u64::MAX, |sent| sent.messages))
                .saturating_sub(counts.messages)
        };
        let first_posted = streams()
            .filter_map(|stream| Some(sender?.timeline.at(sent(stream.connection)?.first_posted?)));
        let timed_span = self.timed_span(self.info.plan.initiator(side, direction));
        Some(StreamTotals {
            side,
            direction,
            messages: sum(&|_, counts| counts.messages),
            lost: if can_lose { sum(&lost) } else { 0 },
            duplicates: sum(&|_, counts| counts.duplicates),
            reordered: sum(&|_, counts| counts.reordered),
            unexpected: sum(&|_, counts| counts.unexpected),
            errors: sum(&|_, counts| counts.errors),
            unsent: match direction {
                Direction::Tx => self.unsent(end),
                Direction::Rx => None,
            },
            timed_from_ns: timed_span.map(|span| span.0),
            timed_until_ns: timed_span.map(|span| span.1),
            first_posted_ns: first_posted.min().map(RunNs::get),
            last_polled_ns: streams()
                .filter_map(|stream| Some(end.timeline.at(stream.counts.last_polled?).get()))
                .max(),
        })
    }

    /// The stream with this index, counting through both ends in the rows' order.
    pub(super) fn stream(&self, mut index: usize) -> Option<JournalStream<'_>> {
        for end in &self.ends {
            let Recording { manifest, journals } = &end.recording;
            if let Some((entry, journal)) = manifest.streams.get(index).zip(journals.get(index)) {
                return Some(JournalStream {
                    plan: &self.info.plan,
                    end,
                    other: self.end(manifest.side.other()),
                    entry,
                    journal,
                });
            }
            index -= manifest.streams.len().min(journals.len());
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{HostClock, HostScale, NicCounter};
    use crate::plan::Plan;
    use crate::trace::{RecordingManifest, Row, Rows, Stored, StreamEntry};

    fn empty_recording(side: Side) -> Recording {
        let start = HostClock::get().anchor();
        let manifest = RecordingManifest {
            side,
            scale: HostScale {
                start,
                ns_per_tick: 1.0,
            },
            started: start.ticks,
            ended: start.ticks,
            threads: 1,
            tx_layout: Default::default(),
            rx_layout: Default::default(),
            nic_counter: None,
            nic_readings: Default::default(),
            realtime_readings: Default::default(),
            streams: Vec::new(),
            evidence: None,
        };
        Recording {
            manifest,
            journals: Vec::new(),
        }
    }

    fn add_stream(to: &mut Recording, direction: Direction, settled_below: u64, words: Vec<u64>) {
        to.manifest.streams.push(StreamEntry {
            connection: 0,
            direction,
            counts: StreamCounts {
                settled_below,
                ..StreamCounts::default()
            },
            words: words.len() as u64,
        });
        let mut journal = Stored::default();
        journal.append_in_memory(words);
        to.journals.push(journal);
    }

    #[test]
    fn only_the_gaps_in_this_ends_own_journal_become_rows() {
        let rows_of = |client, server: Option<Recording>| {
            let mut trace = Trace::new(RunInfo::new(Plan::default(), 0));
            let server = server.map(|server| (server, PeerClockSource::SameProcess));
            trace.join(client, server);
            let mut rows = 0;
            let count = |_: &Row| {
                rows += 1;
                Ok(())
            };
            trace.for_each_row(count).unwrap();
            (trace.info.status, rows)
        };
        let with_a_gap = |side| {
            let mut recording = empty_recording(side);
            add_stream(&mut recording, Direction::Rx, 1000, Vec::new());
            recording
        };
        assert_eq!(
            rows_of(with_a_gap(Side::Client), None),
            (RunStatus::Complete, 1000)
        );

        let mut unreadable = empty_recording(Side::Client);
        unreadable.manifest.tx_layout.ticks = true;
        unreadable.manifest.nic_counter = Some(NicCounter {
            mask: u64::MAX,
            khz: 1,
        });
        add_stream(
            &mut unreadable,
            Direction::Tx,
            0,
            vec![crate::trace::journal::POLLED],
        );
        assert_eq!(
            rows_of(unreadable, Some(with_a_gap(Side::Server))),
            (RunStatus::Failed, 0)
        );
    }

    #[test]
    fn a_run_whose_clocks_nothing_relates_has_failed() {
        for (link, status) in [
            (PeerClockSource::SameProcess, RunStatus::Complete),
            (PeerClockSource::Probes(&[]), RunStatus::Failed),
        ] {
            let mut trace = Trace::new(RunInfo::new(Plan::default(), 0));
            trace.join(
                empty_recording(Side::Client),
                Some((empty_recording(Side::Server), link)),
            );
            assert_eq!(
                (trace.info.status, trace.end(Side::Server).is_some()),
                (status, status == RunStatus::Complete)
            );
        }
    }
}
