//! Where the System V calling convention puts a function's arguments.

use crate::arch::{ArgumentPlace, ArgumentShape};

const WORD_SIZE: u32 = 8;
/// A larger argument is passed on the stack, and a larger result through a pointer that is a hidden first argument.
const MAX_SIZE_IN_REGISTERS: u32 = 2 * WORD_SIZE;

pub fn locate(arguments: &[ArgumentShape], result_size: u32, register_count: usize) -> Vec<Option<ArgumentPlace>> {
    let mut next_register = usize::from(result_size > MAX_SIZE_IN_REGISTERS);
    let mut next_stack_word: usize = 0;
    let mut places = Vec::new();
    for shape in arguments {
        let words = shape.size.div_ceil(WORD_SIZE) as usize;
        let may_use_registers = shape.size <= MAX_SIZE_IN_REGISTERS && !shape.is_unaligned;
        if shape.is_floating && may_use_registers {
            if shape.size > WORD_SIZE {
                // It may take an integer register as well, so nothing is known about the arguments after it.
                break;
            }
            places.push(None);
        } else if may_use_registers && next_register + words <= register_count {
            places.push(Some(ArgumentPlace::Register(next_register)));
            next_register += words;
        } else {
            // An argument is never split. Later, smaller ones still get the registers that are left.
            next_stack_word = next_stack_word.next_multiple_of(shape.alignment.div_ceil(WORD_SIZE).max(1) as usize);
            places.push(Some(ArgumentPlace::Stack(next_stack_word)));
            next_stack_word += words;
        }
    }
    places.resize(arguments.len(), None);
    places
}

#[cfg(test)]
mod tests {
    use super::ArgumentPlace::{Register, Stack};
    use super::*;

    fn places(sizes: &[u32], result_size: u32) -> Vec<ArgumentPlace> {
        let shapes = Vec::from_iter(sizes.iter().map(|&size| ArgumentShape { size, ..ArgumentShape::default() }));
        locate(&shapes, result_size, 6).into_iter().map(Option::unwrap).collect()
    }

    #[test]
    fn structure_takes_two_registers_or_else_the_stack() {
        assert_eq!(places(&[8, 16, 4], 0), [Register(0), Register(1), Register(3)]);
        assert_eq!(places(&[8, 24, 4, 17], 0), [Register(0), Stack(0), Register(1), Stack(3)]);
        assert_eq!(places(&[16, 16, 8, 16, 4, 4], 0)[3..], [Stack(0), Register(5), Stack(2)]);
    }

    #[test]
    fn large_result_takes_the_first_register() {
        assert_eq!(places(&[8], 16), [Register(0)]);
        assert_eq!(places(&[8], 24), [Register(1)]);
    }
}
