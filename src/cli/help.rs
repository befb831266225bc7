//! `muster --help` in groups, and what is said of a command line that cannot be read.

use std::error::Error as _;
use std::fmt::Write;
use std::num::{ParseFloatError, ParseIntError};

use clap::Command;
use clap::error::{ContextKind, Error, ErrorKind};

use crate::api::syntax::quoted;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Run jobs", &["submit", "shell", "resubmit", "render"]),
    ("Follow them", &["list", "why", "describe", "logs", "wait", "exec", "port-forward"]),
    ("Stop them", &["cancel", "hold", "release"]),
    ("See the cluster and its use", &["queues", "nodes", "history", "usage", "dashboard"]),
    ("Administer", &["check", "drain", "fleet", "simulate"]),
    ("Try it on this machine", &["demo", "sandbox"]),
    ("Install", &["run", "crds", "roles", "completions"]),
];

/// What people type from habit, and what to type instead.
const HABITS: [(&[&str], &str); 16] = [
    (&["sbatch"], "`muster submit`"),
    (&["squeue", "get", "status"], "`muster list`"),
    (&["scancel", "delete", "kill", "rm"], "`muster cancel`"),
    (&["srun", "salloc"], "`muster shell`"),
    (&["sacct", "sreport"], "`muster history` or `muster usage`"),
    (&["sinfo"], "`muster nodes` or `muster queues`"),
    (&["scontrol"], "`muster describe`"),
    (&["--gres", "--gpus-per-task", "-G"], "--gpus, which is for each pod, and --gpu-type"),
    (&["--dependency", "-d"], "--after, --after-any or --after-failure"),
    (&["--cpus-per-task", "-c"], "--cpus, which is for each pod"),
    (&["-N", "--ntasks"], "--pods"),
    (&["-p"], "--queue"),
    (&["-t"], "--time"),
    (&["-J"], "--name"),
    (&["--qos"], "--priority"),
    (&["--export"], "--env"),
];

pub fn grouped(command: Command) -> Command {
    let (heading, literal) = (command.get_styles().get_header(), command.get_styles().get_literal());
    let mut text = String::new();
    for (title, names) in GROUPS {
        let members: Vec<_> = names.iter().filter_map(|name| command.find_subcommand(name)).collect();
        for (index, member) in members.into_iter().enumerate() {
            if index == 0 {
                let _ = writeln!(text, "\n{heading}{title}:{heading:#}");
            }
            let names = Vec::from_iter([member.get_name()].into_iter().chain(member.get_visible_aliases()))
                .join(", ");
            let _ = writeln!(
                text,
                "  {literal}{names:13}{literal:#} {}",
                member.get_about().cloned().unwrap_or_default()
            );
        }
    }
    let ending =
        "`muster COMMAND --help` lists a command's flags, and `muster --version` prints the version.";
    command.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n{text}\n{ending}\n"))
}

/// The mistake in muster's words, where the parser's own would be a programmer's.
pub fn reword(error: &Error, command: Option<&Command>) -> Option<String> {
    let argument =
        error.get(ContextKind::InvalidArg).or(error.get(ContextKind::InvalidSubcommand))?.to_string();
    let habit = HABITS.iter().find(|(words, _)| words.contains(&argument.as_str())).map(|(_, own)| *own);
    let takes_a_program = command.is_some_and(|it| it.get_positionals().any(|it| it.is_last_set()));
    match error.kind() {
        ErrorKind::InvalidSubcommand if command.is_none() => {
            Some(format!("{} is not a command; try {}", quoted(&argument), habit?))
        }
        ErrorKind::ValueValidation => {
            let value = quoted(&error.get(ContextKind::InvalidValue)?.to_string());
            let source = error.source()?;
            let text = source.to_string();
            let why = match text.split_once(" is not in ").and_then(|(_, range)| range.split_once("..=")) {
                _ if source.is::<ParseIntError>() => {
                    format!("{value} is not a whole number that it can take")
                }
                _ if source.is::<ParseFloatError>() => format!("{value} is not a number"),
                Some((least, most)) => format!("{value} is not a whole number from {least} to {most}"),
                None if text.starts_with("must ") => format!("{value} {text}"),
                None => text.clone(),
            };
            Some(format!("{}: {why}", argument.split(' ').next()?.trim_matches(['<', '>', '.'])))
        }
        ErrorKind::UnknownArgument if argument.starts_with('-') => {
            let near = error.get(ContextKind::SuggestedArg).map(ToString::to_string);
            let instead = habit.filter(|_| takes_a_program).or(near.as_deref()).unwrap_or("--help");
            Some(format!(
                "{} is not a flag of `muster {}`; try {instead}",
                quoted(&argument),
                command?.get_name()
            ))
        }
        ErrorKind::UnknownArgument if takes_a_program => {
            Some(format!("{} is not a flag; what is to run comes last, after `--`", quoted(&argument)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::Cli;
    use super::*;

    #[test]
    fn every_command_is_in_one_group_and_on_one_line() {
        let help = grouped(Cli::command()).render_help().to_string();
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let lines = help.lines().filter(|line| {
                line.starts_with("  ") && line.split([' ', ',']).nth(2) == Some(command.get_name())
            });
            assert_eq!(lines.count(), 1, "{} in\n{help}", command.get_name());
        }
    }

    #[test]
    fn mistakes_are_told_in_plain_words() {
        for (typed, expected) in [
            ("submit --time 2:30", r#"--time: "2:30" could be hours or minutes; write 2h30m or 2m30s"#),
            ("submit -N 2", r#""-N" is not a flag of `muster submit`; try --pods"#),
            ("submit --imag x", r#""--imag" is not a flag of `muster submit`; try --image"#),
            ("delete a", r#""delete" is not a command; try `muster cancel`"#),
            ("submit --retries 101", r#"--retries: "101" is not a whole number from 0 to 100"#),
            ("simulate --nodes 0", r#"--nodes: "0" is not a whole number from 1 to 100000"#),
            ("logs a --tail many", r#"--tail: "many" is not a whole number that it can take"#),
            (
                "submit --gpus 1 train.py",
                r#""train.py" is not a flag; what is to run comes last, after `--`"#,
            ),
        ] {
            let (command, words) =
                (Cli::command(), Vec::from_iter(["muster"].into_iter().chain(typed.split(' '))));
            let error = command.clone().try_get_matches_from(&words).unwrap_err();
            assert_eq!(reword(&error, command.find_subcommand(words[1])).as_deref(), Some(expected));
        }
    }
}
