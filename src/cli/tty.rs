//! Hands this process's terminal over to a command in the guest that has one.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use guestgraph::{Streams, Terminal};
use rustix::termios::{Termios, tcgetwinsize};
use signal_hook::consts::SIGWINCH;

use super::progress;
use super::terminal::{CTRL_RIGHT_BRACKET, RawMode, is_in_foreground};

/// Every other key goes to the guest, so this many Ctrl-] in a row end a run whose guest has hung.
const KEYS_TO_END: usize = 3;

/// Gives the terminal back as it was when it is dropped.
pub struct Tty(Arc<Mutex<Option<RawMode>>>);

impl Tty {
    /// While the guest boots, the terminal stays as it is, so that Ctrl-C still ends the run.
    pub fn connect(streams: &mut Streams) -> io::Result<Self> {
        follow_window_size(streams.terminal.clone())?;
        // A background job that touched its terminal would be stopped.
        let may_read = is_in_foreground(io::stdin()) != Some(false);
        if may_read && rustix::termios::isatty(io::stdin()) {
            streams.stdin = Box::new(watch_keys(streams.interrupt.clone())?);
        }
        let raw_mode = Arc::new(Mutex::new(None));
        let shared = raw_mode.clone();
        streams.terminal.on_open(move || {
            let entered = may_read.then(|| RawMode::enter(Termios::make_raw).ok()).flatten();
            progress::yield_terminal(entered.is_some());
            *shared.lock().unwrap_or_else(PoisonError::into_inner) = entered;
        });
        Ok(Self(raw_mode))
    }
}

impl Drop for Tty {
    fn drop(&mut self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        progress::yield_terminal(false);
    }
}

fn follow_window_size(terminal: Terminal) -> io::Result<()> {
    let update = move || {
        let streams = [rustix::stdio::stdout(), rustix::stdio::stdin(), rustix::stdio::stderr()];
        if let Some(size) =
            streams.into_iter().find_map(|stream| tcgetwinsize(stream).ok().filter(|size| size.ws_col > 0))
        {
            terminal.resize(size.ws_row, size.ws_col);
        }
    };
    update();
    // SAFETY: the handler makes only system calls, and stores to an atomic.
    unsafe { signal_hook::low_level::register(SIGWINCH, update) }.map(drop)
}

/// Reads the keys on a thread of its own, since a guest that has hung asks for none. Returns them as a stream.
fn watch_keys(interrupt: Arc<AtomicBool>) -> io::Result<impl Read + Send> {
    let (keys, mut writer) = io::pipe()?;
    thread::spawn(move || -> io::Result<()> {
        let mut typed = [0; 4096];
        let mut in_a_row = 0;
        while let count @ 1.. = io::stdin().read(&mut typed)? {
            for &key in &typed[..count] {
                in_a_row = if key == CTRL_RIGHT_BRACKET { in_a_row + 1 } else { 0 };
                interrupt.fetch_or(in_a_row == KEYS_TO_END, Ordering::Relaxed);
            }
            writer.write_all(&typed[..count])?;
        }
        Ok(())
    });
    Ok(keys)
}
