//! Deletes an AppWrapper whose client has fallen silent, as when the laptop of a `muster shell` dies.
//!
//! As with a Lease, silence counts from when the heartbeat was seen to change, so no two clocks are
//! compared. A new leader starts counting afresh, since no heartbeat gets past a webhook that is down.

use kube::ResourceExt;

use crate::api::appwrapper::AppWrapper;
use crate::api::write::Target;
use crate::api::{duration, names};
use crate::lifecycle::request::{Clock, Request, Sequence};
use crate::model::{Span, Time, after};

/// The last heartbeat, and when it was first seen.
pub type Heard = Option<(String, Time)>;

/// The requests that delete it, if it is abandoned.
pub fn abandon(wrapper: &AppWrapper, heard: &mut Heard, clock: &mut Clock) -> Option<Sequence> {
    let patience = wrapper.annotations().get(names::KEEP_ALIVE).and_then(|text| duration::parse(text).ok());
    let is_deleted = wrapper.metadata.deletion_timestamp.is_some();
    let Some(patience) = patience.filter(|span| *span > Span::zero() && !is_deleted) else {
        *heard = None;
        return None;
    };
    let beat = wrapper.annotations().get(names::HEARTBEAT).map_or("", String::as_str);
    heard.take_if(|(last, _)| last != beat);
    let (_, since) = heard.get_or_insert_with(|| (beat.into(), clock.now));
    if !clock.reached(after(*since, patience)) {
        return None;
    }
    let message = format!("Deleted, as its client has sent no heartbeat for {}", duration::format(patience));
    let event = Target::of(wrapper).event(false, "Abandoned", &message, clock.now);
    // At the version seen, so a heartbeat that is on its way saves it.
    Some(vec![vec![Request::Write(Target::of(wrapper).delete())], vec![Request::Write(event)]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_deleted_exactly_when_its_heartbeat_has_stood_still_for_its_keep_alive() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut wrapper = AppWrapper::default();
        wrapper.annotations_mut().insert(names::KEEP_ALIVE.into(), "2 min".into());
        let (mut heard, mut now, mut counted_from, mut deletions) =
            (None, Time::UNIX_EPOCH, Time::UNIX_EPOCH, 0);
        for beat in 0..2000 {
            match random.u8(..8) {
                0 | 1 => {
                    wrapper.annotations_mut().insert(names::HEARTBEAT.into(), beat.to_string());
                    counted_from = now;
                }
                2 => (heard, counted_from) = (None, now),
                _ => {}
            }
            let (mut clock, due) = (Clock::new(now), counted_from + Span::minutes(2));
            let is_deleted = abandon(&wrapper, &mut heard, &mut clock).is_some();
            assert_eq!((is_deleted, clock.wake_at), (now >= due, Some(due).filter(|due| now < *due)));
            deletions += usize::from(is_deleted);
            now += Span::seconds(random.i64(0..5) * 15);
        }
        assert!(deletions > 50);

        wrapper.annotations_mut().remove(names::KEEP_ALIVE);
        assert!(abandon(&wrapper, &mut heard, &mut Clock::new(now + Span::days(9))).is_none());
    }
}
