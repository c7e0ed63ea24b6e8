//! Faults of the emulated host, in QEMU or in its own kernel, that must not reach a trace unnoticed.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, Running, run};
use crate::kernels::{ENGINES, assert_healthy, cached, debian};

/// QEMU can inject an interrupt twice when its CPU is woken with none pending. That is rare, but every pause does it.
#[test]
fn no_interrupt_comes_twice_however_often_qemu_is_paused() {
    let desk = Desk::new();
    desk.script("qemu", "#!/bin/sh\nexec qemu-system-x86_64 \"$@\" -qmp unix:qmp,server=on,wait=off\n");
    let mut recorder = desk.recorder(&debian("6.12"), "--host emulated -- sh -c");
    recorder.arg("while :; do :; done & echo busy; read line").env("GUESTGRAPH_QEMU", "./qemu");
    let mut recorder = Running::with(&mut recorder, |command| command.stdin(Stdio::piped()));
    recorder.await_output("busy");

    let monitor = UnixStream::connect(desk.path("qmp")).unwrap();
    monitor.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let mut answers = BufReader::new(&monitor).lines().map(Result::unwrap).filter(|line| line.contains("\"return\""));
    let mut tell = |command: &str| {
        writeln!(&monitor, r#"{{"execute": "{command}"}}"#).unwrap();
        answers.next().unwrap();
    };
    tell("qmp_capabilities");
    for _ in 0..2000 {
        tell("stop");
        tell("cont");
        std::thread::sleep(Duration::from_millis(2));
    }
    recorder.type_in("\n");
    assert!(!recorder.finish().exits(0).stderr.contains("twice"));
    assert_healthy(&desk.ended("exit"));
    let calls = desk.calls();
    let ticks = Vec::from_iter(calls.iter().filter(|call| call.name == "hrtimer_interrupt"));
    assert!(ticks.len() > 100 && ticks.iter().all(|tick| !tick.inferred));
}

#[test]
fn host_kernel_that_cannot_prevent_double_interrupts_is_used_with_a_warning() {
    let desk = Desk::new();
    let without_tracefs = r#"args+=("${arg/console=/initcall_blacklist=tracefs_init console=}")"#;
    desk.script(
        "qemu",
        &format!("#!/bin/bash\nfor arg; do {without_tracefs}; done\nexec qemu-system-x86_64 \"${{args[@]}}\"\n"),
    );
    let mut recorder = desk.recorder("builtin:pattern", "--host emulated");
    run(recorder.env("GUESTGRAPH_QEMU", "./qemu")).exits(0).says("QEMU may give the guest an interrupt twice");
    assert_ne!(desk.ended("poweroff")["calls"], 0);
}

/// The machine's own QEMU, which the other tests use, is 7.2 on Debian 12.
#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn emulated_host_works_with_a_new_qemu() {
    let desk = Desk::new();
    let unpacked = format!("{}qemu/usr/bin/qemu-system-x86_64", cached(""));
    let qemu = if std::fs::exists(&unpacked).unwrap() { &unpacked } else { "qemu-system-x86_64" };
    for engine in ENGINES {
        let options = format!("--host emulated --engine {engine} --cpus 2 -g __x64_sys_mkdir -- mkdir /x");
        run(desk.recorder(&debian("6.12"), &options).env("GUESTGRAPH_QEMU", qemu)).exits(0);
        assert_healthy(&desk.ended("exit"));
        assert_eq!(named(&desk.calls(), "vfs_mkdir").len(), 1);
    }
}

/// The emulated host's Linux is told that its TSC is unstable, and its KVM then acts as it would on such hardware.
#[test]
fn unstable_tsc_is_noticed() {
    let desk = Desk::new();
    let unstable = r#"args+=("${arg/tsc=reliable/tsc=unstable}")"#;
    desk.script(
        "qemu",
        &format!("#!/bin/bash\nfor arg; do {unstable}; done\nexec qemu-system-x86_64 \"${{args[@]}}\"\n"),
    );
    let mut recorder = desk.recorder("builtin:calls", "--host emulated --cpus 2");
    run(recorder.env("GUESTGRAPH_QEMU", "./qemu")).exits(0).says("TSC does not keep step");
    assert_times_nest(&desk.calls());
    assert_eq!(desk.ended("poweroff")["vm_exits"].as_u64().map(|exits| exits > 1000), Some(true));
}
