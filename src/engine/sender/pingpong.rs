//! Ping-pong, in which each arrival allows one post.

use super::{FlowControl, Sender};
use crate::engine::loop_clock::LoopClock;
use crate::engine::message::MessageId;
use crate::error::Result;

impl Sender {
    #[inline]
    pub fn is_pingpong(&self) -> bool {
        matches!(
            self.flow_control,
            FlowControl::Requests | FlowControl::Replies
        )
    }

    /// Handles the arrival of ping-pong message `id`, by allowing its reply or the next request.
    #[inline]
    pub fn on_pingpong_message(&mut self, id: MessageId) {
        if self.flow_control == FlowControl::Replies {
            self.connections[id.index].skip_replies_below(id.number);
        }
        self.allow(
            id.index,
            id.number
                + if self.flow_control == FlowControl::Requests {
                    2
                } else {
                    1
                },
        );
    }

    pub fn can_answer_at_once(&self) -> bool {
        self.is_pingpong() && self.posts_are_bare
    }

    /// Does the work of [`Self::on_pingpong_message`] and [`Self::send`] for message `id`, which has just been polled, if its
    /// answer can be posted at once. Returns whether it could.
    ///
    /// The poll and the post are a few instructions apart, so one reading of the clock times both.
    #[inline(always)]
    pub fn answer(&mut self, id: MessageId, loop_clock: &mut LoopClock) -> Result<bool> {
        let number = id.number + u64::from(self.flow_control == FlowControl::Requests);
        let connection = &mut self.connections[id.index];
        let limit = connection.stop.min(connection.completed + self.depth);
        if (connection.posted, connection.allowed) != (number, number)
            || !(self.numbering.warmup..limit).contains(&number)
        {
            return Ok(false);
        }
        let answer = MessageId { number, ..id };
        let at = loop_clock.clock.read_ordered();
        let posting = connection.wr_chain.post_first(answer.pack());
        loop_clock.polled_at(at);
        posting.map_err(|error| error.within(self.numbering.message(answer)))?;
        connection.wr_chain.next_slot();
        let (seq, in_flight) = (
            number - self.numbering.warmup,
            number - connection.completed,
        );
        connection.journal.posted(seq, 1, in_flight, at, None);
        connection.allowed += 1;
        connection.posted += 1;
        self.outstanding += 1;
        Ok(true)
    }
}
