//! The devices that can be emulated, and how they differ.

use crate::sys::*;

/// What a completion's timestamp holds.
#[derive(Clone, Copy, PartialEq)]
pub enum TimestampKind {
    Ticks,
    /// Ticks, but 65,536 too few whenever the low 16 bits are zero.
    TicksWithLateCarry,
    /// Wall-clock time only, with seconds in the upper half and nanoseconds in the lower.
    PackedRealTime,
    /// The round-trip time instead of a clock reading.
    RoundTrip,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    InfiniBand,
    Roce,
    Iwarp,
}

/// A way in which a device or its driver departs from what a program would expect.
#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    /// An MR must ask for relaxed ordering.
    NeedsRelaxedOrdering,
    /// An MR that asks for relaxed ordering is refused, although the flag is optional.
    RefusesRelaxedOrdering,
    /// `max_qp_wr` counts a send queue's 64-byte blocks, as libmlx5 lays them out.
    SendQueueInBlocks,
    /// A tag-matching SRQ takes a message only while it has [`MIN_TAG_RECEIVES`], and its QPs have no send queue.
    StrictTagMatching,
    /// Tags are advertised, and their SRQ is refused.
    RefusesTagSrq,
    /// Too large an inline size is cut down instead of refused, and over 32 bytes need an SGE for every 16.
    InlineInSges,
    /// Any inline size is granted.
    IgnoresInline,
    /// `max_msg_sz` is 0.
    NoMaxMessage,
    /// The bits of a datagram's `byte_len` above the 14th hold something else.
    UnmaskedDatagramLength,
    /// Although it is iWARP, a write can have immediate data. The receive's `byte_len` is then 0.
    WriteImmediate,
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub vendor_id: u32,
    pub quirks: &'static [Quirk],
    pub thread_domains: bool,
    pub network: Network,
    /// Whether a RoCE port has version 1 GIDs as well as version 2.
    pub roce_v1: bool,
    /// The port's active MTU, if it is not the network's usual one.
    pub active_mtu: Option<ibv_mtu>,
    /// The completion fields that an extended CQ offers; `None` if there is no extended CQ.
    pub wc_flags: Option<u32>,
    /// Fields that cannot be requested with a timestamp, because they share its bytes in the CQE.
    pub excluded_by_timestamp: u32,
    pub cq_flags: u32,
    pub timestamp_kind: TimestampKind,
    pub clock_bits: u32,
    pub clock_khz: u64,
    pub clock_drift_ppm: f64,
    pub clock_query: bool,
    pub max_inline: u32,
    pub srq: bool,
    pub xrc: bool,
    pub tag_matching: bool,
    pub atomics: bool,
    pub dmabuf: bool,
    pub scatter_to_cqe: bool,
    /// Whether `ibv_query_qp_data_in_order` promises that a message's last byte is written last.
    pub data_in_order: bool,
    /// Whether QPs can have the `ibv_wr_*` functions.
    pub wr_builders: bool,
}

pub const MAX_SGE: usize = 4;
pub const MAX_WR: u32 = 32_768;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 30;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const MAX_TAGS: u32 = 127;
pub const MIN_TAG_RECEIVES: u32 = 33;
pub const COMP_VECTORS: u32 = 4;

const TIMESTAMP: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
const WALLCLOCK: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

const MLX5: Profile = Profile {
    name: "mlx5",
    // A locally administered OUI, because programs take vendor 0 for an old Soft-RoCE.
    vendor_id: 0x02_454d,
    quirks: &[],
    thread_domains: true,
    network: Network::InfiniBand,
    roce_v1: true,
    active_mtu: None,
    wc_flags: Some(IBV_CREATE_CQ_SUP_WC_FLAGS),
    excluded_by_timestamp: 0,
    cq_flags: IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
    timestamp_kind: TimestampKind::Ticks,
    clock_bits: 63,
    clock_khz: 156_250,
    clock_drift_ppm: 0.0,
    clock_query: true,
    max_inline: 828,
    srq: true,
    xrc: true,
    tag_matching: true,
    atomics: true,
    dmabuf: true,
    scatter_to_cqe: true,
    data_in_order: true,
    wr_builders: true,
};

const MLX4: Profile = Profile {
    name: "mlx4",
    thread_domains: false,
    wc_flags: Some(IBV_WC_STANDARD_FLAGS | TIMESTAMP),
    excluded_by_timestamp: IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL,
    cq_flags: IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    timestamp_kind: TimestampKind::TicksWithLateCarry,
    clock_bits: 48,
    clock_khz: 427_000,
    clock_drift_ppm: 800.0,
    max_inline: 912,
    dmabuf: false,
    scatter_to_cqe: false,
    data_in_order: false,
    wr_builders: false,
    tag_matching: false,
    ..MLX5
};

const IRDMA: Profile = Profile {
    name: "irdma",
    thread_domains: false,
    network: Network::Roce,
    roce_v1: false,
    wc_flags: Some(IBV_WC_STANDARD_FLAGS | TIMESTAMP | WALLCLOCK),
    timestamp_kind: TimestampKind::RoundTrip,
    clock_bits: 17,
    clock_khz: 0,
    clock_query: false,
    max_inline: 101,
    scatter_to_cqe: false,
    data_in_order: false,
    wr_builders: false,
    srq: false,
    xrc: false,
    tag_matching: false,
    atomics: false,
    ..MLX5
};

const IWARP: Profile = Profile {
    name: "iwarp",
    network: Network::Iwarp,
    wc_flags: None,
    clock_bits: 0,
    max_inline: 80,
    dmabuf: false,
    srq: true,
    ..IRDMA
};

/// A RoCE device with no extended CQs, which the profiles of one quirk start from.
const PLAIN_ROCE: Profile = Profile {
    network: Network::Roce,
    ..IWARP
};

const PROFILES: &[Profile] = &[
    MLX5,
    // The kernel withholds the clock's page from a process whose pages are larger than 4 KiB.
    Profile {
        name: "mlx5-64k",
        clock_query: false,
        ..MLX5
    },
    Profile {
        name: "mlx5-realtime",
        timestamp_kind: TimestampKind::PackedRealTime,
        clock_khz: 1_000_000,
        ..MLX5
    },
    Profile {
        name: "mlx5-strict",
        quirks: &[Quirk::SendQueueInBlocks, Quirk::StrictTagMatching],
        ..MLX5
    },
    Profile {
        name: "mlx5-relaxed-only",
        quirks: &[Quirk::NeedsRelaxedOrdering],
        ..MLX5
    },
    Profile {
        name: "mlx5-roce",
        network: Network::Roce,
        quirks: &[Quirk::RefusesTagSrq],
        ..MLX5
    },
    MLX4,
    IRDMA,
    Profile {
        name: "irdma-gen3",
        wc_flags: Some(IBV_WC_STANDARD_FLAGS & !IBV_WC_EX_WITH_DLID_PATH_BITS | TIMESTAMP),
        timestamp_kind: TimestampKind::Ticks,
        clock_bits: 32,
        clock_khz: 1_000_000,
        srq: true,
        atomics: true,
        ..IRDMA
    },
    Profile {
        name: "irdma-gen3-rtt",
        clock_bits: 32,
        clock_khz: 1_000_000,
        ..IRDMA
    },
    Profile {
        name: "no-stamps",
        wc_flags: Some(IBV_WC_STANDARD_FLAGS),
        ..PLAIN_ROCE
    },
    IWARP,
    Profile {
        name: "irdma-iwarp",
        vendor_id: 0x8086,
        dmabuf: true,
        quirks: &[Quirk::WriteImmediate],
        ..IWARP
    },
    Profile {
        name: "hns",
        vendor_id: 0x19e5,
        quirks: &[Quirk::InlineInSges],
        max_inline: 512,
        wr_builders: true,
        ..PLAIN_ROCE
    },
    Profile {
        name: "mana",
        quirks: &[
            Quirk::NoMaxMessage,
            Quirk::IgnoresInline,
            Quirk::RefusesRelaxedOrdering,
        ],
        srq: false,
        dmabuf: true,
        ..PLAIN_ROCE
    },
    Profile {
        name: "bnxt-re",
        vendor_id: 0x14e4,
        quirks: &[Quirk::UnmaskedDatagramLength],
        roce_v1: true,
        max_inline: 96,
        dmabuf: true,
        wr_builders: true,
        ..PLAIN_ROCE
    },
];

impl Profile {
    pub fn named(name: &str) -> Result<Self, String> {
        let known = || {
            format!(
                "the profiles are {}",
                Vec::from_iter(PROFILES.iter().map(|profile| profile.name)).join(", ")
            )
        };
        PROFILES
            .iter()
            .copied()
            .find(|profile| profile.name == name)
            .ok_or_else(known)
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    /// The SGEs that a send queue can have room for. A WR still has at most [`MAX_SGE`].
    pub fn max_send_sge(&self) -> u32 {
        if self.has(Quirk::InlineInSges) {
            self.max_inline / 16
        } else {
            MAX_SGE as u32
        }
    }

    pub fn is_iwarp(&self) -> bool {
        self.network == Network::Iwarp
    }

    pub fn mtu(&self) -> ibv_mtu {
        self.active_mtu.unwrap_or(match self.network {
            Network::InfiniBand => IBV_MTU_4096,
            _ => IBV_MTU_1024,
        })
    }

    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu()
    }
}
