//! Compares the events that `-e` records with what the guest's own tracepoints report in the same run.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::harness::{Desk, run, source};
use crate::kernels::{assert_healthy, built, debian, fetch_modules, slow_tests};

/// The events whose text is that of the kernel's own.
const WITH_OWN_FIELDS: &str = "sched:sched_switch sched:sched_waking sched:sched_wakeup sched:sched_process_fork \
                               sched:sched_process_exec sched:sched_process_exit irq:irq_handler_entry irq:irq_handler_exit \
                               irq:softirq_raise irq:softirq_entry irq:softirq_exit raw_syscalls:sys_enter \
                               raw_syscalls:sys_exit module:module_load";
const SIGWINCH: u64 = 28;

/// Looks for all of `theirs` in `ours`, which was recorded for longer, and says where the closest match goes wrong.
fn first_difference(ours: &[&str], theirs: &[&str]) -> Option<String> {
    let matching_from = |start: usize| ours[start..].iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let start = (0..ours.len()).max_by_key(|&start| matching_from(start)).unwrap_or(0);
    let matching = matching_from(start);
    let missing = theirs.get(matching)?;
    Some(format!("after {matching} events, the guest has {missing:?} and we have {:?}", ours.get(start + matching)))
}

pub fn events_in_order(desk: &Desk) -> Vec<Value> {
    let mut events = desk.dump::<Value>("jsonl");
    events.retain(|line| line["type"] == "event");
    events.sort_by_key(|event| event["time_ns"].as_u64());
    events
}

pub fn is_sigwinch(event: &Value) -> bool {
    event["event"] == "signal:signal_generate"
        && event["values"].as_object().unwrap().values().any(|value| value == SIGWINCH)
}

/// Checks that `list --events` has what the guest has printed as available, but for those that are refused with a reason.
fn check_list(desk: &Desk, kernel: &str, output: &str) {
    let available = BTreeSet::from_iter(output.lines().filter_map(|line| line.strip_prefix("available: ")));
    let listed = run(desk.command("list --events -k").arg(kernel)).exits(0).stdout;
    let listed = BTreeSet::from_iter(listed.lines());
    assert_eq!(Vec::from_iter(listed.difference(&available)), [&""; 0]);
    let unlisted = Vec::from_iter(available.difference(&listed));
    println!("{} events are listed, and these are not: {unlisted:?}", listed.len());
    assert!(listed.len() > 1000 && unlisted.len() < 5, "{unlisted:?}");
    for event in unlisted {
        desk.run(&format!("list --events -k {kernel} {event}")).exits(2).says(" off, because ");
    }
}

/// Checks that `events` has each line that the guest has printed in `theirs` for the events with these `names`.
pub fn assert_texts_equal(events: &[Value], theirs: &str, names: &str) {
    let mut faults = Vec::new();
    for name in names.split(' ') {
        let heading = format!(" {}: ", name.split_once(':').unwrap().1);
        // A task can be preempted between our probe for a system call and the guest's, so only each task's own order is the same.
        let group = |pid: Option<u64>| pid.filter(|_| name.starts_with("raw_syscalls:"));
        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for (columns, text) in theirs.lines().filter_map(|line| Some(line.split_at(line.find(&heading)? + 1))) {
            let pid = columns.rsplit_once(" [").and_then(|(task, _)| task.rsplit_once('-')?.1.trim().parse().ok());
            // Linux 6.16 gave `sched_process_exit` a further field.
            groups.entry(group(pid)).or_default().push(text.split(" group_dead=").next().unwrap());
        }
        assert!(!groups.is_empty(), "{name}");
        for (pid, theirs) in groups {
            let ours = events.iter().filter(|event| event["event"] == name && group(event["pid"].as_u64()) == pid);
            let ours = Vec::from_iter(ours.map(|event| event["text"].as_str().unwrap()));
            faults.extend(first_difference(&ours, &theirs));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn events_equal_the_guests_tracepoints(series: &str, engine: &str) {
    let (desk, kernel) = (Desk::new(), debian(series));
    fetch_modules(&desk, &kernel, &["dummy"]);
    std::fs::copy(source("tests/e2e/programs/events.sh"), desk.path("events.sh")).unwrap();
    let options = "-n * -e sched:*,irq:*,signal_generate -e sys_enter,sys_exit,module:module_load --copy dummy.ko";
    let words = format!("--engine {engine} {options} -- ./events.sh {WITH_OWN_FIELDS}");
    let theirs = desk.record(&kernel, &words).exits(0).stdout;
    assert_healthy(&desk.ended("exit"));
    check_list(&desk, &kernel, &theirs);
    let events = events_in_order(&desk);
    assert_eq!(events.iter().filter(|event| is_sigwinch(event)).count(), 6);

    assert_texts_equal(&events, &theirs, WITH_OWN_FIELDS);

    let switches = Vec::from_iter(events.iter().filter(|event| event["event"] == "sched:sched_switch"));
    for switch in &switches {
        assert!(switch["fields"]["next_pid"].is_u64() && switch["fields"]["prev_pid"] == switch["pid"], "{switch}");
    }
    assert!(desk.run("replay").stdout.contains("/* softirq_raise: vec=9 [action=RCU] */"));
    desk.run("dump --format trace-dat -o trace.dat").exits(0);
    let count = |filter: &str| desk.shell(&format!("trace-cmd report -F '{filter}' trace.dat | grep -vc ^cpus="));
    assert_eq!(count(r#"module_load: name == "dummy""#), "1\n");
    let to_idle = switches.iter().filter(|switch| switch["fields"]["next_pid"] == 0).count();
    assert_eq!(count("sched_switch: next_pid == 0"), format!("{to_idle}\n"));
    desk.record(&kernel, "-e sched:sched_swich -- true").exits(2).says("did you mean sched:sched_switch?");
}

/// Fields that are neither an argument nor a task's pid or name are unknown, and must not pass for 0.
fn untyped_events_have_their_pids_and_names() {
    const WHOLE: &str = "sched:sched_process_fork irq:irq_handler_exit irq:softirq_entry raw_syscalls:sys_exit";
    let (desk, events) = (Desk::new(), format!("{WHOLE} sched:sched_switch sched:sched_waking"));
    let script = std::fs::read_to_string(source("tests/e2e/programs/events.sh")).unwrap();
    desk.script("events.sh", &script.replace("insmod dummy.ko", ""));
    let options = format!("--engine inline -n * -e {} -- ./events.sh {events}", events.replace(' ', ","));
    let theirs = desk.record(&built("defconfig"), &options).exits(0).stdout;

    let is_unknown = |name: &str| ["prev_prio", "prev_state", "next_prio", "prio", "target_cpu"].contains(&name);
    let mask = |word: &str| match word.split_once('=') {
        Some((name, _)) if is_unknown(name) => format!("{name}=?"),
        _ => word.into(),
    };
    let masked = Vec::from_iter(theirs.lines().map(|line| Vec::from_iter(line.split(' ').map(mask)).join(" ")));
    assert_texts_equal(&events_in_order(&desk), &masked.join("\n"), &events);
}

/// Returns the name without its system of the event on a line of tracefs's text.
fn name_in_tracefs(line: &str) -> Option<String> {
    let (columns, event) = line.split_once(": ").filter(|(columns, _)| columns.contains(" [000] "))?;
    columns.rsplit(' ').next()?.parse::<f64>().ok()?;
    let (name, rest) = event.split_at(event.find([':', '(', ' '])?);
    Some(match name.strip_prefix("sys_") {
        Some(syscall) if rest.starts_with('(') => format!("sys_enter_{syscall}"),
        Some(syscall) if rest.starts_with(" -> ") => format!("sys_exit_{syscall}"),
        _ => name.into(),
    })
}

/// Checks that between two SIGWINCHs `events` has as many of each kind as the guest's `output` does, and returns their systems.
pub fn assert_counts_equal<'a>(events: &'a [Value], output: &str) -> BTreeSet<&'a str> {
    // Each count is a pair of ours and theirs.
    let mut counts = BTreeMap::<String, (usize, usize)>::new();
    let mut systems = BTreeSet::new();
    for event in events.split(is_sigwinch).nth(1).unwrap() {
        let (system, name) = event["event"].as_str().unwrap().split_once(':').unwrap();
        systems.insert(system);
        counts.entry(name.into()).or_default().0 += 1;
    }
    let lines = Vec::from_iter(output.lines());
    let marked = lines.split(|line| line.contains(&format!(" signal_generate: sig={SIGWINCH} "))).nth(1).unwrap();
    for name in marked.iter().filter_map(|line| name_in_tracefs(line)) {
        counts.entry(name).or_default().1 += 1;
    }
    let total: usize = counts.values().map(|(_, theirs)| theirs).sum();
    println!("{total} events of {} kinds, in {} systems: {systems:?}", counts.len(), systems.len());
    counts.retain(|_, (ours, theirs)| ours != theirs);
    assert_eq!(counts, BTreeMap::new());
    systems
}

/// Records every event from the boot on, and counts those between the marks of all_events.sh.
fn counts_equal_the_guests(series: &str, options: &str) {
    let (desk, kernel) = (Desk::new(), debian(series));
    desk.shell("mke2fs -q -t ext4 disk 16M");
    std::fs::copy(source("tests/e2e/programs/all_events.sh"), desk.path("all_events.sh")).unwrap();
    let options = format!("{options} --append nowatchdog -n * -e * --disk disk -- ./all_events.sh");
    let output = desk.record(&kernel, &options).exits(0).stdout;
    assert_healthy(&desk.ended("exit"));

    let events = events_in_order(&desk);
    let systems = assert_counts_equal(&events, &output);
    for system in "block ext4 irq jbd2 kmem net raw_syscalls sched syscalls timer workqueue writeback".split(' ') {
        assert!(systems.contains(system), "{system}");
    }
}

#[test]
fn linux_6_12_events_equal_its_tracepoints() {
    events_equal_the_guests_tracepoints("6.12", "inline");
}

slow_tests! {
    defconfigs_events_have_their_pids_and_names: untyped_events_have_their_pids_and_names();
    linux_5_10_events_equal_its_tracepoints: events_equal_the_guests_tracepoints("releases/5.10", "inline");
    linux_6_1_events_equal_its_tracepoints: events_equal_the_guests_tracepoints("6.1", "breakpoint");
    linux_6_18_events_equal_its_tracepoints: events_equal_the_guests_tracepoints("releases/6.18", "inline");
    newest_linux_events_equal_its_tracepoints: events_equal_the_guests_tracepoints("releases/newest", "inline");
    // The generic kernels have ext4 and jbd2 as modules.
    linux_6_12_has_every_event_from_its_boot_on: counts_equal_the_guests("6.12-generic", "--engine inline --boot");
    linux_6_1_has_every_event_with_breakpoints: counts_equal_the_guests("6.1-generic", "--engine breakpoint");
    linux_5_10_has_every_event: counts_equal_the_guests("releases/5.10", "--engine inline");
    linux_6_18_has_every_event: counts_equal_the_guests("releases/6.18", "--engine inline");
}
