//! trace-cmd's `trace.dat`, version 6, with function_graph's records and the kernel's events. An event in a trace of
//! format 1 has no schema, and becomes a `print` record with its text.
//!
//! The file has each CPU's pages together, and their number in its header. So the export makes one pass to count the
//! pages, and one more for each CPU.

mod events;
mod header;
mod pages;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use self::events::EventFormat;
use self::pages::CpuBuffer;
use crate::text::printable;
use crate::value::Occurrence;
use crate::{Call, Close, Ending, Error, Event, Identity, Moment, Nanos, Selection, TaskId, Trace, Visitor, walk};

// The ids of the record types.
const PRINT_ID: u16 = 5;
const EXIT_ID: u16 = 10;
const ENTRY_ID: u16 = 11;
const FIRST_EVENT_ID: u16 = 100;
/// The bit in `common_flags` for a hard interrupt.
const FLAG_HARDIRQ: u8 = 8;
/// An event's text is cut to this length, so that its record fits in a page.
const MAX_TEXT_LEN: usize = 3000;

/// Writes the selected calls and events. A record's time is real, and a call's duration is corrected as `selection` says.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let mut out = BufWriter::new(out);
    let contents = run_pass(trace, selection, None, &mut io::sink())?;
    out.write_all(&header::encode(trace.symbols(), &contents))?;
    for (cpu, buffer) in contents.cpus.iter().enumerate() {
        if buffer.finished_pages > 0 {
            run_pass(trace, selection, Some(cpu), &mut out)?;
        }
    }
    Ok(out.flush()?)
}

/// Writes to `out` the pages of `only_cpu`, or those of every CPU as they fill.
fn run_pass(
    trace: &Trace,
    selection: &Selection,
    only_cpu: Option<usize>,
    out: &mut dyn Write,
) -> Result<Contents, Error> {
    let contents = Contents { cpus: vec![CpuBuffer::default()], ..Contents::default() };
    let may_rewind = trace.header().held_back;
    let mut pass = Pass { contents, function_count: trace.symbols().len(), only_cpu, may_rewind, out };
    walk(trace, selection, &mut pass)?;
    Ok(pass.contents)
}

/// Returns the address for the symbol at `index`. Real addresses would be ambiguous, because modules reuse theirs.
fn fake_address(index: usize) -> u64 {
    0xffff_ffff_8000_0000 + 16 * index as u64
}

/// What the file's header must describe.
#[derive(Default)]
struct Contents {
    cpus: Vec<CpuBuffer>,
    /// The name of each pid.
    task_names: BTreeMap<u32, String>,
    /// The id and the format of each event that has a schema, by its name.
    events: BTreeMap<String, (u16, EventFormat)>,
    /// Each other event gets a symbol, after those of the functions, and its `print` records appear to come from there.
    event_names: Vec<String>,
}

impl Contents {
    /// Returns the id of the event's format and its record, unless it can have no format of its own.
    fn encode_event(&mut self, event: &Event, occurrence: Occurrence<'_>) -> Option<(u16, Vec<u8>)> {
        if !self.events.contains_key(&event.name) {
            let id = u16::try_from(usize::from(FIRST_EVENT_ID) + self.events.len()).ok()?;
            self.events.insert(event.name.clone(), (id, EventFormat::of(occurrence.schema)));
        }
        let (id, format) = &self.events[&event.name];
        // A module that is loaded again can give an event of the same name another schema.
        format.fits(occurrence.schema).then(|| (*id, format.encode(event, occurrence)))
    }
}

/// What every record says, besides its own fields.
struct Common {
    id: u16,
    time: Nanos,
    cpu: u16,
    task: TaskId,
    identity: Option<Identity>,
    irq: bool,
}

struct Pass<'a> {
    contents: Contents,
    function_count: usize,
    only_cpu: Option<usize>,
    /// Whether a call can come long after later records of its vCPU.
    may_rewind: bool,
    out: &'a mut dyn Write,
}

impl Pass<'_> {
    fn push_record<const N: usize>(&mut self, common: Common, fields: [&[u8]; N]) -> io::Result<()> {
        let cpu = usize::from(common.cpu);
        let pid = common.identity.map_or(common.task.0, |identity| identity.pid);
        match self.only_cpu {
            Some(only_cpu) if only_cpu != cpu => return Ok(()),
            Some(_) => {}
            None => {
                let name = common.identity.map_or("task".into(), |identity| printable(&identity.comm.to_text()).into());
                self.contents.task_names.insert(pid, name);
            }
        }
        let cpus = &mut self.contents.cpus;
        cpus.resize_with(cpus.len().max(cpu + 1), CpuBuffer::default);

        if self.may_rewind {
            cpus[cpu].rewind(common.time, self.out)?;
        }

        let flags = if common.irq { FLAG_HARDIRQ } else { 0 };
        let preempt_count = 0;
        let common_fields: [&[u8]; 3] = [&common.id.to_le_bytes(), &[flags, preempt_count], &pid.to_le_bytes()];
        cpus[cpu].push(common.time, common_fields.into_iter().chain(fields), self.out)
    }

    /// Returns the address of the symbol for an event.
    fn event_address(&mut self, name: &str) -> u64 {
        let names = &mut self.contents.event_names;
        let index = names.iter().position(|known| known == name).unwrap_or_else(|| {
            names.push(name.into());
            names.len() - 1
        });
        fake_address(self.function_count + index)
    }
}

impl Visitor for Pass<'_> {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let Call { cpu, task, identity, irq, .. } = *call;
        self.push_record(
            Common { id: ENTRY_ID, time: call.real_start, cpu, task, identity, irq },
            [&fake_address(call.function.0 as usize).to_le_bytes(), &(call.depth as u32).to_le_bytes()],
        )
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if close.ending == Ending::Open {
            return Ok(());
        }
        let Close { cpu, identity, .. } = *close;
        self.push_record(
            Common { id: EXIT_ID, time: close.real_end, cpu, task: call.task, identity, irq: call.irq },
            [
                &fake_address(call.function.0 as usize).to_le_bytes(),
                &(call.depth as u32).to_le_bytes(),
                &(close.overruns as u32).to_le_bytes(),
                &call.start.0.to_le_bytes(),
                &call.start.plus(close.duration).0.to_le_bytes(),
            ],
        )
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        let Moment { real_time: time, cpu, task, identity, .. } = *moment;
        let common = |id| Common { id, time, cpu, task, identity, irq: false };
        if let Some((id, record)) = occurrence.and_then(|occurrence| self.contents.encode_event(event, occurrence)) {
            return self.push_record(common(id), [&record]);
        }
        let address = self.event_address(event.short_name());
        let text = printable(&event.text);
        self.push_record(
            common(PRINT_ID),
            [&address.to_le_bytes(), &text.as_bytes()[..text.len().min(MAX_TEXT_LEN)], b"\n\0"],
        )
    }

    fn flush(&mut self) -> io::Result<()> {
        for cpu in &mut self.contents.cpus {
            cpu.finish_page(self.out)?;
        }
        Ok(())
    }
}
