//! Debian's kernels, against their own function_graph tracer.

use std::collections::HashMap;

use crate::harness::{Desk, source};
use crate::kernels::{ENGINES, debian};

const SYSCALLS: [&str; 7] = [
    "__x64_sys_nanosleep",
    "__x64_sys_getpgid",
    "__x64_sys_newuname",
    "__x64_sys_newstat",
    "__x64_sys_chmod",
    "__x64_sys_mkdir",
    "__x64_sys_rmdir",
];
const ROUNDS: usize = 21;
/// function_graph turns this tracepoint on for itself, which adds a call to every context switch. With it on in both
/// runs, the kernel does the same in both.
const MACHINE: &str = "--append trace_event=sched:sched_switch";

/// Depths and names, in entry order.
type Tree = Vec<(usize, String)>;

/// The calls that interrupt entry code makes.
fn is_interrupt(name: &str) -> bool {
    name.starts_with("__sysvec_") || matches!(name, "irq_enter_rcu" | "irq_exit_rcu" | "__common_interrupt")
}

/// The workload's trees, from function_graph text, without the subtrees whose root is `removed`.
fn trees(text: &str, removed: fn(&str) -> bool) -> Vec<Tree> {
    let (mut trees, mut open) = (Vec::<Tree>::new(), Vec::new());
    for line in text.lines() {
        let [task, _, column] = line.splitn(3, '|').map(str::trim).collect::<Vec<_>>()[..] else { continue };
        if !task.contains(" measure") {
            continue;
        }
        if column.starts_with('}') {
            open.pop().unwrap();
        } else if let Some((name, rest)) = column.split_once("()").filter(|_| !column.starts_with("/*")) {
            if open.is_empty() {
                trees.push(Tree::new());
            }
            open.push(name);
            if !open.iter().any(|name| removed(name)) {
                trees.last_mut().unwrap().push((open.len() - 1, name.into()));
            }
            open.truncate(open.len() - usize::from(rest.starts_with(';')));
        }
    }
    assert_eq!(open, [""; 0]);
    trees
}

/// Slow paths come and go, so it is each system call's usual tree that counts.
fn most_frequent(trees: &[Tree], root: &str) -> Tree {
    let mut counts = HashMap::<&Tree, usize>::new();
    trees.iter().filter(|tree| tree[0].1 == root).for_each(|tree| *counts.entry(tree).or_default() += 1);
    assert_eq!(counts.values().sum::<usize>(), ROUNDS, "{root}");
    counts.into_iter().max_by_key(|&(tree, count)| (count, tree)).unwrap().0.clone()
}

fn compare(ours: &[Tree], theirs: &[Tree], root: &str) -> Result<(), String> {
    let (ours, theirs) = (most_frequent(ours, root), most_frequent(theirs, root));
    match (0..ours.len().max(theirs.len())).find(|&index| ours.get(index) != theirs.get(index)) {
        Some(at) => Err(format!("call {at} of {root}: we have {:?}, and ftrace {:?}", ours.get(at), theirs.get(at))),
        None => Ok(()),
    }
}

/// The comparison must notice the loss of any one call, and its move to another parent.
fn assert_comparison_is_sharp(ours: &[Tree], theirs: &[Tree], root: &str) {
    let tree = most_frequent(ours, root);
    for index in 1..tree.len() {
        let (mut without, mut moved) = (tree.clone(), tree.clone());
        without.remove(index);
        moved[index].0 = if tree[index].0 > 1 { tree[index].0 - 1 } else { 2 };
        assert!([without, moved].into_iter().all(|wrong| compare(&vec![wrong; ROUNDS], theirs, root).is_err()));
    }
}

fn graph_equals_function_graph(series: &str) {
    let (desk, kernel, roots) = (Desk::new(), debian(series), SYSCALLS.join(","));
    desk.compile("syscalls", "-static -o syscalls");
    std::fs::copy(source("tests/e2e/programs/ftrace.sh"), desk.path("ftrace.sh")).unwrap();

    // With no probes at all, so that the truth owes nothing to the tracer.
    let truth = format!("{MACHINE} --engine none --copy syscalls -- ./ftrace.sh {roots} ./syscalls {ROUNDS}");
    let truth = desk.record(&kernel, &truth).exits(0).stdout;
    let (available, graph) = truth.split_once("# tracer: function_graph").unwrap();
    let theirs = trees(graph, is_interrupt);
    assert!(
        most_frequent(&theirs, SYSCALLS[0]).iter().any(|(_, name)| name.starts_with("finish_task_switch")),
        "it sleeps"
    );
    assert!(most_frequent(&theirs, "__x64_sys_newstat").len() > 200);

    // The kernel lists the site of an overridden weak function under this name, and refuses to trace it.
    let mut available: Vec<&str> =
        available.lines().filter(|name| !name.starts_with("__ftrace_invalid_address__")).collect();
    let listed = crate::harness::run(desk.command("list -k").arg(&kernel)).exits(0).stdout;
    let mut listed: Vec<&str> = listed.lines().collect();
    available.sort_unstable();
    listed.sort_unstable();
    assert!(listed.len() > 30_000 && listed == available, "{} listed, and {} available", listed.len(), available.len());

    let check =
        format!("grep -q 0 /proc/sys/kernel/ftrace_enabled && ! grep tracefs /proc/mounts && exec ./syscalls {ROUNDS}");
    for engine in ENGINES {
        let options = format!("{MACHINE} --engine {engine} --append sysctl.kernel.ftrace_enabled=0 -g {roots}");
        desk.record_script(&kernel, &format!("{options} --copy syscalls"), &check).exits(0);
        assert_agrees(&desk, &theirs);
    }
}

/// Compares the desk's trace with the guest's own trees.
fn assert_agrees(desk: &Desk, theirs: &[Tree]) {
    let info = desk.ended("exit");
    assert_eq!([&info["inferred"], &info["open"], &info["overruns"]], [0; 3]);

    // Our own idea of what is an interrupt must agree with going by names, too.
    let by_flag = trees(&desk.run("replay --no-irqs").exits(0).stdout, |_| false);
    assert!(by_flag == trees(&desk.run("replay").exits(0).stdout, is_interrupt));
    for root in SYSCALLS {
        compare(&by_flag, theirs, root).unwrap();
        assert_comparison_is_sharp(&by_flag, theirs, root);
    }
}

#[test]
fn linux_6_1_graph_equals_its_own_function_graph() {
    graph_equals_function_graph("6.1");
}

#[test]
fn linux_6_12_graph_equals_its_own_function_graph() {
    graph_equals_function_graph("6.12");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn both_engines_agree_with_function_graph_on_vmx_with_ept_in_bochs() {
    let (desk, roots) = (Desk::new(), SYSCALLS.join(","));
    desk.compile("syscalls", "-static -o syscalls");
    desk.shell(&format!("cp -L '{}' '{}' .", debian("6.12"), source("tests/e2e/programs/ftrace.sh")));
    let record = format!("guestgraph record -k vmlinuz --timeout 30m --host native {MACHINE} --copy syscalls --engine");
    // The guest is still busy for some seconds after its boot, and a task that sleeps then takes another path.
    let lines = format!(
        "{record} none -- ./ftrace.sh {roots} ./syscalls {ROUNDS} | grep measure >out/truth
         for engine in inline breakpoint; do
             {record} $engine -g {roots} -o out/$engine -- sh -c 'sleep 6; ./syscalls {ROUNDS}'
         done"
    );
    // It has a time limit of its own, and needs longer than the others have.
    let mut bochs = std::process::Command::new(source("scripts/bochs"));
    assert!(bochs.current_dir(desk.path("")).args([crate::harness::BINARY, &lines]).status().unwrap().success());
    let theirs = trees(&desk.shell("cat out/truth"), is_interrupt);
    for engine in ENGINES {
        desk.shell(&format!("cp out/{engine} guestgraph.trace"));
        assert_eq!(desk.info()["engine"], engine);
        assert_agrees(&desk, &theirs);
    }
}
