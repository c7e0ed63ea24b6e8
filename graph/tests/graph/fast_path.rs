//! The builder's fast path must write exactly the records that its general path writes.

use guestgraph_graph::builder::{EncodedCall, Sink, Stack};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{Guest, repeatable};

const ROOT: &str = "root";
const HIDDEN_ROOT: &str = "hidden_root";

#[derive(Clone, Debug)]
enum Step {
    Enter {
        name: &'static str,
        slot: u64,
        return_address: u64,
        irq: bool,
    },
    Exit {
        slot: u64,
    },
    /// A return on a CPU with a link register.
    ExitTo {
        slot: u64,
        return_address: u64,
    },
    /// The steps that follow are on an interrupt stack, or on the task's own again.
    ChangeStack(Stack),
    Switch {
        task: u32,
        cpu: u16,
    },
}

fn step() -> impl Strategy<Value = Step> {
    // With so few slots and return addresses, tail calls and missed returns are common.
    let slot = || 0..6u64;
    let name = prop::sample::select(&[ROOT, HIDDEN_ROOT, "callee"]);
    let return_address = || prop::sample::select(&[1, u64::MAX]);
    prop_oneof![
        10 => (name, slot(), return_address(), prop::bool::weighted(0.1))
            .prop_map(|(name, slot, return_address, irq)| Step::Enter { name, slot, return_address, irq }),
        4 => slot().prop_map(|slot| Step::Exit { slot }),
        4 => (slot(), return_address()).prop_map(|(slot, return_address)| Step::ExitTo { slot, return_address }),
        2 => prop::sample::select(&[Stack::Own, Stack::Own, Stack::Other(1), Stack::Other(2)]).prop_map(Step::ChangeStack),
        1 => (1..3u32, 0..2u16).prop_map(|(task, cpu)| Step::Switch { task, cpu }),
    ]
}

impl Guest {
    fn run_on_general_path(&mut self, step: &Step) {
        match *step {
            Step::Enter { name, slot, return_address, irq } => {
                self.irq = irq;
                self.enter(name, slot, return_address);
                self.irq = false;
            }
            Step::Exit { slot } => self.exit(slot),
            Step::ExitTo { slot, return_address } => {
                self.exit(self.builder.slot_of_return(&self.next_position(slot), return_address));
            }
            Step::ChangeStack(stack) => self.stack = stack,
            Step::Switch { task, cpu } => {
                self.task = task;
                self.cpu = cpu;
            }
        }
    }

    /// Returns `false` if the fast path declines `step`.
    fn try_fast_path(&mut self, step: &Step) -> bool {
        let (call, slot) = match *step {
            Step::Enter { name, slot, return_address, irq } if name != HIDDEN_ROOT => {
                let (site, is_root) = (self.site(name), self.is_root(name));
                let symbols = (self.sink.function(site), self.sink.caller(return_address));
                (EncodedCall::new(site, return_address, is_root, symbols, &mut self.sink.writer).zip(Some(irq)), slot)
            }
            Step::Exit { slot } | Step::ExitTo { slot, .. } => (None, slot),
            _ => return false,
        };
        let at = self.next_position(slot);
        if self.builder.innermost(at.task).map_or(Stack::Own, |(stack, _)| stack) != at.stack {
            return false;
        }
        let identity = self.identity();
        let Some(mut fast_path) = self.builder.fast_path(&at, identity, &mut self.sink.writer) else { return false };
        let is_handled = match call {
            Some((call, irq)) => fast_path.enter(&call, slot, irq, at.time, 0),
            None if let Step::ExitTo { return_address, .. } = *step => {
                fast_path.exit_to(slot, return_address, at.time, 0).is_some()
            }
            None => fast_path.exit(slot, at.time, 0).is_some(),
        };
        if is_handled {
            self.time = at.time.0;
        }
        is_handled
    }
}

fn guest(max_depth: Option<usize>) -> Guest {
    let mut guest = Guest::with_depth(max_depth);
    guest.roots = vec![ROOT, HIDDEN_ROOT];
    guest.hidden = vec![HIDDEN_ROOT];
    guest
}

#[test]
fn fast_path_handles_ordinary_calls_and_tail_calls() {
    let mut guest = guest(None);
    guest.enter(ROOT, 100, 1);
    let enter = Step::Enter { name: "callee", slot: 90, return_address: 2, irq: false };
    for step in [enter.clone(), enter, Step::Exit { slot: 90 }, Step::Exit { slot: 100 }] {
        assert!(guest.try_fast_path(&step), "{step:?}");
    }
    assert!(!guest.builder.any_open());
    assert_eq!(guest.finish().outline(), "root .callee ..callee");
}

proptest! {
    #![proptest_config(repeatable(200))]

    #[test]
    fn both_paths_write_the_same_trace(steps in vec(step(), 1..200), max_depth in prop::option::of(1..4usize)) {
        let mut general = guest(max_depth);
        let mut fast = guest(max_depth);
        for step in &steps {
            general.run_on_general_path(step);
            if !fast.try_fast_path(step) {
                fast.run_on_general_path(step);
            }
            prop_assert_eq!(fast.builder.open_frames(), general.builder.open_frames());
        }
        // The fast path numbers a call site even if it then declines the call, so the files themselves can differ.
        prop_assert_eq!(fast.finish().calls(), general.finish().calls());
    }
}
