//! For the tests that speak the protocol themselves or check the bindings, and for the fuzzers.

pub use crate::connect::{DialOutcome, DialRequest, Dialer, Route};
pub use crate::engine::{ChannelSettings, MessageChannel};
pub use crate::os::wait_for_input;
pub use crate::peer::protocol::decode_untrusted;
pub use crate::rdma::{
    CmEvent, CmEventKind, CmId, Device, DeviceName, EventChannel, Pd, PortSpace, QpOwner, QpType,
    parse_cpu_list,
};
pub use crate::trace::{WcStatus, join_untrusted};

pub mod sys {
    pub use crate::sys::*;
}
