//! An end's recent records, in bounded memory, which other threads read while the run goes on.
//!
//! The spooling thread appends to it. Each [`RingReader`] releases what it has finished with. If a reader falls too far
//! behind, the oldest records are overwritten, and only their counts remain.

mod entries;
mod losses;
mod slice;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use self::entries::{JournalEntry, JournalPlace};
use self::losses::LossCount;
pub use self::slice::JournalSlice;
use self::slice::SliceWriter;
use super::JournalLayout;
use crate::clock::Ticks;
use crate::os::lock;
use crate::plan::{Direction, Plan, Side};

const MIN_SEGMENT_WORDS: usize = 128;
const MAX_SEGMENT_WORDS: usize = 4096;
/// A stream has room for at least this many segments.
const MIN_SEGMENTS: usize = 4;
/// Beyond this many, every second count of overwritten records is dropped.
const MAX_OVERWRITTEN_PLACES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RingReader {
    Intervals,
    Windows,
}

/// Whole entries of one journal.
#[derive(Default)]
struct Segment {
    start: JournalPlace,
    end: JournalPlace,
    words: Vec<u64>,
}

struct RingStream {
    detail_words: usize,
    /// The oldest first.
    full: VecDeque<Segment>,
    full_words: usize,
    newest: Segment,
    /// How many of the newest segment's words are whole entries.
    read: usize,
    /// The end of each segment that was dropped while a reader still needed it.
    overwritten: VecDeque<JournalPlace>,
    /// For each [`RingReader`], the lowest `seq` that it needs.
    needed_from: [u64; 2],
    losses: Option<LossCount>,
}

impl RingStream {
    fn segments(&self) -> impl DoubleEndedIterator<Item = &Segment> {
        self.full.iter().chain([&self.newest])
    }

    fn oldest(&self) -> &Segment {
        self.full.front().unwrap_or(&self.newest)
    }

    fn append(&mut self, words: &[u64], segment_words: usize) {
        let newest = &mut self.newest;
        newest.words.extend_from_slice(words);
        let mut unread = &newest.words[self.read..];
        while let Some(entry) = newest.end.take(&mut unread, self.detail_words) {
            if let Some(losses) = &mut self.losses
                && let JournalEntry::Completions {
                    seqs,
                    at,
                    failure: 0,
                    ..
                } = entry
            {
                losses.note_arrivals(seqs, at);
            }
        }
        self.read = newest.words.len() - unread.len();
        if self.read >= segment_words {
            let next = Segment {
                start: newest.end,
                end: newest.end,
                words: newest.words.split_off(self.read),
            };
            newest.words.shrink_to_fit();
            self.full_words += std::mem::take(&mut self.read);
            self.full.push_back(std::mem::replace(newest, next));
        }
    }

    fn drop_old_segments(&mut self, max_words: usize) {
        let needed_from = self.needed_from[0].min(self.needed_from[1]);
        let is_needed = |end: &JournalPlace| end.next_post.max(end.completed_below) > needed_from;
        while let Some(oldest) = self.full.front()
            && (!is_needed(&oldest.end) || self.full_words > max_words)
        {
            self.overwritten.push_back(oldest.end);
            self.full_words -= oldest.words.len();
            self.full.pop_front();
        }
        while self.overwritten.front().is_some_and(|end| !is_needed(end)) {
            self.overwritten.pop_front();
        }
        if self.overwritten.len() > MAX_OVERWRITTEN_PLACES {
            self.overwritten = self.overwritten.drain(..).step_by(2).collect();
        }
    }

    /// The last place that `is_earlier` accepts, which must accept all before it too.
    fn last_place(&self, is_earlier: impl Fn(&JournalPlace) -> bool) -> JournalPlace {
        let Some(segment) = self.segments().rfind(|it| is_earlier(&it.start)) else {
            let earlier = self.overwritten.iter().rfind(|end| is_earlier(end));
            return earlier.copied().unwrap_or_default();
        };
        if is_earlier(&segment.end) {
            return segment.end;
        }
        let (mut place, mut words) = (segment.start, &segment.words[..]);
        let mut last = place;
        while place.take(&mut words, self.detail_words).is_some() && is_earlier(&place) {
            last = place;
        }
        last
    }
}

pub struct Ring {
    plan: Plan,
    /// For sends, and for receives.
    layouts: [JournalLayout; 2],
    streams: BTreeMap<(u32, Direction), Mutex<RingStream>>,
    words_per_stream: usize,
    complete_until: AtomicU64,
}

impl Ring {
    /// The least that a ring of this many journals takes.
    pub fn min_bytes(journals: usize) -> u64 {
        (8 * journals * (MIN_SEGMENTS + 2) * MIN_SEGMENT_WORDS) as u64
    }

    pub fn new(
        plan: &Plan,
        side: Side,
        layouts: [JournalLayout; 2],
        readers: &[RingReader],
        bytes: u64,
    ) -> Self {
        let first_needed = |reader| match readers.contains(&reader) {
            true => 0,
            false => u64::MAX,
        };
        let stream = |direction: Direction| RingStream {
            detail_words: layouts[direction as usize].words() as usize,
            full: VecDeque::new(),
            full_words: 0,
            newest: Segment::default(),
            read: 0,
            overwritten: VecDeque::new(),
            needed_from: [RingReader::Intervals, RingReader::Windows].map(first_needed),
            losses: (direction == Direction::Rx && plan.transport.can_lose())
                .then(LossCount::default),
        };
        let mut streams = BTreeMap::new();
        for (_, direction) in plan.streams().filter(|&(of, _)| of == side) {
            let of_each = |connection| ((connection, direction), Mutex::new(stream(direction)));
            streams.extend((0..plan.connections).map(of_each));
        }
        Self {
            plan: plan.clone(),
            words_per_stream: (bytes as usize / 8 / streams.len().max(1))
                .max(MIN_SEGMENTS * MIN_SEGMENT_WORDS),
            layouts,
            streams,
            complete_until: AtomicU64::new(0),
        }
    }

    pub(super) fn append(&self, stream: (u32, Direction), words: &[u64]) {
        let segment_words = (self.words_per_stream / MIN_SEGMENTS).min(MAX_SEGMENT_WORDS);
        for words in words.chunks(segment_words) {
            let mut stream = lock(&self.streams[&stream]);
            stream.append(words, segment_words);
            stream.drop_old_segments(self.words_per_stream);
        }
    }

    pub(super) fn note_complete_until(&self, time: Ticks) {
        self.complete_until.store(time.0, Ordering::Release);
    }

    /// The ring has all that the loops had written by this time.
    pub fn complete_until(&self) -> Ticks {
        Ticks(self.complete_until.load(Ordering::Acquire))
    }

    /// Each connection and direction, in a recording's order.
    pub fn streams(&self) -> impl Iterator<Item = (u32, Direction)> + '_ {
        self.streams.keys().copied()
    }

    /// One more than the highest `seq` that completed before `time`. Where the records are overwritten it may be lower.
    pub fn completed_before(&self, stream: (u32, Direction), time: Ticks) -> u64 {
        let is_earlier =
            |place: &JournalPlace| place.completed_below == 0 || time.since(place.polled_at).0 > 0;
        (lock(&self.streams[&stream]).last_place(is_earlier)).completed_below
    }

    /// The last poll before message `seq` or a later one completed, if there was any.
    pub fn last_poll_before(&self, stream: (u32, Direction), seq: u64) -> Option<Ticks> {
        let place = lock(&self.streams[&stream]).last_place(|it| it.completed_below <= seq);
        (place.completed_below > 0).then_some(place.polled_at)
    }

    /// Returns `None` if some of the messages are overwritten. A range that ends at `u64::MAX` takes all that there are.
    pub fn slice(&self, stream: (u32, Direction), range: Range<u64>) -> Option<JournalSlice> {
        let (direction, stream) = (stream.1, lock(&self.streams[&stream]));
        let oldest = stream.oldest().start;
        if !range.is_empty() && oldest.next_post.max(oldest.completed_below) > range.start {
            return None;
        }
        let has_any = |segment: &&Segment| {
            // A failed or a late completion is not in the order of the others.
            let can_be_late = stream.losses.is_some() || range.end == u64::MAX;
            let end = &segment.end;
            (end.next_post.max(end.completed_below)).max(end.next_completion) > range.start
                && (can_be_late || segment.start.completed_below < range.end)
        };
        let layout = &self.layouts[direction as usize];
        let mut writer = SliceWriter::new(&self.plan, direction, layout, range.clone());
        for segment in stream.segments().filter(has_any) {
            let (mut place, mut words) = (segment.start, &segment.words[..]);
            while let Some(entry) = place.take(&mut words, stream.detail_words) {
                writer.add(entry);
            }
        }
        Some(writer.finish())
    }

    /// Says that `reader` will not ask for the messages below `seq` again.
    pub fn release(&self, reader: RingReader, stream: (u32, Direction), seq: u64) {
        let mut stream = lock(&self.streams[&stream]);
        stream.needed_from[reader as usize] = seq;
        stream.drop_old_segments(self.words_per_stream);
    }

    /// The datagrams, over all connections, that a later one had overtaken before `time`, and that have still not come.
    pub fn lost_before(&self, time: Ticks) -> u64 {
        let lost = |stream| {
            Some(
                lock::<RingStream>(stream)
                    .losses
                    .as_mut()?
                    .write_off_before(time),
            )
        };
        self.streams.values().filter_map(lost).sum()
    }
}
