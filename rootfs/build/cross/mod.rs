//! Compiles init for the architectures that the host's gcc does not know, so that building guestgraph takes no cross compiler.
//!
//! gcc preprocesses the source, and `lang-c` parses it. What is left is a plain translation of the little C that init uses.
//! Anything else stops the build with a panic that shows the construct. The code is slow, which does not matter to a program
//! that spends its time in system calls.

mod arm64;
mod expression;
mod powerpc;
mod statement;
mod types;

use std::collections::HashMap;

use lang_c::driver::{Config, parse};
use object::elf::{ET_EXEC, PF_R, PF_W, PF_X, PT_LOAD};
use object::write::elf::{FileHeader, ProgramHeader, Writer};
use object::{Endianness, elf};

use self::statement::Compiler;

/// The file is loaded here, and the variables after it. Both are aligned for the largest pages.
const TEXT_ADDRESS: u64 = 0x0800_0000;
const VARIABLES_ADDRESS: u64 = 0x0810_0000;
const ALIGNMENT: u64 = 0x1_0000;
/// The strings start at this offset in the file, after the headers. The code follows them.
const STRINGS_OFFSET: usize = 0x100;
const INSTRUCTION_LEN: u64 = 4;

/// A CPU, with the ABI that init uses on it.
#[derive(Clone, Copy)]
pub struct Target {
    /// The name that `guestgraph_guest::Arch::name` gives.
    pub name: &'static str,
    /// The directory in `init/arch`.
    directory: &'static str,
    word_size: u64,
    endianness: Endianness,
    machine: elf::Machine,
    flags: u32,
    encode: fn(Operation, &Place<'_>) -> Vec<u32>,
}

const PPC64LE: Target = Target {
    name: "ppc64le",
    directory: "powerpc",
    word_size: 8,
    endianness: Endianness::Little,
    machine: elf::EM_PPC64,
    // This asks for the ELFv2 ABI, in which a function's address is that of its code. A kernel of either ABI runs it.
    flags: 2,
    encode: powerpc::encode,
};

pub const TARGETS: [Target; 4] = [
    PPC64LE,
    Target { name: "ppc64", endianness: Endianness::Big, ..PPC64LE },
    Target { name: "ppc", word_size: 4, endianness: Endianness::Big, machine: elf::EM_PPC, flags: 0, ..PPC64LE },
    Target { name: "arm64", directory: "arm64", machine: elf::EM_AARCH64, flags: 0, encode: arm64::encode, ..PPC64LE },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(usize);

/// An operation on two words. A comparison gives 1 or 0.
#[derive(Clone, Copy, Debug)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide { is_signed: bool },
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight { is_signed: bool },
    Equal,
    Less { is_signed: bool },
}

/// A step of a machine with an accumulator, which is the register of the first argument and of the result. An offset
/// counts from the stack pointer.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Each of these three sets the accumulator.
    Constant(u32),
    CodeAddress(Label),
    FrameAddress(u32),
    /// Replaces the address in the accumulator with the unsigned integer of this size that is there.
    Load(u64),
    /// Stores this many bytes of the accumulator at the address that has been saved at this offset.
    Store(u64, u32),
    /// Takes the word at this offset as the left operand, and the accumulator as the right one.
    Apply(Arithmetic, u32),
    /// Saves the argument register with this index at an offset.
    Save(u32, u32),
    Restore(u32, u32),
    Place(Label),
    Jump(Label),
    JumpIfZero(Label),
    Call(Label),
    /// Makes a frame of this size, whose top word takes the return address.
    Enter(u32),
    Return(u32),
    Instruction(u32),
}

/// Where an operation's code goes.
pub struct Place<'a> {
    address: u64,
    word_size: u64,
    labels: &'a HashMap<Label, u64>,
}

impl Place<'_> {
    fn address_of(&self, label: Label) -> u32 {
        self.labels.get(&label).map_or(0, |&address| address as u32)
    }

    /// The distance in bytes to `label` from the operation's instruction with this index.
    fn distance(&self, index: u64, label: Label) -> u32 {
        self.address_of(label).wrapping_sub((self.address + index * INSTRUCTION_LEN) as u32)
    }
}

/// Returns the static ELF program for `init/init.c`. An error holds the messages of gcc or of the parser.
pub fn compile_init(target: Target) -> Result<Vec<u8>, String> {
    let mut config = Config::with_gcc();
    config.cpp_options.extend(["-undef".into(), "-nostdinc".into(), format!("-Iinit/arch/{}", target.directory)]);
    config.cpp_options.push(format!("-DWORD_SIZE={}", target.word_size));
    let parsed = parse(&config, "init/init.c").map_err(|error| error.to_string())?;
    let mut compiler = Compiler::new(target);
    let operations = compiler.program(&parsed.unit);

    let mut contents = compiler.strings;
    contents.resize(contents.len().next_multiple_of(INSTRUCTION_LEN as usize), 0);
    let entry = TEXT_ADDRESS + (STRINGS_OFFSET + contents.len()) as u64;
    // No operation's length depends on an address, so the first pass finds every label.
    let mut labels = HashMap::new();
    assemble(target, &operations, entry, &mut labels);
    for instruction in assemble(target, &operations, entry, &mut labels) {
        let is_big = target.endianness == Endianness::Big;
        contents.extend(if is_big { instruction.to_be_bytes() } else { instruction.to_le_bytes() });
    }
    write_elf(target, &contents, entry, compiler.variables_len).map_err(|error| error.to_string())
}

fn assemble(target: Target, operations: &[Operation], start: u64, labels: &mut HashMap<Label, u64>) -> Vec<u32> {
    let mut code = Vec::new();
    for &operation in operations {
        let address = start + code.len() as u64 * INSTRUCTION_LEN;
        if let Operation::Place(label) = operation {
            labels.insert(label, address);
        }
        code.extend((target.encode)(operation, &Place { address, word_size: target.word_size, labels }));
    }
    code
}

fn write_elf(target: Target, contents: &[u8], entry: u64, variables_len: u64) -> object::write::Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut writer = Writer::new(target.endianness, target.word_size == 8, &mut file);
    writer.reserve_file_header();
    writer.reserve_program_headers(2);
    writer.reserve_until(STRINGS_OFFSET as u64 + contents.len() as u64);
    writer.write_file_header(&FileHeader {
        e_type: ET_EXEC,
        e_machine: target.machine,
        e_entry: entry,
        e_flags: elf::FileFlags(target.flags),
        ..FileHeader::default()
    })?;

    let file_len = (STRINGS_OFFSET + contents.len()) as u64;
    assert!(TEXT_ADDRESS + file_len <= VARIABLES_ADDRESS, "the code fits below the variables");
    writer.write_align_program_headers();
    for (address, p_filesz, p_memsz, p_flags) in
        [(TEXT_ADDRESS, file_len, file_len, PF_R | PF_X), (VARIABLES_ADDRESS, 0, variables_len, PF_R | PF_W)]
    {
        writer.write_program_header(&ProgramHeader {
            p_type: PT_LOAD,
            p_flags,
            p_offset: 0,
            p_vaddr: address,
            p_paddr: address,
            p_filesz,
            p_memsz,
            p_align: ALIGNMENT,
        });
    }
    writer.pad_until(STRINGS_OFFSET as u64);
    writer.write(contents);
    Ok(file)
}
