//! The script that each pod runs.
//!
//! `setupCommands`, `mainProgram` and an FfDL command go in as shell. Everything else reaches the
//! script through the environment or through `quote`.

use super::code;
use super::settings::Settings;

/// What a pod runs after its setup commands.
pub enum Program {
    /// `mainProgram`, if there is one, under torchrun.
    Main,
    /// Words from the command line.
    Words(Vec<String>),
    /// An FfDL command, which starts its own processes.
    Learner(String),
    /// A shell for a person.
    Interactive,
}

/// A script that starts the best shell that the image has.
pub const INTERACTIVE: &str = "command -v bash >/dev/null && exec bash\nexec sh";
/// What the pods of `muster shell` run. As a container's first process, it has to ask for SIGTERM.
pub const IDLE: &str = "trap 'exit 0' TERM INT\nwhile :; do sleep 3600 & wait $!; done\n";

pub fn command(settings: &Settings, program: &Program, has_code: bool) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    if settings.scheduler.as_deref() == Some("sakkara") {
        lines.push(r#"export RANK="$SAKKARA_RANK""#.into());
    }
    if has_code {
        lines.push(code::UNPACK.into());
    }
    if let Program::Learner(_) = program {
        lines.push(super::ffdl::PRELUDE.into());
    }
    lines.extend(settings.setup.iter().map(|line| line.trim_end().to_owned()));
    let processes = settings.needs.gpus.max(1);
    let torchrun = match settings.fewest_pods {
        // It reads its bounds and its rendezvous from the `PET_` variables.
        Some(_) => format!("torchrun --nproc_per_node={processes}"),
        None => format!(
            r#"torchrun --nnodes="$WORLD_SIZE" --node_rank="$RANK" --nproc_per_node={processes} --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT""#
        ),
    };
    lines.extend(match program {
        Program::Main => settings.main_program.as_deref().map(str::trim).map(|main| {
            // With `exec`, the pod's SIGTERM reaches torchrun. But it would drop any later command.
            let exec = if main.contains([';', '&', '|', '\n']) { "" } else { "exec " };
            format!("{exec}{torchrun} {main}")
        }),
        Program::Words(words) => {
            let quoted = words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
            let is_python = words.first().is_some_and(|w| w.ends_with(".py") || w.starts_with('-'));
            Some(if is_python { format!("exec {torchrun} {quoted}") } else { format!("exec {quoted}") })
        }
        Program::Learner(command) => Some(command.trim().to_owned()),
        Program::Interactive => Some(INTERACTIVE.into()),
    });
    // FfDL's commands are written for bash: `. env_file` finds nothing in a POSIX shell.
    let shell = if let Program::Learner(_) = program { "bash" } else { "sh" };
    vec![shell.into(), "-c".into(), lines.join("\n") + "\n"]
}

/// One shell word that means exactly `word`.
///
/// The kubelet rewrites `$(NAME)` and `$$` in a command before the shell sees it, which a library's
/// quoting does not allow for. Closing the quotes after each `$` leaves it neither.
pub fn quote(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,+@%".contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''").replace('$', "$''"))
}
