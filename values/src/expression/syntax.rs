//! Parses the part of C's expressions that names a place: members, elements, dereferences, addresses and casts.

use serde::{Deserialize, Serialize};

/// An expression may be nested this deeply, which bounds the recursion of whatever walks it.
const MAX_DEPTH: usize = 32;
/// These words say nothing about how a value is read.
const QUALIFIERS: [&str; 5] = ["const", "volatile", "__user", "__rcu", "__iomem"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expression {
    Name(String),
    Number(u64),
    /// `.name`, or with `is_arrow` `->name`.
    Member {
        of: Box<Expression>,
        name: String,
        is_arrow: bool,
    },
    Element(Box<Expression>, i64),
    Dereference(Box<Expression>),
    Address(Box<Expression>),
    Cast(TypeName, Box<Expression>),
}

/// A type as a cast spells it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeName {
    /// The words before the stars, without qualifiers.
    pub words: Vec<String>,
    pub stars: usize,
    /// Whether `const` comes before the stars.
    pub is_const: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Symbol(&'a str),
    End,
}

#[derive(Clone)]
struct Parser<'a> {
    rest: &'a str,
    /// How many operators the current expression has had.
    depth: usize,
}

fn is_word_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

/// Parses a number as C writes it, in decimal, hexadecimal or octal.
fn parse_number(word: &str) -> Result<u64, String> {
    let lower = word.to_ascii_lowercase();
    let digits = lower.trim_end_matches(['u', 'l']);
    let parsed = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    parsed.map_err(|_| format!("'{word}' is not a number of up to 64 bits"))
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Token<'a> {
        let rest = self.rest.trim_start();
        let Some(first) = rest.chars().next() else { return Token::End };
        let len = match first {
            _ if is_word_letter(first) => rest.find(|letter| !is_word_letter(letter)).unwrap_or(rest.len()),
            _ if rest.starts_with("->") => 2,
            _ => first.len_utf8(),
        };
        let text;
        (text, self.rest) = rest.split_at(len);
        if is_word_letter(first) { Token::Word(text) } else { Token::Symbol(text) }
    }

    fn peek(&self) -> Token<'a> {
        self.clone().next()
    }

    fn takes(&mut self, symbol: &str) -> bool {
        let is_next = self.peek() == Token::Symbol(symbol);
        if is_next {
            self.next();
        }
        is_next
    }

    fn unexpected<T>(&self, wanted: &str) -> Result<T, String> {
        Err(match self.peek() {
            Token::End => format!("{wanted} is missing at the end"),
            // A shell takes the rest of an unquoted arrow for a redirection.
            Token::Symbol("-") if self.rest.trim() == "-" => {
                "it ends in '-'; put it in quotes, or the shell takes the '>'".into()
            }
            _ => format!("{wanted} should come before '{}'", self.rest.trim()),
        })
    }

    fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.takes(symbol) { Ok(()) } else { self.unexpected(&format!("'{symbol}'")) }
    }

    fn deepen(&mut self) -> Result<(), String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(format!("an expression can have at most {MAX_DEPTH} steps")) } else { Ok(()) }
    }

    fn type_name(&mut self) -> Option<TypeName> {
        let mut name = TypeName { words: Vec::new(), stars: 0, is_const: false };
        loop {
            match self.peek() {
                Token::Word(word) if QUALIFIERS.contains(&word) => name.is_const |= word == "const" && name.stars == 0,
                Token::Word(word) if name.stars == 0 => name.words.push(word.into()),
                Token::Symbol("*") if !name.words.is_empty() && name.stars < MAX_DEPTH => name.stars += 1,
                _ => return Some(name).filter(|name| !name.words.is_empty()),
            }
            self.next();
        }
    }

    /// Takes a cast if one is next. Since no operator here is binary, words in parentheses are one if an operand follows.
    fn cast(&mut self) -> Option<TypeName> {
        let mut ahead = self.clone();
        let name = ahead.takes("(").then(|| ahead.type_name()).flatten().filter(|_| ahead.takes(")"))?;
        let has_operand = matches!(ahead.peek(), Token::Word(_) | Token::Symbol("(" | "*" | "&"));
        (has_operand || name.stars > 0 || name.words.len() > 1).then(|| {
            *self = ahead;
            name
        })
    }

    fn expression(&mut self) -> Result<Expression, String> {
        self.deepen()?;
        if let Some(name) = self.cast() {
            return Ok(Expression::Cast(name, self.expression()?.into()));
        }
        if self.takes("*") {
            return Ok(Expression::Dereference(self.expression()?.into()));
        }
        if self.takes("&") {
            return Ok(Expression::Address(self.expression()?.into()));
        }
        let mut expression = self.primary()?;
        loop {
            let is_arrow = self.takes("->");
            expression = if is_arrow || self.takes(".") {
                let Token::Word(name) = self.peek() else { return self.unexpected("a member's name") };
                self.next();
                Expression::Member { of: expression.into(), name: name.into(), is_arrow }
            } else if self.takes("[") {
                Expression::Element(expression.into(), self.index()?)
            } else {
                return Ok(expression);
            };
            self.deepen()?;
        }
    }

    fn primary(&mut self) -> Result<Expression, String> {
        if self.takes("(") {
            let inner = self.expression()?;
            return self.expect(")").map(|()| inner);
        }
        // Other tracers write `$retval` and `$arg1`.
        self.takes("$");
        let Token::Word(word) = self.peek() else { return self.unexpected("a name") };
        self.next();
        if word.starts_with(|first: char| first.is_ascii_digit()) {
            parse_number(word).map(Expression::Number)
        } else {
            Ok(Expression::Name(word.into()))
        }
    }

    fn index(&mut self) -> Result<i64, String> {
        let is_negative = self.takes("-");
        let number = match self.peek() {
            Token::Word(word) if word.starts_with(|first: char| first.is_ascii_digit()) => parse_number(word)?,
            _ => return self.unexpected("a constant index"),
        };
        self.next();
        self.expect("]")?;
        let index = i64::try_from(number).map_err(|_| format!("the index {number} is too large"))?;
        Ok(if is_negative { -index } else { index })
    }
}

/// Parses expressions that have commas between them, and returns each with its text.
pub fn parse_list(text: &str) -> Result<Vec<(String, Expression)>, String> {
    text.split(',').map(|text| Ok((text.trim().into(), parse(text)?))).collect()
}

pub fn parse(text: &str) -> Result<Expression, String> {
    let mut parser = Parser { rest: text, depth: 0 };
    let expression = parser.expression()?;
    match parser.peek() {
        Token::End => Ok(expression),
        Token::Symbol("-") if parser.rest.trim() == "-" => parser.unexpected(""),
        _ => Err(format!(
            "'{}' cannot follow there; an expression has only '->', '.', '[n]', '*', '&' and casts",
            parser.rest.trim()
        )),
    }
}

pub fn parse_type(text: &str) -> Option<TypeName> {
    let mut parser = Parser { rest: text, depth: 0 };
    parser.type_name().filter(|_| parser.peek() == Token::End)
}

impl Expression {
    /// The name that the expression starts from, unless that is a number.
    pub fn root(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Number(_) => None,
            Self::Member { of: inner, .. }
            | Self::Element(inner, _)
            | Self::Dereference(inner)
            | Self::Address(inner)
            | Self::Cast(_, inner) => inner.root(),
        }
    }
}
