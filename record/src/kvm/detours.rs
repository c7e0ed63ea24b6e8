//! Hands the kernel's detours to the VMM, and takes them out of the branches that a vCPU has made.

use guestgraph_graph::branch::Transfer;
use guestgraph_guest as guest;
use guestgraph_tracer::TakenBranch;
use guestgraph_vmm::VirtAddr;
use guestgraph_vmm::probe::{Detour, MovedInstruction, Probes, Springboard};

/// Translates a detour whose function KASLR has moved by `slide`.
pub fn translate(detour: &guest::Detour, slide: u64) -> Detour {
    let running = |address: u64| VirtAddr(address.wrapping_add(slide));
    let moved = |&guest::MovedInstruction { address, len, opcode, is_exit }| MovedInstruction {
        address: running(address),
        len,
        opcode,
        is_exit,
    };
    let jump = |&guest::Springboard { address, island }| Springboard {
        address: running(address),
        island: island.map(running),
    };
    Detour {
        moved: detour.moved.iter().map(moved).collect(),
        springboards: detour.springboards.iter().map(jump).collect(),
        has_entry: detour.has_entry,
        has_hook: detour.has_hook,
    }
}

/// Returns the branch between the guest's own instructions. A springboard and a jump back lead from an instruction to itself, and
/// give `None`.
pub fn own_branch(probes: &Probes, branch: TakenBranch) -> Option<TakenBranch> {
    let (from, to) = (probes.origin(VirtAddr(branch.from)), probes.origin(VirtAddr(branch.to)));
    let own = TakenBranch {
        from: from.map_or(branch.from, |origin| origin.address.0),
        to: to.map_or(branch.to, |origin| origin.address.0),
        ..branch
    };
    match from.and_then(|origin| origin.call_len) {
        _ if own.from == own.to && branch.from != branch.to => None,
        Some(length) if branch.transfer == Transfer::Jump => {
            Some(TakenBranch { transfer: Transfer::Call, length, ..own })
        }
        _ => Some(own),
    }
}
