//! Decides the steps that make the guest's file systems, from loading their drivers to the last link.

use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;

use super::mounts::Mount;
use super::steps::Steps;
use super::user::User;
use super::{CONSOLE_PATH, Error, INIT_PATH, MOUNT_POINTS, OWN_DIRECTORY, ShareDriver, Spec};
use crate::initramfs::Initramfs;
use crate::modules::{Modules, boot_parameters};

const NEW_ROOT: &str = "/.guestgraph/root";
const LOWER: &str = "/.guestgraph/lower";
const UPPER: &str = "/.guestgraph/upper";
/// `cache=mmap` allows writable mappings, and keeps nothing else, so the guest sees the host's changes.
const NINE_P_OPTIONS: &str = "version=9p2000.L,cache=mmap,msize=512000";
/// `rootfs/init/shares.h` chooses the descriptors. With pages of 64 KiB, a read could otherwise be longer than a message.
const RELAYED_FUSE_OPTIONS: &str =
    "fd=100,rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other,max_read=1048576";
const RELAYED_NINE_P_TRANSPORT: &str = "trans=fd,rfdno=100,wfdno=101";
const FUSE_PATH: &str = "/.guestgraph/fuse";
/// This is FUSE's largest request, and a request costs more than its bytes do. The root keeps the kernel's 128 KiB, because
/// programs that are being loaded use only parts of their files.
const SHARE_READAHEAD_KIB: u32 = 1024;
/// The kernel runs the first of these, or on some distributions the second. Shells may find any of them first.
const MODPROBE_PATHS: [&str; 4] = ["/sbin/modprobe", "/usr/sbin/modprobe", "/bin/modprobe", "/usr/bin/modprobe"];
/// Opening one of these devices makes the kernel load its module. Each has its module, permissions and numbers.
const NODES_FOR_AUTOLOADING: [(&str, &str, u32, u32, u32); 10] = [
    ("/dev/autofs", "autofs4", 0o644, 10, 235),
    ("/dev/btrfs-control", "btrfs", 0o600, 10, 234),
    ("/dev/fuse", "fuse", 0o666, 10, 229),
    ("/dev/loop-control", "loop", 0o600, 10, 237),
    ("/dev/mapper/control", "dm_mod", 0o600, 10, 236),
    ("/dev/net/tun", "tun", 0o666, 10, 200),
    ("/dev/ppp", "ppp_generic", 0o600, 108, 0),
    ("/dev/uinput", "uinput", 0o600, 10, 223),
    ("/dev/vhost-net", "vhost_net", 0o600, 10, 238),
    ("/dev/vhost-vsock", "vhost_vsock", 0o600, 10, 241),
];

/// What has been decided about the guest by the time that its steps are.
pub struct System<'a> {
    pub spec: &'a Spec<'a>,
    pub user: &'a User,
    /// The command's working directory in the guest.
    pub directory: &'a Path,
    /// See [`Copies::bound`](super::copies::Copies::bound).
    pub bound_copies: &'a [(PathBuf, PathBuf)],
    /// The name and contents of each module to load first.
    pub drivers: &'a [(String, Vec<u8>)],
    /// The modules that the guest's modprobe is to load, unless the user has brought another modprobe.
    pub modules: Option<&'a Modules>,
}

impl System<'_> {
    /// Returns the steps, and adds the files that they need to `tree`.
    pub fn steps(&self, tree: &mut Initramfs) -> Result<Steps, Error> {
        let mut steps = Steps::default();
        for (name, contents) in self.drivers {
            let path = Path::new(OWN_DIRECTORY).join(format!("{name}.ko"));
            tree.add_file(&path, 0o644, contents.clone())?;
            let parameters = boot_parameters(self.spec.cmdline, name);
            steps.load_module(&path, &parameters).required(format!("the guest cannot load its module {name}"));
        }
        match self.spec.mounts.all().first().filter(|mount| mount.is_root()) {
            Some(root) => self.switch_to_host_root(root, &mut steps),
            None => self.furnish_initramfs(&mut steps),
        }
        mount_kernel_file_systems(&mut steps, self.spec.mounts.root().is_some());
        if self.spec.resumes_crypto_tests {
            steps.write("/sys/module/cryptomgr/parameters/notests", "0");
        }
        // Nothing that follows the shares may make a file, which could then be made on the host.
        self.add_commands(&mut steps);
        for (source, target) in self.bound_copies {
            if tree.contains_directory(source) {
                steps.make_directories(target);
            } else {
                steps.make_directories(target.parent().unwrap_or(target)).make_file(target);
            }
            steps.bind(source, target).required(format!("the guest cannot put a copy at {}", target.display()));
        }
        for (index, share) in self.spec.mounts.all().iter().enumerate().filter(|(_, mount)| !mount.is_root()) {
            steps.make_directories(&share.target);
            self.mount(&mut steps, index, &share.target, share.read_only);
            steps.set_readahead(&share.target, SHARE_READAHEAD_KIB);
        }
        Ok(steps)
    }

    fn mount(&self, steps: &mut Steps, index: usize, target: &Path, read_only: bool) {
        let mount = &self.spec.mounts.all()[index];
        let flags = if read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        let failure = || format!("the guest cannot mount {} at {}", mount.source.display(), mount.target.display());
        let mount_as = |steps: &mut Steps, kind, options: &str| {
            steps.mount(&mount.tag(index), target, kind, flags, options).required(failure());
        };
        match self.spec.share_driver {
            ShareDriver::VirtioFs => mount_as(steps, "virtiofs", ""),
            ShareDriver::NineP => mount_as(steps, "9p", &format!("trans=virtio,{NINE_P_OPTIONS}")),
            // FUSE's device can be read only once it is mounted, whereas 9p's mount waits for its server.
            ShareDriver::RelayedFuse => {
                steps.make_device(FUSE_PATH.as_ref(), 0o600, 10, 229).connect_fuse(FUSE_PATH).required(failure());
                mount_as(steps, "fuse", RELAYED_FUSE_OPTIONS);
                steps.relay_share(index).required(failure());
            }
            ShareDriver::RelayedNineP => {
                steps.connect_9p().relay_share(index).required(failure());
                mount_as(steps, "9p", &format!("{RELAYED_NINE_P_TRANSPORT},{NINE_P_OPTIONS}"));
            }
        }
    }

    fn furnish_initramfs(&self, steps: &mut Steps) {
        // The root is in memory already, and a new tmpfs would hide the files that were copied to /tmp.
        steps.bind("/tmp".as_ref(), "/tmp".as_ref());
        let User { uid, gid, ref home, .. } = *self.user;
        for directory in [home, self.directory].into_iter().filter(|directory| uid != 0 && directory.parent().is_some())
        {
            steps.make_directories(directory).set_owner(directory, uid, gid);
        }
    }

    /// Without overlayfs the file server keeps the guest's writes apart, so the guest mounts its root as writable.
    fn switch_to_host_root(&self, root: &Mount, steps: &mut Steps) {
        let new_root = Path::new(NEW_ROOT);
        steps.make_directory(new_root, 0o755);
        if self.spec.has_overlay {
            let failure = || format!("the guest cannot put an overlay on {}", root.source.display());
            steps.make_directory(LOWER, 0o755).make_directory(UPPER, 0o755);
            self.mount(steps, 0, LOWER.as_ref(), true);
            steps.mount_virtual("tmpfs", UPPER).required(failure());
            steps.make_directory(format!("{UPPER}/files"), 0o755).make_directory(format!("{UPPER}/work"), 0o755);
            let options = format!("lowerdir={LOWER},upperdir={UPPER}/files,workdir={UPPER}/work,redirect_dir=on");
            steps.mount("overlay", new_root, "overlay", MountFlags::empty(), &options).required(failure());
        } else {
            self.mount(steps, 0, new_root, false);
        }

        let inside = |path: &str| new_root.join(path.trim_start_matches('/'));
        for directory in MOUNT_POINTS.iter().chain(&["/run", OWN_DIRECTORY]) {
            steps.make_directory(inside(directory), 0o755);
        }
        steps.make_directory(inside("/tmp"), 0o1777);
        // The initramfs has the devices that a kernel without devtmpfs needs.
        for directory in [OWN_DIRECTORY, "/dev"] {
            steps.bind(directory.as_ref(), &inside(directory)).required(format!("the guest cannot mount {directory}"));
        }
        steps.switch_root(new_root).required(format!("the guest cannot make {} its root", root.source.display()));
        steps
            .mount("tmpfs", "/run".as_ref(), "tmpfs", MountFlags::empty(), "mode=755")
            .make_directory("/run/lock", 0o1777);
        steps.set_hostname("guestgraph");
    }

    fn add_commands(&self, steps: &mut Steps) {
        if self.spec.has_trace_command {
            steps.make_directories("/usr/local/bin".as_ref()).link("/usr/local/bin/trace", INIT_PATH);
        }
        // Under KVM, a user other than root can reach the host only through the console.
        steps.set_permissions(CONSOLE_PATH, if self.spec.has_trace_command { 0o666 } else { 0o600 });
        let Some(modules) = self.modules else { return };
        // This is not in the initramfs from the start, or the booting kernel would already ask it for modules.
        steps.make_directory("/sbin", 0o755);
        for path in MODPROBE_PATHS {
            steps.link(path, INIT_PATH);
        }
        for (path, module, permissions, major, minor) in NODES_FOR_AUTOLOADING {
            let path = Path::new(path);
            if modules.is_loadable(module) {
                steps.make_directory(path.parent().unwrap_or(path), 0o755).make_device(path, permissions, major, minor);
            }
        }
        if let Some(in_root) = modules.installed_in().and_then(|directory| self.spec.mounts.path_in_root(directory)) {
            steps
                .make_directories("/lib/modules".as_ref())
                .link(Path::new("/lib/modules").join(self.spec.release), in_root);
        }
    }
}

/// None of this is essential: a small kernel may lack any part of it.
fn mount_kernel_file_systems(steps: &mut Steps, is_like_the_host: bool) {
    steps.mount_virtual("proc", "/proc").mount_virtual("sysfs", "/sys").mount_virtual("devtmpfs", "/dev");
    steps.make_directory("/dev/shm", 0o1777).make_directory("/dev/pts", 0o755).mount_virtual("devpts", "/dev/pts");
    for (path, target) in [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        steps.link(Path::new("/dev").join(path), target);
    }
    if is_like_the_host {
        steps.mount_virtual("tmpfs", "/dev/shm").mount_virtual("cgroup2", "/sys/fs/cgroup");
        steps.mount_virtual("debugfs", "/sys/kernel/debug").mount_virtual("tracefs", "/sys/kernel/tracing");
    }
}
