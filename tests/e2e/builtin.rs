//! The built-in kernel's scenarios, `demo`, `doctor`, and the handling of the trace file.

use guestgraph::graph::Trace;
use guestgraph::graph::info::Info;
use guestgraph::{Options, Recording, SCENARIOS, Streams};

use crate::graph::{named, outline};
use crate::harness::{BINARY, Desk, NO_DETOURS, run, source, stay_on_this_machine};

#[test]
fn demo_fits_a_screen_and_leaves_no_file() {
    let desk = Desk::new();
    let text = desk.run("demo").exits(0).stdout;
    assert!(text.lines().count() <= 48, "{text}");
    for part in
        ["|  sys_read() {", "|      walk_path() {", "cat-2      =>   kworker-3", "==========>", "} /* sys_read */"]
    {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(text.lines().any(|line| line.starts_with(" 1)") && line.contains("cat-2")), "{text}");
    assert_eq!(desk.shell("ls"), "");
}

#[test]
fn demo_takes_records_options() {
    let desk = Desk::new();
    desk.run("demo -g walk_path -n lookup_name -o guestgraph.trace").exits(0);
    assert_eq!(outline(&desk.calls()), "walk_path .walk_path");
}

#[test]
fn calls_past_the_depth_limit_are_counted_for_their_task() {
    let desk = Desk::new();
    desk.record("builtin:deep", "-g scenario_deep").exits(0).says("46 calls were past the depth limit of 256");
    let (calls, info) = (desk.calls(), desk.ended("poweroff"));
    // The scenario makes 302 nested calls: the root, and 301 levels of recursion.
    assert_eq!((named(&calls, "count_down").len(), &info["overruns"]), (255, &46.into()));
    assert_eq!((&info["overruns_by_task"][0]["comm"], &info["inferred"]), (&"init".into(), &0.into()));
    assert_eq!(outline(calls.last()), ".do_nothing");
    assert!(desk.run("replay").stdout.contains("/* overruns: 46 calls past the depth limit */"));

    desk.record("builtin:deep", "-g scenario_deep -D 10").exits(0);
    assert_eq!((&desk.info()["calls"], &desk.info()["overruns"]), (&11.into(), &0.into()));
}

#[test]
fn frames_that_a_longjmp_skips_are_marked_as_inferred() {
    let desk = Desk::new();
    desk.build_kernel("swapped", &format!("-pg -mfentry -mrecord-mcount {NO_DETOURS}"));
    for (kernel, options) in [("builtin:unwind", ""), ("swapped", "--append scenario=unwind")] {
        desk.record(kernel, &format!("-g scenario_unwind {options}")).exits(0);
        assert_eq!(outline(&desk.calls()), "scenario_unwind .may_throw? ..throw? .do_nothing");
        assert!(desk.run("replay").stdout.contains("} /* throw: return inferred */"));
    }
}

#[test]
fn guest_that_overwrites_a_probe_reads_back_its_own_bytes_and_is_probed_again() {
    let desk = Desk::new();
    desk.build_kernel("swapped", &format!("-pg -mfentry -mrecord-mcount {NO_DETOURS}"));
    for (kernel, options) in [("builtin:patch", ""), ("swapped", "--append scenario=patch")] {
        let finished =
            desk.record(kernel, &format!("-l square,cube {options}")).exits(0).says("overwrote a probe 3 times");
        assert!(finished.stdout.contains("as built: 9\r\nsite made a nop: 9\r\nreplaced: 27\r\nrestored: 9\r\n"));
        assert_eq!(outline(&desk.calls()), "square square square .cube square");
        assert_eq!(desk.ended("poweroff")["text_writes"], 15);
    }
}

#[test]
fn with_a_root_the_rest_is_not_armed_until_it_is_needed() {
    let desk = Desk::new();
    let exits = |filter: &str| {
        desk.record("builtin:calls", &format!("--engine breakpoint {filter}")).exits(0);
        desk.info()["vm_exits"].as_u64().unwrap()
    };
    // Patching the static key is one call of text_poke, its return, and five writes.
    assert_eq!(exits("-g sys_read"), 7);
    assert_eq!(desk.info()["calls"], 0);
    // `slow_path` is called once, early on. After that, each probe that is hit outside it is disarmed.
    assert!(exits("-g slow_path") < exits("") / 3);
    // A probe that is hit below the depth limit is disarmed too.
    desk.record("builtin:deep", "--engine breakpoint -g scenario_deep -D 2").exits(0);
    assert_eq!(outline(&desk.calls()), "scenario_deep .count_down .do_nothing");
    assert!(desk.info()["vm_exits"].as_u64().unwrap() < 400, "trapping 301 entries and 301 returns would take more");
}

#[test]
fn thousands_of_patterns_are_taken() {
    let desk = Desk::new();
    let patterns = " -l walk_path -l look?p_*".repeat(3000);
    desk.record("builtin", &patterns).exits(0);
    assert_eq!(outline(&desk.calls()), "walk_path .lookup_name .walk_path ..lookup_name");
}

#[test]
fn replay_options_reach_the_graph() {
    let desk = Desk::new();
    desk.record("builtin", "-g sys_read,disk_work").exits(0);
    let names = |options: &str| {
        let text = desk.run(&format!("replay {options}")).exits(0).stdout;
        let mut names = Vec::new();
        for line in text.lines() {
            if let Some((_, call)) = line.rsplit_once("| ")
                && let Some((name, _)) = call.split_once('(')
            {
                names.push(name.trim());
            }
        }
        names.join(" ")
    };
    assert_eq!(names("--comm kw*"), "disk_work handle_irq disk_interrupt wake_up_process");
    assert_eq!(names("--pid 3 --no-irqs"), "disk_work");
    assert_eq!(names("--cpu 1 --no-irqs"), "finish_task_switch");
    assert_eq!(names("-g walk_path -D 2"), "walk_path lookup_name walk_path");
    assert_eq!(names("-t 1000s"), "");
    assert!(desk.run("replay --caller").stdout.contains("walk_path() { /* <-sys_read+0x"));
    assert!(desk.run("replay -v").stdout.contains("# cpus: 2\n"));
}

#[test]
fn closed_pipe_ends_a_view_quietly() {
    let desk = Desk::new();
    desk.record("builtin:calls", "").exits(0);
    for view in ["replay", "dump --format jsonl"] {
        assert_eq!(desk.shell(&format!("({{ '{BINARY}' {view} 2>&3; echo $? >&3; }} | true) 3>&1")), "0\n");
    }
}

#[test]
fn earlier_trace_is_kept_and_a_failed_start_leaves_it_alone() {
    let desk = Desk::new();
    desk.write("guestgraph.trace", "earlier");
    desk.record("builtin", "-g nonsense").exits(2);
    desk.record("builtin", &format!("--append {}", "x".repeat(3000))).exits(125).says("command line");
    assert_eq!(desk.shell("cat guestgraph.trace; ls"), "earlierguestgraph.trace\n");
    desk.record("builtin", "").exits(0);
    assert_eq!(desk.shell("cat guestgraph.trace.old"), "earlier");
    desk.run("dump -o ./guestgraph.trace").exits(2).says("is a trace");
    desk.ended("poweroff");
}

fn doctor(variables: &[(&str, &str)]) -> serde_json::Value {
    let desk = Desk::new();
    let report = run(desk.command("doctor --json").envs(variables.iter().copied())).exits(0).stdout;
    serde_json::from_str(&report).unwrap()
}

#[track_caller]
fn assert_checks_pass(checks: &serde_json::Value, names: &[&str]) {
    for name in names {
        assert_eq!(checks[name]["ok"], true, "{checks}");
        assert!(checks[name]["fix"].is_null(), "{checks}");
    }
}

#[test]
fn doctor_tries_kvm() {
    assert_checks_pass(&doctor(&[("GUESTGRAPH_QEMU", "absent")]), &["kvm", "breakpoint", "step"]);
}

#[test]
fn doctor_tries_the_emulated_host() {
    stay_on_this_machine();
    assert_checks_pass(&doctor(&[]), &["busybox", "qemu", "host_kernel", "emulated_host"]);
}

#[test]
fn doctor_gives_a_fix_for_what_fails() {
    let checks = doctor(&[("GUESTGRAPH_KVM", "absent"), ("GUESTGRAPH_QEMU", "absent")]);
    for (name, fix) in
        [("kvm", "modprobe"), ("native_linux", "modprobe"), ("qemu", "apt-get"), ("emulated_host", "apt-get")]
    {
        assert_eq!(checks[name]["ok"], false);
        assert!(checks[name]["fix"].as_str().unwrap().contains(fix), "{checks}");
    }
}

#[test]
fn library_records_and_reads_a_trace() {
    let desk = Desk::new();
    let mut options = Options::new("builtin");
    options.filter.roots.push("walk_path".into());
    options.timeout = Some(std::time::Duration::from_secs(400));
    let streams = Streams::new(std::fs::File::create(desk.path("trace")).unwrap());
    let outcome = Recording::prepare(&options).unwrap().run(streams).unwrap();
    assert_eq!((outcome.calls, outcome.exit_status()), (4, 0));
    assert_eq!(Info::of(&Trace::open(&desk.path("trace")).unwrap(), false).unwrap().counts.calls, 4);

    options.host = guestgraph::HostChoice::Emulated;
    assert!(Recording::prepare(&options).err().unwrap().to_string().contains("serve_emulated_host"));
}

#[test]
fn every_scenario_is_in_the_kernel_and_in_the_manual() {
    let read = |path| std::fs::read_to_string(source(path)).unwrap();
    let (kernel, manual) = (read("rootfs/toy/scenarios.c"), read("docs/commands.md"));
    assert_eq!(kernel.matches("\", scenario_").count(), SCENARIOS.len());
    for scenario in SCENARIOS {
        assert!(kernel.contains(&format!("{{ \"{0}\", scenario_{0},", scenario.name)), "{}", scenario.name);
        assert!(manual.contains(&format!("| `{}` | {} |", scenario.name, scenario.about)), "{}", scenario.name);
    }
}
