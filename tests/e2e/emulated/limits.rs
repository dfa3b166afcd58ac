//! `--max-time` limits the time spent moving messages. Set-up and handing over the records do not
//! count towards it.

use crate::support::{World, seconds};

#[test]
fn a_run_may_last_as_long_as_the_limit() {
    let world = World::emulated();
    let limit = seconds(2);
    let server = world.serve(&format!("--max-time {limit}"));
    world.run(
        &server,
        &format!("--duration {limit} --rate 100 --wait event"),
    );
}

#[test]
fn records_are_handed_over_past_the_limit_for_as_long_as_they_move() {
    let world = World::emulated();
    let server = world.serve(&format!("--max-time {}", seconds(2)));
    // With this delay the control connection carries 1.3 MB a second, and the server's records are 10 MB.
    let flags = format!(
        "--pattern stream -c 4 -C 25k -S 8 --depth 4k --wc-fields --wait event --timeout {}",
        seconds(2)
    );
    world
        .client(&server, &flags)
        .nic("DELAY_NS", "100000000")
        .run()
        .succeeds();
    assert_eq!(world.trace().stream("server", "rx").len(), 100_000);
}
