//! A kernel's BTF, and a module's on top of it. It is read in place, since only a few of its types are ever wanted.

mod prototype;

use serde::{Deserialize, Serialize};

pub use self::prototype::{Prototype, Prototypes, Type};

const MAGIC_AND_VERSION: &[u8] = &[0x9f, 0xeb, 1];
/// Types may refer to each other in a circle.
const DEEPEST: usize = 16;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
/// A typedef, `volatile`, `const`, `restrict` and a type tag.
const WRAPPERS: [u32; 5] = [8, 9, 10, 11, 18];
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const DECLARATION_TAG: u32 = 17;
const ENUM64: u32 = 19;

/// The types of a kernel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Btf {
    #[serde(with = "serde_bytes")]
    types: Vec<u8>,
    #[serde(with = "serde_bytes")]
    strings: Vec<u8>,
    /// Where each type starts, as four bytes. The first has the id 1.
    #[serde(with = "serde_bytes")]
    starts: Vec<u8>,
}

fn word(bytes: &[u8], index: usize) -> u32 {
    bytes.as_chunks().0.get(index).map_or(0, |&word| u32::from_le_bytes(word))
}

/// One type's bytes.
#[derive(Clone, Copy)]
struct Entry<'a>(&'a [u8]);

impl<'a> Entry<'a> {
    const HEAD: usize = 12;

    /// `None` if it is cut short.
    fn at(bytes: &'a [u8]) -> Option<Self> {
        let head = Self(bytes.get(..Self::HEAD)?);
        let rest = match head.kind() {
            INT | VARIABLE | DECLARATION_TAG => 4,
            ARRAY => 12,
            _ => head.item_len() * (word(bytes, 1) & 0xffff) as usize,
        };
        bytes.get(..Self::HEAD + rest).map(Self)
    }

    fn kind(self) -> u32 {
        word(self.0, 1) >> 24 & 0x1f
    }

    /// Its size, or the type that it refers to.
    fn operand(self) -> u32 {
        word(self.0, 2)
    }

    fn item_len(self) -> usize {
        match self.kind() {
            STRUCT | UNION | SECTION | ENUM64 => 12,
            ENUM | PROTOTYPE => 8,
            _ => 0,
        }
    }

    /// Its members, values or parameters. Each starts with its name.
    fn items(self) -> impl Iterator<Item = &'a [u8]> {
        self.0[Self::HEAD..].chunks_exact(self.item_len().max(8))
    }
}

impl Btf {
    pub(crate) fn parse(section: &[u8]) -> Option<Self> {
        Self::default().with(section)
    }

    /// These types, and after them those of a module's section, whose ids and strings go on from theirs.
    pub fn with(&self, section: &[u8]) -> Option<Self> {
        let body = section.get(word(section, 1) as usize..).filter(|_| section.starts_with(MAGIC_AND_VERSION))?;
        let part = |index| body.get(word(section, index) as usize..)?.get(..word(section, index + 1) as usize);
        let (types, strings) = ([&self.types, part(2)?].concat(), [&self.strings, part(4)?].concat());
        let (mut starts, mut start) = (self.starts.clone(), self.types.len());
        while start < types.len() {
            starts.extend(u32::try_from(start).ok()?.to_le_bytes());
            start += Entry::at(&types[start..])?.0.len();
        }
        Some(Self { types, strings, starts })
    }

    fn count(&self) -> u32 {
        (self.starts.len() / 4) as u32
    }

    fn entry(&self, id: u32) -> Option<Entry<'_>> {
        let index = id.checked_sub(1).filter(|&index| index < self.count())?;
        Entry::at(self.types.get(word(&self.starts, index as usize) as usize..)?)
    }

    /// What typedefs and qualifiers stand for; `None` for void.
    fn bare(&self, id: u32) -> Option<Entry<'_>> {
        let chain = std::iter::successors(self.entry(id), |entry| self.entry(entry.operand()));
        chain.take(DEEPEST).find(|entry| !WRAPPERS.contains(&entry.kind()))
    }

    /// The name of a type or of one of its items.
    fn name(&self, bytes: &[u8]) -> &[u8] {
        let rest = self.strings.get(word(bytes, 0) as usize..).unwrap_or_default();
        let rest = &rest[..rest.len().min(512)];
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    fn of_kind(&self, kind: u32) -> impl Iterator<Item = Entry<'_>> {
        (1..=self.count()).filter_map(|id| self.entry(id)).filter(move |entry| entry.kind() == kind)
    }

    fn structure(&self, name: &str) -> Option<Entry<'_>> {
        self.of_kind(STRUCT).find(|entry| self.name(entry.0) == name.as_bytes())
    }

    /// A member's offset and type, looking inside anonymous members too. `budget` bounds the search.
    fn member(&self, within: Entry<'_>, name: &str, budget: &mut u32) -> Option<(u64, u32)> {
        *budget = budget.checked_sub(1).filter(|_| matches!(within.kind(), STRUCT | UNION))?;
        within.items().find_map(|member| {
            let (found, bytes) = (self.name(member), u64::from(word(member, 2) & 0xff_ffff) / 8);
            let (offset, id) = match found {
                [] => self.member(self.bare(word(member, 1))?, name, budget)?,
                _ => (found == name.as_bytes()).then(|| (0, word(member, 1)))?,
            };
            Some((bytes + offset, id))
        })
    }

    /// The offset of `path`, such as `se.on_rq`, in `structure`.
    pub(crate) fn offset(&self, structure: &str, path: &str) -> Option<u64> {
        let step = |(offset, within): (u64, Option<Entry<'_>>), name| {
            let (further, id) = self.member(within?, name, &mut 256)?;
            Some((offset + further, self.bare(id)))
        };
        path.split('.').try_fold((0, self.structure(structure)), step).map(|(offset, _)| offset)
    }

    pub(crate) fn size(&self, structure: &str) -> Option<u64> {
        self.structure(structure).map(|entry| entry.operand().into())
    }

    /// The value of an enumerator.
    pub(crate) fn constant(&self, name: &str) -> Option<u64> {
        let mut values = self.of_kind(ENUM).flat_map(Entry::items);
        values.find(|value| self.name(value) == name.as_bytes()).map(|value| word(value, 1).into())
    }
}
