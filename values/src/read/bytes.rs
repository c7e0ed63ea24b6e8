//! Reads strings and buffers. A probe emits the address and then whole aligned words, none of which lies on two pages.

use guestgraph_fetch::{Builder, Comparison, Operand, Operator, Register, UNREADABLE, is_unreadable};
use guestgraph_graph::value::Value;
use guestgraph_guest::{ByteOrder, DataModel};

use super::{Words, without_pointee};
use crate::{MAX_ELEMENTS, MAX_STRING_LEN, WORD};

const WORD_LEN: u64 = WORD as u64;
/// A word has a zero byte if subtracting the first of these borrows from a bit of the second.
const LOW_BITS: u64 = 0x0101_0101_0101_0101;
const HIGH_BITS: u64 = 0x8080_8080_8080_8080;

pub const MAX_WORDS_OF_STRINGS: usize = 1 + (MAX_ELEMENTS as usize + 1) * max_words(MAX_STRING_LEN);

// A buffer takes the first three registers and a string the first four, so that a caller can keep its own in the others.
pub const ADDRESS: Register = Register(0);
pub const LEN: Register = Register(1);
const WORD_READ: Register = Register(2);
const SCRATCH: Register = Register(3);

/// How many words a string or a buffer of up to `limit` bytes can take.
pub const fn max_words(limit: u32) -> usize {
    2 + string_words(limit) as usize
}

/// How many aligned words are sure to hold `limit` bytes and the byte after them.
const fn string_words(limit: u32) -> u64 {
    (limit as u64 + WORD_LEN).div_ceil(WORD_LEN)
}

pub fn build_string(builder: &mut Builder, model: DataModel, address: &Operand, limit: u32) {
    builder.compute(ADDRESS, address);
    emit_string(builder, model.byte_order, limit);
}

/// Emits the string at [`ADDRESS`].
fn emit_string(builder: &mut Builder, byte_order: ByteOrder, limit: u32) {
    let [next_word, end] = [(); 2].map(|()| builder.label());
    builder.emit(ADDRESS);
    // The bytes before the string are masked out of the search for its end.
    builder.set(WORD_READ, ADDRESS);
    builder.apply(Operator::ShiftLeft, WORD_READ, 3);
    builder.set(SCRATCH, u64::MAX);
    builder.apply(
        if byte_order == ByteOrder::Little { Operator::ShiftLeft } else { Operator::ShiftRight },
        SCRATCH,
        WORD_READ,
    );
    builder.apply(Operator::Xor, SCRATCH, u64::MAX);
    builder.apply(Operator::And, ADDRESS, !(WORD_LEN - 1));
    builder.set(LEN, string_words(limit));

    builder.place(next_word);
    builder.load(WORD_READ, ADDRESS, 0, WORD);
    builder.emit(WORD_READ);
    builder.branch(WORD_READ, Comparison::Equal, UNREADABLE, end);
    builder.apply(Operator::Or, WORD_READ, SCRATCH);
    builder.set(SCRATCH, WORD_READ);
    builder.apply(Operator::Subtract, SCRATCH, LOW_BITS);
    builder.apply(Operator::Xor, WORD_READ, u64::MAX);
    builder.apply(Operator::And, SCRATCH, WORD_READ);
    builder.apply(Operator::And, SCRATCH, HIGH_BITS);
    builder.branch(SCRATCH, Comparison::NotEqual, 0, end);
    builder.apply(Operator::Add, ADDRESS, WORD_LEN);
    builder.apply(Operator::Subtract, LEN, 1);
    builder.branch(LEN, Comparison::NotEqual, 0, next_word);
    builder.place(end);
}

pub fn parse_string(words: &mut Words<'_>, limit: u32) -> Value {
    let address = words.next();
    parse_string_at(address, words, limit)
}

fn parse_string_at(address: u64, words: &mut Words<'_>, limit: u32) -> Value {
    let mut bytes = Vec::new();
    let mut skipped = (address % WORD_LEN) as usize;
    let mut is_cut = true;
    for _ in 0..string_words(limit) {
        let Some(word) = words.next_bytes() else { break };
        let own = &word[std::mem::take(&mut skipped)..];
        bytes.extend(own.iter().take_while(|&&byte| byte != 0));
        if own.contains(&0) {
            is_cut = bytes.len() > limit as usize;
            break;
        }
    }
    if bytes.is_empty() && is_cut {
        return without_pointee(address);
    }
    bytes.truncate(limit as usize);
    Value::Bytes { bytes: bytes.into(), is_cut }
}

pub fn build_bytes(builder: &mut Builder, address: &Operand, len: &Operand, limit: u32) {
    builder.compute(ADDRESS, address);
    builder.compute(LEN, len);
    emit_bytes(builder, limit);
}

/// Emits the [`LEN`] bytes at [`ADDRESS`].
pub fn emit_bytes(builder: &mut Builder, limit: u32) {
    let [is_short, next_word, end] = [(); 3].map(|()| builder.label());
    builder.emit(ADDRESS);
    builder.emit(LEN);
    builder.branch(LEN, Comparison::Equal, 0, end);
    builder.branch(LEN, Comparison::Below, u64::from(limit), is_short);
    builder.set(LEN, u64::from(limit));
    builder.place(is_short);
    builder.set(WORD_READ, ADDRESS);
    builder.apply(Operator::And, WORD_READ, WORD_LEN - 1);
    builder.apply(Operator::Subtract, ADDRESS, WORD_READ);
    builder.apply(Operator::Add, LEN, WORD_READ);
    builder.apply(Operator::Add, LEN, WORD_LEN - 1);
    builder.apply(Operator::ShiftRight, LEN, u64::from(WORD.ilog2()));

    builder.place(next_word);
    builder.load(WORD_READ, ADDRESS, 0, WORD);
    builder.emit(WORD_READ);
    builder.branch(WORD_READ, Comparison::Equal, UNREADABLE, end);
    builder.apply(Operator::Add, ADDRESS, WORD_LEN);
    builder.apply(Operator::Subtract, LEN, 1);
    builder.branch(LEN, Comparison::NotEqual, 0, next_word);
    builder.place(end);
}

pub fn parse_bytes(words: &mut Words<'_>, limit: u32) -> Value {
    let (address, len) = (words.next(), words.next());
    if len == 0 {
        return if address == 0 || is_unreadable(address) { without_pointee(address) } else { Value::text("") };
    }
    let (skipped, wanted) = (address % WORD_LEN, len.min(limit.into()));
    let bytes: Vec<u8> =
        (0..(skipped + wanted).div_ceil(WORD_LEN)).map_while(|_| words.next_bytes()).flatten().collect();
    let bytes: Box<[u8]> = bytes.into_iter().skip(skipped as usize).take(wanted as usize).collect();
    if bytes.is_empty() || is_unreadable(len) {
        return without_pointee(address);
    }
    Value::Bytes { is_cut: (bytes.len() as u64) < len, bytes }
}

pub fn build_strings(builder: &mut Builder, model: DataModel, array: &Operand) {
    const ELEMENT: Register = Register(4);
    const LEFT: Register = Register(5);
    let [next_string, last] = [(); 2].map(|()| builder.label());
    builder.compute(ADDRESS, array);
    builder.emit(ADDRESS);
    builder.set(ELEMENT, ADDRESS);
    builder.set(LEFT, u64::from(MAX_ELEMENTS));

    builder.place(next_string);
    builder.load(ADDRESS, ELEMENT, 0, model.word_size as u8);
    builder.branch(LEFT, Comparison::Equal, 0, last);
    builder.branch(ADDRESS, Comparison::Equal, 0, last);
    builder.branch(ADDRESS, Comparison::Equal, UNREADABLE, last);
    emit_string(builder, model.byte_order, MAX_STRING_LEN);
    builder.apply(Operator::Add, ELEMENT, model.word_size as u64);
    builder.apply(Operator::Subtract, LEFT, 1);
    builder.jump(next_string);
    builder.place(last);
    builder.emit(ADDRESS);
}

pub fn parse_strings(words: &mut Words<'_>) -> Value {
    let array = words.next();
    let mut items = Vec::new();
    loop {
        match words.next() {
            UNREADABLE if items.is_empty() => return without_pointee(array),
            address if address == 0 || address == UNREADABLE || items.len() == MAX_ELEMENTS as usize => {
                return Value::List { items: items.into(), is_cut: address != 0 };
            }
            address => items.push(parse_string_at(address, words, MAX_STRING_LEN)),
        }
    }
}
