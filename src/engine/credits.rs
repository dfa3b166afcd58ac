//! What the two ends' polling threads tell each other on their credit connection.
//!
//! A notice is 16 bytes, little-endian: its kind and a connection's index on the thread as 32 bits
//! each, and a message number. Numbers are cumulative, so only a connection's latest of each kind is sent.

use super::channel::MessageChannel;
use super::worklist::Worklist;
use crate::error::{Error, Result};

const NOTICE_BYTES: usize = 16;
pub const MESSAGE_BYTES: usize = 63 * NOTICE_BYTES;

/// The largest message on the credit connection of a thread with this many connections.
pub fn max_message_bytes(connections: u32) -> u32 {
    (MessageChannel::HEADER_BYTES
        + MESSAGE_BYTES.min(connections as usize * KINDS.len() * NOTICE_BYTES)) as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoticeKind {
    /// The thread is polling, with `rx_depth` receives on each connection. Nothing is sent before this.
    Begin,
    /// Messages below the number have receives waiting.
    Grant,
    /// A UD sender has run out of credits at the number, perhaps because its last datagrams were lost.
    Position,
    /// The connection's sends are all done, and end below the number.
    Finished,
}

const KINDS: [NoticeKind; 4] = [
    NoticeKind::Begin,
    NoticeKind::Grant,
    NoticeKind::Position,
    NoticeKind::Finished,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CreditNotice {
    pub kind: NoticeKind,
    pub index: usize,
    pub number: u64,
}

/// The notices in a message from a thread with this many connections.
pub fn decode(message: &[u8], connections: usize) -> impl Iterator<Item = Result<CreditNotice>> {
    message.chunks(NOTICE_BYTES).map(move |bytes| {
        let notice = || {
            let word =
                |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
            let number = u64::from_le_bytes(*bytes.get(8..)?.first_chunk()?);
            let index = word(4).filter(|&index| index < connections)?;
            (number < 1 << 48).then_some(CreditNotice {
                kind: *KINDS.get(word(0)?)?,
                index,
                number,
            })
        };
        notice().ok_or_else(|| Error::failed("the other end sent a malformed credit"))
    })
}

/// Notices that wait for room on the link.
pub struct CreditOutbox {
    waiting: Worklist,
    numbers: Box<[u64]>,
}

impl CreditOutbox {
    pub fn new(connections: usize) -> Self {
        let places = connections * KINDS.len();
        Self {
            waiting: Worklist::new(places),
            numbers: vec![1; places].into(),
        }
    }

    #[inline]
    pub fn add(&mut self, kind: NoticeKind, index: usize, number: u64) {
        let place = index * KINDS.len() + kind as usize;
        self.numbers[place] = number;
        self.waiting.add(place);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Sends as many as the link has room for.
    pub fn flush(&mut self, link: &mut MessageChannel) -> Result<()> {
        let mut message = [0; MESSAGE_BYTES];
        while !self.is_empty() && link.can_send() {
            let mut length = 0;
            while length < MESSAGE_BYTES
                && let Some(place) = self.waiting.take()
            {
                let (kind, index) = (place % KINDS.len(), place / KINDS.len());
                message[length..][..8]
                    .copy_from_slice(&(kind as u64 | (index as u64) << 32).to_le_bytes());
                message[length + 8..][..8].copy_from_slice(&self.numbers[place].to_le_bytes());
                length += NOTICE_BYTES;
            }
            link.send(&[&message[..length]])?;
        }
        Ok(())
    }

    /// Forgets the grants, which a sender that has finished no longer reads.
    pub fn drop_grants(&mut self) {
        for _ in 0..self.waiting.len() {
            let place = self.waiting.take().expect("it has that many");
            if KINDS[place % KINDS.len()] != NoticeKind::Grant {
                self.waiting.add(place);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notices_are_read_as_documented_and_checked() {
        let grant = [1, 0, 0, 0, 2, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        let read =
            |message: &[u8], connections| decode(message, connections).collect::<Result<Vec<_>>>();
        assert_eq!(
            read(&grant, 3),
            Ok(vec![CreditNotice {
                kind: NoticeKind::Grant,
                index: 2,
                number: 256
            }])
        );
        assert!(
            read(&grant, 2).is_err()
                && read(&grant[..15], 3).is_err()
                && read(&[9; 16], 3).is_err()
        );
    }
}
