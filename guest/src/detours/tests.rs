use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::*;
use crate::symbols::SymbolTable;
use crate::{Architecture, Functions};

const START: u64 = 0xffff_ffff_8100_0000;
const ELSEWHERE: u64 = START + 0x1000;

/// An instruction of a made-up function. A jump names the piece that it leads to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Piece {
    /// One that only computes, of this length.
    Plain(usize),
    /// The same, which the kernel patches.
    Patched(usize),
    /// The same, which a table of the kernel's leads to.
    Fixup(usize),
    Call,
    Branch(usize),
    Jump(usize),
    Return,
}

use Piece::*;

impl Piece {
    fn len(self) -> u64 {
        match self {
            Plain(len) | Patched(len) | Fixup(len) => len as u64,
            Call => 5,
            Branch(_) | Jump(_) => 2,
            Return => 1,
        }
    }
}

struct Function {
    pieces: Vec<Piece>,
    /// The address of each piece, and that of the end.
    addresses: Vec<u64>,
}

impl Function {
    fn new(pieces: &[Piece]) -> Self {
        let mut addresses = vec![START];
        pieces.iter().for_each(|piece| addresses.push(addresses[addresses.len() - 1] + piece.len()));
        Self { pieces: pieces.into(), addresses }
    }

    fn bytes_of(&self, index: usize) -> Vec<u8> {
        let distance = |target: u64| target.wrapping_sub(self.addresses[index + 1]).to_le_bytes();
        match self.pieces[index] {
            Plain(len) | Patched(len) | Fixup(len) => match len {
                1 => vec![0x53],
                2 => vec![0x31, 0xc0],
                3 => vec![0x48, 0x89, 0xe5],
                4 => vec![0x48, 0x83, 0xec, 8],
                _ => vec![0xb8, 1, 0, 0, 0],
            },
            Call => [&[0xe8], &distance(ELSEWHERE)[..4]].concat(),
            Branch(target) => vec![0x74, distance(self.addresses[target])[0]],
            Jump(target) => vec![0xeb, distance(self.addresses[target])[0]],
            Return => vec![0xc3],
        }
    }

    /// Plans a probe at the entry, with `padding` bytes of `int3` after the function.
    fn plan(&self, padding: usize) -> Planned {
        let arch = Architecture::X86_64.get();
        let mut bytes = Vec::from_iter((0..self.pieces.len()).flat_map(|index| self.bytes_of(index)));
        bytes.extend(vec![0xcc; padding]);
        let symbols = SymbolTable(vec![crate::symbols::Symbol { address: START, name: "function".into() }]);
        let functions = Functions::new(&symbols, std::slice::from_ref(&(START..START + bytes.len() as u64)));
        let mut landmarks = Landmarks::new(arch, &functions, &|_| false);
        for (index, piece) in self.pieces.iter().enumerate() {
            match piece {
                Patched(_) => landmarks.fix(self.addresses[index]..self.addresses[index + 1]),
                Fixup(_) => landmarks.add_data(&self.addresses[index].to_le_bytes(), &(START..ELSEWHERE)),
                _ => {}
            }
        }
        landmarks.sort();
        plan(arch, Code { bytes: &bytes, address: START }, &landmarks, &Wanted { entry: true, ..Wanted::default() })
    }

    fn moved(&self, detour: &Detour) -> Vec<usize> {
        detour.moved.iter().map(|moved| self.addresses.binary_search(&moved.address).unwrap()).collect()
    }

    /// Follows every path as a CPU would with the detour installed. It must never run bytes that a springboard has overwritten,
    /// nor a moved instruction in its old place, unless that is a return. Gives the returns that it does run in their old places.
    fn check_paths(&self, detour: &Detour, padding: usize) -> BTreeSet<usize> {
        let moved = BTreeSet::from_iter(self.moved(detour));
        let mut overwritten = BTreeMap::new();
        for springboard in &detour.springboards {
            let jumps = match springboard.island {
                Some(island) => {
                    assert!(i8::try_from(island.wrapping_sub(springboard.address + 2).cast_signed()).is_ok());
                    vec![(springboard.address, 2), (island, 5)]
                }
                None => vec![(springboard.address, 5)],
            };
            for byte in jumps.into_iter().flat_map(|(start, len)| start..start + len) {
                assert!((START..self.addresses[self.pieces.len()] + padding as u64).contains(&byte));
                assert!(overwritten.insert(byte, springboard).is_none(), "two jumps overlap");
            }
        }

        let is_root = |&index: &usize| index == 0 || matches!(self.pieces[index], Fixup(_));
        let mut waiting = Vec::from_iter((0..self.pieces.len()).filter(is_root).map(|index| (index, false)));
        let mut seen = BTreeSet::new();
        let mut unseen_returns = BTreeSet::new();
        let mut may_be_entered = true;
        waiting.reverse();
        while let Some((index, is_from_copy)) = waiting.pop() {
            let (address, is_moved) = (self.addresses[index], moved.contains(&index));
            if self.pieces[index] == Return && !(is_moved && is_from_copy) && !overwritten.contains_key(&address) {
                unseen_returns.insert(index);
            } else if is_moved && !is_from_copy {
                assert_eq!(overwritten.get(&address).map(|springboard| springboard.address), Some(address));
                assert!(index > 0 || !detour.has_entry || may_be_entered, "a loop passes the entry's site");
            } else if !is_moved {
                assert!(overwritten.range(address..self.addresses[index + 1]).next().is_none());
            }
            may_be_entered = false;
            if seen.insert(index) {
                match self.pieces[index] {
                    Patched(_) if is_moved => panic!("an instruction that the kernel patches is moved"),
                    Plain(_) | Patched(_) | Fixup(_) => waiting.push((index + 1, is_moved)),
                    Call => waiting.push((index + 1, false)),
                    Branch(target) => waiting.extend([(index + 1, is_moved), (target, is_moved)]),
                    Jump(target) => waiting.push((target, is_moved)),
                    Return => {}
                }
            }
        }
        unseen_returns
    }
}

fn moved_by(pieces: &[Piece], padding: usize) -> Vec<usize> {
    let function = Function::new(pieces);
    let planned = function.plan(padding);
    assert_eq!((planned.obstacle, planned.has_all_returns), (None, true));
    let detour = planned.detour.unwrap();
    assert_eq!(function.check_paths(&detour, padding), [].into());
    function.moved(&detour)
}

#[test]
fn only_what_makes_room_for_a_jump_is_moved() {
    let pieces = [Plain(1), Plain(3), Plain(1), Plain(4), Call, Plain(4), Plain(1), Return];
    assert_eq!(moved_by(&pieces, 12), [0, 1, 2, 7]);
    assert_eq!(moved_by(&pieces, 0), [0, 1, 2, 5, 6, 7]);
}

#[test]
fn jump_to_a_hemmed_in_return_moves_with_it() {
    let pieces = [Plain(5), Plain(5), Plain(3), Branch(6), Plain(5), Plain(5), Return];
    let moved = moved_by(&pieces, 0);
    assert!(moved.contains(&3) && moved.contains(&6), "{moved:?}");
}

#[test]
fn jump_round_a_last_call_reaches_a_copy_of_the_return() {
    let function = Function::new(&[Plain(5), Patched(5), Plain(2), Branch(5), Call, Return]);
    let Planned { detour, returns, has_all_returns, .. } = function.plan(0);
    assert_eq!((returns, has_all_returns), (vec![function.addresses[5]], false));
    assert_eq!(function.moved(detour.as_ref().unwrap()), [0, 2, 3, 4, 5]);
    assert_eq!(function.check_paths(&detour.unwrap(), 0), [5].into());
}

#[test]
fn loop_back_to_the_entry_stays_inside_the_copy() {
    assert!(moved_by(&[Plain(3), Plain(3), Plain(4), Branch(0), Return], 8).contains(&3));
}

#[test]
fn function_that_cannot_be_probed_gets_the_reason() {
    let plan = |pieces: &[Piece]| Function::new(pieces).plan(0);
    assert_eq!(plan(&[Patched(5), Plain(5), Return]).obstacle, Some(Unprobeable::FixedEntry));
    assert_eq!(plan(&[Plain(1), Patched(5), Plain(5), Return]).obstacle, Some(Unprobeable::NoRoomAtEntry));
    assert_eq!(plan(&[Plain(1), Fixup(5), Plain(5), Return]).obstacle, Some(Unprobeable::NoRoomAtEntry));
    assert!(!plan(&[Plain(5), Patched(5), Return]).has_all_returns);
}

/// Functions that are short enough for a short jump to cross, and that end in a return.
fn any_pieces() -> impl Strategy<Value = Vec<Piece>> {
    (1..24usize).prop_flat_map(|count| {
        let piece = prop_oneof![
            10 => (1..=5usize).prop_map(Plain),
            1 => (1..=5usize).prop_map(Patched),
            1 => (1..=5usize).prop_map(Fixup),
            2 => Just(Call),
            3 => (0..=count).prop_map(Branch),
            1 => (0..=count).prop_map(Jump),
            2 => Just(Return),
        ];
        prop::collection::vec(piece, count).prop_map(|pieces| [pieces, vec![Return]].concat())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_path_runs_into_overwritten_bytes(pieces in any_pieces(), padding in 0..12usize) {
        let function = Function::new(&pieces);
        let planned = function.plan(padding);
        let moved = planned.detour.as_ref().map_or(Vec::new(), |detour| function.moved(detour));
        let unseen_returns = planned.detour.iter().flat_map(|detour| function.check_paths(detour, padding)).count();
        prop_assert!(planned.obstacle.is_some() || moved.first() == Some(&0));
        let mut returns = (0..pieces.len()).filter(|&index| pieces[index] == Return);
        prop_assert!(!planned.has_all_returns || (unseen_returns == 0 && returns.all(|index| moved.contains(&index))));
    }
}
