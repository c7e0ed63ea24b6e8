//! Our standard input, as the guest's.

use std::io::{self, IsTerminal, Read};

use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// Ctrl-C ends the run, so Ctrl-] stands in for it on the guest's console.
const CTRL_C: u8 = 0x03;
const CTRL_BRACKET: u8 = 0x1d;

/// Puts the terminal back as it was when dropped.
pub struct Restore(Termios);

impl Drop for Restore {
    fn drop(&mut self) {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

struct Keys;

impl Read for Keys {
    fn read(&mut self, keys: &mut [u8]) -> io::Result<usize> {
        let len = io::stdin().read(keys)?;
        keys[..len].iter_mut().filter(|key| **key == CTRL_BRACKET).for_each(|key| *key = CTRL_C);
        Ok(len)
    }
}

/// What the guest should read. For a `console`, a terminal passes on each key as it is typed.
pub fn input(console: bool) -> (Box<dyn Read + Send>, Option<Restore>) {
    let stdin = io::stdin();
    // A background job that touched its terminal would be stopped.
    if termios::tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != rustix::process::getpgrp()) {
        return (Box::new(io::empty()), None);
    }
    let Some(before) = termios::tcgetattr(&stdin).ok().filter(|_| console && stdin.is_terminal()) else {
        return (Box::new(stdin), None);
    };
    let mut raw = before.clone();
    raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::IEXTEN;
    raw.input_modes -= InputModes::ICRNL | InputModes::IXON;
    raw.special_codes[SpecialCodeIndex::VMIN] = 1;
    raw.special_codes[SpecialCodeIndex::VTIME] = 0;
    for key in [SpecialCodeIndex::VSUSP, SpecialCodeIndex::VQUIT] {
        raw.special_codes[key] = libc::_POSIX_VDISABLE;
    }
    _ = termios::tcsetattr(&stdin, OptionalActions::Now, &raw);
    (Box::new(Keys), Some(Restore(before)))
}
