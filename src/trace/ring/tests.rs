use proptest::prelude::*;

use super::*;
use crate::trace::Stored;
use crate::trace::journal::{DUE, KIND_BITS, POLLED, POSTED, POSTED_LIST};
use crate::trace::replay::{Replay, ReplayEvent};

const STREAM: (u32, Direction) = (0, Direction::Tx);

fn layout() -> JournalLayout {
    JournalLayout {
        ticks: true,
        ..JournalLayout::default()
    }
}

fn ring_of(bytes: u64) -> Ring {
    let plan = Plan {
        pattern: crate::plan::Pattern::Stream,
        ..Plan::default()
    };
    let readers = [RingReader::Windows];
    Ring::new(&plan, Side::Client, [layout(), layout()], &readers, bytes)
}

/// A journal in which step N, at time N + 1, posts and then completes so many messages.
fn journal_of(steps: &[(u64, u64)]) -> Vec<u64> {
    let entry = |kind, value: u64| value << KIND_BITS | kind;
    let (mut words, mut posted, mut completed) = (Vec::new(), 0, 0);
    for (&(posts, completions), time) in steps.iter().zip(1..) {
        match posts {
            1 => words.extend([entry(DUE, time - 1), entry(POSTED, time)]),
            _ => words.extend([entry(POSTED_LIST, time), posts]),
        }
        posted += posts;
        let count = completions.min(posted - completed);
        words.extend([entry(POLLED, time), time << 24 | 20 << 16 | (count - 1)]);
        words.extend((completed..completed + count).map(|seq| 1000 + seq));
        completed += count;
    }
    words
}

/// Each event in `range`, with its `seq` moved up by `first`.
fn events(words: Vec<u64>, first: u64, range: &Range<u64>) -> Vec<String> {
    let (mut stored, layout) = (Stored::default(), layout());
    stored.append_in_memory(words);
    let mut replay = Replay::new(&stored, &layout);
    let describe = |event| match event {
        ReplayEvent::Posted(it) => (it.seq, format!("{:?}", (it.at, it.due, it.in_flight))),
        ReplayEvent::Completed(it) => (it.seq, format!("{:?}", (it.at, it.batch, it.ticks))),
    };
    (std::iter::from_fn(|| replay.next().unwrap()).map(describe))
        .filter(|(seq, _)| range.contains(&(seq + first)))
        .map(|(seq, text)| format!("{} {text}", seq + first))
        .collect()
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    #[test]
    fn a_slice_replays_as_that_part_of_the_whole_journal(
        steps in prop::collection::vec((1..6u64, 1..8u64), 1..1500),
        piece in 1..50usize,
        (start, length) in (0..2000u64, 0..2000u64),
    ) {
        let (ring, words) = (ring_of(1 << 20), journal_of(&steps));
        words.chunks(piece).for_each(|piece| ring.append(STREAM, piece));
        let range = start..start + length;
        ring.release(RingReader::Windows, STREAM, start);
        let slice = ring.slice(STREAM, range.clone()).unwrap();
        prop_assert_eq!(events(slice.words, start, &range), events(words, 0, &range));
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    /// It is here for the journals that this file makes.
    #[test]
    fn a_replay_that_skips_goes_on_as_one_that_read_everything(
        steps in prop::collection::vec((1..3u64, 1..8u64), 1..300),
        (piece, seq) in (1..50usize, 0..500u64),
    ) {
        let (mut stored, layout) = (Stored::default(), layout());
        for words in journal_of(&steps).chunks(piece) {
            stored.append_in_memory(words.to_vec());
        }
        let rest = |mut replay: Replay, of_posts: bool| {
            let wanted = |event| match event {
                ReplayEvent::Posted(it) if of_posts && it.seq >= seq => Some(format!("{it:?}")),
                ReplayEvent::Completed(it) if !of_posts && it.seq >= seq => Some(format!("{it:?}")),
                _ => None,
            };
            Vec::from_iter(std::iter::from_fn(|| replay.next().unwrap()).filter_map(wanted))
        };
        let [whole, mut posts, mut completions] = [(); 3].map(|()| Replay::new(&stored, &layout));
        posts.skip_to_post(seq).unwrap();
        completions.skip_to_completion(seq).unwrap();
        prop_assert_eq!(rest(posts, true), rest(whole.clone(), true));
        prop_assert_eq!(rest(completions, false), rest(whole, false));
    }
}

#[test]
fn a_reader_that_falls_behind_loses_the_oldest_records_and_keeps_their_count() {
    let ring = ring_of(Ring::min_bytes(1));
    ring.append(STREAM, &journal_of(&[(1, 1); 100_000]));
    let held: usize = (lock(&ring.streams[&STREAM]).segments())
        .map(|segment| 8 * segment.words.len())
        .sum();
    assert!(held as u64 <= 2 * Ring::min_bytes(1), "{held}");
    assert!(ring.slice(STREAM, 0..10).is_none());
    let recent = ring.slice(STREAM, 99_950..100_000).unwrap();
    assert_eq!(recent.counts.messages, 50);
    assert_eq!(ring.completed_before(STREAM, Ticks(99_991)), 99_990);
    let overwritten = ring.completed_before(STREAM, Ticks(90_001));
    assert!((89_500..=90_000).contains(&overwritten), "{overwritten}");
}
