//! Converts a chunk of records of format 1 or 2 to a stream, so that the rest of the reader knows only streams.

use super::read::{read_bytes, read_call_site, read_context, read_number, read_operation, read_word};
use super::{CallSite, Encoder, MAX_CALL_SITES, Stream, op};
use crate::Nanos;

/// Returns the stream for `body`, and the call sites that its entries refer to. A record that is malformed becomes one that is
/// malformed in the stream too, so that those before it can still be read.
pub fn upgrade(body: &[u8], symbol_count: usize) -> (Stream, Vec<CallSite>) {
    let (mut encoder, mut sites) = (Encoder::new(1), Vec::new());
    if convert(body, symbol_count, &mut encoder, &mut sites).is_none() {
        encoder.push_encoded(&[], Nanos(0), 0);
    }
    (encoder.into_stream(), sites)
}

fn convert(mut body: &[u8], symbol_count: usize, encoder: &mut Encoder, sites: &mut Vec<CallSite>) -> Option<()> {
    let mut operations = read_bytes(&mut body)?;
    let mut costs = read_bytes(&mut body)?;
    let mut times = body;
    let mut time = Nanos(0);

    while let before @ [operation, operands @ ..] = operations {
        if *operation != op::CONTEXT {
            time.0 = time.0.wrapping_add(read_word(&mut times)?);
        }
        operations = operands;
        match *operation {
            op::CONTEXT => encoder.push_context(read_context(&mut operations)?, None, time),
            op::RETURNED => encoder.push_return(time, read_number(&mut costs)?),
            op::ENTER | op::ENTER_IRQ if sites.len() < MAX_CALL_SITES => {
                sites.push(read_call_site(&mut operations, symbol_count)?);
                encoder.push_enter(sites.len() as u32 - 1, *operation == op::ENTER_IRQ, time, read_number(&mut costs)?);
            }
            _ => {
                operations = before;
                let is_timed = read_operation(&mut operations, symbol_count)?.is_timed();
                let cost = if is_timed { read_number(&mut costs)? } else { 0 };
                encoder.push_encoded(&before[..before.len() - operations.len()], time, cost);
            }
        }
    }
    Some(())
}
