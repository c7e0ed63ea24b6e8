//! A vCPU at a probe, as fetch programs see it. The plugin uses this for buffered hits, and the recorder for traps.

use guestgraph_fetch::{Input, Machine, UNREADABLE};

use crate::protocol::{Recipe, Word};
use crate::{AddressSpace, Cpu, Ram, Registers};

/// A vCPU at a probe.
pub struct Probed<'a, R: ?Sized> {
    /// The kind of CPU.
    pub cpu: Cpu,
    /// Its registers.
    pub registers: &'a R,
    /// Its memory, unless that has moved on since the registers were read.
    pub memory: Option<(&'a Ram, AddressSpace)>,
    /// The address of the instruction.
    pub site: u64,
    /// The slot of the frame, or inside a function the stack pointer.
    pub slot: u64,
}

impl<R: Registers + ?Sized> Probed<'_, R> {
    /// Returns where a function returns to, at its entry or at its return.
    pub fn return_address(&self) -> Option<u64> {
        match self.cpu.link_register() {
            Some(link) => Some(self.cpu.without_signature(self.registers.get(link))),
            None => self.word_at(self.slot, 0),
        }
    }

    /// Returns an argument or a result. An error number in a 32-bit register is made the one that it is with 64 bits.
    #[inline]
    fn value(&self, number: u8) -> u64 {
        const ERRORS: std::ops::RangeInclusive<u64> = 0xffff_f001..=0xffff_ffff;
        let word = self.registers.get(number);
        if self.cpu.word_size() == 4 && ERRORS.contains(&word) { word | u64::MAX << 32 } else { word }
    }

    fn word_at(&self, base: u64, offset: i32) -> Option<u64> {
        self.load(base.wrapping_add_signed(offset.into()), self.cpu.word_size())
    }

    /// Appends the recipe's words to `output`, and then what its programs emit.
    pub fn fetch(&self, recipe: &Recipe, output: &mut Vec<u64>) {
        output.extend(recipe.words.iter().map(|word| match *word {
            Word::Input(input) => self.input(input).unwrap_or(UNREADABLE),
            Word::Site => self.site,
        }));
        recipe.programs.iter().for_each(|program| program.run(self, output));
    }
}

impl<R: Registers + ?Sized> Machine for Probed<'_, R> {
    fn input(&self, input: Input) -> Option<u64> {
        match input {
            Input::Argument(index) => Some(self.value(*self.cpu.arguments().get(usize::from(index))?)),
            Input::Result => Some(self.value(self.cpu.result())),
            Input::ReturnAddress => self.return_address(),
            Input::Register(number) => Some(self.registers.get(number)),
            Input::Slot => Some(self.slot),
            Input::Stack(offset) => self.word_at(self.slot, offset),
            Input::PerCpu(offset) => self.word_at(self.registers.get(self.cpu.per_cpu_base()?), offset),
        }
    }

    fn load(&self, address: u64, size: u8) -> Option<u64> {
        let (ram, space) = self.memory?;
        let mut bytes = [0; size_of::<u64>()];
        let bytes = &mut bytes[..size.into()];
        space.read(ram, address, bytes)?;
        Some(self.cpu.integer(bytes))
    }
}
