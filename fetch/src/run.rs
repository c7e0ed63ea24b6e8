//! Runs a program on the host.

use crate::{Comparison, Input, Instruction, Program, REGISTERS, Source, UNREADABLE};

/// A guest that has stopped at a probe.
pub trait Machine {
    /// Returns an input, or `None` if the guest's stack or per-CPU base leads nowhere.
    fn input(&self, input: Input) -> Option<u64>;

    /// Returns the unsigned integer of `size` bytes at `address`, or `None` if that is not mapped RAM.
    fn load(&self, address: u64, size: u8) -> Option<u64>;
}

impl Program {
    /// Appends the words that the program emits to `output`.
    pub fn run(&self, machine: &impl Machine, output: &mut Vec<u64>) {
        let mut registers = [0; REGISTERS as usize];
        let mut next = 0;
        while let Some(&instruction) = self.instructions().get(next) {
            next += 1;
            let value_of = |source| match source {
                Source::Register(register) => registers[usize::from(register.0)],
                Source::Constant(number) => number,
                Source::Input(input) => machine.input(input).unwrap_or(UNREADABLE),
            };
            match instruction {
                Instruction::Set(to, source) => registers[usize::from(to.0)] = value_of(source),
                Instruction::Apply(operator, to, source) => {
                    registers[usize::from(to.0)] = operator.apply(value_of(to.into()), value_of(source));
                }
                Instruction::Load { to, base, offset, size } => {
                    let address = value_of(base).wrapping_add_signed(offset.into());
                    registers[usize::from(to.0)] = machine.load(address, size).unwrap_or(UNREADABLE);
                }
                Instruction::Emit(source) => output.push(value_of(source)),
                Instruction::Branch(comparison, left, right, to) => {
                    let (left, right) = (value_of(left.into()), value_of(right));
                    let holds = match comparison {
                        Comparison::Equal => left == right,
                        Comparison::NotEqual => left != right,
                        Comparison::Below => left < right,
                        Comparison::NotBelow => left >= right,
                    };
                    if holds {
                        next = self.place_of(to);
                    }
                }
                Instruction::Jump(to) => next = self.place_of(to),
                Instruction::Place(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, Operand, Operator, Register, is_unreadable};

    /// Argument `n` is `0x1000 * n`, and the word at each address below 0x3000 is that address plus 0x1000.
    struct Chain;

    impl Machine for Chain {
        fn input(&self, input: Input) -> Option<u64> {
            match input {
                Input::Argument(index) => Some(0x1000 * u64::from(index)),
                Input::PerCpu(offset) => Some(i64::from(offset).cast_unsigned()),
                _ => None,
            }
        }

        fn load(&self, address: u64, _: u8) -> Option<u64> {
            (address < 0x3000).then(|| address + 0x1000)
        }
    }

    fn value(operand: &Operand) -> u64 {
        let mut builder = Builder::new(0x20);
        let source = builder.source_of(Register(0), operand);
        builder.emit(source);
        let mut output = Vec::new();
        builder.finish().run(&Chain, &mut output);
        output[0]
    }

    fn argument(index: u8) -> Operand {
        Input::Argument(index).into()
    }

    #[test]
    fn failed_load_spoils_all_that_is_read_through_it() {
        let second = argument(1).plus(8).load(8).plus(16).load(8);
        assert_eq!(value(&second), 0x3018);
        assert_eq!(value(&second.clone().load(8)), UNREADABLE);
        assert!(is_unreadable(value(&second.clone().load(8).plus(64).load(8).plus(0x7_0000))));
        assert!(is_unreadable(value(&second.load(8).plus(64u64.wrapping_neg()))));
        assert!(!is_unreadable(0xffff_8880_0000_0000));
    }

    #[test]
    fn link_addresses_and_high_per_cpu_offsets_move_with_the_kernel() {
        assert_eq!(value(&Operand::Linked(0x100).load(8)), 0x1120);
        assert_eq!(value(&Operand::LinkedPerCpu(0x100)), 0x100);
        assert_eq!(value(&Operand::LinkedPerCpu(-0x100)).cast_signed(), -0xe0);
    }

    #[test]
    fn operands_are_extended_and_selected() {
        let negative = argument(1).with(Operator::Or, 0xf_8000);
        assert_eq!(value(&negative.clone().zero_extended(2)), 0x9000);
        assert_eq!(value(&negative.sign_extended(2)).cast_signed(), -0x7000);
        let choose = |limit: u64| argument(2).with(Operator::Below, limit).select(argument(3), argument(4));
        assert_eq!([0x2001, 0x2000].map(|limit| value(&choose(limit))), [0x3000, 0x4000]);
    }

    #[test]
    fn operand_that_needs_too_many_registers_is_unreadable() {
        let nested = |depth| (1..depth).fold(argument(1), |right, _| argument(1).with(Operator::Add, right));
        assert_eq!(value(&nested(REGISTERS)), 0x6000);
        assert_eq!(value(&nested(REGISTERS + 1)), UNREADABLE);
    }
}
