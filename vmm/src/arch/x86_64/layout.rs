//! Every fixed address and port of the machine.

use std::ops::Range;

pub const PAGE: u64 = 4096;
pub const LARGE_PAGE: u64 = 2 << 20;
pub const GIGABYTE_PAGE: u64 = 1 << 30;

// What the boot loader leaves in low memory. The guest may reuse it.
pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
/// Six pages: the top-level table, the table of gigabytes, and four tables of large pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
/// Linux's `COMMAND_LINE_SIZE`.
pub const CMDLINE_SIZE: usize = 2048;
/// A PC's RAM stops here, and resumes at [`HIGH_MEMORY`].
pub const LOW_MEMORY_END: u64 = 0x9_fc00;
/// The last KiB of low memory, where a kernel scans for the MP tables.
pub const MP_TABLES: u64 = LOW_MEMORY_END;
/// This is in the BIOS area, where a kernel scans for the RSDP if it does not read `boot_params`.
pub const ACPI_TABLES: u64 = 0xe_0000;
/// Where a bzImage is loaded.
pub const HIGH_MEMORY: u64 = 1 << 20;
/// Linux's `initrd_addr_max`.
pub const INITRD_LIMIT: u64 = 2 << 30;

/// The last gigabyte below 4 GiB is kept free of RAM, for the APICs and for devices.
pub const MMIO_GAP: Range<u64> = 3 << 30..4 << 30;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel's KVM needs for running real mode.
pub const KVM_TSS: usize = 0xfffb_d000;

/// Linux has its own text and its modules' in the last two gigabytes.
pub const KERNEL_TEXT_AREA: u64 = (2 * GIGABYTE_PAGE).wrapping_neg();
pub const LAST_GIGABYTE: u64 = GIGABYTE_PAGE.wrapping_neg();

/// Memory for probes, which the guest is not told about.
#[derive(Clone, Copy)]
pub struct Area {
    /// The virtual address. It is within a call's reach of Linux's text and modules, beside the fixmap.
    pub start: u64,
    pub physical: u64,
    pub len: u64,
}

impl Area {
    pub fn physical_range(self) -> Range<u64> {
        self.physical..self.physical + self.len
    }
}

pub const INLINE_CODE: Area = Area { start: 0xffff_ffff_ff00_0000, physical: 0xd000_0000, len: LARGE_PAGE };
/// This area stops short of the last large page, since a dereferenced error pointer has to fault.
pub const INLINE_RINGS: Area = Area { start: 0xffff_ffff_ff80_0000, physical: 0xd020_0000, len: 3 * LARGE_PAGE };
/// As much of this is mapped as is needed, from its end. That is the end of Linux's area for modules, which it fills from the start.
pub const DETOURS: Area = Area { start: INLINE_CODE.start - (64 << 20), physical: 0xd080_0000, len: 64 << 20 };

/// The virtual addresses that are free for the inline engine's window onto RAM. They are in the hole that Linux leaves in
/// its last top-level entry, below the addresses that it keeps for EFI.
pub const WINDOW: Range<u64> = 0xffff_ff90_0000_0000..0xffff_ffef_0000_0000;

/// COM1.
pub const SERIAL: u16 = 0x3f8;
pub const SERIAL_PORTS: u16 = 8;
pub const SERIAL_IRQ: u32 = 4;
/// The keyboard controller's command port, which kernels without ACPI reset the machine through.
pub const I8042_COMMAND: u16 = 0x64;
/// ACPI's PM1 status register, and then its enable register.
pub const PM1_EVENT: u16 = 0x600;
pub const PM1_CONTROL: u16 = 0x604;
pub const PM1_PORTS: u16 = 6;
/// ACPI's reset register, where PC chipsets have it.
pub const RESET: u16 = 0xcf9;
pub const RESET_VALUE: u8 = 6;
/// The sleep type that the DSDT gives for soft off.
pub const SLEEP_TYPE_OFF: u8 = 5;
/// ACPI's interrupt, which never fires.
pub const SCI_IRQ: u16 = 9;

pub const PCI_ADDRESS: u16 = 0xcf8;
pub const PCI_DATA: u16 = 0xcfc;
/// The most devices that the PCI bus can have besides its bridge.
pub const PCI_DEVICES: usize = 31;
/// The interrupt lines that those devices take in turn. No other device uses these.
pub const PCI_IRQS: [u32; 4] = [10, 11, 5, 7];
pub const PCI_PORTS_EACH: u16 = 64;
pub const PCI_PORTS: Range<u16> = 0xc000..0xc000 + PCI_DEVICES as u16 * PCI_PORTS_EACH;

// A trap's port must fit in its instruction's one-byte operand. No PC device is at these.
pub const RING_FULL_PORT: u8 = 0xe1;
pub const HOOK_PORT: u8 = 0xe2;
pub const TRIPWIRE_PORT: u8 = 0xe3;
/// Probes at even addresses write to this port, and those at odd addresses to the next.
pub const PROBE_PORT: u8 = 0xe4;
