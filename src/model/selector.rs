//! Label selectors, taints and tolerations, with Kubernetes' matching rules.

use std::fmt;

use super::Labels;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    GreaterThan(i64),
    LessThan(i64),
}

impl Test {
    pub fn passes(&self, value: Option<&str>) -> bool {
        let listed = |values: &[String]| values.iter().any(|v| Some(v.as_str()) == value);
        let number = || value.and_then(|v| v.parse::<i64>().ok());
        match self {
            Self::In(values) => listed(values),
            Self::NotIn(values) => !listed(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::GreaterThan(bound) => number().is_some_and(|n| n > *bound),
            Self::LessThan(bound) => number().is_some_and(|n| n < *bound),
        }
    }
}

/// Every test must pass, so the empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub Vec<(String, Test)>);

impl Selector {
    pub fn exactly(labels: &Labels) -> Self {
        Self(labels.iter().map(|(key, value)| (key.clone(), Test::In(vec![value.clone()]))).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, test)| test.passes(labels.get(key).map(String::as_str)))
    }
}

/// One term of a required node affinity.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeTerm {
    pub labels: Selector,
    /// Tests of the node's name, from `matchFields`.
    pub name: Vec<Test>,
}

impl NodeTerm {
    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.labels.matches(labels) && self.name.iter().all(|test| test.passes(Some(name)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: Effect,
}

/// A `None` stands for "any".
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<Effect>,
}

impl Taint {
    /// Whether a pod with these tolerations is kept off the node.
    pub fn repels<'a>(&self, tolerations: impl IntoIterator<Item = &'a Toleration>) -> bool {
        self.effect != Effect::PreferNoSchedule
            && !tolerations.into_iter().any(|toleration| {
                toleration.key.as_ref().is_none_or(|key| *key == self.key)
                    && toleration.value.as_ref().is_none_or(|value| *value == self.value)
                    && toleration.effect.is_none_or(|effect| effect == self.effect)
            })
    }
}

/// As `kubectl taint` takes it.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, effect } = self;
        write!(f, "{key}{}{value}:{effect:?}", if value.is_empty() { "" } else { "=" })
    }
}
