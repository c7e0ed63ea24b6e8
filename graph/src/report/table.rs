//! A report, as text for people, or as CSV or JSON for programs.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use crate::text::{printable, short_time};

/// How a table is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// In columns, with units.
    #[default]
    Text,
    /// With a heading, and times in nanoseconds. Text that a spreadsheet would take for a formula starts with a `'`.
    Csv,
    /// One object, which holds an array of rows.
    Json,
}

pub(super) enum Cell {
    Count(u64),
    Change(i64),
    Time(u64),
    Instant(u64),
    Text(String),
    Path(Vec<String>),
}

impl Cell {
    fn json(&self) -> Value {
        match self {
            Self::Count(number) | Self::Time(number) | Self::Instant(number) => json!(number),
            Self::Change(number) => json!(number),
            Self::Text(text) => json!(text),
            Self::Path(names) => json!(names),
        }
    }

    fn is_words(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Path(_))
    }

    fn text(&self) -> String {
        match self {
            Self::Count(number) => number.to_string(),
            Self::Change(number) => format!("{number:+}"),
            Self::Time(ns) => short_time(*ns),
            Self::Instant(ns) => format!("{:.6} s", *ns as f64 / 1e9),
            Self::Text(text) => printable(text).into(),
            Self::Path(names) => printable(&names.join(" > ")).into(),
        }
    }

    fn csv(&self) -> String {
        if !self.is_words() {
            return self.json().to_string();
        }
        let text = self.text();
        let text = if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text };
        if text.contains([',', '"', ';']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
    }
}

/// A report.
pub struct Table {
    /// What its rows are.
    name: &'static str,
    columns: Vec<&'static str>,
    rows: Vec<Vec<Cell>>,
    /// About the whole.
    pub(super) facts: Vec<(&'static str, Cell)>,
}

impl Table {
    pub(super) fn new(name: &'static str, columns: &[&'static str]) -> Self {
        Self { name, columns: columns.into(), rows: Vec::new(), facts: Vec::new() }
    }

    pub(super) fn push(&mut self, row: Vec<Cell>) {
        self.rows.push(row);
    }

    /// Keeps only so many of the first rows.
    pub fn truncate(&mut self, rows: usize) {
        self.rows.truncate(rows);
    }

    /// Writes it to `out`.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match format {
            Format::Text => self.write_text(&mut out)?,
            Format::Json => self.write_json(&mut out)?,
            Format::Csv => {
                writeln!(out, "{}", self.columns.join(","))?;
                self.rows
                    .iter()
                    .try_for_each(|row| writeln!(out, "{}", Vec::from_iter(row.iter().map(Cell::csv)).join(",")))?;
            }
        }
        out.flush()
    }

    fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "{{")?;
        self.facts.iter().try_for_each(|(name, cell)| write!(out, "\"{name}\":{},", cell.json()))?;
        write!(out, "\"{}\":[", self.name)?;
        for (index, row) in self.rows.iter().enumerate() {
            let members = self.columns.iter().zip(row).map(|(name, cell)| format!("\"{name}\":{}", cell.json()));
            write!(out, "{}\n{{{}}}", if index > 0 { "," } else { "" }, Vec::from_iter(members).join(","))?;
        }
        writeln!(out, "\n]}}")
    }

    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        let label =
            |name: &str| if name == "fn" { "function".into() } else { name.trim_end_matches("_ns").replace('_', " ") };
        if !self.facts.is_empty() {
            writeln!(
                out,
                "# {}",
                Vec::from_iter(self.facts.iter().map(|(name, cell)| format!("{}: {}", label(name), cell.text())))
                    .join(", ")
            )?;
        }
        let Some(first) = self.rows.first() else { return writeln!(out, "# no {}", self.name) };
        let heading = self.columns.iter().map(|name| label(name).to_uppercase()).collect();
        let lines: Vec<Vec<String>> =
            [heading].into_iter().chain(self.rows.iter().map(|row| row.iter().map(Cell::text).collect())).collect();
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(200);
        let widths: Vec<usize> = (0..self.columns.len()).map(width).collect();
        for line in &lines {
            let pad = |((text, &width), cell): ((&String, &usize), &Cell)| {
                if cell.is_words() { format!("{text:<width$}") } else { format!("{text:>width$}") }
            };
            writeln!(out, "{}", Vec::from_iter(line.iter().zip(&widths).zip(first).map(pad)).join("  ").trim_end())?;
        }
        Ok(())
    }
}
