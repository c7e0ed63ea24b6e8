//! The crate as a library: its features, the types of its errors, and the words of its messages.

#[path = "../../src/cli/vocabulary.rs"]
mod vocabulary;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use guestgraph::{CommandErrorKind, Error, KernelError, KernelErrorKind, Options, Recording, TraceFile};
use guestgraph_wording::translate;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::harness::{Desk, run, source};
use crate::kernels::debian;

/// Runs cargo on this crate, and returns its output.
fn cargo(words: &str) -> String {
    let mut command = Command::new(env!("CARGO"));
    run(command.current_dir(source("")).args(["--offline", "--locked"]).args(words.split(' '))).exits(0).stdout
}

/// Returns the names of the crates that a user with these features builds.
fn dependencies(features: &str) -> BTreeSet<String> {
    let tree =
        cargo(&format!("tree -p guestgraph -e normal,build --prefix none --no-default-features --features={features}"));
    tree.lines().map(|line| line.split(' ').next().unwrap().into()).collect()
}

#[test]
fn each_feature_brings_only_its_own_dependencies() {
    let heavy_among = |crates: &BTreeSet<String>| -> Vec<&str> {
        ["kvm-ioctls", "iced-x86", "rhai", "clap"].into_iter().filter(|name| crates.contains(*name)).collect()
    };
    let reader = dependencies("");
    assert_eq!(heavy_among(&reader), [""; 0]);
    let own: Vec<_> = reader.iter().filter(|name| name.starts_with("guestgraph")).collect();
    assert_eq!(own, ["guestgraph", "guestgraph-graph"]);
    assert_eq!(heavy_among(&dependencies("record")), ["kvm-ioctls", "iced-x86"]);
    assert_eq!(heavy_among(&dependencies("script")), ["kvm-ioctls", "iced-x86", "rhai"]);
    assert_eq!(heavy_among(&dependencies("default")), ["kvm-ioctls", "iced-x86", "rhai", "clap"]);
}

#[test]
fn code_that_reads_traces_uses_no_intrinsics() {
    for path in rust_files(source("graph/src").as_ref()) {
        let text = fs::read_to_string(&path).unwrap();
        for word in ["std::arch", "core::arch", "asm!", "target_arch"] {
            assert!(!text.contains(word), "{} uses {word}", path.display());
        }
    }
}

#[test]
fn example_reads_a_trace_with_no_features() {
    let path = source("tests/traces/v1/linux.trace");
    // This compiles the crate afresh, which takes minutes with optimisation.
    let options = "-q --config profile.dev.opt-level=0 --no-default-features";
    let printed = cargo(&format!("run {options} --example count_calls tests/traces/v1/linux.trace"));
    let info = run(Desk::new().command("info --json").arg(path)).exits(0).stdout;
    let info: serde_json::Value = serde_json::from_str(&info).unwrap();
    assert!(printed.starts_with(&format!("{} calls\n", info["calls"])), "{printed}");
    assert_eq!(printed.lines().count(), 11);
}

fn refusal(options: &Options) -> Error {
    Recording::prepare(options).err().expect("the options are refused")
}

#[test]
fn errors_can_be_matched_by_kind_and_name_the_librarys_settings() {
    let error = refusal(&Options::new(source("README.md")));
    assert!(matches!(error, Error::Kernel { cause: KernelError { kind: KernelErrorKind::NotAKernel, .. }, .. }));

    let mut options = Options::new(debian("6.12"));
    options.command = vec!["no-such-command".into()];
    let error = refusal(&options);
    assert!(matches!(&error, Error::Command(cause) if cause.kind == CommandErrorKind::NotFound), "{error:?}");
    assert_eq!(error.exit_status(), 127);

    let mut options = Options::new("builtin");
    options.memory = Some(0);
    let message = refusal(&options).to_string();
    assert!(message.contains("; use `Options::memory` of "), "{message}");

    let message = TraceFile::new(&Desk::new().path("absent/trace")).err().unwrap().to_string();
    assert!(message.ends_with("; choose another place for the `TraceFile`"), "{message}");
}

/// A string literal in the source.
struct Literal {
    text: String,
    /// Whether it is the argument of `reword`.
    is_reworded: bool,
}

/// Adds the string literals of `tokens` to `found`, except those in doc comments and in code for tests.
fn collect_literals(tokens: TokenStream, is_reworded: bool, found: &mut Vec<Literal>) {
    let mut previous = String::new();
    let mut in_test_item = false;
    for token in tokens {
        match &token {
            TokenTree::Group(group) if in_test_item => in_test_item = group.delimiter() != Delimiter::Brace,
            TokenTree::Punct(punct) if punct.as_char() == ';' => in_test_item = false,
            TokenTree::Group(group) => match group.stream().to_string().replace(' ', "").as_str() {
                "cfg(test)" => in_test_item = true,
                attribute if attribute.starts_with("doc=") => {}
                _ => collect_literals(group.stream(), previous == "reword", found),
            },
            TokenTree::Literal(literal) if !in_test_item && literal.to_string().ends_with(['"', '#']) => {
                // A backslash at the end of a line joins it to the next.
                let text = literal.to_string().split("\\\n").map(str::trim_start).collect();
                found.push(Literal { text, is_reworded });
            }
            _ => {}
        }
        previous = if let TokenTree::Ident(name) = token { name.to_string() } else { String::new() };
    }
}

/// Returns what is wrong with the wording of each message in `code`.
fn wording_faults(code: &str, flags: &BTreeSet<String>) -> Vec<String> {
    let mut literals = Vec::new();
    collect_literals(code.parse().unwrap(), false, &mut literals);
    let mut faults = Vec::new();
    for Literal { text, is_reworded } in literals {
        let translated = translate(&text, vocabulary::FLAGS);
        if let Some(flag) = flag_in_message(&text, flags) {
            faults.push(format!("{text} names {flag}"));
        } else if !is_reworded && translated != text {
            faults.push(format!("{text} is not inside reword()"));
        } else if is_reworded && translated.split('`').skip(1).step_by(2).any(|quoted| quoted.contains("::")) {
            faults.push(format!("{text} has a name that src/cli/vocabulary.rs lacks"));
        }
    }
    faults
}

fn flag_in_message<'a>(text: &'a str, flags: &BTreeSet<String>) -> Option<&'a str> {
    // A literal of one word is data, such as an argument for QEMU or a word of the filter in a trace's header.
    if !text.contains(' ') {
        return None;
    }
    for (index, part) in text.split('`').enumerate() {
        let is_another_programs_command = index % 2 == 1 && !part.starts_with("guestgraph") && !part.starts_with('-');
        if !is_another_programs_command && let Some(flag) = words(part).find(|word| flags.contains(*word)) {
            return Some(flag);
        }
    }
    text.contains("`--").then_some("--")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-{}".contains(c))
}

/// Returns the flags of every subcommand, from the script that completes them.
fn command_line_flags() -> BTreeSet<String> {
    let script = Desk::new().run("completions bash").exits(0).stdout;
    let lists = script.lines().filter(|line| line.trim_start().starts_with("opts=\""));
    lists.flat_map(words).filter(|word| word.starts_with('-')).map(String::from).collect()
}

fn rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

#[test]
fn no_message_below_the_command_line_names_a_flag() {
    let flags = command_line_flags();
    let mut faults = Vec::new();
    for name in ["bts", "graph", "guest", "record", "rootfs", "shares", "tracer", "vmm"] {
        for path in rust_files(source(&format!("{name}/src")).as_ref()) {
            let is_test = path.iter().rev().take(2).any(|part| part == "tests" || part == "tests.rs");
            if is_test {
                continue;
            }
            for fault in wording_faults(&fs::read_to_string(&path).unwrap(), &flags) {
                faults.push(format!("{}: {fault}", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "see the guestgraph-wording crate:\n{}", faults.join("\n"));
}

#[test]
fn wording_check_finds_each_kind_of_fault_and_nothing_else() {
    let flags = command_line_flags();
    for code in [
        r#"#[error("give it more with -m")] struct E;"#,
        r#"format!("{name} needs --boot, or more")"#,
        r#"fix("see `guestgraph list --events`")"#,
        r#"fix("give it `-- CMD`")"#,
        r#"fix("leave out `Options::boot`")"#,
        r#"reword("leave out `Options::unheard_of`")"#,
        r#"#[cfg(test)] mod tests; fn f() { fix("use --boot") }"#,
    ] {
        assert_eq!(wording_faults(code, &flags).len(), 1, "{code}");
    }
    for code in [
        r#"reword("leave out `Options::boot`")"#,
        r#"fix("raise `ulimit -l`, or build with -pg")"#,
        r#"args(["-m", "512M"])"#,
        r#"#[cfg(test)] mod tests { fn f() { says("use --boot") } }"#,
    ] {
        assert_eq!(wording_faults(code, &flags), [""; 0], "{code}");
    }
}
