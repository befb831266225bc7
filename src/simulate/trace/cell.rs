//! What one cell of a trace means. Each error continues the sentence "COLUMN VALUE ...".

use chrono::{DateTime, NaiveDateTime};

use crate::api::duration;
use crate::simulate::Millis;

/// Ten years.
const MAX_SPAN_SECONDS: f64 = 3650.0 * 86_400.0;
/// Above any Unix time in seconds, and below any recent one in milliseconds.
const MAX_INSTANT_SECONDS: f64 = 1e11;

/// How a file writes its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbers {
    DecimalPoint,
    DecimalComma,
    /// No cell shows which, so `1,234` and `1.234` could each be either.
    Unknown,
}

/// How a file writes its submission times. One file uses one way.
#[derive(Clone, Copy, PartialEq)]
pub enum Clock {
    Seconds,
    Dates,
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

    fn number(self, text: &str) -> Result<Option<f64>, String> {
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

    /// Seconds, `[D-]H:MM:SS`, or a duration such as `1h30m`.
    pub fn span(self, text: &str) -> Result<Millis, String> {
        let seconds = self
            .number(text)?
            .or_else(|| clock_span(text))
            .or_else(|| duration::parse(text).ok().map(|span| span.as_seconds_f64()))
            .ok_or("is not a number of seconds, H:MM:SS or a duration such as 1h30m")?;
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

    /// Seconds, or a date and time, which is UTC unless it says otherwise.
    pub fn instant(self, text: &str, clock: &mut Option<Clock>) -> Result<Millis, String> {
        let (used, millis) = match self.number(text)? {
            Some(..0.0) => return Err("is negative".into()),
            Some(seconds @ ..=MAX_INSTANT_SECONDS) => (Clock::Seconds, to_millis(seconds)),
            Some(_) => return Err("is too large for a time in seconds; is it in milliseconds?".into()),
            None => {
                let millis =
                    date(text).ok_or("is not a number of seconds or a time like 2025-01-31 14:30:00")?;
                (Clock::Dates, millis)
            }
        };
        if *clock.get_or_insert(used) != used {
            return Err("is not written like the times above it: use seconds or dates, not both".into());
        }
        Ok(millis)
    }
}

pub fn flag(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err("is not true or false".into()),
    }
}

fn to_millis(seconds: f64) -> Millis {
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

/// `[D-]H:MM:SS`, in seconds. Two parts could be hours or minutes, so they are not read.
fn clock_span(text: &str) -> Option<f64> {
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let parts = [days].into_iter().chain(rest.split(':')).map(|part| part.parse::<u32>().ok().map(f64::from));
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [days, hours, minutes @ ..60.0, seconds @ ..60.0] => {
            Some(((days * 24.0 + hours) * 60.0 + minutes) * 60.0 + seconds)
        }
        _ => None,
    }
}

fn date(text: &str) -> Option<Millis> {
    let local = |format: String| NaiveDateTime::parse_from_str(text, &format).ok().map(|time| time.and_utc());
    let time = DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc());
    // `01/02/2024` is not among them, because it could be in January or February.
    let days = ["%Y-%m-%d ", "%Y-%m-%dT", "%Y/%m/%d ", "%d.%m.%Y ", "%d %b %Y "];
    let mut formats = days.into_iter().flat_map(|day| [format!("{day}%H:%M:%S%.f"), format!("{day}%H:%M")]);
    let millis = time.or_else(|| formats.find_map(local))?.timestamp_millis();
    // A year of two digits is more likely a day or a month.
    (0..=to_millis(MAX_INSTANT_SECONDS)).contains(&millis).then_some(millis)
}
