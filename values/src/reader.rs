//! Puts a value together from what a probe has read.

use guestgraph_graph::value::Value;

use crate::read::without_pointee;
use crate::{Data, ReadId};

/// The part of a word that holds an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits {
    pub shift: u8,
    pub width: u8,
    pub is_signed: bool,
}

impl Bits {
    pub const WHOLE: Self = Self { shift: 0, width: u64::BITS as u8, is_signed: false };

    fn extract(self, word: u64) -> u64 {
        let at_top = word << (u64::BITS as u8 - self.shift - self.width);
        let unused_bits = u64::BITS as u8 - self.width;
        if self.is_signed { (at_top.cast_signed() >> unused_bits).cast_unsigned() } else { at_top >> unused_bits }
    }
}

/// How to get one value from a hit's [`Data`].
#[derive(Clone, Debug)]
pub struct Reader(pub(crate) Node);

#[derive(Clone, Debug)]
pub(crate) enum Node {
    Unknown,
    /// Whatever the read has given.
    Read(ReadId),
    Integer(ReadId, Bits),
    /// The symbol at an address.
    Function(ReadId),
    /// What a pointer leads to, or else the pointer.
    Behind(ReadId, Box<Node>),
    List {
        items: Vec<Node>,
        is_cut: bool,
    },
    /// A function of other values.
    Derived(fn(&[Value]) -> Value, Vec<Node>),
}

impl Reader {
    /// Returns the value. `symbol` names an address in the guest's text.
    pub fn value(&self, data: &Data, symbol: &dyn Fn(u64) -> Option<String>) -> Value {
        self.0.value(data, symbol)
    }

    /// Adds to `reads` those that the value needs, unless they are there.
    pub fn add_reads(&self, reads: &mut Vec<ReadId>) {
        self.0.add_reads(reads);
    }
}

/// Whether any part of `value` could be read.
fn has_content(value: &Value) -> bool {
    match value {
        Value::List { items, .. } => items.is_empty() || items.iter().any(has_content),
        _ => value.is_known(),
    }
}

impl Node {
    fn value(&self, data: &Data, symbol: &dyn Fn(u64) -> Option<String>) -> Value {
        let values = |nodes: &[Self]| nodes.iter().map(|node| node.value(data, symbol)).collect::<Box<[_]>>();
        match *self {
            Self::Unknown => Value::Unknown,
            Self::Read(id) => data.get(id).cloned().unwrap_or(Value::Unknown),
            Self::Integer(id, bits) => data.number(id).map_or(Value::Unknown, |word| Value::Number(bits.extract(word))),
            Self::Function(id) => data
                .number(id)
                .map_or(Value::Unknown, |address| symbol(address).map_or(Value::Number(address), Value::text)),
            Self::Behind(pointer, ref inner) => match data.number(pointer).map(without_pointee) {
                Some(unread @ Value::Unreadable(_)) => {
                    // A NULL in the structure must not pass for the pointer to it.
                    let inner = inner.value(data, symbol);
                    if has_content(&inner) && inner.number().is_none() { inner } else { unread }
                }
                other => other.unwrap_or(Value::Unknown),
            },
            Self::List { ref items, is_cut } => Value::List { items: values(items), is_cut },
            Self::Derived(derive, ref inputs) => derive(&values(inputs)),
        }
    }

    fn add_reads(&self, reads: &mut Vec<ReadId>) {
        if let Self::Read(id) | Self::Integer(id, _) | Self::Function(id) | Self::Behind(id, _) = self
            && !reads.contains(id)
        {
            reads.push(*id);
        }
        match self {
            Self::Behind(_, inner) => inner.add_reads(reads),
            Self::List { items, .. } | Self::Derived(_, items) => items.iter().for_each(|item| item.add_reads(reads)),
            _ => {}
        }
    }
}
