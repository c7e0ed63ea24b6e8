//! The main view: the calls of one task, in order and indented by depth.

use std::rc::Rc;

use anyhow::{Context, bail};
use guestgraph::graph::text::{printable, short_time, task_name, timestamp};
use guestgraph::graph::{Call, Close, Ending, Error, Identity, Nanos, Symbols, TaskId, Trace};
use guestgraph_graph::browse::{Direction, Entry, Outline, Position, Row, Spot};
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::keys::{Action, Motion};

const HEADING: &str = "       TIME CPU   DURATION  FUNCTION";
/// The indentation moves left if it would leave the name at the cursor fewer columns than this.
const MIN_NAME_WIDTH: usize = 30;
const INDENT: usize = 2;
/// A duration stands out from this on.
const LONG: Nanos = Nanos(1_000_000);

pub struct Tree<'t> {
    pub outline: Outline<'t>,
    symbols: &'t Symbols,
    cursor: Position,
    /// How many rows are above the cursor on the screen, as far as there are any.
    rows_above: usize,
    /// How many rows the screen had room for when it was last drawn.
    height: usize,
    /// Where the cursor was before each jump.
    history: Vec<Position>,
}

pub fn task_label(task: TaskId, identity: Option<Identity>) -> String {
    if identity.is_some_and(|identity| identity.pid == 0) { "<idle>-0".into() } else { task_name(task, identity) }
}

/// Returns what is unusual about the way that a call has ended.
pub fn caveat(close: Option<&Close>) -> Option<String> {
    let Some(close) = close else { return Some("its end is in a damaged part of the trace".into()) };
    Some(match close.ending {
        Ending::Returned if close.overruns > 0 => format!("{} calls past the depth limit", close.overruns),
        Ending::Returned => return None,
        Ending::Inferred => "return inferred".into(),
        Ending::TaskExited => "never returned, the task exited".into(),
        Ending::Open => "still open".into(),
    })
}

impl<'t> Tree<'t> {
    /// Returns `None` if the task has no row at `spot` or after it.
    pub fn new(trace: &'t Trace, spot: Spot) -> Result<Option<Self>, Error> {
        let (mut outline, symbols) = (Outline::new(trace), trace.symbols());
        let Some(cursor) = outline.browser.locate(spot)? else { return Ok(None) };
        Ok(Some(Self { outline, symbols, cursor, rows_above: 5, height: 0, history: Vec::new() }))
    }

    pub fn row(&mut self) -> Result<Rc<Row>, Error> {
        self.outline.browser.row(self.cursor)
    }

    /// Moves the cursor to a row of any task, from which `Action::Back` returns.
    pub fn jump(&mut self, to: Option<Position>) -> anyhow::Result<()> {
        let to = to.context("That call is in a damaged part of the trace.")?;
        self.history.push(self.cursor);
        self.show(to)
    }

    /// Moves the cursor to a row, and scrolls only if that is not on the screen.
    fn show(&mut self, to: Position) -> anyhow::Result<()> {
        self.outline.reveal(to)?;
        let on_screen = self.positions()?.iter().position(|&position| position == to);
        (self.cursor, self.rows_above) = (to, on_screen.unwrap_or(self.height / 3));
        Ok(())
    }

    /// Returns the positions of up to `count` rows beyond the cursor, the nearest first.
    fn beyond(&mut self, direction: Direction, count: usize) -> Result<Vec<Position>, Error> {
        let mut found: Vec<Position> = Vec::new();
        while found.len() < count
            && let Some(next) = self.outline.step(*found.last().unwrap_or(&self.cursor), direction)?
        {
            found.push(next);
        }
        Ok(found)
    }

    /// Returns the positions of the rows on the screen, which is filled if there are enough.
    fn positions(&mut self) -> Result<Vec<Position>, Error> {
        let others = self.height.saturating_sub(1);
        let above = self.beyond(Direction::Backward, self.rows_above.min(others))?;
        let below = self.beyond(Direction::Forward, others - above.len())?;
        let above = self.beyond(Direction::Backward, others - below.len())?;
        self.rows_above = above.len();
        Ok(above.into_iter().rev().chain([self.cursor]).chain(below).collect())
    }

    fn move_by(&mut self, motion: Motion, direction: Direction) -> Result<(), Error> {
        if motion == Motion::End {
            let end = self.outline.browser.end(self.cursor, direction)?;
            self.history.push(self.cursor);
            self.cursor = self.outline.shown(end)?;
        } else if let Some(&last) = self.beyond(direction, motion.lines(self.height))?.last() {
            self.cursor = last;
            if motion == Motion::Line {
                let step = if direction == Direction::Forward { 1 } else { -1 };
                self.rows_above = self.rows_above.saturating_add_signed(step);
            }
        }
        Ok(())
    }

    fn longest_callee(&mut self) -> Result<Option<Position>, Error> {
        let has_children = self.outline.has_children(self.cursor)?;
        let mut child = self.outline.browser.step(self.cursor, Direction::Forward)?.filter(|_| has_children);
        let mut longest = None;
        while let Some(position) = child {
            if let Entry::Call { close: Some(close), .. } = &self.outline.browser.row(position)?.entry {
                longest = longest.max(Some((close.duration, position)));
            }
            child = self.outline.sibling(position, Direction::Forward)?;
        }
        Ok(longest.map(|(_, position)| position))
    }

    /// Carries out the actions that concern only the tree.
    pub fn act(&mut self, action: Action) -> anyhow::Result<()> {
        let row = self.row()?;
        let is_open = self.outline.has_children(self.cursor)? && !self.outline.is_folded(&row);
        let to = match action {
            Action::Parent => self.outline.browser.parent(self.cursor)?.context("This call is an outermost one.")?,
            Action::Sideways(Direction::Backward) if !is_open => return self.act(Action::Parent),
            Action::Sibling(direction) => {
                self.outline.sibling(self.cursor, direction)?.context("It has no further sibling.")?
            }
            Action::LongestCallee => self.longest_callee()?.context("It has no recorded callee.")?,
            Action::Back => self.history.pop().context("There is no jump to go back from; q quits.")?,
            _ => return self.act_in_place(action, &row),
        };
        self.show(to)
    }

    fn act_in_place(&mut self, action: Action, row: &Row) -> anyhow::Result<()> {
        match action {
            Action::Move(motion, direction) => self.move_by(motion, direction)?,
            Action::Centre => self.rows_above = self.height / 2,
            Action::Sideways(Direction::Forward) if !self.outline.is_folded(row) => {}
            Action::Select | Action::Sideways(_) => self.outline.toggle(row),
            Action::Fold(folding) => self.outline.choose(row, folding),
            Action::FoldAll(folds) => {
                self.outline.fold_all(folds);
                self.cursor = self.outline.shown(self.cursor)?;
            }
            _ => bail!("That key does nothing here; ? lists the keys."),
        }
        Ok(())
    }

    pub fn lines(&mut self, area: Rect) -> Result<Vec<Line<'static>>, Error> {
        self.height = area.height.saturating_sub(1).into();
        let mut rows = Vec::new();
        for position in self.positions()? {
            rows.push((position, self.outline.browser.row(position)?, self.outline.has_children(position)?));
        }
        let levels = usize::from(area.width).saturating_sub(HEADING.len() - "FUNCTION".len() + MIN_NAME_WIDTH) / INDENT;
        let shift = self.row()?.spot.depth.saturating_sub(levels);

        let heading = if shift > 0 { format!("{HEADING}, from depth {shift}") } else { HEADING.into() };
        let mut lines = vec![Line::from(heading).bold()];
        for (position, row, has_children) in rows {
            let mark = match (has_children, self.outline.is_folded(&row)) {
                (false, _) => "  ",
                (true, true) => "+ ",
                (true, false) => "- ",
            };
            // A row that is further out than the left edge shows its depth.
            let indent = match row.spot.depth.checked_sub(shift) {
                Some(depth) => " ".repeat(INDENT * depth).into(),
                None => Span::from(format!("({}) ", row.spot.depth)).dim(),
            };
            let (figures, text) = self.describe(&row);
            let line = Line::from_iter(figures.into_iter().chain([indent, Span::from(mark).dim()]).chain(text));
            lines.push(if position == self.cursor { Line::from(line.to_string()).reversed() } else { line });
        }
        Ok(lines)
    }

    /// Returns what comes before a row's indentation, and what comes after it.
    fn describe(&self, row: &Row) -> ([Span<'static>; 2], Vec<Span<'static>>) {
        let remark = |text: &str, colour| vec![Span::from(format!("/* {} */", printable(text))).fg(colour)];
        let (cpu, duration, text) = match &row.entry {
            Entry::Call { call, close, .. } => {
                (call.cpu.to_string(), close.map(|close| close.duration), self.describe_call(call, close.as_ref()))
            }
            Entry::Event(text) => (String::new(), None, remark(text, Color::Cyan)),
            Entry::Caveat(text) => (String::new(), None, remark(text, Color::Yellow)),
        };
        let place = Span::from(format!("{:>11} {cpu:>3}", timestamp(row.spot.start))).dim();
        let time = Span::from(format!(" {:>10}  ", duration.map(|time| short_time(time.0)).unwrap_or_default()));
        ([place, if duration >= Some(LONG) { time.yellow() } else { time }], text)
    }

    fn describe_call(&self, call: &Call, close: Option<&Close>) -> Vec<Span<'static>> {
        let symbol = &self.symbols[call.function];
        let name = Span::from(printable(&self.symbols.label(call.function)).into_owned());
        let mut spans = vec![if call.irq { name.magenta() } else { name }];
        if let Some(word) = close.and_then(|close| close.result)
            && let Some(result) = symbol.show_result(word)
        {
            let span = Span::from(format!(" = {}", printable(&result)));
            spans.push(if symbol.error(word).is_some() { span.red() } else { span.dim() });
        }
        spans.extend(caveat(close).map(|text| Span::from(format!(" ({text})")).red()));
        spans
    }
}
