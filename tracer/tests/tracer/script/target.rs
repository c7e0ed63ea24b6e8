//! A [`Target`] that keeps its probes in a table and its hits in a queue. It panics if the tracer breaks the trait's rules.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use guestgraph_fetch::{Input, Machine};
use guestgraph_graph::{Identity, Nanos, Symbol};
use guestgraph_guest::Memory;
use guestgraph_guest::tasks::{Cpu, ExceptionStacks};
use guestgraph_guest::testing::{FakeMemory, per_cpu_base};
use guestgraph_tracer::{
    CpuSnapshot, Fetch, FetchPoint, Fetched, Hit, HitKind, HitSink, HitTask, HostSymbols, InlineSupport, KernelMemory,
    Overhead, PlainEntry, PlainHit, PlainHits, ProbeCosts, ProbeForm, ProbeId, ProbeKind, Recipe, RecipeId, StoppedCpu,
    Target, TextOwner,
};

use super::tracers::ScriptedTracers;

/// Ids start here, so that a tracer which took them for positions in its own plan would fail.
const FIRST_PROBE_ID: u32 = 17;
const COSTS: ProbeCosts = ProbeCosts { entry: 30, exit: 20 };

/// The guest's memory, which the script writes and the tracer reads.
#[derive(Clone)]
pub struct SharedMemory(pub Arc<RwLock<FakeMemory>>);

impl Memory for SharedMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.read().unwrap().read(address, into)
    }
}

impl SharedMemory {
    pub fn read_word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.read(address, &mut word)?;
        Some(u64::from_le_bytes(word))
    }

    pub fn write_word(&self, address: u64, value: u64) {
        self.0.write().unwrap().write_word(address, value);
    }
}

#[derive(Clone)]
pub struct ScriptedVcpu {
    pub memory: SharedMemory,
    pub index: u16,
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    pub arguments: [u64; 6],
    pub result: u64,
    /// Set when the tracer has said how the vCPU is to go on.
    pub continuation: Option<Continuation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continuation {
    Resume,
    Retry,
}

impl Memory for &ScriptedVcpu {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.memory.read(address, into)
    }
}

impl Cpu for &ScriptedVcpu {
    fn per_cpu_base(&self) -> u64 {
        per_cpu_base(self.index)
    }

    fn exception_stacks(&self) -> ExceptionStacks {
        ExceptionStacks::default()
    }
}

impl StoppedCpu for &ScriptedVcpu {
    fn index(&self) -> u16 {
        self.index
    }

    fn stack_pointer(&self) -> u64 {
        self.stack_pointer
    }

    fn instruction_pointer(&self) -> u64 {
        self.instruction_pointer
    }

    fn argument(&self, index: usize) -> u64 {
        self.arguments[index]
    }

    fn is_stepped(&self) -> bool {
        false
    }

    fn jump_target(&self) -> Option<u64> {
        None
    }
}

/// A vCPU at a probe, as a program sees it.
struct AtProbe<'a>(&'a ScriptedVcpu, FetchPoint);

impl Machine for AtProbe<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        /// The numbers of the registers that hold the arguments.
        const ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];
        let Self(vcpu, point) = self;
        match input {
            Input::Argument(index) => Some(vcpu.arguments[usize::from(index)]),
            Input::Register(number) => Some(vcpu.arguments[ARGUMENTS.iter().position(|&known| known == number)?]),
            Input::Result => Some(vcpu.result),
            Input::ReturnAddress => point.return_address,
            Input::Slot => Some(point.slot),
            Input::Stack(offset) => vcpu.memory.read_word(point.slot.wrapping_add_signed(offset.into())),
            Input::PerCpu(offset) => vcpu.memory.read_word(per_cpu_base(vcpu.index).wrapping_add_signed(offset.into())),
        }
    }

    fn load(&self, address: u64, size: u8) -> Option<u64> {
        let mut word = [0; 8];
        self.0.memory.read(address, &mut word[..size.into()])?;
        Some(u64::from_le_bytes(word))
    }
}

pub struct ScriptedProbe {
    pub id: ProbeId,
    pub kind: ProbeKind,
    wanted: Option<ProbeForm>,
    hidden_count: u32,
    /// Whether the guest has written over the probe, and it has not been armed again.
    pub is_overwritten: bool,
    /// Whether the guest has left code at the site that no probe can stand in for.
    pub is_blocked: bool,
}

/// What an inline probe has buffered.
pub struct BufferedHit {
    pub cpu: u16,
    pub time: Nanos,
    pub slot: u64,
    pub task: HitTask,
    pub kind: HitKind,
    pub recipe: RecipeId,
    pub fetched: Fetched,
}

/// Proof of a pause. Only [`ScriptedTarget::pause`] makes one.
pub struct ScriptedPause(());

pub struct ScriptedTarget {
    pub memory: SharedMemory,
    pub cpu_count: u16,
    /// The text that has been added.
    pub texts: Vec<Range<u64>>,
    /// By address.
    pub probes: BTreeMap<u64, ScriptedProbe>,
    addresses: BTreeMap<ProbeId, u64>,
    pub recipes: Vec<Recipe>,
    pub is_suspended: bool,
    pub is_inline: bool,
    /// The real return addresses of the frames that return through the stub, by slot.
    pub swapped: BTreeMap<u64, u64>,
    pub buffer: RefCell<VecDeque<BufferedHit>>,
    /// Hits that other vCPUs make just before the next pause takes effect.
    pub hits_before_pause: RefCell<Vec<BufferedHit>>,
    /// Whether hits are offered to [`HitSink::plain_hits`] first.
    pub offers_plain_hits: bool,
    /// How many hits that has taken.
    pub plain_hit_count: usize,
    /// The number of corrupt units that the next drain reports.
    pub corrupt_units: u64,
    /// If set, inline probes are unavailable for this reason.
    pub inline_obstacle: Option<String>,
    pub refuses_module_text: bool,
    pub branch_tracers: Vec<ScriptedTracers>,
}

impl ScriptedTarget {
    pub fn new(memory: SharedMemory, cpu_count: u16) -> Self {
        Self {
            memory,
            cpu_count,
            texts: Vec::new(),
            probes: BTreeMap::new(),
            addresses: BTreeMap::new(),
            recipes: Vec::new(),
            is_suspended: false,
            is_inline: false,
            swapped: BTreeMap::new(),
            buffer: RefCell::default(),
            hits_before_pause: RefCell::default(),
            offers_plain_hits: true,
            plain_hit_count: 0,
            corrupt_units: 0,
            inline_obstacle: None,
            refuses_module_text: false,
            branch_tracers: (0..cpu_count).map(|_| ScriptedTracers::default()).collect(),
        }
    }

    /// Returns the form of the probe that a vCPU would run into at `address`.
    pub fn armed_at(&self, address: u64) -> Option<ProbeForm> {
        let probe = self.probes.get(&address)?;
        let is_suspended = self.is_suspended && probe.kind != ProbeKind::ReturnStub;
        let is_out = is_suspended || probe.hidden_count > 0 || probe.is_overwritten || probe.is_blocked;
        probe.wanted.filter(|_| !is_out)
    }

    pub fn return_stub(&self) -> Option<u64> {
        self.probes.iter().find(|(_, probe)| probe.kind == ProbeKind::ReturnStub).map(|(&address, _)| address)
    }

    fn probe_mut(&mut self, id: ProbeId) -> &mut ScriptedProbe {
        let address = self.addresses.get(&id).expect("the tracer names only probes that exist");
        self.probes.get_mut(address).unwrap()
    }

    /// Offers the plain hits that follow an entry of the task `task` to the sink's fast path.
    fn offer_plain_hits(&mut self, sink: &mut impl HitSink, cpu: u16, task: u64, identity: Option<Identity>) {
        let buffer = self.buffer.get_mut();
        let count_before = buffer.len();
        sink.plain_hits(cpu, task, identity, COSTS, PlainQueue { buffer, cpu, task, identity });
        self.plain_hit_count += count_before - buffer.len();
    }
}

/// The hits at the front of the buffer, for as long as they are plain ones of one task.
struct PlainQueue<'a> {
    buffer: &'a mut VecDeque<BufferedHit>,
    cpu: u16,
    task: u64,
    identity: Option<Identity>,
}

impl PlainHits for PlainQueue<'_> {
    type Position = ();

    fn peek(&self) -> Option<(PlainHit, ())> {
        let hit = self.buffer.front().filter(|hit| hit.cpu == self.cpu && hit.recipe == RecipeId::PLAIN)?;
        let entry = match (hit.kind, hit.task) {
            (HitKind::Entry(entry), HitTask::Known { location, identity }) => {
                if location.task != self.task || identity != self.identity {
                    return None;
                }
                Some(PlainEntry { key: entry.plain_key?, in_interrupt: entry.in_interrupt })
            }
            _ => None,
        };
        Some((PlainHit { time: hit.time, slot: hit.slot, entry, returns_to: None }, ()))
    }

    fn consume(&mut self, (): &()) {
        self.buffer.pop_front();
    }
}

impl Target for ScriptedTarget {
    type Error = String;
    type Pause = ScriptedPause;
    type Vcpu<'a> = ScriptedVcpu;
    type BranchTracers = ScriptedTracers;

    fn cpu_count(&self) -> u16 {
        self.cpu_count
    }

    fn pause(&self) -> ScriptedPause {
        self.buffer.borrow_mut().extend(self.hits_before_pause.take());
        ScriptedPause(())
    }

    fn drain(&mut self, sink: &mut impl HitSink) {
        while let Some(BufferedHit { cpu, time, slot, task, kind, recipe, fetched }) = self.buffer.get_mut().pop_front()
        {
            sink.hit(&Hit { cpu, time, slot, task, kind, recipe, words: &fetched.words, emitted: &fetched.emitted });
            sink.charge(cpu, if matches!(kind, HitKind::Entry(_)) { COSTS.entry } else { COSTS.exit });
            if self.offers_plain_hits
                && let HitTask::Known { location, identity } = task
            {
                self.offer_plain_hits(sink, cpu, location.task, identity);
            }
        }
        if self.corrupt_units > 0 {
            sink.corrupt(0, std::mem::take(&mut self.corrupt_units));
        }
    }

    fn kernel_memory(&self) -> KernelMemory {
        KernelMemory::new(self.memory.clone())
    }

    fn snapshot(&self, _: &ScriptedPause, _: u16) -> Option<CpuSnapshot> {
        None
    }

    fn expect_traps(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn overhead(&self) -> Overhead {
        Overhead { vm_exits: 0, clock_dilation: 1.0, trapped_call: Duration::ZERO, inline_call: None }
    }

    fn add_text(&mut self, _: &ScriptedPause, text: Range<u64>, owner: TextOwner) -> Result<(), String> {
        if owner == TextOwner::Module && self.refuses_module_text {
            return Err("its text is not in RAM".into());
        }
        assert!(
            self.texts.iter().all(|known| known.end <= text.start || text.end <= known.start),
            "text is added twice"
        );
        self.texts.push(text);
        Ok(())
    }

    fn remove_text(&mut self, _: &ScriptedPause, text: Range<u64>) -> Result<(), String> {
        assert!(self.buffer.get_mut().is_empty(), "text is removed while hits that may be in it are waiting");
        let index = self.texts.iter().position(|known| *known == text).expect("only text that was added is removed");
        self.texts.remove(index);
        self.probes.retain(|address, _| !text.contains(address));
        self.addresses.retain(|_, address| !text.contains(address));
        Ok(())
    }

    fn add_recipe(&mut self, recipe: Recipe) {
        self.recipes.push(recipe);
    }

    fn add_probe(&mut self, address: u64, kind: ProbeKind) -> ProbeId {
        assert!(self.texts.iter().any(|text| text.contains(&address)), "a probe is outside the text that was added");
        // The lowest free id is used. Linux has too many probes to search for that each time.
        let next = FIRST_PROBE_ID + self.addresses.len() as u32;
        let has_free_ids = self.addresses.last_key_value().is_some_and(|(last, _)| last.0 >= next);
        let id = (if has_free_ids { FIRST_PROBE_ID } else { next }..)
            .map(ProbeId)
            .find(|id| !self.addresses.contains_key(id))
            .unwrap();
        let probe = ScriptedProbe { id, kind, wanted: None, hidden_count: 0, is_overwritten: false, is_blocked: false };
        assert!(self.probes.insert(address, probe).is_none(), "two probes are at one address");
        self.addresses.insert(id, address);
        id
    }

    fn set_probe(&mut self, _: &ScriptedPause, probe: ProbeId, form: Option<ProbeForm>) {
        assert!(self.is_inline || !matches!(form, Some(ProbeForm::Inline(_))), "inline probes are not enabled");
        self.probe_mut(probe).wanted = form;
    }

    fn blocked_probes(&self) -> Vec<ProbeId> {
        self.probes.values().filter(|probe| probe.is_blocked && probe.wanted.is_some()).map(|probe| probe.id).collect()
    }

    fn probes_that_stayed_traps(&self) -> usize {
        0
    }

    fn enable_inline_probes(&mut self, _: &ScriptedPause, _: &mut ScriptedVcpu) -> Result<InlineSupport, String> {
        assert!(!self.is_inline, "inline probes are enabled twice");
        self.is_inline = self.inline_obstacle.is_none();
        Ok(self
            .inline_obstacle
            .clone()
            .map_or(InlineSupport::Enabled { time_unit: std::num::NonZeroU32::MIN }, InlineSupport::Unavailable))
    }

    fn hide_probe(&mut self, _: &ScriptedPause, probe: ProbeId) -> bool {
        let was_armed = self.armed_at(self.addresses[&probe]).is_some();
        self.probe_mut(probe).hidden_count += 1;
        was_armed
    }

    fn show_probe(&mut self, _: &ScriptedPause, probe: ProbeId) {
        self.probe_mut(probe).hidden_count -= 1;
    }

    fn suspend_probes(&mut self, _: &ScriptedPause) -> Result<(), String> {
        self.is_suspended = true;
        Ok(())
    }

    fn resume_probes(&mut self, _: &ScriptedPause) -> Result<(), String> {
        self.is_suspended = false;
        Ok(())
    }

    fn rearm_overwritten_probes(&mut self) {
        for probe in self.probes.values_mut() {
            probe.is_overwritten = false;
        }
    }

    fn release_kernel(&mut self, _: &ScriptedPause) -> Result<(), String> {
        assert!(self.texts.is_empty(), "the kernel is released while some of its text is guarded");
        Ok(())
    }

    fn inspect(vcpu: &Self::Vcpu<'_>) -> impl StoppedCpu {
        vcpu
    }

    fn fetch(&self, vcpu: &ScriptedVcpu, point: FetchPoint, recipe: RecipeId, fetched: &mut Fetched) {
        let (recipe, machine) = (&self.recipes[usize::from(recipe.0)], AtProbe(vcpu, point));
        let read = |fetch: &Fetch| match *fetch {
            Fetch::Argument(index) => machine.input(Input::Argument(index)),
            Fetch::Stack(offset) => machine.input(Input::Stack(offset)),
            Fetch::Result => machine.input(Input::Result),
            Fetch::Site => Some(point.site),
        };
        *fetched = Fetched {
            words: recipe.fetches.iter().map(|fetch| read(fetch).unwrap_or(0)).collect(),
            emitted: Vec::new(),
        };
        recipe.programs.iter().for_each(|program| program.run(&machine, &mut fetched.emitted));
    }

    fn trapped_slot(&self, vcpu: &ScriptedVcpu, _: ProbeId) -> u64 {
        vcpu.stack_pointer
    }

    fn return_address(&self, _: &ScriptedVcpu, slot: u64) -> Option<u64> {
        let found = self.memory.read_word(slot)?;
        Some(if Some(found) == self.return_stub() { self.swapped[&slot] } else { found })
    }

    fn swap_return_address(&mut self, vcpu: &ScriptedVcpu, slot: u64) -> bool {
        let (Some(stub), Some(real)) = (self.return_stub(), self.return_address(vcpu, slot)) else { return false };
        self.swapped.insert(slot, real);
        self.memory.write_word(slot, stub);
        true
    }

    fn forget_return_addresses(&mut self, stack: Range<u64>) {
        self.swapped.retain(|slot, _| !stack.contains(slot));
    }

    fn resume(&mut self, vcpu: &mut ScriptedVcpu, probe: ProbeId) -> bool {
        assert_eq!(vcpu.continuation.replace(Continuation::Resume), None, "a vCPU is sent on its way twice");
        let is_stub = self.addresses.get(&probe).is_some_and(|&address| Some(address) == self.return_stub());
        if is_stub {
            self.swapped
                .remove(&vcpu.stack_pointer)
                .expect("a frame that returns to the stub has a real return address");
        }
        true
    }

    fn retry(&mut self, vcpu: &mut ScriptedVcpu, _: ProbeId) {
        assert_eq!(vcpu.continuation.replace(Continuation::Retry), None, "a vCPU is sent on its way twice");
    }

    fn branch_tracers(&self) -> &[ScriptedTracers] {
        &self.branch_tracers
    }

    fn branch_tracers_mut(&mut self) -> &mut [ScriptedTracers] {
        &mut self.branch_tracers
    }

    fn host_symbols(&self) -> Box<dyn HostSymbols> {
        Box::new(NoHostSymbols)
    }
}

struct NoHostSymbols;

impl HostSymbols for NoHostSymbols {
    fn function_start(&self, _: u64) -> Option<u64> {
        None
    }

    fn symbol(&self, start: u64) -> Symbol {
        panic!("no function starts at {start:#x}")
    }
}
