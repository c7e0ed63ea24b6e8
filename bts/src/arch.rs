//! What an x86-64 instruction does to the flow of control.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind};

use crate::{Branch, Code, Transfer};

const LONGEST_INSTRUCTION: usize = 15;

#[derive(Clone, Copy)]
pub struct Instruction {
    pub length: u8,
    /// `None` if it goes on to the next.
    pub transfer: Option<Transfer>,
    /// Where it goes, if the instruction itself says.
    pub target: Option<u64>,
}

/// The decoder allocates its tables on first use, which must not be while recording.
pub fn prepare_decoder() {
    _ = Decoder::new(64, &[0x90], DecoderOptions::NONE).decode();
}

pub fn decode(code: &(impl Code + ?Sized), address: u64) -> Option<Instruction> {
    use Mnemonic::{Iret, Iretd, Iretq, Syscall, Sysenter, Sysexit, Sysexitq, Sysret, Sysretq};
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let readable = code.read(address, &mut bytes);
    let found = Decoder::with_ip(64, &bytes[..readable], address, DecoderOptions::NONE).decode();
    let transfer = match (found.mnemonic(), found.flow_control()) {
        (Mnemonic::INVALID, _) => return None,
        (Syscall | Sysenter, _) | (_, FlowControl::Interrupt) => Some(Transfer::Interrupt),
        (Iret | Iretd | Iretq | Sysret | Sysretq | Sysexit | Sysexitq, _) => Some(Transfer::InterruptReturn),
        (Mnemonic::Ret, _) => Some(Transfer::Return),
        _ if found.is_call_near() || found.is_call_near_indirect() => Some(Transfer::Call),
        (Mnemonic::Jmp | Mnemonic::Call | Mnemonic::Retf, _) => Some(Transfer::Jump),
        (_, FlowControl::ConditionalBranch) => Some(Transfer::Conditional),
        _ => None,
    };
    let is_direct = transfer.is_some() && found.op0_kind() == OpKind::NearBranch64;
    Some(Instruction { length: found.len() as u8, transfer, target: is_direct.then(|| found.near_branch_target()) })
}

/// Fills in a guest branch's kind, from the instruction that it came from.
pub fn classify(code: &(impl Code + ?Sized), branch: Branch) -> Branch {
    match decode(code, branch.from) {
        Some(Instruction { length, transfer: Some(transfer), target }) if target.is_none_or(|it| it == branch.to) => {
            Branch { transfer, length, ..branch }
        }
        Some(_) => Branch { transfer: Transfer::Interrupt, ..branch },
        None => branch,
    }
}

/// The host's time-stamp counter.
pub fn tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}
