//! The values that all parts of the scheduler share.

mod table;
mod units;
mod view;

pub use self::table::{
    ClaimsId, ClassId, Column, ConditionId, DeviceId, GroupsId, Id, LocalId, NodeId, OwnerId, PoolId,
    SourceId, Table, TermId, UsageId, VolumeId, WorkloadKey, connected, sorted,
};
pub use self::units::{Cell, Charge, Footprint, ONE, Resource, Units, demand, supply, times_in};
pub use self::view::{Change, PlannedStay, Presence, Seniority, Stay, Tense, View};
