//! The short names by which people ask for a type of GPU or a level of a topology.

use crate::model::{Flavor, Mismatch, Shape};

/// Every word of the type must be a whole word of the flavor's name or of a node label's value, so
/// `a100` finds `NVIDIA-A100-SXM4-80GB` and `a10` does not.
pub fn other_gpu(shape: &Shape, flavor: &Flavor) -> Option<Mismatch> {
    let wanted = shape.gpu_type.as_ref()?;
    let texts = || flavor.node_labels.values().map(String::as_str).chain([&*flavor.name]);
    let has = |word: &str| texts().flat_map(words).any(|own| own.eq_ignore_ascii_case(word));
    (!words(wanted).all(has)).then(|| Mismatch::GpuType(wanted.clone()))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(['-', '_', '.']).filter(|word| !word.is_empty())
}

/// The level with this label, or else the only one whose label ends in this word.
pub fn depth_of(levels: &[String], label: &str) -> Option<usize> {
    let ends_in_it = |at: &usize| {
        words(&levels[*at].replace('/', "-")).last().is_some_and(|last| last.eq_ignore_ascii_case(label))
    };
    let mut near = (0..levels.len()).filter(ends_in_it);
    levels.iter().position(|level| level == label).or_else(|| near.next().filter(|_| near.next().is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_type_is_made_of_whole_words() {
        let node_labels = [("nvidia.com/gpu.product".into(), "NVIDIA-A100-SXM4-80GB".into())].into();
        let flavor = Flavor { name: "spot".into(), node_labels, ..Flavor::default() };
        let fits = |words: &str| {
            other_gpu(&Shape { gpu_type: Some(words.into()), ..Shape::default() }, &flavor).is_none()
        };
        assert!(["a100", "A100-80gb", "spot", "NVIDIA-A100-SXM4-80GB"].into_iter().all(fits));
        assert!(!["a10", "a100-40gb", "h100", "product"].into_iter().any(fits));
    }

    #[test]
    fn a_level_may_be_named_by_its_last_word_if_no_other_has_it() {
        let levels =
            ["a.com/topology-block", "a.com/rack", "b.com/rack", "kubernetes.io/hostname"].map(String::from);
        let found = ["block", "hostname", "b.com/rack", "rack", "row"].map(|label| depth_of(&levels, label));
        assert_eq!(found, [Some(0), Some(3), Some(2), None, None]);
    }
}
