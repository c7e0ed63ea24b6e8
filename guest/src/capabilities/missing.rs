//! The explanation of a capability that is off.

use serde::{Deserialize, Serialize};

/// The fix for something that no config option controls, and that the usual releases of Linux have.
pub const UNKNOWN_RELEASE: &str =
    "no config option controls this; use a Linux release that has it, such as 6.1 or 6.12";

/// The fix that consists of setting `options`.
pub fn enable(options: &str) -> String {
    format!("build the kernel with {options}")
}

/// Why a kernel lacks a capability.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// What was looked for and not found.
    pub reason: String,
    /// What would turn the capability on. It names the config option, where there is one.
    pub fix: String,
}

impl Missing {
    pub(crate) fn new(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { reason: reason.into(), fix: fix.into() }
    }

    /// The kernel has none of the functions `names`. There is no `fix` for functions that every Linux should have.
    pub(crate) fn no_function(names: &[&str], fix: Option<String>) -> Self {
        let reason = format!("the kernel has no function {}", names.join(" or "));
        let no_option = "no config option controls this; the function was inlined, or this release does not have it";
        Self::new(reason, fix.unwrap_or_else(|| no_option.into()))
    }

    pub(crate) fn no_site(function: &str) -> Self {
        let fix = "no config option controls this; Linux's source or its Makefile excludes the function from tracing";
        Self::new(format!("{function} has no mcount site"), fix)
    }

    pub(crate) fn no_probe_point(function: &str) -> Self {
        // Frame pointers make every function start with a move that a probe can replace.
        let reason = format!("{function} starts with no instruction that a probe can replace");
        Self::new(reason, enable("CONFIG_FRAME_POINTER=y"))
    }
}
