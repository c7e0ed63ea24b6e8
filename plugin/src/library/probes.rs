//! The probes that the recorder has added.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::api::VcpuWord;
use crate::protocol::{Form, ProbeKind};

/// Probes are made this many at a time.
const PROBES_PER_BATCH: usize = 4096;

// A form is stored as one of these, or as the number of a recipe.
const DISARMED: u32 = 1 << 16;
const TRAP: u32 = DISARMED + 1;

/// Translated code holds the address of a probe, so none is ever freed. It is used again with its id.
pub struct Probe {
    /// This decides whether the probe's callback is called at all.
    pub is_armed: VcpuWord,
    form: AtomicU32,
    id: AtomicU32,
    address: AtomicU64,
}

impl Probe {
    pub fn new(is_armed: VcpuWord) -> Self {
        Self { is_armed, form: DISARMED.into(), id: 0.into(), address: 0.into() }
    }

    #[inline(always)]
    pub fn form(&self) -> Option<Form> {
        match self.form.load(Ordering::Acquire) {
            DISARMED => None,
            TRAP => Some(Form::Trap),
            recipe => Some(Form::Buffered(recipe as u16)),
        }
    }

    pub fn set_form(&self, form: Option<Form>) {
        let stored = match form {
            None => DISARMED,
            Some(Form::Trap) => TRAP,
            Some(Form::Buffered(recipe)) => recipe.into(),
        };
        self.form.store(stored, Ordering::Release);
    }

    #[inline(always)]
    pub fn id(&self) -> u32 {
        self.id.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.address.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub struct Probes {
    by_id: Vec<&'static Probe>,
    by_address: HashMap<u64, Vec<(&'static Probe, ProbeKind)>>,
}

impl Probes {
    pub fn get(&self, id: u32) -> &'static Probe {
        self.by_id[id as usize]
    }

    /// Returns the probes at `address`, in the order that they were added in.
    pub fn at(&self, address: u64) -> &[(&'static Probe, ProbeKind)] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    fn make_room_for(&mut self, id: u32) {
        while self.by_id.len() <= id as usize {
            let batch: &[Probe] = Vec::from_iter(VcpuWord::allocate(PROBES_PER_BATCH).map(Probe::new)).leak();
            self.by_id.extend(batch);
        }
    }

    /// Gives this id to a probe that is at no address.
    pub fn adopt(&mut self, id: u32, probe: &'static Probe) {
        self.make_room_for(id);
        probe.id.store(id, Ordering::Relaxed);
        self.by_id[id as usize] = probe;
    }

    pub fn add(&mut self, id: u32, address: u64, kind: ProbeKind) {
        self.make_room_for(id);
        let probe = self.get(id);
        probe.id.store(id, Ordering::Relaxed);
        probe.address.store(address, Ordering::Relaxed);
        self.by_address.entry(address).or_default().push((probe, kind));
    }

    pub fn remove(&mut self, id: u32) {
        let address = self.get(id).address();
        let mut others = self.by_address.remove(&address).unwrap_or_default();
        others.retain(|(probe, _)| probe.id() != id);
        self.by_address.extend((!others.is_empty()).then_some((address, others)));
    }
}
