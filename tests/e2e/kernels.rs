//! Finds the kernels that `scripts/setup` has fetched or `scripts/build-kernel` has built, and runs one test on all of them.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::{Desk, source};

pub const ENGINES: [&str; 2] = ["inline", "breakpoint"];

/// Makes a test of `job(kernel, engine)` for each engine on each flavour of Linux 6.1 and 6.12.
///
/// The test of the inline engine on the 6.12 cloud kernel is quick, and the others are slow tests. For a job that the two
/// engines do in very different ways, `quick with breakpoints too` also makes that engine's test on 6.1 a quick one.
macro_rules! on_every_kernel {
    ($job:ident) => {
        crate::kernels::on_every_kernel!(@all $job [#[ignore = "slow: scripts/test --slow runs it"]]);
    };
    ($job:ident, quick with breakpoints too) => {
        crate::kernels::on_every_kernel!(@all $job []);
    };
    (@all $job:ident $breakpoint_attributes:tt) => {
        mod $job {
            crate::kernels::on_every_kernel!(@one $job [] cloud_6_12_inline "6.12" "inline");
            crate::kernels::on_every_kernel!(@one $job $breakpoint_attributes cloud_6_1_breakpoint "6.1" "breakpoint");
            crate::kernels::on_every_kernel!(@each $job [#[ignore = "slow: scripts/test --slow runs it"]]
                cloud_6_1_inline "6.1" "inline"
                cloud_6_12_breakpoint "6.12" "breakpoint"
                generic_6_1_inline "6.1-generic" "inline"
                generic_6_1_breakpoint "6.1-generic" "breakpoint"
                generic_6_12_inline "6.12-generic" "inline"
                generic_6_12_breakpoint "6.12-generic" "breakpoint"
                rt_6_1_inline "6.1-rt" "inline"
                rt_6_1_breakpoint "6.1-rt" "breakpoint"
                rt_6_12_inline "6.12-rt" "inline"
                rt_6_12_breakpoint "6.12-rt" "breakpoint");
        }
    };
    (@each $job:ident $attributes:tt $($name:ident $kernel:literal $engine:literal)*) => {
        $(crate::kernels::on_every_kernel!(@one $job $attributes $name $kernel $engine);)*
    };
    (@one $job:ident [$($attribute:tt)*] $name:ident $kernel:literal $engine:literal) => {
        #[test]
        $($attribute)*
        fn $name() {
            super::$job(&crate::kernels::debian($kernel), $engine);
        }
    };
}
pub(crate) use on_every_kernel;

/// Makes a test of `job(kernel)` on the cloud kernels of Linux 6.1 and 6.12. Both are slow tests, unless one is named.
macro_rules! on_cloud_kernels {
    ($job:ident) => {
        crate::kernels::on_cloud_kernels!(@both $job [ignore = "slow: scripts/test --slow runs it"] [ignore = "slow: scripts/test --slow runs it"]);
    };
    ($job:ident, quick on 6.1) => {
        crate::kernels::on_cloud_kernels!(@both $job [] [ignore = "slow: scripts/test --slow runs it"]);
    };
    ($job:ident, quick on 6.12) => {
        crate::kernels::on_cloud_kernels!(@both $job [ignore = "slow: scripts/test --slow runs it"] []);
    };
    (@both $job:ident [$($first:meta)?] [$($second:meta)?]) => {
        mod $job {
            #[test]
            $(#[$first])?
            fn cloud_6_1() {
                super::$job(&crate::kernels::debian("6.1"));
            }

            #[test]
            $(#[$second])?
            fn cloud_6_12() {
                super::$job(&crate::kernels::debian("6.12"));
            }
        }
    };
}
pub(crate) use on_cloud_kernels;

/// Makes a slow test of each `name: expression;`.
macro_rules! slow_tests {
    ($($name:ident: $test:expr;)*) => {
        $(
            #[test]
            #[ignore = "slow: scripts/test --slow runs it"]
            fn $name() {
                $test;
            }
        )*
    };
}
pub(crate) use slow_tests;

/// Returns the path of a file that `scripts/setup` has put in the user's cache.
pub fn cached(name: &str) -> String {
    let cache = std::env::var("XDG_CACHE_HOME").unwrap_or_else(|_| std::env::var("HOME").unwrap() + "/.cache");
    let path = format!("{cache}/guestgraph/{name}");
    assert!(Path::new(&path).exists(), "{path} is missing: run scripts/setup, with --slow for the slow tests");
    path
}

/// Returns the path of an unmodified Debian kernel: the cloud flavour for "6.1", or another as in "6.1-rt".
pub fn debian(series: &str) -> String {
    crate::harness::stay_on_this_machine();
    cached(&format!("kernels/{series}/vmlinuz"))
}

/// Returns the tree of a kernel that `scripts/build-kernel` has a recipe for, once that has been built.
pub fn built(name: &str) -> String {
    crate::harness::stay_on_this_machine();
    let output = Command::new(source("scripts/build-kernel")).arg(name).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "the kernel {name} cannot be built");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// Returns the directory that the kernel's package is unpacked in.
pub fn tree(kernel: &str) -> &str {
    kernel.strip_suffix("/vmlinuz").unwrap()
}

/// Unpacks the named modules of `kernel` into the working directory, each as `NAME.ko`.
pub fn fetch_modules(desk: &Desk, kernel: &str, names: &[&str]) {
    for name in names {
        desk.shell(&format!("xz -dcf \"$(find '{}' -name '{name}.ko*')\" >{name}.ko", tree(kernel)));
    }
}

/// Returns the lines of the guest's log.
pub fn log(info: &Value) -> Vec<&str> {
    info["log"].as_array().unwrap().iter().map(|line| line.as_str().unwrap()).collect()
}

/// Checks that the guest's log is there from its start, and has no warning, stall or bug in it.
#[track_caller]
pub fn assert_healthy(info: &Value) {
    // PowerPC sets up its MMU before it prints the banner.
    assert!(log(info).iter().take(20).any(|line| line.contains("Linux version")));
    for line in log(info) {
        let alarms = ["soft lockup", " stall", "WARNING:", "BUG:", "blocked for more", "ftrace bug", "insecure W+X"];
        // QEMU's small firmware for pseries leaves the NVRAM blank.
        let is_notice = line.contains("stall warnings suppressed") || line.contains("nvram corruption detected");
        assert!(is_notice || !alarms.iter().any(|alarm| line.contains(alarm)), "{line}");
    }
}
