//! What is in manifests/monitoring, under a real Prometheus.

pub mod scraper;

use std::path::PathBuf;

use scraper::Scraper;

use crate::harness::*;

fn prometheus(program: &str) -> PathBuf {
    tools::debian("prometheus", &["prometheus"]).join("usr/bin").join(program)
}

fn shipped(w: &World, kind: &str) -> Value {
    w.kustomize("monitoring").into_iter().find(|object| object["kind"] == kind).unwrap()
}

fn dashboard_queries(w: &World) -> Vec<String> {
    let dashboard: Value = shipped(w, "ConfigMap").text("/data/muster.json").parse().unwrap();
    let targets = dashboard.items("/panels").iter().flat_map(|panel| panel.items("/targets"));
    let variables = dashboard.items("/templating/list").iter();
    let variables =
        variables.filter_map(|it| it.text("/query").strip_prefix("label_values(")?.split_once(','));
    let queries = targets.map(|target| target.text("/expr").to_owned());
    let queries = queries.chain(variables.map(|(metric, label)| format!("count by ({label} ({metric})")));
    queries.map(|query| query.replace("$queue", ".*").replace("$__rate_interval", "1h")).collect()
}

struct Prometheus {
    port: u16,
    _process: Background,
}

impl Prometheus {
    /// Scrapes every controller as the ServiceMonitor would have it, but more often.
    fn start(w: &World, scraper: &Scraper) -> Self {
        let (monitor, rules) = (shipped(w, "ServiceMonitor"), shipped(w, "PrometheusRule"));
        let endpoint = &monitor["spec"]["endpoints"][0];
        let service = w.in_namespace(monitor.text("/metadata/namespace")).get("Service", "muster-metrics");
        assert_eq!(monitor["spec"]["selector"]["matchLabels"], service["metadata"]["labels"]);
        assert_eq!(endpoint["port"], service["spec"]["ports"][0]["name"]);

        let targets: Value =
            w.controllers().iter().map(|it| format!("127.0.0.1:{}", it.metrics_port)).collect();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [w.file("rules.yaml", rules["spec"].to_string())],
            "scrape_configs": [{
                "job_name": "muster",
                "metrics_path": endpoint["path"],
                "scheme": endpoint["scheme"],
                "bearer_token": scraper.token,
                "tls_config": {"ca_file": scraper.ca_file, "server_name": scraper.server_name},
                "honor_labels": endpoint["honorLabels"],
                "static_configs": [{"targets": targets, "labels": {"namespace": MUSTER_NAMESPACE}}],
            }],
        });
        let (home, port) = (scratch("prometheus"), free_port());
        let mut server = command(prometheus("prometheus"));
        server.current_dir(&home).args(["--config.file", &w.file("prometheus.yaml", config.to_string())]);
        server.arg(format!("--web.listen-address=127.0.0.1:{port}")).arg("--storage.tsdb.path=data");
        Self { port, _process: Background::start(server, &home.join("log")) }
    }

    /// Its finite results. There are none if Prometheus cannot evaluate it.
    fn query(&self, query: &str) -> Vec<f64> {
        let query = serde_urlencoded::to_string([("query", query)]).unwrap();
        let answer = http_get(&format!("http://127.0.0.1:{}/api/v1/query?{query}", self.port));
        let answer: Value = answer.map(|text| text.parse().unwrap()).unwrap_or_default();
        let values =
            answer.items("/data/result").iter().map(|series| series.text("/value/1").parse().unwrap());
        values.filter(|value: &f64| value.is_finite()).collect()
    }

    #[track_caller]
    fn shows(&self, query: &str, value: f64) {
        until(&format!("{query} is {value}"), || self.query(query) == [value]);
    }

    /// Waits until an alert's condition holds, whether or not it has held for long enough to fire.
    #[track_caller]
    fn raises(&self, alert: &str, labels: &str) {
        self.shows(&format!("ALERTS{{alertname='{alert}', {labels}}}"), 1.0);
    }
}

#[test]
#[ignore = "installs Debian's Prometheus"]
fn every_shipped_query_gets_data_from_two_replicas() {
    let w = World::without_controller();
    let settings = w.file("config.yaml", "faults: {setAside: {afterJobs: 1, maxPercent: 50}}");
    let replicas =
        [(); 2].map(|()| w.add_controller(&["--leader-elect", SECURE_METRICS, "--config", &settings]));
    let scraper = Scraper::new(&w);
    let prometheus = Prometheus::start(&w, &scraper);
    prometheus.shows("sum(up)", 2.0);
    prometheus.shows("sum(muster_scheduling)", 1.0);
    assert!(prometheus.query("ALERTS{alertstate='firing'}").is_empty());

    let [node] = w.nodes([8]);
    let preempting = json!({"spec": {"preemption": {"withinClusterQueue": "LowerPriority"}}});
    let team = w.team_with("a", 8, |queue| queue.with(preempting));
    let mut pods = team.start(job("flaky", 1, 4).policy("retryLimit", "9"));
    for round in 1..=3 {
        team.gains("AppWrapper", "flaky", "PodsReady");
        team.exit(&pods[0], 1);
        pods = team.reruns("flaky", &pods);
        prometheus.shows("sum(muster_recovery_seconds_count)", round.into());
    }
    prometheus.raises("MusterJobFlapping", &format!("namespace='{}', appwrapper='flaky'", team.name));
    // A rate needs a counter to grow after its first scrape, so there are two preemptions.
    team.start(job("brief", 1, 8).priority("high"));
    prometheus.shows("sum(kueue_evicted_workloads_total)", 1.0);
    team.finish("brief");
    team.runs("flaky", 1);
    let urgent = team.start(job("urgent", 1, 8).priority("high"));
    prometheus.shows("sum(kueue_admitted_active_workloads)", 1.0);
    prometheus.shows("sum(kueue_pending_workloads)", 1.0);

    w.nodes([8]);
    prometheus.raises("MusterGPUsIdleWhileJobsWait", "");
    team.exit(&urgent[0], 1);
    team.reruns("urgent", &urgent);
    team.finish("urgent");
    prometheus.raises("MusterNodeSetAside", &format!("node='{node}'"));
    team.runs("flaky", 1);
    team.submit(job("behind", 1, 8));

    let queries = dashboard_queries(&w);
    assert!(!queries.is_empty());
    for query in queries {
        until(&format!("{query} has a result"), || !prometheus.query(&query).is_empty());
    }
    // No test waits an hour, so this one is asked with no patience, about a queue that runs nothing.
    w.team("b", 0).submit(job("stuck", 1, 8));
    let rules = shipped(&w, "PrometheusRule");
    let stuck = rules.items("/spec/groups/0/rules").iter().find(|rule| rule["alert"] == "MusterQueueStuck");
    let stuck = stuck.unwrap().text("/expr").replace("> 3600", "> 0");
    until("one queue is stuck", || prometheus.query(&stuck).len() == 1);

    assert!(prometheus.query("ALERTS{alertname='MusterNoLeader', alertstate='firing'}").is_empty());
    for replica in replicas {
        let metrics = scraper.scrape(&format!("127.0.0.1:{}", replica.metrics_port), &scraper.token).ok();
        run(command(self::prometheus("promtool")).args(["check", "metrics"]), &metrics).ok();
        replica.kill();
    }
    prometheus.raises("MusterNoLeader", "");
}

#[test]
#[ignore = "installs Debian's Prometheus"]
fn the_rules_pass_promtool_and_fire_on_time() {
    let folder = scratch("rules");
    let rules = std::fs::read_to_string(repository("manifests/monitoring/rules.yaml")).unwrap();
    std::fs::write(folder.join("rules.yaml"), documents(&rules)[0]["spec"].to_string()).unwrap();
    std::fs::copy(repository("tests/e2e/monitoring/alerts.yaml"), folder.join("alerts.yaml")).unwrap();
    for arguments in [["check", "rules", "rules.yaml"], ["test", "rules", "alerts.yaml"]] {
        run(command(prometheus("promtool")).current_dir(&folder).args(arguments), "").ok();
    }
}
