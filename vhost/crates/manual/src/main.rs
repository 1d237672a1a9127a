//! `penstock-manual DIR`: writes the manual of a program that is not in Rust, from the JSON
//! description on its input that `appliance/debian/describe-cli` prints.

#![forbid(unsafe_code)]

use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, Command, ValueHint};
use serde::Deserialize;
use std::error::Error;

#[derive(Deserialize)]
struct Description {
    name: String,
    help: String,
    parameters: Vec<Parameter>,
    commands: Vec<Description>,
}

#[derive(Deserialize)]
struct Parameter {
    id: String,
    /// As typed, such as `-r` and `--rpc-socket`. A positional argument has none.
    flags: Vec<String>,
    help: String,
    /// A switch has none.
    value_name: Option<String>,
    choices: Vec<String>,
    is_path: bool,
    required: bool,
    repeats: bool,
}

impl From<Description> for Command {
    fn from(from: Description) -> Self {
        Command::new(from.name)
            .about(from.help.lines().next().unwrap_or_default().to_owned())
            .long_about(from.help)
            .subcommand_required(!from.commands.is_empty())
            .args(from.parameters)
            .subcommands(from.commands)
    }
}

impl From<Parameter> for Arg {
    fn from(from: Parameter) -> Self {
        let mut arg = Arg::new(from.id).help(from.help).required(from.required);
        for flag in from.flags {
            arg = match flag.strip_prefix("--") {
                Some(long) => arg.long(long.to_owned()),
                None => arg.short(flag.chars().nth(1)),
            };
        }
        let Some(value_name) = from.value_name else {
            return arg.action(ArgAction::SetTrue);
        };
        if !from.choices.is_empty() {
            arg = arg.value_parser(PossibleValuesParser::new(from.choices));
        }
        arg.value_name(value_name)
            .action(if from.repeats { ArgAction::Append } else { ArgAction::Set })
            .value_hint(if from.is_path { ValueHint::AnyPath } else { ValueHint::Other })
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let share = std::env::args_os().nth(1).ok_or("usage: penstock-manual DIR <DESCRIPTION")?;
    let description: Description = serde_json::from_reader(std::io::stdin().lock())?;
    Ok(manual::write(description.into(), share.as_ref())?)
}
