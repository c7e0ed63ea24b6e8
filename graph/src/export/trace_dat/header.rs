//! Everything in a `trace.dat` that comes before the pages: the records' formats, the symbols and the tasks' names.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::events::PRINT_FORMAT;
use super::pages::{PAGE_HEADER_LEN, PAGE_LEN};
use super::{Contents, ENTRY_ID, EXIT_ID, PRINT_ID, fake_address};
use crate::Symbols;
use crate::text::printable;

/// The magic number, the version, a 0 for little-endian, and the size of a `long`.
const FILE_START: &[u8] = b"\x17\x08\x44tracing6\0\0\x08";
/// Each CPU has a 64-bit offset and a 64-bit size at the end of the header.
const CPU_ENTRY_LEN: usize = 16;

/// A field in one of ftrace's `format` files.
pub struct FormatField {
    pub declaration: Cow<'static, str>,
    pub size: usize,
}

const fn field(declaration: &'static str, size: usize) -> FormatField {
    FormatField { declaration: Cow::Borrowed(declaration), size }
}

const COMMON_FIELDS: [FormatField; 4] = [
    field("unsigned short common_type", 2),
    field("unsigned char common_flags", 1),
    field("unsigned char common_preempt_count", 1),
    field("int common_pid", 4),
];
const ENTRY_FIELDS: [FormatField; 2] = [field("unsigned long func", 8), field("int depth", 4)];
const EXIT_FIELDS: [FormatField; 5] = [
    field("unsigned long func", 8),
    field("int depth", 4),
    field("unsigned int overrun", 4),
    field("unsigned long long calltime", 8),
    field("unsigned long long rettime", 8),
];
const PRINT_FIELDS: [FormatField; 2] = [field("unsigned long ip", 8), field("char buf[]", 0)];

/// Describes `fields`, which follow each other from `offset` on.
fn describe_fields(mut offset: usize, fields: &[FormatField]) -> String {
    let mut text = String::new();
    for FormatField { declaration, size } in fields {
        let signed = u8::from(declaration.starts_with("int ") || declaration.starts_with("long "));
        text += &format!("\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:{signed};\n");
        offset += size;
    }
    text
}

fn record_format(name: &str, id: u16, fields: &[FormatField], print_format: &str) -> String {
    let common = describe_fields(0, &COMMON_FIELDS);
    let own = describe_fields(COMMON_FIELDS.iter().map(|field| field.size).sum(), fields);
    format!("name: {name}\nID: {id}\nformat:\n{common}\n{own}\nprint fmt: {print_format}\n")
}

fn page_format() -> String {
    // As in the kernel's own `header_page`, `overwrite` overlaps `commit`.
    describe_fields(0, &[field("u64 timestamp", 8), field("local_t commit", 8)])
        + &describe_fields(8, &[field("int overwrite", 1)])
        + &describe_fields(PAGE_HEADER_LEN, &[field("char data", PAGE_LEN - PAGE_HEADER_LEN)])
}

fn one_word(text: &str) -> String {
    printable(text).replace(' ', "_")
}

/// Appends the formats of the events, by their systems.
fn push_systems(bytes: &mut Vec<u8>, contents: &Contents) {
    let mut systems = BTreeMap::<String, Vec<String>>::new();
    for (name, (id, format)) in &contents.events {
        let (system, name) = name.split_once(':').unwrap_or(("guestgraph", name));
        let format = record_format(&one_word(name), *id, &format.fields(), PRINT_FORMAT);
        systems.entry(one_word(system)).or_default().push(format);
    }
    push_u32(bytes, systems.len());
    for (system, formats) in systems {
        bytes.extend(system.bytes().chain([0]));
        push_u32(bytes, formats.len());
        formats.iter().for_each(|format| push_text(bytes, format));
    }
}

/// Lists the functions and then the events in the format of `/proc/kallsyms`.
fn kallsyms(symbols: &Symbols, event_names: &[String]) -> String {
    let functions = symbols.ids().map(|id| match &symbols[id].module {
        Some(module) => format!("{}\t[{}]", one_word(&symbols.distinct_name(id)), one_word(module)),
        None => one_word(&symbols.distinct_name(id)),
    });
    let names = functions.chain(event_names.iter().map(|name| one_word(name))).chain(["_end".into()]);
    names.enumerate().map(|(index, name)| format!("{:x} T {name}\n", fake_address(index))).collect()
}

/// Lists the tasks in the format of ftrace's `saved_cmdlines`.
fn saved_cmdlines(contents: &Contents) -> String {
    let named = contents.task_names.iter().filter(|(_, name)| !name.trim().is_empty());
    named.map(|(pid, name)| format!("{pid} {name}\n")).collect()
}

fn push_u32(bytes: &mut Vec<u8>, number: usize) {
    bytes.extend((number as u32).to_le_bytes());
}

/// Appends `text` after its length as a 64-bit number.
fn push_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

/// Returns the file's header, padded to a whole number of pages.
pub(super) fn encode(symbols: &Symbols, contents: &Contents) -> Vec<u8> {
    let mut bytes = FILE_START.to_vec();
    push_u32(&mut bytes, PAGE_LEN);
    bytes.extend(b"header_page\0");
    push_text(&mut bytes, &page_format());
    bytes.extend(b"header_event\0");
    push_text(&mut bytes, "");

    let formats = [
        record_format("funcgraph_entry", ENTRY_ID, &ENTRY_FIELDS, "\"%ps\", (void *)REC->func"),
        record_format("funcgraph_exit", EXIT_ID, &EXIT_FIELDS, "\"%ps\", (void *)REC->func"),
        record_format("print", PRINT_ID, &PRINT_FIELDS, "\"%ps: %s\", (void *)REC->ip, REC->buf"),
    ];
    push_u32(&mut bytes, formats.len());
    for format in &formats {
        push_text(&mut bytes, format);
    }
    push_systems(&mut bytes, contents);

    let kallsyms = kallsyms(symbols, &contents.event_names);
    push_u32(&mut bytes, kallsyms.len());
    bytes.extend(kallsyms.as_bytes());
    // There are no `trace_printk` formats.
    push_u32(&mut bytes, 0);
    push_text(&mut bytes, &saved_cmdlines(contents));

    push_u32(&mut bytes, contents.cpus.len());
    bytes.extend(b"flyrecord\0");
    let header_len = (bytes.len() + CPU_ENTRY_LEN * contents.cpus.len()).next_multiple_of(PAGE_LEN);
    let mut offset = header_len as u64;
    for cpu in &contents.cpus {
        let size = cpu.finished_pages * PAGE_LEN as u64;
        bytes.extend(offset.to_le_bytes());
        bytes.extend(size.to_le_bytes());
        offset += size;
    }
    bytes.resize(header_len, 0);
    bytes
}
