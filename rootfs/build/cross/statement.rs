//! Compiles declarations, functions and statements.

use std::collections::HashMap;

use lang_c::ast::{
    AsmStatement, BlockItem, Declaration, DeclarationSpecifier, DerivedDeclarator, Designator, Expression,
    ExternalDeclaration, ForInitializer, FunctionDefinition, Initializer, InitializerListItem, Statement,
    TranslationUnit,
};
use lang_c::span::Node;
use object::Endianness;

use super::expression::string_bytes;
use super::types::Type;
use super::{Label, Operation, Target, VARIABLES_ADDRESS};

/// Every frame has this size, which is within reach of one instruction's offset.
const FRAME_SIZE: u32 = 1024;

/// Where a variable is.
#[derive(Clone, Copy)]
pub enum Storage {
    Static(u32),
    Frame(u32),
}

impl Storage {
    fn plus(self, offset: u64) -> Self {
        match self {
            Self::Static(address) => Self::Static(address + offset as u32),
            Self::Frame(start) => Self::Frame(start + offset as u32),
        }
    }
}

#[derive(Clone)]
pub enum Meaning {
    Constant(i64),
    Variable(Storage, Type),
    Function(Label, Type),
}

pub struct Compiler {
    pub target: Target,
    /// The names that are in scope, innermost last.
    pub names: Vec<(String, Meaning)>,
    pub structures: HashMap<String, Type>,
    pub strings: Vec<u8>,
    pub variables_len: u64,
    pub operations: Vec<Operation>,
    /// The code that gives the static variables their values, which runs before `start`.
    initialisers: Vec<Operation>,
    /// How much of the frame is in use.
    pub frame_len: u32,
    label_count: usize,
    /// Where `break` and `continue` lead.
    loops: Vec<(Label, Label)>,
}

impl Compiler {
    pub fn new(target: Target) -> Self {
        Self {
            target,
            names: Vec::new(),
            structures: HashMap::new(),
            strings: Vec::new(),
            variables_len: 0,
            operations: Vec::new(),
            initialisers: Vec::new(),
            frame_len: 0,
            label_count: 0,
            loops: Vec::new(),
        }
    }

    /// Returns the code of the whole program, which passes the kernel's stack pointer to its function `start`.
    pub fn program(&mut self, unit: &TranslationUnit) -> Vec<Operation> {
        for item in &unit.0 {
            self.frame_len = 0;
            match &item.node {
                ExternalDeclaration::Declaration(declaration) => self.declaration(&declaration.node, true),
                ExternalDeclaration::FunctionDefinition(function) => self.function(&function.node),
                other => panic!("cannot compile {other:?}"),
            }
        }
        let Meaning::Function(start, _) = self.meaning("start") else { panic!("start is no function") };
        let call = [Operation::FrameAddress(FRAME_SIZE), Operation::Call(start)];
        [&[Operation::Enter(FRAME_SIZE)], &self.initialisers[..], &call, &self.operations].concat()
    }

    pub fn meaning(&self, name: &str) -> Meaning {
        let found = self.names.iter().rfind(|(known, _)| known == name);
        found.unwrap_or_else(|| panic!("{name} is not declared")).1.clone()
    }

    pub fn emit(&mut self, operation: Operation) {
        self.operations.push(operation);
    }

    pub fn label(&mut self) -> Label {
        self.label_count += 1;
        Label(self.label_count)
    }

    /// Takes room in the frame until the end of the statement or the block, and returns its offset.
    pub fn allocate(&mut self, size: u64) -> u32 {
        let offset = self.frame_len;
        self.frame_len += size.next_multiple_of(8) as u32;
        assert!(self.frame_len < FRAME_SIZE, "a function's variables fit in its frame");
        offset
    }

    fn specified(&mut self, specifiers: &[Node<DeclarationSpecifier>]) -> Type {
        self.base_type(specifiers.iter().filter_map(|specifier| match &specifier.node {
            DeclarationSpecifier::TypeSpecifier(specifier) => Some(&specifier.node),
            _ => None,
        }))
    }

    fn function(&mut self, function: &FunctionDefinition) {
        let base = self.specified(&function.specifiers);
        let (name, kind) = self.declared(base, &function.declarator.node);
        let label = self.label();
        self.names.push((name, Meaning::Function(label, kind)));
        let outer_names = self.names.len();
        self.operations.extend([Operation::Place(label), Operation::Enter(FRAME_SIZE)]);

        let Some(DerivedDeclarator::Function(prototype)) =
            function.declarator.node.derived.last().map(|last| &last.node)
        else {
            panic!("every function has a prototype");
        };
        for (index, Node { node: parameter, .. }) in (0..).zip(&prototype.node.parameters) {
            let Some(declarator) = &parameter.declarator else { continue };
            let base = self.specified(&parameter.specifiers);
            let (name, kind) = match self.declared(base, &declarator.node) {
                (name, Type::Array(element, _)) => (name, Type::Pointer(element)),
                other => other,
            };
            let offset = self.allocate(self.target.word_size);
            self.emit(Operation::Save(index, offset));
            let is_big = self.target.endianness == Endianness::Big;
            let padding = if is_big { self.target.word_size - self.size(&kind) } else { 0 };
            self.names.push((name, Meaning::Variable(Storage::Frame(offset).plus(padding), kind)));
        }
        self.statement(&function.statement.node);
        self.emit(Operation::Return(FRAME_SIZE));
        self.names.truncate(outer_names);
    }

    fn declaration(&mut self, declaration: &Declaration, is_global: bool) {
        let is_storage_class = |item: &Node<_>| matches!(item.node, DeclarationSpecifier::StorageClass(_));
        let is_static = is_global || declaration.specifiers.iter().any(is_storage_class);
        let base = self.specified(&declaration.specifiers);
        for Node { node, .. } in &declaration.declarators {
            let (name, mut kind) = self.declared(base.clone(), &node.declarator.node);
            let initialiser = node.initializer.as_ref().map(|initialiser| &initialiser.node);
            if let Some(Initializer::List(items)) = initialiser {
                kind = self.completed(kind, items);
            }
            let size = self.size(&kind);
            let storage = if is_static {
                let address = VARIABLES_ADDRESS + self.variables_len;
                self.variables_len += size.next_multiple_of(8);
                Storage::Static(address as u32)
            } else {
                Storage::Frame(self.allocate(size))
            };
            self.names.push((name, Meaning::Variable(storage, kind.clone())));

            let start = self.operations.len();
            initialiser.into_iter().for_each(|initialiser| self.initialise(storage, &kind, initialiser));
            if is_static {
                self.initialisers.extend(self.operations.drain(start..));
            }
        }
    }

    /// Returns the index of the element or the member that each of `items` is for.
    fn positions(&mut self, kind: &Type, items: &[Node<InitializerListItem>]) -> Vec<u64> {
        let mut positions: Vec<u64> = Vec::new();
        for item in items {
            positions.push(match item.node.designation.first().map(|designator| &designator.node) {
                Some(Designator::Index(index)) => self.constant(&index.node).cast_unsigned(),
                Some(Designator::Member(name)) => {
                    kind.members().iter().take_while(|member| member.name != name.node.name).count() as u64
                }
                _ => positions.last().map_or(0, |last| last + 1),
            });
        }
        positions
    }

    /// Gives an array of no stated length that of its initialiser.
    pub fn completed(&mut self, kind: Type, items: &[Node<InitializerListItem>]) -> Type {
        let Type::Array(element, 0) = &kind else { return kind };
        Type::Array(element.clone(), self.positions(&kind, items).into_iter().max().unwrap_or(0) + 1)
    }

    fn initialise(&mut self, storage: Storage, kind: &Type, initialiser: &Initializer) {
        match initialiser {
            Initializer::List(items) => self.initialise_from_list(storage, kind, items),
            Initializer::Expression(value) => match (&value.node, kind) {
                (Expression::StringLiteral(text), Type::Array(..)) => {
                    for (offset, byte) in (0..).zip(string_bytes(&text.node)) {
                        self.set(storage.plus(offset), 1, |compiler| compiler.emit(Operation::Constant(byte.into())));
                    }
                }
                (value, _) => self.set(storage, self.size(kind), |compiler| _ = compiler.value(value)),
            },
        }
    }

    pub fn initialise_from_list(&mut self, storage: Storage, kind: &Type, items: &[Node<InitializerListItem>]) {
        // Every variable has room up to a multiple of eight bytes, and a static one is zero already.
        for offset in (0..self.size(kind)).step_by(4).filter(|_| matches!(storage, Storage::Frame(_))) {
            self.set(storage.plus(offset), 4, |compiler| compiler.emit(Operation::Constant(0)));
        }
        for (position, item) in self.positions(kind, items).into_iter().zip(items) {
            let (offset, part) = match kind.element() {
                Some(element) => (position * self.size(element), element),
                None => (kind.members()[position as usize].offset, &kind.members()[position as usize].kind),
            };
            self.initialise(storage.plus(offset), part, &item.node.initializer.node);
        }
    }

    fn set(&mut self, storage: Storage, size: u64, compute: impl FnOnce(&mut Self)) {
        let frame_len = self.frame_len;
        self.address_of(storage);
        let address = self.save();
        compute(self);
        self.emit(Operation::Store(size, address));
        self.frame_len = frame_len;
    }

    fn statement(&mut self, statement: &Statement) {
        let (outer_names, frame_len) = (self.names.len(), self.frame_len);
        match statement {
            Statement::Compound(items) => {
                for item in items {
                    match &item.node {
                        BlockItem::Declaration(declaration) => self.declaration(&declaration.node, false),
                        BlockItem::Statement(inner) => self.statement(&inner.node),
                        other => panic!("cannot compile {other:?}"),
                    }
                }
            }
            Statement::Expression(expression) => self.evaluate(expression.as_deref()),
            Statement::Return(result) => {
                self.evaluate(result.as_deref());
                self.emit(Operation::Return(FRAME_SIZE));
            }
            Statement::If(Node { node, .. }) => {
                self.value(&node.condition.node);
                self.choose(
                    |compiler| compiler.statement(&node.then_statement.node),
                    |compiler| node.else_statement.iter().for_each(|other| compiler.statement(&other.node)),
                );
            }
            Statement::While(Node { node, .. }) => {
                self.repeat(Some(&node.expression), &node.statement.node, None, None)
            }
            Statement::DoWhile(Node { node, .. }) => {
                self.repeat(None, &node.statement.node, None, Some(&node.expression))
            }
            Statement::For(Node { node, .. }) => {
                match &node.initializer.node {
                    ForInitializer::Declaration(declaration) => self.declaration(&declaration.node, false),
                    ForInitializer::Expression(expression) => self.evaluate(Some(expression)),
                    _ => {}
                }
                self.repeat(node.condition.as_deref(), &node.statement.node, node.step.as_deref(), None);
            }
            Statement::Break | Statement::Continue => {
                let (end, next) = *self.loops.last().expect("the statement is in a loop");
                self.emit(Operation::Jump(if *statement == Statement::Break { end } else { next }));
            }
            // The one form is `__asm__(".long 0x...")`. At the start of a function, it finds the arguments in their registers.
            Statement::Asm(Node { node: AsmStatement::GnuBasic(text), .. }) => {
                let text = String::from_utf8(string_bytes(&text.node)).expect("the source is UTF-8");
                let word = text.strip_prefix(".long 0x").and_then(|digits| u32::from_str_radix(digits, 16).ok());
                self.emit(Operation::Instruction(word.unwrap_or_else(|| panic!("cannot assemble {text}"))));
            }
            other => panic!("cannot compile {other:?}"),
        }
        self.names.truncate(outer_names);
        self.frame_len = frame_len;
    }

    fn evaluate(&mut self, expression: Option<&Node<Expression>>) {
        expression.into_iter().for_each(|expression| _ = self.value(&expression.node));
    }

    /// Runs the code of `if_set` unless the accumulator is zero, and otherwise that of `if_clear`.
    pub fn choose<T>(&mut self, if_set: impl FnOnce(&mut Self) -> T, if_clear: impl FnOnce(&mut Self)) -> T {
        let (other, end) = (self.label(), self.label());
        self.emit(Operation::JumpIfZero(other));
        let result = if_set(self);
        self.operations.extend([Operation::Jump(end), Operation::Place(other)]);
        if_clear(self);
        self.emit(Operation::Place(end));
        result
    }

    fn repeat(
        &mut self,
        condition_before: Option<&Node<Expression>>,
        body: &Statement,
        step: Option<&Node<Expression>>,
        condition_after: Option<&Node<Expression>>,
    ) {
        let (start, next, end) = (self.label(), self.label(), self.label());
        let test = |compiler: &mut Self, condition: Option<&Node<Expression>>| {
            compiler.evaluate(condition);
            compiler.operations.extend(condition.map(|_| Operation::JumpIfZero(end)));
        };
        self.emit(Operation::Place(start));
        test(self, condition_before);
        self.loops.push((end, next));
        self.statement(body);
        self.loops.pop();
        self.emit(Operation::Place(next));
        self.evaluate(step);
        test(self, condition_after);
        self.operations.extend([Operation::Jump(start), Operation::Place(end)]);
    }
}
