/// Why a kernel image cannot be used. Each message reads on from the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It is no kind of kernel image.
    #[error("is not a kernel: it is {0}; give a bzImage (/boot/vmlinuz-*) or an ELF vmlinux")]
    NotAKernel(&'static str),
    /// It is a kernel, but not for x86-64.
    #[error("is a kernel for {0}, and guestgraph runs only x86-64 kernels; use an amd64 build")]
    Architecture(String),
    /// It is cut short, or its parts contradict each other.
    #[error("is damaged or incomplete ({0}); fetch or build it again")]
    Damaged(String),
    /// It has neither a symbol table nor kallsyms.
    #[error("has no symbols; give the unstripped vmlinux, or build the kernel with CONFIG_KALLSYMS=y")]
    NoSymbols,
    /// It was not compiled for tracing.
    #[error("has no mcount sites to probe; build the kernel with CONFIG_FUNCTION_TRACER=y (-pg)")]
    NoSites,
}

impl Error {
    pub(crate) fn damaged(what: impl ToString) -> Self {
        Self::Damaged(what.to_string())
    }
}
