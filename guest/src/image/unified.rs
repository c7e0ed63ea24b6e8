//! A unified kernel image, which is an EFI program with a kernel, an initramfs and a command line in its sections.

use object::read::pe::PeFile64;
use object::{Object, ObjectSection};

/// What a unified kernel image has besides its kernel.
#[derive(Clone, Default)]
pub struct Bundled {
    /// The initramfs, which may be empty.
    pub initrd: Vec<u8>,
    /// The kernel's parameters.
    pub cmdline: String,
}

/// Returns the kernel in `file` and what comes with it, if that is a unified kernel image.
pub fn split(file: &[u8]) -> Option<(&[u8], Bundled)> {
    let program = PeFile64::parse(file).ok()?;
    // In an image with several profiles, the sections of the default one come first.
    let section = |name| program.section_by_name(name)?.data().ok();
    let cmdline = String::from_utf8_lossy(section(".cmdline").unwrap_or_default());
    let parameters = Vec::from_iter(cmdline.trim_end_matches('\0').lines().map(str::trim));
    let bundled = Bundled { initrd: section(".initrd").unwrap_or_default().into(), cmdline: parameters.join(" ") };
    Some((section(".linux")?, bundled))
}
