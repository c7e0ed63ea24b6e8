//! What the views need to know about the guest's CPU. Only this folder names registers.

mod arm64;
pub(crate) mod landmarks;
mod powerpc;
pub(crate) mod x86_64;

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The CPU architecture of a guest, by a name such as `x86_64` or `arm64`.
///
/// Any name is valid, so a trace from an architecture that this release does not know can still be read. The default is
/// x86-64, which is what a trace that names no architecture was recorded on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Architecture(Cow<'static, str>);

impl Architecture {
    /// 64-bit x86.
    pub const X86_64: Self = Self(Cow::Borrowed("x86_64"));

    /// Returns the architecture called `name`.
    pub fn new(name: &str) -> Self {
        Self(name.to_owned().into())
    }

    /// Returns the name, such as `x86_64`.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Returns the label for the argument at `index` of a function whose prototype is unknown: its register if this
    /// release knows that, and otherwise `arg1` for index 0, and so on.
    pub(crate) fn argument_name(&self, index: usize) -> Cow<'static, str> {
        let registers: &[&str] = match self.name() {
            "x86_64" => &x86_64::ARGUMENT_REGISTERS,
            "arm64" => &arm64::ARGUMENT_REGISTERS,
            "ppc64le" | "ppc64" | "ppc" => &powerpc::ARGUMENT_REGISTERS,
            _ => &[],
        };
        match registers.get(index) {
            Some(&register) => register.into(),
            None => format!("arg{}", index + 1).into(),
        }
    }

    /// Returns the label for the program counter.
    pub(crate) fn program_counter_name(&self) -> &'static str {
        if *self == Self::X86_64 { x86_64::PROGRAM_COUNTER } else { "PC" }
    }
}

impl Default for Architecture {
    fn default() -> Self {
        Self::X86_64
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_named_by_register_where_that_is_known() {
        let x86 = Architecture::new("x86_64");
        assert_eq!([0, 5, 6].map(|index| x86.argument_name(index)), ["rdi", "r9", "arg7"]);
        assert_eq!(Architecture::new("arm64").argument_name(0), "x0");
        assert_eq!(Architecture::new("ppc64le").argument_name(0), "r3");
        assert_eq!(Architecture::new("riscv64").argument_name(0), "arg1");
    }
}
