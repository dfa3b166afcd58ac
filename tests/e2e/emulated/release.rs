//! What is installed beside the program: completions, man pages, and the checklist for a real NIC.

use crate::support::{Finished, World};

#[test]
fn each_shell_gets_completions_for_the_commands_and_their_flags() {
    let world = World::emulated();
    for shell in ["bash", "zsh", "fish"] {
        let script = world
            .cqtrace(&format!("completions {shell}"))
            .run()
            .succeeds()
            .prints(&["udaddy", "signal-every"]);
        assert!(!script.stdout.contains("man-pages"));
    }
    let complete = "source <($CQTRACE completions bash); COMP_WORDS=(cqtrace run --pattern pi) COMP_CWORD=3; \
                    _cqtrace cqtrace pi --pattern; echo ${COMPREPLY[*]}";
    assert_eq!(
        world.command("bash -c").arg(complete).run().stdout,
        "pingpong\n"
    );
}

#[test]
fn every_command_has_a_man_page_and_help_that_ends_in_examples() {
    let world = World::emulated();
    world.cqtrace("man-pages man").run().succeeds();
    let help = world.cqtrace("--help").run().succeeds().stdout;
    let listed = help
        .lines()
        .skip_while(|&line| line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands: Vec<&str> = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .collect();
    assert!(
        commands.contains(&"run") && help.rsplit("\n\n").next().unwrap().starts_with("Examples:"),
        "{help}"
    );
    for command in commands
        .into_iter()
        .filter(|&command| !["", "help"].contains(&command))
    {
        let page = std::fs::read_to_string(world.path(format!("man/cqtrace-{command}.1"))).unwrap();
        assert!(page.contains("Examples:"), "{command}");
    }
}

fn check_nic(profile: &str) -> Finished {
    let world = World::emulated();
    let script = world
        .command("bash")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/check-nic"));
    let finished = script.profile(profile).run();
    let archive = finished
        .stdout
        .lines()
        .map(str::trim)
        .find(|line| line.ends_with(".tar.gz"))
        .unwrap();
    assert!(std::path::Path::new(archive).is_file());
    finished
}

#[test]
fn the_checklist_passes_a_nic_that_has_everything() {
    let finished =
        check_nic("mlx5")
            .succeeds()
            .prints(&["nic-timestamps ok", "xrc ok", "unexpected-tags ok"]);
    // The emulator stands in for libmlx5 too, so it has no rings to use directly.
    let missing = finished
        .stdout
        .lines()
        .filter(|line| line.contains("not offered"));
    let missing: Vec<_> = missing
        .map(|line| line.split(' ').next().unwrap())
        .collect();
    assert_eq!(missing, ["direct-sends"], "{}", finished.stdout);
}

#[test]
fn the_checklist_tells_a_missing_feature_from_a_false_one() {
    check_nic("irdma-gen3-rtt").exits(1).prints(&[
        "sends ok",
        "xrc not offered",
        "nic-timestamps FAILED",
        "not a clock",
    ]);
}
