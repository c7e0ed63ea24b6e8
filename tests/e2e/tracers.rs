//! The guest's own ftrace, kprobes and tracepoints must work while guestgraph traces it.

use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, source};
use crate::kernels::{assert_healthy, built, debian, on_every_kernel};

/// Returns what `tracers.sh` printed under the heading `== NAME`.
fn section<'a>(output: &'a str, name: &str) -> &'a str {
    output.split("== ").find_map(|section| section.strip_prefix(name)?.strip_prefix('\n')).unwrap()
}

fn guests_tracers_work_and_ours_carries_on(kernel: &str, engine: &str) {
    let desk = Desk::new();
    std::fs::copy(source("tests/e2e/programs/tracers.sh"), desk.path("tracers.sh")).unwrap();
    let output = desk.record(kernel, &format!("--engine {engine} -g __x64_sys_mkdir -- ./tracers.sh")).exits(0).stdout;
    let section = |name| section(&output, name);
    assert!(section("function").contains("vfs_mkdir <-do_mkdirat"), "{output}");
    assert!(section("function_graph").contains("do_mkdirat() {") && section("function_graph").contains("vfs_mkdir()"));
    assert!(
        section("kprobes").contains("entry: (vfs_mkdir+") && section("kprobes").contains("<- vfs_mkdir)"),
        "{output}"
    );
    assert!(section("kprobes").contains("copied: (do_mkdirat+"), "{output}");
    let backtrace = Vec::from_iter(section("kprobes").lines().filter_map(|line| line.strip_prefix(" => ")));
    assert!(
        backtrace.windows(3).any(|frames| frames == ["vfs_mkdir", "do_mkdirat", "__x64_sys_mkdir"]),
        "{backtrace:?}"
    );
    assert!(section("tracepoint").contains("sys_mkdir(pathname"), "{output}");

    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert!(calls.iter().all(|call| !call.open && !call.inferred));
    for (name, caller) in [("do_mkdirat", "__x64_sys_mkdir"), ("vfs_mkdir", "do_mkdirat")] {
        assert_eq!(Vec::from_iter(named(&calls, name).iter().map(|call| call.calling_function())), [caller; 11]);
    }
    assert_eq!(info["unprobed"], serde_json::json!([]));
    assert!(desk.run("replay").stdout.contains("# gap: no call is seen to begin while the guest's ftrace rewrites"));

    let patches = desk.json("report --patches --format json");
    let patches = patches["patches"].as_array().unwrap();
    let has = |writer: &str, target: &str| {
        let fields = [("task", "tracers.sh-"), ("writer", writer), ("target", target)];
        patches
            .iter()
            .any(|patch| fields.iter().all(|(field, start)| patch[field].as_str().unwrap().starts_with(start)))
    };
    assert!(has("ftrace_modify_all_code+", "vfs_mkdir+") && has("text_poke_bp_batch+", "enqueue_"));
}
on_every_kernel!(guests_tracers_work_and_ours_carries_on, quick with breakpoints too);

/// The kernel copies the instruction at a kprobe, and later the ones after it. Those must be its own, and not a springboard.
#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn guests_kprobe_works_on_instructions_that_a_detour_has_moved() {
    let desk = Desk::new();
    let script = "cd /sys/kernel/tracing; mount -t tracefs nodev .; cd $PWD; mkdir /before
                  echo 'p:moved vfs_mkdir' >kprobe_events; echo 1 >events/kprobes/enable; mkdir /first; sleep 1; mkdir /optimised
                  echo 0 >events/kprobes/enable; grep -c moved: trace; echo >kprobe_events; sleep 1; mkdir /after";
    assert_eq!(desk.record_script(&built("defconfig"), "-g __x64_sys_mkdir", script).exits(0).stdout, "2\n");
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_eq!(named(&calls, "do_mkdirat").len(), 4);
    assert!(named(&calls, "vfs_mkdir").len() == 2 && info["gaps"].as_u64() > Some(0), "{info:#}");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn both_trace_every_function_at_once() {
    let desk = Desk::new();
    let script = "cd /sys/kernel/tracing; mount -t tracefs nodev .; cd $PWD; echo function_graph >current_tracer; \
                  mkdir /under; echo 0 >tracing_on; grep -c vfs_mkdir trace; echo nop >current_tracer; mkdir /after";
    desk.record_script(&debian("6.12"), "--engine inline -g __x64_sys_mkdir", script).exits(0);
    assert_healthy(&desk.ended("exit"));
    let calls = desk.calls();
    assert!(named(&calls, "vfs_mkdir").len() == 2 && calls.iter().all(|call| !call.open && !call.inferred));
}
