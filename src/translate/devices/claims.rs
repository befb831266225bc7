//! The devices that a pod template asks for, and those that a ResourceClaim has been given.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::selector::Written;
use crate::api::names;
use crate::model::{
    Amount, Awaited, Cause, DeviceClaim, DeviceNeeds, DeviceRequest, MatchAttribute, Name, Resources,
};
use crate::translate::environment::{Surroundings, unknown};
use crate::translate::fields::{List, OrEmpty, Word, partial};
use crate::translate::template::{PodClaim, Spec};

/// What one allocation can hold.
const MOST_DEVICES: u64 = 32;

partial! {
    /// A ResourceClaimTemplate.
    pub struct ClaimTemplate {
        spec: TemplateSpec,
    }

    struct TemplateSpec {
        spec: OrEmpty<ClaimSpec>,
    }

    struct ClaimSpec {
        devices: OrEmpty<Wanted>,
    }

    struct Wanted {
        requests: List<Request>,
        constraints: List<Constraint>,
    }

    struct Request {
        name: Word,
        exactly: Option<Exactly>,
    }

    struct Exactly {
        device_class_name: Word,
        selectors: List<Written>,
        allocation_mode: Word,
        count: Option<u32>,
        admin_access: OrEmpty<bool>,
        capacity: Option<IgnoredAny>,
    }

    struct Constraint {
        requests: List<Word>,
        match_attribute: Option<Name>,
    }

    /// A ResourceClaim.
    pub struct RawClaim {
        metadata: Metadata,
        status: OrEmpty<Status>,
    }

    struct Metadata {
        owner_references: List<OwnerReference>,
    }

    struct Status {
        allocation: OrEmpty<Allocation>,
        reserved_for: List<Consumer>,
    }

    struct Allocation {
        devices: OrEmpty<Results>,
    }

    struct Results {
        results: List<Given>,
    }

    struct Given {
        driver: Word,
        pool: Word,
        device: Word,
        admin_access: OrEmpty<bool>,
    }

    struct Consumer {
        resource: Word,
        uid: Name,
    }
}

impl RawClaim {
    /// The devices that it keeps from others. A placeholder's are its gang's, which has slots for them.
    pub fn allocated(self) -> Option<DeviceClaim> {
        let mut owners = self.metadata.owner_references.iter();
        let is_placeholders =
            owners.any(|it| it.kind == "Pod" && it.name.starts_with(names::PLACEHOLDER_PREFIX));
        let Status { allocation, reserved_for } = self.status.0;
        let taken = allocation.0.devices.0.results.0.into_iter().filter(|it| !*it.admin_access);
        let devices: Vec<_> = taken.map(|it| ((it.driver.0, it.pool.0), it.device.0)).collect();
        let pod = match &reserved_for[..] {
            [only] if &*only.resource == "pods" => Some(only.uid.clone()),
            _ => None,
        };
        (!devices.is_empty() && !is_placeholders).then_some(DeviceClaim { devices, pod })
    }
}

/// A pod's devices.
#[derive(Default)]
pub struct Asked {
    pub needs: DeviceNeeds,
    /// Its requests, with the devices under the names that quota has for them.
    pub chargeable: Resources,
    pub awaits: Option<Awaited>,
}

/// `requests` are the pod's other resources.
pub fn asked(spec: &Spec, requests: Resources, around: &Surroundings) -> Asked {
    let (mut asked, classes) = (Asked::default(), &around.environment.device_classes);
    for (name, amount) in requests.iter() {
        let class = classes.standing_for(name).and_then(|class| classes.named(class, around.config));
        let resource = class.as_ref().and_then(|class| class.resource.clone()).unwrap_or(name.clone());
        asked.chargeable.set(&resource, asked.chargeable.get(&resource) + amount);
        asked.needs.requests.extend(class.map(|class| DeviceRequest {
            resource,
            count: u32::try_from(amount.millis() / 1000).unwrap_or(u32::MAX),
            selectors: class.class.selectors(),
            is_gpu: class.is_gpu,
            extended: Some(name.clone()),
        }));
    }
    for claim in spec.resource_claims.iter() {
        if let Err((what, advice)) = asked.add(claim, around) {
            let message = format!("its resource claim {:?} {what}", &*claim.name);
            asked.awaits.get_or_insert(Awaited { cause: Cause::Never, message, advice });
        }
    }
    asked
}

/// What is wrong with a claim, and what would help.
type Flaw = (String, &'static str);

fn unjudged(what: &str) -> Flaw {
    let advice = "ask for an exact count of devices, in a ResourceClaimTemplate.";
    (format!("{what}, so muster cannot tell how many devices it takes"), advice)
}

fn template<'a>(claim: &PodClaim, around: &Surroundings<'a>) -> Result<Cow<'a, ClaimTemplate>, Flaw> {
    let Some(name) = claim.resource_claim_template_name.clone().if_set() else {
        return Err(unjudged("names a ResourceClaim that pods share"));
    };
    let stored = around.environment.claim_templates.get(&(around.namespace.into(), name.clone()));
    let made = || ClaimTemplate::deserialize((around.component)("ResourceClaimTemplate", &name)?).ok();
    stored.map(Cow::Borrowed).or_else(|| made().map(Cow::Owned)).ok_or_else(|| {
        let what = format!(
            "names ResourceClaimTemplate {name:?}, which does not exist in namespace {}",
            around.namespace
        );
        (what, "create it, or correct its name. The job then starts by itself.")
    })
}

/// What a ResourceQuota counts of the claims that are made for a pod.
pub fn counted(spec: &Spec, around: &Surroundings) -> Vec<(Name, Amount)> {
    let mut counted = Vec::new();
    for template in spec.resource_claims.iter().filter_map(|claim| template(claim, around).ok()) {
        counted.push(("count/resourceclaims.resource.k8s.io".into(), Amount::from_units(1)));
        for it in template.spec.spec.devices.requests.iter().filter_map(|request| request.exactly.as_ref()) {
            let key = format!("{}.deviceclass.resource.k8s.io/devices", &*it.device_class_name);
            counted.push((key.into(), Amount::from_units(it.count.unwrap_or(1).into())));
        }
    }
    counted
}

impl Asked {
    fn add(&mut self, claim: &PodClaim, around: &Surroundings) -> Result<(), Flaw> {
        let template = template(claim, around)?;
        let Wanted { requests, constraints } = &*template.spec.spec.devices;
        let (first, added) = (self.needs.requests.len(), requests.iter().map(|it| request(it, around)));
        let added: Vec<_> = added.collect::<Result<_, _>>()?;
        if added.iter().map(|it| u64::from(it.count)).sum::<u64>() > MOST_DEVICES {
            return Err((
                format!("asks for more than the {MOST_DEVICES} devices of a claim"),
                "use several claims.",
            ));
        }
        for Constraint { requests: named, match_attribute } in constraints.iter() {
            let attribute = match_attribute
                .clone()
                .ok_or_else(|| unjudged("has a constraint other than matchAttribute"))?;
            let bound =
                (0..requests.len()).filter(|&at| named.is_empty() || named.contains(&requests[at].name));
            self.needs
                .constraints
                .push(MatchAttribute { attribute, requests: bound.map(|at| first + at).collect() });
        }
        self.chargeable.add(
            &added.iter().map(|it| (it.resource.clone(), Amount::from_units(it.count.into()))).collect(),
        );
        self.needs.requests.extend(added);
        Ok(())
    }
}

fn request(request: &Request, around: &Surroundings) -> Result<DeviceRequest, Flaw> {
    let exactly = match &request.exactly {
        None => return Err(unjudged("uses firstAvailable")),
        Some(it) if &*it.allocation_mode == "All" => return Err(unjudged("has allocationMode All")),
        Some(it) if *it.admin_access => return Err(unjudged("has adminAccess")),
        Some(it) if it.capacity.is_some() => return Err(unjudged("asks for a share of a device's capacity")),
        Some(exactly) => exactly,
    };
    let (name, classes) = (&*exactly.device_class_name, &around.environment.device_classes);
    let class = classes.named(name, around.config).ok_or_else(|| {
        (
            format!("cannot be met: {}", unknown("DeviceClass", name, &classes.all)),
            "correct the class's name.",
        )
    })?;
    if around.config.device_class_mappings.get(name).is_some_and(|it| it.has_sources) {
        let what = format!(
            "asks for DeviceClass {name:?}, whose quota is by counters or capacity, which muster does not serve"
        );
        return Err((what, "an admin can remove `sources` from its mapping, to count devices."));
    }
    let resource = class.resource.ok_or_else(|| {
        let what = format!("asks for DeviceClass {name:?}, which no quota can count");
        (what, "an admin can list the class in resources.deviceClassMappings, or give it an extendedResourceName.")
    })?;
    let mut selectors = class.class.selectors();
    selectors.extend(exactly.selectors.iter().map(|it| it.0.clone()));
    Ok(DeviceRequest {
        resource,
        count: exactly.count.unwrap_or(1),
        selectors,
        is_gpu: class.is_gpu,
        extended: None,
    })
}
