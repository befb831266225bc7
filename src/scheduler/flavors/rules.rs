//! From a pod set's marks to the rules that placement keeps.

use std::sync::Arc;

use super::Chooser;
use super::pod_sets::PodSetInfo;
use crate::model::{Flavor, HOSTNAME, PodRule};
use crate::scheduler::base::Resource;
use crate::scheduler::nodes::Filter;
use crate::scheduler::placement::{Rule, RuleTest};

impl Chooser<'_> {
    pub(super) fn rules(&mut self, set: &PodSetInfo, flavors: &[&Flavor]) -> Arc<[Rule]> {
        let mut rules = Vec::new();
        for &own in &set.marks {
            let (Resource::Owns(id) | Resource::Matches(id)) = own else { continue };
            let (term, selected) = (self.terms.get(id), Resource::Matches(id));
            let mut add = |mark, key: &str, test| {
                rules.push(Rule { mark, key: [key.to_owned()].into(), test, title: term.title().into() })
            };
            match &term.rule {
                PodRule::Apart(key) if own == selected => add(Resource::Owns(id), key, RuleTest::AtMost(0)),
                PodRule::Apart(key) => add(selected, key, RuleTest::AtMost(0)),
                _ if own == selected => {}
                PodRule::Near(keys) => keys.iter().for_each(|key| add(selected, key, RuleTest::Some)),
                PodRule::Spread(spread) => {
                    let among = self.nodes.pool_for(Filter::for_spread(&set.shape, flavors, spread));
                    let (skew, domains) = (spread.max_skew, spread.min_domains);
                    add(selected, &spread.key, RuleTest::Even { skew, domains, among });
                    // kube-scheduler takes a pinned pod's node for the only domain, which is then too few.
                    if domains > 1 && spread.node_affinity.is_some() {
                        let itself = u32::from(set.marks.contains(&selected));
                        add(selected, HOSTNAME, RuleTest::AtMost(skew.saturating_sub(itself)));
                    }
                }
            }
        }
        rules.into()
    }
}
