//! The inline engine: trampolines that append to a ring for each vCPU, in memory that the guest does not know it has.

mod batch;
mod event;
pub(crate) mod format;
mod reader;
mod recipe;
mod ring;
#[cfg(feature = "testing")]
pub mod testing;

use std::time::Instant;

use rustc_hash::FxHashMap;

pub use self::batch::{Batch, Cursor, PlainEvent};
pub use self::event::{Drain, Event, FunctionEntry};
use self::format::{HEADER_SIZE, RingLayout};
pub use self::reader::Reader;
pub(crate) use self::recipe::Point;
pub use self::recipe::{PerCpu, Recipe, RecipeId};
use crate::arch::counter::CounterClock;
use crate::arch::layout::{INLINE_CODE, INLINE_RINGS, LARGE_PAGE, PAGE};
use crate::arch::trampoline::Trampoline;
use crate::arch::trap::{self, Displaced, SiteBytes};
use crate::arch::{cost, paging, registers};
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
}

impl Costs {
    /// Times the trampolines on this host, in a few milliseconds. Fails if the host cannot run them.
    pub fn measure(host: &Host) -> Result<Self, Error> {
        cost::measure(host)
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
    /// How many bytes of the code area they take.
    code_used: u64,
}

/// A page-table entry that is yet to be written.
struct NewMapping {
    location: PhysAddr,
    entry: u64,
}

/// Finds unused entries in the guest's page tables for the engine's memory.
///
/// The entries are large pages in the table for the last gigabyte. Linux shares that table among all its address
/// spaces, and it would fault on a table of ours when it checks its own mappings.
fn plan_mappings(vcpu: &Vcpu<'_>) -> Result<Vec<NewMapping>, Error> {
    let mut mappings = Vec::new();
    for (area, is_code) in [(INLINE_CODE, true), (INLINE_RINGS, false)] {
        for offset in (0..area.len).step_by(LARGE_PAGE as usize) {
            let address = VirtAddr(area.start + offset);
            let Some(location) = vcpu.registers.tables.unused_large_page_entry(&vcpu.vm().ram, address) else {
                return Err(Error::NoInline("the top of the guest's address space has no room".into()));
            };
            let entry = paging::large_page_entry(PhysAddr(area.physical + offset), is_code);
            mappings.push(NewMapping { location, entry });
        }
    }
    Ok(mappings)
}

impl Inline {
    /// Adds the engine's memory to the machine, and to the page tables of the kernel that `vcpu` is running.
    pub fn new(vcpu: &mut Vcpu<'_>, paused: &Paused<'_>, setup: Setup) -> Result<(Self, Reader), Error> {
        let vm = vcpu.vm();
        if !registers::can_forbid_execution(vcpu.fd) {
            return Err(Error::NoInline("the guest has not turned on no-execute pages".into()));
        }
        let mappings = plan_mappings(vcpu)?;
        let stride = (INLINE_RINGS.len / u64::from(vm.cpus)) & !(PAGE - 1);
        let size = 1 << (stride - HEADER_SIZE).ilog2();
        let rings = RingLayout { start: INLINE_RINGS.start, count: vm.cpus, stride: stride as u32, size };
        let reader = Reader::new(&vm.ram, CounterClock::new(vm, paused, setup.epoch)?, rings, &setup);
        vm.memory_slots().map_inline_areas(&vm.fd, &vm.ram)?;
        for mapping in mappings {
            vm.ram.write(mapping.location, &mapping.entry.to_le_bytes());
        }
        let inline = Self {
            ram: vm.ram.clone(),
            rings,
            per_cpu: setup.per_cpu,
            recipes: setup.recipes,
            return_thunk: None,
            trampolines: FxHashMap::default(),
            code_used: 0,
        };
        Ok((inline, reader))
    }

    /// Makes the probes that are armed from now on return through `thunk`, as the guest's own functions do.
    pub fn set_return_thunk(&mut self, thunk: Option<VirtAddr>) {
        self.return_thunk = thunk;
    }

    /// Returns the instruction that takes `site` to its trampoline, or `None` if there is no room for the trampoline
    /// or it is out of reach.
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
        trap::encode_branch(site, address, point != Point::Exit)
    }

    fn add_trampoline(&mut self, key: TrampolineKey) -> Option<VirtAddr> {
        let address = VirtAddr(INLINE_CODE.start + self.code_used);
        let trampoline = Trampoline {
            rings: self.rings,
            per_cpu: &self.per_cpu,
            point: key.point,
            recipe: self.recipes.get(usize::from(key.recipe))?,
            tag: key.recipe,
            continuation: key.continuation,
        };
        let code = trampoline.assemble(address.0);
        let end = self.code_used + code.len() as u64;
        if end > INLINE_CODE.len {
            return None;
        }
        self.ram.write(PhysAddr(INLINE_CODE.physical + self.code_used), &code)?;
        self.code_used = end.next_multiple_of(ALIGNMENT);
        self.trampolines.insert(key, address);
        Some(address)
    }
}
