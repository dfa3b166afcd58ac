//! Completion queues, plain and extended, and the channels that wake their pollers.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::cm_channel::set_nonblocking;
use super::failure::{created, errno_result, lacks, rdma_failure, returned};
use super::mlx5::CompletionRing;
use super::readers::{has_readers, read_batch, read_current, start_poll};
use super::{Completions, CqeFields, Device, Qp};
use crate::error::Result;
use crate::plan::Direction;
use crate::sys;
use crate::sys::inline::extended_op;

/// The number of completion events that are acknowledged in one call.
const EVENTS_PER_ACK: u32 = 64;
const STAMPED_RECEIVE: CqeFields = CqeFields::BYTE_LEN.union(CqeFields::TIMESTAMP);

/// A non-blocking completion channel. To wait for an event, poll its descriptor with a timeout.
pub struct CompChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: a channel is a file descriptor.
unsafe impl Send for CompChannel {}
// SAFETY: as above.
unsafe impl Sync for CompChannel {}

impl CompChannel {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (device.verbs.ibv_create_comp_channel)(device.context()) };
        let channel = Self {
            raw: created(raw, "create a completion channel")?,
            device: device.clone(),
        };
        set_nonblocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Reads one event, and returns the label of its CQ. Call [`Cq::note_event`] on that CQ, or
    /// destroying it hangs on the unacknowledged event.
    pub fn next_event(&self) -> Result<Option<usize>> {
        let mut cq = ptr::null_mut();
        let mut label = ptr::null_mut();
        // SAFETY: the channel is open.
        match errno_result(unsafe {
            (self.device.verbs.ibv_get_cq_event)(self.raw.as_ptr(), &mut cq, &mut label)
        }) {
            Ok(()) => Ok(Some(label.addr())),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(rdma_failure("read a completion event", &error)),
        }
    }
}

impl AsFd for CompChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for CompChannel {
    fn drop(&mut self) {
        // SAFETY: every CQ on the channel holds an `Arc` of it, so none is left.
        unsafe { (self.device.verbs.ibv_destroy_comp_channel)(self.raw.as_ptr()) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum CqFlag {
    /// The provider skips the CQ's lock.
    SingleThreaded = sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    IgnoreOverrun = sys::IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
}

/// What [`Cq::arm`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arming {
    AlreadyArmed,
    /// CQEs that came before this raise no event, so the CQ must be polled once more before sleeping.
    JustArmed,
}

/// How a CQ is created, and so which fields it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqFormat {
    pub extended: bool,
    pub fields: CqeFields,
    pub(super) creation_flags: u32,
}

impl CqFormat {
    pub const PLAIN: Self = Self {
        extended: false,
        fields: CqeFields::PLAIN,
        creation_flags: 0,
    };

    pub fn extended(fields: CqeFields, single_threaded: bool) -> Self {
        Self {
            extended: true,
            fields: fields.difference(CqeFields::PKEY_INDEX) | CqeFields::OPCODE | CqeFields::FLAGS,
            creation_flags: if single_threaded {
                sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED
            } else {
                0
            },
        }
    }
}

#[derive(Clone, Copy)]
pub struct CqSettings<'a> {
    pub format: CqFormat,
    /// The fields to copy from each CQE, which must be among the format's. Each costs a call to the
    /// provider.
    pub read: CqeFields,
    /// The number of CQEs. It must cover every WR that can be outstanding, since flushed WRs
    /// produce CQEs even if unsignalled.
    pub size: u32,
    pub channel: Option<&'a Arc<CompChannel>>,
    /// What the channel reports when this CQ fires.
    pub label: usize,
    pub vector: u32,
}

impl CqSettings<'_> {
    pub fn small(format: CqFormat) -> Self {
        Self {
            format,
            read: format.fields,
            size: 2,
            channel: None,
            label: 0,
            vector: 0,
        }
    }
}

/// The `ibv_cq`, which is shared with the QPs and SRQs that must keep it alive.
pub(super) struct CqHandle {
    raw: NonNull<sys::ibv_cq>,
    device: Arc<Device>,
    _channel: Option<Arc<CompChannel>>,
    cleaning: Mutex<()>,
}

// SAFETY: polling needs the one `Cq`. The only other access to the CQEs is when a QP or an SRQ is destroyed, which
// `Cq::keep_alive_while_polling` and `lock_for_cleaning` keep apart from polls and from each other.
unsafe impl Send for CqHandle {}
// SAFETY: as above.
unsafe impl Sync for CqHandle {}

impl CqHandle {
    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Hold this lock while destroying a QP or an SRQ of this CQ, since a single-threaded CQ has no
    /// lock of its own.
    pub(super) fn lock_for_cleaning(&self) -> MutexGuard<'_, ()> {
        self.cleaning.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CqHandle {
    fn drop(&mut self) {
        // SAFETY: its QPs and SRQs hold an `Arc` of it, so none is left, and `Cq` has acknowledged
        // its events.
        unsafe { (self.device.verbs.ibv_destroy_cq)(self.raw()) };
    }
}

type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int;

enum PollMethod {
    Plain(PollCq),
    Batches,
    /// In Soft-RoCE's provider before v59, a batch that `next_poll` ends corrupts the queue or its lock.
    OneByOne,
    Direct(Box<CompletionRing>),
}

/// A CQ. Only the owner of this value can poll it.
pub struct Cq {
    raw: NonNull<sys::ibv_cq>,
    polling: PollMethod,
    read: CqeFields,
    armed: bool,
    unacknowledged: u32,
    busy_polls: u64,
    /// The QPs and SRQs of a single-threaded CQ: see [`Cq::keep_alive_while_polling`].
    users: Option<RefCell<Vec<Arc<dyn Send + Sync>>>>,
    handle: Arc<CqHandle>,
}

// SAFETY: polling takes `&mut self`, so one thread does it at a time.
unsafe impl Send for Cq {}

impl Cq {
    pub fn new(device: &Arc<Device>, settings: &CqSettings) -> Result<Self> {
        let CqSettings {
            format,
            size,
            vector,
            ..
        } = *settings;
        let context = device.context();
        if let Some(channel) = settings.channel {
            device.assert_same(&channel.device);
        }
        let label = ptr::without_provenance_mut(settings.label);
        let channel = settings
            .channel
            .map_or(ptr::null_mut(), |channel| channel.raw.as_ptr());
        let mut attributes = sys::ibv_cq_init_attr_ex {
            cqe: size.max(1),
            cq_context: label,
            channel,
            comp_vector: vector,
            wc_flags: format.fields.wc_flags(),
            comp_mask: if format.creation_flags == 0 {
                0
            } else {
                sys::IBV_CQ_INIT_ATTR_MASK_FLAGS
            },
            flags: format.creation_flags,
            ..Default::default()
        };
        // SAFETY: the context and the channel are open. An extended CQ starts with a plain one.
        let raw = unsafe {
            if format.extended {
                let create =
                    extended_op!(context, create_cq_ex).ok_or_else(|| lacks("extended CQs"))?;
                create(context, &mut attributes).cast()
            } else {
                (device.verbs.ibv_create_cq)(
                    context,
                    attributes.cqe as c_int,
                    label,
                    channel,
                    vector as c_int,
                )
            }
        };
        let raw = created(raw, format_args!("create a CQ of {size} entries"))?;
        let handle = Arc::new(CqHandle {
            raw,
            device: device.clone(),
            _channel: settings.channel.cloned(),
            cleaning: Mutex::default(),
        });
        // SAFETY: it was created as an extended CQ.
        if format.extended && !has_readers(unsafe { raw.cast().as_ref() }, format.fields) {
            return Err(lacks("reader for a completion field that it accepts"));
        }
        let polling = if !format.extended {
            let poll_cq = device
                .ops()
                .poll_cq
                .ok_or_else(|| lacks("poll_cq operation"))?;
            PollMethod::Plain(poll_cq)
        } else if device.may_be_rxe() {
            PollMethod::OneByOne
        } else {
            PollMethod::Batches
        };
        let is_single_threaded = format.creation_flags & CqFlag::SingleThreaded as u32 != 0;
        assert!(
            format.fields.contains(settings.read),
            "only requested fields have readers"
        );
        Ok(Self {
            raw,
            polling,
            read: settings.read,
            armed: false,
            unacknowledged: 0,
            busy_polls: 0,
            users: is_single_threaded.then(RefCell::default),
            handle,
        })
    }

    /// Reads the CQEs of `qp`, which posts directly, from the ring itself. The CQ must have only such QPs, only for this
    /// direction, and must not have been polled otherwise.
    pub fn read_directly(&mut self, qp: &Arc<Qp>, direction: Direction) -> Result<()> {
        if !matches!(self.polling, PollMethod::Direct(_)) {
            self.handle.device.check_direct()?;
            // SAFETY: the device was just checked, and this value holds both the CQ and the ring.
            let ring =
                unsafe { CompletionRing::new(self.raw.as_ptr(), direction == Direction::Tx)? };
            self.polling = PollMethod::Direct(Box::new(ring));
        }
        if let PollMethod::Direct(ring) = &mut self.polling {
            ring.add(qp);
        }
        Ok(())
    }

    pub(super) fn handle(&self) -> &Arc<CqHandle> {
        &self.handle
    }

    /// Keeps a QP or an SRQ of a single-threaded CQ alive until this `Cq` is dropped. Destroying
    /// one removes its CQEs, which would race with a poll.
    pub(super) fn keep_alive_while_polling(&self, user: Arc<dyn Send + Sync>) {
        if let Some(users) = &self.users {
            users.borrow_mut().push(user);
        }
    }

    /// Replaces `found` with what has completed, and returns how many CQEs that is.
    #[inline(always)]
    pub fn poll(&mut self, found: &mut Completions) -> Result<usize> {
        found.clear();
        let status = match &mut self.polling {
            &mut PollMethod::Plain(poll_cq) => {
                let capacity = found.entries.len() as c_int;
                let first = found.entries.as_mut_ptr();
                // SAFETY: `Completion` is an `ibv_wc`, and there is room for as many as are asked for.
                let count = unsafe { poll_cq(self.raw.as_ptr(), capacity, first.cast()) };
                found.len = count.max(0) as usize;
                if count < 0 { libc::EIO } else { 0 }
            }
            PollMethod::Batches => self.poll_batch(found),
            PollMethod::OneByOne => self.poll_one_by_one(found),
            PollMethod::Direct(ring) => ring.poll(self.read, found),
        };
        match status {
            0 | libc::ENOENT => {}
            libc::EBUSY => self.busy_polls += 1,
            // The CQEs read before the error are valid, and the next poll returns the error again.
            _ if found.len > 0 => {}
            _ => returned(status, "poll a CQ")?,
        }
        Ok(found.len)
    }

    #[inline(always)]
    fn poll_batch(&mut self, found: &mut Completions) -> c_int {
        let cq = self.raw.as_ptr().cast();
        // SAFETY: `has_readers` checked the CQ's functions, and the batch is read only once it has started.
        unsafe {
            match (start_poll(cq), self.read) {
                // The commonest sets of fields get a loop that does not test for each.
                (0, CqeFields::NONE) => read_batch(cq, || CqeFields::NONE, found),
                (0, CqeFields::BYTE_LEN) => read_batch(cq, || CqeFields::BYTE_LEN, found),
                (0, CqeFields::TIMESTAMP) => read_batch(cq, || CqeFields::TIMESTAMP, found),
                (0, STAMPED_RECEIVE) => read_batch(cq, || STAMPED_RECEIVE, found),
                (0, read) => read_batch(cq, move || read, found),
                (status, _) => status,
            }
        }
    }

    #[inline(never)]
    fn poll_one_by_one(&mut self, found: &mut Completions) -> c_int {
        let cq = self.raw.as_ptr().cast();
        for (entry, extras) in found.entries.iter_mut().zip(&mut found.extras) {
            // SAFETY: `has_readers` checked the CQ's functions. Each successful start is read, and ended once.
            unsafe {
                match start_poll(cq) {
                    0 => read_current(cq, self.read, &mut entry.0, extras),
                    status => return status,
                };
                (*cq).end_poll.unwrap_unchecked()(cq);
            }
            found.len += 1;
        }
        0
    }

    /// The number of polls that returned EBUSY while the kernel updated the wall clock. On most
    /// mlx5 releases each loses a CQE.
    pub fn busy_polls(&self) -> u64 {
        self.busy_polls
    }

    /// Asks for an event at the next CQE.
    pub fn arm(&mut self) -> Result<Arming> {
        if self.armed {
            return Ok(Arming::AlreadyArmed);
        }
        let notify = self
            .handle
            .device
            .ops()
            .req_notify_cq
            .ok_or_else(|| lacks("completion events"))?;
        // SAFETY: the CQ is alive.
        returned(unsafe { notify(self.raw.as_ptr(), 0) }, "arm a CQ")?;
        self.armed = true;
        Ok(Arming::JustArmed)
    }

    /// Records an event that was read from the channel. `ibv_ack_cq_events` takes a lock, so events
    /// are acknowledged in batches.
    pub fn note_event(&mut self) {
        self.armed = false;
        self.unacknowledged += 1;
        if self.unacknowledged == EVENTS_PER_ACK {
            self.acknowledge();
        }
    }

    fn acknowledge(&mut self) {
        // SAFETY: the CQ is alive, and this many of its events were read.
        unsafe {
            (self.handle.device.verbs.ibv_ack_cq_events)(self.raw.as_ptr(), self.unacknowledged)
        };
        self.unacknowledged = 0;
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.acknowledge();
    }
}
