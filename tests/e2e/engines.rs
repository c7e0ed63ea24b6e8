//! The inline engine, beside the breakpoint engine and under stress.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use guestgraph::control::Control;
use guestgraph::{Engine, Filter, Options, Recording, Streams};
use guestgraph_guest::{Image, Kernel};

use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::{Desk, Running, wait_for};
use crate::kernels::{ENGINES, assert_healthy, debian};

const THUNKS: &str = "-mfunction-return=thunk-extern";

fn reported(console: &str, name: &str) -> usize {
    console.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).unwrap()
}

#[test]
fn both_give_the_same_graph_with_and_without_a_branch_tracer() {
    let desk = Desk::new();
    for options in ["", "--branches step", "-g zigzag,walk_path --branches step", "-n walk_path -D 4 --retval"] {
        let [inline, breakpoint] = ENGINES.map(|engine| {
            desk.record("builtin:pattern", &format!("--cpus 1 --engine {engine} {options}")).exits(0);
            assert_eq!(desk.ended("poweroff")["engine"], engine);
            let calls = desk.calls();
            (outline(&calls), Vec::from_iter(calls.into_iter().map(|it| (it.caller, it.pid, it.comm, it.source))))
        });
        assert!(inline.0.contains("do_nothing"));
        assert_eq!(inline, breakpoint, "{options}");
    }
}

#[test]
fn probes_keep_every_register_and_flag_and_the_guests_return_thunk() {
    let desk = Desk::new();
    desk.build_variant("kernel", "faithful", THUNKS);
    for options in
        ["none", "breakpoint", "inline", "inline --args --retval --inline-buffer 1K", "inline --host emulated"]
    {
        let console = desk.record("kernel", &format!("--cpus 1 --append scenario=variant --engine {options}")).exits(0);
        // An entry's trampoline returns too.
        let returns = if options.contains("inline") { 200 } else { 100 };
        assert_eq!(["thunked", "changed"].map(|it| reported(&console.stdout, it)), [returns, 0], "{options}");
        assert_eq!(named(&desk.calls(), "do_nothing").len(), if options == "none" { 0 } else { 100 });
    }
}

#[test]
fn breakpoint_hit_takes_one_ioctl_and_no_allocation() {
    let desk = Desk::new();
    desk.build_variant("kernel", "many_calls", THUNKS);
    desk.compile("counting", "-shared -fPIC -o counting.so");
    let mut recorder = desk.recorder("kernel", "--cpus 1 --append scenario=variant --engine breakpoint -l do_nothing");
    let counts = crate::harness::run(recorder.env("LD_PRELOAD", desk.path("counting.so"))).exits(0).stdout;
    assert_eq!(desk.ended("poweroff")["calls"], 100_000);
    // The rest are for starting, and for each chunk.
    assert!((200_000..202_000).contains(&reported(&counts, "ioctls")), "{counts}");
    assert!(reported(&counts, "allocations") < 10_000, "{counts}");
}

/// Checks that each call of `hanoi` from elsewhere that returned has all its calls, and says how many there were.
fn count_whole_towers(calls: &[Call]) -> usize {
    fn tower(discs: usize, depth: usize) -> Vec<(usize, &'static str)> {
        let half = if discs == 0 { Vec::new() } else { tower(discs - 1, depth + 1) };
        let between = (discs > 0).then_some((depth + 1, "move_disc"));
        [(depth, "hanoi")].into_iter().chain(half.clone()).chain(between).chain(half).collect()
    }
    let mut count = 0;
    for task in by_task(calls).into_values() {
        let task: Vec<&Call> = task.into_iter().filter(|call| !call.irq).collect();
        let is_top = |call: &Call| call.name == "hanoi" && call.calling_function() != "hanoi" && !call.open;
        for (index, top) in task.iter().enumerate().filter(|(_, call)| is_top(call)) {
            let inside = task[index + 1..].iter().take_while(|call| call.depth > top.depth);
            let found = Vec::from_iter([top].into_iter().chain(inside).map(|call| (call.depth, &*call.name)));
            assert!((2..=4).any(|discs| found == tower(discs, top.depth)), "{found:?}");
            count += 1;
        }
    }
    count
}

#[test]
fn ring_of_one_kib_loses_nothing_in_a_storm_of_interrupts_and_nmis() {
    let desk = Desk::new();
    desk.build_variant("kernel", "storm", THUNKS);
    for options in ["--host native", "--host native --args --retval", "--host emulated"] {
        let words = format!("--cpus 2 --append scenario=variant --engine inline --inline-buffer 1K {options}");
        let console = desk.record("kernel", &words).exits(0).stdout;
        let (calls, info) = (desk.calls(), desk.ended("poweroff"));
        assert_eq!([&info["spoiled"], &info["inferred"], &info["overruns"]], [0; 3]);
        assert!(info["vm_exits"].as_u64().unwrap() > 10, "the rings fill");
        assert_eq!(count_whole_towers(&calls), 800);
        assert_eq!(named(&calls, "handle_nmi").len(), reported(&console, "nmis"));
        assert_eq!(named(&calls, "handle_irq").len(), reported(&console, "interrupts"));
        assert!(reported(&console, "nmis") > 0 && reported(&console, "interrupts") > 0);
        assert_times_nest(&calls);
    }
}

/// A file that stalls once, just after the header. It ends the run when it has had more chunks than can wait for it.
struct SlowDisk {
    file: File,
    writes: usize,
    interrupt: Arc<AtomicBool>,
}

impl Write for SlowDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writes += 1;
        std::thread::sleep(Duration::from_secs(if self.writes == 3 { 8 } else { 0 }));
        self.interrupt.store(self.writes > 16, Ordering::Relaxed);
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn slow_disk_makes_the_guest_wait_and_loses_nothing() {
    let (desk, mut options) = (Desk::new(), Options::new("builtin:forever"));
    (options.engine, options.inline_buffer, options.timeout) =
        (Engine::Inline, Some(4096), Some(Duration::from_secs(400)));
    let (file, interrupt) = (File::create(desk.path("guestgraph.trace")).unwrap(), Arc::default());
    let mut streams = Streams::new(SlowDisk { file, writes: 0, interrupt: Arc::clone(&interrupt) });
    streams.interrupt = interrupt;
    Recording::prepare(&options).unwrap().run(streams).unwrap();
    assert_eq!(desk.ended("interrupted")["inferred"], 0);
    let calls = desk.dump::<Call>("jsonl --raw-time");
    assert!(count_whole_towers(&calls) > 0);
    let mut starts = Vec::from_iter(calls.iter().map(|call| call.start_ns));
    starts.sort_unstable();
    assert!(starts.windows(2).any(|pair| pair[1] - pair[0] > 1_000_000_000), "the guest never waited");
}

#[test]
fn durations_are_corrected_and_can_be_split() {
    let desk = Desk::new();
    for engine in ENGINES {
        desk.record("builtin:calls", &format!("--engine {engine}")).exits(0);
        let info = desk.ended("poweroff");
        assert!(info["probe_cost_ns"].as_u64().unwrap() > 0);
        let [raw, corrected, awake, on_cpu] = ["--raw-time", "", "--no-sleep-time", "--no-sleep-time --no-irq-time"]
            .map(|options| {
                let mut calls = desk.dump::<Call>(&format!("jsonl {options}"));
                assert_times_nest(&calls);
                assert!(calls.iter().all(|call| call.start_ns + call.dur_ns <= info["end_ns"].as_u64().unwrap()));
                calls.retain(|call| !call.irq);
                calls.sort_by_key(|call| call.task);
                calls
            });
        for (((raw, corrected), awake), on_cpu) in raw.iter().zip(&corrected).zip(&awake).zip(&on_cpu) {
            assert!(corrected.dur_ns < raw.dur_ns || corrected.open || corrected.inferred, "{corrected:?} {raw:?}");
            assert_eq!(awake.dur_ns, corrected.dur_ns - corrected.sleep_ns);
            assert_eq!(on_cpu.dur_ns, awake.dur_ns - corrected.irq_ns);
        }
        assert!(named(&corrected, "sleep_ticks").iter().all(|call| call.sleep_ns > 0));
        assert!(named(&corrected, "raise_nmi")[0].irq_ns > 0);
        let split = desk.run("replay --split-time").exits(0).stdout;
        assert!(split.contains(" us asleep */") && split.contains(" us in interrupts */"));
    }
}

#[test]
fn auto_falls_back_and_says_why_and_inline_by_name_is_refused() {
    let desk = Desk::new();
    for (flags, why) in [("-gbtf", "returns have no room for a probe"), (THUNKS, "without BTF")] {
        desk.build_kernel("kernel", &format!("-pg -mfentry -mrecord-mcount {flags}"));
        desk.record("kernel", "").exits(0).says("using the breakpoint engine: ").says(why);
        assert_eq!(desk.ended("poweroff")["engine"], "breakpoint");
        desk.record("kernel", "--engine inline").exits(125).says(why).says("use --engine breakpoint");
    }
}

#[test]
fn linux_keeps_its_mitigations_and_subtrees_that_sleep_and_migrate_make_no_exits() {
    let desk = Desk::new();
    desk.compile("migrate", "-o migrate");
    let options = "--engine inline --cpus 2 --append pti=on --append retbleed=unret --copy migrate \
                   -g __x64_sys_nanosleep,__x64_sys_sched_setaffinity";
    desk.record_script(&debian("6.12"), options, "grep -qw pti /proc/cpuinfo; ./migrate 3 100").exits(0);
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_eq!(calls.iter().filter(|call| call.depth == 0).count(), 600);
    assert!(calls.iter().all(|call| !call.inferred && !call.open));
    assert!(info["vm_exits"].as_u64().unwrap() < 10, "{}", info["vm_exits"]);
    assert_eq!(info["clock_dilation"], 1.0);
}

/// What stays probed until recording ends, whatever the filter: it follows tasks' lives.
const FOLLOWED: [&str; 3] = ["schedule_tail", "do_task_dead", "finish_task_switch"];
/// The kernel writes the address of a hash table into these, which differs from boot to boot.
const ITS_OWN: [&str; 4] = ["___d_drop", "__d_lookup", "__d_rehash", "d_alloc_parallel"];

#[test]
fn ten_armings_under_load_leave_a_healthy_guest_and_its_own_text() {
    armings_under_load_leave_a_healthy_guest_and_its_own_text(10);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn two_hundred_armings_under_load_leave_a_healthy_guest_and_its_own_text() {
    armings_under_load_leave_a_healthy_guest_and_its_own_text(200);
}

fn armings_under_load_leave_a_healthy_guest_and_its_own_text(armings: usize) {
    let (desk, kernel) = (Desk::new(), debian("6.12"));
    desk.compile("text", "-o text");
    let machine = "--cpus 2 --append nokaslr --copy text";
    let to_file = |name| Stdio::from(File::create(desk.path(name)).unwrap());
    let mut untraced = desk.recorder(&kernel, &format!("{machine} --engine none -- ./text"));
    Running::with(&mut untraced, |it| it.stdout(to_file("untraced"))).finish().exits(0);

    let script = "work() { until [ -e stop ]; do echo $1 | cat >$1; [ $(cat $1) = $1 ]; done; }; \
                  work a & a=$!; work b & b=$!; read line; touch stop; wait $a; wait $b; ./text";
    let mut recorder = desk.recorder(&kernel, &format!("{machine} --engine inline --control socket -n * -- sh -ec"));
    let mut recorder = Running::with(recorder.arg(script), |it| it.stdin(Stdio::piped()).stdout(to_file("traced")));
    wait_for("the control socket", || desk.path("socket").exists().then_some(()));
    let (control, mut nothing) = (Control::connect(desk.path("socket")), Filter::default());
    nothing.hidden.push("*".into());
    for _ in 0..armings {
        let calls = control.status().unwrap().calls;
        control.set_filter(Filter::default()).unwrap();
        wait_for("calls", || (control.status().unwrap().calls > calls).then_some(()));
        control.set_filter(nothing.clone()).unwrap();
    }
    recorder.type_in("\n");
    recorder.finish().exits(0);
    let info = desk.ended("exit");
    assert_healthy(&info);
    assert_eq!(info["spoiled"], 0);

    let kernel = Kernel::read(&Image::parse(std::fs::read(kernel).unwrap()).unwrap()).unwrap();
    let [untraced, traced] = ["untraced", "traced"].map(|name| std::fs::read(desk.path(name)).unwrap());
    assert!(traced.len() == untraced.len() && traced.len() > 10 << 20);
    // So do the hooks, and the returns after which a task has a new name.
    let renames = kernel.exits().unwrap().directly_reachable_from(kernel.functions().named("__set_task_comm"));
    let hooks = kernel.hooks().iter().map(|(_, site)| site.address).chain(kernel.spare_text());
    let kept = Vec::from_iter(hooks.chain(renames.iter().map(|site| site.address)));
    assert!(kept.len() < 40, "{}", kept.len());
    let is_ours = |address: u64| kept.iter().any(|&site| (site..site + 7).contains(&address));
    let changed =
        (kernel.text().start..).zip(untraced.iter().zip(&traced)).filter(|(at, (a, b))| a != b && !is_ours(*at));
    let name = |(address, _)| kernel.functions()[kernel.functions().at(address).unwrap()].name().split('.').next();
    let changed: BTreeSet<&str> = changed.filter_map(name).collect();
    assert!(
        changed.iter().all(|name| FOLLOWED.contains(name) || ITS_OWN.iter().any(|it| name.starts_with(it))),
        "{:?}",
        Vec::from_iter(changed.iter().take(30))
    );
}
