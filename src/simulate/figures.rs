//! One figure of one or two runs, in words. The runs and their difference share a unit and a precision.

/// A figure that these cannot tell from zero is written as `<0.001`.
const MOST_DECIMALS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Measure {
    Count,
    GpuHours,
    /// From 0 to 1.
    Share,
    Seconds,
}

/// A cell for each run. With two, a third holds the second less the first.
pub(super) fn cells(measure: Measure, values: &[Option<f64>]) -> Vec<String> {
    let largest = values.iter().flatten().copied().fold(0.0, f64::max);
    let (unit, length) = unit_for(largest);
    let (unit, length, fewest) = match measure {
        Measure::Count => (String::new(), 1.0, 0),
        Measure::GpuHours => (String::new(), 1.0, 1),
        Measure::Share => ("%".into(), 0.01, 1),
        Measure::Seconds => (format!(" {unit}"), length, usize::from(length > 1.0)),
    };
    let difference = match *values {
        // Sums of the same terms in another order differ in their last bits.
        [Some(first), Some(second)] if (second - first).abs() <= largest * 1e-9 => Some(0.0),
        [Some(first), Some(second)] => Some(second - first),
        _ => None,
    };
    let vanishes = |value: f64, decimals: usize| value != 0.0 && value.abs() / length < step(decimals) / 2.0;
    let all = || values.iter().flatten().copied().chain(difference);
    let decimals = (fewest..MOST_DECIMALS).find(|decimals| !all().any(|value| vanishes(value, *decimals)));
    let decimals = decimals.unwrap_or(MOST_DECIMALS);
    let size = |value: f64| match vanishes(value, decimals) {
        true => format!("<{}", number(step(decimals), decimals)),
        false => number(value.abs() / length, decimals),
    };
    let mut cells =
        Vec::from_iter(values.iter().map(|value| value.map_or("-".into(), |it| size(it) + &unit)));
    if values.len() == 2 {
        cells.push(match difference {
            None => "-".into(),
            Some(0.0) => "same".into(),
            Some(by) if measure == Measure::Share => format!("{}{} points", sign(by), size(by)),
            Some(by) => format!("{}{}{unit}", sign(by), size(by)),
        });
    }
    cells
}

/// `+35%`: the second as a change of the first, where that says something.
pub(super) fn change(measure: Measure, values: &[Option<f64>]) -> Option<String> {
    let [Some(first), Some(second)] = *values else { return None };
    // Only what has gone altogether has fallen by 100%.
    let percent = ((second - first) / first * 100.0).max(if second > 0.0 { -99.0 } else { -100.0 });
    (measure != Measure::Share && first > 0.0 && percent.abs() >= 0.5)
        .then(|| format!("{}{}%", sign(percent), number(percent.abs().round(), 0)))
}

fn sign(value: f64) -> char {
    if value < 0.0 { '-' } else { '+' }
}

fn step(decimals: usize) -> f64 {
    0.1_f64.powi(decimals as i32)
}

/// With a comma between thousands. The value is not negative.
pub(super) fn number(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let mut at = text.find('.').unwrap_or(text.len());
    while at > 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

/// The unit in which a span of this many seconds reads best, and its length.
pub(super) fn unit_for(seconds: f64) -> (&'static str, f64) {
    match seconds {
        ..120.0 => ("s", 1.0),
        ..7200.0 => ("min", 60.0),
        ..259_200.0 => ("h", 3600.0),
        _ => ("d", 86_400.0),
    }
}

#[cfg(test)]
mod tests {
    use super::Measure::*;
    use super::*;

    #[test]
    fn both_runs_and_their_difference_have_one_unit_and_nothing_rounds_to_zero() {
        for (measure, first, second, expected, relative) in [
            (Seconds, 72.0, 9000.0, "0.02 h | 2.50 h | +2.48 h", Some("+12,400%")),
            (Seconds, 8_640_000.0, 4_320_000.0, "100.0 d | 50.0 d | -50.0 d", Some("-50%")),
            (Seconds, 1.0, 864_000.0, "<0.001 d | 10.000 d | +10.000 d", Some("+86,399,900%")),
            (Seconds, 0.0, 30.0, "0 s | 30 s | +30 s", None),
            (Share, 0.5, 0.5002, "50.00% | 50.02% | +0.02 points", None),
            (GpuHours, 0.1 + 0.2, 0.3, "0.3 | 0.3 | same", None),
            (Count, 1200.0, 0.0, "1,200 | 0 | -1,200", Some("-100%")),
        ] {
            let values = [Some(first), Some(second)];
            assert_eq!(cells(measure, &values).join(" | "), expected);
            assert_eq!(change(measure, &values).as_deref(), relative);
        }
        assert_eq!(cells(Count, &[None, Some(1.0)]), ["-", "1", "-"]);
        assert_eq!(cells(Seconds, &[Some(150.0)]), ["2.5 min"]);
    }
}
