//! A flow-controlled message channel over one RC QP: it sends only when the other end has a receive
//! WR posted. The control connection and each thread's credit connection use one.
//!
//! Every message starts with a count of the messages that its sender has consumed (32 bits,
//! little-endian). A message with only this header is a standalone acknowledgement.

use std::sync::Arc;

use super::{Certainty, Fault};
use crate::error::{Error, Result};
use crate::rdma::{
    Access, Addressing, CompChannel, Completions, Cq, CqFormat, CqSettings, MemoryRegion, Pd, Qp,
    QpOwner, QpSettings, RecvWrChain, SendKind, SendWrChain,
};

/// The depth of the send queue and of the receive queue. The MR holds one buffer for each WR, those
/// of the receives first.
const SLOTS: u32 = 16;
/// The limit on unacknowledged messages for an ordinary send. Urgent messages may use
/// `URGENT_SLOTS` more slots. The rest are kept for acknowledgements, so that those are never
/// blocked.
const WINDOW: u32 = 8;
const URGENT_SLOTS: u32 = 5;
const HEADER: usize = 4;
/// Clock probes and credits are sent inline. A DMA read of the payload would widen each probe's bound by a PCIe round trip
/// in both directions.
const INLINE_BYTES: u32 = 64;
/// For a device that refuses that. It still holds a probe, or one credit notice.
const MIN_INLINE_BYTES: u32 = 32;
/// The `wr_id` of every send. A receive's `wr_id` is its slot.
const SEND_WR_ID: u64 = 1 << 32;

pub struct ChannelSettings<'a> {
    /// The channel's name in error messages, such as "the control connection".
    pub name: &'static str,
    pub message_bytes: usize,
    /// Whether this end initiated the connection. On iWARP the end that accepted must not send
    /// first.
    pub dialled: bool,
    pub channel: Option<&'a Arc<CompChannel>>,
    /// Identifies the channel's CQ in the events of the completion channel.
    pub label: usize,
}

pub struct MessageChannel {
    name: &'static str,
    cq: Cq,
    cqes: Completions,
    sends: SendWrChain,
    receives: RecvWrChain,
    qp: Arc<Qp>,
    mr: Arc<MemoryRegion>,
    incoming: Vec<u8>,
    slot_bytes: usize,
    /// False at the end that accepted, until the first message has arrived.
    may_send: bool,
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
        let mr = MemoryRegion::new(pd, Self::locked_bytes(message_bytes), Access::LocalOnly)?;
        let create_qp = |inline| {
            let qp_settings = QpSettings {
                send_cq: &cq,
                receive_cq: &cq,
                sends: SLOTS,
                receives: SLOTS,
                inline,
                srq: None,
            };
            Qp::new(owner.clone(), pd, &qp_settings)
        };
        let qp = create_qp(pd.device().preferred_inline().unwrap_or(INLINE_BYTES))
            .or_else(|_| create_qp(MIN_INLINE_BYTES))
            .or_else(|_| create_qp(0))?;
        let slot_bytes = HEADER + message_bytes;
        let mut message_channel = Self {
            name,
            cq,
            cqes: Completions::with_capacity(2 * SLOTS as usize),
            sends: SendWrChain::new(&qp, &Addressing::Connected, SendKind::SEND, 1, &mr, 0, 0)?,
            receives: RecvWrChain::for_qp(&qp, &mr, 0, slot_bytes as u32),
            qp,
            mr,
            incoming: vec![1; slot_bytes],
            slot_bytes,
            may_send: settings.dialled,
            sent: 0,
            sends_completed: 0,
            consumed_by_peer: 0,
            consumed: 0,
            consumed_reported: 0,
        };
        for slot in 0..SLOTS.into() {
            post_receive(&mut message_channel.receives, slot, slot_bytes)?;
        }
        Ok(message_channel)
    }

    pub fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    pub fn cq(&mut self) -> &mut Cq {
        &mut self.cq
    }

    fn has_room(&self, window: u32) -> bool {
        self.may_send
            && self.sent.wrapping_sub(self.consumed_by_peer) < window
            && self.sent.wrapping_sub(self.sends_completed) < SLOTS
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.has_room(WINDOW)
    }

    /// Sends even when the ordinary window is full. It is for the rare messages that cannot wait:
    /// an echo or a failure.
    pub fn send_urgently(&mut self, parts: &[&[u8]]) -> Result<()> {
        if self.has_room(WINDOW + URGENT_SLOTS) {
            self.send(parts)
        } else {
            Err(Error::failed(format!("{} is blocked", self.name)))
        }
    }

    /// Sends the parts as one message. The caller must first check [`MessageChannel::can_send`].
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<()> {
        let start = (SLOTS + self.sent % SLOTS) as usize * self.slot_bytes;
        self.mr.write(start, &self.consumed.to_le_bytes());
        let mut length = HEADER;
        for part in parts {
            assert!(
                length + part.len() <= self.slot_bytes,
                "a message fits its slot"
            );
            self.mr.write(start + length, part);
            length += part.len();
        }
        self.sends.set_payload(0, start, length as u32);
        self.sends
            .post(SEND_WR_ID, 1)
            .map_err(|error| error.within(self.name))?;
        self.sent = self.sent.wrapping_add(1);
        self.consumed_reported = self.consumed;
        Ok(())
    }

    /// Passes each message that has arrived to `receive`, and returns whether there was any CQE.
    #[inline]
    pub fn poll(&mut self, receive: impl FnMut(&[u8]) -> Result<()>) -> Result<bool, Fault> {
        if self.cq.poll(&mut self.cqes)? == 0 {
            return Ok(false);
        }
        self.consume(receive)?;
        Ok(true)
    }

    fn consume(&mut self, mut receive: impl FnMut(&[u8]) -> Result<()>) -> Result<(), Fault> {
        for completion in self.cqes.entries() {
            if !completion.succeeded() {
                // This QP fails together with the data QPs, whose CQEs explain more, so its error
                // ranks as a symptom at most.
                let fault = Fault::of_completion(completion, self.name);
                return Err(Fault {
                    certainty: fault.certainty.min(Certainty::Symptom),
                    ..fault
                });
            }
            if completion.id() == SEND_WR_ID {
                self.sends_completed = self.sends_completed.wrapping_add(1);
                continue;
            }
            let message = &mut self.incoming[..self.slot_bytes.min(completion.byte_len() as usize)];
            self.mr
                .read(completion.id() as usize * self.slot_bytes, message);
            post_receive(&mut self.receives, completion.id(), self.slot_bytes)?;
            let Some((header, body)) = message.split_first_chunk() else {
                return Err(Error::failed(format!(
                    "{} carried a message without a header",
                    self.name
                ))
                .into());
            };
            self.consumed_by_peer = u32::from_le_bytes(*header);
            self.consumed = self.consumed.wrapping_add(1);
            self.may_send = true;
            if !body.is_empty() {
                receive(body)?;
            }
        }
        let unacknowledged = self.consumed.wrapping_sub(self.consumed_reported);
        if unacknowledged >= WINDOW / 2 && self.has_room(SLOTS) {
            self.send(&[])?;
        }
        Ok(())
    }
}

fn post_receive(receives: &mut RecvWrChain, slot: u64, slot_bytes: usize) -> Result<()> {
    receives.post(1, || (slot, Some(slot as usize * slot_bytes)))
}
