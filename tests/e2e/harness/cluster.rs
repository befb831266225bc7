//! A running `muster sandbox`, and the controllers that the tests run against it.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use super::*;

/// A control plane takes most of a core while it starts.
const MOST_PRIVATE: usize = 2;
/// Without this flag, a test's controller serves its metrics in plain HTTP.
pub const SECURE_METRICS: &str = "--metrics-secure";
const NO_ELECTION: &str = "--leader-elect=false";

/// Leave to run one more control plane beside the shared one.
pub struct Permit(());

static PERMITS_OUT: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

impl Permit {
    pub fn wait() -> Self {
        *PERMITS_OUT.1.wait_while(lock(&PERMITS_OUT.0), |out| *out >= MOST_PRIVATE).unwrap() += 1;
        Self(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *lock(&PERMITS_OUT.0) -= 1;
        PERMITS_OUT.1.notify_one();
    }
}

/// One failed test must not fail those that share its cluster.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Cluster {
    api: Api,
    /// Has `kubeconfig`, `controller.kubeconfig`, `bin/`, `logs/` and `claims/`.
    pub folder: PathBuf,
    pub history: History,
    pub(super) proxy: Mutex<Option<Proxy>>,
    pub(super) controllers: Arc<Mutex<Vec<Arc<Controller>>>>,
    sandbox: Mutex<Background>,
    _permit: Option<Permit>,
}

impl Deref for Cluster {
    type Target = Api;
    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Cluster {
    /// A sandbox with no nodes and no controller, whose simulated pods run in silence until told to exit.
    pub(super) fn start(name: &str, permit: Option<Permit>, adjust: impl FnOnce(&mut Command)) -> Self {
        let home = scratch(name);
        let folder = home.join("sandbox");
        let mut sandbox = command(MUSTER);
        sandbox.args([
            "sandbox",
            "--no-controller",
            "--nodes=0",
            "--run-time=forever",
            "--log-every=forever",
        ]);
        adjust(sandbox.args(["--audit", "--dir"]).arg(&folder));
        let mut sandbox = Background::start(sandbox, &home.join("sandbox.log"));
        sandbox.prints("The sandbox is ready");
        let api = Api::connect(&folder.join("kubeconfig"));
        let (history, sandbox) = (History::start(&api), Mutex::new(sandbox));
        Self {
            api,
            folder,
            history,
            proxy: Mutex::default(),
            controllers: Arc::default(),
            sandbox,
            _permit: permit,
        }
    }

    /// Installs the manifests, starts one more replica with these flags and only the shipped
    /// service account's rights, and waits until it is ready. It holds no election unless told to.
    #[track_caller]
    pub fn add_controller(&self, flags: &[&str]) -> Arc<Controller> {
        self.install();
        let alone: &[&str] = if flags.contains(&"--leader-elect") { &[] } else { &[NO_ELECTION] };
        let controller = self.new_replica(MUSTER_NAMESPACE, &[alone, flags].concat());
        controller.start();
        self.webhooks_answer();
        controller
    }

    /// Starts one more `muster run --local` with an administrator's rights, and waits until it is ready.
    #[track_caller]
    pub fn add_local_controller(&self, flags: &[&str]) -> Arc<Controller> {
        let controller =
            self.new_controller(&self.folder.join("controller.kubeconfig"), &[&["--local"], flags].concat());
        controller.start();
        controller
    }

    /// A `muster run` that has not been started.
    pub fn new_controller(&self, kubeconfig: &Path, flags: &[&str]) -> Arc<Controller> {
        let mut controllers = lock(&self.controllers);
        let controller = Arc::new(Controller {
            kubeconfig: kubeconfig.to_owned(),
            flags: flags.iter().map(ToString::to_string).collect(),
            log: self.folder.join(format!("logs/muster-{}.log", controllers.len())),
            metrics_port: free_port(),
            health_port: free_port(),
            webhook_port: free_port(),
            process: Mutex::default(),
        });
        controllers.push(controller.clone());
        controller
    }

    /// The first controller.
    pub fn controller(&self) -> Arc<Controller> {
        self.controllers()[0].clone()
    }

    pub fn controllers(&self) -> Vec<Arc<Controller>> {
        lock(&self.controllers).clone()
    }

    /// Kills the API server, and waits until it is back.
    #[track_caller]
    pub fn restart_api_server(&self) {
        let mut sandbox = lock(&self.sandbox);
        let restarts =
            |sandbox: &Background| sandbox.output().matches("The API server has restarted").count();
        let before = restarts(&sandbox);
        sandbox.signal(Signal::USR1);
        within(240, "the API server is back", || restarts(&sandbox) > before);
    }

    /// A command with the administrator's `KUBECONFIG`, and `kubectl` and `muster` on its `PATH`.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = command(program);
        command
            .env("KUBECONFIG", self.folder.join("kubeconfig"))
            .env("PATH", tools::path_with(&self.folder.join("bin")));
        command.env("KUBECACHEDIR", self.folder.join("state/kubectl"));
        command
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> Output {
        run(self.command("kubectl").args(arguments), "")
    }

    #[track_caller]
    pub fn muster(&self, arguments: &[&str]) -> Output {
        run(self.command(MUSTER).args(arguments), "")
    }

    /// `kubectl apply` of some YAML.
    #[track_caller]
    pub fn apply(&self, yaml: &str) -> Output {
        run(self.command("kubectl").args(["apply", "-f-"]), yaml)
    }

    /// Writes a file for this test, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = scratch("file").join(name);
        fs::write(&path, contents).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// A token of a service account, which is created if need be.
    #[track_caller]
    pub fn token_of(&self, namespace: &str, account: &str) -> String {
        let api = self.in_namespace(namespace);
        api.try_create(object("ServiceAccount", account, Value::Null));
        let request = object("TokenRequest", account, json!({"expirationSeconds": 86_400}))
            .with(json!({"apiVersion": "authentication.k8s.io/v1"}));
        let path = api.path("ServiceAccount", &format!("{account}/token"));
        api.send("POST", &path, &request).object().text("/status/token").to_owned()
    }

    /// A kubeconfig with only the rights of a service account.
    #[track_caller]
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> String {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.folder.join("kubeconfig")).unwrap()).unwrap();
        config["users"][0]["user"] = json!({"token": self.token_of(namespace, account)});
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        self.file("kubeconfig", config.to_string())
    }

    /// The audit event of each write so far by anyone but the administrator: controllers and users.
    pub fn writes(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.join("logs/audit.log")).unwrap();
        let is_stored =
            |event: &Value| !event["requestURI"].as_str().is_some_and(|uri| uri.contains("dryRun="));
        log.lines().flat_map(serde_json::from_str).filter(is_stored).collect()
    }
}

pub struct Controller {
    kubeconfig: PathBuf,
    flags: Vec<String>,
    log: PathBuf,
    pub metrics_port: u16,
    pub health_port: u16,
    pub webhook_port: u16,
    process: Mutex<Option<Background>>,
}

impl Controller {
    /// Starts it, with the same ports as before, and does not wait.
    pub fn spawn(&self) {
        let mut muster = command(MUSTER);
        muster.env("KUBECONFIG", &self.kubeconfig).arg("run").args(&self.flags);
        let ports = [
            ("metrics", self.metrics_port),
            ("health-probe", self.health_port),
            ("webhook", self.webhook_port),
        ];
        if !self.flags.iter().any(|flag| flag == SECURE_METRICS || flag == "--local") {
            muster.arg("--metrics-secure=false");
        }
        muster.args(ports.map(|(server, port)| format!("--{server}-bind-address=127.0.0.1:{port}")));
        let mut process = lock(&self.process);
        *process = None;
        *process = Some(Background::start(muster, &self.log));
    }

    #[track_caller]
    pub fn start(&self) {
        self.spawn();
        // In a cluster, a replica is ready as soon as it serves the webhooks.
        let must_schedule = self.flags.iter().any(|flag| flag == NO_ELECTION);
        let has_started =
            || self.is_ready() && (!must_schedule || self.metric("muster_scheduling", &[]) == Some(1.0));
        within(240, "the controller is ready", || has_started() || self.exit_status().is_some());
        assert_eq!(self.exit_status(), None, "the controller ended:\n{}", self.log());
    }

    pub fn is_ready(&self) -> bool {
        http_get(&format!("http://127.0.0.1:{}/readyz", self.health_port)).is_some()
    }

    /// Whether it schedules: only the leader has the queues' series. It needs a ClusterQueue to tell.
    pub fn leads(&self) -> bool {
        let metrics = http_get(&format!("http://127.0.0.1:{}/metrics", self.metrics_port));
        metrics.is_some_and(|metrics| metrics.contains("kueue_pending_workloads{"))
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.process).as_mut()?.exit_status()
    }

    /// `kill -9`.
    pub fn kill(&self) {
        self.end(Signal::KILL);
    }

    pub fn end(&self, signal: Signal) -> ExitStatus {
        lock(&self.process).as_mut().expect("it was never started").end(signal)
    }

    pub fn signal(&self, signal: Signal) {
        lock(&self.process).as_mut().expect("it was never started").signal(signal);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    #[track_caller]
    pub fn metrics(&self) -> String {
        http_get(&format!("http://127.0.0.1:{}/metrics", self.metrics_port)).expect("no metrics are served")
    }

    /// The sum of a metric's series that have these labels, or `None` if there is no such series.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let mut parts = series.split(['{', ',', '}']);
            let has_name = parts.next() == Some(name);
            let has =
                |(key, value): &(&str, &str)| parts.clone().any(|part| part == format!("{key}=\"{value}\""));
            (has_name && labels.iter().all(has)).then(|| value.parse::<f64>().unwrap())
        };
        self.metrics().lines().filter_map(value).reduce(|sum, value| sum + value)
    }
}
