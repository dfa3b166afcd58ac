//! The start of a process's memory file: its settings, and tables of its queues and MRs.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::segment::{AllAtomic, GRANULE, Segment};
use crate::errno::{Result, checked, from_io, require};
use crate::fabric::address::CmGid;
use crate::fabric::port::Port;
use crate::fault::FaultKind;
use crate::settings::SETTINGS;
use crate::sys::{IBV_ACCESS_RELAXED_ORDERING, ibv_sge, ibv_wc_status};

pub const SLOTS: usize = 1 << 16;
pub const MAX_SLOW_ADDRESSES: usize = 16;
pub const LINK_UP: u32 = 0;
pub const LINK_DOWN: u32 = 1;
/// The port is down, and sends to or from it never time out.
pub const LINK_SILENT: u32 = 2;

/// The size of the sparse file. Offsets are never reused, and this is enough for a billion queues.
const FILE_BYTES: u64 = 1 << 50;

#[repr(C)]
pub struct Directory {
    next_offset: AtomicU64,
    /// The bits of a [`Port`].
    port: AtomicU64,
    /// The low 32 bits of `EMULATED_NIC_ADDRESS`.
    ip_bits: AtomicU32,
    pub link: AtomicU32,
    delay_ns: AtomicU64,
    link_delay_ns: AtomicU64,
    /// Pairs of an address's low 32 bits and the extra delay towards it.
    delay_to: [[AtomicU64; 2]; MAX_SLOW_ADDRESSES],
    pub disturbance: Disturbance,
    receive_fault: ReceiveFault,
    pub active_copy: ActiveCopy,
    /// The offset of each QP and SRQ, indexed by the slot of its number.
    queues: [AtomicU64; SLOTS],
    mrs: [MrEntry; SLOTS],
}

// SAFETY: the struct contains only atomic integers.
unsafe impl AllAtomic for Directory {}

/// The `slow` and `lossy` events. They are shared because peers compute when this host's ACKs arrive.
#[repr(C)]
pub struct Disturbance {
    pub slow_ns: AtomicU64,
    pub slow_until: AtomicU64,
    pub lossy_until: AtomicU64,
}

impl Disturbance {
    /// The extra delay of a packet that leaves at `at`. It tapers off, so that no later packet overtakes it.
    pub fn delay_at(&self, at: u64) -> u64 {
        let left = self.slow_until.load(SeqCst).saturating_sub(at);
        left.min(self.slow_ns.load(SeqCst))
    }
}

/// The `recv-error` fault. It is shared because senders, not this process, complete its receives.
#[repr(C)]
struct ReceiveFault {
    ordinal: AtomicU64,
    seen: AtomicU64,
    len: AtomicU64,
    status: AtomicU32,
    vendor: AtomicU32,
}

/// The copy that this process is making into another's memory.
#[repr(C)]
pub struct ActiveCopy {
    pub parts: [IoVec; 2],
    /// The target's node in the upper half and its key in the lower; 0 between copies.
    pub target: AtomicU64,
}

/// An `iovec`, which the kernel reads from here.
#[repr(C)]
pub struct IoVec {
    pub base: AtomicUsize,
    pub len: AtomicUsize,
}

#[repr(C)]
struct MrEntry {
    key: AtomicU32,
    domain: AtomicU32,
    access: AtomicU32,
    iova: AtomicU64,
    address: AtomicU64,
    len: AtomicU64,
}

/// An MR's bytes. WRs know them by `iova`, and the MR's process has them mapped at `address`.
pub struct Region {
    pub iova: u64,
    pub address: u64,
    pub len: u64,
}

/// A process's memory file, as it or a peer sees it.
pub struct HostMemory {
    pub file: File,
    pub directory: Segment<Directory>,
}

impl HostMemory {
    pub fn create() -> Result<Self> {
        // SAFETY: the name is a C string, and the new descriptor has no other owner.
        let file = unsafe {
            File::from_raw_fd(checked(libc::memfd_create(
                c"emulated-nic".as_ptr(),
                libc::MFD_CLOEXEC,
            ))?)
        };
        file.set_len(FILE_BYTES).map_err(from_io)?;
        let len = Segment::<Directory>::len_for(0);
        let directory = Segment::<Directory>::create(&file, 0, len)?;
        directory.next_offset.store(len, Relaxed);
        Ok(Self { file, directory })
    }

    pub fn open(file: File) -> Result<Self> {
        Ok(Self {
            directory: Segment::open(&file, 0)?,
            file,
        })
    }

    /// Publishes this process's settings.
    pub fn describe(&self, port: Port) {
        let directory = &*self.directory;
        directory.port.store(port.to_bits(), Relaxed);
        directory
            .ip_bits
            .store(SETTINGS.address.map_or(0, CmGid::ip_bits_of), Relaxed);
        directory.delay_ns.store(SETTINGS.delay_ns, Relaxed);
        directory
            .link_delay_ns
            .store(SETTINGS.link_delay_ns, Relaxed);
        for ([ip_bits, delay], (address, delay_ns)) in
            directory.delay_to.iter().zip(&SETTINGS.delay_to)
        {
            ip_bits.store(CmGid::ip_bits_of(*address).into(), Relaxed);
            delay.store(*delay_ns, Relaxed);
        }
        if let Some(fault) = SETTINGS
            .faults
            .iter()
            .find(|fault| fault.kind == FaultKind::RecvError)
        {
            let shared = &directory.receive_fault;
            shared.ordinal.store(fault.ordinals[0], Relaxed);
            shared
                .len
                .store(fault.len.map_or(u64::MAX, u64::from), Relaxed);
            shared.status.store(fault.status, Relaxed);
            shared.vendor.store(fault.vendor, Relaxed);
        }
    }

    pub fn allocate<H: AllAtomic>(&self, body_bytes: usize) -> Result<Segment<H>> {
        let len = Segment::<H>::len_for(body_bytes);
        let offset = self.directory.next_offset.fetch_add(len, Relaxed);
        require(
            offset >= GRANULE && offset + len <= FILE_BYTES,
            libc::ENOMEM,
        )?;
        Segment::create(&self.file, offset, len)
    }
}

impl Directory {
    pub fn port(&self) -> Port {
        Port::from_bits(self.port.load(Relaxed))
    }

    pub fn queue(&self, number: u32) -> &AtomicU64 {
        &self.queues[slot(number)]
    }

    /// The one-way delay from this host to `other`, at the address that ends in `ip_bits` if rdma_cm gave one.
    pub fn delay_towards(&self, other: &Self, ip_bits: Option<u32>) -> u64 {
        let ip_bits = ip_bits.unwrap_or_else(|| other.ip_bits.load(Relaxed));
        let slow = self
            .delay_to
            .iter()
            .find(|[slow, _]| slow.load(Relaxed) == u64::from(ip_bits));
        let links = self.link_delay_ns.load(Relaxed) + other.link_delay_ns.load(Relaxed);
        self.delay_ns.load(Relaxed) + links + slow.map_or(0, |[_, delay]| delay.load(Relaxed))
    }

    /// Counts a message that this host receives. Returns the status and vendor code if it is the one to fail.
    pub fn receive_fault(&self, len: usize) -> Option<(ibv_wc_status, u32)> {
        let fault = &self.receive_fault;
        let ordinal = fault.ordinal.load(Relaxed);
        let counts = ordinal != 0 && [u64::MAX, len as u64].contains(&fault.len.load(Relaxed));
        if counts && fault.seen.fetch_add(1, Relaxed) + 1 == ordinal {
            Some((fault.status.load(Relaxed), fault.vendor.load(Relaxed)))
        } else {
            None
        }
    }

    pub fn register(&self, key: u32, domain: u32, access: u32, region: Region) {
        let mr = &self.mrs[slot(key)];
        mr.domain.store(domain, Relaxed);
        mr.access.store(access, Relaxed);
        mr.iova.store(region.iova, Relaxed);
        mr.address.store(region.address, Relaxed);
        mr.len.store(region.len, Relaxed);
        mr.key.store(key, SeqCst);
    }

    pub fn deregister(&self, key: u32) {
        self.mrs[slot(key)].key.store(0, SeqCst);
    }

    pub fn has_relaxed_ordering(&self, key: u32) -> bool {
        self.mrs[slot(key)].access.load(Relaxed) & IBV_ACCESS_RELAXED_ORDERING != 0
    }

    /// Where the bytes of an SGE that [`Self::allows`] has passed are mapped.
    pub fn address_of(&self, sge: &ibv_sge) -> u64 {
        let mr = &self.mrs[slot(sge.lkey)];
        let offset = sge.addr.wrapping_sub(mr.iova.load(Relaxed));
        mr.address.load(Relaxed).wrapping_add(offset)
    }

    /// Whether a queue in `domain` may use `sge` in the ways given by `access`.
    pub fn allows(&self, sge: &ibv_sge, domain: u32, access: u32) -> bool {
        let mr = &self.mrs[slot(sge.lkey)];
        sge.length == 0
            || mr.key.load(SeqCst) == sge.lkey
                && mr.domain.load(Relaxed) == domain
                && mr.access.load(Relaxed) & access == access
                && (sge.addr.checked_sub(mr.iova.load(Relaxed))).is_some_and(|offset| {
                    offset.saturating_add(sge.length.into()) <= mr.len.load(Relaxed)
                })
    }
}

pub fn slot(number: u32) -> usize {
    number as usize % SLOTS
}

/// Allocates 24-bit queue numbers and keys: a 16-bit slot, and above it a generation that changes with each reuse.
pub struct NumberAllocator {
    first_generation: u32,
    slots_used: u32,
    released: Vec<u32>,
}

impl NumberAllocator {
    /// The numbers depend on the node, so that a program which uses its own number for its peer's fails.
    pub fn new(node: u16) -> Self {
        Self {
            first_generation: u32::from(node) % 254 + 1,
            slots_used: 0,
            released: Vec::new(),
        }
    }

    pub fn take(&mut self) -> Result<u32> {
        if let Some(old) = self.released.pop() {
            return Ok((((old >> 16) % 254 + 1) << 16) | slot(old) as u32);
        }
        require((self.slots_used as usize) < SLOTS, libc::ENOMEM)?;
        self.slots_used += 1;
        Ok((self.first_generation << 16) | (self.slots_used - 1))
    }

    pub fn release(&mut self, number: u32) {
        self.released.push(number);
    }
}
