//! Assembles the functions of a synthetic kernel. Each has the same shape:
//!
//! ```text
//! call __fentry__     the mcount site, or five one-byte NOPs
//! push %r12           the hook site
//! call ITSELF         so that the function holds a return address
//! pop %r12
//! jmp ...             the exit
//! ```

use super::code::{CALL, JMP, RET, SITE_LEN};

pub const MCOUNT: &str = "__fentry__";
pub const RETURN_THUNK: &str = "__x86_return_thunk";
pub const IRQ_ENTRY: &str = "common_interrupt";
pub const FUNCTION_SIZE: u64 = 64;
/// The offset of the instruction after the function's call.
pub const RETURN_ADDRESS_OFFSET: u64 = 12;
/// The offset of the function's exit.
pub const EXIT_OFFSET: u64 = 14;
/// The offset of the code that [`add_tracepoint`] adds.
pub const TRACEPOINT_OFFSET: u64 = 24;

const NOP: u8 = 0x90;
const INT3: u8 = 0xcc;
const PUSH_R12: &[u8] = b"\x41\x54";
const POP_R12: &[u8] = b"\x41\x5c";
const JMP_RAX: &[u8] = b"\xff\xe0";
/// `mov %gs:ADDRESS, %r11`, without its 32-bit address.
const LOAD_PER_CPU: &[u8] = b"\x65\x4c\x8b\x1c\x25";
/// `mov %rsp, (%r11)`.
const SAVE_RSP: &[u8] = b"\x49\x89\x23";

/// `mov DISTANCE(%rip), %rax`, without its 32-bit distance.
const LOAD_VARIABLE: &[u8] = b"\x48\x8b\x05";
/// `test %rax, %rax`, and a `je` over the next two.
const SKIP_WITHOUT_CALLBACKS: &[u8] = b"\x48\x85\xc0\x74\x15";
/// This moves four arguments to the next register each, and puts the callback's data in the first.
const SHIFT_ARGUMENTS: &[u8] = b"\x49\x89\xc8\x48\x89\xd1\x48\x89\xf2\x48\x89\xfe\x48\x8b\x78\x08";
const CALL_NEXT: &[u8] = b"\xe8\0\0\0\0";

/// How a function ends.
#[derive(Clone, Copy)]
pub enum Exit {
    Return,
    Jump(u64),
    IndirectJump,
    /// The function switches to the interrupt stack that this per-CPU variable points to, and returns.
    SwitchStackAndReturn(u64),
    /// The function loads this per-CPU variable, and returns.
    LoadAndReturn(u64),
}

/// Assembles the function at `address`. It has an mcount site if the address of `mcount` is given.
pub fn assemble(address: u64, mcount: Option<u64>, exit: Exit) -> Vec<u8> {
    let mut code = Vec::new();
    let branch = |code: &mut Vec<u8>, opcode: u8, target: u64| {
        let next = address + code.len() as u64 + SITE_LEN;
        code.push(opcode);
        code.extend((target.wrapping_sub(next) as u32).to_le_bytes());
    };
    match mcount {
        Some(mcount) => branch(&mut code, CALL, mcount),
        None => code.extend([NOP; SITE_LEN as usize]),
    }
    code.extend(PUSH_R12);
    branch(&mut code, CALL, address);
    code.extend(POP_R12);
    match exit {
        Exit::Return => code.push(RET),
        Exit::Jump(target) => branch(&mut code, JMP, target),
        Exit::IndirectJump => code.extend(JMP_RAX),
        Exit::SwitchStackAndReturn(variable) => {
            code.extend([LOAD_PER_CPU, &(variable as u32).to_le_bytes(), SAVE_RSP, &[RET]].concat())
        }
        Exit::LoadAndReturn(variable) => code.extend([LOAD_PER_CPU, &(variable as u32).to_le_bytes(), &[RET]].concat()),
    }
    code.resize(FUNCTION_SIZE as usize, INT3);
    code
}

/// Makes the function at `address` pass its arguments to the callbacks that the variable at `callbacks` points to.
pub fn add_tracepoint(code: &mut [u8], address: u64, callbacks: u64) {
    let next = address + TRACEPOINT_OFFSET + (LOAD_VARIABLE.len() + size_of::<u32>()) as u64;
    let distance = (callbacks.wrapping_sub(next) as u32).to_le_bytes();
    let added = [LOAD_VARIABLE, &distance, SKIP_WITHOUT_CALLBACKS, SHIFT_ARGUMENTS, CALL_NEXT, &[RET]].concat();
    code[TRACEPOINT_OFFSET as usize..][..added.len()].copy_from_slice(&added);
}
