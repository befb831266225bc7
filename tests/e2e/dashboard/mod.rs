//! The dashboard, over plain HTTP and in a real browser.

mod browser;
mod browsing;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use crate::cli::Researcher;
use crate::harness::*;

pub struct Dashboard {
    port: u16,
    _process: Background,
}

impl Dashboard {
    pub fn start(mut muster: Command) -> Self {
        let port = free_port();
        muster.args(["dashboard", "--port", &port.to_string()]);
        let mut process = Background::start(muster, &scratch("dashboard").join("output"));
        process.prints(&format!("http://127.0.0.1:{port}/"));
        Self { port, _process: process }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    #[track_caller]
    pub fn shows(&self, path: &str, parts: &[&str]) -> String {
        until(&format!("{path} shows {parts:?}"), || {
            http_get(&self.url(path)).filter(|page| parts.iter().all(|part| page.contains(part)))
        })
    }

    /// The whole reply to a request that is written by hand.
    fn reply(&self, method: &str, headers: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        write!(stream, "{method} / HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }
}

#[test]
fn an_admin_sees_the_tree_the_map_and_each_jobs_attempts() {
    let w = World::new();
    let node = w.node_with(8, json!({"metadata": {"labels": {"example.com/rack": "east"}}}));
    let team = w.team("a", 8);
    let mut muster = w.command(MUSTER);
    muster.args(["-n", &team.name]);
    let dashboard = Dashboard::start(muster);
    let pods = team.start(job("flaky", 1, 8));
    team.submit(job("next", 1, 8));
    team.exit(&pods[0], 9);
    team.reruns("flaky", &pods);

    dashboard.shows("/", &["1 running, 1 waiting", "<b>8</b> / 8", "<b>Quota</b>"]);
    dashboard.shows("/gpus", &[&node, &format!("{}/flaky: 8 GPUs", team.name)]);
    let page = |name| format!("/jobs/{}/{name}", team.name);
    dashboard.shows(&page("flaky"), &["Attempt 1 ended", "flaky-master-0", ">9</span>"]);
    dashboard.shows(&page("next"), &["What would help"]);
}

#[test]
fn a_jobs_page_says_what_why_and_describe_do_and_its_commands_work() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let dashboard = Dashboard::start(w.command(MUSTER));
    let (muster, address) =
        (|verb| w.muster(&[verb, "fit", "-n", &team.name]).ok(), format!("/jobs/{}/fit", team.name));
    let pods = team.start(job("fit", 2, 8));
    team.order(&pods[1], "log allocating <b>80</b> GiB");
    until("it has logged", || team.logs(pods[1].name()).contains("allocating"));
    team.order(&pods[1], "exit 137 OOMKilled");
    let pods = team.reruns("fit", &pods);
    let told = ["fit-worker-0 was OOMKilled", "Last lines of fit-worker-0 in attempt 1"];
    dashboard.shows(&address, &[told[0], told[1], "allocating &lt;b&gt;80"]);
    assert_contains(muster("describe"), &[told[0], told[1], "allocating <b>80"]);

    muster("hold");
    until("its pods are gone", || team.pods("fit").is_empty());
    let page = dashboard.shows(&address, &["fit is held", "<code>muster release"]);
    let command = page.split("<code>muster ").find(|rest| rest.starts_with("release")).unwrap();
    w.muster(&Vec::from_iter(command.split('<').next().unwrap().split(' '))).ok();
    team.reruns("fit", &pods);
    let page = dashboard.shows(&address, &["Attempt 3 began"]);
    let described: Value =
        serde_json::from_str(&w.muster(&["describe", "fit", "-ojson", "-n", &team.name]).ok()).unwrap();
    let steps =
        described.items("/timeline").iter().map(|entry| entry.text("/event").split(':').next().unwrap());
    let steps = Vec::from_iter(steps.filter(|step| step.starts_with('A')));
    let again = format!("Admitted to {}", team.name);
    let attempts = ["Attempt 1 began", "Attempt 1 ended", "Attempt 2 began", "Attempt 2 ended"];
    assert_eq!(steps, [&["Admitted"][..], &attempts, &[&again, "Attempt 3 began"]].concat());
    steps.iter().fold(&*page, |rest, step| rest.split_once(&format!("<td>{step}")).expect(step).1);
}

#[test]
fn a_researcher_sees_one_namespace_and_is_told_what_is_missing() {
    let w = World::new();
    w.nodes([8, 8]);
    let (ours, theirs) = (w.team("ours", 8), w.team("theirs", 8));
    let dashboard = Dashboard::start(Researcher::of(&w, &ours).command(&[]));
    let other_node = theirs.start(job("classified", 1, 8))[0].node().to_owned();
    ours.start(job("mine", 1, 8));
    let page =
        dashboard.shows("/", &["mine: 8 GPUs", "not allowed to read ClusterQueues", "Only your own pods"]);
    for secret in ["classified", &theirs.name, &other_node, "role=\"alert\""] {
        assert!(!page.contains(secret), "{secret} is in {page}");
    }
}

#[test]
fn other_origins_and_writes_are_refused() {
    let w = World::new();
    let dashboard = Dashboard::start(w.command(MUSTER));
    assert_contains(
        dashboard.reply("GET", "Host: localhost"),
        &["200 OK", "default-src 'none'", "frame-ancestors 'none'"],
    );
    assert_contains(dashboard.reply("GET", "Host: rebound.example"), &["403 Forbidden"]);
    assert_contains(
        dashboard.reply("GET", "Host: localhost\r\nOrigin: http://other.example"),
        &["403 Forbidden"],
    );
    assert_contains(dashboard.reply("POST", "Host: localhost"), &["405 Method Not Allowed"]);
}
