//! Reading the metrics over TLS, as the shipped ServiceMonitor says to.

use crate::harness::*;

pub struct Scraper<'a> {
    w: &'a World,
    pub server_name: String,
    pub ca_file: String,
    /// Of an account that has the reader's role.
    pub token: String,
}

impl<'a> Scraper<'a> {
    /// Waits until a replica has made its certificates.
    pub fn new(w: &'a World) -> Self {
        let monitor = super::shipped(w, "ServiceMonitor");
        let tls = &monitor["spec"]["endpoints"][0]["tlsConfig"];
        let template =
            format!("--template={{{{index .data {} | base64decode}}}}", tls["ca"]["secret"]["key"]);
        let read = ["-n", MUSTER_NAMESPACE, "get", "secret", tls.text("/ca/secret/name"), &template];
        let ca =
            until("the certificates are made", || Some(w.kubectl(&read)).filter(|it| it.code == Some(0)));
        let binding = "create clusterrolebinding scraper --clusterrole=muster-metrics-reader \
            --serviceaccount=default:prometheus";
        w.kubectl(&Vec::from_iter(binding.split_whitespace())).ok();
        let (ca_file, token) = (w.file("ca.crt", ca.stdout), w.token_of("default", "prometheus"));
        Self { w, server_name: tls.text("/serverName").into(), ca_file, token }
    }

    /// kubectl checks certificates with the same library as Prometheus.
    pub fn scrape(&self, address: &str, token: &str) -> Output {
        self.w.kubectl(&[
            "--kubeconfig=/dev/null",
            &format!("--server=https://{address}"),
            &format!("--tls-server-name={}", self.server_name),
            &format!("--certificate-authority={}", self.ca_file),
            &format!("--token={token}"),
            "get",
            "--raw=/metrics",
        ])
    }
}

#[test]
fn metrics_are_served_over_tls_and_only_to_readers() {
    let w = World::without_controller();
    let replica = w.add_controller(&["--leader-elect", SECURE_METRICS]);
    let (scraper, address) = (Scraper::new(&w), format!("127.0.0.1:{}", replica.metrics_port));
    until("a reader gets them", || {
        scraper.scrape(&address, &scraper.token).stdout.contains("\nmuster_leader 1")
    });

    assert_eq!(http_get(&format!("http://{address}/metrics")), None);
    assert_contains(scraper.scrape(&address, "expired").failure(), &["logged in"]);
    let stranger = w.token_of("default", "stranger");
    assert_contains(scraper.scrape(&address, &stranger).failure(), &["Forbidden", "muster-metrics-reader"]);

    // A Secret that lacks the bundle gains it, and keeps its certificates.
    let system = w.in_namespace(MUSTER_NAMESPACE);
    let whole = system.get("Secret", "muster-webhook-cert");
    system.patch("Secret", whole.name(), json!({"data": {"ca.crt": null}}));
    replica.kill();
    replica.start();
    assert_eq!(system.get("Secret", whole.name())["data"], whole["data"]);
}
