//! How a job saves its work, and so what stopping it costs.

use super::Span;

/// The longest notice in a ClusterQueue that sets no maximum.
pub const DEFAULT_MAX_NOTICE: Span = Span::minutes(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoints {
    /// It saves if it is told this long before it is stopped.
    pub notice: Option<Span>,
    /// It saves this often, counted from its start.
    pub interval: Option<Span>,
}

impl Checkpoints {
    /// The notice that it gets in a queue with this maximum. Zero is none.
    pub fn notice_in(&self, max_notice: Option<Span>) -> Span {
        self.notice.unwrap_or_default().min(max_notice.unwrap_or(DEFAULT_MAX_NOTICE)).max(Span::zero())
    }

    /// How much of a run this long is lost if it ends without warning.
    pub fn unsaved(&self, ran: Span) -> Span {
        let ran = ran.max(Span::zero());
        let interval = self.interval.map(|interval| interval.num_milliseconds()).filter(|millis| *millis > 0);
        interval.map_or(ran, |interval| Span::milliseconds(ran.num_milliseconds() % interval))
    }
}
