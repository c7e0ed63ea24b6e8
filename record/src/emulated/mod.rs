//! The emulated host: this same program, as pid 1 of a Linux inside QEMU, whose emulated CPU has AMD's virtualisation.
//!
//! Everything that can be done beforehand is done by the *outer* process, at full speed. The plan goes to the *inner*
//! process in its initramfs. The trace, the command's streams and log events come back over the *link*, which is a
//! virtio serial port. The outer process also compresses the trace.

mod arch;
mod host_kernel;
mod injection;
mod inner;
pub(crate) mod link;
mod logging;
mod outer;
pub mod parts;
mod port;
mod qemu;

use std::path::{Path, PathBuf};

use guestgraph_graph::Store;
use guestgraph_rootfs::initramfs::Initramfs;
use tracing::debug;
use tracing::level_filters::LevelFilter;

pub use self::host_kernel::HostKernel;
pub use self::inner::{check_is_served, serve_emulated_host};
use self::qemu::Qemu;
pub use self::qemu::find_qemu;
use crate::control::Inbox;
use crate::plan::Plan;
use crate::{Error, Outcome, Streams};

/// The file in the emulated host's initramfs that holds the plan.
const PLAN_PATH: &str = "/.guestgraph/plan";
/// The file there that names the most verbose level which the outer process logs.
const LOG_LEVEL_PATH: &str = "/.guestgraph/log-level";
/// The directory there that holds kernel modules, whose names sort in the order in which they must be loaded.
const MODULES_PATH: &str = "/.guestgraph/modules";

/// The memory that the emulated host needs for itself, beyond its initramfs and the guest's memory.
const HOST_MEMORY: u64 = 384 << 20;
/// The initramfs is in memory several times: as an archive, as the files from it, and as the plan read from those.
const INITRAMFS_COPIES: u64 = 4;
/// Room is left for this many branch tracers on each vCPU.
const BRANCH_BUFFERS_PER_VCPU: u64 = 4;

/// A QEMU and a kernel for it, which have been found but not started.
pub struct EmulatedHost {
    qemu: PathBuf,
    kernel: HostKernel,
}

/// The emulated host's own root file system.
struct HostRoot {
    initramfs: Vec<u8>,
    /// The `LD_LIBRARY_PATH` that this program needs there, if any.
    library_path: Option<String>,
}

impl EmulatedHost {
    /// Finds QEMU, and a kernel for it. `given` is the user's choice of kernel, and `guest` is the guest's kernel,
    /// which may serve as well.
    pub fn find(given: Option<&Path>, guest: Option<&Path>, has_disks: bool) -> Result<Self, Error> {
        check_is_served("run inside the emulated host")?;
        Ok(Self { qemu: find_qemu()?, kernel: HostKernel::find(given, guest, has_disks)? })
    }

    /// Starts QEMU, and runs `plan` inside it to its end. The trace goes to `store`.
    pub fn run(
        self,
        plan: Plan,
        store: impl Store,
        mut streams: Streams,
        inbox: Option<&Inbox>,
    ) -> Result<Outcome, Error> {
        let HostRoot { initramfs, library_path } =
            self.build_root(&plan).map_err(|error| Error::Emulated(error.to_string()))?;
        let memory = memory_needed(&plan, &initramfs);
        // The disks stay open, and so locked, until the run ends.
        let mut disks = Vec::new();
        for disk in &plan.disks {
            disks.push((disk.open()?, disk.read_only));
        }
        debug!(
            qemu = %self.qemu.display(),
            kernel = %self.kernel.path.display(),
            memory_mib = memory >> 20,
            initramfs_kib = initramfs.len() >> 10,
            "starting the emulated host"
        );
        let channels = std::mem::take(&mut streams.channels).into_list();
        let machine = qemu::Machine {
            kernel: &self.kernel.image,
            initramfs: &initramfs,
            library_path,
            memory,
            disks: &disks,
            channels: &channels,
        };
        let (qemu, link) = Qemu::start(&self.qemu, &machine)?;

        // QEMU has its own copies of these, which are large.
        let timeout = plan.timeout;
        drop(plan);
        drop(initramfs);
        drop(self);
        outer::relay(qemu, link, store, streams, timeout, inbox)
    }

    fn build_root(&self, plan: &Plan) -> Result<HostRoot, Box<dyn std::error::Error>> {
        let mut tree = Initramfs::default();
        // This program is read through /proc, in case its file has been replaced since it started.
        let this_program = Path::new("/proc/self/exe");
        let init = Path::new("/init");
        tree.copy(this_program, init)?;
        tree.add_dependencies(this_program, init)?;
        tree.add_device("/dev/console".as_ref(), 5, 1)?;
        tree.add_directory(MODULES_PATH.as_ref(), 0o755)?;
        for (index, (name, module)) in self.kernel.modules.iter().enumerate() {
            tree.add_file(&Path::new(MODULES_PATH).join(format!("{index:03}-{name}")), 0o644, module.clone())?;
        }
        tree.add_file(PLAN_PATH.as_ref(), 0o644, postcard::to_stdvec(plan)?)?;
        tree.add_file(LOG_LEVEL_PATH.as_ref(), 0o644, LevelFilter::current().to_string().into_bytes())?;
        let library_path = tree.library_path().map(|path| path.to_string_lossy().into());
        Ok(HostRoot { initramfs: tree.into_archive(), library_path })
    }
}

/// Returns the size of the emulated host's memory, in bytes.
fn memory_needed(plan: &Plan, initramfs: &[u8]) -> u64 {
    let mut bytes = HOST_MEMORY + plan.memory + INITRAMFS_COPIES * initramfs.len() as u64;
    if plan.may_branch() {
        bytes += BRANCH_BUFFERS_PER_VCPU * u64::from(plan.header.cpus) * plan.branch_buffer as u64;
    }
    bytes
}
