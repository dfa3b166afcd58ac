//! Messages over one RC connection, never sent without a receive waiting. The control connection
//! and each thread's credit connection are links.
//!
//! Every message starts with the number that its sender has consumed, as 32 bits, little-endian. A
//! message with nothing else is an acknowledgement.

use std::sync::Arc;

use super::Fault;
use crate::error::{Error, Result};
use crate::rdma::{
    Access, Addressing, CompChannel, Completions, Cq, CqFormat, CqSettings, MemoryRegion, Pd, Qp,
    QpOwner, QpSettings, RecvWrChain, SendKind, SendWrChain,
};

const SLOTS: u32 = 16;
/// Ordinary messages leave room for urgent ones, and both for acknowledgements, which so are never stuck.
const WINDOW: u32 = 8;
const URGENT: u32 = 5;
const HEADER: usize = 4;
const IS_SEND: u64 = 1 << 32;

pub struct ChannelSettings<'a> {
    /// For errors, such as "the control connection".
    pub name: &'static str,
    pub message_bytes: usize,
    /// On iWARP the end that accepted must not be the first to send.
    pub dialled: bool,
    pub channel: Option<&'a Arc<CompChannel>>,
    pub label: usize,
}

pub struct MessageChannel {
    name: &'static str,
    cq: Cq,
    found: Completions,
    sends: SendWrChain,
    receives: RecvWrChain,
    qp: Arc<Qp>,
    buffer: Arc<MemoryRegion>,
    incoming: Vec<u8>,
    slot_bytes: usize,
    may_speak: bool,
    sent: u32,
    sends_completed: u32,
    consumed_by_peer: u32,
    consumed: u32,
    consumed_reported: u32,
}

impl MessageChannel {
    pub const HEADER_BYTES: usize = HEADER;

    pub const fn locked_bytes(message_bytes: usize) -> u64 {
        (2 * SLOTS as usize * (HEADER + message_bytes)) as u64
    }

    /// Creates the QP with its receives posted, ready to be connected.
    pub fn new(owner: QpOwner, pd: &Arc<Pd>, settings: &ChannelSettings) -> Result<Self> {
        let ChannelSettings {
            name,
            message_bytes,
            channel,
            label,
            ..
        } = *settings;
        let cq = Cq::new(
            pd.device(),
            &CqSettings {
                size: 2 * SLOTS,
                channel,
                label,
                ..CqSettings::small(CqFormat::PLAIN)
            },
        )?;
        let buffer = MemoryRegion::new(pd, Self::locked_bytes(message_bytes), Access::Nothing)?;
        let queues = QpSettings {
            send_cq: &cq,
            receive_cq: &cq,
            sends: SLOTS,
            receives: SLOTS,
            inline: 0,
            srq: None,
        };
        let (qp, slot_bytes) = (Qp::new(owner, pd, &queues)?, HEADER + message_bytes);
        let mut link = Self {
            name,
            cq,
            found: Completions::with_room(2 * SLOTS as usize),
            sends: SendWrChain::new(
                &qp,
                &Addressing::Connected,
                SendKind::SEND,
                1,
                &buffer,
                0,
                0,
            )?,
            receives: RecvWrChain::for_qp(&qp, &buffer, 0, slot_bytes as u32),
            qp,
            buffer,
            incoming: vec![1; slot_bytes],
            slot_bytes,
            may_speak: settings.dialled,
            sent: 0,
            sends_completed: 0,
            consumed_by_peer: 0,
            consumed: 0,
            consumed_reported: 0,
        };
        (0..SLOTS.into())
            .try_for_each(|slot| post_receive(&mut link.receives, slot, slot_bytes))?;
        Ok(link)
    }

    pub fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    pub fn cq(&mut self) -> &mut Cq {
        &mut self.cq
    }

    fn has_room(&self, window: u32) -> bool {
        self.may_speak
            && self.sent.wrapping_sub(self.consumed_by_peer) < window
            && self.sent.wrapping_sub(self.sends_completed) < SLOTS
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.has_room(WINDOW)
    }

    /// Sends even when the window is full, for the rare message that cannot wait: an echo or a failure.
    pub fn send_urgently(&mut self, parts: &[&[u8]]) -> Result<()> {
        if self.has_room(WINDOW + URGENT) {
            self.send(parts)
        } else {
            Err(Error::failed(format!("{} is blocked", self.name)))
        }
    }

    /// Sends the parts as one message. Only when [`MessageChannel::can_send`].
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<()> {
        let start = (SLOTS + self.sent % SLOTS) as usize * self.slot_bytes;
        self.buffer.write(start, &self.consumed.to_le_bytes());
        let mut length = HEADER;
        for part in parts {
            assert!(
                length + part.len() <= self.slot_bytes,
                "a message fits its slot"
            );
            self.buffer.write(start + length, part);
            length += part.len();
        }
        self.sends.set_payload(0, start, length as u32);
        self.sends
            .post(IS_SEND, 1, || ())
            .map_err(|error| error.within(self.name))?;
        (self.sent, self.consumed_reported) = (self.sent.wrapping_add(1), self.consumed);
        Ok(())
    }

    /// Hands over each message that has arrived, and says whether anything completed.
    #[inline]
    pub fn poll(&mut self, receive: impl FnMut(&[u8]) -> Result<()>) -> Result<bool, Fault> {
        if self.cq.poll(&mut self.found)? == 0 {
            return Ok(false);
        }
        self.consume(receive).map(|()| true)
    }

    fn consume(&mut self, mut receive: impl FnMut(&[u8]) -> Result<()>) -> Result<(), Fault> {
        for completion in self.found.entries() {
            if !completion.succeeded() {
                // A link fails along with the data connections, which can say more.
                let fault = Fault::of_completion(completion, self.name);
                return Err(Fault {
                    certainty: fault.certainty.min(super::Certainty::Symptom),
                    ..fault
                });
            }
            if completion.id() == IS_SEND {
                self.sends_completed = self.sends_completed.wrapping_add(1);
                continue;
            }
            let message = &mut self.incoming[..self.slot_bytes.min(completion.byte_len() as usize)];
            self.buffer
                .read(completion.id() as usize * self.slot_bytes, message);
            post_receive(&mut self.receives, completion.id(), self.slot_bytes)?;
            let Some((header, body)) = message.split_first_chunk() else {
                return Err(Error::failed(format!(
                    "{} carried a message without a header",
                    self.name
                ))
                .into());
            };
            (self.consumed_by_peer, self.consumed) =
                (u32::from_le_bytes(*header), self.consumed.wrapping_add(1));
            self.may_speak = true;
            if !body.is_empty() {
                receive(body)?;
            }
        }
        if self.consumed.wrapping_sub(self.consumed_reported) >= WINDOW / 2 && self.has_room(SLOTS)
        {
            self.send(&[])?;
        }
        Ok(())
    }
}

fn post_receive(receives: &mut RecvWrChain, slot: u64, slot_bytes: usize) -> Result<()> {
    receives.post(1, || (slot, Some(slot as usize * slot_bytes)))
}
