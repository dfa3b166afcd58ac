//! Taking in the completions of sends.

use super::{ANNOUNCEMENTS, Sender};
use crate::engine::Fault;
use crate::engine::fault::phantom;
use crate::engine::loop_clock::LoopClock;
use crate::engine::message::{CompletionSpans, MessageId};
use crate::engine::sender::SendConnection;
use crate::error::Result;
use crate::rdma::Completions;

impl Sender {
    /// Records a poll of a send CQ.
    #[inline(always)]
    pub fn reap(
        &mut self,
        found: &mut Completions,
        meter: &mut LoopClock,
        fault: &mut Option<Fault>,
    ) -> Result<()> {
        let warmup = self.numbering.warmup;
        if self.warming_up > 0 {
            self.reap_warmup(found, fault)?;
        }
        found.check_for_one_run(None);
        let poll = meter.last_poll(found);
        for run in CompletionSpans::of(found) {
            let seq = run.first.number.wrapping_sub(warmup);
            if !run.succeeded {
                self.offer_failure(found, run.place, fault);
                if run.first.number < ANNOUNCEMENTS {
                    self.connection(run.first)?
                        .journal
                        .failed(seq, poll, run.place);
                }
                continue;
            }
            let connection = self.complete(
                MessageId {
                    number: run.first.number + run.count as u64 - 1,
                    ..run.first
                },
                fault,
            )?;
            connection.tally.last_polled = Some(poll.at);
            connection
                .journal
                .completed(seq, poll, run.place, run.count);
        }
        Ok(())
    }

    /// Takes out the warm-up's completions, which are recorded nowhere.
    #[cold]
    fn reap_warmup(&mut self, found: &mut Completions, fault: &mut Option<Fault>) -> Result<()> {
        let warmup = self.numbering.warmup;
        for (place, completion) in found.entries().iter().enumerate() {
            match MessageId::unpack(completion.id()) {
                id if id.number >= warmup => {}
                id if completion.succeeded() => drop(self.complete(id, fault)?),
                _ => self.offer_failure(found, place, fault),
            }
        }
        found.retain(|completion, _| MessageId::unpack(completion.id()).number >= warmup);
        Ok(())
    }

    #[cold]
    fn offer_failure(&self, found: &Completions, place: usize, fault: &mut Option<Fault>) {
        let completion = &found.entries()[place];
        let what = match MessageId::unpack(completion.id()) {
            id if id.number < ANNOUNCEMENTS => format!("sending on {}", self.numbering.message(id)),
            id => format!(
                "announcing a write on connection {}",
                self.numbering.connection(id.index)
            ),
        };
        Fault::of_completion(completion, what).offer_to(fault);
    }

    #[inline(always)]
    fn connection(&mut self, id: MessageId) -> Result<&mut SendConnection> {
        let is_outstanding = |connection: &&mut SendConnection| {
            (connection.completed..connection.posted).contains(&id.number)
        };
        self.connections
            .get_mut(id.index)
            .filter(is_outstanding)
            .ok_or_else(phantom)
    }

    /// This message is done, and so are the unsignalled ones before it.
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
            Fault::from(error).offer_to(fault);
        }
        Ok(&mut self.connections[id.index])
    }
}
