//! Checks the README's examples against the program, and the manual's links.

use std::path::Path;

use crate::support::{Server, World};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(page)).unwrap()
}

/// The indented lines, without their comments.
fn commands(page: &str) -> impl Iterator<Item = &str> {
    page.lines()
        .filter_map(|line| line.strip_prefix("    ")?.split(" # ").next())
        .map(str::trim)
}

#[test]
fn the_manuals_example_is_what_the_saved_run_prints() {
    let world = World::emulated();
    std::fs::copy(
        Path::new(ROOT).join("docs/example.parquet"),
        world.path("example.parquet"),
    )
    .unwrap();
    let report = world.cqtrace("report example.parquet --html t.html --json t.json");
    let report = report.run().succeeds();
    for page in ["README.md", "docs/incidents.md"] {
        let text = read(page);
        let (_, rest) = text.split_once("```text\n").unwrap();
        let (shown, _) = rest.split_once("```").unwrap();
        assert!(shown.contains("The server did not"), "{page}: {shown}");
        assert!(report.stdout.contains(shown), "{page}:\n{}", report.stdout);
    }

    // The server was stopped, so neither the screen nor the page may advise an idle core for that.
    assert!(read(world.path("t.json")).contains("was preempted"));
    for text in [report.stderr, read(world.path("t.html"))] {
        assert!(!text.contains("was preempted"), "{text}");
    }
}

#[test]
fn the_readmes_commands_run() {
    let world = World::emulated();
    let readme = read("README.md");
    let (commands, scripts): (Vec<&str>, Vec<&str>) =
        commands(&readme).partition(|line| line.starts_with("cqtrace "));

    let _server = Server::start(world.command(commands[0]));
    for command in &commands[1..] {
        let mut command = command.replace("node1", world.bed.ipv4());
        if command.starts_with("cqtrace watch") {
            command += " --duration 1s";
        }
        world.command(&command).run().succeeds();
    }
    assert_eq!(world.trace().rows.len(), 160_000);
    assert!(read(world.path("t.html")).contains("<svg"));

    // The scripts need the lab, so only check that CI runs them.
    let ci = read(".ci/run");
    assert!(
        !scripts.is_empty()
            && scripts
                .iter()
                .all(|script| ci.lines().any(|line| line == *script)),
        "{scripts:?}"
    );
}

#[test]
fn the_manuals_links_lead_to_pages_and_headings_that_exist() {
    let manual = std::fs::read_dir(Path::new(ROOT).join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for page in manual
        .filter(|page| page.extension().unwrap() == "md")
        .chain([Path::new(ROOT).join("README.md")])
    {
        for link in read(&page)
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let is_heading = |line: &str| {
                let title = line
                    .trim_start_matches('#')
                    .trim()
                    .to_lowercase()
                    .replace(' ', "-");
                line.starts_with('#')
                    && title.replace(
                        |letter: char| letter != '-' && !letter.is_alphanumeric(),
                        "",
                    ) == heading
            };
            assert!(
                target.exists() && (heading.is_empty() || read(&target).lines().any(is_heading)),
                "{page:?}: {link}"
            );
        }
    }
}
