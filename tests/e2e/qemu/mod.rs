//! Guests that run in QEMU with the plugin: those of other architectures, and x86-64 ones with `--host qemu`.

mod commands;
mod recordings;
mod truths;

use std::process::Command;

use crate::harness::{Desk, Finished, run};
use crate::kernels::debian;

/// A kernel, and what differs in the tests that run on it.
pub struct Guest {
    pub kernel: String,
    /// The name that a trace gives its architecture.
    pub architecture: &'static str,
    /// The first part of the name of its cross compiler.
    compiler: &'static str,
    /// What the function of a system call has before the call's name.
    syscall_prefix: &'static str,
    pub has_btf: bool,
}

impl Guest {
    /// Returns one of Debian's kernels, as in "6.1-arm64", or else builds "ppc64" or "ppc".
    pub fn new(name: &str) -> Self {
        let (architecture, compiler, syscall_prefix) = match name.rsplit('-').next().unwrap() {
            "ppc64le" => ("ppc64le", "powerpc64le", "sys_"),
            "ppc64" => ("ppc64", "powerpc64", "__se_sys_"),
            "ppc" => ("ppc", "powerpc", "sys_"),
            "arm64" => ("arm64", "aarch64", "__arm64_sys_"),
            _ => ("x86_64", "x86_64", "__x64_sys_"),
        };
        let kernel = if name == architecture { crate::kernels::built(compiler) } else { debian(name) };
        Self { kernel, architecture, compiler, syscall_prefix, has_btf: name != "6.1-ppc64le" }
    }

    /// Returns the function of the system call that x86-64 has under `name`, or of the one that is used in its place.
    pub fn syscall(&self, name: &str) -> String {
        let own_name = match (self.architecture, name) {
            ("arm64", "newstat") => "newfstatat",
            ("arm64", "chmod") => "fchmodat",
            ("arm64", "mkdir") => "mkdirat",
            ("arm64", "rmdir") => "unlinkat",
            ("ppc", "nanosleep") => "nanosleep_time32",
            _ => name,
        };
        format!("{}{own_name}", self.syscall_prefix)
    }

    /// Compiles one of `tests/e2e/programs` for this guest, into a file of the same name.
    pub fn compile(&self, desk: &Desk, program: &str, flags: &str) {
        desk.cross_compile(&format!("{}-linux-gnu-gcc", self.compiler), program, flags);
    }

    /// Returns a working directory that has `programs/steps.c`.
    pub fn desk(&self) -> Desk {
        let desk = Desk::new();
        self.compile(&desk, "steps", "-static");
        desk
    }

    /// Makes the command that records `steps`, which are separated by semicolons.
    pub fn recorder(&self, desk: &Desk, options: &str, steps: &str) -> Command {
        let host = if self.architecture == "x86_64" { "--host qemu" } else { "" };
        let mut recorder = desk.recorder(&self.kernel, &format!("{host} {options} -- ./steps"));
        recorder.args(steps.split(';').map(str::trim));
        recorder
    }

    pub fn record(&self, desk: &Desk, options: &str, steps: &str) -> Finished {
        run(&mut self.recorder(desk, options, steps))
    }
}

/// Makes a test of `job(&guest)` for each kernel. Those that are named are quick, and the others are slow tests.
macro_rules! on_every_guest {
    ($job:ident, quick on $($quick:ident)*; slow on $($slow:ident)*) => {
        mod $job {
            $(crate::qemu::on_every_guest!(@one $job $quick);)*
            $(crate::qemu::on_every_guest!(@one $job $slow #[ignore = "slow: scripts/test --slow runs it"]);)*
        }
    };
    ($job:ident) => {
        crate::qemu::on_every_guest!($job, quick on ppc64le_6_1 arm64_6_1; slow on ppc64le_6_12 arm64_6_12 ppc64 ppc x86_6_12);
    };
    // Debian's ppc64le 6.1 is left out of these.
    ($job:ident, with BTF) => {
        crate::qemu::on_every_guest!($job, quick on arm64_6_1 ppc64le_6_12; slow on arm64_6_12 ppc64 ppc x86_6_12);
    };
    (@one $job:ident $name:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            super::$job(&crate::qemu::Guest::new(&crate::qemu::kernel_of(stringify!($name))));
        }
    };
}
pub(crate) use on_every_guest;

/// Turns the name of a test, such as `arm64_6_1`, into that of its kernel.
pub fn kernel_of(test: &str) -> String {
    match test.split_once('_') {
        Some(("x86", series)) => series.replace('_', "."),
        Some((architecture, series)) => format!("{}-{architecture}", series.replace('_', ".")),
        None => test.into(),
    }
}
