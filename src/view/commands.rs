//! Makes the commands in a piece of advice work when they are pasted.

/// They act on a job, which advice that is stored with that job need not name.
const ON_A_JOB: [&str; 7] = ["cancel", "describe", "hold", "logs", "release", "resubmit", "why"];

/// Completes each command that stands between backticks. `flags` has a space before each flag.
pub fn complete(text: &str, job: &str, namespace: &str, flags: &str) -> String {
    let completed = |command: &str| {
        let (own, program) = command.split_at(command.find(" -- ").unwrap_or(command.len()));
        let mut words: Vec<_> = own.split(' ').collect();
        match words[..] {
            ["muster", verb, ref rest @ ..] if ON_A_JOB.contains(&verb) => {
                // Its bare name may be shared by a job of another kind.
                let is_bare = rest.last().copied() == job.rsplit('/').next();
                if is_bare || rest.iter().all(|word| word.starts_with('-')) {
                    words.truncate(words.len() - usize::from(is_bare));
                    words.push(job);
                }
            }
            ["muster" | "kubectl", _, ..] => {}
            _ => return command.to_owned(),
        }
        if !words.iter().any(|word| ["-n", "-A", "node", "fleet"].contains(word)) {
            words.extend(["-n", namespace]);
        }
        format!("{}{flags}{program}", words.join(" "))
    };
    let parts = text.split('`').enumerate();
    Vec::from_iter(parts.map(|(nth, part)| if nth % 2 == 1 { completed(part) } else { part.into() }))
        .join("`")
}

#[cfg(test)]
mod tests {
    #[test]
    fn commands_gain_what_they_lack_and_other_text_stays() {
        for (text, expected) in [
            ("release it with `muster release`.", "release it with `muster release job/a -n lab --as=b`."),
            ("`muster hold a`", "`muster hold job/a -n lab --as=b`"),
            ("`muster logs -f`", "`muster logs -f job/a -n lab --as=b`"),
            ("`muster why workload/g` says more", "`muster why workload/g -n lab --as=b` says more"),
            ("`kubectl describe pvc`", "`kubectl describe pvc -n lab --as=b`"),
            ("`kubectl taint node x y`", "`kubectl taint node x y --as=b`"),
            ("`muster exec a -- ls`", "`muster exec a -n lab --as=b -- ls`"),
            ("muster logs sets `spec.active`", "muster logs sets `spec.active`"),
        ] {
            assert_eq!(super::complete(text, "job/a", "lab", " --as=b"), expected);
        }
    }
}
