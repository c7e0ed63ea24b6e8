use std::os::unix::fs::FileExt;

use super::*;
use crate::RamRegion;

const POWERPC: Cpu = Cpu::PowerPc64 { is_big_endian: true };

/// Returns a mebibyte of RAM at `start` that has these bytes at these offsets.
fn ram(start: u64, contents: &[(u64, &[u8])]) -> Ram {
    let file = tempfile::tempfile().unwrap();
    file.set_len(1 << 20).unwrap();
    contents.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
    Ram::new(file, vec![RamRegion { start, len: 1 << 20 }]).unwrap()
}

#[test]
fn conditional_return_counts_only_when_it_is_taken() {
    let [blr, beqlr_cr7, bnelr, bdnzlr] = [0x4e80_0020, 0x4d9e_0020, 0x4c82_0020, 0x4e00_0020].map(u32::to_be_bytes);
    let takes = |instruction: [u8; 4], condition, counter| {
        let mut registers = [0; 38];
        (registers[34], registers[33]) = (condition, counter);
        assert_eq!(POWERPC.decode(0, &instruction).unwrap().is_conditional_return, instruction != blr);
        POWERPC.takes_return(&instruction, &registers[..])
    };
    assert!(takes(blr, 0, 1) && takes(beqlr_cr7, 2, 0) && takes(bnelr, 2, 0) && takes(bdnzlr, 0, 2));
    assert!(!takes(beqlr_cr7, 0x2000_0000, 0) && !takes(bnelr, 0x2000_0000, 0) && !takes(bdnzlr, 0, 1));
}

#[test]
fn branches_are_decoded_with_their_targets() {
    let cases: [(Cpu, &[u8], _); 12] = [
        (POWERPC, b"\x4b\xff\xff\xf1", Some((Flow::Call, Target::Address(0xff0)))),
        (POWERPC, b"\x41\x82\x00\x08", Some((Flow::Conditional, Target::Address(0x1008)))),
        (POWERPC, b"\x4e\x80\x04\x21", Some((Flow::Call, Target::Register(33)))),
        (POWERPC, b"\x7c\x08\x02\xa6", None),
        (Cpu::Arm64, b"\xfc\xff\xff\x97", Some((Flow::Call, Target::Address(0xff0)))),
        (Cpu::Arm64, b"\x40\x00\x00\xb4", Some((Flow::Conditional, Target::Address(0x1008)))),
        (Cpu::Arm64, b"\xff\x0b\x5f\xd6", Some((Flow::Return, Target::Register(30)))),
        (Cpu::Arm64, b"\xbf\x23\x03\xd5", None),
        (Cpu::X86_64, b"\x2e\xe8\xfa\xff\xff\xff", Some((Flow::Call, Target::Address(0x1000)))),
        (Cpu::X86_64, b"\xf3\xc3", Some((Flow::Return, Target::Unknown))),
        (Cpu::X86_64, b"\x41\xff\xe3", Some((Flow::Jump, Target::Unknown))),
        (Cpu::X86_64, b"\xff\xc0", None),
    ];
    for (cpu, bytes, expected) in cases {
        assert_eq!(cpu.decode(0x1000, bytes).map(|branch| (branch.flow, branch.target)), expected, "{bytes:x?}");
    }
}

#[test]
fn signed_return_address_is_the_plain_one() {
    assert_eq!(Cpu::Arm64.without_signature(0x3ac9_8000_0812_3454), 0xffff_8000_0812_3454);
    assert_eq!(Cpu::Arm64.without_signature(0x40_0123), 0x40_0123);
}

#[test]
fn arm64_tables_have_any_size_of_page_and_blocks() {
    // The kernel has 42 bits and pages of 64 KiB, so two levels. A process has 39 bits and pages of 4 KiB, so three.
    let control = 3 << 30 | 22 << 16 | 25;
    let [table, page, block] = [0x4002_0003, 0x4005_0003, 0x8000_0001].map(u64::to_le_bytes);
    let ram = ram(0x4000_0000, &[(0x1_0008, &table), (0x2_0010, &page), (0x3008, &block)]);
    let translate = |address| Mmu::Arm64.translate(&ram, [0x4000_3000, 0x4001_0000, control], address);
    assert_eq!(translate(0xffff_fc00_2002_1234), Some(0x4005_1234));
    assert_eq!(translate(0x4123_4567), Some(0x8123_4567));
    assert_eq!([0xffff_fc00_2003_0000, 0x80_4123_4567, guestgraph_fetch::UNREADABLE].map(translate), [None; 3]);
}

#[test]
fn radix_table_that_points_to_itself_maps_nothing() {
    let entry = (1 << 63 | 0x3000 | 9_u64).to_be_bytes();
    let ram = ram(0, &[(0x1000, &0xc000_0000_0000_2000_u64.to_le_bytes()), (0x2010, &entry), (0x3000, &entry)]);
    let translate = |address| Mmu::Radix(0xc000_0000_0000_1000).translate(&ram, [1, 0, 0], address);
    assert_eq!([0, 0xc000_0000_0000_1234].map(translate), [None, Some(0x1234)]);
}

#[test]
fn book_e_tables_have_either_size_of_entry() {
    let (table, narrow, wide) = (0xc000_8000_u32.to_be_bytes(), 0x5002_u32.to_be_bytes(), 0x500_0001_u64.to_be_bytes());
    let cases: [(u64, u64, &[u8]); 3] =
        [(0x1000, 0x3c4 * 4, &narrow), (0x2000, 0x788 * 4, &wide), (0x4000, 0x788 * 8 + 4, &wide)];
    for (size, position, entry) in cases {
        let ram = ram(0, &[(0x4000 + position, &table), (0x8000 + 3 * entry.len() as u64, entry)]);
        let mmu = Mmu::BookE(BookE::new(0xc000_0000, 0xc000_4000..0xc000_4000 + size));
        assert_eq!(
            [0xf100_3abc, 0xf100_4000].map(|address| mmu.translate(&ram, [0; 3], address)),
            [Some(0x5abc), None]
        );
    }
}
