//! Handling the CQEs of send WRs.

use super::{FIRST_ANNOUNCEMENT, SendConnection, Sender};
use crate::engine::Fault;
use crate::engine::fault::unexpected_cqe;
use crate::engine::loop_clock::LoopClock;
use crate::engine::message::{CompletionSpans, MessageId};
use crate::error::Result;
use crate::rdma::Completions;

impl Sender {
    /// Records the CQEs from one poll of a send CQ.
    #[inline(always)]
    pub fn reap(
        &mut self,
        cqes: &mut Completions,
        loop_clock: &mut LoopClock,
        fault: &mut Option<Fault>,
    ) -> Result<()> {
        let warmup = self.numbering.warmup;
        if self.warming_up > 0 {
            self.reap_warmup(cqes, fault)?;
        }
        cqes.check_consecutive(None);
        let poll = loop_clock.last_poll(cqes);
        for span in CompletionSpans::of(cqes) {
            let seq = span.first.number.wrapping_sub(warmup);
            if !span.succeeded {
                self.offer_failure(cqes, span.place, fault);
                if span.first.number < FIRST_ANNOUNCEMENT {
                    self.connection(span.first)?
                        .journal
                        .failed(seq, poll, span.place);
                }
                continue;
            }
            let last = MessageId {
                number: span.first.number + span.count as u64 - 1,
                ..span.first
            };
            let connection = self.complete(last, fault)?;
            connection.counts.last_polled = Some(poll.at);
            connection
                .journal
                .completed(seq, poll, span.place, span.count);
        }
        Ok(())
    }

    /// Handles the warm-up's CQEs and removes them from `cqes`, since they are not recorded.
    #[cold]
    fn reap_warmup(&mut self, cqes: &mut Completions, fault: &mut Option<Fault>) -> Result<()> {
        let warmup = self.numbering.warmup;
        for (cqe_index, completion) in cqes.entries().iter().enumerate() {
            let id = MessageId::unpack(completion.id());
            if id.number >= warmup {
                continue;
            }
            if completion.succeeded() {
                self.complete(id, fault)?;
            } else {
                self.offer_failure(cqes, cqe_index, fault);
            }
        }
        cqes.retain(|completion, _| MessageId::unpack(completion.id()).number >= warmup);
        Ok(())
    }

    #[cold]
    fn offer_failure(&self, cqes: &Completions, cqe_index: usize, fault: &mut Option<Fault>) {
        let completion = &cqes.entries()[cqe_index];
        let id = MessageId::unpack(completion.id());
        let what = if id.number < FIRST_ANNOUNCEMENT {
            format!("sending on {}", self.numbering.message(id))
        } else {
            let connection = self.numbering.connection(id.index);
            format!("announcing a write on connection {connection}")
        };
        Fault::of_completion(completion, what).keep_if_more_certain(fault);
    }

    /// The message's connection. Fails if the message is not outstanding.
    #[inline(always)]
    fn connection(&mut self, id: MessageId) -> Result<&mut SendConnection> {
        let is_outstanding = |connection: &&mut SendConnection| {
            (connection.completed..connection.posted).contains(&id.number)
        };
        self.connections
            .get_mut(id.index)
            .filter(is_outstanding)
            .ok_or_else(unexpected_cqe)
    }

    /// Marks message `id` as complete, along with the unsignalled messages before it.
    #[inline(always)]
    fn complete(
        &mut self,
        id: MessageId,
        fault: &mut Option<Fault>,
    ) -> Result<&mut SendConnection> {
        let before = std::mem::replace(&mut self.connection(id)?.completed, id.number + 1);
        self.outstanding -= id.number + 1 - before;
        self.completed += id.number + 1 - before;
        self.ready.add(id.index);
        if self.checks_results
            && let Err(error) = (before..=id.number)
                .try_for_each(|number| self.wr_builder.check_result(MessageId { number, ..id }))
        {
            Fault::from(error).keep_if_more_certain(fault);
        }
        Ok(&mut self.connections[id.index])
    }
}
