//! The options of `record` and `ctl`, with workloads whose calls are known.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Guest, on_every_guest};
use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::{reported, wait_for};
use crate::kernels::{assert_healthy, log};

fn without_interrupts(calls: Vec<Call>) -> Vec<Call> {
    calls.into_iter().filter(|call| !call.irq).collect()
}

fn whole_run_has_every_task_by_pid_and_name(guest: &Guest) {
    let desk = guest.desk();
    let output =
        guest.record(&desk, "--cpus 2 --inline-buffer 4K", "run ./steps pid; sleep 100; mkdir /x").exits(0).stdout;
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert_eq!([&info["overruns"], &info["gaps"]], [0; 2]);
    let exits = named(&calls, "do_exit");
    let child = exits.iter().find(|call| call.pid == Some(reported(&output, "pid") as u32)).unwrap();
    assert_eq!(child.comm.as_deref(), Some("steps"));
    assert_eq!(named(&calls, "vfs_mkdir").iter().map(|call| call.irq).collect::<Vec<_>>(), [false]);
    let ticks = named(&calls, "hrtimer_interrupt");
    assert!(!ticks.is_empty() && ticks.iter().all(|call| call.irq));

    // Only the calls that a task exits in have no return.
    for task in by_task(&calls).into_values() {
        let inferred = Vec::from_iter(task.into_iter().filter(|call| call.inferred));
        let is_one_stack = inferred.iter().enumerate().all(|(depth, call)| call.depth == depth);
        let exits = inferred.is_empty() || inferred.iter().any(|call| call.name == "do_task_dead");
        assert!(is_one_stack && exits, "{}", outline(inferred));
    }
}
on_every_guest!(whole_run_has_every_task_by_pid_and_name);

fn filters_keep_what_they_name(guest: &Guest) {
    let desk = guest.desk();
    let record = |filter: &str| {
        guest.record(&desk, filter, "mkdir /x").exits(0);
        without_interrupts(desk.calls())
    };
    assert_eq!(outline(&record("-l do_mkdirat,vfs_mkdir")), "do_mkdirat .vfs_mkdir");
    let calls = record("-g do_mkdirat -n filename_create -D 2");
    assert!(calls[0].name == "do_mkdirat" && calls[1..].iter().all(|call| call.depth == 1), "{}", outline(&calls));
    assert!(named(&calls, "vfs_mkdir").len() == 1 && named(&calls, "filename_create").is_empty());
}
on_every_guest!(filters_keep_what_they_name);

fn values_are_those_that_the_program_passes(guest: &Guest) {
    let desk = guest.desk();
    let fetch = if guest.has_btf { "--fetch vfs_mkdir:dentry->d_name.len,dir->i_sb->s_magic" } else { "" };
    let options = format!("-l {},do_mkdirat,vfs_mkdir --args --retval {fetch}", guest.syscall("mkdir"));
    guest.record(&desk, &options, "mkdir /seven77; -mkdir /seven77").exits(0);
    let text = desk.run("replay").exits(0).stdout;
    let expected: &[&str] = if guest.has_btf {
        // The last number is TMPFS_MAGIC.
        &["\"/seven77\", 0750) = -EEXIST", "dfd=AT_FDCWD, name=\"/seven77\"", "d_name.len=7", "s_magic=16914836"]
    } else {
        &["do_mkdirat(r3=0xffffffffffffff9c, ", "r5=0x1e8,", "= 0xffffffffffffffef"]
    };
    assert!(expected.iter().all(|part| text.contains(part)), "{text}");
}
on_every_guest!(values_are_those_that_the_program_passes);

fn frames(stack: &Value) -> Vec<&str> {
    stack["frames"].as_array().unwrap().iter().map(|frame| frame["fn"].as_str().unwrap()).collect()
}

fn panic_is_traced_to_its_end_in_a_small_window(guest: &Guest) {
    let desk = guest.desk();
    let finished = guest.record(&desk, "--cpus 2 --ring 4K", "say before; sleep 600; write /proc/sysrq-trigger c");
    assert_eq!(finished.exits(126).says("sysrq triggered crash").says(" sysrq_handle_crash <-").stdout, "before\n");
    let info = desk.ended("panic");
    assert!(info["window_began_ns"].is_u64() && log(&info).iter().any(|line| line.contains("Kernel panic")));
    let stacks = desk.json("stacks --json");
    let panicking = stacks.as_array().unwrap().iter().find(|stack| frames(stack).contains(&"vfs_write")).unwrap();
    assert_eq!((&frames(panicking)[..2], &panicking["comm"]), (&["panic", "sysrq_handle_crash"][..], &"steps".into()));
    assert!(panicking["symbol"].as_str().unwrap().contains("panic+"), "{panicking}");
}
on_every_guest!(panic_is_traced_to_its_end_in_a_small_window);

fn time_limit_ends_a_boot_that_hangs_and_says_where(guest: &Guest) {
    let desk = guest.desk();
    // The kernel waits for ever for a root that does not come. A slow machine may not get that far.
    let words = "--host qemu --timeout 8s --boot -g prepare_namespace --append root=/dev/absent --append rootwait";
    desk.record(&guest.kernel, words).exits(124).says("the time limit ran out");
    desk.ended("timeout");
    assert!(desk.json("stacks --json")[0]["rip"].is_u64());
    assert!(desk.calls().iter().all(|call| call.depth > 0 || call.open));
}
on_every_guest!(time_limit_ends_a_boot_that_hangs_and_says_where, quick on arm64_6_1; slow on ppc64le_6_1 ppc64le_6_12 arm64_6_12 x86_6_12);

fn modules_are_traced_as_they_come_and_go(guest: &Guest) {
    let desk = guest.desk();
    let steps = "run modprobe dummy numdummies=1; run modprobe -r dummy; run modprobe dummy numdummies=2";
    guest.record(&desk, "--cpus 2 -g *[dummy]", steps).exits(0);
    let calls = desk.calls();
    assert_healthy(&desk.ended("exit"));
    assert_times_nest(&calls);
    assert!(calls.iter().all(|call| !call.open && !call.inferred));
    let counts = ["dummy_init_module", "dummy_dev_init"].map(|name| named(&calls, name).len());
    assert_eq!(counts, [2, 3]);
    assert_eq!(named(&calls, "dummy_dev_init")[0].module.as_deref(), Some("dummy"));
    assert_eq!(named(&calls, "dummy_init_module")[0].calling_function(), "do_one_initcall");
}
on_every_guest!(modules_are_traced_as_they_come_and_go);

fn control_changes_the_filter_and_attaches_tracers(guest: &Guest) {
    let desk = guest.desk();
    let steps = "mkdir /a; say first; wait; mkdir /b; say second; wait; mkdir /c; say third; wait; mkdir /d";
    let options = "--cpus 2 --control socket --hold -g vfs_mkdir -D 1";
    let mut recorder = desk.controlled(&mut guest.recorder(&desk, options, steps));
    let status = || serde_json::from_str::<Value>(&desk.ctl("status --json")).unwrap();
    assert_eq!((&status()["held"], &status()["calls"]), (&true.into(), &0.into()));
    desk.ctl("go");
    recorder.await_output("first");
    desk.ctl("filter -g do_mkdirat");
    desk.run("ctl socket attach --source pt").exits(125).says("QEMU emulates the guest's CPU");
    assert_eq!(desk.ctl("attach"), "1\n2\n");
    recorder.type_in("on\n");

    recorder.await_output("second");
    let records = || (0..2).map(|vcpu| status()["vcpus"][vcpu]["tracers"][0]["records"].as_u64().unwrap()).sum::<u64>();
    wait_for("branch records", || (records() > 100).then_some(()));
    desk.ctl("detach");
    desk.ctl("pause");
    recorder.type_in("on\n");
    recorder.await_output("third");
    desk.ctl("resume");
    recorder.type_in("on\n");
    recorder.finish().exits(0);

    assert_healthy(&desk.ended("exit"));
    let calls = desk.calls();
    assert_eq!(outline(&calls), "vfs_mkdir do_mkdirat do_mkdirat");
    let branches = desk.branches();
    let into = |name: &str| {
        let calls_it = |symbol: &String| symbol.split('+').next() == Some(name);
        branches.iter().filter(|branch| branch.kind == "call" && branch.to_sym.as_ref().is_some_and(calls_it)).count()
    };
    assert_eq!(into("vfs_mkdir"), 1);
    assert!(BTreeSet::from_iter(branches.iter().map(|branch| branch.vcpu)).contains(&calls[1].cpu));
}
on_every_guest!(control_changes_the_filter_and_attaches_tracers);

#[test]
fn what_a_kernel_with_no_btf_lacks_is_refused_with_the_reason() {
    let guest = Guest::new("6.1-ppc64le");
    let desk = guest.desk();
    for options in ["-e sched:sched_switch", "--fetch vfs_mkdir:dentry->d_name.len"] {
        assert!(guest.record(&desk, options, "pid").says("BTF").status > Some(0));
    }
}
