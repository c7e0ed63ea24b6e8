//! The guest's serial console. Its lines go into the kernel log, and without a command it is also the user's terminal.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use guestgraph_graph::text::printable;

use super::backend::Controls;

/// Longer lines are split. Linux's own are at most this long.
const MAX_LINE_BYTES: usize = 1024;
/// How long input waits before it is offered again to a serial port that had no room.
const INPUT_RETRY_INTERVAL: Duration = Duration::from_millis(10);
const INPUT_CHUNK_BYTES: usize = 64 << 10;

/// An output that fails is dropped: the guest runs on, and is recorded, whether or not anyone is reading.
#[derive(Default)]
pub struct Console {
    /// Gets each byte as it comes.
    terminal: Option<Box<dyn Write + Send>>,
    /// Gets each finished line, with its control characters escaped.
    line_output: Option<Box<dyn Write + Send>>,
    line: Vec<u8>,
}

impl Console {
    pub fn copying_lines_to(output: impl Write + Send + 'static) -> Self {
        Self { line_output: Some(Box::new(output)), ..Self::default() }
    }

    /// Connects the console to the user. With `wait_for_driver`, input is held back until the guest has opened the port.
    pub fn interactive(
        vm: &Arc<dyn Controls>,
        wait_for_driver: bool,
        input: Box<dyn Read + Send>,
        output: Box<dyn Write + Send>,
    ) -> Self {
        let vm = Arc::downgrade(vm);
        read_in_background(input, move |mut bytes| {
            while let Some(vm) = vm.upgrade()
                && !vm.has_stopped()
            {
                if !wait_for_driver || vm.console_is_open() {
                    bytes = &bytes[vm.send_console_input(bytes)..];
                }
                if bytes.is_empty() {
                    return true;
                }
                thread::sleep(INPUT_RETRY_INTERVAL);
            }
            false
        });
        Self { terminal: Some(output), ..Self::default() }
    }

    /// Takes a byte from the guest, and returns the line that it ends, if any.
    pub fn take_byte(&mut self, byte: u8) -> Option<String> {
        if let Some(terminal) = &mut self.terminal
            && terminal.write_all(&[byte]).and_then(|()| terminal.flush()).is_err()
        {
            self.terminal = None;
        }
        if !matches!(byte, b'\r' | b'\n') {
            self.line.push(byte);
        }
        if byte == b'\n' || self.line.len() >= MAX_LINE_BYTES { self.end_line() } else { None }
    }

    /// Ends the current line and returns it, unless it is empty.
    pub fn end_line(&mut self) -> Option<String> {
        if self.line.is_empty() {
            return None;
        }
        let line = String::from_utf8_lossy(&self.line).into_owned();
        self.line.clear();
        if let Some(output) = &mut self.line_output
            && output.write_all(format!("{}\n", printable(&line)).as_bytes()).is_err()
        {
            self.line_output = None;
        }
        Some(line)
    }
}

/// Reads `input` on a thread of its own, and passes each chunk to `deliver` for as long as that returns `true`. An empty
/// chunk marks the end of the input.
pub fn read_in_background(mut input: Box<dyn Read + Send>, mut deliver: impl FnMut(&[u8]) -> bool + Send + 'static) {
    thread::spawn(move || {
        let mut chunk = vec![0; INPUT_CHUNK_BYTES];
        loop {
            let len = match input.read(&mut chunk) {
                Ok(len) => len,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(_) => 0,
            };
            if !deliver(&chunk[..len]) || len == 0 {
                return;
            }
        }
    });
}
