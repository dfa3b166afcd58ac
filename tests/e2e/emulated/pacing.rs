//! A paced, timed run whose sender is frozen until after the duration has passed.

use std::time::Duration;

use crate::support::{Finished, World};

/// Runs 200 paced messages, and freezes the sender for `pause` after the first 100.
fn run_paused_for(world: &World, pause: Duration) -> Finished {
    let server = world.serve("");
    let limit = "--require tx.scheduled_latency.p99<20ms";
    let client = world.client(
        &server,
        &format!("--pattern stream -S 777 --rate 1k --duration 200ms --wait event {limit}"),
    );
    let client = client.nic("FAULT", "signal=100:len=777:number=19").spawn();
    client.wait_until_stopped();
    client.pause(pause);
    client.finish()
}

#[test]
fn what_fell_due_during_a_stall_is_still_sent_and_shows_it() {
    let world = World::emulated();
    run_paused_for(&world, Duration::from_millis(150))
        .exits(3)
        .prints(&["from scheduled time", "took up to"]);
    assert!(
        world
            .trace()
            .seqs("server", "rx", "ok")
            .into_iter()
            .eq(0..200)
    );
}

#[test]
fn what_is_never_sent_is_counted_and_the_schedule_is_not_judged() {
    let world = World::emulated();
    let finished = run_paused_for(&world, Duration::from_millis(1200))
        .exits(1)
        .says(&["cannot be judged"]);
    let unsent = 200 - world.trace().stream("client", "tx").len();
    finished.says(&[&format!("never sent about {unsent} messages")]);
}
