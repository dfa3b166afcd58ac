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

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub network: Network,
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
    /// Whether small sends take the path of `wire::express`, and time is not modelled.
    pub express: bool,
}

pub const MAX_SGE: usize = 4;
pub const MAX_WR: u32 = 32_768;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 30;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const MAX_TAGS: u32 = 127;
pub const COMP_VECTORS: u32 = 4;

const TIMESTAMP: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
const WALLCLOCK: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

const MLX5: Profile = Profile {
    name: "mlx5",
    network: Network::InfiniBand,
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
    express: false,
};

const MLX4: Profile = Profile {
    name: "mlx4",
    wc_flags: Some(IBV_WC_STANDARD_FLAGS | TIMESTAMP),
    excluded_by_timestamp: IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL,
    cq_flags: IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    timestamp_kind: TimestampKind::TicksWithLateCarry,
    clock_bits: 48,
    clock_khz: 427_000,
    clock_drift_ppm: 800.0,
    max_inline: 912,
    tag_matching: false,
    ..MLX5
};

const IRDMA: Profile = Profile {
    name: "irdma",
    network: Network::Roce,
    wc_flags: Some(IBV_WC_STANDARD_FLAGS | TIMESTAMP | WALLCLOCK),
    timestamp_kind: TimestampKind::RoundTrip,
    clock_bits: 17,
    clock_khz: 0,
    clock_query: false,
    max_inline: 101,
    srq: false,
    xrc: false,
    tag_matching: false,
    atomics: false,
    ..MLX5
};

const NULL_EXTENDED: Profile = Profile {
    name: "null-extended",
    wc_flags: Some(IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_TM_INFO),
    clock_bits: 0,
    clock_khz: 0,
    clock_query: false,
    express: true,
    ..MLX5
};

const PROFILES: [Profile; 10] = [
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
        name: "iwarp",
        network: Network::Iwarp,
        wc_flags: None,
        clock_bits: 0,
        max_inline: 80,
        srq: true,
        ..IRDMA
    },
    Profile {
        name: "null",
        wc_flags: None,
        ..NULL_EXTENDED
    },
    NULL_EXTENDED,
];

impl Profile {
    pub fn named(name: &str) -> Result<Self, String> {
        let known = || {
            format!(
                "the profiles are {}",
                PROFILES.map(|profile| profile.name).join(", ")
            )
        };
        PROFILES
            .into_iter()
            .find(|profile| profile.name == name)
            .ok_or_else(known)
    }

    pub fn is_iwarp(&self) -> bool {
        self.network == Network::Iwarp
    }

    pub fn mtu(&self) -> ibv_mtu {
        if self.network == Network::InfiniBand {
            IBV_MTU_4096
        } else {
            IBV_MTU_1024
        }
    }

    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu()
    }
}
