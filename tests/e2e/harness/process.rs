//! Running programs, in such a way that none outlives the tests.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};

use rustix::process::Pid;
pub use rustix::process::Signal;

use super::{until, within};

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// A file of this repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A new folder under `target/tmp`, which stays for inspection.
pub fn scratch(name: &str) -> PathBuf {
    let run = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("e2e-{}", std::process::id()));
    fs::create_dir_all(&run).unwrap();
    tempfile::Builder::new().prefix(&format!("{name}-")).rand_bytes(3).tempdir_in(run).unwrap().keep()
}

/// A port that is free now, and that no outgoing connection will take.
pub fn free_port() -> u16 {
    until("a free port", || {
        TcpListener::bind(("127.0.0.1", fastrand::u16(12_000..32_000))).ok()?.local_addr().ok()
    })
    .port()
}

/// The body of a successful plain HTTP `GET`.
pub fn http_get(url: &str) -> Option<String> {
    let agent =
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(std::time::Duration::from_secs(20)));
    agent.build().new_agent().get(url).call().ok()?.into_body().read_to_string().ok()
}

/// A command that gets SIGTERM when the tests end, however they end.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(MUSTER);
    command
        .args(["sandbox-helper", "tether", "--gently", &std::process::id().to_string(), "--"])
        .arg(program);
    command.stdin(Stdio::null()).env("XDG_DATA_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/data"));
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The standard error of a command that must have failed.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(matches!(self.code, Some(1..=100)), "expected a clean failure: {self:?}");
        self.stderr
    }
}

/// Runs a command to its end, with `input` on its standard input.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> Output {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
    let output = command.stdin(stdin).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Output { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// A program that runs beside the test, with all its output in a file. Dropping it stops it.
pub struct Background {
    child: Child,
    log: PathBuf,
}

impl Background {
    pub fn start(mut command: Command, log: &Path) -> Self {
        // A tether ends with the thread that made it, so all are made by one that never ends.
        static PARENT: LazyLock<mpsc::Sender<(Command, mpsc::Sender<Child>)>> = LazyLock::new(|| {
            let (sender, requests) = mpsc::channel::<(Command, mpsc::Sender<Child>)>();
            std::thread::spawn(move || {
                for (mut command, reply) in requests {
                    let _ = command.spawn().map(|child| reply.send(child));
                }
            });
            sender
        });
        let file = File::options().create(true).append(true).open(log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let (reply, child) = mpsc::channel();
        PARENT.send((command, reply)).unwrap();
        Self { child: child.recv().expect("cannot start the program"), log: log.to_owned() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits until the output has `text`, for long enough to allow a first download.
    #[track_caller]
    pub fn prints(&mut self, text: &str) {
        let has_printed = within(900, &format!("{} has {text:?}", self.log.display()), || {
            let has_ended = self.exit_status().is_some();
            let has_printed = self.output().contains(text);
            (has_printed || has_ended).then_some(has_printed)
        });
        assert!(has_printed, "it ended before printing {text:?}:\n{}", self.output());
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Sends `signal` and waits for the end.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        until("the program has ended", || self.exit_status())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        for _ in 0..100 {
            if self.exit_status().is_some() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        self.end(Signal::KILL);
    }
}
