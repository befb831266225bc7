//! Readers for the values of flags, in muster's own words.

use std::ops::RangeInclusive;

use chrono::Local;

use crate::api::date::{self, Side};
use crate::api::duration;
use crate::api::syntax::quoted;
use crate::model::{Span, Time};

/// A time in this machine's zone, where `7d` and `friday` look back.
pub fn past(text: &str) -> Result<Time, String> {
    date::near(text, &Local::now(), Side::Past)
}

/// A time in this machine's zone, where `7d` and `friday` look ahead.
pub fn future(text: &str) -> Result<Time, String> {
    date::near(text, &Local::now(), Side::Future)
}

pub fn span(text: &str) -> Result<Span, String> {
    let span = Some(duration::parse(text)?).filter(|span| *span > Span::zero());
    span.ok_or_else(|| format!("{} is not longer than 0s", quoted(text)))
}

pub fn number(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            format!("{} is not a whole number from {} to {}", quoted(text), range.start(), range.end())
        })
    }
}
