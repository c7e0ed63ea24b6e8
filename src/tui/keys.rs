//! What each key does. They follow `uftrace tui`, and `less` where that has the same key.

use guestgraph_graph::browse::Direction::{self, Backward, Forward};
use guestgraph_graph::browse::Folding;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::list::Purpose;

#[derive(Clone, Copy, PartialEq)]
pub enum Motion {
    Line,
    HalfPage,
    Page,
    End,
}

impl Motion {
    /// Returns how many lines the motion goes in a view of this height.
    pub fn lines(self, height: usize) -> usize {
        match self {
            Self::Line => 1,
            Self::HalfPage => height.div_ceil(2),
            Self::Page => height.max(1),
            Self::End => usize::MAX,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Move(Motion, Direction),
    Sideways(Direction),
    Centre,
    Parent,
    Sibling(Direction),
    LongestCallee,
    Select,
    Fold(Folding),
    FoldAll(bool),
    Search,
    Match(Direction),
    /// This is the next match as in less, and before any search the next sibling as in uftrace.
    NextOrSibling,
    SlowestOrSort,
    Error(Direction),
    Waker,
    Why,
    Back,
    Report,
    Callers,
    Tasks,
    Info,
    Details,
    Help,
    Quit,
}

/// The keys and their meanings, as `?` lists them. They fit in a window of 80 by 24.
pub const HELP: [(&str, &str); 21] = [
    ("j k Down Up", "one line down or up"),
    ("Space b PgDn PgUp", "one page down or up; ^D and ^U go half as far"),
    ("g G Home End", "the first or the last line; z centres the cursor"),
    ("u", "the caller"),
    ("] [", "the next or previous sibling; so do n and p before a search"),
    ("l", "the longest callee"),
    ("Enter Left Right", "fold or unfold the call; in a list, go to it or scroll"),
    ("c e", "collapse the callees, or expand all that is inside"),
    ("C E", "collapse or expand every call"),
    ("/", "search all tasks for a function, by part of its name or a glob"),
    ("n N > <", "the next or the previous match"),
    ("s", "the slowest call of this function; in the report, sort anew"),
    ("x X", "the next or the previous call that failed"),
    ("w", "the waker that ended this call's longest wait"),
    ("y", "why this call took as long as it did"),
    ("Esc Backspace", "close a list, or go back to before the last jump"),
    ("r a", "the report, or the callers of this function"),
    ("t I", "the tasks, or the description of the trace"),
    ("v", "show or hide the pane with values and source"),
    ("? h", "this list"),
    ("q", "quit"),
];

/// Returns the line that names the main keys of the tree, or of a list.
pub fn hint(list: Option<Purpose>) -> &'static str {
    match list {
        None => "? keys  Enter fold  / search  s slowest  y why  r report  t tasks  q quit",
        Some(Purpose::Report) => "Enter slowest call  a callers  s sort  / search  Esc back  ? keys",
        Some(Purpose::Callers) => "Enter slowest call  Left Right scroll  / search  Esc back  ? keys",
        Some(Purpose::Tasks) => "Enter its calls  / search  Esc back  ? keys",
        Some(Purpose::Help | Purpose::Text) => "Esc back",
    }
}

pub fn action(key: KeyEvent) -> Option<Action> {
    use KeyCode::Char;

    if key.modifiers.contains(KeyModifiers::CONTROL) {
        return Some(match key.code {
            Char('n' | 'e') => Action::Move(Motion::Line, Forward),
            Char('p' | 'y') => Action::Move(Motion::Line, Backward),
            Char('d') => Action::Move(Motion::HalfPage, Forward),
            Char('u') => Action::Move(Motion::HalfPage, Backward),
            Char('f') => Action::Move(Motion::Page, Forward),
            Char('b') => Action::Move(Motion::Page, Backward),
            Char('h' | 'o') => Action::Back,
            _ => return None,
        });
    }
    Some(match key.code {
        Char('j') | KeyCode::Down => Action::Move(Motion::Line, Forward),
        Char('k') | KeyCode::Up => Action::Move(Motion::Line, Backward),
        Char('d') => Action::Move(Motion::HalfPage, Forward),
        Char(' ' | 'f') | KeyCode::PageDown => Action::Move(Motion::Page, Forward),
        Char('b') | KeyCode::PageUp => Action::Move(Motion::Page, Backward),
        Char('G') | KeyCode::End => Action::Move(Motion::End, Forward),
        Char('g') | KeyCode::Home => Action::Move(Motion::End, Backward),
        KeyCode::Right => Action::Sideways(Forward),
        KeyCode::Left => Action::Sideways(Backward),
        Char('z') => Action::Centre,
        Char('u') => Action::Parent,
        Char(']') => Action::Sibling(Forward),
        Char('[' | 'p') => Action::Sibling(Backward),
        Char('l') => Action::LongestCallee,
        KeyCode::Enter => Action::Select,
        Char('c') => Action::Fold(Folding::Callees),
        Char('e') => Action::Fold(Folding::Unfolded),
        Char('C') => Action::FoldAll(true),
        Char('E') => Action::FoldAll(false),
        Char('/') => Action::Search,
        Char('n') => Action::NextOrSibling,
        Char('>') => Action::Match(Forward),
        Char('N' | '<' | 'P') => Action::Match(Backward),
        Char('s') => Action::SlowestOrSort,
        Char('x') => Action::Error(Forward),
        Char('X') => Action::Error(Backward),
        Char('w') => Action::Waker,
        Char('y') => Action::Why,
        KeyCode::Esc | KeyCode::Backspace => Action::Back,
        Char('r' | 'R') => Action::Report,
        Char('a') => Action::Callers,
        Char('t' | 'T') => Action::Tasks,
        Char('I' | 'i') => Action::Info,
        Char('v') => Action::Details,
        Char('?' | 'h') => Action::Help,
        Char('q' | 'Q') => Action::Quit,
        _ => return None,
    })
}
