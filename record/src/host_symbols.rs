//! Names for the host's side of a vCPU's thread: the host's kernel, this program, and this program's libraries.

use std::fs;
use std::ops::Range;
use std::path::Path;

use guestgraph_graph::Symbol;
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

/// kallsyms gives no sizes. No function is larger than this, and the gaps between modules are.
const MAX_KERNEL_FUNCTION_SIZE: u64 = 64 << 10;
const PAGE_SIZE: u64 = 4096;

struct Function {
    extent: Range<u64>,
    name: String,
    module: String,
}

/// The host's functions in address order. Whatever cannot be read is left out, and its addresses get no name.
pub struct HostSymbols(Vec<Function>);

impl HostSymbols {
    pub fn read() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let mut functions: Vec<Function> = read("/proc/kallsyms").lines().filter_map(kernel_function).collect();
        for mapping in read("/proc/self/maps").lines().filter_map(CodeMapping::parse) {
            functions.extend(mapping.functions().unwrap_or_default());
        }
        functions.sort_by_key(|function| function.extent.start);
        functions.dedup_by_key(|function| function.extent.start);
        Self(functions)
    }

    fn last_starting_at_or_before(&self, address: u64) -> Option<&Function> {
        self.0[..self.0.partition_point(|function| function.extent.start <= address)].last()
    }
}

impl guestgraph_tracer::HostSymbols for HostSymbols {
    fn function_start(&self, address: u64) -> Option<u64> {
        let function = self.last_starting_at_or_before(address)?;
        function.extent.contains(&address).then_some(function.extent.start)
    }

    fn symbol(&self, start: u64) -> Symbol {
        let function = self.last_starting_at_or_before(start).expect("a function starts there");
        let name = format!("{:#}", rustc_demangle::demangle(&function.name));
        Symbol { name, module: Some(function.module.clone()), address: start, ..Symbol::default() }
    }
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

/// Parses a line such as `ffffffffc0a01000 t vmx_vcpu_run [kvm_intel]`.
fn kernel_function(line: &str) -> Option<Function> {
    let mut words = line.split_whitespace();
    let start = parse_hex(words.next()?)?;
    let is_function = matches!(words.next()?, "t" | "T" | "w" | "W");
    // A reader who may not see addresses sees zeros.
    if start == 0 || !is_function {
        return None;
    }
    Some(Function {
        extent: start..start.saturating_add(MAX_KERNEL_FUNCTION_SIZE),
        name: words.next()?.into(),
        module: words.next().map_or("host kernel", |module| module.trim_matches(['[', ']'])).into(),
    })
}

/// An executable part of a file that this process has mapped.
struct CodeMapping<'a> {
    addresses: Range<u64>,
    file_offset: u64,
    path: &'a Path,
}

impl<'a> CodeMapping<'a> {
    /// Parses a line such as `55d0c8a00000-55d0c8c00000 r-xp 000a0000 fd:00 1234    /usr/bin/guestgraph`.
    fn parse(line: &'a str) -> Option<Self> {
        let fields: Vec<&str> = line.splitn(6, ' ').collect();
        let [addresses, permissions, offset, _device, _inode, path] = fields[..] else { return None };
        let path = Path::new(path.trim_start());
        if !permissions.contains('x') || !path.is_absolute() {
            return None;
        }
        let (start, end) = addresses.split_once('-')?;
        Some(Self { addresses: parse_hex(start)?..parse_hex(end)?, file_offset: parse_hex(offset)?, path })
    }

    /// Reads the functions in the mapping from its file's symbol tables.
    fn functions(&self) -> Option<Vec<Function>> {
        let bytes = fs::read(self.path).ok()?;
        let file = object::File::parse(&*bytes).ok()?;
        // Two segments may share a page of the file, so the segment is found by where it ends.
        let end_in_file = self.file_offset + (self.addresses.end - self.addresses.start);
        let segment = file.segments().find(|segment| {
            let (offset, size) = segment.file_range();
            (offset + size).next_multiple_of(PAGE_SIZE) == end_in_file
        })?;
        let (segment_offset, _) = segment.file_range();
        let segment_start = self.addresses.start.wrapping_sub(self.file_offset).wrapping_add(segment_offset);
        let load_bias = segment_start.wrapping_sub(segment.address());

        let module = self.path.file_name()?.to_string_lossy();
        let mut functions = Vec::new();
        for symbol in file.symbols().chain(file.dynamic_symbols()) {
            let start = symbol.address().wrapping_add(load_bias);
            if symbol.kind() == SymbolKind::Text
                && self.addresses.contains(&start)
                && let Ok(name) = symbol.name()
            {
                functions.push(Function {
                    extent: start..start + symbol.size(),
                    name: name.into(),
                    module: module.to_string(),
                });
            }
        }
        Some(functions)
    }
}
