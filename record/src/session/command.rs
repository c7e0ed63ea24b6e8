//! The standard streams of the command that runs in the guest.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::sync::{Arc, Mutex};

use guestgraph_rootfs::command::{Buffer, Request};

use super::backend::{Caller, Controls};
use super::console::read_in_background;
use crate::Terminal;
use crate::sync::lock;

/// An output stream that several threads write to. Each write comes out whole, and at once.
#[derive(Clone)]
pub struct SharedOutput(Arc<Mutex<Box<dyn Write + Send>>>);

impl SharedOutput {
    pub fn new(stream: Box<dyn Write + Send>) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    /// Writes out a buffer of the guest's, and returns its length. Returns `None` if the stream is closed.
    pub fn write_from_guest(&self, caller: &impl Caller, buffer: Buffer) -> Option<usize> {
        self.clone().write(&caller.read_buffer(buffer)?).ok()
    }
}

impl Write for SharedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut stream = lock(&self.0);
        stream.write_all(bytes)?;
        stream.flush()?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Input {
    /// An empty chunk marks the end of the input.
    chunks: Receiver<Vec<u8>>,
    /// What the guest has not yet taken of the last chunk.
    unread: VecDeque<u8>,
}

pub struct CommandStreams {
    pub stdout: SharedOutput,
    pub stderr: SharedOutput,
    stdin: Mutex<Input>,
    /// Whether the guest has found no input, and must be woken by the doorbell when there is some.
    guest_is_waiting: Arc<AtomicBool>,
    terminal: Terminal,
    /// The size that the guest has last been given or been rung for, once it has opened the terminal.
    announced_size: Mutex<Option<u32>>,
}

impl CommandStreams {
    pub fn new(
        vm: &Arc<dyn Controls>,
        stdin: Box<dyn Read + Send>,
        stdout: SharedOutput,
        stderr: SharedOutput,
        terminal: Terminal,
    ) -> Self {
        let (sender, chunks) = sync_channel(1);
        let guest_is_waiting = Arc::new(AtomicBool::new(false));
        let needs_doorbell = guest_is_waiting.clone();
        let vm = Arc::downgrade(vm);
        read_in_background(stdin, move |chunk| {
            let is_sent = sender.send(chunk.to_vec()).is_ok();
            if let Some(vm) = vm.upgrade()
                && needs_doorbell.swap(false, Ordering::SeqCst)
            {
                vm.send_console_input(&[Request::DOORBELL]);
            }
            is_sent
        });
        Self {
            stdout,
            stderr,
            stdin: Mutex::new(Input { chunks, unread: VecDeque::new() }),
            guest_is_waiting,
            terminal,
            announced_size: Mutex::default(),
        }
    }

    /// Returns the size of the terminal. The first call says that the guest has opened it.
    pub fn window_size(&self) -> u32 {
        self.terminal.open();
        *lock(&self.announced_size).insert(self.terminal.packed_size())
    }

    /// Rings the doorbell if the terminal has a new size.
    pub fn announce_resize(&self, vm: &dyn Controls) {
        let size = self.terminal.packed_size();
        if let Some(announced) = &mut *lock(&self.announced_size)
            && std::mem::replace(announced, size) != size
        {
            vm.send_console_input(&[Request::DOORBELL]);
        }
    }

    /// Fills a buffer of the guest's with the input that is ready, and returns how many bytes that is. Returns `None` at
    /// the end of the input.
    pub fn read_into_guest(&self, caller: &impl Caller, buffer: Buffer) -> Option<usize> {
        let Input { chunks, unread } = &mut *lock(&self.stdin);
        if unread.is_empty() {
            // The flag is set first, so that a chunk which arrives just after the check below rings the doorbell.
            self.guest_is_waiting.store(true, Ordering::SeqCst);
            let chunk = match chunks.try_recv() {
                Ok(chunk) => chunk,
                Err(TryRecvError::Empty) => return Some(0),
                Err(TryRecvError::Disconnected) => Vec::new(),
            };
            self.guest_is_waiting.store(false, Ordering::SeqCst);
            if chunk.is_empty() {
                return None;
            }
            *unread = chunk.into();
        }
        let bytes: Vec<u8> = unread.drain(..buffer.len.min(unread.len())).collect();
        caller.write(buffer.address, &bytes)?;
        Some(bytes.len())
    }
}
