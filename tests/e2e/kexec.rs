//! A guest that starts a second kernel, which has no root and so panics.

use crate::graph::named;
use crate::harness::{Desk, Finished};
use crate::kernels::{ENGINES, debian, log};

fn record(desk: &Desk, options: &str, script: &str) -> Finished {
    let kernel = debian("6.12");
    desk.compile("kexec", "kexec", "");
    let options = format!("{options} --copy kexec --copy {kernel}:/next");
    let finished = desk.record_script(&kernel, &options, script).exits(126);
    assert_eq!(log(&desk.info()).iter().filter(|line| line.contains("Linux version")).count(), 2);
    finished.says("started another kernel with kexec").says("Unable to mount root fs")
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kexec_ends_the_recording_and_the_next_kernels_panic_is_reported() {
    let desk = Desk::new();
    let script = "./kexec /next 'console=ttyS0 panic=-1'";
    for engine in ENGINES {
        record(&desk, &format!("--engine {engine} -g __x64_sys_reboot"), script);
        let info = desk.ended("kexec");
        assert_eq!((&info["after_kexec"], &info["gaps"]), (&"panic".into(), &1.into()));
        assert!(named(&desk.calls(), "machine_kexec")[0].open);
    }
    record(&desk, "--engine none", script);
    assert_eq!(desk.ended("kexec")["after_kexec"], "panic");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn crash_kernel_runs_to_its_end_and_both_panics_are_reported() {
    let desk = Desk::new();
    let script = "./kexec /next 'console=ttyS0 panic=-1' crash; echo c >/proc/sysrq-trigger";
    record(&desk, "-m 1G --append crashkernel=256M -g write_sysrq_trigger", script).says("sysrq triggered crash");
    assert_eq!(desk.ended("panic")["after_kexec"], "panic");
}
