//! The receiver's side of tag matching: list operations, and the count of unexpected messages.

use std::ffi::c_int;

use super::post::{post_list, sg_list};
use super::srq::Srq;
use crate::clock;
use crate::errno::{Result, require};
use crate::shared::cqe::*;
use crate::shared::tags::Tags;
use crate::sys::*;

/// How many unexpected messages software may fall behind before CQEs carry `IBV_WC_TM_SYNC_REQ`. mlx5 allows far more,
/// but then no short test would see the flag.
const MAX_LAG: u32 = 16;

pub struct TagList {
    free_slots: Vec<u32>,
    newest_tag: u32,
    max_ops: u32,
    /// List operations whose slots have not been freed, and how many of those no CQE accounts for yet.
    unpolled_ops: u32,
    unsignalled_ops: u32,
    /// Unexpected messages: how many have been polled, and how many software says that it has seen.
    polled: u32,
    reported: u32,
}

impl TagList {
    pub fn new(cap: ibv_tm_cap) -> Self {
        let free_slots = (0..cap.max_num_tags).rev().collect();
        let max_ops = cap.max_ops;
        Self {
            free_slots,
            newest_tag: 0,
            max_ops,
            unpolled_ops: 0,
            unsignalled_ops: 0,
            polled: 0,
            reported: 0,
        }
    }

    pub fn note_polled(&mut self, completion: &mut Cqe) {
        match completion.frees {
            FREES_TAG => self.free_slots.push(completion.amount),
            FREES_LIST_OPERATIONS => self.unpolled_ops -= completion.amount,
            FREES_SRQ_RECEIVE if completion.opcode == IBV_WC_TM_RECV => {
                self.polled = self.polled.wrapping_add(1);
                if self.polled.wrapping_sub(self.reported) > MAX_LAG {
                    completion.flags |= IBV_WC_TM_SYNC_REQ;
                }
            }
            _ => {}
        }
    }

    /// Applies a list operation, and returns its CQE if it is signalled or failed.
    fn apply(&mut self, tags: &Tags, op: &mut ibv_ops_wr) -> Result<Option<Cqe>> {
        require(self.unpolled_ops < self.max_ops, libc::ENOMEM)?;
        let (opcode, status) = match op.opcode {
            IBV_WR_TAG_ADD => {
                let add = op.tm.add;
                let sge = sg_list(add.sg_list, add.num_sge, 1)?
                    .first()
                    .copied()
                    .unwrap_or_default();
                op.tm.handle = self.free_slots.pop().ok_or(libc::ENOMEM)?;
                self.newest_tag = self.newest_tag.wrapping_add(1);
                tags.add(
                    op.tm.handle,
                    self.newest_tag,
                    add.tag,
                    add.mask,
                    add.recv_wr_id,
                    &sge,
                );
                (IBV_WC_TM_ADD, IBV_WC_SUCCESS)
            }
            IBV_WR_TAG_DEL if tags.delete(op.tm.handle) => {
                self.free_slots.push(op.tm.handle);
                (IBV_WC_TM_DEL, IBV_WC_SUCCESS)
            }
            IBV_WR_TAG_DEL => (IBV_WC_TM_DEL, IBV_WC_TM_ERR),
            IBV_WR_TAG_SYNC => (IBV_WC_TM_SYNC, IBV_WC_SUCCESS),
            _ => return Err(libc::EINVAL),
        };
        if op.flags as u32 & IBV_OPS_TM_SYNC != 0 {
            self.reported = op.tm.unexpected_cnt;
        }
        let flags = if tags.synchronise(self.newest_tag, self.reported) {
            0
        } else {
            IBV_WC_TM_SYNC_REQ
        };
        self.unpolled_ops += 1;
        self.unsignalled_ops += 1;
        if op.flags as u32 & IBV_OPS_SIGNALED == 0 && status == IBV_WC_SUCCESS {
            return Ok(None);
        }
        let now = clock::now();
        Ok(Some(Cqe {
            due: now,
            posted: now,
            wr_id: op.wr_id,
            opcode,
            status,
            flags,
            frees: FREES_LIST_OPERATIONS,
            amount: std::mem::take(&mut self.unsignalled_ops),
            ..Cqe::default()
        }))
    }
}

pub extern "C" fn post_srq_ops(
    srq: Srq,
    first: *mut ibv_ops_wr,
    bad: *mut *const ibv_ops_wr,
) -> c_int {
    post_list(first, bad, |nic, op| {
        let (Some(tags), Some(list), Some(cq)) = (srq.mapped.tags(), &srq.tag_list, srq.cq) else {
            return Err(libc::EINVAL);
        };
        // SAFETY: the list is the program's, and it expects the handle to be written.
        let op = unsafe { &mut *op.cast_mut() };
        let completion = list.borrow_mut().apply(&tags, op)?;
        if let Some(completion) = completion {
            cq.add(
                nic,
                Cqe {
                    queue: srq.raw.handle,
                    ..completion
                },
            );
        }
        Ok(op.next)
    })
}
