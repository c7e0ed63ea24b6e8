//! What differs from one CPU to another in a guest's user space. Only an x86-64 guest runs the host's own programs.

mod x86_64;

use guestgraph_guest::Architecture;
use object::elf::{self, Machine};
pub use x86_64::{DEFAULT_LIBRARY_PATH, ELF_MACHINE, REQUEST_PORT};

/// The programs of one kind of guest.
pub struct Programs {
    /// guestgraph's init.
    pub init: &'static [u8],
    /// The kinds of ELF file that its kernel may be able to run.
    pub machines: &'static [Machine],
}

macro_rules! programs {
    ($name:literal, $($machine:ident)*) => {
        Programs { init: include_bytes!(concat!(env!("OUT_DIR"), "/init-", $name)), machines: &[$(elf::$machine),*] }
    };
}

pub fn programs_of(architecture: Architecture) -> Programs {
    match architecture {
        Architecture::X86_64 => programs!("x86_64", EM_X86_64 EM_386),
        Architecture::PowerPc64Le => programs!("ppc64le", EM_PPC64 EM_PPC),
        Architecture::PowerPc64ElfV1 | Architecture::PowerPc64ElfV2 => programs!("ppc64", EM_PPC64 EM_PPC),
        Architecture::PowerPc32 => programs!("ppc", EM_PPC),
        Architecture::Arm64 => programs!("arm64", EM_AARCH64 EM_ARM),
    }
}
