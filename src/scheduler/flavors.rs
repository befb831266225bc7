//! The choices that a gang has under a queue's resource groups, in the order they are tried.
//!
//! Queues with the same groups and flavors share the answer.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Scheduler;
use super::choice::{Choice, Flavors};
use super::gang::{Gang, Set};
use super::table::{MenuId, OwnerId, Table};
use crate::model::{Amount, ClusterQueue, Flavor, Mismatch, Name, PODS, ResourceGroup, Shape};

/// Combinations of flavors beyond this many are tried only where all pod sets agree.
const MOST_COMBINATIONS: usize = 128;

/// A queue's resource groups without the amounts: the resources and the flavors of each.
pub type Menu = Arc<[(Vec<Name>, Vec<Name>)]>;

#[derive(Default)]
pub struct Routes {
    menus: Table<MenuId, Menu, ()>,
    known: FxHashMap<(MenuId, Gang), Arc<Route>>,
    serial: u64,
}

impl Routes {
    pub fn menu_of(&mut self, queue: &ClusterQueue) -> MenuId {
        let flavors = |group: &ResourceGroup| group.flavors.iter().map(|f| f.flavor.clone()).collect();
        let menu = queue.groups.iter().map(|group| (group.resources.clone(), flavors(group))).collect();
        self.menus.intern(&menu, || ())
    }

    pub fn forget_flavor(&mut self, flavor: &Name) {
        self.known.retain(|(menu, _), _| self.menus.key(*menu).iter().all(|group| !group.1.contains(flavor)));
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

#[derive(Default)]
pub struct Route {
    pub choices: Vec<Arc<Choice>>,
    /// A requested resource that no group covers.
    pub uncovered: Option<Name>,
    /// Flavors that were ruled out.
    pub mismatches: Vec<(Name, Mismatch)>,
}

/// One pod set's need of one resource group.
struct Ask<'a> {
    set: usize,
    group: usize,
    eligible: Vec<&'a Name>,
}

impl Scheduler {
    pub(super) fn route(&mut self, queue: OwnerId, gang: &Gang) -> Arc<Route> {
        let key = (self.queues[queue].menu, gang.clone());
        if let Some(route) = self.routes.known.get(&key) {
            return route.clone();
        }
        let route = Arc::new(self.plot(&self.routes.menus.key(key.0).clone(), gang));
        self.routes.known.entry(key).or_insert(route).clone()
    }

    /// Call it only while no class is parked, since conditions refer to pools.
    pub(super) fn forget_unused_routes(&mut self) {
        let promised =
            self.classes.iter().filter_map(|(_, scheduling_key, _)| self.promise_to(scheduling_key.alone?));
        let promised: Vec<_> = promised.map(|plan| plan.choice.clone()).collect();
        let waiting = self.classes.iter().map(|(_, scheduling_key, _)| &scheduling_key.gang);
        let gangs: FxHashSet<_> = waiting.chain(promised.iter().map(|choice| &choice.gang)).collect();
        let menus: FxHashSet<_> = self.queues.iter().map(|(.., queue)| queue.menu).collect();
        self.routes.known.retain(|(menu, gang), _| menus.contains(menu) && gangs.contains(gang));
        self.routes.menus.retain(|menu| menus.contains(&menu));
        let choices = self.routes.known.values().flat_map(|route| &route.choices).chain(&promised);
        let pools: FxHashSet<_> =
            choices.flat_map(|choice| &choice.parts).map(|part| part.demand.pool).collect();
        self.pools.members.retain(|pool| pools.contains(&pool));
        self.findings.forget();
        self.gangs.forget_unused();
    }

    fn plot(&mut self, menu: &Menu, gang: &Gang) -> Route {
        let mut route = Route::default();
        let requested = gang.sets.iter().filter(|set| set.count > 0).flat_map(|set| set.shape.charge.iter());
        let covered = |resource: &Name| menu.iter().any(|(resources, _)| resources.contains(resource));
        route.uncovered =
            requested.map(|(resource, _)| resource).find(|resource| !covered(resource)).cloned();
        if route.uncovered.is_some() {
            return route;
        }
        let asks = self.asks(menu, gang, &mut route.mismatches);
        for picks in combinations(&asks, &gang.sets) {
            let mut flavors = vec![Flavors::new(); gang.sets.len()];
            for (ask, flavor) in asks.iter().zip(&picks) {
                let wanted = menu[ask.group].0.iter().filter(|resource| wants(&gang.sets[ask.set], resource));
                flavors[ask.set].extend(wanted.map(|resource| (resource.clone(), (*flavor).clone())));
            }
            let clash = flavors.iter().any(|set| labels_clash(&self.config.flavors_of(set.values())));
            let choice =
                if clash { Err(Mismatch::NothingInCommon) } else { self.choose(gang, flavors, |_| None) };
            match choice {
                Ok(choice) => route.choices.push(choice),
                Err(why) => {
                    route.mismatches.push((picks.last().map_or("(none)".into(), |&f| f.clone()), why))
                }
            }
        }
        if route.choices.is_empty() && route.mismatches.is_empty() {
            let flavor = menu.iter().flat_map(|(_, flavors)| flavors).next();
            route.mismatches.push((flavor.map_or("(none)".into(), Name::clone), Mismatch::NothingInCommon));
        }
        route
    }

    fn asks<'a>(&self, menu: &'a Menu, gang: &Gang, mismatches: &mut Vec<(Name, Mismatch)>) -> Vec<Ask<'a>> {
        let mut asks = Vec::new();
        for (at, set) in gang.sets.iter().enumerate() {
            for (group, (resources, flavors)) in menu.iter().enumerate() {
                if !resources.iter().any(|resource| wants(set, resource)) {
                    continue;
                }
                let mut eligible = Vec::new();
                for name in flavors {
                    match self.config.flavors.get(name).and_then(|flavor| mismatch(&set.shape, flavor)) {
                        Some(why) => mismatches.push((name.clone(), why)),
                        None => eligible.push(name),
                    }
                }
                asks.push(Ask { set: at, group, eligible });
            }
        }
        asks
    }
}

fn wants(set: &Set, resource: &str) -> bool {
    resource == PODS
        || set.shape.charge.get(resource) > Amount::ZERO
        || set.shape.zero_requests.iter().any(|name| **name == *resource)
}

/// Only the labels that the flavor sets are compared. The rest is for the nodes to answer.
fn mismatch(shape: &Shape, flavor: &Flavor) -> Option<Mismatch> {
    let tolerations = || shape.tolerations.iter().chain(&flavor.tolerations);
    if let Some(taint) = flavor.node_taints.iter().find(|taint| taint.repels(tolerations())) {
        return Some(Mismatch::Taint(taint.clone()));
    }
    let label = |key: &String| flavor.node_labels.get(key);
    let selected =
        shape.node_selector.iter().all(|(key, value)| label(key).is_none_or(|theirs| theirs == value));
    let allowed = shape.affinity.iter().all(|terms| {
        terms.iter().any(|term| {
            term.labels.0.iter().all(|(key, test)| label(key).is_none_or(|v| test.passes(Some(v))))
        })
    });
    (!selected || !allowed).then_some(Mismatch::Labels)
}

fn labels_clash(flavors: &[&Flavor]) -> bool {
    let labels = || flavors.iter().flat_map(|flavor| &flavor.node_labels);
    labels().any(|(key, value)| labels().any(|(other, theirs)| key == other && value != theirs))
}

/// Flavors in the queue's order, earlier pod sets first. Pod sets of one topology group always
/// share a flavor, and those of one shape are split between flavors only as a last resort.
fn combinations<'a>(asks: &[Ask<'a>], sets: &[Set]) -> Vec<Vec<&'a Name>> {
    let grouped = |a: &Set, b: &Set| a.group.is_some() && a.group == b.group;
    let mut all = extend(asks, |a, b| grouped(&sets[a], &sets[b]) || sets[a].shape == sets[b].shape);
    for more in [extend(asks, |_, _| true), extend(asks, |a, b| grouped(&sets[a], &sets[b]))] {
        for picks in more {
            if !all.contains(&picks) {
                all.push(picks);
            }
        }
    }
    all
}

/// The first combinations in which `tied` pod sets take the same flavor of each group.
fn extend<'a>(asks: &[Ask<'a>], tied: impl Fn(usize, usize) -> bool) -> Vec<Vec<&'a Name>> {
    let mut partial: Vec<Vec<&Name>> = vec![Vec::new()];
    for ask in asks {
        let ties = |other: &Ask| other.group == ask.group && tied(other.set, ask.set);
        let open_to_all =
            |flavor: &&&Name| asks.iter().all(|other| !ties(other) || other.eligible.contains(flavor));
        let open: Vec<&Name> = ask.eligible.iter().filter(open_to_all).copied().collect();
        let longer = partial.iter().flat_map(|picks| {
            let agrees =
                |flavor: &&&Name| asks.iter().zip(picks).all(|(other, pick)| !ties(other) || pick == *flavor);
            open.iter()
                .filter(agrees)
                .map(|&flavor| [picks.as_slice(), &[flavor]].concat())
                .collect::<Vec<_>>()
        });
        partial = longer.take(MOST_COMBINATIONS).collect();
    }
    partial
}
