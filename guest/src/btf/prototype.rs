//! What BTF says about the values that a function takes and returns, and where those are.

use std::ops::Range;

use super::entry::{Entry, INT_BOOL, INT_SIGNED, Item, kind};
use super::{MAX_STRUCTS_PER_SEARCH, Namespace, TypeId, TypeIndex};
use crate::Function;
use crate::arch::{ArgumentPlace, ArgumentShape};

/// Arguments are read from at most this many words of the stack.
pub const MAX_STACK_WORDS: usize = 12;
/// No function has this many parameters.
const MAX_PARAMETERS: usize = 64;

/// The type of an argument or a result. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// No value.
    Void,
    /// A structure, a union or a wide integer of this size.
    Struct(u16),
    /// A value that is in no place that a probe reads.
    Unreadable,
    /// A `_Bool`.
    Bool,
    /// Any pointer.
    Pointer,
    /// A signed integer of this size.
    Signed(u8),
    /// An unsigned integer of this size.
    Unsigned(u8),
    /// An enumeration of this size, with the value and the name of each enumerator.
    Enum(u8, Vec<(i64, String)>),
}

/// A parameter of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// The parameter's name, which is `...` for the variable arguments.
    pub name: String,
    /// The parameter's type.
    pub kind: Type,
    /// The same in the [`TypeIndex`].
    pub type_id: TypeId,
    /// Where the argument is in a list of all argument registers, followed by the words of the arguments on the stack. In a
    /// 32-bit kernel, an integer of 64 bits has two, with the high half first.
    pub words: Range<usize>,
}

/// A function's signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prototype {
    /// Every parameter.
    pub parameters: Vec<Parameter>,
    /// The type of the result.
    pub result: Type,
    /// The same in the [`TypeIndex`].
    pub result_id: TypeId,
}

impl TypeIndex {
    /// The prototype of `function`, if that is known.
    pub fn of_function(&self, function: &Function) -> Option<Prototype> {
        self.prototype(self.prototype_id(function)?)
    }

    /// The type of `function`, which functions share if their parameters have the same names and types.
    ///
    /// BTF has no addresses, and may describe only one of several functions of a name, so none of those has a prototype.
    pub fn prototype_id(&self, function: &Function) -> Option<TypeId> {
        function.names().iter().filter(|_| function.sympos().is_none()).find_map(|name| self.id_of(name))
    }

    fn id_of(&self, name: &str) -> Option<TypeId> {
        self.functions.get(name.as_bytes())?.map(TypeId)
    }

    /// The prototype of the function `name`. Returns `None` if the name is unknown or ambiguous, or if the function is
    /// a copy that the compiler has changed, such as `f.isra.0`.
    pub fn of(&self, name: &str) -> Option<Prototype> {
        self.prototype(self.id_of(name)?)
    }

    /// The prototype of the callbacks of the tracepoint `name`, whose first parameter is not the tracepoint's own. The other
    /// parameters have no names if the kernel has the types from BPF's typedef alone.
    pub fn of_tracepoint(&self, name: &str) -> Option<Prototype> {
        let from_typedef = || {
            let pointer = self.btf.resolve(self.find(Namespace::Typedef, &format!("btf_trace_{name}"))?.0)?;
            self.prototype(TypeId(pointer.referred_type()))
        };
        ["__traceiter_", "__probestub_"]
            .iter()
            .find_map(|prefix| self.of(&format!("{prefix}{name}")))
            .or_else(from_typedef)
    }

    /// The prototype that has this id.
    pub fn prototype(&self, id: TypeId) -> Option<Prototype> {
        let prototype = self.btf.entry(id.0).filter(|entry| entry.kind() == kind::PROTOTYPE)?;
        let result = self.btf.resolve(prototype.referred_type());

        let items = || prototype.items().take(MAX_PARAMETERS);
        // The variable arguments have no type, and come last.
        let entries: Vec<Entry<'_>> = items().map_while(|item| self.btf.resolve(item.type_id())).collect();
        let shapes: Vec<ArgumentShape> = entries.iter().map(|&entry| self.shape_of(entry)).collect();
        let places =
            self.arch.locate_arguments(&shapes, result.map(|result| self.shape_of(result)).unwrap_or_default());
        let parameter = |(index, item): (usize, Item<'_>)| {
            let name = if item.type_id() == 0 { "...".into() } else { self.string(item.name_offset()).into() };
            let type_id = TypeId(item.type_id());
            match places.get(index).and_then(|&place| self.words_at(place?, shapes[index].size)) {
                Some(words) => Parameter { name, kind: self.type_of(entries[index]), type_id, words },
                None => Parameter { name, kind: Type::Unreadable, type_id, words: 0..0 },
            }
        };
        Some(Prototype {
            parameters: items().enumerate().map(parameter).collect(),
            result: result.map_or(Type::Void, |result| self.result_type_of(result)),
            result_id: TypeId(prototype.referred_type()),
        })
    }

    fn word_size(&self) -> u32 {
        self.arch.data_model().word_size as u32
    }

    /// Returns [`Parameter::words`], or `None` if the argument lies too far up the stack.
    fn words_at(&self, place: ArgumentPlace, size: u32) -> Option<Range<usize>> {
        let registers = self.arch.argument_count();
        let first = match place {
            ArgumentPlace::Register(index) => index,
            ArgumentPlace::Stack(index) => registers + index,
        };
        Some(first..first + size.div_ceil(self.word_size()) as usize)
            .filter(|words| words.end <= registers + MAX_STACK_WORDS)
    }

    fn size_of(&self, entry: Entry<'_>) -> u32 {
        if entry.kind() == kind::POINTER { self.word_size() } else { entry.size() }
    }

    fn shape_of(&self, entry: Entry<'_>) -> ArgumentShape {
        let is_aggregate = matches!(entry.kind(), kind::STRUCT | kind::UNION);
        let mut shape =
            ArgumentShape { size: self.size_of(entry), alignment: 1, is_aggregate, ..ArgumentShape::default() };
        self.add_scalars(entry, 0, &mut shape, &mut { MAX_STRUCTS_PER_SEARCH });
        shape
    }

    /// Takes account in `shape` of each number and pointer in `entry`, which lies at `offset` in the argument.
    fn add_scalars(&self, entry: Entry<'_>, offset: u64, shape: &mut ArgumentShape, budget: &mut u32) {
        let Some(rest) = budget.checked_sub(1) else { return };
        *budget = rest;
        match entry.kind() {
            kind::STRUCT | kind::UNION => {
                for member in entry.items().take(MAX_PARAMETERS).filter(|member| member.bit_width().is_none()) {
                    if let Some(inner) = self.btf.resolve(member.type_id()) {
                        self.add_scalars(inner, offset + member.member_offset(), shape, budget);
                    }
                }
            }
            kind::ARRAY => {
                if let Some(element) = self.btf.resolve(entry.element_type()) {
                    self.add_scalars(element, offset, shape, budget);
                }
            }
            _ => {
                let size = self.size_of(entry).max(1);
                shape.is_floating |= entry.kind() == kind::FLOAT;
                if offset.is_multiple_of(size.into()) {
                    shape.alignment = shape.alignment.max(size);
                } else {
                    shape.is_unaligned = true;
                }
            }
        }
    }

    /// Only the first result register is read.
    fn result_type_of(&self, entry: Entry<'_>) -> Type {
        if self.arch.has_result_in_register(self.shape_of(entry)) { self.type_of(entry) } else { Type::Unreadable }
    }

    fn type_of(&self, entry: Entry<'_>) -> Type {
        let size = entry.size() as u8;
        match entry.kind() {
            kind::POINTER => Type::Pointer,
            _ if entry.size() > u64::BITS / 8 => Type::Struct(entry.size() as u16),
            kind::INT if entry.int_encoding() & INT_BOOL != 0 => Type::Bool,
            kind::INT if entry.int_encoding() & INT_SIGNED != 0 => Type::Signed(size),
            kind::INT => Type::Unsigned(size),
            kind::ENUM | kind::ENUM64 => Type::Enum(size, self.enumerators_of(entry)),
            _ => Type::Struct(size.into()),
        }
    }
}
