//! C's types, as declarations spell them.

use std::rc::Rc;

use lang_c::ast::{
    ArraySize, Declarator, DeclaratorKind, DerivedDeclarator, SpecifierQualifier, StructDeclaration, StructType,
    TypeName, TypeSpecifier,
};
use lang_c::span::Node;

use super::statement::{Compiler, Meaning};

#[derive(Clone, Debug)]
pub enum Type {
    /// `void` is taken for a `char`.
    Integer {
        size: u64,
        is_signed: bool,
    },
    Pointer(Rc<Type>),
    Array(Rc<Type>, u64),
    Struct(Rc<[Member]>),
    /// A function with this result.
    Function(Rc<Type>),
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub kind: Type,
    pub offset: u64,
}

pub const CHAR: Type = Type::Integer { size: 1, is_signed: true };

impl Type {
    /// What a pointer points to, or an array consists of.
    pub fn element(&self) -> Option<&Type> {
        match self {
            Self::Pointer(element) | Self::Array(element, _) => Some(element),
            _ => None,
        }
    }

    pub fn members(&self) -> &[Member] {
        let Self::Struct(members) = self else { panic!("{self:?} is no structure") };
        members
    }

    pub fn member(&self, name: &str) -> Member {
        self.members().iter().find(|member| member.name == name).unwrap_or_else(|| panic!("no member {name}")).clone()
    }
}

fn type_specifiers(list: &[Node<SpecifierQualifier>]) -> impl Iterator<Item = &TypeSpecifier> {
    list.iter().filter_map(|item| match &item.node {
        SpecifierQualifier::TypeSpecifier(specifier) => Some(&specifier.node),
        _ => None,
    })
}

impl Compiler {
    /// All arithmetic is done in words, so this is the type of every result that is no pointer.
    pub fn long(&self, is_signed: bool) -> Type {
        Type::Integer { size: self.target.word_size, is_signed }
    }

    pub fn size(&self, kind: &Type) -> u64 {
        match kind {
            Type::Integer { size, .. } => *size,
            Type::Pointer(_) | Type::Function(_) => self.target.word_size,
            Type::Array(element, len) => self.size(element) * len,
            Type::Struct(members) => self.end_of(members).next_multiple_of(self.alignment(kind)),
        }
    }

    fn end_of(&self, members: &[Member]) -> u64 {
        members.last().map_or(0, |last| last.offset + self.size(&last.kind))
    }

    fn alignment(&self, kind: &Type) -> u64 {
        match kind {
            Type::Array(element, _) => self.alignment(element),
            Type::Struct(members) => members.iter().map(|member| self.alignment(&member.kind)).max().unwrap_or(1),
            _ => self.size(kind),
        }
    }

    /// Returns the type that `specifiers` name, and defines the structure or the enumerators among them.
    pub fn base_type<'a>(&mut self, specifiers: impl Iterator<Item = &'a TypeSpecifier>) -> Type {
        let (mut size, mut is_signed) = (4, true);
        for specifier in specifiers {
            match specifier {
                TypeSpecifier::Void | TypeSpecifier::Char => size = 1,
                TypeSpecifier::Short => size = 2,
                TypeSpecifier::Int => {}
                TypeSpecifier::Long => size = self.target.word_size,
                TypeSpecifier::Unsigned => is_signed = false,
                TypeSpecifier::Struct(structure) => return self.structure(&structure.node),
                TypeSpecifier::Enum(enumeration) => {
                    let mut next = 0;
                    for Node { node, .. } in &enumeration.node.enumerators {
                        let value = node.expression.as_ref().map_or(next, |value| self.constant(&value.node));
                        self.names.push((node.identifier.node.name.clone(), Meaning::Constant(value)));
                        next = value + 1;
                    }
                }
                other => panic!("cannot compile {other:?}"),
            }
        }
        Type::Integer { size, is_signed }
    }

    fn structure(&mut self, structure: &StructType) -> Type {
        let tag = structure.identifier.as_ref().map(|tag| tag.node.name.clone()).unwrap_or_default();
        let Some(declarations) = &structure.declarations else { return self.structures[&tag].clone() };
        let mut members = Vec::new();
        for declaration in declarations {
            let StructDeclaration::Field(field) = &declaration.node else { continue };
            let base = self.base_type(type_specifiers(&field.node.specifiers));
            for declarator in field.node.declarators.iter().filter_map(|member| member.node.declarator.as_ref()) {
                let (name, kind) = self.declared(base.clone(), &declarator.node);
                let offset = self.end_of(&members).next_multiple_of(self.alignment(&kind));
                members.push(Member { name, kind, offset });
            }
        }
        self.structures.insert(tag.clone(), Type::Struct(members.into()));
        self.structures[&tag].clone()
    }

    /// Returns the name that `declarator` declares, and its type. An array of no stated length has the length 0.
    pub fn declared(&mut self, mut kind: Type, declarator: &Declarator) -> (String, Type) {
        for derived in &declarator.derived {
            kind = match &derived.node {
                DerivedDeclarator::Pointer(_) => Type::Pointer(kind.into()),
                DerivedDeclarator::Array(array) => match &array.node.size {
                    ArraySize::VariableExpression(len) => {
                        Type::Array(kind.into(), self.constant(&len.node).cast_unsigned())
                    }
                    _ => Type::Array(kind.into(), 0),
                },
                _ => Type::Function(kind.into()),
            };
        }
        match &declarator.kind.node {
            DeclaratorKind::Abstract => (String::new(), kind),
            DeclaratorKind::Identifier(identifier) => (identifier.node.name.clone(), kind),
            DeclaratorKind::Declarator(inner) => self.declared(kind, &inner.node),
        }
    }

    pub fn named_type(&mut self, name: &TypeName) -> Type {
        let base = self.base_type(type_specifiers(&name.specifiers));
        match &name.declarator {
            Some(declarator) => self.declared(base, &declarator.node).1,
            None => base,
        }
    }
}
