//! Picks the line that a call has returned at, from the ways that it may have taken.

use std::cmp::Reverse;

use guestgraph_graph::Outcome;
use guestgraph_graph::lines::{Line, Site};
use guestgraph_guest::ObjectCode;

use crate::Dwarf;
use crate::body::Body;
use crate::paths::{Ending, Evidence, Origin, Search};

const MAX_OTHERS: usize = 4;
/// In a function that is inlined, a `return` is taken to belong to a test that is at most this many lines above it.
const MAX_LINES_TO_RETURN: u32 = 2;

/// The line that one way has left by, innermost first, and whether that is the `return` and not only the last line that is known.
type Choice = (Vec<Line>, bool);

struct Chooser<'a> {
    dwarf: &'a Dwarf,
    body: &'a Body,
    /// Whether the result is known to be no error.
    has_succeeded: bool,
}

impl Chooser<'_> {
    fn own_line(&self, address: u64) -> Option<u32> {
        self.body.own_line(self.dwarf, address)
    }

    fn at(&self, address: u64, is_exact: bool) -> Choice {
        let lines = self.body.lines(self.dwarf, address);
        let is_exact = is_exact && !lines.first().is_some_and(|line| self.body.is_test(line));
        (lines, is_exact)
    }

    fn on_line(&self, number: u32, is_exact: bool) -> Choice {
        (vec![self.body.line(number)], is_exact)
    }

    /// A way that passes no line after its last test has left by a statement that has no instruction of its own. That is most
    /// likely on the line below the test, unless that line has some, or the call has succeeded.
    fn after_test(&self, decision: u64) -> Choice {
        match &self.body.lines(self.dwarf, decision)[..] {
            [test]
                if !self.has_succeeded && test.line + 1 < self.body.last && !self.body.has_code_on(test.line + 1) =>
            {
                self.on_line(test.line + 1, false)
            }
            _ => self.at(decision, false),
        }
    }

    fn is_last_statement(&self, line: u32) -> bool {
        !self.body.has_statement_in(line + 1..self.body.last)
    }

    fn choose(&self, ending: &Ending) -> Choice {
        let story = ending.story;
        if let Some(jump) = ending.tail_call
            && let Some(line) = self.own_line(jump)
        {
            return self.at(jump, !story.is_joined || story.statement == Some(line));
        }
        if self.body.has_result != Some(false)
            && let Some(choice) = ending.origin.and_then(|origin| self.by_constant(ending, origin))
        {
            return choice;
        }
        let ends_body = |line| self.is_last_statement(line) && !story.is_blurred;
        match (story.statement, story.decision, self.body.has_result) {
            (Some(line), _, Some(false)) if ends_body(line) => self.on_line(self.body.last, true),
            // A compiler drops many of the marks of `return` statements, so the last mark is often that of another statement.
            (Some(line), _, Some(true)) if line + 1 == self.body.last => self.on_line(line, !story.is_blurred),
            (Some(line), _, Some(true)) if story.result_is_callees => {
                self.on_line(line, self.body.marks_every_statement && !story.is_blurred)
            }
            (Some(line), _, Some(true)) if story.has_called && ends_body(line) => {
                self.on_line(self.body.last - 1, false)
            }
            (Some(line), ..) => self.on_line(line, false),
            (None, Some(decision), _) => self.after_test(decision),
            (None, None, _) => {
                let is_empty = self.body.has_result == Some(false) && !self.body.has_statement_in(0..self.body.last);
                self.on_line(self.body.last, is_empty)
            }
        }
    }

    /// The instruction that sets a constant result has the line of its `return`. But a compiler gives all the returns of one constant
    /// one instruction, and may move that above the test. So the line counts only if no other way leads there, or if it is
    /// the next one after what this way has passed.
    fn by_constant(&self, &Ending { story, .. }: &Ending, origin: Origin) -> Option<Choice> {
        let line = self.own_line(origin.address)?;
        let decision_line = story.decision.and_then(|decision| self.own_line(decision));
        let previous = match story.statement {
            Some(statement) if statement == line => story.previous,
            Some(_) if !origin.is_latest => return None,
            statement => statement.or(decision_line),
        };
        let is_private = !origin.is_shared
            && previous.is_none_or(|previous| previous <= line)
            && (origin.is_latest || story.statement == Some(line));
        let is_next = match (previous, story.decision) {
            (Some(previous), _) if previous < line => !self.body.has_statement_in(previous + 1..line),
            (Some(previous), Some(decision)) if previous == line => {
                let [test, constant] =
                    [decision, origin.address].map(|address| self.body.lines(self.dwarf, address).remove(0));
                test.function == constant.function
                    && (test.line..=test.line + MAX_LINES_TO_RETURN).contains(&constant.line)
            }
            _ => false,
        };
        if is_private || is_next || previous.is_none_or(|previous| previous < line && self.is_last_statement(line)) {
            return Some(self.at(origin.address, is_private || is_next));
        }
        match story.decision.filter(|_| previous == decision_line) {
            Some(decision) => Some(self.after_test(decision)),
            None => Some(self.on_line(previous?, false)),
        }
    }
}

pub fn find(code: &ObjectCode, dwarf: &Dwarf, body: &Body, mut evidence: Evidence<'_>) -> Option<Site> {
    // The kernel shortens some calls as it boots. No call there at all means that it has made one, or that the code is another.
    let call_end = evidence.last_call.map(|(address, _)| body.end_of_call_before(address));
    let is_call_known = call_end != Some(None);
    evidence.last_call = call_end.flatten().zip(evidence.last_call.map(|(_, outcome)| outcome));
    if !is_call_known {
        evidence.would_record = &|_, _| false;
    }
    let search = |evidence: &Evidence<'_>| {
        let Search { endings, is_complete, .. } = Search::run(code, dwarf, body, evidence);
        (endings, is_complete)
    };
    let (mut endings, mut is_complete) = search(&evidence);
    if endings.is_empty() {
        // The guest has taken a way that its file does not show, or the trace has lost a record.
        evidence.branches.clear();
        evidence.would_record = &|_, _| false;
        (endings, is_complete) = (search(&evidence).0, false);
    }

    let has_succeeded =
        body.has_result == Some(true) && evidence.result.is_some_and(|result| !matches!(result, Outcome::Exactly(2..)));
    let chooser = Chooser { dwarf, body, has_succeeded };
    let mut choices = Vec::from_iter(endings.iter().map(|ending| (ending.is_confirmed, chooser.choose(ending))));
    choices.sort_by_key(|&(is_confirmed, (_, is_exact))| Reverse((is_confirmed, is_exact)));
    let Some((_, (best, _))) = choices.first() else {
        return Site::new(&[body.line(body.last)]).map(|mut site| {
            site.certain = false;
            site
        });
    };
    let mut site = Site::new(best)?;
    site.certain =
        is_complete && is_call_known && choices.iter().all(|(_, (lines, is_exact))| *is_exact && lines == best);
    for line in choices.iter().filter_map(|(_, (lines, _))| lines.first()) {
        if *line != site.line && !site.others.contains(line) && site.others.len() < MAX_OTHERS {
            site.others.push(line.clone());
        }
    }
    Some(site)
}
