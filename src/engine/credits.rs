//! The notices that the two ends' polling threads exchange on their credit connection.
//!
//! The credit invariant: a sender posts message `n` only if `n` is below the highest grant that it
//! has received, and a receiver grants a number only after it has posted the receive WRs for the
//! messages below it. So cqtrace does not cause RNR NAKs, or UD drops for want of a receive WR.
//!
//! - `Begin` is the first grant, of `rx_depth`.
//! - Granting in batches holds back at most `rx_depth - post_list` credits, or a sender that waits
//!   for a whole post list would deadlock.
//! - On UD a missing datagram's credit is returned once it is taken to be lost: see `missing.rs`.
//! - Ping-pong, and operations that consume no receive WR, need no grants.
//!
//! A notice is 16 bytes, little-endian: its kind (32 bits), the connection's index on the thread
//! (32 bits) and a message number (64 bits). Numbers are cumulative, so only a connection's latest
//! notice of each kind is sent.

use super::channel::MessageChannel;
use super::message::MessageId;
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
    /// The thread is polling, and has `rx_depth` receive WRs posted on each connection. The other
    /// end sends no message before this notice.
    Begin,
    /// Receive WRs are posted for all messages below the number.
    Grant,
    /// A UD sender ran out of credits at the number, perhaps because its last datagrams were lost.
    Position,
    /// All of the connection's sends have completed. The number is one past its last message.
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

/// Decodes a message from a thread that has `connections` connections.
pub fn decode(message: &[u8], connections: usize) -> impl Iterator<Item = Result<CreditNotice>> {
    message.chunks(NOTICE_BYTES).map(move |bytes| {
        decode_notice(bytes, connections)
            .ok_or_else(|| Error::failed("the other end sent a malformed credit"))
    })
}

fn decode_notice(bytes: &[u8], connections: usize) -> Option<CreditNotice> {
    let (kind, rest) = bytes.split_first_chunk()?;
    let (index, rest) = rest.split_first_chunk()?;
    let kind = *KINDS.get(u32::from_le_bytes(*kind) as usize)?;
    let index = u32::from_le_bytes(*index) as usize;
    let number = u64::from_le_bytes(*rest.first_chunk()?);
    if index >= connections || number > MessageId::NUMBER_MASK {
        return None;
    }
    Some(CreditNotice {
        kind,
        index,
        number,
    })
}

/// Notices that wait for room in the credit connection's window.
pub struct CreditOutbox {
    waiting: Worklist,
    /// The latest number for each connection and kind, at `index * KINDS.len() + kind`.
    numbers: Box<[u64]>,
}

impl CreditOutbox {
    pub fn new(connections: usize) -> Self {
        let slots = connections * KINDS.len();
        Self {
            waiting: Worklist::new(slots),
            // Not zeroed, so that its pages are mapped before the loop starts.
            numbers: vec![1; slots].into(),
        }
    }

    #[inline]
    pub fn add(&mut self, kind: NoticeKind, index: usize, number: u64) {
        let slot = index * KINDS.len() + kind as usize;
        self.numbers[slot] = number;
        self.waiting.add(slot);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Sends as many notices as the channel's window allows.
    pub fn flush(&mut self, channel: &mut MessageChannel) -> Result<()> {
        let mut message = [0; MESSAGE_BYTES];
        while !self.is_empty() && channel.can_send() {
            let mut length = 0;
            while length < MESSAGE_BYTES
                && let Some(slot) = self.waiting.take()
            {
                let kind = slot % KINDS.len();
                let index = slot / KINDS.len();
                message[length..][..8]
                    .copy_from_slice(&(kind as u64 | (index as u64) << 32).to_le_bytes());
                message[length + 8..][..8].copy_from_slice(&self.numbers[slot].to_le_bytes());
                length += NOTICE_BYTES;
            }
            channel.send(&[&message[..length]])?;
        }
        Ok(())
    }

    /// Discards the waiting grants, since a sender that has finished no longer reads them.
    pub fn drop_grants(&mut self) {
        for _ in 0..self.waiting.len() {
            let slot = self
                .waiting
                .take()
                .expect("the loop takes only as many as were waiting");
            if KINDS[slot % KINDS.len()] != NoticeKind::Grant {
                self.waiting.add(slot);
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
        assert!(read(&grant, 2).is_err());
        assert!(read(&grant[..15], 3).is_err());
        assert!(read(&[9; 16], 3).is_err());
    }
}
