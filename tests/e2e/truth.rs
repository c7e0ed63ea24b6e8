//! The built-in kernel's graph against a truth that no tracer made: a second build that logs its own calls, and
//! objdump's reading of the traced build.

use std::collections::{BTreeMap, HashSet};

use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::Desk;
use crate::kernels::ENGINES;
use crate::listing::Code;

const THUNKS: &str = "-mfunction-return=thunk-extern";
const FENTRY: &str = "-pg -mfentry -mrecord-mcount -gbtf";
const CLASSIC: &str = "-pg -fno-omit-frame-pointer -mrecord-mcount -gbtf";

/// What the source says that an interrupt can do.
const INTERRUPTS: [&str; 6] = [
    "handle_irq",
    "handle_irq .timer_interrupt",
    "handle_irq .timer_interrupt ..run_timers",
    "handle_nmi",
    "preempt_schedule_irq .schedule ..pick_next_task ..account_switch ..finish_task_switch",
    "preempt_schedule_irq .schedule ..pick_next_task ..finish_task_switch",
];

#[derive(Clone, Debug)]
struct Logged {
    name: String,
    /// The function that its source calls it from.
    called_in: String,
    depth: usize,
}

/// Each task's calls outside interrupts, by pid, as the kernel logs them itself.
fn self_log(desk: &Desk) -> BTreeMap<u32, Vec<Logged>> {
    desk.build_kernel("logging", "-DSELF_LOG -finstrument-functions");
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap() as u32;
    let symbols = desk.shell("nm logging | grep ' [tT] ' | grep -v -e ' _[es]*text' -e '_text_'");
    let symbols: BTreeMap<u32, &str> = symbols.lines().map(|line| (hex(&line[..16]), &line[19..])).collect();
    let holder = |address: u32| symbols.range(..=address).next_back().unwrap().1.to_string();

    let console = desk.record("logging", "--engine none --cpus 2 --append scenario=calls").exits(0).stdout;
    let mut tasks = BTreeMap::<u32, (Vec<Logged>, Vec<String>)>::new();
    for line in console.lines().filter_map(|line| line.strip_prefix("@ ")) {
        let [pid, function, call_site] = line.split(' ').map(hex).collect::<Vec<_>>()[..] else { panic!("{line}") };
        let ((calls, open), name) = (tasks.entry(pid).or_default(), holder(function));
        if call_site == 0 {
            assert_eq!(open.pop(), Some(name));
            continue;
        }
        open.push(name.clone());
        if !open.iter().any(|name| name == "common_interrupt" || name == "exc_nmi") {
            calls.push(Logged { name, called_in: holder(call_site - 1), depth: open.len() - 1 });
        }
    }
    assert_eq!(tasks.len(), 7, "init and two waves of three workers");
    tasks.into_iter().map(|(pid, (calls, _))| (pid, calls)).collect()
}

/// A call as a tracer should show it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Expected {
    depth: usize,
    name: String,
    /// The function that its return address is in.
    caller: String,
    /// The function that was called from there, which then reached this one by tail calls, if it is another.
    first: String,
}

#[derive(Default)]
struct Filter {
    roots: &'static [&'static str],
    only: &'static [&'static str],
    hidden: &'static [&'static str],
    depth: Option<usize>,
    /// Whether the functions with no site are seen.
    siteless: bool,
}

impl Filter {
    fn words(&self) -> String {
        let lists = [("-g", self.roots), ("-l", self.only), ("-n", self.hidden)];
        let words = lists
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(flag, list)| format!("{flag} {}", list.join(",")));
        words.chain(self.depth.map(|depth| format!("-D {depth}"))).collect::<Vec<_>>().join(" ")
    }

    fn apply(&self, code: &Code, log: &[Logged]) -> Vec<Expected> {
        let listed = |list: &[&str], name: &str| {
            list.iter().any(|it| it.strip_suffix('*').map_or(*it == name, |prefix| name.starts_with(prefix)))
        };
        // For each open call: its caller, its chain's first function, whether it is in a root, and its callees' depth.
        let (mut open, mut expected) = (Vec::<(String, String, bool, usize)>::new(), Vec::new());
        for call in log {
            open.truncate(call.depth);
            let (caller, first) = match open.last().filter(|_| code.is_tail_call(&call.called_in, &call.name)) {
                Some((caller, first, ..)) => (caller.clone(), first.clone()),
                None => (call.called_in.clone(), call.name.clone()),
            };
            let (in_root, depth) = open.last().map_or((self.roots.is_empty(), 0), |it| (it.2, it.3));
            let in_root = in_root || listed(self.roots, &call.name);
            let shown = in_root
                && (self.siteless || !call.name.starts_with("lib_"))
                && (self.only.is_empty() || listed(self.only, &call.name))
                && !listed(self.hidden, &call.name)
                && self.depth.is_none_or(|limit| depth < limit);
            if shown {
                expected.push(Expected {
                    depth,
                    name: call.name.clone(),
                    caller: caller.clone(),
                    first: first.clone(),
                });
            }
            open.push((caller, first, in_root, depth + usize::from(shown)));
        }
        expected
    }
}

struct Bench {
    desk: Desk,
    log: BTreeMap<u32, Vec<Logged>>,
}

impl Bench {
    fn new() -> Self {
        let desk = Desk::new();
        Self { log: self_log(&desk), desk }
    }

    /// Traces `traced`, compares every task's calls outside interrupts with the truth, and returns all the calls.
    fn compare(&self, options: &str, filter: &Filter) -> (Vec<Call>, String) {
        let words = format!("--append scenario=calls {options} {}", filter.words());
        let console = self.desk.record("traced", &words).exits(0).stdout;
        let (calls, code) = (self.desk.calls(), Code::of(&self.desk, "traced"));
        assert_eq!(self.desk.ended("poweroff")["overruns"], 0);
        assert_times_nest(&calls);
        for call in &calls {
            assert!(code.calls.contains_key(&call.caller), "{call:?} does not return to just after a call");
            assert_eq!(
                call.inferred,
                ["do_exit", "do_task_dead"].contains(&&*call.name) || is_last_schedule(call),
                "{call:?}"
            );
        }

        let mut expected: Vec<_> = self.log.iter().map(|(&pid, log)| (pid, filter.apply(&code, log))).collect();
        expected.retain(|(_, calls)| !calls.is_empty());
        assert!(!expected.is_empty());
        let mut found = Vec::new();
        for task in by_task(&calls).into_values() {
            // The log is printed before the machine is powered off.
            let logged = |call: &&Call| !call.irq && call.name != "machine_power_off";
            let idle = task[0].pid == Some(0) || task.iter().any(|call| call.name == "do_idle");
            let pid = task[0].pid;
            let task: Vec<&Call> = task.into_iter().filter(logged).collect();
            found.extend((!idle && !task.is_empty()).then_some((pid, task)));
        }
        assert_eq!(found.len(), expected.len(), "{words}");

        // Tasks with no pid are matched up by their calls.
        for (pid, task) in found {
            let same = |(call, truth): (&&Call, &Expected)| {
                (call.depth, &call.name, call.calling_function()) == (truth.depth, &truth.name, &truth.caller)
                    && [&truth.first, "*"].contains(&&*code.calls[&call.caller])
            };
            let index = expected.iter().position(|(logged_pid, truth)| {
                pid.is_none_or(|pid| pid == *logged_pid)
                    && truth.len() == task.len()
                    && task.iter().zip(truth).all(same)
            });
            let candidates: Vec<_> = expected.iter().filter(|(it, _)| pid.is_none_or(|pid| pid == *it)).collect();
            let index = index
                .unwrap_or_else(|| panic!("{words}: pid {pid:?} made\n{}\nand not\n{candidates:?}", outline(task)));
            expected.remove(index);
        }
        (calls, console)
    }

    /// Compares a whole run of a build with these flags, interrupts included, under each engine.
    fn compare_whole(&self, flags: &str, options: &str, returns: &str) -> Vec<Call> {
        self.desk.build_kernel("traced", flags);
        Vec::from_iter(engines_for(flags).iter().map(|engine| self.compare_under(engine, options, returns))).remove(0)
    }

    fn compare_under(&self, engine: &str, options: &str, returns: &str) -> Vec<Call> {
        let (calls, console) = self.compare(&format!("--engine {engine} {options}"), &Filter::default());
        assert_eq!([&self.desk.info()["returns"], &self.desk.info()["engine"]], [returns, engine]);

        for task in by_task(&calls).into_values() {
            let mut rest = &task[..];
            while let Some(first) = rest.iter().position(|call| call.irq) {
                let top = rest[first].depth;
                let len = 1 + rest[first + 1..].iter().take_while(|call| call.depth > top).count();
                let tree: Vec<Call> =
                    rest[first..first + len].iter().map(|&it| Call { depth: it.depth - top, ..it.clone() }).collect();
                // The machine can be powered off in the middle of another CPU's tick.
                assert!(tree[0].open || INTERRUPTS.contains(&&*outline(&tree)), "{}", outline(&tree));
                assert!(tree.iter().all(|call| call.irq));
                rest = &rest[first + len..];
            }
        }
        let counted =
            |name: &str| console.lines().find_map(|line| line.strip_prefix(name)?.parse::<usize>().ok()).unwrap();
        assert!(counted("preemptions: ") > 0);
        assert_eq!(named(&calls, "preempt_schedule_irq").len(), counted("preemptions: "));
        // Other CPUs go on ticking while the count is printed.
        let ticks = named(&calls, "timer_interrupt").len();
        assert!(ticks == counted("ticks: ") || (counted("cpus: ") > 1 && ticks > counted("ticks: ")));
        assert_eq!(named(&calls, "handle_nmi").len(), 1);
        assert!(named(&calls, "is_odd").iter().all(|call| call.calling_function() == "work_round"), "not tail calls");
        calls
    }
}

/// The inline engine needs return sites.
fn engines_for(flags: &str) -> &'static [&'static str] {
    &ENGINES[usize::from(!flags.contains(THUNKS))..]
}

fn is_last_schedule(call: &Call) -> bool {
    call.name == "schedule" && call.calling_function() == "do_task_dead"
}

#[test]
fn every_prologue_with_return_sites_gives_the_true_graph() {
    let bench = Bench::new();
    for flags in ["-mnop-mcount", "-fno-omit-frame-pointer", "-mnop-mcount -fcf-protection=branch"] {
        bench.compare_whole(&format!("{FENTRY} {THUNKS} {flags}"), "--cpus 2", "sites");
    }
    let calls = bench.compare_whole(&format!("{CLASSIC} {THUNKS}"), "--cpus 2", "sites");

    let worker: Vec<&Call> = calls.iter().filter(|call| call.pid == Some(2)).collect();
    assert_eq!(worker.iter().map(|call| call.cpu).collect::<HashSet<_>>().len(), 2, "it migrates");
    let names = |name| worker.iter().find(|call| call.name == name).unwrap().comm.as_deref();
    assert_eq!((names("set_task_comm"), names("sleep_ticks")), (Some("worker"), Some("renamed")));
}

#[test]
fn every_prologue_with_swapped_returns_gives_the_true_graph() {
    let bench = Bench::new();
    for flags in [&format!("{FENTRY} -mnop-mcount"), &format!("{FENTRY} -fno-omit-frame-pointer"), CLASSIC] {
        bench.compare_whole(flags, "--cpus 2", "swap");
    }
}

#[test]
fn one_vcpu_and_eight_give_the_true_graph() {
    let bench = Bench::new();
    for cpus in ["--cpus 1", "--cpus 8"] {
        bench.compare_whole(&format!("{FENTRY} {THUNKS}"), cpus, "sites");
    }
}

/// There a trap leaves RIP on itself, where some other hosts leave it past.
#[test]
fn the_emulated_host_gives_the_true_graph() {
    let bench = Bench::new();
    bench.compare_whole(&format!("{FENTRY} {THUNKS} -mnop-mcount"), "--cpus 2 --host emulated", "sites");
    bench.compare_whole(CLASSIC, "--cpus 2 --host emulated", "swap");
    assert_eq!(bench.desk.info()["host"], "emulated");
}

#[test]
fn sites_are_found_by_disassembly_without_a_table() {
    let bench = Bench::new();
    for flags in [FENTRY, CLASSIC] {
        bench.compare_whole(&format!("{} {THUNKS}", flags.replace("-mrecord-mcount", "")), "--cpus 2", "sites");
    }
}

#[test]
fn without_btf_tasks_are_told_apart_by_their_stacks() {
    let bench = Bench::new();
    bench.desk.build_kernel("traced", &format!("{} {THUNKS}", FENTRY.replace("-gbtf", "")));
    // This runs on the next task's stack, so by stacks it belongs to that task and not to `current`.
    let (calls, _) = bench.compare("--cpus 2", &Filter { hidden: &["account_switch"], ..Filter::default() });
    assert!(calls.iter().all(|call| call.pid.is_none() && call.comm.is_none()));
    assert_eq!(by_task(&calls).len(), 9, "two idle tasks, init, and six workers on three stacks");
    assert!(bench.desk.run("replay").stdout.contains("<task 3>"));
}

#[test]
fn each_filter_gives_its_part_of_the_true_graph() {
    let (bench, none) = (Bench::new(), Filter::default);
    for flags in [&format!("{FENTRY} {THUNKS} -mnop-mcount"), CLASSIC] {
        bench.desk.build_kernel("traced", flags);
        for filter in [
            Filter { roots: &["hanoi", "migrate_to", "do_exit"], ..none() },
            Filter { only: &["is_even", "processor_id", "walk_path"], ..none() },
            Filter { only: &["square_next", "do_exit", "schedule_tail"], ..none() },
            Filter { hidden: &["work_*", "is_odd", "schedule"], ..none() },
            Filter { depth: Some(3), ..none() },
            Filter { roots: &["worker"], depth: Some(2), ..none() },
            Filter {
                roots: &["work_round"],
                only: &["hanoi", "move_*"],
                hidden: &["move_disc"],
                depth: Some(2),
                ..none()
            },
        ] {
            engines_for(flags)
                .iter()
                .for_each(|engine| _ = bench.compare(&format!("--engine {engine} --cpus 2"), &filter));
        }
    }
}

/// The self-logging build leaves these out, and so must the graph that is compared with it.
const UNLOGGED: &[&str] = &["print*", "report", "wait_for_exit"];

fn stepped() -> Filter {
    Filter { hidden: UNLOGGED, siteless: true, ..Filter::default() }
}

#[test]
fn stepping_beside_probes_adds_the_functions_with_no_site() {
    let bench = Bench::new();
    for flags in [&format!("{FENTRY} {THUNKS} -mnop-mcount -mindirect-branch=thunk"), CLASSIC] {
        bench.desk.build_kernel("traced", flags);
        let filters = [stepped(), Filter { roots: &["work_round"], ..stepped() }];
        for (engine, filter) in engines_for(flags).iter().flat_map(|engine| filters.iter().map(move |it| (engine, it)))
        {
            let (calls, _) = bench.compare(&format!("--engine {engine} --cpus 2 --branches step"), filter);
            let has_site = |name: &str| !name.starts_with("lib_") && !["common_interrupt", "exc_nmi"].contains(&name);
            let in_tasks = calls.iter().filter(|call| call.pid != Some(0));
            in_tasks.for_each(|call| assert_eq!(call.source == "probe", has_site(&call.name), "{call:?}"));
            assert_eq!(bench.desk.info()["branch_gaps"], 0);
        }
    }
}

#[test]
fn stepping_alone_gives_the_true_graph_of_a_kernel_built_without_pg() {
    let bench = Bench::new();
    bench.desk.build_kernel("traced", "-gbtf");
    for (host, filter) in [
        ("native", stepped()),
        ("native", Filter { roots: &["lib_apply", "walk_path"], ..stepped() }),
        ("emulated", stepped()),
    ] {
        let (calls, _) = bench.compare(&format!("--cpus 2 --engine none --branches step --host {host}"), &filter);
        assert!(calls.iter().all(|call| call.source == "branch"));
        assert_eq!(bench.desk.info()["branch_gaps"], 0);
    }
}
