//! The keys that take the cursor to a call which has to be looked for first.

use std::sync::atomic::Ordering;

use anyhow::{Context, bail};
use guestgraph::graph::pattern::glob;
use guestgraph::graph::text::short_time;
use guestgraph::graph::why::Explanation;
use guestgraph::graph::{Nanos, TaskId};
use guestgraph_graph::browse::{self, Direction, Entry, Sought, Spot};

use super::Viewer;
use super::list::Target;

/// As in `less -i`, the case of letters matters only if `search` has any capital.
fn is_match(search: &str, text: &str) -> bool {
    let text = if search.contains(char::is_uppercase) { text.into() } else { text.to_lowercase() };
    if search.contains(['*', '?']) { text.split(' ').any(|word| glob(search, word)) } else { text.contains(search) }
}

fn further(direction: Direction) -> &'static str {
    if direction == Direction::Forward { "later" } else { "earlier" }
}

impl Viewer<'_> {
    /// Returns the label of the function at the cursor, in the report if that is shown and otherwise in the tree.
    pub(super) fn selected_function(&mut self) -> anyhow::Result<String> {
        if let Some(Target::Function(label)) = self.lists.last().map(|list| list.selected()) {
            return Ok(label.clone());
        }
        let Entry::Call { call, .. } = &self.tree.row()?.entry else { bail!("The cursor is not on a call.") };
        Ok(self.trace.symbols().label(call.function))
    }

    fn go_to(&mut self, spot: Spot) -> anyhow::Result<()> {
        let position = self.tree.outline.browser.locate(spot)?;
        self.lists.clear();
        self.tree.jump(position)
    }

    pub(super) fn follow_selection(&mut self) -> anyhow::Result<()> {
        match self.lists.last().map(|list| list.selected().clone()) {
            Some(Target::Function(label)) => self.go_to_slowest(&label),
            Some(Target::Call(spot)) => self.go_to(spot),
            Some(Target::Nothing) | None => {
                self.lists.pop();
                Ok(())
            }
        }
    }

    pub(super) fn go_to_slowest(&mut self, label: &str) -> anyhow::Result<()> {
        let trace = self.trace;
        let spot = self.console.work("Reading the whole trace", |_| browse::slowest(trace, label))??;
        self.message = Some(format!("This is the slowest call of {label}."));
        self.go_to(spot)
    }

    /// Goes to the next call that is sought, or else fails with `absence`.
    fn search_calls(&mut self, sought: &Sought, direction: Direction, absence: String) -> anyhow::Result<()> {
        let (trace, start) = (self.trace, sought.start(self.trace, &*self.tree.row()?));
        let (found, was_cancelled) = self.console.work("Searching, until Esc is pressed", |flag| {
            let is_cancelled = || flag.load(Ordering::Relaxed);
            (browse::find(trace, sought, start, direction, is_cancelled), is_cancelled())
        })?;
        self.go_to(found?.context(if was_cancelled { "The search is cancelled.".into() } else { absence })?)
    }

    pub(super) fn find_match(&mut self, direction: Direction) -> anyhow::Result<()> {
        let search = self.search.clone().context("There has been no search yet; / begins one.")?;
        if let Some(list) = self.lists.last_mut() {
            let is_found = list.find(direction, |line| is_match(&search, line));
            return is_found
                .then_some(())
                .with_context(|| format!("No {} line matches '{search}'.", further(direction)));
        }
        let symbols = self.trace.symbols();
        let is_wanted = Vec::from_iter(symbols.ids().map(|id| is_match(&search, &symbols.label(id))));
        if !is_wanted.contains(&true) {
            bail!("No function in this trace matches '{search}'.");
        }
        self.search_calls(
            &Sought::Functions(is_wanted),
            direction,
            format!("No {} call matches '{search}'.", further(direction)),
        )
    }

    pub(super) fn go_to_error(&mut self, direction: Direction) -> anyhow::Result<()> {
        if !self.trace.header().retval {
            bail!("This trace has no results; record with --retval.");
        }
        self.search_calls(&Sought::Error, direction, format!("No {} call has failed.", further(direction)))
    }

    pub(super) fn explain(&mut self) -> anyhow::Result<Explanation> {
        let (trace, row) = (self.trace, self.tree.row()?);
        let Entry::Call { call, close: Some(close), .. } = &row.entry else {
            bail!("The cursor is not on a whole call.")
        };
        Ok(self.console.work("Reading what happened meanwhile", |_| Explanation::of_call(trace, call, close))??)
    }

    pub(super) fn go_to_waker(&mut self) -> anyhow::Result<()> {
        if !self.trace.header().wakeups {
            bail!("This trace has no wake-ups; record with --wakers.");
        }
        let waits = self.explain()?.waits;
        let (wait, waker) = waits
            .iter()
            .find_map(|wait| Some((wait, wait.waker.as_ref()?)))
            .context(if waits.is_empty() { "This call never left its CPU." } else { "Nothing woke this call." })?;
        let who = if waker.irq { "An interrupt".into() } else { waker.who.to_string() };
        let (task, time) = (TaskId(waker.who.task), Nanos(waker.time_ns));
        let position = self.tree.outline.browser.locate_time(task, time)?;
        let row = position.map(|position| self.tree.outline.browser.row(position)).transpose()?;
        if !row.is_some_and(|row| row.spot.start <= time && row.end().is_none_or(|end| end >= time)) {
            bail!("{who} woke it, in a call that is not recorded; y shows its stack.");
        }
        self.message = Some(format!("{who} ended a wait of {} here; Esc goes back.", short_time(wait.dur_ns)));
        self.tree.jump(position)
    }
}
