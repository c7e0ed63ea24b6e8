//! The things that a probe can read. Each has a program that emits words, and a parser for those words.

mod bytes;
mod path;

use std::sync::Arc;

use guestgraph_fetch::{Builder, Comparison, Operand, Program, Register, UNREADABLE, is_unreadable};
use guestgraph_graph::value::Value;
use guestgraph_guest::{ByteOrder, DataModel};
use rustc_hash::FxHashMap;

pub(crate) use self::path::{Mounts, PathLayout};

/// Identifies one of the [`Reads`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReadId(u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Read {
    Word(Operand),
    /// A C string, up to a limit.
    String {
        address: Operand,
        limit: u32,
    },
    /// `len` bytes, up to a limit.
    Bytes {
        address: Operand,
        len: Operand,
        limit: u32,
    },
    /// The strings of an array that ends at a NULL.
    Strings(Operand),
    /// The path of a dentry, from its file system's root unless it has a mount.
    Path {
        dentry: Operand,
        mounts: Option<(Operand, Mounts)>,
        layout: PathLayout,
    },
    /// If `condition` is not 0, the reads that belong to the value of `selector`. The cases are in ascending order.
    Switch {
        condition: Operand,
        selector: Operand,
        cases: Vec<(u64, Vec<ReadId>)>,
    },
}

/// The words that a probe has emitted. Once they run out, everything is unreadable.
struct Words<'a>(std::slice::Iter<'a, u64>, ByteOrder);

impl Words<'_> {
    fn next(&mut self) -> u64 {
        self.0.next().copied().unwrap_or(UNREADABLE)
    }

    /// Returns the bytes that the next word was loaded from, unless that load has failed.
    fn next_bytes(&mut self) -> Option<[u8; size_of::<u64>()]> {
        let word = Some(self.next()).filter(|&word| word != UNREADABLE)?;
        Some(if self.1 == ByteOrder::Little { word.to_le_bytes() } else { word.to_be_bytes() })
    }
}

/// What one hit of a probe has read.
#[derive(Default)]
pub struct Data(Vec<(ReadId, Value)>);

impl Data {
    /// Forgets what was read.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns what a read has given, or `None` if the probe did not make it.
    pub fn get(&self, id: ReadId) -> Option<&Value> {
        self.0.iter().find(|(own, _)| *own == id).map(|(_, value)| value)
    }

    /// Returns the word that a read has given, if it has given one.
    pub fn number(&self, id: ReadId) -> Option<u64> {
        self.get(id)?.number()
    }
}

/// Every read of one run.
pub struct Reads {
    all: Vec<(Arc<Read>, Option<Arc<Program>>)>,
    ids: FxHashMap<Arc<Read>, ReadId>,
    slide: u64,
    model: DataModel,
}

impl Reads {
    /// Starts with no reads, for a kernel that KASLR has moved by `slide`.
    pub fn new(slide: u64, model: DataModel) -> Self {
        Self { all: Vec::new(), ids: FxHashMap::default(), slide, model }
    }

    pub(crate) fn add(&mut self, read: Read) -> ReadId {
        if let Some(&id) = self.ids.get(&read) {
            return id;
        }
        let (id, read) = (ReadId(self.all.len() as u32), Arc::new(read));
        self.all.push((read.clone(), None));
        self.ids.insert(read, id);
        id
    }

    /// Adds the read of one word.
    pub fn word(&mut self, operand: Operand) -> ReadId {
        self.add(Read::Word(operand))
    }

    fn get(&self, id: ReadId) -> &Read {
        &self.all[id.0 as usize].0
    }

    /// Returns the program for a read, which is the same one each time.
    pub fn program(&mut self, id: ReadId) -> Arc<Program> {
        if let Some(program) = &self.all[id.0 as usize].1 {
            return program.clone();
        }
        let mut builder = Builder::new(self.slide);
        self.build(id, &mut builder);
        self.all[id.0 as usize].1.insert(builder.finish().into()).clone()
    }

    /// Returns how many words the program for a read can emit.
    pub fn max_words(&self, id: ReadId) -> usize {
        match self.get(id) {
            Read::Word(_) => 1,
            Read::String { limit, .. } | Read::Bytes { limit, .. } => bytes::max_words(*limit),
            Read::Strings(_) => bytes::MAX_WORDS_OF_STRINGS,
            Read::Path { .. } => path::MAX_WORDS,
            Read::Switch { cases, .. } => {
                1 + cases
                    .iter()
                    .map(|(_, reads)| reads.iter().map(|&read| self.max_words(read)).sum())
                    .max()
                    .unwrap_or(0)
            }
        }
    }

    fn build(&self, id: ReadId, builder: &mut Builder) {
        match self.get(id) {
            Read::Word(operand) => {
                let source = builder.source_of(Register(0), operand);
                builder.emit(source);
            }
            Read::String { address, limit } => bytes::build_string(builder, self.model, address, *limit),
            Read::Bytes { address, len, limit } => bytes::build_bytes(builder, address, len, *limit),
            Read::Strings(array) => bytes::build_strings(builder, self.model, array),
            Read::Path { dentry, mounts, layout } => {
                path::build(builder, self.model.word_size as u8, dentry, mounts.as_ref(), layout)
            }
            Read::Switch { condition, selector, cases } => {
                let [applies, end] = [(); 2].map(|()| builder.label());
                builder.compute(Register(0), condition);
                builder.branch(Register(0), Comparison::NotEqual, 0, applies);
                builder.emit(UNREADABLE);
                builder.jump(end);
                builder.place(applies);
                builder.compute(Register(0), selector);
                builder.emit(Register(0));
                self.build_cases(cases, builder, end);
                builder.place(end);
            }
        }
    }

    /// Searches `cases` for the word in the first register, by halves.
    fn build_cases(&self, cases: &[(u64, Vec<ReadId>)], builder: &mut Builder, end: guestgraph_fetch::Label) {
        match cases {
            [] => {}
            [(value, reads)] => {
                builder.branch(Register(0), Comparison::NotEqual, *value, end);
                reads.iter().for_each(|&read| self.build(read, builder));
            }
            _ => {
                let (low, high) = cases.split_at(cases.len() / 2);
                let in_high = builder.label();
                builder.branch(Register(0), Comparison::NotBelow, high[0].0, in_high);
                self.build_cases(low, builder, end);
                builder.jump(end);
                builder.place(in_high);
                self.build_cases(high, builder, end);
            }
        }
    }

    /// Replaces the contents of `data` with what the programs for `reads` have emitted, which is `words`.
    pub fn parse(&self, reads: &[ReadId], words: &[u64], data: &mut Data) {
        data.clear();
        self.parse_each(reads, &mut Words(words.iter(), self.model.byte_order), data);
    }

    fn parse_each(&self, reads: &[ReadId], words: &mut Words<'_>, data: &mut Data) {
        for &id in reads {
            let value = match self.get(id) {
                Read::Word(_) => {
                    Some(words.next()).filter(|&word| !is_unreadable(word)).map_or(Value::Unknown, Value::Number)
                }
                Read::String { limit, .. } => bytes::parse_string(words, *limit),
                Read::Bytes { limit, .. } => bytes::parse_bytes(words, *limit),
                Read::Strings(_) => bytes::parse_strings(words),
                Read::Path { .. } => path::parse(words),
                Read::Switch { cases, .. } => {
                    let selected = words.next();
                    if let Ok(index) = cases.binary_search_by_key(&selected, |&(value, _)| value) {
                        self.parse_each(&cases[index].1, words, data);
                    }
                    if is_unreadable(selected) { Value::Unknown } else { Value::Number(selected) }
                }
            };
            data.0.push((id, value));
        }
    }
}

/// The value for a pointer through which nothing could be read.
pub(crate) fn without_pointee(pointer: u64) -> Value {
    const MAX_ERRNO: u64 = 4095;
    match pointer {
        _ if is_unreadable(pointer) => Value::Unknown,
        _ if pointer.wrapping_neg() <= MAX_ERRNO => Value::Number(pointer),
        _ => Value::Unreadable(pointer),
    }
}
