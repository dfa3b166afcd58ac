//! The rules of `docs/code-structure.md` that the compiler does not check.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each list starts with its lowest module.
const SHARED: &[&str] = &[
    "splitmix", "choice", "error", "units", "os", "plan", "clock", "trace",
];
const MEASURING: &[&str] = &["sys", "rdma", "engine", "connect", "peer"];
const REPORTING: &[&str] = &["explain", "stats", "output", "report"];
const JOBS: &[&str] = &["intervals", "compat", "sweep", "mesh", "check", "watch"];
const TOP: &[&str] = &["cli", "internals", "lib", "main"];

fn may_use(module: &str, used: &str) -> bool {
    if used == "sys" {
        return ["sys", "rdma", "internals"].contains(&module);
    }
    let order = if MEASURING.contains(&module) {
        [SHARED, MEASURING].concat()
    } else if REPORTING.contains(&module) {
        [SHARED, REPORTING].concat()
    } else {
        [SHARED, MEASURING, REPORTING, JOBS, TOP].concat()
    };
    let level = order
        .iter()
        .position(|&name| name == module)
        .unwrap_or_else(|| panic!("give src/{module} a layer"));
    order[..=level].contains(&used)
}

struct SourceFile {
    path: PathBuf,
    module: String,
    /// Without comments.
    code: String,
}

fn collect(folder: &Path, paths: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            collect(&path, paths);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            paths.push(path);
        }
    }
}

fn source_files() -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut paths = Vec::new();
    collect(&root, &mut paths);
    assert!(paths.len() > 100);
    let read = |full: PathBuf| {
        let text = fs::read_to_string(&full).unwrap();
        let path = full.strip_prefix(&root).unwrap().to_owned();
        let module = path
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs")
            .to_owned();
        let lines: Vec<&str> = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        SourceFile {
            path,
            module,
            code: lines.join("\n"),
        }
    };
    paths.into_iter().map(read).collect()
}

fn leading_identifier(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .next()
        .unwrap()
}

/// The names after `crate::`, or in the braces after it.
fn used_modules(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(list) => names.extend(
                list.split('}')
                    .next()
                    .unwrap()
                    .split(',')
                    .map(|item| leading_identifier(item.trim())),
            ),
            None => names.push(leading_identifier(rest)),
        }
    }
    names.retain(|&name| !name.is_empty() && name != "seeded_cases");
    names
}

#[test]
fn each_module_uses_only_those_below_it_and_the_halves_do_not_meet() {
    assert_eq!(
        used_modules("use crate::{mesh, os::spawn}; crate::rdma::Qp"),
        ["mesh", "os", "rdma"]
    );
    assert!(may_use("peer", "trace") && may_use("sweep", "peer"));
    for (module, used) in [
        ("peer", "stats"),
        ("output", "rdma"),
        ("trace", "engine"),
        ("rdma", "peer"),
        ("cli", "sys"),
    ] {
        assert!(!may_use(module, used));
    }

    let mut violations = Vec::new();
    for file in source_files() {
        // This unit test makes CQEs by hand.
        let is_exempt = |used| used == "sys" && file.path.ends_with("journal/round_trip.rs");
        for used in used_modules(&file.code) {
            if !may_use(&file.module, used) && !is_exempt(used) {
                violations.push(format!("{} uses {used}", file.path.display()));
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn no_two_types_share_a_name() {
    let mut places = BTreeMap::<String, Vec<PathBuf>>::new();
    for file in source_files() {
        for line in file.code.lines() {
            let line = line
                .trim_start_matches("pub(super) ")
                .trim_start_matches("pub(crate) ")
                .trim_start_matches("pub ");
            if let Some(("struct" | "enum" | "trait" | "type", rest)) = line.split_once(' ') {
                places
                    .entry(leading_identifier(rest).to_owned())
                    .or_default()
                    .push(file.path.clone());
            }
        }
    }
    assert!(places.contains_key("Qp"));
    places.retain(|_, files| files.len() > 1);
    assert_eq!(places, BTreeMap::new());
}
