//! How an attempt's GPU time is spread over the days that it ran: evenly, in whole seconds that add up.

use std::ops::Range;

pub const DAY: i64 = 86_400;

#[derive(Clone, Copy)]
pub struct Stretch {
    pub started: i64,
    pub ended: i64,
    pub gpu_seconds: i64,
}

impl Stretch {
    fn before(self, time: i64) -> i64 {
        match time {
            _ if time <= self.started => 0,
            _ if time >= self.ended => self.gpu_seconds,
            _ => {
                let [total, part, whole] = [self.gpu_seconds, time - self.started, self.ended - self.started];
                (i128::from(total) * i128::from(part) / i128::from(whole)) as i64
            }
        }
    }

    /// Its GPU-seconds within a time, and 1 if it started then.
    pub fn within(self, time: &Range<i64>) -> (i64, i64) {
        (self.before(time.end) - self.before(time.start), time.contains(&self.started).into())
    }

    /// The same for each of its days, by their number since 1970.
    pub fn by_day(self) -> impl Iterator<Item = (i64, (i64, i64))> {
        let days = self.started.div_euclid(DAY)..=self.ended.max(self.started).div_euclid(DAY);
        days.map(move |day| (day, self.within(&(day * DAY..(day + 1) * DAY))))
    }
}
