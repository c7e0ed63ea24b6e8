//! Names and arguments are right when a kernel developer runs ordinary programs and asks ordinary questions.

use std::collections::BTreeSet;

use crate::graph::{named, outline};
use crate::harness::{Desk, THUNKS};
use crate::kernels::{ENGINES, assert_healthy, fetch_modules, on_every_kernel};

const PROGRAM: &str = "a-rather-long-program-name";

/// Booting is slow, so one run serves many checks.
fn ordinary_program_is_traced_under_the_right_names(kernel: &str, engine: &str) {
    let desk = Desk::new();
    desk.compile(PROGRAM, "everyday", "");
    fetch_modules(&desk, kernel, &["dm-mod"]);
    let roots = "__x64_sys_mkdir,getname_flags,c_start,do_tcp_setsockopt,*[dm-mod],*[absent],sync_inodes_sb";
    let options = format!(
        "--engine {engine} --cpus 2 --args -D 2 -g {roots} -e sched:sched_waking --copy {PROGRAM} --copy dm-mod.ko"
    );
    let script = format!("./{PROGRAM}; cat /proc/cpuinfo /proc/consoles /proc/crypto >/dev/null; insmod dm-mod.ko");
    let finished = desk.record_script(kernel, &options, &script).exits(0);
    let finished = finished.says("no module absent was loaded").says("no call of 'sync_inodes_sb' was recorded");
    assert_healthy(&desk.ended("exit"));
    let calls = desk.calls();

    let printed = Vec::from_iter(finished.stdout.lines().filter_map(|line| line.strip_prefix("comm: ")));
    assert_eq!(printed, [&PROGRAM[..15], "by-prctl", "by-prctl", "by-proc"]);
    let mut mkdirs = named(&calls, "__x64_sys_mkdir");
    mkdirs.sort_by_key(|call| call.start_ns);
    assert_eq!(Vec::from_iter(mkdirs.iter().map(|call| call.comm.as_deref().unwrap())), printed);
    let report = desk.json(&format!("report --format json -g __x64_sys_mkdir -D 1 --comm {PROGRAM}"));
    assert_eq!(report["calls"], 1);

    // mkdir may go straight to a clone of this function.
    let getname = desk.run("replay -g getname_flags --caller --comm by-proc").exits(0).stdout;
    assert!(getname.contains("<-__x64_sys_mkdir") || getname.contains("<-getname+"), "{getname}");

    let numbers = BTreeSet::from_iter(named(&calls, "c_start").iter().map(|call| call.sympos.unwrap()));
    let rows = desk.json("report --format json -g c_start -D 1");
    assert_eq!((numbers.len(), rows["functions"].as_array().unwrap().len()), (3, 3));
    let last = format!("c_start#{}", numbers.last().unwrap());
    assert!(desk.run(&format!("list -k {kernel} --long {last}")).exits(0).stdout.contains("crypto"));

    let arguments = named(&calls, "do_tcp_setsockopt")[0].args.as_ref().unwrap();
    assert_eq!([&arguments["level"], &arguments["optname"], &arguments["optlen"]], ["6", "1", "4"]);
    assert!(arguments["optval"].starts_with("{0x7f"), "{arguments:?}");

    assert_ne!(desk.json("report --format json -g *[dm-mod]")["calls"], 0);
}
on_every_kernel!(ordinary_program_is_traced_under_the_right_names);

fn kernel_threads_have_the_names_that_proc_gives_them(kernel: &str, engine: &str) {
    let desk = Desk::new();
    // Each of this module's devices has a rescuer thread with a long name.
    fetch_modules(&desk, kernel, &["nbd"]);
    let options = format!("--engine {engine} -l schedule --copy nbd.ko");
    let finished =
        desk.record_script(kernel, &options, "insmod nbd.ko nbds_max=12; sleep 1; grep . /proc/[0-9]*/comm").exits(0);
    let calls = desk.calls();
    let mut long_names = 0;
    for (pid, name) in finished.stdout.lines().filter_map(|line| line.strip_prefix("/proc/")?.split_once("/comm:")) {
        let last_call = calls.iter().rfind(|call| call.pid == pid.parse().ok());
        if let Some(call) = last_call.filter(|_| name.contains("nbd")) {
            assert_eq!(call.comm.as_deref(), Some(name));
            assert!(desk.run(&format!("replay --comm {name}")).exits(0).stdout.contains(&format!("{name}-{pid}")));
            long_names += usize::from(name.len() > 15);
        }
    }
    assert!(long_names > 0, "{}", finished.stdout);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn kernel_threads_have_their_whole_names() {
    for engine in ENGINES {
        kernel_threads_have_the_names_that_proc_gives_them(&crate::kernels::debian("6.12"), engine);
    }
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn task_that_had_an_event_before_its_exec_has_the_new_name_at_the_first_root() {
    let desk = Desk::new();
    desk.compile("mk", "everyday", "");
    let options = "-g __x64_sys_mkdir -D 1 -e sched:sched_waking,raw_syscalls:sys_exit --copy mk";
    desk.record_script(&crate::kernels::debian("6.12"), options, "./mk; true").exits(0);
    assert_eq!(desk.calls()[0].comm.as_deref(), Some("mk"));
    let events = desk.run("dump --comm mk").exits(0).stdout;
    assert!(events.contains("sys_exit: NR 59 = 0"), "execve returns under the new name");
}

#[test]
fn task_that_another_vcpu_renames_has_the_new_name_at_its_next_call() {
    let desk = Desk::new();
    desk.build_variant("kernel", "renamed_from_afar", THUNKS);
    for engine in ENGINES {
        desk.record("kernel", &format!("--engine {engine} --cpus 2 --append scenario=variant -g do_nothing -D 1"))
            .exits(0);
        assert_eq!(
            Vec::from_iter(desk.calls().into_iter().map(|call| call.comm.unwrap())),
            ["name", "Name"],
            "{engine}"
        );
    }
}

#[test]
fn rename_loses_no_return_on_an_interrupt_stack_that_was_set_up_late() {
    let desk = Desk::new();
    desk.build_variant("kernel", "late_interrupt_stack", THUNKS);
    for engine in ENGINES {
        let options = format!("--engine {engine} --append scenario=variant -l kernel_init,renaming_handler,do_nothing");
        desk.record("kernel", &options).exits(0);
        assert_eq!(outline(&desk.calls()), "kernel_init+ .renaming_handler .do_nothing", "{engine}");
    }
}
