//! The MultiProcessor Specification's tables. A kernel without ACPI needs them to use its APICs at all.

use super::layout;

const POINTER_LEN: usize = 16;
const HEADER_LEN: usize = 44;
const REVISION: u8 = 4;
const APIC_VERSION: u8 = 0x14;
const ISA_IRQS: u8 = 16;
const EVERY_APIC: u8 = 0xff;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;
const ENABLED: u8 = 1;
const BOOT_CPU: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const FROM_PIC: u8 = 3;

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes.iter().fold(0, |sum: u8, &byte| sum.wrapping_sub(byte));
    bytes
}

/// The tables as they lie from [`layout::MP_TABLES`] on: the floating pointer, and then the configuration.
pub fn tables(cpus: u8) -> Vec<u8> {
    let processor =
        |id| [&[PROCESSOR, id, APIC_VERSION, ENABLED | if id == 0 { BOOT_CPU } else { 0 }][..], &[0; 16]].concat();
    let mut entries: Vec<Vec<u8>> = (0..cpus).map(processor).collect();
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push([[IO_APIC, cpus, APIC_VERSION, ENABLED], layout::IO_APIC.to_le_bytes()].concat());
    entries.extend((0..ISA_IRQS).map(|irq| vec![IO_INTERRUPT, VECTORED, 0, 0, 0, irq, cpus, irq]));
    entries.push(vec![LOCAL_INTERRUPT, FROM_PIC, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, EVERY_APIC, 1]);

    let (count, entries) = (entries.len() as u16, entries.concat());
    let len = (HEADER_LEN + entries.len()) as u16;
    let header = [&b"PCMP"[..], &len.to_le_bytes(), &[REVISION, 0], b"GGRAPH  GGRAPHVM    ", &[0; 6]].concat();
    let table = [&header[..], &count.to_le_bytes(), &layout::LOCAL_APIC.to_le_bytes(), &[0; 4], &entries].concat();
    let address = layout::MP_TABLES as u32 + POINTER_LEN as u32;
    let pointer = [&b"_MP_"[..], &address.to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    [with_checksum(pointer, 10), with_checksum(table, 7)].concat()
}
