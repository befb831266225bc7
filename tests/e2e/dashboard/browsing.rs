//! What only a browser can show: updates in place, the keyboard, colours and a phone's width.

use std::collections::BTreeSet;

use super::Dashboard;
use super::browser::{Browser, DESKTOP, ENTER, PHONE, TAB};
use crate::harness::*;

/// The second is the narrowest on which tables have columns.
const SCREENS: [(u32, u32); 3] = [PHONE, (1100, 800), DESKTOP];

fn dashboard_of(w: &World, team: &Team) -> Dashboard {
    let mut muster = w.command(MUSTER);
    muster.args(["-n", &team.name]);
    Dashboard::start(muster)
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn an_update_keeps_focus_scroll_and_typing() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("first", 1, 8));
    for name in ["second", "third", "fourth", "mine"] {
        team.submit(job(name, 1, 8));
    }
    let (dashboard, browser) = (dashboard_of(&w, &team), Browser::start());
    dashboard.shows("/", &["1 running, 4 waiting"]);
    browser.resize((PHONE.0, 400));
    browser.open(&dashboard.url("/jobs"));
    let focus = || browser.value("document.activeElement.id || document.activeElement.innerText");
    let tab_to = |wanted: &str| {
        until(&format!("the keyboard is on {wanted}"), || {
            browser.press(TAB);
            focus() == wanted
        })
    };
    tab_to("mine");
    assert!(browser.value("scrollY").as_f64() > Some(0.0));

    // Its row moves past the others.
    for name in ["second", "third", "fourth"] {
        w.muster(&["hold", name, "-n", &team.name]).ok();
    }
    browser.sees("#state-Held", "3");
    assert_eq!((focus(), browser.text("tbody tr:nth-child(2) a")), (json!("mine"), "mine".into()));
    assert!(browser.value("scrollY").as_f64() > Some(0.0));
    browser.press(ENTER);
    browser.sees("#why", "mine is waiting because its queue's quota is in use");
    assert_eq!(browser.value("location.pathname"), format!("/jobs/{}/mine", team.name));
    assert_contains(browser.value("document.title").text(""), &["/mine · Waiting"]);

    browser.open(&dashboard.url("/jobs?state=Held"));
    tab_to("find");
    browser.press(&format!("{}/th", team.name));
    team.submit(job("fifth", 1, 8));
    browser.sees("#state-Waiting", "2");
    browser.press(&format!("ird{ENTER}"));
    browser.sees("#state-Held", "1");
    assert_eq!(browser.value("location.search"), format!("?state=Held&find={}%2Fthird", team.name));
    assert_eq!(browser.complaints(), json!([]));

    browser.open(&dashboard.url("/"));
    browser.click("#pause");
    team.delete("AppWrapper", "fifth");
    dashboard.shows("/", &["1 running, 1 waiting"]);
    keeps_for(5, "a paused page stands still", || browser.text("#waiting b") == "2");
    browser.click("#pause");
    browser.sees("#waiting b", "1");
    browser.click("#waiting");
    browser.sees("nav [aria-current=true]", "Waiting 1");

    assert!(!browser.text("main").contains("out of date"));
    drop(dashboard);
    browser.sees("main", "This page is out of date");
    assert!(!browser.text("header").contains("Live"));
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn long_names_and_many_teams_can_be_told_apart_on_any_screen() {
    let w = World::private(&[]);
    let nodes = [1, 2, 3].map(|nth| {
        let name = format!("gke-research-cluster-a3-highgpu-8g-pool-7f3c9d1e-x{nth}.europe-west4.internal");
        w.node_with(8, json!({"metadata": {"name": name, "labels": {"example.com/rack": "east"}}}));
        name
    });
    let teams = Vec::from_iter((0..11).map(|nth| w.team(&format!("team-{nth}"), 2)));
    let long = "a-rather-long-name-for-a-fine-tuning-run-v2";
    let pods = teams[0].start(job(long, 1, 2));
    for team in &teams[1..] {
        team.start(job("fit", 1, 2));
    }
    teams[0].order(&pods[0], "exit 137 OOMKilled");
    teams[0].reruns(long, &pods);
    for name in ["ahead", "waits"] {
        teams[0].submit(job(name, 1, 2));
    }
    let (dashboard, browser) = (Dashboard::start(w.command(MUSTER)), Browser::start());
    let colours = |dashboard: &Dashboard| {
        dashboard.shows("/gpus", &["2 GPUs free and usable, of 24"]);
        browser.open(&dashboard.url("/gpus"));
        browser.value(
            "[...document.querySelectorAll('#teams a i')].map(it => getComputedStyle(it).backgroundColor)",
        )
    };
    let before = colours(&dashboard);
    assert_eq!(BTreeSet::from_iter(before.items("").iter().map(|it| it.text(""))).len(), 11, "{before}");
    let names = nodes.iter().chain(teams.iter().map(|team| &team.name));
    assert_contains(browser.text("#racks"), &Vec::from_iter(names.map(String::as_str)));

    let of_job = |name| format!("/jobs/{}/{name}", teams[0].name);
    let pages = [
        ("overview", "/"),
        ("jobs", "/jobs"),
        ("gpus", "/gpus"),
        ("failed", &of_job(long)),
        ("waits", &of_job("waits")),
    ];
    for screen in SCREENS {
        browser.resize(screen);
        for (name, path) in pages {
            browser.open(&dashboard.url(path));
            browser.fits(name);
        }
    }
    assert_eq!(browser.complaints(), json!([]));

    next_second();
    w.team("a-newcomer", 2);
    assert_eq!(colours(&Dashboard::start(w.command(MUSTER))), before);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_simulators_report_fits_a_phone() {
    let folder = scratch("report");
    let (trace, report, browser) = (folder.join("jobs.csv"), folder.join("report.html"), Browser::start());
    let queues = ["vision", "a-queue-with-a-very-long-name-that-has-to-wrap-somewhere"];
    let job = |nth: usize| {
        format!("{nth},{},{},{},{}\n", nth * 500, 600 + nth * 97 % 9000, 1 << (nth % 6), queues[nth % 2])
    };
    let rows = String::from_iter((0..300).map(job));
    std::fs::write(
        &trace,
        format!("job_id,submission_time,duration,num_gpu,queue\n{rows}huge,0,1,999,vision\n"),
    )
    .unwrap();
    for (name, more) in [("one", &[][..]), ("two", &["--compare=--nodes 12"])] {
        let mut simulate = command(MUSTER);
        simulate
            .args(["simulate", "--nodes=8", "--trace"])
            .arg(&trace)
            .arg("--report")
            .arg(&report)
            .args(more);
        run(&mut simulate, "").ok();
        for screen in [PHONE, DESKTOP] {
            browser.resize(screen);
            browser.open(&format!("file://{}", report.display()));
            browser.fits(name);
        }
    }
    assert_contains(browser.text("table"), &["B - A", "64\t96\t+32 (+50%)"]);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn an_array_and_the_chain_after_it_can_be_followed() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    team.create(job("sweep", 1, 8).annotate("muster.dev/array", "0-9%2"));
    team.submit(job("pick", 1, 8).annotate("muster.dev/after", "sweep"));
    team.runs("sweep-0", 1);
    let (dashboard, browser) = (dashboard_of(&w, &team), Browser::start());
    dashboard.shows("/jobs", &["2 running, 8 waiting", "after sweep"]);
    browser.open(&dashboard.url("/jobs?group=chains"));
    browser.click("a.tag");
    browser.sees("#chain", "pick");
    team.finish("sweep-0");
    browser.sees("#members", "2 running, 7 waiting, 1 succeeded");
    for screen in SCREENS {
        browser.resize(screen);
        browser.fits("array");
    }
    browser.click("#members a.job");
    browser.sees("h1", "of sweep");
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_deleted_job_stays_in_the_history_and_in_its_teams_usage_and_budget() {
    let w = World::private(&[]);
    let mut history = crate::history::Server::new(&w);
    history.start();
    w.nodes([8]);
    let team = w.team_with("a", 8, |queue| queue.annotate("muster.dev/gpu-hours", "1/week"));
    let pods = team.start(job("spent", 1, 8));
    let (dashboard, browser) = (dashboard_of(&w, &team), Browser::start());
    let address = format!("/jobs/{}/spent", team.name);
    dashboard.shows(&address, &["spent is running"]);
    browser.open(&dashboard.url(&address));
    team.undisturbed("spent", &pods);
    team.delete("AppWrapper", "spent");
    browser.sees("h1", "Cancelled");
    browser.sees("#attempts", pods[0].node());

    dashboard.shows("/usage", &["By queue</th>"]);
    browser.click("header a[href='/usage']");
    browser.sees(&format!("#budget-{}", team.name), "of its 1 GPU-hours for this week");
    let has_columns = |place: &str| {
        browser.value(&format!("document.querySelector('{place} rect')?.getBBox().height > 0")) == true
    };
    until("both charts show it", || has_columns("#usage") && has_columns(&format!("#budget-{}", team.name)));
    browser.click("#by-user");
    browser.sees(".totals", "admin");
    browser.click(".totals a[href^='/history']");
    browser.sees("#history", "spent");
    assert_eq!(browser.value("location.search"), "?user=admin");
    for screen in SCREENS {
        browser.resize(screen);
        for (name, path) in [("usage", "/usage"), ("history", "/history"), ("deleted", &address)] {
            browser.open(&dashboard.url(path));
            browser.fits(name);
        }
    }
}
