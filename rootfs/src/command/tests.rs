//! Tests what goes into a command's initramfs, without booting it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::{Copied, Error, Initramfs, Mounts, Share, Spec, initramfs};

fn build_tree(argv: &[OsString], copies: &[Copied], directory: &Path) -> Result<Initramfs, Error> {
    Ok(super::build_tree(&Spec { argv, copies, directory: directory.into(), ..Spec::default() })?.0)
}

/// Builds the tree that runs `program` from `directory`, with that directory's `root` as the guest's root.
fn build_with_root(program: &str, directory: &Path, shares: &[Share], copies: &[Copied]) -> Result<Initramfs, Error> {
    let mounts = Mounts::new(Some("root".as_ref()), shares, directory)?;
    let spec = Spec { argv: &[program.into()], copies, directory: directory.into(), mounts, ..Spec::default() };
    Ok(super::build_tree(&spec)?.0)
}

fn share(source: &str, destination: &str) -> Share {
    Share { destination: Some(destination.into()), ..Share::new(source) }
}

/// Makes a directory whose `root` has the program /usr/bin/tool, and an absolute link from /bin to /usr/bin.
fn directory_with_root() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir_all(directory.path().join("root/usr/bin")).unwrap();
    std::os::unix::fs::symlink("/usr/bin", directory.path().join("root/bin")).unwrap();
    write(directory.path(), "root/usr/bin/tool", 0o755, "#!/bin/sh\n");
    directory
}

fn write(directory: &Path, name: &str, permissions: u32, contents: &str) {
    let path = directory.join(name);
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(permissions)).unwrap();
}

fn contents<'a>(tree: &'a Initramfs, path: &Path) -> &'a str {
    std::str::from_utf8(tree.file(path).unwrap().contents).unwrap()
}

fn copy(source: &str, destination: &str) -> Copied {
    Copied { source: source.into(), destination: Some(destination.into()) }
}

#[test]
fn copied_file_with_no_known_format_is_run_by_the_shell() {
    let directory = tempfile::tempdir().unwrap();
    write(directory.path(), "job", 0o755, "echo $1\n");
    let tree = build_tree(&["job".into(), "hi".into()], &[copy("job", "/usr/local/bin")], directory.path()).unwrap();
    let expected = format!("{}\0/bin/sh\0sh\0/usr/local/bin/job\0hi\0", directory.path().display());
    assert_eq!(contents(&tree, "/.guestgraph/command".as_ref()), expected);
}

#[test]
fn script_from_windows_is_converted_and_gets_the_program_that_env_runs() {
    let directory = tempfile::tempdir().unwrap();
    write(directory.path(), "job", 0o755, "\u{feff}#!/usr/bin/env -S A=1 sh\r\necho \r hi\r\n");
    let tree = build_tree(&["/job".into()], &[copy("job", "/")], directory.path()).unwrap();
    assert_eq!(contents(&tree, "/job".as_ref()), "#!/usr/bin/env -S A=1 sh\necho \r hi\n");
    assert!(tree.contains("/usr/bin/env".as_ref()));
    assert!(tree.contains("/usr/local/bin/sh".as_ref()));
}

#[test]
fn missing_interpreter_is_an_error_only_for_the_command_itself() {
    let directory = tempfile::tempdir().unwrap();
    write(directory.path(), "orphan", 0o755, "#!/absent/interpreter\n");
    let run = |program: &str| build_tree(&[program.into()], &[copy("orphan", "/opt/")], directory.path());
    assert!(run("sh").is_ok());
    assert!(matches!(run("/opt/orphan"), Err(Error::Initramfs(initramfs::Error::Missing { .. }))));
}

#[test]
fn unusable_programs_and_destinations_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    write(directory.path(), "data", 0o644, "");
    let refusal = |program: &str, copies: &[Copied]| build_tree(&[program.into()], copies, directory.path()).err();
    assert!(matches!(refusal("no-such-program", &[]), Some(Error::NotFound { .. })));
    assert!(matches!(refusal("./data", &[]), Some(Error::NotExecutable(_))));
    for copies in [vec![copy("data", "/proc/data")], vec![copy("data", "/twice"), copy("data", "/twice")]] {
        assert!(matches!(refusal("sh", &copies), Some(Error::Initramfs(initramfs::Error::Place { .. }))));
    }
}

#[test]
fn program_is_looked_for_under_the_root_and_not_on_the_host_and_is_not_copied() {
    let directory = directory_with_root();
    let build = |program| build_with_root(program, directory.path(), &[], &[]);
    let tree = build("/bin/tool").unwrap();
    assert_eq!(contents(&tree, "/.guestgraph/command".as_ref()), "/\0/bin/tool\0/bin/tool\0");
    assert!(!tree.contains("/usr/bin/tool".as_ref()) && !tree.contains("/bin/sh".as_ref()));
    assert!(build("tool").is_ok());
    for program in ["sh", "/bin/sh"] {
        assert!(matches!(build(program), Err(Error::NotFound { root: Some(_), .. })), "{program}");
    }
    assert!(matches!(build("/usr/bin"), Err(Error::NotExecutable(_))));
}

#[test]
fn command_starts_in_a_shared_directory_and_a_script_from_windows_runs_from_a_copy() {
    let directory = directory_with_root();
    write(directory.path(), "job", 0o755, "#!/bin/tool\r\necho\r\n");
    let tree = build_with_root("./job", directory.path(), &[Share::new(".")], &[]).unwrap();
    let expected = format!("{}\0/.guestgraph/script/job\0./job\0", directory.path().display());
    assert_eq!(contents(&tree, "/.guestgraph/command".as_ref()), expected);
    assert_eq!(contents(&tree, "/.guestgraph/script/job".as_ref()), "#!/bin/tool\necho\n");
}

#[test]
fn copy_lies_over_the_root_and_can_be_the_program() {
    let directory = directory_with_root();
    write(directory.path(), "job", 0o755, "#!/bin/tool\n");
    let tree = build_with_root("job", directory.path(), &[], &[copy("job", "/usr/bin")]).unwrap();
    assert!(contents(&tree, "/.guestgraph/steps".as_ref()).contains("\0/.guestgraph/copy0\0/usr/bin/job\0"));
}

#[test]
fn shares_are_mounted_outermost_first_and_never_where_they_would_hide_or_clash() {
    let directory = directory_with_root();
    let place = |shares: &[Share]| Mounts::new(None, shares, directory.path());
    let mounts = place(&[share("root/usr", "/a/b/"), share("root", "/a"), share("root", "/a")]).unwrap();
    assert_eq!(mounts.all().iter().map(|mount| mount.target.to_str().unwrap()).collect::<Vec<_>>(), ["/a", "/a/b/usr"]);
    for shares in
        [vec![share("root", "/x/..")], vec![share("root", "/dev/x")], vec![share("root", "/a"), share(".", "/a")]]
    {
        assert!(matches!(place(&shares), Err(Error::Initramfs(initramfs::Error::Place { .. }))), "{shares:?}");
    }
    for source in ["absent", "root/usr/bin/tool"] {
        assert!(matches!(place(&[Share::new(source)]), Err(Error::Folder { .. })), "{source}");
    }
    let hidden = build_with_root("tool", directory.path(), &[share("root", "/a")], &[copy("root/usr", "/a/usr")]);
    assert!(matches!(hidden, Err(Error::Initramfs(initramfs::Error::Place { .. }))));
}
