//! Connects this process's standard input to the guest.

use std::io::{self, Read};
use std::os::fd::AsFd;

use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// Ctrl-C ends the run, so Ctrl-] stands in for it on the guest's console.
const CTRL_C: u8 = 0x03;
pub const CTRL_RIGHT_BRACKET: u8 = 0x1d;

/// The input for a guest.
pub struct GuestInput {
    pub reader: Box<dyn Read + Send>,
    /// This must be kept until the run has ended.
    pub raw_mode: Option<RawMode>,
}

/// Returns whether this process is in the foreground of `terminal`, or `None` if that is not its controlling terminal.
pub fn is_in_foreground(terminal: impl AsFd) -> Option<bool> {
    let foreground = termios::tcgetpgrp(terminal).ok()?;
    // The process group is 0 under an init that never made one, and if its leader is outside this PID namespace. rustix's
    // `getpgrp` cannot return that.
    // SAFETY: `getpgrp` takes no arguments and touches no memory.
    let own_group = unsafe { libc::getpgrp() };
    Some(foreground.as_raw_pid() == own_group)
}

/// Returns what the guest should read. If the guest reads its console, a terminal passes on each key as it is typed.
pub fn guest_input(is_console: bool) -> GuestInput {
    // A background job that touched its terminal would be stopped.
    if is_in_foreground(io::stdin()) == Some(false) {
        return GuestInput { reader: Box::new(io::empty()), raw_mode: None };
    }
    if is_console && let Ok(raw_mode) = RawMode::enter(pass_on_all_but_ctrl_c) {
        return GuestInput { reader: Box::new(ConsoleKeys), raw_mode: Some(raw_mode) };
    }
    GuestInput { reader: Box::new(io::stdin()), raw_mode: None }
}

/// Keeps the terminal from echoing or interpreting any key but Ctrl-C.
fn pass_on_all_but_ctrl_c(modes: &mut Termios) {
    modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::IEXTEN;
    modes.input_modes -= InputModes::ICRNL | InputModes::IXON;
    modes.special_codes[SpecialCodeIndex::VMIN] = 1;
    modes.special_codes[SpecialCodeIndex::VTIME] = 0;
    for key in [SpecialCodeIndex::VSUSP, SpecialCodeIndex::VQUIT] {
        modes.special_codes[key] = libc::_POSIX_VDISABLE;
    }
}

/// Has the terminal pass keys on as they are typed, until it is dropped.
pub struct RawMode {
    original: Termios,
}

impl RawMode {
    /// Fails if standard input is not a terminal.
    pub fn enter(change: fn(&mut Termios)) -> io::Result<Self> {
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        change(&mut raw);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // A terminal that has hung up cannot be restored, and does not need to be.
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
    }
}

/// Reads standard input, and turns Ctrl-] into Ctrl-C.
struct ConsoleKeys;

impl Read for ConsoleKeys {
    fn read(&mut self, keys: &mut [u8]) -> io::Result<usize> {
        let length = io::stdin().read(keys)?;
        for key in &mut keys[..length] {
            if *key == CTRL_RIGHT_BRACKET {
                *key = CTRL_C;
            }
        }
        Ok(length)
    }
}
