//! A kernel's BTF, and a module's on top of it. It is read in place, since only a few of its types are ever wanted.

mod dwarf;
pub(crate) mod entry;
mod index;
mod prototype;
#[cfg(test)]
mod tests;
pub(crate) mod writer;

use memchr::memmem;
use serde::{Deserialize, Serialize};

use self::entry::{Entry, kind};
pub use self::index::{Member, Namespace, Shape, TypeId, TypeIndex};
pub use self::prototype::{MAX_STACK_WORDS, Parameter, Prototype, Type};
use crate::capabilities::enable;
use crate::image::Vmlinux;
use crate::symbols::SymbolTable;
use crate::{ByteOrder, Missing, TypeError, Types, linux};

const MAGIC: u64 = 0xeb9f;
const VERSION: u8 = 1;
// The offsets of the header's fields. Each of the two parts has an offset from the end of the header, and a length.
const HEADER_VERSION: usize = 2;
const HEADER_LEN: usize = 4;
const HEADER_TYPES: usize = 8;
const HEADER_STRINGS: usize = 16;

/// Corrupt types may refer to each other in a circle, so searches through them are bounded.
const MAX_ALIAS_DEPTH: usize = 16;
const MAX_STRUCTS_PER_SEARCH: u32 = 256;
const MAX_NAME_LEN: usize = 512;
/// In an image with no sections, BTF smaller than this belongs to a BPF program that is built into the kernel.
const MIN_KERNEL_TYPES_LEN: u32 = 256 << 10;

/// The types of a kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Btf {
    byte_order: ByteOrder,
    #[serde(with = "serde_bytes")]
    types: Vec<u8>,
    #[serde(with = "serde_bytes")]
    strings: Vec<u8>,
    /// The offset of each type in `types`, as a 32-bit number. The first type has the id 1. Bytes are much faster to
    /// serialise than numbers are.
    #[serde(with = "serde_bytes")]
    type_offsets: Vec<u8>,
}

/// Where a member is in its structure.
struct Placement {
    offset: u64,
    type_id: u32,
}

impl Btf {
    /// Reads the kernel's BTF, or says whether it is absent or damaged.
    pub(crate) fn read(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Result<Self, Missing> {
        let byte_order = vmlinux.arch().data_model().byte_order;
        let section = match vmlinux.elf {
            Some(_) => vmlinux.section(".BTF").map(|section| section.bytes),
            None => vmlinux.segments.iter().find_map(|segment| search_for_section(segment.bytes, byte_order)),
        };
        Self::from_section(section, symbols, byte_order)
    }

    /// Parses the section that was found in a kernel with these symbols, if one was found.
    pub(crate) fn from_section(
        section: Option<&[u8]>,
        symbols: &SymbolTable,
        byte_order: ByteOrder,
    ) -> Result<Self, Missing> {
        let damaged = |fault: &str| {
            let fix = "fetch the kernel again, or rebuild it with CONFIG_DEBUG_INFO_BTF=y and a current pahole";
            Missing::new(format!("the kernel's BTF is damaged: {fault}"), fix)
        };
        match section {
            Some(section) => Self::parse(section, byte_order).map_err(damaged),
            None if symbols.address(linux::BTF_INIT).is_some() => {
                Err(damaged("the kernel was built with it, but it cannot be found in the image"))
            }
            None => Err(Missing::new("the kernel has no BTF", enable("CONFIG_DEBUG_INFO_BTF=y, or with DWARF"))),
        }
    }

    /// Parses a `.BTF` section, or says what is wrong with it.
    pub(crate) fn parse(section: &[u8], byte_order: ByteOrder) -> Result<Self, &'static str> {
        Self { byte_order, types: Vec::new(), strings: Vec::new(), type_offsets: Vec::new() }.extended_by(section)
    }

    /// Returns these types followed by those of a module's section, whose ids and strings go on from theirs.
    pub(crate) fn extended_by(&self, section: &[u8]) -> Result<Self, &'static str> {
        let byte_order = self.byte_order;
        if !has_magic(section, byte_order) {
            return Err("its header has the wrong magic number or version");
        }
        let field = |offset| byte_order.read_u32(section, offset).map(|value| value as usize);
        let part =
            |offset| section.get(field(HEADER_LEN)? + field(offset)?..)?.get(..field(offset + size_of::<u32>())?);
        let types = [&self.types, part(HEADER_TYPES).ok_or("its types run past its end")?].concat();
        let strings = [&self.strings, part(HEADER_STRINGS).ok_or("its strings run past its end")?].concat();

        let mut type_offsets = self.type_offsets.clone();
        let mut offset = self.types.len();
        while offset < types.len() {
            let entry = Entry::parse(&types[offset..], byte_order).ok_or("a type is cut short")?;
            if entry.kind() == 0 {
                return Err("a type has no kind");
            }
            if entry.name_offset() as usize >= strings.len() {
                return Err("the name of a type is outside its strings");
            }
            let mut encoded = [0; size_of::<u32>()];
            byte_order.write(u32::try_from(offset).map_err(|_| "it is too large")?.into(), &mut encoded);
            type_offsets.extend(encoded);
            offset += entry.encoded_len();
        }
        Ok(Self { byte_order, types, strings, type_offsets })
    }

    pub(crate) fn type_count(&self) -> u32 {
        (self.type_offsets.len() / size_of::<u32>()) as u32
    }

    /// The type with this id. The id 0 is `void`, and gives `None`.
    fn entry(&self, id: u32) -> Option<Entry<'_>> {
        let index = id.checked_sub(1)? as usize;
        let offset = self.byte_order.read_u32(&self.type_offsets, index * size_of::<u32>())?;
        Entry::parse(self.types.get(offset as usize..)?, self.byte_order)
    }

    /// Like [`Self::entry`], but looks through typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<Entry<'_>> {
        let chain = std::iter::successors(self.entry(id), |entry| self.entry(entry.referred_type()));
        chain.take(MAX_ALIAS_DEPTH).find(|entry| !entry.is_alias())
    }

    /// The string at `offset`. It is empty if it does not end where it should.
    fn string(&self, offset: u32) -> &[u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        let rest = &rest[..rest.len().min(MAX_NAME_LEN)];
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    fn entries_of_kind(&self, kind: u32) -> impl Iterator<Item = Entry<'_>> {
        (1..=self.type_count()).filter_map(|id| self.entry(id)).filter(move |entry| entry.kind() == kind)
    }

    fn structure(&self, name: &str) -> Result<Entry<'_>, TypeError> {
        let mut all = self.entries_of_kind(kind::STRUCT).chain(self.entries_of_kind(kind::UNION));
        let found = all.find(|entry| self.string(entry.name_offset()) == name.as_bytes());
        found.ok_or_else(|| TypeError::NotFound(format!("struct {name}")))
    }

    /// Finds a member, looking inside anonymous members too. `budget` is how many more structures may be searched.
    fn member(&self, structure: Entry<'_>, name: &str, budget: &mut u32) -> Option<Placement> {
        if !matches!(structure.kind(), kind::STRUCT | kind::UNION) {
            return None;
        }
        *budget = budget.checked_sub(1)?;
        structure.items().find_map(|item| {
            let item_name = self.string(item.name_offset());
            if item_name.is_empty() {
                let inner = self.member(self.resolve(item.type_id())?, name, budget)?;
                Some(Placement { offset: item.member_offset() + inner.offset, ..inner })
            } else {
                (item_name == name.as_bytes())
                    .then(|| Placement { offset: item.member_offset(), type_id: item.type_id() })
            }
        })
    }
}

impl Types for Btf {
    fn offset(&self, structure: &str, path: &str) -> Result<u64, TypeError> {
        let mut offset = 0;
        let mut within = Some(self.structure(structure)?);
        for name in path.split('.') {
            let mut budget = MAX_STRUCTS_PER_SEARCH;
            let member = within.and_then(|within| self.member(within, name, &mut budget));
            let member = member.ok_or_else(|| TypeError::NotFound(format!("member {path} in struct {structure}")))?;
            offset += member.offset;
            within = self.resolve(member.type_id);
        }
        Ok(offset)
    }

    fn size(&self, structure: &str) -> Result<u64, TypeError> {
        Ok(self.structure(structure)?.size().into())
    }
}

fn has_magic(section: &[u8], byte_order: ByteOrder) -> bool {
    byte_order.read(section, 0, size_of::<u16>()) == Some(MAGIC) && section.get(HEADER_VERSION) == Some(&VERSION)
}

/// Finds the kernel's BTF in an image that has no sections, by a header whose strings directly follow its types.
fn search_for_section(image: &[u8], byte_order: ByteOrder) -> Option<&[u8]> {
    let mut magic = [0; size_of::<u16>()];
    byte_order.write(MAGIC, &mut magic);
    memmem::find_iter(image, &magic).map(|offset| &image[offset..]).find(|section| {
        let field = |offset| byte_order.read_u32(section, offset);
        let types_len = field(HEADER_TYPES + size_of::<u32>());
        has_magic(section, byte_order)
            && field(HEADER_TYPES) == Some(0)
            && field(HEADER_STRINGS) == types_len
            && types_len.is_some_and(|len| len >= MIN_KERNEL_TYPES_LEN)
    })
}
