//! Kernel image files.

pub(crate) mod decompress;
mod elf;
mod unified;
mod vmlinux;

use self::decompress::decompress;
pub use self::unified::Bundled;
pub(crate) use self::vmlinux::{Section, Segment, Vmlinux};
use crate::arch::x86_64::bzimage;
use crate::arch::{Architecture, arm64};
use crate::{Arch, ByteOrder, DataModel, Error, reword};

const ELF_MAGIC: &[u8] = b"\x7fELF";
// An EFI zboot image is a small program with a compressed kernel inside. These are the offsets of its header's fields,
// which are little-endian on every architecture.
const ZBOOT_MAGIC: usize = 4;
const ZBOOT_PAYLOAD_OFFSET: usize = 8;
const ZBOOT_PAYLOAD_SIZE: usize = 12;

/// A kernel image: a bzImage, or else an ELF file or an arm64 `Image`, which may be compressed. Any of those may be inside a
/// unified kernel image.
pub struct Image {
    architecture: Architecture,
    /// The file as given, if that is a bzImage. It is booted as it is, so that its own decompressor applies KASLR.
    bzimage: Option<Vec<u8>>,
    /// The unpacked kernel. Where the linker has left pointers for the kernel to fill in, they hold link addresses.
    contents: Vec<u8>,
    format: Format,
    footprint: u64,
    bundled: Bundled,
}

#[derive(Clone, Copy)]
enum Format {
    Elf,
    /// The kernel's memory as it is.
    Raw {
        link_address: u64,
    },
}

impl Image {
    /// Takes the contents of a kernel file, and unpacks them.
    pub fn parse(file: Vec<u8>) -> Result<Self, Error> {
        match unified::split(&file) {
            Some((kernel, bundled)) => Ok(Self { bundled, ..Self::parse_kernel(kernel.into())? }),
            None => Self::parse_kernel(file),
        }
    }

    fn parse_kernel(file: Vec<u8>) -> Result<Self, Error> {
        if let Some(header) = bzimage::Header::parse(&file)? {
            let unpacked = Self::from_elf(unpack_payload(header.payload)?)?;
            return Ok(Self { footprint: header.footprint, bzimage: Some(file), ..unpacked });
        }
        let contents = if has_magic(&file, ZBOOT_MAGIC, b"zimg") {
            let payload =
                zboot_payload(&file).ok_or_else(|| Error::damaged("the file ends before its payload does"))?;
            unpack_payload(payload)?
        } else {
            decompress(&file).map_err(|_| Error::NotAKernel("compressed data that does not unpack"))?.unwrap_or(file)
        };
        if contents.starts_with(ELF_MAGIC) {
            return Self::from_elf(contents);
        }
        let Some(header) = arm64::image::Header::parse(&contents)? else { return Err(identify(&contents)) };
        let relocations = arm64::image::relocations(&contents, header.link_address);
        let mut image = Self {
            architecture: Architecture::Arm64,
            bzimage: None,
            contents,
            format: Format::Raw { link_address: header.link_address },
            footprint: header.footprint,
            bundled: Bundled::default(),
        };
        image.relocate(&relocations)?;
        Ok(image)
    }

    fn from_elf(contents: Vec<u8>) -> Result<Self, Error> {
        let vmlinux = elf::parse(&contents)?;
        let architecture = vmlinux.architecture;
        let footprint = vmlinux.footprint();
        let relocations = elf::relocations(&vmlinux);
        let mut image =
            Self { architecture, bzimage: None, contents, format: Format::Elf, footprint, bundled: Bundled::default() };
        image.relocate(&relocations)?;
        Ok(image)
    }

    /// Fills in pointers as the kernel would if it ran at its link address.
    fn relocate(&mut self, relocations: &[Relocation]) -> Result<(), Error> {
        let model = self.arch().data_model();
        let vmlinux = self.vmlinux()?;
        let offsets: Vec<_> = relocations.iter().map(|relocation| vmlinux.file_offset(relocation.address)).collect();
        for (relocation, offset) in relocations.iter().zip(offsets) {
            if let Some(word) = offset.and_then(|offset| self.contents.get_mut(offset..offset + model.word_size)) {
                model.byte_order.write(relocation.value, word);
            }
        }
        Ok(())
    }

    /// Takes the contents of the `vmlinux` that this bzImage was made from. It has the symbols that the build strips from the bzImage,
    /// and the bzImage is still what boots. Returns false, and changes nothing, if the two are from different builds.
    pub fn adopt_vmlinux(&mut self, vmlinux: &mut Self) -> bool {
        fn loaded_bytes(image: &Image) -> Option<Vec<&[u8]>> {
            let vmlinux = image.vmlinux().ok()?;
            Some(vmlinux.segments.iter().map(|segment| segment.bytes).collect())
        }
        let is_same_build = self.bzimage.is_some() && loaded_bytes(self) == loaded_bytes(vmlinux);
        if is_same_build {
            std::mem::swap(&mut self.contents, &mut vmlinux.contents);
        }
        is_same_build
    }

    /// The architecture that the kernel is built for.
    pub fn arch(&self) -> &'static dyn Arch {
        self.architecture.get()
    }

    /// The same, in a form that can be compared and serialised.
    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// What has come with the kernel, which is nothing unless the file is a unified kernel image.
    pub fn bundled(&self) -> &Bundled {
        &self.bundled
    }

    /// The bytes that a boot loader should load.
    pub fn into_bootable(self) -> Vec<u8> {
        self.bzimage.unwrap_or(self.contents)
    }

    /// The bytes that QEMU boots fastest. For x86 that is the unpacked kernel if it has a PVH entry point, and otherwise the
    /// bzImage. Returns `None` if there is neither.
    pub fn into_qemu_bootable(self) -> Option<Vec<u8>> {
        let vmlinux = self.vmlinux().ok()?;
        match (self.architecture, self.format) {
            (Architecture::X86_64, _) if !vmlinux.has_pvh_entry => self.bzimage,
            (Architecture::Arm64, Format::Elf) => vmlinux.flattened(),
            _ => Some(self.contents),
        }
    }

    /// How much memory, from address 0, the kernel needs in order to unpack itself.
    pub fn footprint(&self) -> u64 {
        self.footprint
    }

    /// What `uname -r` will say, if this is Linux.
    pub fn release(&self) -> Option<String> {
        self.vmlinux().ok()?.banner().map(|banner| banner.release())
    }

    /// The unpacked kernel, if it is an ELF file.
    pub fn elf(&self) -> Option<object::File<'_>> {
        self.vmlinux().ok()?.elf
    }

    pub(crate) fn vmlinux(&self) -> Result<Vmlinux<'_>, Error> {
        match self.format {
            Format::Elf => elf::parse(&self.contents),
            Format::Raw { link_address } => Ok(Vmlinux::raw(self.architecture, link_address, &self.contents)),
        }
    }
}

/// A pointer that the kernel fills in as it boots.
pub(crate) struct Relocation {
    pub address: u64,
    /// What the pointer holds if the kernel runs at its link address.
    pub value: u64,
}

/// Reads the ELF `Rela` entry that `entry` starts with, if it has the type `relative` and no symbol.
pub(crate) fn read_relocation(model: DataModel, entry: &[u8], relative: u64) -> Option<Relocation> {
    let info = model.read_word(entry, model.word_size)?;
    if info != relative {
        return None;
    }
    Some(Relocation { address: model.read_word(entry, 0)?, value: model.read_word(entry, 2 * model.word_size)? })
}

fn has_magic(file: &[u8], offset: usize, magic: &[u8]) -> bool {
    file.get(offset..).is_some_and(|rest| rest.starts_with(magic))
}

fn zboot_payload(file: &[u8]) -> Option<&[u8]> {
    let offset = ByteOrder::Little.read_u32(file, ZBOOT_PAYLOAD_OFFSET)?;
    let size = ByteOrder::Little.read_u32(file, ZBOOT_PAYLOAD_SIZE)?;
    file.get(offset as usize..)?.get(..size as usize)
}

fn unpack_payload(payload: &[u8]) -> Result<Vec<u8>, Error> {
    decompress(payload).map_err(Error::damaged)?.ok_or_else(|| Error::damaged("its payload is in no known compression"))
}

/// Says what a file that is in none of the supported formats seems to be.
fn identify(file: &[u8]) -> Error {
    if has_magic(file, 0x38, b"RSC\x05") {
        Error::Architecture("RISC-V".into())
    } else if has_magic(file, 0x24, b"\x18\x28\x6f\x01") {
        Error::Architecture("32-bit Arm".into())
    } else if file.is_empty() {
        Error::NotAKernel("empty")
    } else if file.starts_with(b"0707") {
        Error::NotAKernel(reword("an initramfs, which goes with `Options::initrd`"))
    } else if file.starts_with(b"!<arch>\ndebian") {
        Error::NotAKernel("a Debian package, which `dpkg-deb -x` unpacks")
    } else {
        Error::NotAKernel("in no format that guestgraph knows")
    }
}
