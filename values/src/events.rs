//! Plans the values of an event.
//!
//! An event's values are the arguments of its tracepoint. A few events also get the fields of the kernel's own event, which
//! tools such as Perfetto and KernelShark know them by.

use guestgraph_fetch::Operand;
use guestgraph_graph::value::{Column, ReadAt, Schema, Type, Value};
use guestgraph_guest::events::{Syscall, SyscallEntry};
use guestgraph_guest::tasks::{COMM_LEN, Layout};

use crate::describe::{Described, Describer};
use crate::expression::{CType, Term, parse};
use crate::reader::Node;
use crate::scope::{Locals, Problem, RESULT};
use crate::{MAX_MEMBERS, Reader, Reads, Request, Scope, syscalls};

/// Where an event is probed.
#[derive(Clone, Copy)]
pub enum EventSource<'a> {
    /// At a tracepoint's site, which has these [`guestgraph_guest::events::TracepointSite::words`].
    Tracepoint(&'a [Option<Operand>]),
    /// At the start of any system call.
    AnySyscallEntry(&'a SyscallEntry),
    /// At the end of any system call.
    AnySyscallExit,
    /// At the start of this one.
    SyscallEntry(&'a Syscall),
    /// At the end of this one.
    SyscallExit(&'a Syscall),
}

/// What is read for an event at one of its sites.
pub struct EventValues {
    /// The schema, which is the same at each site.
    pub schema: Schema,
    /// The reader for each of the schema's columns.
    pub readers: Vec<Reader>,
    /// The expressions that are left out, and what had to be assumed of the others.
    pub problems: Vec<Problem>,
}

/// One of the fields of the kernel's own event.
struct Field {
    name: &'static str,
    /// The expressions that it is made from. Where releases differ, `|` separates the alternatives.
    inputs: &'static [&'static str],
    /// Makes its text from their values. Without this, it is the value of the only one.
    derive: Option<fn(&[Value]) -> Value>,
}

const fn field(name: &'static str, inputs: &'static [&'static str]) -> Field {
    Field { name, inputs, derive: None }
}

const fn derived(name: &'static str, inputs: &'static [&'static str], derive: fn(&[Value]) -> Value) -> Field {
    Field { name, inputs, derive: Some(derive) }
}

/// The names of some events, how ftrace prints them, and their fields. Arguments are named by position, which does not change.
const OWN_FIELDS: &[(&[&str], &str, &[Field])] = &[
    (
        &["sched:sched_switch"],
        "prev_comm=%s prev_pid=%d prev_prio=%d prev_state=%s ==> next_comm=%s next_pid=%d next_prio=%d",
        &[
            field("prev_comm", &["arg2->comm"]),
            field("prev_pid", &["arg2->pid"]),
            field("prev_prio", &["arg2->prio"]),
            derived("prev_state", &["arg1", "arg4|arg2->__state|arg2->state", "arg2->exit_state"], task_state),
            field("next_comm", &["arg3->comm"]),
            field("next_pid", &["arg3->pid"]),
            field("next_prio", &["arg3->prio"]),
        ],
    ),
    (
        &["sched:sched_waking", "sched:sched_wakeup"],
        "comm=%s pid=%d prio=%d target_cpu=%03d",
        &[
            field("comm", &["arg1->comm"]),
            field("pid", &["arg1->pid"]),
            field("prio", &["arg1->prio"]),
            field("target_cpu", &["arg1->thread_info.cpu|arg1->cpu|0"]),
        ],
    ),
    (
        &["sched:sched_process_fork"],
        "comm=%s pid=%d child_comm=%s child_pid=%d",
        &[
            field("comm", &["arg1->comm"]),
            field("pid", &["arg1->pid"]),
            field("child_comm", &["arg2->comm"]),
            field("child_pid", &["arg2->pid"]),
        ],
    ),
    (
        &["sched:sched_process_exec"],
        "filename=%s pid=%d old_pid=%d",
        &[field("filename", &["arg3->filename"]), field("pid", &["arg1->pid"]), field("old_pid", &["arg2"])],
    ),
    (
        &["sched:sched_process_exit"],
        "comm=%s pid=%d prio=%d",
        &[field("comm", &["arg1->comm"]), field("pid", &["arg1->pid"]), field("prio", &["arg1->prio"])],
    ),
    (&["irq:irq_handler_entry"], "irq=%d name=%s", &[field("irq", &["arg1"]), field("name", &["arg2->name"])]),
    (&["irq:irq_handler_exit"], "irq=%d ret=%s", &[field("irq", &["arg1"]), derived("ret", &["arg3"], irq_result)]),
    (
        &["irq:softirq_raise", "irq:softirq_entry", "irq:softirq_exit"],
        "vec=%d [action=%s]",
        &[field("vec", &["arg1"]), derived("action", &["arg1"], softirq_name)],
    ),
    (
        &["raw_syscalls:sys_enter"],
        "NR %d (%x, %x, %x, %x, %x, %x)",
        &[
            field("id", &["id"]),
            field("arg0", &["args0"]),
            field("arg1", &["args1"]),
            field("arg2", &["args2"]),
            field("arg3", &["args3"]),
            field("arg4", &["args4"]),
            field("arg5", &["args5"]),
        ],
    ),
    (&["raw_syscalls:sys_exit"], "NR %d = %d", &[field("id", &["id"]), field("ret", &["ret"])]),
    (&["module:module_load"], "%s %s", &[field("name", &["arg1->name"]), derived("taints", &["arg1->taints"], taints)]),
];

/// Returns the names of the fields of the kernel's own event, as far as those are recorded.
pub fn own_field_names(event: &str) -> impl Iterator<Item = &'static str> {
    let found = OWN_FIELDS.iter().find(|(names, ..)| names.contains(&event));
    found.into_iter().flat_map(|(.., fields)| fields.iter().map(|field| field.name))
}

/// The letter that ftrace prints for a task that is switched out, given whether that is a preemption and its two states.
fn task_state(values: &[Value]) -> Value {
    /// The letter for each bit of `TASK_REPORT`, from bit 0 up.
    const LETTERS: [&str; 7] = ["S", "D", "T", "t", "X", "Z", "P"];
    const TASK_REPORT: u64 = 0x7f;
    const TASK_IDLE: u64 = 0x402;
    /// `TASK_RTLOCK_WAIT` and `TASK_FROZEN` are reported as uninterruptible sleep.
    const REPORTED_AS_UNINTERRUPTIBLE: u64 = 0x9000;

    let &[Value::Number(preempts), Value::Number(state), Value::Number(exit_state)] = values else {
        return Value::Unknown;
    };
    Value::text(match ((state | exit_state) & TASK_REPORT).checked_ilog2() {
        _ if preempts != 0 => "R+",
        _ if state & TASK_IDLE == TASK_IDLE => "I",
        _ if state & REPORTED_AS_UNINTERRUPTIBLE != 0 => "D",
        Some(highest_bit) => LETTERS[highest_bit as usize],
        None => "R",
    })
}

fn irq_result(values: &[Value]) -> Value {
    values[0].number().map_or(Value::Unknown, |result| Value::text(if result == 0 { "unhandled" } else { "handled" }))
}

fn softirq_name(values: &[Value]) -> Value {
    const NAMES: [&str; 10] =
        ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];
    values[0].number().and_then(|vector| NAMES.get(vector as usize)).map_or(Value::Unknown, Value::text)
}

fn taints(values: &[Value]) -> Value {
    /// The letter for each taint bit, from bit 0 up.
    const LETTERS: &str = "PFSRMBUDAWCIOELKXTN";
    let letters = |bits: u64| {
        String::from_iter(LETTERS.char_indices().filter(|(bit, _)| bits >> bit & 1 != 0).map(|(_, letter)| letter))
    };
    values[0].number().map_or(Value::Unknown, |bits| Value::text(letters(bits)))
}

impl Scope<'_> {
    fn event_locals(&self, name: &str, source: EventSource<'_>) -> Option<Locals> {
        let pointer_to_registers = || self.c_types().pointer_to("pt_regs");
        let (all, arch, long) = (self.kernel.syscalls(), self.kernel.arch(), self.c_types().long());
        Some(match source {
            EventSource::Tracepoint(words) => {
                let short_name = name.split_once(':').map_or(name, |(_, name)| name);
                let prototype = self.types.and_then(|types| types.of_tracepoint(short_name));
                let word = |index: usize| words.get(index).cloned().flatten();
                let mut locals = Locals::new(arch.data_model(), prototype.as_ref(), word, 0..arch.argument_count());
                // A callback's first parameter is its own data.
                locals.parameters.drain(..locals.parameters.len().min(1));
                locals.number_unnamed();
                locals
            }
            EventSource::AnySyscallEntry(entry) => {
                let (all, registers) = all.map(|all| (all, all.registers_at_entry.clone()))?;
                // These are shown in hex, where the sign of a shorter word must not be extended.
                let size = arch.data_model().word_size as u8;
                let word_type = CType::Integer { size, is_signed: usize::from(size) == size_of::<u64>() };
                let arguments = (0..).zip(all.arguments(&registers, entry.abi));
                Locals {
                    others: arguments
                        .map(|(index, word)| Term::word(&format!("args{index}"), word_type.clone(), word))
                        .collect(),
                    parameters: vec![
                        Term::word("regs", pointer_to_registers(), registers.clone()),
                        Term::word("id", long.clone(), all.number(&registers)),
                    ],
                    result: None,
                }
            }
            EventSource::AnySyscallExit => {
                let (all, registers) = all.map(|all| (all, &all.saved_registers))?;
                let result = |name| Term::word(name, long.clone(), all.result(registers));
                Locals {
                    parameters: vec![Term::word("regs", pointer_to_registers(), registers.clone()), result("ret")],
                    others: vec![Term::word("id", long.clone(), all.number(registers)), result(RESULT)],
                    result: None,
                }
            }
            EventSource::SyscallEntry(syscall) => {
                Locals { result: None, ..syscalls::locals(self, all?, syscall, &all?.registers_at_entry) }
            }
            EventSource::SyscallExit(syscall) => {
                let (all, registers) = all.map(|all| (all, &all.saved_registers))?;
                let Locals { parameters, mut others, .. } = syscalls::locals(self, all, syscall, registers);
                others.extend(parameters.into_iter().chain([Term::word(RESULT, long.clone(), all.result(registers))]));
                Locals {
                    parameters: vec![Term::word("ret", long.clone(), all.result(registers))],
                    others,
                    result: None,
                }
            }
        })
    }

    /// Plans the values of the event `name` at one of its sites, with whatever `requests` name.
    pub fn event_values(
        &self,
        name: &str,
        source: EventSource<'_>,
        requests: &[&Request],
        reads: &mut Reads,
    ) -> EventValues {
        let locals = self.event_locals(name, source).unwrap_or_default();
        let mut values = EventValues { schema: Schema::new(name), readers: Vec::new(), problems: Vec::new() };
        let EventValues { schema, readers, problems } = &mut values;
        let mut add = |columns: &mut Vec<Column>, name: &str, (kind, node): Described| {
            columns.push(Column::new(name, kind, ReadAt::Entry));
            readers.push(Reader(node));
        };

        let describer = &mut Describer::new(*self, reads);
        if let Some((_, format, fields)) = OWN_FIELDS.iter().find(|(names, ..)| names.contains(&name)) {
            schema.format = (*format).into();
            for field in *fields {
                add(&mut schema.fields, field.name, own_field(describer, self.kernel.tasks(), field, &locals));
            }
        }
        let parameters = match source {
            EventSource::SyscallEntry(syscall) => {
                schema.syscall = Some(syscalls::describe(self.kernel, syscall, locals.parameters.len()));
                syscalls::inputs(describer, syscall, &locals.parameters)
            }
            _ => (0..locals.parameters.len()).map(|index| parameter(describer, &locals.parameters, index)).collect(),
        };
        for (term, described) in locals.parameters.iter().zip(parameters) {
            add(&mut schema.parameters, &term.name, described);
        }
        for fetched in self.fetch(requests, &locals, problems) {
            if schema.parameters.iter().all(|column| column.name != fetched.text) {
                add(&mut schema.fetched, fetched.text, describer.value(&fetched.term));
            }
        }
        values
    }
}

fn parameter(describer: &mut Describer<'_, '_>, parameters: &[Term], index: usize) -> Described {
    let term = &parameters[index];
    describer.parameter(term, parameters.get(index + 1)).unwrap_or_else(|| describer.plain(term, &mut { MAX_MEMBERS }))
}

/// Reads what needs no types of a field's `input`: an argument that is an `int`, and the pid and the name of a task.
fn untyped_input(describer: &mut Describer<'_, '_>, tasks: &Layout, input: &str, locals: &Locals) -> Option<Described> {
    const INT: CType = CType::Integer { size: 4, is_signed: true };
    let (argument, member) = input.split_once("->").unwrap_or((input, ""));
    let word = describer.types.operand(locals.find(argument)?)?;
    let offsets = tasks.identity_offsets();
    Some(match member {
        "" => describer.value(&Term::word(argument, INT, word)),
        "pid" => describer.value(&Term::in_memory(member, INT, word.plus(offsets?.0))),
        "comm" => {
            let name = Term::in_memory(member, CType::Char, word.plus(offsets?.1));
            describer.array(&name, &CType::Char, COMM_LEN as u32, &mut { MAX_MEMBERS })
        }
        _ => return None,
    })
}

fn own_field(describer: &mut Describer<'_, '_>, tasks: &Layout, field: &Field, locals: &Locals) -> Described {
    let types = describer.types;
    let evaluate = |text: &str| {
        let expression = parse(text).expect("the expression is well formed");
        types.evaluate(&expression, expression.root().map_or(Some(&Term::NOTHING), |name| locals.find(name))?).ok()
    };
    let is_untyped = locals.parameters.iter().any(|parameter| parameter.ty == CType::Raw);
    let mut inputs = field.inputs.iter().map(|input| {
        let described = if is_untyped {
            untyped_input(describer, tasks, input, locals)
        } else {
            input.split('|').find_map(evaluate).map(|term| describer.value(&term))
        };
        described.unwrap_or((Type::Unreadable, Node::Unknown))
    });
    match field.derive {
        Some(derive) => (Type::String, Node::Derived(derive, inputs.map(|(_, node)| node).collect())),
        None => inputs.next().expect("a field has an input"),
    }
}
