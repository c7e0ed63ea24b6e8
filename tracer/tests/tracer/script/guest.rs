//! A guest that makes the calls that a test asks for, and runs into whatever probes are armed on its way.

use std::collections::HashMap;
use std::sync::RwLockWriteGuard;
use std::time::{Duration, Instant};

use guestgraph_graph::branch::{Source, Transfer};
use guestgraph_graph::{MemoryFile, Nanos, Origin, Trace};
use guestgraph_guest::testing::{self, FakeMemory, FakeModule, FakeTask, HARDIRQ_COUNT, irq_stack_top};
use guestgraph_guest::{HookKind, Kernel};
use guestgraph_tracer::{
    BranchRecord, BranchTracers, Callee, EntryHit, FetchPoint, Fetched, HitKind, HitTask, ProbeForm, ProbeKind,
    RecipeId, Step, TakenBranch, Target, Tracer, stored_identity,
};

use super::Recorded;
use super::start::SLIDE;
use super::target::{BufferedHit, Continuation, ScriptedTarget, ScriptedVcpu};

/// The guest's clock goes on by this much at each probe.
const TICK: Duration = Duration::from_micros(1);
/// The distance between the slots of a caller and its callee.
const FRAME_SIZE: u64 = 64;
const CALL_LENGTH: u8 = 5;
const WORD_SIZE: u64 = 8;

/// The addresses at which a function runs.
#[derive(Clone, Copy)]
struct Function {
    entry: u64,
    exit: u64,
    /// The address that its callees return to.
    after_call: u64,
}

#[derive(Clone, Copy)]
struct Frame {
    function: Function,
    slot: u64,
}

pub struct Guest {
    pub tracer: Tracer<'static, ScriptedTarget>,
    kernel: &'static Kernel,
    file: MemoryFile,
    epoch: Instant,
    clock: Duration,
    /// The functions of the modules that have been loaded.
    module_functions: HashMap<String, Function>,
    /// The vCPU that the script is speaking of.
    cpu: u16,
    /// The task of each vCPU.
    running: HashMap<u16, FakeTask>,
    /// The open frames of each task, by pid.
    frames: HashMap<u32, Vec<Frame>>,
    /// The arguments of the calls from here on.
    pub arguments: [u64; 6],
    /// The result of the returns from here on.
    pub result: u64,
    /// How many times a probe has stopped the guest.
    pub trap_count: usize,
}

impl Guest {
    pub(super) fn new(kernel: &'static Kernel, mut tracer: Tracer<'static, ScriptedTarget>, file: MemoryFile) -> Self {
        let mut guest = Self {
            epoch: tracer.output_and_log().0.epoch(),
            tracer,
            kernel,
            file,
            clock: Duration::ZERO,
            module_functions: HashMap::new(),
            cpu: 0,
            running: HashMap::new(),
            frames: HashMap::new(),
            arguments: [0; 6],
            result: 0,
            trap_count: 0,
        };
        guest.switch_to(&FakeTask::new(1, "sh"));
        guest
    }

    pub fn target(&mut self) -> &mut ScriptedTarget {
        self.tracer.target_mut()
    }

    pub fn memory(&self) -> RwLockWriteGuard<'_, FakeMemory> {
        self.tracer.target().memory.0.write().unwrap()
    }

    fn function(&self, name: &str) -> Function {
        self.module_functions.get(name).copied().unwrap_or_else(|| Function {
            entry: testing::entry_site(self.kernel, name) + SLIDE,
            exit: testing::exit_site(self.kernel, name) + SLIDE,
            after_call: testing::return_address_in(self.kernel, name) + SLIDE,
        })
    }

    /// Returns the address at which the function `name` starts, which is that of its mcount site.
    pub fn address_of(&self, name: &str) -> u64 {
        self.function(name).entry
    }

    pub fn entry_probe(&self, name: &str) -> Option<ProbeForm> {
        self.tracer.target().armed_at(self.function(name).entry)
    }

    pub fn exit_probe(&self, name: &str) -> Option<ProbeForm> {
        self.tracer.target().armed_at(self.function(name).exit)
    }

    /// Makes the rest of the script speak of this vCPU.
    pub fn on_cpu(&mut self, cpu: u16) -> &mut Self {
        self.cpu = cpu;
        self
    }

    /// Makes `task` the vCPU's current task, with no call.
    pub fn switch_to(&mut self, task: &FakeTask) -> &mut Self {
        self.memory().write_task(task);
        self.memory().set_current(self.cpu, task);
        self.memory().set_preempt_count(self.cpu, 0);
        self.running.insert(self.cpu, task.clone());
        self
    }

    /// Switches to `task`, and makes the call with which Linux ends each context switch.
    pub fn schedule(&mut self, task: &FakeTask) -> &mut Self {
        if let Some(previous) = self.running.get(&self.cpu) {
            self.arguments[0] = previous.address;
        }
        self.switch_to(task).leaf("finish_task_switch")
    }

    fn open_frames(&mut self) -> &mut Vec<Frame> {
        self.frames.entry(self.running[&self.cpu].pid).or_default()
    }

    /// Pushes a frame at `slot`, or else just below the innermost one.
    fn push_frame(&mut self, function: Function, slot: Option<u64>, return_address: Option<u64>) -> Frame {
        let caller = self.open_frames().last().copied();
        let slot = slot.unwrap_or(caller.map_or(self.running[&self.cpu].slot(0), |caller| caller.slot - FRAME_SIZE));
        let from = caller.map_or(self.function("notrace"), |caller| caller.function);
        self.memory().write_word(slot, return_address.unwrap_or(from.after_call));
        self.open_frames().push(Frame { function, slot });
        self.branch(from.after_call - u64::from(CALL_LENGTH), function.entry, Transfer::Call, slot);
        Frame { function, slot }
    }

    /// Gives a source that records the host's side one branch, as the next VM exit would.
    pub fn host_branch(&mut self) -> &mut Self {
        let branch =
            TakenBranch { from: 1, to: 2, time: self.clock.into(), transfer: Transfer::Call, length: CALL_LENGTH };
        let cpu = usize::from(self.cpu);
        self.target().branch_tracers[cpu].records.push_back(BranchRecord::Branch(branch));
        self
    }

    /// Calls the function `name` from the innermost open one.
    pub fn call(&mut self, name: &str) -> &mut Self {
        let frame = self.push_frame(self.function(name), None, None);
        self.pass(frame.function.entry, frame.slot);
        self
    }

    /// Leaves the innermost function by a jump to the function `name`.
    pub fn tail_call(&mut self, name: &str) -> &mut Self {
        let function = self.function(name);
        let frame = self.open_frames().last_mut().expect("a function is open");
        frame.function = function;
        let slot = frame.slot;
        self.pass(function.entry, slot);
        self
    }

    /// Returns from the innermost function.
    pub fn ret(&mut self) -> &mut Self {
        let Frame { function, slot } = self.open_frames().pop().expect("a function is open");
        self.pass(function.exit, slot);
        let return_address = self.target().memory.read_word(slot).unwrap();
        if Some(return_address) == self.target().return_stub() {
            assert!(self.target().armed_at(return_address).is_some(), "the guest returns to a stub that is not armed");
            self.pass(return_address, slot);
        } else {
            self.branch(function.exit, return_address, Transfer::Return, slot + WORD_SIZE);
        }
        self
    }

    /// Drops the innermost frame with no return, as an exception's fixup does.
    pub fn unwind(&mut self) -> &mut Self {
        self.open_frames().pop().expect("a function is open");
        self
    }

    /// Calls the function `name`, and returns from it.
    pub fn leaf(&mut self, name: &str) -> &mut Self {
        self.call(name).ret()
    }

    /// Runs a script such as `a(b c(d))`, in which `a` calls `b` and then `c`.
    pub fn run(&mut self, script: &str) -> &mut Self {
        for word in script.replace('(', "( ").replace(')', " ) ").split_whitespace() {
            match word.strip_suffix('(') {
                Some(name) => self.call(name),
                None if word == ")" => self.ret(),
                None => self.leaf(word),
            };
        }
        self
    }

    /// Takes a hard interrupt, whose handler is the function `name` and runs on the vCPU's interrupt stack.
    pub fn interrupt(&mut self, name: &str) -> &mut Self {
        self.memory().set_preempt_count(self.cpu, HARDIRQ_COUNT);
        let return_address = self.function("common_interrupt").after_call;
        let frame =
            self.push_frame(self.function(name), Some(irq_stack_top(self.cpu) - FRAME_SIZE), Some(return_address));
        self.pass(frame.function.entry, frame.slot);
        self.ret();
        self.memory().set_preempt_count(self.cpu, 0);
        self
    }

    /// The stack pointer in the middle of the innermost function.
    fn stack_pointer(&mut self) -> u64 {
        let top = self.running[&self.cpu].slot(0);
        self.open_frames().last().map_or(top, |frame| frame.slot) - WORD_SIZE
    }

    /// Says whether the static branch of the tracepoint `name` leads to its code.
    pub fn is_switched_on(&self, name: &str) -> bool {
        self.tracer.target().armed_at(testing::tracepoint_sites(self.kernel, name).0 + SLIDE).is_some()
    }

    /// Passes the tracepoint `name`, which the guest itself has left off.
    pub fn tracepoint(&mut self, name: &str, arguments: &[u64]) -> &mut Self {
        self.arguments[..arguments.len()].copy_from_slice(arguments);
        if self.is_switched_on(name) {
            let stack_pointer = self.stack_pointer();
            self.pass(testing::tracepoint_sites(self.kernel, name).1 + SLIDE, stack_pointer);
        }
        self
    }

    /// Makes the system call `mkdir`, in which `body` runs.
    pub fn mkdir(&mut self, arguments: &[u64], result: i64, body: impl FnOnce(&mut Self)) -> &mut Self {
        let task = self.running[&self.cpu].clone();
        let registers = self.memory().write_syscall(&task, testing::MKDIR, arguments, 0);
        self.arguments[0] = registers;
        body(self.call(testing::SYSCALL_DISPATCHER).call(testing::SYSCALL_FUNCTION));
        self.result = result.cast_unsigned();
        self.ret();
        self.memory().write_syscall(&task, testing::MKDIR, arguments, self.result);
        let stack_pointer = self.stack_pointer();
        self.pass(testing::syscall_exit_site(self.kernel) + SLIDE, stack_pointer);
        self.ret()
    }

    /// Calls the function that has this kind of hook. It stays open until [`Self::ret`].
    pub fn call_hooked(&mut self, kind: HookKind, arguments: &[u64]) -> &mut Self {
        let site = testing::hook_site(self.kernel, kind).address;
        let functions = self.kernel.functions();
        let function = self.function(functions[functions.at(site).unwrap()].name());
        self.arguments[..arguments.len()].copy_from_slice(arguments);
        let frame = self.push_frame(function, None, None);
        self.pass(site + SLIDE, frame.slot);
        self
    }

    /// Loads a module as far as the call of its init function. Modules with the same `index` get the same addresses.
    pub fn load_module(&mut self, index: u16, name: &str, functions: &[&str], init_functions: &[&str]) -> FakeModule {
        let module = self.memory().load_module(index, name, functions, init_functions);
        for &name in functions.iter().chain(init_functions) {
            let function = Function {
                entry: module.entry_site(name),
                exit: module.exit_site(name),
                after_call: module.return_address_in(name),
            };
            self.module_functions.insert(name.into(), function);
        }
        self.call_hooked(HookKind::ModuleFinalize, &[module.headers[0], module.headers[1], module.address]).ret();
        self.call_hooked(HookKind::ModuleInit, &[module.address]).ret();
        module
    }

    /// Writes `bytes` to the text at `address`, over any probe that starts there.
    pub fn write_text(&mut self, address: u64, bytes: &[u8]) -> &mut Self {
        let frame = *self.open_frames().last().expect("a function is open");
        let vcpu = self.vcpu(frame.function.after_call, frame.slot - WORD_SIZE);
        let land = |target: &mut ScriptedTarget| {
            let was_armed = target.armed_at(address).is_some();
            if was_armed {
                target.probes.get_mut(&address).unwrap().is_overwritten = true;
            }
            usize::from(was_armed)
        };
        self.tracer.text_write(&vcpu, address, bytes, land).unwrap();
        self
    }

    pub fn console_line(&mut self, line: &str) -> &mut Self {
        let (output, log) = self.tracer.output_and_log();
        log.console_line(output, line.into());
        self
    }

    /// Makes the hits of `script` reach the buffer only as the tracer next pauses the guest.
    pub fn race_with_next_pause(&mut self, script: &str) -> &mut Self {
        let waiting = self.target().buffer.get_mut().len();
        self.run(script);
        let target = self.target();
        target.hits_before_pause.get_mut().extend(target.buffer.get_mut().split_off(waiting));
        self
    }

    fn vcpu(&self, instruction_pointer: u64, stack_pointer: u64) -> ScriptedVcpu {
        ScriptedVcpu {
            memory: self.tracer.target().memory.clone(),
            index: self.cpu,
            instruction_pointer,
            stack_pointer,
            arguments: self.arguments,
            result: self.result,
            continuation: None,
        }
    }

    /// Takes a branch, which leaves the stack pointer at `stack_pointer`. A branch tracer that is recording sees it.
    fn branch(&mut self, from: u64, to: u64, transfer: Transfer, stack_pointer: u64) {
        let (cpu, time) = (usize::from(self.cpu), self.clock.into());
        let tracers = &mut self.target().branch_tracers[cpu];
        let Some(source) = tracers.recording_source().filter(|source| source.sees_guest()) else { return };
        if source == Source::Step && !tracers.is_focused {
            return;
        }
        tracers.records.push_back(BranchRecord::Branch(TakenBranch { from, to, time, transfer, length: CALL_LENGTH }));
        if source == Source::Step {
            let vcpu = self.vcpu(to, stack_pointer);
            self.tracer.stepped(&vcpu, Step::Branch { from, to, interrupted: false }).unwrap();
        }
    }

    /// Runs the instruction at `address` in the frame at `slot`, or else the probe that stands in for it.
    fn pass(&mut self, address: u64, slot: u64) {
        self.clock += TICK;
        while let Some(form) = self.target().armed_at(address) {
            let mut vcpu = self.vcpu(address, slot);
            if let ProbeForm::Inline(recipe) = form {
                return self.buffer_hit(&vcpu, recipe);
            }
            self.trap_count += 1;
            let probe = self.target().probes[&address].id;
            self.tracer.trap(&mut vcpu, probe, self.epoch + self.clock).unwrap();
            if vcpu.continuation.expect("the tracer sends each vCPU on its way") == Continuation::Resume {
                return;
            }
        }
    }

    /// Does what a trampoline does.
    fn buffer_hit(&mut self, vcpu: &ScriptedVcpu, recipe: RecipeId) {
        let target = self.tracer.target();
        let layout = self.kernel.tasks().slid(SLIDE);
        let probe = &target.probes[&vcpu.instruction_pointer];
        let slot = vcpu.stack_pointer;
        let location = layout.locate(&vcpu, slot).unwrap();

        let known = HitTask::Known { location, identity: layout.identity(&vcpu, location.task).map(stored_identity) };
        let (task, kind);
        if matches!(probe.kind, ProbeKind::Inside { .. }) {
            (task, kind) = (known, HitKind::Event(probe.id));
        } else if probe.kind == ProbeKind::Entry {
            let return_address = target.return_address(vcpu, slot).unwrap();
            let key = vcpu.instruction_pointer << 32 | u64::from(return_address as u32);
            task = known;
            kind = HitKind::Entry(EntryHit {
                callee: Callee::Probe(probe.id),
                return_address,
                in_interrupt: layout.in_interrupt(&vcpu),
                plain_key: (recipe == RecipeId::PLAIN).then_some(key),
            });
        } else {
            task = HitTask::ByStack { other_stack: location.other_stack };
            kind = HitKind::Exit(Origin::Probe, None);
        }
        let mut fetched = Fetched::default();
        let point =
            FetchPoint { site: vcpu.instruction_pointer, slot, return_address: target.return_address(vcpu, slot) };
        target.fetch(vcpu, point, recipe, &mut fetched);
        let hit = BufferedHit { cpu: self.cpu, time: Nanos::from(self.clock), slot, task, kind, recipe, fetched };
        target.buffer.borrow_mut().push_back(hit);
    }

    /// Ends the run, and reads its trace back.
    pub fn finish(self) -> Recorded {
        let (output, log, summary) = self.tracer.finish();
        let counts = output.counts();
        output.finish(&summary).unwrap();
        Recorded::read(Trace::from_bytes(self.file.to_vec()).unwrap(), counts, &log)
    }
}
