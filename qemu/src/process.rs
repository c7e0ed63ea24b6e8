//! A QEMU process. It leaves nothing behind: its files are anonymous, and it dies with its parent.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

/// How many lines from the end of a log an error shows.
const LOG_LINES: usize = 25;

/// A QEMU that is being put together. It has no device or display but those that it is given.
pub struct Launch {
    /// The command, for further arguments.
    pub command: Command,
    inherited: Vec<OwnedFd>,
}

impl Launch {
    /// Begins with the program at `path`.
    pub fn new(path: &Path) -> Self {
        let mut command = Command::new(path);
        command.args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]);
        // Ctrl-C must reach us alone, so that the trace can be finished.
        command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        Self { command, inherited: Vec::new() }
    }

    /// Makes a file that has no name.
    pub fn anonymous_file(contents: &[u8]) -> io::Result<File> {
        let mut file = File::from(memfd_create("guestgraph", MemfdFlags::CLOEXEC)?);
        file.write_all(contents)?;
        Ok(file)
    }

    /// Gives QEMU a copy of a descriptor, and returns its number.
    pub fn inherit(&mut self, descriptor: impl AsFd) -> io::Result<RawFd> {
        Ok(self.inherited.push_mut(descriptor.as_fd().try_clone_to_owned()?).as_raw_fd())
    }

    /// Returns a path by which QEMU can open `file`.
    pub fn path_of(&mut self, file: &File) -> io::Result<String> {
        Ok(format!("/proc/self/fd/{}", self.inherit(file)?))
    }

    /// Returns the path of a file with these contents.
    pub fn file(&mut self, contents: &[u8]) -> io::Result<String> {
        self.path_of(&Self::anonymous_file(contents)?)
    }

    /// Returns our end of a new socket, and QEMU's descriptor for the other.
    pub fn socket(&mut self) -> io::Result<(UnixStream, RawFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((ours, self.inherit(theirs)?))
    }

    /// Adds an option with its value.
    pub fn option(&mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> &mut Self {
        self.command.arg(name).arg(value);
        self
    }

    /// Has QEMU boot Linux directly.
    pub fn linux(&mut self, kernel: &[u8], initrd: &[u8], cmdline: &str) -> io::Result<()> {
        for (name, contents) in
            [("-kernel", kernel), ("-initrd", initrd)].into_iter().filter(|(_, file)| !file.is_empty())
        {
            let path = self.file(contents)?;
            self.option(name, path);
        }
        self.option("-append", cmdline);
        Ok(())
    }

    /// Adds a virtio disk with this raw image.
    pub fn disk(&mut self, image: &File, is_read_only: bool) -> io::Result<()> {
        let (path, read_only) = (self.path_of(image)?, if is_read_only { "on" } else { "off" });
        self.option("-drive", format!("file={path},format=raw,if=virtio,readonly={read_only},werror=report"));
        Ok(())
    }

    /// Starts QEMU. It is killed when the thread that calls this ends.
    pub fn spawn(self) -> io::Result<Process> {
        let Self { mut command, inherited } = self;
        let stderr = Self::anonymous_file(&[])?;
        let prepare = move || {
            inherited.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::empty()))?;
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        let child = command.stderr(stderr.try_clone()?).spawn()?;
        tracing::debug!(pid = child.id(), ?command, "started QEMU");
        Ok(Process { child, stderr })
    }
}

/// A running QEMU. It is killed when this is dropped.
pub struct Process {
    child: Child,
    stderr: File,
}

impl Process {
    /// Waits for QEMU to end.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }

    /// Kills QEMU, and returns the end of its own messages.
    pub fn kill(&mut self) -> String {
        // QEMU has nothing to save. These fail only if it has exited already, or if this process is confined.
        _ = self.child.kill();
        _ = self.child.wait();
        end_of_log(&mut self.stderr)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns the last lines of a file, each after a line end and an indent, and with its control characters escaped.
pub fn end_of_log(log: &mut File) -> String {
    let mut bytes = Vec::new();
    // A log that cannot be read only makes an error's message shorter.
    _ = log.rewind().and_then(|()| log.read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().skip(text.lines().count().saturating_sub(LOG_LINES));
    lines.map(|line| format!("\n  {}", guestgraph_graph::text::printable(line))).collect()
}
