//! Runs guestgraph in a temporary directory, and builds the kernels and programs that it runs there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::graph::{Branch, Call};
pub use crate::process::{Finished, Running, run, wait_for};

pub const BINARY: &str = env!("CARGO_BIN_EXE_guestgraph");
/// The compiler flag that gives a kernel return sites of its own.
pub const THUNKS: &str = "-mfunction-return=thunk-extern";
/// The compiler flag that hides a kernel's page tables, so that detours cannot be mapped. Without `THUNKS`, its return addresses
/// then have to be swapped.
pub const NO_DETOURS: &str = "-Dinit_top_pgt=hidden_page_tables";
const C_FLAGS: &str = "-O2 -Wall -Wextra -Werror";

/// Makes two tests of `job(host)`, which pass it the value for `--host`: "native" and "emulated".
///
/// With `slow when emulated`, the second is one of the slow tests.
macro_rules! on_both_hosts {
    ($job:ident, slow when emulated) => {
        crate::harness::on_both_hosts!($job, #[ignore = "slow: scripts/test --slow runs it"]);
    };
    ($job:ident $(, #[$attribute:meta])?) => {
        mod $job {
            #[test]
            fn native() {
                super::$job("native");
            }

            #[test]
            $(#[$attribute])?
            fn emulated() {
                crate::harness::stay_on_this_machine();
                super::$job("emulated");
            }
        }
    };
}
pub(crate) use on_both_hosts;

/// Returns the absolute path of a file in this repository.
pub fn source(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Keeps this test out of the emulated host that tests share on a machine without KVM. guestgraph then finds no KVM,
/// and boots an emulated host for each run. On a machine with KVM this does nothing.
///
/// Call it before the first recording, in a test that runs QEMU or another heavy program, which would be very slow on
/// an emulated CPU. Asking for a Debian kernel or for `--host emulated` calls it too. A test that has already used KVM
/// cannot come back, so runs on the native host and runs on the emulated one belong in separate tests.
pub fn stay_on_this_machine() {
    if let Some(decoy) = std::env::var_os("GUESTGRAPH_KVM_DECOY")
        && let Err(error) = fs::remove_file(decoy)
    {
        assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
    }
}

/// Returns the number that a guest or a program printed on a line of the form `NAME: NUMBER`.
pub fn reported(output: &str, name: &str) -> usize {
    let prefix = format!("{name}: ");
    output.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap()
}

/// A test's temporary working directory. Commands run in it, and a recording leaves `guestgraph.trace` there.
pub struct Desk(tempfile::TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes a guestgraph command whose first arguments are the space-separated `words`.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.current_dir(self.0.path()).args(words.split_whitespace());
        command
    }

    /// Makes the command `record -k KERNEL WORDS`. It adds a time limit unless `words` has one.
    pub fn recorder(&self, kernel: &str, words: &str) -> Command {
        if words.contains("--host emulated") {
            stay_on_this_machine();
        }
        let mut command = self.command(if words.contains("--timeout") { "record" } else { "record --timeout 900s" });
        command.args(["-k", kernel]).args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Finished {
        run(&mut self.command(words))
    }

    pub fn record(&self, kernel: &str, words: &str) -> Finished {
        run(&mut self.recorder(kernel, words))
    }

    /// Runs a line of shell here, which must succeed, and returns its output.
    #[track_caller]
    pub fn shell(&self, line: &str) -> String {
        run(Command::new("sh").current_dir(self.0.path()).args(["-ec", line])).exits(0).stdout
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Writes an executable file.
    pub fn script(&self, name: &str, contents: &str) {
        self.write(name, contents);
        // A file that is open for writing cannot be executed, and another test's fork may have inherited our descriptor.
        // Only `cp` ever opens the copy.
        self.shell(&format!("cp '{name}' '{name}.new' && mv '{name}.new' '{name}'"));
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Compiles one of `tests/e2e/programs` into the file `name`.
    pub fn compile(&self, name: &str, program: &str, flags: &str) {
        self.gcc(name, "tests/e2e/programs", &format!("{C_FLAGS} {program}.c {flags}"));
    }

    /// Compiles one of `tests/e2e/programs` with flags that name its output, and other files in this directory.
    pub fn compile_here(&self, program: &str, flags: &str) {
        let file = source(&format!("tests/e2e/programs/{program}.c"));
        self.shell(&format!("gcc {C_FLAGS} '{file}' {flags}"));
    }

    /// Compiles one of `tests/e2e/programs` with another `compiler`, into a file of the same name.
    pub fn cross_compile(&self, compiler: &str, program: &str, flags: &str) {
        let file = source(&format!("tests/e2e/programs/{program}.c"));
        self.shell(&format!("{compiler} {C_FLAGS} '{file}' {flags} -o {program}"));
    }

    /// Builds the built-in kernel with other flags.
    pub fn build_kernel(&self, name: &str, flags: &str) {
        self.gcc(name, "rootfs/toy", &format!("@cflags {flags} kernel.c"));
    }

    /// Builds the built-in kernel with the function `variant` of `programs/arch/x86_64/variant.c` as its scenario
    /// "variant".
    pub fn build_variant(&self, name: &str, variant: &str, flags: &str) {
        self.build_around_kernel(name, "arch/x86_64/variant.c", &format!("-DVARIANT={variant} {flags}"));
    }

    /// Builds one of `tests/e2e/programs` that includes the built-in kernel.
    pub fn build_around_kernel(&self, name: &str, program: &str, flags: &str) {
        let file = source(&format!("tests/e2e/programs/{program}"));
        let flags = format!("-pg -mfentry -mrecord-mcount -mnop-mcount -gbtf {flags} -I.");
        self.gcc(name, "rootfs/toy", &format!("@cflags {flags} '{file}'"));
    }

    /// Runs gcc in `directory` of this repository, and saves its output here as `name`.
    ///
    /// A test that is in the emulated host has the outer machine do that, which saves it many seconds.
    fn gcc(&self, name: &str, directory: &str, arguments: &str) {
        let line = format!(
            "output=$(mktemp); trap 'rm -f \"$output\"' EXIT
             cd '{}'; gcc {arguments} -o \"$output\"; cat \"$output\"",
            source(directory)
        );
        // As in `script`, only a child process may open a file that will be executed.
        let mut shell = Command::new("sh");
        let save = r#""${GUESTGRAPH_OUTER_SHELL:-sh}" -ec "$1" >"$2"; chmod +x "$2""#;
        run(shell.args(["-ec", save, "sh", &line]).arg(self.path(name))).exits(0);
    }

    /// Records a line of BusyBox's shell.
    pub fn record_script(&self, kernel: &str, words: &str, script: &str) -> Finished {
        run(self.recorder(kernel, words).args(["--", "busybox", "sh", "-ec", script]))
    }

    /// Runs a command that prints JSON.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(words).exits(0).stdout).unwrap()
    }

    /// Runs `dump --format FORMAT` and parses each line as JSON. Further options may follow the format.
    pub fn dump<T: serde::de::DeserializeOwned>(&self, format: &str) -> Vec<T> {
        let lines = self.run(&format!("dump --format {format}")).exits(0).stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the calls in `guestgraph.trace`.
    pub fn calls(&self) -> Vec<Call> {
        let lines = self.run("dump").exits(0).stdout;
        let calls = lines.lines().filter(|line| line.starts_with(r#"{"type":"call""#));
        calls.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the branches in `guestgraph.trace`, and the gaps between them.
    pub fn branches(&self) -> Vec<Branch> {
        self.dump("branches")
    }

    /// Starts a recorder that has `--control socket`, and waits until the socket exists.
    pub fn controlled(&self, recorder: &mut Command) -> Running {
        let mut recorder = Running::with(recorder, |command| command.stdin(Stdio::piped()));
        wait_for("the control socket", || {
            assert!(recorder.child.try_wait().unwrap().is_none(), "{}", recorder.stderr());
            self.path("socket").exists().then_some(())
        });
        recorder
    }

    /// Runs a `ctl` command on `socket`, checks that it succeeds, and returns its output.
    #[track_caller]
    pub fn ctl(&self, words: &str) -> String {
        self.run(&format!("ctl socket {words}")).exits(0).stdout
    }

    /// Returns what `info` says about `guestgraph.trace`, including the guest's log.
    pub fn info(&self) -> Value {
        self.json("info --json -v")
    }

    /// Checks that the trace is complete and that its run ended with `end`, and returns its `info`.
    #[track_caller]
    pub fn ended(&self, end: &str) -> Value {
        let info = self.info();
        assert_eq!(info["end"], end);
        assert_eq!(info["truncated"], false);
        assert_eq!(info["lost"], 0);
        info
    }

    /// Runs a line of shell on the KVM that Bochs emulates. `scripts/bochs` has a longer time limit of its own.
    #[track_caller]
    pub fn shell_in_bochs(&self, line: &str) {
        let status = Command::new(source("scripts/bochs")).current_dir(self.0.path()).args([BINARY, line]).status();
        assert!(status.unwrap().success());
    }
}
