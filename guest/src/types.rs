//! The layout of a kernel's structures, apart from where that knowledge comes from.

use crate::Missing;

/// A source of offsets and sizes, such as BTF.
pub trait Types {
    /// The offset in bytes of a member of `struct structure`. The `path` may be nested, as in `se.on_rq`.
    fn offset(&self, structure: &str, path: &str) -> Result<u64, TypeError>;

    /// The size in bytes of `struct structure`.
    fn size(&self, structure: &str) -> Result<u64, TypeError>;
}

/// Why [`Types`] has no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TypeError {
    /// The kernel has no usable type information, and the item cannot be inferred.
    NoTypes(Missing),
    /// The kernel's types lack the item that is named here.
    NotFound(String),
}

impl TypeError {
    /// Explains why a capability is off. `fix` is what to do if the kernel has types, and they lack the item.
    pub(crate) fn into_missing(self, fix: impl Into<String>) -> Missing {
        match self {
            Self::NoTypes(missing) => missing,
            Self::NotFound(item) => Missing::new(format!("the kernel's types have no {item}"), fix),
        }
    }
}
