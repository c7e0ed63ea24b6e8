//! Uses the flame graph's page in Chromium.

use std::collections::BTreeMap;

use guestgraph_graph::text::printable;
use guestgraph_graph::{
    Comm, Ending, Header, Identity, Kind, Location, Nanos, Origin, Record, Summary, Symbol, TaskId, Writer,
};
use serde_json::{Value, json};

use crate::exports::AWKWARD_SYMBOL;
use crate::graph::Call;
use crate::harness::{Desk, source};

/// Writes a trace whose tasks and one function have awkward names. It takes no guest, so that Chromium never runs in the emulated host.
fn with_awkward_names() -> (Desk, Vec<Call>) {
    let desk = Desk::new();
    let file = std::fs::File::create(desk.path("guestgraph.trace")).unwrap();
    let mut writer = Writer::new(file, &Header { cpus: 1, ..Header::default() }).unwrap();
    let functions = ["named_task", AWKWARD_SYMBOL, "move_disc"]
        .map(|name| writer.define(Symbol { name: name.into(), ..Symbol::default() }));
    let comms: [&[u8]; 7] =
        [b"</script><b>", b"a;b", b"=1+1", b"q\"u,o'\\", b"new\nline", b"\x1b[2J\x1b]0;x\x07", b"\xff\xfe"];
    let caller = Location { symbol: None, offset: 0 };
    let mut time = Nanos(0);
    for (pid, comm) in (2..).zip(comms) {
        let mut kinds = vec![Kind::Name(Identity { pid, comm: Comm::new(comm) })];
        kinds.extend(functions.map(|function| Kind::Enter { function, caller, irq: false, origin: Origin::Probe }));
        kinds.extend(functions.map(|_| Kind::Leave(Ending::Returned)));
        for kind in kinds {
            // Each task takes a different time, and so gets a different width.
            time.0 += 1000 * u64::from(pid);
            writer.push(Record::new(time, 0, TaskId(pid), kind));
        }
    }
    writer.finish(&Summary::default()).unwrap();
    let calls = desk.calls();
    (desk, calls)
}

struct FlameBox {
    name: String,
    width: f64,
}

/// Undoes JavaScript's `encodeURIComponent`.
fn percent_decode(text: &str) -> Vec<u8> {
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        let (hex, rest) = part.split_at(2);
        bytes.push(u8::from_str_radix(hex, 16).unwrap());
        bytes.extend(rest.bytes());
    }
    bytes
}

/// Opens the page that these options give, runs the script `user` in it, and returns what that saw.
fn use_page(desk: &Desk, options: &str, user: &str) -> Value {
    let page = desk.run(&format!("dump --format flamegraph --raw-time {options}")).exits(0).stdout;
    assert!(!page.contains("http"), "it needs nothing else");
    let user = std::fs::read_to_string(source(&format!("tests/e2e/programs/{user}"))).unwrap();
    desk.write("page.html", format!("{page}<script>{user}</script>"));
    let dom = desk.shell(
        "HOME=$PWD chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
         --host-resolver-rules='MAP * ~NOTFOUND' --window-size=1200,600 --dump-dom page.html",
    );
    serde_json::from_slice(&percent_decode(dom.split("SEEN").nth(1).unwrap())).unwrap()
}

#[test]
fn page_draws_zooms_searches_and_explains() {
    let (desk, calls) = with_awkward_names();
    let seen = use_page(&desk, "", "flamegraph.js");

    // The boxes are grouped into rows by their distance from the top of the page.
    let mut rows = BTreeMap::<u64, Vec<FlameBox>>::new();
    for (name, top, width) in serde_json::from_value::<Vec<(String, u64, f64)>>(seen["boxes"].clone()).unwrap() {
        rows.entry(top).or_default().push(FlameBox { name, width });
    }
    let [all, tasks, roots, ..] = Vec::from_iter(rows.values().rev())[..] else { panic!("{seen}") };
    let raw = desk.dump::<Call>("jsonl --raw-time -D 1");
    for call in &raw {
        let task = tasks.iter().find(|task| task.name == printable(call.comm.as_ref().unwrap())).unwrap();
        let share = call.dur_ns as f64 / raw.iter().map(|call| call.dur_ns).sum::<u64>() as f64;
        assert!((task.width - share * all[0].width).abs() < 1.0, "{call:?}");
    }
    assert!(roots.len() == 7 && rows.len() <= 3 + calls.iter().map(|call| call.depth).max().unwrap());
    assert!(seen["found"][0] == "move_disc" && seen["tip"].as_str().unwrap().ends_with("\n1 calls"), "{seen}");
    assert!(seen["zoomed"] == true && seen["reset"] == true, "{seen}");
}

/// Writes a trace in which `compute` and then `copy` run for these times, and then `schedule` is off the CPU for 900 µs.
fn write_sleeper(desk: &Desk, name: &str, compute_us: u64, copy_us: u64) {
    let file = std::fs::File::create(desk.path(name)).unwrap();
    let mut writer = Writer::new(file, &Header { cpus: 1, ..Header::default() }).unwrap();
    let [compute, copy, schedule] = ["compute", "copy", "schedule"].map(|name| Kind::Enter {
        function: writer.define(Symbol { name: name.into(), ..Symbol::default() }),
        caller: Location { symbol: None, offset: 0 },
        irq: false,
        origin: Origin::Probe,
    });
    let leave = || Kind::Leave(Ending::Returned);
    let steps = [
        (0, Kind::Name(Identity { pid: 7, comm: Comm::new(b"task") })),
        (0, compute),
        (compute_us, leave()),
        (0, copy),
        (copy_us, leave()),
        (0, schedule),
        (0, Kind::Off),
        (900, Kind::On),
        (0, leave()),
    ];
    let mut time = Nanos(0);
    for (microseconds_later, kind) in steps {
        time.0 += 1000 * microseconds_later;
        writer.push(Record::new(time, 0, TaskId(1), kind));
    }
    writer.finish(&Summary::default()).unwrap();
}

#[test]
fn page_shows_time_on_the_cpu_until_it_is_switched() {
    let desk = Desk::new();
    write_sleeper(&desk, "guestgraph.trace", 20, 80);
    let seen = use_page(&desk, "", "flamegraph_switches.js");
    assert_eq!(seen["at_first"], json!({"compute": 20, "copy": 80}));
    assert_eq!(seen["off"], json!({"schedule": 100}));
    assert_eq!(seen["all"], json!({"compute": 2, "copy": 8, "schedule": 90}));
    assert_eq!(seen["has_sides"], false);
}

#[test]
fn page_of_two_traces_has_the_widths_of_either_and_colours_by_growth() {
    let desk = Desk::new();
    write_sleeper(&desk, "guestgraph.trace", 20, 80);
    write_sleeper(&desk, "new.trace", 150, 50);
    let seen = use_page(&desk, "--diff new.trace", "flamegraph_switches.js");
    assert_eq!(seen["at_first"], json!({"compute": 75, "copy": 25}));
    assert_eq!(seen["before"], json!({"compute": 20, "copy": 80}));
    assert_eq!(seen["colours"], json!({"compute": "red", "copy": "blue"}));
    assert_eq!(seen["has_sides"], true);
}
