//! The capabilities of a device's port, to which a plan is fitted. The server sends its own to the
//! client.

use serde::{Deserialize, Serialize};

use crate::choice::choice;

choice! {
    LinkLayer {
        InfiniBand = "InfiniBand",
        Roce = "RoCE",
        Iwarp = "iWARP",
    }
}

choice! {
    PortState {
        Down = "down",
        Initialising = "initialising",
        Armed = "armed",
        Active = "active",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceCaps {
    pub name: String,
    pub iwarp: bool,
    pub mtu: u32,
    /// 0 if the driver does not say, as MANA's does not.
    pub max_message: u32,
    pub max_qp: u32,
    /// As advertised. A send queue may hold fewer.
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    /// 0 if the device has no shared receive queues.
    pub max_srq_wr: u32,
    pub max_inline: u32,
    /// Whether the device accepts a larger inline size and uses less, as hns and MANA do, instead of refusing it.
    pub clamps_inline: bool,
    /// The most inline data to use unasked, where that is less than the device grants.
    pub preferred_inline: Option<u32>,
    pub max_outstanding_reads: u8,
    /// 0 if the device has no tag matching.
    pub max_tags: u32,
    pub comp_vectors: u32,
    pub ud: bool,
    pub xrc: bool,
    pub atomics: bool,
    pub send_immediate: bool,
    pub write_immediate: bool,
}

impl DeviceCaps {
    /// No device inlines more than this.
    pub const MAX_INLINE: u32 = 1024;
}
