//! `shell`, `exec`, `port-forward` and `--log-dir`, with the shipped role for researchers, through the API server.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::harness::*;

const IMAGE: &str = "--image=trainer:1";

/// Someone who holds `muster-user` in one namespace.
pub struct User<'a>(&'a World, String);

impl<'a> User<'a> {
    pub fn of(w: &'a World, team: &Team) -> Self {
        w.install();
        Self(w, w.holder_of("muster-user", &team.name))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.0.command(MUSTER);
        command.env("KUBECONFIG", &self.1).args(arguments);
        command
    }

    pub fn muster(&self, arguments: &[&str]) -> Output {
        run(&mut self.command(arguments), "")
    }

    pub fn in_background(&self, arguments: &[&str]) -> Background {
        Background::start(self.command(arguments), &scratch("inside").join("output"))
    }
}

/// A command at a terminal.
pub struct Terminal {
    child: Child,
    keys: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let outer = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::grantpt(&outer).and_then(|()| pty::unlockpt(&outer)).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let inner =
            rustix::fs::open(pty::ptsname(&outer, Vec::new()).unwrap(), flags, Mode::empty()).unwrap();
        termios::tcsetwinsize(&outer, Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let child = command
            .stdin(inner.try_clone().unwrap())
            .stdout(inner.try_clone().unwrap())
            .stderr(inner)
            .spawn()
            .unwrap();
        let (keys, screen) = (File::from(outer), Arc::new(Mutex::new(Vec::new())));
        let (mut output, shown) = (keys.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { child, keys, screen }
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn shows(&self, text: &str) {
        until(&format!("the terminal shows {text:?}"), || self.text().contains(text));
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }

    pub fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.keys).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        until("the command has ended", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("The terminal showed:\n{}", self.text());
        }
    }
}

fn holds_nothing(team: &Team) {
    until("nothing is left", || {
        ["AppWrapper", "Workload", "Pod"].iter().all(|kind| team.list(kind).is_empty())
    });
}

#[test]
fn a_shell_queues_opens_a_terminal_and_frees_its_gpus_on_leaving() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = User::of(&w, &team);
    team.start(job("first", 1, 8));
    let mut shell = Terminal::start(ada.command(&["shell", "--gpus", "2"]));
    shell.shows("is waiting because its queue's quota is in use");
    team.finish("first");
    team.delete("AppWrapper", "first");
    shell.shows("master-0$ ");
    shell.press("nvidia-smi\r");
    shell.shows("GPU 1: simulated");
    assert!(shell.is_raw());
    shell.press("exit 3\r");
    assert_eq!((shell.exit_code(), shell.is_raw()), (Some(3), false));
    holds_nothing(&team);

    assert_contains(ada.muster(&["shell", "--gpus", "9"]).failure(), &["can never start"]);
    holds_nothing(&team);
}

#[test]
fn the_cluster_ends_a_shell_whose_client_is_killed_whether_it_runs_or_waits() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = User::of(&w, &team);
    let start =
        |name| Terminal::start(ada.command(&["shell", "--gpus=8", "--keep-alive=8s", "--name", name]));
    let running = start("running");
    running.shows("master-0$ ");
    let waiting = start("waiting");
    waiting.shows("is waiting");
    keeps_for(12, "heartbeats keep both", || {
        team.running("running").len() == 1 && team.exists("AppWrapper", "waiting")
    });
    drop(waiting);
    until("the one that waits is gone", || !team.exists("AppWrapper", "waiting"));
    drop(running);
    holds_nothing(&team);
    assert_contains(team.events("running").concat(), &["no heartbeat for 8s"]);
}

#[test]
fn exec_enters_the_rank_that_is_named_and_says_why_it_cannot() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let ada = User::of(&w, &team);
    let reader = crate::cli::Researcher::of(&w, &team);
    team.start(job("fit", 2, 8));
    team.submit(job("later", 1, 8));
    team.waits(&["later"]);
    assert_eq!(ada.muster(&["exec", "fit", "--", "hostname"]).ok(), "fit-master-0\n");
    assert_eq!(ada.muster(&["exec", "-it", "fit", "--rank", "1", "--", "hostname"]).ok(), "fit-worker-0\n");
    assert_contains(ada.muster(&["exec", "fit", "--rank", "2"]).failure(), &["those that run are 0, 1"]);
    assert_contains(ada.muster(&["port-forward", "later", "80"]).failure(), &["later is waiting"]);
    assert_contains(
        reader.muster(&["exec", "fit"]).failure(),
        &["pods/exec", "the role muster-user allows it"],
    );

    let mut inside = Terminal::start(ada.command(&["exec", "fit"]));
    inside.shows("fit-master-0$ ");
    ada.muster(&["hold", "fit"]).ok();
    assert_eq!(inside.exit_code(), Some(137));
}

/// Answers each connection to port 6006 with the pod's name.
const SERVER: &str = r#"use IO::Socket::INET; $| = 1;
    my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:6006", Listen => 5) or die; print "listening\n";
    while (my $caller = $server->accept) {
        while (<$caller>) { last if $_ eq "\r\n" }
        print $caller "HTTP/1.0 200 OK\r\n\r\n$ENV{HOSTNAME}" . "." x 300000; close $caller }"#;

#[test]
#[ignore = "needs user namespaces and Perl"]
fn real_processes_are_entered_and_reached_and_their_logs_kept() {
    let w = World::exec(Path::new("/usr/bin"));
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = User::of(&w, &team);
    team.create(object(
        "PersistentVolumeClaim",
        "data",
        json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}),
    ));
    let script = r#"[ "$RANK" = 0 ] && exec perl -e "$0"; seq 30000; exec sleep 600"#;
    ada.muster(&[
        "submit",
        "--name=fit",
        "--nodes=2",
        "--log-dir=data:logs",
        IMAGE,
        "--",
        "sh",
        "-c",
        script,
        SERVER,
    ])
    .ok();
    team.runs("fit", 2);

    let large = "0123456789abcde\n".repeat(20_000);
    assert!(run(&mut ada.command(&["exec", "fit", "--", "cat"]), &large).ok() == large);
    let output = ada.muster(&[
        "exec",
        "fit",
        "--rank=1",
        "--",
        "sh",
        "-c",
        "echo $RANK `hostname`; echo oh >&2; exit 7",
    ]);
    assert_eq!((output.code, &*output.stdout, &*output.stderr), (Some(7), "1 fit-worker-0\n", "oh\n"));

    until("it listens", || team.logs("fit-master-0").contains("listening"));
    let [open, closed] = [free_port(), free_port()];
    let mut tunnel =
        ada.in_background(&["port-forward", "fit", &format!("{open}:6006"), &format!("{closed}:6007")]);
    tunnel.prints("to port 6007");
    assert_eq!(http_get(&format!("http://127.0.0.1:{closed}/")), None);
    tunnel.prints("port 6007 of fit-master-0: nothing listens");
    let answer = Some(format!("fit-master-0{}", ".".repeat(300_000)));
    assert!((0..2).all(|_| http_get(&format!("http://127.0.0.1:{open}/")) == answer));
    until("rank 1 has printed", || team.logs("fit-worker-0").ends_with("30000\n"));
    ada.muster(&["cancel", "fit"]).ok();
    assert!(until("port-forward ends with the job", || tunnel.exit_status()).success());
    holds_nothing(&team);

    let mut shell = Terminal::start(ada.command(&["shell", "--gpus=1", "--volume=data:/data"]));
    until("the terminal is raw", || shell.is_raw());
    shell.press("echo `stty size` `wc -l </data/logs/fit-worker-0.attempt-1.log`; sleep 600\r");
    shell.shows("31 97 30000");
    until("Ctrl-C ends the command and not the shell", || {
        shell.press("\x03");
        std::thread::sleep(std::time::Duration::from_millis(200));
        shell.press("echo $((6 * 7))x\r");
        std::thread::sleep(std::time::Duration::from_millis(200));
        shell.text().contains("42x")
    });
    shell.press("exit 0\r");
    assert_eq!(shell.exit_code(), Some(0));
    holds_nothing(&team);
}

#[test]
fn a_gpu_type_and_a_topology_choose_the_nodes_and_check_asks_the_cluster() {
    let w = World::new();
    let flavors = ["a100", "h100"].map(|gpu| w.named(gpu));
    let levels =
        json!({"levels": [{"nodeLabel": "example.com/rack"}, {"nodeLabel": "kubernetes.io/hostname"}]});
    w.create(object("Topology", &w.name, levels));
    for flavor in &flavors {
        w.create(object(
            "ResourceFlavor",
            flavor,
            json!({"nodeLabels": {"world": w.name, "gpu": flavor}, "topologyName": w.name}),
        ));
    }
    let node = |flavor: usize, rack: &str| {
        w.node_with(8, json!({"metadata": {"labels": {"gpu": flavors[flavor], "example.com/rack": rack}}}))
    };
    let nodes = [node(0, "r1"), node(0, "r1"), node(1, "r2"), node(1, "r3"), node(1, "r3")];
    let team = w.team_of(w.cluster_queue("a", &[(&flavors[0], 16), (&flavors[1], 24)]));
    let ada = User::of(&w, &team);
    let flags =
        ["--nodes=2", "--gpus=8", "--cpus=8", "--memory", "8 gb", "--time=2h30", IMAGE, "--", "fit.py"];
    ada.muster(&[&["submit", "--name=fit", "--gpu-type=H100", "--topology=rack"], &flags[..]].concat()).ok();
    assert!(
        team.runs("fit", 2)
            .iter()
            .all(|pod| nodes[3..].iter().any(|node| node == pod.text("/spec/nodeName")))
    );

    let check = |flag| {
        let job = ada.muster(&[&["render", "--name=fit", flag], &flags[..]].concat()).ok();
        run(&mut ada.command(&["check", "-f", "-"]), &job)
    };
    assert_eq!(check("--gpu-type=a100").ok(), "Found 0 problems.\n");
    for (flag, expected) in [("--gpu-type=a10", "GPU type a10"), ("--queue=nowhere", "nowhere")] {
        let output = check(flag);
        assert_eq!(output.code, Some(1));
        assert_contains(output.stdout, &["AppWrapper fit can never start", expected]);
    }
}

#[test]
fn list_and_describe_name_the_same_cause() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(job("fit", 1, 8).policy("retryLimit", "0"));
    team.order(&pods[0], "exit 137 OOMKilled");
    team.reaches("fit", "Failed");
    let cause = team.last_attempt("fit")["cause"].take();
    for command in [&["list"][..], &["describe", "fit"]] {
        assert_contains(
            w.muster(&[command, &["-n", &team.name]].concat()).ok(),
            &[&format!(" {}", cause.as_str().unwrap())],
        );
    }
}

#[test]
fn a_newcomer_binds_the_researchers_role_in_the_sandbox_and_opens_a_shell() {
    let (_permit, home) = (Permit::wait(), scratch("newcomer"));
    let mut sandbox = command(MUSTER);
    sandbox.args(["sandbox", "--run-time=0s", "--dir"]).arg(home.join("sandbox"));
    let mut sandbox = Background::start(sandbox, &home.join("sandbox.log"));
    sandbox.prints("The sandbox is ready");
    let typed = |line: &str, input: &str| {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut program = command(home.join("sandbox/bin").join(program));
        run(program.env("KUBECONFIG", home.join("sandbox/kubeconfig")).args(arguments.split(' ')), input)
    };
    typed("kubectl create rolebinding researchers --clusterrole muster-user --user ada", "").ok();
    until("the role is in force", || {
        typed("kubectl auth can-i create appwrappers --as ada", "").code == Some(0)
    });
    assert_eq!(typed("muster shell --gpus 1 --as ada", "nvidia-smi\n").ok(), "GPU 0: simulated\n");
}

#[test]
fn a_cluster_that_is_not_there_is_named_in_plain_words() {
    let file = scratch("nowhere").join("kubeconfig");
    let typed = |arguments: &[&str], input: &str| {
        run(command(MUSTER).env("KUBECONFIG", &file).args(arguments), input)
    };
    let submit = ["submit", IMAGE, "--", "fit.py"];
    let expected = format!(
        "`muster sandbox`: cannot read the kubeconfig {}: No such file or directory\n",
        file.display()
    );
    assert_contains(typed(&submit, "").failure(), &[&expected]);
    let job = typed(&["render", IMAGE, "--", "fit.py"], "").ok();
    let check = typed(&["check", "-f", "-"], &job);
    assert_contains(&check.stderr, &["whether each job can start is not checked"]);
    assert_eq!(check.ok(), "Found 0 problems.\n");

    let cluster = json!({"name": "c", "cluster": {"server": format!("http://127.0.0.1:{}", free_port())}});
    let config = json!({"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}], "clusters": [cluster]});
    std::fs::write(&file, config.to_string()).unwrap();
    assert_eq!(typed(&submit, "").failure(), "error: cannot reach the cluster: Connection refused\n");
}
