//! Follows every way through a function's code that agrees with what a trace shows of one call.
//!
//! The search starts after the last recorded call, or at the oldest recorded branch. It follows the constants in registers, and
//! that call's result. A way is dropped if it makes another recorded call, takes a branch that those numbers rule out, or ends
//! at another exit or with another result.

use guestgraph_graph::Outcome;
use guestgraph_guest::{Function, ObjectCode, Target};
use rustc_hash::FxHashSet;

use crate::Dwarf;
use crate::arch::{self, Condition, Effect, Flow, Instruction, KEPT_BY_CALLS, REGISTERS, RESULT, sign_extended};
use crate::body::{Body, STACK_CHECK_FAILURE};

/// The search gives up after this many forks.
const MAX_STATES: usize = 4096;
/// The lowest number that tells errors from other results.
const ERRORS_START: i64 = -4096;

/// How a call left its function.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit<'a> {
    Unknown,
    /// Through its own instruction at this address.
    At(u64),
    /// By a jump, which led to the recorded function of this name if there is one.
    TailCall(Option<&'a str>),
}

/// A [`guestgraph_graph::Trail`], by the addresses of the code.
pub struct Evidence<'a> {
    pub last_call: Option<(u64, Option<Outcome>)>,
    pub branches: Vec<(u64, u64)>,
    pub exit: Exit<'a>,
    pub result: Option<Outcome>,
    /// Says whether the trace would have a call of this function.
    pub would_record: &'a dyn Fn(&str, Option<&Function>) -> bool,
}

/// The instruction that has put a constant in a register.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub address: u64,
    /// Whether no decision and no statement has come since.
    pub is_latest: bool,
    /// Whether other ways had joined this one since its last decision.
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Known {
    value: u64,
    /// Otherwise the value only stands for its [`Outcome`].
    is_exact: bool,
    origin: Option<Origin>,
}

impl Known {
    fn of(outcome: Outcome) -> Option<Self> {
        let (value, is_exact) = match outcome {
            Outcome::Exactly(value) => (value, true),
            Outcome::Positive => (2, false),
            Outcome::Pointer => (1 << 63, false),
            Outcome::Other => return None,
        };
        Some(Self { value, is_exact, origin: None })
    }

    /// Whether the value's low `size` bytes are as good as all of it.
    fn survives(self, size: u8) -> bool {
        self.is_exact || size == 8 || (size == 4 && Outcome::of(self.value) == Outcome::Positive)
    }
}

/// What a way has passed in the source, since its last decision.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Story {
    /// The address of the last conditional branch that has a line of the function's body.
    pub decision: Option<u64>,
    /// The line of the last statement since then.
    pub statement: Option<u32>,
    /// The line of the statement or of the decision before that one.
    pub previous: Option<u32>,
    /// Whether that statement has made a call.
    pub has_called: bool,
    /// Whether the result's register still holds the result of that call.
    pub result_is_callees: bool,
    /// Whether a later statement may have gone unseen.
    pub is_blurred: bool,
    /// Whether other ways have joined this one.
    pub is_joined: bool,
}

/// The end of one way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ending {
    pub story: Story,
    /// Where the result was set, if it is a constant.
    pub origin: Option<Origin>,
    /// The address of the jump, for a tail call.
    pub tail_call: Option<u64>,
    /// Whether the way is known to give the recorded result, or to reach the recorded callee.
    pub is_confirmed: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    address: u64,
    has_jumped: bool,
    /// How many of the recorded branches have been taken.
    branches_taken: usize,
    registers: [Option<Known>; REGISTERS],
    /// The numbers that were compared last, and their size.
    compared: Option<(i64, i64, u8)>,
    story: Story,
}

impl State {
    fn at(address: u64) -> Self {
        Self {
            address,
            has_jumped: false,
            branches_taken: 0,
            registers: [None; REGISTERS],
            compared: None,
            story: Story::default(),
        }
    }

    fn jumped_to(&self, address: u64) -> Self {
        Self { address, has_jumped: true, ..self.clone() }
    }

    fn age_constants(&mut self) {
        self.registers
            .iter_mut()
            .flatten()
            .filter_map(|known| known.origin.as_mut())
            .for_each(|origin| origin.is_latest = false);
    }

    fn forget(&mut self, registers: u32) {
        (0..REGISTERS).filter(|number| registers >> number & 1 != 0).for_each(|number| self.registers[number] = None);
    }

    fn execute(&mut self, instruction: &Instruction) {
        let before = self.registers;
        self.forget(instruction.written);
        self.story.result_is_callees &= instruction.written >> RESULT & 1 == 0;
        self.compared = self.compared.filter(|_| !instruction.writes_flags);
        match instruction.effect {
            Effect::Set { to, value } => {
                let origin = Origin { address: self.address, is_latest: true, is_shared: self.story.is_joined };
                // Any other constant is an argument more often than a result, and would only make more states.
                let is_wanted =
                    KEPT_BY_CALLS >> to & 1 != 0 || to == RESULT || matches!(Outcome::of(value), Outcome::Exactly(_));
                self.registers[to] = is_wanted.then_some(Known { value, is_exact: true, origin: Some(origin) });
            }
            Effect::Copy { to, from, size, extends_sign } => {
                self.registers[to] = before[from].filter(|known| known.survives(size)).map(|known| {
                    let extended = sign_extended(known.value, size).cast_unsigned();
                    Known {
                        value: if extends_sign { extended } else { extended & u64::MAX >> (64 - 8 * size) },
                        ..known
                    }
                });
            }
            Effect::Compare { register, size, with } => {
                let decides =
                    |known: &Known| known.survives(size) && (known.is_exact || (ERRORS_START..=0).contains(&with));
                self.compared =
                    before[register].filter(decides).map(|known| (sign_extended(known.value, size), with, size));
            }
            Effect::Choose => self.story.is_blurred = true,
            Effect::None => {}
        }
    }

    fn holds(&self, condition: Condition) -> Option<bool> {
        let (left, right, size) = self.compared?;
        Some(match condition {
            Condition::Equal => left == right,
            Condition::Below => left.cast_unsigned() < right.cast_unsigned(),
            Condition::Above => left.cast_unsigned() > right.cast_unsigned(),
            Condition::Less => left < right,
            Condition::Greater => left > right,
            Condition::Negative => sign_extended(left.wrapping_sub(right).cast_unsigned(), size) < 0,
            Condition::Unknown => return None,
        })
    }
}

pub struct Search<'a> {
    code: &'a ObjectCode,
    dwarf: &'a Dwarf,
    body: &'a Body,
    evidence: &'a Evidence<'a>,
    waiting: Vec<State>,
    seen: FxHashSet<State>,
    pub endings: Vec<Ending>,
    /// Whether every way has been followed to its end.
    pub is_complete: bool,
}

impl<'a> Search<'a> {
    pub fn run(code: &'a ObjectCode, dwarf: &'a Dwarf, body: &'a Body, evidence: &'a Evidence<'a>) -> Self {
        let mut search = Self {
            code,
            dwarf,
            body,
            evidence,
            waiting: Vec::new(),
            seen: FxHashSet::default(),
            endings: Vec::new(),
            is_complete: true,
        };
        let mut start = State::at(body.start);
        if let Some(&(from, _)) = evidence.branches.first() {
            start = State::at(from);
            start.story.is_joined = true;
        } else if let Some((address, outcome)) = evidence.last_call {
            start = State::at(address);
            start.registers[RESULT] = outcome.and_then(Known::of);
            (start.story.has_called, start.story.result_is_callees) = (true, true);
            start.story.statement = body.own_line(dwarf, address - 1);
        }
        search.fork(start);
        while let Some(state) = search.waiting.pop() {
            search.follow(state);
        }
        search
    }

    fn fork(&mut self, state: State) {
        self.is_complete &= self.seen.len() < MAX_STATES;
        if self.seen.len() < MAX_STATES && self.seen.insert(state.clone()) {
            self.waiting.push(state);
        }
    }

    /// Notes the statements that begin where `state` is.
    fn arrive(&self, state: &mut State) {
        let entrances = self.body.entrances(state.address);
        state.story.is_joined |= entrances.is_join();
        for &line in self.body.statements_at(state.address) {
            // A statement that has no instruction may be the last before this place, and so not be on a way that jumps here.
            if state.has_jumped
                && entrances.has_fallthrough
                && self.body.own_line(self.dwarf, state.address) != Some(line)
            {
                state.story.is_blurred = true;
            } else if state.story.statement != Some(line) {
                let decision = state.story.decision.and_then(|address| self.body.own_line(self.dwarf, address));
                let previous = state.story.statement.or(decision);
                let Story { decision, is_joined, .. } = state.story;
                state.story = Story { statement: Some(line), previous, decision, is_joined, ..Story::default() };
                state.age_constants();
            }
        }
        state.has_jumped = false;
    }

    /// Goes on until the way forks or ends.
    fn follow(&mut self, mut state: State) {
        while let Some(instruction) = arch::decode(self.code.bytes_from(state.address), state.address) {
            self.arrive(&mut state);
            state.execute(&instruction);
            let recorded = self.evidence.branches.get(state.branches_taken).filter(|(from, _)| *from == state.address);
            if let Flow::Branch(..) | Flow::Switch = instruction.flow
                && self.body.own_line(self.dwarf, state.address).is_some()
            {
                state.story = Story { decision: Some(state.address), ..Story::default() };
                state.age_constants();
            }
            if let Some(&(_, to)) = recorded {
                return self.fork(State { branches_taken: state.branches_taken + 1, ..state.jumped_to(to) });
            }
            if !self.pass(&mut state, &instruction) {
                return;
            }
            state.address = instruction.next;
            // A call that never returns can be the last instruction.
            if !self.body.contains(state.address) {
                return;
            }
        }
    }

    /// Follows the instruction wherever else it may lead, and returns whether the next one may run.
    fn pass(&mut self, state: &mut State, instruction: &Instruction) -> bool {
        let may_branch = self.evidence.branches.is_empty();
        let detour = self.code.detours.get(&state.address).filter(|_| may_branch);
        if let Some(&to) = detour {
            self.fork(state.jumped_to(to));
        }
        match instruction.flow {
            Flow::Next => true,
            Flow::Return => {
                self.end(state, None);
                false
            }
            // A static branch may have been patched out since the kernel was built.
            Flow::Jump(Some(_)) if self.code.detours.contains_key(&state.address) => true,
            Flow::Jump(target) => {
                self.jump(state, target);
                false
            }
            Flow::Switch => {
                self.is_complete &= !may_branch;
                self.jump(state, None);
                false
            }
            Flow::Branch(condition, wanted, target) => {
                let is_taken = state.holds(condition).map(|holds| holds == wanted);
                if is_taken != Some(false) {
                    self.jump(state, Some(target));
                }
                is_taken != Some(true)
            }
            Flow::Call(target) => match target.map(|target| self.code.target(target)) {
                Some(Target::Mcount) => true,
                Some(Target::Function(STACK_CHECK_FAILURE, _)) => false,
                Some(Target::Function(name, own)) if may_branch && (self.evidence.would_record)(name, own) => false,
                _ => {
                    state.forget(!KEPT_BY_CALLS);
                    state.compared = None;
                    (state.story.has_called, state.story.result_is_callees) = (true, true);
                    true
                }
            },
        }
    }

    fn jump(&mut self, state: &State, target: Option<u64>) {
        match target.map(|address| (address, self.code.target(address))) {
            Some((address, Target::Inside)) if self.body.contains(address) => {
                if self.evidence.branches.is_empty() {
                    self.fork(state.jumped_to(address));
                }
            }
            // An alternative is patched in here at boot.
            Some((_, Target::Inside)) => self.is_complete = false,
            Some((_, Target::Return)) => self.end(state, None),
            other => self.end(state, Some(other.map_or(Target::Unknown, |(_, target)| target))),
        }
    }

    /// Notes a way that returns here, or that leaves by a jump to `callee`, unless the trace rules that out.
    fn end(&mut self, state: &State, callee: Option<Target<'_>>) {
        let Evidence { exit, result, would_record, ref branches, .. } = *self.evidence;
        let known = state.registers[RESULT].filter(|_| callee.is_none());
        let agrees = match (exit, callee) {
            _ if state.branches_taken < branches.len() => Some(false),
            (Exit::At(address), _) if address != state.address => Some(false),
            (Exit::TailCall(_), None) => Some(false),
            (Exit::TailCall(Some(recorded)), Some(Target::Function(name, _))) if name == recorded => Some(true),
            (_, Some(Target::Function(name, own))) if would_record(name, own) => Some(false),
            _ => known.zip(result).map(|(known, result)| Outcome::of(known.value) == result),
        };
        let ending = Ending {
            story: state.story,
            origin: known.and_then(|known| known.origin),
            tail_call: callee.map(|_| state.address),
            is_confirmed: agrees == Some(true),
        };
        if agrees != Some(false) && !self.endings.contains(&ending) {
            self.endings.push(ending);
        }
    }
}
