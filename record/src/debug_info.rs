//! Finds the DWARF of a kernel and of its modules among the host's files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guestgraph_guest::btf::Btf;
use guestgraph_guest::{Arch, Kernel, ModuleFile, ObjectCode, linux};
use guestgraph_lines::{Dwarf, Object};
use guestgraph_rootfs::modules::Modules;
use guestgraph_wording::reword;
use object::{Object as _, ObjectSection, ReadCache, ReadRef};

use crate::Error;
use crate::kernel_file::KernelFile;
use crate::paths::{cache_directory, path_variable};

const DEBUG_DIRECTORY: &str = "usr/lib/debug";
/// A vmlinux is this many directories above the bzImage that was made from it, at most.
const MAX_TREE_DEPTH: usize = 4;

/// What tells one build of a kernel or of a module from another.
#[derive(PartialEq)]
enum Identity {
    BuildId(String),
    /// The address and the size of its text, if it has no build id.
    Text(u64, u64),
}

impl Identity {
    fn of<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> Self {
        match file.build_id() {
            Ok(Some(id)) if !id.is_empty() => Self::BuildId(id.iter().map(|byte| format!("{byte:02x}")).collect()),
            _ => file.section_by_name(".text").map_or(Self::Text(0, 0), |text| Self::Text(text.address(), text.size())),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::BuildId(id) => format!("build id {id}"),
            Self::Text(address, size) => format!("no build id, and {size} bytes of text at {address:#x}"),
        }
    }

    /// The places where debuggers and debuginfod keep the file with this identity.
    fn paths(&self, directories: &[PathBuf]) -> Vec<PathBuf> {
        let Self::BuildId(id) = self else { return Vec::new() };
        let (first, rest) = id.split_at(2);
        let fetched = cache_directory().map(|ours| ours.with_file_name("debuginfod_client").join(id).join("debuginfo"));
        directories
            .iter()
            .map(|directory| directory.join(format!(".build-id/{first}/{rest}.debug")))
            .chain(fetched)
            .collect()
    }
}

fn has_dwarf<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> bool {
    file.section_by_name(".debug_line").is_some_and(|section| section.size() > 0)
}

/// The places that may hold debug files.
pub struct DebugFiles {
    /// Each is laid out as /usr/lib/debug is.
    directories: Vec<PathBuf>,
    /// What the user has named.
    given: Option<PathBuf>,
    release: String,
}

impl DebugFiles {
    pub fn new(file: &KernelFile, given: Option<&Path>) -> Self {
        // A package may have been unpacked anywhere, and its debug package with it.
        let near = given.into_iter().chain([file.image_path.as_path()]).filter_map(|path| path.canonicalize().ok());
        let mut directories = Vec::new();
        for path in near {
            let above = path.ancestors().flat_map(|directory| [directory.into(), directory.join(DEBUG_DIRECTORY)]);
            directories.extend(above.filter(|directory: &PathBuf| directory.ends_with(DEBUG_DIRECTORY)));
        }
        directories.extend(given.map(PathBuf::from));
        directories.push(path_variable("GUESTGRAPH_HOST_ROOT").unwrap_or("/".into()).join(DEBUG_DIRECTORY));
        directories.retain(|directory| directory.is_dir());
        Self { directories, given: given.map(PathBuf::from), release: file.image.release().unwrap_or_default() }
    }

    fn kernel_candidates(&self, file: &KernelFile, identity: &Identity) -> Vec<PathBuf> {
        let release = &self.release;
        let names = [format!("boot/vmlinux-{release}"), format!("lib/modules/{release}/vmlinux"), "vmlinux".into()];
        let mut paths = identity.paths(&self.directories);
        paths.extend(self.directories.iter().flat_map(|directory| names.iter().map(|name| directory.join(name))));
        if let Ok(image) = file.image_path.canonicalize() {
            paths.push(image.with_file_name(format!("vmlinux-{release}")));
            paths.extend(image.ancestors().skip(1).take(MAX_TREE_DEPTH).map(|directory| directory.join("vmlinux")));
        }
        paths.push(format!("/lib/modules/{release}/build/vmlinux").into());
        paths
    }

    /// Reads the kernel's DWARF, if there is any. It is an error if what the user has named has none for this kernel.
    pub fn kernel(&self, file: &KernelFile, kernel: &Kernel) -> Result<Option<Object>, Error> {
        let dwarf = self.read_kernel(file, &Lines(kernel))?;
        Ok(dwarf.and_then(|dwarf| Some(Object::new(ObjectCode::of_kernel(&file.image, kernel)?, dwarf))))
    }

    /// Reads the types in that DWARF, unless the kernel has BTF.
    pub fn types(&self, file: &KernelFile) -> Result<Option<Btf>, Error> {
        let has_btf = file.image.elf().is_none_or(|image| image.section_by_name(".BTF").is_some());
        if has_btf { Ok(None) } else { self.read_kernel(file, &Types) }
    }

    fn read_kernel<P: Part>(&self, file: &KernelFile, part: &P) -> Result<Option<P::Read>, Error> {
        let Some(image) = file.image.elf() else { return Ok(None) };
        let identity = Identity::of(&image);
        let open = |path: &Path| {
            let cache = ReadCache::new(File::open(path)?);
            let elf = object::File::parse(&cache).map_err(|_| io::Error::other("it is not an ELF file"))?;
            let own = Identity::of(&elf);
            if own != identity {
                let (own, wanted) = (own.describe(), identity.describe());
                return Err(io::Error::other(format!(
                    "it is from another build: it has {own}, and the kernel has {wanted}"
                )));
            }
            read_part(&elf, part).map_err(io::Error::other)
        };
        let refuse = |path: &Path, reason: String| {
            Error::Usage(format!("{} cannot use {}: {reason}", reword("`Options::debug_info`"), path.display()))
        };
        let dwarf = match &self.given {
            Some(path) if !path.is_dir() => Some(open(path).map_err(|cause| refuse(path, cause.to_string()))?),
            _ => read_part(&image, part).ok().or_else(|| {
                // Only a build id makes it safe to use a file that nobody has named.
                let may_search = self.given.is_some() || matches!(identity, Identity::BuildId(_));
                self.kernel_candidates(file, &identity).iter().filter(|path| may_search && path.is_file()).find_map(
                    |path| {
                        open(path)
                            .inspect_err(
                                |error| tracing::debug!(path = %path.display(), %error, "passed over a debug file"),
                            )
                            .ok()
                    },
                )
            }),
        };
        if let (Some(path), None) = (&self.given, &dwarf) {
            return Err(refuse(path, format!("it holds no vmlinux with DWARF and {}", identity.describe())));
        }
        Ok(dwarf)
    }

    /// Reads a module with its DWARF, if there is any. `kernel` is the kernel's.
    pub fn module(&self, modules: &Modules, name: &str, kernel: &Dwarf, arch: &'static dyn Arch) -> Option<Object> {
        let bytes = modules.read(name).ok()?;
        let file = ModuleFile::parse(&bytes)?;
        let identity = Identity::of(file.elf());
        let read = |debug: &ModuleFile<'_>| {
            let section = |name: &str| Some(debug.contents(&debug.elf().section_by_name(name)?)?.into());
            let is_usable = has_dwarf(debug.elf()) && Identity::of(debug.elf()) == identity;
            is_usable.then(|| kernel.of_module(section, arch.data_model().byte_order).ok())?
        };

        let path = modules.path(name)?.to_string_lossy();
        let installed =
            path.split_once(&format!("lib/modules/{}/", self.release)).and_then(|(_, rest)| rest.rsplit_once(".ko"));
        let mut candidates = identity.paths(&self.directories);
        for ((stem, _), suffix) in
            installed.into_iter().flat_map(|installed| [(installed, "ko"), (installed, "ko.debug")])
        {
            let path = format!("lib/modules/{}/{stem}.{suffix}", self.release);
            candidates.extend(self.directories.iter().map(|directory| directory.join(&path)));
        }
        let from_file = |path: &PathBuf| read(&ModuleFile::parse(&std::fs::read(path).ok()?)?.placed_like(&file));
        let dwarf = read(&file).or_else(|| candidates.iter().find_map(from_file))?;
        Some(Object::new(ObjectCode::of_module(&file, arch), dwarf))
    }
}

fn read_part<'a, P: Part>(file: &object::File<'a, impl ReadRef<'a>>, part: &P) -> Result<P::Read, String> {
    if !has_dwarf(file) {
        return Err("it has no DWARF; build the kernel with CONFIG_DEBUG_INFO_DWARF_TOOLCHAIN_DEFAULT=y".into());
    }
    part.read(file).map_err(|reason| format!("its DWARF is damaged: {reason}"))
}

/// What is wanted of a kernel's DWARF, which may be in memory or in a file.
trait Part {
    type Read;

    fn read<'a>(&self, file: &object::File<'a, impl ReadRef<'a>>) -> Result<Self::Read, String>;
}

struct Types;

impl Part for Types {
    type Read = Btf;

    fn read<'a>(&self, file: &object::File<'a, impl ReadRef<'a>>) -> Result<Btf, String> {
        Btf::from_dwarf(file)
    }
}

struct Lines<'k>(&'k Kernel);

impl Part for Lines<'_> {
    type Read = Dwarf;

    fn read<'a>(&self, file: &object::File<'a, impl ReadRef<'a>>) -> Result<Dwarf, String> {
        let Self(kernel) = self;
        let section = |name: &str| Some(Arc::from(file.section_by_name(name)?.uncompressed_data().ok()?));
        let functions = kernel.functions();
        let main = functions.named(linux::FIRST_FUNCTION).or_else(|| Some(kernel.sites().first()?.function));
        let main = main.or_else(|| Some(functions.iter().last()?.0)).map_or(0, |id| functions[id].extent().start);
        Dwarf::of_kernel(section, kernel.arch().data_model().byte_order, main).map_err(|reason| reason.to_string())
    }
}
