//! The encoding of one BTF type.

use crate::ByteOrder;

/// The kinds of type, as `BTF_KIND_*` numbers them.
pub mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FORWARD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

// A type starts with three 32-bit fields. An item starts with its name too, and has one or two more fields.
const NAME: usize = 0;
const INFO: usize = 4;
const SIZE_OR_TYPE: usize = 8;
const HEADER_LEN: usize = 12;
const ITEM_TYPE_OR_VALUE: usize = 4;
const MEMBER_BIT_OFFSET: usize = 8;
const ENUM64_HIGH_VALUE: usize = 8;
const ARRAY_LEN: usize = HEADER_LEN + 8;

// The bits of an integer's encoding, which follows its header.
pub const INT_SIGNED: u32 = 1 << 24;
pub const INT_BOOL: u32 = 4 << 24;

#[derive(Clone, Copy)]
struct Fields<'a> {
    bytes: &'a [u8],
    byte_order: ByteOrder,
}

impl Fields<'_> {
    #[inline]
    fn get(self, offset: usize) -> u32 {
        self.byte_order.read_u32(self.bytes, offset).unwrap_or(0)
    }
}

/// One type.
#[derive(Clone, Copy)]
pub struct Entry<'a>(Fields<'a>);

/// A member of a structure, a value of an enumeration, or a parameter of a prototype.
#[derive(Clone, Copy)]
pub struct Item<'a>(Fields<'a>);

impl<'a> Entry<'a> {
    /// Reads the type that `bytes` start with. Returns `None` if it is cut short.
    pub fn parse(bytes: &'a [u8], byte_order: ByteOrder) -> Option<Self> {
        let header = Self(Fields { bytes: bytes.get(..HEADER_LEN)?, byte_order });
        let item_count = (header.0.get(INFO) & 0xffff) as usize;
        let body_len = match header.kind() {
            kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 4,
            kind::ARRAY => 12,
            _ => item_count * header.item_len().unwrap_or(0),
        };
        Some(Self(Fields { bytes: bytes.get(..HEADER_LEN + body_len)?, byte_order }))
    }

    pub fn encoded_len(self) -> usize {
        self.0.bytes.len()
    }

    pub fn kind(self) -> u32 {
        self.0.get(INFO) >> 24 & 0x1f
    }

    /// For a forward declaration, whether it is that of a union.
    pub fn kind_flag(self) -> bool {
        self.0.get(INFO) >> 31 != 0
    }

    /// Whether the type is a typedef or a qualifier, which has the layout of the type that it refers to.
    pub fn is_alias(self) -> bool {
        matches!(self.kind(), kind::TYPEDEF | kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG)
    }

    pub fn name_offset(self) -> u32 {
        self.0.get(NAME)
    }

    /// The size of an integer, a structure or an enumeration.
    pub fn size(self) -> u32 {
        self.0.get(SIZE_OR_TYPE)
    }

    /// The id of what an alias stands for, of a function's prototype, or of a prototype's result.
    pub fn referred_type(self) -> u32 {
        self.0.get(SIZE_OR_TYPE)
    }

    pub fn int_encoding(self) -> u32 {
        self.0.get(HEADER_LEN)
    }

    /// The id of the type of an array's elements.
    pub fn element_type(self) -> u32 {
        self.0.get(HEADER_LEN)
    }

    pub fn element_count(self) -> u32 {
        self.0.get(ARRAY_LEN)
    }

    fn item_len(self) -> Option<usize> {
        match self.kind() {
            kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => Some(12),
            kind::ENUM | kind::PROTOTYPE => Some(8),
            _ => None,
        }
    }

    pub fn items(self) -> impl Iterator<Item = Item<'a>> {
        let Fields { bytes, byte_order } = self.0;
        let items = self.item_len().into_iter().flat_map(|len| bytes[HEADER_LEN..].chunks_exact(len));
        items.map(move |bytes| Item(Fields { bytes, byte_order }))
    }
}

impl Item<'_> {
    pub fn name_offset(self) -> u32 {
        self.0.get(NAME)
    }

    /// The id of the type of a member or a parameter.
    pub fn type_id(self) -> u32 {
        self.0.get(ITEM_TYPE_OR_VALUE)
    }

    /// The id of the variable that an item of a section places.
    pub fn variable_id(self) -> u32 {
        self.0.get(NAME)
    }

    /// A member's offset in bytes.
    pub fn member_offset(self) -> u64 {
        self.member_bit_offset() / 8
    }

    /// A member's offset in bits. The field's top byte, which may hold the width of a bit field, is dropped.
    pub fn member_bit_offset(self) -> u64 {
        u64::from(self.0.get(MEMBER_BIT_OFFSET) & 0xff_ffff)
    }

    /// The width of a member that is a bit field, as far as its offset says.
    pub fn bit_width(self) -> Option<u8> {
        Some((self.0.get(MEMBER_BIT_OFFSET) >> 24) as u8).filter(|&width| width != 0)
    }

    /// The value of an enumerator of up to 32 bits.
    pub fn enum_value(self) -> u32 {
        self.0.get(ITEM_TYPE_OR_VALUE)
    }

    pub fn enum64_value(self) -> i64 {
        i64::from(self.0.get(ENUM64_HIGH_VALUE)) << 32 | i64::from(self.enum_value())
    }
}
