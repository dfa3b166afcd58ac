//! What goes to standard error.

use crate::compat::perftest::program::Program;
use crate::error::Error;
use crate::output::log;

/// A run's flags, as errors name them, and the options that set them here.
const TRANSLATIONS: &[(&str, &str)] = &[
    ("--ack-timeout", "--qp-timeout"),
    ("--bind", "--bind_source_ip"),
    ("--connections", "--qp"),
    ("--count", "--iters"),
    ("--cpus", "--pin_cores"),
    ("--depth", "--tx-depth"),
    ("--device", "--ib-dev"),
    ("--flow-label", "--flow_label"),
    ("--inline", "--inline_size"),
    ("--peer-device", "the server's --ib-dev"),
    ("--pkey-index", "--pkey_index"),
    ("--post-list", "--post_list"),
    ("--rate", "--rate_limit"),
    ("--relaxed-ordering off", "--disable_pcie_relaxed"),
    ("--sample", "a lower -D or -n"),
    ("--signal-every", "--cq-mod"),
    ("--srq", "--use-srq"),
    ("--transport rc", "-c RC"),
];

/// One line on standard error. The prefix keeps a parser that reads both streams from taking it for a row.
pub fn remark(text: &str) {
    log(&format!("cqtrace: {text}"));
}

pub fn translated(mut text: &str) -> String {
    let mut result = String::new();
    while let Some(start) = text.find("--") {
        let (before, from_flag) = text.split_at(start);
        let known = TRANSLATIONS.iter().find_map(|&(flag, option)| {
            let rest = from_flag.strip_prefix(flag)?;
            let continues = rest.starts_with(|c: char| c.is_alphanumeric() || c == '-' || c == '_');
            (!continues).then_some((option, rest))
        });
        let (option, rest) = known.unwrap_or(from_flag.split_at(2));
        result += before;
        result += option;
        text = rest;
    }
    result + text
}

/// The error, naming perftest's options in place of a run's flags.
pub fn in_perftests_words(error: Error, program: Program) -> Error {
    if error.is_shown() {
        return error;
    }
    let reworded = Error::new(error.kind(), translated(error.message()));
    match error.remedy() {
        Some(remedy) if remedy.contains("`cqtrace serve") && remedy.contains("` there") => reworded.help(format!(
            "start `cqtrace {}` on the server, with the same -p, and with -R only if this end has it",
            program.name()
        )),
        Some(remedy) => reworded.help(translated(remedy)),
        None => reworded,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_flags_are_translated() {
        assert_eq!(
            translated("--depth 9 with --rx-depth 2, --inline_size 3 or --inline --"),
            "--tx-depth 9 with --rx-depth 2, --inline_size 3 or --inline_size --"
        );
    }
}
