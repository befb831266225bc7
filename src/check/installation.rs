//! Faults in how muster is installed, which only a running cluster shows.

use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::{Api, Client};

use super::{Finding, Problem};
use crate::api::config::Config;
use crate::api::history::Filter;
use crate::api::names;
use crate::jobs::kinds::{KindInfo, Origin};
use crate::server::access;
use crate::server::visibility::{GROUP, VERSIONS, registration};
use crate::view::history::{self, Unread};
use crate::view::{Gap, Kind, Watches};

/// What the caller may not read is passed over.
pub async fn check(client: &Client, watches: &Watches, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in VERSIONS.map(|version| format!("{version}.{GROUP}")) {
        let found = Api::<APIService>::all(client.clone()).get(&name).await.ok();
        findings.extend(found.as_ref().and_then(registration::outage).map(|why| Finding {
            problem: Problem::DeadApiService,
            object: format!("APIService {name}"),
            message: format!(
                "does not answer ({why}), which stalls the deletion of every namespace. Start muster, or delete it"
            ),
        }));
    }
    if let Err(Unread::Away(why)) = history::jobs(client, &Filter::default(), 1).await {
        findings.push(Finding {
            problem: Problem::HistoryAway,
            object: "The history".into(),
            message: format!("is kept in Secrets for now, because {why}"),
        });
    }
    let (gaps, account) = (watches.gaps(), account(client).await);
    for kind in Kind::all().filter(|kind| kind.0.origin != Origin::Muster && kind.0.is_queued(config)) {
        let why = match (gaps.get(&kind.subject()), &account) {
            (Some(Gap::NotServed), _) => unserved(client, kind.0).await,
            (Some(Gap::Unreachable(why)), _) => Some(why.clone()),
            (_, Some(account)) => forbidden(client, account, kind.0).await,
            (_, None) => None,
        };
        findings.extend(why.map(|why| Finding {
            problem: Problem::KindNotWatched,
            object: format!("Kind {}", kind.0.name),
            message: format!("cannot be watched by muster, so its jobs are not admitted: {why}"),
        }));
    }
    findings
}

pub async fn has_autoscaler(client: &Client) -> bool {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
    let definitions = Api::<CustomResourceDefinition>::all(client.clone());
    maps.get_metadata(names::CLUSTER_AUTOSCALER_STATUS).await.is_ok()
        || definitions.get_metadata(names::KARPENTER_CRD).await.is_ok()
}

/// The installed controller's service account.
async fn account(client: &Client) -> Option<UserInfo> {
    let binding = Api::<ClusterRoleBinding>::all(client.clone()).get("muster-controller").await.ok()?;
    let account = binding.subjects?.into_iter().find(|subject| subject.kind == "ServiceAccount")?;
    let username = format!("system:serviceaccount:{}:{}", account.namespace?, account.name);
    Some(UserInfo { username: Some(username), ..UserInfo::default() })
}

async fn unserved(client: &Client, kind: &KindInfo) -> Option<String> {
    let name = format!("{}.{}", kind.plural(), kind.group());
    Api::<CustomResourceDefinition>::all(client.clone()).get_metadata(&name).await.ok()?;
    Some(format!("the CRD {name} does not serve {}", kind.api_version))
}

async fn forbidden(client: &Client, account: &UserInfo, kind: &KindInfo) -> Option<String> {
    for verb in ["list", "watch"] {
        let action = access::action(verb, kind.group(), &kind.plural());
        if !access::allows(client, account.clone(), action).await.ok()? {
            return Some(format!("{} may not {verb} {}", account.username.as_ref()?, kind.plural()));
        }
    }
    None
}
