//! Dynamic resource allocation: classes, slices and claims of `resource.k8s.io/v1`.

mod claims;
mod classes;
mod selector;
mod slices;
#[cfg(test)]
mod tests;

pub(super) use self::claims::{Asked, asked, counted};
pub use self::claims::{ClaimTemplate, RawClaim};
pub use self::classes::{Classes, DeviceClass};
pub use self::selector::compile;
pub use self::slices::{Slice, Slices};

pub const API_VERSION: &str = "resource.k8s.io/v1";
