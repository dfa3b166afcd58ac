//! Checks the README's examples against the program, and the manual's links.

use std::path::Path;

use crate::support::{Server, World};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(page)).unwrap()
}

/// The indented lines, without their comments.
fn examples(page: &str) -> impl Iterator<Item = &str> {
    page.lines()
        .filter_map(|line| line.strip_prefix("    ")?.split(" # ").next())
        .map(str::trim)
}

#[test]
fn the_readmes_commands_run_and_print_what_it_shows() {
    let world = World::emulated();
    let readme = read("README.md");
    let (commands, others): (Vec<&str>, Vec<&str>) =
        examples(&readme).partition(|line| line.starts_with("cqtrace "));
    let (scripts, shown): (Vec<&str>, Vec<&str>) = others
        .into_iter()
        .partition(|line| line.starts_with("scripts/"));

    let _server = Server::start(world.command(commands[0]));
    let run = |command: &&str| {
        world
            .command(&command.replace("node1", world.bed.ipv4()))
            .run()
            .succeeds()
            .stdout
    };
    let printed: String = commands[1..].iter().map(run).collect();
    assert_eq!(world.trace().rows.len(), 160_000);
    assert!(read(world.path("t.html")).contains("<svg"));

    // Compare only the labels, since the figures differ from run to run.
    let labels: Vec<&str> = shown
        .iter()
        .flat_map(|line| line.split("  "))
        .map(str::trim)
        .collect();
    let labels: Vec<&str> = labels
        .into_iter()
        .filter(|cell| cell.starts_with(char::is_alphabetic))
        .collect();
    assert!(labels.len() > 10, "{labels:?}");
    for label in labels {
        assert!(printed.contains(label), "`{label}` is not in:\n{printed}");
    }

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
