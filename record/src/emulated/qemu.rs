//! The QEMU process. It leaves nothing behind: its files are anonymous, and it dies with its parent.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use guestgraph_graph::text::printable;
use guestgraph_rootfs::find_program;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{arch, inner};
use crate::Error;

const PROGRAM: &str = "qemu-system-x86_64";

/// The command line of the emulated host's kernel.
///
/// - `mitigations=off`: QEMU does not speculate. The guest's own mitigations are not affected.
/// - `no_timer_check`: the kernel's own measurement fails when QEMU is short of CPU.
/// - The rest skip work at boot, or hardening, that a kernel with one process and no network has no use for.
const CMDLINE: &str = "console=ttyS0 quiet panic=-1 reboot=t mitigations=off no_timer_check nowatchdog \
                       cryptomgr.notests init_on_alloc=0 randomize_kstack_offset=off rodata=off audit=0 ipv6.disable=1 \
                       lsm=landlock noreplace-smp";
/// The numbers of the virtio serial ports. Port 0 can only be a console.
pub const LINK_PORT: usize = 1;
pub const FIRST_CHANNEL_PORT: usize = 2;
/// How many lines from the end of each log an error shows.
const LOG_LINES: usize = 25;

/// Finds QEMU in `PATH`, or the program that `GUESTGRAPH_QEMU` names if that is set.
pub fn find_qemu() -> Result<PathBuf, Error> {
    let name = std::env::var_os("GUESTGRAPH_QEMU").unwrap_or_else(|| PROGRAM.into());
    let fix = "install QEMU (`sudo apt-get install qemu-system-x86`), or run scripts/setup";
    let found = if name.as_encoded_bytes().contains(&b'/') { Some(PathBuf::from(&name)) } else { find_program(&name) };
    found
        .filter(|path| path.is_file())
        .ok_or_else(|| Error::lacking(format!("{} is not installed", name.display()), fix))
}

/// What QEMU boots.
pub struct Machine<'a> {
    /// The emulated host's kernel.
    pub kernel: &'a [u8],
    /// A cpio archive that holds `/init`.
    pub initramfs: &'a [u8],
    /// The `LD_LIBRARY_PATH` that init needs, if any.
    pub library_path: Option<String>,
    /// The size of RAM, in bytes.
    pub memory: u64,
    /// Each disk image, with whether it is read-only.
    pub disks: &'a [(File, bool)],
    /// Sockets, each of which becomes a further serial port.
    pub channels: &'a [File],
}

/// A running QEMU. It is killed when this is dropped, or when the thread that started it ends.
pub struct Qemu {
    child: Child,
    stderr: File,
    /// The output of the emulated host's console.
    console: File,
    /// QEMU opens these two by their paths in `/proc`, so they must stay open.
    _kernel: File,
    _initramfs: File,
}

fn anonymous_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("guestgraph", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    Ok(file)
}

fn proc_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

impl Qemu {
    /// Starts QEMU, and returns it with our end of its virtio serial port.
    pub fn start(program: &Path, machine: &Machine<'_>) -> Result<(Self, UnixStream), Error> {
        Self::start_with_arguments(program, machine, &[])
    }

    /// Does the same as [`Self::start`], and gives QEMU these arguments too.
    pub fn start_with_arguments(
        program: &Path,
        machine: &Machine<'_>,
        arguments: &[&str],
    ) -> Result<(Self, UnixStream), Error> {
        Self::spawn(program, machine, arguments)
            .map_err(|error| Error::Emulated(format!("cannot start {}: {error}", program.display())))
    }

    fn spawn(program: &Path, machine: &Machine<'_>, arguments: &[&str]) -> io::Result<(Self, UnixStream)> {
        let kernel = anonymous_file(machine.kernel)?;
        let initramfs = anonymous_file(machine.initramfs)?;
        let stderr = anonymous_file(&[])?;
        let console = anonymous_file(&[])?;
        let (our_port, their_port) = UnixStream::pair()?;
        // The kernel gives init the parameters that it does not know, as its environment.
        let mut cmdline = format!("{CMDLINE} {} {}=1", arch::clock_parameters(), inner::MARK);
        if let Some(path) = &machine.library_path {
            cmdline += &format!(" LD_LIBRARY_PATH=\"{path}\"");
        }

        let mut command = Command::new(program);
        command
            .args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-accel", "tcg"])
            // QEMU emulates `rep movsb` a byte at a time, so the CPU must not advertise it as fast.
            .args(["-cpu", "max,-erms,-fsrm"])
            // With more CPUs, QEMU 7.2 can keep a stale translation of code that another CPU has just patched. Linux
            // then spins on an int3 that is no longer there: about one boot in ten did.
            .args(["-smp", "1", "-m", &format!("{}M", machine.memory >> 20)])
            .args(["-kernel", &proc_path(&kernel), "-initrd", &proc_path(&initramfs), "-append", &cmdline])
            .args(["-serial", &format!("file:{}", proc_path(&console))])
            .args(["-device", &format!("virtio-serial-pci,max_ports={}", FIRST_CHANNEL_PORT + machine.channels.len())])
            .args([
                "-chardev",
                "stdio,id=link,signal=off",
                "-device",
                &format!("virtserialport,chardev=link,nr={LINK_PORT}"),
            ])
            .args(arguments)
            .stdin(OwnedFd::from(their_port.try_clone()?))
            .stdout(OwnedFd::from(their_port))
            .stderr(stderr.try_clone()?)
            // Ctrl-C must reach us alone, so that the trace can be finished.
            .process_group(0);
        for (file, read_only) in machine.disks {
            let read_only = if *read_only { "on" } else { "off" };
            command.args([
                "-drive",
                &format!("file={},format=raw,if=virtio,readonly={read_only},werror=report", proc_path(file)),
            ]);
        }
        let channels: Vec<OwnedFd> =
            machine.channels.iter().map(|socket| socket.as_fd().try_clone_to_owned()).collect::<Result<_, _>>()?;
        for (number, socket) in (FIRST_CHANNEL_PORT..).zip(&channels) {
            command.args(["-chardev", &format!("socket,id=channel{number},fd={}", socket.as_raw_fd())]);
            command.args(["-device", &format!("virtserialport,chardev=channel{number},nr={number}")]);
        }
        let prepare = move || {
            channels.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        let child = command.spawn()?;
        tracing::debug!(pid = child.id(), ?command, "started QEMU");
        Ok((Self { child, stderr, console, _kernel: kernel, _initramfs: initramfs }, our_port))
    }

    /// Kills QEMU, and returns an error that says `what` the emulated host did, with the end of each log.
    pub fn failure(mut self, what: &str) -> Error {
        self.kill();
        let mut message = format!("the emulated host {what}");
        for log in [&mut self.stderr, &mut self.console] {
            let mut bytes = Vec::new();
            if log.rewind().and_then(|()| log.read_to_end(&mut bytes)).is_err() {
                continue;
            }
            let text = String::from_utf8_lossy(&bytes);
            let lines = text.lines().skip(text.lines().count().saturating_sub(LOG_LINES));
            message.extend(lines.map(|line| format!("\n  {}", printable(line))));
        }
        Error::Emulated(message)
    }

    fn kill(&mut self) {
        // QEMU has nothing to save. These fail only if it has exited already.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
    }
}
