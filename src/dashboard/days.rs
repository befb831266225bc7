//! A chart with a column for each day. Its widths are percentages, so its text has one size on any screen.

use chrono::NaiveDate;
use maud::{Markup, html};

const HEIGHT: f64 = 160.0;

pub struct Band {
    pub name: String,
    /// Classes of the style sheet.
    pub colour: String,
    /// GPU-hours for each day.
    pub values: Vec<f64>,
}

/// Bands stacked on each other, and perhaps a dashed line at a limit.
pub fn chart(label: &str, days: &[NaiveDate], bands: &[Band], limit: Option<f64>) -> Markup {
    let below = |band: usize, day: usize| bands[..band].iter().map(|it| it.values[day]).sum::<f64>();
    let totals = (0..days.len()).map(|day| below(bands.len(), day));
    let top = round_up(totals.chain(limit).fold(0.0, f64::max));
    let y = |hours: f64| format!("{:.1}", HEIGHT * (1.0 - hours / top));
    let x = |days_in: f64| format!("{:.2}%", 100.0 * days_in / days.len() as f64);
    html! {
        svg.chart.days height=(HEIGHT + 22.0) role="img" aria-label=(label) {
            @for level in [0.0, top / 2.0, top] {
                line x2="100%" y1=(y(level)) y2=(y(level)) {}
                text x="-8" y=(y(level)) dy="4" text-anchor="end" { (hours(level)) }
            }
            @for (at, band) in bands.iter().enumerate() {
                @for (day, value) in band.values.iter().enumerate().filter(|(_, value)| **value > 0.0) {
                    rect class=(band.colour) x=(x(day as f64 + 0.1)) width=(x(0.8))
                        y=(y(below(at + 1, day))) height=(format!("{:.1}", HEIGHT * value / top)) {
                        title { (days[day]) ", " (band.name) ": " (hours(*value)) }
                    }
                }
            }
            @if let Some(limit) = limit { line.limit x2="100%" y1=(y(limit)) y2=(y(limit)) {} }
            @for (day, along, anchor) in [(days.first(), "0", "start"), (days.last(), "100%", "end")] {
                @if let Some(day) = day { text x=(along) y=(HEIGHT + 18.0) text-anchor=(anchor) { (day) } }
            }
        }
    }
}

/// One digit, and then zeros.
fn round_up(most: f64) -> f64 {
    let most = if most > 0.0 { most.max(0.01) } else { 1.0 };
    let grain = 10_f64.powf(most.log10().floor());
    (most / grain).ceil() * grain
}

/// With three digits, or all those before the point.
pub fn hours(value: f64) -> String {
    let scale = match value {
        ..1.0 => 1000.0,
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    ((value * scale).round() / scale + 0.0).to_string()
}
