//! `cqtrace completions`, and the man pages: both are made from the flags' own descriptions.

use std::path::PathBuf;

use clap::{Args, Command};
use clap_complete::Shell;

use crate::error::{Error, Result};
use crate::output::print;

const EXAMPLES: &str = "\
Examples:
  cqtrace completions bash > ~/.local/share/bash-completion/completions/cqtrace
  cqtrace completions zsh > ~/.zfunc/_cqtrace
  cqtrace completions fish > ~/.config/fish/completions/cqtrace.fish";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct CompletionsArgs {
    /// The shell to complete for
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(self, cli: Command) -> Result<()> {
        // clap's generator would offer hidden commands, so those are removed. It panics if it
        // cannot write, so it writes to memory.
        let shown = cli
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .cloned();
        let mut cli = Command::new("cqtrace")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(shown);
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "cqtrace", &mut script);
        print(&String::from_utf8_lossy(&script))
    }
}

#[derive(Args, Debug)]
pub struct ManPagesArgs {
    /// The folder to write them in, which is created if necessary
    folder: PathBuf,
}

impl ManPagesArgs {
    pub fn run(self, cli: Command) -> Result<()> {
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(cli, &self.folder))
            .map_err(|cause| {
                Error::failed(format!(
                    "cannot write man pages in {}: {cause}",
                    self.folder.display()
                ))
                .help("choose a folder that you can write")
            })
    }
}
