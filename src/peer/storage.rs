//! Chooses where an end keeps its own records, and how much memory that takes.

use super::limits::MemoryShare;
use crate::engine::Footprint;
use crate::plan::Plan;
use crate::trace::{MAX_IN_MEMORY, PoolShape, Ring};

const MAX_POOL_BYTES: u64 = 64 << 20;
const MIN_POOL_BYTES: u64 = 512 << 10;
/// A paced run's pool holds this many seconds of records, which is how far the disk may fall behind.
const POOL_SECONDS: u64 = 4;
/// A server's runs divide this among their pools, since they divide its link too.
const SHARED_POOL_BYTES: u64 = 256 << 20;
const MAX_RING_BYTES: u64 = 128 << 20;
/// A paced run's ring holds this many seconds of records, and those of a stall as long as its timeout.
const RING_SECONDS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    InMemory {
        bytes: u64,
    },
    Spooled(PoolShape),
    /// Another thread copies the records to a ring as they are written. They are spooled too, unless the run is a watch.
    Followed {
        pool: PoolShape,
        ring_bytes: u64,
    },
}

impl Storage {
    pub fn choose(
        plan: &Plan,
        footprint: &Footprint,
        share: MemoryShare,
        is_followed: bool,
    ) -> Self {
        if footprint.journals == 0 && !is_followed {
            return Self::InMemory { bytes: 0 };
        }
        let spare = share
            .available
            .saturating_sub(footprint.buffers.saturating_add(footprint.queues));
        let needed = footprint
            .records_per_second
            .map_or(u64::MAX, |bytes| bytes.saturating_mul(POOL_SECONDS));
        let wanted = needed
            .min(SHARED_POOL_BYTES / share.runs.max(1))
            .min(spare / 2);
        let pool = PoolShape::new(
            footprint.journals,
            wanted.clamp(MIN_POOL_BYTES, MAX_POOL_BYTES),
        );
        if is_followed {
            let seconds = RING_SECONDS + plan.timeout().as_secs();
            let wanted = (footprint.records_per_second)
                .map_or(u64::MAX, |bytes| bytes.saturating_mul(seconds))
                .min(MAX_RING_BYTES.min(spare / 4));
            let ring_bytes = wanted.max(Ring::min_bytes(footprint.journals));
            return Self::Followed { pool, ring_bytes };
        }

        // Spooling costs a slow run next to nothing, so it leaves the memory of a busy server to the fast ones.
        let gives_way = needed <= MIN_POOL_BYTES && share.taken_by_others > SHARED_POOL_BYTES;
        let max_in_memory = if plan.count.is_none() || gives_way {
            0
        } else {
            MAX_IN_MEMORY.min(spare)
        };
        match footprint.records {
            Some(bytes) if bytes <= max_in_memory.max(pool.bytes()) => Self::InMemory { bytes },
            _ => Self::Spooled(pool),
        }
    }

    /// The pool, if its chunks go to a spool.
    pub fn spooled_pool(self, plan: &Plan) -> Option<PoolShape> {
        match self {
            Self::Spooled(pool) | Self::Followed { pool, .. } if !plan.watch => Some(pool),
            _ => None,
        }
    }

    pub fn memory_bytes(self) -> u64 {
        match self {
            Self::InMemory { bytes } => bytes,
            Self::Spooled(pool) => pool.bytes(),
            // A window's records are copied out of the ring.
            Self::Followed { pool, ring_bytes } => pool.bytes() + 2 * ring_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const AMPLE: MemoryShare = MemoryShare {
        available: 1 << 40,
        taken_by_others: 0,
        runs: 1,
    };

    /// With 64 bytes of records for each message and its reply.
    fn storage(plan: &Plan, share: MemoryShare) -> Storage {
        let footprint = Footprint {
            buffers: MIB,
            in_gpu: 0,
            outside_cgroup: 0,
            queues: 0,
            records: plan.max_count().map(|count| 64 * count),
            records_per_second: plan.rate.map(|rate| 64 * rate as u64),
            journals: 2,
        };
        Storage::choose(plan, &footprint, share, false)
    }

    fn timed(seconds: u64, rate: Option<f64>) -> Plan {
        Plan {
            duration_ns: Some(seconds * 1_000_000_000),
            rate,
            ..Plan::default()
        }
    }

    #[test]
    fn a_thousand_slow_senders_need_less_than_a_gibibyte_however_long_they_run() {
        let counted = Plan {
            count: Some(360_000),
            rate: Some(100.0),
            ..Plan::default()
        };
        for plan in [timed(4, Some(100.0)), timed(86_400, Some(100.0)), counted] {
            let mut taken_by_others = 0;
            for runs in 1..=1000 {
                taken_by_others += storage(
                    &plan,
                    MemoryShare {
                        taken_by_others,
                        runs,
                        ..AMPLE
                    },
                )
                .memory_bytes();
            }
            assert!(
                taken_by_others < 1024 * MIB,
                "{taken_by_others} for {plan:?}"
            );
        }
    }

    #[test]
    fn a_fast_run_has_the_whole_pool_or_all_of_its_records_in_memory() {
        for plan in [timed(10, None), timed(10, Some(1e6))] {
            assert_eq!(
                storage(&plan, AMPLE),
                Storage::Spooled(PoolShape::new(2, 64 * MIB))
            );
        }
        let counted = Plan {
            count: Some(5_000_000),
            ..Plan::default()
        };
        assert_eq!(
            storage(&counted, AMPLE),
            Storage::InMemory { bytes: 320_000_000 }
        );
        assert_eq!(
            storage(
                &counted,
                MemoryShare {
                    available: 41 * MIB,
                    ..AMPLE
                }
            )
            .memory_bytes(),
            20 * MIB
        );
    }
}
