//! Random programs must rebuild to the trees that made them, on a model of x86's stacks and on one of a CPU with a link register.

use guestgraph_graph::builder::Stack;
use guestgraph_graph::replay::Style;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{Guest, repeatable};

/// All stacks overlap here, so that the builder cannot depend on the order of their addresses.
const STACK_TOP: u64 = 1 << 20;
/// The size of the registers that an interrupt saves on the stack.
const INTERRUPT_FRAME_LEN: u64 = 168;

#[derive(Clone, Debug)]
struct Function {
    /// This is `None` for a function with no site.
    name: Option<u8>,
    locals: u64,
    body: Vec<Action>,
    tail_call: Option<Box<Function>>,
    /// Whether it is left with no return, as by an exception's fix-up. It then makes no tail call.
    is_unwound: bool,
}

#[derive(Clone, Debug)]
enum Action {
    /// A call. There are only a few return addresses, so that loops happen.
    Call { return_address: u64, callee: Function },
    /// An interrupt, on the task's own stack or else at `stack_top` on an interrupt stack.
    Interrupt { stack_top: Option<u64>, handler: Function },
    /// A traced call in the middle of a context switch, at `slot` on the next task's stack.
    Switch { slot: u64 },
    /// A call of a routine that saves or restores registers. With a link register that may come before the function has a
    /// frame, and so return at the function's own slot.
    Helper,
}

impl Function {
    fn leaf(name: Option<u8>) -> Self {
        Self { name, locals: 0, body: Vec::new(), tail_call: None, is_unwound: false }
    }
}

fn function() -> impl Strategy<Value = Function> {
    let name = || prop::option::weighted(0.8, 0..4u8);
    let leaf = name().prop_map(Function::leaf);
    leaf.prop_recursive(6, 60, 4, move |inner| {
        let elsewhere = || STACK_TOP - 400..STACK_TOP + 400;
        let action = prop_oneof![
            6 => (0..2u64, inner.clone()).prop_map(|(return_address, callee)| Action::Call { return_address, callee }),
            1 => (prop::option::of(elsewhere()), inner.clone())
                .prop_map(|(stack_top, handler)| Action::Interrupt { stack_top, handler }),
            1 => elsewhere().prop_map(|slot| Action::Switch { slot }),
            1 => Just(Action::Helper),
        ];
        (
            name(),
            0..64u64,
            vec(action, 0..4),
            prop::option::weighted(0.3, inner.prop_map(Box::new)),
            prop::bool::weighted(0.05),
        )
            .prop_map(|(name, locals, body, tail_call, is_unwound)| Function {
                name,
                locals,
                body,
                tail_call,
                is_unwound,
            })
    })
}

#[derive(Clone, Copy)]
struct Context {
    stack: Stack,
    depth: u64,
    /// How many interrupts deep it is. Each level has a stack of its own.
    nesting: u64,
    irq: bool,
    /// Whether no traced frame has told the builder about the interrupt yet.
    announce_irq: bool,
}

enum Event {
    Enter { name: String, context: Context, slot: u64, return_address: u64 },
    Exit { stack: Stack, slot: u64, return_address: u64 },
}

#[derive(Debug, PartialEq)]
struct Expected {
    name: String,
    depth: u64,
    caller: String,
    irq: bool,
    inferred: bool,
}

#[derive(Default)]
struct Run {
    has_link_register: bool,
    events: Vec<Event>,
    expected: Vec<Expected>,
}

impl Run {
    /// Runs a function. If it `may_unwind` and does, this returns `true`, and its caller has to return at once. That is how the
    /// builder learns of it.
    fn call(
        &mut self,
        function: &Function,
        mut context: Context,
        slot: u64,
        return_address: u64,
        may_unwind: bool,
    ) -> bool {
        let index = self.expected.len();
        if let Some(name) = function.name.map(|name| format!("f{name}")) {
            let (caller, Context { depth, irq, .. }) = (format!("{return_address:#x}"), context);
            self.expected.push(Expected { name: name.clone(), depth, caller, irq, inferred: false });
            self.events.push(Event::Enter { name, context, slot, return_address });
            context = Context { depth: context.depth + 1, announce_irq: false, ..context };
        }
        let below = slot - 8 - function.locals;
        let exit = |slot, return_address| Event::Exit { stack: context.stack, slot, return_address };
        let mut has_caught = false;
        for action in &function.body {
            match action {
                _ if has_caught => break,
                Action::Call { return_address, callee } => {
                    has_caught = self.call(callee, context, below, *return_address, true)
                }
                Action::Interrupt { stack_top, handler } => {
                    let nesting = context.nesting + 1;
                    let stack = if stack_top.is_some() { Stack::Other(nesting) } else { context.stack };
                    let inside = Context { stack, nesting, irq: true, announce_irq: true, ..context };
                    self.call(handler, inside, stack_top.unwrap_or(below - INTERRUPT_FRAME_LEN), 0xe0, false);
                }
                Action::Switch { slot } => {
                    self.call(
                        &Function::leaf(Some(9)),
                        Context { stack: Stack::Other(u64::MAX), ..context },
                        *slot,
                        0x5c,
                        false,
                    );
                }
                Action::Helper => self.events.push(exit(if self.has_link_register { slot } else { below }, 0x77)),
            }
        }
        let is_left = may_unwind && function.is_unwound;
        let is_unwound = match &function.tail_call {
            Some(callee) if !is_left && !has_caught => self.call(callee, context, slot, return_address, may_unwind),
            _ => is_left,
        };
        if !is_left && (has_caught || function.tail_call.is_none()) {
            self.events.push(exit(slot, return_address));
        } else if is_unwound && function.name.is_some() {
            self.expected[index].inferred = true;
        }
        is_unwound
    }
}

/// Returns one pid's names and depths from `replay`'s text, following its braces and checking its indentation.
fn parse_replay(text: &str, pid: u32) -> Vec<(String, u64)> {
    let mut calls = Vec::new();
    let mut depth = 0;
    for line in text.lines() {
        let is_banner_or_arrow = line.contains("=>") || line.contains("==");
        if is_banner_or_arrow || !line.contains(&format!("sh-{pid}")) {
            continue;
        }
        let column = line.splitn(3, '|').nth(2).unwrap();
        if column.trim().starts_with('}') {
            depth -= 1;
        }
        assert_eq!(column.len() - column.trim_start().len(), 2 + 2 * depth as usize, "{line}");
        if let Some((name, _)) = column.trim().split_once("()") {
            calls.push((name.into(), depth));
        }
        if column.ends_with('{') {
            depth += 1;
        }
    }
    assert_eq!(depth, 0);
    calls
}

proptest! {
    #![proptest_config(repeatable(500))]

    #[test]
    fn interleaved_tasks_rebuild_to_their_own_trees(
        tasks in vec(vec(function(), 1..4), 1..5),
        slices in vec((0..4usize, 0..4u16, 1..12usize), 1..40),
        has_link_register: bool,
    ) {
        let start = Context { stack: Stack::Own, depth: 0, nesting: 0, irq: false, announce_irq: false };
        let mut expected = Vec::new();
        let mut queues = Vec::new();
        for syscalls in &tasks {
            let mut run = Run { has_link_register, ..Run::default() };
            for syscall in syscalls {
                run.call(syscall, start, STACK_TOP, 0x55, false);
            }
            expected.push(run.expected);
            queues.push(run.events.into_iter());
        }

        let mut guest = Guest::new();
        let to_the_end = (0..tasks.len()).map(|task| (task, 0, usize::MAX));
        for (task, cpu, events) in slices.iter().cycle().take(200).copied().chain(to_the_end) {
            guest.task = (task % tasks.len()) as u32;
            guest.cpu = cpu;
            for event in queues[task % tasks.len()].by_ref().take(events) {
                match event {
                    Event::Enter { name, context, slot, return_address } => {
                        guest.stack = context.stack;
                        guest.irq = context.announce_irq;
                        guest.enter(&name, slot, return_address);
                    }
                    Event::Exit { stack, mut slot, return_address } => {
                        guest.stack = stack;
                        if has_link_register {
                            slot = guest.builder.slot_of_return(&guest.next_position(slot), return_address);
                        }
                        guest.exit(slot);
                    }
                }
            }
        }
        prop_assert!(!guest.builder.any_open());

        let saved = guest.finish();
        let calls = saved.calls();
        let text = saved.replay(Style::default());
        prop_assert!(calls.iter().all(|call| call["open"] == false));
        for (task, expected) in (0..).zip(expected) {
            let own = || calls.iter().filter(|call| call["task"] == task);
            let number = |call: &serde_json::Value, field: &str| call[field].as_u64().unwrap();
            let string = |call: &serde_json::Value, field: &str| call[field].as_str().unwrap().to_owned();
            let found: Vec<Expected> = own()
                .map(|call| Expected {
                    name: string(call, "fn"),
                    depth: number(call, "depth"),
                    caller: string(call, "caller"),
                    irq: call["irq"] == true,
                    inferred: call["inferred"] == true,
                })
                .collect();
            prop_assert_eq!(&found, &expected);
            let names_and_depths: Vec<_> = expected.into_iter().map(|call| (call.name, call.depth)).collect();
            prop_assert_eq!(parse_replay(&text, 100 + task), names_and_depths);

            let outermost: u64 = own().filter(|call| call["depth"] == 0).map(|call| number(call, "dur_ns")).sum();
            prop_assert_eq!(own().map(|call| number(call, "self_ns")).sum::<u64>(), outermost);
        }
    }
}
