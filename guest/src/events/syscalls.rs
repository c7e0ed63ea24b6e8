//! A kernel's system calls: what each takes, where each begins, and where they all end.

use std::collections::HashMap;
use std::ops::Range;

use guestgraph_fetch::{Operand, Operator};
use serde::{Deserialize, Serialize};

use super::InnerSite;
use crate::arch::SyscallConventions;
use crate::capabilities::{UNKNOWN_RELEASE, enable};
use crate::sites::SiteFinder;
use crate::{FunctionId, MemoryReader, Missing, Site, TypeError, Types, linux, tasks};

const MAX_NAME_LEN: u64 = 128;
const MAX_ARGUMENTS: usize = 6;
const INT_SIZE: u8 = 4;

/// A parameter of a system call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyscallParameter {
    /// Its name.
    pub name: String,
    /// Its type as the source spells it, such as `const char *`.
    pub type_name: String,
}

/// A system call of the kernel's own ABI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Syscall {
    /// The name that the kernel's source gives it, such as `newfstat`.
    pub name: String,
    /// Its number, if the kernel's table of system calls was found.
    pub number: Option<u32>,
    /// Its parameters, if the kernel describes them. It then has events of its own too.
    pub parameters: Option<Vec<SyscallParameter>>,
}

/// Which programs a function serves system calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Abi {
    /// Those that pass arguments as the kernel's own ABI does.
    Native,
    /// Those of the 32-bit ABI.
    Compat,
    /// Both kinds.
    Either,
}

/// A function with an mcount site, which a system call begins in. Its one argument points to the caller's registers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyscallEntry {
    /// The function.
    pub function: FunctionId,
    /// Which programs call it.
    pub abi: Abi,
    /// The system call, unless it is only of another ABI.
    pub syscall: Option<Syscall>,
}

/// The offsets in `struct pt_regs`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedRegisters {
    number: u64,
    result: u64,
    arguments: Vec<u64>,
    compat_arguments: Vec<u64>,
}

/// A kernel's system calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Syscalls {
    /// In the order of their functions.
    pub entries: Vec<SyscallEntry>,
    /// The names of the system calls whose functions have no mcount site, so that their starts cannot be seen.
    pub unprobed: Vec<String>,
    /// The places that every system call passes once it has its result, and that a new task passes too.
    pub exits: Result<Vec<InnerSite>, Missing>,
    /// The functions that a system call returns into.
    pub dispatchers: Vec<Range<u64>>,
    /// The address of the current task's saved registers.
    pub saved_registers: Operand,
    /// This is 1 while the current task is in a system call of the 32-bit ABI, and otherwise 0.
    pub is_compat: Operand,
    offsets: SavedRegisters,
    word_size: u8,
}

impl Syscalls {
    pub(crate) fn find(
        finder: &SiteFinder<'_>,
        sites: &[Site],
        tasks: &tasks::Layout,
        types: &dyn Types,
    ) -> Result<Self, Missing> {
        let Some(conventions) = &finder.arch.conventions().syscalls else {
            return Err(Missing::not_recordable(finder.arch));
        };
        let current = tasks.current_task()?;
        let entries = find_entries(finder, sites, conventions, types);
        if entries.is_empty() {
            return Err(Missing::no_site("the function of each system call"));
        }

        let word_size = finder.arch.data_model().word_size as u8;
        let read = || {
            let register = |name: &&str| types.offset("pt_regs", name);
            let stack = current.clone().plus(types.offset("task_struct", "stack")?).load(word_size);
            // Where the registers are not at the very top of a stack, the first task's have a symbol.
            let first_registers = finder.symbols.address(conventions.first_saved_registers);
            let position = match (first_registers, tasks::first_stack(finder)) {
                (Some(address), Some(stack)) if stack.contains(&address) => address - stack.start,
                _ => tasks.stack_size().wrapping_sub(types.size("pt_regs")?),
            };
            let (status, flag) = conventions.compat_flag;
            let status = current.clone().plus(types.offset("task_struct", status)?).load(INT_SIZE);
            let dispatchers = conventions.dispatchers.iter().filter_map(|name| finder.functions.named(name));
            Ok(Self {
                unprobed: find_unprobed(finder, &entries, conventions),
                entries,
                exits: find_exits(finder),
                dispatchers: dispatchers.map(|function| finder.functions[function].extent()).collect(),
                saved_registers: stack.plus(position),
                is_compat: status.with(Operator::And, flag).with(Operator::Equal, flag),
                offsets: SavedRegisters {
                    number: register(&conventions.number)?,
                    result: register(&conventions.result)?,
                    arguments: conventions.arguments.iter().map(register).collect::<Result<_, _>>()?,
                    compat_arguments: conventions.compat_arguments.iter().map(register).collect::<Result<_, _>>()?,
                },
                word_size,
            })
        };
        read().map_err(|error: TypeError| error.into_missing(UNKNOWN_RELEASE))
    }

    /// The entry that `function` is, if it is one.
    pub fn entry(&self, function: FunctionId) -> Option<&SyscallEntry> {
        Some(&self.entries[self.entries.binary_search_by_key(&function, |entry| entry.function).ok()?])
    }

    /// Every system call that the kernel describes, with its entry.
    pub fn described(&self) -> impl Iterator<Item = (&SyscallEntry, &Syscall)> {
        let native = self.entries.iter().filter_map(|entry| Some((entry, entry.syscall.as_ref()?)));
        native.filter(|(_, syscall)| syscall.parameters.is_some())
    }

    /// Succeeds if the kernel describes the parameters of its system calls.
    pub fn check_described(&self) -> Result<(), Missing> {
        let missing =
            || Missing::new("the kernel does not describe its system calls", enable("CONFIG_FTRACE_SYSCALLS=y"));
        self.described().next().map(drop).ok_or_else(missing)
    }

    /// The number of the system call whose saved registers are at `registers`, as a signed word.
    pub fn number(&self, registers: &Operand) -> Operand {
        registers.clone().plus(self.offsets.number).load(self.word_size).sign_extended(INT_SIZE)
    }

    /// Its result.
    pub fn result(&self, registers: &Operand) -> Operand {
        registers.clone().plus(self.offsets.result).load(self.word_size)
    }

    /// Its six arguments.
    pub fn arguments(&self, registers: &Operand, abi: Abi) -> Vec<Operand> {
        let read = |offset: u64| registers.clone().plus(offset).load(self.word_size);
        let choose = |(&native, &compat)| match abi {
            Abi::Native => read(native),
            Abi::Compat => read(compat),
            Abi::Either => self.is_compat.clone().select(read(compat), read(native)),
        };
        self.offsets.arguments.iter().zip(&self.offsets.compat_arguments).map(choose).collect()
    }
}

fn find_entries(
    finder: &SiteFinder<'_>,
    sites: &[Site],
    conventions: &SyscallConventions,
    types: &dyn Types,
) -> Vec<SyscallEntry> {
    let mut parameters = read_metadata(finder, types).unwrap_or_default();
    let model = finder.arch.data_model();
    let table = finder.symbols.address(conventions.table).map(|table| finder.vmlinux.bytes_from(table));
    let functions = model.words(table.unwrap_or_default()).take_while(|&address| finder.functions.starts_at(address));
    let numbers: HashMap<u64, u32> = functions.zip(0..).collect();

    let describe = |site: &Site| {
        let function = &finder.functions[site.function];
        let has_prefix = |prefixes: &[&str]| {
            function.names().iter().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        };
        let name = function.names().iter().find_map(|name| name.strip_prefix(conventions.prefix));
        let abi =
            match (name.is_some() || has_prefix(conventions.other_prefixes), has_prefix(conventions.compat_prefixes)) {
                (true, true) => Abi::Either,
                (true, false) => Abi::Native,
                (false, true) => Abi::Compat,
                (false, false) => return None,
            };
        let number = numbers.get(&function.extent().start).copied();
        // The kernel has functions for some calls that its own ABI does not offer.
        let is_offered = |name: &&str| *name != linux::UNKNOWN_SYSCALL && (number.is_some() || numbers.is_empty());
        let syscall = name.filter(is_offered).map(|name| Syscall {
            name: name.into(),
            number,
            parameters: parameters.remove(name),
        });
        Some(SyscallEntry { function: site.function, abi, syscall })
    };
    sites.iter().filter(|site| finder.text.contains(&site.address)).filter_map(describe).collect()
}

fn find_unprobed(finder: &SiteFinder<'_>, entries: &[SyscallEntry], conventions: &SyscallConventions) -> Vec<String> {
    let has_site = |id| entries.binary_search_by_key(&id, |entry| entry.function).is_ok();
    let others = finder.functions.iter().filter(|&(id, _)| finder.special_code[id.index()].is_none() && !has_site(id));
    others
        .filter_map(|(_, function)| {
            function.names().iter().find_map(|name| {
                Some(name.strip_prefix(conventions.prefix).filter(|&name| name != linux::UNKNOWN_SYSCALL)?.into())
            })
        })
        .collect()
}

/// Reads each `struct syscall_metadata`, and returns the parameters by the system call's name.
fn read_metadata(finder: &SiteFinder<'_>, types: &dyn Types) -> Option<HashMap<String, Vec<SyscallParameter>>> {
    let model = finder.arch.data_model();
    let table = finder.vmlinux.bytes(finder.symbols.range(linux::SYSCALL_METADATA)?);
    let [name, count, type_names, names] =
        ["name", "nb_args", "types", "args"].map(|member| types.offset("syscall_metadata", member).ok());
    let reader = MemoryReader::new(finder.vmlinux, model);
    let string_at = |pointer: u64| Some(reader.read_string(reader.read_word(pointer)?, MAX_NAME_LEN));
    let read = |metadata: u64| {
        let element = |array: u64, index: usize| {
            string_at(reader.read_word(metadata.wrapping_add(array))?.wrapping_add((index * model.word_size) as u64))
        };
        let count = (reader.read_u32(metadata.wrapping_add(count?))? as usize).min(MAX_ARGUMENTS);
        let parameter =
            |index| Some(SyscallParameter { name: element(names?, index)?, type_name: element(type_names?, index)? });
        let name = string_at(metadata.wrapping_add(name?))?.strip_prefix("sys_")?.to_owned();
        Some((name, (0..count).map(parameter).collect::<Option<_>>()?))
    };
    Some(model.words(table).filter_map(read).collect())
}

/// Finds where the kernel decides whether a system call needs more work as it ends, such as its own tracepoint.
fn find_exits(finder: &SiteFinder<'_>) -> Result<Vec<InnerSite>, Missing> {
    let named = |wanted: &'static str| {
        finder.functions.iter().filter(move |(_, function)| function.name().split('.').next() == Some(wanted))
    };
    let work: Vec<u64> = named(linux::SYSCALL_EXIT_WORK).map(|(_, function)| function.extent().start).collect();
    let sites: Option<Vec<InnerSite>> = if work.is_empty() {
        let function = linux::SYSCALL_EXIT.iter().find_map(|name| finder.functions.named(name));
        let function = function.ok_or_else(|| Missing::no_function(linux::SYSCALL_EXIT, None))?;
        finder.arch.first_per_cpu_load(finder.code(function)).map(|site| vec![site])
    } else {
        finder.functions.iter().flat_map(|(id, _)| finder.arch.guards_of_calls(finder.code(id), &work)).collect()
    };
    sites.filter(|sites| !sites.is_empty()).ok_or_else(|| {
        Missing::new("the end of a system call has no instruction that a probe can replace", UNKNOWN_RELEASE)
    })
}
