//! What probes have read from the guest's memory, and how a call's values are put together from that.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Argument, Type};
use crate::{Call, Symbols};

/// Data from the guest. Its [`Type`] says what it means.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Value {
    /// The value could not be read.
    Unknown,
    /// This pointer does not lead to mapped memory.
    Unreadable(u64),
    /// An integer or a pointer. Where the type is that of something behind a pointer, this is NULL or an error code.
    Number(u64),
    /// A string without its NUL, or the contents of a buffer.
    Bytes {
        /// The bytes that were read.
        bytes: Box<[u8]>,
        /// Whether there were more.
        is_cut: bool,
    },
    /// The elements of an array, or the members of a structure.
    List {
        /// Those that were read.
        items: Box<[Value]>,
        /// Whether there were more.
        is_cut: bool,
    },
}

impl Value {
    /// A whole string.
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        Self::Bytes { bytes: text.as_ref().into(), is_cut: false }
    }

    /// A whole list.
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self::List { items: items.into_iter().collect(), is_cut: false }
    }

    /// Returns the word, if this is a [`Self::Number`].
    pub fn number(&self) -> Option<u64> {
        match *self {
            Self::Number(word) => Some(word),
            _ => None,
        }
    }

    /// Returns whether the value was read.
    pub fn is_known(&self) -> bool {
        !matches!(self, Self::Unknown | Self::Unreadable(_))
    }

    /// Returns whether the value, or any part of it, was cut short.
    pub fn is_cut(&self) -> bool {
        match self {
            Self::Bytes { is_cut, .. } => *is_cut,
            Self::List { items, is_cut } => *is_cut || items.iter().any(Self::is_cut),
            _ => false,
        }
    }
}

/// When the value of a [`Column`] is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReadAt {
    /// Nothing more is read. The column gives a better type to the argument that has its name.
    Argument,
    /// At the call's entry, or at the event.
    #[default]
    Entry,
    /// At the call's return. If that succeeds, the value takes the place of any that has its name.
    Return,
    /// At the call's return, for the case that the value of this name could not be read at its entry.
    Retry,
}

/// One value that each call of a function has, or each occurrence of an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Column {
    /// The name of a parameter, or an expression as the user typed it.
    pub name: String,
    /// The value's type.
    #[serde(rename = "type")]
    pub kind: Type,
    /// When it is read.
    #[serde(default)]
    pub read_at: ReadAt,
}

impl Column {
    /// Makes a column.
    pub fn new(name: impl Into<String>, kind: Type, read_at: ReadAt) -> Self {
        Self { name: name.into(), kind, read_at }
    }
}

/// A value with its name and its type. It is displayed without its name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamedValue<'a> {
    /// The name of a parameter, or an expression as the user typed it.
    pub name: Cow<'a, str>,
    /// The value's type.
    pub kind: &'a Type,
    /// The value.
    pub value: Cow<'a, Value>,
    /// Whether it is known only once the call has returned.
    pub is_from_return: bool,
}

impl<'a> NamedValue<'a> {
    pub(crate) fn of_column(column: &'a Column, value: &'a Value) -> Self {
        let is_from_return = matches!(column.read_at, ReadAt::Return | ReadAt::Retry);
        Self { name: column.name.as_str().into(), kind: &column.kind, value: Cow::Borrowed(value), is_from_return }
    }

    fn of_argument(Argument { name, kind, words }: Argument<'a>) -> Self {
        let value = match (kind, &words[..]) {
            (Type::Struct(_), [_, _, ..]) => Value::list(words.into_iter().map(Value::Number)),
            (_, &[word]) => Value::Number(word),
            _ => Value::Unknown,
        };
        Self { name, kind, value: Cow::Owned(value), is_from_return: false }
    }
}

impl Symbols {
    /// Returns the arguments of `call` with what they point to, and then whatever else was fetched. Those of a system call
    /// are the ones that its program passed. What was read at the return is there only once the call has ended.
    pub fn values<'a>(&'a self, call: &'a Call) -> Vec<NamedValue<'a>> {
        let symbol = &self[call.function];
        let words = call.arguments.as_ref().filter(|_| symbol.syscall.is_none());
        let arguments = words.into_iter().flat_map(|words| self.arguments(call.function, words));
        let mut all: Vec<NamedValue<'a>> = arguments.map(NamedValue::of_argument).collect();

        let mut at_entry = call.values.iter().flat_map(|values| values.iter());
        let mut at_return = call.return_values.iter().flat_map(|values| values.iter());
        for column in &symbol.values {
            let known = all.iter_mut().find(|known| known.name == column.name);
            let value = match column.read_at {
                ReadAt::Argument => {
                    known.into_iter().for_each(|known| known.kind = &column.kind);
                    continue;
                }
                ReadAt::Entry => at_entry.next(),
                ReadAt::Return | ReadAt::Retry => at_return.next(),
            };
            let Some(value) = value else { continue };
            let replaces = |known: &NamedValue<'_>| match column.read_at {
                ReadAt::Retry => value.is_known() && !known.value.is_known(),
                ReadAt::Return => value.is_known(),
                _ => true,
            };
            match known {
                Some(known) if replaces(known) => *known = NamedValue::of_column(column, value),
                Some(_) => {}
                None => all.push(NamedValue::of_column(column, value)),
            }
        }
        all
    }
}
