//! trace-cmd's `trace.dat`, version 6, with function_graph's records. An event is a `print` record with its text.
//!
//! The file has each CPU's pages together, and their number ahead of them. So there is one pass to count, and one more
//! for each CPU.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use crate::text::printable;
use crate::{Call, Close, Ending, Error, Identity, Nanos, Note, Selection, TaskId, Trace, Visitor, walk};

const PAGE: usize = 4096;
/// A page starts with its time and the length of its records.
const PAGE_HEAD: usize = 16;
/// A record's head holds a length of up to so many words, and 27 bits of the time since the record before.
const MOST_WORDS: usize = 28;
const TIME_BITS: u32 = 27;
const TIME_EXTENSION: u32 = 30;
const LONGEST_TEXT: usize = 3000;

// The ids of the records, and the flag for a hard interrupt.
const PRINT: u16 = 5;
const EXIT: u16 = 10;
const ENTRY: u16 = 11;
const IN_INTERRUPT: u8 = 8;

/// Functions are given made-up addresses, since modules reuse theirs. The names of events follow them.
fn address(number: usize) -> u64 {
    0xffff_ffff_8000_0000 + 16 * number as u64
}

/// Each field is its declaration and its size, and they follow each other.
fn fields(all: &[(&str, usize)]) -> String {
    let line = |offset: &mut usize, &(declaration, size): &(&str, usize)| {
        let is_signed = u8::from(declaration.starts_with("int "));
        Some(format!(
            "\tfield:{declaration};\toffset:{};\tsize:{size};\tsigned:{is_signed};\n",
            std::mem::replace(offset, *offset + size)
        ))
    };
    all.iter().scan(0, line).collect()
}

fn format_of(name: &str, id: u16, own: &[(&str, usize)], shown: &str) -> String {
    let common = [
        ("unsigned short common_type", 2),
        ("unsigned char common_flags", 1),
        ("unsigned char common_preempt_count", 1),
        ("int common_pid", 4),
    ];
    let all = fields(&[&common, own].concat());
    let (common, own) = all.split_at(fields(&common).len());
    format!("name: {name}\nID: {id}\nformat:\n{common}\n{own}\nprint fmt: {shown}\n")
}

#[derive(Default)]
struct Cpu {
    page: Vec<u8>,
    time: u64,
    pages: u64,
}

struct Pages<'a> {
    cpus: Vec<Cpu>,
    /// The CPU whose pages are written in this pass, and where to.
    out: Option<(usize, &'a mut dyn Write)>,
    names: BTreeMap<u32, String>,
    functions: usize,
    events: Vec<String>,
}

impl Pages<'_> {
    fn end_page(&mut self, cpu: usize) -> io::Result<()> {
        let Cpu { page, pages, .. } = &mut self.cpus[cpu];
        let Some(len) = page.len().checked_sub(PAGE_HEAD) else { return Ok(()) };
        page[8..PAGE_HEAD].copy_from_slice(&(len as u64).to_le_bytes());
        page.resize(PAGE, 0);
        *pages += 1;
        let written =
            self.out.as_mut().filter(|(wanted, _)| *wanted == cpu).map_or(Ok(()), |(_, out)| out.write_all(page));
        page.clear();
        written
    }

    fn put(
        &mut self,
        (cpu, Nanos(time)): (u16, Nanos),
        (task, identity): (TaskId, Option<Identity>),
        head: (u16, bool),
        body: &[&[u8]],
    ) -> io::Result<()> {
        let (cpu, pid) = (usize::from(cpu), identity.map_or(task.0, |it| it.pid));
        if self.out.is_none() {
            self.names.insert(pid, identity.map_or("task".into(), |it| printable(&it.comm.to_text()).into()));
        }
        self.cpus.resize_with(self.cpus.len().max(cpu + 1), Cpu::default);
        let words = (8 + body.iter().map(|part| part.len()).sum::<usize>()).div_ceil(4);
        if self.cpus[cpu].page.len() + 4 * (words + 4) > PAGE {
            self.end_page(cpu)?;
        }
        let Cpu { page, time: latest, .. } = &mut self.cpus[cpu];
        let mut passed = time.saturating_sub(*latest);
        *latest += passed;
        if page.is_empty() {
            page.extend([*latest, 0].map(u64::to_le_bytes).as_flattened());
            passed = 0;
        } else if passed >> TIME_BITS != 0 {
            page.extend(
                [(passed as u32) << 5 | TIME_EXTENSION, (passed >> TIME_BITS) as u32]
                    .map(u32::to_le_bytes)
                    .as_flattened(),
            );
            passed = 0;
        }
        page.extend(((passed as u32) << 5 | if words > MOST_WORDS { 0 } else { words as u32 }).to_le_bytes());
        page.extend((words > MOST_WORDS).then(|| (4 * words as u32 + 4).to_le_bytes()).into_iter().flatten());
        page.extend(
            head.0.to_le_bytes().into_iter().chain([if head.1 { IN_INTERRUPT } else { 0 }, 0]).chain(pid.to_le_bytes()),
        );
        body.iter().for_each(|part| page.extend(*part));
        page.resize(page.len().next_multiple_of(4), 0);
        Ok(())
    }
}

impl Visitor for Pages<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let body = [&address(call.function.0 as usize).to_le_bytes()[..], &(call.depth as u32).to_le_bytes()];
        self.put((call.cpu, call.real_start), (call.task, call.identity), (ENTRY, call.irq), &body)
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if close.ending == Ending::Open {
            return Ok(());
        }
        let depth_and_overruns = call.depth as u64 | close.overruns << 32;
        let words =
            [address(call.function.0 as usize), depth_and_overruns, call.start.0, call.start.0 + close.duration.0];
        self.put(
            (close.cpu, close.real_end),
            (call.task, close.identity),
            (EXIT, call.irq),
            &[words.map(u64::to_le_bytes).as_flattened()],
        )
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        let Note::Event(at, event) = note else { return Ok(()) };
        let (name, text) = (event.name.rsplit(':').next().unwrap_or_default(), printable(&event.text));
        let number = self.events.iter().position(|known| known == name).unwrap_or_else(|| {
            self.events.push(name.into());
            self.events.len() - 1
        });
        let body = [
            &address(self.functions + number).to_le_bytes()[..],
            &text.as_bytes()[..text.len().min(LONGEST_TEXT)],
            b"\n\0",
        ];
        self.put((at.cpu, time), (at.task, at.identity), (PRINT, false), &body)
    }

    fn flush(&mut self) -> io::Result<()> {
        (0..self.cpus.len()).try_for_each(|cpu| self.end_page(cpu))
    }
}

fn heading(trace: &Trace, counted: &Pages<'_>) -> Vec<u8> {
    let long = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let short = |count: usize| (count as u32).to_le_bytes().to_vec();
    let page = fields(&[("u64 timestamp", 8), ("local_t commit", 8), ("char data", PAGE - PAGE_HEAD)]);
    let page = page.replace("\tfield:char", "\tfield:int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\tfield:char");
    let (function, depth) = (("unsigned long func", 8), ("int depth", 4));
    let times = [("unsigned int overrun", 4), ("unsigned long long calltime", 8), ("unsigned long long rettime", 8)];
    let formats = [
        format_of("funcgraph_entry", ENTRY, &[function, depth], "\"%ps\", (void *)REC->func"),
        format_of("funcgraph_exit", EXIT, &[&[function, depth][..], &times].concat(), "\"%ps\", (void *)REC->func"),
        format_of(
            "print",
            PRINT,
            &[("unsigned long ip", 8), ("char buf[]", 0)],
            "\"%ps: %s\", (void *)REC->ip, REC->buf",
        ),
    ];

    let (mut symbols, mut tasks) = (String::new(), String::new());
    let functions = trace.symbols().iter().map(|symbol| (&*symbol.name, symbol.module.as_deref()));
    for (number, (name, module)) in
        functions.chain(counted.events.iter().map(|name| (&**name, None))).chain([("_end", None)]).enumerate()
    {
        let word = |text: &str| printable(text).replace(' ', "_");
        _ = writeln!(
            symbols,
            "{:x} T {}{}",
            address(number),
            word(name),
            module.map(|it| format!("\t[{}]", word(it))).unwrap_or_default()
        );
    }
    counted
        .names
        .iter()
        .filter(|(_, name)| !name.trim().is_empty())
        .for_each(|(pid, name)| _ = writeln!(tasks, "{pid} {name}"));

    let mut parts = vec![
        b"\x17\x08\x44tracing6\0\0\x08".to_vec(),
        short(PAGE),
        b"header_page\0".into(),
        long(&page),
        b"header_event\0".into(),
        long(""),
        short(formats.len()),
    ];
    parts.extend(formats.iter().map(|format| long(format)));
    parts.extend([
        short(0),
        short(symbols.len()),
        symbols.into(),
        short(0),
        long(&tasks),
        short(counted.cpus.len()),
        b"flyrecord\0".into(),
    ]);
    let mut bytes = parts.concat();
    let mut offset = (bytes.len() + 16 * counted.cpus.len()).next_multiple_of(PAGE) as u64;
    for size in counted.cpus.iter().map(|cpu| cpu.pages * PAGE as u64) {
        bytes.extend([offset, size].map(u64::to_le_bytes).as_flattened());
        offset += size;
    }
    bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
    bytes
}

/// Writes the selected calls and events. A record's time is real, and a call's duration is as the selection has it.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let mut out = BufWriter::new(out);
    let pass = |out: Option<(usize, &mut dyn Write)>| -> Result<Pages<'static>, Error> {
        let (cpus, names, functions) = (vec![Cpu::default()], BTreeMap::new(), trace.symbols().iter().len());
        let mut pages =
            Pages { cpus, out: out.map(|(cpu, out)| (cpu, out as _)), names, functions, events: Vec::new() };
        walk(trace, selection, &mut pages)?;
        Ok(Pages { cpus: pages.cpus, out: None, names: pages.names, functions, events: pages.events })
    };
    let counted = pass(None)?;
    out.write_all(&heading(trace, &counted))?;
    (0..counted.cpus.len())
        .filter(|&cpu| counted.cpus[cpu].pages > 0)
        .try_for_each(|cpu| pass(Some((cpu, &mut out))).map(drop))?;
    Ok(out.flush()?)
}
