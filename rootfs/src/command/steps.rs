//! The steps that init takes before it runs the command. `rootfs/init/setup.h` carries them out.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use rustix::mount::MountFlags;

/// Init reads this many arguments for every step.
const ARGUMENTS: usize = 5;
const REGULAR_FILE: u32 = 0o100_000;
const CHARACTER_DEVICE: u32 = 0o020_000;

/// A list of steps. One that fails is passed over, unless it has been made [`Self::required`].
#[derive(Default)]
pub struct Steps {
    /// For each step: its operation, what to say if it fails, and its arguments.
    strings: Vec<OsString>,
}

fn text(number: impl ToString) -> OsString {
    number.to_string().into()
}

impl Steps {
    pub fn strings(&self) -> &[OsString] {
        &self.strings
    }

    fn add(&mut self, operation: &str, arguments: &[&OsStr]) -> &mut Self {
        self.strings.extend([operation.into(), OsString::new()]);
        self.strings.extend((0..ARGUMENTS).map(|index| arguments.get(index).copied().unwrap_or_default().into()));
        self
    }

    /// Makes a failure of the last step end the run. The message is `failure`, and then the kernel's reason.
    pub fn required(&mut self, failure: String) {
        let index = self.strings.len() - ARGUMENTS - 1;
        self.strings[index] = failure.into();
    }

    pub fn mount(&mut self, source: &str, target: &Path, kind: &str, flags: MountFlags, options: &str) -> &mut Self {
        self.add("mount", &[source.as_ref(), target.as_ref(), kind.as_ref(), &text(flags.bits()), options.as_ref()])
    }

    /// Mounts a file system that needs neither a source nor options.
    pub fn mount_virtual(&mut self, kind: &str, target: &str) -> &mut Self {
        self.mount(kind, target.as_ref(), kind, MountFlags::empty(), "")
    }

    pub fn bind(&mut self, source: &Path, target: &Path) -> &mut Self {
        self.add("mount", &[source.as_ref(), target.as_ref(), OsStr::new(""), &text(MountFlags::BIND.bits())])
    }

    pub fn make_directory(&mut self, path: impl AsRef<Path>, permissions: u32) -> &mut Self {
        self.add("mkdir", &[path.as_ref().as_ref(), &text(permissions)])
    }

    /// Makes whichever of `path` and the directories above it are missing.
    pub fn make_directories(&mut self, path: &Path) -> &mut Self {
        let directories: Vec<_> = path.ancestors().filter(|directory| directory.parent().is_some()).collect();
        for directory in directories.into_iter().rev() {
            self.make_directory(directory, 0o755);
        }
        self
    }

    pub fn make_file(&mut self, path: &Path) -> &mut Self {
        self.add("mknod", &[path.as_ref(), &text(REGULAR_FILE | 0o644)])
    }

    pub fn make_device(&mut self, path: &Path, permissions: u32, major: u32, minor: u32) -> &mut Self {
        self.add(
            "mknod",
            &[path.as_ref(), &text(CHARACTER_DEVICE | permissions), &text(rustix::fs::makedev(major, minor))],
        )
    }

    /// Makes a symbolic link, in place of any file that is there.
    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> &mut Self {
        let (path, target) = (path.as_ref().as_os_str(), target.as_ref().as_os_str());
        self.add("unlink", &[path]).add("symlink", &[target, path])
    }

    pub fn set_permissions(&mut self, path: &str, permissions: u32) -> &mut Self {
        self.add("chmod", &[path.as_ref(), &text(permissions)])
    }

    pub fn set_owner(&mut self, path: &Path, uid: u32, gid: u32) -> &mut Self {
        self.add("chown", &[path.as_ref(), &text(uid), &text(gid)])
    }

    /// Writes to a file that exists.
    pub fn write(&mut self, path: &str, text: &str) -> &mut Self {
        self.add("write", &[path.as_ref(), text.as_ref()])
    }

    /// Sets the readahead of the file system that is mounted at `path`. This needs sysfs.
    pub fn set_readahead(&mut self, path: &Path, kibibytes: u32) -> &mut Self {
        self.add("readahead", &[path.as_ref(), &text(kibibytes)])
    }

    /// Loads the module in a file, and removes the file.
    pub fn load_module(&mut self, path: &Path, parameters: &str) -> &mut Self {
        self.add("insmod", &[path.as_ref(), parameters.as_ref()])
    }

    /// Makes the file system that is mounted at `path` the root of every task.
    pub fn switch_root(&mut self, path: &Path) -> &mut Self {
        self.add("switch_root", &[path.as_ref()])
    }

    /// Opens FUSE's device at `path`, for the next mount and the next relay.
    pub fn connect_fuse(&mut self, path: &str) -> &mut Self {
        self.add("connect_fuse", &[path.as_ref()])
    }

    /// Makes two pipes for the same purpose.
    pub fn connect_9p(&mut self) -> &mut Self {
        self.add("connect_9p", &[])
    }

    /// Starts the process that carries the messages of the share with this index.
    pub fn relay_share(&mut self, index: usize) -> &mut Self {
        self.add("relay_share", &[&text(index)])
    }

    pub fn set_hostname(&mut self, name: &str) -> &mut Self {
        self.add("hostname", &[name.as_ref()])
    }
}
