//! Compares the built-in kernel's graph with a truth that no tracer made. The truth comes from a second build that logs
//! its own calls, and from objdump's listing of the traced build.

use std::collections::{BTreeMap, HashSet};

use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::{Desk, NO_DETOURS, THUNKS, on_both_hosts, reported, stay_on_this_machine};
use crate::kernels::ENGINES;
use crate::listing::Code;
use crate::self_log::{ExpectedCall, Filter, LoggedCall, logged_calls};

/// The compiler flags for sites that call `__fentry__` before the prologue.
const FENTRY: &str = "-pg -mfentry -mrecord-mcount -gbtf";
/// The compiler flags for sites that call `mcount` after the prologue.
const MCOUNT: &str = "-pg -fno-omit-frame-pointer -mrecord-mcount -gbtf";

/// The outline of every tree of calls that an interrupt can make, according to the kernel's source.
const INTERRUPTS: [&str; 6] = [
    "handle_irq",
    "handle_irq .timer_interrupt",
    "handle_irq .timer_interrupt ..run_timers",
    "handle_nmi",
    "preempt_schedule_irq .schedule ..pick_next_task ..account_switch ..finish_task_switch",
    "preempt_schedule_irq .schedule ..pick_next_task ..finish_task_switch",
];

/// A working directory, with the calls that any trace of the scenario `calls` must show.
struct Truth {
    desk: Desk,
    log: BTreeMap<u32, Vec<LoggedCall>>,
}

/// A recording that agreed with the truth.
struct Checked {
    calls: Vec<Call>,
    console: String,
}

impl Truth {
    fn new() -> Self {
        let desk = Desk::new();
        Self { log: logged_calls(&desk), desk }
    }

    /// Records the kernel named `traced`, and compares each task's calls outside interrupts with the truth.
    fn compare(&self, options: &str, filter: &Filter) -> Checked {
        let options = format!("--append scenario=calls {options} {}", filter.options());
        let console = self.desk.record("traced", &options).exits(0).stdout;
        let calls = self.desk.calls();
        let code = Code::of(&self.desk, "traced");
        assert_eq!(self.desk.ended("poweroff")["overruns"], 0);
        assert_times_nest(&calls);
        for call in &calls {
            assert!(code.calls.contains_key(&call.caller), "{call:?} does not return to just after a call");
            let never_returns = ["do_exit", "do_task_dead"].contains(&&*call.name) || is_last_schedule(call);
            assert_eq!(call.inferred, never_returns, "{call:?}");
        }

        let mut unmatched: BTreeMap<u32, Vec<ExpectedCall>> =
            self.log.iter().map(|(&pid, log)| (pid, filter.apply(&code, log))).collect();
        unmatched.retain(|_, calls| !calls.is_empty());
        assert!(!unmatched.is_empty());
        let tasks = logged_part_of_each_task(&calls);
        assert_eq!(tasks.len(), unmatched.len(), "{options}");

        for task in tasks {
            // A task with no pid may be any of the logged ones.
            let pid = task[0].pid;
            let candidates: Vec<_> =
                unmatched.iter().filter(|(logged_pid, _)| pid.is_none_or(|pid| pid == **logged_pid)).collect();
            let has_same_calls = |expected: &[ExpectedCall]| {
                expected.len() == task.len()
                    && expected.iter().zip(&task).all(|(expected, call)| expected.matches(call, &code))
            };
            let Some(&(&matched_pid, _)) = candidates.iter().find(|(_, expected)| has_same_calls(expected)) else {
                panic!("{options}: pid {pid:?} made\n{}\nand not\n{candidates:?}", outline(task));
            };
            unmatched.remove(&matched_pid);
        }
        Checked { calls, console }
    }

    /// Builds a kernel with `flags`, and checks an unfiltered run under each engine. It returns the first run's calls.
    fn compare_whole(&self, flags: &str, options: &str, returns: &str) -> Vec<Call> {
        self.desk.build_kernel("traced", flags);
        let mut runs = Vec::new();
        for engine in engines_for(flags) {
            let run = self.compare(&format!("--engine {engine} {options}"), &Filter::default());
            let info = self.desk.info();
            assert_eq!([&info["returns"], &info["engine"]], [returns, engine]);
            assert_interrupts_follow_the_source(&run.calls);
            assert_interrupts_are_those_that_the_kernel_counted(&run);
            let is_odd = named(&run.calls, "is_odd");
            assert!(is_odd.iter().all(|call| call.calling_function() == "work_round"), "not tail calls");
            runs.push(run.calls);
        }
        runs.remove(0)
    }
}

/// Returns each task's calls, without those that the kernel does not log. Tasks that have none left are dropped.
fn logged_part_of_each_task(calls: &[Call]) -> Vec<Vec<&Call>> {
    let mut tasks = Vec::new();
    for mut task in by_task(calls).into_values() {
        let is_idle = task[0].pid == Some(0) || task.iter().any(|call| call.name == "do_idle");
        // The log is printed before the machine is powered off.
        task.retain(|call| !call.irq && call.name != "machine_power_off");
        if !is_idle && !task.is_empty() {
            tasks.push(task);
        }
    }
    tasks
}

fn assert_interrupts_follow_the_source(calls: &[Call]) {
    for task in by_task(calls).into_values() {
        let mut rest = &task[..];
        while let Some(start) = rest.iter().position(|call| call.irq) {
            let root_depth = rest[start].depth;
            let end = start + 1 + rest[start + 1..].iter().take_while(|call| call.depth > root_depth).count();
            let tree: Vec<Call> =
                rest[start..end].iter().map(|&call| Call { depth: call.depth - root_depth, ..call.clone() }).collect();
            // The machine can be powered off in the middle of another CPU's tick.
            assert!(tree[0].open || INTERRUPTS.contains(&&*outline(&tree)), "{}", outline(&tree));
            assert!(tree.iter().all(|call| call.irq));
            rest = &rest[end..];
        }
    }
}

fn assert_interrupts_are_those_that_the_kernel_counted(run: &Checked) {
    let counted = |name| reported(&run.console, name);
    assert!(counted("preemptions") > 0);
    assert_eq!(named(&run.calls, "preempt_schedule_irq").len(), counted("preemptions"));
    // Other CPUs go on ticking while the count is printed.
    let ticks = named(&run.calls, "timer_interrupt").len();
    assert!(ticks == counted("ticks") || (counted("cpus") > 1 && ticks > counted("ticks")));
    assert_eq!(named(&run.calls, "handle_nmi").len(), 1);
}

/// Returns the engines that can trace a kernel built with `flags`. The inline engine needs return sites.
fn engines_for(flags: &str) -> &'static [&'static str] {
    if flags.contains(NO_DETOURS) { &["breakpoint"] } else { &ENGINES }
}

fn is_last_schedule(call: &Call) -> bool {
    call.name == "schedule" && call.calling_function() == "do_task_dead"
}

#[test]
fn every_prologue_with_return_sites_gives_the_true_graph() {
    let truth = Truth::new();
    for flags in ["-mnop-mcount", "-fno-omit-frame-pointer", "-mnop-mcount -fcf-protection=branch"] {
        truth.compare_whole(&format!("{FENTRY} {THUNKS} {flags}"), "--cpus 2", "sites");
    }
    let calls = truth.compare_whole(&format!("{MCOUNT} {THUNKS}"), "--cpus 2", "sites");

    let worker: Vec<&Call> = calls.iter().filter(|call| call.pid == Some(2)).collect();
    assert_eq!(worker.iter().map(|call| call.cpu).collect::<HashSet<_>>().len(), 2, "it migrates");
    let names = |name| worker.iter().find(|call| call.name == name).unwrap().comm.as_deref();
    assert_eq!((names("set_task_comm"), names("sleep_ticks")), (Some("worker"), Some("renamed")));
}

#[test]
fn every_prologue_with_swapped_returns_gives_the_true_graph() {
    let truth = Truth::new();
    for flags in [&format!("{FENTRY} -mnop-mcount"), &format!("{FENTRY} -fno-omit-frame-pointer"), MCOUNT] {
        truth.compare_whole(&format!("{flags} {NO_DETOURS}"), "--cpus 2", "swap");
    }
}

#[test]
fn one_byte_returns_become_sites_and_give_the_true_graph() {
    let truth = Truth::new();
    for flags in [&format!("{FENTRY} -mnop-mcount"), MCOUNT] {
        truth.compare_whole(flags, "--cpus 2", "sites");
    }
}

#[test]
fn functions_with_no_site_are_probed_and_give_the_true_graph() {
    let truth = Truth::new();
    let with_sites = format!("{FENTRY} {THUNKS} -mnop-mcount");
    let without_sites = ["-gbtf", "-gbtf -fno-omit-frame-pointer -fcf-protection=branch", &format!("-gbtf {THUNKS}")];
    for (flags, options) in
        without_sites.map(|flags| (flags, "")).into_iter().chain([(&*with_sites, "--all-functions")])
    {
        truth.desk.build_kernel("traced", flags);
        // The first of these is noinstr. The second starts with a static branch, so it needs a site of its own.
        let unprobed = &["lib_cpu_number", "choose_path"][..if options.is_empty() { 2 } else { 1 }];
        let filter = Filter { unprobed, ..stepped() };
        let listed = truth.desk.run(&format!("list -k traced --untraceable {options} choose_path")).stdout;
        assert_eq!(listed.contains("that the kernel patches"), options.is_empty(), "{listed}");
        for engine in ENGINES {
            let Checked { calls, .. } = truth.compare(&format!("--cpus 2 --engine {engine} {options}"), &filter);
            assert!(!named(&calls, "lib_apply").is_empty() && calls.iter().all(|call| call.source == "probe"));
        }
    }
}

#[test]
fn stepping_through_detours_gives_the_true_graph_and_the_kernels_own_addresses() {
    let truth = Truth::new();
    truth.desk.build_kernel("traced", "-gbtf");
    let code = Code::of(&truth.desk, "traced");
    for engine in ENGINES {
        let filter = Filter { roots: &["work_round"], ..stepped() };
        truth.compare(&format!("--engine {engine} --cpus 2 --branches step"), &filter);
        assert_eq!(truth.desk.info()["branch_gaps"], 0);
        let branches = truth.desk.branches();
        let is_in_code = |(from, to)| code.instructions.contains_key(&from) && code.instructions.contains_key(&to);
        assert!(branches.len() > 100 && branches.iter().all(|branch| is_in_code(branch.ends())));
    }
}

#[test]
fn one_vcpu_and_eight_give_the_true_graph() {
    let truth = Truth::new();
    for cpus in ["--cpus 1", "--cpus 8"] {
        truth.compare_whole(&format!("{FENTRY} {THUNKS}"), cpus, "sites");
    }
}

/// On the emulated host a vCPU exits with its program counter still on the trap. On some other hosts it is already past.
#[test]
fn the_emulated_host_gives_the_true_graph() {
    stay_on_this_machine();
    let truth = Truth::new();
    truth.compare_whole(&format!("{FENTRY} {THUNKS} -mnop-mcount"), "--cpus 2 --host emulated", "sites");
    truth.compare_whole(&format!("{MCOUNT} {NO_DETOURS}"), "--cpus 2 --host emulated", "swap");
    assert_eq!(truth.desk.info()["host"], "emulated");
}

#[test]
fn sites_are_found_by_disassembly_without_a_table() {
    let truth = Truth::new();
    for flags in [FENTRY, MCOUNT] {
        truth.compare_whole(&format!("{} {THUNKS}", flags.replace("-mrecord-mcount", "")), "--cpus 2", "sites");
    }
}

#[test]
fn without_btf_tasks_are_told_apart_by_their_stacks() {
    let truth = Truth::new();
    truth.desk.build_kernel("traced", &format!("{} {THUNKS}", FENTRY.replace("-gbtf", "")));
    // `account_switch` runs on the next task's stack, so it would be counted for that task and not for `current`.
    let Checked { calls, .. } = truth.compare("--cpus 2", &Filter { hidden: &["account_switch"], ..Filter::default() });
    assert!(calls.iter().all(|call| call.pid.is_none() && call.comm.is_none()));
    assert_eq!(by_task(&calls).len(), 9, "two idle tasks, init, and six workers on three stacks");
    assert!(truth.desk.run("replay").stdout.contains("<task 3>"));
}

#[test]
fn each_filter_gives_its_part_of_the_true_graph() {
    let truth = Truth::new();
    for flags in [&format!("{FENTRY} {THUNKS} -mnop-mcount"), &format!("{MCOUNT} {NO_DETOURS}")] {
        truth.desk.build_kernel("traced", flags);
        for filter in [
            Filter { roots: &["hanoi", "migrate_to", "do_exit"], ..Filter::default() },
            Filter { only: &["is_even", "processor_id", "walk_path"], ..Filter::default() },
            Filter { only: &["square_next", "do_exit", "schedule_tail"], ..Filter::default() },
            Filter { hidden: &["work_*", "is_odd", "schedule"], ..Filter::default() },
            Filter { depth: Some(3), ..Filter::default() },
            Filter { roots: &["worker"], depth: Some(2), ..Filter::default() },
            Filter {
                roots: &["work_round"],
                only: &["hanoi", "move_*"],
                hidden: &["move_disc"],
                depth: Some(2),
                ..Filter::default()
            },
        ] {
            for engine in engines_for(flags) {
                truth.compare(&format!("--engine {engine} --cpus 2"), &filter);
            }
        }
    }
}

/// The self-logging build leaves these functions out, and so must the graph that is compared with it.
const UNLOGGED: &[&str] = &["print*", "report", "wait_for_exit"];

/// Returns the filter for a stepped run, which also sees functions that have no site.
fn stepped() -> Filter {
    Filter { hidden: UNLOGGED, sees_siteless: true, ..Filter::default() }
}

#[test]
fn stepping_beside_probes_at_return_sites_adds_the_functions_with_no_site() {
    stepping_beside_probes_adds_the_functions_with_no_site(&format!(
        "{FENTRY} {THUNKS} -mnop-mcount -mindirect-branch=thunk"
    ));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn stepping_beside_swapped_returns_adds_the_functions_with_no_site() {
    stepping_beside_probes_adds_the_functions_with_no_site(&format!("{MCOUNT} {NO_DETOURS}"));
}

fn stepping_beside_probes_adds_the_functions_with_no_site(flags: &str) {
    let truth = Truth::new();
    truth.desk.build_kernel("traced", flags);
    for engine in engines_for(flags) {
        for filter in [stepped(), Filter { roots: &["work_round"], ..stepped() }] {
            let calls = truth.compare(&format!("--engine {engine} --cpus 2 --branches step"), &filter).calls;
            for call in calls.iter().filter(|call| call.pid != Some(0)) {
                let has_site =
                    !call.name.starts_with("lib_") && !["common_interrupt", "exc_nmi"].contains(&&*call.name);
                assert_eq!(call.source == "probe", has_site, "{call:?}");
            }
            assert_eq!(truth.desk.info()["branch_gaps"], 0);
        }
    }
}

fn stepping_alone_gives_the_true_graph_of_a_kernel_built_without_pg(host: &str) {
    let truth = Truth::new();
    truth.desk.build_kernel("traced", "-gbtf");
    let mut filters = vec![stepped()];
    if host == "native" {
        filters.push(Filter { roots: &["lib_apply", "walk_path"], ..stepped() });
    }
    for filter in filters {
        let Checked { calls, .. } =
            truth.compare(&format!("--cpus 2 --engine none --branches step --host {host}"), &filter);
        assert!(calls.iter().all(|call| call.source == "branch"));
        assert_eq!(truth.desk.info()["branch_gaps"], 0);
    }
}
on_both_hosts!(stepping_alone_gives_the_true_graph_of_a_kernel_built_without_pg, slow when emulated);
