//! A link's speed.

use std::fs;
use std::path::Path;

/// Each value of `active_width`, and its number of lanes.
const LANES_BY_WIDTH: [(u8, u64); 5] = [(1, 1), (2, 4), (4, 8), (8, 12), (16, 2)];
/// One lane's Mb/s for each bit of `active_speed`: SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
const LANE_MEGABITS: [u64; 8] = [
    2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
];
/// The kernel reports any faster link, such as XDR, with this `active_speed` too.
const SPEED_NDR: u8 = 128;

/// `rate_file` is the port's `rate` in sysfs. It is read only for NDR and above, because it shows an unknown speed as SDR.
pub fn bits_per_second(active_width: u8, active_speed: u8, rate_file: &Path) -> Option<u64> {
    if active_speed == SPEED_NDR
        && let Some(rate) = read_rate(rate_file)
    {
        return Some(rate);
    }
    let (_, lanes) = LANES_BY_WIDTH
        .into_iter()
        .find(|&(code, _)| code == active_width)?;
    Some(lanes * LANE_MEGABITS.get(active_speed.trailing_zeros() as usize)? * 1_000_000)
}

/// The file has a line such as `800 Gb/sec (4X XDR)`.
fn read_rate(file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    (gigabits > 0.0).then_some((gigabits * 1e9) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xdr_port_is_not_taken_for_ndr_nor_an_unknown_speed_for_sdr() {
        const FOUR_LANES: u8 = 2;
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("rate");
        let gigabits = |speed| Some(bits_per_second(FOUR_LANES, speed, &file)? / 1_000_000_000);
        assert_eq!(gigabits(SPEED_NDR), Some(400));
        fs::write(&file, "800 Gb/sec (4X XDR)\n").unwrap();
        assert_eq!(gigabits(SPEED_NDR), Some(800));
        fs::write(&file, "10 Gb/sec (4X SDR)\n").unwrap();
        assert_eq!([gigabits(0), gigabits(32)], [None, Some(100)]);
    }
}
