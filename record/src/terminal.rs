//! The terminal of a command that has one.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

const DEFAULT_ROWS: u16 = 24;
const DEFAULT_COLUMNS: u16 = 80;

/// The host's side of the terminal that [`Options::terminal`](crate::Options::terminal) gives a command. Clones share it.
#[derive(Clone)]
pub struct Terminal(Arc<Shared>);

struct Shared {
    /// The rows, above 16 bits of columns.
    size: AtomicU32,
    on_open: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Default for Terminal {
    fn default() -> Self {
        let terminal = Self(Arc::new(Shared { size: AtomicU32::new(0), on_open: Mutex::default() }));
        terminal.resize(DEFAULT_ROWS, DEFAULT_COLUMNS);
        terminal
    }
}

impl Terminal {
    /// Sets the size of the window, which is 24 rows of 80 columns at first. A signal handler may call this.
    pub fn resize(&self, rows: u16, columns: u16) {
        self.set_packed_size(u32::from(rows) << 16 | u32::from(columns));
    }

    /// Has `action` called once the guest has booted, just before its command starts. The guest may wait for it.
    pub fn on_open(&self, action: impl FnOnce() + Send + 'static) {
        *lock(&self.0.on_open) = Some(Box::new(action));
    }

    pub(crate) fn open(&self) {
        let action = lock(&self.0.on_open).take();
        if let Some(action) = action {
            action();
        }
    }

    pub(crate) fn packed_size(&self) -> u32 {
        self.0.size.load(Ordering::Relaxed)
    }

    pub(crate) fn set_packed_size(&self, size: u32) {
        self.0.size.store(size, Ordering::Relaxed);
    }
}
