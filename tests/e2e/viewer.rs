//! `guestgraph tui`, on a pseudo-terminal whose output goes to a terminal emulator.

use std::num::NonZeroU16;

use guestgraph_graph::value::{Signature, Type};
use guestgraph_graph::{
    Comm, Ending, Header, Identity, Kind, Location, Nanos, Origin, Record, Summary, Symbol, TaskId, Writer,
};
use rustix::process::Signal;

use crate::harness::{Desk, Running, wait_for};
use crate::terminal::Terminal;

/// Each would clear the screen, set the title or ring the bell.
const AWKWARD_FUNCTION: &str = "evil\x1b[2J\x1b]0;owned\x07";
const AWKWARD_TASK: &[u8] = b"\x1b[31m\xc2\x9b\x07wri\nter";

/// Counts the sequences that only a name could have sent.
#[derive(Default)]
struct Surprises(usize);

impl vt100::Callbacks for Surprises {
    fn audible_bell(&mut self, _: &mut vt100::Screen) {
        self.0 += 1;
    }

    fn set_window_title(&mut self, _: &mut vt100::Screen, _: &[u8]) {
        self.0 += 1;
    }
}

fn size(cells: u16) -> NonZeroU16 {
    cells.try_into().unwrap()
}

pub struct Viewer {
    terminal: Terminal,
    emulator: vt100::Parser<Surprises>,
    process: Running,
}

impl Viewer {
    pub fn start(desk: &Desk, words: &str) -> Self {
        let terminal = Terminal::new();
        terminal.resize(24, 80);
        let process = terminal.start(&mut desk.command(&format!("tui {words}")));
        let mut viewer = Self {
            terminal,
            emulator: vt100::Parser::new_with_callbacks(size(24), size(80), 0, Surprises(0)),
            process,
        };
        viewer.await_screen("the first screen", |screen| {
            screen.alternate_screen() && screen.contents().contains("FUNCTION")
        });
        viewer
    }

    #[track_caller]
    fn await_screen(&mut self, what: &str, is_ready: impl Fn(&vt100::Screen) -> bool) {
        wait_for(what, || {
            let bytes = self.terminal.read_bytes();
            self.emulator.process(&bytes);
            if !bytes.is_empty() {
                // This is shown if the test fails.
                println!("{}\n", self.emulator.screen().contents());
            }
            is_ready(self.emulator.screen()).then_some(())
        });
        assert_eq!(self.emulator.callbacks().0, 0);
    }

    /// Types `keys`, and waits until the line at the cursor has `selected` and the screen has all of `texts`.
    #[track_caller]
    pub fn press(&mut self, keys: &str, selected: &str, texts: &[&str]) {
        self.terminal.type_in(keys);
        self.await_screen(&format!("{selected} and {texts:?} after {keys:?}"), |screen| {
            let (rows, columns) = (screen.size().0.get(), screen.size().1.get());
            // The title is the only other line in reverse video.
            let cursor = (1..rows).find(|&row| screen.cell(row, 0).is_some_and(vt100::Cell::inverse));
            let line = cursor.and_then(|row| screen.rows(0, columns).nth(row.into())).unwrap_or_default();
            line.contains(selected) && texts.iter().all(|text| screen.contents().contains(text))
        });
    }

    fn resize(&mut self, rows: u16, columns: u16) {
        self.emulator.screen_mut().set_size(size(rows), size(columns));
        self.terminal.resize(rows, columns);
    }

    fn lacks(&self, text: &str) -> bool {
        !self.emulator.screen().contents().contains(text)
    }
}

/// Writes a trace in which `cat` reads 40 times. The 30th read waits for a writer, and the 35th fails.
fn desk_with_trace() -> Desk {
    let desk = Desk::new();
    let file = std::fs::File::create(desk.path("guestgraph.trace")).unwrap();
    let mut writer = Writer::new(file, &Header { cpus: 1, retval: true, wakeups: true, ..Header::default() }).unwrap();
    let [read, check, schedule, write, evil] =
        ["vfs_read", "check", "schedule", "vfs_write", AWKWARD_FUNCTION].map(|name| {
            let signature =
                Some(Signature { parameters: vec![("count".into(), Type::Unsigned(8))], result: Type::Signed(8) });
            writer.define(Symbol { name: name.into(), signature, ..Symbol::default() })
        });
    let enter = |function| Kind::Enter {
        function,
        caller: Location { symbol: None, offset: 0 },
        irq: false,
        origin: Origin::Probe,
    };
    let name = |pid, comm| Kind::Name(Identity { pid, comm: Comm::new(comm) });
    let leave = || Kind::Leave(Ending::Returned);

    let mut time = Nanos(0);
    let mut push = |task, kinds: Vec<Kind>| {
        for kind in kinds {
            time.0 += 1000;
            writer.push(Record::new(time, 0, TaskId(task), kind));
        }
    };
    push(1, vec![name(70, b"cat")]);
    for number in 1..=40 {
        let result = Kind::Result(if number == 35 { (-5i64).cast_unsigned() } else { number });
        push(1, vec![Kind::Arguments([1000 + number].into()), enter(read), enter(check), result.clone(), leave()]);
        if number == 30 {
            push(1, vec![enter(schedule), Kind::Off]);
            push(2, vec![name(71, AWKWARD_TASK), enter(write), enter(evil), Kind::Wakeup(70), leave(), leave()]);
            push(1, vec![Kind::On, leave()]);
        }
        push(1, vec![result, leave()]);
    }
    writer.finish(&Summary::default()).unwrap();
    desk
}

#[test]
fn tree_moves_folds_and_shows_values() {
    let desk = desk_with_trace();
    let mut viewer = Viewer::start(&desk, "");
    viewer.press("", "- vfs_read = 1", &["Calls of cat-70 in guestgraph.trace", "check = 1", "count=1001, retval=1"]);
    viewer.press("j", "check = 1", &["── check"]);
    viewer.press("u\r", "+ vfs_read = 1", &["check = 7"]);
    assert!(viewer.lacks("check = 1"));
    viewer.press("\x1b[B", "- vfs_read = 2", &["count=1002"]);
    viewer.press("n]p", "- vfs_read = 3", &["count=1003"]);
    viewer.press("C ", "+ vfs_read = 17", &["count=1017"]);
    assert!(viewer.lacks("check"));
    viewer.press("G", "+ vfs_read = 40", &[]);
    viewer.press("\x1b[Cl", "check = 40", &[]);
    viewer.press("Egv", "- vfs_read = 1", &["check = 10"]);
    viewer.press("?", "", &["the waker", "quit"]);
    viewer.press("q#", "- vfs_read = 1", &["? lists the keys"]);
}

#[test]
fn jumps_reach_the_slowest_call_the_error_and_the_waker() {
    let desk = desk_with_trace();
    let mut viewer = Viewer::start(&desk, "guestgraph.trace");
    viewer.press("s", "vfs_read = 30", &["slowest call of vfs_read", "blocked 4.000 us, runnable 3.000 us"]);
    viewer.press("y", "", &["waiting in vfs_read", r"by \u{1b}[31m"]);
    viewer.press("\x7fw", r"evil\u{1b}[2J\u{1b}]0;owned\u{7}", &[r"\u{7}wri\nter-71", "ended a wait of 7.000 us"]);
    viewer.press("\x7f", "vfs_read = 30", &["Calls of cat-70"]);
    viewer.press("x", "check = -EIO", &[]);
    viewer.press("x", "vfs_read = -EIO", &[]);
    viewer.press("x", "vfs_read = -EIO", &["No later call has failed."]);
    viewer.press("/WRITE\r", "", &["No function in this trace matches 'WRITE'."]);
    viewer.press("/vfs_w\r", "", &["No later call matches 'vfs_w'."]);
    viewer.press("N", "vfs_write", &[]);
}

#[test]
fn lists_lead_to_calls() {
    let desk = desk_with_trace();
    let mut viewer = Viewer::start(&desk, "");
    viewer.press("r", "vfs_read", &["*TOTAL", r"evil\u{1b}"]);
    viewer.press("s/sched\r", "schedule", &["*SELF"]);
    viewer.press("a", "9.000 us  vfs_read", &["Callers of schedule"]);
    viewer.press("\r", "schedule", &["Calls of cat-70"]);
    viewer.press("t", "81", &["cat-70", r"wri\nter-71"]);
    viewer.press("j\r", "vfs_write", &["ter-71 in guestgraph.trace"]);
    viewer.press("I", "", &["calls           83"]);
}

#[test]
fn viewer_ends_when_its_terminal_hangs_up() {
    let desk = desk_with_trace();
    let Viewer { terminal, process, .. } = Viewer::start(&desk, "");
    drop(terminal);
    // It may see the failure of a write before it sees the signal, so either status will do.
    let status = process.finish().status;
    assert!(matches!(status, Some(0 | 125)), "{status:?}");
}

#[test]
fn viewer_follows_the_size_of_its_window_and_gives_the_terminal_back() {
    let desk = desk_with_trace();
    for ending in ["q", "\x03", "a signal"] {
        let mut viewer = Viewer::start(&desk, "");
        viewer.resize(60, 130);
        viewer.press("", "vfs_read = 1", &["check = 20", "q quit"]);
        viewer.resize(2, 3);
        viewer.press("jj", "", &["? k"]);
        viewer.resize(8, 50);
        viewer.press("", "vfs_read = 2", &["FUNCTION", "? keys"]);

        match ending {
            "a signal" => viewer.process.signal(Signal::TERM),
            key => viewer.terminal.type_in(key),
        }
        viewer.await_screen("the shell's screen", |screen| !screen.alternate_screen() && !screen.hide_cursor());
        viewer.process.finish().exits(0);
        assert_eq!(viewer.terminal.modes(), Terminal::new().modes());
    }
    desk.run("tui").exits(2).says("needs a terminal");
    desk.run("tui missing").exits(125).says("cannot read missing");
}
