//! Completion queues: making them, filling them and announcing what falls due.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::channel::Channel;
use super::extended;
use crate::c_struct::CStruct;
use crate::clock::{self, NEVER};
use crate::errno::{Result, or_code, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::profile::{COMP_VECTORS, MAX_CQE};
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::completion::{Completion, FREES_RECEIVE};
use crate::shared::inbox::Inbox;
use crate::sys::*;
use crate::wire::{express, queue};

pub type Cq = Handle<CompletionQueue>;

#[repr(C)]
pub struct CompletionQueue {
    pub raw: CStruct<ibv_cq_ex>,
    /// The completion that an extended CQ's readers read.
    pub current: RefCell<Completion>,
    pub express: express::Poller,
    pub inbox: Inbox,
    /// Whether its poller goes without the NIC's lock, so that no other thread may empty its lanes.
    pub is_express: bool,
    /// Whether one of its QPs has work to try again.
    pub restless: AtomicBool,
    /// When the first of `completions` falls due.
    pub next_due: AtomicU64,
    /// In order of time. The first `ripe` have fallen due, and any event for them has been raised.
    pub completions: RefCell<VecDeque<Completion>>,
    pub ripe: Cell<usize>,
    /// The thread that is between `start_poll` and `end_poll`, or 0.
    pub batch_owner: AtomicUsize,
    /// The fields asked for, if it is extended.
    pub wc_flags: Option<u32>,
    pub flags: u32,
    channel: Option<Channel>,
    armed: Cell<bool>,
    pub unacknowledged: Cell<u32>,
    pub users: Cell<u32>,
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
    // SAFETY: the program got it from `ibv_create_comp_channel`.
    let channel = unsafe { Channel::from_c(attr.channel) };
    let is_express = SETTINGS.profile.express && channel.is_none();
    let mut raw = ibv_cq_ex {
        context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        cqe: attr.cqe as c_int,
        ..Default::default()
    };
    if let Some(wc_flags) = wc_flags {
        extended::install(&mut raw, wc_flags, is_express);
    }
    let cq = Cq::new(CompletionQueue {
        raw: CStruct::new(raw),
        current: RefCell::new(Completion::default()),
        express: express::Poller::with_room_for(if is_express { attr.cqe as usize } else { 0 }),
        inbox: Inbox::create(&nic.host, attr.cqe)?,
        is_express,
        restless: AtomicBool::new(false),
        next_due: AtomicU64::new(NEVER),
        completions: RefCell::new(VecDeque::new()),
        ripe: Cell::new(0),
        batch_owner: AtomicUsize::new(0),
        wc_flags,
        flags: if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 {
            0
        } else {
            attr.flags
        },
        channel,
        armed: Cell::new(false),
        unacknowledged: Cell::new(0),
        users: Cell::new(0),
    });

    if let Some(channel) = channel {
        channel.raw.set_refcnt(channel.raw.refcnt() + 1);
    }
    nic.cqs.insert(cq.inbox.shared.offset, cq);
    nic.census.add("CQ");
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
            attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0,
            libc::EINVAL,
        )?;
        require(
            attr.comp_mask == 0 || attr.flags & !profile.cq_flags == 0,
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
        // Lanes are retired by whoever has adopted them.
        cq.inbox.update_lanes(&nic.host);
        nic.cqs.remove(&cq.inbox.shared.offset);
        nic.census.remove("CQ");
        if let Some(truth) = &mut nic.truth {
            truth.flush();
        }
        // SAFETY: no queue uses it, and the program gives it up.
        unsafe { cq.free() };
    });
    0
}

pub extern "C" fn req_notify_cq(cq: Cq, _solicited_only: c_int) -> c_int {
    if cq.channel.is_some() {
        nic::with(|nic| {
            // What is due already raises no event.
            cq.ripen(nic);
            cq.armed.set(true);
            cq.ripen(nic);
        });
    }
    0
}

impl Cq {
    /// Adds a completion that this process made.
    pub fn add(self, nic: &mut Nic, completion: Completion) {
        self.insert(completion);
        if self.armed.get() {
            self.ripen(nic);
        }
    }

    fn insert(self, mut completion: Completion) {
        if self.is_express {
            completion.due = 0;
        }
        let mut completions = self.completions.borrow_mut();
        let place = completions
            .partition_point(|earlier| earlier.due <= completion.due)
            .max(self.ripe.get());
        completions.insert(place, completion);
        drop(completions);
        self.note_next_due();
    }

    pub fn note_next_due(self) {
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
    pub fn has_news(self) -> bool {
        self.inbox.shared.doorbell.load(SeqCst) != self.express.doorbell_seen.load(Relaxed)
    }

    /// Takes in what senders have left in the lanes.
    pub fn collect(self, nic: &mut Nic) {
        self.express
            .doorbell_seen
            .store(self.inbox.shared.doorbell.load(SeqCst), Relaxed);
        self.inbox.update_lanes(&nic.host);
        let mut broken = Vec::new();
        for lane in self.inbox.lanes.borrow().iter() {
            lane.look();
            while let Some((record, payload)) = lane.peek() {
                let carried = (record.qp_num() == 0).then(|| Completion::from_payload(payload));
                let qp = nic
                    .qps
                    .get(&carried.map_or(record.qp_num(), |completion| completion.qp_num))
                    .copied();
                match (qp, carried) {
                    // The receive that it took has been flushed in the meantime.
                    (Some(qp), _) if qp.flushed.get() => {}
                    (Some(qp), _) => {
                        let completion =
                            carried.unwrap_or_else(|| express::unpack(qp, &record, payload));
                        if completion.frees == FREES_RECEIVE {
                            qp.arrived.update(|n| n.wrapping_add(1));
                        }
                        qp.last_arrival
                            .set(qp.last_arrival.get().max(completion.due));
                        if completion.status != IBV_WC_SUCCESS {
                            broken.push(qp);
                        }
                        self.insert(completion);
                    }
                    (None, Some(mut orphan)) => super::poll::give_back(nic, &mut orphan),
                    (None, None) => {}
                }
                lane.skip(record.size());
            }
            lane.look();
        }
        for qp in broken {
            queue::fail(nic, qp);
        }
    }

    /// Makes pollable what has fallen due, and raises the event or sets the timer if the CQ is armed.
    pub fn ripen(self, nic: &mut Nic) {
        if self.armed.get() {
            // Before the look, so that a sender either is seen or sees this.
            self.inbox.shared.wants_waking.store(1, SeqCst);
        }
        if self.has_news() {
            self.collect(nic);
        }
        let now = if self.is_express { 0 } else { clock::now() };
        let before = self.ripe.get();
        while self
            .completions
            .borrow()
            .get(self.ripe.get())
            .is_some_and(|completion| completion.due <= now)
        {
            self.ripe.update(|n| n + 1);
        }
        self.check_overrun(nic);
        if !self.armed.get() {
            return;
        }
        let Some(channel) = self.channel else {
            return;
        };
        if self.ripe.get() > before {
            self.armed.set(false);
            self.inbox.shared.wants_waking.store(0, SeqCst);
            channel.events.push(self);
        } else if let Some(next) = self.completions.borrow().get(self.ripe.get()) {
            nic.expectant.insert(self.inbox.shared.offset);
            nic.fabric.wake_at(next.due);
        }
    }

    fn check_overrun(self, nic: &mut Nic) {
        for _ in self.raw.cqe() as usize..self.ripe.get() {
            if self.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN == 0 {
                report::abort(&format!(
                    "CQ overrun: {} completions in a queue of {}",
                    self.ripe.get(),
                    self.raw.cqe()
                ));
            }
            self.pop(nic);
        }
    }

    /// Removes the completions of a queue that is being destroyed, as providers do.
    pub fn purge(self, nic: &mut Nic, number: u32) {
        self.express.sent.forget(number);
        let mut index = 0;
        let mut ripe = self.ripe.get();
        let ripe_before = ripe;
        self.completions.borrow_mut().retain_mut(|completion| {
            let unwanted = completion.qp_num == number || completion.queue == number;
            if unwanted {
                super::poll::give_back(nic, completion);
                if index < ripe_before {
                    ripe -= 1;
                }
            }
            index += 1;
            !unwanted
        });
        self.ripe.set(ripe);
        self.note_next_due();
    }
}
