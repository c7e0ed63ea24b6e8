//! Plans the arguments of system calls, so that they can be shown as strace shows them.
//!
//! What a program passes is read at the entry. What the kernel writes is read at the return, and so is each input once more,
//! because a page that the program has not touched yet is mapped only when the kernel reads it.

mod meanings;

use guestgraph_fetch::{Input, Operand, Operator};
use guestgraph_graph::value::{self, ReadAt, Type, Value};
use guestgraph_guest::Kernel;
use guestgraph_guest::events::{Abi, Syscall, Syscalls};

use self::meanings::{Meaning, meaning};
use crate::constants::{CREATING_FLAGS, Constants, DEVICE_MODE_BIT};
use crate::describe::{Described, Describer, record};
use crate::expression::{CType, Form, Term, parse_type};
use crate::read::Read;
use crate::reader::{Bits, Node};
use crate::scope::{Locals, RESULT};
use crate::{CallValues, MAX_FILE_NAME_LEN, MAX_MEMBERS, ReadId, Reader, Reads, Scope, arch};

const INT: CType = CType::Integer { size: 4, is_signed: true };
/// This many elements of a `struct iovec` array are shown.
const MAX_VECTOR_LEN: usize = 4;
/// The structures that are shown, with the members that are enough of them. An empty list stands for all.
const STRUCTURES: [(&str, &[&str]); 12] = [
    ("__kernel_timespec", &[]),
    ("__kernel_itimerspec", &[]),
    ("__kernel_old_timeval", &[]),
    ("__kernel_old_itimerval", &[]),
    ("rlimit", &[]),
    ("rlimit64", &[]),
    ("sched_param", &[]),
    ("open_how", &[]),
    ("tms", &[]),
    ("stat", &["st_mode", "st_size"]),
    ("statx", &["stx_mode", "stx_size"]),
    ("new_utsname", &["sysname", "nodename"]),
];
/// The integers of these names are addresses.
const ADDRESS_NAMES: [&str; 4] = ["addr", "start", "brk", "new_addr"];
/// The pointers of these names are to strings, although those are not `const`.
const STRING_NAMES: [&str; 5] = ["dev_name", "dir_name", "type", "name", "filename"];
/// After these system calls, the saved registers are no longer those that they were called with.
const REPLACE_REGISTERS: [&str; 3] = ["execve", "execveat", "rt_sigreturn"];

/// The number of a system call. The `syscalls` crate knows it if the kernel's table was not found.
pub fn syscall_number(kernel: &Kernel, syscall: &Syscall) -> Option<u32> {
    let by_name = |name: &str| arch::syscall_number(kernel.architecture(), name);
    syscall.number.or_else(|| by_name(&syscall.name)).or_else(|| by_name(syscall.name.strip_prefix("new")?))
}

/// The terms for the arguments of `syscall`, whose saved registers are at `registers`.
pub(crate) fn locals(scope: &Scope<'_>, all: &Syscalls, syscall: &Syscall, registers: &Operand) -> Locals {
    let types = scope.c_types();
    let words = all.arguments(registers, Abi::Native);
    let parameters = match &syscall.parameters {
        Some(parameters) => Vec::from_iter(parameters.iter().zip(words).map(|(parameter, word)| {
            let ty = parse_type(&parameter.type_name).and_then(|name| types.resolve(&name).ok());
            let unknown = if parameter.type_name.contains('*') { CType::Void.pointer() } else { CType::Raw };
            Term::word(&parameter.name, ty.unwrap_or(unknown), word)
        })),
        None => words.into_iter().map(|word| Term::word("", CType::Raw, word)).collect(),
    };
    let saved = Term::word("regs", types.pointer_to("pt_regs"), registers.clone());
    let result = Some(Term::word(RESULT, types.long(), Input::Result.into()));
    let mut locals = Locals { parameters, others: vec![saved], result };
    locals.number_unnamed();
    locals
}

/// Describes `syscall` for the trace.
pub(crate) fn describe(kernel: &Kernel, syscall: &Syscall, arguments: usize) -> value::Syscall {
    let known = syscall_number(kernel, syscall).and_then(|number| arch::syscall_name(kernel.architecture(), number));
    let word_size = kernel.arch().data_model().word_size as u8;
    let result = match syscall.name.as_str() {
        "mmap" | "mremap" | "brk" | "shmat" => Type::Hex(size_of::<u64>() as u8),
        "umask" => Type::Mode,
        _ => Type::Signed(word_size),
    };
    let mut described = value::Syscall::new(known.unwrap_or(&syscall.name), arguments, result);
    described.last_argument_needs = match syscall.name.as_str() {
        _ if syscall.parameters.is_none() => None,
        "open" | "openat" => Some(CREATING_FLAGS.into()),
        "mknod" | "mknodat" => Some(DEVICE_MODE_BIT.into()),
        "mremap" => Some(linux_raw_sys::general::MREMAP_FIXED.into()),
        _ => None,
    };
    described
}

/// Plans the arguments of a call of `syscall`.
pub(crate) fn call_values(describer: &mut Describer<'_, '_>, all: &Syscalls, syscall: &Syscall) -> CallValues {
    let at_entry = locals(&describer.scope, all, syscall, &all.registers_at_entry).parameters;
    let mut values = CallValues {
        syscall: Some(describe(describer.scope.kernel, syscall, at_entry.len())),
        ..CallValues::default()
    };
    for (term, described) in at_entry.iter().zip(inputs(describer, syscall, &at_entry)) {
        values.add(&term.name, described, ReadAt::Entry);
    }
    if REPLACE_REGISTERS.contains(&syscall.name.as_str()) {
        return values;
    }
    let at_return = locals(&describer.scope, all, syscall, &all.saved_registers).parameters;
    for position in 0..at_return.len() {
        let mut argument = Argument { describer, syscall, all: &at_return, position };
        let name = &at_return[position].name;
        if let Some((kind, node)) = argument.output() {
            let result = Node::Integer(describer.reads.word(Input::Result.into()), Bits::WHOLE);
            values.add(name, (kind, Node::Derived(if_successful, vec![result, node])), ReadAt::Return);
        } else if let Some(described) = argument.input_in_memory() {
            values.add(name, described, ReadAt::Retry);
        }
    }
    values
}

/// Describes each of a system call's `arguments` as it is at the entry.
pub(crate) fn inputs(describer: &mut Describer<'_, '_>, syscall: &Syscall, arguments: &[Term]) -> Vec<Described> {
    let describe = |position| {
        let mut argument = Argument { describer, syscall, all: arguments, position };
        argument.input_in_memory().unwrap_or_else(|| argument.word())
    };
    (0..arguments.len()).map(describe).collect()
}

/// Gives the second value if the first, a result, is no error.
fn if_successful(values: &[Value]) -> Value {
    let has_failed =
        values[0].number().is_none_or(|result| Type::Signed(size_of::<u64>() as u8).error(result).is_some());
    if has_failed { Value::Unknown } else { values[1].clone() }
}

/// Keeps as many elements of the second value as the first says.
fn first_elements(values: &[Value]) -> Value {
    let (Some(len), Value::List { items, .. }) = (values[0].number(), &values[1]) else { return Value::Unknown };
    Value::List { items: items.iter().take(len as usize).cloned().collect(), is_cut: len > items.len() as u64 }
}

struct Argument<'d, 'a, 'r> {
    describer: &'d mut Describer<'a, 'r>,
    syscall: &'d Syscall,
    all: &'d [Term],
    position: usize,
}

impl Argument<'_, '_, '_> {
    fn term(&self) -> &Term {
        &self.all[self.position]
    }

    fn meaning(&self) -> Option<Meaning> {
        meaning(&self.syscall.name, self.position).filter(|_| self.syscall.parameters.is_some())
    }

    fn operand(&self, distance: usize) -> Option<Operand> {
        self.describer.types.operand(self.all.get(self.position + distance)?)
    }

    /// Describes the argument's own word.
    fn word(&mut self) -> Described {
        let (term, types) = (self.term().clone(), self.describer.types);
        let is_integer = matches!(types.form(&term.ty), Form::Integer { .. });
        let name = term.name.as_str();
        let kind = match self.meaning() {
            Some(Meaning::Named(constants)) => self.describer.constants(constants),
            Some(Meaning::Mode) => Type::Mode,
            Some(Meaning::Hex) => Type::Hex(types.word_size()),
            Some(Meaning::Address) => Type::Pointer,
            _ if !is_integer || self.describer.special_integer(&term).is_some() => {
                return self.describer.plain(&term, &mut 1);
            }
            _ if name.ends_with("fd") || name == "fildes" || types.has_typedef(&term.ty, &["uid_t", "gid_t"]) => {
                Type::Signed(4)
            }
            _ if ADDRESS_NAMES.contains(&name) => Type::Pointer,
            _ if name.contains("flag") || name.starts_with("arg") => Type::Hex(types.size(&term.ty) as u8),
            _ => return self.describer.plain(&term, &mut 1),
        };
        self.describer.scalar(&term, kind)
    }

    /// Describes what the argument points to, if the kernel reads that.
    fn input_in_memory(&mut self) -> Option<Described> {
        let types = self.describer.types;
        let Form::Pointer { to, is_const } = types.form(&self.term().ty) else { return None };
        let (pointer, next) = (self.operand(0)?, self.operand(1));
        let is_string =
            types.form(&to) == Form::Char && (is_const || STRING_NAMES.contains(&self.term().name.as_str()));
        match self.meaning() {
            Some(Meaning::Strings) => Some(self.describer.strings(pointer)),
            Some(Meaning::Input) => Some(self.describer.buffer(pointer, next?)),
            Some(Meaning::InputVector) => self.vector(pointer, next?),
            Some(Meaning::InputValue) => self.target(),
            Some(Meaning::String) => Some(self.describer.string(pointer, MAX_FILE_NAME_LEN)),
            Some(_) => None,
            None if is_string => Some(self.describer.string(pointer, MAX_FILE_NAME_LEN)),
            None if types.tag(&to) == "sockaddr" => Some(self.describer.socket_address(pointer, next)),
            None => self.target().filter(|_| is_const),
        }
    }

    /// Describes what the argument points to, if the kernel writes that.
    fn output(&mut self) -> Option<Described> {
        let types = self.describer.types;
        let Form::Pointer { to, is_const: false } = types.form(&self.term().ty) else { return None };
        let pointer = self.operand(0)?;
        let ints = |describer: &mut Describer<'_, '_>, count: u64, ty: &CType| {
            let int = |index| {
                describer.plain(&Term::in_memory("", ty.clone(), pointer.clone().plus(index * types.size(ty))), &mut 1)
            };
            let (kinds, items): (Vec<_>, _) = (0..count).map(int).unzip();
            describer.behind(&pointer, (Type::Array(kinds[0].clone().into()), Node::List { items, is_cut: false }))
        };
        match self.meaning() {
            Some(Meaning::Output) => Some(self.describer.buffer(pointer, Input::Result.into())),
            Some(Meaning::OutputString) => Some(self.describer.string(pointer, MAX_FILE_NAME_LEN)),
            Some(Meaning::OutputPair) => Some(ints(self.describer, 2, &INT)),
            Some(Meaning::OutputValue) => Some(ints(self.describer, 1, &to)),
            Some(Meaning::OutputAddress) => {
                let len = self.operand(1)?.load(size_of::<i32>() as u8);
                Some(self.describer.socket_address(pointer, Some(len)))
            }
            Some(_) => None,
            None => self.target(),
        }
    }

    /// Describes the structure that the argument points to, if it is one that is shown.
    fn target(&mut self) -> Option<Described> {
        let types = self.describer.types;
        let structure = types.element(self.term().clone(), 0).ok()?;
        let (tag, shown) = STRUCTURES.iter().find(|(tag, _)| *tag == types.tag(&structure.ty))?;
        let members = types.members(&structure.ty);
        let mut parts = Vec::new();
        for member in members.iter().filter(|member| shown.is_empty() || shown.contains(&member.name.as_str())) {
            let term = types.select(&structure, member);
            let described = match (*tag, member.name.as_str()) {
                ("open_how", "flags") => self.describer.scalar(&term, self.describer.constants(Constants::OpenFlags)),
                (_, name) if name.ends_with("mode") => self.describer.scalar(&term, Type::Mode),
                _ => self.describer.plain(&term, &mut { MAX_MEMBERS }),
            };
            parts.push((member.name.clone(), described));
        }
        Some(self.describer.behind(&self.operand(0)?, record(parts, !shown.is_empty())))
    }

    fn vector(&mut self, array: Operand, len: Operand) -> Option<Described> {
        let types = self.describer.types;
        let mut kind = Type::Raw;
        let mut items = Vec::new();
        for index in 0..MAX_VECTOR_LEN {
            let member = |name: &str| types.follow(&format!("it[{index}].{name}"), self.term());
            let (base, len) = (member("iov_base")?, member("iov_len")?);
            let buffer = self.describer.buffer(types.operand(&base)?, types.operand(&len)?);
            let item;
            (kind, item) =
                record(vec![(base.name, buffer), (len.name.clone(), self.describer.plain(&len, &mut 1))], false);
            items.push(item);
        }
        let inputs =
            vec![Node::Integer(self.describer.reads.word(len), Bits::WHOLE), Node::List { items, is_cut: false }];
        Some(self.describer.behind(&array, (Type::Array(kind.into()), Node::Derived(first_elements, inputs))))
    }
}

/// The reads that system calls need at their returns. Any exit can be the last of a system call, so each exit checks whether it
/// returns to a dispatcher, and if so makes the reads for the number in the task's saved registers.
#[derive(Clone, Copy, Debug)]
pub struct SyscallReturns {
    /// The read that has all of those.
    pub switch: ReadId,
    /// The read of the result, which is among them.
    pub result: ReadId,
}

impl SyscallReturns {
    /// Returns `None` if the kernel's system calls are not known.
    pub fn new(scope: &Scope<'_>, reads: &mut Reads) -> Option<Self> {
        let all = scope.kernel.syscalls()?;
        let result = reads.word(Input::Result.into());
        let mut cases = Vec::new();
        for syscall in all.entries.iter().filter_map(|entry| entry.syscall.as_ref()) {
            let mut needed = vec![result];
            let values = call_values(&mut Describer::new(*scope, reads), all, syscall);
            values.at_return.iter().for_each(|reader: &Reader| reader.add_reads(&mut needed));
            cases.extend(syscall_number(scope.kernel, syscall).map(|number| (u64::from(number), needed)));
        }
        // Once `rt_sigreturn` has restored the registers, they have this number.
        cases.push((u64::MAX, vec![result]));
        cases.sort();
        cases.dedup_by_key(|(number, _)| *number);

        let returns_into = |function: &std::ops::Range<u64>| {
            let offset = Operand::from(Input::ReturnAddress).with(Operator::Subtract, Operand::Linked(function.start));
            offset.with(Operator::Below, function.end - function.start)
        };
        let condition = all.dispatchers.iter().map(returns_into).reduce(|any, next| any.with(Operator::Or, next))?;
        let switch = reads.add(Read::Switch { condition, selector: all.number(&all.saved_registers), cases });
        Some(Self { switch, result })
    }
}
