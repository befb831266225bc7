//! What commands print: tables, JSON and YAML, and colour when a terminal is watching.
//!
//! Text from a cluster or a file passes through `plain`, so that it cannot steer the terminal.

use std::io::{self, Write};

use console::{Style, measure_text_width, strip_ansi_codes};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    /// The table, with more columns
    Wide,
}

/// One line with no escape sequence, control character or change of writing direction.
pub fn plain(text: &str) -> String {
    let shown = |c| match c {
        '\n' | '\r' => ' ',
        c if c != '\t' && steers(c) => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    strip_ansi_codes(text).chars().map(shown).collect()
}

fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn paint(text: &str, style: &Style) -> String {
    style.apply_to(plain(text)).to_string()
}

/// Progress and remarks go to standard error, where a failure to write is no reason to stop.
pub fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub fn warn(text: &str) {
    let _ =
        writeln!(io::stderr(), "{} {}", Style::new().for_stderr().yellow().apply_to("warning:"), plain(text));
}

/// Prints `value` if the format is JSON or YAML, and says whether it was.
pub fn print_data(format: Option<Format>, value: &impl Serialize) -> anyhow::Result<bool> {
    let text = match format {
        Some(Format::Json) => escape_controls(&serde_json::to_string_pretty(value)?),
        Some(Format::Yaml) => crate::yaml::to_string(value),
        Some(Format::Wide) | None => return Ok(false),
    };
    writeln!(io::stdout(), "{}", text.strip_suffix('\n').unwrap_or(&text))?;
    Ok(true)
}

/// JSON requires escapes only below U+0020, and terminals also obey some characters above it.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            c if c != '\n' && steers(c) => escaped.push_str(&format!("\\u{:04x}", u32::from(c))),
            c => escaped.push(c),
        }
    }
    escaped
}

/// Text that is safe to print.
pub struct Cell(String);

impl Cell {
    pub fn styled(text: &str, style: &Style) -> Self {
        Self(paint(text, style))
    }

    pub fn or_dash(value: Option<impl ToString>) -> Self {
        value.map_or("-".into(), |value| value.to_string().into())
    }

    pub fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(plain(text.as_ref()))
    }
}

/// Columns as kubectl aligns them. They only ever widen, so rows printed later still line up.
#[derive(Default)]
pub struct Table {
    indent: usize,
    widths: Vec<usize>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn indented() -> Self {
        Self { indent: 2, ..Self::default() }
    }

    pub fn heading(&mut self, titles: &[&str]) {
        self.row(titles.iter().map(|title| Cell::styled(title, &Style::new().bold())));
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells: Vec<_> = cells.into_iter().collect();
        self.widths.resize(self.widths.len().max(cells.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = measure_text_width(&cell.0).max(*width);
        }
        self.rows.push(cells);
    }

    /// Prints the rows that were added since the last call.
    pub fn print(&mut self) -> io::Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        for row in self.rows.drain(..) {
            let mut line = " ".repeat(self.indent);
            for (cell, width) in row.iter().zip(&self.widths) {
                line.push_str(&cell.0);
                line.push_str(&" ".repeat(width + 3 - measure_text_width(&cell.0)));
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\x1b]0;title\x07b\u{9b}c\r\n\u{202e}d\x08";

    #[test]
    fn text_cannot_steer_the_terminal() {
        assert!(!plain(HOSTILE).chars().any(steers));
        assert_eq!(plain("\x1b[31mloss\x1b[0m\t0.25 µ"), "loss\t0.25 µ");
    }

    #[test]
    fn json_and_yaml_keep_control_characters_as_escapes() {
        for text in [HOSTILE, "a\u{9b}2J", "one\ntwo\x1b[2J\n"] {
            let json = escape_controls(&serde_json::to_string(text).unwrap());
            assert!(!json.chars().any(steers));
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
            let yaml = crate::yaml::to_string(&[text]);
            assert!(!yaml.chars().any(|c| c != '\n' && c.is_control()), "{yaml:?}");
        }
    }
}
