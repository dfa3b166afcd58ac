//! A finished journal, and reading its words back from memory and from the spool.

use std::borrow::Cow;
use std::sync::Arc;

use super::spool::{Chain, SpoolFile};
use crate::error::Result;

#[derive(Default)]
pub struct Stored {
    pub(super) spooled: Option<Chain>,
    /// The chunks that follow the spooled ones.
    pub(super) in_memory: Vec<Vec<u64>>,
}

impl Stored {
    pub fn in_memory(words: Vec<u64>) -> Self {
        Self {
            spooled: None,
            in_memory: vec![words],
        }
    }

    pub fn words(&self) -> u64 {
        self.spooled.as_ref().map_or(0, |chain| chain.words)
            + self
                .in_memory
                .iter()
                .map(|chunk| chunk.len() as u64)
                .sum::<u64>()
    }

    /// Appends words received from the other end to the spool. It must be called before any are
    /// added in memory. After a failure the journal is unchanged.
    pub fn append_to_spool(&mut self, words: &[u64], file: &Arc<SpoolFile>) -> Result<()> {
        assert!(self.in_memory.is_empty(), "spooled words come first");
        self.spooled
            .get_or_insert_with(|| Chain::new(file))
            .append(words)
    }

    pub fn append_in_memory(&mut self, words: Vec<u64>) {
        self.in_memory.push(words);
    }

    pub fn reader(&self) -> Words<'_> {
        Words {
            chunk: Cow::Borrowed(&[]),
            at: 0,
            chunk_in_spool: None,
            words_to_skip: 0,
            spooled: self.spooled.clone(),
            in_memory: self.in_memory.iter(),
        }
    }
}

pub struct Words<'a> {
    chunk: Cow<'a, [u64]>,
    at: usize,
    /// The spooled chunks from `chunk` on, if that is one of them.
    chunk_in_spool: Option<Chain>,
    /// How far into the next spooled chunk reading starts.
    words_to_skip: usize,
    spooled: Option<Chain>,
    in_memory: std::slice::Iter<'a, Vec<u64>>,
}

/// A clone does not copy a chunk that came from the spool, but reads it again if it is used.
impl Clone for Words<'_> {
    fn clone(&self) -> Self {
        let in_memory = self.in_memory.clone();
        match &self.chunk_in_spool {
            Some(chain) => Self {
                chunk: Cow::Borrowed(&[]),
                at: 0,
                chunk_in_spool: None,
                words_to_skip: self.at,
                spooled: Some(chain.clone()),
                in_memory,
            },
            None => Self {
                chunk: self.chunk.clone(),
                chunk_in_spool: None,
                spooled: self.spooled.clone(),
                in_memory,
                ..*self
            },
        }
    }
}

impl Words<'_> {
    #[inline(always)]
    pub fn next_word(&mut self) -> Result<Option<u64>> {
        loop {
            if let Some(word) = self.next_if(|_| true) {
                return Ok(Some(word));
            }
            if self.next_chunk()? == 0 {
                return Ok(None);
            }
        }
    }

    /// Takes the next word, if it is in the current chunk and `is_wanted` accepts it.
    #[inline(always)]
    pub fn next_if(&mut self, is_wanted: impl FnOnce(u64) -> bool) -> Option<u64> {
        let word = self
            .chunk
            .get(self.at)
            .copied()
            .filter(|&word| is_wanted(word))?;
        self.at += 1;
        Some(word)
    }

    /// Passes over up to `max` words of the current chunk while `is_unwanted` accepts them, and returns how many.
    #[inline(always)]
    pub fn skip_while(&mut self, max: u64, is_unwanted: impl Fn(u64) -> bool) -> u64 {
        let unread = self.chunk[self.at..].iter().take(max as usize);
        let count = unread.take_while(|&&word| is_unwanted(word)).count();
        self.at += count;
        count as u64
    }

    /// Takes up to `max` words. The slice is empty at the journal's end.
    pub fn next_words(&mut self, max: usize) -> Result<&[u64]> {
        if self.at == self.chunk.len() {
            self.next_chunk()?;
        }
        let from = self.at;
        self.at = self.chunk.len().min(from + max);
        Ok(&self.chunk[from..self.at])
    }

    /// Moves to the next chunk that is not empty. Returns its length, or 0 at the journal's end.
    #[cold]
    fn next_chunk(&mut self) -> Result<usize> {
        while self.at == self.chunk.len() {
            let spooled = self.spooled.clone();
            if let Some(chain) = &mut self.spooled
                && chain.take_first(self.chunk.to_mut())?
            {
                self.at = std::mem::take(&mut self.words_to_skip);
                self.chunk_in_spool = spooled;
            } else if let Some(chunk) = self.in_memory.next() {
                self.chunk = Cow::Borrowed(chunk.as_slice());
                self.at = 0;
                self.spooled = None;
                self.chunk_in_spool = None;
            } else {
                return Ok(0);
            }
        }
        Ok(self.chunk.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::SpoolDir;

    #[test]
    fn a_clone_goes_on_from_any_word_in_the_spool_or_in_memory() {
        let file = SpoolDir::new(Some(&std::env::temp_dir()))
            .create(0)
            .unwrap();
        let mut stored = Stored::default();
        for words in [&[0, 1, 2][..], &[3], &[4, 5]] {
            stored.append_to_spool(words, &file).unwrap();
        }
        stored.append_in_memory(vec![6, 7]);
        stored.append_in_memory(vec![8]);
        let mut reader = stored.reader();
        for next in 0..=9 {
            let mut clone = reader.clone().clone();
            assert!(std::iter::from_fn(|| clone.next_word().unwrap()).eq(next..9));
            reader.next_word().unwrap();
        }
    }
}
