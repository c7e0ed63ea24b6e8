//! Runs the commands of the recipes in docs/recipes.md as they stand there, and checks that each gives its answer.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::harness::{BINARY, Desk, run, source};
use crate::kernels::debian;

/// Runs the first block of commands under `heading`, and returns what the last of them prints.
fn follow(desk: &Desk, heading: &str) -> String {
    let manual = std::fs::read_to_string(source("docs/recipes.md")).unwrap();
    let (_, recipe) = manual.split_once(&format!("\n## {heading}\n")).unwrap();
    let block = recipe.split("```").nth(1).unwrap().replace("\\\n", "");
    let commands = Vec::from_iter(block.lines().filter_map(|line| line.strip_prefix("$ ")));
    assert!((1..=3).contains(&commands.len()), "{block}");

    for (name, version) in [("vmlinuz", "6.12"), ("vmlinuz-6.1", "6.1")] {
        symlink(debian(version), desk.path(name)).unwrap();
    }
    let path =
        format!("{}:{}:/usr/sbin", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let outputs = commands.iter().map(|line| {
        let line = line.replace("guestgraph record", "guestgraph record --timeout 900s");
        run(Command::new("sh").current_dir(desk.path("")).env("PATH", &path).args(["-ec", &line])).exits(0).stdout
    });
    Vec::from_iter(outputs).pop().unwrap()
}

#[test]
fn slow_fsync_is_followed_to_jbd2() {
    let desk = Desk::new();
    let answer = follow(&desk, "Why is this fsync slow?");
    assert!(answer.starts_with("__x64_sys_fsync in dd-"), "{answer}");
    // Which waits are long enough for the text, and whether jbd2 preempts the task before that waits, is up to the machine.
    let waits = crate::waits::explain(&desk, "__x64_sys_fsync")["waits"].to_string();
    assert!(waits.contains("\"jbd2_log_wait_commit\"") && waits.contains("\"jbd2/vda-8\""), "{waits}");
}

#[test]
fn rare_failing_write_is_caught_with_the_place_where_its_error_starts() {
    let desk = Desk::new();
    desk.compile("writer", "rare_fault", "-static");
    let answer = follow(&desk, "One write in 100,000 fails");
    let origins = Vec::from_iter(answer.lines().filter(|line| line.contains("<== -EFAULT starts here")));
    assert!(origins.len() == 1 && origins[0].contains("generic_perform_write"), "{answer}");
    desk.ended("trigger");
}

#[test]
fn regression_between_two_kernels_is_in_the_order_of_time_and_has_renamed_functions_paired() {
    let desk = Desk::new();
    let answer = follow(&desk, "What made this kernel slower?");
    assert!(answer.starts_with("CHANGE") && answer.contains("SELF DIFFERENCE"), "{answer}");

    let report = desk.json("report old.trace --diff new.trace --no-irq-time --format json");
    let functions =
        Vec::from_iter(report["differences"].as_array().unwrap().iter().filter(|row| row["kind"] == "function"));
    assert!(functions.iter().map(|row| row["self_difference_ns"].as_i64().unwrap().abs()).rev().is_sorted());
    assert!(
        functions.iter().any(|row| row["name"] == "kmem_cache_alloc_noprof" && row["old_name"] == "kmem_cache_alloc")
    );
    assert!(functions.iter().all(|row| row["name"] != "kmem_cache_alloc"));
}
