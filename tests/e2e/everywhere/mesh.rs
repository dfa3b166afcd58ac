//! A small mesh on any device.

use crate::support::{World, number};

#[test]
fn four_ranks_measure_every_ordered_pair() {
    let world = World::new();
    let rank = |rank: usize| {
        let mesh = world.cqtrace(
            "mesh --pattern pingpong -C 20 --wait event --timeout 30s --out m \
             --require messages==20",
        );
        mesh.env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", "4")
            .spawn()
    };
    let outputs = [0, 1, 2, 3]
        .map(rank)
        .map(|rank| rank.finish().succeeds().stdout);
    assert!(
        outputs[0].contains("median round trip") && outputs[1..].concat().is_empty(),
        "{outputs:?}"
    );

    let rows = world.sheet("m/summary.csv");
    let pairs = (0..4).flat_map(|from| (0..4).map(move |to| (f64::from(from), f64::from(to))));
    let found = rows
        .iter()
        .map(|row| (number(row, "from"), number(row, "to")));
    assert_eq!(
        Vec::from_iter(found),
        Vec::from_iter(pairs.filter(|(from, to)| from != to))
    );
    for row in &rows {
        assert_eq!((&*row["status"], &*row["require"]), ("complete", "met"));
        assert!(number(row, "p50_ns") > 0.0);
    }
}
