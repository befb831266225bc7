//! Warnings about a job that is valid, and is unlikely to be what was meant.

use super::launch::Program;
use super::settings::Settings;
use crate::model::Amount;

/// Python modules that start a process for each GPU by themselves.
const LAUNCHERS: [&str; 4] = ["torch.distributed.", "accelerate", "deepspeed", "torchrun"];

pub fn slips(settings: &Settings, program: &Program) -> Vec<String> {
    let needs = &settings.needs;
    let (gpus, each) = (needs.gpus, |units: i64| Amount::from_units(i64::from(needs.gpus) * units));
    let idle =
        matches!(program, Program::Main) && settings.main_program.is_none() && settings.setup.is_empty();
    let words = if let Program::Words(words) = program { &words[..] } else { &[] };
    let first = words.first().map_or("", String::as_str);
    let checks = [
        (idle, "the job runs nothing: it has no mainProgram and no setupCommands".into()),
        (
            needs.gpu_limit != gpus,
            "Kubernetes refuses pods whose limitGpusPerPod differs from numGpusPerPod".into(),
        ),
        (
            needs.cpu_limit.amount < needs.cpus.amount || needs.memory_limit.amount < needs.memory.amount,
            "Kubernetes refuses pods whose limitCpusPerPod or limitMemoryPerPod is below the request".into(),
        ),
        (
            gpus > 1 && starts_one_python(words),
            format!(
                "{first} starts one process, which uses 1 of each pod's {gpus} GPUs unless it starts more itself; \
                 leave out `{first}`, and torchrun starts one for each GPU"
            ),
        ),
        (
            first.trim().contains(char::is_whitespace),
            format!(
                "the program is the one word {first:?}, which is looked for as a file of that name; \
                 leave out the quotes or, for a line of shell, put `sh -c` before it"
            ),
        ),
        (
            gpus > 1 && (needs.cpu_limit.amount < each(1) || needs.memory_limit.amount < each(1 << 30)),
            format!(
                "each pod has {gpus} GPUs but a limit of {} CPU and {} of memory, which is likely to starve them \
                 or run out; raise --cpus and --memory",
                needs.cpu_limit.text, needs.memory_limit.text
            ),
        ),
    ];
    checks.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning).collect()
}

fn starts_one_python(words: &[String]) -> bool {
    let Some((program, arguments)) = words.split_first() else { return false };
    let name = program.rsplit('/').next().unwrap_or_default();
    let module = arguments.iter().skip_while(|word| *word != "-m").nth(1);
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python"
        && !module.is_some_and(|module| LAUNCHERS.iter().any(|launcher| module.starts_with(launcher)))
}
