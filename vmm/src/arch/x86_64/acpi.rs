//! The ACPI tables: the CPUs, the interrupt controllers, the PCI bus, and how to power off and reset.

use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::layout;

const OEM: [u8; 6] = *b"GGRAPH";
const OEM_TABLE: [u8; 8] = *b"GGRAPHVM";
/// The FACS needs this alignment, and the other tables need less.
const ALIGNMENT: usize = 64;
const TABLE_HEADER_LEN: u32 = 36;
/// These flags say that there is no VGA, no CMOS clock and no keyboard controller.
const BOOT_ARCH: u16 = 1 << 2 | 1 << 5;

/// Describes the PCI bus, and the line that each of its devices interrupts on.
fn describe_pci_bus(pci_devices: usize, dsdt: &mut Sdt) {
    const ANY_FUNCTION: u32 = 0xffff;
    let mut routes = aml::PackageBuilder::new();
    for (device, irq) in (1u32..).zip(layout::PCI_IRQS.iter().cycle()).take(pci_devices) {
        routes.add_element(&aml::Package::new(vec![&(device << 16 | ANY_FUNCTION), &aml::ZERO, &aml::ZERO, irq]));
    }
    let buses = aml::AddressSpace::new_bus_number(0u16, 0);
    let ports = aml::AddressSpace::new_io(layout::PCI_PORTS.start, layout::PCI_PORTS.end - 1, None);
    let identity = aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0A03"));
    let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&buses, &ports]));
    let routes = aml::Name::new("_PRT".into(), &routes);
    aml::Device::new("\\_SB_.PCI0".into(), vec![&identity, &resources, &routes]).to_aml_bytes(dsdt);
}

/// Returns the bytes to put at [`layout::ACPI_TABLES`]. The RSDP comes first.
pub fn tables(cpus: u8, pci_devices: usize) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut dsdt = Sdt::new(*b"DSDT", TABLE_HEADER_LEN, 2, OEM, OEM_TABLE, 1);
    let soft_off = aml::Package::new(vec![&layout::SLEEP_TYPE_OFF, &layout::SLEEP_TYPE_OFF]);
    aml::Name::new("_S5_".into(), &soft_off).to_aml_bytes(&mut dsdt);
    if pci_devices > 0 {
        describe_pci_bus(pci_devices, &mut dsdt);
    }

    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1)
        .dsdt_64(place(&dsdt))
        .firmware_ctrl_64(place(&FACS::new()))
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton)
        .flag(Flags::ResetRegSup);
    fadt.sci_int = layout::SCI_IRQ.into();
    fadt.pm1a_evt_blk = u32::from(layout::PM1_EVENT).into();
    fadt.pm1_evt_len = 4;
    fadt.pm1a_cnt_blk = u32::from(layout::PM1_CONTROL).into();
    fadt.pm1_cnt_len = 2;
    fadt.reset_reg = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, layout::RESET.into());
    fadt.reset_value = layout::RESET_VALUE;
    fadt.iapc_boot_arch = BOOT_ARCH.into();

    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }

    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));

    let mut rsdp = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}
