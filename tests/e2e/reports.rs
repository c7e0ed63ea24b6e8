//! Checks `report` against sums over the output of `dump --format jsonl`.

use serde_json::{Value, json};

use crate::graph::named;
use crate::harness::Desk;

fn rows(desk: &Desk, options: &str, name: &str) -> Vec<Value> {
    desk.json(&format!("report --format json {options}"))[name].as_array().unwrap().clone()
}

#[test]
fn each_functions_figures_are_those_of_its_calls_and_recursion_counts_once() {
    let desk = Desk::new();
    desk.record("builtin:calls", "").exits(0);
    let calls = desk.calls();
    let functions = rows(&desk, "", "functions");
    assert_eq!(functions.iter().map(|row| row["calls"].as_u64().unwrap()).sum::<u64>(), calls.len() as u64);
    for row in &functions {
        let own_calls = named(&calls, row["fn"].as_str().unwrap());
        let mut durations = Vec::from_iter(own_calls.iter().map(|call| call.dur_ns));
        durations.sort_unstable();
        assert_eq!(row["self_ns"], own_calls.iter().map(|call| call.self_ns).sum::<u64>());
        assert_eq!(row["avg_ns"], durations.iter().sum::<u64>() / own_calls.len() as u64);
        assert_eq!(row["max_ns"], durations[own_calls.len() - 1]);
        for (column, percent) in [("p50_ns", 50), ("p99_ns", 99)] {
            let truth = durations[(own_calls.len() * percent).div_ceil(100) - 1];
            assert!(
                row[column].as_u64().unwrap().abs_diff(truth) <= if own_calls.len() > 1024 { truth / 100 } else { 0 }
            );
        }
    }
    let outermost = named(&calls, "hanoi").into_iter().filter(|call| call.calling_function() != "hanoi");
    let hanoi = functions.iter().find(|row| row["fn"] == "hanoi").unwrap();
    assert_eq!(hanoi["total_ns"], outermost.map(|call| call.dur_ns).sum::<u64>());

    for (sort, column) in [("calls", "calls"), ("total", "total_ns"), ("self", "self_ns"), ("p99", "p99_ns")] {
        let sorted = rows(&desk, &format!("--sort {sort}"), "functions");
        assert!(sorted.iter().rev().is_sorted_by_key(|row| row[column].as_u64()));
    }
    let by_task = rows(&desk, "--by-task -g work_round -D 1", "functions");
    assert_eq!(Vec::from_iter(by_task.iter().map(|row| &row["calls"])), [3; 6]);
    let csv = desk.run("report --format csv --sort name --top 1").exits(0).stdout;
    assert!(csv.starts_with("calls,total_ns,self_ns,avg_ns,p50_ns,p99_ns,max_ns,fn\n") && csv.lines().count() == 2);
    assert!(desk.run("report").exits(0).stdout.lines().any(|line| line.ends_with("  hanoi") && line.contains("s ")));
}

#[test]
fn callers_are_every_path_that_led_there() {
    let desk = Desk::new();
    desk.record("builtin:pattern", "-g scenario_pattern").exits(0);
    let paths = rows(&desk, "--callers move_disc", "paths");
    let found = Vec::from_iter(paths.iter().map(|row| json!([row["calls"], row["path"]])));
    let outer = json!([1, ["kernel_init", "scenario_pattern", "hanoi", "move_disc"]]);
    assert_eq!(found, [json!([2, ["kernel_init", "scenario_pattern", "hanoi", "hanoi", "move_disc"]]), outer]);
    desk.run("report --callers move_disk").exits(2).says("did you mean move_disc?");
}

#[test]
fn diff_of_two_kernels_sees_through_the_compilers_suffixes_and_a_new_name() {
    let desk = Desk::new();
    desk.build_kernel("old", "-pg -mfentry -mrecord-mcount");
    desk.shell("objcopy --redefine-sym hanoi=hanoi.isra.0.constprop.1 --redefine-sym square=squared old new");
    desk.record("old", "--append scenario=pattern -g scenario_pattern -o before").exits(0);
    desk.record("new", "--append scenario=pattern -g scenario_pattern -o after").exits(0);
    desk.record("old", "--append scenario=pattern -g scenario_pattern -D 3 -l scenario_pattern,hanoi -o cut").exits(0);
    let differences = |options: &str| {
        let line = |row: &Value| format!("{} {} {}", row["change"], row["name"], row["difference"]).replace('"', "");
        Vec::from_iter(rows(&desk, options, "differences").iter().map(line))
    };
    // Times differ between any two runs, and the counts here do not.
    let paired = rows(&desk, "before --diff after", "differences");
    assert!(paired.iter().all(|row| row["kind"] == "function" && row["difference"] == 0), "{paired:?}");
    assert!(paired.iter().any(|row| row["name"] == "squared" && row["old_name"] == "square"), "{paired:?}");
    assert!(differences("before --diff cut").contains(&"changed hanoi -> hanoi -4".into()));
    assert_eq!(desk.run("report before --diff before").exits(0).stdout, "# no differences\n");
}
