//! Changes that are kept in memory must look as they would on a real file system.

use std::io::Result;

use libc::*;

use super::{Site, c, errno, find, names, new_file, read};
use crate::Writes;
use crate::folder::Folder;
use crate::scratch::Scratch;
use crate::tree::{Changes, NewFile, Node, ROOT, Tree, file_type, is_directory};

const DIRECTORIES: [&str; 3] = ["", "sub", "new"];
const NAMES: [&str; 4] = ["file", "deep", "sub", "new"];

fn scratch(site: &Site, max_bytes: u64) -> Scratch<Folder> {
    Scratch::new(Folder::open(&site.export(Writes::ToMemory(max_bytes))).unwrap(), max_bytes)
}

/// Describes every file below `node`.
fn describe(tree: &mut dyn Tree, node: Node) -> String {
    let stat = tree.stat(node).unwrap();
    match file_type(stat.st_mode) {
        S_IFDIR => {
            let entries = names(tree, node).into_iter().map(|name| {
                let child = tree.lookup(node, &c(&name)).unwrap().node;
                let description = describe(tree, child);
                tree.forget(child, 1);
                format!("{name}: {description}")
            });
            format!("{:?}", entries.collect::<Vec<_>>())
        }
        S_IFLNK => format!("-> {:?}", tree.read_link(node).unwrap()),
        _ => format!("{:o} {} {} {:?}", stat.st_mode, stat.st_nlink, stat.st_size, read(tree, node).unwrap()),
    }
}

/// Does what `number` stands for, unless a guest's kernel would have refused that by itself.
fn operate(tree: &mut dyn Tree, number: usize) -> Result<()> {
    let pick = |shift: usize| (DIRECTORIES[(number >> shift) % 3], NAMES[(number >> (shift + 4)) % 4]);
    let ((directory, name), (other_directory, other_name)) = (pick(8), pick(16));
    let (parent, other_parent) = (find(tree, directory)?, find(tree, other_directory)?);
    if !is_directory(&tree.stat(parent)?) || !is_directory(&tree.stat(other_parent)?) {
        return Ok(());
    }
    let is_regular = tree.peek(parent, &c(name)).is_ok_and(|stat| file_type(stat.st_mode) == S_IFREG);
    let moves_around_itself =
        (directory.is_empty() && name == other_directory) || (other_directory.is_empty() && other_name == directory);
    let (name, other_name) = (&c(name), &c(other_name));
    match number % 9 {
        0 => tree.make(parent, name, new_file(S_IFREG | 0o644)).map(drop),
        1 => tree.make(parent, name, new_file(S_IFDIR | 0o755)).map(drop),
        2 => tree.make(parent, name, NewFile { target: other_name, ..new_file(S_IFLNK | 0o777) }).map(drop),
        3 => tree.remove(parent, name, false),
        4 => tree.remove(parent, name, true),
        5 if !moves_around_itself => tree.rename((parent, name), (other_parent, other_name), 0),
        6.. if is_regular => {
            let file = tree.lookup(parent, name)?.node;
            let result = match number % 9 {
                6 => tree.link(file, other_parent, other_name).map(drop),
                7 => {
                    let changes =
                        Changes { size: Some(number as u64 % 20), permissions: Some(0o700), ..Changes::default() };
                    tree.change(file, None, changes).map(drop)
                }
                _ => {
                    let handle = tree.open(file, O_RDWR.cast_unsigned())?;
                    let written = tree.write(file, handle, number as u64 % 17, b"new");
                    tree.close(file, handle);
                    written.map(drop)
                }
            };
            tree.forget(file, 1);
            result
        }
        _ => Ok(()),
    }
}

#[test]
fn any_series_of_changes_has_the_results_that_it_has_on_the_host() {
    let mut state = 1_u64;
    for _ in 0..100 {
        let (untouched, changed) = (Site::new(), Site::new());
        let in_memory = &mut scratch(&untouched, 1 << 20);
        let on_host = &mut Folder::open(&changed.export(Writes::ToHost)).unwrap();
        let before = describe(on_host, ROOT);
        for _ in 0..60 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let number = (state >> 33) as usize;
            assert_eq!(errno(operate(in_memory, number)), errno(operate(on_host, number)), "{number}");
            assert_eq!(describe(in_memory, ROOT), describe(on_host, ROOT), "{number}");
        }
        assert_eq!(describe(&mut Folder::open(&untouched.export(Writes::Refused)).unwrap(), ROOT), before);
    }
}

#[test]
fn host_changes_show_in_a_directory_that_the_guest_has_changed() {
    let site = Site::new();
    let tree = &mut scratch(&site, 1 << 20);
    tree.remove(ROOT, c"file", false).unwrap();
    std::fs::write(site.path("inside/later"), "").unwrap();
    assert_eq!(names(tree, ROOT), ["later", "sub"]);
}

#[test]
fn memory_is_limited_and_comes_back_when_a_removed_file_is_let_go() {
    let site = Site::new();
    let tree = &mut scratch(&site, 100_000);
    for _ in 0..200 {
        let (found, handle) = tree.create(ROOT, c"large", new_file(0o644), 0).unwrap();
        tree.write(found.node, handle, 0, &[1; 60_000]).unwrap();
        for offset in [60_000, 1 << 40] {
            assert_eq!(errno(tree.write(found.node, handle, offset, &[1; 60_000])), ENOSPC);
        }
        tree.remove(ROOT, c"large", false).unwrap();
        assert_eq!(read(tree, found.node).unwrap(), [1; 4096]);
        tree.forget(found.node, 1);
    }
}
