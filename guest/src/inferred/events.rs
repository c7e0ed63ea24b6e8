//! Finds the layout of tracepoints, by what one of them points to, and that of a system call's saved registers.

use super::{Inferred, SIZE};
use crate::sites::SiteFinder;
use crate::{MemoryReader, linux};

/// No `struct tracepoint` has more words than this.
const MAX_TRACEPOINT_WORDS: u64 = 12;
const MAX_NAME_LEN: u64 = 128;

pub fn infer(finder: &SiteFinder<'_>, inferred: &mut Inferred) {
    let word = finder.arch.data_model().word_size as u64;
    // These members are at the start of their structures in every release.
    inferred.add("trace_event_call", [("class", 2 * word), ("tp", 3 * word)]);
    inferred.add("trace_event_class", [("system", 0)]);
    inferred.add("syscall_metadata", [("name", 0), ("nb_args", word + 4), ("types", word + 8), ("args", 2 * word + 8)]);
    let registers = finder.arch.conventions().syscalls.register_names;
    if !registers.is_empty() {
        inferred.add("pt_regs", registers.iter().copied().chain([SIZE]).zip((0..).step_by(word as usize)));
    }
    infer_compat_flag(finder, inferred);

    let reader = MemoryReader::new(finder.vmlinux, finder.arch.data_model());
    let table = finder.vmlinux.bytes(finder.symbols.range(linux::EVENT_TABLE).unwrap_or_default());
    let mut tracepoints =
        finder.arch.data_model().words(table).filter_map(|event| reader.read_word(event.wrapping_add(3 * word)));
    tracepoints.find_map(|tracepoint| infer_tracepoint(finder, inferred, tracepoint));
}

/// A system call of the 32-bit ABI starts by setting its flag in the current task.
fn infer_compat_flag(finder: &SiteFinder<'_>, inferred: &mut Inferred) -> Option<()> {
    let conventions = &finder.arch.conventions().syscalls;
    let (member, flag) = conventions.compat_flag?;
    let offset = conventions.compat_dispatchers.iter().find_map(|name| {
        let accesses = finder.accesses(name, &[]);
        let mut writes = accesses.iter().filter(|access| access.is_write && access.value == Some(flag));
        writes.find_map(|write| {
            accesses.iter().find_map(|read| write.offset_from(read.value.filter(|_| !read.is_write)?))
        })
    })?;
    inferred.add("task_struct", [(member, offset)]);
    Some(())
}

fn infer_tracepoint(finder: &SiteFinder<'_>, inferred: &mut Inferred, address: u64) -> Option<()> {
    let model = finder.arch.data_model();
    let (reader, word) = (MemoryReader::new(finder.vmlinux, model), model.word_size as u64);
    let name = reader.read_string(reader.read_word(address)?, MAX_NAME_LEN);
    let iterator_name = format!("__traceiter_{name}");
    let iterator_address = finder.symbols.address(&iterator_name)?;
    let mut offsets = (0..MAX_TRACEPOINT_WORDS).map(|index| index * word);
    let iterator = offsets.find(|&offset| reader.read_word(address.wrapping_add(offset)) == Some(iterator_address))?;
    let callbacks = finder.accesses(&iterator_name, &[]).iter().find_map(|access| {
        Some(access.address.wrapping_sub(address))
            .filter(|&offset| offset > iterator && offset < MAX_TRACEPOINT_WORDS * word)
    })?;

    // The static call's key and trampoline come between the static key and the iterator.
    let trampoline = iterator.checked_sub(word)?;
    inferred.add("tracepoint", [("name", 0), ("key", word), ("static_call_tramp", trampoline)]);
    inferred.add("tracepoint", [("iterator", iterator), ("funcs", callbacks)]);
    if trampoline > 3 * word {
        inferred.add("static_key", [("entries", word)]);
    }
    // The two registration functions were before the callbacks, until they moved to a structure of their own.
    if callbacks - iterator > 2 * word {
        inferred.add("tracepoint", [("regfunc", callbacks - 2 * word)]);
    } else {
        inferred.add("tracepoint", [("ext", callbacks + word)]);
        inferred.add("tracepoint_ext", [("regfunc", 0)]);
    }
    Some(())
}
