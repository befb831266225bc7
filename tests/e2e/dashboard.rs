//! The dashboard, over plain HTTP and in a real browser.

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
    let page = |name| format!("/job?uid={}", team.wrapper(name).uid());
    dashboard.shows(&page("flaky"), &["Attempt 1 ended", "flaky-master-0", "<td>9</td>"]);
    dashboard.shows(&page("next"), &["What would help"]);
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

/// Headless, and unable to reach anything but loopback.
fn chromium() -> Command {
    let mut chromium = command("chromium");
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-proxy-server",
    ]);
    chromium.args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-logging=stderr"]);
    chromium.arg(format!("--user-data-dir={}", scratch("chromium").display()));
    chromium
}

#[test]
#[ignore = "needs chromium"]
fn a_browser_draws_the_pages_and_keeps_them_live() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let mut muster = w.command(MUSTER);
    muster.args(["-n", &team.name]);
    let dashboard = Dashboard::start(muster);
    team.start(job("first", 1, 8));
    dashboard.shows("/", &["1 running, 0 waiting"]);

    let pictures = scratch("screenshots");
    for (name, path) in
        [("overview", "/?paused=true"), ("jobs", "/jobs?typing=true"), ("gpus", "/gpus?paused=true")]
    {
        let picture = pictures.join(format!("{name}.png"));
        let flags = ["--dump-dom", "--window-size=1280,900", &format!("--screenshot={}", picture.display())];
        let output = run(chromium().args(flags).arg(dashboard.url(path)), "");
        assert!(!output.stderr.contains(":CONSOLE"), "{name} made the browser complain: {}", output.stderr);
        assert_contains(output.ok(), &["first"]);
        assert!(std::fs::read(picture).unwrap().starts_with(b"\x89PNG"));
    }

    // The browser's list of tabs gives their titles, and the title counts the jobs.
    let port = free_port();
    let mut browser = chromium();
    browser.arg(format!("--remote-debugging-port={port}")).arg(dashboard.url("/"));
    let _browser = Background::start(browser, &pictures.join("browser.log"));
    let has_tab = |title: &str| {
        http_get(&format!("http://127.0.0.1:{port}/json/list")).is_some_and(|tabs| tabs.contains(title))
    };
    until("the page is open", || has_tab("1 running, 0 waiting"));
    team.submit(job("second", 1, 8));
    until("the page has changed by itself", || has_tab("1 running, 1 waiting"));
}
