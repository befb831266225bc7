//! The one place where Kubernetes' times meet the model's.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::model;

pub fn to_model(time: &Time) -> model::Time {
    model::Time::from_timestamp_micros(time.0.as_microsecond()).unwrap_or(model::Time::MAX_UTC)
}

/// Drops the fraction of a second, as storing does, so that a time equals itself when read back.
pub fn from_model(time: model::Time) -> Time {
    let seconds = time.timestamp().clamp(0, Timestamp::MAX.as_second());
    Time(Timestamp::from_second(seconds).unwrap_or_default())
}
