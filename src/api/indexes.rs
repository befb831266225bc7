//! Sets of indexes as Kubernetes spells them in a Job's status, such as `0-3,7`.

use std::ops::RangeInclusive;

/// What cannot be read is left out.
pub fn parse(text: &str) -> impl Iterator<Item = RangeInclusive<u32>> {
    text.split(',').filter_map(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse().ok()?..=last.parse().ok()?)
    })
}

pub fn count_below(text: &str, end: u32) -> u32 {
    parse(text)
        .map(|run| run.end().saturating_add(1).min(end).saturating_sub(*run.start()))
        .fold(0, u32::saturating_add)
}

/// `indexes` must ascend.
pub fn format(indexes: &[u32]) -> String {
    let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_set_comes_back_from_its_text() {
        assert_eq!(format(&[0, 1, 2, 3, 7]), "0-3,7");
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let set: Vec<u32> = (0..20).filter(|_| random.bool()).collect();
            let text = format(&set);
            assert_eq!(
                (parse(&text).flatten().collect::<Vec<_>>(), count_below(&text, 12) as usize),
                (set.clone(), set.iter().filter(|it| **it < 12).count())
            );
        }
    }
}
