//! The viewer behind `guestgraph tui`.
//!
//! - `keys` says what each key does, and `console` owns the terminal.
//! - `tree` is the main view, and `details` its pane. `list` is each of the others, whose contents `tables` makes.
//! - `jumps` finds the calls that a key goes to.
//!
//! Every name and value comes from the guest, and is escaped where it becomes a line.

mod console;
mod details;
mod jumps;
mod keys;
mod list;
mod tables;
mod tree;

use std::path::Path;

use anyhow::bail;
use guestgraph::graph::Trace;
use guestgraph::graph::report::{FunctionRow, Sort};
use guestgraph::graph::text::printable;
use guestgraph_graph::browse::{self, Direction};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;

use self::console::{Console, Input};
use self::details::Details;
use self::keys::Action;
use self::list::{List, Purpose};
use self::tree::Tree;

/// The pane is left out in a window that has fewer lines than this for it and the tree.
const MIN_LINES_FOR_PANE: u16 = 16;

struct Viewer<'t> {
    trace: &'t Trace,
    path: &'t Path,
    console: Console,
    tree: Tree<'t>,
    details: Details,
    shows_details: bool,
    /// The lists that are open over the tree. The last is shown.
    lists: Vec<List>,
    /// The report's rows and their order, once they have been read.
    report: Option<(Vec<FunctionRow>, Sort)>,
    /// The search that is being typed.
    prompt: Option<String>,
    /// The last search.
    search: Option<String>,
    /// What the last key has to tell.
    message: Option<String>,
}

/// Shows `trace`, which was opened at `path`, until the user quits. `source` is the kernel's source tree.
pub fn run(trace: &Trace, path: &Path, source: Option<&Path>) -> anyhow::Result<()> {
    let Some(tree) = browse::first_spot(trace)?.map(|spot| Tree::new(trace, spot)).transpose()?.flatten() else {
        bail!("{} has no calls and no events to show; `guestgraph info` describes it", path.display());
    };
    let trigger = trace.summary().and_then(|summary| summary.trigger.as_ref());
    let mut viewer = Viewer {
        trace,
        path,
        console: Console::open()?,
        tree,
        details: Details::new(trace, source),
        shows_details: true,
        lists: Vec::new(),
        report: None,
        prompt: None,
        search: None,
        message: trigger.map(|hit| format!("This is where '{}' fired.", hit.text)),
    };
    loop {
        viewer.draw()?;
        match viewer.console.next_input()? {
            Input::Quit => return Ok(()),
            Input::Redraw => {}
            Input::Key(key) => match viewer.take_key(key) {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => viewer.message = Some(error.to_string()),
            },
        }
    }
}

impl Viewer<'_> {
    /// Returns what a reader has to know about the file before trusting it.
    fn flaws(&self) -> String {
        let summary = self.trace.summary();
        let flaws = [
            (summary.is_none(), " (truncated)"),
            (!self.trace.damage().is_empty(), " (damaged)"),
            (summary.is_some_and(|summary| summary.spoiled > 0), " (may be wrong)"),
            (self.trace.header().time_caveat().is_some(), " (emulated times)"),
        ];
        flaws.into_iter().filter_map(|(is_so, text)| is_so.then_some(text)).collect()
    }

    fn draw(&mut self) -> anyhow::Result<()> {
        let area = self.console.area()?;
        let [title_area, body, status_area] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(area);
        let (subject, lines) = match self.lists.last_mut() {
            Some(list) => (list.title.clone(), list.lines(body)),
            None => {
                let has_pane = self.shows_details && body.height >= MIN_LINES_FOR_PANE;
                let pane = if has_pane { (body.height / 3).min(details::MAX_LINES) } else { 0 };
                let [above, below] = Layout::vertical([Constraint::Fill(1), Constraint::Length(pane)]).areas(body);
                let mut lines = self.tree.lines(above)?;
                lines.resize(above.height.into(), Line::default());
                let row = self.tree.row()?;
                if has_pane {
                    lines.extend(self.details.lines(&self.tree.outline.browser, &row, below));
                }
                (format!("Calls of {}", tree::task_label(row.spot.task, row.identity)), lines)
            }
        };

        let name = self.path.file_name().unwrap_or(self.path.as_os_str()).display();
        let title =
            Line::from(printable(&format!(" {subject} in {name}{}", self.flaws())).into_owned()).reversed().bold();
        let status = match (&self.prompt, &self.message) {
            (Some(typed), _) => Line::from(format!("/{}", printable(typed))),
            (None, Some(message)) => Line::from(printable(message).into_owned()).yellow(),
            (None, None) => Line::from(keys::hint(self.lists.last().map(|list| list.purpose))).dim(),
        };
        let cursor = self.prompt.is_some().then(|| (status.width() as u16, status_area.y));
        Ok(self.console.draw([(title_area, vec![title]), (body, lines), (status_area, vec![status])], cursor)?)
    }

    /// Returns `false` if the key ends the viewer.
    fn take_key(&mut self, key: KeyEvent) -> anyhow::Result<bool> {
        self.message = None;
        if let Some(typed) = self.prompt.take() {
            self.edit_search(typed, key)?;
            return Ok(true);
        }
        let Some(action) = keys::action(key) else {
            self.message = Some("That key does nothing here; ? lists the keys.".into());
            return Ok(true);
        };
        let purpose = self.lists.last().map(|list| list.purpose);
        match action {
            Action::Quit | Action::Help if purpose == Some(Purpose::Help) => _ = self.lists.pop(),
            Action::Quit => return Ok(false),
            Action::Help => self.lists.push(tables::help()),
            Action::Search => self.prompt = Some(String::new()),
            Action::NextOrSibling if self.search.is_none() && purpose.is_none() => {
                self.act_in_tree(Action::Sibling(Direction::Forward))?;
            }
            Action::NextOrSibling => self.find_match(Direction::Forward)?,
            Action::Match(direction) => self.find_match(direction)?,
            Action::Report => self.open_report()?,
            Action::Callers => self.open_callers()?,
            Action::Tasks => self.open_tasks()?,
            Action::Info => self.open_info()?,
            _ if purpose.is_some() => self.act_in_list(action)?,
            _ => self.act_in_tree(action)?,
        }
        Ok(true)
    }

    fn edit_search(&mut self, mut typed: String, key: KeyEvent) -> anyhow::Result<()> {
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Esc => return Ok(()),
            KeyCode::Enter => {
                // As in less, an empty search repeats the last one.
                self.search = Some(typed.trim().to_owned()).filter(|text| !text.is_empty()).or(self.search.take());
                return self.find_match(Direction::Forward);
            }
            KeyCode::Backspace if typed.is_empty() => return Ok(()),
            KeyCode::Backspace => _ = typed.pop(),
            KeyCode::Char('h') if has_control => _ = typed.pop(),
            KeyCode::Char('u') if has_control => typed.clear(),
            KeyCode::Char(letter) if !has_control => typed.push(letter),
            _ => {}
        }
        self.prompt = Some(typed);
        Ok(())
    }

    fn act_in_list(&mut self, action: Action) -> anyhow::Result<()> {
        let Some(list) = self.lists.last_mut() else { return Ok(()) };
        match action {
            Action::Move(motion, direction) => list.move_by(motion, direction),
            Action::Sideways(direction) => list.scroll_sideways(direction),
            Action::Back => _ = self.lists.pop(),
            Action::Select => self.follow_selection()?,
            Action::SlowestOrSort if list.purpose == Purpose::Report => self.sort_report()?,
            _ => bail!("That key works in the call tree; Esc goes back."),
        }
        Ok(())
    }

    fn act_in_tree(&mut self, action: Action) -> anyhow::Result<()> {
        match action {
            Action::Details => self.shows_details = !self.shows_details,
            Action::SlowestOrSort => self.selected_function().and_then(|label| self.go_to_slowest(&label))?,
            Action::Error(direction) => self.go_to_error(direction)?,
            Action::Waker => self.go_to_waker()?,
            Action::Why => self.open_explanation()?,
            _ => self.tree.act(action)?,
        }
        Ok(())
    }
}
