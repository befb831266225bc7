//! What a namespace's LimitRanges add to a pod, and when they make the API server refuse it.

use super::fields::{List, Quantities, Word, partial};
use super::quantity;
use super::requests::Requirements;
use crate::model::Amount;

partial! {
    pub struct LimitRange {
        spec: Spec,
    }

    struct Spec {
        limits: List<Limit>,
    }

    struct Limit {
        r#type: Word,
        min: Quantities,
        max: Quantities,
        default: Quantities,
        default_request: Quantities,
        max_limit_request_ratio: Quantities,
    }
}

impl LimitRange {
    fn limits(&self, scope: &str) -> impl Iterator<Item = &Limit> {
        self.spec.limits.iter().filter(move |limit| &*limit.r#type == scope)
    }

    pub(super) fn fill(&self, container: &mut Requirements) {
        for limit in self.limits("Container") {
            // The fallbacks are the API server's own, for a LimitRange that comes from a file.
            let limits = || limit.default.iter().chain(limit.max.iter());
            container.limits.fill(limits());
            container.requests.fill(limit.default_request.iter().chain(limits()).chain(limit.min.iter()));
        }
    }

    /// `scope` is `Container` or `Pod`. The error says which bound is broken.
    pub(super) fn check(&self, scope: &str, asked: &Requirements) -> Result<(), String> {
        for bounds in self.limits(scope) {
            for (resource, min) in bounds.min.iter() {
                let request = asked.requests.get(resource).unwrap_or(Amount::ZERO);
                if request < min {
                    let (request, min) = (request.canonical(resource), min.canonical(resource));
                    return Err(format!("requests {request} of {resource}, below the minimum of {min}"));
                }
            }
            for (resource, max) in bounds.max.iter() {
                let (limit, most) = (asked.limits.get(resource), max.canonical(resource));
                if let Some(above) = limit.max(asked.requests.get(resource)).filter(|amount| *amount > max) {
                    let above = above.canonical(resource);
                    return Err(format!("asks for {above} of {resource}, above the maximum of {most}"));
                }
                if limit.is_none() {
                    return Err(format!("has no {resource} limit, against the maximum of {most}"));
                }
            }
            for (resource, ratio) in bounds.max_limit_request_ratio.iter() {
                let [request, limit] =
                    [&asked.requests, &asked.limits].map(|list| list.get(resource).unwrap_or(Amount::ZERO));
                if limit == Amount::ZERO || limit > quantity::product(request, ratio) {
                    return Err(format!(
                        "needs a {resource} limit of at most {ratio} times its request, by the ratio"
                    ));
                }
            }
        }
        Ok(())
    }
}
