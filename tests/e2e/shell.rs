//! `guestgraph shell` and `--tty`, driven through a pseudo-terminal.

use std::process::Command;

use crate::graph::named;
use crate::harness::{Desk, Running, run};
use crate::kernels::{assert_healthy, cached, debian, on_cloud_kernels};
use crate::terminal::Terminal;

const PROMPT: &str = "ready> ";

/// Starts a command with all three of its streams on `terminal`.
fn start(desk: &Desk, terminal: &Terminal, command: &Command) -> Running {
    let mut shell = Command::new("sh");
    shell.current_dir(desk.path("")).env("TERM", "xterm").env("SHELL", "/bin/bash").env("HOME", desk.path(""));
    shell.env("XDG_CACHE_HOME", cached(".."));
    terminal.start(shell.args(["-c", "exec \"$0\" \"$@\" 2>&1"]).arg(command.get_program()).args(command.get_args()))
}

/// Types `keys`, and returns what the terminal shows from there to the next prompt.
fn answer_to(terminal: &mut Terminal, keys: &str) -> String {
    terminal.screen.clear();
    terminal.type_in(keys);
    terminal.await_text(PROMPT);
    terminal.screen.clone()
}

/// Starts a command, and waits until it is the foreground job.
fn start_sleeping(terminal: &mut Terminal, prefix: &str) {
    terminal.screen.clear();
    terminal.type_in(&format!("{prefix} sh -c 'echo asleep-$((6 * 7)); exec sleep 1000'\r"));
    terminal.await_text("asleep-42");
}

pub fn check_shell(kernel: &str) -> Desk {
    let (desk, mut terminal) = (Desk::new(), Terminal::new());
    desk.write(".bashrc", format!("PS1='{PROMPT}'\n"));
    let modes = terminal.modes();
    terminal.resize(31, 101);
    let shell = start(&desk, &terminal, &desk.command(&format!("shell --timeout 900s -k {kernel}")));
    terminal.await_text(PROMPT);
    assert!(answer_to(&mut terminal, "echo $(stty size) $TERM; mkdir before\r").contains("31 101 xterm"));
    terminal.resize(40, 120);
    terminal.screen.clear();
    terminal.type_in("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo resized-$((6 * 7))\r");
    terminal.await_text_after("resized-42", PROMPT);

    start_sleeping(&mut terminal, "");
    assert!(answer_to(&mut terminal, "\x1a").contains("Stopped"));
    answer_to(&mut terminal, "kill -9 %1\r");
    for prefix in ["", "trace -l vfs_rmdir"] {
        start_sleeping(&mut terminal, prefix);
        answer_to(&mut terminal, "\x03");
        assert!(answer_to(&mut terminal, "echo status-$?\r").contains("status-130"));
    }

    assert!(answer_to(&mut terminal, "trace -g vfs_mkdri mkdir no\r").contains("did you mean vfs_mkdir"));
    assert!(answer_to(&mut terminal, "trace absent; echo status-$?\r").contains("status-127"));
    assert!(answer_to(&mut terminal, "trace -g vfs_mkdir mkdir x\r").contains("guestgraph: recorded "));
    let first = desk.calls().len();
    answer_to(&mut terminal, "mkdir between; rmdir between\r");
    let screen = answer_to(&mut terminal, "trace -g do_rmdir -D 1 rmdir x no; echo status-$?\r");
    assert!(
        screen.contains("recorded 2 calls") && screen.contains("status-1") && !screen.contains("calls/s"),
        "{screen}"
    );
    terminal.type_in("exit 3\r");
    shell.finish().exits(3);
    assert_eq!(terminal.modes(), modes);

    assert_healthy(&desk.ended("exit"));
    let calls = desk.calls();
    let outermost: Vec<_> = calls.iter().filter(|call| call.depth == 0).map(|call| call.name.as_str()).collect();
    assert_eq!((outermost, calls.len()), (vec!["vfs_mkdir", "do_rmdir", "do_rmdir"], first + 2));
    desk
}

fn shell_has_job_control_and_records_only_what_runs_under_trace(kernel: &str) {
    let calls = check_shell(kernel).calls();
    assert_eq!(named(&calls, "vfs_mkdir")[0].comm.as_deref(), Some("mkdir"));
    assert_eq!(named(&calls, "shmem_mkdir").len(), 1);
}
on_cloud_kernels!(shell_has_job_control_and_records_only_what_runs_under_trace, quick on 6.12);

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn command_that_ignores_every_key_is_ended_with_the_escape() {
    let (desk, mut terminal) = (Desk::new(), Terminal::new());
    let modes = terminal.modes();
    let mut command = desk.recorder(&debian("6.1"), "-l vfs_mkdir --tty -- sh -c");
    let recorder = start(&desk, &terminal, command.arg("stty raw; tty; sleep 1000"));
    terminal.await_text("/dev/pts/0");
    terminal.type_in("\x03\x1d\x1d\x1d");
    recorder.finish().exits(130);
    assert_eq!(terminal.modes(), modes);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn shell_of_another_user_can_trace_and_ends_with_its_piped_input() {
    let desk = Desk::new();
    desk.write("input", "id -un; trace -l vfs_mkdir mkdir /dev/shm/x\n");
    let shell = desk.command(&format!("shell --timeout 900s --user nobody -k {} -- bash", debian("6.12")));
    let mut piped = Command::new("sh");
    piped
        .current_dir(desk.path(""))
        .args(["-c", "cat input | \"$0\" \"$@\""])
        .arg(shell.get_program())
        .args(shell.get_args());
    assert!(run(&mut piped).exits(0).stdout.contains("nobody\r\n"));
    assert!(!named(&desk.calls(), "vfs_mkdir").is_empty());
}
