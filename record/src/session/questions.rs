//! Passes the questions of the guest's `modprobe` and `trace` on to the host's services, and acts on what `trace` asks.

use std::sync::Mutex;

use guestgraph_graph::text::printable;
use guestgraph_rootfs::command::{Buffer, MAX_BUFFER_BYTES, Question, TraceAnswer};
use guestgraph_shares::Connection;
use guestgraph_tracer::ControlError;

use super::backend::{Backend, Caller};
use super::lifecycle::Lifecycle;
use crate::services::questions::{Answer, TraceWords, ask};
use crate::sync::lock;

/// Writes the answer over the question in `buffer`, and returns its length. Returns `None` if there is no answer.
pub fn answer<'a, B: Backend<'a>>(
    services: &Mutex<Connection>,
    lifecycle: &Mutex<Lifecycle<'a, B>>,
    caller: &impl Caller,
    question: Question,
    buffer: Buffer,
) -> Result<Option<usize>, B::Error> {
    let Some(text) = caller.read_buffer(buffer) else { return Ok(None) };
    let mut bytes = if question == Question::EndTrace {
        let lines = lock(lifecycle).end_command()?;
        TraceAnswer::GoOn.with_text(&lines.iter().map(|line| format!("guestgraph: {line}\n")).collect::<String>())
    } else {
        let answer = ask(&mut lock(services), question, &text);
        match answer.map_err(|cause| B::system_error("pass on a question of the guest's", cause))? {
            Answer::Bytes(bytes) => bytes,
            Answer::Trace(words) => answer_trace(lifecycle, question, words, &text)?,
            Answer::Unknown => return Ok(None),
        }
    };
    bytes.truncate(MAX_BUFFER_BYTES);
    Ok(caller.write(buffer.address, &bytes).map(|()| bytes.len()))
}

fn answer_trace<'a, B: Backend<'a>>(
    lifecycle: &Mutex<Lifecycle<'a, B>>,
    question: Question,
    words: TraceWords,
    text: &[u8],
) -> Result<Vec<u8>, B::Error> {
    Ok(match words {
        TraceWords::Help(help) => TraceAnswer::Help.with_text(&help),
        TraceWords::Mistake(reason) => TraceAnswer::Refusal.with_text(&reason),
        TraceWords::Record { command_len, .. } if question == Question::ParseTrace => {
            TraceAnswer::GoOn.with_text(&command_len.to_string())
        }
        TraceWords::Record { filter, events, .. } => {
            let typed = String::from_utf8_lossy(text).replace('\0', " ");
            match lock(lifecycle).begin_command(filter, events, &format!("trace {}", printable(typed.trim_end()))) {
                Ok(()) => TraceAnswer::GoOn.with_text(""),
                Err(ControlError::Target(error)) => return Err(error),
                Err(error) => TraceAnswer::Refusal.with_text(&format!("trace: {}\n", crate::Error::from(error))),
            }
        }
    })
}
