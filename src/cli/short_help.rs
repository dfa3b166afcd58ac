//! What `-h` shows of the commands that have many flags. `--help` and the man pages have them all.

use clap::Command;

/// For each command, the flags that most people use.
const COMMON_FLAGS: [(&str, &str); 5] = [
    (
        "run",
        "connections count size duration pattern op rate connect loopback device csv html interval",
    ),
    (
        "check",
        "paths probe-tos json html prometheus connect tos port device",
    ),
    (
        "watch",
        "keep keep-size prometheus interval intervals size duration pattern rate connect port device",
    ),
    (
        "sweep",
        "out repeat dry-run connections count size duration pattern op rate connect loopback device",
    ),
    (
        "mesh",
        "out topology rails subnet require count size duration pattern op connect device",
    ),
];

/// Hides the other flags from `-h`. It is only for parsing, since a man page would lose their text.
pub fn shortened(commands: Command) -> Command {
    commands.mut_subcommands(|command| {
        let mut lists = COMMON_FLAGS.iter();
        let Some((_, common)) = lists.find(|(name, _)| *name == command.get_name()) else {
            return command;
        };
        command.mut_args(|arg| {
            let is_rare = |flag| !common.split(' ').any(|it| it == flag);
            let is_hidden = arg.get_long().is_some_and(is_rare);
            arg.hide_short_help(is_hidden)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_help_has_the_common_flags_and_the_long_help_the_rest() {
        let mut commands = shortened(crate::cli::all_commands());
        for (name, common) in COMMON_FLAGS {
            let command = commands.find_subcommand_mut(name).unwrap();
            let (short, long) = (command.render_help(), command.render_long_help());
            let (short, long) = (short.to_string(), long.to_string());
            for flag in common.split(' ') {
                assert!(short.contains(&format!(" --{flag} ")), "{name}: {flag}");
            }
            assert!(!short.contains("--gid-index") && long.contains("--gid-index"));
        }
    }
}
