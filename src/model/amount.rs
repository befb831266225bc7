//! Exact quantities. No operation wraps or panics: all of them saturate.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};

/// Thousandths of a unit. A fleet's memory in thousandths of a byte outgrows 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amount(i128);

impl Amount {
    pub const ZERO: Self = Self(0);

    pub const fn from_millis(millis: i128) -> Self {
        Self(millis)
    }

    pub const fn from_units(units: i64) -> Self {
        Self(units as i128 * 1000)
    }

    pub const fn millis(self) -> i128 {
        self.0
    }

    /// For metrics and plots, never for a decision.
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    /// Kubernetes' canonical spelling. Amounts of bytes take a binary suffix where one is exact.
    pub fn canonical(self, resource: &str) -> String {
        if self.0 % 1000 != 0 {
            return format!("{}m", self.0);
        }
        let units = self.0 / 1000;
        let is_bytes = resource.ends_with("memory")
            || resource.ends_with("storage")
            || resource.starts_with("hugepages-");
        let binary = with_suffix(units, 1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
        let decimal = with_suffix(units, 1000, ["", "k", "M", "G", "T", "P", "E"]);
        let (digits, suffix) = if is_bytes && binary.0.abs() < decimal.0.abs() { binary } else { decimal };
        format!("{digits}{suffix}")
    }
}

fn with_suffix(mut units: i128, base: i128, suffixes: [&'static str; 7]) -> (i128, &'static str) {
    let mut step = 0;
    while units != 0 && units % base == 0 && step + 1 < suffixes.len() {
        units /= base;
        step += 1;
    }
    (units, suffixes[step])
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.canonical(""))
    }
}

impl Add for Amount {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Amount {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u32> for Amount {
    type Output = Self;
    fn mul(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_spelt_as_kubernetes_spells_them() {
        for (millis, resource, expected) in [
            (0, "memory", "0"),
            (700, "cpu", "700m"),
            (16_000, "nvidia.com/gpu", "16"),
            (1_024_000, "nvidia.com/gpu", "1024"),
            (2_000_000, "cpu", "2k"),
            ((1536 << 20) * 1000, "memory", "1536Mi"),
            ((1000 << 30) * 1000, "memory", "1000Gi"),
            (16_000_000_000_000, "memory", "16G"),
        ] {
            assert_eq!(Amount::from_millis(millis).canonical(resource), expected);
        }
    }

    #[test]
    fn sums_and_products_saturate() {
        let most = Amount::from_millis(i128::MAX);
        assert_eq!(most + most, most);
        assert_eq!(most * 7, most);
    }
}
