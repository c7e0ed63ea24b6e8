//! A view of lines that have been made beforehand: a table with a cursor, or plain text.

use guestgraph::graph::text::printable;
use guestgraph_graph::browse::{Direction, Spot};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::keys::Motion;

const SIDEWAYS_STEP: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Report,
    Callers,
    Tasks,
    Help,
    Text,
}

/// What a line stands for.
#[derive(Clone)]
pub enum Target {
    Nothing,
    /// The function with this label.
    Function(String),
    Call(Spot),
}

pub struct List {
    pub title: String,
    pub purpose: Purpose,
    /// Only a table has this.
    heading: Option<String>,
    items: Vec<(String, Target)>,
    cursor: usize,
    /// The first line and the first column on the screen.
    top: usize,
    left: usize,
    /// How many lines the screen had room for when it was last drawn.
    height: usize,
}

impl List {
    pub fn table(title: String, purpose: Purpose, heading: String, items: Vec<(String, Target)>) -> Self {
        Self { title, purpose, heading: Some(heading), items, cursor: 0, top: 0, left: 0, height: 0 }
    }

    pub fn text(title: String, purpose: Purpose, text: &str) -> Self {
        let items = text.lines().map(|line| (line.into(), Target::Nothing)).collect();
        Self { heading: None, ..Self::table(title, purpose, String::new(), items) }
    }

    pub fn selected(&self) -> &Target {
        self.items.get(self.cursor).map_or(&Target::Nothing, |(_, target)| target)
    }

    /// Puts the cursor on the first line whose target passes `is_wanted`, if there is one.
    pub fn select(&mut self, is_wanted: impl Fn(&Target) -> bool) {
        self.cursor = self.items.iter().position(|(_, target)| is_wanted(target)).unwrap_or(self.cursor);
    }

    /// Moves the cursor to the next line in this direction that passes `is_match`, and says whether there is one.
    pub fn find(&mut self, direction: Direction, is_match: impl Fn(&str) -> bool) -> bool {
        let is_found = |&index: &usize| is_match(&self.items[index].0);
        let found = match direction {
            Direction::Forward => (self.cursor + 1..self.items.len()).find(is_found),
            Direction::Backward => (0..self.cursor).rfind(is_found),
        };
        found.inspect(|&index| self.cursor = index).is_some()
    }

    pub fn move_by(&mut self, motion: Motion, direction: Direction) {
        let lines = motion.lines(self.height);
        let moved = |index: usize| {
            if direction == Direction::Forward { index.saturating_add(lines) } else { index.saturating_sub(lines) }
        };
        if self.heading.is_none() {
            self.cursor = moved(self.top).min(self.items.len().saturating_sub(self.height));
            return;
        }
        self.cursor = moved(self.cursor).min(self.items.len().saturating_sub(1));
        if motion != Motion::Line {
            self.top = moved(self.top);
        }
    }

    pub fn scroll_sideways(&mut self, direction: Direction) {
        self.left = match direction {
            Direction::Forward => self.left + SIDEWAYS_STEP,
            Direction::Backward => self.left.saturating_sub(SIDEWAYS_STEP),
        };
    }

    pub fn lines(&mut self, area: Rect) -> Vec<Line<'static>> {
        self.height = usize::from(area.height).saturating_sub(self.heading.iter().len()).max(1);
        // Plain text shows no cursor, and scrolls with each step.
        let top = if self.heading.is_some() { self.top } else { self.cursor };
        self.top = top.clamp((self.cursor + 1).saturating_sub(self.height), self.cursor);
        self.top = self.top.min(self.items.len().saturating_sub(self.height));

        let line = |text: &str| Line::from(String::from_iter(printable(text).chars().skip(self.left)));
        let items = self.items.iter().enumerate().skip(self.top).take(self.height).map(|(index, (text, _))| {
            if index == self.cursor && self.heading.is_some() { line(text).reversed() } else { line(text) }
        });
        self.heading.iter().map(|heading| line(heading).bold()).chain(items).collect()
    }
}
