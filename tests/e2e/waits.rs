//! `why` names causes that were planted, in Linux.

use serde_json::Value;

use crate::harness::{Desk, reported, run};
use crate::kernels::{debian, on_every_kernel};

/// Nine tenths of how long each cause in `causes.c` lasts by the guest's clock, which never runs faster than the host's. A cause can
/// begin just before the task that suffers from it has left its CPU.
const PLANTED_NS: u64 = 270_000_000;
/// What `slow_disk.c` adds to a flush.
const FLUSH_NS: u64 = 200_000_000;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value}"))
}

/// Explains the slowest call of `function`, and checks that its parts sum to the duration which the other views have.
pub fn explain(desk: &Desk, function: &str) -> Value {
    let why = desk.json(&format!("why {function} --json"));
    let [running, irq, runnable, blocked] =
        ["running_ns", "irq_ns", "runnable_ns", "blocked_ns"].map(|part| number(&why[part]));
    assert_eq!(running + irq + runnable + blocked, why["dur_ns"], "{why:#}");
    assert_eq!(
        why["waits"].as_array().unwrap().iter().map(|wait| number(&wait["dur_ns"])).sum::<u64>(),
        runnable + blocked
    );

    let report = desk.json(&format!("report -l {function} --format json"));
    assert_eq!(report["functions"][0]["max_ns"], why["dur_ns"]);
    if why["candidates"] == 1 {
        assert_eq!(
            [&report["functions"][0]["runnable_ns"], &report["functions"][0]["blocked_ns"]],
            [runnable, blocked]
        );
    }
    why
}

fn has_frame(holder: &Value, function: &str) -> bool {
    holder["stack"].as_array().unwrap().iter().any(|name| name.as_str().unwrap().contains(function))
}

/// Checks that the longest wait of `waiter` is in `function` and has most of the planted time, and returns who ended it.
#[track_caller]
fn waker<'a>(waiter: &'a Value, function: &str, least_ns: u64) -> &'a Value {
    let wait = &waiter["waits"][0];
    assert!(has_frame(wait, function) && number(&wait["blocked_ns"]) >= least_ns, "{waiter:#}");
    &wait["waker"]
}

/// Checks that `task` slept for the planted time, until a timer woke it.
#[track_caller]
fn assert_slept(task: &Value, comm: &str) {
    assert!(task["comm"] == comm && task["irq"] == false, "{task:#}");
    let timer = waker(task, "nanosleep", PLANTED_NS);
    // With PREEMPT_RT a thread runs the timers, and the interrupt wakes that.
    let interrupt = if timer["comm"] == "ktimers/0" { &timer["waits"][0]["waker"] } else { timer };
    assert!(has_frame(timer, "hrtimer_wakeup") && interrupt["irq"] == true, "{timer:#}");
}

fn assert_names_the_causes(desk: &Desk, stdout: &str) {
    let lock = explain(desk, "*_sys_flock");
    assert_slept(waker(&lock, "flock", PLANTED_NS), "holder");

    let chain = explain(desk, "*_sys_readv");
    let middle = waker(&chain, "pipe_read", PLANTED_NS);
    assert!(middle["comm"] == "middle" && has_frame(middle, "pipe_write"), "{chain:#}");
    assert_slept(waker(middle, "pipe_read", PLANTED_NS), "source");

    let hogged = explain(desk, "*_sys_pselect6");
    let rival = &hogged["waits"][0]["ran_instead"][0];
    assert!(number(&hogged["runnable_ns"]) >= PLANTED_NS && rival["comm"] == "hog", "{hogged:#}");

    // The guest has timed each call by its own clock, around the whole system call.
    if desk.info()["clock_dilation"].as_f64().unwrap() < 1.001 {
        for (why, cause) in [(lock, "lock"), (chain, "chain"), (hogged, "hog")] {
            assert!(number(&why["dur_ns"]) as f64 <= 1010.0 * reported(stdout, cause) as f64, "{why:#}");
        }
    }
}

fn default_recording_has_the_causes(kernel: &str, engine: &str) {
    let desk = Desk::new();
    desk.compile("causes", "causes", "-static");
    // Under breakpoints a recording of everything takes minutes.
    let filter = if engine == "inline" { "" } else { "-n *rcu_*,*_spin_*,*pte*,*folio*,*page*,*mem*,*psi*,update_*" };
    let finished = desk.record(kernel, &format!("--engine {engine} {filter} -- ./causes")).exits(0);
    assert_names_the_causes(&desk, &finished.stdout);
}
on_every_kernel!(default_recording_has_the_causes);

#[test]
fn wakers_give_the_same_causes_from_a_few_kept_calls_on_two_vcpus() {
    let desk = Desk::new();
    desk.compile("causes", "causes", "-static");
    let roots = "-g __x64_sys_flock,__x64_sys_readv,__x64_sys_pselect6 -D 1";
    let finished =
        desk.record(&debian("6.1"), &format!("--host qemu --cpus 2 {roots} -t 100ms --wakers -- ./causes")).exits(0);
    assert_eq!(desk.calls().len(), 3);
    assert_names_the_causes(&desk, &finished.stdout);

    desk.record(&debian("6.1"), &format!("--host qemu {roots} -- ./causes")).exits(0);
    let why = desk.run("why __x64_sys_readv --json").exits(0).says("record with --wakers").stdout;
    assert_eq!(serde_json::from_str::<Value>(&why).unwrap()["blocked_ns"], Value::Null);
    desk.run("report --sort blocked").exits(2).says("record with --wakers");
    desk.run("why __x64_sys_raedv").exits(2).says("did you mean __x64_sys_readv?");
    desk.run("why guestgraph.trace __x64_sys_readv --at 1ms").exits(2).says("the nearest lasts from");

    let text = desk.run("replay -T -l __x64_sys_flock").exits(0).stdout;
    let first = text.lines().find(|line| line.contains("__x64_sys_flock")).unwrap();
    let why = desk.json(&format!("why __x64_sys_flock --json --at {}", first.split('|').next().unwrap()));
    assert_eq!(why["comm"], "holder");
}

#[test]
fn fsync_on_a_slow_disk_waits_for_jbd2_which_waits_for_the_disks_interrupt() {
    let desk = Desk::new();
    desk.compile("slow.so", "slow_disk", "-shared -fPIC");
    desk.shell("PATH=$PATH:/usr/sbin; mke2fs -Fqt ext4 disk 16M");
    let mut recorder = desk.recorder(&debian("6.12"), "--host qemu --disk disk -- busybox sh -ec");
    recorder
        .arg("mkdir /m; mount /dev/vda /m; echo x | dd of=/m/file conv=fsync")
        .env("LD_PRELOAD", desk.path("slow.so"));
    run(&mut recorder).exits(0);

    let why = explain(&desk, "__x64_sys_fsync");
    let find = |holder: &Value, function| {
        let waits = holder["waits"].as_array().unwrap();
        waits.iter().find(|wait| has_frame(wait, function) && !wait["waker"].is_null()).unwrap().clone()
    };
    let commit = find(&why, "jbd2_log_wait_commit");
    assert!(commit["waker"]["comm"] == "jbd2/vda-8" && number(&commit["dur_ns"]) >= FLUSH_NS, "{why:#}");
    let disk = &find(&commit["waker"], "__wait_on_buffer")["waker"];
    assert!(disk["irq"] == true && has_frame(disk, "virtblk_done"), "{why:#}");
}

#[test]
fn hard_interrupts_can_be_hidden_without_the_networks_receive_work() {
    let desk = Desk::new();
    let script = "ip link set lo up; ping -c 1 127.0.0.1; usleep 20000";
    desk.record_script(&debian("6.12"), "--host qemu -e irq:softirq_entry", script).exits(0);
    let has = |options: &str, text: &str| desk.run(&format!("replay {options}")).exits(0).stdout.contains(text);
    let found = |options| [" icmp_rcv()", " hrtimer_interrupt()", "softirq_entry:"].map(|text| has(options, text));
    assert_eq!(found(""), [true, true, true]);
    assert_eq!(found("--no-irqs")[..2], [false, false]);
    assert_eq!(found("--no-hard-irqs"), [true, false, true]);
    assert_eq!(found("--no-events -n hrtimer_interrupt"), [true, false, false]);
    assert_eq!(found("-l hrtimer_*"), [false, true, true]);
}
