//! The numbers in Linux's interface to programs that differ from one architecture to another.

use guestgraph_graph::value::Type;
use guestgraph_guest::Architecture;

/// Evaluates an expression with the name `Sysno` for the architecture's own system calls.
macro_rules! with_sysno {
    ($architecture:expr, $body:expr) => {
        with_sysno!($architecture, $body; X86_64 x86_64, Arm64 aarch64, PowerPc32 powerpc)
    };
    ($architecture:expr, $body:expr; $($variant:ident $module:ident),*) => {
        match $architecture {
            $(Architecture::$variant => {
                use syscalls::$module::Sysno;
                $body
            })*
            _ => {
                use syscalls::powerpc64::Sysno;
                $body
            }
        }
    };
}

pub fn syscall_number(architecture: Architecture, name: &str) -> Option<u32> {
    with_sysno!(architecture, Some(name.parse::<Sysno>().ok()?.id().cast_unsigned()))
}

pub fn syscall_name(architecture: Architecture, number: u32) -> Option<&'static str> {
    with_sysno!(architecture, Some(Sysno::new(number as usize)?.name()))
}

/// The flags whose values are not those of x86-64. A flag that the architecture lacks has the value 0.
type OwnFlags = &'static [(&'static str, u64)];

const BOTH: OwnFlags =
    &[("O_DIRECTORY", 0o40000), ("O_NOFOLLOW", 0o100000), ("O_TMPFILE", 0o20040000), ("MAP_32BIT", 0)];
const ARM64: OwnFlags = &[("O_DIRECT", 0o200000), ("O_LARGEFILE", 0o400000)];
/// PowerPC also encodes the direction of an ioctl in its own way. The requests whose numbers depend on the size of a word are
/// left without names.
const POWERPC: OwnFlags = &[
    ("O_DIRECT", 0o400000),
    ("O_LARGEFILE", 0o200000),
    ("MAP_NORESERVE", 0x40),
    ("MAP_LOCKED", 0x80),
    ("TCGETS", 0x402c_7413),
    ("TCSETS", 0x802c_7414),
    ("TCSETSW", 0x802c_7415),
    ("TCSETSF", 0x802c_7416),
    ("TCFLSH", 0x2000_741f),
    ("TIOCGPGRP", 0x4004_7477),
    ("TIOCSPGRP", 0x8004_7476),
    ("TIOCGWINSZ", 0x4008_7468),
    ("TIOCSWINSZ", 0x8008_7467),
    ("TIOCGPTN", 0x4004_5430),
    ("TIOCSPTLCK", 0x8004_5431),
    ("FIONREAD", 0x4004_667f),
    ("FIONBIO", 0x8004_667e),
    ("FIOCLEX", 0x2000_6601),
    ("FIONCLEX", 0x2000_6602),
    ("FICLONE", 0x8004_9409),
    ("BLKSSZGET", 0x2000_1268),
    ("BLKFLSBUF", 0x2000_1261),
    ("BLKDISCARD", 0x2000_1277),
    ("FS_IOC_GETFLAGS", 0),
    ("FS_IOC_SETFLAGS", 0),
    ("BLKGETSIZE64", 0),
];

/// Gives the flags in `kind`, which are those of x86-64, the values that they have on `architecture`.
pub fn adapt_flags(architecture: Architecture, mut kind: Type) -> Type {
    let own = match architecture {
        Architecture::X86_64 => return kind,
        Architecture::Arm64 => ARM64,
        _ => POWERPC,
    };
    if let Type::Flags(_, flags) = &mut kind {
        flags.retain_mut(|flag| {
            let Some(&(_, value)) = own.iter().chain(BOTH).find(|(name, _)| *name == flag.name) else { return true };
            // A flag is either a set of bits, or one choice among the values of a field.
            flag.mask = if flag.mask == flag.value { value } else { flag.mask };
            flag.value = value;
            value != 0
        });
    }
    kind
}
