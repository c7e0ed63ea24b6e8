//! Parses the condition of a trigger. The expressions in it are left as text, for whoever knows the kernel's types.

use super::condition::{Comparison, Condition, Operand};
use crate::Nanos;
use crate::value::error_number;

/// This bounds the recursion of whatever walks a condition.
const MAX_DEPTH: usize = 32;

/// A sign comes before any shorter one that it starts with.
const COMPARISONS: [(&str, Comparison); 9] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::Unequal),
    ("<=", Comparison::AtMost),
    (">=", Comparison::AtLeast),
    ("<", Comparison::Less),
    (">", Comparison::Greater),
    ("=", Comparison::Equal),
    ("&", Comparison::SharesBits),
    ("~", Comparison::MatchesGlob),
];

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

pub fn parse(text: &str) -> Result<Condition, String> {
    let mut parser = Parser { rest: text, depth: 0 };
    let condition = parser.any()?;
    match parser.rest.trim() {
        "" => Ok(condition),
        rest => Err(format!("'{rest}' cannot follow there; join two comparisons with && or ||")),
    }
}

impl<'a> Parser<'a> {
    fn takes(&mut self, sign: &str) -> bool {
        self.rest.trim_start().strip_prefix(sign).inspect(|&rest| self.rest = rest).is_some()
    }

    fn is_after_term(&self) -> bool {
        let rest = self.rest.trim_start();
        rest.is_empty() || ["&&", "||", ")"].iter().any(|sign| rest.starts_with(sign))
    }

    fn list(&mut self, sign: &str, item: fn(&mut Self) -> Result<Condition, String>) -> Result<Vec<Condition>, String> {
        let mut items = vec![item(self)?];
        while self.takes(sign) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn any(&mut self) -> Result<Condition, String> {
        self.list("||", |parser| parser.list("&&", Self::term).map(Condition::All)).map(Condition::Any)
    }

    fn term(&mut self) -> Result<Condition, String> {
        if self.depth >= MAX_DEPTH {
            return Err(format!("a condition can be nested {MAX_DEPTH} deep at most"));
        }
        let mut inner = Self { depth: self.depth + 1, ..*self };
        let condition = if inner.takes("!") {
            Condition::Not(inner.term()?.into())
        } else if self.is_at_group() && inner.takes("(") {
            let group = inner.any()?;
            inner.takes(")").then_some(group).ok_or("a ')' is missing")?
        } else {
            inner.comparison()?
        };
        self.rest = inner.rest;
        Ok(condition)
    }

    /// Parentheses that more of an expression follows are a cast or a part of that expression.
    fn is_at_group(&self) -> bool {
        let rest = self.rest.trim_start();
        let mut depth = 0;
        let end = rest.find(|letter| {
            depth += i32::from(letter == '(') - i32::from(letter == ')');
            depth == 0
        });
        rest.starts_with('(') && end.is_none_or(|end| Self { rest: &rest[end + 1..], ..*self }.is_after_term())
    }

    fn comparison(&mut self) -> Result<Condition, String> {
        let left = self.operand()?;
        if self.is_after_term() {
            return check(left, Comparison::Unequal, Operand::Number(0));
        }
        let found = COMPARISONS.into_iter().find(|(sign, _)| self.takes(sign));
        let (_, comparison) = found.ok_or_else(|| format!("a comparison should come before '{}'", self.rest.trim()))?;
        // A shell may have taken the quotes off a name.
        if left == Operand::Comm && !self.rest.trim_start().starts_with(['"', '\'']) {
            return check(left, comparison, Operand::Text(self.bare_text()?.into()));
        }
        check(left, comparison, self.operand()?)
    }

    /// Takes the text up to the next sign that is no part of an expression.
    fn bare_text(&mut self) -> Result<&'a str, String> {
        let text = self.rest.trim_start();
        let mut depth = 0;
        let end = text.char_indices().find(|&(index, letter)| {
            depth += i32::from(letter == '(') - i32::from(letter == ')');
            match letter {
                '>' => !text[..index].ends_with('-'),
                // This one can also take an address.
                '&' => text[index..].starts_with("&&") || (depth == 0 && index > 0),
                _ => depth < 0 || "=!<|~".contains(letter),
            }
        });
        let operand;
        (operand, self.rest) = text.split_at(end.map_or(text.len(), |(index, _)| index));
        match (operand.trim(), self.rest.trim()) {
            ("", "") => Err("a value is missing at the end".into()),
            ("", rest) => Err(format!("a value is missing before '{rest}'")),
            (operand, _) if operand.contains(['“', '”', '‘', '’']) => {
                Err("a string needs straight quotes".into())
            }
            (operand, _) if operand.split(' ').any(|word| ["and", "or"].contains(&&*word.to_ascii_lowercase())) => {
                Err("join two comparisons with && or ||".into())
            }
            (operand, _) => Ok(operand),
        }
    }

    fn operand(&mut self) -> Result<Operand, String> {
        if let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.takes(quote)) {
            let text;
            (text, self.rest) = self.rest.split_once(quote).ok_or("a string has no closing quote")?;
            return Ok(Operand::Text(text.into()));
        }
        let text = self.bare_text()?.trim_start_matches('$');
        let unsigned = text.strip_prefix('-').map_or(text, str::trim_start);
        let is_negative = unsigned.len() < text.len();
        if unsigned.starts_with(|first: char| first.is_ascii_digit()) {
            return number_or_time(unsigned, is_negative);
        }
        // An error in lower case is told from a parameter by its minus sign.
        if let Some(number) = error_number(unsigned).filter(|_| is_negative || !text.contains(char::is_lowercase)) {
            return Ok(Operand::Number(-i128::from(number)));
        }
        Ok(match text {
            _ if is_negative => return Err(format!("no error is named {unsigned}")),
            "duration" => Operand::Duration,
            "comm" => Operand::Comm,
            "pid" => Operand::Pid,
            "NULL" | "false" => Operand::Number(0),
            "true" => Operand::Number(1),
            _ => Operand::Expression(text.into()),
        })
    }
}

/// Parses a number as C writes it, or a time with its unit.
fn number_or_time(text: &str, is_negative: bool) -> Result<Operand, String> {
    let lower = text.to_ascii_lowercase();
    let digits = lower.trim_end_matches(['u', 'l']);
    let number = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    match (number, humantime::parse_duration(&lower)) {
        (Ok(number), _) => Ok(Operand::Number(i128::from(number) * if is_negative { -1 } else { 1 })),
        (_, Ok(time)) if !is_negative => Ok(Operand::Time(time.into())),
        _ => Err(format!("'{text}' is neither a number nor a time such as 100ms")),
    }
}

/// Makes a comparison, unless it could never mean anything.
fn check(left: Operand, comparison: Comparison, right: Operand) -> Result<Condition, String> {
    use Operand::{Comm, Duration, Expression, Number, Pid, Text, Time};

    let has_duration = left == Duration || right == Duration;
    // A bare number is in microseconds, like the graph's durations.
    let as_time = |operand| match operand {
        Number(micros) if has_duration => Time(Nanos(u64::try_from(micros).unwrap_or(0).saturating_mul(1000))),
        other => other,
    };
    let (left, right) = (as_time(left), as_time(right));
    let is_for_text = matches!(comparison, Comparison::Equal | Comparison::Unequal | Comparison::MatchesGlob);
    let problem = match (&left, &right) {
        (Number(_) | Time(_) | Text(_), Number(_) | Time(_) | Text(_)) => "both sides of a comparison are constants",
        (Duration, Time(_)) | (Time(_), Duration) => return Ok(Condition::Compare(left, comparison, right)),
        _ if has_duration => "duration has to be compared with a time, such as 100ms",
        (Time(_), _) | (_, Time(_)) => "only duration can be compared with a time",
        (Pid, Text(_) | Comm) | (Text(_) | Comm, Pid) => "pid is a number, and cannot be compared with a string",
        (Comm, Number(_)) | (Number(_), Comm) => "comm has to be compared with a string",
        (Text(_) | Comm, _) | (_, Text(_) | Comm) if !is_for_text => "a string can be compared only with ==, != or ~",
        (_, Number(_) | Pid) | (Pid, Expression(_)) if comparison == Comparison::MatchesGlob => {
            "~ needs a glob in quotes"
        }
        _ => return Ok(Condition::Compare(left, comparison, right)),
    };
    Err(problem.into())
}
