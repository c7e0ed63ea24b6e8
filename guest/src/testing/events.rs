//! The tables and the types through which a synthetic kernel describes its tracepoints and its system call.

use std::collections::HashMap;

use super::types::*;
use super::{ARCHITECTURE, assembler};
use crate::btf::entry::kind;
use crate::events::{REPORTED, SYS_ENTER, SYS_EXIT};
use crate::linux;
use crate::symbols::{Bounds, Symbol, SymbolTable};

/// The number of the kernel's one system call.
pub const MKDIR: u64 = 83;
/// The function of that system call.
pub const SYSCALL_FUNCTION: &str = "__x64_sys_mkdir";
/// The function that calls that one.
pub const SYSCALL_DISPATCHER: &str = "do_syscall_64";

const WORD: u64 = 8;
// Each member of these structures is one word.
const TRACEPOINT: [&str; 6] = ["name", "key", "iterator", "regfunc", "funcs", "static_call_tramp"];
const KEY_OFFSET: u64 = WORD;
const CALLBACKS_OFFSET: u64 = 4 * WORD;
const EVENT: [&str; 2] = ["class", "tp"];
const METADATA: [&str; 4] = ["name", "nb_args", "types", "args"];

/// The names of the events that have a tracepoint.
pub fn tracepoints() -> impl Iterator<Item = &'static str> {
    REPORTED.into_iter().filter(|name| ![SYS_ENTER, SYS_EXIT].contains(name))
}

fn without_system(event: &str) -> &str {
    event.split_once(':').map_or(event, |(_, name)| name)
}

/// The function that has the tracepoint of `event`.
pub fn function_of(event: &str) -> String {
    format!("trace_{}", without_system(event))
}

/// The part of the kernel's data that describes its events.
#[derive(Default)]
pub struct EventData {
    start: u64,
    pub bytes: Vec<u8>,
    pub symbols: Vec<Symbol>,
    /// The addresses of the words that hold a link address.
    pub pointers: Vec<u64>,
    /// The address of each tracepoint's pointer to its callbacks, by the function that it is in.
    pub callbacks: HashMap<String, u64>,
}

impl EventData {
    /// Describes those events whose functions are among `symbols`.
    pub fn lay_out(start: u64, symbols: &SymbolTable) -> Self {
        let mut data = Self { start, ..Self::default() };
        data.add_tracepoints(symbols);
        data.add_syscall(symbols);
        data
    }

    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn string(&mut self, text: &str) -> u64 {
        let address = self.end();
        self.bytes.extend(text.bytes());
        self.bytes.resize((self.bytes.len() + 1).next_multiple_of(WORD as usize), 0);
        address
    }

    fn words(&mut self, words: &[u64]) -> u64 {
        let address = self.end();
        for &word in words {
            self.pointers.extend((word.cast_signed() < 0).then_some(self.end()));
            self.bytes.extend(word.to_le_bytes());
        }
        address
    }

    /// Gives a pair of symbols to what has been added from `start` on.
    fn bound(&mut self, bounds: Bounds, start: u64) {
        self.symbols.push(Symbol { address: start, name: bounds.start.into() });
        self.symbols.push(Symbol { address: self.end(), name: bounds.end.into() });
    }

    fn add_tracepoints(&mut self, symbols: &SymbolTable) {
        let (mut events, mut branches) = (Vec::new(), Vec::new());
        for event in tracepoints() {
            let Some(function) = symbols.address(&function_of(event)) else { continue };
            let (system, name) = event.split_once(':').expect("an event has a system");
            let (system, name) = (self.string(system), self.string(name));
            let (class, tracepoint) = (self.words(&[system]), self.words(&[name, 0, 0, 0, 0, function]));
            events.push(self.words(&[class, tracepoint]));
            branches.push((function, tracepoint + KEY_OFFSET));
            self.callbacks.insert(function_of(event), tracepoint + CALLBACKS_OFFSET);
        }
        let table = self.words(&events);
        self.bound(linux::EVENT_TABLE, table);

        let table = self.end();
        for (branch, key) in branches {
            for (target, size) in [(branch, 4), (branch + assembler::TRACEPOINT_OFFSET, 4), (key, 8)] {
                self.bytes.extend(&target.wrapping_sub(self.end()).to_le_bytes()[..size]);
            }
        }
        self.bound(linux::JUMP_TABLE, table);
    }

    fn add_syscall(&mut self, symbols: &SymbolTable) {
        let Some((function, other)) = symbols.address(SYSCALL_FUNCTION).zip(symbols.address(SYSCALL_DISPATCHER)) else {
            return;
        };
        let address = self.words(&[&[other; MKDIR as usize][..], &[function, 0]].concat());
        self.symbols.push(Symbol { address, name: "sys_call_table".into() });

        let [types, names] = [["const char *", "umode_t"], ["pathname", "mode"]].map(|texts| {
            let strings = texts.map(|text| self.string(text));
            self.words(&strings)
        });
        let name = self.string("sys_mkdir");
        let metadata = self.words(&[name, 2, types, names]);
        let table = self.words(&[metadata]);
        self.bound(linux::SYSCALL_METADATA, table);
    }
}

/// Describes the structures above, and `sched_process_fork`, the only tracepoint whose arguments have types.
pub fn add_types(btf: &mut BtfWriter, task: u32) {
    let structures: [(_, &[_]); 5] = [
        ("tracepoint", &TRACEPOINT),
        ("trace_event_call", &EVENT),
        ("trace_event_class", &["system"]),
        ("static_key", &["entries"]),
        ("syscall_metadata", &METADATA),
    ];
    for (name, members) in structures {
        btf.structure(
            name,
            ANY_SIZE,
            &Vec::from_iter((0..).zip(members).map(|(index, name)| scalar(name, WORD * index))),
        );
    }
    btf.add("umode_t", kind::TYPEDEF, BtfWriter::INT, 0, &[]);

    let (data, task) = (btf.pointer(0), btf.pointer(task));
    let prototype = btf.prototype(0, &[("__data", data), ("parent", task), ("child", task)]);
    btf.add("__traceiter_sched_process_fork", kind::FUNCTION, prototype, 0, &[]);
    let callback = btf.pointer(prototype);
    btf.add("btf_trace_sched_process_fork", kind::TYPEDEF, callback, 0, &[]);

    let conventions = &ARCHITECTURE.get().conventions().syscalls;
    let arguments =
        (0..).zip(conventions.arguments).map(|(index, (name, _))| scalar(name, REGISTERS_ARGUMENTS + WORD * index));
    let others =
        conventions.compat_arguments.into_iter().flatten().filter(|name| !conventions.arguments.contains(name));
    let mut registers = Vec::from_iter(arguments.chain(others.map(|(name, _)| scalar(name, REGISTERS_UNUSED))));
    registers.push(scalar(conventions.number.0, REGISTERS_NUMBER));
    registers.extend(conventions.result.map(|(name, _)| scalar(name, REGISTERS_RESULT)));
    btf.structure("pt_regs", REGISTERS_SIZE, &registers);
}
