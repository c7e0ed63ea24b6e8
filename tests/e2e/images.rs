//! Every way that a kernel can be packed.

use std::fs;

use crate::harness::Desk;

/// The commands of Linux's build, and whether it appends the unpacked length to their output.
const COMPRESSORS: [(&str, bool); 7] = [
    ("gzip -n -9", false),
    ("bzip2 -9", true),
    ("xz --format=lzma", true),
    ("xz --check=crc32 --x86 --lzma2=dict=32MiB", true),
    ("lzop -9", true),
    ("lz4 -l -9", true),
    ("zstd -19", true),
];

/// As much of a bzImage as it takes to find the payload in it.
pub fn bzimage(payload: &[u8], is_64_bit: bool) -> Vec<u8> {
    let mut image = vec![0; 0x1000];
    image[0x1f1] = 3;
    image[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
    image[0x236] = is_64_bit.into();
    image[0x248..0x24c].copy_from_slice(&0x800u32.to_le_bytes());
    image[0x24c..0x250].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    [&image, payload, b"a signature follows the payload"].concat()
}

#[test]
fn every_compression_gives_the_same_sites() {
    let desk = Desk::new();
    desk.build_kernel("small", "-pg -mfentry -mrecord-mcount");
    // Several blocks, some that compress and some that do not, ahead of the symbol table.
    desk.shell("(head -c 600000 /dev/urandom; seq 200000) >filler; objcopy --add-section .filler=filler small plain");
    let expected = desk.run("list -k plain").exits(0).stdout;
    assert!(expected.contains("\nwalk_path\n") && !expected.contains("lib_hash"));

    let length = (fs::metadata(desk.path("plain")).unwrap().len() as u32).to_le_bytes();
    for (compressor, appends_length) in COMPRESSORS {
        desk.shell(&format!("{compressor} <plain >packed"));
        let mut payload = fs::read(desk.path("packed")).unwrap();
        payload.extend(length.iter().filter(|_| appends_length));
        desk.write("bzImage", bzimage(&payload, true));
        for file in ["packed", "bzImage"] {
            assert_eq!(desk.run(&format!("list -k {file}")).exits(0).stdout, expected, "{compressor} {file}");
        }
        desk.write("bzImage", bzimage(&payload[..payload.len() / 2], true));
        desk.run("list -k bzImage").exits(125).says("damaged");
    }
    desk.record("packed", "-g sys_read").exits(0).says("recorded 11 calls");
}

#[test]
fn list_takes_globs() {
    assert_eq!(Desk::new().run("list -k builtin is_* *_dis?").exits(0).stdout.lines().count(), 3);
}
