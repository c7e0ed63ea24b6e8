//! Compares the graphs of Debian's kernels with what their own function_graph tracer records.

use std::collections::{BTreeSet, HashMap};

use crate::graph::named;
use crate::harness::{Desk, run, source};
use crate::kernels::{ENGINES, built, debian, slow_tests};

pub const SYSCALLS: [&str; 7] = [
    "__x64_sys_nanosleep",
    "__x64_sys_getpgid",
    "__x64_sys_newuname",
    "__x64_sys_newstat",
    "__x64_sys_chmod",
    "__x64_sys_mkdir",
    "__x64_sys_rmdir",
];
pub const ROUNDS: usize = 21;
/// function_graph turns this tracepoint on for itself, which adds a call to every context switch. With it on in both
/// runs, the kernel does the same in both.
pub const COMMON_OPTIONS: &str = "--append trace_event=sched:sched_switch";

/// An interrupt leaves this call for its own end, or for the context switch that it causes.
const DEFERRED_REARMING: &str = "__hrtimer_rearm_deferred";

/// One call in a tree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Node {
    pub depth: usize,
    pub name: String,
}

/// The calls of one system call, in entry order.
pub type Tree = Vec<Node>;

/// Says whether this is one of the functions that the interrupt entry code calls.
pub fn is_interrupt(name: &str) -> bool {
    name.starts_with("__sysvec_")
        || name.ends_with("irqentry_exit_cond_resched")
        || matches!(name, "irq_enter_rcu" | "irq_exit_rcu" | "__common_interrupt" | DEFERRED_REARMING)
}

/// Parses the workload's trees from function_graph text, and leaves out each subtree whose root `is_removed`.
pub fn parse_trees(text: &str, is_removed: fn(&str) -> bool) -> Vec<Tree> {
    let mut trees = Vec::<Tree>::new();
    let mut stack = Vec::new();
    for line in text.lines() {
        let [task, _, column] = line.splitn(3, '|').map(str::trim).collect::<Vec<_>>()[..] else { continue };
        if !task.contains(" measure") || column.starts_with("/*") {
            continue;
        }
        if column.starts_with('}') {
            stack.pop().unwrap();
        } else if let Some((name, rest)) = column.split_once("()") {
            let depth = stack.len();
            if depth == 0 {
                trees.push(Tree::new());
            }
            stack.push(name);
            if !stack.iter().any(|name| is_removed(name)) {
                trees.last_mut().unwrap().push(Node { depth, name: name.into() });
            }
            let is_leaf = rest.starts_with(';');
            if is_leaf {
                stack.pop();
            }
        }
    }
    assert!(stack.is_empty(), "{stack:?} never returned");
    // If an interrupt comes while ftrace is entering or leaving a root, ftrace prints it as a tree of its own.
    trees.retain(|tree| !tree.is_empty());
    trees
}

/// Returns the most frequent tree of the system call `root`. Slow paths come and go, so only that one is compared.
fn most_frequent(trees: &[Tree], root: &str) -> Tree {
    let mut counts = HashMap::<&Tree, usize>::new();
    for tree in trees.iter().filter(|tree| tree[0].name == root) {
        *counts.entry(tree).or_default() += 1;
    }
    assert_eq!(counts.values().sum::<usize>(), ROUNDS, "{root}");
    let (tree, _) = counts.into_iter().max_by_key(|&(tree, count)| (count, tree)).unwrap();
    tree.clone()
}

fn compare(ours: &[Tree], theirs: &[Tree], root: &str) -> Result<(), String> {
    let ours = most_frequent(ours, root);
    let theirs = most_frequent(theirs, root);
    match (0..ours.len().max(theirs.len())).find(|&index| ours.get(index) != theirs.get(index)) {
        Some(at) => Err(format!("call {at} of {root}: we have {:?}, and ftrace {:?}", ours.get(at), theirs.get(at))),
        None => Ok(()),
    }
}

/// Checks that the comparison fails if any one call is lost, or moves to another parent.
fn assert_comparison_notices_each_change(ours: &[Tree], theirs: &[Tree], root: &str) {
    let tree = most_frequent(ours, root);
    for index in 1..tree.len() {
        let mut without = tree.clone();
        without.remove(index);
        let mut moved = tree.clone();
        moved[index].depth = if tree[index].depth > 1 { tree[index].depth - 1 } else { 2 };
        for wrong in [without, moved] {
            assert!(compare(&vec![wrong; ROUNDS], theirs, root).is_err());
        }
    }
}

/// What is known of a kernel beforehand.
struct Expected {
    /// It has more sites than this.
    sites: usize,
    /// Its `stat` makes more calls than this.
    calls_in_stat: usize,
    /// Whether it lists the site of an overridden weak function under a name that says so.
    marks_weak_sites: bool,
}

const DEBIAN: Expected = Expected { sites: 30_000, calls_in_stat: 200, marks_weak_sites: true };

fn graph_equals_function_graph(kernel: &str, expected: Expected) {
    let (desk, kernel, roots) = (Desk::new(), kernel.to_owned(), SYSCALLS.join(","));
    desk.compile("syscalls", "syscalls", "-static");
    std::fs::copy(source("tests/e2e/programs/ftrace.sh"), desk.path("ftrace.sh")).unwrap();

    // This run has no probes at all, so that the truth owes nothing to the tracer.
    let truth = format!("{COMMON_OPTIONS} --engine none --copy syscalls -- ./ftrace.sh {roots} ./syscalls {ROUNDS}");
    let truth = desk.record(&kernel, &truth).exits(0).stdout;
    let (available, graph) = truth.split_once("# tracer: function_graph").unwrap();
    let theirs = parse_trees(graph, is_interrupt);
    assert!(
        most_frequent(&theirs, SYSCALLS[0]).iter().any(|node| node.name.starts_with("finish_task_switch")),
        "it sleeps"
    );
    let calls_in_stat = most_frequent(&theirs, "__x64_sys_newstat").len();
    assert!(calls_in_stat > expected.calls_in_stat, "stat makes {calls_in_stat} calls");

    // The kernel lists the site of an overridden weak function under this name, and refuses to trace it.
    let mut available: Vec<&str> =
        available.lines().filter(|name| !name.starts_with("__ftrace_invalid_address__")).collect();
    let listed = run(desk.command("list -k").arg(&kernel)).exits(0).stdout;
    let mut listed: Vec<&str> = listed.lines().collect();
    available.sort_unstable();
    listed.sort_unstable();
    if !expected.marks_weak_sites {
        // An older kernel lists them under the name of the function before them.
        let mut ours = listed.iter().peekable();
        let count = available.len();
        available.retain(|name| ours.next_if_eq(&name).is_some());
        assert!(available.len() * 50 > count * 49);
    }
    assert!(
        listed.len() > expected.sites && listed == available,
        "{} listed, and {} available",
        listed.len(),
        available.len()
    );

    // The newest kernels no longer let ftrace be disabled.
    let is_off = "{ grep -q 0 /proc/sys/kernel/ftrace_enabled || dmesg | grep -q 'no longer disables ftrace'; }";
    let check = format!("{is_off} && ! grep tracefs /proc/mounts && exec ./syscalls {ROUNDS}");
    for engine in ENGINES {
        let options = format!("{COMMON_OPTIONS} --engine {engine} --append sysctl.kernel.ftrace_enabled=0 -g {roots}");
        desk.record_script(&kernel, &format!("{options} --copy syscalls"), &check).exits(0);
        assert_agrees(&desk, &theirs);
    }
}

/// With no interrupt entry in the trace, only `preempt_count` can say that a call is in one. Its bits have moved between releases.
fn interrupts_are_marked_under_a_filter(series: &str) {
    let desk = Desk::new();
    for engine in ENGINES {
        let options = format!("--engine {engine} -l update_process_times,vfs_mkdir");
        desk.record_script(&debian(series), &options, "sleep 0.1; mkdir /x").exits(0);
        let calls = desk.calls();
        for (name, is_in_interrupt) in [("update_process_times", true), ("vfs_mkdir", false)] {
            let marks = BTreeSet::from_iter(named(&calls, name).iter().map(|call| call.irq));
            assert_eq!(marks, [is_in_interrupt].into(), "{series}, {engine}: {name}");
        }
    }
}

/// Compares `guestgraph.trace` with the trees from the guest's own ftrace.
fn assert_agrees(desk: &Desk, theirs: &[Tree]) {
    let info = desk.ended("exit");
    assert_eq!([&info["inferred"], &info["open"], &info["overruns"]], [0; 3]);

    // The calls that guestgraph flags as interrupts must be the same as those that `is_interrupt` picks by name.
    let by_flag = parse_trees(&desk.run("replay --no-irqs").exits(0).stdout, |name| name == DEFERRED_REARMING);
    assert!(by_flag == parse_trees(&desk.run("replay").exits(0).stdout, is_interrupt));
    assert_trees_agree(&by_flag, theirs, &SYSCALLS);
}

/// Leaves out SLUB's slow path. A workload that happens to begin at the end of a slab takes it in every round.
pub fn without_slab_refills(tree: &Tree) -> Tree {
    let mut refill_depth = None;
    let is_kept = |node: &&Node| {
        let is_refill = node.name.contains("__slab_alloc") || node.name == "free_slab";
        refill_depth = refill_depth.filter(|&depth| node.depth > depth).or(is_refill.then_some(node.depth));
        refill_depth.is_none()
    };
    tree.iter().filter(is_kept).cloned().collect()
}

pub fn assert_trees_agree(ours: &[Tree], theirs: &[Tree], roots: &[impl AsRef<str>]) {
    let [ours, theirs] = &[ours, theirs].map(|trees| Vec::from_iter(trees.iter().map(without_slab_refills)));
    for root in roots.iter().map(AsRef::as_ref) {
        compare(ours, theirs, root).unwrap();
        assert_comparison_notices_each_change(ours, theirs, root);
    }
}

slow_tests! {
    linux_5_10_graph_equals_its_own_function_graph:
        graph_equals_function_graph(&debian("releases/5.10"), Expected { marks_weak_sites: false, ..DEBIAN });
    linux_6_1_graph_equals_its_own_function_graph: graph_equals_function_graph(&debian("6.1"), DEBIAN);
    linux_6_18_graph_equals_its_own_function_graph: graph_equals_function_graph(&debian("releases/6.18"), DEBIAN);
    newest_linux_graph_equals_its_own_function_graph:
        graph_equals_function_graph(&debian("releases/newest"), Expected { calls_in_stat: 180, ..DEBIAN });
    clang_kernels_graph_equals_its_own_function_graph:
        graph_equals_function_graph(&built("clang"), Expected { sites: 5_000, calls_in_stat: 50, marks_weak_sites: true });
    each_release_has_its_interrupts_marked_under_a_filter:
        ["releases/5.10", "6.1", "6.12", "releases/6.18", "releases/newest"].into_iter().for_each(interrupts_are_marked_under_a_filter);
}

#[test]
fn linux_6_12_graph_equals_its_own_function_graph() {
    graph_equals_function_graph(&debian("6.12"), DEBIAN);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn both_engines_agree_with_function_graph_on_vmx_with_ept_in_bochs() {
    let (desk, roots) = (Desk::new(), SYSCALLS.join(","));
    desk.compile("syscalls", "syscalls", "-static");
    desk.shell(&format!("cp -L '{}' '{}' .", debian("6.12"), source("tests/e2e/programs/ftrace.sh")));
    let record =
        format!("guestgraph record -k vmlinuz --timeout 30m --host native {COMMON_OPTIONS} --copy syscalls --engine");
    // The guest is still busy for some seconds after its boot, and a task that sleeps then takes another path.
    let lines = format!(
        "{record} none -- ./ftrace.sh {roots} ./syscalls {ROUNDS} | grep measure >out/truth
         for engine in inline breakpoint; do
             {record} $engine -g {roots} -o out/$engine -- sh -c 'sleep 6; ./syscalls {ROUNDS}'
         done"
    );
    desk.shell_in_bochs(&lines);
    let theirs = parse_trees(&desk.shell("cat out/truth"), is_interrupt);
    for engine in ENGINES {
        desk.shell(&format!("cp out/{engine} guestgraph.trace"));
        assert_eq!(desk.info()["engine"], engine);
        assert_agrees(&desk, &theirs);
    }
}
