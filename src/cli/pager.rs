//! Colour and paging for output on a terminal.

use std::io::{self, IsTerminal, Write};
use std::process::{Child, Command, Stdio};

use clap::ColorChoice;

use super::progress::ViewOutput;

/// Returns whether to colour standard output.
pub fn colour(choice: ColorChoice) -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    match choice {
        ColorChoice::Auto => {
            io::stdout().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
        }
        choice => choice == ColorChoice::Always,
    }
}

/// Runs `write` on the user's pager if `wants_pager` and standard output is a terminal. Otherwise, or if there is no
/// pager, runs it on standard output.
pub fn with_output<T>(wants_pager: bool, write: impl FnOnce(&mut dyn Write) -> T) -> T {
    if wants_pager
        && io::stdout().is_terminal()
        && let Some(mut pager) = start_pager()
    {
        let result = write(&mut ViewOutput::new(pager.stdin.as_mut().expect("the pager's input is a pipe")));
        // This closes the pipe, and waits until the user quits. How the pager ended does not matter.
        let _ = pager.wait();
        return result;
    }
    write(&mut ViewOutput::new(io::stdout().lock()))
}

fn start_pager() -> Option<Child> {
    let line = std::env::var("PAGER").unwrap_or_else(|_| "less".into());
    let program = line.trim().split(' ').next()?;
    // The shell starts even if the program is missing, and the output would then be lost.
    guestgraph_rootfs::find_program(program)?;
    let mut command = Command::new("sh");
    command.arg("-c").arg(&line).stdin(Stdio::piped());
    if std::env::var_os("LESS").is_none() {
        // Quit if it fits on the screen, pass colours, cut long lines, and leave the text there afterwards.
        command.env("LESS", "FRSX");
    }
    let pager = command.spawn().ok()?;
    // Leave Ctrl-C to the pager. If it killed this process, the shell would take the terminal back from the pager.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGINT, std::sync::Arc::default());
    Some(pager)
}
