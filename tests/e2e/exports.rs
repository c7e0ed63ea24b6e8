//! Each export in the program that it is for. The guest's names are chosen to break those programs.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::graph::{Call, by_task};
use crate::harness::{Desk, source};
use crate::kernels::cached;

const SYMBOL: &str = "a\"<b>&;\\\x1b[0m";

/// Leaves a trace with tasks, a function and a log line that have such names.
fn with_awkward_names() -> (Desk, Vec<Call>) {
    let desk = Desk::new();
    desk.build_variant("kernel", "names", "-mfunction-return=thunk-extern");
    desk.shell(&format!("objcopy --redefine-sym 'hanoi={SYMBOL}' kernel"));
    desk.record("kernel", "--cpus 1 --append scenario=variant -g named_task --engine breakpoint").exits(0);
    let calls = desk.calls();
    assert_eq!(by_task(&calls).len(), 7);
    assert_eq!((calls[0].comm.as_deref(), &*calls[1].name), (Some("</script><b>"), SYMBOL));
    (desk, calls)
}

fn with_migrating_tasks() -> (Desk, Vec<Call>) {
    let desk = Desk::new();
    desk.record("builtin:calls", "").exits(0);
    let calls = desk.calls();
    (desk, calls)
}

fn printable(name: &str) -> String {
    guestgraph::graph::text::printable(name).into()
}

#[test]
fn no_view_passes_on_an_escape_a_line_break_or_a_formula() {
    let (desk, _) = with_awkward_names();
    let reports = ["report --by-task", "report --by-task --format csv", "report --callers move_disc"];
    for view in ["replay -v --caller", "info -v", "stacks", "dump", "dump --format folded"].iter().chain(&reports) {
        let text = desk.run(view).exits(0).stdout;
        assert!(!text.contains(|c: char| c.is_control() && c != '\n') && !text.contains("\nline"), "{view}: {text}");
    }
    desk.write("report.csv", desk.run("report --by-task -D 1 --format csv").stdout);
    let read = "import csv; print(*(row['task'] for row in csv.DictReader(open('report.csv'))), sep='\\\\n')";
    let tasks = desk.shell(&format!("python3 -X utf8 -c \"{read}\""));
    assert!(tasks.starts_with("</script><b>-2\na;b-3\n'=1+1-4\nq\"u,o'\\-5\nnew\\nline-6\n"), "{tasks}");
}

#[test]
fn perfettos_schema_reads_the_same_calls() {
    for (desk, calls) in [with_migrating_tasks(), with_awkward_names()] {
        desk.run("dump --format perfetto -o trace").exits(0);
        let convert = "from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace; \
                       from google.protobuf.json_format import MessageToJson; import sys; \
                       print(MessageToJson(Trace.FromString(sys.stdin.buffer.read())))";
        let trace = desk.shell(&format!("'{}' -c '{convert}' <trace", cached("python/bin/python")));
        let trace: Value = serde_json::from_str(&trace).unwrap();

        let number = |value: &Value| value.as_str().map_or(0, |text| text.parse::<u64>().unwrap());
        let (mut names, mut tracks, mut open) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::<_, Vec<usize>>::new());
        let mut slices = BTreeMap::<u64, Vec<(usize, String, u64, u64)>>::new();
        for packet in trace["packet"].as_array().unwrap() {
            for name in packet["internedData"]["eventNames"].as_array().into_iter().flatten() {
                assert_eq!(names.insert(number(&name["iid"]), name["name"].as_str().unwrap()), None);
            }
            let (descriptor, event) = (&packet["trackDescriptor"], &packet["trackEvent"]);
            tracks.insert(number(&descriptor["uuid"]), descriptor);
            let (track, time) = (number(&event["trackUuid"]), number(&packet["timestamp"]));
            let (slices, open) = (slices.entry(track).or_default(), open.entry(track).or_default());
            if event["type"] == "TYPE_SLICE_BEGIN" {
                slices.push((open.len(), names[&number(&event["nameIid"])].into(), time, 0));
                open.push(slices.len() - 1);
            } else if event["type"] == "TYPE_SLICE_END" {
                slices[open.pop().unwrap()].3 = time;
            }
        }
        assert!(open.values().all(Vec::is_empty));
        let is_vcpu = |track: &u64| tracks[track]["name"].as_str().is_some_and(|name| name.starts_with("vCPU"));
        let (vcpus, tasks): (Vec<_>, Vec<_>) =
            slices.into_iter().filter(|it| !it.1.is_empty()).partition(|it| is_vcpu(&it.0));
        assert_eq!(vcpus.len(), usize::from(calls.iter().map(|call| call.cpu).max().unwrap()) + 1);
        let slice = |call: &&Call| (call.depth, printable(&call.name), call.start_ns, call.start_ns + call.dur_ns);
        let expected = by_task(&calls).into_values().map(|task| Vec::from_iter(task.iter().map(slice)));
        assert!(tasks.into_iter().map(|it| it.1).eq(expected));
    }
}

#[test]
fn trace_cmd_prints_the_same_graph() {
    for (desk, calls) in [with_migrating_tasks(), with_awkward_names()] {
        desk.run("dump --format trace-dat -o trace.dat").exits(0);
        let (text, mut theirs) = (desk.shell("trace-cmd report trace.dat"), BTreeMap::<u32, Vec<_>>::new());
        for (start, column) in
            text.lines().filter(|it| it.contains("funcgraph_entry")).filter_map(|it| it.rsplit_once('|'))
        {
            let pid = start.rsplit_once(" [00").unwrap().0.rsplit_once('-').unwrap().1.trim().parse().unwrap();
            let name = column.trim_start().split("()").next().unwrap().to_owned();
            theirs.entry(pid).or_default().push(((column.len() - column.trim_start().len()) / 2 - 1, name));
        }
        assert_eq!(theirs.values().map(Vec::len).sum::<usize>(), calls.len());
        // The idle tasks share a pid.
        for task in by_task(&calls).into_values().filter(|task| task[0].pid != Some(0)) {
            let ours = Vec::from_iter(task.iter().map(|call| (call.depth, printable(&call.name))));
            assert_eq!(theirs[&task[0].pid.unwrap()], ours);
        }
    }
}

#[test]
fn flamegraph_pl_sums_the_folded_weights_to_the_reports_total() {
    for ((desk, calls), name) in [(with_migrating_tasks(), "work_round"), (with_awkward_names(), "named_task")] {
        desk.run("dump --format folded -o folded").exits(0);
        let svg =
            desk.shell("perl /usr/share/perl5/Devel/NYTProf/flamegraph.pl --minwidth 0 --countname ns folded 2>&1");
        let weights = |name: &str| -> u64 {
            let title = format!("<title>{name} (");
            svg.split(&title)
                .skip(1)
                .map(|it| it.split(' ').next().unwrap().replace(',', "").parse::<u64>().unwrap())
                .sum()
        };
        assert!(!svg.contains("Ignored") && !svg.contains("<b>"));
        assert_eq!(weights("all"), desk.json("report --format json")["total_ns"]);
        assert_eq!(weights(name), calls.iter().filter(|call| call.name == name).map(|call| call.dur_ns).sum::<u64>());
    }
}

#[test]
fn flame_graphs_page_draws_zooms_searches_and_explains_in_chromium() {
    let (desk, calls) = with_awkward_names();
    let page = desk.run("dump --format flamegraph --raw-time").exits(0).stdout;
    assert!(!page.contains("http"), "it needs nothing else");
    let user = std::fs::read_to_string(source("tests/e2e/programs/flamegraph.js")).unwrap();
    desk.write("page.html", format!("{page}<script>{user}</script>"));
    let dom = desk.shell(
        "HOME=$PWD chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
         --host-resolver-rules='MAP * ~NOTFOUND' --window-size=1200,600 --dump-dom page.html",
    );
    let bytes = dom.split("SEEN").nth(1).unwrap().split('%').enumerate().flat_map(|(index, part)| {
        let escaped = (index > 0).then(|| u8::from_str_radix(&part[..2], 16).unwrap());
        escaped.into_iter().chain(part[if index > 0 { 2 } else { 0 }..].bytes())
    });
    let seen: Value = serde_json::from_slice(&Vec::from_iter(bytes)).unwrap();

    let mut rows = BTreeMap::<u64, Vec<(&str, f64)>>::new();
    for each in seen["boxes"].as_array().unwrap() {
        rows.entry(each[1].as_u64().unwrap()).or_default().push((each[0].as_str().unwrap(), each[2].as_f64().unwrap()));
    }
    let [all, tasks, roots, ..] = Vec::from_iter(rows.values().rev())[..] else { panic!("{seen}") };
    let raw = desk.dump::<Call>("jsonl --raw-time -D 1");
    for call in &raw {
        let width = tasks.iter().find(|it| it.0 == printable(call.comm.as_ref().unwrap())).unwrap().1;
        let share = call.dur_ns as f64 / raw.iter().map(|call| call.dur_ns).sum::<u64>() as f64;
        assert!((width - share * all[0].1).abs() < 1.0, "{call:?}");
    }
    assert!(roots.len() == 7 && rows.len() <= 3 + calls.iter().map(|call| call.depth).max().unwrap());
    assert!(seen["found"][0] == "move_disc" && seen["tip"].as_str().unwrap().ends_with("\n1 calls"), "{seen}");
    assert!(seen["zoomed"] == true && seen["reset"] == true, "{seen}");
}

#[test]
fn graphviz_draws_each_edge_with_its_count() {
    let (desk, _) = with_awkward_names();
    desk.run("dump --format dot -o graph.dot").exits(0);
    let graph: Value = serde_json::from_str(&desk.shell("dot -Tjson graph.dot 2>&1")).unwrap();
    let drawn = |it: &Value| {
        let texts = it["_ldraw_"].as_array().unwrap().iter().filter_map(|step| step["text"].as_str());
        Vec::from_iter(texts).join(" ").replace(&printable(SYMBOL), "hanoi")
    };
    let node = |index: &Value| drawn(&graph["objects"][index.as_u64().unwrap() as usize]);
    let edge = |it: &Value| format!("{}, {}: {}", node(&it["tail"]), node(&it["head"]), drawn(it));
    let mut edges = Vec::from_iter(graph["edges"].as_array().unwrap().iter().map(edge));
    edges.sort();
    assert_eq!(edges, ["hanoi 49, hanoi 49: 42", "hanoi 49, move_disc 21: 21", "named_task 7, hanoi 49: 7"]);
}

#[test]
fn exports_take_replays_filters_and_a_time_range() {
    let (desk, _) = with_awkward_names();
    let raw = desk.dump::<Call>("jsonl --raw-time -D 1");
    let range = format!("-r {}ns~{}ns -g move_disc", raw[1].start_ns, raw[2].start_ns + raw[2].dur_ns);
    assert_eq!(
        Vec::from_iter(desk.dump::<Call>(&format!("jsonl {range}")).iter().map(|it| it.pid.unwrap())),
        [3, 3, 3, 4, 4, 4]
    );
    assert_eq!(desk.run(&format!("dump --format folded {range}")).stdout.lines().count(), 2);
    desk.run(&format!("dump --format trace-dat -o trace.dat {range}")).exits(0);
    assert_eq!(desk.shell("trace-cmd report trace.dat | grep -c move_disc"), "6\n");
}
