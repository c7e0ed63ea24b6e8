//! Finds whole chunks that are missing, repeated or moved. Each chunk is valid by itself, so only its number shows that.

use super::file::{ChunkFile, Extent};
use super::index::Span;
use super::{FIRST_CHUNK_OFFSET, chunk};
use crate::Error;

/// What has come since the last chunk with contents.
#[derive(Clone, Copy, PartialEq)]
enum Prelude {
    Nothing,
    /// The number of a chunk that has not been seen yet.
    NewNumber,
    /// The number of a chunk whose turn has passed.
    OldNumber,
    /// Damage, which may have taken the number and any count of chunks.
    Damage,
}

struct Sequence<'a> {
    file: &'a ChunkFile,
    /// The number that the next chunk with contents should have.
    next: u64,
    /// Release 0.1.0 wrote no numbers.
    is_numbered: bool,
    prelude: Prelude,
}

/// Iterates over the chunks of `file` that are in their place, from its start or from the checkpoint that ends a span. An extent
/// without a head stands for those that are lost.
pub fn extents<'a>(file: &'a ChunkFile, after: Option<&Span>) -> impl Iterator<Item = Result<Extent, Error>> + use<'a> {
    let mut sequence = match after {
        Some(span) => Sequence { file, next: span.chunk_number, is_numbered: true, prelude: Prelude::NewNumber },
        None => Sequence { file, next: 0, is_numbered: false, prelude: Prelude::Nothing },
    };
    file.extents(after.map_or(FIRST_CHUNK_OFFSET, |span| span.offset))
        .filter_map(move |extent| extent.and_then(|extent| sequence.admit(extent)).transpose())
}

impl Sequence<'_> {
    fn admit(&mut self, mut extent: Extent) -> Result<Option<Extent>, Error> {
        let Some(head) = &extent.head else {
            self.prelude = Prelude::Damage;
            return Ok(Some(extent));
        };
        if head.kind == chunk::NUMBER {
            let number = self.file.body(extent.offset, head)?.and_then(|body| body.try_into().ok());
            extent.head = None;
            return Ok(self.reveals_loss(extent.offset, number.map(u64::from_le_bytes)).then_some(extent));
        }
        if self.prelude == Prelude::Damage {
            // The chunk has lost its number, so it may be a repeat. That does harm only with records.
            return Ok((!self.is_numbered || !chunk::has_records(head.kind)).then_some(extent));
        }
        let prelude = std::mem::replace(&mut self.prelude, Prelude::Nothing);
        if prelude == Prelude::OldNumber || (prelude == Prelude::Nothing && self.is_numbered) {
            // If this is the only copy, then the next number reveals its loss.
            self.file.note_damage(extent.offset, "is repeated or out of order");
            return Ok(None);
        }
        self.next = self.next.saturating_add(1);
        Ok(Some(extent))
    }

    /// Takes in the number at `offset`, and says whether chunks are lost that no damage has accounted for.
    fn reveals_loss(&mut self, offset: u64, number: Option<u64>) -> bool {
        let Some(number) = number else {
            self.prelude = Prelude::NewNumber;
            return false;
        };
        let is_loss = number > self.next && self.prelude != Prelude::Damage;
        if is_loss {
            self.file.note_damage(offset, "shows that an earlier one is missing");
        }
        self.is_numbered = true;
        self.prelude = if number < self.next { Prelude::OldNumber } else { Prelude::NewNumber };
        self.next = self.next.max(number);
        is_loss
    }
}
