//! What all threads that write one trace have to agree on: the numbers of its symbols, schemas and call sites, and the names of tasks.

use rustc_hash::FxHashMap;

use crate::trace::Chunk;
use crate::trace::chunk::{MAX_CALL_SITES_PER_CHUNK, MAX_SCHEMAS_PER_CHUNK, MAX_SYMBOLS_PER_CHUNK};
use crate::trace::codec::{CallSite, MAX_CALL_SITES};
use crate::value::Schema;
use crate::{Identity, Symbol, TaskId};

/// Things that are numbered in the order of their definitions.
pub struct Numbered<T> {
    /// The last ones, which have not been sent to the store yet.
    pending: Vec<T>,
    count: usize,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { pending: Vec::new(), count: 0 }
    }
}

impl<T> Numbered<T> {
    pub fn add(&mut self, item: T) -> u32 {
        self.pending.push(item);
        self.count += 1;
        self.count as u32 - 1
    }

    /// Takes the pending ones as chunks, each of which `make` is given the first number for.
    fn take_chunks(&mut self, per_chunk: usize, make: fn(usize, Vec<T>) -> Chunk) -> impl Iterator<Item = Chunk> {
        let firsts = (self.count - self.pending.len()..self.count).step_by(per_chunk);
        let mut pending = std::mem::take(&mut self.pending).into_iter();
        firsts.map(move |first| make(first, pending.by_ref().take(per_chunk).collect()))
    }
}

#[derive(Default)]
pub struct Catalog {
    pub symbols: Numbered<Symbol>,
    pub schemas: Numbered<Schema>,
    sites: Numbered<CallSite>,
    site_numbers: FxHashMap<CallSite, u32>,
    /// The name of each live task.
    pub names: FxHashMap<TaskId, Identity>,
}

impl Catalog {
    /// Returns `None` if the site is new, and there are no numbers left.
    pub fn number_site(&mut self, site: CallSite) -> Option<u32> {
        if self.sites.count >= MAX_CALL_SITES {
            return self.site_numbers.get(&site).copied();
        }
        Some(*self.site_numbers.entry(site).or_insert_with(|| self.sites.add(site)))
    }

    /// Returns the chunks that define what has been added since the last call.
    pub fn take_chunks(&mut self) -> Vec<Chunk> {
        (self.schemas.take_chunks(MAX_SCHEMAS_PER_CHUNK, Chunk::schemas))
            .chain(self.symbols.take_chunks(MAX_SYMBOLS_PER_CHUNK, Chunk::symbols))
            .chain(self.sites.take_chunks(MAX_CALL_SITES_PER_CHUNK, Chunk::call_sites))
            .collect()
    }
}
