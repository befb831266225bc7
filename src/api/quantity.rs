//! Kubernetes quantities, read exactly and rounded up to a thousandth.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::syntax::quoted;
use crate::model::{Amount, Resources};

/// A quantity as it was written, in a string or a number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Quantity(pub String);

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Value::deserialize(from)? {
            Value::String(text) => Ok(Self(text)),
            Value::Number(number) => Ok(Self(number.to_string())),
            _ => Err(D::Error::custom("expected a quantity such as 8 or \"16Gi\"")),
        }
    }
}

impl super::record::Field for Quantity {}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true})
    }
}

/// A million times `1E`, in thousandths. Larger quantities are capped, which leaves room to
/// multiply by any pod count and still add exactly.
const MOST: i128 = 10_i128.pow(27);

/// Reads a quantity that is not negative. The error quotes the text.
pub fn parse(text: &str) -> Result<Amount, String> {
    let trimmed = text.trim();
    let unsigned = trimmed.strip_prefix(['+', '-']).unwrap_or(trimmed);
    let (whole, rest) = digits(unsigned);
    let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), digits);
    let Some((tens, twos)) = scale(suffix).filter(|_| whole.len() + fraction.len() > 0) else {
        return Err(format!("{} is not a quantity; write one like 2, 500m, 16G or 16Gi", quoted(text)));
    };
    let millis = scaled(whole, fraction, tens + 3, 1 << twos);
    if millis > 0 && trimmed.starts_with('-') {
        return Err(format!("the quantity {} is negative", quoted(text)));
    }
    Ok(Amount::from_millis(millis))
}

pub fn parse_all(list: &BTreeMap<String, Quantity>) -> Result<Resources, String> {
    list.iter().map(|(resource, Quantity(text))| Ok((resource.as_str(), parse(text)?))).collect()
}

/// In Kubernetes' canonical form.
pub fn spell_all(resources: &Resources) -> BTreeMap<String, Quantity> {
    resources.iter().map(|(name, amount)| (name.to_string(), Quantity(amount.canonical(name)))).collect()
}

/// The product of two quantities, rounded up.
pub fn product(a: Amount, b: Amount) -> Amount {
    Amount::from_millis((a.millis().saturating_mul(b.millis()).saturating_add(999) / 1000).min(MOST))
}

fn digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The powers of ten and of two that a suffix stands for.
fn scale(suffix: &str) -> Option<(i64, u32)> {
    Some(match suffix {
        "" => (0, 0),
        "n" => (-9, 0),
        "u" => (-6, 0),
        "m" => (-3, 0),
        "k" => (3, 0),
        "M" => (6, 0),
        "G" => (9, 0),
        "T" => (12, 0),
        "P" => (15, 0),
        "E" => (18, 0),
        "Ki" => (0, 10),
        "Mi" => (0, 20),
        "Gi" => (0, 30),
        "Ti" => (0, 40),
        "Pi" => (0, 50),
        "Ei" => (0, 60),
        _ => (suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(), 0),
    })
}

/// `whole.fraction × 10^shift × factor`, rounded up, for any number of digits.
fn scaled(whole: &str, fraction: &str, shift: i64, factor: i128) -> i128 {
    let digits = || whole.bytes().chain(fraction.bytes()).map(|digit| i128::from(digit - b'0'));
    let length = whole.len() + fraction.len();
    let point = whole.len() as i64 + shift;
    let before_point = point.clamp(0, length as i64) as usize;
    // Forty zeros on either side already reach the cap, or leave nothing but the rounding.
    let zeros = |count: i64| std::iter::repeat_n(0, count.clamp(0, 40) as usize);

    let integer = digits()
        .take(before_point)
        .chain(zeros(point - length as i64))
        .fold(0, |sum, digit| (sum * 10 + digit).min(MOST));
    // Long multiplication of the digits after the point, from the right.
    let (mut carry, mut inexact) = (0, false);
    for digit in digits().rev().take(length - before_point).chain(zeros(-point)) {
        let product = digit * factor + carry;
        inexact |= product % 10 != 0;
        carry = product / 10;
    }
    integer.saturating_mul(factor).saturating_add(carry + i128::from(inexact)).min(MOST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_exactly() {
        for (text, millis) in [
            ("0", 0),
            ("-0", 0),
            ("+2", 2000),
            ("5.", 5000),
            (".5", 500),
            ("100m", 100),
            ("1.5Gi", (1536 << 20) * 1000),
            ("0.1Ki", 102_400),
            ("2E", 2 * 10_i128.pow(21)),
            ("2E3", 2_000_000),
            ("12e-2", 120),
            ("9223372036854775807", i128::from(i64::MAX) * 1000),
        ] {
            assert_eq!(parse(text), Ok(Amount::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn fractions_of_a_thousandth_round_up() {
        let long = format!("1.{}1Ki", "0".repeat(80));
        for (text, millis) in [("1n", 1), ("1001u", 2), ("1e-2000000000", 1), (&long, 1_024_001)] {
            assert_eq!(parse(text), Ok(Amount::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn huge_quantities_are_capped() {
        for text in ["1e2000000000", &"9".repeat(500), "99999999999999999999999Ei"] {
            assert_eq!(parse(text), Ok(Amount::from_millis(MOST)));
        }
        assert_eq!(parse("0e2000000000"), Ok(Amount::ZERO));
    }

    #[test]
    fn errors_quote_the_value() {
        for text in ["16GB", "", "Gi", ".", "1 Gi", "1K", "1e", "1.2.3", "--1", "-1", "1e99999999999", "٣"] {
            assert!(parse(text).unwrap_err().contains(&format!("\"{text}\"")), "{text}");
        }
    }

    #[test]
    fn canonical_spellings_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let unit = [1, 1000, 1000 << 20, 1_000_000_000][random.usize(..4)];
            let amount = Amount::from_millis(random.i128(0..1 << 40) * unit);
            assert_eq!(parse(&amount.canonical("memory")), Ok(amount));
        }
    }

    #[test]
    fn no_text_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        let alphabet: Vec<char> = "0011999..eEiKm+-é".chars().collect();
        for _ in 0..20_000 {
            let text: String =
                (0..random.usize(..9)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            assert!(parse(&text).ok().is_none_or(|amount| (0..=MOST).contains(&amount.millis())), "{text}");
        }
    }
}
