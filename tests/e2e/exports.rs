//! Loads each export into the program that it is for. The guest's names are chosen to break those programs.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::graph::{Call, by_task};
use crate::harness::{Desk, stay_on_this_machine};
use crate::kernels::cached;

pub const AWKWARD_SYMBOL: &str = "a\"<b>&;\\\x1b[0m";

/// Records a trace whose tasks, log and one function have awkward names.
fn with_awkward_names() -> (Desk, Vec<Call>) {
    stay_on_this_machine();
    let desk = Desk::new();
    desk.build_variant("kernel", "names", "-mfunction-return=thunk-extern");
    desk.shell(&format!("objcopy --redefine-sym 'hanoi={AWKWARD_SYMBOL}' kernel"));
    desk.record("kernel", "--cpus 1 --append scenario=variant -g named_task --engine breakpoint").exits(0);
    let calls = desk.calls();
    assert_eq!(by_task(&calls).len(), 7);
    assert_eq!((calls[0].comm.as_deref(), &*calls[1].name), (Some("</script><b>"), AWKWARD_SYMBOL));
    (desk, calls)
}

fn with_migrating_tasks() -> (Desk, Vec<Call>) {
    stay_on_this_machine();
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

#[derive(Debug, PartialEq)]
struct Slice {
    depth: usize,
    name: String,
    start: u64,
    end: u64,
}

#[derive(Default)]
struct Track {
    is_vcpu: bool,
    slices: Vec<Slice>,
    /// The indices of the slices that have not ended.
    open: Vec<usize>,
}

/// Returns the tracks that have slices, from the JSON form of a Perfetto trace.
fn perfetto_tracks(trace: &Value) -> Vec<Track> {
    let number = |value: &Value| value.as_str().map_or(0, |text| text.parse::<u64>().unwrap());
    let mut names = BTreeMap::new();
    let mut tracks = BTreeMap::<u64, Track>::new();
    for packet in trace["packet"].as_array().unwrap() {
        for name in packet["internedData"]["eventNames"].as_array().into_iter().flatten() {
            assert_eq!(names.insert(number(&name["iid"]), name["name"].as_str().unwrap()), None);
        }
        if let Some(descriptor) = packet.get("trackDescriptor") {
            let is_vcpu = descriptor["name"].as_str().is_some_and(|name| name.starts_with("vCPU"));
            tracks.entry(number(&descriptor["uuid"])).or_default().is_vcpu = is_vcpu;
        }
        let Some(event) = packet.get("trackEvent") else { continue };
        let track = tracks.get_mut(&number(&event["trackUuid"])).expect("a track is described before it is used");
        let time = number(&packet["timestamp"]);
        if event["type"] == "TYPE_SLICE_BEGIN" {
            let name = names[&number(&event["nameIid"])].into();
            track.slices.push(Slice { depth: track.open.len(), name, start: time, end: 0 });
            track.open.push(track.slices.len() - 1);
        } else if event["type"] == "TYPE_SLICE_END" {
            track.slices[track.open.pop().unwrap()].end = time;
        }
    }
    tracks.into_values().filter(|track| !track.slices.is_empty()).collect()
}

/// Exports the trace for Perfetto, and has Perfetto's own schema turn that into JSON.
fn perfetto_json(desk: &Desk) -> Value {
    desk.run("dump --format perfetto -o trace").exits(0);
    let convert = "from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace; \
                   from google.protobuf.json_format import MessageToJson; import sys; \
                   print(MessageToJson(Trace.FromString(sys.stdin.buffer.read())))";
    serde_json::from_str(&desk.shell(&format!("'{}' -c '{convert}' <trace", cached("python/bin/python")))).unwrap()
}

fn with_values() -> Desk {
    let desk = Desk::new();
    std::fs::copy(crate::harness::source("tests/traces/v2/values.trace"), desk.path("guestgraph.trace")).unwrap();
    desk
}

#[test]
fn perfetto_gets_values_context_switches_and_a_flow_from_each_wake_up() {
    let desk = with_values();
    let trace = perfetto_json(&desk);
    let packets = trace["packet"].as_array().unwrap();
    let lines = desk.dump::<Value>("jsonl");
    let mut switches = Vec::from_iter(lines.iter().filter(|line| line["event"] == "sched:sched_switch"));
    switches.sort_by_key(|line| line["time_ns"].as_u64());
    let exported = packets.iter().filter_map(|packet| packet["ftraceEvents"]["event"][0].get("schedSwitch"));
    assert!(
        switches.len() > 10
            && exported.map(|switch| &switch["nextPid"]).eq(switches.iter().map(|line| &line["fields"]["next_pid"]))
    );

    let flows = |name: &str| Vec::from_iter(packets.iter().filter_map(|packet| packet["trackEvent"][name][0].as_str()));
    let (begun, ended) = (flows("flowIds"), flows("terminatingFlowIds"));
    assert_eq!(begun.len(), lines.iter().filter(|line| line["event"] == "sched:sched_waking").count());
    assert!(ended.len() * 2 > begun.len() && ended.iter().all(|flow| begun.contains(flow)), "{begun:?} {ended:?}");
    for text in [r#""stringValue":"/x/f""#, r#""name":"file->f_inode->i_size""#, r#"rmdir(\"/x\") = -ENOTEMPTY"#] {
        assert!(trace.to_string().contains(text), "{text}");
    }
}

#[test]
fn script_gets_values_and_unsigned_pointers() {
    let desk = with_values();
    let script = r#"on_call("vfs_write", |it| print(`${it.values.file} ${it.values["*pos"]} ${it.args.file > 0}`));
                    on_call("__x64_sys_rmdir", |it| print(it.syscall));
                    on_event("signal_generate", |event| print(event.values.task.comm));"#;
    desk.write("script", script);
    let printed = desk.run("replay --script script").exits(0).stdout;
    for line in ["/x/f 0 true", r#"rmdir("/x") = -ENOTEMPTY"#, "guestgraph-init"] {
        assert!(printed.lines().any(|found| found == line), "{line}\n{printed}");
    }
}

#[test]
fn perfettos_schema_reads_the_same_calls() {
    for (desk, calls) in [with_migrating_tasks(), with_awkward_names()] {
        let tracks = perfetto_tracks(&perfetto_json(&desk));

        assert!(tracks.iter().all(|track| track.open.is_empty()));
        let (vcpus, tasks): (Vec<_>, Vec<_>) = tracks.into_iter().partition(|track| track.is_vcpu);
        assert_eq!(vcpus.len(), usize::from(calls.iter().map(|call| call.cpu).max().unwrap()) + 1);
        let slice = |call: &&Call| Slice {
            depth: call.depth,
            name: printable(&call.name),
            start: call.start_ns,
            end: call.start_ns + call.dur_ns,
        };
        let expected = by_task(&calls).into_values().map(|task| task.iter().map(slice).collect::<Vec<_>>());
        assert!(tasks.into_iter().map(|track| track.slices).eq(expected));
    }
}

#[test]
fn trace_cmd_prints_the_same_graph() {
    for (desk, calls) in [with_migrating_tasks(), with_awkward_names()] {
        desk.run("dump --format trace-dat -o trace.dat").exits(0);
        let text = desk.shell("trace-cmd report trace.dat");
        let mut theirs = BTreeMap::<u32, Vec<_>>::new();
        for line in text.lines().filter(|line| line.contains("funcgraph_entry")) {
            let Some((start, column)) = line.rsplit_once('|') else { continue };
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
                .map(|rest| rest.split(' ').next().unwrap().replace(',', "").parse::<u64>().unwrap())
                .sum()
        };
        assert!(!svg.contains("Ignored") && !svg.contains("<b>"));
        assert_eq!(weights("all"), desk.json("report --format json")["total_ns"]);
        assert_eq!(weights(name), calls.iter().filter(|call| call.name == name).map(|call| call.dur_ns).sum::<u64>());
    }
}

#[test]
fn graphviz_draws_each_edge_with_its_count() {
    let (desk, _) = with_awkward_names();
    desk.run("dump --format dot -o graph.dot").exits(0);
    let graph: Value = serde_json::from_str(&desk.shell("dot -Tjson graph.dot 2>&1")).unwrap();
    let drawn = |object: &Value| {
        let texts = object["_ldraw_"].as_array().unwrap().iter().filter_map(|step| step["text"].as_str());
        Vec::from_iter(texts).join(" ").replace(&printable(AWKWARD_SYMBOL), "hanoi")
    };
    let node = |index: &Value| drawn(&graph["objects"][index.as_u64().unwrap() as usize]);
    let describe = |edge: &Value| format!("{}, {}: {}", node(&edge["tail"]), node(&edge["head"]), drawn(edge));
    let mut edges = Vec::from_iter(graph["edges"].as_array().unwrap().iter().map(describe));
    edges.sort();
    assert_eq!(edges, ["hanoi 49, hanoi 49: 42", "hanoi 49, move_disc 21: 21", "named_task 7, hanoi 49: 7"]);
}

#[test]
fn exports_take_replays_filters_and_a_time_range() {
    let (desk, _) = with_awkward_names();
    let raw = desk.dump::<Call>("jsonl --raw-time -D 1");
    let range = format!("-r {}ns~{}ns -g move_disc", raw[1].start_ns, raw[2].start_ns + raw[2].dur_ns);
    assert_eq!(
        Vec::from_iter(desk.dump::<Call>(&format!("jsonl {range}")).iter().map(|call| call.pid.unwrap())),
        [3, 3, 3, 4, 4, 4]
    );
    assert_eq!(desk.run(&format!("dump --format folded {range}")).stdout.lines().count(), 2);
    desk.run(&format!("dump --format trace-dat -o trace.dat {range}")).exits(0);
    assert_eq!(desk.shell("trace-cmd report trace.dat | grep -c move_disc"), "6\n");
}
