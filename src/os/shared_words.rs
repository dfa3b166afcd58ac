//! Words that one thread writes while another reads them.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Like `Arc<[AtomicU64]>`, but made from a `Vec` and turned back into one without a copy. Clones share the words.
#[derive(Clone)]
pub struct SharedWords {
    words: NonNull<[AtomicU64]>,
    /// Keeps the memory alive. Its elements are never read or written through it.
    owner: Arc<Vec<u64>>,
}

// SAFETY: the words are reached only as atomics, and their owner can be dropped on any thread.
unsafe impl Send for SharedWords {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedWords {}

const _: () = assert!(align_of::<AtomicU64>() == align_of::<u64>());

impl SharedWords {
    pub fn new(mut words: Vec<u64>) -> Self {
        let first = NonNull::new(words.as_mut_ptr()).expect("a Vec's pointer is never null");
        Self {
            words: NonNull::slice_from_raw_parts(first.cast(), words.len()),
            owner: Arc::new(words),
        }
    }

    /// It copies the words only if there is still a clone.
    pub fn into_vec(self) -> Vec<u64> {
        let words = self.words;
        Arc::try_unwrap(self.owner).unwrap_or_else(|owner| {
            let shared = Self { words, owner };
            shared.iter().map(|word| word.load(Relaxed)).collect()
        })
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: `owner` keeps the words alive and in place, and an `AtomicU64` has a `u64`'s layout.
        unsafe { self.words.as_ref() }
    }
}
