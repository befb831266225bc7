//! The settings key of each flag, and what to suggest for a key that is not one.

use crate::api::syntax::did_you_mean;

/// Every flag that describes a job, with its other names.
pub const FLAGS: &[(&str, &str)] = &[
    ("name", "jobName"),
    ("job-name", "jobName"),
    ("image", "containerImage"),
    ("queue", "queueName"),
    ("partition", "queueName"),
    ("pods", "numPods"),
    ("nodes", "numPods"),
    ("gpus", "numGpusPerPod"),
    ("gpus-per-node", "numGpusPerPod"),
    ("gpu-type", "gpuType"),
    ("cpus", "numCpusPerPod"),
    ("memory", "totalMemoryPerPod"),
    ("mem", "totalMemoryPerPod"),
    ("topology", "topology"),
    ("prefer-topology", "preferTopology"),
    ("code", "codeDir"),
    ("env", "environmentVariables"),
    ("volume", "volumes"),
    ("log-dir", "logDir"),
    ("time", "timeLimit"),
    ("array", "array"),
    ("after", "after"),
    ("after-any", "afterAny"),
    ("after-failure", "afterFailure"),
    ("requeue", "requeueAtLimit"),
    ("notice", "checkpointNotice"),
    ("checkpoint-interval", "checkpointInterval"),
    ("priority", "priorityClassName"),
    ("workload-priority", "workloadPriority"),
    ("retries", "retryLimit"),
    ("hang-timeout", "hangTimeout"),
    ("preemptible", "preemptible"),
];

/// Text to append to the refusal of `key`. It is empty unless one of `known` is near.
pub fn suggestion(key: &str, known: &[&str]) -> String {
    let typed = letters(key);
    let of_flag = FLAGS.iter().find(|(flag, key)| letters(flag) == typed && known.contains(key));
    // People also shorten a key to some of its words, as in `numGpus` or `claim`.
    let mut longer: Vec<_> = known.iter().copied().filter(|known| has_words(known, &typed)).collect();
    longer.sort_unstable();
    longer.dedup();
    let same = known.iter().find(|known| letters(known) == typed);
    match (same, of_flag, &longer[..]) {
        (Some(meant), ..) | (_, Some((_, meant)), _) | (.., [meant]) => format!("; did you mean {meant}?"),
        // A few letters are near to any key that starts with them.
        _ => {
            did_you_mean(&typed, known.iter().copied().filter(|known| known.len().abs_diff(typed.len()) <= 3))
        }
    }
}

fn letters(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphanumeric).take(100).collect::<String>().to_lowercase()
}

/// Whether `typed` is the first or the last words of the camel-case `key`.
fn has_words(key: &str, typed: &str) -> bool {
    let is_capital = |at: usize| key.as_bytes()[at].is_ascii_uppercase();
    let is_edge = |at: usize| at == 0 || at == key.len() || (is_capital(at) && !is_capital(at - 1));
    typed.len() > 2
        && key.to_lowercase().match_indices(typed).any(|(at, _)| {
            (at == 0 && is_edge(typed.len())) || (is_edge(at) && at + typed.len() == key.len())
        })
}
