//! What is known of one watch's connection, and so of how far its objects can be trusted.

use crate::api::watch::Health;
use crate::model::{Span, Time};

/// A healthy watch is heard from several times in this span.
const LONGEST_SILENCE: Span = Span::seconds(45);
/// An API server that is starting answers 403 and 404 until it has read its roles and CRDs.
const STARTUP: Span = Span::seconds(30);

/// Why a subject is missing or stale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    Forbidden(String),
    NotServed,
    Unreachable(String),
}

#[derive(Default)]
pub struct Link {
    pub has_answered: bool,
    /// When its objects were last known to be complete and current.
    pub heard: Option<Time>,
    is_live: bool,
    refusal: Option<Gap>,
    refused_since: Option<Time>,
    trouble: Option<String>,
}

impl Link {
    /// Something came over the connection.
    pub fn hear(&mut self, now: Time) {
        if self.is_live {
            self.heard = Some(now);
        }
    }

    pub fn note(&mut self, health: Health, now: Time) {
        let Health::Down { status, message } = health else {
            *self = Self { has_answered: true, heard: Some(now), is_live: true, ..Self::default() };
            return;
        };
        self.is_live = false;
        match status {
            // The watch lists again by itself.
            410 => return,
            403 | 404 if self.has_answered && now - *self.refused_since.get_or_insert(now) < STARTUP => {
                self.trouble = Some(format!("the API server answers {status}, as it does while it starts"));
            }
            403 => self.refusal = Some(Gap::Forbidden(message)),
            404 => self.refusal = Some(Gap::NotServed),
            _ => (self.trouble, self.refused_since) = (Some(message), None),
        }
        self.has_answered = true;
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    pub fn gap(&self, now: Time) -> Option<Gap> {
        let is_silent = self.heard.is_some_and(|heard| now - heard > LONGEST_SILENCE);
        let trouble = self.trouble.clone().or_else(|| is_silent.then(|| "the connection is silent".into()));
        self.refusal.clone().or(trouble.map(Gap::Unreachable))
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::at;
    use super::*;

    fn down(status: u16) -> Health {
        Health::Down { status, message: "no".into() }
    }

    #[test]
    fn silence_is_an_outage_and_only_a_live_watch_ends_it() {
        let mut link = Link::default();
        link.note(Health::Live, at(0));
        link.hear(at(10));
        assert_eq!(link.gap(at(55)), None);
        assert!(matches!(link.gap(at(56)), Some(Gap::Unreachable(_))));

        link.note(down(410), at(60));
        link.hear(at(61));
        assert_eq!(link.heard, Some(at(10)), "half a list is not current");
        link.note(Health::Live, at(62));
        assert_eq!(link.gap(at(62)), None);
    }

    #[test]
    fn a_refusal_is_believed_at_first_sight_or_once_it_lasts() {
        let mut fresh = Link::default();
        fresh.note(down(403), at(0));
        assert_eq!(fresh.gap(at(0)), Some(Gap::Forbidden("no".into())));

        let mut link = Link::default();
        link.note(Health::Live, at(0));
        for (status, second) in [(403, 1), (0, 20), (404, 40), (403, 69)] {
            link.note(down(status), at(second));
            assert!(matches!(link.gap(at(second)), Some(Gap::Unreachable(_))), "at {second}");
        }
        link.note(down(403), at(70));
        assert_eq!(link.gap(at(70)), Some(Gap::Forbidden("no".into())));
    }
}
