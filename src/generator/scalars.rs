//! What each kind of single value may look like. Every function is a `fields::Rule`.

use crate::api::{duration, quantity, size, syntax};
use crate::model::{Amount, Span};

/// Leaves room for `-worker-NNNNN` in a pod's name of 63 characters.
pub const LONGEST_JOB_NAME: usize = 50;

pub fn text(value: &str) -> Result<String, String> {
    if value.contains('\0') { Err("contains a NUL character".into()) } else { Ok(value.into()) }
}

pub fn word(value: &str) -> Result<String, String> {
    let value = value.trim();
    let is_word = !value.is_empty() && value.chars().all(|c| c.is_ascii_graphic());
    if is_word { Ok(value.into()) } else { Err(format!("{value:?} must be one word of plain characters")) }
}

pub fn job_name(value: &str) -> Result<String, String> {
    match value.trim().len() {
        ..=LONGEST_JOB_NAME => trimmed(value, syntax::service_name),
        _ => Err(format!("{value:?} is longer than {LONGEST_JOB_NAME} characters")),
    }
}

/// A namespace, volume or container.
pub fn short_name(value: &str) -> Result<String, String> {
    trimmed(value, syntax::dns_label)
}

/// Any other object.
pub fn name(value: &str) -> Result<String, String> {
    trimmed(value, syntax::object_name)
}

pub fn label_value(value: &str) -> Result<String, String> {
    trimmed(&word(value)?, syntax::label_value)
}

pub fn label_key(value: &str) -> Result<String, String> {
    trimmed(value, syntax::qualified_name)
}

fn trimmed(value: &str, check: fn(&str) -> Result<(), String>) -> Result<String, String> {
    check(value.trim()).map(|()| value.trim().into())
}

pub fn variable(value: &str) -> Result<String, String> {
    if value.contains('=') { Err(format!("{value:?} cannot contain \"=\"")) } else { word(value) }
}

pub fn path(value: &str) -> Result<String, String> {
    if value.starts_with('/') { text(value) } else { Err(format!("{value:?} must start with \"/\"")) }
}

pub fn count(value: &str) -> Result<u32, String> {
    let digits = value.trim().strip_suffix(".0").unwrap_or(value.trim());
    let count = digits.parse::<i32>().ok().and_then(|count| u32::try_from(count).ok());
    count.ok_or_else(|| format!("{value:?} is not a whole number from 0 to {}", i32::MAX))
}

pub fn flag(value: &str) -> Result<bool, String> {
    match value.trim().to_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(format!("{value:?} is neither true nor false")),
    }
}

pub fn one_of(value: &str, choices: &[&str]) -> Result<String, String> {
    syntax::choose(value, &Vec::from_iter(choices.iter().map(|word| (*word, *word)))).map(String::from)
}

/// A quantity as written, and what it comes to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Size {
    pub text: String,
    pub amount: Amount,
}

pub fn cpus(value: &str) -> Result<Size, String> {
    let cpus =
        measured(value.trim()).filter(|_| !value.trim().trim_end_matches('m').ends_with(char::is_alphabetic));
    cpus.ok_or_else(|| format!("{value:?} is not a number of CPUs such as 4 or 500m"))
}

/// Memory or storage. Kubernetes accepts sizes in which nothing can run, so they are stopped here.
pub fn bytes(value: &str) -> Result<Size, String> {
    let is_usable = |size: &Size| size.amount == Amount::ZERO || size.amount >= Amount::from_units(1_000_000);
    let size = measured(&size::parse(value)?).filter(is_usable);
    size.ok_or_else(|| format!("{value:?} is less than a megabyte; the usual units are Mi and Gi"))
}

fn measured(text: &str) -> Option<Size> {
    Some(Size { text: text.into(), amount: quantity::parse(text).ok()? })
}

pub fn span(value: &str) -> Result<Span, String> {
    Some(duration::parse(value)?)
        .filter(|span| *span >= Span::zero())
        .ok_or_else(|| format!("{value:?} is negative"))
}

/// A duration as it is stored: as written if that is Go's syntax, and else in its shortest spelling.
pub fn period(value: &str) -> Result<String, String> {
    let (span, value) = (span(value)?, value.trim());
    let is_plain = value.parse::<kube::core::Duration>().is_ok();
    Ok(if is_plain { value.into() } else { duration::format(span) })
}

/// A duration above zero, in whole seconds.
pub fn seconds(value: &str) -> Result<String, String> {
    let seconds = i32::try_from(span(value)?.num_seconds()).ok().filter(|seconds| *seconds > 0);
    seconds
        .map(|seconds| seconds.to_string())
        .ok_or_else(|| format!("{value:?} is not between one second and 68 years"))
}

/// A `period` of a second or more.
pub fn length(value: &str) -> Result<String, String> {
    seconds(value).and_then(|_| period(value))
}
