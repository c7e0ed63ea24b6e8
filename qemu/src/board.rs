//! The machine that QEMU emulates for each kind of CPU.

use guestgraph_plugin::{Cpu, RamRegion};

const MIB: u64 = 1 << 20;

pub struct Board {
    pub program: &'static str,
    pub machine: &'static str,
    pub cpu: &'static str,
    /// The size of RAM is a multiple of this.
    pub memory_step: u64,
    /// RAM starts at the first address. What does not fit before the second is at the third.
    ram: (u64, u64, u64),
    /// What has to be typed before a key to make that a SysRq.
    pub sysrq_prefix: &'static [u8],
}

/// QEMU's multiplexer takes this byte for the start of a command, unless it is doubled.
pub const ESCAPE: u8 = 1;
const BREAK: &[u8] = &[ESCAPE, b'b'];

const PC: Board = Board {
    program: "qemu-system-x86_64",
    machine: "pc,max-ram-below-4g=3G",
    // QEMU emulates `rep movsb` a byte at a time, so the CPU must not advertise it as fast. A fifth level of page tables
    // would only slow each miss of the TLB.
    cpu: "max,-erms,-fsrm,-la57",
    memory_step: MIB,
    ram: (0, 3 << 30, 4 << 30),
    sysrq_prefix: BREAK,
};

const VIRT: Board = Board {
    program: "qemu-system-aarch64",
    machine: "virt,gic-version=3",
    // The architected cipher for signing pointers is several times slower than QEMU's own. The plugin cannot walk the tables
    // of LPA2.
    cpu: "max,pauth-impdef=on,lpa2=off,sve=off,sme=off",
    ram: (1 << 30, u64::MAX, 0),
    ..PC
};

const PSERIES: Board = Board {
    program: "qemu-system-ppc64",
    // The small firmware boots seconds sooner. QEMU warns of each mitigation that it is left to offer and cannot emulate.
    machine: "pseries,x-vof=on,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off",
    cpu: "power9",
    memory_step: 256 * MIB,
    ram: (0, u64::MAX, 0),
    sysrq_prefix: b"\x0f",
};

const E500: Board = Board {
    program: "qemu-system-ppc",
    machine: "ppce500",
    cpu: "e500mc",
    memory_step: 64 * MIB,
    sysrq_prefix: BREAK,
    ..PSERIES
};

impl Board {
    pub fn of(cpu: Cpu) -> &'static Self {
        match cpu {
            Cpu::X86_64 => &PC,
            Cpu::Arm64 => &VIRT,
            Cpu::PowerPc64 { .. } => &PSERIES,
            Cpu::PowerPc32 => &E500,
        }
    }

    pub fn ram_regions(&self, memory: u64) -> Vec<RamRegion> {
        let (start, end, rest) = self.ram;
        let len = memory.min(end - start);
        vec![RamRegion { start, len }, RamRegion { start: rest, len: memory - len }]
    }
}
