//! What BTF says of the registers that a function takes and returns.

use std::collections::HashMap;

use super::{Btf, ENUM, ENUM64, Entry, FUNCTION, INT, POINTER, PROTOTYPE, word};

/// So many arguments come in registers.
const REGISTERS: usize = 6;
/// The bits of an integer's encoding.
const SIGNED: u32 = 1 << 24;
const BOOL: u32 = 4 << 24;
/// Past this many values an enumeration's are shown as numbers.
const MOST_VALUES: usize = 1024;

/// What one register holds. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// Nothing.
    Void,
    /// A small structure, or anything else.
    Other,
    /// `_Bool`.
    Bool,
    /// Any pointer.
    Pointer,
    /// A signed integer.
    Signed(u8),
    /// An unsigned one.
    Unsigned(u8),
    /// An enumeration, with its values.
    Enum(u8, Vec<(i64, String)>),
}

/// A function's parameters, as far as each is in a register of its own, and its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prototype {
    /// Names and types.
    pub parameters: Vec<(String, Type)>,
    /// What it returns.
    pub result: Type,
}

/// The functions that a [`Btf`] describes, by name.
pub struct Prototypes {
    btf: Btf,
    /// `None` for a name that several have.
    by_name: HashMap<Box<[u8]>, Option<u32>>,
}

impl Prototypes {
    /// Those of `btf` that `base` does not have already.
    pub fn new(btf: Btf, base: Option<&Btf>) -> Self {
        let mut by_name = HashMap::new();
        let entries = (base.map_or(0, Btf::count) + 1..=btf.count()).filter_map(|id| btf.entry(id));
        for function in entries.filter(|entry| entry.kind() == FUNCTION) {
            let known = by_name.entry(btf.name(function.0).into()).or_insert(Some(function.operand()));
            known.take_if(|id| *id != function.operand());
        }
        Self { btf, by_name }
    }

    /// `None` too for a copy that the compiler has changed, such as `f.isra.0`.
    pub fn of(&self, name: &str) -> Option<Prototype> {
        let btf = &self.btf;
        let prototype = btf.entry((*self.by_name.get(name.as_bytes())?)?).filter(|it| it.kind() == PROTOTYPE)?;
        let fits = |entry: &Entry<'_>| entry.kind() == POINTER || (1..=8).contains(&entry.operand());
        let result = btf.bare(prototype.operand());
        // A large result is written through a hidden first argument.
        if result.is_some_and(|entry| entry.kind() != POINTER && entry.operand() > 16) {
            return None;
        }
        let parameter = |item: &[u8]| Some((self.text(item), self.kind(btf.bare(word(item, 1)).filter(fits)?)));
        Some(Prototype {
            parameters: prototype.items().map_while(parameter).take(REGISTERS).collect(),
            result: result.map_or(Type::Void, |entry| if fits(&entry) { self.kind(entry) } else { Type::Other }),
        })
    }

    fn text(&self, item: &[u8]) -> String {
        String::from_utf8_lossy(self.btf.name(item)).into()
    }

    fn kind(&self, entry: Entry<'_>) -> Type {
        let size = entry.operand() as u8;
        match entry.kind() {
            POINTER => Type::Pointer,
            INT if word(entry.0, 3) & BOOL != 0 => Type::Bool,
            INT if word(entry.0, 3) & SIGNED != 0 => Type::Signed(size),
            INT => Type::Unsigned(size),
            ENUM | ENUM64 => {
                let value = |item: &[u8]| match entry.kind() {
                    ENUM => word(item, 1).cast_signed().into(),
                    _ => i64::from(word(item, 2)) << 32 | i64::from(word(item, 1)),
                };
                Type::Enum(size, entry.items().take(MOST_VALUES).map(|item| (value(item), self.text(item))).collect())
            }
            _ => Type::Other,
        }
    }
}
