//! Compares what is read of a program's system calls with what strace prints in the same run, and with the program's source.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Desk, reported};
use crate::kernels::{assert_healthy, debian};

/// Drops strace's padding, and writes an error as the kernel returns it.
fn normalised(line: &str) -> Option<String> {
    let (call, result) = line.rsplit_once(" = ")?;
    let result =
        result.strip_prefix("-1 ").map_or(result.into(), |error| format!("-{}", error.split(' ').next().unwrap()));
    Some(format!("{} = {result}", call.trim_end()))
}

fn between_marks(lines: &[String]) -> &[String] {
    lines.split(|line| line.starts_with("getppid(")).nth(1).unwrap()
}

fn check_values(calls: &[Value]) {
    let values =
        |name: &str| Vec::from_iter(calls.iter().filter(|call| call["fn"] == name).map(|call| &call["values"]));
    let writes = values("vfs_write");
    for (write, size) in writes.iter().zip([0, 10, 55]) {
        assert!(write["file"] == "/tmp/d/a \"file\"" && write["file->f_inode->i_size"] == size, "{write}");
        assert_eq!(write["current->comm"], "many_syscalls");
    }
    assert_eq!(writes[2]["buf"], "at");
    assert_eq!(values("vfs_mkdir")[0]["dentry"], "/tmp/d");
    // Newer releases have renamed this function.
    let opens = [values("do_filp_open"), values("do_file_open")].concat();
    let created = opens.iter().find(|open| open["pathname"] == "a \"file\"").unwrap();
    assert_eq!(created["retval->f_inode->i_mode"], 0o100_640);
    assert_eq!(opens.iter().find(|open| open["pathname"] == "/etc/x").unwrap()["retval->f_inode->i_mode"], Value::Null);
    assert!(values("inet_bind")[0]["uaddr"].as_str().unwrap().contains("8080"));

    let refused = values("__x64_sys_write").into_iter().filter(|write| write["fd"] == -1);
    let mut expected = vec![Value::Null; 6];
    expected[0] = json!("straddles");
    assert_eq!(Vec::from_iter(refused.map(|write| write["buf"].clone())), expected);
}

fn system_calls_equal_straces(series: &str, engine: &str) {
    let (desk, kernel) = (Desk::new(), debian(series));
    desk.compile("many_syscalls", "many_syscalls", "-static");
    let options = "--args -l __x64_sys_*,vfs_write,vfs_mkdir,do_fil?_open,inet_bind --append iomem=relaxed \
                   --fetch vfs_write:file->f_inode->i_size,current->comm --fetch do_fil?_open:retval->f_inode->i_mode";
    let finished = desk
        .record(&kernel, &format!("--engine {engine} {options} --copy many_syscalls -- strace ./many_syscalls"))
        .exits(0);
    assert_healthy(&desk.ended("exit"));
    assert_eq!(reported(&finished.stdout, "device mapped"), 1);
    assert_eq!(reported(&finished.stdout, "untouched page resident"), 0);

    let mut calls = desk.dump::<Value>("jsonl");
    calls.retain(|call| call["comm"] == "many_syscalls");
    let ours = Vec::from_iter(calls.iter().filter_map(|call| Some(call["syscall"].as_str()?.to_owned())));
    let theirs = Vec::from_iter(finished.stderr.lines().filter_map(normalised));
    let (ours, theirs) = (between_marks(&ours), between_marks(&theirs));
    let differences = Vec::from_iter(ours.iter().zip(theirs).filter(|(ours, theirs)| ours != theirs));
    assert!(differences.is_empty() && ours.len() == theirs.len(), "{differences:#?}");
    let names = BTreeSet::from_iter(ours.iter().map(|line| line.split('(').next()));
    println!("{} calls of {} system calls are equal", ours.len(), names.len());
    assert!(names.len() >= 60);
    check_values(&calls);
}

#[test]
fn linux_6_12_system_calls_equal_straces() {
    system_calls_equal_straces("6.12", "inline");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn linux_6_1_system_calls_equal_straces_with_breakpoints() {
    system_calls_equal_straces("6.1", "breakpoint");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn oldest_and_newest_releases_system_calls_equal_straces() {
    system_calls_equal_straces("releases/5.10", "inline");
    system_calls_equal_straces("releases/6.18", "inline");
    system_calls_equal_straces("releases/newest", "inline");
}
