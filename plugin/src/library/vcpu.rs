//! What a vCPU does when it hits a probe.

use std::cell::UnsafeCell;
use std::ffi::c_uint;
use std::sync::atomic::Ordering;

use super::api::LiveRegisters;
use super::probes::Probe;
use super::task::TaskCache;
use super::{Plugin, inherited, plugin, recorder_is_gone};
use crate::protocol::{Channel, Form, Reason, Resume};
use crate::ring::{Header, Kind, Parked, RECORD_WORDS, Record, Ring};
use crate::{AddressSpace, Clock, Cpu, Probed, Registers, now};

/// One hit in this many is timed.
const HITS_PER_SAMPLE: u32 = 257;
/// A hit that takes longer than this was interrupted by the host.
const MAX_SAMPLE_NANOSECONDS: u64 = 1000;

#[derive(Default)]
#[repr(align(64))]
pub struct VcpuCell(UnsafeCell<Option<Vcpu>>);

// SAFETY: only `with_vcpu` reaches the contents, and QEMU runs a vCPU on one thread at a time.
unsafe impl Sync for VcpuCell {}
// SAFETY: the contents hold a pointer to memory that nothing else uses, and that is tied to no thread.
unsafe impl Send for VcpuCell {}

/// Runs `job` on the vCPU that a callback has been called for.
#[inline(always)]
pub fn with_vcpu<R>(index: c_uint, job: impl FnOnce(&mut Vcpu) -> R) -> R {
    let plugin = plugin();
    // SAFETY: this is that vCPU's thread, and no callback runs inside another.
    let vcpu = unsafe { &mut *plugin.vcpus[index as usize].0.get() };
    job(vcpu.get_or_insert_with(|| Vcpu::new(plugin, index as usize)))
}

pub struct Vcpu {
    pub plugin: &'static Plugin,
    pub cpu: Cpu,
    pub registers: LiveRegisters,
    pub task: TaskCache,
    ring: &'static Ring,
    channel: Channel,
    clock: Clock,
    /// The ring has room up to this position, as far as is known.
    room_end: u64,
    /// The nanoseconds that the vCPU has waited since its last record.
    waited: u64,
    /// The address of the probe or the block that it has reached last.
    site: u64,
    hits_until_sample: u32,
    /// The sum and the number of the samples, for entries and for exits.
    samples: [(u64, u64); 2],
    pub payload: Vec<u64>,
}

impl Vcpu {
    #[cold]
    fn new(plugin: &'static Plugin, index: usize) -> Self {
        Self {
            plugin,
            cpu: plugin.config.cpu,
            registers: LiveRegisters::new(plugin.config.cpu),
            task: TaskCache::default(),
            ring: &plugin.rings.all()[index],
            channel: Channel::new(inherited(plugin.config.sockets[index])),
            clock: Clock::default(),
            room_end: 0,
            waited: 0,
            site: 0,
            hits_until_sample: HITS_PER_SAMPLE,
            samples: Default::default(),
            payload: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn now(&mut self) -> u64 {
        // SAFETY: the instruction touches no memory, and every x86-64 CPU has it.
        self.clock.read(|| unsafe { std::arch::x86_64::_rdtsc() }, now)
    }

    /// Shows the recorder the registers of this vCPU, which is about to wait before the instruction at `address`.
    pub fn park(&self, address: u64) {
        // The recorder reads no record from the future, and a counter that has jumped puts ours a few microseconds there.
        while now() < self.clock.latest() {}
        self.ring.park(Parked { address, registers: std::array::from_fn(|number| self.registers.get(number as u8)) });
    }

    /// Waits for the recorder, and returns whether the probe is to be hit again.
    #[cold]
    pub fn stop(&mut self, reason: Reason, address: u64) -> bool {
        let began = now();
        self.park(address);
        let sent = self.channel.send(&reason);
        let Some(Resume { retry }) = sent.ok().and_then(|()| self.channel.receive()) else { recorder_is_gone() };
        self.ring.unpark();
        self.plugin.flush_if_needed();
        self.waited += now() - began;
        retry
    }

    /// Waits while the gate is closed. Returns whether it was.
    #[inline(always)]
    pub fn wait_at_gate(&mut self, address: u64) -> bool {
        self.site = address;
        let is_closed = self.ring.gate.0.load(Ordering::Acquire) != 0;
        if is_closed {
            self.stop(Reason::Gate, address);
        }
        is_closed
    }

    /// Deals with a probe that is a trap, and returns the recipe of one whose hit is to be buffered.
    ///
    /// The recorder changes forms only while the gate is closed. So if the gate is open after a form has been read, every
    /// probe is at least as new as that form.
    #[inline(always)]
    fn recipe_for_hit(&mut self, probe: &Probe, address: u64) -> Option<u16> {
        loop {
            let form = probe.form();
            if self.wait_at_gate(address) {
                continue;
            }
            match form? {
                Form::Buffered(recipe) => return Some(recipe),
                Form::Trap if self.stop(Reason::Probe(probe.id()), address) => {}
                Form::Trap => return None,
            }
        }
    }

    #[inline(always)]
    pub fn enter(&mut self, probe: &Probe) {
        let site = probe.address();
        let Some(recipe) = self.recipe_for_hit(probe, site) else { return };
        let time = self.now();
        let slot = self.cpu.slot(self.registers.get(self.cpu.stack_pointer()));
        if recipe != 0 {
            self.fetch(recipe, site, slot);
        }
        let mut flags = self.report_task(time, slot);
        let return_address = self.return_address(slot);
        if i32::try_from(return_address.wrapping_sub(site).cast_signed()).is_ok() {
            flags |= Header::IS_NEAR;
        }
        self.push_hit(Record {
            header: Header::new(Kind::Entry, flags, recipe, probe.id()),
            time,
            slot,
            return_address,
        });
    }

    /// Reports a return to the address in `register`, or else to that on the stack.
    #[inline(always)]
    pub fn leave(&mut self, site: u64, register: Option<u8>) {
        let Some(recipe) = self.recipe_for_hit(&self.plugin.every_return, site) else { return };
        let time = self.now();
        let slot = self.cpu.slot(self.registers.get(self.cpu.stack_pointer()));
        if recipe != 0 {
            self.fetch(recipe, site, slot);
        }
        let flags = self.report_rename(time, slot);
        let return_address = register.map_or(0, |register| self.cpu.without_signature(self.registers.get(register)));
        self.push_hit(Record { header: Header::new(Kind::Exit, flags, recipe, 0), time, slot, return_address });
    }

    pub fn hit_inside(&mut self, probe: &Probe) {
        let Some(recipe) = self.recipe_for_hit(probe, probe.address()) else { return };
        let (time, stack_pointer) = (self.now(), self.registers.get(self.cpu.stack_pointer()));
        self.fetch(recipe, probe.address(), stack_pointer);
        let slot = self.cpu.slot(stack_pointer);
        let header = Header::new(Kind::Inside, self.report_task(time, slot), recipe, probe.id());
        self.push_with_payload(Record { header, time, slot, return_address: 0 });
    }

    pub fn probed(&self, site: u64, slot: u64) -> Probed<'_, LiveRegisters> {
        let space = self.plugin.kernel.get().map(|&(mmu, _)| AddressSpace::of(mmu, &self.registers));
        Probed {
            cpu: self.cpu,
            registers: &self.registers,
            memory: space.map(|space| (&self.plugin.ram, space)),
            site,
            slot,
        }
    }

    /// Fills the payload.
    #[inline(never)]
    fn fetch(&mut self, recipe: u16, site: u64, slot: u64) {
        let recipe = self.plugin.recipes[usize::from(recipe)].get().expect("a recipe is added before it is used");
        if recipe.rereads_task {
            self.plugin.task_generation.fetch_add(1, Ordering::Release);
        }
        let mut payload = std::mem::take(&mut self.payload);
        let needs_memory = !recipe.programs.is_empty() || recipe.words.len() > self.cpu.arguments().len();
        let probed = if needs_memory {
            self.probed(site, slot)
        } else {
            Probed { cpu: self.cpu, registers: &self.registers, memory: None, site, slot }
        };
        probed.fetch(recipe, &mut payload);
        self.payload = payload;
    }

    #[inline(always)]
    fn push_hit(&mut self, record: Record) {
        if !self.payload.is_empty() {
            return self.push_with_payload(record);
        }
        self.push(record, &[]);
        self.hits_until_sample -= 1;
        if self.hits_until_sample == 0 {
            self.sample_cost(record);
        }
    }

    #[cold]
    fn sample_cost(&mut self, record: Record) {
        self.hits_until_sample = HITS_PER_SAMPLE;
        let (cost, index) = (self.now() - record.time, usize::from(record.header.kind() == Kind::Exit));
        if cost <= MAX_SAMPLE_NANOSECONDS {
            let (sum, count) = &mut self.samples[index];
            (*sum, *count) = (*sum + cost, *count + 1);
            self.ring.costs[index].0.store(*sum / *count, Ordering::Relaxed);
        }
    }

    /// Pushes a record with the payload, and empties that.
    #[inline(never)]
    pub fn push_with_payload(&mut self, record: Record) {
        let mut payload = std::mem::take(&mut self.payload);
        self.push(record, &payload);
        payload.clear();
        self.payload = payload;
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record, payload: &[u64]) {
        // The record may have one for a wait before it.
        let len = 2 * RECORD_WORDS + 1 + payload.len() as u64;
        let waited = std::mem::take(&mut self.waited);
        if self.ring.written() + len > self.room_end {
            self.make_room(len);
        }
        if waited != 0 {
            self.ring.push(Record { header: Header::new(Kind::Wait, 0, 0, 0), slot: waited, ..record }, &[]);
        }
        self.ring.push(record, payload);
    }

    /// The guest waits for room rather than lose a record. An empty ring takes one that is over the limit.
    #[cold]
    fn make_room(&mut self, len: u64) {
        loop {
            let (read, written) = (self.ring.read(), self.ring.written());
            self.room_end = read + self.plugin.config.ring_limit;
            if written + len <= self.room_end || read == written {
                return;
            }
            self.stop(Reason::RingFull, self.site);
        }
    }
}
