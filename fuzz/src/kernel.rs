//! Fuzzes the readers of kernel images.

use std::hint::black_box;

use guestgraph_guest::{Image, Kernel};
use guestgraph_rootfs::builtin::IMAGE;

use crate::TEXT_ADDRESS;

/// Looking at only this many functions keeps each run short.
const MAX_FUNCTIONS: usize = 200;

pub fn read_image(bytes: &[u8]) -> bool {
    let Ok(kernel) = Image::parse(bytes.into()).and_then(|image| Kernel::read(&image)) else { return false };
    let prototypes = kernel.type_index();
    for (id, function) in kernel.functions().iter().take(MAX_FUNCTIONS) {
        if let Some(prototypes) = &prototypes {
            black_box(prototypes.of(function.name()));
        }
        if let Some(exits) = kernel.exits() {
            black_box(exits.reachable_from([id]));
        }
    }
    true
}

pub fn image_seeds() -> Vec<Vec<u8>> {
    vec![IMAGE.into(), zstd::encode_all(IMAGE, 1).unwrap(), bzimage()]
}

/// Makes a bzImage whose payload is the built-in kernel, as one stored block in `lzop`'s format.
fn bzimage() -> Vec<u8> {
    // These are offsets in the boot protocol's setup header.
    const SETUP_SECTS: usize = 0x1f1;
    const MAGIC_AND_VERSION: usize = 0x202;
    const XLOADFLAGS: usize = 0x236;
    const PAYLOAD_LENGTH: usize = 0x24c;

    let lzop_header = [&b"\x89LZO\0\r\n\x1a\n"[..], &[0; 29]].concat();
    // A block whose two lengths are equal is not compressed, and a length of zero ends the file.
    let length = (IMAGE.len() as u32).to_be_bytes();
    let payload = [&lzop_header[..], &length, &length, IMAGE, &[0; 4]].concat();

    let mut setup = vec![0; 0x400];
    setup[SETUP_SECTS] = 1;
    setup[XLOADFLAGS] = 1;
    setup[MAGIC_AND_VERSION..][..6].copy_from_slice(b"HdrS\x0f\x02");
    setup[PAYLOAD_LENGTH..][..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    [setup, payload].concat()
}

/// Puts `bytes` after the text of a kernel that has no other symbols, so that they are searched for kallsyms tables.
pub fn read_kallsyms(bytes: &[u8]) -> bool {
    const RETURN_OPCODE: u8 = 0xc3;
    let segment = [&[RETURN_OPCODE; 0x3000][..], bytes].concat();
    Image::parse(elf_file(&segment)).and_then(|image| Kernel::read(&image)).is_ok()
}

pub fn kallsyms_seeds() -> Vec<Vec<u8>> {
    vec![include_bytes!("../seeds/kallsyms").into()]
}

/// Makes an x86-64 ELF executable that has one `segment` and no sections.
fn elf_file(segment: &[u8]) -> Vec<u8> {
    const FILE_HEADER_BYTES: u64 = 64;
    const PROGRAM_HEADER_BYTES: u64 = 56;
    let size = segment.len() as u64;
    let ident_to_version = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0";
    let words = [
        0,                                                        // e_entry
        FILE_HEADER_BYTES,                                        // e_phoff
        0,                                                        // e_shoff
        (FILE_HEADER_BYTES << 32) | (PROGRAM_HEADER_BYTES << 48), // e_flags, e_ehsize and e_phentsize
        1,                                                        // e_phnum, and no section headers
        1 | (5 << 32),                                            // PT_LOAD, readable and executable
        FILE_HEADER_BYTES + PROGRAM_HEADER_BYTES,                 // p_offset
        TEXT_ADDRESS,                                             // p_vaddr
        1 << 24,                                                  // p_paddr
        size,                                                     // p_filesz
        size,                                                     // p_memsz
        8,                                                        // p_align
    ];
    [ident_to_version, words.map(u64::to_le_bytes).as_flattened(), segment].concat()
}
