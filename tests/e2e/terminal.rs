//! The console, colour, the pager and the progress line, on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{BINARY, Desk, Running, on_both_hosts, run, source, wait_for};

pub struct Terminal {
    master: File,
    slave: File,
    /// All that has been read from the master so far.
    pub screen: String,
}

impl Terminal {
    pub fn new() -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap();
        let slave = rustix::fs::open(&name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
        rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        Self { master: master.into(), slave: slave.into(), screen: String::new() }
    }

    /// Runs `command` in the foreground of this terminal.
    pub fn start(&self, command: &mut Command) -> Running {
        let slave = self.slave.try_clone().unwrap();
        let take_terminal = move || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(&slave)?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        let command = unsafe { command.pre_exec(take_terminal) };
        Running::with(command, |command| {
            command.stdin(self.slave.try_clone().unwrap()).stdout(self.slave.try_clone().unwrap())
        })
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// Returns what has been written to the terminal since the last read.
    pub fn read_bytes(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        _ = self.master.read_to_end(&mut bytes);
        bytes
    }

    pub fn await_text(&mut self, text: &str) {
        self.await_text_after("", text);
    }

    /// Waits until the screen has `text` somewhere after `earlier`.
    pub fn await_text_after(&mut self, earlier: &str, text: &str) {
        wait_for(text, || {
            let bytes = self.read_bytes();
            self.screen += &String::from_utf8_lossy(&bytes);
            self.screen.split_once(earlier).is_some_and(|(_, rest)| rest.contains(text)).then_some(())
        });
    }

    pub fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.slave).unwrap())
    }
}

fn console_takes_keys_as_typed_and_restores_the_terminal(host: &str) {
    let desk = Desk::new();
    let mut endings = vec![("\x03", 130, "interrupted")];
    if host == "native" {
        endings.push(("q", 0, "poweroff"));
    }
    for (last_key, status, end) in endings {
        let mut terminal = Terminal::new();
        let before = terminal.modes();
        let recorder = terminal.start(&mut desk.recorder("builtin:echo", &format!("-l echo_key --host {host}")));
        terminal.await_text("q to quit");
        assert_ne!(terminal.modes(), before);
        // The keys arrive without waiting for a newline. Ctrl-Z arrives as itself, and Ctrl-] as Ctrl-C.
        terminal.master.write_all(b"ab\x1a\x1d").unwrap();
        terminal.await_text("\nab\x1a\x03");
        terminal.master.write_all(last_key.as_bytes()).unwrap();
        recorder.finish().exits(status);
        assert_eq!(terminal.modes(), before);
        assert_eq!(desk.ended(end)["calls"], 4);
    }
}
on_both_hosts!(console_takes_keys_as_typed_and_restores_the_terminal);

#[test]
fn timeout_reboot_and_error_restore_the_terminal() {
    let desk = Desk::new();
    for (kernel, options, status) in
        [("builtin:forever", "--timeout 1", 124), ("builtin:reboot", "", 0), ("builtin", "-o /dev/full", 125)]
    {
        let terminal = Terminal::new();
        let before = terminal.modes();
        terminal.start(&mut desk.recorder(kernel, options)).finish().exits(status);
        assert_eq!(terminal.modes(), before);
    }
}

#[test]
fn replay_has_colour_and_a_pager_on_a_terminal_only() {
    let desk = Desk::new();
    desk.record("builtin", "-g walk_path").exits(0);
    let screen = |options: &str, variables: &[(&str, &str)]| {
        let (mut terminal, mut command) = (Terminal::new(), desk.command(&format!("replay {options}")));
        command
            .env("TERM", "xterm")
            .env_remove("NO_COLOR")
            .env("PAGER", "sed s/^/paged:/")
            .envs(variables.iter().copied());
        terminal.start(&mut command).finish().exits(0);
        terminal.await_text("|  }");
        (terminal.screen.contains("\x1b["), terminal.screen.contains("paged:"))
    };
    assert_eq!(screen("", &[]), (true, true));
    assert_eq!(screen("--no-pager", &[("NO_COLOR", "1")]), (false, false));
    assert_eq!(screen("--color never", &[("PAGER", "no-such-pager")]), (false, false));

    let piped = run(desk.command("replay").env("PAGER", "sed s/^/paged:/")).stdout;
    assert!(piped.starts_with("# tracer: function_graph\n") && !piped.contains('\x1b'));
}

#[test]
fn long_run_shows_its_progress_on_a_terminal() {
    let (desk, mut terminal) = (Desk::new(), Terminal::new());
    let recorder = desk.recorder("builtin:forever", "--host emulated");
    let mut shell = Command::new("sh");
    shell.current_dir(desk.path("")).env("TERM", "xterm").args(["-c", "exec \"$0\" \"$@\" 2>&1"]);
    let running = terminal.start(shell.arg(recorder.get_program()).args(recorder.get_args()));
    for text in [" s: starting the host", " s: recording: ", " calls/s, ", " KiB written"] {
        terminal.await_text(text);
    }
    drop(running);
}

#[test]
fn long_read_shows_its_progress_on_a_terminal_and_then_erases_it() {
    let (desk, mut terminal) = (Desk::new(), Terminal::new());
    // The view cannot go on while nothing reads its output.
    desk.shell("mkfifo pipe");
    let line = format!("'{BINARY}' dump -o pipe '{}' 2>&1; echo ended", source("tests/traces/v1/linux.trace"));
    let running =
        terminal.start(Command::new("sh").current_dir(desk.path("")).env("TERM", "xterm").args(["-c", &line]));
    terminal.await_text(" s: reading: 0% of ");
    desk.shell("cat pipe >/dev/null");
    terminal.await_text("\r\x1b[Kended");
    running.finish().exits(0);
}

#[test]
fn progress_is_not_shown_without_a_terminal() {
    assert!(!Desk::new().record("builtin:forever", "--timeout 1").exits(124).stderr.contains("calls/s"));
}
