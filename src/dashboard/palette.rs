//! A colour for each team, which it keeps.
//!
//! A name asks for the colour that its hash gives, and takes the next free one. Teams choose in the order
//! of their age, so a new team changes no other's colour, also after a restart.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use crate::view::{Branch, Level};

const HUES: usize = 12;
/// Each hue is used at full strength first, and then pale.
const SHADES: usize = 2;

#[derive(Clone, Default)]
pub struct Palette {
    colours: BTreeMap<String, usize>,
    taken: BTreeSet<usize>,
    /// The team of each ClusterQueue that is one team's only queue.
    owners: BTreeMap<String, String>,
}

impl Palette {
    pub fn add<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        for name in names {
            if !self.colours.contains_key(name) {
                let first = wish(name);
                let mut order = (0..HUES * SHADES).map(|nth| nth / HUES * HUES + (first + nth * 5) % HUES);
                let colour = order.find(|colour| !self.taken.contains(colour)).unwrap_or(first);
                self.taken.insert(colour);
                self.colours.insert(name.into(), colour);
            }
        }
    }

    /// A ClusterQueue that is one team's own has that team's colour.
    pub fn add_queues(&mut self, tree: &[Branch]) {
        let (mut teams, mut queues) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for (team, queue) in tree.iter().filter_map(|it| it.namespace.as_ref().zip(it.parent.as_ref())) {
            teams.entry(queue).or_default().insert(team);
            queues.entry(team).or_default().insert(queue);
        }
        let owner = |(queue, teams): (&&String, &BTreeSet<&String>)| {
            let team = teams.first().filter(|team| teams.len() == 1 && queues[**team].len() == 1)?;
            Some(((*queue).clone(), (*team).clone()))
        };
        self.owners = teams.iter().filter_map(owner).collect();
        let shared =
            tree.iter().filter(|it| it.level == Level::ClusterQueue && !self.owners.contains_key(&it.name));
        self.add(Vec::from_iter(shared.map(|queue| queue.name.as_str())));
    }

    /// As classes of the style sheet.
    pub fn of(&self, name: &str) -> String {
        let colour = self.colours.get(name).copied().unwrap_or_else(|| wish(name));
        format!("hue{}{}", colour % HUES, if colour < HUES { "" } else { " pale" })
    }

    pub fn of_queue(&self, name: &str) -> String {
        self.of(self.owners.get(name).map_or(name, String::as_str))
    }
}

fn wish(name: &str) -> usize {
    usize::from(Sha256::digest(name.as_bytes())[0]) % HUES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twenty_four_teams_differ_and_a_newcomer_changes_no_colour() {
        let names = Vec::from_iter((0..30).rev().map(|nth| format!("team-{nth}")));
        let colours = |known: usize| {
            let mut palette = Palette::default();
            palette.add(names[..known].iter().map(String::as_str));
            Vec::from_iter(names[..known].iter().map(|name| palette.of(name)))
        };
        assert_eq!(BTreeSet::from_iter(colours(24)).len(), 24);
        (1..30).for_each(|known| assert_eq!(colours(known), colours(30)[..known]));
    }
}
