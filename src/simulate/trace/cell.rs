//! What one cell of a trace means. Each error continues the sentence "COLUMN VALUE ...".

use crate::api::duration;
use crate::api::syntax::quoted;
use crate::simulate::Millis;

/// Ten years.
const MAX_SPAN_SECONDS: f64 = 3650.0 * 86_400.0;

/// How a file writes its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbers {
    DecimalPoint,
    DecimalComma,
    /// No cell shows which, so `1,234` and `1.234` could each be either.
    Unknown,
}

impl Numbers {
    /// The style that a cell proves, if it is a number in one style only.
    pub fn shown_by(text: &str) -> Option<Self> {
        match (decimal(text, '.', ','), decimal(text, ',', '.')) {
            (Some(_), None) => Some(Self::DecimalPoint),
            (None, Some(_)) => Some(Self::DecimalComma),
            _ => None,
        }
    }

    /// Where the comma is the decimal mark, spreadsheets separate cells with something else.
    pub fn usual_with(separator: u8) -> Self {
        if separator == b',' { Self::DecimalPoint } else { Self::Unknown }
    }

    pub fn number(self, text: &str) -> Result<Option<f64>, String> {
        let (point, comma) = (decimal(text, '.', ','), decimal(text, ',', '.'));
        match (self, point, comma) {
            (_, None, None) => Ok(None),
            (Self::DecimalPoint, Some(value), _) | (Self::DecimalComma, _, Some(value)) => Ok(Some(value)),
            (Self::Unknown, Some(one), Some(other)) if one != other => Err(format!(
                "could be {one} or {other}; save the file without thousands separators, or with commas between cells"
            )),
            (Self::Unknown, ..) => Ok(point.or(comma)),
            _ => Err("has another decimal mark than other numbers in the file".into()),
        }
    }

    pub fn whole(self, text: &str, least: i64, most: i64) -> Result<i64, String> {
        self.number(text)?
            .filter(|value| value.fract() == 0.0 && (least as f64..=most as f64).contains(value))
            .map(|value| value as i64)
            .ok_or_else(|| format!("is not a whole number from {least} to {most}"))
    }

    /// Seconds, or any duration.
    pub fn span(self, text: &str) -> Result<Millis, String> {
        let seconds = match self.number(text)? {
            Some(seconds) => seconds,
            None => duration::parse(text).map_err(|why| predicate(&why, text))?.as_seconds_f64(),
        };
        match seconds {
            ..0.0 => Err("is negative".into()),
            ..=MAX_SPAN_SECONDS => Ok(to_millis(seconds)),
            _ => Err("is more than ten years".into()),
        }
    }

    /// Zero and Slurm's `UNLIMITED` are no limit.
    pub fn limit(self, text: &str) -> Result<Option<Millis>, String> {
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(None);
        }
        Ok(Some(self.span(text)?).filter(|&limit| limit > 0))
    }
}

/// What an error says of the text that it starts by quoting.
pub fn predicate(error: &str, text: &str) -> String {
    error.strip_prefix(&quoted(text)).unwrap_or(error).trim_start().into()
}

pub fn flag(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err("is not true or false".into()),
    }
}

pub fn to_millis(seconds: f64) -> Millis {
    (seconds * 1000.0).round() as Millis
}

/// A finite number with this decimal mark, whose digits may be grouped in threes.
fn decimal(text: &str, mark: char, grouping: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
    let mut groups = whole.split([grouping, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']);
    let mut plain = groups.next()?.to_owned();
    let lead = plain.trim_start_matches(['-', '+']);
    let may_be_grouped = (1..=3).contains(&lead.len()) && !lead.starts_with('0');
    for group in groups {
        if !may_be_grouped || group.len() != 3 {
            return None;
        }
        plain.push_str(group);
    }
    if !fraction.is_empty() {
        plain.push('.');
        plain.push_str(fraction);
    }
    plain.parse().ok().filter(|value: &f64| value.is_finite())
}
