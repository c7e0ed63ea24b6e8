//! Controlling a running recording, with `ctl` on the `--control` socket and with the library's `Control`.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use guestgraph::bts::{Buffer, Mode, Record, Source};
use guestgraph::control::Control;
use guestgraph::{Options, Recording, Streams, graph};
use serde_json::{Value, json};

use crate::harness::{Desk, on_both_hosts, wait_for};
use crate::listing::Code;

fn status(desk: &Desk) -> Value {
    serde_json::from_str(&desk.ctl("status --json")).unwrap()
}

/// Waits for many more calls to be recorded.
fn await_calls(desk: &Desk) {
    let calls = || status(desk)["calls"].as_u64().unwrap();
    let before = calls();
    wait_for("more calls", || (calls() > before + 60).then_some(()));
}

/// A call as `replay` shows it.
struct ShownCall {
    task: String,
    name: String,
}

impl ShownCall {
    fn parse(line: &str) -> Option<Self> {
        let [cpu_and_task, _, column] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else { return None };
        let task = cpu_and_task.split_whitespace().nth(1)?;
        let (name, _) = column.split_once("()")?;
        Some(Self { task: task.into(), name: name.into() })
    }
}

/// Splits the text of `replay` at each occurrence of `note`, and returns the calls in each part.
fn calls_between_notes(desk: &Desk, note: &str) -> Vec<Vec<ShownCall>> {
    let text = desk.run("replay").exits(0).stdout;
    text.split(note).map(|part| part.lines().filter_map(ShownCall::parse).collect()).collect()
}

/// What a process holds that could leak.
struct Usage {
    descriptors: usize,
    memory_kib: usize,
}

impl Usage {
    /// Measures a recorder once it has no control connection open.
    fn of(desk: &Desk, pid: u32) -> Self {
        let number = |line: String| desk.shell(&line).trim().parse::<usize>().unwrap();
        let sockets = || number(format!("ls -l /proc/{pid}/fd | grep -c socket:"));
        wait_for("the last connection to be closed", || (sockets() == 1).then_some(()));
        Self {
            descriptors: number(format!("ls /proc/{pid}/fd | wc -l")),
            memory_kib: number(format!("awk '/RssAnon/ {{ print $2 }}' /proc/{pid}/status")),
        }
    }
}

#[test]
fn a_thousand_attachments_hold_the_right_branches_and_leak_nothing() {
    const TIMES: usize = 1000;
    let desk = Desk::new();
    let mut recorder =
        desk.controlled(&mut desk.recorder("builtin:forever", "--engine none --control socket -l hanoi"));
    // Until then vCPU 1 may be in its start-up code, which is not in the listing.
    recorder.await_output("running");
    let control = Control::connect(desk.path("socket"));
    let records = || control.status().unwrap().vcpus[1].tracers[0].records;
    let attach_and_detach = |times: usize| {
        for _ in 0..times {
            let id = control.attach(Some(Source::Step), Some(1)).unwrap()[0].id;
            wait_for("branches", || (0..100).any(|_| records() >= 5).then_some(()));
            control.detach(Some(1), Some(id)).unwrap();
        }
        Usage::of(&desk, recorder.child.id())
    };
    let early = attach_and_detach(TIMES / 5);
    let late = attach_and_detach(TIMES - TIMES / 5);
    assert_eq!(early.descriptors, late.descriptors);
    // Each handle has a buffer of 4 MiB and touches at least one page of it, so a leak would cost 4 KiB each time.
    assert!(late.memory_kib < early.memory_kib + 2 * TIMES, "{} KiB became {}", early.memory_kib, late.memory_kib);
    control.stop().unwrap();
    recorder.finish().exits(0);

    let (branches, code) = (desk.branches(), Code::of_builtin(&desk));
    assert!(branches.iter().all(|branch| branch.vcpu == 1));
    let intervals: Vec<_> = branches.split(|branch| branch.gap.as_deref() == Some("detached")).collect();
    assert_eq!(intervals.len(), TIMES);
    for interval in intervals {
        assert!(interval.len() >= 5);
        code.assert_is_a_path(interval);
    }
    assert_eq!(desk.ended("stopped")["branch_tracers"], TIMES);

    let mut check = DetachmentCheck { is_detached: true };
    let trace = graph::Trace::open(&desk.path("guestgraph.trace")).unwrap();
    graph::walk(&trace, &Default::default(), &mut check).unwrap();
}

/// Checks that no branch lies between a detachment and the next attachment.
struct DetachmentCheck {
    is_detached: bool,
}

impl graph::Visitor for DetachmentCheck {
    fn branch(&mut self, _: &graph::Branch, _: Option<&graph::Call>) -> std::io::Result<()> {
        assert!(!self.is_detached);
        Ok(())
    }

    fn note(&mut self, _: graph::Nanos, note: graph::Note<'_>) -> std::io::Result<()> {
        if let graph::Note::Change(words) = note {
            self.is_detached = words.starts_with("detached");
        }
        Ok(())
    }
}

fn held_guest_takes_every_command(host: &str) {
    let desk = Desk::new();
    let options = format!("--host {host} --control socket --hold -g walk_path");
    let recorder = desk.controlled(&mut desk.recorder("builtin:forever", &options));
    assert_eq!(desk.path("socket").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!((&status(&desk)["held"], &status(&desk)["calls"]), (&true.into(), &0.into()));

    assert_eq!(desk.ctl("attach --source step"), "1\n2\n");
    assert_eq!(desk.ctl("attach --vcpu 1"), "3\n");
    desk.run("ctl socket attach --source pt --vcpu 1").exits(125).says("pt clashes with step");
    desk.run("ctl socket attach --vcpu 2").exits(2).says("no vCPU 2");
    desk.ctl("detach --id 2");
    desk.run("ctl socket detach --id 2").exits(125).says("no branch tracer 2");
    desk.ctl("pause --vcpu 0");
    let tracer = |id, state| json!([{"id": id, "source": "step", "state": state, "records": 0, "lost": 0}]);
    let vcpus = &status(&desk)["vcpus"];
    assert_eq!([&vcpus[0]["tracers"], &vcpus[1]["tracers"]], [&tracer(1, "paused"), &tracer(3, "running")]);

    desk.ctl("go");
    desk.run("ctl socket go").exits(125).says("not being held");
    await_calls(&desk);
    assert!(desk.ctl("status").contains("tracer 3: step, running"));
    desk.ctl("detach");
    desk.run("ctl socket detach").exits(125).says("no branch tracer");
    desk.ctl("stop");
    desk.ended("stopped");
    recorder.finish().exits(0);
    assert!(desk.calls().iter().all(|call| call.cpu == 1) && !desk.path("socket").exists());
    assert!(desk.branches().iter().all(|branch| branch.vcpu == 1));
}
on_both_hosts!(held_guest_takes_every_command);

#[test]
fn filter_changes_while_the_guest_runs() {
    let desk = Desk::new();
    let recorder = desk.controlled(&mut desk.recorder("builtin:forever", "--control socket -l hanoi"));
    await_calls(&desk);
    desk.run("ctl socket filter -g hanio").exits(2).says("did you mean hanoi?");
    for change in ["-l is_even,is_odd", "--append -l walk_path", "-g walk_path -n walk_path", ""] {
        desk.ctl(&format!("filter {change}"));
        await_calls(&desk);
    }
    desk.ctl("stop");
    recorder.finish().exits(0);
    assert_eq!(desk.ended("stopped")["inferred"], 0);

    let mut seen = Vec::new();
    for calls in calls_between_notes(&desk, "# the filter is now") {
        let names: BTreeSet<String> = calls.into_iter().map(|call| call.name).collect();
        seen.push(Vec::from_iter(names).join(" "));
    }
    assert_eq!(seen[..3], ["hanoi", "is_even is_odd", "is_even is_odd walk_path"]);
    assert!(seen[3].contains("lookup_name") && !seen[3].contains("walk_path") && !seen[3].contains("hanoi"));
    assert!(seen[4].contains("timer_interrupt"), "{seen:?}");
}

#[test]
fn one_task_is_paused_while_the_others_are_recorded() {
    let desk = Desk::new();
    let recorder = desk.controlled(&mut desk.recorder("builtin:forever", "--control socket --hold -l work_round"));
    desk.ctl("go");
    await_calls(&desk);
    desk.run("ctl socket resume --pid 9999").exits(0).says("pid 9999 was not paused");
    desk.ctl("pause --pid 9999");
    for command in ["pause --pid 2", "resume --pid 2", "stop"] {
        await_calls(&desk);
        assert_eq!(desk.run(&format!("ctl socket {command}")).exits(0).stderr, "");
    }
    recorder.finish().exits(0).says("pausing pid 9999 changed nothing");
    let mut seen = Vec::new();
    for calls in calls_between_notes(&desk, "# recording of pid 2") {
        seen.push(["worker-2", "worker-3"].map(|task| calls.iter().any(|call| call.task == task)));
    }
    assert_eq!(seen, [[true, true], [false, true], [true, true]]);
}

#[test]
fn socket_is_refused_where_it_would_destroy_something() {
    let desk = Desk::new();
    desk.write("file", "precious");
    desk.record("builtin", "--control file").exits(125).says("is not a socket");
    desk.record("builtin", "--hold").exits(2).says("needs --control");
    desk.run("ctl absent status").exits(125).says("cannot reach a run at absent");
    assert_eq!(desk.shell("cat file; ls"), "preciousfile\n");

    let first = desk.controlled(&mut desk.recorder("builtin:forever", "--control socket --hold"));
    desk.record("builtin", "--control socket -o other").exits(125).says("another run is using it");
    drop(first);
    // A socket that nothing listens on is replaced.
    wait_for("the socket to go", || (!desk.path("socket").exists()).then_some(()));
    drop(std::os::unix::net::UnixListener::bind(desk.path("socket")).unwrap());
    desk.record("builtin", "--control socket").exits(0);
    assert!(!desk.path("socket").exists());
}

#[test]
fn callers_own_buffer_fills_beside_the_trace() {
    let control = Control::new();
    let mut options = Options::new("builtin:forever");
    options.control = Some(control.clone());
    options.timeout = Some(Duration::from_secs(400));
    options.engine = guestgraph::Engine::None;
    let recording = Recording::prepare(&options).unwrap();
    let guest = std::thread::spawn(|| recording.run(Streams::new(std::io::sink())));
    let ring = control.request(1, Source::Step, Buffer::new(16), Mode::Overwrite).unwrap();
    let drained = control.request(1, Source::Step, Buffer::new(1000), Mode::Threshold(100)).unwrap();
    assert!(drained.wait(Duration::from_secs(400)) && drained.read().count() >= 100);
    control.stop().unwrap();
    assert_eq!(guest.join().unwrap().unwrap().branches, 0);

    let (counts, kept) = (ring.counts(), ring.release());
    assert!(matches!(kept.records().next(), Some(Record::Gap(gap)) if gap.lost == counts.records - 15));
}
