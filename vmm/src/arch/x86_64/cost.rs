//! Measures what a trampoline costs on this host, by running the real ones in a scratch machine.

use std::sync::Arc;

use guestgraph_fetch::{Builder, Input, Operand, Register};
use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::compile::Runtime;
use super::counter::{NANOS_PER_MILLI, guest_tsc_khz};
use super::layout::{HIGH_MEMORY, PAGE};
use super::scratch::ScratchMachine;
use super::trampoline::{Trampoline, assemble_runtime};
use super::window::Window;
use crate::fetch::Base;
use crate::inline::format::{LIMIT_OFFSET, RingLayout};
use crate::inline::{Costs, PerCpu, Point, Recipe};
use crate::{Error, Host, PhysAddr};

/// How many calls one timed loop makes.
const CALLS: u32 = 32;
/// The first pass warms up, and any other might be disturbed, so the fastest one counts.
const PASSES: usize = 5;
/// How many words the fetching trampoline fetches.
const FETCHED_WORDS: usize = 3;

// Code and data are on different pages, or a write would make the CPU fetch its instructions again.
const ENTRY_TRAMPOLINE: u64 = ScratchMachine::ENTRY + PAGE;
const EXIT_TRAMPOLINE: u64 = ENTRY_TRAMPOLINE + 1024;
const FETCHING_TRAMPOLINE: u64 = EXIT_TRAMPOLINE + 1024;
/// These two run a program that loads and emits a word: the first once, and the second once more for each fetched word.
const SHORT_TRAMPOLINE: u64 = FETCHING_TRAMPOLINE + 1024;
const LONG_TRAMPOLINE: u64 = SHORT_TRAMPOLINE + 1024;
const RUNTIME: u64 = LONG_TRAMPOLINE + 1024;
const PER_CPU: i32 = 0x3_0000;
const STACK: u64 = 0x3_2000;
const RINGS: RingLayout = RingLayout { start: 0x4_0000, count: 1, stride: HIGH_MEMORY as u32, size: 4096 };

/// The trampolines that one timed function uses.
#[derive(Clone, Copy)]
struct Probed {
    entry: Option<u64>,
    exit: Option<u64>,
}

const FUNCTIONS: [Probed; 6] = [
    Probed { entry: None, exit: None },
    Probed { entry: Some(ENTRY_TRAMPOLINE), exit: None },
    Probed { entry: None, exit: Some(EXIT_TRAMPOLINE) },
    Probed { entry: None, exit: Some(FETCHING_TRAMPOLINE) },
    Probed { entry: None, exit: Some(SHORT_TRAMPOLINE) },
    Probed { entry: None, exit: Some(LONG_TRAMPOLINE) },
];

/// Emits a loop that calls a function with these probes, and then exits with the elapsed ticks in `%eax`.
fn timed_loop(code: &mut CodeAssembler, probed: Probed) -> Result<(), IcedError> {
    let mut again = code.create_label();
    let mut function = code.create_label();
    let mut done = code.create_label();
    code.mov(ecx, CALLS)?;
    code.rdtsc()?;
    code.mov(ebx, eax)?;
    code.set_label(&mut again)?;
    code.call(function)?;
    code.dec(ecx)?;
    code.jnz(again)?;
    code.rdtsc()?;
    code.jmp(done)?;

    code.set_label(&mut function)?;
    match probed.entry {
        Some(trampoline) => code.call(trampoline)?,
        None => code.nop()?,
    }
    if let Some(trampoline) = probed.exit {
        code.jmp(trampoline)?;
    }
    code.ret()?;

    code.set_label(&mut done)?;
    code.sub(eax, ebx)?;
    code.out(u32::from(ScratchMachine::PORT), al)
}

fn program() -> Result<Vec<u8>, IcedError> {
    let mut code = CodeAssembler::new(64)?;
    code.mov(rsp, STACK)?;
    for probed in FUNCTIONS {
        timed_loop(&mut code, probed)?;
    }
    code.jmp(ScratchMachine::ENTRY)?;
    code.assemble(ScratchMachine::ENTRY)
}

fn prepare_machine(host: &Host, cpus: u16, entry: Point) -> Result<ScratchMachine, Error> {
    let rings = RingLayout { count: cpus, ..RINGS };
    let machine = ScratchMachine::new(host, &program().expect("these instructions exist"))?;
    let per_cpu = PerCpu {
        cpu_number: Some(PER_CPU),
        sample: PER_CPU,
        context_key: PER_CPU,
        context: Vec::new(),
        set_up_late: None,
    };
    let install = |address: u64, point: Point, recipe: &Recipe, runtime: Option<&Runtime>| {
        let trampoline = Trampoline { runtime, ..Trampoline::plain(rings, &per_cpu, point, recipe) };
        machine.ram.write(PhysAddr(address), &trampoline.assemble(address));
    };
    let fetching = Recipe { fetches: vec![Base::Result.into(); FETCHED_WORDS], ..Recipe::default() };
    install(ENTRY_TRAMPOLINE, entry, &Recipe::default(), None);
    install(EXIT_TRAMPOLINE, Point::Exit, &Recipe::default(), None);
    install(FETCHING_TRAMPOLINE, Point::Exit, &fetching, None);

    // Memory is mapped at its own addresses here, which is where a variable that holds 0 says the direct map is.
    let direct_map_variable = Some(PER_CPU as u64);
    let window = Window { base: 0, low_end: HIGH_MEMORY, high: 0..0, levels: 4, direct_map_variable };
    let (runtime, code) = assemble_runtime(rings, &per_cpu, Some(&window), RUNTIME);
    machine.ram.write(PhysAddr(RUNTIME), &code);
    let mut builder = Builder::new(0);
    builder.compute(Register(0), &Operand::from(Input::Slot).load(size_of::<u64>() as u8));
    builder.emit(Register(0));
    let program = Arc::new(builder.finish());
    for (address, words) in [(SHORT_TRAMPOLINE, 1), (LONG_TRAMPOLINE, 1 + FETCHED_WORDS)] {
        let loading = Recipe { programs: vec![program.clone(); words], ..Recipe::default() };
        install(address, Point::Exit, &loading, Some(&runtime));
    }

    // Nothing reads the ring, so its limit is set where it is never reached.
    machine.ram.write(PhysAddr(RINGS.start + LIMIT_OFFSET), &i32::MAX.to_le_bytes());
    Ok(machine)
}

pub fn measure(host: &Host, cpus: u16, entry: Point) -> Result<Costs, Error> {
    let mut machine = prepare_machine(host, cpus, entry)?;
    let mut fastest = [u64::MAX; FUNCTIONS.len()];
    for _ in 0..PASSES {
        for ticks in &mut fastest {
            machine.run_to_exit()?;
            let regs = machine.vcpu.get_regs().map_err(Error::system("read registers"))?;
            *ticks = regs.rax.min(*ticks);
        }
    }
    let divisor = u64::from(guest_tsc_khz(&machine.vcpu)?.max(1)) * u64::from(CALLS);
    let added_nanos =
        |with: u64, without: u64| (with.saturating_sub(without) * NANOS_PER_MILLI + divisor / 2) / divisor;
    let [unprobed, with_entry, with_exit, with_fetches, with_program, with_more_programs] = fastest;
    let emitted_word = added_nanos(with_more_programs, with_program) / FETCHED_WORDS as u64;
    Ok(Costs {
        entry: added_nanos(with_entry, unprobed),
        exit: added_nanos(with_exit, unprobed),
        word: added_nanos(with_fetches, with_exit) / FETCHED_WORDS as u64,
        programs: added_nanos(with_program, with_exit).saturating_sub(emitted_word),
        emitted_word,
    })
}
