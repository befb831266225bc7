//! Durations in Go's syntax, plus `d` for days: `90s`, `1h30m`, `1.5d`.

use std::fmt::Write;

use crate::model::Span;

const SECOND: i128 = 1_000_000_000;
/// Each unit in nanoseconds. `format` uses the first five.
const UNITS: [(&str, i128); 9] = [
    ("d", 86_400 * SECOND),
    ("h", 3_600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("µs", 1_000),
    ("μs", 1_000),
    ("ns", 1),
];

/// A leading `-` gives a negative span. The longest is about 292 years.
pub fn parse(text: &str) -> Result<Span, String> {
    let trimmed = text.trim();
    let (sign, unsigned) = match trimmed.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, trimmed.strip_prefix('+').unwrap_or(trimmed)),
    };
    let total = nanoseconds(unsigned)
        .ok_or_else(|| format!("{text:?} is not a duration such as 90s, 5m, 1h30m or 2d"))?;
    i64::try_from(total * sign).map(Span::nanoseconds).map_err(|_| format!("{text:?} is too long a duration"))
}

fn nanoseconds(mut rest: &str) -> Option<i128> {
    if rest == "0" {
        return Some(0);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut total: i128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') {
            return None;
        }
        let fraction = &fraction[..fraction.len().min(18)];
        let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
        total = total.saturating_add(digits.saturating_mul(*scale) / 10_i128.pow(fraction.len() as u32));
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}

/// The shortest spelling in whole units, down to milliseconds.
pub fn format(span: Span) -> String {
    let mut left = i128::from(span.num_milliseconds()).abs() * 1_000_000;
    if left == 0 {
        return "0s".to_owned();
    }
    let mut text = if span < Span::zero() { "-" } else { "" }.to_owned();
    for (name, scale) in &UNITS[..5] {
        if left >= *scale {
            let _ = write!(text, "{}{name}", left / scale);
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
    fn anything_else_is_refused() {
        for text in
            ["", "-", "5", "m", ".s", "1.2.3s", "5 m", "5min", "5M", "1h30", "9999999999999999999999d"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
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
