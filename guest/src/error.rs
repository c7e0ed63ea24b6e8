/// Why a kernel image cannot be used. Each message is written to follow the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is no kind of kernel image. The text says what it seems to be.
    #[error("is not a kernel: it is {0}; give a bzImage (/boot/vmlinuz-*), an arm64 Image or an ELF vmlinux")]
    NotAKernel(&'static str),
    /// The file is a kernel for the named architecture, which guestgraph cannot read.
    #[error("is a kernel for {0}, which guestgraph cannot run; use an amd64, PowerPC or little-endian arm64 build")]
    Architecture(String),
    /// The file is cut short, or its parts contradict each other.
    #[error("is damaged or incomplete ({0}); fetch or build it again")]
    Damaged(String),
    /// The kernel has neither a symbol table nor kallsyms.
    #[error("has no symbols; give the unstripped vmlinux, or build the kernel with CONFIG_KALLSYMS=y")]
    NoSymbols,
    /// The kernel was not compiled for tracing.
    #[error(
        "has no mcount sites to probe, and no page tables to map other probes in; build the kernel with CONFIG_FUNCTION_TRACER=y (-pg)"
    )]
    NoSites,
}

impl Error {
    pub(crate) fn damaged(what: impl ToString) -> Self {
        Self::Damaged(what.to_string())
    }
}
