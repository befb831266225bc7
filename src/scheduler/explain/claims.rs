//! What keeps pods off nodes that have room: their devices, their volumes and their rules.

use crate::model::{Blocker, Cause, DeviceRequest, Name, counted};
use crate::scheduler::base::{ClaimsId, Footprint, NodeId, PoolId, Resource, View};
use crate::scheduler::nodes::{NodeInfo, Nodes, Seeker};
use crate::scheduler::placement::{Demand, Part, Placer};

/// Whether no node of a pool would have a pod's devices if all were free.
pub fn no_devices(nodes: &Nodes, pool: PoolId, needs: ClaimsId) -> Option<Blocker> {
    if nodes.in_pool(pool).any(|info| nodes.device_capacity(info, needs, &[]) > 0) {
        return None;
    }
    let never =
        |message, advice: &str| Blocker::Outside { cause: Cause::Never, message, advice: advice.into() };
    let mut devices = nodes.in_pool(pool).filter_map(|info| info.devices.as_ref());
    if let Some(why) = devices.find_map(|devices| devices.matches[needs].error()) {
        let message = format!("muster cannot judge which devices its claims select: {why}.");
        return Some(never(message, "Change the claim's selectors, or its DeviceClass."));
    }
    let too_few = |request: &DeviceRequest| {
        let matching = |info: &NodeInfo| {
            let devices = info.devices.iter().flat_map(|devices| &devices.list);
            devices.filter(|it| it.device.passes(&request.selectors) == Ok(true)).count()
        };
        let most = nodes.in_pool(pool).map(matching).max().unwrap_or(0);
        let DeviceRequest { count, resource, extended, .. } = request;
        (most < *count as usize && extended.is_none()).then(|| {
            format!("A pod claims {count} {resource}, and no node that it may use has more than {most} that match.")
        })
    };
    let requests = &nodes.needs(needs).requests;
    let together =
        || "No node has all the devices that a pod claims, with their attributes matching.".to_owned();
    let message =
        requests.iter().find_map(too_few).or(requests.iter().any(|it| it.extended.is_none()).then(together));
    let advice =
        "Check the claim's count, selectors and constraints against the ResourceSlices of single nodes.";
    Some(never(message?, advice))
}

/// What the user calls the GPUs that a pod claims.
pub fn claimed_resource(nodes: &Nodes, pod: &Footprint) -> Option<Name> {
    Some(nodes.needs(pod.claims()?).requests.iter().find(|request| request.is_gpu)?.resource.clone())
}

/// Why a part cannot use nodes that have the resources for it.
pub fn hindrance(placer: &Placer, part: &Part, found: u32) -> Option<String> {
    if found >= part.count {
        return broken_rule(placer);
    }
    let (nodes, Demand { pod, pool, displaces_below, .. }) = (placer.nodes, &part.demand);
    let holds = |node: NodeId, pod: &Footprint, view: &View| {
        nodes.capacity(
            node,
            Seeker { pod, pool: *pool, displaces_below: *displaces_below, view },
            [].into_iter(),
        )
    };
    let ruled_out = |is_kind: fn(Resource) -> bool| {
        let without = Some(pod.replacing(is_kind, [])).filter(|without| without != &**pod)?;
        let fewer = |&node: &NodeId| holds(node, pod, &placer.view) < holds(node, &without, &placer.view);
        let count = nodes.with_gpus(*pool, pod.gpus, placer.view.tense).filter(fewer).count();
        (count > 0).then(|| counted(count, "node"))
    };
    let devices = ruled_out(|resource| matches!(resource, Resource::Claims(_)));
    let volumes = || ruled_out(|resource| matches!(resource, Resource::Volume(_) | Resource::NewVolumes(_)));
    (devices.map(|nodes| format!("Too few of the free devices match its claims on {nodes}."))).or_else(|| {
        volumes().map(|nodes| format!("Too few more volumes can be attached or bound on {nodes}."))
    })
}

/// The first rule that is too much by itself, or else all of them.
fn broken_rule(placer: &Placer) -> Option<String> {
    let mut titles: Vec<_> =
        placer.parts.iter().flat_map(|it| it.demand.rules.iter()).map(|it| &*it.title).collect();
    titles.sort_unstable();
    titles.dedup();
    let fits_with = |title: Option<&str>| {
        let only = |part: &Part| {
            let rules =
                part.demand.rules.iter().filter(|rule| Some(&*rule.title) == title).cloned().collect();
            Part { demand: Demand { rules, ..part.demand.clone() }, ..part.clone() }
        };
        Placer { parts: &Vec::from_iter(placer.parts.iter().map(only)), ..*placer }.place().is_some()
    };
    if titles.is_empty() || !fits_with(None) {
        return None;
    }
    let alone = titles.iter().find(|title| titles.len() == 1 || !fits_with(Some(title)));
    Some(format!(
        "What rules that out is the {}.",
        alone.map_or_else(|| titles.join(", with the "), |it| (*it).into())
    ))
}
