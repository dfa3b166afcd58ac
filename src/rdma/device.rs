//! An open device and one of its ports.

mod bond;
mod events;
mod gid;
mod speed;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use self::events::EventLog;
pub use self::gid::{Gid, GidType};
use super::CmId;
use super::failure::{created, no_device, returned};
use super::removal::ContextUse;
use crate::clock::NicTicks;
use crate::error::{Error, Result};
use crate::plan::{LinkLayer, PortState};
use crate::sys::inline::extended_op;
use crate::sys::{self, Functions};

const RXE_VENDOR: u32 = 0xff_ffff;
const SIW_VENDOR: u32 = 0x62_6d74;
const CHELSIO_VENDOR: u32 = 0x1425;
const INTEL_VENDOR: u32 = 0x8086;
const QLOGIC_VENDOR: u32 = 0x1077;
const ALIBABA_VENDOR: u32 = 0x1ded;
/// `IBV_QPF_GRH_REQUIRED`, which is a macro for one of the kernel's constants.
const QPF_GRH_REQUIRED: u8 = 1;

/// Who closes the context.
enum ContextOwner {
    /// librdmacm, which keeps it open while an id uses it.
    Cm {
        _id: Arc<CmId>,
    },
    Us,
}

pub struct Device {
    pub(super) verbs: &'static Functions,
    context: NonNull<sys::ibv_context>,
    pub(super) attributes: sys::ibv_device_attr_ex,
    owner: ContextOwner,
    event_log: OnceLock<Arc<EventLog>>,
    _in_use: ContextUse,
}

// SAFETY: libibverbs allows any thread to use a context, and several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

#[derive(Clone, Debug)]
pub struct PortInfo {
    pub state: PortState,
    pub link: LinkLayer,
    pub bits_per_second: Option<u64>,
    pub mtu: u32,
    pub max_message: u32,
    pub lid: u16,
    /// Whether InfiniBand packets need a GRH even inside the subnet, as a virtual function's do.
    pub needs_grh: bool,
    pub gid_table_length: u32,
    pub pkey_table_length: u16,
}

impl PortInfo {
    pub fn is_active(&self) -> bool {
        self.state == PortState::Active
    }
}

fn text(characters: &[c_char]) -> String {
    let bytes: Vec<u8> = characters
        .iter()
        .map(|character| character.to_ne_bytes()[0])
        .collect();
    CStr::from_bytes_until_nul(&bytes)
        .map(|text| text.to_string_lossy().into_owned())
        .unwrap_or_default()
}

impl Device {
    /// A provider takes every object that it is given for one of its own, so objects of two contexts must not be mixed.
    pub(super) fn assert_same(&self, other: &Self) {
        assert_eq!(
            self.context(),
            other.context(),
            "the objects are of different devices"
        );
    }

    /// # Safety
    /// `context` is open, and stays so for as long as `owner` says.
    unsafe fn new(context: NonNull<sys::ibv_context>, owner: ContextOwner) -> Result<Arc<Self>> {
        let mut device = Self {
            verbs: sys::functions()?,
            context,
            attributes: Default::default(),
            owner,
            event_log: OnceLock::new(),
            _in_use: ContextUse::new(context),
        };
        let context = context.as_ptr();
        let attributes = &mut device.attributes;
        // SAFETY: the context is open, and both calls are told or know the size of what they fill.
        let status = unsafe {
            let size = size_of::<sys::ibv_device_attr_ex>();
            let query_ex = extended_op!(context, query_device_ex);
            match query_ex.map(|query| query(context, ptr::null(), attributes, size)) {
                None | Some(libc::EOPNOTSUPP | libc::ENOSYS) => {
                    (device.verbs.ibv_query_device)(context, &mut attributes.orig_attr)
                }
                Some(status) => status,
            }
        };
        returned(status, "query the device")?;
        Ok(Arc::new(device))
    }

    /// The device that rdma_cm chose for an id, once it has an address.
    pub fn of(id: &Arc<CmId>) -> Result<Arc<Self>> {
        let context = NonNull::new(id.context()).ok_or_else(no_device)?;
        // SAFETY: the owner is the id that holds this context open.
        unsafe { Self::new(context, ContextOwner::Cm { _id: id.clone() }) }
    }

    /// Tries to open every device, and returns each one's name and result. Fails if there are no
    /// devices.
    pub fn open_all() -> Result<Vec<(String, Result<Arc<Self>>)>> {
        let devices = Self::open_where(|_| true)?;
        if devices.is_empty() {
            Err(no_device())
        } else {
            Ok(devices)
        }
    }

    /// Opens the device of this name, or fails with the names that there are.
    pub fn open(wanted: &str) -> Result<Arc<Self>> {
        let mut names = Vec::new();
        let found = Self::open_where(|name| {
            names.push(name.to_owned());
            name == wanted
        })?;
        match found.into_iter().next() {
            Some((_, device)) => device,
            None if names.is_empty() => Err(no_device()),
            None => Err(
                Error::failed(format!("there is no RDMA device called {wanted}"))
                    .help(format!("this host has {}", names.join(", "))),
            ),
        }
    }

    fn open_where(
        mut is_wanted: impl FnMut(&str) -> bool,
    ) -> Result<Vec<(String, Result<Arc<Self>>)>> {
        let verbs = sys::functions()?;
        let mut count = 0;
        // SAFETY: the list has `count` valid entries until it is freed, and opened devices outlive it.
        unsafe {
            let list =
                NonNull::new((verbs.ibv_get_device_list)(&mut count)).ok_or_else(no_device)?;
            let open = |&device: &*mut sys::ibv_device| {
                let name = text(&(*device).name);
                let context = created((verbs.ibv_open_device)(device), format_args!("open {name}"));
                (
                    name,
                    context.and_then(|context| Self::new(context, ContextOwner::Us)),
                )
            };
            let devices = std::slice::from_raw_parts(list.as_ptr(), count as usize)
                .iter()
                .filter(|&&device| is_wanted(&text(&(*device).name)))
                .map(open)
                .collect();
            (verbs.ibv_free_device_list)(list.as_ptr());
            Ok(devices)
        }
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.context.as_ptr()
    }

    fn description(&self) -> &sys::ibv_device {
        // SAFETY: an open context keeps its device, which never changes.
        unsafe { &*(*self.context()).device }
    }

    pub(super) fn ops(&self) -> &sys::ibv_context_ops {
        // SAFETY: the table is filled when the device is opened and never changes.
        unsafe { &(*self.context()).ops }
    }

    pub fn name(&self) -> String {
        text(&self.description().name)
    }

    pub fn firmware(&self) -> String {
        text(&self.attributes.orig_attr.fw_ver)
    }

    pub(super) fn sysfs_folder(&self) -> PathBuf {
        text(&self.description().ibdev_path).into()
    }

    pub fn is_iwarp(&self) -> bool {
        self.description().transport_type == sys::IBV_TRANSPORT_IWARP
    }

    /// Whether this may be Soft-RoCE, whose vendor ID is 0 on older kernels. The device's name is
    /// no guide, since users choose it.
    pub(super) fn may_be_rxe(&self) -> bool {
        matches!(self.attributes.orig_attr.vendor_id, 0 | RXE_VENDOR)
    }

    pub(super) fn is_siw(&self) -> bool {
        self.attributes.orig_attr.vendor_id == SIW_VENDOR
    }

    /// Whether this iWARP device's driver uses rdma_cm's ToS, which no query shows. `None` for an unknown driver.
    pub fn iwarp_applies_tos(&self) -> Option<bool> {
        match self.attributes.orig_attr.vendor_id {
            CHELSIO_VENDOR | INTEL_VENDOR => Some(true),
            SIW_VENDOR | QLOGIC_VENDOR | ALIBABA_VENDOR => Some(false),
            _ => None,
        }
    }

    /// Whether a driver does the NIC's work on the CPU.
    pub fn is_software(&self) -> bool {
        matches!(self.attributes.orig_attr.vendor_id, RXE_VENDOR | SIW_VENDOR)
            || !self.sysfs_folder().join("device").exists()
    }

    pub fn max_outstanding_reads(&self) -> u8 {
        let limits = &self.attributes.orig_attr;
        // To rdma_cm, 255 means "use each end's own maximum".
        limits
            .max_qp_rd_atom
            .min(limits.max_qp_init_rd_atom)
            .clamp(0, 254) as u8
    }

    pub fn ports(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.attributes.orig_attr.phys_port_cnt
    }

    pub(super) fn comp_vectors(&self) -> u32 {
        // SAFETY: the context is open.
        unsafe { (*self.context()).num_comp_vectors as u32 }
    }

    pub fn port(&self, port: u8) -> Result<PortInfo> {
        let mut attributes = sys::ibv_port_attr::default();
        let context = self.context();
        // SAFETY: the context is open. The extended call is told the struct's size. The exported function fills only
        // the older, shorter struct that starts this zeroed one, and so leaves out the flags.
        let status = unsafe {
            match extended_op!(context, query_port) {
                Some(query) => query(context, port, &mut attributes, size_of_val(&attributes)),
                None => (self.verbs.ibv_query_port)(context, port, (&raw mut attributes).cast()),
            }
        };
        returned(status, "query the port")?;
        let rate_file = self.sysfs_folder().join(format!("ports/{port}/rate"));
        Ok(PortInfo {
            state: match attributes.state {
                sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                sys::IBV_PORT_INIT => PortState::Initialising,
                sys::IBV_PORT_ARMED => PortState::Armed,
                _ => PortState::Down,
            },
            link: match u32::from(attributes.link_layer) {
                _ if self.is_iwarp() => LinkLayer::Iwarp,
                sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Roce,
                _ => LinkLayer::InfiniBand,
            },
            bits_per_second: speed::bits_per_second(
                attributes.active_width,
                attributes.active_speed,
                &rate_file,
            ),
            mtu: 128 << attributes.active_mtu.min(sys::IBV_MTU_4096),
            max_message: attributes.max_msg_sz,
            lid: attributes.lid,
            needs_grh: attributes.flags & QPF_GRH_REQUIRED != 0,
            gid_table_length: attributes.gid_tbl_len.max(0) as u32,
            pkey_table_length: attributes.pkey_tbl_len,
        })
    }

    /// The valid bits of a CQE's timestamp, or 0 if the device has no timestamps.
    pub fn timestamp_mask(&self) -> u64 {
        self.attributes.completion_timestamp_mask
    }

    /// The advertised rate of the NIC's clock; 0 without one.
    pub fn clock_khz(&self) -> u64 {
        self.attributes.hca_core_clock
    }

    /// The NIC's free-running counter, if it can be read. It takes microseconds.
    pub fn read_clock(&self) -> Option<NicTicks> {
        let mut values = sys::ibv_values_ex {
            comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK,
            ..Default::default()
        };
        // SAFETY: the context is open and `values` is valid for the call.
        let status =
            unsafe { extended_op!(self.context(), query_rt_values)?(self.context(), &mut values) };
        // `raw_clock` is not a real timespec: drivers put the whole tick count in `tv_nsec`.
        (status == 0 && values.comp_mask & sys::IBV_VALUES_MASK_RAW_CLOCK != 0)
            .then(|| NicTicks(values.raw_clock.tv_nsec as u64 & self.timestamp_mask()))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if matches!(self.owner, ContextOwner::Us) {
            // SAFETY: we opened it, and everything made from it holds this device.
            unsafe { (self.verbs.ibv_close_device)(self.context()) };
        }
    }
}
