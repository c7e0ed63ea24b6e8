//! Events of the host's perf subsystem, on one thread.

mod aux;
mod rings;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

pub use self::aux::AuxEvent;
use self::rings::Rings;
use crate::{Error, Source};

/// A performance-monitoring unit that is known by its name.
pub struct Pmu {
    directory: PathBuf,
    pub number: u32,
}

impl Pmu {
    pub fn find(name: &str) -> Option<Self> {
        let pmu = Self { directory: ["/sys/bus/event_source/devices", name].iter().collect(), number: 0 };
        Some(Self { number: pmu.read("type")?.parse().ok()?, ..pmu })
    }

    pub fn read(&self, file: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.directory.join(file)).ok()?.trim().into())
    }
}

/// For an event that starts disabled.
pub fn attributes(pmu: u32, config: u64) -> perf_event_attr {
    let mut attributes = perf_event_attr::default();
    (attributes.size, attributes.type_, attributes.config) = (size_of::<perf_event_attr>() as u32, pmu, config);
    attributes.set_disabled(1);
    attributes
}

/// The kernel takes only powers of two, and locks them in memory.
fn ring_size(bytes: usize) -> usize {
    1 << bytes.clamp(16 << 10, 256 << 20).ilog2()
}

pub struct Event {
    pub rings: Rings,
    fd: OwnedFd,
}

fn refusal(source: Source, what: &str, cause: io::Error) -> Error {
    let fix = match cause.raw_os_error() {
        Some(libc::EPERM) if what.contains("map") => "use a smaller --branch-buffer, or raise `ulimit -l`",
        Some(libc::EACCES | libc::EPERM) => "run `sudo sysctl kernel.perf_event_paranoid=1`, or use step",
        Some(libc::EBUSY) => "BTS, LBR and PT exclude each other on many CPUs: stop the other tracer, here or in perf",
        _ => return Error::lacking(source, format_args!("the host refuses to {what}: {cause}")),
    };
    let reason = format!("{source} is not available: the host refuses to {what}: {cause}");
    Error::Unavailable { reason, fix: fix.into() }
}

impl Event {
    /// Opens an event on `thread`, with a data ring of about `data` bytes and, unless that is 0, an AUX ring of `aux`.
    pub fn open(
        source: Source,
        mut attributes: perf_event_attr,
        thread: i32,
        data: usize,
        aux: usize,
    ) -> Result<Self, Error> {
        // SAFETY: the attributes are a whole structure, of the size that they state.
        let fd = unsafe { perf_event_open(&mut attributes, thread, -1, -1, PERF_FLAG_FD_CLOEXEC.into()) };
        if fd < 0 {
            return Err(refusal(source, "open its perf event", io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        let rings = Rings::map(fd.as_fd(), ring_size(data), (aux > 0).then(|| ring_size(aux)));
        Ok(Self { rings: rings.map_err(|cause| refusal(source, "map its perf buffer", cause))?, fd })
    }

    pub fn set_enabled(&self, enabled: bool) {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: these requests take no pointer. They fail only for a descriptor that is not an event's.
        unsafe { request(self.fd.as_raw_fd(), 0) };
    }
}
