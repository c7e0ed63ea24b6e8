//! Finds the kernel that the emulated host itself runs.

use std::path::{Path, PathBuf};

use guestgraph_rootfs::modules::Modules;
use guestgraph_wording::reword;
use uapi_version::strverscmp;

use crate::Error;
use crate::kernel_file::KernelFile;
use crate::paths::{cache_directory, path_variable};

/// The drivers of the serial port to the outside, and KVM for QEMU's emulated CPU. Only an x86 kernel has the last, so
/// the other architectures' kernels in the cache are never chosen.
const MODULES: [&str; 3] = ["virtio_pci", "virtio_console", "kvm_amd"];
const DISK_MODULE: &str = "virtio_blk";

/// A kernel that QEMU can boot, with the modules that the emulated host needs.
pub struct HostKernel {
    /// The file that it was read from.
    pub path: PathBuf,
    /// The image that QEMU boots.
    pub image: Vec<u8>,
    /// The name and contents of each module, in load order. Built-in drivers are not listed.
    pub modules: Vec<(String, Vec<u8>)>,
}

impl HostKernel {
    /// Opens `given` if there is one. Otherwise this takes the first kernel that can serve, from the user's cache, then
    /// `guest`, then the kernels that are installed on this machine.
    pub fn find(given: Option<&Path>, guest: Option<&Path>, has_disks: bool) -> Result<Self, Error> {
        let candidates = match given {
            Some(given) => vec![given.into()],
            None => SearchPath::of_this_machine().candidates(guest),
        };
        let extra_modules: &[&str] = if has_disks { &[DISK_MODULE] } else { &[] };
        Self::first_usable(candidates, extra_modules)
    }

    /// Opens the first of `candidates` that has `extra_modules` as well as those that every emulated host needs.
    pub fn first_usable(candidates: Vec<PathBuf>, extra_modules: &[&str]) -> Result<Self, Error> {
        let mut rejections = Vec::new();
        for path in candidates {
            match Self::open(path, extra_modules) {
                Ok(kernel) => {
                    tracing::debug!(path = %kernel.path.display(), "chose the emulated host's kernel");
                    return Ok(kernel);
                }
                Err(reason) => {
                    tracing::debug!(reason, "rejected a kernel for the emulated host");
                    rejections.push(reason);
                }
            }
        }
        let reason = if rejections.is_empty() { "none is cached or installed".into() } else { rejections.join("; ") };
        let fix = format!(
            "install one (`sudo apt-get install linux-image-cloud-amd64`), run scripts/setup, or give {} a \
             distribution's kernel that has its modules installed",
            reword("`Options::host_kernel`")
        );
        Err(Error::lacking(format!("there is no kernel for the emulated host ({reason})"), fix))
    }

    /// The error says why the kernel cannot serve.
    fn open(path: PathBuf, extra_modules: &[&str]) -> Result<Self, String> {
        let KernelFile { image, image_path, .. } = KernelFile::open(&path).map_err(|error| error.to_string())?;
        let name = path.display();
        let release = image.release().ok_or_else(|| format!("{name}: it is not Linux"))?;
        let modules = Modules::of(&image_path, &release)
            .and_then(|modules| modules.in_load_order(&[&MODULES, extra_modules].concat()))
            .map_err(|error| format!("{name}: {error}"))?;
        let image = image
            .into_qemu_bootable()
            .ok_or_else(|| format!("{name}: QEMU cannot boot a vmlinux without CONFIG_PVH"))?;
        Ok(Self { path, image, modules })
    }
}

/// The directory that `scripts/setup` unpacks kernels in, each in a directory named for its version.
pub fn kernel_cache() -> Option<PathBuf> {
    Some(cache_directory()?.join("kernels"))
}

/// The places that may hold a kernel.
struct SearchPath {
    cache: Option<PathBuf>,
    /// The directory that holds this machine's `boot` and `lib/modules`.
    root: PathBuf,
    /// What `uname -r` prints.
    running_release: String,
}

impl SearchPath {
    fn of_this_machine() -> Self {
        Self {
            cache: kernel_cache(),
            root: path_variable("GUESTGRAPH_HOST_ROOT").unwrap_or_else(|| "/".into()),
            running_release: rustix::system::uname().release().to_string_lossy().into(),
        }
    }

    /// Lists the kernels to try, best first.
    fn candidates(&self, guest: Option<&Path>) -> Vec<PathBuf> {
        let mut candidates = self.cached();
        candidates.extend(guest.map(PathBuf::from));
        candidates.extend(self.installed());
        candidates
    }

    fn cached(&self) -> Vec<PathBuf> {
        let Some(cache) = &self.cache else { return Vec::new() };
        let kernels = names_by_version(cache).into_iter().map(|version| cache.join(version).join("vmlinuz"));
        kernels.filter(|kernel| kernel.is_file()).collect()
    }

    /// The running kernel comes first. The others are for a container, where the running one is not installed.
    fn installed(&self) -> Vec<PathBuf> {
        let release = &self.running_release;
        // Debian and Ubuntu use the first place, and Fedora and Arch the second.
        let places = [format!("boot/vmlinuz-{release}"), format!("usr/lib/modules/{release}/vmlinuz")];
        let running = places.iter().map(|place| self.root.join(place)).find(|kernel| kernel.is_file());

        let boot = self.root.join("boot");
        let others = names_by_version(&boot)
            .into_iter()
            .filter(|name| name.strip_prefix("vmlinuz-").is_some_and(|other| other != release))
            .map(|name| boot.join(name));
        running.into_iter().chain(others).collect()
    }
}

/// Lists a directory, oldest version first, because older kernels boot faster. An unreadable one counts as empty.
fn names_by_version(directory: &Path) -> Vec<String> {
    let Ok(entries) = directory.read_dir() else { return Vec::new() };
    let mut names: Vec<String> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort_by(|left, right| strverscmp(left, right));
    names
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Makes these files, and lists the candidates among them on a machine that runs Linux 6.8.0-2.
    fn candidates_among(files: &[&str], guest: Option<&str>) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        for file in files {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "").unwrap();
        }
        let search_path =
            SearchPath { cache: Some(root.join("cache")), root: root.into(), running_release: "6.8.0-2".into() };
        let candidates = search_path.candidates(guest.map(|guest| root.join(guest)).as_deref());
        candidates.iter().map(|path| path.strip_prefix(root).unwrap().display().to_string()).collect()
    }

    #[test]
    fn cached_kernels_are_ordered_by_version() {
        let kernels = ["5.10", "6.1", "6.1-rt", "6.6", "6.12", "10.0"].map(|name| format!("cache/{name}/vmlinuz"));
        let mut files: Vec<&str> = kernels.iter().rev().map(String::as_str).collect();
        files.push("cache/6.2/no-kernel");
        assert_eq!(candidates_among(&files, None), kernels);
    }

    #[test]
    fn running_kernel_comes_after_the_cache_and_the_guest_and_before_other_installed_kernels() {
        let kernels =
            ["cache/6.12/vmlinuz", "guest", "boot/vmlinuz-6.8.0-2", "boot/vmlinuz-6.6.0-9", "boot/vmlinuz-6.12.0-1"];
        let files = [&kernels[..], &["boot/initrd.img-6.8.0-2", "boot/vmlinuz.old"]].concat();
        assert_eq!(candidates_among(&files, Some("guest")), kernels);
    }

    #[test]
    fn running_kernel_is_found_beside_its_modules() {
        let kernels = ["usr/lib/modules/6.8.0-2/vmlinuz"];
        assert_eq!(candidates_among(&kernels, None), kernels);
    }

    #[test]
    fn lack_of_a_kernel_is_one_line_that_says_what_to_install() {
        for (candidates, reason) in [
            (vec![], "none is cached or installed"),
            (vec!["/absent/vmlinuz".into(), "builtin".into()], "builtin: it is not Linux"),
        ] {
            let message = HostKernel::first_usable(candidates, &[]).err().unwrap().to_string();
            assert!(message.contains(reason) && message.contains("apt-get install linux-image-"), "{message}");
            assert_eq!(message.lines().count(), 1, "{message}");
        }
    }
}
