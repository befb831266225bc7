//! How a trace writes its submission times. One file has one way, which any of its cells may show.

use chrono::Utc;

use super::cell::{Numbers, predicate, to_millis};
use crate::api::date::{self, ANY_ORDER, Order};
use crate::simulate::Millis;

/// Above any Unix time in seconds, and below any recent one in milliseconds.
const MAX_SECONDS: f64 = 1e11;
const DAY: f64 = 86_400.0;
/// The years 2009 to 2064, as a spreadsheet writes dates that have lost their format.
const SERIAL_DAYS: std::ops::Range<f64> = 40_000.0..60_000.0;
/// 1970-01-01 in that count.
const SERIAL_EPOCH: f64 = 25_569.0;
const LONGEST_IN_DAYS: f64 = 100.0;
const SAY_WHICH: &str = "head the column submission_days or submission_seconds to say which";

/// What a time counts, if it is a number.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    SerialDays,
}

pub struct Clock {
    numbers: Numbers,
    unit: Unit,
    /// Those in which every date of the file can be read.
    orders: Vec<Order>,
    has_dates: Option<bool>,
}

impl Clock {
    /// `unit` is what the heading says, if it does.
    pub fn of(
        cells: impl Iterator<Item = String>,
        unit: Option<Unit>,
        numbers: Numbers,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let mut clock =
            Self { numbers, unit: unit.unwrap_or(Unit::Seconds), orders: ANY_ORDER.into(), has_dates: None };
        let mut serials = unit.is_none().then(Vec::new);
        for cell in cells {
            if let Some(orders) = date::orders(&cell) {
                clock.orders.retain(|order| orders.contains(order));
                if clock.orders.is_empty() {
                    return Err(format!(
                        "submission_time {cell:?} has its day and month in another order than the dates above it"
                    ));
                }
            }
            if let Some(days) = &mut serials {
                match numbers.number(&cell) {
                    Ok(Some(number)) if SERIAL_DAYS.contains(&number) => days.push(number),
                    Ok(Some(_)) => serials = None,
                    _ => {}
                }
            }
        }
        let days = serials.unwrap_or_default();
        let is_near_whole = |number: f64, within: f64| (number - number.round()).abs() < within;
        // Seconds with so many decimals would not all come to whole seconds when they are read as days.
        let are_days = days.iter().any(|day| !is_near_whole(day * 1e6, 1e-3))
            && days.iter().all(|day| is_near_whole(day * DAY, 0.005));
        if are_days {
            clock.unit = Unit::SerialDays;
        } else if let Some(day) = days.iter().find(|day| day.fract() != 0.0) {
            return Err(format!(
                "submission_time {day} could be seconds, or a date that a spreadsheet saved as a count of days; {SAY_WHICH}"
            ));
        } else if days.iter().any(|day| *day != days[0]) {
            warnings.push(format!(
                "submission_time is read as seconds, but could be a spreadsheet's count of days; {SAY_WHICH}"
            ));
        }
        Ok(clock)
    }

    /// A spreadsheet that has lost the format of its dates has lost that of its durations too.
    pub fn doubt(&self, span: &str) -> Result<(), String> {
        let may_be_days = |number: f64| number.fract() != 0.0 && number < LONGEST_IN_DAYS;
        match self.numbers.number(span) {
            Ok(Some(number)) if self.unit == Unit::SerialDays && may_be_days(number) => {
                Err("could be seconds, or days as the submission times are; save it as H:MM:SS, or in whole seconds".into())
            }
            _ => Ok(()),
        }
    }

    /// A date is in UTC unless it says otherwise.
    pub fn instant(&mut self, text: &str) -> Result<Millis, String> {
        let number = self.numbers.number(text)?;
        let seconds = match (number, self.unit) {
            (Some(seconds), Unit::Seconds) => seconds,
            (Some(days), Unit::SerialDays) => ((days - SERIAL_EPOCH) * DAY).round(),
            (None, _) => {
                let time =
                    date::parse_in_order(text, &self.orders, &Utc).map_err(|why| predicate(&why, text))?;
                time.timestamp_millis() as f64 / 1000.0
            }
        };
        if *self.has_dates.get_or_insert(number.is_none()) != number.is_none() {
            return Err("is not written like the times above it: use seconds or dates, not both".into());
        }
        match seconds {
            ..0.0 => Err("is negative, or before 1970".into()),
            ..=MAX_SECONDS => Ok(to_millis(seconds)),
            _ => Err("is too large for a time in seconds; is it in milliseconds?".into()),
        }
    }
}
