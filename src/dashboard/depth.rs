//! How many jobs waited in each queue over the last hour, and its chart.
//!
//! The time before the dashboard started, or in which it could not see, is worked out from the jobs that still exist.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use maud::{Markup, html};

use super::palette::Palette;
use crate::model::{Span, Time};
use crate::view::{JobView, State};

const STEP_SECONDS: i64 = 5;
const POINTS: usize = 720;
/// The most steps for which a count is taken to have lasted.
const LONGEST_HELD: usize = 2;
const FEWEST_SHOWN: usize = 24;
const MOST_BANDS: usize = 6;
const OTHERS: &str = "all others";
const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 170.0;

#[derive(Clone, Default)]
pub struct Depth {
    /// The step to which the last point belongs.
    step: Option<i64>,
    /// `POINTS` counts for each queue, oldest first.
    queues: BTreeMap<String, VecDeque<u32>>,
}

impl Depth {
    pub fn sample(&mut self, jobs: &[JobView], now: Time) {
        let step = now.timestamp() / STEP_SECONDS;
        match self.step.replace(step) {
            None => self.recall(jobs, step, POINTS),
            Some(last) => {
                let steps = usize::try_from(step - last).unwrap_or(0).min(POINTS);
                self.advance(steps);
                if steps > LONGEST_HELD {
                    self.recall(jobs, step, steps);
                }
            }
        }
        self.queues.values_mut().for_each(|counts| counts[POINTS - 1] = 0);
        for job in jobs.iter().flat_map(JobView::singly).filter(|job| job.state == State::Waiting) {
            self.counts(job)[POINTS - 1] += 1;
        }
        self.queues.retain(|_, counts| counts.iter().any(|count| *count > 0));
    }

    fn advance(&mut self, steps: usize) {
        for counts in self.queues.values_mut() {
            counts.resize(POINTS + steps, counts[POINTS - 1]);
            counts.drain(..steps);
        }
    }

    /// Works out the last `points` points.
    fn recall(&mut self, jobs: &[JobView], step: i64, points: usize) {
        let first = POINTS - points;
        self.queues.values_mut().for_each(|counts| counts.range_mut(first..).for_each(|count| *count = 0));
        let point = |seconds: i64| {
            (seconds / STEP_SECONDS - step + POINTS as i64 - 1).clamp(first as i64, POINTS as i64) as usize
        };
        for job in jobs.iter().flat_map(JobView::singly).filter(|job| job.state != State::Held) {
            let is_waiting = job.state == State::Waiting;
            let from =
                if is_waiting { step * STEP_SECONDS - job.wait_seconds } else { job.created.timestamp() };
            let end = if is_waiting { POINTS } else { point(from + job.wait_seconds) };
            self.counts(job).range_mut(point(from)..end).for_each(|count| *count += 1);
        }
    }

    fn counts(&mut self, job: &JobView) -> &mut VecDeque<u32> {
        let queue = job.cluster_queue.as_deref().unwrap_or("no queue");
        self.queues.entry(queue.into()).or_insert_with(|| vec![0; POINTS].into())
    }

    /// The deepest queues, then all the others as one.
    fn bands(&self) -> Vec<(&str, Vec<u32>)> {
        let mut bands: Vec<(&str, Vec<u32>)> = self
            .queues
            .iter()
            .map(|(name, counts)| (name.as_str(), counts.iter().copied().collect()))
            .collect();
        if bands.len() > MOST_BANDS {
            bands.sort_by_cached_key(|(_, counts)| Reverse(counts.iter().max().copied()));
            let others = bands.split_off(MOST_BANDS - 1);
            bands.sort();
            bands.push((
                OTHERS,
                (0..POINTS).map(|at| others.iter().map(|(_, counts)| counts[at]).sum()).collect(),
            ));
        }
        bands
    }

    /// Bands stacked on each other, from just before the first job waited.
    pub fn chart(&self, palette: &Palette) -> Markup {
        let Some(now) = self.step.and_then(|step| Time::from_timestamp(step * STEP_SECONDS, 0)) else {
            return html! {};
        };
        let bands = self.bands();
        let totals: Vec<u32> =
            (0..POINTS).map(|at| bands.iter().map(|(_, counts)| counts[at]).sum()).collect();
        let first = totals
            .iter()
            .position(|total| *total > 0)
            .unwrap_or(POINTS)
            .saturating_sub(2)
            .min(POINTS - FEWEST_SHOWN);
        let top = round_up(totals.iter().copied().max().unwrap_or(0));
        let x = |at: usize| (at - first) as f64 * WIDTH / (POINTS - first) as f64;
        let y = |count: u32| HEIGHT * (1.0 - f64::from(count) / f64::from(top));
        // Each band is drawn from the floor, over the taller one behind it.
        let mut heights = totals;
        let mut outlines = Vec::new();
        for (index, (_, counts)) in bands.iter().enumerate().rev() {
            let changes = (first..POINTS).filter(|at| *at == first || heights[*at] != heights[at - 1]);
            let steps: String = changes.map(|at| format!("H{:.1}V{:.1}", x(at), y(heights[at]))).collect();
            outlines.push((index, format!("M0 {HEIGHT}{steps}H{WIDTH}V{HEIGHT}Z")));
            heights.iter_mut().zip(counts).for_each(|(height, count)| *height -= count);
        }
        let colour = |name: &str| if name == OTHERS { "others".into() } else { palette.of_queue(name) };
        let shown = Span::seconds((POINTS - first) as i64 * STEP_SECONDS);
        html! {
            svg.chart viewBox=(format!("-36 -10 {} {}", WIDTH + 40.0, HEIGHT + 32.0)) role="img" aria-label="Waiting jobs over time" {
                @for count in [0, top / 2, top] {
                    line x2=(WIDTH) y1=(y(count)) y2=(y(count)) {}
                    text x="-8" y=(y(count) + 4.0) text-anchor="end" { (count) }
                }
                @for (index, outline) in outlines { path class=(colour(bands[index].0)) d=(outline) {} }
                @for (halves, anchor) in [(0, "start"), (1, "middle"), (2, "end")] {
                    text x=(WIDTH * f64::from(halves) / 2.0) y=(HEIGHT + 18.0) text-anchor=(anchor) {
                        ((now - shown * (2 - halves) / 2).format("%H:%M:%S"))
                    }
                }
            }
            ul.legend {
                @for (name, counts) in &bands {
                    li { i class=(colour(name)) {} (name) " " b { (counts[POINTS - 1]) } }
                }
                @if bands.is_empty() { li { "Nothing waited in the hour before " (now.format("%H:%M")) "." } }
            }
        }
    }
}

/// An even number with few digits that is at least `count`.
fn round_up(count: u32) -> u32 {
    let grain = 10_u32.pow(count.max(1).ilog10()).max(2);
    count.max(1).div_ceil(grain) * grain
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::view::Cache;
    use crate::view::samples::{Sample, at};

    #[test]
    fn the_past_is_recalled_and_the_present_is_sampled() {
        let mut cache = Cache::default();
        cache.add_local_queue("lab", "shared");
        Sample::running("lab", "admitted-at-10").add_to(&mut cache);
        Sample::waiting("lab", "waits", "Quota").created(5).add_to(&mut cache);
        let mut depth = Depth::default();
        depth.sample(&cache.jobs(at(15)), at(15));
        depth.sample(&[], at(25));
        assert_eq!(
            Vec::from_iter(depth.queues["shared"].range(POINTS - 7..).copied()),
            [0, 1, 2, 1, 1, 1, 0]
        );

        // A job that came and started during an outage.
        let mut later = Sample::running("lab", "unseen").created(40);
        later.workload["status"]["conditions"][0]["lastTransitionTime"] = serde_json::json!(at(50));
        let mut cache = Cache::default();
        later.add_to(&mut cache);
        depth.sample(&cache.jobs(at(55)), at(55));
        assert_eq!(
            Vec::from_iter(depth.queues["shared"].range(POINTS - 8..).copied()),
            [1, 0, 0, 0, 1, 1, 0, 0]
        );

        depth.sample(&[], at(5000));
        assert!(depth.queues.is_empty());
    }
}
