//! Man pages and shell completions from a command's definition, for `packaging/install`.

#![forbid(unsafe_code)]

use std::{env, fs, io};

use clap::Command;
use clap_complete::Shell;

/// If the only argument is `--write-manuals`, fills the working directory with them and exits.
pub fn offer(command: impl FnOnce() -> Command) {
    if env::args_os().skip(1).eq(["--write-manuals"]) {
        let written = write(command()).inspect_err(|error| eprintln!("cannot write the manuals: {error}"));
        std::process::exit(written.is_err().into());
    }
}

fn write(mut command: Command) -> io::Result<()> {
    let name = command.get_name().replace(' ', "-");
    clap_mangen::generate_to(command.clone().display_name(&name), ".")?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::write(format!("{name}.{shell}"), script)?;
    }
    Ok(())
}
