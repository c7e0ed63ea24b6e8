//! Probes in a guest's text.
//!
//! An armed probe is either a trap, for which the VMM emulates the displaced instruction, or a branch to one of the
//! [`Inline`] engine's trampolines. To *lift* a probe is to put the guest's own bytes back.

mod detours;
mod guard;
mod hit;
mod moved;
mod patching;
mod swap;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::detours::{Detour, MovedInstruction, Origin, Springboard};
use self::detours::{DetourId, Detours};
use self::guard::{Guard, Page};
use self::swap::SwappedReturns;
use crate::arch::layout::PAGE;
use crate::arch::trap::{self, Displaced, MAX_TRAP_LEN, MIN_TRAP_LEN, SITE_LEN, SiteBytes};
use crate::inline::{Inline, Point, RecipeId};
use crate::{Error, Paused, PhysAddr, VirtAddr, Vm};

/// The kind of a site, which decides what instructions may be there and where the return address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A NOP, a call, or the jump to a BPF trampoline, before the function's prologue.
    Entry,
    /// A NOP or a call, after a prologue that has set up the frame pointer.
    EntryAfterPrologue,
    /// A padded return, or a jump that leaves the function.
    Exit,
    /// Bytes that the guest never runs, which [`Probes::swap_return`] points return addresses at.
    ReturnStub,
    /// A push, a move or a call near the start of any function. It is always armed as a trap.
    Hook {
        /// The instruction's length.
        len: u8,
        /// How many bytes the function has pushed before the instruction.
        pushed: u8,
    },
    /// The load of a variable, or a near `je` or `jne`, anywhere in a function.
    Inside {
        /// The instruction's length.
        len: u8,
    },
    /// An instruction that another of the same length replaces while the probe is armed. It reports nothing.
    Replacement(Replacement),
}

/// The instruction that a [`Kind::Replacement`] puts in the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replacement {
    bytes: [u8; MAX_TRAP_LEN],
    len: u8,
}

impl Replacement {
    /// Returns `None` if the instruction is too long for a probe.
    pub fn new(instruction: &[u8]) -> Option<Self> {
        let mut bytes = [0; MAX_TRAP_LEN];
        bytes.get_mut(..instruction.len())?.copy_from_slice(instruction);
        Some(Self { bytes, len: instruction.len() as u8 })
    }

    /// The instruction.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// Returns what the replacement does in place of `original`, if it may take that one's place. A jump may replace
    /// anything, even half of a patch of the guest's. Another instruction must not cover a breakpoint of the guest's.
    fn effect(&self, original: &[u8]) -> Option<Displaced> {
        Displaced::decode_jump(self.bytes()).or((original.first() == self.bytes().first()).then_some(Displaced::Nop))
    }
}

impl Kind {
    fn len(self) -> usize {
        match self {
            Self::Hook { len, .. } => usize::from(len).clamp(MIN_TRAP_LEN, MAX_TRAP_LEN),
            Self::Inside { len } => usize::from(len).clamp(SITE_LEN as usize, MAX_TRAP_LEN),
            Self::Replacement(replacement) => replacement.bytes().len(),
            _ => SITE_LEN as usize,
        }
    }

    /// Whether its trap is that of a hook, which can have any length.
    fn is_hook(self) -> bool {
        matches!(self, Self::Hook { .. } | Self::Inside { .. })
    }

    /// Returns `None` if a site of this kind cannot have a trampoline.
    fn trampoline_point(self, site: VirtAddr, displaced: Displaced, is_in_detour: bool) -> Option<Point> {
        match self {
            // The site's call of a trampoline would leave a return address that the guest's jump does not.
            Self::Entry | Self::EntryAfterPrologue if matches!(displaced, Displaced::Jump(_)) => None,
            Self::Entry => Some(if is_in_detour { Point::Entry } else { Point::Fentry }),
            Self::EntryAfterPrologue => Some(Point::EntryAfterPrologue),
            Self::Exit => Some(Point::Exit),
            Self::Inside { len } => Some(Point::Inside { site, len, displaced }),
            Self::ReturnStub | Self::Hook { .. } | Self::Replacement(_) => None,
        }
    }

    /// Decodes the guest's instruction, if it is one that a site of this kind may hold.
    fn decode(self, guard: &Guard, site: VirtAddr) -> Option<Displaced> {
        let mut with_next = [0; MAX_TRAP_LEN + 1];
        let (bytes, next) = with_next.split_at_mut(self.len());
        guard.read_original(site, bytes)?;
        match self {
            Self::Entry | Self::EntryAfterPrologue => {
                Displaced::decode_site(bytes).filter(|&found| found != Displaced::Return)
            }
            Self::Exit => {
                // The text may end with the site.
                guard.read_original(site + SITE_LEN, &mut next[..1]);
                Displaced::decode_exit(*with_next.first_chunk()?)
            }
            Self::ReturnStub => Some(Displaced::Nop),
            Self::Hook { .. } => Displaced::decode_hook(bytes),
            Self::Inside { .. } => Displaced::decode_inside(bytes, site),
            Self::Replacement(replacement) => replacement.effect(bytes),
        }
    }
}

/// How a probe is armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The site makes a VM exit.
    Trap,
    /// The site branches to a trampoline. If it can have none, it traps.
    Inline(RecipeId),
}

/// Identifies a probe until its text is removed. Ids are small, and are reused.
pub type ProbeId = u32;

#[derive(Clone, Copy)]
struct Armed {
    form: Form,
    displaced: Displaced,
    /// Whether the site traps although its form is inline.
    lacks_trampoline: bool,
}

struct Probe {
    /// The address of its site, which may be in a detour.
    address: VirtAddr,
    /// The address of the guest's instruction that it is for.
    origin: VirtAddr,
    detour: Option<DetourId>,
    kind: Kind,
    /// How the probe should be armed, whatever the guest has done to its site.
    wanted: Option<Form>,
    /// How many calls of [`Probes::inhibit`] have not been undone.
    inhibitions: u8,
    armed: Option<Armed>,
}

/// A machine's probes, and the guard on the text that they are in.
pub struct Probes {
    vm: Arc<Vm>,
    guard: Guard,
    detours: Detours,
    /// Whether detours are installed before they are needed.
    installs_early: bool,
    probes: Vec<Probe>,
    by_address: FxHashMap<VirtAddr, ProbeId>,
    free_ids: Vec<ProbeId>,
    /// The probes that are wanted, but at whose sites the guest has other bytes or is writing some.
    lifted: Vec<ProbeId>,
    /// While the guest patches, the bytes that it has written last and has yet to read back.
    unchecked_writes: Option<Range<VirtAddr>>,
    swapped: SwappedReturns,
    /// While the guard is suspended, this holds the bytes that the return stub replaces in the guest's own copy.
    suspended: Option<SiteBytes>,
    inline: Option<Inline>,
}

impl Probes {
    /// Starts with no guarded text and no probes.
    pub fn new(vm: &Arc<Vm>) -> Result<Self, Error> {
        Ok(Self {
            vm: Arc::clone(vm),
            detours: Detours::default(),
            installs_early: false,
            guard: Guard::new(vm)?,
            probes: Vec::new(),
            by_address: FxHashMap::default(),
            free_ids: Vec::new(),
            lifted: Vec::new(),
            unchecked_writes: None,
            swapped: SwappedReturns::default(),
            suspended: None,
            inline: None,
        })
    }

    #[inline]
    fn probe(&self, id: ProbeId) -> &Probe {
        &self.probes[id as usize]
    }

    fn probe_mut(&mut self, id: ProbeId) -> &mut Probe {
        &mut self.probes[id as usize]
    }

    /// Guards the pages that hold `text`. `translate` gives their physical addresses.
    pub fn add_text(
        &mut self,
        vm: &Vm,
        paused: &Paused<'_>,
        text: Range<VirtAddr>,
        translate: impl Fn(VirtAddr) -> Option<PhysAddr>,
    ) -> Result<(), Error> {
        let mut pages = Vec::new();
        for start in (text.start.page_start().0..text.end.0).step_by(PAGE as usize).map(VirtAddr) {
            pages.push(Page { start, physical: translate(start).ok_or(Error::TextOutsideRam)? });
        }
        self.guard.add(vm, paused, &pages)
    }

    /// Gives the guest its own copy of `text` back, and forgets the probes in it.
    pub fn remove_text(&mut self, vm: &Vm, paused: &Paused<'_>, text: Range<VirtAddr>) -> Result<(), Error> {
        self.detours.remove(&text);
        let removed = self.by_address.extract_if(|_, &mut id| text.contains(&self.probes[id as usize].origin));
        for (_, id) in Vec::from_iter(removed) {
            let probe = &mut self.probes[id as usize];
            probe.wanted = None;
            probe.armed = None;
            self.free_ids.push(id);
        }
        self.guard.remove(vm, paused, &text)
    }

    /// Adds a probe that is not armed yet. It must be in guarded text, and must overlap no other probe. If a detour has a site
    /// for it, it goes there.
    pub fn add(&mut self, origin: VirtAddr, kind: Kind) -> ProbeId {
        let (detour, site) = self.detours.site(origin, kind).unzip();
        let address = site.unwrap_or(origin);
        let probe = Probe { address, origin, detour, kind, wanted: None, inhibitions: 0, armed: None };
        let id = match self.free_ids.pop() {
            Some(id) => {
                *self.probe_mut(id) = probe;
                id
            }
            None => {
                self.probes.push(probe);
                (self.probes.len() - 1) as ProbeId
            }
        };
        self.by_address.insert(address, id);
        if let Some(detour) = detour {
            self.detours.add_probe(detour, id);
        }
        if kind == Kind::ReturnStub {
            self.swapped.stub = Some(address);
        }
        id
    }

    /// Allocates room for `count` more probes.
    pub fn reserve(&mut self, count: usize) {
        self.probes.reserve(count);
        self.by_address.reserve(count);
    }

    /// The probe at `address`.
    #[inline]
    pub fn at(&self, address: VirtAddr) -> Option<ProbeId> {
        self.by_address.get(&address).copied()
    }

    /// The address of a probe's site.
    pub fn address(&self, id: ProbeId) -> VirtAddr {
        self.probe(id).address
    }

    /// The kind of a probe.
    pub fn kind(&self, id: ProbeId) -> Kind {
        self.probe(id).kind
    }

    /// How many probes are traps although they should be inline.
    pub fn count_without_trampoline(&self) -> usize {
        self.probes.iter().filter(|probe| probe.armed.is_some_and(|armed| armed.lacks_trampoline)).count()
    }

    /// Lets probes be armed as [`Form::Inline`] from now on.
    pub fn use_trampolines(&mut self, inline: Inline) {
        self.inline = Some(inline);
    }

    /// Whether `address` is in a trampoline.
    pub fn is_in_trampoline(&self, address: VirtAddr) -> bool {
        self.inline.as_ref().is_some_and(|inline| inline.holds(address))
    }

    /// The inline engine, if it is in use.
    pub fn trampolines(&mut self) -> Option<&mut Inline> {
        self.inline.as_mut()
    }

    /// Arms a probe, or lifts it if `form` is `None`. A site that holds an unexpected instruction is left alone.
    pub fn set(&mut self, paused: &Paused<'_>, id: ProbeId, form: Option<Form>) {
        self.probe_mut(id).wanted = form;
        if let Some(detour) = self.probe(id).detour.filter(|_| self.installs_early) {
            self.install(paused, detour);
        }
        if !self.update_site(paused, id) && !self.lifted.contains(&id) {
            self.lifted.push(id);
        }
    }

    /// Makes the site hold what is wanted there. Returns `false` if the guest's instruction does not allow that.
    fn update_site(&mut self, paused: &Paused<'_>, id: ProbeId) -> bool {
        let Probe { address, detour, kind, wanted, inhibitions, armed, .. } = *self.probe(id);
        let wanted = if inhibitions == 0 && self.suspended.is_none() { wanted } else { None };
        if wanted == armed.map(|armed| armed.form) {
            return true;
        }
        let Some(form) = wanted else {
            self.lift(paused, id);
            return true;
        };
        let bytes = &mut [0; MAX_TRAP_LEN][..kind.len()];
        let is_usable = match detour {
            Some(detour) => self.install(paused, detour),
            None => self.is_free(kind, address..address + bytes.len() as u64),
        };
        let Some(displaced) = kind.decode(&self.guard, address).filter(|_| is_usable) else {
            self.lift(paused, id);
            return false;
        };
        let mut lacks_trampoline = false;
        if let Kind::Replacement(replacement) = kind {
            bytes.copy_from_slice(replacement.bytes());
        } else if let Form::Inline(recipe) = form
            && let Some(inline) = &mut self.inline
            && let Some(point) = kind.trampoline_point(address, displaced, detour.is_some())
            && let Some(branch) = inline.branch_to_trampoline(address, point, displaced, recipe)
        {
            bytes.fill(trap::INT3);
            bytes[..branch.len()].copy_from_slice(&branch);
        } else {
            trap::encode_trap(bytes, address, kind.is_hook());
            lacks_trampoline = form != Form::Trap;
        }
        self.guard.patch_shadow(paused, address, bytes);
        self.probe_mut(id).armed = Some(Armed { form, displaced, lacks_trampoline });
        true
    }

    /// Whether a probe may be armed on these bytes of the guest's own text now.
    fn is_free(&self, kind: Kind, site: Range<VirtAddr>) -> bool {
        let is_unchecked =
            self.unchecked_writes.as_ref().is_some_and(|bytes| bytes.start < site.end && site.start < bytes.end);
        // The probes for a module's events are found only after its detours have been planned.
        let is_for_events = matches!(kind, Kind::Inside { .. } | Kind::Replacement(_));
        let is_moved = is_for_events && self.detours.overlapping(site).next().is_some();
        !is_unchecked && !is_moved
    }

    fn lift(&mut self, paused: &Paused<'_>, id: ProbeId) {
        let probe = &mut self.probes[id as usize];
        let bytes = &mut [0; MAX_TRAP_LEN][..probe.kind.len()];
        if probe.armed.take().is_some() && self.guard.read_original(probe.address, bytes).is_some() {
            self.guard.patch_shadow(paused, probe.address, bytes);
        }
    }

    /// The target of the jump that the guest now has at this probe's site, if it has a jump there.
    pub fn jump_target(&self, id: ProbeId) -> Option<VirtAddr> {
        let address = self.address(id);
        let mut bytes = SiteBytes::default();
        self.guard.read_original(address, &mut bytes)?;
        match Displaced::decode_site(&bytes)? {
            jump @ Displaced::Jump(_) => jump.branch_target(address),
            _ => None,
        }
    }
}
