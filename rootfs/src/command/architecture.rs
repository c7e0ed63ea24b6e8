//! Checks before anything boots that the guest's CPU can run the command.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guestgraph_guest::ByteOrder;
use object::{Object, ObjectSection, elf};

use super::program::Search;
use super::{Error, Spec};
use crate::arch::programs_of;
use crate::initramfs::{Initramfs, Shebang};

/// Linux follows this many scripts to their interpreter.
const MAX_INTERPRETERS: usize = 5;
/// An ELF header and a script's first line both fit in this.
const HEAD_BYTES: u64 = 256;

/// Returns the machine and the byte order that an ELF file is for.
fn machine_of(file: &[u8]) -> Option<(elf::Machine, ByteOrder)> {
    const DATA: usize = 5;
    const MACHINE: usize = 18;
    let byte_order = if *file.get(DATA)? == 2 { ByteOrder::Big } else { ByteOrder::Little };
    let machine = byte_order.read(file, MACHINE, size_of::<u16>()).filter(|_| file.starts_with(&elf::ELFMAG))?;
    Some((elf::Machine(machine as u16), byte_order))
}

fn describe(machine: elf::Machine, byte_order: ByteOrder) -> String {
    match (machine, byte_order) {
        (elf::EM_X86_64, _) => "x86_64".into(),
        (elf::EM_386, _) => "32-bit x86".into(),
        (elf::EM_AARCH64, ByteOrder::Little) => "arm64".into(),
        (elf::EM_PPC64, ByteOrder::Little) => "ppc64le".into(),
        (elf::EM_PPC64, ByteOrder::Big) => "ppc64".into(),
        (elf::EM_PPC, ByteOrder::Big) => "ppc".into(),
        _ => format!("the ELF machine {}", machine.0),
    }
}

/// Returns the dynamic loader that an ELF file names.
fn loader_of(file: &[u8]) -> Option<PathBuf> {
    let name =
        object::File::parse(file).ok()?.section_by_name(".interp")?.data().ok()?.split(|&byte| byte == 0).next()?;
    Some(std::ffi::OsStr::from_bytes(name).into())
}

/// Checks the program that the guest has at `path`, or the interpreter that it leads to.
pub fn check(spec: &Spec<'_>, tree: &Initramfs, search: &Search<'_>, path: &Path) -> Result<(), Error> {
    let mut path = path.to_owned();
    for _ in 0..MAX_INTERPRETERS {
        let in_tree = tree.linked_file(&path).map(|file| file.contents);
        let mut head = Vec::new();
        // The guest reports a file that is missing or that cannot be read.
        _ = search.open(&path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
        let contents = in_tree.unwrap_or(&head);
        if let Some(shebang) = Shebang::parse(contents) {
            path = shebang.interpreter;
            continue;
        }
        let Some((machine, byte_order)) = machine_of(contents) else { break };
        let guest = spec.architecture.get();
        if byte_order != guest.data_model().byte_order || !programs_of(spec.architecture).machines.contains(&machine) {
            return Err(Error::WrongArchitecture { path, found: describe(machine, byte_order), guest: guest.name() });
        }
        // The host's own programs have been given their libraries.
        let is_there = |loader: &PathBuf| tree.contains(loader) || search.open(loader).is_ok();
        if let Some(loader) = in_tree.and_then(loader_of).filter(|loader| !is_there(loader)) {
            return Err(Error::NotStatic { path, loader });
        }
        break;
    }
    Ok(())
}
