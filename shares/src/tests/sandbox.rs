//! What the host's kernel stops by itself. These make the system calls that a server which had been taken over would.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use rustix::fs::{AtFlags, CWD, FileType, Mode, RenameFlags, chmodat, linkat, mknodat, renameat_with, unlinkat};

use super::Site;
use crate::sandbox::enter;

/// Runs `test` on a thread that is confined to `directory`. It is told whether the kernel has Landlock.
fn confined(directory: &Path, is_writable: bool, test: impl FnOnce(bool) + Send) {
    std::thread::scope(|scope| scope.spawn(|| test(enter(directory, is_writable).unwrap())).join().unwrap());
}

#[test]
fn writable_server_cannot_make_set_id_files_or_devices_or_reach_anything_else() {
    let site = Site::new();
    let [inside, file, set_id, new, secret] =
        ["inside", "inside/file", "inside/sub/deep", "inside/new", "outside/secret"].map(|name| site.path(name));
    fs::set_permissions(&set_id, Permissions::from_mode(0o4755)).unwrap();
    confined(&inside, true, |has_landlock| {
        assert!(chmodat(CWD, &file, Mode::from(0o4755), AtFlags::empty()).is_err());
        assert!(File::options().write(true).create_new(true).mode(0o2755).open(&new).is_err());
        assert!(mknodat(CWD, &new, FileType::CharacterDevice, Mode::from(0o666), 0).is_err());
        assert!(renameat_with(CWD, &file, CWD, &new, RenameFlags::WHITEOUT).is_err());
        assert!(Command::new("true").status().is_err() && UnixDatagram::unbound().is_err());
        File::options().write(true).open(&set_id).unwrap().write_all(b"planted").unwrap();

        // Without Landlock, a run says that it has only the server's own checks.
        assert_eq!(fs::read(&secret).is_err(), has_landlock);
        assert_eq!(File::options().write(true).open(&secret).is_err(), has_landlock);
        assert_eq!(linkat(CWD, &secret, CWD, &new, AtFlags::empty()).is_err(), has_landlock);
        assert_eq!(unlinkat(CWD, &secret, AtFlags::empty()).is_err(), has_landlock);
    });
    assert_eq!(set_id.metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn read_only_server_can_read_its_folder_and_change_nothing() {
    let site = Site::new();
    let (file, new) = (site.path("inside/file"), site.path("inside/new"));
    confined(&site.path("inside"), false, |_| {
        assert_eq!(fs::read(&file).unwrap(), b"inside/file");
        assert!(File::options().write(true).open(&file).is_err() && File::create(&new).is_err());
        assert!(chmodat(CWD, &file, Mode::from(0o600), AtFlags::empty()).is_err());
        assert!(unlinkat(CWD, &file, AtFlags::empty()).is_err());
    });
}

#[test]
fn server_of_the_hosts_root_cannot_read_its_own_state_in_proc() {
    confined("/".as_ref(), false, |has_landlock| {
        assert!(File::open("/etc/passwd").is_ok());
        assert_eq!(File::open("/proc/self/status").is_err(), has_landlock);
    });
}
