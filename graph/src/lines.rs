//! The source lines that a trace carries, if its kernel had DWARF.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{Call, Close, Ending, Location, Symbols, Trail};

/// A test is followed by the `return` that it guards within this many lines.
const MAX_EXCERPT_LINES: usize = 4;

/// A line of source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Line {
    /// The file. Its path is from the top of the kernel's source tree, if it is in there.
    pub file: String,
    /// The line's number, from 1.
    pub line: u32,
    /// The function that the line is in, which may have been inlined.
    pub function: String,
}

impl Line {
    /// Makes a line.
    pub fn new(file: String, line: u32, function: String) -> Self {
        Self { file, line, function }
    }
}

/// Where in the source an instruction comes from, or where a call returned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Site {
    /// The line, in the innermost of the functions that are inlined there.
    #[serde(flatten)]
    pub line: Line,
    /// Whether it can be no other line.
    pub certain: bool,
    /// The line that this function is inlined at, and so on outwards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inlined_at: Vec<Line>,
    /// Some other lines that it may have been.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Line>,
}

impl Site {
    /// Makes a certain site from its lines, innermost first. Returns `None` if there are none.
    pub fn new(lines: &[Line]) -> Option<Self> {
        let (line, inlined_at) = lines.split_first()?;
        Some(Self { line: line.clone(), certain: true, inlined_at: inlined_at.into(), others: Vec::new() })
    }
}

/// Shows `inner.h:12 in outer.c:34`, or for a site that is not certain, `probably outer.c:34 (or 40)`.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |line: &Line| format!("{}:{}", printable(&line.file), line.line);
        write!(f, "{}{}", if self.certain { "" } else { "probably " }, show(&self.line))?;
        // A macro can define several functions on one line.
        let mut outer = Vec::from_iter(self.inlined_at.iter().map(show));
        outer.dedup();
        outer.iter().try_for_each(|outer| write!(f, " in {outer}"))?;
        let show_other = |other: &Line| if other.file == self.line.file { other.line.to_string() } else { show(other) };
        match Vec::from_iter(self.others.iter().map(show_other)).join(", ") {
            others if others.is_empty() => Ok(()),
            others => write!(f, " (or {others})"),
        }
    }
}

/// The body of a chunk of lines.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LinesBody {
    /// Where the top of the source tree was when the kernel was built.
    pub root: String,
    pub instructions: Vec<(Location, Site)>,
    pub returns: Vec<(Trail, Site)>,
}

/// All of a trace's lines.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lines {
    root: String,
    instructions: FxHashMap<Location, Arc<Site>>,
    returns: FxHashMap<Trail, Arc<Site>>,
}

impl Lines {
    pub fn add(&mut self, body: LinesBody) {
        self.root = body.root;
        self.instructions.extend(body.instructions.into_iter().map(|(location, site)| (location, site.into())));
        self.returns.extend(body.returns.into_iter().map(|(trail, site)| (trail, site.into())));
    }
}

/// The last byte of the call that returns to `return_address`.
pub(crate) fn before(return_address: Location) -> Location {
    Location { offset: return_address.offset.wrapping_sub(1), ..return_address }
}

impl Symbols {
    /// Returns whether the trace was recorded with source lines.
    pub fn has_lines(&self) -> bool {
        self.lines().is_some()
    }

    /// Returns the source of the instruction at either end of a recorded branch.
    pub fn site(&self, location: Location) -> Option<&Site> {
        self.lines()?.instructions.get(&location).map(|site| &**site)
    }

    /// Returns where `call` was made. A tail call has the return address of the function that made it, so its site is that
    /// function's, and is not certain. That is known only if [`crate::Visitor::wants_return_sites`] said so.
    pub fn call_site(&self, call: &Call) -> Option<Site> {
        Some(Site { certain: !call.is_tail_call(), ..self.site(before(call.caller))?.clone() })
    }

    /// Returns where `call` returned, to a visitor whose [`crate::Visitor::wants_return_sites`] said so.
    pub fn return_site(&self, call: &Call, close: &Close) -> Option<&Site> {
        let returns = &self.lines()?.returns;
        let trail = call.trail().filter(|_| close.ending == Ending::Returned)?;
        // A flight recorder's window may have lost a gap that the recorder knew of.
        let site = returns.get(trail).or_else(|| returns.get(&Trail { may_miss_calls: true, ..trail.clone() }));
        site.map(|site| &**site)
    }
}

/// Reads lines from the kernel's source, where that is at hand.
#[derive(Debug)]
pub struct SourceTree {
    directories: Vec<PathBuf>,
    files: FxHashMap<String, Option<String>>,
}

impl SourceTree {
    /// Looks in `directory`. Without one, it looks where the trace's kernel was built, and then in the working directory.
    pub fn new(symbols: &Symbols, directory: Option<&Path>) -> Self {
        let built_in = symbols.lines().map(|lines| PathBuf::from(&lines.root));
        let directories = match directory {
            Some(directory) => vec![directory.into()],
            None => built_in.into_iter().chain([PathBuf::new()]).collect(),
        };
        Self { directories, files: FxHashMap::default() }
    }

    /// Returns the number and the text of the site's line. A test comes with the `return` or `goto` that it guards, and the
    /// reverse.
    pub fn excerpt(&mut self, site: &Site) -> Vec<(u32, &str)> {
        let Line { file, line, .. } = &site.line;
        let read = || {
            let path = self.directories.iter().map(|directory| directory.join(file)).find(|path| path.is_file())?;
            Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned())
        };
        let text = self.files.entry(file.clone()).or_insert_with(read).as_deref().unwrap_or_default();
        let is_test = |text: &str| text.contains("if (") && !text.trim_end().ends_with(';');
        let is_guarded = line.checked_sub(2).and_then(|index| text.lines().nth(index as usize)).is_some_and(is_test);
        let first = line - u32::from(is_guarded);
        let mut lines =
            Vec::from_iter((1..).zip(text.lines()).skip_while(|&(number, _)| number < first).take(MAX_EXCERPT_LINES));
        let leaves = |(_, text): &(u32, &str)| ["return", "goto"].iter().any(|word| text.contains(word));
        let last = lines.iter().position(leaves).filter(|_| is_test(lines[0].1)).unwrap_or(0);
        lines.truncate(last.max(is_guarded.into()) + 1);
        lines
    }
}
