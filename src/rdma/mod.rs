//! Owned, safe handles to rdma_cm and verbs objects. Each keeps alive what it was made from, so
//! dropping them in any order destroys them in the order that the libraries require.
#![allow(unsafe_code)]

mod address;

mod address_handle;
mod by_hand;
mod cm;
mod cm_channel;
mod cm_event;
mod completion;
mod counters;
mod cq;
mod device;
mod failure;
mod interface;
mod memory;
mod mlx5;
mod pd;
mod probe;
mod qp;
mod quirks;
mod readers;
mod receive;
mod removal;
mod send;

mod shared_bytes;
mod slot_ring;
mod srq;
mod sysfs;
mod tag_matching;
mod vendor;

pub use self::quirks::{abandon_requests, pause_before_first_send};

pub use self::address::{DeviceName, LocalAddress, lookup_host, no_rdma_address};
pub use self::address_handle::AddressHandle;
pub use self::by_hand::{HandPath, QpNumbers, QpPort};
pub use self::cm::{CmId, ConnectParams, IdKey, PortSpace};
pub use self::cm_channel::EventChannel;
pub use self::cm_event::{CmEvent, CmEventKind, DatagramPeer};
pub use self::completion::{Completion, Completions, CqeExtras, CqeFields};
pub use self::counters::{Counters, PortCounters};
pub use self::cq::{Arming, CompChannel, Cq, CqFlag, CqFormat, CqSettings};
pub use self::device::{Device, Gid, GidType, PortInfo};
pub use self::failure::{device_removed, locked_memory_limit, rdma_failure};
pub use self::interface::{host_addresses, interface_with};
pub use self::memory::*;
pub use self::mlx5::no_thread_domain;
pub use self::pd::Pd;
pub use self::qp::{Posting, Qp, QpOwner, QpSettings, QpType};
pub use self::receive::{NewTag, RecvWrChain};
pub use self::send::{Addressing, SendKind, SendWrChain};
pub use self::slot_ring::SlotRange;
pub use self::srq::{Srq, SrqKind, Xrcd};
pub use self::tag_matching::{TagCqe, tag_header};

pub use self::sysfs::{libibverbs_version, parse_cpu_list};
