//! What the stand-in kubelet is told to do, by flags and by annotations on pods and nodes.

use std::str::FromStr;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use rustix::process::Signal;
use tokio::time::Instant;

/// Precedes the name of each annotation that the sandbox reads.
pub const PREFIX: &str = "sandbox.muster.dev/";

pub fn annotation<'a>(object: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    object.annotations.as_ref()?.get(&format!("{PREFIX}{name}")).map(|value| value.trim())
}

/// A length of time, or `forever`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait(pub Option<Duration>);

impl Wait {
    pub const FOREVER: Self = Self(None);

    pub fn after(self, start: Instant) -> Option<Instant> {
        start.checked_add(self.0?)
    }
}

impl FromStr for Wait {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match crate::api::duration::parse(text).map(|span| span.to_std()) {
            _ if text.eq_ignore_ascii_case("forever") => Ok(Self::FOREVER),
            Ok(Ok(span)) => Ok(Self(Some(span))),
            _ => Err("expected a duration such as 90s or 5m, or `forever`".into()),
        }
    }
}

/// How pods behave. Each flag is also an annotation, on a node or, above that, on a pod.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
#[command(next_help_heading = "Pods (also as annotations sandbox.muster.dev/NAME on a node or a pod)")]
pub struct Script {
    /// How long a simulated container runs, or `forever`
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    pub run_time: Wait,
    /// What a simulated container exits with
    #[arg(long, value_name = "CODE", default_value_t = 0)]
    pub exit_code: u8,
    /// How often a simulated container logs a line, or `forever` for silence
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    pub log_every: Wait,
    /// How long a bound pod stays Pending, or `forever`
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    pub start_delay: Wait,
    /// How long a deleted pod runs on before it is told to stop, or `forever`
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    pub stop_delay: Wait,
    /// How long a simulated container takes to save once it has notice, or `forever` to ignore it
    #[arg(long, value_name = "DURATION", default_value = "3s")]
    pub save_time: Wait,
}

impl Script {
    /// Takes over the settings that `object` has annotations for, and names the malformed ones.
    pub fn read(&mut self, object: &ObjectMeta) -> Vec<String> {
        fn take<T: FromStr<Err: ToString>>(object: &ObjectMeta, name: &str, into: &mut T) -> Option<String> {
            let text = annotation(object, name)?;
            let error = text.parse().map(|value| *into = value).err()?;
            Some(format!("ignoring {PREFIX}{name}: {text:?}: {}", error.to_string()))
        }
        let complaints = [
            take(object, "run-time", &mut self.run_time),
            take(object, "exit-code", &mut self.exit_code),
            take(object, "log-every", &mut self.log_every),
            take(object, "start-delay", &mut self.start_delay),
            take(object, "stop-delay", &mut self.stop_delay),
            take(object, "save-time", &mut self.save_time),
        ];
        complaints.into_iter().flatten().collect()
    }
}

/// The annotation `order` on a running pod, carried out each time that its value changes.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// Ends the containers at once, with a reason such as `OOMKilled`.
    Exit(u8, Option<String>),
    /// Signals every process of a pod that really runs.
    Signal(Signal),
    Log(String),
}

impl Order {
    /// Whatever follows ` #` is ignored, so that an order can be given twice.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.rsplit_once(" #").map_or(text, |(order, _)| order);
        let (verb, rest) = text.split_once(' ')?;
        let mut words = rest.split_whitespace();
        match verb {
            "exit" => Some(Self::Exit(words.next()?.parse().ok()?, words.next().map(String::from))),
            "log" => Some(Self::Log(rest.into())),
            "signal" => {
                Some(Self::Signal(match words.next()?.to_ascii_uppercase().trim_start_matches("SIG") {
                    "KILL" => Signal::KILL,
                    "TERM" => Signal::TERM,
                    "INT" => Signal::INT,
                    "STOP" => Signal::STOP,
                    "CONT" => Signal::CONT,
                    _ => return None,
                }))
            }
            _ => None,
        }
    }
}

/// The annotation `state` on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NodeState {
    Up,
    /// Its pods run on, but nothing is heard of them.
    Unreachable,
    /// It has lost power, or does not exist: its pods are dead, and nothing is heard of that.
    #[default]
    Off,
}

impl NodeState {
    pub fn of(node: &ObjectMeta) -> Self {
        match annotation(node, "state").map(str::to_ascii_lowercase).as_deref() {
            Some("unreachable") => Self::Unreachable,
            Some("off") => Self::Off,
            _ => Self::Up,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annotations_override_flags_and_malformed_ones_are_named() {
        let given =
            [("run-time", "1m30s"), ("stop-delay", "Forever"), ("exit-code", "300"), ("start-delay", "-1s")];
        let annotations = given.iter().map(|(name, value)| (format!("{PREFIX}{name}"), value.to_string()));
        let none = Wait(Some(Duration::ZERO));
        let flags = Script {
            run_time: none,
            exit_code: 7,
            log_every: none,
            start_delay: none,
            stop_delay: none,
            save_time: none,
        };
        let mut script = flags;
        let complaints =
            script.read(&ObjectMeta { annotations: Some(annotations.collect()), ..Default::default() });
        let run_time = Wait(Some(Duration::from_secs(90)));
        assert_eq!(script, Script { run_time, stop_delay: Wait::FOREVER, ..flags });
        assert!(matches!(&complaints[..], [a, b] if a.contains("exit-code") && b.contains("start-delay")));
    }

    #[test]
    fn orders_are_read_without_their_comment() {
        assert_eq!(Order::parse("exit 137 OOMKilled #2"), Some(Order::Exit(137, Some("OOMKilled".into()))));
        assert_eq!(Order::parse("signal sigstop"), Some(Order::Signal(Signal::STOP)));
        assert_eq!(Order::parse("log step #1 #2"), Some(Order::Log("step #1".into())));
        assert_eq!(Order::parse("exit badly"), None);
    }
}
