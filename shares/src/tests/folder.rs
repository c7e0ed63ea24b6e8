//! What a guest can see of a host's folder, and do to it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::*;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Site, c, errno, find, names, new_file, read};
use crate::folder::Folder;
use crate::hidden::SYSTEM_DIRECTORIES;
use crate::tree::{Changes, NewFile, ROOT, Time, Tree};
use crate::{Export, Owner, Writes, why_never_exported};

const READ_WRITE: u32 = O_RDWR.cast_unsigned();

fn writable(site: &Site) -> Folder {
    Folder::open(&site.export(Writes::ToHost)).unwrap()
}

fn chmod(permissions: u32) -> Changes {
    Changes { permissions: Some(permissions), ..Changes::default() }
}

#[test]
fn no_name_leads_up_or_takes_two_steps() {
    let site = Site::new();
    let folder = &mut writable(&site);
    let (file, sub) = (find(folder, "file").unwrap(), find(folder, "sub").unwrap());
    let absolute = site.path("outside/secret");
    for name in ["..", ".", "", "../outside/secret", "../../outside/new", absolute.to_str().unwrap()].map(c) {
        for parent in [ROOT, sub] {
            let results = [
                errno(folder.lookup(parent, &name)),
                errno(folder.create(parent, &name, new_file(0o644), READ_WRITE)),
                errno(folder.make(parent, &name, new_file(S_IFDIR))),
                errno(folder.link(file, parent, &name)),
                errno(folder.remove(parent, &name, false)),
                errno(folder.rename((ROOT, c"file"), (parent, &name), 0)),
                errno(folder.rename((parent, &name), (ROOT, c"taken"), 0)),
            ];
            assert_eq!(results, [EINVAL; 7], "{name:?}");
        }
    }
}

#[test]
fn link_is_never_followed() {
    let site = Site::new();
    let folder = &mut writable(&site);
    let secret = site.path("outside/secret");
    let before = secret.metadata().unwrap();
    let mut link = |name, target| folder.make(ROOT, name, NewFile { target, ..new_file(S_IFLNK) }).unwrap().node;
    let (to_directory, to_file) = (link(c"directory", c"../outside"), link(c"secret", c"../outside/secret"));
    link(c"dangling", c"../outside/new");

    assert_eq!(folder.read_link(to_file).unwrap(), b"../outside/secret");
    assert_eq!(errno(folder.lookup(to_directory, c"secret")), ENOTDIR);
    assert_eq!(errno(folder.list(to_directory)), ENOTDIR);
    assert_eq!(errno(folder.create(to_directory, c"new", new_file(0o644), READ_WRITE)), ENOTDIR);
    assert_eq!(errno(folder.create(ROOT, c"dangling", new_file(0o644), READ_WRITE)), EEXIST);
    assert_eq!(errno(folder.open(to_file, 0)), EINVAL);
    assert_eq!(errno(folder.change(to_file, None, chmod(0o777))), EOPNOTSUPP);
    assert_ne!(errno(folder.change(to_file, None, Changes { size: Some(0), ..Changes::default() })), 0);
    let long_ago = Some(Time::At { seconds: 5, nanoseconds: 0 });
    assert_eq!(folder.change(to_file, None, Changes { modified: long_ago, ..Changes::default() }).unwrap().st_mtime, 5);
    assert_eq!(folder.link(to_file, ROOT, c"hard").unwrap().stat.st_mode & S_IFMT, S_IFLNK);

    let after = secret.metadata().unwrap();
    assert_eq!(
        (after.mode(), after.mtime(), after.nlink(), after.len()),
        (before.mode(), before.mtime(), 1, before.len())
    );
    assert!(!site.path("outside/new").exists());
}

#[test]
fn directory_that_keeps_turning_into_a_link_gives_nothing_from_outside() {
    let site = Site::new();
    symlink(site.path("outside"), site.path("inside/other")).unwrap();
    let folder = &mut writable(&site);
    let is_over = AtomicBool::new(false);
    let swap = || renameat_with(CWD, site.path("inside/sub"), CWD, site.path("inside/other"), RenameFlags::EXCHANGE);
    let mut leaks = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                swap().unwrap();
            }
        });
        for _ in 0..2000 {
            let Ok(sub) = find(folder, "sub") else { continue };
            let is_listed = folder.list(sub).is_ok_and(|entries| entries.iter().any(|entry| *entry.name == *c"secret"));
            leaks += usize::from(is_listed || folder.lookup(sub, c"secret").is_ok());
            if let Ok(deep) = folder.lookup(sub, c"deep") {
                _ = folder.link(deep.node, sub, c"planted");
                _ = folder.remove(sub, c"planted", false);
            }
            leaks += usize::from(site.path("outside/planted").exists());
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!((leaks, site.path("outside").read_dir().unwrap().count()), (0, 1));
}

#[test]
fn read_only_folder_refuses_every_change() {
    let site = Site::new();
    let folder = &mut Folder::open(&site.export(Writes::Refused)).unwrap();
    let file = find(folder, "file").unwrap();
    let results = [
        errno(folder.open(file, READ_WRITE)),
        errno(folder.open(file, O_TRUNC.cast_unsigned())),
        errno(folder.create(ROOT, c"new", new_file(0o644), 0)),
        errno(folder.make(ROOT, c"new", new_file(S_IFDIR))),
        errno(folder.link(file, ROOT, c"new")),
        errno(folder.remove(ROOT, c"file", false)),
        errno(folder.rename((ROOT, c"file"), (ROOT, c"new"), 0)),
        errno(folder.change(file, None, chmod(0o600))),
    ];
    assert_eq!(results, [EROFS; 8]);
    let handle = folder.open(file, 0).unwrap();
    assert_eq!(
        [errno(folder.write(file, handle, 0, b"x")), errno(folder.allocate(file, handle, 0, 0, 99))],
        [EBADF; 2]
    );
    assert_eq!(read(folder, file).unwrap(), b"inside/file");
}

#[test]
fn no_set_id_file_device_or_socket_can_be_left_behind() {
    let site = Site::new();
    fs::set_permissions(site.path("inside/sub/deep"), Permissions::from_mode(0o4755)).unwrap();
    let folder = &mut writable(&site);
    let created = folder.create(ROOT, c"created", new_file(0o6755), READ_WRITE).unwrap().0;
    let made = folder.make(ROOT, c"made", new_file(S_IFREG | 0o6755)).unwrap();
    assert_eq!([created.stat.st_mode, made.stat.st_mode], [S_IFREG | 0o755; 2]);
    for permissions in [0o4755, 0o2755] {
        assert_eq!(errno(folder.change(made.node, None, chmod(permissions))), EPERM);
    }
    for kind in [S_IFCHR, S_IFBLK, S_IFSOCK] {
        assert_eq!(errno(folder.make(ROOT, c"node", new_file(kind | 0o666))), EPERM);
    }
    assert_eq!(errno(folder.rename((ROOT, c"file"), (ROOT, c"moved"), RENAME_WHITEOUT)), EINVAL);
    let (sub, set_id) = (find(folder, "sub").unwrap(), find(folder, "sub/deep").unwrap());
    assert_eq!(errno(folder.link(set_id, ROOT, c"kept")), EPERM);
    assert_eq!(folder.change(sub, None, chmod(0o2775)).unwrap().st_mode, S_IFDIR | 0o2775);
}

#[test]
fn socket_is_not_there_and_a_pipe_is_never_opened() {
    let site = Site::new();
    let _listener = UnixListener::bind(site.path("inside/socket")).unwrap();
    let folder = &mut writable(&site);
    let pipe = folder.make(ROOT, c"pipe", new_file(S_IFIFO | 0o644)).unwrap().node;
    assert_eq!(errno(folder.open(pipe, 0)), EINVAL);
    assert_eq!(names(folder, ROOT), ["file", "pipe", "sub"]);
    assert_eq!(errno(folder.lookup(ROOT, c"socket")), ENOENT);
    assert_eq!(errno(folder.remove(ROOT, c"socket", false)), EPERM);
    assert_eq!(errno(folder.rename((ROOT, c"file"), (ROOT, c"socket"), 0)), EPERM);
}

#[test]
fn system_directories_are_empty_under_the_hosts_root_and_cannot_be_exported() {
    let site = Site::new();
    let folder = &mut Folder::open(&Export { directory: "/".into(), ..site.export(Writes::Refused) }).unwrap();
    for path in SYSTEM_DIRECTORIES {
        let node = find(folder, &path[1..]).unwrap();
        assert!(names(folder, node).is_empty(), "{path}");
        for entry in fs::read_dir(path).unwrap().take(5) {
            assert_eq!(errno(folder.lookup(node, &c(entry.unwrap().file_name().to_str().unwrap()))), ENOENT, "{path}");
        }
        assert_eq!(why_never_exported(path.as_ref()), Some(format!("the host's {path} is never exported")));
    }
    assert!(why_never_exported("/proc/self/fd".as_ref()).is_some() && why_never_exported("/".as_ref()).is_none());
}

#[test]
fn private_file_can_be_neither_seen_nor_replaced_nor_moved_away() {
    let site = Site::new();
    let private_files = vec![site.path("inside/sub/deep").into()];
    let folder = &mut Folder::open(&Export { private_files, ..site.export(Writes::ToHost) }).unwrap();
    let sub = find(folder, "sub").unwrap();
    assert!(names(folder, sub).is_empty());
    assert_eq!(errno(folder.lookup(sub, c"deep")), ENOENT);
    for name in [c"deep", c"deep.old", c"deep.123.new"] {
        assert_eq!(errno(folder.remove(sub, name, false)), EPERM);
        assert_eq!(errno(folder.rename((ROOT, c"file"), (sub, name), 0)), EPERM);
        assert_eq!(errno(folder.make(sub, name, NewFile { target: c"elsewhere", ..new_file(S_IFLNK) })), EPERM);
    }
    assert_eq!(errno(folder.rename((ROOT, c"sub"), (ROOT, c"away"), 0)), EBUSY);
    assert_eq!(errno(folder.make(sub, c"deep.c", new_file(S_IFREG))), 0);
}

#[test]
fn files_stay_the_host_users_and_are_shown_as_the_guest_users() {
    let site = Site::new();
    let owner = Owner { uid: 4321, gid: 8765 };
    let folder = &mut Folder::open(&Export { owner: Some(owner), ..site.export(Writes::ToHost) }).unwrap();
    let made = folder.make(ROOT, c"new", NewFile::new(S_IFREG | 0o644, Owner { uid: 7, gid: 7 })).unwrap();
    let stat = folder.change(made.node, None, Changes { uid: Some(9), gid: Some(9), ..Changes::default() }).unwrap();
    assert_eq!(Owner { uid: stat.st_uid, gid: stat.st_gid }, owner);
    assert_eq!(site.path("inside/new").metadata().unwrap().uid(), rustix::process::geteuid().as_raw());
}
