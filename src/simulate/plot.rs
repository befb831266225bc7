//! Line and bar plots as inline SVG. A series takes its colour from the class `run-N`.

use maud::{Markup, html};

use super::figures::number;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 270.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 26.0;
const BOTTOM: f64 = HEIGHT - 42.0;

/// A scale from zero.
pub struct Axis {
    title: String,
    most: f64,
    step: f64,
}

impl Axis {
    /// Reaches `most` in at most six steps of a round size.
    pub fn up_to(most: f64, title: impl Into<String>) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let magnitude = 10_f64.powf((most / 6.0).log10().floor());
        let steps = [1.0, 2.0, 5.0].map(|factor| factor * magnitude);
        let step = steps.into_iter().find(|step| most / step <= 6.0).unwrap_or(10.0 * magnitude);
        Self { title: title.into(), most: (most / step).ceil() * step, step }
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=(self.most / self.step).round() as u32).map(|nth| f64::from(nth) * self.step);
        values.map(move |value| (value, number(value, decimals)))
    }

    fn x(&self, value: f64) -> f64 {
        tenths(LEFT + (RIGHT - LEFT) * value / self.most)
    }

    fn y(&self, value: f64) -> f64 {
        tenths(BOTTOM - (BOTTOM - TOP) * value / self.most)
    }
}

/// One series for each run, and perhaps a dashed level for each.
pub fn lines(caption: &str, x: &Axis, y: &Axis, series: &[Vec<(f64, f64)>], levels: &[f64]) -> Markup {
    let path = |points: &[(f64, f64)]| {
        points.iter().map(|&(along, up)| format!("{},{} ", x.x(along), y.y(up))).collect::<String>()
    };
    let marks = html! {
        @for (value, label) in x.ticks() { text.middle x=(x.x(value)) y=(BOTTOM + 16.0) { (label) } }
        @for (run, &level) in levels.iter().enumerate() {
            line class={ "level run-" (run) } x1=(LEFT) x2=(RIGHT) y1=(y.y(level)) y2=(y.y(level)) {}
        }
        @for (run, points) in series.iter().enumerate() { polyline class={ "run-" (run) } points=(path(points)) {} }
    };
    frame(caption, &x.title, y, marks)
}

/// A value, and the words that its tooltip shows.
type Bar = (f64, String);

/// For each name, one bar for each run that has a value.
pub fn bars(caption: &str, x_title: &str, y: &Axis, groups: &[(&str, Vec<Option<Bar>>)]) -> Markup {
    let room = (RIGHT - LEFT) / groups.len().max(1) as f64;
    let marks = html! {
        @for (nth, (name, values)) in groups.iter().enumerate() {
            @let middle = LEFT + room * (nth as f64 + 0.5);
            @let width = (room * 0.7 / values.len() as f64).min(48.0);
            // On a phone, letters are half again as large.
            @for (screen, letter) in [("roomy", 7.0), ("narrow", 10.0)] {
                text class={ "middle " (screen) } x=(tenths(middle)) y=(BOTTOM + 16.0) {
                    (shortened(name, (room / letter) as usize))
                }
            }
            @for (run, value) in values.iter().enumerate() {
                @if let Some((value, words)) = value {
                    @let left = middle + width * (run as f64 - values.len() as f64 / 2.0);
                    rect class={ "run-" (run) } x=(tenths(left)) y=(y.y(*value))
                        width=(tenths(width - 1.0)) height=(tenths(BOTTOM - y.y(*value))) {
                        title { (name) ": " (words) }
                    }
                }
            }
        }
    };
    frame(caption, x_title, y, marks)
}

fn frame(caption: &str, x_title: &str, y: &Axis, marks: Markup) -> Markup {
    html! {
        figure {
            figcaption { (caption) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(caption) {
                text x=(LEFT) y=(TOP - 12.0) { (y.title) }
                text.middle x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 6.0) { (x_title) }
                @for (value, label) in y.ticks() {
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(y.y(value)) y2=(y.y(value)) {}
                    text.end x=(LEFT - 6.0) y=(y.y(value) + 4.0) { (label) }
                }
                (marks)
            }
        }
    }
}

fn shortened(name: &str, letters: usize) -> String {
    if name.chars().count() <= letters {
        return name.to_owned();
    }
    name.chars().take(letters.saturating_sub(1)).chain(['…']).collect()
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
