//! Has a guest write its dirty data to its disks before the host ends the run.

use std::time::{Duration, Instant};

use guestgraph_guest::linux::{SYNC_AND_REMOUNT, SysRq};
use guestgraph_rootfs::command::Request;
use guestgraph_tracer::KernelLog;

use super::backend::Controls;

/// A guest that makes no disk request for this long has hung.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// A guest that is still writing after this long may never stop.
const MAX_DURATION: Duration = Duration::from_secs(300);

/// How the guest is asked.
enum Method {
    /// Our init syncs and unmounts, and then ends the run itself.
    Init,
    /// Any other guest is sent these keys in turn.
    SysRq { keys: &'static [SysRq], is_sent: bool },
}

/// How far the guest has got.
#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Busy,
    Done,
    NoAnswer,
}

pub struct WriteBack {
    method: Method,
    began: Instant,
    disk_requests: u64,
    last_request: Instant,
}

impl WriteBack {
    /// Asks the guest. `has_init` says whether it is running our init.
    pub fn begin(vm: &dyn Controls, has_init: bool) -> Self {
        let method = if has_init {
            // If the console has no room, it is full of doorbells already.
            vm.send_console_input(&[Request::DOORBELL]);
            Method::Init
        } else {
            Method::SysRq { keys: &SYNC_AND_REMOUNT, is_sent: false }
        };
        let now = Instant::now();
        Self { method, began: now, disk_requests: vm.disk_requests(), last_request: now }
    }

    /// Takes the next step, if the guest is ready for it.
    pub fn advance(&mut self, vm: &dyn Controls, log: &KernelLog) -> Status {
        if let Method::SysRq { keys, is_sent } = &mut self.method {
            let Some((next, rest)) = keys.split_first() else { return Status::Done };
            if !*is_sent {
                *is_sent = vm.console_is_open() && vm.send_sysrq(next.key);
            } else if log.has_said(next.done) {
                *keys = rest;
                *is_sent = false;
            }
        }
        if std::mem::replace(&mut self.disk_requests, vm.disk_requests()) != self.disk_requests {
            self.last_request = Instant::now();
        }
        let has_hung = self.last_request.elapsed() > MAX_SILENCE || self.began.elapsed() > MAX_DURATION;
        if has_hung || log.has_panicked() { Status::NoAnswer } else { Status::Busy }
    }
}
