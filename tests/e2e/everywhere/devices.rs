//! `cqtrace devices`, against what is known of each test bed's device.

use serde_json::{Value, json};

use crate::support::{TestBed, World};

#[test]
fn the_beds_device_is_described_as_it_is() {
    let world = World::new();
    let shown = world.cqtrace("devices --json d.json").run().succeeds();
    let survey: Value =
        serde_json::from_slice(&std::fs::read(world.path("d.json")).unwrap()).unwrap();
    let (name, link, offered): (_, _, &[&str]) = match world.bed {
        TestBed::Emulator => (
            "emulated_mlx5",
            "InfiniBand",
            &[
                "extended_cq",
                "nic_timestamps",
                "ud",
                "srq",
                "xrc",
                "tag_matching",
                "atomics",
                "immediates",
            ],
        ),
        TestBed::Rxe => (
            "rxe0",
            "RoCE",
            &["extended_cq", "ud", "srq", "atomics", "immediates"],
        ),
        TestBed::Siw => ("siw0", "iWARP", &["srq"]),
    };
    let device = &survey["devices"][0];
    let port = &survey["devices"][0]["ports"][0];
    assert_eq!(
        json!([device["name"], port["link"], port["state"]]),
        json!([name, link, "active"])
    );
    for address in [world.bed.ipv4(), world.bed.ipv6()] {
        assert!(
            port["addresses"]
                .as_array()
                .unwrap()
                .contains(&json!(address)),
            "{port}"
        );
    }
    for feature in [
        "extended_cq",
        "nic_timestamps",
        "ud",
        "srq",
        "xrc",
        "tag_matching",
        "atomics",
        "immediates",
    ] {
        assert_eq!(
            device["features"][feature],
            offered.contains(&feature),
            "{feature}"
        );
    }
    assert_eq!(device["features"]["completion_fields"]["byte-len"], true);
    assert_eq!(
        device["features"]["completion_fields"]["timestamp"],
        world.bed == TestBed::Emulator
    );
    let rc = &device["limits"]["send_queues"]["rc"];
    assert_eq!(rc["max_inline"], device["limits"]["max_inline"]);
    assert!(rc["max_depth"].as_u64().unwrap() >= 16_384, "{rc}");
    shown.prints(&[
        &format!("{name}:1 active {link}"),
        world.bed.ipv4(),
        "software device",
    ]);
}

#[test]
fn a_low_locked_memory_limit_is_an_obstacle_with_its_remedy() {
    let world = World::new();
    // Root is exempt from RLIMIT_MEMLOCK unless it drops CAP_IPC_LOCK.
    let is_root =
        std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap()) == 0;
    let drop_capability = if is_root {
        "setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock"
    } else {
        ""
    };
    let shown = world
        .command(&format!(
            "{drop_capability} prlimit --memlock=65536 cqtrace devices"
        ))
        .run();
    shown.prints(&[
        "Set-up problems",
        "the locked-memory limit is 64 KiB",
        "ulimit -l unlimited",
    ]);
}
