//! Dates and times as people and spreadsheets write them. One that could be two days is refused.

use chrono::{DateTime, Datelike, Days, FixedOffset, Month, NaiveDate, NaiveTime, TimeZone, Weekday};

use super::duration;
use super::syntax::quoted;
use crate::model::{Span, Time};

const YEARS: std::ops::Range<i32> = 1970..5000;

/// The order of the three numbers in a date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Ymd,
    Dmy,
    Mdy,
}

pub const ANY_ORDER: [Order; 3] = [Order::Ymd, Order::Dmy, Order::Mdy];

/// Which way to look from now, for a text such as `7d`, `friday` or `18:00`.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Past,
    Future,
}

/// `zone` is for a text that names none. A date with no time is its midnight.
pub fn parse(text: &str, zone: &impl TimeZone) -> Result<Time, String> {
    parse_in_order(text, &ANY_ORDER, zone)
}

/// Like `parse`, where other dates have ruled some orders out.
pub fn parse_in_order(text: &str, orders: &[Order], zone: &impl TimeZone) -> Result<Time, String> {
    if let Ok(time) = DateTime::parse_from_rfc3339(text.trim()) {
        return Ok(time.to_utc());
    }
    let not_one = || format!("{} is not a time such as 2025-01-31 14:30", quoted(text));
    let lower = text.trim().to_lowercase();
    let (day, clock) = split(&lower).ok_or_else(not_one)?;
    let mut days = readings(day);
    if days.iter().any(|(order, _)| order.is_some_and(|order| orders.contains(&order))) {
        days.retain(|(order, _)| order.is_some_and(|order| orders.contains(&order)));
    }
    let (_, first) = *days.first().ok_or_else(not_one)?;
    match days.iter().find(|(_, day)| *day != first) {
        Some((_, other)) => {
            Err(format!("{} could be {first} or {other}; write it like one of those", quoted(text)))
        }
        None => clock.unwrap_or_default().on(first, zone, text),
    }
}

/// The orders in which a date can be read, if its form leaves that open, as that of `13/01/2025` does.
pub fn orders(text: &str) -> Option<Vec<Order>> {
    if text.get(..4).is_none_or(|start| start.bytes().all(|byte| byte.is_ascii_digit())) {
        return None;
    }
    let days = readings(split(&text.trim().to_lowercase())?.0);
    Some(Vec::from_iter(days.into_iter().filter_map(|(order, _)| order))).filter(|orders| !orders.is_empty())
}

/// Like `parse`, and also `now`, `yesterday`, `friday 6pm`, `18:00`, `7d`, `7d ago`, `in 2h` and `now-7d`.
pub fn near<Zone: TimeZone>(text: &str, now: &DateTime<Zone>, side: Side) -> Result<Time, String> {
    let lower = text.trim().to_lowercase();
    let zone = now.timezone();
    let (day, clock) = split(&lower).unwrap_or((&lower, None));
    let today = now.date_naive();
    let (clock, has_clock) = (clock.unwrap_or_default(), clock.is_some());
    let step = |days| if side == Side::Past { today - Days::new(days) } else { today + Days::new(days) };
    let nearest = |weekday: Option<Weekday>| {
        for day in (0..=7).map(step).filter(|day| weekday.is_none_or(|weekday| day.weekday() == weekday)) {
            let time = clock.on(day, &zone, text)?;
            if time == *now || (time < *now) == (side == Side::Past) {
                return Ok(time);
            }
        }
        parse(text, &zone)
    };
    match day {
        "now" if !has_clock => Ok(now.to_utc()),
        "today" => clock.on(today, &zone, text),
        "yesterday" => clock.on(today - Days::new(1), &zone, text),
        "tomorrow" => clock.on(today + Days::new(1), &zone, text),
        "" if has_clock => nearest(None),
        _ => match day.parse() {
            Ok(weekday) => nearest(Some(weekday)),
            Err(_) => {
                from_now(text.trim(), side).map_or_else(|| parse(text, &zone), |span| Ok(now.to_utc() + span))
            }
        },
    }
}

fn from_now(text: &str, side: Side) -> Option<Span> {
    // Without a unit, `2025-01` would be Slurm's days and hours.
    let span = |text: &str| duration::parse(text).ok().filter(|_| text.contains(char::is_alphabetic));
    if let Some(signed) = text.strip_prefix("now").or(text.starts_with(['+', '-']).then_some(text)) {
        span(&signed.replace(' ', "")).filter(|_| signed.contains(['+', '-']))
    } else if let Some(back) = text.strip_suffix(" ago") {
        span(back).map(|span| -span)
    } else if let Some(ahead) = text.strip_prefix("in ") {
        span(ahead)
    } else {
        span(text).map(|span| if side == Side::Past { -span } else { span })
    }
}

#[derive(Clone, Copy, Default)]
struct Clock {
    time: NaiveTime,
    offset: Option<FixedOffset>,
}

impl Clock {
    /// `14:30`, `14:30:00.5+01:00`, `2:30 pm` or `2pm utc`.
    fn read(text: &str) -> Option<Self> {
        let end = text.find(|c: char| !c.is_ascii_digit() && !":.".contains(c)).unwrap_or(text.len());
        let (digits, rest) = (&text[..end], text[end..].trim_start());
        let half = ["am", "pm"].into_iter().find(|half| rest.starts_with(half));
        let full = format!("{digits}{}", [":00:00", ":00", ""].get(digits.matches(':').count())?);
        let time = match half {
            Some(half) => NaiveTime::parse_from_str(&format!("{full} {half}"), "%I:%M:%S%.f %p"),
            None => NaiveTime::parse_from_str(&full, "%H:%M:%S%.f"),
        };
        let zone = rest[half.map_or(0, str::len)..].trim_start();
        let shift = ["z", "utc", "gmt"].iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
        let offset = match shift.len() {
            _ if zone.is_empty() => None,
            0 => FixedOffset::east_opt(0),
            2 | 3 => Some(FixedOffset::east_opt(
                shift.parse::<i32>().ok().filter(|_| shift.starts_with(['+', '-']))? * 3600,
            )?),
            5 | 6 => Some(shift.parse().ok()?),
            _ => return None,
        };
        Some(Self { time: time.ok()?, offset })
    }

    fn on(self, day: NaiveDate, zone: &impl TimeZone, text: &str) -> Result<Time, String> {
        let local = day.and_time(self.time);
        let time = match self.offset {
            Some(offset) => offset.from_local_datetime(&local).single().map(|time| time.to_utc()),
            None => zone.from_local_datetime(&local).single().map(|time| time.to_utc()),
        };
        time.ok_or_else(|| {
            format!("{} is when the clocks change; add its offset, such as +01:00", quoted(text))
        })
    }
}

/// The part that names the day, and the time of day if there is one. `None` if that is malformed.
fn split(text: &str) -> Option<(&str, Option<Clock>)> {
    let half = || ["am", "pm"].iter().find_map(|half| text.find(half));
    let Some(mark) = text.find(':').or_else(half) else { return Some((text, None)) };
    let day = text[..mark].trim_end().trim_end_matches(|c: char| c.is_ascii_digit());
    let clock = Clock::read(&text[day.len()..])?;
    let day = day.strip_suffix('t').unwrap_or(day).trim_end_matches([' ', ',', '_']);
    Some((day.strip_suffix(" at").unwrap_or(day), Some(clock)))
}

/// Each day that the text could name, with the order that this takes if its form does not fix one.
fn readings(text: &str) -> Vec<(Option<Order>, NaiveDate)> {
    let is_separator = |c: char| "-/.,".contains(c) || c.is_whitespace();
    let mut parts: Vec<_> = text.split(is_separator).filter(|part| !part.is_empty()).take(5).collect();
    if parts.first().is_some_and(|first| first.parse::<Weekday>().is_ok()) {
        parts.remove(0);
    }
    let is_name = |part: &str| part.parse::<Month>().is_ok();
    let fixed = |year, month, day| Vec::from_iter(date(year, month, day).map(|day| (None, day)));
    match parts[..] {
        [digits] if digits.len() == 8 && digits.is_ascii() => {
            fixed(&digits[..4], &digits[4..6], &digits[6..])
        }
        [month, year] if is_name(month) && year.len() == 4 => fixed(year, month, "1"),
        [year, month] if year.len() == 4 => fixed(year, month, "1"),
        [month, day, year] if is_name(month) => fixed(year, month, day),
        [year, month, day] if year.len() == 4 => fixed(year, month, day),
        // No country that writes dates with dots puts the month first.
        [day, month, year] if is_name(month) || text.contains('.') => fixed(year, month, day),
        [a, b, c] => {
            let days = ANY_ORDER.into_iter().zip([date(a, b, c), date(c, b, a), date(c, a, b)]);
            days.filter_map(|(order, day)| Some((Some(order), day?))).collect()
        }
        _ => Vec::new(),
    }
}

fn date(year: &str, month: &str, day: &str) -> Option<NaiveDate> {
    let year = match (year.len(), year.parse::<i32>().ok()?) {
        (2, year @ ..70) => 2000 + year,
        (2, year) => 1900 + year,
        (_, year) => year,
    };
    let month = month.parse().ok().or_else(|| Some(month.parse::<Month>().ok()?.number_from_month()))?;
    let day = ["st", "nd", "rd", "th"].iter().find_map(|ending| day.strip_suffix(ending)).unwrap_or(day);
    NaiveDate::from_ymd_opt(year, month, day.parse().ok()?).filter(|_| YEARS.contains(&year))
}

#[cfg(test)]
mod tests {
    use chrono::Utc;

    use super::*;

    #[test]
    fn a_time_is_read_as_itself_or_refused_but_never_as_another() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            let time = Time::from_timestamp(random.i64(16_000_000..50_000_000) * 60, 0).unwrap();
            let read = |format| parse(&time.format(format).to_string(), &Utc);
            for format in [
                "%+",
                "%Y-%m-%dT%H:%M",
                "%Y-%m-%d %H:%M:%S UTC",
                "%Y/%-m/%-d %-I:%M %p",
                "%d.%m.%Y %H:%M",
                "%d-%b-%y %H:%M",
                "%a, %d %b %Y %H:%M:%S +0000",
                "%A, %B %-d, %Y at %-I:%M%P",
            ] {
                assert_eq!(read(format), Ok(time), "{format}");
            }
            for format in ["%d/%m/%Y %H:%M:%S", "%-m/%-d/%Y %H:%M", "%d-%m-%Y %H:%M"] {
                match time.day() > 12 || time.day() == time.month() {
                    true => assert_eq!(read(format), Ok(time), "{format}"),
                    false => assert!(read(format).unwrap_err().contains(&time.date_naive().to_string())),
                }
            }
            assert!(read("%-m/%-d/%y %H:%M").ok().is_none_or(|read| read == time));
        }
    }

    #[test]
    fn times_near_now_are_read_in_the_readers_zone() {
        // A Wednesday.
        let now = DateTime::parse_from_rfc3339("2025-01-15T12:00:00+02:00").unwrap();
        for (text, side, expected) in [
            ("now", Side::Past, "01-15 10:00"),
            ("Yesterday", Side::Past, "01-13 22:00"),
            ("tomorrow 8am", Side::Future, "01-16 06:00"),
            ("09:00", Side::Future, "01-16 07:00"),
            ("09:00", Side::Past, "01-15 07:00"),
            ("09:00 UTC", Side::Past, "01-15 09:00"),
            ("sat 18:00", Side::Future, "01-18 16:00"),
            ("wednesday", Side::Future, "01-21 22:00"),
            ("monday", Side::Past, "01-12 22:00"),
            ("7d", Side::Past, "01-08 10:00"),
            ("2h30", Side::Future, "01-15 12:30"),
            ("2 days ago", Side::Future, "01-13 10:00"),
            ("in 2h", Side::Past, "01-15 12:00"),
            ("now-1hour", Side::Future, "01-15 09:00"),
            ("2025-02", Side::Past, "01-31 22:00"),
            ("2025-01-20 08:00-05", Side::Past, "01-20 13:00"),
        ] {
            let read = near(text, &now, side).map(|time| time.format("%m-%d %H:%M").to_string());
            assert_eq!(read.as_deref(), Ok(expected), "{text}");
        }
        for text in ["", "soon", "30", "25:00", "2025-02-30", "2025-01-20 08:00 EST", "1/2"] {
            assert!(near(text, &now, Side::Past).unwrap_err().contains("is not a time"), "{text}");
        }
    }

    #[test]
    fn no_text_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        let now = DateTime::parse_from_rfc3339("2025-01-15T12:00:00Z").unwrap();
        let pieces =
            ["1", "12", "2025", ":", "-", "+", "/", ".", " ", "t", "pm", "jan", "now", "d", "é", "z"];
        let read = (0..20_000).filter(|_| {
            let text: String = (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            orders(&text).is_some() | near(&text, &now, Side::Past).is_ok()
        });
        assert!(read.count() > 100);
    }
}
