//! Makes the records that enter again the calls that were open at the end of what a window has dropped.

use crate::trace::Chunk;
use crate::trace::codec::{Context, Encoder, read_operations};
use crate::trace::index::{Callee, Ledger, OpenCall, TaskState};
use crate::trace::runnable::RunQueue;
use crate::trace::segment::StoredStream;
use crate::{Kind, Nanos, Origin, TaskId};

/// A chunk of the prologue ends with the first task that takes it past this many bytes.
const MAX_LEN: usize = 1 << 20;

/// Returns the chunks that a reader needs before the first record that a window still holds. There are none if the `dropped`
/// records are none.
pub fn chunks(dropped: &Ledger, run_queue: &RunQueue) -> Vec<Chunk> {
    let Some(window_start) = dropped.latest_time.map(Nanos) else { return Vec::new() };
    let mut encoder = Encoder::new(1);
    let mut chunks = Vec::new();
    let mut end_chunk = |encoder: &mut Encoder| {
        chunks.extend(Chunk::segment(vec![StoredStream::plain(encoder.stream())]));
        encoder.clear();
    };

    for (&id, task) in &dropped.tasks {
        write_task(&mut encoder, id, &task.state);
        if let Some(woken) = run_queue.woken(id) {
            encoder.push_operation(&Kind::Runnable, woken, 0);
        }
        if encoder.stream().columns().map(<[u8]>::len).iter().sum::<usize>() > MAX_LEN {
            end_chunk(&mut encoder);
        }
    }
    let text = "the flight recorder's window begins; the calls above were open then";
    encoder.push_context(Context::default(), None, window_start);
    encoder.push_operation(&Kind::Change(text.into()), window_start, 0);
    end_chunk(&mut encoder);
    chunks
}

fn write_task(encoder: &mut Encoder, task: TaskId, state: &TaskState) {
    // Each record carries all that the tracer has cost since the one before.
    let mut cost = 0;
    for call in &state.calls {
        encoder.push_context(Context { cpu: call.cpu, task }, None, Nanos(call.start));
        write_entry(encoder, call, std::mem::replace(&mut cost, call.times.total().cost));
    }

    let time = Nanos(state.time);
    encoder.push_context(Context { cpu: state.cpu, task }, None, time);
    if let Some(name) = state.name {
        encoder.push_operation(&Kind::Name(name.0), time, 0);
    }
    if state.is_off_cpu {
        encoder.push_operation(&Kind::Off, time, cost);
    }
}

fn write_entry(encoder: &mut Encoder, call: &OpenCall, cost: u64) {
    let time = Nanos(call.start);
    let values = read_operations(&call.operations, usize::MAX).expect("a digest has read them");
    for kind in call.name.map(|name| Kind::Name(name.0)).into_iter().chain(values) {
        encoder.push_operation(&kind, time, 0);
    }
    let (site, origin) = match call.callee {
        Callee::Numbered(site) => return encoder.push_enter(site, call.irq, time, cost),
        Callee::Probed(site) => (site, Origin::Probe),
        Callee::FromBranch(site) => (site, Origin::Branch),
    };
    let kind = Kind::Enter { function: site.function, caller: site.caller, irq: call.irq, origin };
    encoder.push_operation(&kind, time, cost);
}
