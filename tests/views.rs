//! Checks that every view prints, byte for byte, what the last release printed for the traces in tests/traces/v1,
//! except where that was wrong.
//!
//! tests/views/README.md describes the data, and how to make it again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use guestgraph::graph::pattern::glob;

const TRACES: [&str; 3] = ["branches", "linux", "window"];
/// If this variable is set, it names the binary from which the expected output is made again.
const REFERENCE_VARIABLE: &str = "GUESTGRAPH_VIEWS_FROM";
/// If this variable is set, the corrected output is made again from the code under test.
const CORRECT_VARIABLE: &str = "GUESTGRAPH_VIEWS_CORRECT";
const COMPRESSION_LEVEL: i32 = 20;
const MAX_FAILURES_SHOWN: usize = 10;

#[derive(PartialEq)]
struct Output {
    status: i32,
    stdout: Vec<u8>,
}

fn test_data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

/// Returns the lines of one `[section]` of cases.txt.
fn section(name: &str) -> Vec<&'static str> {
    let heading = format!("[{name}]");
    let lines: Vec<&str> = include_str!("views/cases.txt")
        .lines()
        .skip_while(|line| *line != heading)
        .skip(1)
        .take_while(|line| !line.is_empty())
        .filter(|line| !line.starts_with('#'))
        .collect();
    assert!(!lines.is_empty(), "cases.txt has no section {heading}");
    lines
}

/// Returns every command line to run on `trace`.
fn cases(trace: &str) -> Vec<String> {
    let filters = [section("filters"), section(&format!("filters {trace}.trace"))].concat();
    let mut cases = Vec::new();
    for view in section("views") {
        cases.push(format!("{view} {trace}.trace"));
        cases.extend(filters.iter().map(|filter| format!("{view} {filter} {trace}.trace")));
    }
    for prefix in ["", "damaged-", "truncated-"] {
        cases.extend(section("commands").iter().map(|command| format!("{command} {prefix}{trace}.trace")));
    }
    // A few commands are also among the views.
    let mut seen = BTreeSet::new();
    cases.retain(|case| seen.insert(case.clone()));
    cases
}

/// Makes a directory with the script, the traces, and a damaged and a truncated copy of each trace.
fn working_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let write = |name: String, bytes: &[u8]| fs::write(directory.path().join(name), bytes).unwrap();
    write("print.rhai".into(), include_bytes!("views/print.rhai"));
    for trace in TRACES {
        let mut bytes = fs::read(test_data(&format!("traces/v1/{trace}.trace"))).unwrap();
        write(format!("{trace}.trace"), &bytes);
        write(format!("truncated-{trace}.trace"), &bytes[..bytes.len() - 1]);
        let first_records_chunk = bytes.windows(4).position(|window| window == b"GGCR").unwrap();
        bytes[first_records_chunk + 25] ^= 0xff;
        write(format!("damaged-{trace}.trace"), &bytes);
    }
    directory
}

fn run(binary: &Path, case: &str, directory: &Path) -> Output {
    let output = Command::new(binary).args(case.split(' ')).current_dir(directory).output().unwrap();
    let status = output.status.code().unwrap_or_else(|| panic!("`{case}` ended with {}", output.status));
    Output { status, stdout: output.stdout }
}

fn save_expected(path: &Path, reference: &Path, cases: &[String], directory: &Path) {
    let mut text = Vec::new();
    for case in cases {
        let Output { status, stdout } = run(reference, case, directory);
        writeln!(text, "$ {case}\n{status} {}", stdout.len()).unwrap();
        text.extend(stdout);
    }
    fs::write(path, zstd::bulk::compress(&text, COMPRESSION_LEVEL).unwrap()).unwrap();
}

fn load_expected(path: &Path) -> BTreeMap<String, Output> {
    let text = zstd::decode_all(fs::File::open(path).unwrap()).unwrap();
    let mut rest = &text[..];
    let mut expected = BTreeMap::new();
    while !rest.is_empty() {
        let mut next_line = || (&mut rest).lines().next().unwrap().unwrap();
        let case = next_line().strip_prefix("$ ").unwrap().to_owned();
        let numbers = next_line();
        let (status, len) = numbers.split_once(' ').unwrap();
        let stdout = rest.split_off(..len.parse().unwrap()).unwrap().to_vec();
        expected.insert(case, Output { status: status.parse().unwrap(), stdout });
    }
    expected
}

/// Describes the first difference between two outputs that are not equal.
fn first_difference(expected: &Output, found: &Output) -> String {
    if expected.status != found.status {
        return format!("the exit status is {}, not {}", found.status, expected.status);
    }
    let common = expected.stdout.iter().zip(&found.stdout).take_while(|(left, right)| left == right).count();
    let index = expected.stdout[..common].iter().filter(|&&byte| byte == b'\n').count();
    let line = |output: &Output| match output.stdout.split_inclusive(|&byte| byte == b'\n').nth(index) {
        Some(line) => line.escape_ascii().to_string(),
        None => "(the end of the output)".into(),
    };
    format!("line {} differs\n  expected: {}\n     found: {}", index + 1, line(expected), line(found))
}

fn assert_views_unchanged(trace: &str) {
    let directory = working_directory();
    let cases = cases(trace);
    let path = test_data(&format!("views/{trace}.zst"));
    if let Some(reference) = std::env::var_os(REFERENCE_VARIABLE) {
        save_expected(&path, &fs::canonicalize(reference).unwrap(), &cases, directory.path());
    }
    let mut expected = load_expected(&path);
    assert!(
        expected.len() == cases.len() && cases.iter().all(|case| expected.contains_key(case)),
        "cases.txt and {trace}.zst list different cases; see tests/views/README.md"
    );

    let binary = Path::new(env!("CARGO_BIN_EXE_guestgraph"));
    let corrected_path = test_data(&format!("views/{trace}.corrected.zst"));
    if std::env::var_os(CORRECT_VARIABLE).is_some() {
        let mut changed = cases.clone();
        changed.retain(|case| run(binary, case, directory.path()) != expected[case]);
        save_expected(&corrected_path, binary, &changed, directory.path());
    }
    for (case, output) in load_expected(&corrected_path) {
        assert!(
            section("corrected").iter().any(|pattern| glob(pattern, &case)),
            "cases.txt gives no reason to correct `{case}`"
        );
        assert_eq!(output.status, expected[&case].status, "{case}");
        expected.insert(case, output);
    }

    let mut failures = Vec::new();
    for case in &cases {
        let found = run(binary, case, directory.path());
        if found != expected[case] {
            failures.push(format!("guestgraph {case}: {}", first_difference(&expected[case], &found)));
        }
    }
    let shown = failures[..failures.len().min(MAX_FAILURES_SHOWN)].join("\n");
    assert!(failures.is_empty(), "{} of {} cases differ:\n{shown}", failures.len(), cases.len());
}

#[test]
fn views_of_a_trace_with_branches_and_patches_are_unchanged() {
    assert_views_unchanged("branches");
}

#[test]
fn views_of_a_linux_trace_with_values_and_events_are_unchanged() {
    assert_views_unchanged("linux");
}

#[test]
fn views_of_a_flight_recorders_window_are_unchanged() {
    assert_views_unchanged("window");
}

#[test]
fn every_sample_trace_is_covered() {
    let paths = fs::read_dir(test_data("traces/v1")).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<String> =
        paths.filter_map(|name| Some(name.to_str()?.strip_suffix(".trace")?.to_owned())).collect();
    names.sort();
    assert_eq!(names, TRACES);
}
