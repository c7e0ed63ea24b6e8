//! Plans the values of a function's calls.

use guestgraph_fetch::{Input, Operand};
use guestgraph_graph::value::{Column, ReadAt, Syscall};
use guestgraph_guest::btf::Prototype;
use guestgraph_guest::events::SyscallEntry;

use crate::constants::Constants;
use crate::describe::{Described, Describer};
use crate::scope::{Locals, Problem};
use crate::{ReadId, Reader, Reads, Request, Scope, syscalls};

/// The parameters whose names do not say what flags they hold, by function.
const FLAG_PARAMETERS: [(&[&str], &[&str], Constants); 4] = [
    (
        &[
            "do_sys_open",
            "filp_open",
            "file_open_name",
            "file_open_root",
            "dentry_open",
            "build_open_how",
            "alloc_empty_file",
            "alloc_file",
            "alloc_file_pseudo",
            "get_unused_fd_flags",
        ],
        &["flags"],
        Constants::OpenFlags,
    ),
    (
        &["do_mmap", "vm_mmap", "vm_mmap_pgoff", "ksys_mmap_pgoff", "security_mmap_file"],
        &["flags", "flag"],
        Constants::MapFlags,
    ),
    (
        &[
            "do_mmap",
            "vm_mmap",
            "vm_mmap_pgoff",
            "ksys_mmap_pgoff",
            "security_mmap_file",
            "do_mprotect_pkey",
            "security_file_mprotect",
        ],
        &["prot", "reqprot"],
        Constants::Protection,
    ),
    (&["do_mount", "path_mount", "security_sb_mount"], &["flags"], Constants::MountFlags),
];

/// What is read for each call of one function, besides its raw arguments and its result.
#[derive(Clone, Debug, Default)]
pub struct CallValues {
    /// The columns, for the function's symbol in the trace.
    pub columns: Vec<Column>,
    /// The system call that the function serves, for the same.
    pub syscall: Option<Syscall>,
    /// The reader for each column that is read at the entry.
    pub at_entry: Vec<Reader>,
    /// The reader for each column that is read at the return.
    pub at_return: Vec<Reader>,
    /// The reads that the function's returns have to make for expressions. [`crate::SyscallReturns`] makes the others.
    pub return_reads: Vec<ReadId>,
    /// The expressions that are left out, and what had to be assumed of the others.
    pub problems: Vec<Problem>,
}

impl CallValues {
    pub(crate) fn add(&mut self, name: &str, (kind, node): Described, read_at: ReadAt) {
        self.columns.push(Column::new(name, kind, read_at));
        let readers = if read_at == ReadAt::Entry { &mut self.at_entry } else { &mut self.at_return };
        readers.push(Reader(node));
    }

    /// Whether the values of the function `name` can differ from those of others that have its prototype.
    pub fn depend_on_name(name: &str) -> bool {
        FLAG_PARAMETERS.iter().any(|(functions, ..)| functions.contains(&name))
    }
}

impl Scope<'_> {
    /// Plans the values of the function `name`: with `has_arguments` what those point to, and whatever `requests` name.
    pub fn call_values(
        &self,
        name: &str,
        prototype: Option<&Prototype>,
        syscall: Option<&SyscallEntry>,
        has_arguments: bool,
        requests: &[&Request],
        reads: &mut Reads,
    ) -> CallValues {
        let arch = self.kernel.arch();
        let registers = arch.argument_count();
        let word = |index: usize| {
            Some(Operand::from(match index.checked_sub(registers) {
                None => Input::Argument(index as u8),
                Some(index) => Input::Stack(arch.stack_argument_offset(index)),
            }))
        };
        let mut locals = Locals::new(arch.data_model(), prototype, word, 0..registers);
        locals.number_unnamed();
        locals.result = self.result(prototype);

        let mut values = CallValues::default();
        let describer = &mut Describer::new(*self, reads);
        match syscall.and_then(|entry| entry.syscall.as_ref()).zip(self.kernel.syscalls()) {
            Some((syscall, all)) => {
                locals = syscalls::locals(self, all, syscall, &all.registers_at_entry);
                if has_arguments {
                    values = syscalls::call_values(describer, all, syscall);
                }
            }
            None if has_arguments && prototype.is_some() => add_parameters(&mut values, describer, name, &locals),
            None => {}
        }

        for fetched in self.fetch(requests, &locals, &mut values.problems) {
            let described = describer.value(&fetched.term);
            if fetched.needs_result {
                Reader(described.1.clone()).add_reads(&mut values.return_reads);
                values.add(fetched.text, described, ReadAt::Return);
            } else if values.columns.iter().all(|column| column.name != fetched.text) {
                values.add(fetched.text, described, ReadAt::Entry);
            }
        }
        values
    }
}

fn add_parameters(values: &mut CallValues, describer: &mut Describer<'_, '_>, function: &str, locals: &Locals) {
    for (index, parameter) in locals.parameters.iter().enumerate() {
        let is_listed = |(functions, names, _): &&(&[&str], &[&str], Constants)| {
            functions.contains(&function) && names.contains(&parameter.name.as_str())
        };
        let listed = FLAG_PARAMETERS.iter().find(is_listed).map(|(.., constants)| describer.constants(*constants));
        if let Some(kind) = listed.or_else(|| describer.special_integer(parameter)) {
            values.columns.push(Column::new(&parameter.name, kind, ReadAt::Argument));
        } else if let Some(described) = describer.parameter(parameter, locals.parameters.get(index + 1)) {
            values.add(&parameter.name, described, ReadAt::Entry);
        }
    }
}
