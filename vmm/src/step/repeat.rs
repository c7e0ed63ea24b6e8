//! A repeated string instruction traps after every element, so that clearing one page would take 4,096 steps.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::cpu::Cpu;
use crate::arch::layout::PAGE;
use crate::{Error, VirtAddr};

const DIRECTION_FLAG: u64 = 1 << 10;

/// After the CPU has stored or copied an element, does those that follow within the same pages, except for the last.
/// The CPU has thus taken every fault, and set every dirty bit.
pub fn hurry(mut cpu: Cpu<'_>, instruction: &Instruction) -> Result<(), Error> {
    use Mnemonic::{Movsb, Movsd, Movsq, Movsw, Stosb, Stosd, Stosq, Stosw};
    let is_plain = instruction.has_rep_prefix()
        && instruction.op0_kind() == OpKind::MemoryESRDI
        && !instruction.has_segment_prefix()
        && cpu.regs.rflags & DIRECTION_FLAG == 0;
    let copies = match instruction.mnemonic() {
        Movsb | Movsw | Movsd | Movsq if is_plain => true,
        Stosb | Stosw | Stosd | Stosq if is_plain => false,
        _ => return Ok(()),
    };
    let size = instruction.memory_size().size() as u64;
    let Some(count) = transfer(&cpu, size, copies) else { return Ok(()) };
    cpu.regs.rcx -= count;
    cpu.regs.rdi = cpu.regs.rdi.wrapping_add(count * size);
    cpu.regs.rsi = cpu.regs.rsi.wrapping_add(count * size * u64::from(copies));
    cpu.store()
}

fn transfer(cpu: &Cpu<'_>, size: u64, copies: bool) -> Option<u64> {
    let room = |address: u64| (PAGE - address % PAGE) % PAGE / size;
    let source_room = if copies { room(cpu.regs.rsi) } else { u64::MAX };
    let count = Some(cpu.regs.rcx.checked_sub(1)?.min(room(cpu.regs.rdi)).min(source_room)).filter(|&it| it > 0)?;
    let vm = cpu.vcpu.vm();
    let to = cpu.vcpu.translate(VirtAddr(cpu.regs.rdi)).filter(|&to| vm.slots().is_plain(to))?;
    let bytes = &mut [0; PAGE as usize][..(count * size) as usize];
    if copies {
        // An overlapping copy reads what it has just written.
        let from = cpu.vcpu.translate(VirtAddr(cpu.regs.rsi)).filter(|from| from.0.abs_diff(to.0) >= count * size)?;
        vm.ram.read(from, bytes)?;
    } else {
        bytes.chunks_mut(size as usize).for_each(|it| it.copy_from_slice(&cpu.regs.rax.to_le_bytes()[..it.len()]));
    }
    vm.ram.write(to, bytes).map(|()| count)
}
