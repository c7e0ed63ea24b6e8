//! The pane under the tree: the times, the values and the source of the call at the cursor.

use std::path::Path;

use guestgraph::graph::lines::{Site, SourceTree};
use guestgraph::graph::text::{printable, short_time};
use guestgraph::graph::{Call, Close, Nanos, Symbols, Trace};
use guestgraph_graph::browse::{Browser, Entry, Row};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::tree::caveat;

pub const MAX_LINES: u16 = 14;

pub struct Details {
    symbols: Symbols,
    source: SourceTree,
}

/// Joins `items` into lines of this width, and breaks one only if it is wider than that.
fn fill(items: impl IntoIterator<Item = String>, separator: &str, width: usize) -> Vec<Line<'static>> {
    let mut lines: Vec<Vec<char>> = Vec::new();
    for item in items {
        let item = Vec::from_iter(printable(&item).chars());
        match lines.last_mut().filter(|line| line.len() + separator.len() + item.len() <= width) {
            Some(line) => line.extend(separator.chars().chain(item)),
            None => lines.extend(item.chunks(width.max(1)).map(Vec::from)),
        }
    }
    lines.into_iter().map(|line| String::from_iter(line).into()).collect()
}

fn times(browser: &Browser<'_>, call: &Call, close: &Close) -> Vec<String> {
    let runnable = browser.runnable(call, close);
    let parts = [
        ("self", close.self_time),
        ("in interrupts", close.interrupted),
        (if runnable.is_some() { "blocked" } else { "off the CPU" }, close.asleep.since(runnable.unwrap_or_default())),
        ("runnable", runnable.unwrap_or_default()),
    ];
    let others = parts.into_iter().filter(|&(_, time)| time > Nanos(0));
    [("total", close.duration)]
        .into_iter()
        .chain(others)
        .map(|(label, time)| format!("{label} {}", short_time(time.0)))
        .collect()
}

impl Details {
    pub fn new(trace: &Trace, directory: Option<&Path>) -> Self {
        Self { symbols: trace.symbols().clone(), source: SourceTree::new(trace.symbols(), directory) }
    }

    pub fn lines(&mut self, browser: &Browser<'_>, row: &Row, area: Rect) -> Vec<Line<'static>> {
        let (width, height) = (usize::from(area.width), usize::from(area.height));
        let (title, mut lines) = match &row.entry {
            Entry::Event(text) | Entry::Caveat(text) => {
                (String::new(), fill(text.split(' ').map(String::from), " ", width))
            }
            Entry::Call { call, close, return_site } => {
                let title = format!(" {} from {} ", self.symbols.label(call.function), self.symbols.show(call.caller));
                let times = close.iter().flat_map(|close| times(browser, call, close));
                let mut lines = fill(times.chain(caveat(close.as_ref())), ", ", width);
                lines.extend(fill(self.values(call, close.as_ref()), ", ", width));
                for (label, site) in
                    [("returns at", return_site.as_deref().cloned()), ("called at", self.symbols.call_site(call))]
                {
                    lines.extend(site.into_iter().flat_map(|site| self.excerpt(label, &site)));
                }
                (title, lines)
            }
        };
        lines.insert(0, Line::from(format!("──{:─<width$}", printable(&title))).cyan());
        if lines.len() > height {
            lines.truncate(height.saturating_sub(1));
            lines.push(Line::from("... and more, in a taller window").dim());
        }
        lines
    }

    fn values(&self, call: &Call, close: Option<&Close>) -> Vec<String> {
        let mut items = Vec::from_iter(self.symbols.values(call).iter().map(|value| format!("{}={value}", value.name)));
        let result = close.and_then(|close| self.symbols[call.function].show_result(close.result?));
        items.extend(result.map(|result| format!("retval={result}")));
        items
    }

    /// Names a site, and shows its source if the file is at hand.
    fn excerpt(&mut self, label: &str, site: &Site) -> Vec<Line<'static>> {
        let source = self.source.excerpt(site).into_iter().map(|(number, text)| {
            Line::from(format!("{number:>7}  {}", printable(&text.trim().replace('\t', " ")))).yellow()
        });
        [Line::from(format!("{label} {site}"))].into_iter().chain(source).collect()
    }
}
