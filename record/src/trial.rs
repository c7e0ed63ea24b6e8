//! Finds out whether a source of branch records works on this host, by recording a known pattern with it.

use std::hint::black_box;
use std::io;
use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use guestgraph_bts::{self as bts, Branch, Buffer, Mode, Occasion, Record, Source, Tracers, Transfer};
use guestgraph_graph::{End, FileStore};
use guestgraph_vmm::{Host, Speed};

use crate::control::Control;
use crate::plan::Plan;
use crate::session::kvm::{self as session, SessionHost};
use crate::{Engine, Error, Options, Streams};

/// The root function in the built-in kernel's scenario `pattern`.
const GUEST_ROOT: &str = "zigzag";
/// The calls that the root makes. Only the last has an mcount site.
const GUEST_CALLS: [&str; 5] = ["lib_zig", "lib_zag", "lib_zig", "lib_zag", "do_nothing"];
const GUEST_TIMEOUT: Duration = Duration::from_secs(20);
const GUEST_MEMORY: u64 = 32 << 20;
const GUEST_BUFFER_RECORDS: usize = 1 << 16;
const HOST_BUFFER_RECORDS: usize = 1 << 14;
/// BTS must show every one of this many calls.
const BTS_CALLS: usize = 100;
/// A sampling source must show one of this many calls, which take long enough for a sample to fall among them.
const SAMPLED_CALLS: usize = 1_000_000;

/// What has come of recording something known, with a description.
pub enum Pattern {
    Right(String),
    Wrong(String),
}

impl Pattern {
    /// Refuses a source that is wrong.
    pub fn into_result(self, source: Source) -> Result<String, Error> {
        match self {
            Self::Right(found) => Ok(found),
            Self::Wrong(reason) => Err(bts::Error::lacking(source, reason).into()),
        }
    }
}

/// Records a known pattern with `source`. It is an error if this host does not have that.
pub fn record_pattern(source: Source, kvm: &Host, speed: Speed) -> Result<Pattern, Error> {
    if source.sees_guest() { record_guest_pattern(source, kvm, speed) } else { record_host_pattern(source) }
}

/// Makes the quickest check that can be trusted. Hardware can open, and yet record nothing or something else.
pub fn check(source: Source, kvm: &Host, speed: Speed) -> Result<(), Error> {
    if source == Source::Step {
        kvm.check_stepping().map_err(|cause| bts::Error::lacking(source, cause))?;
    } else {
        record_pattern(source, kvm, speed)?.into_result(source)?;
    }
    Ok(())
}

fn branches(buffer: &Buffer) -> impl Iterator<Item = Branch> {
    buffer.records().filter_map(|record| match record {
        Record::Branch(branch) => Some(branch),
        Record::Gap(_) => None,
    })
}

fn record_guest_pattern(source: Source, kvm: &Host, speed: Speed) -> Result<Pattern, Error> {
    let control = Control::new();
    let mut options = Options::new("builtin:pattern");
    options.cpus = Some(1);
    options.memory = Some(GUEST_MEMORY);
    options.timeout = Some(GUEST_TIMEOUT);
    options.engine = Engine::Breakpoint;
    options.filter.roots.push(GUEST_ROOT.into());
    options.control = Some(control.clone());
    options.hold = true;
    let plan = &Plan::new(&options)?;
    let inbox = control.take_inbox()?;
    // This run is itself the check of its source.
    let host = SessionHost { kvm, speed, check_source: &|_| Ok(()) };

    let (outcome, handle) = std::thread::scope(|scope| {
        // The inbox moves into the thread, so that a run which fails to start ends the wait for the handle.
        let run = scope.spawn(move || {
            session::run(plan, host, FileStore::new(io::sink()), Streams::new(io::sink()), Some(&inbox))
        });
        let handle = control.request(0, source, Buffer::new(GUEST_BUFFER_RECORDS), Mode::Overwrite);
        // These fail only if the run has failed, and then its own error says more.
        _ = if handle.is_ok() { control.go() } else { control.stop() };
        (run.join().unwrap_or_else(|panic| resume_unwind(panic)), handle)
    });
    let end = outcome?.summary.end;
    let buffer = handle?.release();

    let functions = plan.tracing.as_ref().expect("the plan has probes").kernel.functions();
    let name_at = |address| functions.at(address).map(|id| functions[id].name());
    let calls: Vec<&str> = branches(&buffer)
        .filter(|branch| branch.transfer == Transfer::Call && name_at(branch.from) == Some(GUEST_ROOT))
        .filter_map(|branch| name_at(branch.to))
        .collect();
    Ok(if end == End::Poweroff && calls == GUEST_CALLS {
        Pattern::Right("recorded a known pattern of the guest's branches".into())
    } else if source == Source::Lbr && calls.len() == 1 && GUEST_CALLS.ends_with(&calls) {
        Pattern::Right("recorded the guest's last branch, and no more".into())
    } else {
        let (found, expected) = (calls.len(), GUEST_CALLS.len());
        Pattern::Wrong(format!("it starts, but gave {found} calls that are not the {expected} of a known pattern"))
    })
}

/// Stands in for a vCPU, so that the sources that see the host's side can be tried with no VM.
struct ThisThread;

impl bts::Code for ThisThread {
    fn read(&self, _: u64, _: &mut [u8]) -> usize {
        0
    }
}

impl bts::arch::Registers for ThisThread {}

impl bts::Vcpu for ThisThread {
    fn thread(&self) -> i32 {
        rustix::thread::gettid().as_raw_nonzero().get()
    }

    fn while_stopped(&self, job: &mut dyn FnMut()) {
        job();
    }

    fn wake(&self) {}

    fn set_stepping(&self, _: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The function that the host's pattern calls.
#[inline(never)]
fn landmark(value: usize) -> usize {
    black_box(value)
}

fn record_host_pattern(source: Source) -> Result<Pattern, Error> {
    let made = if source == Source::Bts { BTS_CALLS } else { SAMPLED_CALLS };
    let expected = if source == Source::Bts { made..=made } else { 1..=made };
    let tracers = Tracers::new(ThisThread, Instant::now());
    let handle =
        tracers.request(source, Buffer::new(HOST_BUFFER_RECORDS), Mode::Overwrite).map_err(bts::Error::from)?;
    let callee = black_box(landmark as fn(usize) -> usize);
    for value in 0..made {
        callee(value);
    }
    tracers.collect(Occasion::Poll, usize::MAX);
    let found = branches(&handle.release()).filter(|branch| branch.to == callee as usize as u64).count();
    Ok(if expected.contains(&found) {
        Pattern::Right("recorded a known pattern of the host's branches".into())
    } else {
        Pattern::Wrong(format!("it starts, but gave {found} of {made} known calls"))
    })
}
