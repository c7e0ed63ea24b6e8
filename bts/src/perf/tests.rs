use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use perf_event_open_sys::bindings::{self as perf, perf_event_mmap_page as Control};

use super::aux::Chunks;
use super::rings::{PAGE, Rings};
use super::{Event, attributes};
use crate::Source;

/// Samples each page fault of this thread, with its address. A sample is 24 bytes, so some straddle the ring's end.
fn page_faults() -> Event {
    let mut attributes = attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_PAGE_FAULTS.into());
    attributes.sample_period = 1;
    attributes.sample_type = (perf::PERF_SAMPLE_IP | perf::PERF_SAMPLE_ADDR).into();
    attributes.set_exclude_kernel(1);
    Event::open(Source::HostLbr, attributes, 0, 16 << 10, 0).unwrap()
}

/// Faults in `pages` new pages while `event` is on, and returns their addresses.
fn fault(event: &Event, pages: usize) -> Vec<u64> {
    let file = tempfile::tempfile().unwrap();
    file.set_len(((pages + 1) * PAGE) as u64).unwrap();
    let (fd, access) = (std::os::fd::AsRawFd::as_raw_fd(&file), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel chooses the address.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), pages * PAGE, access, libc::MAP_PRIVATE, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    let addresses: Vec<u64> = (0..pages).map(|page| start as u64 + (page * PAGE) as u64).collect();
    event.set_enabled(true);
    // SAFETY: each address is in the mapping, which is never unmapped.
    addresses.iter().for_each(|&address| unsafe { (address as *mut u8).write_volatile(1) });
    event.set_enabled(false);
    addresses
}

/// The addresses of the samples that are among `ours`, and the number of samples that the kernel says it lost.
fn drain(event: &mut Event, ours: &[u64]) -> (Vec<u64>, u64) {
    let (mut addresses, mut lost, end) = (Vec::new(), 0, event.rings.head());
    while let Some((kind, body)) = event.rings.next(end) {
        let second = u64::from_le_bytes(body.as_chunks().0[1]);
        match kind {
            perf::PERF_RECORD_SAMPLE => addresses.extend(ours.contains(&second).then_some(second)),
            perf::PERF_RECORD_LOST => lost += second,
            _ => panic!("a record of type {kind}"),
        }
    }
    (addresses, lost)
}

#[test]
fn real_data_ring_wraps_with_every_sample_whole() {
    let mut event = page_faults();
    for _ in 0..10 {
        let touched = fault(&event, 301);
        assert_eq!(drain(&mut event, &touched), (touched, 0));
    }
    assert!(event.rings.head() > 4 * (16 << 10));
}

#[test]
fn real_data_ring_that_fills_reports_what_it_lost() {
    let mut event = page_faults();
    let touched = fault(&event, 2000);
    let (kept, _) = drain(&mut event, &touched);
    assert!(kept.len() > 600 && kept.len() < 700 && kept == touched[..kept.len()]);
    let later = fault(&event, 1);
    let (seen, lost) = drain(&mut event, &later);
    // The test's own code and stack may fault too.
    assert!(seen == later && (0..20).contains(&(lost - (touched.len() - kept.len()) as u64)), "{lost}");
}

const DATA: usize = 4096;
const AUX: usize = 4096;

/// A file that plays the kernel's side of the rings.
struct Kernel {
    file: File,
    head: u64,
    rings: Rings,
}

impl Kernel {
    fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len((PAGE + DATA + AUX) as u64).unwrap();
        Self { rings: Rings::map(file.as_fd(), DATA, Some(AUX)).unwrap(), file, head: 0 }
    }

    fn put(&self, base: usize, position: u64, bytes: &[u8]) {
        for (at, byte) in (position..).zip(bytes) {
            self.file.write_all_at(&[*byte], base as u64 + at % 4096).unwrap();
        }
    }

    fn record(&mut self, kind: u32, words: &[u64]) {
        let head = u64::from(kind) | (8 + 8 * words.len() as u64) << 48;
        let bytes: Vec<u8> = [head].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect();
        self.put(PAGE, self.head, &bytes);
        self.head += bytes.len() as u64;
        self.put(0, offset_of!(Control, data_head) as u64, &self.head.to_le_bytes());
    }

    fn output(&mut self, position: u64, bytes: &[u8], flags: u32) {
        self.put(PAGE + DATA, position, bytes);
        self.record(perf::PERF_RECORD_AUX, &[position, bytes.len() as u64, flags.into()]);
    }

    fn field(&self, offset: usize) -> u64 {
        let mut word = [0; 8];
        self.file.read_exact_at(&mut word, offset as u64).unwrap();
        u64::from_le_bytes(word)
    }

    /// Each chunk as text, with `!` after it if data was lost there.
    fn fetch(&mut self, join: bool) -> Vec<String> {
        let mut chunks = Chunks::new(&self.rings);
        chunks.fetch(&mut self.rings, join);
        let take = || {
            let (bytes, lost) = chunks.first()?;
            let text = String::from_utf8_lossy(bytes).into_owned() + if lost { "!" } else { "" };
            chunks.drop_first();
            Some(text)
        };
        std::iter::from_fn(take).collect()
    }
}

#[test]
fn aux_data_is_read_across_the_end_of_the_ring_and_then_given_back() {
    let mut kernel = Kernel::new();
    assert_eq!(
        [offset_of!(Control, aux_offset), offset_of!(Control, aux_size)].map(|it| kernel.field(it)),
        [8192, 4096]
    );
    kernel.output(3 * 4096 - 3, b"wrapped", 0);
    assert_eq!(kernel.fetch(false), ["wrapped"]);
    assert_eq!(kernel.field(offset_of!(Control, aux_tail)), 3 * 4096 + 4);
    assert_eq!(kernel.fetch(false), [""; 0]);
}

#[test]
fn aux_padding_is_skipped_and_only_adjacent_stretches_are_joined() {
    for (join, expected) in [(true, &["onetwo", "three"][..]), (false, &["one", "two", "three"])] {
        let mut kernel = Kernel::new();
        kernel.put(PAGE + DATA, 0, &[b'#'; 100]);
        kernel.output(0, b"one", 0);
        kernel.record(perf::PERF_RECORD_ITRACE_START, &[1]);
        kernel.output(3, b"two", 0);
        kernel.output(64, b"three", 0);
        assert_eq!(kernel.fetch(join), expected);
    }
}

#[test]
fn aux_losses_are_marked_where_they_fell() {
    let mut kernel = Kernel::new();
    kernel.output(0, b"cut", perf::PERF_AUX_FLAG_TRUNCATED);
    kernel.output(3, b"whole", 0);
    kernel.record(perf::PERF_RECORD_LOST, &[0, 5]);
    kernel.output(8, b"holed", perf::PERF_AUX_FLAG_PARTIAL);
    kernel.record(perf::PERF_RECORD_AUX, &[13, 1 << 40, 0]);
    assert_eq!(kernel.fetch(true), ["cut!", "whole", "!", "holed!", "!"]);

    (0..DATA as u64 / 32).for_each(|position| kernel.output(position, b"x", 0));
    assert_eq!(kernel.fetch(true), ["x".repeat(128), "!".into()]);
}
