//! `cqtrace devices` on each of the emulator's profiles, against the table in `docs/emulator.md`.

use serde_json::{Value, json};

use crate::support::{Command, World};

fn survey(command: Command) -> Value {
    serde_json::from_str(&command.run().stdout).unwrap()
}

#[test]
fn each_profile_has_the_features_that_it_models() {
    let world = World::emulated();
    let keys = [
        "extended_cq",
        "nic_timestamps",
        "wallclock_timestamps",
        "ud",
        "srq",
        "xrc",
        "tag_matching",
        "atomics",
    ];
    for (profile, expected, bits, inline) in [
        ("mlx5", "yyyyyyyy", Some(63), 828),
        ("mlx5-realtime", "y-yyyyyy", Some(63), 828),
        ("mlx4", "yy-yyy-y", Some(48), 912),
        ("irdma", "y--y----", None, 101),
        ("irdma-gen3", "yy-yy--y", Some(32), 101),
        ("iwarp", "----y---", None, 80),
    ] {
        let device = &survey(world.cqtrace("devices --json").profile(profile))["devices"][0];
        let features = &device["features"];
        let found: String = keys
            .iter()
            .map(|&key| if features[key] == true { 'y' } else { '-' })
            .collect();
        assert_eq!(
            (
                found.as_str(),
                features["clock"]["bits"].as_u64(),
                &device["limits"]["max_inline"]
            ),
            (expected, bits, &json!(inline)),
            "{profile}"
        );
    }
}

#[test]
fn the_clocks_rate_is_measured_where_it_can_be_read() {
    let world = World::emulated();
    let features = |profile| {
        survey(world.cqtrace("devices --json").profile(profile))["devices"][0]["features"].take()
    };
    let clock = features("mlx4")["clock"].take();
    assert_eq!(clock["advertised_hz"], 427_000_000);
    let ppm = (clock["measured_hz"].as_f64().unwrap() / 427e6 - 1.0) * 1e6;
    assert!((600.0..1000.0).contains(&ppm), "{ppm}");

    let features = features("irdma-gen3");
    assert!(features["clock"]["measured_hz"].is_null());
    assert_eq!(features["completion_fields"]["dlid-path-bits"], false);
}

#[test]
fn a_device_that_cannot_be_opened_is_an_obstacle_and_fails_the_command() {
    let denied = World::emulated()
        .cqtrace("devices")
        .nic("FAULT", "fail-call=2:errno=13")
        .run();
    denied.exits(1).prints(&[
        "Set-up problems",
        "cannot open emulated_mlx5",
        "access to /dev/infiniband",
    ]);
}
