//! Decides which callbacks a block gets as QEMU translates it.

use std::collections::{HashMap, HashSet};
use std::ffi::c_uint;
use std::ptr;

use super::api::{Block, Instruction, PluginId};
use super::probes::Probe;
use super::vcpu::with_vcpu;
use super::{Plugin, plugin};
use crate::arch::{Branch, Flow, Target};
use crate::memory::PAGE_SIZE;
use crate::protocol::{Landmark, ProbeKind, REQUEST_KEY, Reason};
use crate::{Cpu, Registers};

const MAX_INSTRUCTION_LEN: usize = 16;

/// An instruction, as the callbacks that need more than its address get it.
#[derive(Clone, Copy)]
pub struct Decoded {
    pub address: u64,
    len: usize,
    bytes: [u8; MAX_INSTRUCTION_LEN],
    pub branch: Option<Branch>,
}

impl Decoded {
    fn new(cpu: Cpu, instruction: Instruction<'_>) -> Self {
        let (address, mut bytes) = (instruction.address(), [0; MAX_INSTRUCTION_LEN]);
        let len = instruction.read(&mut bytes);
        Self { address, len, bytes, branch: cpu.decode(address, &bytes[..len]) }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// # Safety
    ///
    /// `data` must come from [`Translations::keep`], with no flush since then.
    pub unsafe fn kept<'a>(data: usize) -> &'a Self {
        // SAFETY: only a flush frees it.
        unsafe { &*ptr::with_exposed_provenance(data) }
    }
}

/// What the blocks since the last flush depend on.
#[derive(Default)]
pub struct Translations {
    pages: HashSet<u64>,
    instructions: HashMap<(u64, [u8; MAX_INSTRUCTION_LEN]), Box<Decoded>>,
}

impl Translations {
    pub fn may_cover(&self, address: u64) -> bool {
        self.pages.contains(&(address / PAGE_SIZE))
    }

    /// Returns the address of a copy of `decoded` that lasts until the next flush.
    fn keep(&mut self, decoded: Decoded) -> usize {
        let kept = self.instructions.entry((decoded.address, decoded.bytes)).or_insert_with(|| decoded.into());
        ptr::from_ref::<Decoded>(kept).expose_provenance()
    }
}

pub extern "C" fn translate(_: PluginId, block: Block) {
    let plugin = plugin();
    let (cpu, kernel_start) = (plugin.config.cpu, plugin.config.kernel_start);
    if let Some(landmark) = plugin.config.landmark.filter(|_| plugin.kernel.get().is_none()) {
        report_landmark(plugin, &block, landmark);
    }
    plugin.flush_if_needed();

    // A run that traces nothing says nothing about tasks, and its code is left as it is.
    let is_traced = matches!(plugin.kernel.get(), Some((_, Some(_))));
    let state = &mut *plugin.state();
    for (index, instruction) in block.instructions().enumerate() {
        let decoded = Decoded::new(cpu, instruction);
        let address = decoded.address;
        if state.follows_branches {
            let kept = state.translations.keep(decoded);
            if index == 0 {
                block.call_if(plugin.is_stepping, on_block, address as usize);
            }
            instruction.store(plugin.last_instruction, kept as u64);
        }
        if address < kernel_start {
            if cpu.is_request(decoded.bytes()) {
                instruction.call(on_request, address as usize);
            }
            continue;
        }

        if index == 0 || address % PAGE_SIZE < MAX_INSTRUCTION_LEN as u64 {
            state.translations.pages.insert(address / PAGE_SIZE);
        }
        for &(probe, kind) in state.probes.at(address) {
            let callback = if kind == ProbeKind::Entry { on_entry } else { on_inside };
            instruction.call_if(probe.is_armed, callback, ptr::from_ref(probe).expose_provenance());
        }
        if let Some(branch) = decoded.branch.filter(|branch| is_traced && branch.flow == Flow::Return) {
            let usual_target = cpu.link_register().map_or(Target::Unknown, Target::Register);
            if branch.is_conditional_return || branch.target != usual_target {
                instruction.call_if(plugin.every_return.is_armed, on_other_return, state.translations.keep(decoded));
            } else {
                instruction.call_if(plugin.every_return.is_armed, on_return, address as usize);
            }
        }
    }
}

/// Only the first vCPU runs this early, and the recorder may add probes to this very block before it answers.
fn report_landmark(plugin: &Plugin, block: &Block, landmark: Landmark) {
    for address in block.instructions().map(Instruction::address) {
        if address >= plugin.config.kernel_start && (address ^ landmark.address) & landmark.fixed_bits == 0 {
            with_vcpu(0, |vcpu| vcpu.stop(Reason::Landmark, address));
        }
    }
}

fn probe_from(data: usize) -> &'static Probe {
    // SAFETY: the callback was registered with the address of a probe, and none is ever freed.
    unsafe { &*ptr::with_exposed_provenance(data) }
}

extern "C" fn on_entry(index: c_uint, probe: usize) {
    with_vcpu(index, |vcpu| vcpu.enter(probe_from(probe)));
}

extern "C" fn on_inside(index: c_uint, probe: usize) {
    with_vcpu(index, |vcpu| vcpu.hit_inside(probe_from(probe)));
}

extern "C" fn on_return(index: c_uint, address: usize) {
    with_vcpu(index, |vcpu| vcpu.leave(address as u64, vcpu.cpu.link_register()));
}

extern "C" fn on_other_return(index: c_uint, decoded: usize) {
    // SAFETY: a flush drops this callback's block too.
    let decoded = unsafe { Decoded::kept(decoded) };
    let Some(Branch { target: Target::Register(register), is_conditional_return, .. }) = decoded.branch else { return };
    with_vcpu(index, |vcpu| {
        if !is_conditional_return || vcpu.cpu.takes_return(decoded.bytes(), &vcpu.registers) {
            vcpu.leave(decoded.address, Some(register));
        }
    });
}

extern "C" fn on_block(index: c_uint, address: usize) {
    let last = plugin().last_instruction.get(index) as usize;
    if last != 0 {
        // SAFETY: a flush sets that word to 0.
        with_vcpu(index, |vcpu| vcpu.begin_block(unsafe { Decoded::kept(last) }, address as u64));
    }
}

extern "C" fn on_request(index: c_uint, address: usize) {
    with_vcpu(index, |vcpu| {
        if vcpu.registers.get(vcpu.cpu.arguments()[4]) == REQUEST_KEY {
            vcpu.stop(Reason::Request, address as u64);
        }
    });
}
