//! Finds a kernel's or a module's types by name, and says what they are made of.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::entry::{Entry, INT_BOOL, INT_SIGNED, kind};
use super::{Btf, MAX_ALIAS_DEPTH, MAX_STRUCTS_PER_SEARCH};
use crate::Arch;

/// An enumeration's values beyond this many are shown as numbers.
const MAX_ENUMERATORS: usize = 1024;
pub(super) const PER_CPU_SECTION: &[u8] = b".data..percpu";

/// A type's number in its [`TypeIndex`]. A module's index has the kernel's types under the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(pub u32);

/// The kinds of name that C keeps apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Namespace {
    Struct,
    Union,
    Enum,
    Typedef,
    /// A variable that BTF describes. Most kernels describe only those that are per CPU.
    Variable,
}

/// What a type is, once its typedefs and qualifiers are taken away. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Shape {
    Void,
    Bool,
    /// A plain `char`, of which an array or a pointer is usually a string.
    Char,
    Integer {
        size: u32,
        is_signed: bool,
    },
    Enum {
        size: u32,
    },
    Pointer(TypeId),
    Array {
        element: TypeId,
        len: u32,
    },
    /// A structure or a union.
    Struct {
        size: u32,
    },
    Function,
    /// A floating-point number, or a structure that is declared and never defined.
    Opaque,
}

/// A member of a structure or a union.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its type.
    pub type_id: TypeId,
    /// Its distance from the start of the structure.
    pub bit_offset: u64,
    /// Its width, if it is a bit field.
    pub bit_width: Option<u8>,
}

type TypesByName = HashMap<(Namespace, Box<[u8]>), TypeId>;

/// The types and functions that a [`Btf`] describes, by name.
pub struct TypeIndex {
    pub(super) btf: Btf,
    /// The kernel's index, if this is a module's.
    base: Option<Arc<TypeIndex>>,
    /// The id of each function's prototype. It is `None` if functions with different prototypes share the name.
    pub(super) functions: HashMap<Box<[u8]>, Option<u32>>,
    /// The first type of each name. Many runs look up none.
    named: OnceLock<TypesByName>,
    pub(super) arch: &'static dyn Arch,
}

impl TypeIndex {
    /// Indexes what `btf` does not inherit from `base`.
    pub(crate) fn new(btf: Btf, base: Option<Arc<Self>>, arch: &'static dyn Arch) -> Self {
        let mut index = Self { btf, base, functions: HashMap::new(), named: OnceLock::new(), arch };
        let mut functions = HashMap::new();
        for (_, function) in index.own_entries().filter(|(_, entry)| entry.kind() == kind::FUNCTION) {
            let prototype = Some(function.referred_type());
            let known = functions.entry(index.btf.string(function.name_offset()).into()).or_insert(prototype);
            if *known != prototype {
                *known = None;
            }
        }
        index.functions = functions;
        index
    }

    /// Indexes a module's BTF section on top of this, the kernel's index. Returns `None` if the section is damaged.
    pub fn for_module(self: &Arc<Self>, section: &[u8]) -> Option<Self> {
        Some(Self::new(self.btf.extended_by(section).ok()?, Some(self.clone()), self.arch))
    }

    fn own_entries(&self) -> impl Iterator<Item = (TypeId, Entry<'_>)> {
        let first_id = self.base.as_ref().map_or(0, |base| base.btf.type_count()) + 1;
        (first_id..=self.btf.type_count()).filter_map(|id| Some((TypeId(id), self.btf.entry(id)?)))
    }

    fn named(&self) -> &TypesByName {
        self.named.get_or_init(|| {
            let mut named = HashMap::new();
            for (id, entry) in self.own_entries() {
                let namespace = match entry.kind() {
                    kind::STRUCT => Namespace::Struct,
                    kind::UNION => Namespace::Union,
                    kind::ENUM | kind::ENUM64 => Namespace::Enum,
                    kind::TYPEDEF => Namespace::Typedef,
                    kind::VARIABLE => Namespace::Variable,
                    _ => continue,
                };
                named.entry((namespace, self.btf.string(entry.name_offset()).into())).or_insert(id);
            }
            named
        })
    }

    /// The type that has this name, or that of the variable.
    pub fn find(&self, namespace: Namespace, name: &str) -> Option<TypeId> {
        match self.named().get(&(namespace, name.as_bytes().into())).filter(|_| !name.is_empty()) {
            Some(id) if namespace == Namespace::Variable => Some(TypeId(self.btf.entry(id.0)?.referred_type())),
            Some(&id) => Some(id),
            None => self.base.as_ref()?.find(namespace, name),
        }
    }

    /// Every name in `namespace`, in no order.
    pub fn names(&self, namespace: Namespace) -> impl Iterator<Item = &str> {
        let keys = self.base.as_deref().into_iter().chain([self]).flat_map(|index| index.named().keys());
        keys.filter(move |(own, _)| *own == namespace).filter_map(|(_, name)| str::from_utf8(name).ok())
    }

    /// Whether each CPU has its own copy of the variable `name`.
    pub fn is_per_cpu(&self, name: &str) -> bool {
        let sections = self.btf.entries_of_kind(kind::SECTION);
        let mut variables = sections
            .filter(|section| self.btf.string(section.name_offset()) == PER_CPU_SECTION)
            .flat_map(Entry::items)
            .filter_map(|item| self.btf.entry(item.variable_id()));
        variables.any(|variable| self.btf.string(variable.name_offset()) == name.as_bytes())
    }

    pub(super) fn string(&self, offset: u32) -> &str {
        str::from_utf8(self.btf.string(offset)).unwrap_or_default()
    }

    /// The type's typedefs and qualifiers, outermost first.
    fn aliases(&self, id: TypeId) -> impl Iterator<Item = Entry<'_>> {
        let chain = std::iter::successors(self.btf.entry(id.0), |entry| self.btf.entry(entry.referred_type()));
        chain.take(MAX_ALIAS_DEPTH).take_while(|entry| entry.is_alias())
    }

    /// The names of the typedefs that the type is declared through, outermost first.
    pub fn typedef_names(&self, id: TypeId) -> impl Iterator<Item = &str> {
        self.aliases(id).filter(|entry| entry.kind() == kind::TYPEDEF).map(|entry| self.string(entry.name_offset()))
    }

    /// Whether the type is `const`.
    pub fn is_const(&self, id: TypeId) -> bool {
        self.aliases(id).any(|entry| entry.kind() == kind::CONST)
    }

    /// Looks through typedefs and qualifiers, and from the declaration of a structure to its definition.
    fn definition(&self, id: TypeId) -> Option<Entry<'_>> {
        let entry = self.btf.resolve(id.0)?;
        if entry.kind() != kind::FORWARD {
            return Some(entry);
        }
        let namespace = if entry.kind_flag() { Namespace::Union } else { Namespace::Struct };
        self.find(namespace, self.string(entry.name_offset())).map_or(Some(entry), |id| self.btf.entry(id.0))
    }

    /// What the type is.
    pub fn shape(&self, id: TypeId) -> Shape {
        let Some(entry) = self.definition(id) else { return Shape::Void };
        let size = entry.size();
        match entry.kind() {
            kind::INT if entry.int_encoding() & INT_BOOL != 0 => Shape::Bool,
            kind::INT if self.string(entry.name_offset()) == "char" => Shape::Char,
            kind::INT => Shape::Integer { size, is_signed: entry.int_encoding() & INT_SIGNED != 0 },
            kind::ENUM | kind::ENUM64 => Shape::Enum { size },
            kind::POINTER => Shape::Pointer(TypeId(entry.referred_type())),
            kind::ARRAY => Shape::Array { element: TypeId(entry.element_type()), len: entry.element_count() },
            kind::STRUCT | kind::UNION => Shape::Struct { size },
            kind::PROTOTYPE => Shape::Function,
            _ => Shape::Opaque,
        }
    }

    /// The type's size in bytes, which is 0 if it has none.
    pub fn size(&self, mut id: TypeId) -> u64 {
        let mut count = 1u64;
        for _ in 0..MAX_ALIAS_DEPTH {
            let size = match self.shape(id) {
                Shape::Array { element, len } => {
                    (id, count) = (element, count.saturating_mul(len.into()));
                    continue;
                }
                Shape::Void | Shape::Function | Shape::Opaque => 0,
                Shape::Bool | Shape::Char => 1,
                Shape::Pointer(_) => self.arch.data_model().word_size as u64,
                Shape::Integer { size, .. } | Shape::Enum { size } | Shape::Struct { size } => size.into(),
            };
            return size.saturating_mul(count);
        }
        0
    }

    /// The name after `struct`, `union` or `enum`. It is empty for an anonymous type.
    pub fn tag(&self, id: TypeId) -> &str {
        self.btf.resolve(id.0).map_or("", |entry| self.string(entry.name_offset()))
    }

    /// The type roughly as C declares it, without its qualifiers.
    pub fn describe(&self, mut id: TypeId) -> String {
        let mut suffix = String::new();
        for _ in 0..MAX_ALIAS_DEPTH {
            if let Some(name) = self.typedef_names(id).next() {
                return format!("{name}{suffix}");
            }
            let Some(entry) = self.btf.resolve(id.0) else { break };
            let keyword = match entry.kind() {
                kind::POINTER => {
                    suffix = format!(" *{}", suffix.trim_start());
                    id = TypeId(entry.referred_type());
                    continue;
                }
                kind::ARRAY => {
                    suffix = format!("{suffix}[{}]", entry.element_count());
                    id = TypeId(entry.element_type());
                    continue;
                }
                kind::STRUCT | kind::FORWARD => "struct ",
                kind::UNION => "union ",
                kind::ENUM | kind::ENUM64 => "enum ",
                kind::PROTOTYPE => "function",
                _ => "",
            };
            return format!("{}{suffix}", format!("{keyword}{}", self.tag(id)).trim_end());
        }
        format!("void{suffix}")
    }

    /// The members of a structure or a union in order, with those of its anonymous members in their place.
    pub fn members(&self, id: TypeId) -> Vec<Member> {
        let mut members = Vec::new();
        self.add_members(id, 0, &mut members, &mut { MAX_STRUCTS_PER_SEARCH });
        members
    }

    fn add_members(&self, id: TypeId, start: u64, members: &mut Vec<Member>, budget: &mut u32) {
        let Some(structure) = self.definition(id).filter(|entry| matches!(entry.kind(), kind::STRUCT | kind::UNION))
        else {
            return;
        };
        let Some(rest) = budget.checked_sub(1) else { return };
        *budget = rest;
        for item in structure.items() {
            let (type_id, bit_offset) = (TypeId(item.type_id()), start + item.member_bit_offset());
            match self.string(item.name_offset()) {
                "" => self.add_members(type_id, bit_offset, members, budget),
                name => members.push(Member { name: name.into(), type_id, bit_offset, bit_width: item.bit_width() }),
            }
        }
    }

    /// The value and the name of each enumerator.
    pub fn enumerators(&self, id: TypeId) -> Vec<(i64, String)> {
        let entry = self.btf.resolve(id.0).filter(|entry| matches!(entry.kind(), kind::ENUM | kind::ENUM64));
        entry.map(|entry| self.enumerators_of(entry)).unwrap_or_default()
    }

    pub(super) fn enumerators_of(&self, entry: Entry<'_>) -> Vec<(i64, String)> {
        let describe = |item: super::entry::Item<'_>| {
            let value =
                if entry.kind() == kind::ENUM64 { item.enum64_value() } else { item.enum_value().cast_signed().into() };
            (value, self.string(item.name_offset()).into())
        };
        entry.items().take(MAX_ENUMERATORS).map(describe).collect()
    }
}
