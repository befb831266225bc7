//! Turns the logs of `muster history -o csv` and Slurm's `sacct -P` into a trace, line for line.

use super::{ROWS_ABOVE_HEADER, Row, SEPARATORS, letters, rows};
use crate::model::counted;

const COLUMNS: [&str; 8] =
    ["job_id", "submission_time", "duration", "num_gpu", "queue", "priority", "time_limit", "user"];
const SACCT: &str =
    "sacct -aXP -S 2025-01-01 -o JobID,User,Partition,Submit,Start,Elapsed,Timelimit,AllocTRES";
/// What only sacct calls a column.
const SLURMS: [&str; 6] = ["alloctres", "reqtres", "allocgres", "reqgres", "alloccpus", "exitcode"];

/// The trace, and a warning if jobs were left out.
pub type Rewritten = (String, Option<String>);

/// `None` if it is neither.
pub fn rewrite(text: &str) -> Option<Result<Rewritten, String>> {
    SEPARATORS.into_iter().find_map(|separator| {
        let header =
            rows(text, separator).take(ROWS_ABOVE_HEADER + 1).map(Headings::of).find(Headings::is_known)?;
        Some(header.rewrite(text, separator))
    })
}

struct Headings {
    line: u64,
    names: Vec<String>,
}

/// Its cells in the order of `COLUMNS`, or `None` if it never started.
type Job = Option<[String; 8]>;

impl Headings {
    fn of(row: Row) -> Self {
        Self { line: row.line, names: row.cells.iter().map(letters).collect() }
    }

    fn at(&self, any_of: &[&str]) -> Option<usize> {
        any_of.iter().find_map(|wanted| self.names.iter().position(|name| name == wanted))
    }

    fn is_history(&self) -> bool {
        ["submittedat", "runseconds", "gpus"].iter().all(|name| self.at(&[name]).is_some())
    }

    fn is_known(&self) -> bool {
        let is_trace = self.at(&["numgpu", "numgpus"]).is_some();
        !is_trace && (self.is_history() || self.at(&["jobid", "jobidraw"]).and(self.at(&SLURMS)).is_some())
    }

    fn rewrite(&self, text: &str, separator: u8) -> Result<Rewritten, String> {
        let needs = [&["submit"][..], &["elapsed", "elapsedraw"], &SLURMS[..4]];
        let lacking = needs
            .iter()
            .zip(["Submit", "Elapsed", "AllocTRES"])
            .filter(|(names, _)| self.at(names).is_none());
        let lacking: Vec<_> = lacking.map(|(_, name)| name).collect();
        if !self.is_history() && !lacking.is_empty() {
            return Err(format!(
                "line {}: this output of sacct lacks {}; try `{SACCT}`",
                self.line,
                lacking.join(", ")
            ));
        }
        // A spreadsheet that has saved it may have quoted every cell.
        let is_quoted = text.lines().nth(self.line as usize - 1).is_some_and(|header| header.contains('"'));
        let body: Box<dyn Iterator<Item = Row>> = match separator == b'|' && !self.is_history() && !is_quoted
        {
            true => Box::new(text.lines().zip(1..).map(|(line, number)| self.unquoted(line, number))),
            false => Box::new(rows(text, separator)),
        };
        let mut out = Lines {
            text: String::new(),
            written: 0,
            separator: if separator == b'|' { b',' } else { separator },
        };
        out.write(self.line, &COLUMNS.map(String::from));
        let mut never_started = 0;
        for row in body.filter(|row| row.line > self.line && row.width() > 0) {
            let id = row.cell(self.at(&["jobid", "jobidraw", "name"]).unwrap_or(0));
            let is_repeated_header =
                row.cells.iter().map(letters).take(3).eq(self.names.iter().take(3).cloned());
            // A step, such as 123.batch, is part of its job.
            if is_repeated_header || row.is_of_totals() || (!self.is_history() && id.contains('.')) {
                continue;
            }
            let cell = |names: &[&str]| self.at(names).map(|at| row.cell(at));
            match if self.is_history() { of_history(id, cell) } else { of_sacct(id, cell) } {
                Some(job) => out.write(row.line, &job),
                None => never_started += 1,
            }
        }
        let warning = (never_started > 0)
            .then(|| format!("left out {} that never started", counted(never_started, "job")));
        Ok((out.text, warning))
    }

    /// sacct quotes nothing, so a job's name may hold quotation marks, and bars too.
    fn unquoted(&self, text: &str, line: u64) -> Row {
        let mut cells: Vec<&str> = text.split('|').map(str::trim).collect();
        if let Some(name) = self.at(&["jobname"]).filter(|_| cells.len() > self.names.len()) {
            cells.drain(name..name + cells.len() - self.names.len());
        }
        Row { line, cells: cells.into() }
    }
}

/// Each row stays on its line, so that an error names the right one.
struct Lines {
    text: String,
    written: u64,
    separator: u8,
}

impl Lines {
    fn write(&mut self, line: u64, cells: &[String; 8]) {
        let quoted = cells.iter().map(|cell| format!("\"{}\"", cell.replace('"', "\"\"").replace('\n', " ")));
        self.text.extend((self.written + 1..line).map(|_| '\n'));
        self.text += &quoted.collect::<Vec<_>>().join(&char::from(self.separator).to_string());
        self.text.push('\n');
        self.written = line;
    }
}

fn of_history<'a>(id: &str, cell: impl Fn(&[&str]) -> Option<&'a str>) -> Job {
    let text = |name| cell(&[name]).unwrap_or_default();
    let [ran, limit] = ["runseconds", "timelimitseconds"].map(text);
    // It had several slots, and would be stopped at the end of its first.
    let outlasted = ran.parse::<u64>().ok().zip(limit.parse().ok()).is_some_and(|(ran, limit)| ran > limit);
    let limit = if outlasted && text("state") != "TimedOut" { "" } else { limit };
    let cells =
        [id, text("submittedat"), ran, text("gpus"), text("queue"), text("priority"), limit, text("user")];
    (cell(&["startedat"]) != Some("")).then(|| cells.map(String::from))
}

/// Slurm's priority is left out, because it is mostly a job's age and its user's share.
fn of_sacct<'a>(id: &str, cell: impl Fn(&[&str]) -> Option<&'a str>) -> Job {
    let text = |names: &[&str]| cell(names).unwrap_or_default();
    if matches!(text(&["start"]), "Unknown" | "None")
        || cell(&["alloctres"]) == Some("")
        || text(&["state"]) == "PENDING"
    {
        return None;
    }
    // Slurm's MM:SS.
    let span = |text: &str| {
        if text.matches(':').count() == 1 && !text.contains('-') { format!("0:{text}") } else { text.into() }
    };
    let limit = match (cell(&["timelimit"]), text(&["timelimitraw"])) {
        (Some(limit), _) if limit.starts_with(|c: char| c.is_ascii_digit()) => span(limit),
        (None, minutes) if minutes.parse::<u32>().is_ok() => format!("{minutes}m"),
        _ => String::new(),
    };
    Some([
        id.into(),
        text(&["submit"]).into(),
        span(text(&["elapsed", "elapsedraw"])),
        gpus(text(&SLURMS[..4])),
        text(&["partition", "account"]).into(),
        String::new(),
        limit,
        text(&["user"]).into(),
    ])
}

/// From `cpu=8,gres/gpu=4,gres/gpu:a100=4`, or the older `gpu:a100:4`. A count that is no number is passed on.
fn gpus(resources: &str) -> String {
    let entries = resources.split(',').filter_map(|entry| entry.trim().rsplit_once(['=', ':']));
    let entries: Vec<_> = entries.map(|(name, count)| (name.trim_start_matches("gres/"), count)).collect();
    let typed = entries.iter().filter(|(name, _)| name.starts_with("gpu:"));
    let sum = typed
        .map(|(_, count)| count.parse::<u32>().map(u64::from).map_err(|_| *count))
        .sum::<Result<u64, _>>();
    match entries.iter().find(|(name, _)| *name == "gpu") {
        Some((_, all)) => (*all).into(),
        None => sum.map_or_else(String::from, |sum| sum.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use crate::simulate::trace::Trace;

    fn jobs(text: &str) -> (Vec<String>, Vec<String>) {
        let Trace { jobs, warnings } = Trace::parse(text).unwrap();
        let seconds = |millis| millis / 1000;
        let line = |it: &crate::simulate::trace::TracedJob| {
            let (after, queue) =
                (seconds(it.submitted - jobs[0].submitted), it.queue.as_deref().unwrap_or("-"));
            let (ran, limit) = (seconds(it.duration), it.time_limit.map(seconds));
            format!(
                "{}: {} by {} in {queue} at {after} for {ran} of {limit:?} on {}",
                it.line, it.id, it.user, it.gpus
            )
        };
        (jobs.iter().map(line).collect(), warnings)
    }

    #[test]
    fn sacct_is_read_as_it_prints() {
        let text = "\
JobID|JobName|User|Partition|Submit|Start|Elapsed|Timelimit|AllocTRES|State
7|\"a|b|ada|gpu|2025-01-31T14:00:00|2025-01-31T14:00:05|1-02:00:00|2-00:00:00|cpu=8,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9G|COMPLETED
7.batch|batch|||2025-01-31T14:00:05|2025-01-31T14:00:05|1-02:00:00||cpu=8,gres/gpu=4|COMPLETED
8_1|sweep|bob|gpu|2025-01-31T14:01:00|2025-01-31T14:02:00|00:10:00|30:00|gres/gpu:a100=1,gres/gpu:h100=2|CANCELLED by 5
8_[2-9]|sweep|bob|gpu|2025-01-31T14:01:00|Unknown|00:00:00|30:00||PENDING
9|prepare|bob|cpu|2025-01-31T14:03:00|2025-01-31T14:03:00|00:00:09|Partition_Limit|cpu=1,mem=4G|FAILED
";
        let expected = [
            "2: 7 by ada in gpu at 0 for 93600 of Some(172800) on 4",
            "4: 8_1 by bob in gpu at 60 for 600 of Some(1800) on 3",
            "6: 9 by bob in cpu at 180 for 9 of None on 0",
        ];
        let quote = |line: &str| format!("\"{}\"\n", line.replace('|', "\"|\""));
        let quoted = text.replace("\"a|b", "a").lines().map(quote).collect();
        for text in [text.to_owned(), text.replace('\n', "|\r\n"), quoted] {
            assert_eq!(
                jobs(&text),
                (expected.map(String::from).into(), vec!["left out 1 job that never started".into()])
            );
        }
        let error =
            Trace::parse("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|b|c|1|FAILED|1:0\n");
        assert!(error.unwrap_err().contains("lacks Submit, Elapsed, AllocTRES; try `sacct"));
    }

    #[test]
    fn the_history_is_read_even_after_a_spreadsheet_has_saved_it() {
        let text = "\
name,user,queue,priority,state,submitted_at,started_at,run_seconds,time_limit_seconds,gpus,command
b.1,bob,team,0,Succeeded,2025-01-31T14:01:00Z,2025-01-31T14:01:00Z,900,600,16,\"x, y\"
never,bob,,0,Cancelled,2025-01-31T14:00:30Z,,0,,8,
a,ada,team,5,Failed,2025-01-31T14:00:00Z,2025-01-31T14:00:00Z,60,600,8,
";
        let expected = [
            "4: a by ada in team at 0 for 60 of Some(600) on 8",
            "2: b.1 by bob in team at 60 for 900 of None on 16",
        ];
        for text in
            [text.to_owned(), text.replace(',', ";").replace("2025-01-31T", "31.01.2025 ").replace('Z', "")]
        {
            assert_eq!(jobs(&text).0, expected);
        }
    }
}
