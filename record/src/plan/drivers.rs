//! Finds out whether a kernel has a driver, built in or as a module.

use guestgraph_guest::{ByteOrder, Kernel, Probing};
use guestgraph_rootfs::command::ShareDriver;
use guestgraph_rootfs::modules::Modules;
use guestgraph_wording::reword;

use crate::Error;

/// A part of Linux that can be a module.
#[derive(Clone, Copy)]
pub struct Driver {
    pub module: &'static str,
    /// A function that the kernel has if the driver is built in. Its address is taken, so it is never inlined away.
    function: &'static str,
}

pub const VIRTIO_PCI: Driver = Driver { module: "virtio_pci", function: "virtio_pci_probe" };
pub const VIRTIO_BLOCK: Driver = Driver { module: "virtio_blk", function: "virtblk_probe" };
pub const OVERLAY: Driver = Driver { module: "overlay", function: "ovl_lookup" };
const VIRTIO_FS: Driver = Driver { module: "virtiofs", function: "virtio_fs_probe" };
const NINE_P: Driver = Driver { module: "9p", function: "v9fs_session_init" };
const NINE_P_VIRTIO: Driver = Driver { module: "9pnet_virtio", function: "p9_virtio_probe" };

const FUSE: Driver = Driver { module: "fuse", function: "fuse_dev_read" };
const NINE_P_PIPES: Driver = Driver { module: "9pnet_fd", function: "p9_fd_create" };

/// The drivers that shares need, the faster way first.
const FOR_SHARES: [(ShareDriver, &[Driver]); 2] =
    [(ShareDriver::VirtioFs, &[VIRTIO_PCI, VIRTIO_FS]), (ShareDriver::NineP, &[VIRTIO_PCI, NINE_P_VIRTIO, NINE_P])];

#[derive(Clone, Copy)]
pub struct Drivers<'a> {
    /// `None` if the kernel has no symbols.
    pub kernel: Option<&'a Kernel>,
    pub modules: &'a Modules,
}

impl Drivers<'_> {
    /// Returns `None` if the kernel has no symbols to tell that by.
    fn has_function(&self, name: &str) -> Option<bool> {
        Some(self.kernel?.functions().named(name).is_some())
    }

    fn is_built_in(&self, driver: Driver) -> bool {
        self.has_function(driver.function) == Some(true) || self.modules.is_built_in(driver.module)
    }

    pub fn has(&self, driver: Driver) -> bool {
        self.is_built_in(driver) || self.must_load(driver)
    }

    pub fn must_load(&self, driver: Driver) -> bool {
        self.modules.is_loadable(driver.module) && !self.is_built_in(driver)
    }

    /// Whether the guest can keep its writes to a read-only root in its own memory, which takes tmpfs too.
    pub fn has_overlay(&self) -> bool {
        self.has(OVERLAY) && self.has_function("shmem_symlink") != Some(false)
    }

    pub fn check_terminals(&self) -> Result<(), Error> {
        if self.has_function("ptmx_open") == Some(false) {
            return Err(Error::lacking("this kernel has no pseudo-terminals", "build it with CONFIG_UNIX98_PTYS=y"));
        }
        Ok(())
    }

    /// QEMU has no device that leads to our file server. FUSE's messages are in the guest's byte order, and the server reads only
    /// its own.
    fn for_relayed_shares(&self, kernel: &Kernel) -> Result<(ShareDriver, &'static [Driver]), Error> {
        let can_use_fuse = kernel.arch().data_model().byte_order == ByteOrder::Little;
        if can_use_fuse && self.has(FUSE) {
            Ok((ShareDriver::RelayedFuse, &[FUSE]))
        } else if self.has(NINE_P_PIPES) && self.has(NINE_P) {
            Ok((ShareDriver::RelayedNineP, &[NINE_P_PIPES, NINE_P]))
        } else {
            let (lack, other) =
                if can_use_fuse { ("neither FUSE nor", "CONFIG_FUSE_FS=y, or with ") } else { ("no", "") };
            Err(Error::lacking(
                format!("this kernel can mount none of the host's folders in QEMU: it has {lack} 9p over pipes"),
                format!("build it with {other}CONFIG_NET_9P=y, CONFIG_NET_9P_FD=y and CONFIG_9P_FS=y"),
            ))
        }
    }

    /// Chooses how the guest mounts the host's folders, and returns the drivers which that takes.
    pub fn for_shares(&self) -> Result<(ShareDriver, &'static [Driver]), Error> {
        if let Some(kernel) = self.kernel.filter(|kernel| kernel.probing() == Probing::Emulated) {
            return self.for_relayed_shares(kernel);
        }
        if self.is_built_in(VIRTIO_PCI) && self.has_function("virtio_pci_legacy_probe") == Some(false) {
            let reason = "this kernel has no driver for legacy virtio devices, which the host's folders come through";
            return Err(Error::lacking(reason, "build it with CONFIG_VIRTIO_PCI_LEGACY=y"));
        }
        let usable = FOR_SHARES.into_iter().find(|(_, drivers)| drivers.iter().all(|&driver| self.has(driver)));
        usable.ok_or_else(|| {
            let mut fix = "build it with CONFIG_PCI=y and CONFIG_VIRTIO_PCI=y, and either CONFIG_FUSE_FS=y and \
                           CONFIG_VIRTIO_FS=y, or CONFIG_NET_9P=y, CONFIG_NET_9P_VIRTIO=y and CONFIG_9P_FS=y as \
                           `make kvm_guest.config` sets them"
                .to_owned();
            if self.modules.is_empty() {
                fix += reword("; if those are modules, give their directory with `Options::modules`");
            }
            Error::lacking(
                "this kernel can mount none of the host's folders: it has neither virtio-fs nor 9p over virtio-pci",
                fix,
            )
        })
    }
}
