use super::entry::kind;
use super::*;
use crate::arch::Architecture;
use crate::testing::types::{self, BtfWriter, scalar};

const BYTE_ORDERS: [ByteOrder; 2] = [ByteOrder::Little, ByteOrder::Big];
const HEADER_SIZE: usize = 24;

/// Describes `struct outer { int first; struct { int hidden; }; inner_t named; }` and `enum colour`.
fn sample(byte_order: ByteOrder) -> Vec<u8> {
    let mut writer = BtfWriter::new(byte_order);
    let anonymous = writer.structure("", 8, &[scalar("hidden", 4)]);
    let inner = writer.structure("inner", 16, &[scalar("deep", 12)]);
    let alias = writer.add("inner_t", kind::TYPEDEF, inner, 0, &[]);
    let members = [
        scalar("first", 0),
        types::Member { name: "", type_id: anonymous, offset: 8 },
        types::Member { name: "named", type_id: alias, offset: 0x100 },
    ];
    writer.structure("outer", 0x110, &members);
    writer.enumeration("colour", &["RED", "GREEN", "BLUE"]);
    writer.finish()
}

#[test]
fn offsets_sizes_and_constants_are_read_in_both_byte_orders() {
    for byte_order in BYTE_ORDERS {
        let btf = Btf::parse(&sample(byte_order), byte_order).unwrap();
        assert_eq!(btf.offset("outer", "first"), Ok(0));
        assert_eq!(btf.offset("outer", "hidden"), Ok(12));
        assert_eq!(btf.offset("outer", "named.deep"), Ok(0x10c));
        assert_eq!(btf.size("outer"), Ok(0x110));
    }
}

#[test]
fn what_is_not_found_is_named() {
    let btf = Btf::parse(&sample(ByteOrder::Little), ByteOrder::Little).unwrap();
    let not_found = |item: &str| Err(TypeError::NotFound(item.into()));
    assert_eq!(btf.offset("outer", "first.deep"), not_found("member first.deep in struct outer"));
    assert_eq!(btf.size("absent"), not_found("struct absent"));
}

#[test]
fn the_other_byte_order_is_refused() {
    assert!(Btf::parse(&sample(ByteOrder::Big), ByteOrder::Little).is_err());
    assert!(Btf::parse(&sample(ByteOrder::Little), ByteOrder::Big).is_err());
}

#[test]
fn a_section_that_is_cut_short_or_overwritten_is_refused() {
    for byte_order in BYTE_ORDERS {
        let section = sample(byte_order);
        for len in 0..section.len() {
            assert!(Btf::parse(&section[..len], byte_order).is_err(), "cut at {len}");
        }
        for filler in [0, 0xff] {
            let mut overwritten = section.clone();
            overwritten[HEADER_SIZE..].fill(filler);
            assert!(Btf::parse(&overwritten, byte_order).is_err(), "filled with {filler}");
        }
    }
}

#[test]
fn arguments_past_the_registers_are_on_the_stack_or_unreadable() {
    const PARAMETER_COUNT: usize = 20;
    let mut writer = BtfWriter::new(ByteOrder::Little);
    let parameters = [writer.string("value"), BtfWriter::INT].repeat(PARAMETER_COUNT);
    let prototype = writer.add("", kind::PROTOTYPE, BtfWriter::INT, PARAMETER_COUNT, &parameters);
    writer.add("sum", kind::FUNCTION, prototype, 0, &[]);
    let btf = Btf::parse(&writer.finish(), ByteOrder::Little).unwrap();

    for (architecture, readable) in
        [(Architecture::X86_64, 6 + MAX_STACK_WORDS), (Architecture::Arm64, 8 + MAX_STACK_WORDS)]
    {
        let prototype = TypeIndex::new(btf.clone(), None, architecture.get()).of("sum").unwrap();
        assert_eq!((prototype.parameters.len(), prototype.result), (PARAMETER_COUNT, Type::Signed(4)));
        for (index, parameter) in prototype.parameters.into_iter().enumerate() {
            let expected =
                if index < readable { (Type::Signed(4), index..index + 1) } else { (Type::Unreadable, 0..0) };
            assert_eq!((parameter.kind, parameter.words), expected);
        }
    }
}
