//! Writes a report as text for people, or as CSV or JSON for programs.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use super::by_task::TaskRows;
use super::render::function_cells;
use crate::Nanos;
use crate::text::{printable, seconds, short_time};

/// A longer cell does not widen its column in text.
const MAX_COLUMN_WIDTH: usize = 200;

/// How a table is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Aligned columns, with units.
    #[default]
    Text,
    /// CSV with a heading, and times in nanoseconds. Text that a spreadsheet would take for a formula starts with `'`.
    Csv,
    /// One JSON object, which holds an array of rows.
    Json,
}

pub(super) enum Cell {
    Count(u64),
    Difference(i64),
    Duration(Nanos),
    TimeDifference(i64),
    Instant(Nanos),
    Text(String),
    /// JSON has the name, and the sympos in a member of its own. The other formats have the label.
    Function {
        name: String,
        sympos: Option<u32>,
        label: String,
    },
    /// JSON has the old name in a member of its own.
    Renamed {
        name: String,
        old_name: String,
    },
    Path(Vec<String>),
}

impl Cell {
    fn is_number(&self) -> bool {
        !matches!(self, Self::Text(_) | Self::Function { .. } | Self::Renamed { .. } | Self::Path(_))
    }

    fn json(&self) -> Value {
        match self {
            Self::Count(number) | Self::Duration(Nanos(number)) | Self::Instant(Nanos(number)) => json!(number),
            Self::Difference(number) | Self::TimeDifference(number) => json!(number),
            Self::Text(text) | Self::Function { name: text, .. } | Self::Renamed { name: text, .. } => json!(text),
            Self::Path(names) => json!(names),
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Count(number) => number.to_string(),
            Self::Difference(number) => format!("{number:+}"),
            Self::Duration(time) => short_time(time.0),
            Self::TimeDifference(ns) => format!("{}{}", if *ns < 0 { '-' } else { '+' }, short_time(ns.unsigned_abs())),
            Self::Renamed { name, old_name } => printable(&format!("{name} (was {old_name})")).into(),
            Self::Instant(time) => format!("{:.6} s", seconds(time.0)),
            Self::Text(text) | Self::Function { label: text, .. } => printable(text).into(),
            Self::Path(names) => printable(&names.join(" > ")).into(),
        }
    }

    fn csv(&self) -> String {
        if self.is_number() {
            return self.json().to_string();
        }
        let mut text = self.text();
        let looks_like_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
        if looks_like_formula {
            text.insert(0, '\'');
        }
        if text.contains([',', '"', ';']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
    }
}

/// Returns how text output labels a JSON field: `total_ns` becomes `total`, for example.
fn text_label(field: &str) -> String {
    if field == "fn" { "function".into() } else { field.trim_end_matches("_ns").replace('_', " ") }
}

/// A report that is ready to be written.
pub struct Table {
    /// What the rows are, in the plural. This names the array in JSON.
    name: &'static str,
    /// The names of the columns in CSV and JSON.
    columns: Vec<&'static str>,
    /// How many of the last columns are figures that follow the names, so that a program finds the other columns in the same places with
    /// and without them. Text has them before the names.
    added_figures: usize,
    rows: Vec<Vec<Cell>>,
    /// A report by task has these in place of `rows`, because there can be many millions.
    task_rows: Option<TaskRows>,
    max_rows: usize,
    /// Named figures for the whole report, which truncation does not change.
    pub(super) totals: Vec<(&'static str, Cell)>,
}

impl Table {
    pub(super) fn new(name: &'static str, columns: &[&'static str]) -> Self {
        Self {
            name,
            columns: columns.into(),
            added_figures: 0,
            rows: Vec::new(),
            task_rows: None,
            max_rows: usize::MAX,
            totals: Vec::new(),
        }
    }

    pub(super) fn add_figures(&mut self, columns: &[&'static str]) {
        self.columns.extend(columns);
        self.added_figures += columns.len();
    }

    pub(super) fn with_task_rows(self, rows: TaskRows) -> Self {
        Self { task_rows: Some(rows), ..self }
    }

    fn for_each_row(&self, mut take: impl FnMut(&[Cell]) -> io::Result<()>) -> io::Result<()> {
        let mut remaining = self.max_rows;
        for rows in self.task_rows.iter().flat_map(TaskRows::by_task) {
            for row in rows? {
                let Some(fewer) = remaining.checked_sub(1) else { return Ok(()) };
                remaining = fewer;
                take(&function_cells(&row, true))?;
            }
        }
        self.rows.iter().take(remaining).try_for_each(|row| take(row))
    }

    pub(super) fn push(&mut self, row: Vec<Cell>) {
        self.rows.push(row);
    }

    /// Keeps only the first `rows` rows.
    pub fn truncate(&mut self, rows: usize) {
        self.max_rows = self.max_rows.min(rows);
    }

    /// Writes the table to `out`.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match format {
            Format::Text => self.write_text(&mut out)?,
            Format::Csv => self.write_csv(&mut out)?,
            Format::Json => self.write_json(&mut out)?,
        }
        out.flush()
    }

    fn write_csv(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}", self.columns.join(","))?;
        self.for_each_row(|row| writeln!(out, "{}", Vec::from_iter(row.iter().map(Cell::csv)).join(",")))
    }

    fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        let member = |name: &str, cell: &Cell| match cell {
            Cell::Function { sympos: Some(sympos), .. } => format!("\"{name}\":{},\"sympos\":{sympos}", cell.json()),
            Cell::Renamed { old_name, .. } => format!("\"{name}\":{},\"old_name\":{}", cell.json(), json!(old_name)),
            _ => format!("\"{name}\":{}", cell.json()),
        };
        write!(out, "{{")?;
        for (name, cell) in &self.totals {
            write!(out, "{},", member(name, cell))?;
        }
        write!(out, "\"{}\":[", self.name)?;
        let mut separator = "";
        self.for_each_row(|row| {
            let members: Vec<String> = self.columns.iter().zip(row).map(|(name, cell)| member(name, cell)).collect();
            write!(out, "{}\n{{{}}}", std::mem::replace(&mut separator, ","), members.join(","))
        })?;
        writeln!(out, "\n]}}")
    }

    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        if !self.totals.is_empty() {
            let totals: Vec<String> =
                self.totals.iter().map(|(name, cell)| format!("{}: {}", text_label(name), cell.text())).collect();
            writeln!(out, "# {}", totals.join(", "))?;
        }

        let heading: Vec<String> = self.columns.iter().map(|name| text_label(name).to_uppercase()).collect();
        let mut widths: Vec<usize> = heading.iter().map(String::len).collect();
        let mut are_numbers: Option<Vec<bool>> = None;
        self.for_each_row(|row| {
            are_numbers.get_or_insert_with(|| row.iter().map(Cell::is_number).collect());
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.text().chars().count().clamp(*width, MAX_COLUMN_WIDTH);
            }
            Ok(())
        })?;
        let Some(are_numbers) = are_numbers else { return writeln!(out, "# no {}", self.name) };

        let mut order = Vec::from_iter(0..self.columns.len());
        let names = are_numbers.iter().rev().skip(self.added_figures).take_while(|&&is_number| !is_number).count();
        order[self.columns.len() - self.added_figures - names..].rotate_left(names);

        let mut line = String::new();
        let mut write_line = |text_of: &dyn Fn(usize) -> String| {
            line.clear();
            for &column in &order {
                let text = text_of(column);
                let padding = std::iter::repeat_n(' ', widths[column].saturating_sub(text.chars().count()));
                if are_numbers[column] {
                    line.extend(padding.chain(text.chars()));
                } else {
                    line.extend(text.chars().chain(padding));
                }
                line.push_str("  ");
            }
            writeln!(out, "{}", line.trim_end())
        };
        write_line(&|column| heading[column].clone())?;
        self.for_each_row(|row| write_line(&|column| row[column].text()))
    }
}
