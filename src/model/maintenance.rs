//! The time for which a node is taken out of use.

use std::fmt;
use std::str::FromStr;

use super::{Time, counted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Window {
    pub start: Time,
    pub end: Time,
}

impl FromStr for Window {
    type Err = String;

    /// `START/END`, each in RFC 3339.
    fn from_str(text: &str) -> Result<Self, String> {
        let times = text.split_once('/').map(|(start, end)| [start, end].map(|it| it.trim().parse().ok()));
        match times {
            Some([Some(start), Some(end)]) if start < end => Ok(Self { start, end }),
            Some([Some(_), Some(_)]) => Err(format!("{text:?} does not end after it starts")),
            _ => Err(format!("{text:?} is not START/END, as in 2030-01-31T08:00:00Z/2030-01-31T12:00:00Z")),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", spell(self.start), spell(self.end))
    }
}

fn spell(time: Time) -> String {
    time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

/// Nodes that a gang needs, and whose maintenance it would run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    pub nodes: u32,
    /// From the first start to the last end.
    pub window: Window,
}

impl Due {
    pub const ADVICE: &str = "Wait for its end. Until it is about to start, the nodes take jobs whose time \
        limit ends before then, and those with the annotation muster.dev/preemptible: \"true\".";
}

impl fmt::Display for Due {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (nodes, start, end) =
            (counted(self.nodes, "node"), spell(self.window.start), spell(self.window.end));
        write!(
            out,
            "It would run into the maintenance of {nodes}, from {start} to {end}, and the others lack room."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_two_times_in_order() {
        let read = |text: &str| text.parse::<Window>().map(|window| window.to_string());
        let usual = "2030-01-31T08:00:00Z/2030-01-31T12:00:00Z";
        assert_eq!(read(usual).as_deref(), Ok(usual));
        assert_eq!(read(" 2030-01-31 09:00:00+01:00 / 2030-01-31t12:00:00z\n").as_deref(), Ok(usual));
        assert!(
            read("2030-01-31T12:00:00Z/2030-01-31T08:00:00Z").unwrap_err().contains("does not end after")
        );
        for text in ["tomorrow", "2030-01-31T08:00:00Z", "2030-01-31T08:00:00/2030-01-31T12:00:00"] {
            assert!(read(text).unwrap_err().contains("START/END"), "{text}");
        }
    }
}
