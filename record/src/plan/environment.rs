//! The part of a plan that says what a command runs in: its initramfs, the host's folders, and the kernel's modules.

use std::path::Path;

use guestgraph_guest::Kernel;
use guestgraph_rootfs::command::{self, Mount, Mounts, ShareDriver, Spec};
use guestgraph_rootfs::modules::Modules;
use guestgraph_shares::{Export, Owner, Protocol, Writes, why_never_exported};
use guestgraph_vmm::MAX_SHARES;
use guestgraph_wording::reword;
use serde::{Deserialize, Serialize};

use super::drivers::{Driver, Drivers, OVERLAY, VIRTIO_BLOCK, VIRTIO_PCI};
use crate::kernel_file::KernelFile;
use crate::paths::cache_directory;
use crate::services::Services;
use crate::services::questions::Answerer;
use crate::{Error, Options, emulated};

/// The device for one of the host's folders.
#[derive(Serialize, Deserialize)]
pub struct ShareDevice {
    pub tag: String,
    pub protocol: Protocol,
    pub is_writable: bool,
}

#[derive(Default)]
pub struct Environment {
    /// The command's initramfs, which is empty if there is no command.
    pub archive: Vec<u8>,
    pub notices: Vec<String>,
    mounts: Mounts,
    share_driver: ShareDriver,
    has_overlay: bool,
    /// The user that the command runs as.
    user: Owner,
    answerer: Option<Answerer>,
}

impl Environment {
    /// `kernel` is what has been read of `file`, if anything has.
    pub fn new(options: &Options, file: &KernelFile, kernel: Option<&Kernel>, cmdline: &str) -> Result<Self, Error> {
        let Some(release) = file.image.release().filter(|_| !options.command.is_empty()) else {
            return Ok(Self::default());
        };
        let directory = std::env::current_dir().map_err(|cause| Error::Read { path: ".".into(), cause })?;
        let modules = find_modules(options, file, &release)?;
        let mounts = place_mounts(options, &modules, &release, &directory)?;

        let needs_symbols = kernel.is_none() && (options.has_devices() || options.terminal);
        let read_now = needs_symbols.then(|| file.symbols(options).ok()).flatten();
        let drivers = Drivers { kernel: kernel.or(read_now.as_ref()), modules: &modules };
        let mut notices = Vec::new();
        let mut wanted = disk_drivers(options, drivers, &mut notices);
        let mut share_driver = ShareDriver::default();
        if !mounts.all().is_empty() {
            let (chosen, needs) = drivers.for_shares()?;
            share_driver = chosen;
            wanted.extend(needs);
        }
        let has_overlay = mounts.root().is_some() && drivers.has_overlay();
        wanted.extend(has_overlay.then_some(OVERLAY));
        if options.terminal {
            drivers.check_terminals()?;
        }

        let to_load: Vec<_> =
            wanted.iter().filter(|&&driver| drivers.must_load(driver)).map(|driver| driver.module).collect();
        let has_own_modprobe = options.initrd.is_some() && options.root.is_none() && options.modules.is_empty();
        let spec = Spec {
            architecture: file.image.architecture(),
            argv: &options.command,
            directory,
            copies: &options.copies,
            mounts,
            share_driver,
            has_overlay,
            variables: &options.env,
            user: options.user.as_deref(),
            has_terminal: options.terminal,
            has_trace_command: options.trace_command.is_some(),
            resumes_crypto_tests: super::skips_crypto_tests(options),
            release: &release,
            cmdline,
            modules: (!has_own_modprobe).then_some(&modules),
            drivers: modules.in_load_order(&to_load).map_err(|error| unusable_modules(options, &error))?,
        };
        let command::Built { archive, uid, gid } = command::initramfs(&spec)?;
        let mounts = spec.mounts;
        let has_questions = !modules.is_empty() || options.trace_command.is_some();
        let answerer = has_questions.then(|| Answerer::new(modules, cmdline.into(), options.trace_command.clone()));
        Ok(Self { archive, notices, mounts, share_driver, has_overlay, user: Owner { uid, gid }, answerer })
    }

    /// Returns the devices of a guest that has this many bytes of memory, and the services behind them.
    pub fn into_services(self, memory: u64) -> (Vec<ShareDevice>, Services) {
        let protocol = match self.share_driver {
            ShareDriver::VirtioFs | ShareDriver::RelayedFuse => Protocol::Fuse,
            ShareDriver::NineP | ShareDriver::RelayedNineP => Protocol::NineP,
        };
        let plan_share = |(index, mount): (usize, &Mount)| {
            let writes = match mount.read_only {
                // A tmpfs would have the same limit.
                true if mount.is_root() && !self.has_overlay => Writes::ToMemory(memory / 2),
                true => Writes::Refused,
                false => Writes::ToHost,
            };
            let export = Export {
                directory: mount.source.clone().into(),
                writes,
                is_cached: mount.is_root(),
                owner: (!mount.is_root()).then_some(self.user),
                private_files: Vec::new(),
            };
            (ShareDevice { tag: mount.tag(index), protocol, is_writable: !mount.read_only }, (export, protocol))
        };
        let (devices, exports) = self.mounts.all().iter().enumerate().map(plan_share).unzip();
        (devices, Services { exports, answerer: self.answerer })
    }
}

fn unusable_modules(options: &Options, error: &guestgraph_rootfs::modules::Error) -> Error {
    let reason = format!("cannot use the modules of {}: {error}", options.kernel.display());
    Error::lacking(reason, reword("give `Options::modules` the directory that has all of this kernel's modules"))
}

/// Finds the kernel's modules, and those among the files that are copied into the guest.
pub(super) fn modules_at_hand(options: &Options, file: &KernelFile) -> Result<Modules, Error> {
    let installed = file.image.release().map(|release| find_modules(options, file, &release)).transpose()?;
    let mut modules = installed.unwrap_or_default();
    options.copies.iter().for_each(|copy| modules.add_file(&copy.source));
    Ok(modules)
}

fn find_modules(options: &Options, file: &KernelFile, release: &str) -> Result<Modules, Error> {
    let mut modules = Modules::of(&file.image_path, release).unwrap_or_default();
    for directory in &options.modules {
        modules.add_directory(directory, release).map_err(|error| unusable_modules(options, &error))?;
    }
    // The release comes from the image, which may hold anything.
    if let Some(cache) = cache_directory().filter(|_| !release.contains('/')) {
        modules.cache_aliases_in(&cache.join("aliases").join(release));
    }
    Ok(modules)
}

fn place_mounts(options: &Options, modules: &Modules, release: &str, directory: &Path) -> Result<Mounts, Error> {
    let mut mounts = Mounts::new(options.root.as_deref(), &options.shares, directory)?;
    for Mount { source, .. } in mounts.all() {
        if let Some(reason) = why_never_exported(source) {
            let fix = reword("put its files somewhere else, or use `Copied`");
            return Err(Error::Usage(format!("cannot give the guest {}: {reason}; {fix}", source.display())));
        }
    }
    // A root that does not have the modules gets them as a share. One that does gets a link to them.
    let target = Path::new("/lib/modules").join(release);
    if let Some(source) = modules.installed_in()
        && mounts.root().is_some()
        && mounts.path_in_root(source).is_none()
        && !mounts.is_in_share(&target)
        && why_never_exported(source).is_none()
    {
        mounts.add(Mount { source: source.into(), target, read_only: true })?;
    }
    if mounts.all().len() > MAX_SHARES {
        return Err(Error::Usage(format!("the guest can have {MAX_SHARES} of the host's folders at most")));
    }
    if !mounts.all().is_empty() {
        emulated::check_is_served("serve the host's folders")?;
    }
    Ok(mounts)
}

fn disk_drivers(options: &Options, drivers: Drivers<'_>, notices: &mut Vec<String>) -> Vec<Driver> {
    let wanted = [VIRTIO_PCI, VIRTIO_BLOCK];
    if options.disks.is_empty() {
        return Vec::new();
    }
    if drivers.kernel.is_some() && !wanted.iter().all(|&driver| drivers.has(driver)) {
        let notice = reword(
            "the guest will not see its disks unless its command loads a driver; build the kernel with \
                      CONFIG_VIRTIO_PCI=y and CONFIG_VIRTIO_BLK=y, or give its modules with `Options::modules`",
        );
        notices.push(notice.into());
    }
    wanted.into()
}
