//! Compares what the plugin records with what the guest's own tracers, its log and KVM say.

use std::collections::BTreeSet;

use super::{Guest, on_every_guest};
use crate::boot::assert_initcalls_are_those_logged;
use crate::events::{assert_counts_equal, assert_texts_equal, events_in_order, is_sigwinch};
use crate::ftrace::{COMMON_OPTIONS, ROUNDS, SYSCALLS, assert_trees_agree, parse_trees};
use crate::graph::named;
use crate::harness::Desk;
use crate::kernels::{ENGINES, assert_healthy};
use crate::linux::assert_migrations_balance;

const TRACING: &str = "/sys/kernel/tracing";

/// Returns the steps that make these writes to tracefs, trace `steps` with the guest's own tracer, and print its trace.
fn under_tracefs(settings: &[(&str, &str)], steps: &str) -> String {
    let write = |(file, value): &(&str, &str)| format!("write {TRACING}/{file} {value};");
    let settings: String =
        [("tracing_on", "0"), ("buffer_size_kb", "16384")].iter().chain(settings).map(write).collect();
    let [on, off] = ["1", "0"].map(|value| write(&("tracing_on", value)));
    format!("mount tracefs {TRACING}; {settings} {on} {steps}; {off} cat {TRACING}/trace")
}

/// Says whether this is one of the functions that the interrupt entry code of some guest calls.
fn is_interrupt(name: &str) -> bool {
    const OF_OTHERS: &str = "irq_enter irq_exit __do_irq __do_IRQ do_IRQ timer_interrupt hrtimer_interrupt doorbell_exception \
                             power_pmu_wants_prompt_pmi replay_soft_interrupts __replay_soft_interrupts do_interrupt_handler";
    crate::ftrace::is_interrupt(name) || OF_OTHERS.split(' ').any(|known| known == name)
}

/// Says whether the calls of this function depend on how fast the guest runs. The scheduler calls the first two only if a period of
/// its load tracking has ended, and x86 has them inlined. PowerPC calls the third as it returns from an interrupt or a fault.
fn depends_on_speed(name: &str) -> bool {
    matches!(name, "decay_load" | "__accumulate_pelt_segments" | "check_return_regs_valid")
}

fn compared_syscalls(guest: &Guest, desk: &Desk) -> [String; SYSCALLS.len()] {
    guest.compile(desk, "syscalls", "-static");
    SYSCALLS.map(|name| guest.syscall(name.strip_prefix("__x64_sys_").unwrap()))
}

fn graph_equals_its_own_function_graph(guest: &Guest) {
    let desk = guest.desk();
    let (roots, workload) = (compared_syscalls(guest, &desk), format!("run ./syscalls {ROUNDS}"));
    // ftrace knows an ELFv1 function by the symbol of its code.
    let dot = if guest.architecture == "ppc64" { "." } else { "" };
    let listed = roots.each_ref().map(|root| format!("{dot}{root}")).join(" ");
    let settings =
        [("set_graph_function", &*listed), ("current_tracer", "function_graph"), ("trace_options", "funcgraph-proc")];
    let options = format!("{COMMON_OPTIONS} --copy syscalls");
    // This run has no probes at all, so that the truth owes nothing to the tracer.
    let truth =
        guest.record(&desk, &format!("{options} --engine none"), &under_tracefs(&settings, &workload)).exits(0).stdout;
    let theirs =
        parse_trees(&truth.replace(&format!("  {dot}"), "  "), |name| is_interrupt(name) || depends_on_speed(name));

    guest.record(&desk, &format!("{options} -g {}", roots.join(",")), &workload).exits(0);
    let info = desk.ended("exit");
    assert_eq!([&info["inferred"], &info["open"], &info["overruns"]], [0; 3]);
    assert_eq!((&info["arch"], &info["host"]), (&guest.architecture.into(), &"qemu".into()));
    let ours = parse_trees(&desk.run("replay --no-irqs").exits(0).says("emulated CPU").stdout, depends_on_speed);
    assert_trees_agree(&ours, &theirs, &roots);
}
on_every_guest!(graph_equals_its_own_function_graph);

fn graph_equals_that_of_each_kvm_engine(guest: &Guest) {
    let desk = guest.desk();
    let roots = compared_syscalls(guest, &desk);
    let trees = |host: &str| {
        desk.record(&guest.kernel, &format!("{host} -g {} -- ./syscalls {ROUNDS}", roots.join(","))).exits(0);
        parse_trees(&desk.run("replay --no-irqs").exits(0).stdout, |_| false)
    };
    let ours = trees("--host qemu");
    for engine in ENGINES {
        assert_trees_agree(&ours, &trees(&format!("--engine {engine}")), &roots);
    }
}
on_every_guest!(graph_equals_that_of_each_kvm_engine, quick on x86_6_12; slow on x86_6_1);

fn forty_tasks_that_sleep_and_migrate_lose_no_return(guest: &Guest) {
    const TASKS: usize = 40;
    const ROUNDS: usize = 20;
    let desk = guest.desk();
    guest.compile(&desk, "migrate", "-static");
    let roots = ["sched_setaffinity", "nanosleep"].map(|name| guest.syscall(name));
    let options = format!("--cpus 2 --copy migrate -g {}", roots.join(","));
    let pids = guest.record(&desk, &options, &format!("run ./migrate {TASKS} {ROUNDS}")).exits(0).stdout;
    assert_eq!(pids.lines().count(), TASKS);
    assert_migrations_balance(&desk, &pids, roots.each_ref().map(String::as_str), ROUNDS);
}
on_every_guest!(forty_tasks_that_sleep_and_migrate_lose_no_return);

fn every_initcall_with_a_site_is_named_and_timed(guest: &Guest) {
    let desk = guest.desk();
    let options =
        "--cpus 2 --boot -g do_one_initcall,cpu_startup_entry -D 2 --append initcall_debug --append log_buf_len=1M";
    // The console is the only source of the log in some of these kernels.
    guest.record(&desk, &format!("{options} --append ignore_loglevel"), "pid").exits(0);
    assert_initcalls_are_those_logged(&desk, &guest.kernel, 100);
}
on_every_guest!(every_initcall_with_a_site_is_named_and_timed);

fn events_equal_its_own_tracepoints(guest: &Guest) {
    const WITH_OWN_FIELDS: &str = "sched:sched_switch sched:sched_waking sched:sched_wakeup sched:sched_process_fork \
                                   sched:sched_process_exec sched:sched_process_exit irq:softirq_raise irq:softirq_entry \
                                   irq:softirq_exit raw_syscalls:sys_enter raw_syscalls:sys_exit";
    let desk = guest.desk();
    let work = "signal; mkdir /x; -mkdir /x/y/z; write /x/file text; run ./steps; sleep 100; signal";
    let steps = under_tracefs(&[("events/enable", "1")], work);
    let theirs = guest.record(&desk, "--append nowatchdog -n * -e *", &steps).exits(0).stdout;
    assert_healthy(&desk.ended("exit"));
    let events = events_in_order(&desk);
    assert_eq!(events.iter().filter(|event| is_sigwinch(event)).count(), 2);
    assert_texts_equal(&events, &theirs, WITH_OWN_FIELDS);
    let systems = assert_counts_equal(&events, &theirs);
    assert!(
        BTreeSet::from(["irq", "kmem", "raw_syscalls", "sched", "syscalls", "timer"]).is_subset(&systems),
        "{systems:?}"
    );
}
on_every_guest!(events_equal_its_own_tracepoints, with BTF);

/// Branch records find calls by themselves, so each is a check on the other.
fn calls_in_branch_records_are_those_that_probes_see(guest: &Guest) {
    let desk = guest.desk();
    guest.compile(&desk, "syscalls", "-static");
    let root = guest.syscall("newstat");
    let listed = desk.run(&format!("list -k {}", guest.kernel)).exits(0).stdout;
    let listed = BTreeSet::from_iter(listed.lines());
    let trees = |options: &str| {
        guest
            .record(&desk, &format!("--copy syscalls -g {root} {options}"), &format!("run ./syscalls {ROUNDS}"))
            .exits(0);
        let mut calls = desk.calls();
        assert!(named(&calls, &root).len() == ROUNDS && calls.iter().all(|call| !call.inferred && !call.open));
        calls.retain(|call| !call.irq && listed.contains(&*call.name) && !depends_on_speed(&call.name));
        let trees = calls.chunk_by(|_, next| next.name != root).filter(|tree| tree.len() > 100);
        BTreeSet::from_iter(
            trees.map(|tree| Vec::from_iter(tree.iter().map(|call| (call.name.clone(), call.caller.clone())))),
        )
    };
    // Slow paths come and go, so only one whole tree has to be the same.
    let by_probes = trees("");
    assert!(!trees("--engine none --branches step").is_disjoint(&by_probes));
    assert!(!trees("--branches auto").is_disjoint(&by_probes));

    // Between two branches the vCPU runs straight on, within one function.
    let branches = desk.branches();
    assert!(branches.len() > 1000 && branches.iter().all(|branch| branch.gap.is_none() || branch.from.is_empty()));
    for pair in branches.windows(2).filter(|pair| pair.iter().all(|branch| branch.gap.is_none())) {
        let ((_, arrived), (left, _)) = (pair[0].ends(), pair[1].ends());
        let begins_root = pair[1].from_sym.as_ref().is_some_and(|symbol| symbol.starts_with(&root));
        assert!(left.wrapping_sub(arrived) < 4096 || begins_root, "{pair:?}");
    }
}
on_every_guest!(calls_in_branch_records_are_those_that_probes_see);
