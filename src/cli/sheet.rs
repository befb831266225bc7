//! Output for people, programs and spreadsheets alike.

use std::io::{self, Write};

use super::terminal::{self, Format};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    Csv,
    Json,
    Yaml,
    /// The table, with more columns
    Wide,
}

impl Output {
    /// For `terminal::print_data`.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Json => Some(Format::Json),
            Self::Yaml => Some(Format::Yaml),
            Self::Csv | Self::Wide => None,
        }
    }
}

/// A cell of people's text. A spreadsheet would run one that starts like a formula, unless a quote comes first.
pub fn text(text: &str) -> String {
    let text = terminal::plain(text).replace('\t', " ");
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    // Where the list separator is a semicolon, a spreadsheet starts a new cell there, quoted or not.
    let text = ['=', '+', '-', '@']
        .iter()
        .fold(text, |text, sign| text.replace(&format!(";{sign}"), &format!("; '{sign}")));
    if is_formula { format!("'{text}") } else { text }
}

/// Prints rows of CSV.
pub fn print<R: IntoIterator<Item: AsRef<[u8]>>>(rows: impl IntoIterator<Item = R>) -> anyhow::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(io::stdout().write_all(&writer.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use super::text;

    #[test]
    fn no_cell_starts_a_formula() {
        for (typed, cell) in [
            ("=cmd|' /c calc'!A1", "'=cmd|' /c calc'!A1"),
            ("\t@SUM(1)", "' @SUM(1)"),
            ("\r\n-2+3", "'  -2+3"),
            ("a;=1+1", "a; '=1+1"),
            ("python train.py --lr=3", "python train.py --lr=3"),
        ] {
            assert_eq!(text(typed), cell);
        }
    }
}
