//! Keeps probes out of the way while the guest patches its own text.
//!
//! Linux checks the old bytes before it patches, and reads back what it wrote. A target may have no way to hide a probe
//! from such a read. So each of the kernel's patching functions is hooked, and from the hook until the function returns,
//! the probes that it would read are taken out. That stretch is called a window.
//!
//! An emulator has nothing in the text but the static branches that it forces, and no stub to return through. Its one window
//! lasts until the guest has let go of its lock on static branches.

use std::ops::Range;

use guestgraph_graph::{Kind, Patch};
use guestgraph_guest::{HookKind, MemoryReader, Probing};

use crate::order::Core;
use crate::plan::Role;
use crate::target::{ProbeId, StoppedCpu, Target};
use crate::traps;

/// Each of Linux's patching paths runs under a lock, so further windows are ones that will never close.
const MAX_WINDOWS: usize = 16;
const MAX_KPROBED_FUNCTIONS: usize = 1 << 16;

/// A call of one of the guest's patching functions, which returns through the return stub.
struct Window {
    slot: u64,
    /// Where the patching function returns to, which is the code that the trace names as the writer.
    caller: u64,
    hidden: Hidden,
    /// Whether the trace says that calls may be missing while the window is open.
    is_gap: bool,
}

/// The probes that a window has taken out.
enum Hidden {
    Probes(Vec<ProbeId>),
    Everything,
}

#[derive(Default)]
pub struct Patching {
    windows: Vec<Window>,
    /// The functions in which a kprobe has been prepared, in address order.
    kprobed_functions: Vec<Range<u64>>,
    /// How many times the guest has written to its text.
    pub text_writes: u64,
    /// How many probes those writes have overwritten.
    pub overwritten_probes: u64,
}

impl Patching {
    /// The function at `slot` writes a few bytes. It needs no probe hidden, but what it overwrites is armed again when it
    /// returns.
    pub fn poke_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
    ) -> Result<(), T::Error> {
        self.open_window(core, vcpu, slot, Hidden::Probes(Vec::new()), "")?;
        core.target.expect_read_back();
        Ok(())
    }

    /// The function at `slot` checks the static branch that the `struct jump_entry` at `entry` describes.
    pub fn static_branch_change_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
        entry: u64,
    ) -> Result<(), T::Error> {
        // The entry starts with the distance to its site.
        let model = core.recorder.code().kernel.arch().data_model();
        let distance = MemoryReader::new(&T::inspect(vcpu), model).read_u32(entry).unwrap_or(0).cast_signed();
        let Some(probe) = core.events.switch_at(core, entry.wrapping_add_signed(distance.into())) else {
            return Ok(());
        };
        if core.recorder.code().kernel.probing() == Probing::Emulated {
            if let Some(Window { hidden: Hidden::Probes(probes), .. }) = self.windows.first_mut() {
                let pause = core.pause();
                core.target.hide_probe(&pause, probe);
                probes.push(probe);
                return Ok(());
            }
            let gap = "an event may be missed while the guest switches that tracepoint";
            return self.open_window(core, vcpu, slot, Hidden::Probes(vec![probe]), gap);
        }
        // The vCPU that patches has no need of the site meanwhile, so only another one can miss it.
        let has_others = core.target.cpu_count() > 1;
        let gap = has_others.then_some("another vCPU may miss an event while the guest switches that tracepoint");
        self.open_window(core, vcpu, slot, Hidden::Probes(vec![probe]), gap.unwrap_or_default())
    }

    /// Closes an emulator's window, if the guest is done. It cannot begin again meanwhile, since it would have to pass the hook.
    pub fn poll<T: Target>(&mut self, core: &mut Core<'_, T>) -> Result<(), T::Error> {
        let code = core.recorder.code();
        let (Some(window), Probing::Emulated) = (self.windows.first(), code.kernel.probing()) else { return Ok(()) };
        let (memory, model) = (core.target.kernel_memory(), code.kernel.arch().data_model());
        let owner = |lock: u64| MemoryReader::new(&memory, model).read_word(lock.wrapping_add(code.slide));
        if code.kernel.jump_label_lock().and_then(owner) == Some(0) {
            self.frame_returned(core, window.slot)
        } else {
            Ok(())
        }
    }

    /// The function at `slot` compares every mcount site with what the guest's ftrace last put there, and rewrites it.
    pub fn ftrace_switch_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
    ) -> Result<(), T::Error> {
        // The hook on pokes goes too, since the tens of thousands that follow need no window each.
        let probes =
            core.table.select(|probe| matches!(probe.role, Role::Entry(_) | Role::Hook(HookKind::TextPoke, _)));
        let gap = "no call is seen to begin while the guest's ftrace rewrites its sites";
        self.open_window(core, vcpu, slot, Hidden::Probes(probes), gap)
    }

    /// The function at `slot` copies the instructions at the address of the `struct kprobe` at `kprobe`.
    pub fn kprobe_preparation_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
        kprobe: u64,
    ) -> Result<(), T::Error> {
        let code = core.recorder.code();
        let arch = code.kernel.arch();
        let address_field = kprobe.wrapping_add(arch.kprobe_address_offset());
        let address = MemoryReader::new(&T::inspect(vcpu), arch.data_model()).read_word(address_field);
        let function = address.and_then(|address| code.function_at(address)).map(|function| function.extent);
        if let Some(function) = &function
            && !self.kprobed_functions.contains(function)
            && self.kprobed_functions.len() < MAX_KPROBED_FUNCTIONS
        {
            let index = self.kprobed_functions.partition_point(|known| known.start < function.start);
            self.kprobed_functions.insert(index, function.clone());
        }
        let probes = probes_in(core, function.as_slice());
        self.open_window(core, vcpu, slot, Hidden::Probes(probes), KPROBE_GAP)
    }

    /// The function at `slot` copies the instructions after the kprobes that were prepared before.
    pub fn kprobe_optimisation_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
    ) -> Result<(), T::Error> {
        let probes = probes_in(core, &self.kprobed_functions);
        self.open_window(core, vcpu, slot, Hidden::Probes(probes), KPROBE_GAP)
    }

    /// The function at `slot` rewrites all of the kernel's text. If the target went on reporting writes, each of a few
    /// hundred thousand would stop the guest.
    pub fn full_rewrite_begins<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
    ) -> Result<(), T::Error> {
        if core.recorder.code().kernel.probing() == Probing::Emulated {
            return Ok(());
        }
        let gap = "no call is seen while the booting kernel rewrites all its text";
        self.open_window(core, vcpu, slot, Hidden::Everything, gap)
    }

    /// `gap_reason` goes into the trace if the window takes out a probe that was armed, unless it is empty.
    fn open_window<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        slot: u64,
        hidden: Hidden,
        gap_reason: &str,
    ) -> Result<(), T::Error> {
        if self.windows.len() == MAX_WINDOWS {
            self.frame_returned(core, self.windows[0].slot)?;
        }
        let caller = core.target.return_address(vcpu, slot).unwrap_or(slot);
        core.target.swap_return_address(vcpu, slot);

        let mut is_gap = false;
        match &hidden {
            Hidden::Probes(probes) if probes.is_empty() => {}
            Hidden::Probes(probes) => {
                let pause = core.pause();
                for &probe in probes {
                    is_gap |= core.target.hide_probe(&pause, probe);
                }
            }
            Hidden::Everything => {
                let pause = core.pause();
                core.target.suspend_probes(&pause)?;
                is_gap = true;
            }
        }
        is_gap &= core.arming.standby.is_none() && !gap_reason.is_empty();
        if is_gap {
            core.recorder.output().note_gap(gap_reason);
        }
        self.windows.push(Window { slot, caller, hidden, is_gap });
        Ok(())
    }

    /// Closes the windows of the frame at `slot`, which has returned through the stub. There are several if one patching
    /// function has tail-called another.
    pub fn frame_returned<T: Target>(&mut self, core: &mut Core<'_, T>, slot: u64) -> Result<(), T::Error> {
        for window in self.windows.extract_if(.., |window| window.slot == slot) {
            match window.hidden {
                Hidden::Probes(probes) if probes.is_empty() => {}
                Hidden::Probes(probes) => {
                    let pause = core.pause();
                    for probe in probes {
                        core.target.show_probe(&pause, probe);
                    }
                }
                Hidden::Everything => {
                    let pause = core.pause();
                    core.target.resume_probes(&pause)?;
                }
            }
            core.target.rearm_overwritten_probes();
            if window.is_gap {
                core.recorder.output().note_change("the gap ends");
            }
        }
        Ok(())
    }

    /// Records that `vcpu` has written `bytes` to the text at `address`, over this many armed probes.
    pub fn record_write<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        address: u64,
        bytes: &[u8],
        overwritten_probes: usize,
    ) {
        self.text_writes += 1;

        let cpu = T::inspect(vcpu);
        let graph = &mut core.recorder.graph;
        let stack = graph.layout.stack_of(cpu.stack_pointer());
        let writer = match self.windows.iter().find(|window| graph.layout.stack_of(window.slot) == stack) {
            Some(window) => window.caller,
            None => cpu.instruction_pointer(),
        };
        let writer = graph.sink.locate_after_instruction(writer);
        let patch = Kind::Patch(Box::new(Patch { target: graph.sink.locate(address), bytes: bytes.into(), writer }));
        traps::note_in_task(core, vcpu, patch);

        // A static branch is forced again as soon as each write is done, and the check before them has noted any gap.
        let is_static_branch =
            [address, address.wrapping_sub(1)].iter().any(|&site| core.events.switch_at(core, site).is_some());
        if overwritten_probes > 0 && !is_static_branch {
            self.overwritten_probes += overwritten_probes as u64;
            let place = core.recorder.code().describe(address).unwrap_or_default();
            core.recorder.output().note_gap(&format!(
                "the guest has overwritten the probe at {place}, which is out until that holds a site again"
            ));
        }
    }
}

const KPROBE_GAP: &str = "a function is not seen while the guest copies its code for a kprobe";

/// Returns the probes in `functions`, which are in address order. The return stub stays, since the window needs it.
fn probes_in<T>(core: &Core<'_, T>, functions: &[Range<u64>]) -> Vec<ProbeId> {
    let is_in_functions = |address: u64| {
        let index = functions.partition_point(|function| function.end <= address);
        functions.get(index).is_some_and(|function| function.contains(&address))
    };
    core.table.select(|probe| probe.role != Role::ReturnStub && is_in_functions(probe.address))
}
