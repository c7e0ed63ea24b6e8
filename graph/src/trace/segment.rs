//! A *segment* holds all records from one stretch of a run, as one stream for each thread that has written any.
//!
//! Each column is compressed by itself. A vCPU's own thread does that for its stream, and the store does it for the rest.

use std::io;
use std::sync::Arc;

use super::codec::{CallSite, Item, Merge, Order, Stream, read_number, write_number};
use super::compression::{compress, decompress};
use super::index::Digest;
use crate::{Ending, Kind, Origin, Record, Symbols};

/// The limit on the uncompressed size of all of a segment's columns, so that a bad file cannot ask for much memory.
const MAX_LEN: usize = 64 << 20;

const MAX_STREAMS: usize = 1025;

/// The indices in [`Stream::columns`] of those that hold times and costs, which are as good as random.
const TIMING_COLUMNS: std::ops::Range<usize> = 1..4;

/// The records of one chunk, ready to be decoded.
pub struct Segment {
    pub streams: Vec<Stream>,
    /// A chunk of format 1 or 2 has call sites of its own, in place of the trace's.
    pub own_sites: Option<Vec<CallSite>>,
}

/// How a stream has a record.
#[derive(Clone, Copy)]
pub enum Encoding<'a> {
    /// As the entry of a probed call from the call site with this number.
    Enter {
        site: u32,
        irq: bool,
    },
    Return,
    Operation(&'a [u8]),
}

/// A stream as it is in the body of a segment, and its digest if it has been compressed.
pub struct StoredStream {
    pub bytes: Vec<u8>,
    pub digest: Option<Arc<Digest>>,
}

impl StoredStream {
    /// Copies `stream` as it is.
    pub fn plain(stream: &Stream) -> Self {
        let mut bytes = Vec::with_capacity(stream.columns().iter().map(|column| column.len() + 16).sum());
        write_number(&mut bytes, stream.time_unit.into());
        stream.columns().into_iter().for_each(|column| write_column(&mut bytes, column, None));
        Self { bytes, digest: None }
    }

    /// Does all of the work that a file needs done for `stream`.
    pub fn compressed(stream: &Stream) -> io::Result<Self> {
        let mut bytes = Vec::new();
        write_number(&mut bytes, stream.time_unit.into());
        for (index, column) in stream.columns().into_iter().enumerate() {
            let frame = (!column.is_empty()).then(|| compress(column, TIMING_COLUMNS.contains(&index))).transpose()?;
            write_column(&mut bytes, column, frame.filter(|frame| frame.len() < column.len()).as_deref());
        }
        Ok(Self { bytes, digest: Some(Arc::new(Digest::of(stream).ok_or_else(malformed)?)) })
    }
}

fn malformed() -> io::Error {
    io::Error::other("a segment of the trace is malformed")
}

fn write_column(bytes: &mut Vec<u8>, column: &[u8], frame: Option<&[u8]>) {
    write_number(bytes, column.len() as u64);
    write_number(bytes, frame.map_or(0, <[u8]>::len) as u64);
    bytes.extend_from_slice(frame.unwrap_or(column));
}

/// Moves past one column, and returns its length and the bytes that it is stored as. Those are fewer if it is compressed.
fn read_column<'a>(body: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
    let len = read_number(body)?;
    let frame_len = read_number(body).filter(|&frame_len: &usize| frame_len == 0 || frame_len < len)?;
    Some((len, body.split_off(..if frame_len == 0 { len } else { frame_len })?))
}

/// Moves past one stream, and takes its size from `room`.
fn read_stream(body: &mut &[u8], room: &mut usize) -> Option<Stream> {
    let mut stream = Stream { time_unit: read_number(body)?, ..Stream::default() };
    for column in stream.columns_mut() {
        let (len, stored) = read_column(body)?;
        *room = room.checked_sub(len)?;
        *column = if stored.len() == len { stored.into() } else { decompress(stored, len)? };
    }
    Some(stream)
}

impl Segment {
    /// Returns `None` if `body` is malformed.
    pub fn unpack(mut body: &[u8]) -> Option<Self> {
        let (mut streams, mut room) = (Vec::new(), MAX_LEN);
        while !body.is_empty() && streams.len() < MAX_STREAMS {
            streams.push(read_stream(&mut body, &mut room)?);
        }
        body.is_empty().then_some(Self { streams, own_sites: None })
    }

    /// Gives `take` the records of all streams in their order, for as long as it returns `true`.
    pub fn for_each_record(
        &self,
        symbols: &Symbols,
        mut take: impl FnMut(Record, Encoding<'_>) -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut merge = Merge::new(&self.streams, symbols.len(), Order::ByTime).ok_or_else(malformed)?;
        while merge.next_turn().ok_or_else(malformed)? {
            loop {
                let (time, cost, kind, encoding) = match merge.decoder().next_call() {
                    Some(step) if step.is_return() => {
                        (step.time, step.cost, Kind::Leave(Ending::Returned), Encoding::Return)
                    }
                    Some(step) => {
                        let (site, irq) = (step.site(), step.is_in_interrupt());
                        let &CallSite { function, caller } =
                            symbols.call_sites().get(site as usize).ok_or_else(malformed)?;
                        let kind = Kind::Enter { function, caller, irq, origin: Origin::Probe };
                        (step.time, step.cost, kind, Encoding::Enter { site, irq })
                    }
                    None if merge.is_turn_over().ok_or_else(malformed)? => break,
                    None => match merge.decoder().next_item().ok_or_else(malformed)? {
                        Item::Record { time, cost, kind, bytes } => (time, cost, kind, Encoding::Operation(bytes)),
                        Item::Context { .. } => continue,
                    },
                };
                let context = merge.decoder().context;
                if !take(Record { time, cost, cpu: context.cpu, task: context.task, kind }, encoding)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// Compresses those streams in `body` that have no digest yet. Returns the new body, and the digest of every stream.
pub fn finish(mut body: &[u8], digests: &[Option<Arc<Digest>>]) -> io::Result<(Vec<u8>, Vec<Arc<Digest>>)> {
    let (mut finished, mut all_digests, mut room) = (Vec::new(), Vec::new(), MAX_LEN);
    while let before @ [_, ..] = body {
        if let Some(Some(digest)) = digests.get(all_digests.len()) {
            read_number::<u32>(&mut body).ok_or_else(malformed)?;
            (0..Stream::COLUMNS).try_for_each(|_| read_column(&mut body).map(drop)).ok_or_else(malformed)?;
            finished.extend_from_slice(&before[..before.len() - body.len()]);
            all_digests.push(digest.clone());
        } else {
            let stored = StoredStream::compressed(&read_stream(&mut body, &mut room).ok_or_else(malformed)?)?;
            finished.extend(stored.bytes);
            all_digests.extend(stored.digest);
        }
    }
    Ok((finished, all_digests))
}
