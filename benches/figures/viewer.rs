//! Measures `guestgraph tui` on a pseudo-terminal: how soon it opens, how soon it answers a key, and its memory.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::samples::{Samples, print_row};
use crate::workdir::Workdir;

const OPENINGS: usize = 15;
const ROWS: u16 = 50;
const COLUMNS: u16 = 160;
/// Each frame ends by hiding the cursor, unless a search is being typed.
const END_OF_FRAME: &[u8] = b"\x1b[?25l";
/// The viewer has this on its last line during a pass over the trace.
const WORKING: &str = "\nReading ";

struct Viewer {
    terminal: File,
    emulator: vt100::Parser,
    process: Child,
}

impl Viewer {
    /// Returns once the first frame has been drawn.
    fn open(workdir: &Workdir, trace: &str) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: ROWS, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap();
        let slave = rustix::fs::open(&name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
        let mut command = workdir.command(&format!("exec setsid --ctty $G tui {trace}"));
        let process = command.stdin(slave.try_clone().unwrap()).stdout(slave).spawn().unwrap();
        let emulator = vt100::Parser::new(ROWS.try_into().unwrap(), COLUMNS.try_into().unwrap(), 0);
        let mut viewer = Self { terminal: master.into(), emulator, process };
        viewer.await_frame(|screen| screen.contains("FUNCTION"));
        viewer
    }

    fn await_frame(&mut self, is_wanted: impl Fn(&str) -> bool) {
        let (mut frame, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            let len = self.terminal.read(&mut buffer).unwrap();
            for &byte in &buffer[..len] {
                frame.push(byte);
                if frame.ends_with(END_OF_FRAME) {
                    self.emulator.process(&std::mem::take(&mut frame));
                    if is_wanted(&self.emulator.screen().contents()) {
                        return;
                    }
                }
            }
        }
    }

    /// Presses each key in turn, and returns the milliseconds until each had its answer on the screen.
    fn press(&mut self, keys: &str) -> Vec<f64> {
        let press_one = |key| {
            let start = Instant::now();
            self.terminal.write_all(&[key]).unwrap();
            self.await_frame(|screen| !screen.contains(WORKING));
            start.elapsed().as_secs_f64() * 1e3
        };
        keys.bytes().map(press_one).collect()
    }

    fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim_end_matches("kB");
        kib.trim().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    fn quit(mut self) {
        self.terminal.write_all(b"q").unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

/// `report` has the milliseconds that `guestgraph report` takes for the same trace.
pub fn against_report(workdir: &Workdir, trace: &str, report: &Samples) {
    let open = |_| {
        let start = Instant::now();
        let viewer = Viewer::open(workdir, trace);
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        viewer.quit();
        milliseconds
    };
    print_row(&format!("`tui`, first frame, {trace}"), "ms", &(0..OPENINGS).map(open).collect(), "`report`", report);

    let mut viewer = Viewer::open(workdir, trace);
    let mut measure = |what: &str, keys: &str| {
        let samples = viewer.press(keys).into_iter().collect();
        print_row(&format!("`tui`, {what}, {trace}"), "ms", &samples, "`report`", report);
    };
    let moves =
        ["j".repeat(100), " ".repeat(300), "u]l".repeat(20), "G".into(), "b".repeat(300), "C".into(), "b".repeat(20)];
    measure("a key that moves or folds", &(moves.concat() + "Eg"));
    measure("the report", "r");
    measure("a function's callers", "a");
    measure("the slowest call", "\r");
    measure("why", "y");
    measure("the tasks", "t");
    println!("| peak memory of `tui` after those, {trace} | {:.0} MB | | |", viewer.peak_megabytes());
    viewer.quit();
}
