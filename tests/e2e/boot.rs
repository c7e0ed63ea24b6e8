//! Recording with `--boot`: initcalls, a whole boot, and a kernel that hangs before its console comes up.

use std::collections::BTreeSet;

use crate::graph::{Call, assert_times_nest, named};
use crate::harness::{Desk, Running, run, wait_for};
use crate::kernels::{assert_healthy, debian, log, on_every_kernel};

fn listed(desk: &Desk, kernel: &str) -> BTreeSet<String> {
    run(desk.command("list --boot -k").arg(kernel)).exits(0).stdout.lines().map(String::from).collect()
}

/// Returns the name in a line such as `[    0.1] calling  net_ns_init+0x0/0x140 @ 1`.
fn logged_initcall(line: &str) -> Option<&str> {
    let (_, symbol) = line.split_once("] calling  ")?;
    let (name, _) = symbol.split_once('+')?;
    // The symbol of an ELFv1 function's code starts with a dot.
    Some(name.trim_start_matches('.'))
}

/// The truth is the kernel's own list, which `initcall_debug` logs.
fn every_initcall_with_a_site_is_named_and_timed(kernel: &str, engine: &str) {
    let desk = Desk::new();
    let options = "--cpus 2 --boot -g do_one_initcall,cpu_startup_entry -D 2 --append initcall_debug";
    // The generic kernels' check for W+X pages makes millions of calls without a pause. Whether the guest's watchdogs take
    // that for a lockup depends on the machine's speed.
    let patient = "--append nosoftlockup --append rcupdate.rcu_cpu_stall_suppress=1";
    desk.record(kernel, &format!("--engine {engine} {options} {patient} --append log_buf_len=1M -- true")).exits(0);
    assert_initcalls_are_those_logged(&desk, kernel, 300);
    let info = desk.info();
    assert_eq!(info["engine"], engine);
    assert!(log(&info).iter().any(|line| line.contains("Freeing unused kernel image (initmem)")));
}

/// Checks a trace of `do_one_initcall` and `cpu_startup_entry` on two vCPUs, which has more than `min_count` initcalls.
pub fn assert_initcalls_are_those_logged(desk: &Desk, kernel: &str, min_count: usize) {
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    let listed = listed(desk, kernel);
    assert_healthy(&info);
    assert_times_nest(&calls);

    let logged = log(&info).into_iter().filter_map(logged_initcall);
    // Console initcalls are not called through `do_one_initcall`, and an initcall that has no site cannot be seen.
    let logged: Vec<&str> = logged.filter(|name| listed.contains(*name) && !name.contains("con")).collect();
    let is_initcall = |call: &&Call| call.depth == 1 && !call.irq && call.calling_function() == "do_one_initcall";
    let ours: Vec<&Call> = calls.iter().filter(is_initcall).filter(|call| logged.contains(&&*call.name)).collect();
    assert!(logged.len() > min_count);
    assert_eq!(Vec::from_iter(ours.iter().map(|call| &*call.name)), logged);
    assert!(ours.iter().all(|call| !call.open && !call.inferred && call.pid == Some(1)));
    assert!(ours.iter().any(|call| call.dur_ns > 0));
    assert_eq!(BTreeSet::from_iter(named(&calls, "cpu_startup_entry").iter().map(|call| call.cpu)), [0, 1].into());
}
on_every_kernel!(every_initcall_with_a_site_is_named_and_timed);

fn hang_before_the_console_shows_where_it_is(kernel: &str, engine: &str) {
    let desk = Desk::new();
    // The early console waits for ever for a serial port that is not at this address.
    // Some kernels first write to it in `setup_arch`, and others only in `console_init`.
    let roots = "setup_arch,console_init";
    let options = format!("--engine {engine} --boot -g {roots} --append earlycon=uart8250,io,0x5fb -- true");
    let recorder = Running::start(&mut desk.recorder(kernel, &options));
    wait_for("the hang", || desk.run("stacks").stdout.contains(" early_serial8250_write <-").then_some(()));
    recorder.signal(rustix::process::Signal::INT);
    recorder.finish().exits(130);
    let stacks = desk.run("stacks").exits(0).stdout;
    assert!(stacks.starts_with("vCPU 0: swapper") && stacks.contains("-0, RIP 0xffffffff"), "{stacks}");
    assert!(stacks.contains(" register_console <-") && stacks.contains(" <-start_kernel+"), "{stacks}");
    assert!(log(&desk.ended("interrupted")).iter().any(|line| line.contains("earlycon: uart8250 at I/O port")));
}
on_every_kernel!(hang_before_the_console_shows_where_it_is);

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn clock_is_slowed_although_the_first_hits_came_before_the_kernel_had_one() {
    let desk = Desk::new();
    desk.record(&debian("6.12"), "--engine breakpoint --boot -g e820__memory_setup,__x64_sys_mkdir -- mkdir /x")
        .exits(0);
    assert_eq!(named(&desk.calls(), "e820__memory_setup").len(), 1);
    assert!(desk.ended("exit")["clock_dilation"].as_f64().unwrap() > 1.0);
}

#[test]
fn whole_boot_is_recorded_with_a_gap_only_where_the_kernel_rewrites_all_its_text() {
    let desk = Desk::new();
    desk.record(&debian("6.12"), "--boot --cpus 2 -- true").exits(0);
    let info = desk.ended("exit");
    assert_healthy(&info);
    assert_eq!((&info["engine"], &info["spoiled"], &info["overruns"]), (&"inline".into(), &0.into(), &0.into()));
    assert!(info["calls"].as_u64().unwrap() > 1_000_000);
    let text = desk.run("replay -D 1 --pid 0 --no-irqs").exits(0).stdout;
    assert_eq!(text.matches("the booting kernel rewrites all its text").count(), 2);
    let order = ["setup_arch()", "sched_init()", "console_init()"].map(|name| text.find(name).unwrap());
    assert!(order.is_sorted());
    assert!(log(&info).iter().any(|line| line.contains("Checked W+X mappings: passed")));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn twenty_boots_with_kaslr_give_the_same_names() {
    let desk = Desk::new();
    let mut slides = BTreeSet::new();
    let mut graphs = BTreeSet::new();
    for _ in 0..20 {
        let options = "--boot -g do_one_initcall -D 2 -- head -n 600 /proc/kallsyms";
        let symbols = desk.record(&debian("6.12"), options).exits(0).stdout;
        slides.insert(symbols.lines().find(|line| line.ends_with(" _stext")).unwrap().to_owned());
        let calls = desk.calls().into_iter().filter(|call| !call.irq && call.calling_function() == "do_one_initcall");
        graphs.insert(Vec::from_iter(calls.map(|call| call.name)));
    }
    assert!(slides.len() > 10 && graphs.len() == 1 && graphs.first().unwrap().len() > 300);
}
