//! Pages of made-up clusters, as text. `tests/e2e/dashboard/` has them in a browser.

use futures::FutureExt;
use serde_json::json;

use super::*;
use crate::api::history::{JobRecord, Outcome, UsageRow};
use crate::api::names;
use crate::view::budgets::BudgetView;
use crate::view::history::Unread;
use crate::view::samples::{Sample, at, condition};
use crate::view::{Cache, Gap, Outage, Subject};

fn snapshot(cache: &Cache) -> Snapshot {
    let mut snapshot = Snapshot::of(cache, None, at(60));
    snapshot.depth.sample(&snapshot.jobs, at(60));
    snapshot
}

fn fetch(snapshot: &Snapshot, address: &str) -> (u16, String) {
    let (status, page) = answer(&address.parse().unwrap(), snapshot, None).now_or_never().unwrap();
    (status.as_u16(), page)
}

fn rows(snapshot: &Snapshot, address: &str) -> usize {
    fetch(snapshot, address).1.matches("<a class=\"job\"").count()
}

/// Teams `ml` and `ml-infra`, whose names and queues' names contain each other, in nested cohorts.
fn lab() -> Cache {
    let mut cache = Cache::whole();
    cache.add_cohort("inner", "org");
    cache.add_cluster_queue("shared", "inner", 64, 32);
    cache.add_cluster_queue("shared-too", "org", 8, 0);
    cache.add_local_queue("ml", "shared");
    cache.add_local_queue("ml-infra", "shared-too");
    Sample::running("ml", "fit").add_to(&mut cache);
    let mut kept = Sample::running("ml", "kept-for-debugging");
    kept.wrapper["status"]["phase"] = json!("Failed");
    kept.add_to(&mut cache);
    let mut outside = Sample::running("ml", "outside");
    outside.wrapper["metadata"]["labels"].take();
    outside.workload.take();
    outside.add_to(&mut cache);
    for (second, (team, name, cause)) in
        (1..).zip([("ml", "a", "Quota"), ("ml", "b", "Capacity"), ("ml-infra", "a", "Quota")])
    {
        Sample::waiting(team, name, cause).created(second).add_to(&mut cache);
    }
    cache
}

#[test]
fn text_from_the_cluster_and_from_the_address_stays_text() {
    let hostile = "\"><script>alert(1)</script>";
    let mut cache = Cache::default();
    cache.add_cluster_queue(hostile, hostile, 8, 0);
    cache.add_local_queue("lab", hostile);
    let mut sample = Sample::waiting("lab", hostile, "Quota");
    sample.workload["status"]["conditions"] = json!([condition(names::WAITING, hostile, hostile)]);
    sample.add_to(&mut cache);
    let snapshot = snapshot(&cache);
    let by = |key| Filter::default().with(key, hostile).link("/jobs");
    let pages =
        [jobs::address("lab", hostile), jobs::address(hostile, hostile), by("find"), by("user"), by("kind")];
    for address in pages.iter().map(String::as_str).chain(["/"]) {
        let page = fetch(&snapshot, address).1;
        assert!(page.contains("&lt;script&gt;") && !page.contains("<script>"), "{page}");
    }
}

#[test]
fn in_an_outage_every_page_gives_its_age_and_denies_nothing() {
    for as_of in [Some(at(0)), None] {
        let outage = Outage { why: "refused".into(), as_of };
        let mut snapshot = Snapshot::of(&Cache::whole(), Some(outage), at(660));
        let all = Subject::jobs().into_iter().chain(Subject::SETUP);
        snapshot.gaps = all.map(|subject| (subject, Gap::Unreachable("refused".into()))).collect();
        snapshot.gpus.is_partial = as_of.is_none();
        for address in ["/", "/jobs", "/jobs/lab/fit", "/gpus", "/usage", "/history"] {
            let page = fetch(&snapshot, address).1;
            assert!(page.contains("not answering") && page.contains("/update.js"), "{page}");
            assert_eq!(page.contains("11m old"), as_of.is_some());
            for claim in
                ["live", "not allowed", "no job", "no such", "deleted", "no queues", "no node", "0 running"]
            {
                assert!(!page.to_lowercase().contains(claim), "{claim} is in {page}");
            }
        }
    }
}

#[test]
fn every_count_on_the_overview_is_that_of_the_list_that_it_links_to() {
    let snapshot = snapshot(&lab());
    let page = fetch(&snapshot, "/").1.replace("&amp;", "&");
    let counts = page.split("href=\"").filter_map(|link| {
        let (address, rest) = link.split_once("\">").filter(|_| link.starts_with("/jobs?"))?;
        let figure =
            rest.split_once("</h2><b>").filter(|_| rest.starts_with("<h2>")).map_or(rest, |tile| tile.1);
        Some((address, figure.split('<').next()?.parse::<usize>().ok()?))
    });
    let counts = Vec::from_iter(counts);
    assert_eq!(counts.len(), 12, "{counts:?}");
    assert_eq!(counts[..2], [("/jobs?only=admitted", 2), ("/jobs?state=Waiting", 3)]);
    for (address, count) in counts {
        assert_eq!(rows(&snapshot, address), count, "{address}");
    }
}

#[test]
fn filters_are_exact_and_combine() {
    let snapshot = snapshot(&lab());
    for (query, expected) in [
        ("namespace=ml", 5),
        ("namespace=ml&state=waiting", 2),
        ("clusterQueue=shared&cause=Quota", 1),
        ("cohort=inner&state=Waiting", 2),
        ("cohort=org&state=Waiting&find=", 3),
        ("cohort=none", 0),
        ("find=+ML-infra%2Fa+", 1),
        ("find=ml/+debug", 1),
    ] {
        assert_eq!(rows(&snapshot, &format!("/jobs?{query}")), expected, "{query}");
    }
    let page = fetch(&snapshot, "/jobs?namespace=ml&find=a&page=1").1;
    for part in ["/jobs?namespace=ml&amp;state=Waiting&amp;find=a\"", "name=\"namespace\" value=\"ml\""] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
}

#[test]
fn a_bad_address_gets_a_whole_page_that_says_what_is_wrong() {
    let snapshot = snapshot(&lab());
    for (address, expected, words) in [
        ("/nothing/%ff", 404, "has nothing at /nothing/"),
        ("/jobs/ml/gone", 404, "no such job"),
        ("/jobs/ml/fit?kind=jobset", 404, "no such job"),
        ("/usage?days=0", 400, "from 1 to 366"),
        ("/history?cohort=org", 400, "no filter named cohort"),
        ("/jobs?page=two", 400, "must be a number"),
        ("/jobs?state=Sleeping", 400, "one of Running, Starting"),
        ("/jobs?user=a&user=b", 400, "gives user twice"),
        ("//other.example/?only=x", 400, "href=\"/other.example/\""),
    ] {
        let (status, page) = fetch(&snapshot, address);
        assert!(
            status == expected && page.contains(words) && page.contains("<nav"),
            "{address}: {status} {page}"
        );
    }
}

#[test]
fn a_jobs_page_is_named_for_it_and_has_every_line_of_its_report() {
    let snapshot = Snapshot { flags: " --context prod".into(), ..snapshot(&lab()) };
    let page = fetch(&snapshot, "/jobs/ml/b").1;
    for part in [
        "<title>ml/b · Waiting · muster",
        "b is waiting because the nodes have too little room.",
        "<dt>Ahead of it</dt><dd>a (16 GPUs)",
        "href=\"/jobs/ml/a\"",
        "<code>muster cancel b -n ml --context prod</code>",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
}

#[test]
fn only_gpus_that_a_pod_could_have_count_as_free() {
    let mut cache = Cache::whole();
    cache.add_node("node", json!({}));
    cache.add_pod("lab", "fills-the-node", json!({}));
    cache.add_node("idle", json!({}));
    cache.add_node("cordoned", json!({"spec": {"unschedulable": true}}));
    cache.add_node("sick", json!({"status": {"allocatable": {"nvidia.com/gpu": "5"}}}));
    for (name, start, end) in [("was-down", 0, 60), ("is-down", 60, 120), ("due", 120, 180)] {
        let window = crate::model::Window { start: at(start), end: at(end) };
        cache.add_node(name, json!({"metadata": {"annotations": {names::MAINTENANCE: window.to_string()}}}));
    }
    let snapshot = snapshot(&cache);
    let (overview, map) = (fetch(&snapshot, "/").1, fetch(&snapshot, "/gpus").1);
    assert!(map.contains("29 GPUs free and usable, of 56; 3 whole nodes"), "{map}");
    assert!(map.contains("maintenance at 2027-01-15 08:02") && map.matches("class=\"due\"").count() == 2);
    assert!(overview.contains("Free and usable</h2><b>29</b>") && overview.contains("of 56; 19 unavailable"));
    assert_eq!(fetch(&snapshot, "/gpus?only=free").1.matches("class=\"node\"").count(), 4);
}

#[test]
fn a_page_of_jobs_does_not_grow_with_their_number() {
    let mut cache = Cache::default();
    cache.add_local_queue("lab", "shared");
    (0..450).for_each(|n| Sample::waiting("lab", &format!("run-{n}"), "Quota").created(n).add_to(&mut cache));
    let snapshot = snapshot(&cache);
    assert_eq!(
        ["", "?page=999", "?find=RUN-44"].map(|query| rows(&snapshot, &format!("/jobs{query}"))),
        [100, 50, 11]
    );
}

#[test]
fn an_array_is_one_row_whose_members_are_counted_found_and_shown() {
    let mut cache = Cache::whole();
    cache.add_local_queue("lab", "shared");
    let mut array = Sample::waiting("lab", "sweep", "Quota").annotated(names::ARRAY, "0-99%3");
    array.wrapper["spec"]["suspend"] = json!(true);
    array.wrapper["status"] = json!({"phase": "Running", "array": {"succeeded": "0-6", "failed": "7"}});
    let mut owners = array.workload.take()["metadata"]["ownerReferences"].take();
    owners[0]["apiVersion"] = json!("workload.codeflare.dev/v1beta2");
    array.add_to(&mut cache);
    let running = ["sweep-8", "sweep-9"].map(|name| Sample::running("lab", name));
    for mut member in running.into_iter().chain([Sample::waiting("lab", "sweep-10", "Quota")]) {
        member.wrapper["metadata"]["ownerReferences"] = owners.clone();
        member.add_to(&mut cache);
    }
    let snapshot = snapshot(&cache);
    let lists = ["", "?group=arrays", "?only=admitted", "?state=Waiting", "?find=lab/sweep-9", "/lab/sweep"];
    assert_eq!(lists.map(|rest| rows(&snapshot, &format!("/jobs{rest}"))), [1, 1, 2, 1, 1, 3]);
    assert_eq!((snapshot.tree[0].running, snapshot.tree[0].waiting), (2, 1));
    assert!(fetch(&snapshot, "/").1.contains("Array of 100: 2 running, 90 waiting, 7 succeeded, 1 failed"));
    assert!(fetch(&snapshot, "/jobs/lab/sweep-9").1.contains("member 9 of sweep"));
    assert!(fetch(&snapshot, "/jobs/lab/sweep-50").1.contains("when its turn comes"));
}

#[test]
fn a_chain_is_shown_whole_and_in_order_from_any_of_its_jobs() {
    let mut cache = Cache::whole();
    for (name, after) in
        [("a-report", "c-fit,b-test"), ("b-test", "c-fit"), ("c-fit", "deleted"), ("x", "y"), ("y", "x")]
    {
        Sample::waiting("lab", name, "Dependency").annotated("muster.dev/after", after).add_to(&mut cache);
    }
    Sample::waiting("other", "b-test", "Quota").add_to(&mut cache);
    let snapshot = snapshot(&cache);
    let chain = |name: &str| {
        let page = fetch(&snapshot, &format!("/jobs/lab/{name}")).1;
        let rows = page.split("<tr id=\"lab/").skip(1);
        Vec::from_iter(rows.map(|row| row.split('"').next().unwrap())).join(" ")
    };
    assert_eq!(["a-report", "b-test", "c-fit"].map(chain), ["c-fit b-test a-report"; 3]);
    assert_eq!(chain("y"), "x y");
    assert_eq!(rows(&snapshot, "/jobs?group=chains"), 5);
}

#[test]
fn usage_is_summed_over_the_chosen_days_and_a_budget_through_its_period() {
    // The snapshot is of 15 January.
    let used = [
        ("2026-12-31", "shared", 1000),
        ("2027-01-02", "shared", 30),
        ("2027-01-14", "shared", 50),
        ("2027-01-14", "<b>", 150),
    ];
    let row = |(day, queue, hours): (&str, &str, i64)| UsageRow {
        keys: vec![day.into(), queue.into()],
        gpu_seconds: hours * 3600,
        attempts: 1,
    };
    let rows = Some(Arc::new(Ok(Vec::from(used.map(row)))));
    let [began_at, renews_at] =
        ["2027-01-01T00:00:00Z", "2027-02-01T00:00:00Z"].map(|time| time.parse().unwrap());
    let (queue, gpu_hours, spent_gpu_hours) = ("shared".into(), 100.0, 80.0);
    let budget = BudgetView {
        namespace: None,
        queue,
        period: "month",
        gpu_hours,
        spent_gpu_hours,
        began_at,
        renews_at,
    };
    let snapshot = Snapshot { budgets: vec![budget], ..snapshot(&lab()) };
    let mut figures = usage::Figures { chosen: rows.clone(), by_cluster_queue: rows, by_local_queue: None };
    let week = Filter::default().with("days", "7");
    let page = usage::page(&snapshot, &week, &figures).body.0;
    for part in [
        "&lt;b&gt;</a></td><td class=\"number\">150</td><td class=\"number\">75%",
        "<b>200</b>",
        "2027-01-13, shared: 30<",
        "2027-01-15, shared: 80<",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(!page.contains("2027-01-16, "), "{page}");
    assert!(fetch(&snapshot, "/").1.contains("80% of the month's budget"));

    figures.by_cluster_queue = Some(Arc::new(Err(Unread::Forbidden("all namespaces".into()))));
    let page = usage::page(&snapshot, &week, &figures).body.0;
    assert!(
        page.contains("has spent 80 of its 100") && page.contains("not allowed to read the history"),
        "{page}"
    );
}

#[test]
fn the_history_finds_an_old_job_by_its_name_and_tells_jobs_of_one_name_apart() {
    let record = |name: &str, uid: &str, state| JobRecord {
        namespace: "ml".into(),
        name: name.into(),
        uid: uid.into(),
        state,
        ..JobRecord::default()
    };
    let named = vec![record("fit", "new", Outcome::Cancelled), record("fit", "old", Outcome::Failed)];
    let newest = vec![record("other", "1", Outcome::Failed), named[0].clone()];
    let records =
        history::Records { newest: Some(Arc::new(Ok(newest))), named: Some(Arc::new(Ok(named.clone()))) };
    let rows =
        |query| history::page(&Filter::parse(query).unwrap(), &records).body.0.matches("?uid=").count();
    assert_eq!(["find=ml/fit", "find=ml/fit&outcome=failed"].map(rows), [2, 1]);
    let title = |query| history::job_page(&named[0].name, &Filter::parse(query).unwrap(), &named)?.title;
    assert_eq!(
        ["", "uid=old", "uid=none"].map(title),
        [Some("ml/fit · Cancelled".into()), Some("ml/fit · Failed".into()), None]
    );
}
