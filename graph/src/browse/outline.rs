//! A task's rows as a tree whose calls can be folded.

use rustc_hash::FxHashMap;

use super::{Browser, Direction, Position, Row, Spot};
use crate::{Error, Trace};

/// How much of what is inside a call is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folding {
    /// Nothing is.
    Folded,
    /// Its direct callees are, and are folded.
    Callees,
    /// Everything is.
    Unfolded,
}

/// A [`Browser`] that skips what is folded.
pub struct Outline<'t> {
    /// The browser, which has every row.
    pub browser: Browser<'t>,
    /// What has been chosen for single calls. It holds for what is inside them too, unless that has a choice of its own.
    choices: FxHashMap<Spot, Folding>,
    /// Whether an outermost call that has no choice is folded.
    folds_by_default: bool,
}

impl<'t> Outline<'t> {
    /// Makes an outline in which nothing is folded.
    pub fn new(trace: &'t Trace) -> Self {
        Self { browser: Browser::new(trace), choices: FxHashMap::default(), folds_by_default: false }
    }

    /// Returns whether the first call on a path outwards is folded.
    fn is_path_folded(&self, path: impl Iterator<Item = Spot>) -> bool {
        match path.enumerate().find_map(|(distance, spot)| Some((distance, *self.choices.get(&spot)?))) {
            Some((_, Folding::Unfolded) | (0, Folding::Callees)) => false,
            Some(_) => true,
            None => self.folds_by_default,
        }
    }

    /// Returns whether what is inside a row is hidden.
    pub fn is_folded(&self, row: &Row) -> bool {
        self.is_path_folded(std::iter::once(row.spot).chain(row.ancestors()))
    }

    /// Returns the folded calls around a row, innermost first.
    fn folded_ancestors(&self, row: &Row) -> Vec<Spot> {
        let ancestors = Vec::from_iter(row.ancestors());
        let is_folded = |&index: &usize| self.is_path_folded(ancestors[index..].iter().copied());
        (0..ancestors.len()).filter(is_folded).map(|index| ancestors[index]).collect()
    }

    /// Folds or unfolds a call, and forgets the choices inside it.
    pub fn choose(&mut self, row: &Row, folding: Folding) {
        let Spot { task, start, depth } = row.spot;
        let is_inside = |spot: &Spot| {
            spot.task == task
                && spot.depth > depth
                && spot.start >= start
                && row.end().is_none_or(|end| spot.start <= end)
        };
        self.choices.retain(|spot, _| !is_inside(spot));
        self.choices.insert(row.spot, folding);
    }

    /// Folds a call that is not folded. One that is goes back to how it was, or else shows its direct callees.
    pub fn toggle(&mut self, row: &Row) {
        if !self.is_folded(row) {
            self.choices.insert(row.spot, Folding::Folded);
            return;
        }
        self.choices.remove(&row.spot);
        if self.is_folded(row) {
            self.choices.insert(row.spot, Folding::Callees);
        }
    }

    /// Folds or unfolds every call of every task.
    pub fn fold_all(&mut self, folds: bool) {
        self.choices.clear();
        self.folds_by_default = folds;
    }

    /// Unfolds as little as it takes to show a row.
    pub fn reveal(&mut self, position: Position) -> Result<(), Error> {
        let row = self.browser.row(position)?;
        while let Some(outermost) = self.folded_ancestors(&row).pop() {
            self.choices.insert(outermost, Folding::Callees);
        }
        Ok(())
    }

    /// Returns the position of a row if that is shown, and otherwise that of the folded call which stands for it.
    pub fn shown(&mut self, mut position: Position) -> Result<Position, Error> {
        let row = self.browser.row(position)?;
        let Some(outermost) = self.folded_ancestors(&row).pop() else { return Ok(position) };
        for _ in outermost.depth..row.spot.depth {
            position = self.browser.parent(position)?.unwrap_or(position);
        }
        Ok(position)
    }

    /// Returns whether a row has any inside it.
    pub fn has_children(&mut self, position: Position) -> Result<bool, Error> {
        let depth = self.browser.row(position)?.spot.depth;
        let next = self.browser.step(position, Direction::Forward)?;
        Ok(next.map(|next| self.browser.row(next)).transpose()?.is_some_and(|next| next.spot.depth > depth))
    }

    /// Returns the position of the first row after this one that is not inside it.
    pub fn skip(&mut self, from: Position) -> Result<Option<Position>, Error> {
        let row = self.browser.row(from)?;
        let mut position = from;
        // The index leads past a call that reaches beyond its page.
        let rest_of_page = &self.browser.page(from)?.rows[from.index % super::PAGE_ROWS + 1..];
        match (rest_of_page.iter().position(|later| later.spot.depth <= row.spot.depth), row.end()) {
            (Some(inside), _) => position.index += inside,
            (None, None) => {}
            (None, Some(end)) => match self.browser.locate(Spot { start: end, depth: 0, ..row.spot })? {
                Some(found) if found > from && self.browser.row(found)?.spot.depth <= row.spot.depth => {
                    return Ok(Some(found));
                }
                Some(found) => position = position.max(found),
                None => return Ok(None),
            },
        }
        while let Some(next) = self.browser.step(position, Direction::Forward)? {
            if self.browser.row(next)?.spot.depth <= row.spot.depth {
                return Ok(Some(next));
            }
            position = next;
        }
        Ok(None)
    }

    /// Returns the position of the next row in this direction that is shown.
    pub fn step(&mut self, from: Position, direction: Direction) -> Result<Option<Position>, Error> {
        let row = self.browser.row(from)?;
        match direction {
            Direction::Forward if self.is_folded(&row) => self.skip(from),
            Direction::Forward => self.browser.step(from, direction),
            Direction::Backward => self.browser.step(from, direction)?.map(|found| self.shown(found)).transpose(),
        }
    }

    /// Returns the position of the next row in this direction that has the same parent.
    pub fn sibling(&mut self, from: Position, direction: Direction) -> Result<Option<Position>, Error> {
        let depth = self.browser.row(from)?.spot.depth;
        let mut found = match direction {
            Direction::Forward => self.skip(from)?,
            Direction::Backward => self.browser.step(from, direction)?,
        };
        while let Some(position) = found {
            match self.browser.row(position)?.spot.depth.cmp(&depth) {
                std::cmp::Ordering::Greater => {
                    found = self.browser.parent(position)?.filter(|&parent| parent < position)
                }
                std::cmp::Ordering::Equal => return Ok(found),
                std::cmp::Ordering::Less => break,
            }
        }
        Ok(None)
    }
}
