//! For the tests that speak the protocol themselves, set up its queues or check the bindings, and for the fuzzers.

pub use crate::connect::{DialOutcome, DialRequest, Dialer, Route};
pub use crate::engine::{
    Capture, ChannelSettings, Core, MessageChannel, QpRole, RunContext, WorkerSetup,
};
pub use crate::os::wait_for_input;
pub use crate::peer::protocol::decode_untrusted;
pub use crate::plan::{CqSharing, DeviceCaps, RelaxedOrdering, Request, Transport, Verb, Wait};
pub use crate::rdma::{
    Access, Addressing, CmEvent, CmEventKind, CmId, Completions, Cq, CqFormat, CqSettings,
    CqeFields, Device, DeviceName, EventChannel, HandPath, MemoryRegion, Pd, PortSpace, Posting,
    Qp, QpOwner, QpPort, QpSettings, QpType, RecvWrChain, ScatterToCqe, SendKind, SendWrChain,
    SlotRange, parse_cpu_list,
};
pub use crate::trace::{RecordStore, WcStatus, join_untrusted};

pub mod sys {
    pub use crate::sys::*;
}
