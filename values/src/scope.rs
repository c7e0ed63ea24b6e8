//! The names that an expression can start from.

use std::ops::Range;

use guestgraph_fetch::{Input, Operand, Operator, UNREADABLE};
use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::btf::{Namespace, Prototype, TypeIndex};
use guestgraph_guest::{ByteOrder, DataModel, Kernel, Variables};

use crate::Request;
use crate::expression::{CType, Expression, Form, Place, Term, Types};

pub(crate) const RESULT: &str = "retval";
const CURRENT: &str = "current";
/// A variable may be followed by this much padding.
const MAX_PADDING: u64 = 64;

/// Why an expression cannot be read somewhere, or what had to be assumed in order to read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The expression as it was typed.
    pub expression: String,
    /// What is the matter.
    pub message: String,
    /// Whether the expression is read all the same.
    pub is_assumption: bool,
}

/// The code that values are planned for: a kernel's own, or a module's.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// The kernel's types, or for a module that has its own, those.
    pub types: Option<&'a TypeIndex>,
    /// The module's variables.
    pub module_variables: Option<&'a Variables>,
}

/// What one probe has at hand.
#[derive(Default)]
pub(crate) struct Locals {
    /// The parameters, which `arg1` and so on name too.
    pub parameters: Vec<Term>,
    /// Further values that have only a name.
    pub others: Vec<Term>,
    /// The result, unless there is none.
    pub result: Option<Term>,
}

impl Locals {
    /// The parameters of `prototype`, or else one of unknown type for each of `words`. The words are in the order of
    /// [`guestgraph_guest::btf::Parameter::words`].
    pub fn new(
        model: DataModel,
        prototype: Option<&Prototype>,
        word: impl Fn(usize) -> Option<Operand>,
        raw_words: Range<usize>,
    ) -> Self {
        // A word that cannot be told is still given a place, so that an event has the same schema at each of its sites.
        let place = |words: Range<usize>| {
            let mut words = Vec::from_iter(words.map(|index| word(index).unwrap_or(UNREADABLE.into())));
            if model.byte_order == ByteOrder::Big {
                words.reverse();
            }
            if let ([low, high], 4) = (&words[..], model.word_size) {
                words =
                    vec![high.clone().with(Operator::ShiftLeft, 32).with(Operator::Or, low.clone().zero_extended(4))];
            }
            words.push(UNREADABLE.into());
            Place::Words(words, 0)
        };
        let parameters = match prototype {
            Some(prototype) => Vec::from_iter(prototype.parameters.iter().map(|parameter| Term {
                ty: CType::Btf(parameter.type_id),
                place: place(parameter.words.clone()),
                name: parameter.name.clone(),
            })),
            None => raw_words
                .map(|index| Term { ty: CType::Raw, place: place(index..index + 1), name: String::new() })
                .collect(),
        };
        Self { parameters, ..Self::default() }
    }

    /// Calls each parameter that has no name by its position.
    pub fn number_unnamed(&mut self) {
        for (number, parameter) in (1..).zip(&mut self.parameters).filter(|(_, parameter)| parameter.name.is_empty()) {
            parameter.name = format!("arg{number}");
        }
    }

    pub fn find(&self, name: &str) -> Option<&Term> {
        let by_position = || self.parameters.get(name.strip_prefix("arg")?.parse::<usize>().ok()?.checked_sub(1)?);
        self.parameters.iter().chain(&self.others).find(|term| term.name == name).or_else(by_position)
    }
}

/// An expression that can be read at a probe.
pub(crate) struct Fetched<'a> {
    pub text: &'a str,
    pub term: Term,
    pub needs_result: bool,
}

impl<'a> Scope<'a> {
    pub(crate) fn c_types(&self) -> Types<'a> {
        Types { index: self.types, model: self.kernel.arch().data_model() }
    }

    /// Evaluates each expression of `requests` once. Those that cannot be are added to `problems`.
    pub(crate) fn fetch<'r>(
        &self,
        requests: &[&'r Request],
        locals: &Locals,
        problems: &mut Vec<Problem>,
    ) -> Vec<Fetched<'r>> {
        let mut all: Vec<Fetched<'r>> = Vec::new();
        for (text, expression) in requests.iter().flat_map(|request| &request.expressions) {
            if all.iter().any(|fetched| fetched.text == text) {
                continue;
            }
            let mut report =
                |message, is_assumption| problems.push(Problem { expression: text.clone(), message, is_assumption });
            let name = expression.root().unwrap_or_default();
            let root = self.root(name, expression, locals, &mut |message| report(message, true));
            match root.and_then(|root| self.c_types().evaluate(expression, &root)) {
                Ok(term) => {
                    all.push(Fetched { text, term, needs_result: name == RESULT && locals.find(name).is_none() })
                }
                Err(message) => report(message, false),
            }
        }
        all
    }

    /// The pointer to the current task.
    pub(crate) fn current(&self) -> Result<Term, String> {
        let task = self.kernel.tasks().current_task();
        let task =
            task.map_err(|missing| format!("current cannot be read, because {}; {}", missing.reason, missing.fix))?;
        Ok(Term::word(CURRENT, self.c_types().pointer_to("task_struct"), task))
    }

    fn root(
        &self,
        name: &str,
        expression: &Expression,
        locals: &Locals,
        assume: &mut dyn FnMut(String),
    ) -> Result<Term, String> {
        match name {
            "" => Ok(Term::NOTHING),
            _ if let Some(term) = locals.find(name) => Ok(term.clone()),
            RESULT => locals.result.clone().ok_or_else(|| "there is no retval, because nothing is returned".into()),
            CURRENT => self.current(),
            _ => self.global(name, expression, assume).unwrap_or_else(|| Err(self.explain_unknown(name, locals))),
        }
    }

    fn explain_unknown(&self, name: &str, locals: &Locals) -> String {
        let own = || locals.parameters.iter().chain(&locals.others).map(|term| term.name.as_str());
        let mut suggestion = Pattern::new(name).suggest(own().chain([RESULT, CURRENT]));
        if suggestion.is_empty() && name.len() > "arg0".len() {
            suggestion = Pattern::new(name).suggest(self.kernel.variables().names());
        }
        let parameters = match Vec::from_iter(own()).join(", ") {
            names if names.is_empty() => "it has no parameters".into(),
            names if locals.parameters.iter().all(|term| term.ty == CType::Raw) => {
                format!("there is no BTF for its parameters, so they are called {names}")
            }
            names => format!("its parameters are {names}"),
        };
        format!("there is no parameter or global variable {name}{suggestion}; {parameters}")
    }

    /// Returns `None` if there is no such variable.
    fn global(
        &self,
        name: &str,
        expression: &Expression,
        assume: &mut dyn FnMut(String),
    ) -> Option<Result<Term, String>> {
        let in_module = self.module_variables.map(|variables| variables.find(name)).filter(|found| !found.is_empty());
        let is_in_module = in_module.is_some();
        let extent = match &in_module.unwrap_or_else(|| self.kernel.variables().find(name))[..] {
            [] => return None,
            [extent] => extent.clone(),
            several => return Some(Err(format!("{} static variables are named {name}", several.len()))),
        };
        // Before Linux 6.15, the kernel's per-CPU variables are linked from address 0, and KASLR does not move them.
        let is_fixed = is_in_module || extent.start < self.kernel.text().start;
        let mut address = if is_fixed { Operand::Constant(extent.start) } else { Operand::Linked(extent.start) };
        if (is_fixed && !is_in_module) || self.types.is_some_and(|types| types.is_per_cpu(name)) {
            let Some(base) = self.kernel.per_cpu_base() else {
                return Some(Err(format!(
                    "{name} is a per-CPU variable, and the kernel has no symbol for a CPU's base"
                )));
            };
            address = base.with(Operator::Add, address);
        }
        let ty = match self.types.and_then(|types| types.find(Namespace::Variable, name)) {
            Some(id) => CType::Btf(id),
            None => match self.guess_type(name, extent.end - extent.start, expression, assume) {
                Ok(ty) => ty,
                Err(message) => return Some(Err(message)),
            },
        };
        Some(Ok(Term::in_memory(name, ty, address)))
    }

    /// BTF has no types for most globals. This goes by the `room` up to the next symbol, and by how the variable is used.
    fn guess_type(
        &self,
        name: &str,
        room: u64,
        expression: &Expression,
        assume: &mut dyn FnMut(String),
    ) -> Result<CType, String> {
        let types = self.c_types();
        let size = [types.word_size(), 4, 2].into_iter().find(|&size| u64::from(size) <= room).unwrap_or(1);
        let integer = CType::Integer { size, is_signed: size == 4 };
        let member = match use_of_root(expression) {
            Some(Expression::Member { name: member, is_arrow: false, .. }) => member,
            Some(Expression::Cast(..) | Expression::Address(_)) => return Ok(integer),
            Some(_) => {
                return Err(format!(
                    "BTF has no type for {name}; cast it, as in '((struct file *){name})->f_flags' for a pointer or \
                     '((int *)&{name})[1]' for an array"
                ));
            }
            None => {
                assume(format!(
                    "BTF has no type for {name}, so it is read as {}; a cast can change that",
                    types.describe(&integer)
                ));
                return Ok(integer);
            }
        };
        let tags = self.types.into_iter().flat_map(|index| index.names(Namespace::Struct));
        let fits = |ty: &CType| {
            room.checked_sub(types.size(ty)).is_some_and(|padding| padding < MAX_PADDING)
                && types.members(ty).iter().any(|own| own.name == *member)
        };
        let mut candidates: Vec<CType> = tags.filter_map(|tag| types.structure(tag)).filter(fits).collect();
        candidates.dedup();
        match &candidates[..] {
            [ty] => {
                assume(format!(
                    "BTF has no type for {name}, so it is read as {}, which has its size",
                    types.describe(ty)
                ));
                Ok(ty.clone())
            }
            _ => {
                Err(format!("BTF has no type for {name}; cast its address, as in '((struct TYPE *)&{name})->{member}'"))
            }
        }
    }

    /// The result of a function that has this prototype, or of one that has none.
    pub(crate) fn result(&self, prototype: Option<&Prototype>) -> Option<Term> {
        let ty = prototype.map_or(CType::Raw, |prototype| CType::Btf(prototype.result_id));
        (self.c_types().form(&ty) != Form::Void).then(|| Term::word(RESULT, ty, Input::Result.into()))
    }
}

/// The operation that is applied to the name that `expression` starts from.
fn use_of_root(expression: &Expression) -> Option<&Expression> {
    match expression {
        Expression::Name(_) | Expression::Number(_) => None,
        Expression::Member { of: inner, .. }
        | Expression::Element(inner, _)
        | Expression::Dereference(inner)
        | Expression::Address(inner)
        | Expression::Cast(_, inner) => use_of_root(inner).or(Some(expression)),
    }
}
