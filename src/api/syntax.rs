//! Kubernetes' rules for names and labels, and hints for a word that is not quite right.

use crate::model::Effect;

const MAX_LABEL: usize = 63;
const MAX_SUBDOMAIN: usize = 253;

/// Of a taint or a toleration.
pub const EFFECTS: [(&str, Effect); 3] = [
    ("NoSchedule", Effect::NoSchedule),
    ("PreferNoSchedule", Effect::PreferNoSchedule),
    ("NoExecute", Effect::NoExecute),
];

/// Starts and ends with a letter or digit, and has only those and `inner` between.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || inner.contains(c))
}

fn is_lower_word(text: &str) -> bool {
    is_word(text, "-") && !text.contains(char::is_uppercase)
}

fn check(text: &str, most: usize, is_valid: bool, rule: &str) -> Result<(), String> {
    match text.len() {
        length if length > most => Err(format!("{text:?} has {length} characters, and {most} is the most")),
        _ if is_valid => Ok(()),
        _ => Err(format!("{text:?} is not valid: use {rule}")),
    }
}

/// The name of a container, a volume or a pod set.
pub fn dns_label(text: &str) -> Result<(), String> {
    check(text, MAX_LABEL, is_lower_word(text), "lower-case letters, digits and inner '-'")
}

/// The name of a Service.
pub fn service_name(text: &str) -> Result<(), String> {
    let is_valid = is_lower_word(text) && text.starts_with(char::is_alphabetic);
    check(text, MAX_LABEL, is_valid, "a lower-case letter, then such letters, digits and inner '-'")
}

/// The name of most objects.
pub fn object_name(text: &str) -> Result<(), String> {
    check(
        text,
        MAX_SUBDOMAIN,
        text.split('.').all(is_lower_word),
        "lower-case letters, digits and inner '-' or '.'",
    )
}

/// A label's or annotation's key, or a resource's name.
pub fn qualified_name(text: &str) -> Result<(), String> {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let is_valid = name.len() <= MAX_LABEL
        && is_word(name, "-_.")
        && prefix.is_none_or(|prefix| object_name(prefix).is_ok());
    check(text, MAX_SUBDOMAIN + 1 + MAX_LABEL, is_valid, "a name such as cpu or example.com/my-key")
}

pub fn label_value(text: &str) -> Result<(), String> {
    check(
        text,
        MAX_LABEL,
        text.is_empty() || is_word(text, "-_."),
        "letters, digits and inner '-', '_' or '.'",
    )
}

/// The nearest thing to `text` that is a label's value.
pub fn to_label_value(text: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    text.chars().take(MAX_LABEL).map(safe).collect::<String>().trim_matches(['-', '_', '.']).to_owned()
}

pub fn one_of(text: &str, choices: &[&str]) -> Result<(), String> {
    if choices.contains(&text) {
        Ok(())
    } else {
        Err(format!("{text:?} is not one of {}", choices.join(", ")))
    }
}

pub fn effect(text: &str) -> Result<(), String> {
    one_of(text, &EFFECTS.map(|(name, _)| name))
}

pub fn within(number: i32, least: i32, most: i32) -> Result<(), String> {
    match number {
        _ if number < least => Err(format!("{number} is less than {least}")),
        _ if number > most => Err(format!("{number} is more than {most}")),
        _ => Ok(()),
    }
}

/// One of a closed set of words, in any letter case, and what it stands for.
pub fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{word:?} is not one of {}", names.join(", "))
    })
}

/// The start of a text, fit to stand in a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.40}"))
}

/// A suggestion to append to a message, or nothing if no choice is near. A dotted path is as near as
/// its farthest part, or all the settings of one section would be near each other.
pub fn did_you_mean<'a>(text: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let text = format!("{text:.100}").to_lowercase();
    let similarity = |choice: &str| {
        let parts = text.split('.').zip(choice.split('.'));
        parts.map(|(own, other)| strsim::jaro_winkler(own, &other.to_lowercase())).fold(1.0, f64::min)
    };
    let peers = choices.into_iter().filter(|choice| choice.split('.').count() == text.split('.').count());
    let near = peers.map(|choice| (similarity(choice), choice)).filter(|(similarity, _)| *similarity > 0.85);
    let best = near.max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, choice)| format!("; did you mean {choice}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_user_name_becomes_a_label_value() {
        assert_eq!(to_label_value("oidc:a#b@example.org"), "oidc_a_b_example.org");
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let name: String = (0..random.usize(..90)).map(|_| random.char('\0'..'ő')).collect();
            assert_eq!(label_value(&to_label_value(&name)), Ok(()), "{name:?}");
        }
    }

    #[test]
    fn names_follow_kubernetes() {
        assert!(dns_label("1a").is_ok() && service_name("1a").is_err());
        assert!(object_name("a.b").is_ok() && dns_label("a.b").is_err() && object_name("a..b").is_err());
        assert!(qualified_name("nvidia.com/roce_gdr").is_ok() && qualified_name("a/b/c").is_err());
        assert!(dns_label(&"a".repeat(63)).is_ok() && dns_label(&"a".repeat(64)).is_err());
    }
}
