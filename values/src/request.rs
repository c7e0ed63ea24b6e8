//! What the user has asked to be fetched.

use serde::{Deserialize, Serialize};

use crate::expression::{Expression, parse, parse_list};
use crate::scope::RESULT;

/// Some expressions, and the functions or events to read them at.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The pattern for the functions and the events.
    pub pattern: String,
    /// Each expression, with its text as it was typed.
    pub(crate) expressions: Vec<(String, Expression)>,
}

impl Request {
    /// Parses `GLOB:EXPR[,EXPR..]`, or says what is wrong with it.
    pub fn parse(text: &str) -> Result<Self, String> {
        // An event's name has a colon, and an expression has none.
        let parts = text.rsplit_once(':').filter(|(pattern, _)| !pattern.trim().is_empty());
        let (pattern, expressions) =
            parts.ok_or("it has to be GLOB:EXPR, such as 'vfs_write:file->f_inode->i_size'")?;
        Ok(Self { pattern: pattern.trim().into(), expressions: parse_list(expressions)? })
    }

    /// Makes a request for these expressions, or says what is wrong with one.
    pub fn new(pattern: &str, expressions: &[&str]) -> Result<Self, String> {
        let parsed = expressions.iter().map(|&text| Ok((text.into(), parse(text)?)));
        Ok(Self { pattern: pattern.into(), expressions: parsed.collect::<Result<_, String>>()? })
    }

    /// Each expression as it was typed.
    pub fn expressions(&self) -> impl Iterator<Item = &str> {
        self.expressions.iter().map(|(text, _)| text.as_str())
    }

    /// Whether any expression starts from a function's result.
    pub fn needs_result(&self) -> bool {
        self.expressions.iter().any(|(_, expression)| expression.root() == Some(RESULT))
    }
}
