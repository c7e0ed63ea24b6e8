//! Every way that a kernel can be packed.

use std::fs;

use crate::graph::outline;
use crate::harness::Desk;
use crate::kernels::debian;

/// A compressor, as Linux's build runs it.
struct Compressor {
    command: &'static str,
    /// Whether the build appends the unpacked length to the command's output.
    appends_length: bool,
}

const COMPRESSORS: [Compressor; 7] = [
    Compressor { command: "gzip -n -9", appends_length: false },
    Compressor { command: "bzip2 -9", appends_length: true },
    Compressor { command: "xz --format=lzma", appends_length: true },
    Compressor { command: "xz --check=crc32 --x86 --lzma2=dict=32MiB", appends_length: true },
    Compressor { command: "lzop -9", appends_length: true },
    Compressor { command: "lz4 -l -9", appends_length: true },
    Compressor { command: "zstd -19", appends_length: true },
];

/// Makes as much of a bzImage as it takes to find the payload in it.
pub fn bzimage(payload: &[u8], is_64_bit: bool) -> Vec<u8> {
    // These are offsets in the boot protocol's setup header.
    const SETUP_SECTS: usize = 0x1f1;
    const MAGIC_AND_VERSION: usize = 0x202;
    const XLOADFLAGS: usize = 0x236;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;

    // The boot sector and the setup code fill the first half of these bytes, and the payload follows the second.
    let mut image = vec![0; 0x1000];
    image[SETUP_SECTS] = 3;
    image[MAGIC_AND_VERSION..][..6].copy_from_slice(b"HdrS\x0f\x02");
    image[XLOADFLAGS] = is_64_bit.into();
    image[PAYLOAD_OFFSET..][..4].copy_from_slice(&0x800u32.to_le_bytes());
    image[PAYLOAD_LENGTH..][..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    [&image, payload, b"a signature follows the payload"].concat()
}

#[test]
fn every_compression_gives_the_same_sites() {
    crate::harness::stay_on_this_machine();
    let desk = Desk::new();
    desk.build_kernel("small", "-pg -mfentry -mrecord-mcount");
    // The filler puts several blocks ahead of the symbol table, some that compress and some that do not.
    desk.shell("(head -c 600000 /dev/urandom; seq 200000) >filler; objcopy --add-section .filler=filler small plain");
    let expected = desk.run("list -k plain").exits(0).stdout;
    assert!(expected.contains("\nwalk_path\n") && !expected.contains("lib_hash"));

    let length = (fs::metadata(desk.path("plain")).unwrap().len() as u32).to_le_bytes();
    for Compressor { command, appends_length } in COMPRESSORS {
        desk.shell(&format!("{command} <plain >packed"));
        let mut payload = fs::read(desk.path("packed")).unwrap();
        if appends_length {
            payload.extend(length);
        }
        desk.write("bzImage", bzimage(&payload, true));
        for file in ["packed", "bzImage"] {
            assert_eq!(desk.run(&format!("list -k {file}")).exits(0).stdout, expected, "{command} {file}");
        }
        desk.write("bzImage", bzimage(&payload[..payload.len() / 2], true));
        desk.run("list -k bzImage").exits(125).says("damaged");
    }
    desk.record("packed", "-g sys_read").exits(0).says("recorded 11 calls");
}

#[test]
fn unified_kernel_image_boots_with_its_own_initramfs_and_parameters() {
    let desk = Desk::new();
    desk.script(
        "root/init",
        "#!/bin/busybox sh\necho \"from the image: $word\"\nbusybox mkdir /x\nbusybox poweroff -f\n",
    );
    desk.write("cmdline", "word=unified\r\n");
    desk.shell(&format!(
        "mkdir root/bin; cp $(command -v busybox) root/bin; (cd root; find . | cpio -o -H newc) >initrd
         stub=/usr/lib/systemd/boot/efi/linuxx64.efi.stub
         base=0x$(objdump -p $stub | awk '/^ImageBase/ {{ print $2 }}')
         section() {{ echo --add-section .$1=$2 --change-section-vma .$1=$((base + $3 * 0x1000000)); }}
         objcopy $(section cmdline cmdline 1) $(section initrd initrd 2) $(section linux '{}' 3) $stub unified.efi",
        debian("6.12")
    ));
    assert!(desk.record("unified.efi", "-l vfs_mkdir").exits(0).stdout.contains("from the image: unified\r\n"));
    assert_eq!(outline(&desk.calls()), "vfs_mkdir");
}

#[test]
fn list_takes_globs() {
    assert_eq!(Desk::new().run("list -k builtin is_* *_dis?").exits(0).stdout.lines().count(), 3);
}
