//! "The guest traces too."

use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, source};
use crate::kernels::{assert_healthy, debian, on_every_kernel};

fn guests_tracers_work_and_ours_carries_on(kernel: &str, engine: &str) {
    let desk = Desk::new();
    std::fs::copy(source("tests/e2e/programs/tracers.sh"), desk.path("tracers.sh")).unwrap();
    let output = desk.record(kernel, &format!("--engine {engine} -g __x64_sys_mkdir -- ./tracers.sh")).exits(0).stdout;
    let under = |name: &str| output.split("== ").find_map(|it| it.strip_prefix(name)?.strip_prefix('\n')).unwrap();
    assert!(under("function").contains("vfs_mkdir <-do_mkdirat"), "{output}");
    assert!(under("function_graph").contains("do_mkdirat() {") && under("function_graph").contains("vfs_mkdir()"));
    assert!(under("kprobes").contains("entry: (vfs_mkdir+") && under("kprobes").contains("<- vfs_mkdir)"), "{output}");
    assert!(under("kprobes").contains("copied: (do_mkdirat+"), "{output}");
    let backtrace = Vec::from_iter(under("kprobes").lines().filter_map(|line| line.strip_prefix(" => ")));
    assert!(backtrace.windows(3).any(|it| it == ["vfs_mkdir", "do_mkdirat", "__x64_sys_mkdir"]), "{backtrace:?}");
    assert!(under("tracepoint").contains("sys_mkdir(pathname"), "{output}");

    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert!(calls.iter().all(|call| !call.open && !call.inferred));
    for (name, caller) in [("do_mkdirat", "__x64_sys_mkdir"), ("vfs_mkdir", "do_mkdirat")] {
        assert_eq!(Vec::from_iter(named(&calls, name).iter().map(|it| it.calling_function())), [caller; 11]);
    }
    assert_eq!(info["unprobed"], serde_json::json!([]));
    assert!(desk.run("replay").stdout.contains("# gap: no call is seen to begin while the guest's ftrace rewrites"));

    let patches = desk.json("report --patches --format json");
    let patches = patches["patches"].as_array().unwrap();
    let has = |writer: &str, target: &str| {
        let is = |patch: &serde_json::Value, field: &str, start| patch[field].as_str().unwrap().starts_with(start);
        patches.iter().any(|it| is(it, "task", "tracers.sh-") && is(it, "writer", writer) && is(it, "target", target))
    };
    assert!(has("ftrace_modify_all_code+", "vfs_mkdir+") && has("text_poke_bp_batch+", "enqueue_"));
}
on_every_kernel!(guests_tracers_work_and_ours_carries_on);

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
