//! Durations as people write them: `90s`, `1h30m`, `2h30`, `30 min`, `2:30:00` and Slurm's `1-00:00:00`.
//!
//! Flags, settings, annotations, the configuration and traces are all read by this rule. It takes all of
//! Go's syntax, and refuses what has two meanings.

use std::fmt::Write;

use super::syntax::quoted;
use crate::model::Span;

const SECOND: i128 = 1_000_000_000;
const MINUTE: i128 = 60 * SECOND;
const HOUR: i128 = 60 * MINUTE;
const DAY: i128 = 24 * HOUR;
/// Each unit's names, and its length in nanoseconds.
const UNITS: [(&[&str], i128); 8] = [
    (&["w", "wk", "wks", "week", "weeks"], 7 * DAY),
    (&["d", "day", "days"], DAY),
    (&["h", "hr", "hrs", "hour", "hours"], HOUR),
    (&["m", "min", "mins", "minute", "minutes"], MINUTE),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["ms", "msec", "millisecond", "milliseconds"], 1_000_000),
    (&["us", "µs", "μs"], 1_000),
    (&["ns"], 1),
];
const OF_THE_CALENDAR: [&str; 7] = ["mo", "month", "months", "y", "yr", "year", "years"];

/// A leading `-` gives a negative span. The longest is about 292 years.
pub fn parse(text: &str) -> Result<Span, String> {
    let trimmed = text.trim();
    let (sign, unsigned) = match trimmed.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, trimmed.strip_prefix('+').unwrap_or(trimmed)),
    };
    let total = nanoseconds(unsigned).ok_or_else(|| format!("{} {}", quoted(text), complaint(unsigned)))?;
    let total = i64::try_from(total * sign).map_err(|_| format!("{} is too long a duration", quoted(text)));
    total.map(Span::nanoseconds)
}

/// Continues the sentence that starts with the text.
fn complaint(text: &str) -> String {
    let unit = text.trim_start_matches(|c: char| !c.is_alphabetic());
    let number = text[..text.len() - unit.len()].trim();
    match text.split_once(':').and_then(|(first, second)| Some((whole(first)?, whole(second)?))) {
        Some((first, second @ ..60)) => {
            format!("could be hours or minutes; write {first}h{second}m or {first}m{second}s")
        }
        _ if OF_THE_CALENDAR.contains(&unit.to_lowercase().as_str()) => {
            "has no fixed length; write it in days, such as 30d".into()
        }
        _ if number.len() > 20 || scaled(number, 1).is_none() => NOT_ONE.into(),
        _ if unit.is_empty() => {
            format!("is not a duration without a unit; write {number}s, {number}m or {number}h")
        }
        _ if unit == "M" => format!("could be minutes or months; write {number}m, or months in days"),
        _ => NOT_ONE.into(),
    }
}

const NOT_ONE: &str = "is not a duration such as 90s, 30min, 2h30, 2:30:00 or 1-00:00:00";

fn nanoseconds(text: &str) -> Option<i128> {
    if text == "0" {
        return Some(0);
    }
    if let Some((days, rest)) = text.split_once('-') {
        return Some(whole(days)? * DAY + clock(rest, 1)?);
    }
    let is_lone_capital = text.ends_with('M') && text.matches(char::is_alphabetic).count() == 1;
    if is_lone_capital { None } else { terms(&text.to_lowercase().replace(" and ", " ")) }
}

/// Numbers with their units. The last may be a clock, or leave out the unit that comes next.
fn terms(mut rest: &str) -> Option<i128> {
    let (mut total, mut last_unit): (i128, Option<usize>) = (0, None);
    loop {
        let (number, tail) = rest.split_at(rest.find(char::is_alphabetic).unwrap_or(rest.len()));
        let (name, tail) = tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        if name.is_empty() {
            return Some(total.saturating_add(last_term(number, last_unit)?));
        }
        let unit = UNITS.iter().position(|(names, _)| names.contains(&name))?;
        total = total.saturating_add(scaled(number.trim_end(), UNITS[unit].1)?);
        if tail.is_empty() {
            return Some(total);
        }
        (rest, last_unit) = (tail.strip_prefix(", ").unwrap_or(tail).trim_start(), Some(unit));
    }
}

fn last_term(text: &str, after: Option<usize>) -> Option<i128> {
    let above = after.map(|unit| UNITS[unit].1);
    if text.contains(':') {
        return clock(text, 3).filter(|_| above.is_none_or(|above| above >= DAY));
    }
    let above = above.filter(|above| *above > SECOND)?;
    Some(whole(text)? * UNITS[after? + 1].1).filter(|length| *length < above)
}

/// `H[:MM[:SS]]`, with at least so many parts.
fn clock(text: &str, least: usize) -> Option<i128> {
    let mut parts = text.split(':');
    let hours = whole(parts.next()?)?;
    let minutes = parts.next().map_or(Some(0), whole)?;
    let seconds = parts.next().map_or(Some(0), |seconds| scaled(seconds, SECOND))?;
    let is_clock = (least..=3).contains(&text.split(':').count()) && minutes < 60 && seconds < MINUTE;
    is_clock.then(|| hours * HOUR + minutes * MINUTE + seconds)
}

fn whole(digits: &str) -> Option<i128> {
    digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+')).map(i128::from)
}

/// A number with either decimal mark, times `scale`. `1,500` could also be thousands, so it is not read.
fn scaled(number: &str, scale: i128) -> Option<i128> {
    let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((number, ""));
    let is_plain = whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    if !is_plain || (number.contains(',') && (whole.is_empty() || !(1..=2).contains(&fraction.len()))) {
        return None;
    }
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.saturating_mul(scale) / 10_i128.pow(fraction.len() as u32))
}

/// The shortest spelling in whole units, down to milliseconds.
pub fn format(span: Span) -> String {
    let mut left = i128::from(span.num_milliseconds()).abs() * 1_000_000;
    if left == 0 {
        return "0s".to_owned();
    }
    let mut text = if span < Span::zero() { "-" } else { "" }.to_owned();
    for (names, scale) in &UNITS[1..6] {
        if left >= *scale {
            let _ = write!(text, "{}{}", left / scale, names[0]);
            left %= scale;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_durations_and_days_are_read() {
        for (text, millis) in [
            ("0", 0),
            ("90s", 90_000),
            (" 1h30m ", 5_400_000),
            ("1.5d", 129_600_000),
            (".5s", 500),
            ("-2ms", -2),
        ] {
            assert_eq!(parse(text), Ok(Span::milliseconds(millis)), "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_duration_means_the_same() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let (d, h, m, s) = (random.i64(0..40), random.i64(0..24), random.i64(0..60), random.i64(0..60));
            let (hours, minutes) = (d * 24 + h, (d * 24 + h) * 60 + m);
            for (text, seconds) in [
                (format!("{d}-{h:02}:{m:02}:{s:02}"), minutes * 60 + s),
                (format!("{hours}:{m:02}:{s:02}"), minutes * 60 + s),
                (format!("{d} days, {h}:{m:02}:{s:02}"), minutes * 60 + s),
                (format!("{d}D {h}H {m}M {s}S"), minutes * 60 + s),
                (format!("{minutes}m{s}"), minutes * 60 + s),
                (format!("{d}-{h}:{m:02}"), minutes * 60),
                (format!("{hours}h{m:02}"), minutes * 60),
                (format!("{hours} Hours and {m}\u{a0}mins"), minutes * 60),
                (format!("{minutes}min"), minutes * 60),
                (format!("{d}-{h}"), hours * 3600),
                (format!("{}w{}d{h}", d / 7, d % 7), hours * 3600),
                (format!("{hours},5 hr"), hours * 3600 + 1800),
            ] {
                assert_eq!(parse(&text), Ok(Span::seconds(seconds)), "{text}");
            }
        }
    }

    #[test]
    fn what_has_two_meanings_is_refused_with_both() {
        for (text, expected) in [
            ("30", "write 30s, 30m or 30h"),
            ("2:30", "write 2h30m or 2m30s"),
            ("6M", "minutes or months"),
            ("1 month", "no fixed length"),
            ("9999999999999999999999d", "too long"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{text}: {:?}", parse(text));
        }
        for text in
            ["", "-", "m", ".s", "1.2.3s", "1,500s", "1h90", "1s5", "1h 2:30:00", "1:60:00", "1-2-3", "1 2h"]
        {
            assert!(parse(text).unwrap_err().contains("is not a duration"), "{text}");
        }
    }

    #[test]
    fn no_text_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        let pieces =
            ["1", "99999999999999999999", "0", ":", "-", ".", ",", " ", "h", "M", "ns", "w", "İ", "µ"];
        let read = (0..20_000).filter(|_| {
            let text: String = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            parse(&text).is_ok()
        });
        assert!(read.count() > 100);
    }

    #[test]
    fn what_is_written_reads_back() {
        assert_eq!(format(Span::seconds(90)), "1m30s");
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let span = Span::milliseconds(random.i64(-1 << 36..1 << 36));
            assert_eq!(parse(&format(span)), Ok(span));
        }
    }
}
