//! The inline engine: trampolines that append to a ring for each vCPU, in memory that the guest does not know it has.

mod batch;
mod delivery;
mod event;
pub(crate) mod format;
mod parallel;
mod reader;
mod recipe;
mod ring;
#[cfg(feature = "testing")]
pub mod testing;

use std::sync::Arc;
use std::time::Instant;

use guestgraph_fetch::Program;
use rustc_hash::FxHashMap;

pub use self::batch::{Batch, Cursor, PlainEvent};
pub use self::event::{Drain, Event, FunctionEntry};
pub use self::format::MAX_EMITTED_WORDS;
use self::format::{HEADER_SIZE, RingLayout};
pub use self::parallel::Threads;
pub use self::reader::Reader;
pub(crate) use self::recipe::Point;
pub use self::recipe::{PerCpu, Recipe, RecipeId};
use crate::arch::compile::{self, Runtime};
use crate::arch::counter::CounterClock;
use crate::arch::layout::{Area, INLINE_CODE, INLINE_RINGS, PAGE};
use crate::arch::trampoline::{self, Trampoline};
use crate::arch::trap::{self, Displaced, SiteBytes};
use crate::arch::window::Window;
use crate::arch::{cost, registers};
use crate::area::{self, NewMapping};
use crate::memory::Ram;
use crate::{Error, Host, Paused, PhysAddr, Vcpu, VirtAddr};

/// Each trampoline starts on a cache line.
const ALIGNMENT: u64 = 64;

/// The settings of the engine.
pub struct Setup {
    /// The per-CPU variables that trampolines read.
    pub per_cpu: PerCpu,
    /// The recipes that probes can be armed with.
    pub recipes: Vec<Recipe>,
    /// Whether entry sites come after the function's prologue.
    pub after_prologue: bool,
    /// The guest's variable that says where it maps all of RAM. Pointers into that mapping are read faster.
    pub direct_map_variable: Option<VirtAddr>,
    /// How many bytes may wait in one vCPU's ring, if that is less than it could hold.
    pub ring_bytes: usize,
    /// The moment that events count their time from.
    pub epoch: Instant,
}

/// What trampolines cost the guest, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Costs {
    /// The cost of an entry probe.
    pub entry: u64,
    /// The cost of an exit probe.
    pub exit: u64,
    /// The added cost of each fetched word.
    pub word: u64,
    /// The added cost of running any program.
    pub programs: u64,
    /// The added cost of each word that a program loads and emits.
    pub emitted_word: u64,
}

impl Costs {
    /// Times the trampolines for a guest with this many vCPUs, in a few milliseconds. Fails if the host cannot run them.
    pub fn measure(host: &Host, cpus: u16, has_fentry_sites: bool) -> Result<Self, Error> {
        cost::measure(host, cpus, if has_fentry_sites { Point::Fentry } else { Point::Entry })
    }
}

/// Sites that agree in all of this share one trampoline.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TrampolineKey {
    point: Point,
    recipe: RecipeId,
    continuation: Option<u64>,
}

/// The guest's side of the engine, which makes the trampolines.
pub struct Inline {
    ram: Ram,
    rings: RingLayout,
    per_cpu: PerCpu,
    recipes: Vec<Recipe>,
    return_thunk: Option<VirtAddr>,
    /// Trampolines are never freed, because a preempted task may be at the start or the end of any of them.
    trampolines: FxHashMap<TrampolineKey, VirtAddr>,
    /// The routine for each program, by the program's address on the host. `recipes` keeps the programs alive.
    routines: FxHashMap<usize, u64>,
    /// This is set up when the first program is compiled.
    runtime: Option<Runtime>,
    /// The window, and the entries that will map it from then on. Without one, a probe that loads has to trap.
    window: Option<(Window, Vec<NewMapping>)>,
    code: Area,
    /// How many bytes of that are in use.
    code_used: u64,
}

impl Inline {
    /// Adds the engine's memory to the machine, and to the page tables of the kernel that `vcpu` is running.
    pub fn new(vcpu: &mut Vcpu<'_>, paused: &Paused<'_>, setup: Setup) -> Result<(Self, Reader), Error> {
        let vm = vcpu.vm();
        if !registers::can_forbid_execution(vcpu.fd) {
            return Err(Error::NoInline("the guest has not turned on no-execute pages".into()));
        }
        let tables = vcpu.registers.tables;
        let (Some((code, for_code)), Some(for_rings)) =
            (area::plan_code(&vm.ram, tables, INLINE_CODE), area::plan(&vm.ram, tables, INLINE_RINGS, false))
        else {
            return Err(Error::NoInline("the top of the guest's address space has no room".into()));
        };
        let stride = (INLINE_RINGS.len / u64::from(vm.cpus)) & !(PAGE - 1);
        let size = 1 << (stride - HEADER_SIZE).ilog2();
        let rings = RingLayout { start: INLINE_RINGS.start, count: vm.cpus, stride: stride as u32, size };
        let reader = Reader::new(&vm.ram, CounterClock::new(vm, paused, setup.epoch)?, rings, &setup);
        vm.memory_slots().map_area(&vm.fd, &vm.ram, code, true)?;
        vm.memory_slots().map_area(&vm.fd, &vm.ram, INLINE_RINGS, false)?;
        vm.prefault(paused)?;
        for_code.iter().chain(&for_rings).for_each(|mapping| mapping.write(&vm.ram));
        let inline = Self {
            ram: vm.ram.clone(),
            rings,
            per_cpu: setup.per_cpu,
            recipes: setup.recipes,
            return_thunk: None,
            trampolines: FxHashMap::default(),
            routines: FxHashMap::default(),
            runtime: None,
            window: Window::plan(vcpu, setup.direct_map_variable),
            code,
            code_used: 0,
        };
        Ok((inline, reader))
    }

    /// Adds the recipe that has the next id. [`Reader::add_recipe`] must get it too.
    pub fn add_recipe(&mut self, recipe: Recipe) {
        self.recipes.push(recipe);
    }

    /// Makes the probes that are armed from now on return through `thunk`, as the guest's own functions do.
    pub fn set_return_thunk(&mut self, thunk: Option<VirtAddr>) {
        self.return_thunk = thunk;
    }

    /// Returns the instruction that takes `site` to its trampoline. Returns `None` if there is no room for the
    /// trampoline, if it is out of reach, or if it would need a window and there is none.
    pub(crate) fn branch_to_trampoline(
        &mut self,
        site: VirtAddr,
        point: Point,
        displaced: Displaced,
        recipe: RecipeId,
    ) -> Option<SiteBytes> {
        // A jump can stand for a displaced call, because the call of the trampoline pushes the same return address.
        let continuation = displaced.branch_target(site).or(self.return_thunk).map(|target| target.0);
        let key = TrampolineKey { point, recipe, continuation };
        let address = match self.trampolines.get(&key) {
            Some(&address) => address,
            None => self.add_trampoline(key)?,
        };
        trap::encode_branch(site, address, trampoline::is_called(point, &self.recipes[usize::from(recipe)]))
    }

    pub(crate) fn holds(&self, address: VirtAddr) -> bool {
        (self.code.start..self.next_address()).contains(&address.0)
    }

    /// The address that the next code gets.
    fn next_address(&self) -> u64 {
        self.code.start + self.code_used
    }

    /// Puts `code` at [`Self::next_address`], and returns that address if there is room.
    fn add_code(&mut self, code: &[u8]) -> Option<u64> {
        let address = self.next_address();
        let end = self.code_used + code.len() as u64;
        if end > self.code.len {
            return None;
        }
        self.ram.write(PhysAddr(self.code.physical + self.code_used), code)?;
        self.code_used = end.next_multiple_of(ALIGNMENT);
        Some(address)
    }

    fn runtime(&mut self) -> Option<Runtime> {
        if self.runtime.is_none() {
            let window = self.window.as_ref().map(|(window, _)| window);
            let (runtime, code) = trampoline::assemble_runtime(self.rings, &self.per_cpu, window, self.next_address());
            self.add_code(&code)?;
            self.window.iter().flat_map(|(_, mappings)| mappings).for_each(|mapping| mapping.write(&self.ram));
            self.runtime = Some(runtime);
        }
        self.runtime.clone()
    }

    fn routine(&mut self, program: &Arc<Program>) -> Option<u64> {
        let key = Arc::as_ptr(program).addr();
        if let Some(&address) = self.routines.get(&key) {
            return Some(address);
        }
        let runtime = self.runtime()?;
        let address = self.add_code(&compile::compile(program, &runtime, self.next_address()))?;
        self.routines.insert(key, address);
        Some(address)
    }

    fn add_trampoline(&mut self, key: TrampolineKey) -> Option<VirtAddr> {
        let recipe = self.recipes.get(usize::from(key.recipe))?.clone();
        if self.window.is_none() && recipe.programs.iter().any(|program| program.has_loads()) {
            return None;
        }
        let runtime = if recipe.programs.is_empty() { None } else { Some(self.runtime()?) };
        let called = &recipe.programs[compile::count_inlined(&recipe.programs)..];
        let routines = called.iter().map(|program| self.routine(program)).collect::<Option<Vec<_>>>()?;
        let trampoline = Trampoline {
            tag: key.recipe,
            continuation: key.continuation,
            runtime: runtime.as_ref(),
            routines: &routines,
            ..Trampoline::plain(self.rings, &self.per_cpu, key.point, &recipe)
        };
        let address = VirtAddr(self.add_code(&trampoline.assemble(self.next_address()))?);
        self.trampolines.insert(key, address);
        Some(address)
    }
}
