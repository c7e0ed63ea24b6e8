//! Shows a system call as strace does.

use serde::{Deserialize, Serialize};

use super::show::Notation;
use super::{NamedValue, Type, UNREADABLE, error_name};

/// What makes a function or an event a system call. The first of its values are that call's arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Syscall {
    /// The name that programs know it by.
    pub name: String,
    /// How many arguments it has.
    pub arguments: usize,
    /// The type of its result, when that is not an error.
    pub result: Type,
    /// If the last argument means something only while the one before it has one of some flags, those flags.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_argument_needs: Option<u64>,
}

impl Syscall {
    /// Describes a system call whose arguments are all shown.
    pub fn new(name: impl Into<String>, arguments: usize, result: Type) -> Self {
        Self { name: name.into(), arguments, result, last_argument_needs: None }
    }

    /// Divides a call's or an event's values into the arguments, and what else was fetched.
    pub fn split<'a, 'v>(&self, values: &'a [NamedValue<'v>]) -> (&'a [NamedValue<'v>], &'a [NamedValue<'v>]) {
        values.split_at(self.arguments.min(values.len()))
    }

    /// Shows the arguments among `values`, with commas between them.
    pub fn show_arguments(&self, values: &[NamedValue<'_>]) -> String {
        let (mut arguments, _) = self.split(values);
        if let (Some(needed), [.., flags, _]) = (self.last_argument_needs, arguments)
            && flags.value.number().is_some_and(|flags| flags & needed == 0)
        {
            arguments = &arguments[..arguments.len() - 1];
        }
        let mut text = String::new();
        for (index, argument) in arguments.iter().enumerate() {
            text += if index > 0 { ", " } else { "" };
            argument.kind.write(&argument.value, Notation::Strace, &mut text).expect("a string takes any text");
        }
        text
    }

    /// Shows the call without a result, such as `close(7)`.
    pub fn show_call(&self, values: &[NamedValue<'_>]) -> String {
        format!("{}({})", self.name, self.show_arguments(values))
    }

    /// Shows the whole call, such as `close(7) = -EBADF`. Its `result` is `None` if no return was seen.
    pub fn line(&self, values: &[NamedValue<'_>], result: Option<u64>) -> String {
        let show =
            |word| Type::Signed(8).error(word).and_then(error_name).unwrap_or_else(|| self.result.show(word, true));
        format!("{} = {}", self.show_call(values), result.map_or(UNREADABLE.into(), show))
    }
}
