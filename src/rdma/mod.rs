//! Owned, safe handles to rdma_cm and verbs objects. Each keeps alive what it was made from, so
//! dropping them in any order destroys them in the order that the libraries require.
#![allow(unsafe_code)]

mod address;

mod cm;
mod cm_channel;
mod cm_event;
mod completion;
mod cq;
mod device;
mod failure;
mod memory;
mod probe;
mod qp;
mod quirks;
mod readers;
mod receive;
mod send;

mod sysfs;

pub use self::quirks::abandon_requests;

pub use self::address::{DeviceName, LocalAddress, lookup_host, no_rdma_address};
pub use self::cm::{CmId, ConnectParams, IdKey, Service};
pub use self::cm_channel::EventChannel;
pub use self::cm_event::{CmEvent, CmEventKind, DatagramPeer};
pub use self::completion::{Completion, Completions, CqeExtras, CqeFields};
pub use self::cq::{CompChannel, Cq, CqFormat, CqSettings};
pub use self::device::Device;
pub use self::failure::{device_removed, locked_memory_limit, rdma_failure};
pub use self::memory::{Access, MemoryRegion, Pd, RemoteMr};
pub use self::qp::{AddressHandle, Qp, QpSettings, Srq, SrqKind, Xrcd};
pub use self::receive::{NewTag, RecvWrChain};
pub use self::send::{SendKind, SendWrChain};

pub use self::sysfs::{Counters, libibverbs_version, parse_cpu_list};
