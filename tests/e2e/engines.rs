//! Compares the inline engine with the breakpoint engine, and puts it under stress.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use guestgraph::control::Control;
use guestgraph::{Engine, Filter, Options, Recording, Streams};
use guestgraph_guest::{Image, Kernel, linux};

use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::{Desk, NO_DETOURS, Running, THUNKS, on_both_hosts, reported, run, wait_for};
use crate::kernels::{ENGINES, assert_healthy, debian};

#[test]
fn both_give_the_same_graph_with_and_without_a_branch_tracer() {
    let desk = Desk::new();
    for options in ["", "--branches step", "-g zigzag,walk_path --branches step", "-n walk_path -D 4 --retval"] {
        let [inline, breakpoint] = ENGINES.map(|engine| {
            desk.record("builtin:pattern", &format!("--cpus 1 --engine {engine} {options}")).exits(0);
            assert_eq!(desk.ended("poweroff")["engine"], engine);
            let calls = desk.calls();
            let shape = outline(&calls);
            assert!(shape.contains("do_nothing"));
            let origins: Vec<_> =
                calls.into_iter().map(|call| (call.caller, call.pid, call.comm, call.source)).collect();
            (shape, origins)
        });
        assert_eq!(inline, breakpoint, "{options}");
    }
}

fn probes_keep_every_register_and_flag_and_the_guests_return_thunk(host: &str) {
    let desk = Desk::new();
    desk.build_variant("kernel", "faithful", THUNKS);
    let engines: &[&str] = match host {
        "native" => &["none", "breakpoint", "inline", "inline --args --retval --inline-buffer 1K"],
        _ => &["inline"],
    };
    for options in engines {
        let words = format!("--host {host} --cpus 1 --append scenario=variant --engine {options}");
        let console = desk.record("kernel", &words).exits(0);
        // The inline engine's entry trampoline also returns through the thunk.
        let returns = if options.contains("inline") { 200 } else { 100 };
        assert_eq!(reported(&console.stdout, "thunked"), returns, "{options}");
        assert_eq!(reported(&console.stdout, "changed"), 0, "{options}");
        assert!(*options == "inline" || reported(&console.stdout, "scratched") == 0, "{options}");
        assert_eq!(named(&desk.calls(), "do_nothing").len(), if *options == "none" { 0 } else { 100 });
    }
}
on_both_hosts!(probes_keep_every_register_and_flag_and_the_guests_return_thunk);

#[test]
fn breakpoint_hit_takes_one_ioctl_and_no_allocation() {
    let desk = Desk::new();
    desk.build_variant("kernel", "many_calls", THUNKS);
    desk.compile("counting.so", "counting", "-shared -fPIC");
    let mut recorder = desk.recorder("kernel", "--cpus 1 --append scenario=variant --engine breakpoint -l do_nothing");
    let counts = run(recorder.env("LD_PRELOAD", desk.path("counting.so"))).exits(0).stdout;
    assert_eq!(desk.ended("poweroff")["calls"], 10_000);
    // Each call makes two hits. The margins allow for start-up, and for the buffers that grow to the size of a chunk.
    assert!((20_000..20_200).contains(&reported(&counts, "ioctls")), "{counts}");
    assert!((1..100).contains(&reported(&counts, "exits that allocated")), "{counts}");
}

/// Returns the depth and name of each call that `hanoi` makes for a tower of `discs`, its own call included.
fn tower(discs: usize, depth: usize) -> Vec<(usize, &'static str)> {
    let mut calls = vec![(depth, "hanoi")];
    if discs > 0 {
        calls.extend(tower(discs - 1, depth + 1));
        calls.push((depth + 1, "move_disc"));
        calls.extend(tower(discs - 1, depth + 1));
    }
    calls
}

/// Checks that no call is missing under any outermost `hanoi` that has returned, and counts those outermost calls.
fn count_whole_towers(calls: &[Call]) -> usize {
    let mut count = 0;
    for mut task in by_task(calls).into_values() {
        task.retain(|call| !call.irq);
        for (index, root) in task.iter().enumerate() {
            if root.name != "hanoi" || root.calling_function() == "hanoi" || root.open {
                continue;
            }
            let descendants = task[index + 1..].iter().take_while(|call| call.depth > root.depth);
            let mut found = vec![(root.depth, &*root.name)];
            found.extend(descendants.map(|call| (call.depth, &*call.name)));
            assert!((2..=4).any(|discs| found == tower(discs, root.depth)), "{found:?}");
            count += 1;
        }
    }
    count
}

fn ring_of_one_kib_loses_nothing_in_a_storm_of_interrupts_and_nmis(host: &str) {
    let desk = Desk::new();
    desk.build_variant("kernel", "storm", THUNKS);
    let variations: &[&str] = if host == "native" { &["", "--args --retval"] } else { &[""] };
    for options in variations {
        let words =
            format!("--host {host} --cpus 2 --append scenario=variant --engine inline --inline-buffer 1K {options}");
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
on_both_hosts!(ring_of_one_kib_loses_nothing_in_a_storm_of_interrupts_and_nmis);

/// A file that stalls once, just after the header, and interrupts the run once the recorder's queue has had to drain.
struct SlowDisk {
    file: File,
    writes: usize,
    interrupt: Arc<AtomicBool>,
}

impl SlowDisk {
    const STALL: Duration = Duration::from_secs(8);
    /// The first write after the header.
    const STALLED_WRITE: usize = 3;
    /// This is more chunks than the recorder can queue.
    const WRITES_BEFORE_INTERRUPT: usize = 16;
}

impl Write for SlowDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writes += 1;
        if self.writes == Self::STALLED_WRITE {
            std::thread::sleep(Self::STALL);
        }
        self.interrupt.store(self.writes > Self::WRITES_BEFORE_INTERRUPT, Ordering::Relaxed);
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn slow_disk_makes_the_guest_wait_and_loses_nothing() {
    let (desk, mut options) = (Desk::new(), Options::new("builtin:forever"));
    options.engine = Engine::Inline;
    options.inline_buffer = Some(4096);
    options.timeout = Some(Duration::from_secs(400));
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
                assert!(calls.iter().all(|call| call.end_ns() <= info["end_ns"].as_u64().unwrap()));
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
        assert!(split.contains(" us off CPU */") && split.contains(" us in interrupts */"));
    }
}

#[test]
fn auto_falls_back_and_says_why_and_inline_by_name_is_refused() {
    let desk = Desk::new();
    for (flags, why) in [(&*format!("-gbtf {NO_DETOURS}"), "returns have no room for a probe"), (THUNKS, "has no BTF")]
    {
        desk.build_kernel("kernel", &format!("-pg -mfentry -mrecord-mcount {flags}"));
        desk.record("kernel", "").exits(0).says("using the breakpoint engine: ").says(why);
        assert_eq!(desk.ended("poweroff")["engine"], "breakpoint");
        desk.record("kernel", "--engine inline").exits(125).says(why).says("use --engine breakpoint");
    }
}

#[test]
fn linux_keeps_its_mitigations_and_subtrees_that_sleep_and_migrate_make_no_exits() {
    let desk = Desk::new();
    desk.compile("migrate", "migrate", "");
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

/// These functions stay probed until recording ends, whatever the filter, because they follow each task's life.
const ALWAYS_PROBED: [&str; 3] = ["schedule_tail", "do_task_dead", "finish_task_switch"];
/// The kernel writes the address of a hash table into these functions, and it differs from boot to boot.
const PATCHED_AT_BOOT: [&str; 4] = ["___d_drop", "__d_lookup", "__d_rehash", "d_alloc_parallel"];
/// The most bytes that a probe changes at one site.
const MAX_PATCH_SIZE: u64 = 7;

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
    desk.compile("text", "text", "");
    // On a starved host, two traced vCPUs spend nearly all their time in timer ticks, which the guest's watchdogs would
    // report. A guest that really hangs still fails the test, at the time limit.
    let machine = "--cpus 2 --copy text --append nokaslr --append nosoftlockup \
                   --append rcupdate.rcu_cpu_stall_suppress=1";
    let to_file = |name| Stdio::from(File::create(desk.path(name)).unwrap());
    let mut untraced = desk.recorder(&kernel, &format!("{machine} --engine none -- ./text"));
    Running::with(&mut untraced, |command| command.stdout(to_file("untraced"))).finish().exits(0);

    let script = "work() { until [ -e stop ]; do echo $1 | cat >$1; [ $(cat $1) = $1 ]; done; }; \
                  work a & a=$!; work b & b=$!; read line; touch stop; wait $a; wait $b; ./text";
    let mut recorder = desk.recorder(&kernel, &format!("{machine} --engine inline --control socket -n * -- sh -ec"));
    let mut recorder =
        Running::with(recorder.arg(script), |command| command.stdin(Stdio::piped()).stdout(to_file("traced")));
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

    let [untraced, traced] = ["untraced", "traced"].map(|name| std::fs::read(desk.path(name)).unwrap());
    assert_only_lasting_probes_differ(&kernel, &untraced, &traced);
}

/// Compares two dumps of the guest's text, from a run with no probes and from one whose probes have been disarmed.
fn assert_only_lasting_probes_differ(kernel: &str, untraced: &[u8], traced: &[u8]) {
    let kernel = Kernel::read(&Image::parse(std::fs::read(kernel).unwrap()).unwrap()).unwrap();
    assert!(traced.len() == untraced.len() && traced.len() > 10 << 20);
    // The hooks stay armed too, and so do the returns after which a task has a new name.
    let renamers = linux::TASK_RENAMERS.iter().flat_map(|name| kernel.functions().named(name));
    let renames = kernel.exits().unwrap().directly_reachable_from(renamers);
    let hooks = kernel.found_hooks().iter().map(|hook| hook.site.address).chain(kernel.spare_text());
    let kept = Vec::from_iter(hooks.chain(renames.iter().map(|site| site.address)));
    assert!(kept.len() < 40, "{}", kept.len());

    let mut changed = BTreeSet::new();
    for (address, (before, after)) in (kernel.text().start..).zip(untraced.iter().zip(traced)) {
        if before != after && !kept.iter().any(|&site| (site..site + MAX_PATCH_SIZE).contains(&address)) {
            let name = kernel.functions()[kernel.functions().at(address).unwrap()].name();
            changed.insert(name.split('.').next().unwrap());
        }
    }
    changed
        .retain(|name| !ALWAYS_PROBED.contains(name) && !PATCHED_AT_BOOT.iter().any(|start| name.starts_with(start)));
    assert!(changed.is_empty(), "{:?}", Vec::from_iter(changed.iter().take(30)));
}
