//! Sizes of memory and storage as people write them: `8gb`, `8 GiB`, `8G`.
//!
//! A unit with an `i` counts in 1,024s and one without in 1,000s, as in Kubernetes. Letter case, a
//! space and a final `B` change nothing.

use super::quantity;
use super::syntax::quoted;

/// The same size as a Kubernetes quantity.
pub fn parse(text: &str) -> Result<String, String> {
    let trimmed = text.trim();
    let number = trimmed.trim_end_matches(char::is_alphabetic);
    let (unit, number) = (&trimmed[number.len()..], number.trim_end());
    let number = match number.split_once(',') {
        // With three digits after it, a comma could also group thousands.
        Some((whole, fraction)) if fraction.len() < 3 => format!("{whole}.{fraction}"),
        _ => number.to_owned(),
    };
    let not_one = || format!("{} is not a size such as 16Gi, 16GB or 512Mi", quoted(text));
    // What is left of `8Gi2` or `1e3` is no plain number.
    if number.contains(char::is_alphabetic) || quantity::parse(&number).is_err() {
        return Err(not_one());
    }
    let upper = unit.to_uppercase();
    let suffix = match upper.strip_suffix('B').unwrap_or(&upper) {
        _ if unit.is_empty() => {
            return Err(format!(
                "{} is not a size without a unit; write {number}Gi or {number}Mi",
                quoted(text)
            ));
        }
        _ if unit == "m" => {
            return Err(format!(
                "{} is in thousandths of a byte; for megabytes write {number}Mi or {number}M",
                quoted(text)
            ));
        }
        "" => String::new(),
        "K" => "k".into(),
        unit @ ("M" | "G" | "T" | "P" | "E") => unit.into(),
        unit @ ("KI" | "MI" | "GI" | "TI" | "PI" | "EI") => unit.replace('I', "i"),
        _ => return Err(not_one()),
    };
    Ok(number + &suffix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_spaces_and_a_final_b_change_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let number = format!("{}{}", random.u32(1..5000), ["", ".5", ".25"][random.usize(..3)]);
            let unit = ["k", "Ki", "Mi", "G", "Gi", "T", "Ti"][random.usize(..7)];
            let typed =
                format!("{}{unit}{}", ["", " ", "\u{a0}"][random.usize(..3)], ["", "B"][random.usize(..2)]);
            let recased = typed
                .chars()
                .map(|c| if random.bool() { c.to_ascii_lowercase() } else { c.to_ascii_uppercase() });
            let text = number.clone() + &recased.collect::<String>();
            assert_eq!(parse(&text), Ok(format!("{number}{unit}")), "{text}");
        }
        assert_eq!(
            ["512mb", "1,5 GB", "2000000 B"].map(|text| parse(text).unwrap()),
            ["512M", "1.5G", "2000000"]
        );
    }

    #[test]
    fn what_has_two_meanings_or_none_is_refused() {
        for (text, expected) in [
            ("16", "write 16Gi or 16Mi"),
            ("512m", "write 512Mi or 512M"),
            ("1,024MB", "is not a size"),
            ("8 gigs", "is not a size"),
            ("8G2G", "is not a size"),
            ("-8G", "is not a size"),
            ("GB", "is not a size"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
