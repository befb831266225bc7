//! The shell of a simulated container. It answers a few commands from the pod's spec, and runs nothing.

use kube::ResourceExt;

use super::logs::Inside;
use crate::sandbox::exec::session::{Input, Link, STDERR, STDOUT};
use crate::sandbox::objects::GPU;

const COMMANDS: &str = "echo, env, hostname, nvidia-smi and exit";
const NOT_FOUND: u8 = 127;
const KILLED: u8 = 137;
const LONGEST_LINE: usize = 4096;

struct Shell<'a> {
    inside: &'a Inside,
    link: Link,
    tty: bool,
}

/// Returns the exit code.
pub async fn run(inside: &Inside, command: &[String], tty: bool, link: Link) -> u8 {
    let mut shell = Shell { inside, link, tty };
    // Of a script, the last line is the program and the rest its set-up.
    let words = match command {
        [_, flag, script] if flag == "-c" => split(script.lines().last().unwrap_or_default()),
        _ => command.to_vec(),
    };
    let session = async {
        match &words[..] {
            [program] if program.ends_with("sh") => shell.converse().await,
            _ => shell.answer(&words).await,
        }
    };
    tokio::select! {
        code = session => code,
        () = inside.log.closed() => KILLED,
    }
}

fn split(line: &str) -> Vec<String> {
    shlex::split(line.strip_prefix("exec ").unwrap_or(line)).unwrap_or_else(|| vec![line.into()])
}

impl Shell<'_> {
    async fn converse(&mut self) -> u8 {
        let prompt = format!("{}$ ", self.inside.pod.name_any());
        self.show(&format!(
            "This pod is simulated, and knows {COMMANDS}. `muster sandbox --exec` has real shells.\n{prompt}"
        ))
        .await;
        let (mut line, mut code) = (Vec::new(), 0);
        while let Some(input) = self.link.input.recv().await {
            let bytes = match input {
                Input::Bytes(bytes) => bytes,
                Input::Resize { .. } => continue,
                Input::End => break,
            };
            for byte in bytes {
                match byte {
                    b'\x04' if line.is_empty() => return code,
                    b'\r' | b'\n' | b'\x03' => {
                        self.show("\n").await;
                        let words = split(&String::from_utf8_lossy(&std::mem::take(&mut line)));
                        match words.first().filter(|_| byte != b'\x03').map(String::as_str) {
                            Some("exit") => {
                                return words.get(1).and_then(|code| code.parse().ok()).unwrap_or(code);
                            }
                            Some(_) => code = self.answer(&words).await,
                            None => {}
                        }
                        self.show(&prompt).await;
                    }
                    b'\x7f' | b'\x08' if line.pop().is_some() => self.show("\x08 \x08").await,
                    b' '..=b'~' if line.len() < LONGEST_LINE => {
                        line.push(byte);
                        self.show(&char::from(byte).to_string()).await;
                    }
                    _ => {}
                }
            }
        }
        code
    }

    async fn answer(&self, words: &[String]) -> u8 {
        let Inside { pod, container, .. } = self.inside;
        let variables =
            || container.env.iter().flatten().filter_map(|it| Some((it.name.as_str(), it.value.as_deref()?)));
        let expand = |word: &String| match word.strip_prefix('$') {
            Some(wanted) => {
                variables().find(|(name, _)| *name == wanted).map_or("", |(_, value)| value).to_owned()
            }
            None => word.clone(),
        };
        let text = match words.first().map_or("", String::as_str) {
            "echo" => Vec::from_iter(words[1..].iter().map(expand)).join(" ") + "\n",
            "env" => variables().map(|(name, value)| format!("{name}={value}\n")).collect(),
            "hostname" => pod.name_any() + "\n",
            "nvidia-smi" => {
                let gpus =
                    container.resources.as_ref().and_then(|it| it.limits.as_ref()?.get(GPU)?.0.parse().ok());
                (0..gpus.unwrap_or(0_u16)).map(|index| format!("GPU {index}: simulated\n")).collect()
            }
            other => {
                self.write(STDERR, &format!("{other}: a simulated pod knows only {COMMANDS}\n")).await;
                return NOT_FOUND;
            }
        };
        self.write(STDOUT, &text).await;
        0
    }

    /// What only a terminal shows: prompts, and the echo of keys.
    async fn show(&self, text: &str) {
        if self.tty {
            self.write(STDOUT, text).await;
        }
    }

    async fn write(&self, channel: u8, text: &str) {
        let message =
            if self.tty { (STDOUT, text.replace('\n', "\r\n").into()) } else { (channel, text.into()) };
        // The session is dropped when its client leaves.
        let _ = self.link.output.send(message).await;
    }
}
