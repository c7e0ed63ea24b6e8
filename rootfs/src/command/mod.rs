//! Builds the initramfs that runs one of the host's programs in the guest.
//!
//! A *sealed* guest has only that initramfs and its shares, so the program and all that it needs are copied in. A guest
//! with a root of the host's gets little but init, and the steps that mount that root.

mod architecture;
mod copies;
mod mounts;
mod program;
mod request;
mod steps;
mod system;
#[cfg(test)]
mod tests;
mod user;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guestgraph_guest::Architecture;
use guestgraph_wording::reword;

pub use self::copies::Copied;
use self::copies::{Copies, add_copies};
pub use self::mounts::{Mount, Mounts, Share};
use self::program::{Program, Search, add_busybox, add_dependencies_of_copies};
pub use self::request::{Buffer, MAX_BUFFER_BYTES, MAX_SHARE_MESSAGE_BYTES, Mailbox, Question, Request, TraceAnswer};
use self::system::System;
use self::user::User;
pub use crate::arch::REQUEST_PORT;
use crate::arch::programs_of;
use crate::initramfs::{self, Initramfs};
use crate::modules::{Modules, module_name};

/// The directory that holds init and its files. The guest has it under any root.
const OWN_DIRECTORY: &str = "/.guestgraph";
const INIT_PATH: &str = "/.guestgraph/init";
/// The device through which the host rings init's doorbell.
const CONSOLE_PATH: &str = "/.guestgraph/console";
/// The kernel parameter that runs the generated init.
pub const CMDLINE: &str = "rdinit=/.guestgraph/init";
const GUEST_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Init mounts file systems here, which would hide anything that was copied into these directories.
const MOUNT_POINTS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Programs expect to find these on any Linux.
const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost\n";
const SYSTEM_LINKS: [(&str, &str); 3] =
    [("/etc/mtab", "/proc/self/mounts"), ("/var/run", "/run"), ("/var/lock", "/run/lock")];
/// A kernel with no devtmpfs needs these. Each has its major and minor number.
const DEVICES: [(&str, u32, u32); 7] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/urandom", 1, 9),
    ("/dev/ttyS0", 4, 64),
    ("/dev/tty", 5, 0),
    ("/dev/console", 5, 1),
    ("/dev/ptmx", 5, 2),
];

/// Why a command cannot be run in the guest.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such program.
    #[error("{}: command not found {}; check its name, or give its path", name.display(), describe_search(root.as_deref()))]
    NotFound {
        /// The program's name.
        name: OsString,
        /// The host's directory that is the guest's root, if there is one.
        root: Option<PathBuf>,
    },
    /// The file exists, but cannot be executed.
    #[error("{} is not an executable file; if it is a program, `chmod +x` it", .0.display())]
    NotExecutable(PathBuf),
    /// A folder cannot be the guest's root or a share.
    #[error("cannot give the guest the folder {}: {cause}", path.display())]
    Folder {
        /// The folder's path on the host.
        path: PathBuf,
        /// The reason.
        cause: io::Error,
    },
    /// The user or the group is unknown.
    #[error("'{name}' names no user and group in {}; give a name from there, or a number", passwd.display())]
    NoSuchUser {
        /// What was asked for.
        name: String,
        /// The host's file that was searched.
        passwd: PathBuf,
    },
    /// The program, or its interpreter, is for another CPU than the guest's.
    #[error(
        "{} is a program for {found}, and the kernel is for {guest}; give a static program for {guest}, or {}",
        path.display(),
        reword("a directory with such programs as `Options::root`")
    )]
    WrongArchitecture {
        /// Its path in the guest.
        path: PathBuf,
        /// What it is for.
        found: String,
        /// The name of the guest's architecture.
        guest: &'static str,
    },
    /// The program is not one of the host's, so its libraries cannot be found there.
    #[error(
        "{} needs {}, which the guest does not have; link it with -static, or {}",
        path.display(),
        loader.display(),
        reword("give a directory with its libraries as `Options::root`")
    )]
    NotStatic {
        /// Its path in the guest.
        path: PathBuf,
        /// Its dynamic loader.
        loader: PathBuf,
    },
    /// A file could not be added to the initramfs.
    #[error(transparent)]
    Initramfs(#[from] initramfs::Error),
}

fn describe_search(root: Option<&Path>) -> String {
    match root {
        Some(root) => format!("under {}, in the shares or among the copied files", root.display()),
        None => "on this host or among the copied files".into(),
    }
}

/// The guest's driver for the host's folders.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShareDriver {
    /// virtio-fs.
    #[default]
    VirtioFs,
    /// 9p over virtio.
    NineP,
    /// FUSE, on a machine that has no device for folders. A process of init's carries each request to the host.
    RelayedFuse,
    /// 9p over pipes, in the same way.
    RelayedNineP,
}

/// A command, and the system that it is to run in.
#[derive(Default)]
pub struct Spec<'a> {
    /// The guest's architecture.
    pub architecture: Architecture,
    /// The program's name, and its arguments.
    pub argv: &'a [OsString],
    /// The host's working directory. Relative paths are taken from there.
    pub directory: PathBuf,
    /// The files to copy.
    pub copies: &'a [Copied],
    /// The host's folders that the guest mounts.
    pub mounts: Mounts,
    /// What it mounts them with.
    pub share_driver: ShareDriver,
    /// Whether the guest puts an overlay on a root of the host's. If not, it mounts that root as writable.
    pub has_overlay: bool,
    /// Environment variables, which replace those that the command would have.
    pub variables: &'a [(OsString, OsString)],
    /// The user to run the command as, if that is not root.
    pub user: Option<&'a str>,
    /// Whether the command has a terminal.
    pub has_terminal: bool,
    /// Whether the guest has the `trace` command.
    pub has_trace_command: bool,
    /// Whether the kernel boots without testing its cryptographic algorithms, and is to test those that come later.
    pub resumes_crypto_tests: bool,
    /// What `uname -r` says in the guest.
    pub release: &'a str,
    /// The kernel's command line.
    pub cmdline: &'a str,
    /// The modules that the host has for the guest's modprobe.
    pub modules: Option<&'a Modules>,
    /// The name and contents of each module that init has to load, in order.
    pub drivers: Vec<(String, Vec<u8>)>,
}

/// An initramfs that runs a command.
pub struct Built {
    /// The cpio archive.
    pub archive: Vec<u8>,
    /// The user that the command runs as.
    pub uid: u32,
    /// That user's group.
    pub gid: u32,
}

/// Builds the initramfs for `spec`, whose `argv` must not be empty.
pub fn initramfs(spec: &Spec<'_>) -> Result<Built, Error> {
    let (tree, User { uid, gid, .. }) = build_tree(spec)?;
    Ok(Built { archive: tree.into_archive(), uid, gid })
}

fn build_tree(spec: &Spec<'_>) -> Result<(Initramfs, User), Error> {
    let is_sealed = spec.mounts.root().is_none();
    let user = find_user(spec)?;
    let mut tree = skeleton(spec)?;
    // The user's files come before the host's, because the first file at a path is the one that stays.
    let Copies { files, bound } = add_copies(&mut tree, spec)?;
    let directory = working_directory(spec, &bound);
    let has_own_modprobe =
        files.iter().any(|file| file.guest.starts_with("/lib/modules") || file.guest.ends_with("bin/modprobe"));
    let modules = spec.modules.filter(|modules| !modules.is_empty() && !has_own_modprobe);

    // A command that brings its disks' drivers means to load them, and would fail if they were loaded already.
    let is_driver = |name: String| spec.drivers.iter().any(|(driver, _)| *driver == name);
    let has_own_drivers =
        spec.mounts.all().is_empty() && files.iter().filter_map(|file| module_name(&file.guest)).any(is_driver);
    let drivers = if has_own_drivers { &[][..] } else { &spec.drivers };

    let mut variables = default_variables(spec, &user);
    variables.extend(spec.variables.iter().cloned());
    let name = &spec.argv[0];
    let search = Search {
        name,
        directory: &directory,
        path: &variables[OsStr::new("PATH")],
        mounts: &spec.mounts,
        copied_files: &files,
    };
    let is_ours =
        (modules.is_some() && is_command(name, "modprobe")) || (spec.has_trace_command && is_command(name, "trace"));
    let mut program = if is_ours {
        Some(Program { path: INIT_PATH.into(), needs_shell: false })
    } else {
        search.in_mounts(&mut tree)?
    };
    if is_sealed {
        program = furnish_sealed_guest(&mut tree, spec, &search, program, &user)?;
    }
    let program =
        program.ok_or_else(|| Error::NotFound { name: name.clone(), root: spec.mounts.root().map(Into::into) })?;
    architecture::check(spec, &tree, &search, if program.needs_shell { "/bin/sh".as_ref() } else { &program.path })?;
    tracing::debug!(program = %program.path.display(), copied_files = files.len(), "found the guest's command");
    if let Some(library_path) = tree.library_path() {
        let value = variables.entry("LD_LIBRARY_PATH".into()).or_default();
        *value = if value.is_empty() { library_path } else { [value.as_os_str(), &library_path].join(":".as_ref()) };
    }

    let steps =
        System { spec, user: &user, directory: &directory, bound_copies: &bound, drivers, modules }.steps(&mut tree)?;
    // The enums in init.c give the order of these strings.
    let command = [vec![directory.into()], program.command_line(spec.argv)].concat();
    let ids = [user.uid, user.gid].into_iter().chain(user.groups.iter().copied()).map(|id| id.to_string().into());
    let settings: Vec<OsString> =
        [if spec.has_terminal { "terminal" } else { "" }.into()].into_iter().chain(ids).collect();
    let environment: Vec<_> = variables.into_iter().map(|(name, value)| [name, value].join("=".as_ref())).collect();
    for (name, strings) in
        [("command", &command[..]), ("environment", &environment), ("settings", &settings), ("steps", steps.strings())]
    {
        tree.add_file(&Path::new(OWN_DIRECTORY).join(name), 0o644, nul_terminated(strings))?;
    }
    Ok((tree, user))
}

/// Whether `name` is `command`, or that in one of the system's directories.
fn is_command(name: &OsStr, command: &str) -> bool {
    name == command || GUEST_PATH.iter().any(|directory| Path::new(directory).join(command) == name)
}

/// Makes a tree with init, the standard directories, and the command's working directory.
fn skeleton(spec: &Spec<'_>) -> Result<Initramfs, initramfs::Error> {
    let mut tree = Initramfs::default();
    for path in ["/tmp", "/var/tmp", "/run/lock"] {
        tree.add_directory(path.as_ref(), 0o1777)?;
    }
    for path in MOUNT_POINTS.iter().chain(&GUEST_PATH).chain(&["/root", "/home", "/mnt", "/var/log"]) {
        tree.add_directory(path.as_ref(), 0o755)?;
    }
    tree.add_directory(&spec.directory, 0o755)?;
    tree.add_file(INIT_PATH.as_ref(), 0o755, programs_of(spec.architecture).init.into())?;
    let (major, minor) = spec.architecture.get().conventions().console;
    tree.add_device(CONSOLE_PATH.as_ref(), major, minor)?;
    for (path, major, minor) in DEVICES {
        tree.add_device(path.as_ref(), major, minor)?;
    }
    Ok(tree)
}

/// Adds the program unless it has been `found` elsewhere, and the files that any program expects.
fn furnish_sealed_guest(
    tree: &mut Initramfs,
    spec: &Spec<'_>,
    search: &Search<'_>,
    found: Option<Program>,
    user: &User,
) -> Result<Option<Program>, Error> {
    let copied = if found.is_none() { search.copy_from_host(tree)? } else { None };
    add_dependencies_of_copies(tree, search.copied_files)?;
    if spec.architecture == Architecture::X86_64 {
        add_busybox(tree)?;
    }
    let (passwd, group) = user.account_files();
    for (path, text) in [("/etc/passwd", passwd), ("/etc/group", group), ("/etc/hosts", HOSTS.into())] {
        tree.add_file(path.as_ref(), 0o644, text.into())?;
    }
    for (path, target) in SYSTEM_LINKS {
        tree.add_link(path.as_ref(), target.as_ref())?;
    }
    let program = found.or_else(|| Some(Program::in_initramfs(tree, copied.or_else(|| search.in_initramfs(tree))?)));
    if program.as_ref().is_some_and(|program| program.needs_shell) {
        tree.add_program("/bin/sh".as_ref())?;
    }
    Ok(program)
}

/// A sealed guest has its own few accounts, and is given the host's account of any other user.
fn find_user(spec: &Spec<'_>) -> Result<User, Error> {
    let Some(name) = spec.user else { return Ok(User::root()) };
    let read = |path: &str, sealed: &str| {
        let mut bytes = Vec::new();
        let opened =
            if spec.mounts.root().is_some() { spec.mounts.open(path.as_ref()) } else { std::fs::File::open(path) };
        // Without the file, a number still names a user.
        _ = opened.and_then(|mut file| io::Read::read_to_end(&mut file, &mut bytes));
        format!("{}\n{sealed}", String::from_utf8_lossy(&bytes))
    };
    User::find(name, &read("/etc/passwd", user::PASSWD), &read("/etc/group", user::GROUP)).ok_or_else(|| {
        Error::NoSuchUser { name: name.into(), passwd: spec.mounts.root().unwrap_or("/".as_ref()).join("etc/passwd") }
    })
}

/// The command starts where the host's directory is in the guest, and at the top if the guest does not have it.
fn working_directory(spec: &Spec<'_>, bound_copies: &[(PathBuf, PathBuf)]) -> PathBuf {
    let directory = &spec.directory;
    let is_copied =
        bound_copies.iter().any(|(_, target)| target.starts_with(directory) || directory.starts_with(target));
    if spec.mounts.root().is_none() || spec.mounts.is_in_share(directory) {
        return directory.clone();
    }
    spec.mounts.path_in_root(directory).or_else(|| is_copied.then(|| directory.clone())).unwrap_or_else(|| "/".into())
}

/// Under the host's own root, the command finds the programs and the dot files that it would find on the host.
fn default_variables(spec: &Spec<'_>, user: &User) -> BTreeMap<OsString, OsString> {
    let is_host_user = spec.user.is_none() || user.uid == rustix::process::getuid().as_raw();
    let of_host = |name| std::env::var_os(name).filter(|_| spec.mounts.root() == Some("/".as_ref()) && is_host_user);
    let mut path: Vec<PathBuf> = of_host("PATH").iter().flat_map(std::env::split_paths).collect();
    for directory in GUEST_PATH.map(PathBuf::from) {
        if !path.contains(&directory) {
            path.push(directory);
        }
    }
    let home = of_host("HOME").unwrap_or_else(|| user.home.clone().into());
    let path = std::env::join_paths(path).expect("a directory that was split from PATH has no separator");
    let mut variables = BTreeMap::from([("PATH".into(), path), ("HOME".into(), home)]);
    if spec.user.is_some() || spec.mounts.root().is_some() {
        variables.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.name.clone().into())));
    }
    variables
}

/// Joins `strings` as init reads them, with a NUL after each.
fn nul_terminated(strings: &[OsString]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for string in strings {
        bytes.extend_from_slice(string.as_bytes());
        bytes.push(0);
    }
    bytes
}
