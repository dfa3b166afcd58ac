//! CQs: creating and destroying them, adding CQEs, and raising events when those are due.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use super::channel::CompChannel;
use super::domain::Pd;
use super::extended;
use crate::c_struct::CStruct;
use crate::clock::{self, NEVER};
use crate::errno::{Result, or_code, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::profile::{COMP_VECTORS, MAX_CQE};
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::cq::MappedCq;
use crate::shared::cqe::{Cqe, FREES_RECEIVE};
use crate::sys::*;
use crate::wire::queue;

pub type Cq = Handle<CompletionQueue>;

#[repr(C)]
pub struct CompletionQueue {
    pub raw: CStruct<ibv_cq_ex>,
    /// The CQE that an extended CQ's `read_*` functions return.
    pub current: RefCell<Cqe>,
    pub mapped: MappedCq,
    /// The shared doorbell's value at the last [`Cq::collect`].
    doorbell_seen: AtomicU32,
    /// Whether one of the CQ's QPs has WRs to retry or flush.
    pub needs_retry: AtomicBool,
    /// When the first of `completions` is due.
    pub next_due: AtomicU64,
    /// CQEs in order of due time. The first `ready` are due, and any event for them has been raised.
    pub completions: RefCell<VecDeque<Cqe>>,
    pub ready: Cell<usize>,
    /// The thread that is between `start_poll` and `end_poll`, or 0.
    pub batch_owner: AtomicUsize,
    /// The fields requested, if the CQ is extended.
    pub wc_flags: Option<u32>,
    pub flags: u32,
    channel: Option<CompChannel>,
    parent_domain: Option<Pd>,
    armed: Cell<bool>,
    pub unacknowledged: Cell<u32>,
    pub users: Cell<u32>,
}

fn parent_domain(attr: &ibv_cq_init_attr_ex) -> Result<Option<Pd>> {
    if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD == 0 {
        return Ok(None);
    }
    // SAFETY: the mask says that the field is set, and the program made the domain.
    let domain = unsafe { Pd::from_c(attr.parent_domain) };
    require(
        domain.is_some_and(|domain| domain.parent_of.is_some()),
        libc::EINVAL,
    )?;
    Ok(domain)
}

fn create(
    nic: &mut Nic,
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
    wc_flags: Option<u32>,
) -> Result<Cq> {
    require(
        (1..=MAX_CQE).contains(&attr.cqe) && attr.comp_vector < COMP_VECTORS,
        libc::EINVAL,
    )?;
    // SAFETY: the channel is null or came from `ibv_create_comp_channel`.
    let channel = unsafe { CompChannel::from_c(attr.channel) };
    let parent_domain = parent_domain(attr)?;
    let mut raw = ibv_cq_ex {
        context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        cqe: attr.cqe as c_int,
        ..Default::default()
    };
    if wc_flags.is_some() {
        extended::install(&mut raw);
    }
    let cq = Cq::new(CompletionQueue {
        raw: CStruct::new(raw),
        current: RefCell::new(Cqe::default()),
        mapped: MappedCq::create(&nic.host, attr.cqe)?,
        doorbell_seen: AtomicU32::new(0),
        needs_retry: AtomicBool::new(false),
        next_due: AtomicU64::new(NEVER),
        completions: RefCell::new(VecDeque::new()),
        ready: Cell::new(0),
        batch_owner: AtomicUsize::new(0),
        wc_flags,
        flags: if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 {
            0
        } else {
            attr.flags
        },
        channel,
        parent_domain,
        armed: Cell::new(false),
        unacknowledged: Cell::new(0),
        users: Cell::new(0),
    });

    if let Some(channel) = channel {
        channel.raw.set_refcnt(channel.raw.refcnt() + 1);
    }
    if let Some(domain) = parent_domain {
        domain.users.update(|n| n + 1);
    }
    nic.cqs.insert(cq.mapped.header.offset, cq);
    nic.live_objects.add("CQ");
    Ok(cq)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> Option<Cq> {
    let attr = ibv_cq_init_attr_ex {
        cqe,
        cq_context,
        channel,
        comp_vector,
        ..Default::default()
    };
    or_null(nic::set_up("ibv_create_cq", |nic| {
        create(nic, context, &attr, None)
    }))
}

pub extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
) -> Option<Cq> {
    let profile = &SETTINGS.profile;
    or_null(nic::set_up("ibv_create_cq_ex", |nic| {
        require(
            attr.wc_flags & !u64::from(profile.wc_flags.unwrap_or(0)) == 0,
            libc::EOPNOTSUPP,
        )?;
        let wc_flags = attr.wc_flags as u32;
        let stamped = wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0;
        require(
            !stamped || wc_flags & profile.excluded_by_timestamp == 0,
            libc::EOPNOTSUPP,
        )?;
        require(
            attr.comp_mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) == 0,
            libc::EINVAL,
        )?;
        require(
            attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0
                || attr.flags & !profile.cq_flags == 0,
            libc::EOPNOTSUPP,
        )?;
        create(nic, context, attr, Some(wc_flags))
    }))
}

/// # Safety
/// `cq` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: Cq) -> c_int {
    if nic::with(|_| cq.users.get()) > 0 {
        return or_code(Err(libc::EBUSY));
    }
    if cq.batch_owner.load(Relaxed) != 0 {
        report::abort(
            "ibv_destroy_cq inside a poll batch: start_poll was not paired with end_poll",
        );
    }
    nic::await_acknowledgements("ibv_destroy_cq", || cq.unacknowledged.get());
    nic::with(|nic| {
        if let Some(channel) = cq.channel {
            channel.events.withdraw(|source| *source == cq);
            channel.raw.set_refcnt(channel.raw.refcnt() - 1);
        }
        // A ring's memory is freed by the CQ that has mapped it, so map any new rings first.
        cq.mapped.update_rings(&nic.host);
        if let Some(domain) = cq.parent_domain {
            domain.users.update(|n| n - 1);
        }
        nic.cqs.remove(&cq.mapped.header.offset);
        nic.live_objects.remove("CQ");
        if let Some(truth) = &mut nic.truth {
            truth.flush();
        }
        // SAFETY: no queue uses it, and the caller does not use it again.
        unsafe { cq.free() };
    });
    0
}

pub extern "C" fn req_notify_cq(cq: Cq, _solicited_only: c_int) -> c_int {
    if cq.channel.is_some() {
        nic::with(|nic| {
            // Update before arming, because CQEs that are already due must raise no event.
            cq.update_ready(nic);
            cq.armed.set(true);
            cq.update_ready(nic);
        });
    }
    0
}

/// Where a CQE belongs: after the `ready` ones, and after those of the rest that are due no later. The ready ones are not
/// searched, since one that arrived late follows others that were due after it.
fn place_for(completions: &VecDeque<Cqe>, ready: usize, due: u64) -> usize {
    let (front, back) = completions.as_slices();
    let ready_in_front = ready.min(front.len());
    let due_no_later = |waiting: &[Cqe]| waiting.partition_point(|other| other.due <= due);
    ready + due_no_later(&front[ready_in_front..]) + due_no_later(&back[ready - ready_in_front..])
}

impl Cq {
    pub fn has_channel(self) -> bool {
        self.channel.is_some()
    }

    /// Adds a CQE that this process generated.
    pub fn add(self, nic: &mut Nic, completion: Cqe) {
        self.insert(completion);
        if self.armed.get() {
            self.update_ready(nic);
        }
    }

    fn insert(self, completion: Cqe) {
        let mut completions = self.completions.borrow_mut();
        let place = place_for(&completions, self.ready.get(), completion.due);
        completions.insert(place, completion);
        drop(completions);
        self.update_next_due();
    }

    pub fn update_next_due(self) {
        self.next_due.store(
            self.completions
                .borrow()
                .front()
                .map_or(NEVER, |first| first.due),
            Relaxed,
        );
    }

    /// Whether senders have added anything since the last [`Self::collect`].
    #[inline]
    pub fn doorbell_changed(self) -> bool {
        self.mapped.header.doorbell.load(SeqCst) != self.doorbell_seen.load(Relaxed)
    }

    /// Moves the CQEs in the senders' rings into `completions`.
    pub fn collect(self, nic: &mut Nic) {
        self.doorbell_seen
            .store(self.mapped.header.doorbell.load(SeqCst), Relaxed);
        self.mapped.update_rings(&nic.host);
        let mut failed_qps = Vec::new();
        for ring in self.mapped.rings.borrow().iter() {
            for mut completion in ring.drain() {
                match nic.qps.get(&completion.qp_num).copied() {
                    // The receive WR that this CQE consumed has since been flushed.
                    Some(qp) if qp.flushed.get() => {}
                    Some(qp) => {
                        if completion.frees == FREES_RECEIVE {
                            qp.recvs_completed.update(|n| n.wrapping_add(1));
                        }
                        qp.last_recv_due
                            .set(qp.last_recv_due.get().max(completion.due));
                        if completion.status != IBV_WC_SUCCESS {
                            failed_qps.push(qp);
                        }
                        self.insert(completion);
                    }
                    None => super::poll::free_queue_slots(nic, &mut completion),
                }
            }
        }
        for qp in failed_qps {
            queue::fail(nic, qp);
        }
    }

    /// Marks the CQEs that are due as ready. If the CQ is armed, raises its event or sets the timer.
    pub fn update_ready(self, nic: &mut Nic) {
        if self.armed.get() {
            // Set this before reading the doorbell, so that a concurrent sender is either seen or sends `WAKE`.
            self.mapped.header.wake_requested.store(1, SeqCst);
        }
        if self.doorbell_changed() {
            self.collect(nic);
        }
        let now = clock::now();
        let before = self.ready.get();
        while self
            .completions
            .borrow()
            .get(self.ready.get())
            .is_some_and(|completion| completion.due <= now)
        {
            self.ready.update(|n| n + 1);
        }
        self.check_overrun(nic);
        if !self.armed.get() {
            return;
        }
        let Some(channel) = self.channel else {
            return;
        };
        if self.ready.get() > before {
            self.armed.set(false);
            self.mapped.header.wake_requested.store(0, SeqCst);
            channel.events.push(self);
        } else if let Some(next) = self.completions.borrow().get(self.ready.get()) {
            nic.cqs_awaiting_timer.insert(self.mapped.header.offset);
            nic.fabric.wake_at(next.due);
        }
    }

    fn check_overrun(self, nic: &mut Nic) {
        for _ in self.raw.cqe() as usize..self.ready.get() {
            if self.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN == 0 {
                report::abort(&format!(
                    "CQ overrun: {} completions in a queue of {}",
                    self.ready.get(),
                    self.raw.cqe()
                ));
            }
            self.pop(nic);
        }
    }

    /// Removes the CQEs of a QP or SRQ that is being destroyed, as providers do.
    pub fn purge(self, nic: &mut Nic, number: u32) {
        let mut index = 0;
        let mut ready = self.ready.get();
        let ready_before = ready;
        self.completions.borrow_mut().retain_mut(|completion| {
            let unwanted = completion.qp_num == number || completion.queue == number;
            if unwanted {
                super::poll::free_queue_slots(nic, completion);
                if index < ready_before {
                    ready -= 1;
                }
            }
            index += 1;
            !unwanted
        });
        self.ready.set(ready);
        self.update_next_due();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_cqes_keep_their_order_behind_ready_ones_that_were_due_later() {
        let mut completions = VecDeque::new();
        let mut ready = 0;
        for (wr_id, due) in (0..).zip([50, 60, 70, 10, 10, 90, 20]) {
            let cqe = Cqe {
                wr_id,
                due,
                ..Cqe::default()
            };
            completions.insert(place_for(&completions, ready, due), cqe);
            ready = completions.len().min(3);
        }
        let order = Vec::from_iter(completions.iter().map(|cqe| cqe.wr_id));
        assert_eq!(order, [0, 1, 2, 3, 4, 6, 5]);
    }
}
