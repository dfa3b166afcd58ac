//! The hash behind `--sample`, `--verify` and Poisson arrivals. Both ends must compute the same, so it is part of the protocol.

/// SplitMix64: neighbouring numbers give unrelated results.
#[inline]
pub fn mix(number: u64) -> u64 {
    let mixed = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_splitmix64() {
        assert_eq!(super::mix(0), 0xe220_a839_7b1d_cdaf);
    }
}
