//! Kernels that were built without the function tracer and without BTF, as `scripts/build-kernel` has them.

use std::collections::{BTreeSet, HashSet};

use crate::ftrace::{Node, ROUNDS, SYSCALLS, Tree, parse_trees, without_slab_refills};
use crate::graph::{Call, assert_times_nest, named};
use crate::harness::Desk;
use crate::kernels::{ENGINES, assert_healthy, built, slow_tests};

/// Stepping is slow, so it sees only this many rounds of each system call.
const STEPPED_ROUNDS: usize = 4;
/// Forks, files, and a TCP connection over loopback.
const LOAD: &str = "for round in 1 2 3 4 5; do mkdir /$round; cp /bin/busybox /$round; ls -l /$round | wc -l; rm -r /$round; done
                    ip link set lo up; echo served | nc -l -p 7000 & until nc 127.0.0.1 7000 </dev/null; do sleep 1; done; wait";

/// The guest's shell prints its own pid, and `exec` keeps that.
fn mkdir_has_its_graph_its_pid_and_its_name(kernel: &str, engine: &str) {
    let desk = Desk::new();
    let options = format!("--engine {engine} --cpus 2 -g __x64_sys_mkdir");
    let pid = desk.record_script(&built(kernel), &options, "echo $$; exec /bin/mkdir /x").exits(0).stdout;
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert_eq!(info["engine"], engine);
    let [call] = named(&calls, "vfs_mkdir")[..] else { panic!("{calls:?}") };
    assert_eq!((call.pid, call.comm.as_deref(), call.inferred), (pid.trim().parse().ok(), Some("mkdir"), false));
    assert!(call.calling_function().contains("mkdir") && !named(&calls, "strncpy_from_user").is_empty(), "{call:?}");
}

#[test]
fn small_kernel_has_its_graph_its_pids_and_its_names_under_both_engines() {
    ENGINES.into_iter().for_each(|engine| mkdir_has_its_graph_its_pid_and_its_name("bare", engine));
}

fn boot_and_module_are_traced_whole(kernel: &str) {
    let (desk, tree) = (Desk::new(), built(kernel));
    desk.shell(&format!("cp '{tree}/fs/binfmt_misc.ko' ."));
    let script =
        "insmod binfmt_misc.ko; mkdir /m; mount -t binfmt_misc none /m; cat /m/status; umount /m; rmmod binfmt_misc";
    let output = desk.record_script(&tree, "--engine inline --boot --copy binfmt_misc.ko", script).exits(0).stdout;
    assert_eq!(output, "enabled\n");
    assert_healthy(&desk.ended("exit"));
    let calls = desk.dump::<Call>("jsonl -g bm_status_read*,do_one_initcall -D 1");
    assert!(named(&calls, "do_one_initcall").len() > 50);
    let read = named(&calls, "bm_status_read")[0];
    assert_eq!(
        (read.module.as_deref(), read.comm.as_deref(), read.inferred),
        (Some("binfmt_misc"), Some("cat"), false)
    );
}

#[test]
fn small_kernels_boot_and_its_module_are_traced_whole() {
    boot_and_module_are_traced_whole("bare");
}

fn boot_and_load_with_every_function_armed_log_no_warning(kernel: &str, cpus: u16) {
    let desk = Desk::new();
    // These watchdogs only say that the machine is slow.
    let unwatched = "--append nosoftlockup --append rcupdate.rcu_cpu_stall_suppress=1";
    let options = format!("--engine inline --boot --cpus {cpus} --timeout 40m {unwatched}");
    let output = desk.record_script(&built(kernel), &options, LOAD).exits(0).stdout;
    assert!(output.ends_with("served\n"), "{output}");
    let info = desk.ended("exit");
    assert_healthy(&info);
    assert_eq!((&info["warnings"], &info["unprobed"]), (&serde_json::Value::Null, &serde_json::json!([])));
    let report = desk.run("report").exits(0).stdout;
    for function in [" kernel_clone", " vfs_write", " tcp_sendmsg", " do_one_initcall"] {
        assert!(report.contains(function), "{function}");
    }
}

/// A C function is what the kernel's ELF symbols call a function, unless it comes from an assembly file.
fn nearly_all_c_functions_are_traceable(kernel: &str) {
    let (desk, tree) = (Desk::new(), built(kernel));
    let functions_in = |files: &str| {
        let line = format!(
            "cd '{tree}'; objdump -t {files} | awk '/ F \\.[a-z.]*text[a-z.]*\\t/ && !/ \\.(init|exit)\\./ {{ print $NF }}'"
        );
        desk.shell(&line).lines().map(String::from).collect::<BTreeSet<_>>()
    };
    let assembly = functions_in("$(find arch/x86 -name '*.S' | sed 's/S$/o/' | xargs ls 2>/dev/null)");
    let is_c_function = |name: &&String| {
        let made_by_tools = name.starts_with("__pfx_") || name.starts_with("__SCT__") || name.contains(".cold");
        !made_by_tools && !assembly.contains(*name)
    };
    let list = |option: &str| desk.run(&format!("list -k {tree} {option}")).exits(0).stdout;
    let (traceable, untraceable) = (list(""), list("--untraceable"));
    let traceable = HashSet::<&str>::from_iter(traceable.lines());
    let with_reason = HashSet::<&str>::from_iter(untraceable.lines().map(|line| line.split_once(' ').unwrap().0));
    // Several names can stand for one function, as for a system call, and it is listed under one of them.
    let all = functions_in("vmlinux");
    let listed =
        all.iter().filter(is_c_function).filter(|name| traceable.contains(&***name) || with_reason.contains(&***name));
    let (yes, no): (Vec<_>, Vec<_>) = listed.partition(|name| traceable.contains(&***name));
    let addresses = desk.shell(&format!(
        "objdump -t '{tree}/vmlinux' | awk '/ F \\.text\\t/ && !/__pfx_|\\.cold/ {{ print $1 }}' | sort -u | wc -l"
    ));
    let addresses: usize = addresses.trim().parse().unwrap();
    println!("{kernel}: {} traceable and {} not, by name, with {addresses} functions in .text", yes.len(), no.len());
    assert!(yes.len() * 100 >= (yes.len() + no.len()) * 95);
    assert!((list("").lines().count() + untraceable.lines().count()) >= addresses, "a function is in neither list");
}

/// Leaves out the functions that are not `kept`, and moves their callees up.
fn only(tree: &Tree, kept: &HashSet<&str>) -> Tree {
    let mut stack = Vec::new();
    let mut rest = Tree::new();
    for node in without_slab_refills(tree) {
        stack.truncate(node.depth);
        // A trace numbers a function only if it has another of the same name.
        let name = node.name.split('#').next().unwrap();
        let is_kept = kept.contains(name);
        if is_kept {
            rest.push(Node { depth: stack.iter().filter(|&&is_kept| is_kept).count(), name: name.into() });
        }
        stack.push(is_kept);
    }
    rest
}

/// The stepped run has no probe and no detour. Slow paths come and go, so one of its trees has to be one of each engine's.
fn graph_equals_what_stepping_sees(kernel: &str, stepping_host: &str) {
    let (desk, tree) = (Desk::new(), built(kernel));
    // What a sleep does in the scheduler and in the timers depends on how slowly the guest runs.
    let roots = &SYSCALLS[1..];
    let filter = format!("-g {}", roots.join(","));
    desk.compile("syscalls", "syscalls", "-static");
    let listed = desk.run(&format!("list -k {tree}")).exits(0).stdout;
    let probed = HashSet::from_iter(listed.lines());
    let trees = || {
        let text = desk.run(&format!("replay --no-irqs {filter}")).exits(0).stdout;
        Vec::from_iter(parse_trees(&text, |_| false).iter().map(|tree| only(tree, &probed)))
    };

    let options = format!(
        "--host {stepping_host} --engine none --control socket --timeout 40m {filter} -- ./syscalls {STEPPED_ROUNDS} wait"
    );
    let mut recorder = desk.controlled(&mut desk.recorder(&tree, &options));
    recorder.await_output("ready\n");
    desk.ctl("attach --source step");
    recorder.type_in("\n");
    recorder.await_output("ended\n");
    desk.ctl("detach");
    recorder.type_in("\n");
    recorder.finish().exits(0);
    assert_eq!(desk.ended("exit")["branch_gaps"], 0);
    let stepped = trees();
    assert_eq!(stepped.len(), roots.len() * STEPPED_ROUNDS);

    for engine in ENGINES {
        let rounds = if engine == "inline" { ROUNDS } else { STEPPED_ROUNDS };
        desk.record(&tree, &format!("--engine {engine} --timeout 40m {filter} -- ./syscalls {rounds}")).exits(0);
        let ours = trees();
        for root in roots {
            let [ours, stepped] =
                [&ours, &stepped].map(|trees| Vec::from_iter(trees.iter().filter(|tree| tree[0].name == *root)));
            let (last, last_stepped) = (ours[ours.len() - 1], stepped[STEPPED_ROUNDS - 1]);
            let same = last.iter().zip(last_stepped).take_while(|(ours, stepped)| ours == stepped).count();
            let [here, there] =
                [last, last_stepped].map(|tree| &tree[same.saturating_sub(3)..tree.len().min(same + 3)]);
            assert!(
                ours.iter().any(|tree| stepped.contains(tree)),
                "{engine} has {here:?} in {root}, and stepping {there:?}"
            );
            println!("{kernel}, {engine}: {root} has {} calls", last.len());
        }
    }
}

fn everything_works(kernel: &str) {
    ENGINES.into_iter().for_each(|engine| mkdir_has_its_graph_its_pid_and_its_name(kernel, engine));
    boot_and_module_are_traced_whole(kernel);
}

slow_tests! {
    defconfig_has_pids_and_names: mkdir_has_its_graph_its_pid_and_its_name("defconfig", "inline");
    defconfig_is_nearly_all_traceable: nearly_all_c_functions_are_traceable("defconfig");
    defconfig_logs_no_warning: boot_and_load_with_every_function_armed_log_no_warning("defconfig", 2);
    defconfig_equals_stepping: graph_equals_what_stepping_sees("defconfig", "auto");
    syzbot_has_pids_and_names: mkdir_has_its_graph_its_pid_and_its_name("syzbot", "inline");
    syzbot_is_nearly_all_traceable: nearly_all_c_functions_are_traceable("syzbot");
    // The emulated host has one CPU, and the traced ticks of two such vCPUs would take nearly all of it.
    syzbot_logs_no_warning: boot_and_load_with_every_function_armed_log_no_warning("syzbot", 1);
    // Under KVM, stepping through KASAN and lockdep would take hours.
    syzbot_equals_stepping: graph_equals_what_stepping_sees("syzbot", "qemu");
    small_kernel_equals_stepping: graph_equals_what_stepping_sees("bare", "auto");
    kernel_without_smp_works: everything_works("uniprocessor");
    kernel_from_clang_works: boot_and_module_are_traced_whole("clang");
    kernel_with_thin_lto_and_kcfi_works: everything_works("clang-lto-cfi");
}
