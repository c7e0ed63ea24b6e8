//! How one function's instructions belong to the statements of its source.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use guestgraph_graph::lines::Line;
use guestgraph_guest::{ObjectCode, Target};
use rustc_hash::FxHashMap;

use crate::Dwarf;
use crate::arch::{self, Flow};

/// A call of this is on the way to an epilogue, and does not return.
pub const STACK_CHECK_FAILURE: &str = "__stack_chk_fail";

/// The ways into one instruction.
#[derive(Clone, Copy, Default)]
pub struct Entrances {
    pub jumps: u32,
    pub has_fallthrough: bool,
}

impl Entrances {
    pub fn is_join(self) -> bool {
        self.jumps + u32::from(self.has_fallthrough) > 1
    }
}

pub struct Body {
    pub start: u64,
    /// The function's own addresses, and those of its cold part.
    extents: Vec<Range<u64>>,
    /// The line of its first instruction, which is its opening brace or the macro that defines it.
    first: Line,
    /// The number of the line of its closing brace.
    pub last: u32,
    pub has_result: Option<bool>,
    /// Whether the compiler has marked statements that have no instruction of their own, as GCC does.
    pub marks_every_statement: bool,
    /// The lines of the statements that begin at each address, in order.
    statements: FxHashMap<u64, Vec<u32>>,
    statement_lines: BTreeSet<u32>,
    /// The lines that have any instruction or mark.
    lines_with_code: BTreeSet<u32>,
    entrances: FxHashMap<u64, Entrances>,
    /// The address of each conditional branch.
    branches: Vec<u64>,
    /// The innermost line of each of those.
    tests: Vec<Line>,
    /// The addresses of each call, and of each jump to another function.
    calls: Vec<Range<u64>>,
    /// Whether the epilogue checks the stack, with a test and a call that are on the line of the closing brace.
    checks_stack: bool,
    /// The results of [`Self::own_line`].
    own_lines: RefCell<FxHashMap<u64, Option<u32>>>,
}

impl Body {
    /// Reads the function at `start`. Its cold part is the one among `cold_parts` that it jumps to. Only x86 code can be read.
    pub fn read(code: &ObjectCode, dwarf: &Dwarf, start: u64, cold_parts: &[u64]) -> Option<Self> {
        if !crate::can_follow_code_of(code.arch) {
            return None;
        }
        let extent_of = |address| Some(code.functions[code.functions.at(address)?].extent());
        let mut body = Self {
            start,
            extents: Vec::new(),
            first: dwarf.lines(start).pop()?,
            last: u32::MAX,
            has_result: dwarf.has_result(start),
            marks_every_statement: false,
            statements: FxHashMap::default(),
            statement_lines: BTreeSet::new(),
            lines_with_code: BTreeSet::new(),
            entrances: FxHashMap::default(),
            branches: Vec::new(),
            tests: Vec::new(),
            calls: Vec::new(),
            checks_stack: false,
            own_lines: RefCell::default(),
        };
        body.add_extent(code, extent_of(start)?);
        let is_jumped_to = |extent: &Range<u64>| {
            body.entrances.iter().any(|(address, ways)| extent.contains(address) && ways.jumps > 0)
        };
        if let Some(cold) = cold_parts.iter().filter_map(|&address| extent_of(address)).find(is_jumped_to) {
            body.add_extent(code, cold);
        }

        let mut rows = Vec::from_iter(body.extents.iter().flat_map(|extent| dwarf.rows(extent, &body.first.file)));
        body.marks_every_statement = rows.windows(2).any(|pair| pair[0].address == pair[1].address);
        rows.retain(|row| row.line > body.first.line);
        // The rows of functions that are defined further down, and are inlined here, do not count.
        let mut by_line = Vec::from_iter(rows.iter().map(|row| (row.line, row.address)));
        by_line.sort_unstable();
        let is_own =
            |&&(line, address): &&(u32, u64)| body.lines(dwarf, address).last().is_some_and(|own| own.line == line);
        body.last = by_line.iter().rfind(is_own).map_or(body.first.line, |&(line, _)| line);
        // A function that leaves only by tail calls may have no instruction on the line of its closing brace.
        let mut acts = body.calls.iter().map(|call| &call.start).chain(&body.branches);
        let is_on_last = |&address: &u64| body.lines(dwarf, address).last().is_some_and(|own| own.line == body.last);
        if body.last > body.first.line && !body.checks_stack && acts.any(is_on_last) {
            body.last += 1;
        }
        body.lines_with_code = rows.iter().map(|row| row.line).collect();
        for row in rows.iter().filter(|row| row.begins_statement && row.line < body.last) {
            body.statements.entry(row.address).or_default().push(row.line);
            body.statement_lines.insert(row.line);
        }
        body.tests =
            body.branches.iter().filter_map(|&address| body.lines(dwarf, address).into_iter().next()).collect();
        Some(body)
    }

    fn add_extent(&mut self, code: &ObjectCode, extent: Range<u64>) {
        let mut address = extent.start;
        while address < extent.end {
            let Some(instruction) = arch::decode(code.bytes_from(address), address) else {
                address += 1;
                continue;
            };
            if let Flow::Jump(Some(target)) | Flow::Branch(.., target) = instruction.flow {
                self.entrances.entry(target).or_default().jumps += 1;
            }
            self.branches.extend(matches!(instruction.flow, Flow::Branch(..)).then_some(address));
            if let Flow::Call(target) | Flow::Jump(target) = instruction.flow {
                let target = target.map_or(Target::Unknown, |target| code.target(target));
                self.checks_stack |= matches!(target, Target::Function(STACK_CHECK_FAILURE, _));
                self.calls.extend(
                    matches!(target, Target::Function(..) | Target::Unknown).then_some(address..instruction.next),
                );
            }
            // The padding after a jump leads nowhere.
            let is_reached =
                address == extent.start || self.entrances.contains_key(&address) || !instruction.is_padding;
            if is_reached && !matches!(instruction.flow, Flow::Jump(_) | Flow::Switch | Flow::Return) {
                self.entrances.entry(instruction.next).or_default().has_fallthrough = true;
            }
            address = instruction.next;
        }
        self.extents.push(extent);
    }

    pub fn contains(&self, address: u64) -> bool {
        self.extents.iter().any(|extent| extent.contains(&address))
    }

    /// The address after the call that `return_address` is in or at the end of.
    pub fn end_of_call_before(&self, return_address: u64) -> Option<u64> {
        self.calls.iter().find(|call| call.start < return_address && return_address <= call.end).map(|call| call.end)
    }

    /// Whether there is a conditional branch on `line`.
    pub fn is_test(&self, line: &Line) -> bool {
        self.tests.contains(line)
    }

    pub fn entrances(&self, address: u64) -> Entrances {
        self.entrances.get(&address).copied().unwrap_or_default()
    }

    pub fn statements_at(&self, address: u64) -> &[u32] {
        self.statements.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn has_code_on(&self, line: u32) -> bool {
        self.lines_with_code.contains(&line)
    }

    /// Whether any statement begins on a line in `lines`.
    pub fn has_statement_in(&self, lines: Range<u32>) -> bool {
        !lines.is_empty() && self.statement_lines.range(lines).next().is_some()
    }

    /// The lines of an instruction, innermost first. They end with the one in the function's own body.
    ///
    /// Helpers from other files are left out, since `ERR_PTR` says less than the line that uses it. So are the wrappers that a
    /// macro such as `SYSCALL_DEFINE` puts around the body.
    pub fn lines(&self, dwarf: &Dwarf, address: u64) -> Vec<Line> {
        let mut lines = dwarf.lines(address);
        lines.drain(..lines.iter().take_while(|line| line.file != self.first.file).count());
        while let [.., inner, outer] = &lines[..]
            && outer.line == self.first.line
            && inner.file == outer.file
        {
            lines.pop();
        }
        lines
    }

    /// The number of the last of [`Self::lines`], unless the instruction belongs to the prologue or the epilogue.
    pub fn own_line(&self, dwarf: &Dwarf, address: u64) -> Option<u32> {
        *self.own_lines.borrow_mut().entry(address).or_insert_with(|| {
            Some(self.lines(dwarf, address).last()?.line).filter(|&line| self.first.line < line && line < self.last)
        })
    }

    /// The line of the function that has this number.
    pub fn line(&self, number: u32) -> Line {
        Line::new(self.first.file.clone(), number, self.first.function.clone())
    }
}
