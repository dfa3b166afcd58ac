//! A CQ as senders see it: a list of lanes, one for each sender, and a doorbell.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::directory::Host;
use super::lane::{COMPLETION_RECORD, Lane};
use super::segment::{Atomics, GRANULE, Segment};
use crate::errno::Result;

const MAX_LANES: usize = 4096;
/// A listing is a lane's offset with the sender's node in the low bits, and this bit once the sender has gone.
const CLOSED: u64 = 1 << 63;

#[repr(C)]
pub struct Header {
    /// Counts everything that the owner must take the NIC's lock to see.
    pub doorbell: AtomicU32,
    /// Set while the owner may be asleep.
    pub wants_waking: AtomicU32,
    cqe: AtomicU32,
    listings_used: AtomicU32,
    listings: [AtomicU64; MAX_LANES],
}

// SAFETY: only atomic integers.
unsafe impl Atomics for Header {}

impl Header {
    /// Returns whether the owner needs waking.
    fn ring(&self) -> bool {
        self.doorbell.fetch_add(1, SeqCst);
        self.wants_waking.load(SeqCst) != 0 && self.wants_waking.swap(0, SeqCst) != 0
    }

    fn listings(&self) -> &[AtomicU64] {
        &self.listings[..self.listings_used.load(SeqCst) as usize]
    }

    /// Closes the lanes of a process that has died.
    pub fn close_lanes_of(&self, node: u16) {
        for listing in self
            .listings()
            .iter()
            .filter(|listing| listing.load(SeqCst) % GRANULE == u64::from(node))
        {
            listing.fetch_or(CLOSED, SeqCst);
            self.doorbell.fetch_add(1, SeqCst);
        }
    }
}

/// The owner's side.
pub struct Inbox {
    pub shared: Segment<Header>,
    pub lanes: RefCell<Vec<Lane>>,
}

impl Inbox {
    pub fn create(host: &Host, cqe: u32) -> Result<Self> {
        let shared = host.allocate::<Header>(0)?;
        shared.cqe.store(cqe, Relaxed);
        Ok(Self {
            shared,
            lanes: RefCell::new(Vec::new()),
        })
    }

    /// Maps lanes that senders have added, and lets go of those that are closed and empty.
    pub fn update_lanes(&self, host: &Host) {
        let mut lanes = self.lanes.borrow_mut();
        for listing in self.shared.listings() {
            let listed = listing.load(SeqCst);
            let offset = (listed & !CLOSED) / GRANULE * GRANULE;
            match lanes.binary_search_by_key(&offset, |lane| lane.segment.offset) {
                Err(place) if listed != 0 => match Lane::adopt(host, offset) {
                    Ok(lane) => lanes.insert(place, lane),
                    Err(errno) => crate::report::abort(&format!(
                        "cannot map a sender's completions: errno {errno}"
                    )),
                },
                Ok(place) if listed & CLOSED != 0 && lanes[place].look() == 0 => {
                    lanes.remove(place);
                    listing.store(0, SeqCst);
                }
                _ => {}
            }
        }
    }
}

/// A sender's side.
pub struct Outlet {
    pub lane: Lane,
    pub inbox: Segment<Header>,
    index: usize,
    listed: u64,
}

impl Outlet {
    pub fn open(host: &Host, inbox: u64, sender: u16, express: bool) -> Result<Self> {
        let inbox = Segment::<Header>::open(&host.file, inbox)?;
        // Longer than the CQ, so that it is the owner who finds an overrun. Express lanes stay small enough to cache.
        let bytes = (u64::from(inbox.cqe.load(Relaxed)) + 3) * COMPLETION_RECORD;
        let bytes = if express {
            bytes.clamp(1 << 15, 1 << 18)
        } else {
            bytes
        };
        let mut lane = Lane::create(host, bytes.next_power_of_two())?;
        let listed = lane.segment.offset | u64::from(sender);
        let claim =
            |listing: &AtomicU64| listing.compare_exchange(0, listed, SeqCst, Relaxed).is_ok();
        let Some(index) = inbox.listings.iter().position(claim) else {
            lane.segment.owned = true;
            return Err(libc::ENOMEM);
        };
        inbox.listings_used.fetch_max(index as u32 + 1, SeqCst);
        inbox.doorbell.fetch_add(1, SeqCst);
        Ok(Self {
            lane,
            inbox,
            index,
            listed,
        })
    }

    /// Publishes what has been written. Returns whether the owner needs waking.
    pub fn ring(&self) -> bool {
        self.lane.publish();
        self.inbox.ring()
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        let _ = self.inbox.listings[self.index].compare_exchange(
            self.listed,
            self.listed | CLOSED,
            SeqCst,
            Relaxed,
        );
        self.inbox.doorbell.fetch_add(1, SeqCst);
        self.lane.segment.owned = self.inbox.is_retired();
    }
}
