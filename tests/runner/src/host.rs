//! An emulated host that runs many jobs, as seen from outside it.
//!
//! It has the same QEMU settings as the one that guestgraph starts, and so the same defences against QEMU's faults.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use guestgraph_record::emulated_host_parts::{HostKernel, Machine, Qemu, find_qemu, kernel_cache, receive, send};
use guestgraph_rootfs::initramfs::Initramfs;

use crate::init::{MODULE_DIRECTORY, SHARE_TAG};
use crate::job::{Job, Output, Request, Response};
use crate::outer_shell;

/// 9p needs no daemon and no root on this machine, but Debian's cloud kernels lack it.
const KERNEL: &str = "6.1-generic/vmlinuz";
const FILE_SYSTEM_MODULES: [&str; 3] = ["9pnet_virtio", "9p", "overlay"];
const MEMORY: u64 = 3 << 30;
/// No test is timed. This only ends a host that has hung, and is longer than the tests' own limits.
const MAX_JOB_TIME: Duration = Duration::from_secs(30 * 60);
/// QEMU can lose a timer's interrupt, and then nothing runs in time until another interrupt comes.
const NUDGE_INTERVAL: Duration = Duration::from_secs(1);

pub struct EmulatedHost {
    qemu: Qemu,
    port: UnixStream,
    responses: Receiver<Response>,
    has_booted: bool,
}

impl EmulatedHost {
    /// Starts QEMU with this program as init. The first job waits for the boot.
    pub fn boot() -> Result<Self> {
        let path = kernel_cache().context("HOME is not set")?.join(KERNEL);
        let kernel = HostKernel::first_usable(vec![path], &FILE_SYSTEM_MODULES)?;

        let mut initramfs = Initramfs::default();
        let this_program = Path::new("/proc/self/exe");
        initramfs.copy(this_program, "/init".as_ref())?;
        initramfs.add_dependencies(this_program, "/init".as_ref())?;
        initramfs.add_device("/dev/console".as_ref(), 5, 1)?;
        for (index, (name, module)) in kernel.modules.into_iter().enumerate() {
            initramfs.add_file(format!("{MODULE_DIRECTORY}/{index:03}-{name}").as_ref(), 0o644, module)?;
        }
        let machine = Machine {
            kernel: &kernel.image,
            library_path: initramfs.library_path().map(|path| path.to_string_lossy().into()),
            initramfs: &initramfs.into_archive(),
            memory: MEMORY,
            disks: &[],
            channels: &[],
        };
        let share = format!("local,path=/,mount_tag={SHARE_TAG},readonly=on,security_model=none,multidevs=remap");
        let (qemu, port) = Qemu::start_with_arguments(&find_qemu()?, &machine, &["-virtfs", &share])?;

        let incoming = port.try_clone()?;
        let (sender, responses) = mpsc::channel();
        thread::spawn(move || {
            while let Ok(response) = receive(&incoming) {
                if sender.send(response).is_err() {
                    break;
                }
            }
        });
        Ok(Self { qemu, port, responses, has_booted: false })
    }

    /// Runs `job`, and gives the host back unless the host itself has failed.
    pub fn run(mut self, job: &Job, interrupted: &AtomicBool) -> Result<(Self, Output)> {
        let job = job.with_variable(outer_shell::VARIABLE, std::env::current_exe()?);
        match self.await_output(&job, interrupted) {
            Ok(output) => Ok((self, output)),
            Err(error) => Err(self.qemu.failure(&error.to_string()).into()),
        }
    }

    /// An error's text completes a sentence that starts with "the emulated host".
    fn await_output(&mut self, job: &Job, interrupted: &AtomicBool) -> Result<Output> {
        let deadline = Instant::now() + MAX_JOB_TIME;
        if self.has_booted {
            self.send(&Request::Run(job.clone()))?;
        }
        loop {
            match self.responses.recv_timeout(NUDGE_INTERVAL) {
                Ok(Response::Booted) => {
                    self.has_booted = true;
                    self.send(&Request::Run(job.clone()))?;
                }
                Ok(Response::RunOutside(line)) => self.send(&Request::RanOutside(outer_shell::run(&line)?))?,
                Ok(Response::Finished(output)) => return Ok(output),
                Err(RecvTimeoutError::Disconnected) => bail!("stopped"),
                Err(RecvTimeoutError::Timeout) if interrupted.load(Ordering::Relaxed) => bail!("was interrupted"),
                Err(RecvTimeoutError::Timeout) if Instant::now() > deadline => bail!("gave no result in time"),
                Err(RecvTimeoutError::Timeout) if self.has_booted => self.send(&Request::Nudge)?,
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn send(&self, request: &Request) -> Result<()> {
        send(&self.port, request).context("cannot be reached")
    }
}
