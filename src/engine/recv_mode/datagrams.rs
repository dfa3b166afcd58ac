//! UD: a message's number travels in its immediate data, since any may be lost, repeated or late.

use super::{NumberedQueue, RecvMode, RecvState, RecvValidator};
use crate::engine::message::MessageId;
use crate::engine::receiver::RecvConnection;
use crate::error::{Error, Result};
use crate::plan::{GRH_BYTES, Plan};
use crate::rdma::{Completion, CqeExtras};

/// How far behind the highest a datagram can be and still be told from a repeat.
const WINDOW: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Arrival {
    InOrder,
    /// The number is how far it is behind the highest so far.
    Late(u64),
    Repeat(u64),
    Stale,
}

/// Which of the latest numbers have been seen.
struct SeenWindow {
    next: u64,
    seen: Box<[u64]>,
}

impl SeenWindow {
    fn new(messages: u64) -> Self {
        Self {
            next: 0,
            seen: vec![u64::MAX; messages.clamp(1, WINDOW).div_ceil(64) as usize].into(),
        }
    }

    /// The number whose low 32 bits these are.
    fn widen(&self, low_bits: u32) -> Option<u64> {
        self.next
            .checked_add_signed((low_bits.wrapping_sub(self.next as u32) as i32).into())
    }

    /// Returns whether the number had been seen before.
    fn set(&mut self, number: u64, seen: bool) -> bool {
        let word = &mut self.seen[(number / 64) as usize % self.seen.len()];
        let bit = 1 << (number % 64);
        let before = *word & bit != 0;
        *word = if seen { *word | bit } else { *word & !bit };
        before
    }

    fn mark_seen(&mut self, number: u64) -> Arrival {
        if number >= self.next {
            for missing in self.next.max(number.saturating_sub(WINDOW))..number {
                self.set(missing, false);
            }
            self.set(number, true);
            self.next = number + 1;
            return Arrival::InOrder;
        }
        match self.next - 1 - number {
            WINDOW.. => Arrival::Stale,
            behind if self.set(number, true) => Arrival::Repeat(behind),
            behind => Arrival::Late(behind),
        }
    }
}

struct UdConnection {
    queue: NumberedQueue,
    /// The number of receive WRs that have completed.
    used: u64,
    window: SeenWindow,
}

pub struct Datagrams {
    connections: Vec<UdConnection>,
    validator: RecvValidator,
    rx_depth: u64,
    total: u64,
    stale: u64,
}

impl Datagrams {
    pub fn new(plan: &Plan, queues: Vec<NumberedQueue>, validator: RecvValidator) -> Self {
        let total = plan
            .count
            .map_or(MessageId::NUMBER_MASK, |count| plan.warmup + count);
        let connections = queues.into_iter().map(|queue| UdConnection {
            queue,
            used: 0,
            window: SeenWindow::new(total),
        });
        Self {
            connections: connections.collect(),
            validator,
            rx_depth: plan.rx_depth.into(),
            total,
            stale: 0,
        }
    }
}

impl RecvMode for Datagrams {
    #[inline]
    fn identify(
        &mut self,
        completion: &Completion,
        _: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId> {
        let receive = state.own_id(completion)?;
        let index = receive.index;
        let numbering = self.validator.numbering;
        let connection = &mut self.connections[index];
        connection.used = receive.number + 1;
        state.to_refill.add(index);
        let number = completion
            .immediate()
            .and_then(|low_bits| connection.window.widen(low_bits));
        let Some(number) = number.filter(|&number| number < self.total) else {
            let stray = format!(
                "connection {} received a datagram that does not belong to this run",
                numbering.connection(index)
            );
            state.fail(
                Error::failed(stray).help("another program may be sending to its QP: run again"),
            );
            return None;
        };
        let arrival = connection.window.mark_seen(number);
        let RecvConnection {
            counts, missing, ..
        } = &mut state.connections[index];
        match arrival {
            Arrival::InOrder => missing.count_arrival(0),
            Arrival::Late(behind) => missing.count_arrival(behind),
            Arrival::Repeat(_) | Arrival::Stale => {}
        }
        match arrival {
            Arrival::Stale => {
                self.stale += 1;
                return None;
            }
            Arrival::Late(behind) | Arrival::Repeat(behind) if number >= numbering.warmup => {
                if arrival == Arrival::Late(behind) {
                    counts.reordered += 1;
                } else {
                    counts.duplicates += 1;
                }
                counts.furthest_behind = counts.furthest_behind.max(behind);
            }
            _ => {}
        }
        let id = MessageId { index, number };
        self.validator
            .validate(&completion.of_datagram(), id, receive, GRH_BYTES, state);
        Some(id)
    }

    fn refill(&mut self, index: usize, _: u64) -> Result<()> {
        let connection = &mut self.connections[index];
        connection
            .queue
            .fill(index, connection.used + self.rx_depth)
    }

    fn stale(&self) -> u64 {
        self.stale
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_and_repeated_datagrams_are_told_apart() {
        let mut window = SeenWindow::new(u64::MAX);
        let arrivals = [0, 3, 1, 1, 3, 65_538, 3, 2, 4].map(|number| window.mark_seen(number));
        use Arrival::{InOrder, Late, Repeat, Stale};
        assert_eq!(
            arrivals,
            [
                InOrder,
                InOrder,
                Late(2),
                Repeat(2),
                Repeat(0),
                InOrder,
                Repeat(65_535),
                Stale,
                Late(65_534)
            ]
        );
    }

    #[test]
    fn numbers_continue_past_32_bits() {
        let mut window = SeenWindow::new(u64::MAX);
        assert_eq!(window.widen(u32::MAX), None);
        window.mark_seen((1 << 32) - 1);
        assert_eq!(
            (window.widen(2), window.widen(u32::MAX - 4)),
            (Some((1 << 32) + 2), Some((1 << 32) - 5))
        );
    }
}
