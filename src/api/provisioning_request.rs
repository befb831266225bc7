//! Cluster Autoscaler's ProvisioningRequest. Its CRD is the autoscaler's to install.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::record::{kind, records};

pub const CRD: &str = "provisioningrequests.autoscaling.x-k8s.io";
/// On a pod: the request whose nodes it uses. The autoscaler adds no others for it.
pub const CONSUMES: &str = "autoscaling.x-k8s.io/consume-provisioning-request";
/// On the same pod: that request's class.
pub const CLASS: &str = "autoscaling.x-k8s.io/provisioning-class-name";

kind! {
    pub struct ProvisioningRequest("autoscaling.x-k8s.io", "v1", "provisioningrequests", NamespaceResourceScope) {
        pub spec: RequestSpec,
        pub status: Option<RequestStatus>,
    }
}

records! {
    pub struct RequestSpec {
        pub provisioning_class_name: String,
        pub parameters: BTreeMap<String, String>,
        pub pod_sets: Vec<RequestedPods>,
    }

    pub struct RequestedPods {
        pub pod_template_ref: TemplateRef,
        pub count: i32,
    }

    pub struct TemplateRef {
        pub name: String,
    }

    pub struct RequestStatus {
        pub conditions: Vec<Condition>,
        pub provisioning_class_details: BTreeMap<String, String>,
    }
}
