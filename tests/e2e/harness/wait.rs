//! Waiting for the cluster. Deadlines are generous, since only a failing test ever meets one.

use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(200);

/// What a check returns: a `bool`, or an `Option` whose value the wait passes on.
pub trait Finding {
    type Value;
    fn found(self) -> Option<Self::Value>;
}

impl Finding for bool {
    type Value = ();
    fn found(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Finding for Option<T> {
    type Value = T;
    fn found(self) -> Self {
        self
    }
}

/// Waits up to 90 s for `check` to hold.
#[track_caller]
pub fn until<F: Finding>(what: &str, check: impl FnMut() -> F) -> F::Value {
    within(90, what, check)
}

#[track_caller]
pub fn within<F: Finding>(seconds: u64, what: &str, mut check: impl FnMut() -> F) -> F::Value {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    loop {
        if let Some(value) = check().found() {
            return value;
        }
        assert!(Instant::now() < deadline, "not within {seconds} s: {what}");
        std::thread::sleep(POLL);
    }
}

/// Checks that something stays true for 3 s.
#[track_caller]
pub fn keeps(what: &str, check: impl FnMut() -> bool) {
    keeps_for(3, what, check);
}

#[track_caller]
pub fn keeps_for(seconds: u64, what: &str, mut check: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < deadline {
        assert!(check(), "did not stay true: {what}");
        std::thread::sleep(POLL);
    }
}

/// Creation times have whole seconds. After this, a new object is younger than all before it.
pub fn next_second() {
    let elapsed = k8s_openapi::jiff::Timestamp::now().subsec_millisecond().unsigned_abs();
    std::thread::sleep(Duration::from_millis((1010 - elapsed).into()));
}
