//! A kernel's system calls: what each takes, where each begins, and where they all end.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use guestgraph_fetch::{Input, Operand, Operator};
use serde::{Deserialize, Serialize};

use super::InnerSite;
use crate::arch::{SavedRegister, SavedRegisters, SyscallConventions, SyscallExit};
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

/// A function with an mcount site, which a system call begins in.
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
struct RegisterOffsets {
    number: u64,
    result: Option<u64>,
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
    /// The same at the entry of a system call's function, which may have it as its argument.
    pub registers_at_entry: Operand,
    /// This is 1 while the current task is in a system call of the 32-bit ABI, and otherwise 0.
    pub is_compat: Operand,
    offsets: RegisterOffsets,
    word_size: u8,
}

impl Syscalls {
    pub(crate) fn find(
        finder: &SiteFinder<'_>,
        sites: &[Site],
        tasks: &tasks::Layout,
        types: &dyn Types,
    ) -> Result<Self, Missing> {
        let conventions = &finder.arch.conventions().syscalls;
        let current = tasks.current_task()?;
        let entries = find_entries(finder, sites, conventions, types);
        if entries.is_empty() {
            return Err(Missing::no_site("the function of each system call"));
        }

        let word_size = finder.arch.data_model().word_size as u8;
        let read = || {
            let register =
                |(name, index): SavedRegister| Ok(types.offset("pt_regs", name)? + index * u64::from(word_size));
            let registers =
                |all: [SavedRegister; MAX_ARGUMENTS]| all.into_iter().map(register).collect::<Result<_, _>>();
            let member = |name| Ok(current.clone().plus(types.offset("task_struct", name)?).load(word_size));
            let (saved_registers, registers_at_entry) = match conventions.saved_registers {
                SavedRegisters::OnStack(first_registers) => {
                    let position = match (finder.symbols.address(first_registers), tasks::first_stack(finder)) {
                        (Some(address), Some(stack)) if stack.contains(&address) => address - stack.start,
                        _ => tasks.stack_size().wrapping_sub(types.size("pt_regs")?),
                    };
                    (member("stack")?.plus(position), Input::Argument(0).into())
                }
                SavedRegisters::PointedToBy(pointer) => (member(pointer)?, member(pointer)?),
            };
            let is_compat = match conventions.compat_flag {
                Some((flags, flag)) if entries.iter().any(|entry| entry.abi != Abi::Native) => {
                    member(flags)?.with(Operator::And, flag).with(Operator::Equal, flag)
                }
                _ => 0.into(),
            };
            let dispatchers = conventions.dispatchers.iter().flat_map(|name| finder.functions_from(name));
            Ok(Self {
                unprobed: find_unprobed(finder, &entries, conventions),
                entries,
                exits: find_exits(finder),
                dispatchers: dispatchers.map(|function| finder.functions[function].extent()).collect(),
                saved_registers,
                registers_at_entry,
                is_compat,
                offsets: RegisterOffsets {
                    number: register(conventions.number)?,
                    result: conventions.result.map(register).transpose()?,
                    arguments: registers(conventions.arguments)?,
                    compat_arguments: registers(conventions.compat_arguments.unwrap_or(conventions.arguments))?,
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

    /// Its result, at one of the [`Self::exits`].
    pub fn result(&self, registers: &Operand) -> Operand {
        self.offsets
            .result
            .map_or(Input::Argument(0).into(), |offset| registers.clone().plus(offset).load(self.word_size))
    }

    /// Its six arguments.
    pub fn arguments(&self, registers: &Operand, abi: Abi) -> Vec<Operand> {
        let read = |offset: u64| registers.clone().plus(offset).load(self.word_size);
        let choose = |(&native, &compat)| match abi {
            _ if native == compat => read(native),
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
    let numbers = read_table(finder, conventions.tables[0]);
    let is_offered = offered_functions(finder, conventions);
    let describe = |site: &Site| {
        let function = &finder.functions[site.function];
        let has_prefix = |prefixes: &[&str]| {
            function.names().iter().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        };
        let name = function.names().iter().find_map(|name| name.strip_prefix(conventions.prefix));
        let is_native = name.is_some() || has_prefix(conventions.other_prefixes);
        let serves_both = conventions.compat_flag.is_some() && conventions.compat_arguments.is_none();
        let abi = match (is_native, has_prefix(conventions.compat_prefixes)) {
            (true, is_compat) if is_compat || serves_both => Abi::Either,
            (true, _) => Abi::Native,
            (false, true) => Abi::Compat,
            (false, false) => return None,
        };
        let number = numbers.get(&function.extent().start).copied();
        // The kernel has functions for some calls that its own ABI does not offer.
        let is_own = |name: &&str| *name != linux::UNKNOWN_SYSCALL && (number.is_some() || numbers.is_empty());
        let syscall =
            name.filter(is_own).map(|name| Syscall { name: name.into(), number, parameters: parameters.remove(name) });
        Some(SyscallEntry { function: site.function, abi, syscall })
    };
    let candidates = sites.iter().filter(|site| finder.text.contains(&site.address) && is_offered(site.function));
    let mut entries: Vec<_> = candidates.filter_map(describe).collect();
    entries.dedup_by_key(|entry| entry.function);
    entries
}

/// Returns the number of each function in the array `table`, by the function's address.
fn read_table(finder: &SiteFinder<'_>, table: &str) -> HashMap<u64, u32> {
    let model = finder.arch.data_model();
    let reader = MemoryReader::new(finder.vmlinux, model);
    let pointers =
        model.words(finder.symbols.extent(table).map(|table| finder.vmlinux.bytes(table)).unwrap_or_default());
    let functions = pointers.map(|pointer| reader.code_address(finder.arch, pointer));
    functions.take_while(|&address| finder.functions.starts_at(address)).zip(0..).collect()
}

/// Returns the test of whether a function that is named like a system call's can be one.
fn offered_functions<'a>(
    finder: &'a SiteFinder<'_>,
    conventions: &SyscallConventions,
) -> impl Fn(FunctionId) -> bool + use<'a> {
    let in_tables = || conventions.tables.iter().flat_map(|table| read_table(finder, table).into_keys()).collect();
    let (listed, functions): (Option<HashSet<u64>>, _) =
        (conventions.is_prefix_shared.then(in_tables), finder.functions);
    move |function| listed.as_ref().is_none_or(|listed| listed.contains(&functions[function].extent().start))
}

fn find_unprobed(finder: &SiteFinder<'_>, entries: &[SyscallEntry], conventions: &SyscallConventions) -> Vec<String> {
    let has_site = |id| entries.binary_search_by_key(&id, |entry| entry.function).is_ok();
    let is_offered = offered_functions(finder, conventions);
    let others = finder
        .functions
        .iter()
        .filter(|&(id, _)| finder.special_code[id.index()].is_none() && !has_site(id) && is_offered(id));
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

/// Finds the [`Syscalls::exits`].
pub fn find_exits(finder: &SiteFinder<'_>) -> Result<Vec<InnerSite>, Missing> {
    let len = finder.arch.site_len();
    let (names, addresses) = match &finder.arch.conventions().syscalls.exit {
        SyscallExit::BeforeWork => return find_exits_before_work(finder),
        SyscallExit::EntryOf(name) => {
            (std::slice::from_ref(name), Vec::from_iter(finder.functions.named(name).map(|id| finder.entry_point(id))))
        }
        SyscallExit::AfterCallsOf(names) => {
            (*names, finder.calls_to(names).into_iter().map(|call| call + len).collect())
        }
    };
    let sites = Vec::from_iter(addresses.into_iter().map(|address| InnerSite { address, len: len as u8 }));
    if sites.is_empty() { Err(Missing::no_function(names, None)) } else { Ok(sites) }
}

/// Finds where the kernel decides whether a system call needs more work as it ends, such as its own tracepoint.
fn find_exits_before_work(finder: &SiteFinder<'_>) -> Result<Vec<InnerSite>, Missing> {
    let starts = |name| Vec::from_iter(finder.functions_from(name).map(|id| finder.functions[id].extent().start));
    let (work, tracepoint) = (starts(linux::SYSCALL_EXIT_WORK), starts(linux::SYSCALL_EXIT_TRACE));
    let all_code = finder.functions.iter().map(|(id, _)| finder.code(id));
    let sites: Option<Vec<InnerSite>> = if !work.is_empty() {
        all_code.flat_map(|code| finder.arch.guards_of_calls(code, &work)).collect()
    } else if !tracepoint.is_empty() {
        all_code.flat_map(|code| finder.arch.guards_by_mask(code, &tracepoint, linux::is_syscall_exit_work)).collect()
    } else {
        let function = linux::SYSCALL_EXIT.iter().find_map(|name| finder.functions.named(name));
        let function = function.ok_or_else(|| Missing::no_function(linux::SYSCALL_EXIT, None))?;
        finder.arch.first_per_cpu_load(finder.code(function)).map(|site| vec![site])
    };
    sites.filter(|sites| !sites.is_empty()).ok_or_else(|| {
        Missing::new("the end of a system call has no instruction that a probe can replace", UNKNOWN_RELEASE)
    })
}
