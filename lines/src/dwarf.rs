//! Looks addresses up in the DWARF of a kernel or of a module.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use gimli::{AttributeValue, EndianArcSlice, Reader as _, RunTimeEndian, SectionId, UnitRef};
use guestgraph_graph::lines::Line;
use guestgraph_guest::ByteOrder;
use rustc_hash::FxHashMap;

type Reader = EndianArcSlice<RunTimeEndian>;

/// The sections that lines need. The others describe variables, and are large.
const SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// A copy of a function refers to its definition, and that to its declaration.
const MAX_ORIGINS: usize = 4;
/// Where `start_kernel` is in Linux's tree.
const MAIN_FILE: &str = "init/main.c";

/// A row of a line table. Several can have one address, since GCC marks a statement even if that has no instruction.
#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    pub line: u32,
    pub begins_statement: bool,
    /// The index of its file's name.
    file: u32,
}

/// The line table of one compilation unit.
#[derive(Default)]
struct Table {
    /// In the order of their addresses.
    rows: Vec<Row>,
    /// The name of each file, without its directory.
    names: Vec<String>,
}

/// The DWARF of a kernel or of a module. Each compilation unit is parsed when it is first needed.
pub struct Dwarf {
    context: addr2line::Context<Reader>,
    /// The top of the source tree.
    root: PathBuf,
    /// By the address of the unit in memory.
    tables: RefCell<FxHashMap<usize, Arc<Table>>>,
}

/// Takes `.` and `..` out of a path, without asking a file system that may not have it.
fn normalised(path: &str) -> PathBuf {
    let mut result = PathBuf::new();
    for component in Path::new(path).components().filter(|&component| component != Component::CurDir) {
        if component == Component::ParentDir && result.file_name().is_some() {
            result.pop();
        } else {
            result.push(component);
        }
    }
    result
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Dwarf {
    /// Parses the sections that `section` gives by name. `main` is the address of `start_kernel`, or else of any function. The
    /// error says what is wrong with the DWARF.
    pub fn of_kernel(
        section: impl FnMut(&str) -> Option<Arc<[u8]>>,
        byte_order: ByteOrder,
        main: u64,
    ) -> Result<Self, String> {
        let mut dwarf = Self::parse(section, byte_order, PathBuf::new())?;
        let file = dwarf.file(main).ok_or("it has no lines for the kernel's text")?;
        let built_in = || Some(dwarf.unit(main)?.comp_dir.as_ref()?.to_string_lossy().ok()?.into_owned());
        dwarf.root = normalised(&file.strip_suffix(MAIN_FILE).map(String::from).or_else(built_in).unwrap_or_default());
        Ok(dwarf)
    }

    /// Does the same for a module of this kernel.
    pub fn of_module(
        &self,
        section: impl FnMut(&str) -> Option<Arc<[u8]>>,
        byte_order: ByteOrder,
    ) -> Result<Self, String> {
        Self::parse(section, byte_order, self.root.clone())
    }

    fn parse(
        mut section: impl FnMut(&str) -> Option<Arc<[u8]>>,
        byte_order: ByteOrder,
        root: PathBuf,
    ) -> Result<Self, String> {
        let endian = if byte_order == ByteOrder::Little { RunTimeEndian::Little } else { RunTimeEndian::Big };
        let load = |id: SectionId| {
            let bytes = if SECTIONS.contains(&id) { section(id.name()) } else { None };
            Ok::<_, gimli::Error>(Reader::new(bytes.unwrap_or_default(), endian))
        };
        let context =
            gimli::Dwarf::load(load).and_then(addr2line::Context::from_dwarf).map_err(|error| error.to_string())?;
        Ok(Self { context, root, tables: RefCell::default() })
    }

    /// Returns where the top of the source tree was when the kernel was built.
    pub fn root(&self) -> &str {
        self.root.to_str().unwrap_or_default()
    }

    fn path_in_tree(&self, path: &str) -> String {
        let path = normalised(path);
        path.strip_prefix(&self.root).unwrap_or(&path).display().to_string()
    }

    fn unit(&self, address: u64) -> Option<UnitRef<'_, Reader>> {
        self.context.find_dwarf_and_unit(address).skip_all_loads()
    }

    /// Returns the file of the function that starts at `address`.
    pub(crate) fn file(&self, address: u64) -> Option<String> {
        Some(self.path_in_tree(self.context.find_location(address).ok()??.file?))
    }

    /// Returns the line of an instruction, and then each line that it is inlined at.
    pub(crate) fn lines(&self, address: u64) -> Vec<Line> {
        let mut lines = Vec::new();
        let Ok(mut frames) = self.context.find_frames(address).skip_all_loads() else { return lines };
        while let Ok(Some(frame)) = frames.next() {
            let function = frame.function.as_ref().and_then(|function| function.raw_name().ok()).unwrap_or_default();
            if let Some(addr2line::Location { file: Some(file), line: Some(line @ 1..), .. }) = frame.location {
                lines.push(Line::new(self.path_in_tree(file), line, function.into()));
            }
        }
        lines
    }

    /// Returns whether the function at `address` returns a value, if that is known.
    pub(crate) fn has_result(&self, address: u64) -> Option<bool> {
        let mut frames = self.context.find_frames(address).skip_all_loads().ok()?;
        let mut offset = std::iter::from_fn(|| frames.next().ok()?).last()?.dw_die_offset?;
        let unit = self.unit(address)?;
        for _ in 0..MAX_ORIGINS {
            let entry = unit.entry(offset).ok()?;
            match entry
                .attr_value(gimli::DW_AT_abstract_origin)
                .or_else(|| entry.attr_value(gimli::DW_AT_specification))
            {
                _ if entry.attr(gimli::DW_AT_type).is_some() => return Some(true),
                Some(AttributeValue::UnitRef(origin)) => offset = origin,
                Some(_) => return None,
                None => return Some(false),
            }
        }
        None
    }

    /// Returns the rows for the addresses in `extent` that are in a file named as `file` is.
    pub(crate) fn rows(&self, extent: &Range<u64>, file: &str) -> Vec<Row> {
        let Some(unit) = self.unit(extent.start) else { return Vec::new() };
        let mut tables = self.tables.borrow_mut();
        let table = tables
            .entry(std::ptr::from_ref(unit.unit).addr())
            .or_insert_with(|| read_table(unit).unwrap_or_default().into());
        let rows = &table.rows[table.rows.partition_point(|row| row.address < extent.start)..];
        let is_in_file = |row: &&Row| table.names.get(row.file as usize).is_some_and(|name| name == file_name(file));
        rows.iter().take_while(|row| row.address < extent.end).filter(is_in_file).copied().collect()
    }
}

fn read_table(unit: UnitRef<'_, Reader>) -> Option<Table> {
    let mut program = unit.line_program.clone()?.rows();
    let mut rows = Vec::new();
    while let Ok(Some((_, row))) = program.next_row() {
        if let Some(line) = row.line().filter(|_| !row.end_sequence()) {
            let (line, file) = (line.get() as u32, row.file_index() as u32);
            rows.push(Row { address: row.address(), line, begins_statement: row.is_stmt(), file });
        }
    }
    rows.sort_by_key(|row| row.address);
    let header = program.header();
    let name = |index| {
        let path = unit.attr_string(header.file(index)?.path_name()).ok()?;
        Some(file_name(&path.to_string_lossy().ok()?).to_owned())
    };
    Some(Table {
        rows,
        names: (0..=header.file_names().len() as u64).map(|index| name(index).unwrap_or_default()).collect(),
    })
}
