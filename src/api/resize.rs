//! What a Workload's status says of an elastic gang, beside the count in its admission.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::record::records;

records! {
    pub struct ResizeStatus {
        /// The indexes of the Workers that stay, such as 0-2,5. If more are admitted, the lowest free ones join them.
        pub workers: Option<String>,
        /// The Workers that it is giving up. They are in its admission until their pods are gone.
        pub leaving: Vec<LeavingWorker>,
        /// The last ten resizes, oldest first.
        pub history: Vec<Resize>,
    }

    pub struct LeavingWorker {
        pub index: u32,
        /// Where its slot is.
        pub node: Option<String>,
        /// When its notice is due to end.
        pub until: Option<Time>,
    }

    pub struct Resize {
        pub at: Option<Time>,
        /// The job's pods, before and after.
        pub from: u32,
        pub to: u32,
        /// Idle, GaveWay, NodeLeaving or NodeLost.
        pub cause: String,
        pub message: String,
    }
}

impl Resize {
    /// It grew into idle quota and room.
    pub const IDLE: &str = "Idle";
    /// It shrank for another job.
    pub const GAVE_WAY: &str = "GaveWay";
    /// It left a node that was about to go, with notice.
    pub const NODE_LEAVING: &str = "NodeLeaving";
    /// A node was lost while no other had room.
    pub const NODE_LOST: &str = "NodeLost";

    pub fn sentence(&self) -> String {
        let verb = if self.to > self.from { "Grew" } else { "Shrank" };
        format!("{verb} from {} to {} pods {}", self.from, self.to, self.message)
    }
}
