//! Reads the synthetic kernel and its memory with the readers that a real kernel goes through.

use super::*;
use crate::btf::Btf;
use crate::loaded::{ExitSite, Module, Sections};
use crate::printk::{LastRecord, Log};
use crate::symbols::{Symbol, SymbolTable};
use crate::{DataModel, Memory, Prologue, Site};

const SLIDE: u64 = 0x60_0000;

fn btf(model: DataModel) -> Btf {
    Btf::parse(&types::linux_btf(model.byte_order), model.byte_order).unwrap()
}

fn addresses(sites: &[Site]) -> Vec<u64> {
    sites.iter().map(|site| site.address).collect()
}

fn new_lines(log: &mut Log, memory: &FakeMemory, slide: u64) -> Vec<String> {
    let mut lines = Vec::new();
    log.new_lines(memory, slide, LastRecord::MayGrow, |line| lines.push(line)).expect("the log is mapped");
    lines
}

#[test]
fn functions_have_the_sites_that_they_were_given() {
    let kernel = KernelBuilder::linux().function("traced").notrace("hidden").init_function("early").build();
    assert_eq!(kernel.release().as_deref(), Some("6.12.0-synthetic"));
    assert_eq!(kernel.prologue(), Prologue::Fentry);
    assert!(addresses(kernel.sites()).contains(&entry_site(&kernel, "traced")));
    assert!(!addresses(kernel.sites()).contains(&entry_site(&kernel, "hidden")));
    assert!(addresses(kernel.init_sites()).contains(&entry_site(&kernel, "early")));
    assert!(kernel.is_irq_text(entry_site(&kernel, assembler::IRQ_ENTRY)));
    assert_eq!(kernel.functions().at(hook_site(&kernel, HookKind::Panic).address), kernel.functions().named("panic"));
}

#[test]
fn a_tail_call_leaves_through_the_exit_of_its_target() {
    let kernel = KernelBuilder::linux().notrace("last").tail_call("first", "last").indirect_tail_call("any").build();
    let exits = kernel.exits().unwrap();
    assert_eq!(addresses(&exits.reachable_from([function_id(&kernel, "first")])), [exit_site(&kernel, "last")]);
    assert_eq!(exits.reachable_from([function_id(&kernel, "any")]), exits.sites());
    assert_eq!(exits.directly_reachable_from([function_id(&kernel, "any")]), []);
}

#[test]
fn the_running_kernel_is_found_where_kaslr_has_put_it() {
    let builder = KernelBuilder::linux().function("caller");
    let kernel = builder.build();
    let mut memory = builder.memory(SLIDE);
    let slide = kernel.banner().unwrap().find_slide(|address, into| memory.read(address, into).is_some());
    assert_eq!(slide, Some(SLIDE));

    let return_address = return_address_in(&kernel, "caller") + SLIDE;
    assert!(kernel.arch().follows_call(&memory, return_address));
    assert!(!kernel.arch().follows_call(&memory, exit_site(&kernel, "caller") + SLIDE));

    memory.append_log("hello");
    assert_eq!(new_lines(&mut kernel.log().unwrap().clone(), &memory, SLIDE), ["[    0.000000] hello"]);
}

#[test]
fn the_log_gives_each_line_once_in_every_data_model() {
    const POINTER: u64 = 0x1000;
    for model in DATA_MODELS {
        let symbols = SymbolTable(vec![Symbol { address: POINTER, name: "prb".into() }]);
        let mut log = Log::read(model, &symbols, &btf(model)).unwrap();
        let mut memory = FakeMemory::new(model);
        memory.start_log(POINTER);
        assert_eq!(new_lines(&mut log, &memory, 0), [""; 0], "{model:?}");

        memory.append_log("one");
        memory.append_log("two\nthree");
        let expected = ["[    0.000000] one", "[    0.001000] two", "[    0.001000] three"];
        assert_eq!(new_lines(&mut log, &memory, 0), expected, "{model:?}");
        assert_eq!(new_lines(&mut log, &memory, 0), [""; 0], "{model:?}");
    }
}

#[test]
fn a_module_is_read_in_every_data_model() {
    let kernel = KernelBuilder::linux().build();
    for model in DATA_MODELS {
        let mut memory = FakeMemory::new(model);
        let fake = memory.load_module(1, "dummy", &["open", "close"], &["init"]);
        let sections = Sections::read(&memory, model, fake.headers[0], fake.headers[1]).unwrap();
        let module = Module::read(&memory, &sections, &kernel, 0).unwrap();

        assert_eq!(module.name, "dummy", "{model:?}");
        assert_eq!(module.text, fake.text, "{model:?}");
        assert_eq!(module.init_text, fake.init_text, "{model:?}");
        let names: Vec<_> = module.sites.iter().map(|site| module.functions[site.function].name()).collect();
        assert_eq!(names, ["open", "close", "init"], "{model:?}");
        assert_eq!(addresses(&module.sites), ["open", "close", "init"].map(|name| fake.entry_site(name)));
    }
}

#[test]
fn the_exits_of_a_module_come_from_its_table_of_returns() {
    let builder = KernelBuilder::linux();
    let kernel = builder.build();
    let mut memory = builder.memory(SLIDE);
    let fake = memory.load_module(0, "dummy", &["open"], &[]);
    let sections = Sections::read(&memory, kernel.arch().data_model(), fake.headers[0], fake.headers[1]).unwrap();
    let module = Module::read(&memory, &sections, &kernel, SLIDE).unwrap();
    assert_eq!(module.exits, [ExitSite { address: fake.exit_site("open"), is_return: true }]);
}

#[test]
fn tracepoint_has_its_static_branch_and_the_site_that_it_leads_to() {
    use guestgraph_fetch::Input;
    let kernel = KernelBuilder::linux().build();
    let tracepoints = kernel.tracepoints().unwrap();
    let fork = tracepoints.all.iter().find(|tracepoint| tracepoint.name == "sched:sched_process_fork").unwrap();
    let (branch, target) = tracepoint_sites(&kernel, "sched_process_fork");

    let switches = Vec::from_iter(tracepoints.probes.switches.iter().filter(|switch| fork.keys == [switch.key]));
    assert!(matches!(switches[..], [switch] if switch.address == branch), "{switches:?}");
    assert_eq!(switches[0].replacement, [0xe9, (target - branch - 5) as u8, 0, 0, 0]);
    let sites = Vec::from_iter(tracepoints.probes.sites.iter().filter(|site| site.tracepoint == fork.address));
    assert!(matches!(sites[..], [site] if site.site.address == target), "{sites:?}");
    assert_eq!(sites[0].words[1..3], [7, 6].map(|number| Some(Input::Register(number).into())));
}

#[test]
fn system_call_has_the_number_and_the_parameters_that_the_kernel_gives_it() {
    let kernel = KernelBuilder::linux().build();
    let syscalls = kernel.syscalls().unwrap();
    let mkdir = syscalls.entry(function_id(&kernel, SYSCALL_FUNCTION)).unwrap().syscall.as_ref().unwrap();
    assert_eq!((mkdir.name.as_str(), mkdir.number), ("mkdir", Some(MKDIR as u32)));
    let parameters =
        mkdir.parameters.iter().flatten().map(|parameter| format!("{} {}", parameter.type_name, parameter.name));
    assert_eq!(Vec::from_iter(parameters), ["const char * pathname", "umode_t mode"]);
    assert_eq!(syscalls.exits.as_ref().unwrap()[0].address, syscall_exit_site(&kernel));
}
