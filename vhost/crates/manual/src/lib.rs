//! Man pages and shell completion, made from a program's own flags so that they cannot drift.

#![forbid(unsafe_code)]

use clap::{Command, Parser};
use clap_complete::Shell;
use std::path::Path;
use std::{env, fs, io, process};

/// `Parser::parse`, except that `PROGRAM --write-manual DIR` calls [`write`] and exits.
pub fn parse<Flags: Parser>() -> Flags {
    if let [_, flag, share] = env::args_os().collect::<Vec<_>>().as_slice()
        && flag == "--write-manual"
    {
        if let Err(error) = write(Flags::command(), share.as_ref()) {
            eprintln!("cannot write the manual in {}: {error}", share.display());
            process::exit(1);
        }
        process::exit(0);
    }
    Flags::parse()
}

/// Writes the files where Debian looks for them, under a folder such as `/usr/share`.
pub fn write(command: Command, share: &Path) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    let name = command.get_name().to_owned();
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        // The bash generator spells a hyphenated program's subcommands in two ways, and so never
        // matches them.
        let script = String::from_utf8_lossy(&script)
            .replace(&name.replace('-', "__subcmd__"), &name.replace('-', "__"));
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(file), script)?;
    }
    Ok(())
}
