use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use serde::Serialize;

use super::codec::Encoder;
use super::{FORMAT_VERSION, Header, MAGIC, Summary, chunk};
use crate::{Record, Symbol, SymbolId};

/// A chunk is cut once it holds this many bytes of records.
const CHUNK_BYTES: usize = 256 << 10;
/// ... or refers to this many new symbols.
const CHUNK_SYMBOLS: usize = 4096;
/// With this many chunks waiting for the disk, the recorder waits too.
const BACKLOG: usize = 8;

/// Writes a trace. Compression and output happen on a thread of their own, so they lengthen no recorded call.
pub struct Writer {
    records: Encoder,
    new_symbols: Vec<Symbol>,
    symbols: u32,
    chunks: SyncSender<(u8, Vec<u8>)>,
    thread: JoinHandle<io::Result<()>>,
}

impl Writer {
    /// Starts a trace on `out`.
    pub fn new(mut out: impl Write + Send + 'static, header: &Header) -> io::Result<Self> {
        out.write_all(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
        chunk::write(&mut out, chunk::HEADER, &json(header))?;
        let (chunks, queue) = sync_channel::<(u8, Vec<u8>)>(BACKLOG);
        let thread = thread::Builder::new()
            .name("trace-writer".into())
            .spawn(move || queue.iter().try_for_each(|(kind, body)| chunk::write(&mut out, kind, &body)))?;
        Ok(Self { records: Encoder::default(), new_symbols: Vec::new(), symbols: 0, chunks, thread })
    }

    /// Adds a symbol for later records to refer to.
    pub fn define(&mut self, symbol: Symbol) -> SymbolId {
        self.new_symbols.push(symbol);
        self.symbols += 1;
        SymbolId(self.symbols - 1)
    }

    /// Appends a record.
    pub fn push(&mut self, record: &Record) {
        self.records.push(record);
        if self.records.len() >= CHUNK_BYTES || self.new_symbols.len() >= CHUNK_SYMBOLS {
            self.flush();
        }
    }

    /// Sends everything so far on its way to the output.
    pub fn flush(&mut self) {
        if !self.new_symbols.is_empty() {
            self.send(chunk::SYMBOLS, json(&self.new_symbols));
            self.new_symbols.clear();
        }
        if self.records.len() > 0 {
            let body = self.records.take();
            self.send(chunk::RECORDS, body);
        }
    }

    /// Whether the output has failed. [`Self::finish`] says why.
    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Ends the trace, and waits until all of it is written.
    pub fn finish(mut self, summary: &Summary) -> io::Result<()> {
        self.flush();
        self.send(chunk::SUMMARY, json(summary));
        drop(self.chunks);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn send(&self, kind: u8, body: Vec<u8>) {
        // The queue closes only when the thread has failed, and the thread keeps the error.
        _ = self.chunks.send((kind, body));
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("metadata has only string keys")
}
