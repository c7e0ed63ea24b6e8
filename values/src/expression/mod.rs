//! Gives an expression its type, and works out where a probe finds its value.

mod syntax;
mod types;

use guestgraph_fetch::{Operand, Operator};
use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::ByteOrder;
use guestgraph_guest::btf::Member;

pub use self::syntax::{Expression, TypeName, parse, parse_list, parse_type};
pub use self::types::{CType, Form, Types};
use crate::WORD;
use crate::reader::Bits;

const WORD_BITS: u64 = u64::BITS as u64;

/// Where a value is.
#[derive(Clone, Debug)]
pub enum Place {
    /// In some bits of a word. They are picked out on the host, so that a failed load stays recognisable.
    Word(Operand, Bits),
    /// In memory, at this address.
    Memory(Operand),
    /// In the words of a structure that is passed by value, from this bit on. Both count from the least significant.
    Words(Vec<Operand>, u64),
    /// In no place that can be described.
    Nowhere,
}

/// A value that has a type and a place.
#[derive(Clone, Debug)]
pub struct Term {
    pub ty: CType,
    pub place: Place,
    /// The name of the parameter or the member, which can say more than the type does.
    pub name: String,
}

impl Term {
    /// The root of an expression that starts from a number, and not from a name.
    pub const NOTHING: Self = Self { ty: CType::Void, place: Place::Nowhere, name: String::new() };

    /// A value that has a word to itself.
    pub fn word(name: &str, ty: CType, word: Operand) -> Self {
        Self { ty, place: Place::Words(vec![word], 0), name: name.into() }
    }

    pub fn in_memory(name: &str, ty: CType, address: Operand) -> Self {
        Self { ty, place: Place::Memory(address), name: name.into() }
    }
}

impl Types<'_> {
    /// The word that holds an integer or a pointer, and its bits there.
    pub fn bits(self, term: &Term) -> Option<(Operand, Bits)> {
        let (size, is_signed) = self.scalar(&term.ty)?;
        let bits = Bits { shift: 0, width: 8 * size, is_signed };
        match &term.place {
            Place::Word(word, bits) => Some((word.clone(), *bits)),
            Place::Memory(address) => Some((address.clone().load(size), bits)),
            Place::Words(words, offset) => in_words(words, *offset, bits),
            Place::Nowhere => None,
        }
    }

    /// An integer or a pointer, as a probe computes it.
    pub fn operand(self, term: &Term) -> Option<Operand> {
        if let (Form::Array { .. }, Place::Memory(address)) = (self.form(&term.ty), &term.place) {
            return Some(address.clone());
        }
        let (word, Bits { shift, width, is_signed }) = self.bits(term)?;
        Some(match (shift, width, is_signed) {
            (0, 64, _) => word,
            (0, 8 | 16 | 32, false) => word.zero_extended(width / 8),
            _ => {
                let down = if is_signed { Operator::ShiftRightSigned } else { Operator::ShiftRight };
                word.with(Operator::ShiftLeft, WORD_BITS - u64::from(shift + width))
                    .with(down, WORD_BITS - u64::from(width))
            }
        })
    }

    /// Evaluates `expression`, given the term for the name that it starts from.
    pub fn evaluate(self, expression: &Expression, root: &Term) -> Result<Term, String> {
        Ok(match expression {
            Expression::Name(_) => root.clone(),
            &Expression::Number(number) => {
                Term::word("", CType::Integer { size: WORD, is_signed: false }, number.into())
            }
            Expression::Member { of, name, is_arrow } => self.member(self.evaluate(of, root)?, name, *is_arrow)?,
            &Expression::Element(ref array, index) => self.element(self.evaluate(array, root)?, index)?,
            Expression::Dereference(pointer) => self.element(self.evaluate(pointer, root)?, 0)?,
            Expression::Address(inner) => match self.evaluate(inner, root)? {
                Term { ty, place: Place::Memory(address), .. } => Term::word("", ty.pointer(), address),
                Term { ty, place: Place::Nowhere, .. } => {
                    Term { ty: ty.pointer(), place: Place::Nowhere, name: String::new() }
                }
                term => {
                    return Err(format!(
                        "{} has no address, since it is in a register or is a bit field",
                        subject(&term)
                    ));
                }
            },
            Expression::Cast(name, inner) => self.cast(self.evaluate(inner, root)?, self.resolve(name)?)?,
        })
    }

    /// Evaluates one of this crate's own expressions, which may name a member that the kernel does not have.
    pub fn follow(self, text: &str, root: &Term) -> Option<Term> {
        self.evaluate(&parse(text).expect("the expression is well formed"), root).ok()
    }

    fn cast(self, term: Term, ty: CType) -> Result<Term, String> {
        let Some((size, is_signed)) = self.scalar(&ty) else {
            return Err(format!("nothing can be cast to {0}; cast a pointer to '{0} *'", self.describe(&ty)));
        };
        let place = match (self.form(&term.ty), &term.place) {
            (_, Place::Nowhere) => Place::Nowhere,
            (Form::Array { .. }, Place::Memory(address)) => Place::Word(address.clone(), Bits::WHOLE),
            _ => {
                let not_scalar = || {
                    format!(
                        "{} is {}, which cannot be cast; take its address with '&'",
                        subject(&term),
                        self.describe(&term.ty)
                    )
                };
                let (word, bits) = self.bits(&term).ok_or_else(not_scalar)?;
                Place::Word(
                    word,
                    if 8 * size <= bits.width { Bits { width: 8 * size, is_signed, ..bits } } else { bits },
                )
            }
        };
        Ok(Term { ty, place, name: String::new() })
    }

    pub fn element(self, term: Term, index: i64) -> Result<Term, String> {
        let form = self.form(&term.ty);
        let (Form::Pointer { to: element, .. } | Form::Array { element, .. }) = &form else {
            let advice = if self.scalar(&term.ty).is_some() { "; cast it to one, as in '*(int *)arg1'" } else { "" };
            return Err(format!("{} is {}, which is no pointer{advice}", subject(&term), self.describe(&term.ty)));
        };
        if matches!(self.form(element), Form::Void | Form::Function | Form::Opaque) {
            let target = self.describe(element);
            return Err(format!(
                "{} points to {target}, of which nothing is known; cast it to another pointer",
                subject(&term)
            ));
        }
        // An array of no length, or of one element, may stand for a longer one at the end of its structure.
        if let Form::Array { len: len @ 2.., .. } = form
            && !(0..len.into()).contains(&index)
        {
            return Err(format!("{} has {len} elements, and so no [{index}]", subject(&term)));
        }
        let offset = self.size(element).wrapping_mul(index.cast_unsigned());
        let place = match (&form, &term.place) {
            (Form::Array { .. }, Place::Words(words, start)) => {
                let position = self.position(self.bit_size(&term.ty), offset.saturating_mul(8), self.bit_size(element));
                Place::Words(words.clone(), start.saturating_add(position))
            }
            _ => self.operand(&term).map_or(Place::Nowhere, |address| Place::Memory(address.plus(offset))),
        };
        Ok(Term { ty: element.clone(), place, name: term.name })
    }

    /// The members of a structure, or none for any other type.
    pub fn members(self, ty: &CType) -> Vec<Member> {
        match (self.form(ty), self.index) {
            (Form::Struct(id), Some(index)) => index.members(id),
            _ => Vec::new(),
        }
    }

    /// As in a debugger, `.` and `->` both work on a structure and on a pointer to one.
    fn member(self, mut term: Term, name: &str, is_arrow: bool) -> Result<Term, String> {
        if matches!(self.form(&term.ty), Form::Pointer { .. } | Form::Array { .. }) {
            term = self.element(term, 0)?;
        }
        let described = self.describe(&term.ty);
        if !matches!(self.form(&term.ty), Form::Struct(_)) {
            let advice = if is_arrow && term.ty == CType::Raw {
                "; cast it, as in '((struct file *)arg1)->f_flags'"
            } else {
                ""
            };
            return Err(format!("{} is {described}, which has no members{advice}", subject(&term)));
        }
        let members = self.members(&term.ty);
        let Some(member) = members.iter().find(|member| member.name == name) else {
            let names = || members.iter().map(|member| member.name.as_str());
            let (suggestion, all) = (Pattern::new(name).suggest(names()), Vec::from_iter(names()).join(", "));
            return Err(format!("{described} has no member {name}{suggestion}; its members are {all}"));
        };
        Ok(self.select(&term, member))
    }

    /// One of the members of `structure`.
    pub fn select(self, structure: &Term, member: &Member) -> Term {
        let ty = CType::Btf(member.type_id);
        let field = member.bit_width.zip(self.scalar(&ty));
        let width = member.bit_width.map_or(self.bit_size(&ty), u64::from);
        let position = self.position(self.bit_size(&structure.ty), member.bit_offset, width);
        let place = match (&structure.place, field) {
            (Place::Memory(address), None) => Place::Memory(address.clone().plus(member.bit_offset / 8)),
            (Place::Words(words, start), None) => Place::Words(words.clone(), start.saturating_add(position)),
            (place, Some((width, (_, is_signed)))) => {
                // An enumeration in a bit field has no room to spare for a sign.
                let bits =
                    Bits { shift: 0, width, is_signed: is_signed && !matches!(self.form(&ty), Form::Enum { .. }) };
                let found = match place {
                    Place::Memory(address) => self.bit_field(address, member.bit_offset, bits),
                    Place::Words(words, start) => in_words(words, start.saturating_add(position), bits),
                    _ => None,
                };
                found.map_or(Place::Nowhere, |(word, bits)| Place::Word(word, bits))
            }
            _ => Place::Nowhere,
        };
        Term { ty, place, name: member.name.clone() }
    }

    fn bit_size(self, ty: &CType) -> u64 {
        self.size(ty).saturating_mul(8)
    }

    /// Takes `whole` bits of memory as one number. Returns the lowest bit of the part that has `width` bits from `offset` on.
    fn position(self, whole: u64, offset: u64, width: u64) -> u64 {
        match self.model.byte_order {
            ByteOrder::Little => offset,
            // The last register of a structure that takes several is filled from the top.
            ByteOrder::Big if whole > WORD_BITS && !whole.is_multiple_of(WORD_BITS) => u64::MAX,
            ByteOrder::Big => whole.checked_sub(offset.saturating_add(width)).unwrap_or(u64::MAX),
        }
    }

    /// Finds the smallest load that has all of a bit field, and is aligned within its structure if it can be.
    fn bit_field(self, structure: &Operand, offset: u64, bits: Bits) -> Option<(Operand, Bits)> {
        let aligned = [1, 2, 4, WORD].map(|size| (size, offset / (8 * u64::from(size)) * u64::from(size)));
        aligned.into_iter().chain([(WORD, offset / 8)]).find_map(|(size, start)| {
            let (loaded, offset, width) = (8 * u64::from(size), offset - 8 * start, u64::from(bits.width));
            let shift = self.position(loaded, offset, width) as u8;
            (offset + width <= loaded).then(|| (structure.clone().plus(start).load(size), Bits { shift, ..bits }))
        })
    }
}

fn subject(term: &Term) -> &str {
    if term.name.is_empty() { "the value" } else { &term.name }
}

fn in_words(words: &[Operand], offset: u64, bits: Bits) -> Option<(Operand, Bits)> {
    let word = words.get(usize::try_from(offset / WORD_BITS).ok()?)?;
    let shift = offset % WORD_BITS;
    (shift + u64::from(bits.width) <= WORD_BITS).then(|| (word.clone(), Bits { shift: shift as u8, ..bits }))
}
