//! The condition of a trigger, and whether a call or an event meets it.

use std::cmp::Ordering;

use crate::pattern::glob;
use crate::value::{MAX_ERRNO, NamedValue, Type, Value};
use crate::{Identity, Nanos};

/// The name of a call's result.
const RESULT: &str = "retval";

#[derive(Clone, Debug)]
pub enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    Compare(Operand, Comparison, Operand),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    SharesBits,
    MatchesGlob,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    Duration,
    Comm,
    Pid,
    /// A value that is fetched under this name.
    Expression(String),
    Number(i128),
    Time(Nanos),
    Text(String),
}

/// A value as it is compared. An enumeration has both a number and a text, and a string has only a text.
#[derive(Clone, Default)]
pub struct Datum {
    number: Option<i128>,
    text: Option<String>,
}

impl Datum {
    fn number(number: impl Into<i128>) -> Self {
        Self { number: Some(number.into()), text: None }
    }

    pub fn of_word(kind: &Type, word: u64) -> Self {
        let as_int = u32::try_from(word).map(|low| i64::from(low.cast_signed()));
        let number = match kind {
            // A word of unknown type may be an `int` with an error in it.
            Type::Raw => as_int.ok().filter(|int| (-MAX_ERRNO..0).contains(int)).unwrap_or(word.cast_signed()).into(),
            Type::Signed(_) | Type::Enum(..) => kind.number(word).into(),
            _ => kind.number(word).cast_unsigned().into(),
        };
        Self { number: Some(number), text: Some(kind.show(word, false)) }
    }

    fn of_value(value: &NamedValue<'_>) -> Option<Self> {
        Some(match &*value.value {
            Value::Unknown => return None,
            &Value::Number(word) => Self::of_word(value.kind, word),
            &Value::Unreadable(pointer) => Self::number(pointer),
            Value::Bytes { bytes, .. } => Self { number: None, text: Some(String::from_utf8_lossy(bytes).into()) },
            _ => Self { number: None, text: Some(value.to_string()) },
        })
    }
}

/// The call or the event that a condition is tried on.
pub struct Subject<'a> {
    pub identity: Option<Identity>,
    pub duration: Option<Nanos>,
    pub result: Option<Datum>,
    pub values: &'a [NamedValue<'a>],
}

impl Subject<'_> {
    /// Returns `None` if the value could not be read.
    fn evaluate(&self, operand: &Operand) -> Option<Datum> {
        let text = |text: String| Datum { number: None, text: Some(text) };
        Some(match operand {
            Operand::Duration => Datum::number(self.duration?.0),
            Operand::Comm => text(self.identity?.comm.to_text().into()),
            Operand::Pid => Datum::number(self.identity?.pid),
            Operand::Expression(name) if name == RESULT && self.result.is_some() => self.result.clone()?,
            Operand::Expression(name) => Datum::of_value(self.values.iter().find(|value| value.name == *name)?)?,
            &Operand::Number(number) => Datum::number(number),
            Operand::Time(time) => Datum::number(time.0),
            Operand::Text(constant) => text(constant.clone()),
        })
    }
}

impl Comparison {
    /// Returns `None` if the two cannot be compared in this way.
    fn holds(self, left: &Datum, right: &Datum) -> Option<bool> {
        let (numbers, texts) = (left.number.zip(right.number), left.text.as_ref().zip(right.text.as_ref()));
        // A pointer has no sign, and yet equals the error that it holds.
        let is_equal = match numbers {
            Some((left, right)) => left as i64 == right as i64,
            None => texts.is_some_and(|(left, right)| left == right),
        };
        let order = || numbers.map(|(left, right)| left.cmp(&right));
        match self {
            Self::Equal => Some(is_equal),
            Self::Unequal => Some(!is_equal),
            Self::Less => order().map(Ordering::is_lt),
            Self::AtMost => order().map(Ordering::is_le),
            Self::Greater => order().map(Ordering::is_gt),
            Self::AtLeast => order().map(Ordering::is_ge),
            Self::SharesBits => numbers.map(|(left, right)| left & right != 0),
            Self::MatchesGlob => texts.map(|(text, pattern)| glob(pattern, text)),
        }
    }
}

impl Condition {
    /// Returns `None` if the answer depends on a value that could not be read.
    pub fn holds(&self, subject: &Subject<'_>) -> Option<bool> {
        let join = |parts: &[Self], decisive: bool| {
            let answers = Vec::from_iter(parts.iter().map(|part| part.holds(subject)));
            if answers.contains(&Some(decisive)) {
                Some(decisive)
            } else {
                (!answers.contains(&None)).then_some(!decisive)
            }
        };
        match self {
            Self::Any(parts) => join(parts, true),
            Self::All(parts) => join(parts, false),
            Self::Not(inner) => inner.holds(subject).map(|holds| !holds),
            // Linux keeps only the start of a long name.
            Self::Compare(Operand::Comm, comparison, Operand::Text(name)) => {
                Some(subject.identity?.comm.is_named_by(name) != (*comparison == Comparison::Unequal))
            }
            Self::Compare(left, comparison, right) => {
                comparison.holds(&subject.evaluate(left)?, &subject.evaluate(right)?)
            }
        }
    }

    pub fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::Any(parts) | Self::All(parts) => parts.iter().flat_map(Self::operands).collect(),
            Self::Not(inner) => inner.operands(),
            Self::Compare(left, _, right) => vec![left, right],
        }
    }
}
