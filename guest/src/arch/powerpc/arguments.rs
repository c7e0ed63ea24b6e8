//! Where PowerPC's calling conventions put a function's arguments.

use super::Abi;
use crate::arch::{ArgumentPlace, ArgumentShape};

const REGISTER_COUNT: usize = 8;

/// Says whether a result comes back in memory, whose address is then a hidden first argument.
pub fn is_returned_in_memory(abi: Abi, result: ArgumentShape) -> bool {
    result.is_aggregate && (abi != Abi::ElfV2 || result.size > 16)
}

pub fn locate(abi: Abi, arguments: &[ArgumentShape], result: ArgumentShape) -> Vec<Option<ArgumentPlace>> {
    let mut next = usize::from(is_returned_in_memory(abi, result));
    let mut places = Vec::new();
    for shape in arguments.iter().take_while(|shape| !shape.is_floating) {
        let (words, is_pair, is_readable) = match abi {
            // The caller passes the address of a copy.
            Abi::SystemV if shape.is_aggregate => (1, false, false),
            Abi::SystemV => (shape.size.div_ceil(4), shape.size > 4, true),
            _ => (shape.size.div_ceil(8), shape.is_aggregate && shape.alignment > 8, true),
        };
        next = next.next_multiple_of(if is_pair { 2 } else { 1 });
        places.push(is_readable.then_some(ArgumentPlace::of_word(next, REGISTER_COUNT)));
        next += words as usize;
    }
    places.resize(arguments.len(), None);
    places
}

#[cfg(test)]
mod tests {
    use super::ArgumentPlace::{Register, Stack};
    use super::*;

    fn integer(size: u32) -> ArgumentShape {
        ArgumentShape { size, alignment: size, ..ArgumentShape::default() }
    }

    #[test]
    fn long_long_takes_an_aligned_pair_of_32_bit_words() {
        let places = locate(Abi::SystemV, &[4, 8, 4, 4, 4, 8, 4].map(integer), integer(4));
        assert_eq!(
            places,
            [Register(0), Register(2), Register(4), Register(5), Register(6), Stack(0), Stack(2)].map(Some)
        );
    }

    #[test]
    fn each_abi_has_its_own_way_with_a_small_structure() {
        let structure = ArgumentShape { is_aggregate: true, ..integer(8) };
        let places = |abi| locate(abi, &[structure, integer(4)], structure);
        assert_eq!(places(Abi::ElfV2), [Some(Register(0)), Some(Register(1))]);
        assert_eq!(places(Abi::ElfV1), [Some(Register(1)), Some(Register(2))]);
        assert_eq!(places(Abi::SystemV), [None, Some(Register(2))]);
    }
}
