//! What a job runs, in words for its history.

use serde_json::Value;

use super::{Job, items, templates};

const LONGEST: usize = 2000;
/// How the cache's stand-ins for the long parts of a large job begin. The rest of them is secret.
const LEFT_OUT: &str = "muster-bulk-";

impl Job {
    /// The images of its containers, and the command line of the first.
    pub fn program(&self) -> (String, String) {
        let job = self.value();
        let pods = templates("", &job);
        let mut images: Vec<&str> = Vec::new();
        let containers = || pods.iter().flat_map(|(_, pod)| items(&pod["spec"]["containers"]));
        for image in containers().filter_map(|container| container["image"].as_str()) {
            if !images.contains(&image) && !image.starts_with(LEFT_OUT) {
                images.push(image);
            }
        }
        let parts = containers().take(1).flat_map(|first| [&first["command"], &first["args"]]);
        let words: Vec<String> = parts.flat_map(words).collect();
        (shortened(images.join(" ")), shortened(words.join(" ")))
    }
}

/// Quoted as for a shell.
fn words(list: &Value) -> Vec<String> {
    let all = if list.is_string() { std::slice::from_ref(list) } else { items(list) };
    let spell = |word: &str| match shlex::try_quote(word) {
        Ok(quoted) if !word.starts_with(LEFT_OUT) => quoted.into_owned(),
        _ => "…".to_owned(),
    };
    all.iter().filter_map(Value::as_str).map(spell).collect()
}

fn shortened(mut text: String) -> String {
    if let Some((at, _)) = text.char_indices().nth(LONGEST) {
        text.replace_range(at.., "…");
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_can_be_pasted_and_never_shows_a_reference() {
        let program = |args: Value| {
            let containers = json!([{"image": "a", "command": ["sh", "-c"], "args": args}, {"image": "b"}]);
            let job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": {"containers": containers}}}});
            Job::of_value(&job).unwrap().program()
        };
        assert_eq!(program(json!(["echo hi"])), ("a b".into(), "sh -c 'echo hi'".into()));
        assert_eq!(program(json!("muster-bulk-0123 /spec")).1, "sh -c …");
        assert_eq!(program(json!(["é".repeat(5000)])).1.chars().count(), LONGEST + 1);
    }
}
