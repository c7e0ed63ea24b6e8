//! Compiles expressions. Each leaves its value in the accumulator, extended to a word.

use lang_c::ast::{
    BinaryOperator as Binary, Constant, Expression, IntegerBase, MemberOperator, UnaryOperator as Unary,
};

use super::statement::{Compiler, Meaning, Storage};
use super::types::{CHAR, Type};
use super::{Arithmetic, Operation, STRINGS_OFFSET, TEXT_ADDRESS};

/// Returns the bytes of adjacent literals, which still have their quotes.
pub fn string_bytes(literals: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut source = literals.iter().flat_map(|literal| literal[1..literal.len() - 1].bytes());
    while let Some(byte) = source.next() {
        bytes.push(match (byte == b'\\').then(|| source.next()).flatten() {
            None => byte,
            Some(b'n') => b'\n',
            Some(quoted @ (b'\\' | b'"' | b'\'')) => quoted,
            Some(other) => panic!("cannot compile the escape of {}", char::from(other)),
        });
    }
    bytes
}

impl Compiler {
    /// Works out an expression whose value is known now.
    pub fn constant(&mut self, expression: &Expression) -> i64 {
        match expression {
            Expression::Constant(constant) => match &constant.node {
                Constant::Integer(integer) => {
                    let radix = match integer.base {
                        IntegerBase::Decimal => 10,
                        IntegerBase::Octal => 8,
                        IntegerBase::Hexadecimal => 16,
                        IntegerBase::Binary => 2,
                    };
                    i64::from_str_radix(&integer.number, radix).expect("the parser has checked the digits")
                }
                Constant::Character(literal) => string_bytes(std::slice::from_ref(literal))[0].into(),
                other => panic!("cannot compile {other:?}"),
            },
            Expression::Identifier(name) if let Meaning::Constant(value) = self.meaning(&name.node.name) => value,
            Expression::SizeOfTy(name) => {
                let kind = self.named_type(&name.node.0.node);
                self.size(&kind).cast_signed()
            }
            Expression::SizeOfVal(inner) => {
                let start = self.operations.len();
                let kind = self.value(&inner.node.0.node);
                self.operations.truncate(start);
                self.size(&kind).cast_signed()
            }
            Expression::UnaryOperator(unary) if unary.node.operator.node == Unary::Minus => {
                -self.constant(&unary.node.operand.node)
            }
            Expression::BinaryOperator(binary) => {
                let (left, right) = (self.constant(&binary.node.lhs.node), self.constant(&binary.node.rhs.node));
                match &binary.node.operator.node {
                    Binary::Plus => left + right,
                    Binary::Minus => left - right,
                    Binary::Divide => left / right,
                    Binary::ShiftLeft => left << right,
                    Binary::BitwiseAnd => left & right,
                    other => panic!("cannot compile {other:?} in a constant"),
                }
            }
            other => panic!("{other:?} is not constant"),
        }
    }

    /// Saves the accumulator in the frame, and returns its offset.
    pub fn save(&mut self) -> u32 {
        let offset = self.allocate(self.target.word_size);
        self.emit(Operation::Save(0, offset));
        offset
    }

    pub fn address_of(&mut self, storage: Storage) {
        self.emit(match storage {
            Storage::Static(address) => Operation::Constant(address),
            Storage::Frame(offset) => Operation::FrameAddress(offset),
        });
    }

    /// Applies `operation` to the accumulator and `right`.
    fn apply(&mut self, operation: Arithmetic, right: u64) {
        let left = self.save();
        self.operations.extend([Operation::Constant(right as u32), Operation::Apply(operation, left)]);
        self.frame_len = left;
    }

    fn negate(&mut self) {
        let value = self.save();
        self.operations
            .extend([Operation::Apply(Arithmetic::Add, value), Operation::Apply(Arithmetic::Subtract, value)]);
        self.frame_len = value;
    }

    /// Cuts the accumulator down to `kind`, and extends it again.
    fn convert(&mut self, kind: &Type) {
        if let Type::Integer { size, is_signed } = *kind
            && size < self.target.word_size
        {
            let unused_bits = 8 * (self.target.word_size - size);
            self.apply(Arithmetic::ShiftLeft, unused_bits);
            self.apply(Arithmetic::ShiftRight { is_signed }, unused_bits);
        }
    }

    /// Replaces the address of an object with its value. That of an array, a structure or a function is its address.
    fn load(&mut self, kind: &Type) {
        if matches!(kind, Type::Integer { .. } | Type::Pointer(_)) {
            self.emit(Operation::Load(self.size(kind)));
            self.convert(kind);
        }
    }

    /// Computes the address of the object that `expression` names, and returns that object's type.
    fn address(&mut self, expression: &Expression) -> Type {
        let pointee = |pointer: Type| pointer.element().expect("only a pointer is followed").clone();
        match expression {
            Expression::Identifier(name) => match self.meaning(&name.node.name) {
                Meaning::Variable(storage, kind) => {
                    self.address_of(storage);
                    kind
                }
                Meaning::Function(label, kind) => {
                    self.emit(Operation::CodeAddress(label));
                    kind
                }
                Meaning::Constant(_) => panic!("a constant has no address"),
            },
            Expression::StringLiteral(text) => {
                let start = self.strings.len();
                self.strings.extend(string_bytes(&text.node).into_iter().chain([0]));
                self.emit(Operation::Constant(TEXT_ADDRESS as u32 + (STRINGS_OFFSET + start) as u32));
                Type::Array(CHAR.into(), (self.strings.len() - start) as u64)
            }
            Expression::CompoundLiteral(literal) => {
                let kind = self.named_type(&literal.node.type_name.node);
                let kind = self.completed(kind, &literal.node.initializer_list);
                let storage = Storage::Frame(self.allocate(self.size(&kind)));
                self.initialise_from_list(storage, &kind, &literal.node.initializer_list);
                self.address_of(storage);
                kind
            }
            Expression::Member(access) => {
                let outer = self.value(&access.node.expression.node);
                let outer = if access.node.operator.node == MemberOperator::Indirect { pointee(outer) } else { outer };
                let member = outer.member(&access.node.identifier.node.name);
                self.apply(Arithmetic::Add, member.offset);
                member.kind
            }
            Expression::UnaryOperator(unary) if unary.node.operator.node == Unary::Indirection => {
                pointee(self.value(&unary.node.operand.node))
            }
            Expression::BinaryOperator(binary) if binary.node.operator.node == Binary::Index => {
                let array = self.value(&binary.node.lhs.node);
                pointee(self.combine(&Binary::Plus, array, |compiler| compiler.value(&binary.node.rhs.node)))
            }
            other => panic!("cannot compile {other:?}"),
        }
    }

    /// Computes the value of `expression`, and returns its type.
    pub fn value(&mut self, expression: &Expression) -> Type {
        let is_constant = match expression {
            Expression::Identifier(name) => matches!(self.meaning(&name.node.name), Meaning::Constant(_)),
            _ => matches!(expression, Expression::Constant(_) | Expression::SizeOfTy(_) | Expression::SizeOfVal(_)),
        };
        match expression {
            _ if is_constant => {
                let value = self.constant(expression);
                self.emit(Operation::Constant(value.unsigned_abs().try_into().expect("a constant has 32 bits")));
                if value < 0 {
                    self.negate();
                }
                self.long(matches!(expression, Expression::Constant(_) | Expression::Identifier(_)))
            }
            Expression::Cast(cast) => {
                let kind = self.named_type(&cast.node.type_name.node);
                self.value(&cast.node.expression.node);
                self.convert(&kind);
                kind
            }
            Expression::Comma(parts) => parts.iter().fold(CHAR, |_, part| self.value(&part.node)),
            Expression::Conditional(choice) => {
                self.value(&choice.node.condition.node);
                self.choose(
                    |compiler| compiler.value(&choice.node.then_expression.node),
                    |compiler| _ = compiler.value(&choice.node.else_expression.node),
                )
            }
            Expression::Call(call) => {
                let Expression::Identifier(name) = &call.node.callee.node else { panic!("a call names its function") };
                let Meaning::Function(label, Type::Function(result)) = self.meaning(&name.node.name) else {
                    panic!("{} is no function", name.node.name);
                };
                let mut saved = Vec::new();
                for argument in &call.node.arguments {
                    self.value(&argument.node);
                    saved.push(self.save());
                }
                self.operations.extend((0..).zip(saved).map(|(index, offset)| Operation::Restore(index, offset)));
                self.emit(Operation::Call(label));
                self.convert(&result);
                (*result).clone()
            }
            Expression::UnaryOperator(unary) if unary.node.operator.node != Unary::Indirection => {
                self.unary(&unary.node.operator.node, &unary.node.operand.node)
            }
            Expression::BinaryOperator(binary) if binary.node.operator.node != Binary::Index => {
                self.binary(&binary.node.operator.node, &binary.node.lhs.node, &binary.node.rhs.node)
            }
            _ => {
                let kind = self.address(expression);
                self.load(&kind);
                kind
            }
        }
    }

    fn unary(&mut self, operator: &Unary, operand: &Expression) -> Type {
        let one = |compiler: &mut Self| {
            compiler.emit(Operation::Constant(1));
            compiler.long(true)
        };
        match operator {
            Unary::Address => return Type::Pointer(self.address(operand).into()),
            Unary::PreIncrement => return self.assign(Some(Binary::Plus), operand, one),
            Unary::PreDecrement => return self.assign(Some(Binary::Minus), operand, one),
            Unary::PostIncrement => {
                let kind = self.unary(&Unary::PreIncrement, operand);
                return self.combine(&Binary::Minus, kind, one);
            }
            Unary::PostDecrement => {
                let kind = self.unary(&Unary::PreDecrement, operand);
                return self.combine(&Binary::Plus, kind, one);
            }
            _ => self.value(operand),
        };
        match operator {
            Unary::Negate => self.apply(Arithmetic::Equal, 0),
            Unary::Minus => self.negate(),
            Unary::Complement => {
                self.negate();
                self.apply(Arithmetic::Subtract, 1);
            }
            _ => {}
        }
        self.long(true)
    }

    fn binary(&mut self, operator: &Binary, left: &Expression, right: &Expression) -> Type {
        let right = |compiler: &mut Self| compiler.value(right);
        let update = match operator {
            Binary::Assign => None,
            Binary::AssignPlus => Some(Binary::Plus),
            Binary::AssignMinus => Some(Binary::Minus),
            Binary::AssignDivide => Some(Binary::Divide),
            Binary::AssignBitwiseAnd => Some(Binary::BitwiseAnd),
            Binary::AssignBitwiseOr => Some(Binary::BitwiseOr),
            Binary::LogicalAnd | Binary::LogicalOr => {
                self.value(left);
                if *operator == Binary::LogicalAnd {
                    self.choose(right, |_| {});
                } else {
                    self.choose(|_| {}, |compiler| _ = right(compiler));
                }
                self.apply(Arithmetic::Equal, 0);
                self.apply(Arithmetic::Xor, 1);
                return self.long(true);
            }
            _ => {
                let kind = self.value(left);
                return self.combine(operator, kind, right);
            }
        };
        self.assign(update, left, right)
    }

    fn assign(&mut self, update: Option<Binary>, place: &Expression, right: impl FnOnce(&mut Self) -> Type) -> Type {
        let kind = self.address(place);
        assert!(matches!(kind, Type::Integer { .. } | Type::Pointer(_)), "only a number or a pointer is assigned");
        let address = self.save();
        match update {
            Some(operator) => {
                self.load(&kind);
                self.combine(&operator, kind.clone(), right)
            }
            None => right(self),
        };
        self.convert(&kind);
        self.emit(Operation::Store(self.size(&kind), address));
        kind
    }

    /// Applies `operator` to the accumulator, whose type is `left_type`, and to what `right` computes. Only the left operand of
    /// an addition can be a pointer.
    fn combine(&mut self, operator: &Binary, left_type: Type, right: impl FnOnce(&mut Self) -> Type) -> Type {
        let left = self.save();
        let right_type = right(self);
        let word_size = self.target.word_size;
        let is_signed = [&left_type, &right_type]
            .iter()
            .all(|kind| matches!(**kind, Type::Integer { size, is_signed } if is_signed || size < word_size));
        let mut result = self.long(is_signed);
        let mut last_step = None;
        let operation = match operator {
            Binary::Plus | Binary::Minus => {
                match (left_type.element(), right_type.element()) {
                    (Some(element), None) => {
                        self.apply(Arithmetic::Multiply, self.size(element));
                        result = Type::Pointer(element.clone().into());
                    }
                    (Some(element), Some(_)) => {
                        last_step = Some((Arithmetic::Divide { is_signed: true }, self.size(element)));
                        result = self.long(true);
                    }
                    (None, right) => assert!(right.is_none(), "a pointer comes first in a sum"),
                }
                if *operator == Binary::Plus { Arithmetic::Add } else { Arithmetic::Subtract }
            }
            Binary::Multiply => Arithmetic::Multiply,
            Binary::Divide => Arithmetic::Divide { is_signed },
            Binary::Modulo => {
                let divisor = self.save();
                self.emit(Operation::Apply(Arithmetic::Divide { is_signed }, left));
                self.emit(Operation::Apply(Arithmetic::Multiply, divisor));
                Arithmetic::Subtract
            }
            Binary::BitwiseAnd => Arithmetic::And,
            Binary::BitwiseOr => Arithmetic::Or,
            Binary::ShiftLeft => Arithmetic::ShiftLeft,
            Binary::ShiftRight => Arithmetic::ShiftRight { is_signed },
            _ => {
                if matches!(operator, Binary::Greater | Binary::LessOrEqual) {
                    let right = self.save();
                    self.operations.extend([Operation::Restore(1, right), Operation::Restore(0, left)]);
                    self.emit(Operation::Save(1, left));
                }
                let is_negated = matches!(operator, Binary::NotEquals | Binary::LessOrEqual | Binary::GreaterOrEqual);
                last_step = is_negated.then_some((Arithmetic::Xor, 1));
                result = self.long(true);
                match operator {
                    Binary::Equals | Binary::NotEquals => Arithmetic::Equal,
                    Binary::Less | Binary::Greater | Binary::LessOrEqual | Binary::GreaterOrEqual => {
                        Arithmetic::Less { is_signed }
                    }
                    other => panic!("cannot compile {other:?}"),
                }
            }
        };
        self.emit(Operation::Apply(operation, left));
        last_step.into_iter().for_each(|(operation, right)| self.apply(operation, right));
        result
    }
}
