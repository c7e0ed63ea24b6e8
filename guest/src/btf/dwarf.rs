//! Makes BTF of a kernel's DWARF, for a kernel that was built with that alone.
//!
//! DWARF repeats each type in every compilation unit that uses it. A named type is converted only where it is first seen, and is
//! known again by its name, its size and its line.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use gimli::{
    AttributeValue, DwAt, DwTag, EndianSlice, Operation, Reader as _, RunTimeEndian, Section as _, SectionId,
    UnitOffset, constants as dw,
};
use object::{Object, ObjectSection, ReadRef};

use super::Btf;
use super::entry::{INT_BOOL, INT_SIGNED, kind};
use super::index::PER_CPU_SECTION;
use super::writer::{BtfWriter, KIND_FLAG};
use crate::ByteOrder;

type Reader<'a> = EndianSlice<'a, RunTimeEndian>;
type Result<T> = gimli::Result<T>;

/// The sections that types need. Each unit's header points to a line table too.
const SECTIONS: [SectionId; 7] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// Only damaged DWARF has a longer chain of pointers, arrays and typedefs.
const MAX_DEPTH: usize = 64;
const MAX_ITEMS: usize = u16::MAX as usize;
const VOID: u32 = 0;

impl Btf {
    /// Converts the types, the functions and the variables that the DWARF in `file` describes.
    pub fn from_dwarf<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> std::result::Result<Self, String> {
        let (byte_order, endian) = if file.is_little_endian() {
            (ByteOrder::Little, RunTimeEndian::Little)
        } else {
            (ByteOrder::Big, RunTimeEndian::Big)
        };
        let load = |id: SectionId| match file.section_by_name(id.name()).filter(|_| SECTIONS.contains(&id)) {
            Some(section) => section.uncompressed_data(),
            None => Ok(Cow::default()),
        };
        let sections = gimli::DwarfSections::load(load).map_err(|error| error.to_string())?;
        let dwarf = sections.borrow(|section| EndianSlice::new(section, endian));
        let per_cpu = file
            .section_by_name_bytes(PER_CPU_SECTION)
            .map(|section| section.address()..section.address().saturating_add(section.size()));
        let section = convert(&dwarf, byte_order, per_cpu.unwrap_or_default()).map_err(|error| error.to_string())?;
        let types = Self::parse(&section, byte_order)?;
        // An assembler's DWARF has only lines, and so has that of `-g1`.
        if types.type_count() == 0 { Err("its DWARF has no types".into()) } else { Ok(types) }
    }
}

fn convert(dwarf: &gimli::Dwarf<Reader<'_>>, byte_order: ByteOrder, per_cpu: Range<u64>) -> Result<Vec<u8>> {
    let mut units = Vec::new();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        // The line tables of all units would take more memory than everything else.
        units.push(gimli::Unit { line_program: None, ..dwarf.unit(header)? });
    }
    let units = Units { dwarf, all: &units };
    let mut converter = Converter {
        writer: BtfWriter::empty(byte_order),
        known: HashMap::new(),
        converted: HashMap::new(),
        unfinished: Vec::new(),
        per_cpu_variables: Vec::new(),
    };
    for (index, unit) in units.all.iter().enumerate() {
        units
            .entry(index, unit.header.root_offset())?
            .for_each_child(|entry| converter.add_definition(&entry, &per_cpu))?;
        while let Some((id, entry)) = converter.unfinished.pop() {
            converter.add_members(id, &entry)?;
        }
        converter.converted.clear();
    }
    let Converter { mut writer, per_cpu_variables, .. } = converter;
    for variables in per_cpu_variables.chunks(MAX_ITEMS) {
        let body = Vec::from_iter(variables.iter().flat_map(|&variable| [variable, 0, 0]));
        writer.add(PER_CPU_SECTION, kind::SECTION, 0, variables.len(), &body);
    }
    Ok(writer.finish())
}

#[derive(Clone, Copy)]
struct Units<'a> {
    dwarf: &'a gimli::Dwarf<Reader<'a>>,
    all: &'a [gimli::Unit<Reader<'a>>],
}

impl<'a> Units<'a> {
    fn entry(self, unit: usize, offset: UnitOffset) -> Result<Entry<'a>> {
        Ok(Entry { units: self, unit, entry: self.all[unit].entry(offset)? })
    }
}

/// One of DWARF's entries, with the index of its unit.
#[derive(Clone)]
struct Entry<'a> {
    units: Units<'a>,
    unit: usize,
    entry: gimli::DebuggingInformationEntry<Reader<'a>>,
}

impl<'a> Entry<'a> {
    fn number(&self, name: DwAt) -> Option<u64> {
        let value = self.entry.attr_value(name)?;
        value.udata_value().or_else(|| value.sdata_value().map(i64::cast_unsigned))
    }

    fn name(&self) -> &'a [u8] {
        let Units { dwarf, all } = self.units;
        let name = self.entry.attr_value(dw::DW_AT_name).and_then(|name| dwarf.attr_string(&all[self.unit], name).ok());
        name.map_or(&[], |name| name.slice())
    }

    fn reference(&self, name: DwAt) -> Result<Option<Self>> {
        match self.entry.attr_value(name) {
            Some(AttributeValue::UnitRef(offset)) => self.units.entry(self.unit, offset).map(Some),
            // With link-time optimisation, one unit refers to another.
            Some(AttributeValue::DebugInfoRef(offset)) => {
                let unit = self.units.all.partition_point(|unit| unit.header.offset().0 <= offset.0).saturating_sub(1);
                offset
                    .to_unit_offset(&self.units.all[unit].header)
                    .map(|offset| self.units.entry(unit, offset))
                    .transpose()
            }
            _ => Ok(None),
        }
    }

    /// The entry that has the name and the type of this function or variable.
    fn origin(&self) -> Result<Self> {
        let declaration = self.reference(dw::DW_AT_specification)?;
        Ok(self.reference(dw::DW_AT_abstract_origin)?.or(declaration).unwrap_or_else(|| self.clone()))
    }

    fn for_each_child(&self, mut visit: impl FnMut(Self) -> Result<()>) -> Result<()> {
        let mut tree = self.units.all[self.unit].entries_tree(Some(self.entry.offset()))?;
        let mut children = tree.root()?.children();
        while let Some(child) = children.next()? {
            visit(Self { entry: child.entry().clone(), ..*self })?;
        }
        Ok(())
    }

    fn children(&self, tags: &[DwTag]) -> Result<Vec<Self>> {
        let mut children = Vec::new();
        self.for_each_child(|child| {
            children.extend((tags.contains(&child.entry.tag()) && children.len() < MAX_ITEMS).then_some(child));
            Ok(())
        })?;
        Ok(children)
    }

    /// The address of a global variable.
    fn address(&self) -> Option<u64> {
        let unit = &self.units.all[self.unit];
        match self.entry.attr_value(dw::DW_AT_location)?.exprloc_value()?.operations(unit.encoding()).next().ok()?? {
            Operation::Address { address } => Some(address),
            Operation::AddressIndex { index } => self.units.dwarf.address(unit, index).ok(),
            _ => None,
        }
    }
}

/// What makes two types the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Named { tag: DwTag, name: &'a [u8], size: Option<u64>, line: Option<u64> },
    Derived { kind: u32, from: u32, body: Vec<u32> },
}

struct Converter<'a> {
    writer: BtfWriter,
    known: HashMap<Identity<'a>, u32>,
    /// The ids of the entries that the current unit has led to, by unit and offset.
    converted: HashMap<(usize, UnitOffset), u32>,
    /// The structures whose members have yet to be converted. They can lead to thousands of others, too deep for recursion.
    unfinished: Vec<(u32, Entry<'a>)>,
    per_cpu_variables: Vec<u32>,
}

impl<'a> Converter<'a> {
    fn add_definition(&mut self, entry: &Entry<'a>, per_cpu: &Range<u64>) -> Result<()> {
        let has = |name| entry.entry.has_attr(name);
        match entry.entry.tag() {
            dw::DW_TAG_subprogram if has(dw::DW_AT_low_pc) || has(dw::DW_AT_ranges) => {
                let origin = entry.origin()?;
                // Clang keeps the name of a function whose arguments it has changed, and says so.
                let convention = origin.entry.attr_value(dw::DW_AT_calling_convention);
                if convention != Some(AttributeValue::CallingConvention(dw::DW_CC_nocall)) {
                    let prototype = self.add_prototype(&origin, 0)?;
                    self.writer.add(origin.name(), kind::FUNCTION, prototype, 0, &[]);
                }
            }
            dw::DW_TAG_variable if let Some(address) = entry.address() => {
                let origin = entry.origin()?;
                let type_id = self.type_of(if has(dw::DW_AT_type) { entry } else { &origin }, 0)?;
                let variable = self.writer.add(origin.name(), kind::VARIABLE, type_id, 0, &[0]);
                self.per_cpu_variables.extend(per_cpu.contains(&address).then_some(variable));
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type | dw::DW_TAG_enumeration_type | dw::DW_TAG_typedef
                if has(dw::DW_AT_name) =>
            {
                self.add_type(entry, 0)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// The id of the type that `entry` has, or refers to.
    fn type_of(&mut self, entry: &Entry<'a>, depth: usize) -> Result<u32> {
        match entry.reference(dw::DW_AT_type)? {
            Some(referred) if depth < MAX_DEPTH => self.add_type(&referred, depth + 1),
            _ => Ok(VOID),
        }
    }

    fn add_type(&mut self, entry: &Entry<'a>, depth: usize) -> Result<u32> {
        let (name, place) = (entry.name(), (entry.unit, entry.entry.offset()));
        let [size, line] = [dw::DW_AT_byte_size, dw::DW_AT_decl_line].map(|attribute| entry.number(attribute));
        let identity = (!name.is_empty()).then_some(Identity::Named { tag: entry.entry.tag(), name, size, line });
        if let Some(&id) =
            identity.as_ref().map_or_else(|| self.converted.get(&place), |identity| self.known.get(identity))
        {
            return Ok(id);
        }
        let id = self.add_new_type(entry, size.unwrap_or(0) as u32, depth)?;
        match identity {
            Some(identity) => self.known.insert(identity, id),
            None => self.converted.insert(place, id),
        };
        Ok(id)
    }

    fn add_new_type(&mut self, entry: &Entry<'a>, size: u32, depth: usize) -> Result<u32> {
        let (tag, name) = (entry.entry.tag(), entry.name());
        let is_union = tag == dw::DW_TAG_union_type;
        Ok(match tag {
            dw::DW_TAG_base_type => {
                let encoding = match entry.entry.attr_value(dw::DW_AT_encoding) {
                    Some(AttributeValue::Encoding(dw::DW_ATE_float)) => {
                        return Ok(self.writer.add(name, kind::FLOAT, size, 0, &[]));
                    }
                    Some(AttributeValue::Encoding(dw::DW_ATE_boolean)) => INT_BOOL,
                    Some(AttributeValue::Encoding(dw::DW_ATE_signed | dw::DW_ATE_signed_char)) => INT_SIGNED,
                    _ => 0,
                };
                self.writer.add(name, kind::INT, size, 0, &[encoding | u32::from(size.wrapping_mul(8) as u8)])
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type if entry.entry.has_attr(dw::DW_AT_declaration) => {
                self.writer.add(name, kind::FORWARD | if is_union { KIND_FLAG } else { 0 }, 0, 0, &[])
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type => {
                let id =
                    self.writer.add(name, if is_union { kind::UNION } else { kind::STRUCT } | KIND_FLAG, size, 0, &[]);
                self.unfinished.push((id, entry.clone()));
                id
            }
            dw::DW_TAG_enumeration_type => self.add_enumeration(entry, size)?,
            dw::DW_TAG_subroutine_type => self.add_prototype(entry, depth)?,
            _ => {
                let from = self.type_of(entry, depth)?;
                match tag {
                    dw::DW_TAG_typedef => self.writer.add(name, kind::TYPEDEF, from, 0, &[]),
                    dw::DW_TAG_pointer_type => self.add_derived(kind::POINTER, from, 0, Vec::new()),
                    dw::DW_TAG_const_type => self.add_derived(kind::CONST, from, 0, Vec::new()),
                    dw::DW_TAG_array_type => {
                        entry.children(&[dw::DW_TAG_subrange_type])?.iter().rfold(from, |element, range| {
                            let last = range.number(dw::DW_AT_upper_bound);
                            let len = range.number(dw::DW_AT_count).or(last.map(|last| last.wrapping_add(1)));
                            self.add_derived(kind::ARRAY, 0, 0, vec![element, VOID, len.unwrap_or(0) as u32])
                        })
                    }
                    // No other qualifier changes how a value is shown.
                    _ => from,
                }
            }
        })
    }

    fn add_derived(&mut self, kind: u32, from: u32, item_count: usize, body: Vec<u32>) -> u32 {
        let Self { known, writer, .. } = self;
        *known
            .entry(Identity::Derived { kind, from, body: body.clone() })
            .or_insert_with(|| writer.add("", kind, from, item_count, &body))
    }

    fn add_prototype(&mut self, entry: &Entry<'a>, depth: usize) -> Result<u32> {
        let parameters = entry.children(&[dw::DW_TAG_formal_parameter, dw::DW_TAG_unspecified_parameters])?;
        let mut body = Vec::new();
        for parameter in &parameters {
            body.extend([self.writer.string(parameter.name()), self.type_of(parameter, depth)?]);
        }
        let result = self.type_of(entry, depth)?;
        Ok(self.add_derived(kind::PROTOTYPE, result, parameters.len(), body))
    }

    fn add_enumeration(&mut self, entry: &Entry<'a>, size: u32) -> Result<u32> {
        let (enumerators, is_wide) = (entry.children(&[dw::DW_TAG_enumerator])?, size as usize > size_of::<u32>());
        let mut body = Vec::new();
        for enumerator in &enumerators {
            let value = enumerator.number(dw::DW_AT_const_value).unwrap_or(0);
            body.extend([self.writer.string(enumerator.name()), value as u32]);
            body.extend(is_wide.then_some((value >> u32::BITS) as u32));
        }
        Ok(self.writer.add(
            entry.name(),
            if is_wide { kind::ENUM64 } else { kind::ENUM },
            size,
            enumerators.len(),
            &body,
        ))
    }

    fn add_members(&mut self, id: u32, structure: &Entry<'a>) -> Result<()> {
        let members = structure.children(&[dw::DW_TAG_member])?;
        let mut body = Vec::new();
        for member in &members {
            let number = |attribute| member.number(attribute).map(|value| value as u32);
            let (width, start) =
                (number(dw::DW_AT_bit_size).unwrap_or(0), number(dw::DW_AT_data_member_location).unwrap_or(0));
            // Before version 5, DWARF counted a bit field's place from the most significant bit of a unit of storage.
            let within_unit = match (number(dw::DW_AT_bit_offset), structure.units.dwarf.debug_info.reader().endian()) {
                (Some(from_top), RunTimeEndian::Little) => {
                    number(dw::DW_AT_byte_size).unwrap_or(0).wrapping_mul(8).wrapping_sub(from_top).wrapping_sub(width)
                }
                (from_top, _) => from_top.unwrap_or(0),
            };
            let offset = number(dw::DW_AT_data_bit_offset).unwrap_or(start.wrapping_mul(8).wrapping_add(within_unit));
            body.extend([
                self.writer.string(member.name()),
                self.type_of(member, 0)?,
                width << 24 | offset & 0xff_ffff,
            ]);
        }
        self.writer.set_body(id, members.len(), &body);
        Ok(())
    }
}
