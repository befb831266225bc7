//! Reads a job log from CSV, as a program writes it or a spreadsheet saves it.

mod cell;
mod clock;
mod logs;
#[cfg(test)]
mod tests;

use csv::{ReaderBuilder, StringRecord, Trim};

use self::cell::Numbers;
use self::clock::{Clock, Unit};
use super::Millis;
use crate::api::syntax::quoted;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows of titles and notes may stand above the header.
const ROWS_ABOVE_HEADER: usize = 50;
const MAX_GPUS: i64 = 1_000_000;
const REQUIRED: [&str; 4] = ["job_id", "submission_time", "duration", "num_gpu"];

/// Jobs in the order of their submission, with ties in the order of the file. Never empty.
#[derive(Debug, PartialEq)]
pub struct Trace {
    pub jobs: Vec<TracedJob>,
    /// What was left out, or may have been misread.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct TracedJob {
    pub line: u64,
    pub id: String,
    pub submitted: Millis,
    pub duration: Millis,
    pub gpus: u32,
    pub queue: Option<String>,
    /// Empty if it is not known.
    pub user: String,
    pub priority: i32,
    pub time_limit: Option<Millis>,
    pub preemptible: bool,
    /// Zero is never.
    pub checkpoint_interval: Option<Millis>,
    pub notice: Option<Millis>,
}

impl Trace {
    pub fn parse(text: &str) -> Result<Self, String> {
        // The CSV reader counts only line feeds, and counts them late where a return comes first.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (text, left_out) = logs::rewrite(&text).transpose()?.unwrap_or((text, None));
        let header = Header::find(&text)?;
        let body = || {
            rows(&text, header.separator).filter(|row| row.line > header.line && !header.is_repeated_by(row))
        };
        let numeric = header.numeric_columns();
        let numbers = body()
            .find_map(|row| numeric.iter().find_map(|&at| Numbers::shown_by(row.cell(at))))
            .unwrap_or(Numbers::usual_with(header.separator));

        let mut warnings = Vec::from_iter(left_out);
        if !header.ignored.is_empty() {
            warnings.push(format!("these columns are not used: {:?}", header.ignored));
        }
        let totals = body().last().filter(Row::is_of_totals).map(|row| row.line);
        warnings.extend(totals.map(|line| format!("line {line} holds totals, and is left out")));
        let at = header.position("submission_time").unwrap_or_default();
        let times = body().filter(|row| Some(row.line) != totals).map(|row| row.cell(at).to_owned());
        let mut clock = Clock::of(times, header.unit, numbers, &mut warnings)?;
        let mut jobs = body()
            .filter(|row| Some(row.line) != totals)
            .map(|row| {
                header.job(&row, numbers, &mut clock).map_err(|why| format!("line {}: {why}", row.line))
            })
            .collect::<Result<Vec<_>, _>>()?;
        if jobs.is_empty() {
            return Err(format!("there is no job below the header on line {}", header.line));
        }
        jobs.sort_by_key(|job| job.submitted);
        Ok(Self { jobs, warnings })
    }
}

struct Row {
    line: u64,
    cells: StringRecord,
}

impl Row {
    fn cell(&self, at: usize) -> &str {
        self.cells.get(at).unwrap_or_default()
    }

    fn is_of_totals(&self) -> bool {
        let label = self.cells.iter().find(|cell| !cell.is_empty()).unwrap_or_default().to_lowercase();
        ["total", "totals", "grand total", "sum"].contains(&label.trim_end_matches(':'))
    }

    /// Up to the last cell that holds something.
    fn width(&self) -> usize {
        (0..self.cells.len()).rfind(|&at| !self.cell(at).is_empty()).map_or(0, |at| at + 1)
    }
}

/// Every row that is not blank.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    // Reading text from memory with rows of any length has no way to fail.
    let records = reader.from_reader(text.as_bytes()).into_records().flatten();
    records
        .map(|cells| {
            let (line, byte) = cells.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
            let empty_lines = text.bytes().skip(byte).take_while(|&byte| byte == b'\n').count();
            Row { line: line + empty_lines as u64, cells }
        })
        .filter(|row| row.width() > 0)
}

fn letters(heading: &str) -> String {
    heading.chars().filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
}

fn unit_named(heading: &str) -> Option<Unit> {
    match letters(heading).as_str() {
        "submissionseconds" => Some(Unit::Seconds),
        "submissiondays" => Some(Unit::SerialDays),
        _ => None,
    }
}

/// The column that a heading names, whatever its case, spacing and punctuation.
fn column_named(heading: &str) -> Option<&'static str> {
    Some(match letters(heading).as_str() {
        "jobid" => "job_id",
        "submissiontime" | "submittime" | "submissionseconds" | "submissiondays" => "submission_time",
        "duration" => "duration",
        "numgpu" | "numgpus" => "num_gpu",
        "queue" | "queuename" => "queue",
        "user" => "user",
        "priority" => "priority",
        "timelimit" => "time_limit",
        "preemptible" => "preemptible",
        "checkpointinterval" => "checkpoint_interval",
        "notice" => "notice",
        _ => return None,
    })
}

struct Header {
    line: u64,
    separator: u8,
    columns: Vec<Option<&'static str>>,
    ignored: Vec<String>,
    unit: Option<Unit>,
}

impl Header {
    /// The row near the top, under any separator, that names the most required columns.
    fn find(text: &str) -> Result<Self, String> {
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            rows(text, separator).take(ROWS_ABOVE_HEADER + 1).map(move |row| Self::of(&row, separator))
        });
        let wanted = REQUIRED.join(", ");
        let header = candidates
            .min_by_key(|header| header.missing().len())
            .filter(|header| header.missing().len() < REQUIRED.len())
            .ok_or_else(|| format!("found no header: a trace is a CSV file with the columns {wanted}"))?;
        let (line, missing) = (header.line, header.missing().join(", "));
        if !missing.is_empty() {
            return Err(format!("line {line}: the header lacks {missing}; a trace needs {wanted}"));
        }
        let named = || header.columns.iter().flatten();
        match named().find(|&name| named().filter(|&other| other == name).count() > 1) {
            Some(name) => Err(format!("line {line}: the header has two columns for {name}")),
            None => Ok(header),
        }
    }

    fn of(row: &Row, separator: u8) -> Self {
        let headings = || row.cells.iter().take(row.width());
        let unknown = headings().filter(|heading| !heading.is_empty() && column_named(heading).is_none());
        Self {
            line: row.line,
            separator,
            columns: headings().map(column_named).collect(),
            unit: headings().find_map(unit_named),
            ignored: unknown.map(str::to_owned).collect(),
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| *column == Some(name))
    }

    fn missing(&self) -> Vec<&'static str> {
        REQUIRED.into_iter().filter(|name| self.position(name).is_none()).collect()
    }

    fn numeric_columns(&self) -> Vec<usize> {
        let names = [
            "submission_time",
            "duration",
            "num_gpu",
            "priority",
            "time_limit",
            "checkpoint_interval",
            "notice",
        ];
        names.into_iter().filter_map(|name| self.position(name)).collect()
    }

    /// Logs that were joined end to end have the header more than once.
    fn is_repeated_by(&self, row: &Row) -> bool {
        // A job's id, which comes first, is the longest cell to read.
        REQUIRED
            .into_iter()
            .rev()
            .all(|name| self.position(name).and_then(|at| column_named(row.cell(at))) == Some(name))
    }

    fn optional<T>(
        &self,
        row: &Row,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let text = self.position(name).map(|at| row.cell(at)).filter(|text| !text.is_empty());
        text.map(|text| read(text).map_err(|why| format!("{name} {} {why}", quoted(text)))).transpose()
    }

    fn required<T>(
        &self,
        row: &Row,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        self.optional(row, name, read)?.ok_or_else(|| format!("{name} is empty"))
    }

    fn job(&self, row: &Row, numbers: Numbers, clock: &mut Clock) -> Result<TracedJob, String> {
        if row.width() > self.columns.len() {
            return Err(format!("the row has {} cells and the header {}", row.width(), self.columns.len()));
        }
        let swallows_rows = |cell: &str| {
            cell.lines()
                .skip(1)
                .any(|line| line.split(char::from(self.separator)).count() >= self.columns.len())
        };
        if row.cells.iter().any(swallows_rows) {
            return Err("a quotation mark is not closed".into());
        }
        for name in ["duration", "time_limit", "checkpoint_interval", "notice"] {
            self.optional(row, name, |text| clock.doubt(text))?;
        }
        let priority = |text: &str| numbers.whole(text, i32::MIN.into(), i32::MAX.into());
        Ok(TracedJob {
            line: row.line,
            id: self.required(row, "job_id", |id| Ok(id.to_owned()))?,
            submitted: self.required(row, "submission_time", |text| clock.instant(text))?,
            duration: self.required(row, "duration", |text| numbers.span(text))?,
            gpus: self.required(row, "num_gpu", |text| numbers.whole(text, 0, MAX_GPUS))? as u32,
            queue: self.optional(row, "queue", |name| Ok(name.to_lowercase()))?,
            user: self.optional(row, "user", |name| Ok(name.to_owned()))?.unwrap_or_default(),
            priority: self.optional(row, "priority", priority)?.unwrap_or(0) as i32,
            time_limit: self.optional(row, "time_limit", |text| numbers.limit(text))?.flatten(),
            preemptible: self.optional(row, "preemptible", cell::flag)?.unwrap_or(false),
            checkpoint_interval: self.optional(row, "checkpoint_interval", |text| numbers.span(text))?,
            notice: self.optional(row, "notice", |text| numbers.span(text))?,
        })
    }
}
