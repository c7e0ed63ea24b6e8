//! Linux's 64-bit boot protocol.

use std::io::Cursor;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress};

use super::{acpi, layout, mptable};
use crate::memory::Ram;
use crate::{Boot, Error, PhysAddr};

/// A bzImage's 64-bit entry point is this far into it.
const STARTUP_64: u64 = 0x200;
const E820_RAM: u32 = 1;
const UNKNOWN_LOADER: u8 = 0xff;

/// The protocol wants code at selector 0x10 and data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const PRESENT_WRITABLE: u64 = 3;
const LARGE_PAGE: u64 = 1 << 7;
const CR0_PAGING_PROTECTED: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 10 | 1 << 8;
const RFLAGS_RESERVED: u64 = 2;

fn put(ram: &Ram, address: u64, bytes: &[u8]) -> Result<(), Error> {
    ram.write(PhysAddr(address), bytes).ok_or_else(|| Error::load("it does not fit in its memory"))
}

/// Puts the guest in memory, and returns its entry point.
pub fn load(ram: &Ram, boot: &Boot<'_>, disks: usize) -> Result<PhysAddr, Error> {
    let (mut image, high) = (Cursor::new(boot.kernel), Some(GuestAddress(layout::HIGH_MEMORY)));
    let is_elf = boot.kernel.starts_with(b"\x7fELF");
    let load = if is_elf { Elf::load } else { BzImage::load };
    let kernel = load(ram.backing(), None, &mut image, high).map_err(Error::load)?;

    let mut params = boot_params { acpi_rsdp_addr: layout::ACPI_TABLES, ..Default::default() };
    params.hdr = kernel.setup_header.unwrap_or_default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    // A kernel takes version 0 to mean that it has not been given its parameters yet.
    params.hdr.version = params.hdr.version.max(0x20c);
    params.hdr.type_of_loader = UNKNOWN_LOADER;

    if boot.cmdline.len() >= layout::CMDLINE_SIZE || boot.cmdline.contains('\0') {
        return Err(Error::load("its command line must be under 2048 bytes, with no NUL"));
    }
    put(ram, layout::CMDLINE, boot.cmdline.as_bytes())?;
    params.hdr.cmd_line_ptr = layout::CMDLINE as u32;

    if !boot.initrd.is_empty() {
        let start =
            boot.memory.min(layout::INITRD_LIMIT).saturating_sub(boot.initrd.len() as u64) & !(layout::PAGE - 1);
        if start < kernel.kernel_end.max(params.hdr.pref_address + u64::from(params.hdr.init_size)) {
            return Err(Error::load("its initramfs does not fit between its kernel and the end of its low memory"));
        }
        put(ram, start, boot.initrd)?;
        (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = (start as u32, boot.initrd.len() as u32);
    }

    let above_bios = ram.ranges().map(|range| range.start.max(layout::HIGH_MEMORY)..range.end);
    for range in std::iter::once(0..layout::LOW_MEMORY_END).chain(above_bios) {
        let entry = boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: E820_RAM };
        params.e820_table[usize::from(params.e820_entries)] = entry;
        params.e820_entries += 1;
    }
    put(ram, layout::BOOT_PARAMS, params.as_slice())?;
    put(ram, layout::MP_TABLES, &mptable::tables(boot.cpus as u8))?;
    put(ram, layout::ACPI_TABLES, &acpi::tables(boot.cpus as u8, disks))?;
    Ok(PhysAddr(kernel.kernel_load.0 + if is_elf { 0 } else { STARTUP_64 }))
}

/// Sets `vcpu` to start at `entry` in long mode, with the first 4 GiB identity mapped.
pub fn enter_long_mode(ram: &Ram, vcpu: &VcpuFd, entry: PhysAddr) -> Result<(), Error> {
    let words = |words: &mut dyn Iterator<Item = u64>| words.flat_map(u64::to_le_bytes).collect::<Vec<_>>();
    let table = |index: u64| layout::PAGE_TABLES + index * layout::PAGE;
    put(ram, layout::GDT, &words(&mut GDT.into_iter()))?;
    put(ram, table(0), &(table(1) | PRESENT_WRITABLE).to_le_bytes())?;
    put(ram, table(1), &words(&mut (2..6).map(|index| table(index) | PRESENT_WRITABLE)))?;
    put(ram, table(2), &words(&mut (0..4 * 512).map(|page| page << 21 | LARGE_PAGE | PRESENT_WRITABLE)))?;

    let failed = Error::system("set up the boot vCPU");
    let mut sregs = vcpu.get_sregs().map_err(&failed)?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 3, db: 1, ..flat };
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    (sregs.ds, sregs.es, sregs.ss) = (data, data, data);
    (sregs.gdt.base, sregs.gdt.limit) = (layout::GDT, size_of_val(&GDT) as u16 - 1);
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (CR0_PAGING_PROTECTED, table(0), CR4_PAE, EFER_LONG_MODE);
    vcpu.set_sregs(&sregs).map_err(&failed)?;
    let regs = kvm_regs { rip: entry.0, rsi: layout::BOOT_PARAMS, rflags: RFLAGS_RESERVED, ..Default::default() };
    vcpu.set_regs(&regs).map_err(failed)
}
