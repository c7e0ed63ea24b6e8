//! Foresees the exception that an instruction will raise.
//!
//! It knows page faults, wild addresses, privilege, division and the instructions that exist to trap. It does not know
//! floating-point, alignment, segment and protection-key faults, or opcodes that only this CPU lacks.

use iced_x86::{
    Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::cpu::Cpu;
use super::deliver::{Event, Gate};
use crate::VirtAddr;
use crate::arch::layout::PAGE;
use crate::vcpu::pieces;

const LONGEST_INSTRUCTION: usize = 15;
const CR0_WRITE_PROTECT: u64 = 1 << 16;
const CR4_SMEP: u64 = 1 << 20;
const CR4_SMAP: u64 = 1 << 21;
const ALIGNMENT_FLAG: u64 = 1 << 18;
const IO_PRIVILEGE_SHIFT: u32 = 12;
const TSS_IO_MAP_OFFSET: u64 = 102;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Fetch,
    /// The CPU's own write of a handler's frame, which is the kernel's whatever was running.
    Frame,
}

pub fn check(cpu: &Cpu<'_>, address: u64, len: usize, access: Access) -> Result<(), Event> {
    let (is_user, is_write) =
        (cpu.is_user() && access != Access::Frame, matches!(access, Access::Write | Access::Frame));
    pieces(VirtAddr(address), len).try_for_each(|(at, _)| {
        if !cpu.vcpu.tables.is_canonical(at) {
            return Err(Event::protection_fault(0));
        }
        let mapping = cpu.vcpu.tables.walk(&cpu.vcpu.vm().ram, at);
        let allowed = mapping.is_some_and(|page| {
            let is_fenced = match access {
                Access::Fetch => cpu.sregs.cr4 & CR4_SMEP != 0,
                _ => cpu.sregs.cr4 & CR4_SMAP != 0 && cpu.regs.rflags & ALIGNMENT_FLAG == 0,
            };
            (if is_user { page.user } else { !(page.user && is_fenced) })
                && (!is_write || page.writable || !(is_user || cpu.sregs.cr0 & CR0_WRITE_PROTECT != 0))
                && (access != Access::Fetch || page.executable)
        });
        let bits = [(mapping.is_some(), 0), (is_write, 1), (is_user, 2), (access == Access::Fetch, 4)];
        let error_code = bits.into_iter().map(|(set, bit)| u32::from(set) << bit).sum();
        if allowed { Ok(()) } else { Err(Event::page_fault(at.0, error_code)) }
    })
}

/// The instruction at `address`, as the guest believes it to be.
pub fn fetch(cpu: &Cpu<'_>, address: u64, bitness: u32) -> Result<Instruction, Event> {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    // The next page matters only if the instruction reaches into it.
    for len in [LONGEST_INSTRUCTION.min((PAGE - address % PAGE) as usize), LONGEST_INSTRUCTION] {
        check(cpu, address, len, Access::Fetch)?;
        cpu.vcpu.read(VirtAddr(address), &mut bytes[..len]);
        let mut decoder = Decoder::with_ip(bitness, &bytes[..len], address, DecoderOptions::NONE);
        let instruction = decoder.decode();
        match decoder.last_error() {
            DecoderError::None => return Ok(instruction),
            DecoderError::NoMoreBytes => {}
            _ => break,
        }
    }
    Err(Event::INVALID_OPCODE)
}

pub fn foresee(cpu: &Cpu<'_>, instruction: &Instruction, info: &mut InstructionInfoFactory) -> Result<(), Event> {
    let trap = |vector: u8| match Gate::read(cpu, vector) {
        Some(gate) if cpu.is_user() && !gate.is_for_user => Event::protection_fault(u32::from(vector) << 3 | 2),
        _ => Event { next_ip: Some(instruction.next_ip()), ..Event::plain(vector) },
    };
    match instruction.mnemonic() {
        Mnemonic::Ud0 | Mnemonic::Ud1 | Mnemonic::Ud2 => return Err(Event::INVALID_OPCODE),
        Mnemonic::Int1 => return Err(Event { next_ip: Some(instruction.next_ip()), ..Event::DEBUG }),
        Mnemonic::Int3 => return Err(trap(3)),
        Mnemonic::Int => return Err(trap(instruction.immediate8())),
        _ if cpu.is_user() && instruction.is_privileged() && !user_may(cpu, instruction) => {
            return Err(Event::protection_fault(0));
        }
        _ => {}
    }
    let is_repeated =
        instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
    if is_repeated && cpu.regs.rcx == 0 {
        return Ok(());
    }
    // Reads come first, and decide which fault a copy takes.
    for writes in [false, true] {
        for used in info.info(instruction).used_memory() {
            let access = match used.access() {
                OpAccess::Read | OpAccess::CondRead if !writes => Access::Read,
                OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite if writes => {
                    Access::Write
                }
                _ => continue,
            };
            let Some(address) = used.virtual_address(0, |register, _, _| cpu.value(register)) else { continue };
            if used.segment() == Register::SS && !cpu.vcpu.tables.is_canonical(VirtAddr(address)) {
                return Err(Event::STACK_FAULT);
            }
            check(cpu, address, extent(instruction, used.memory_size().size()), access)?;
        }
    }
    if matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
        && quotient_fits(cpu, instruction) == Some(false)
    {
        return Err(Event::DIVIDE_ERROR);
    }
    Ok(())
}

/// How many bytes of an operand are sure to be touched.
fn extent(instruction: &Instruction, stated: usize) -> usize {
    match instruction.mnemonic() {
        Mnemonic::Xsave | Mnemonic::Xsave64 | Mnemonic::Xrstor | Mnemonic::Xrstor64 => {
            std::arch::x86_64::__cpuid_count(0xd, 0).ebx as usize
        }
        _ if instruction.is_string_instruction() => instruction.memory_size().size(),
        _ if instruction.op_mask() != Register::None => 1,
        _ => stated.max(1),
    }
}

/// Whether user mode has been given this privileged instruction.
fn user_may(cpu: &Cpu<'_>, instruction: &Instruction) -> bool {
    use Mnemonic::{Cli, In, Insb, Insd, Insw, Out, Outsb, Outsd, Outsw, Sti};
    let has_all_ports = cpu.regs.rflags >> IO_PRIVILEGE_SHIFT & 3 == 3;
    let has_port = || {
        let is_immediate = instruction.op_kinds().any(|kind| kind == OpKind::Immediate8);
        let port = if is_immediate { instruction.immediate8().into() } else { cpu.regs.rdx & 0xffff };
        let tss = cpu.sregs.tr;
        let offset = u64::from(u16::from_le_bytes(cpu.read(tss.base.wrapping_add(TSS_IO_MAP_OFFSET))?)) + port / 8;
        let [bits] = cpu.read(tss.base.wrapping_add(offset))?;
        Some(offset < tss.limit.into() && bits >> (port % 8) & 1 == 0)
    };
    match instruction.mnemonic() {
        Cli | Sti => has_all_ports,
        In | Insb | Insw | Insd | Out | Outsb | Outsw | Outsd => has_all_ports || has_port() == Some(true),
        _ => false,
    }
}

fn quotient_fits(cpu: &Cpu<'_>, instruction: &Instruction) -> Option<bool> {
    let (bits, divisor) = if instruction.op0_kind() == OpKind::Register {
        (8 * instruction.op0_register().size(), cpu.value(instruction.op0_register())?)
    } else {
        let (size, mut bytes) = (instruction.memory_size().size(), [0; 8]);
        let address = instruction.virtual_address(0, 0, |register, _, _| cpu.value(register))?;
        cpu.vcpu.read(VirtAddr(address), &mut bytes[..size])?;
        (8 * size, u64::from_le_bytes(bytes))
    };
    let low = |value: u64| u128::from(value & u64::MAX >> (64 - bits));
    let high = low(if bits == 8 { cpu.regs.rax >> 8 } else { cpu.regs.rdx });
    if instruction.mnemonic() == Mnemonic::Div {
        return Some(high < divisor.into());
    }
    let signed = |value: u128, bits: usize| (value << (128 - bits)).cast_signed() >> (128 - bits);
    let quotient = signed(high << bits | low(cpu.regs.rax), 2 * bits).checked_div(signed(divisor.into(), bits));
    Some(quotient.is_some_and(|quotient| signed(quotient.cast_unsigned(), bits) == quotient))
}
