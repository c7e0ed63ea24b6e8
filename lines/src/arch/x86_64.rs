//! Decodes x86-64 instructions. Registers go by the numbers that instructions encode them with.

use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::{Condition, Effect, Flow, Instruction, sign_extended};

pub const REGISTERS: usize = 16;
/// `%rax`.
pub const RESULT: usize = 0;
/// A bit for each of `%rbx`, `%rsp`, `%rbp`, and `%r12` to `%r15`.
pub const KEPT_BY_CALLS: u32 = 0xf038;

/// Decodes the instruction that `bytes` start with. Returns `None` if there is none, or if it is padding.
pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
    if instruction.is_invalid() || instruction.mnemonic() == Mnemonic::Int3 {
        return None;
    }
    let mut written = 0;
    for used in InstructionInfoFactory::new().info(&instruction).used_registers() {
        if used.register().is_gpr() && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
            written |= 1 << used.register().full_register().number();
        }
    }
    let writes_flags = instruction.rflags_modified() != 0;
    let is_padding = instruction.mnemonic() == Mnemonic::Nop;
    Some(Instruction {
        next: instruction.next_ip(),
        flow: flow(&instruction),
        effect: effect(&instruction),
        written,
        writes_flags,
        is_padding,
    })
}

fn flow(instruction: &iced_x86::Instruction) -> Flow {
    use ConditionCode as Code;
    let target = instruction.near_branch_target();
    match instruction.flow_control() {
        FlowControl::UnconditionalBranch => Flow::Jump(Some(target)),
        FlowControl::IndirectBranch if instruction.memory_index() != Register::None => Flow::Switch,
        FlowControl::IndirectBranch => Flow::Jump(None),
        FlowControl::Call if instruction.is_call_near() => Flow::Call(Some(target)),
        FlowControl::IndirectCall => Flow::Call(None),
        FlowControl::Return => Flow::Return,
        FlowControl::ConditionalBranch => {
            let code = if instruction.is_jcc_short_or_near() { instruction.condition_code() } else { Code::None };
            let condition = match code {
                Code::e | Code::ne => Condition::Equal,
                Code::b | Code::ae => Condition::Below,
                Code::a | Code::be => Condition::Above,
                Code::l | Code::ge => Condition::Less,
                Code::g | Code::le => Condition::Greater,
                Code::s | Code::ns => Condition::Negative,
                _ => Condition::Unknown,
            };
            Flow::Branch(condition, matches!(code, Code::e | Code::b | Code::a | Code::l | Code::g | Code::s), target)
        }
        // A `WARN` goes on after its `ud2`.
        _ => Flow::Next,
    }
}

fn effect(instruction: &iced_x86::Instruction) -> Effect {
    let register = |index| {
        let register =
            Some(instruction.op_register(index)).filter(|_| instruction.op_kind(index) == OpKind::Register)?;
        let is_high_byte = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
        (register.is_gpr() && !is_high_byte).then(|| (register.full_register().number(), register.size() as u8))
    };
    let immediate = instruction.try_immediate(1).ok().filter(|_| instruction.op_count() == 2);
    match (instruction.mnemonic(), register(0), register(1), immediate) {
        (Mnemonic::Mov, Some((to, 4 | 8)), None, Some(value)) => Effect::Set { to, value },
        (Mnemonic::Xor, Some(first @ (to, 4 | 8)), Some(second), _) if first == second => Effect::Set { to, value: 0 },
        (Mnemonic::Mov | Mnemonic::Movzx, Some((to, 4 | 8)), Some((from, size)), _) => {
            Effect::Copy { to, from, size, extends_sign: false }
        }
        (Mnemonic::Movsxd, Some((to, 8)), Some((from, size)), _) => Effect::Copy { to, from, size, extends_sign: true },
        (Mnemonic::Cdqe, ..) => Effect::Copy { to: RESULT, from: RESULT, size: 4, extends_sign: true },
        (Mnemonic::Test, Some(first @ (register, size)), Some(second), _) if first == second => {
            Effect::Compare { register, size, with: 0 }
        }
        (Mnemonic::Cmp, Some((register, size)), None, Some(value)) => {
            Effect::Compare { register, size, with: sign_extended(value, size) }
        }
        (Mnemonic::Sbb, ..) => Effect::Choose,
        _ if instruction.condition_code() != ConditionCode::None && instruction.flow_control() == FlowControl::Next => {
            Effect::Choose
        }
        _ => Effect::None,
    }
}
