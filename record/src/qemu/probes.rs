//! The probes that the plugin has been given, and the static branches that are forced in the guest's text.

use std::ops::Range;

use guestgraph_guest::Memory;
use guestgraph_plugin::protocol::{self, Change, Form};
use guestgraph_qemu::Vm;
use guestgraph_tracer::{ProbeForm, ProbeId, ProbeKind};

use super::KernelSpace;

/// The id of the trap that begins a recording. The tracer never gets that one.
pub const TRIPWIRE: u32 = 0;

struct Probe {
    address: u64,
    kind: ProbeKind,
    form: Option<ProbeForm>,
    /// How many times a replacement has been hidden, and not shown again.
    hidden: u32,
    /// The guest's own instruction, while a replacement is in its place.
    displaced: Option<Vec<u8>>,
}

pub struct Probes<'a> {
    vm: &'a Vm,
    text: KernelSpace,
    /// Indexed by [`ProbeId`].
    all: Vec<Option<Probe>>,
    free_ids: Vec<u32>,
}

impl<'a> Probes<'a> {
    pub fn new(vm: &'a Vm, text: KernelSpace) -> Self {
        Self { vm, text, all: (0..=TRIPWIRE).map(|_| None).collect(), free_ids: Vec::new() }
    }

    /// Returns `None` for a probe that has been removed since a vCPU reached it.
    pub fn address_and_kind(&self, id: ProbeId) -> Option<(u64, ProbeKind)> {
        self.all.get(id.0 as usize)?.as_ref().map(|probe| (probe.address, probe.kind))
    }

    pub fn add(&mut self, address: u64, kind: ProbeKind) -> ProbeId {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() as u32 - 1
        });
        self.all[id as usize] = Some(Probe { address, kind, form: None, hidden: 0, displaced: None });
        let reported = match kind {
            ProbeKind::Entry => protocol::ProbeKind::Entry,
            ProbeKind::Exit { .. } => protocol::ProbeKind::EveryReturn,
            ProbeKind::Replacement(_) => return ProbeId(id),
            _ => protocol::ProbeKind::Inside,
        };
        self.vm.change(Change::AddProbe(id, address, reported));
        ProbeId(id)
    }

    pub fn set(&mut self, id: ProbeId, form: Option<ProbeForm>) {
        let Some(probe) = self.all[id.0 as usize].as_mut().filter(|probe| probe.form != form) else { return };
        probe.form = form;
        if matches!(probe.kind, ProbeKind::Replacement(_)) {
            return self.update_text(id);
        }
        let translate = |form| match form {
            ProbeForm::Trap => Form::Trap,
            ProbeForm::Inline(recipe) => Form::Buffered(recipe.0),
        };
        self.vm.change(Change::SetProbe(id.0, form.map(translate)));
    }

    /// Hides a replacement or shows it again, and says whether it is armed.
    pub fn set_hidden(&mut self, id: ProbeId, is_hidden: bool) -> bool {
        let Some(probe) = &mut self.all[id.0 as usize] else { return false };
        probe.hidden = probe.hidden.saturating_add_signed(if is_hidden { 1 } else { -1 });
        let is_armed = probe.form.is_some();
        self.update_text(id);
        is_armed
    }

    /// Puts a replacement into the text, or takes it out. Text that is not mapped cannot run, and so needs neither.
    fn update_text(&mut self, id: ProbeId) {
        let Some(probe) = &mut self.all[id.0 as usize] else { return };
        let ProbeKind::Replacement(replacement) = probe.kind else { return };
        let bytes = match (probe.form.is_some() && probe.hidden == 0, probe.displaced.take()) {
            (true, None) => {
                let mut own = vec![0; replacement.bytes().len()];
                probe.displaced = self.text.read(probe.address, &mut own).map(|()| own);
                replacement.bytes().into()
            }
            (false, Some(own)) => own,
            (_, unchanged) => return probe.displaced = unchanged,
        };
        self.text.get().write(self.vm.ram(), probe.address, &bytes);
        self.vm.change(Change::TextChanged);
    }

    pub fn remove_text(&mut self, text: &Range<u64>) {
        for id in (0..self.all.len() as u32).map(ProbeId) {
            let Some((_, kind)) = self.address_and_kind(id).filter(|(address, _)| text.contains(address)) else {
                continue;
            };
            self.set(id, None);
            if !matches!(kind, ProbeKind::Replacement(_)) {
                self.vm.change(Change::RemoveProbe(id.0));
            }
            self.all[id.0 as usize] = None;
            self.free_ids.push(id.0);
        }
    }
}
