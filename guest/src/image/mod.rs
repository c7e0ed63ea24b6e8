//! Kernel image files.

mod bzimage;
pub(crate) mod decompress;
mod elf;

pub(crate) use elf::Vmlinux;

use crate::Error;

/// An x86-64 kernel image: a bzImage, or an ELF file that may be compressed.
pub struct Image {
    /// The file as given, if that is a bzImage. It is booted as it is, so that its own decompressor applies KASLR.
    bzimage: Option<Vec<u8>>,
    elf: Vec<u8>,
    footprint: u64,
}

impl Image {
    /// Takes the contents of a kernel file.
    pub fn parse(file: Vec<u8>) -> Result<Self, Error> {
        if let Some(header) = bzimage::Header::parse(&file)? {
            let elf = decompress::any(header.payload).map_err(Error::damaged)?;
            let elf = elf.ok_or_else(|| Error::damaged("its payload is in no known compression"))?;
            Vmlinux::parse(&elf)?;
            return Ok(Self { footprint: header.footprint, bzimage: Some(file), elf });
        }
        let elf = match decompress::any(&file) {
            Ok(Some(plain)) => plain,
            Ok(None) => file,
            Err(_) => return Err(Error::NotAKernel("compressed data that does not unpack")),
        };
        if !elf.starts_with(b"\x7fELF") {
            return Err(explain(&elf));
        }
        Ok(Self { footprint: Vmlinux::parse(&elf)?.physical_end(), bzimage: None, elf })
    }

    /// What a boot loader should load.
    pub fn into_bootable(self) -> Vec<u8> {
        self.bzimage.unwrap_or(self.elf)
    }

    /// What QEMU boots fastest: the unpacked kernel if it has a PVH entry point, else the bzImage, if any.
    pub fn into_qemu_bootable(self) -> Option<Vec<u8>> {
        if Vmlinux::parse(&self.elf).is_ok_and(|elf| elf.has_pvh_entry()) { Some(self.elf) } else { self.bzimage }
    }

    /// How much memory, from address 0, the kernel needs to unpack itself.
    pub fn footprint(&self) -> u64 {
        self.footprint
    }

    /// What `uname -r` will say, if this is Linux.
    pub fn release(&self) -> Option<String> {
        self.vmlinux().ok()?.banner().map(|banner| banner.release())
    }

    pub(crate) fn vmlinux(&self) -> Result<Vmlinux<'_>, Error> {
        Vmlinux::parse(&self.elf)
    }
}

/// Says what a file that is neither ELF nor a bzImage seems to be.
fn explain(file: &[u8]) -> Error {
    let has = |offset: usize, magic: &[u8]| file.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    let foreign: [(usize, &[u8], &str); 4] = [
        (0x38, b"ARM\x64", "arm64"),
        (0x38, b"RSC\x05", "RISC-V"),
        (0x24, b"\x18\x28\x6f\x01", "32-bit Arm"),
        (4, b"zimg", "another architecture (an EFI zboot image)"),
    ];
    if let Some((_, _, name)) = foreign.into_iter().find(|&(offset, magic, _)| has(offset, magic)) {
        return Error::Architecture(name.into());
    }
    Error::NotAKernel(match file {
        [] => "empty",
        _ if has(0, b"0707") => "an initramfs, which goes with --initrd",
        _ if has(0, b"!<arch>\ndebian") => "a Debian package, which `dpkg-deb -x` unpacks",
        _ => "in no format that guestgraph knows",
    })
}
