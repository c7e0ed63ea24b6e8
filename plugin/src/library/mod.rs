//! The half of the crate that runs inside QEMU. This file starts it, and carries out the recorder's changes.

mod api;
mod branches;
mod probes;
mod task;
mod translate;
mod vcpu;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use self::api::{PluginId, VcpuWord};
use self::probes::{Probe, Probes};
use self::translate::Translations;
use self::vcpu::{VcpuCell, with_vcpu};
use crate::protocol::{Applied, Change, Channel, Config, Form, ProbeKind, Recipe, Tasks};
use crate::ring::Rings;
use crate::{Mmu, Ram, Registers};

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

struct Plugin {
    id: PluginId,
    config: Config,
    ram: Ram,
    rings: Rings,
    vcpus: Vec<VcpuCell>,
    kernel: OnceLock<(Mmu, Option<Tasks>)>,
    recipes: Vec<OnceLock<Box<Recipe>>>,
    every_return: Probe,
    /// This changes whenever a stack may have passed to a new task.
    task_generation: AtomicU64,
    /// Whether the vCPU's branches are recorded.
    is_stepping: VcpuWord,
    /// The address of the [`translate::Decoded`] for the instruction that the vCPU has begun last, or 0.
    last_instruction: VcpuWord,
    needs_flush: AtomicBool,
    state: Mutex<State>,
}

/// What decides how a block is translated.
#[derive(Default)]
struct State {
    probes: Probes,
    translations: Translations,
    recipe_count: usize,
    /// Whether blocks are translated so that their branches can be recorded, which slows them.
    follows_branches: bool,
}

#[inline(always)]
fn plugin() -> &'static Plugin {
    PLUGIN.get().expect("no callback is registered before that is set")
}

/// The recorder ends QEMU by closing its sockets. An orderly exit would wait for vCPUs that may be inside a callback.
fn recorder_is_gone() -> ! {
    _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    std::process::abort()
}

fn inherited(descriptor: RawFd) -> OwnedFd {
    // SAFETY: the recorder has passed the descriptor to QEMU for the plugin alone, and names each only once.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

/// The one argument is `control=DESCRIPTOR`.
///
/// # Safety
///
/// `arguments` must point to `count` C strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: PluginId,
    _: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: that is this function's contract.
    let argument = (count == 1).then(|| unsafe { CStr::from_ptr(*arguments) });
    let descriptor = argument.and_then(|argument| argument.to_str().ok()?.strip_prefix("control=")?.parse().ok());
    descriptor.and_then(|descriptor| install(id, Channel::new(inherited(descriptor)))).is_none().into()
}

fn install(id: PluginId, mut control: Channel) -> Option<()> {
    let config: Config = control.receive()?;
    let mut words = VcpuWord::allocate(3);
    let plugin = Plugin {
        id,
        ram: Ram::new(File::from(inherited(config.ram)), config.ram_regions.clone()).ok()?,
        rings: Rings::new(File::from(inherited(config.rings))).ok()?,
        vcpus: config.sockets.iter().map(|_| VcpuCell::default()).collect(),
        kernel: OnceLock::new(),
        recipes: (0..=u16::MAX).map(|_| OnceLock::new()).collect(),
        every_return: Probe::new(words.next()?),
        task_generation: AtomicU64::new(0),
        is_stepping: words.next()?,
        last_instruction: words.next()?,
        needs_flush: AtomicBool::new(false),
        state: Mutex::default(),
        config,
    };
    PLUGIN.set(plugin).ok()?;
    api::register(id, translate::translate, [sleep, wake]);
    std::thread::Builder::new()
        .name("guestgraph".into())
        .spawn(move || serve(control).unwrap_or_else(|| recorder_is_gone()))
        .ok()
        .map(drop)
}

fn serve(mut control: Channel) -> Option<()> {
    let plugin = plugin();
    loop {
        let changes: Vec<Change> = control.receive()?;
        let mut state = plugin.state();
        for change in changes {
            if plugin.apply(&mut state, change) {
                plugin.needs_flush.store(true, Ordering::SeqCst);
            }
        }
        drop(state);
        control.send(&Applied { needs_flush: plugin.needs_flush.load(Ordering::SeqCst) }).ok()?;
    }
}

extern "C" fn sleep(_: PluginId, index: c_uint) {
    with_vcpu(index, |vcpu| vcpu.park(vcpu.registers.get(vcpu.cpu.program_counter())));
}

extern "C" fn wake(_: PluginId, index: c_uint) {
    plugin().rings.all()[index as usize].unpark();
    plugin().flush_if_needed();
}

extern "C" fn flushed(id: PluginId) {
    let plugin = plugin();
    let mut state = plugin.state();
    plugin.needs_flush.store(false, Ordering::SeqCst);
    plugin.vcpu_indices().for_each(|vcpu| plugin.last_instruction.set(vcpu, 0));
    state.translations = Translations::default();
    api::register(id, translate::translate, [sleep, wake]);
}

impl Plugin {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic aborts")
    }

    fn vcpu_indices(&self) -> std::ops::Range<c_uint> {
        0..self.vcpus.len() as c_uint
    }

    fn flush_if_needed(&self) {
        if self.needs_flush.load(Ordering::SeqCst) {
            api::reset(self.id, flushed);
        }
    }

    /// Returns whether the change makes some translation stale.
    fn apply(&'static self, state: &mut State, change: Change) -> bool {
        match change {
            // The blocks so far have no callbacks on their returns.
            Change::Start(mmu, tasks) => return self.kernel.set((mmu, tasks)).is_ok(),
            Change::AddRecipe(recipe) => {
                _ = self.recipes[state.recipe_count].set(recipe.into());
                state.recipe_count += 1;
            }
            Change::AddProbe(id, _, ProbeKind::EveryReturn) => state.probes.adopt(id, &self.every_return),
            Change::AddProbe(id, address, kind) => {
                state.probes.add(id, address, kind);
                return state.translations.may_cover(address);
            }
            Change::RemoveProbe(id) => {
                self.set_probe(state, id, None);
                state.probes.remove(id);
            }
            Change::SetProbe(id, form) => self.set_probe(state, id, form),
            Change::SetStepping(vcpu, is_on) => {
                self.is_stepping.set(vcpu.into(), is_on.into());
                return !std::mem::replace(&mut state.follows_branches, true);
            }
            Change::TextChanged => return true,
        }
        false
    }

    fn set_probe(&self, state: &State, id: u32, form: Option<Form>) {
        let probe = state.probes.get(id);
        probe.set_form(form);
        self.vcpu_indices().for_each(|vcpu| probe.is_armed.set(vcpu, form.is_some().into()));
    }
}
