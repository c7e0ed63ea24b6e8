//! Encodes types as a `.BTF` section.

use std::collections::HashMap;

use super::{MAGIC, VERSION};
use crate::ByteOrder;

const HEADER_LEN: u32 = 24;
/// With this in its kind, a structure has the widths of its bit fields, and a declaration is that of a union.
pub const KIND_FLAG: u32 = 0x80;

pub struct BtfWriter {
    byte_order: ByteOrder,
    /// The fields of each type. The first has the id 1.
    types: Vec<Vec<u32>>,
    strings: Vec<u8>,
    string_offsets: HashMap<Box<[u8]>, u32>,
}

impl BtfWriter {
    pub fn empty(byte_order: ByteOrder) -> Self {
        Self { byte_order, types: Vec::new(), strings: vec![0], string_offsets: HashMap::from([(Box::default(), 0)]) }
    }

    /// The id of the latest type.
    pub fn count(&self) -> u32 {
        self.types.len() as u32
    }

    pub fn string(&mut self, text: impl AsRef<[u8]>) -> u32 {
        let text = text.as_ref();
        if let Some(&offset) = self.string_offsets.get(text) {
            return offset;
        }
        let offset = self.strings.len() as u32;
        self.strings.extend(text.iter().chain(&[0]));
        self.string_offsets.insert(text.into(), offset);
        offset
    }

    /// Adds a type, and returns its id. `body` holds the fields that follow the type's header.
    pub fn add(
        &mut self,
        name: impl AsRef<[u8]>,
        kind: u32,
        size_or_type: u32,
        item_count: usize,
        body: &[u32],
    ) -> u32 {
        let name = self.string(name);
        self.types.push(vec![name, kind << 24, size_or_type]);
        self.set_body(self.count(), item_count, body);
        self.count()
    }

    /// Gives a type that was added without a body its items.
    pub fn set_body(&mut self, id: u32, item_count: usize, body: &[u32]) {
        let fields = &mut self.types[id as usize - 1];
        fields[1] |= item_count as u32;
        fields.extend(body);
    }

    pub fn finish(self) -> Vec<u8> {
        let mut section = vec![0, 0, VERSION, 0];
        self.byte_order.write(MAGIC, &mut section[..2]);
        let types = self.types.concat();
        let types_len = size_of_val(types.as_slice()) as u32;
        for field in [HEADER_LEN, 0, types_len, types_len, self.strings.len() as u32].into_iter().chain(types) {
            let mut bytes = [0; size_of::<u32>()];
            self.byte_order.write(field.into(), &mut bytes);
            section.extend(bytes);
        }
        section.extend(self.strings);
        section
    }
}
