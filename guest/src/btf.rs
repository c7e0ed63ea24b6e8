//! Structure layouts, from a kernel's BTF.

use btfparse::{ErrorKind, Offset, Readable, TypeInformation};

pub struct Btf(TypeInformation);

struct Section<'a>(&'a [u8]);

impl Readable for Section<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "past the end of .BTF"))?);
        Ok(())
    }
}

impl Btf {
    pub fn parse(section: &[u8]) -> Option<Self> {
        TypeInformation::new(&Section(section)).ok().map(Self)
    }

    /// The offset of `field` in `structure`, looking inside anonymous members too.
    pub fn offset(&self, structure: &str, field: &str) -> Option<u64> {
        // A variable, a function or a forward declaration can have the structure's name.
        let mut named = self.0.get().iter().filter(|(_, kind)| {
            matches!(kind, btfparse::TypeVariant::Struct(found) if found.name().as_deref() == Some(structure))
        });
        named.find_map(|(&id, _)| match self.0.offset_of(id, field).ok()?.1 {
            Offset::ByteOffset(offset) => Some(offset.into()),
            Offset::BitOffsetAndSize(..) => None,
        })
    }
}
