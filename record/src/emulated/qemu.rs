//! The QEMU that runs the emulated host.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use guestgraph_qemu::{Launch, Process, end_of_log};
use guestgraph_rootfs::find_program;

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
    process: Process,
    /// The output of the emulated host's console.
    console: File,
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
        // The kernel gives init the parameters that it does not know, as its environment.
        let mut cmdline = format!("{CMDLINE} {} {}=1", arch::clock_parameters(), inner::MARK);
        if let Some(path) = &machine.library_path {
            cmdline += &format!(" LD_LIBRARY_PATH=\"{path}\"");
        }

        let mut launch = Launch::new(program);
        let console = Launch::anonymous_file(&[])?;
        let console_path = launch.path_of(&console)?;
        launch
            .option("-accel", "tcg")
            // QEMU emulates `rep movsb` a byte at a time, so the CPU must not advertise it as fast.
            .option("-cpu", "max,-erms,-fsrm")
            // With more CPUs, QEMU 7.2 can keep a stale translation of code that another CPU has just patched. Linux
            // then spins on an int3 that is no longer there: about one boot in ten did.
            .option("-smp", "1")
            .option("-m", format!("{}M", machine.memory >> 20))
            .option("-serial", format!("file:{console_path}"))
            .option("-device", format!("virtio-serial-pci,max_ports={}", FIRST_CHANNEL_PORT + machine.channels.len()))
            .option("-chardev", "stdio,id=link,signal=off")
            .option("-device", format!("virtserialport,chardev=link,nr={LINK_PORT}"))
            .linux(machine.kernel, machine.initramfs, &cmdline)?;
        let (our_port, their_port) = UnixStream::pair()?;
        launch.command.args(arguments).stdin(OwnedFd::from(their_port.try_clone()?)).stdout(OwnedFd::from(their_port));
        machine.disks.iter().try_for_each(|(image, is_read_only)| launch.disk(image, *is_read_only))?;
        for (number, socket) in (FIRST_CHANNEL_PORT..).zip(machine.channels) {
            let descriptor = launch.inherit(socket)?;
            launch.option("-chardev", format!("socket,id=channel{number},fd={descriptor}"));
            launch.option("-device", format!("virtserialport,chardev=channel{number},nr={number}"));
        }
        Ok((Self { process: launch.spawn()?, console }, our_port))
    }

    /// Kills QEMU, and returns an error that says `what` the emulated host did, with the end of each log.
    pub fn failure(mut self, what: &str) -> Error {
        Error::Emulated(format!("the emulated host {what}{}{}", self.process.kill(), end_of_log(&mut self.console)))
    }
}
