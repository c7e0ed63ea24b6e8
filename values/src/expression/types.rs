//! The types that an expression can have: those of BTF, and those that a cast or an `&` makes without it.

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::DataModel;
use guestgraph_guest::btf::{Namespace, Shape, TypeId, TypeIndex};

use super::TypeName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CType {
    Btf(TypeId),
    Void,
    Char,
    Bool,
    Integer {
        size: u8,
        is_signed: bool,
    },
    /// A word of which nothing is known.
    Raw,
    Pointer {
        to: Box<CType>,
        is_const: bool,
    },
}

/// What a [`CType`] is, once its typedefs and qualifiers are taken away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Void,
    Bool,
    Char,
    Integer {
        size: u8,
        is_signed: bool,
    },
    Enum {
        size: u8,
        id: TypeId,
    },
    Raw,
    Pointer {
        to: CType,
        is_const: bool,
    },
    Array {
        element: CType,
        len: u32,
    },
    Struct(TypeId),
    Function,
    /// Something whose value cannot be shown.
    Opaque,
}

impl CType {
    pub fn pointer(self) -> Self {
        Self::Pointer { to: self.into(), is_const: false }
    }
}

/// The types of a kernel or a module, which may have none but C's own.
#[derive(Clone, Copy)]
pub struct Types<'a> {
    pub index: Option<&'a TypeIndex>,
    pub model: DataModel,
}

impl<'a> Types<'a> {
    /// The size of a pointer and of a `long`.
    pub fn word_size(self) -> u8 {
        self.model.word_size as u8
    }

    pub fn long(self) -> CType {
        CType::Integer { size: self.word_size(), is_signed: true }
    }

    /// The size and the signedness of an integer or a pointer.
    pub fn scalar(self, ty: &CType) -> Option<(u8, bool)> {
        match self.form(ty) {
            Form::Bool | Form::Char => Some((1, false)),
            Form::Integer { size, is_signed } => Some((size, is_signed)),
            Form::Enum { size, .. } => Some((size, true)),
            Form::Raw | Form::Pointer { .. } => Some((self.word_size(), false)),
            _ => None,
        }
    }

    pub fn form(self, ty: &CType) -> Form {
        let (id, index) = match (ty, self.index) {
            (&CType::Btf(id), Some(index)) => (id, index),
            (CType::Btf(_) | CType::Void, _) => return Form::Void,
            (CType::Char, _) => return Form::Char,
            (CType::Bool, _) => return Form::Bool,
            (&CType::Integer { size, is_signed }, _) => return Form::Integer { size, is_signed },
            (CType::Raw, _) => return Form::Raw,
            (CType::Pointer { to, is_const }, _) => return Form::Pointer { to: (**to).clone(), is_const: *is_const },
        };
        match index.shape(id) {
            Shape::Void => Form::Void,
            Shape::Bool => Form::Bool,
            Shape::Char => Form::Char,
            Shape::Integer { size: size @ (1 | 2 | 4 | 8), is_signed } => Form::Integer { size: size as u8, is_signed },
            Shape::Enum { size: size @ (1 | 2 | 4 | 8) } => Form::Enum { size: size as u8, id },
            Shape::Pointer(to) => Form::Pointer { to: CType::Btf(to), is_const: index.is_const(to) },
            Shape::Array { element, len } => Form::Array { element: CType::Btf(element), len },
            Shape::Struct { .. } => Form::Struct(id),
            Shape::Function => Form::Function,
            Shape::Integer { .. } | Shape::Enum { .. } | Shape::Opaque => Form::Opaque,
        }
    }

    pub fn size(self, ty: &CType) -> u64 {
        match (ty, self.index) {
            (&CType::Btf(id), Some(index)) => index.size(id),
            _ => self.scalar(ty).map_or(0, |(size, _)| size.into()),
        }
    }

    /// The name after `struct`, which is empty for any other type.
    pub fn tag(self, ty: &CType) -> &'a str {
        match (self.form(ty), self.index) {
            (Form::Struct(id), Some(index)) => index.tag(id),
            _ => "",
        }
    }

    /// Whether the type is declared through a typedef that has one of `names`.
    pub fn has_typedef(self, ty: &CType, names: &[&str]) -> bool {
        matches!((ty, self.index), (&CType::Btf(id), Some(index)) if index.typedef_names(id).any(|name| names.contains(&name)))
    }

    pub fn describe(self, ty: &CType) -> String {
        match ty {
            &CType::Btf(id) => self.index.map_or("void".into(), |index| index.describe(id)),
            CType::Void => "void".into(),
            CType::Char => "char".into(),
            CType::Bool => "bool".into(),
            CType::Integer { size, is_signed } => format!("{}{}", if *is_signed { 's' } else { 'u' }, 8 * size),
            CType::Raw => "a word of unknown type".into(),
            CType::Pointer { to, .. } => format!("{} *", self.describe(to)).replace("* *", "**"),
        }
    }

    pub fn structure(self, tag: &str) -> Option<CType> {
        self.index?.find(Namespace::Struct, tag).map(CType::Btf)
    }

    /// A pointer to a structure, or to `void` if the kernel does not describe that.
    pub fn pointer_to(self, tag: &str) -> CType {
        self.structure(tag).unwrap_or(CType::Void).pointer()
    }

    /// Finds the type that a cast names.
    pub fn resolve(self, name: &TypeName) -> Result<CType, String> {
        let words: Vec<&str> = name.words.iter().map(String::as_str).collect();
        let mut ty = match words[..] {
            ["struct", tag] => self.find(Namespace::Struct, "struct ", tag)?,
            ["union", tag] => self.find(Namespace::Union, "union ", tag)?,
            ["enum", tag] => self.find(Namespace::Enum, "enum ", tag)?,
            _ if let Some(ty) = basic_type(&words, self.word_size()) => ty,
            [word] => self.find(Namespace::Typedef, "", word).or_else(|error| match self.structure(word) {
                Some(_) => Err(format!("there is no type {word}; write 'struct {word}'")),
                None => sized_integer(word).ok_or(error),
            })?,
            _ => return Err(format!("'{}' is not a type", words.join(" "))),
        };
        for star in 0..name.stars {
            ty = CType::Pointer { to: ty.into(), is_const: name.is_const && star == 0 };
        }
        Ok(ty)
    }

    fn find(self, namespace: Namespace, keyword: &str, name: &str) -> Result<CType, String> {
        let Some(index) = self.index else {
            return Err(format!("{keyword}{name} is unknown, because the kernel has no BTF (CONFIG_DEBUG_INFO_BTF=y)"));
        };
        let missing =
            || format!("there is no type {keyword}{name}{}", Pattern::new(name).suggest(index.names(namespace)));
        index.find(namespace, name).map(CType::Btf).ok_or_else(missing)
    }
}

/// The type that C's own keywords spell.
fn basic_type(words: &[&str], word_size: u8) -> Option<CType> {
    let is_signed = !words.contains(&"unsigned");
    let rest: Vec<&str> = words.iter().copied().filter(|word| !["signed", "unsigned", "int"].contains(word)).collect();
    let size = match (words, &rest[..]) {
        (["void"], _) => return Some(CType::Void),
        (["char"], _) => return Some(CType::Char),
        (["bool" | "_Bool"], _) => return Some(CType::Bool),
        (_, ["char"]) => 1,
        (_, ["short"]) => 2,
        (_, []) => 4,
        (_, ["long"]) => word_size,
        (_, ["long", "long"]) => 8,
        _ => return None,
    };
    Some(CType::Integer { size, is_signed })
}

/// The type that a name such as `u32` stands for in every kernel.
fn sized_integer(name: &str) -> Option<CType> {
    let (sign, bits) = name.split_at_checked(1)?;
    let size = [1, 2, 4, 8].into_iter().find(|size| bits == (8 * size).to_string())?;
    ["s", "u"].contains(&sign).then_some(CType::Integer { size, is_signed: sign == "s" })
}
