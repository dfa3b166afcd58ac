//! Better advice than clap's for two common mistakes: using perftest's flags, and giving `run` a
//! list.

use clap::error::{ContextKind, ErrorKind};

use crate::error::Error;

const FROM_PERFTEST: [(&[&str], &str); 16] = [
    (&["-s"], "use -S"),
    (&["-n", "--iters"], "use -C"),
    (&["-D"], "use --duration"),
    (&["-q", "--qp"], "use -c"),
    (&["-r"], "use --rx-depth"),
    (&["--tx-depth"], "use --depth"),
    (&["-I", "--inline_size"], "use --inline"),
    (&["-l", "--post_list"], "use --post-list"),
    (&["-Q", "--cq-mod"], "use --signal-every"),
    (&["-e", "--events"], "use --wait event"),
    (&["-i", "--ib-port", "--ib-dev"], "use -d NAME:PORT"),
    (&["--disable_pcie_relaxed"], "use --relaxed-ordering off"),
    (&["--connection"], "use --transport"),
    (&["-x"], "use --gid-index, with --connect tcp"),
    (&["-m"], "use --mtu, with --connect tcp"),
    (
        &["-F", "-R", "--rdma_cm", "--report_gbits", "--ipv6"],
        "leave it out, since it is not needed",
    ),
];

/// A clearer error in place of clap's, if there is one. `command` is the subcommand's name.
pub fn clearer_error(refusal: &clap::Error, command: &str) -> Option<Error> {
    let context = |kind| refusal.get(kind).map(ToString::to_string);
    let flag = context(ContextKind::InvalidArg)
        .filter(|_| ["run", "sweep", "mesh", "watch"].contains(&command))?;
    if refusal.kind() == ErrorKind::UnknownArgument {
        let (_, advice) = FROM_PERFTEST
            .iter()
            .find(|(theirs, _)| theirs.contains(&flag.as_str()))?;
        return Some(
            Error::usage(format!("{flag} is a flag of perftest's, not of cqtrace's")).help(
                format!("{advice}; `cqtrace ib_write_bw` and its like take perftest's flags"),
            ),
        );
    }
    let value = context(ContextKind::InvalidValue)?.to_lowercase();
    let advice = match flag.split(' ').next()? {
        "--connections" if ["rc", "ud", "xrc"].contains(&value.as_str()) => {
            format!("use --transport {value}")
        }
        "--size" | "--connections" | "--count" | "--depth" | "--rate" | "--transport" | "--op"
        | "--pattern"
            if command == "run"
                && (value.contains("..") || value.split(',').skip(1).any(|next| next != "000")) =>
        {
            "for a list or a range, use `cqtrace sweep --out DIR`".to_owned()
        }
        _ => return None,
    };
    Some(Error::usage(format!("{flag} cannot be '{value}'")).help(advice))
}
