//! Measures what tracing costs a guest.

use std::fs::File;

use serde::Deserialize;

use crate::samples::{Samples, print_row};
use crate::workdir::{REPOSITORY, TraceInfo, Workdir};

/// The loops of programs/load.c, in the order in which it prints their times.
pub const LOOPS: [&str; 3] = ["syscall loop", "pipe ping-pong", "fork/exec loop"];
/// How many iterations each of those loops makes in a round.
pub const ITERATIONS: &str = "6000 3000 15";
pub const RECORD: &str = "record -k vmlinuz --timeout 30m --copy load";
/// None of the workloads calls this function.
const NEVER_CALLED: &str = "-g __x64_sys_swapon";
const BOOTS: usize = 3;
/// The trace that [`record_everything`] writes.
pub const FULL_TRACE: &str = "all.trace";
/// In Bochs the cycle counter ticks once for each instruction, and an instruction takes this long.
const BOCHS_NANOS_PER_TICK: f64 = 2.0;
/// Each loop of programs/arch/hits.c makes this many VM exits.
const EXITS_PER_LOOP: f64 = 4000.0;

/// What the rounds of programs/load.c have measured.
#[derive(Default)]
struct Rounds {
    /// The nanoseconds that each of [`LOOPS`] took.
    loop_nanos: [Samples; LOOPS.len()],
    /// The ticks of the cycle counter that one system call took.
    syscall_ticks: Samples,
}

impl Rounds {
    fn parse(output: &str) -> Self {
        let mut rounds = Self::default();
        rounds.add(output);
        rounds
    }

    /// Adds the rounds in the `output` of one run, except for the first, which is a warm-up.
    fn add(&mut self, output: &str) {
        for line in output.lines().skip(1) {
            let mut numbers = line.split(' ').map(|word| word.parse::<f64>().unwrap());
            for nanos in &mut self.loop_nanos {
                nanos.push(numbers.next().unwrap());
            }
            self.syscall_ticks.push(numbers.next().unwrap());
        }
    }
}

/// Traces every call of the workloads into [`FULL_TRACE`], and returns their output.
pub fn record_everything(workdir: &Workdir) -> String {
    record_on_one_core(workdir, &format!("--engine inline -o {FULL_TRACE} -- ./load"))
}

/// With only one core, compressing and writing the trace take their time from the guest.
fn record_on_one_core(workdir: &Workdir, arguments: &str) -> String {
    workdir.shell(&format!("taskset 1 $G {RECORD} --host emulated {arguments} 4 {ITERATIONS}"))
}

/// Compares the time that the inline engine adds to each loop with the time that ftrace's function_graph adds.
pub fn overhead(workdir: &Workdir) {
    let mut untraced = Rounds::default();
    let mut ftrace = Rounds::default();
    let mut inline = Rounds::default();
    for _ in 0..BOOTS {
        inline.add(&record_everything(workdir));
        untraced.add(&record_on_one_core(workdir, "--engine none -- ./load"));
        ftrace.add(&record_on_one_core(workdir, "--engine none -- ./function_graph.sh ./load"));
    }
    for (index, name) in LOOPS.into_iter().enumerate() {
        let baseline = untraced.loop_nanos[index].median();
        let added_ms = |rounds: &Rounds| rounds.loop_nanos[index].map(|nanos| (nanos - baseline) / 1e6);
        let measure = format!("time added by inline, {name}");
        print_row(&measure, "ms", &added_ms(&inline), "function_graph", &added_ms(&ftrace));
    }
    let info = workdir.info(FULL_TRACE);
    println!("| VM exits for 10,000 calls, inline | {:.3} | | |", info.vm_exits / info.calls * 1e4);
}

/// Measures the size of traces, with their symbols and their index.
pub fn bytes_per_call(workdir: &Workdir) {
    let loops = format!("./load 4 {ITERATIONS}");
    let cases = [
        ("the three loops", 1, loops.clone()),
        ("the three loops on each of two vCPUs", 2, format!("sh -c '{loops} & {loops}; wait'")),
        ("1,000 forks and execs", 1, "./load 1 0 0 1000".into()),
    ];
    for host in ["emulated", "qemu"] {
        for (name, cpus, command) in &cases {
            workdir.shell(&format!("$G {RECORD} --host {host} --cpus {cpus} -o size.trace -- {command}"));
            let TraceInfo { calls, bytes, .. } = workdir.info("size.trace");
            println!("| {name}, `--host {host}` | {:.2} bytes a call | {:.1} M calls | |", bytes / calls, calls / 1e6);
        }
    }
}

/// Compares a hit of the breakpoint engine with a VM exit that does nothing.
pub fn breakpoint_hit(workdir: &Workdir) {
    workdir.shell(&format!(
        "here=$PWD; cd '{REPOSITORY}/rootfs/toy'; gcc @cflags -pg -mfentry -mrecord-mcount -mnop-mcount -gbtf \
         -mfunction-return=thunk-extern $here/arch/hits.c -o $here/hits"
    ));
    let kvm = std::env::var_os("GUESTGRAPH_KVM").unwrap_or("/dev/kvm".into());
    for host in ["native", "emulated"] {
        let measure = format!("one breakpoint hit, {host} host");
        if host == "native"
            && let Err(error) = File::options().read(true).write(true).open(&kvm)
        {
            println!("| {measure} | skipped, because {} cannot be opened: {error} | | |", kvm.display());
            continue;
        }
        let options = format!("--host {host} --cpus 1 --engine breakpoint -l do_nothing --timeout 5m");
        let output = workdir.shell(&format!("$G record -k hits --append scenario=hits {options}"));
        let ticks_per_exit = |label: &str| -> Samples {
            let loop_ticks = output.lines().filter_map(|line| line.strip_prefix(label)?.parse::<f64>().ok());
            // The first round is a warm-up.
            loop_ticks.skip(1).map(|ticks| ticks / EXITS_PER_LOOP).collect()
        };
        for (peer, label) in [("a bare exit", "bare: "), ("one with the call's own instructions", "called: ")] {
            print_row(&measure, "ticks", &ticks_per_exit("probed: "), peer, &ticks_per_exit(label));
        }
    }
}

/// Boots Bochs, and records there once with each of these lists of arguments. What they write to `out` is then in
/// `bochs/out`.
fn record_in_bochs(workdir: &Workdir, runs: &[String]) {
    let script: String =
        runs.iter().map(|arguments| format!("guestgraph {RECORD} --host native {arguments}\n")).collect();
    workdir.shell(&format!(
        "rm -rf bochs; mkdir bochs; cp -L vmlinuz load ./*.sh bochs; cd bochs
         '{REPOSITORY}/scripts/bochs' $G \"{script}\""
    ));
}

/// Measures what a root that is never called costs. This uses Bochs, because the emulated host's times vary by far more
/// than that.
pub fn never_called(workdir: &Workdir) {
    let arguments = |engine: &str, filter: &str| {
        format!("--engine {engine} {filter} -- sh -c 'sleep 6; ./load 10 {ITERATIONS}' >out/{engine}")
    };
    let runs = [arguments("none", ""), arguments("inline", NEVER_CALLED), arguments("breakpoint", NEVER_CALLED)];
    record_in_bochs(workdir, &runs);

    let rounds_of = |engine: &str| Rounds::parse(&workdir.shell(&format!("cat bochs/out/{engine}")));
    let untraced = rounds_of("none");
    for engine in ["inline", "breakpoint"] {
        let traced = rounds_of(engine);
        for (index, name) in LOOPS.into_iter().enumerate() {
            let micros = |rounds: &Rounds| rounds.loop_nanos[index].map(|nanos| nanos / 1e3);
            let measure = format!("`-g` never called, {engine}, {name}");
            print_row(&measure, "µs", &micros(&traced), "untraced", &micros(&untraced));
        }
    }
}

/// Counts the instructions that an event and a fetch add to a `stat`, which has one of each, and that two context switches add to
/// a round trip through pipes.
pub fn instructions_per_event(workdir: &Workdir) {
    const STATS: &str = "1010 0 0";
    /// Each has the guest's own event, our options for the same, and the iterations of the loops.
    const CASES: [(&str, &str, &str); 4] = [
        ("kmem:kmem_cache_alloc", "-n '*' -e kmem:kmem_cache_alloc", STATS),
        ("raw_syscalls:sys_enter", "-n '*' -e raw_syscalls:sys_enter", STATS),
        ("sched:sched_switch", "-n '*' -e sched:sched_switch", "0 1010 0"),
        ("kprobes:fetch", "-l generic_fillattr --fetch 'generic_fillattr:inode->i_sb->s_root->d_flags'", STATS),
    ];
    const ROUNDS: usize = 4;
    let load = |iterations: &str| format!("./load {ROUNDS} {iterations}");
    let theirs =
        CASES.map(|(event, _, iterations)| format!("{0}; ./tracefs_event.sh {event} {0}", load(iterations))).join("; ");
    let mut runs = vec![format!("--engine none --copy tracefs_event.sh -- sh -ec 'sleep 6; {theirs}' >out/theirs")];
    for (index, (_, options, iterations)) in CASES.iter().enumerate() {
        runs.push(format!(
            "--engine inline {options} -o out/{index}.trace -- sh -c 'sleep 6; {}' >out/{index}",
            load(iterations)
        ));
    }
    record_in_bochs(workdir, &runs);

    let ticks = |file: &str, part: usize| {
        let command = format!("tail -n +{} bochs/out/{file} | head -n {ROUNDS}", part * ROUNDS + 1);
        Rounds::parse(&workdir.shell(&command)).syscall_ticks
    };
    for (index, (event, ..)) in CASES.into_iter().enumerate() {
        let untraced = ticks("theirs", 2 * index).median();
        let added = |traced: Samples| traced.map(|ticks| ticks - untraced);
        let (ours, theirs) = (added(ticks(&index.to_string(), 0)), added(ticks("theirs", 2 * index + 1)));
        print_row(&format!("instructions added by `{event}`"), "", &ours, "the guest's own", &theirs);
        let trace = format!("bochs/out/{index}.trace");
        let hits = workdir.shell(&format!("$G dump {trace} | wc -l"));
        println!("| VM exits at probes, for {} of those | {} | | |", hits.trim(), workdir.info(&trace).vm_exits);
    }
}

/// The fields of a call in `guestgraph dump` that the figures use. A line for an event has only a depth.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    #[serde(rename = "fn")]
    function: String,
    depth: u32,
    dur_ns: f64,
    irq_ns: u64,
}

/// Counts the instructions that the inline engine adds to a call, and checks the durations that it reports.
pub fn instructions_per_call(workdir: &Workdir) {
    let load = "./load 4 101 0 0";
    let runs = [
        format!(
            "--engine none --copy function_graph.sh -- sh -c 'sleep 6; {load}; ./function_graph.sh {load}' >out/theirs"
        ),
        format!("--engine inline -o out/trace -- sh -c 'sleep 6; {load}' >out/ours"),
    ];
    record_in_bochs(workdir, &runs);
    let syscall_ticks = |command: &str| Rounds::parse(&workdir.shell(command)).syscall_ticks;
    let untraced = syscall_ticks("head -n 4 bochs/out/theirs");
    let ftrace = syscall_ticks("tail -n 4 bochs/out/theirs");
    let inline = syscall_ticks("cat bochs/out/ours");

    let dump = workdir.shell("$G dump bochs/out/trace --no-irqs -g x64_sys_call --comm load");
    let calls: Vec<Call> = dump.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut calls_per_stat = Samples::default();
    let mut uninterrupted_micros = Samples::default();
    for syscall in calls.chunk_by(|_, next| next.depth != 0) {
        if let [root, handler, ..] = syscall
            && handler.function == "__x64_sys_newstat"
        {
            calls_per_stat.push(syscall.len() as f64);
            if root.irq_ns == 0 {
                uninterrupted_micros.push(root.dur_ns / 1e3);
            }
        }
    }

    let added = |traced: &Samples| traced.map(|ticks| (ticks - untraced.median()) / calls_per_stat.median());
    print_row("instructions added to a call by inline", "", &added(&inline), "function_graph", &added(&ftrace));
    let untraced_micros = untraced.map(|ticks| ticks * BOCHS_NANOS_PER_TICK / 1e3);
    print_row("corrected duration of `stat`, inline", "µs", &uninterrupted_micros, "untraced", &untraced_micros);
}

/// Counts the instructions that the inline engine adds to a call on kernels with no sites, and on one that has them.
pub fn instructions_without_sites(workdir: &Workdir) {
    const BUILT: [&str; 2] = ["defconfig", "bare"];
    let mut script = String::new();
    for kernel in ["vmlinuz"].iter().chain(&BUILT) {
        let record = format!("guestgraph {} --host native", RECORD.replace("vmlinuz", kernel));
        for engine in ["none", "inline"] {
            let load = "sh -c 'sleep 6; ./load 4 101 0 0'";
            script += &format!("{record} --engine {engine} -o out/{kernel}.trace -- {load} >out/{kernel}.{engine}\n");
        }
    }
    workdir.shell(&format!(
        "rm -rf bochs; mkdir bochs; cp -L vmlinuz load bochs; cd bochs
         for name in {}; do cp \"$('{REPOSITORY}/scripts/build-kernel' $name)/arch/x86/boot/bzImage\" $name; done
         '{REPOSITORY}/scripts/bochs' $G \"{script}\"",
        BUILT.join(" ")
    ));
    let added = |kernel: &str| {
        let ticks = |engine| Rounds::parse(&workdir.shell(&format!("cat bochs/out/{kernel}.{engine}"))).syscall_ticks;
        let dump = workdir.shell(&format!("$G dump bochs/out/{kernel}.trace --no-irqs --comm load"));
        let calls: Vec<Call> = dump.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let stats = calls.chunk_by(|_, next| next.function != "__x64_sys_newstat");
        let (untraced, calls_per_stat) =
            (ticks("none").median(), Samples::from_iter(stats.map(|stat| stat.len() as f64)));
        ticks("inline").map(|ticks| (ticks - untraced) / calls_per_stat.median())
    };
    let with_sites = added("vmlinuz");
    for kernel in BUILT {
        print_row(
            &format!("instructions added to a call with no site, {kernel}"),
            "",
            &added(kernel),
            "with a site",
            &with_sites,
        );
    }
}
