//! Measures the way from the inline engine's rings to a file, natively, with what Linux has written to such a ring.

// The scripted target has more than this needs.
#[allow(dead_code)]
#[path = "../../record/tests/rings/offline.rs"]
mod offline;

use std::fs::File;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use guestgraph::{Copied, Disk, Engine, HostChoice, Options, Recording, Streams};
use guestgraph_graph::{Header, Writer};
use guestgraph_guest::{Image, Kernel};
use guestgraph_vmm::arch::{tsc_khz, tsc_resolution};
use guestgraph_vmm::inline::Costs;
use guestgraph_vmm::inline::testing::{Shape, UnitWords, capture_with};
use rustix::thread::{CpuSet, Pid, sched_setaffinity};

use self::offline::{Plan, Recorder};
use crate::samples::{Samples, print_row};
use crate::workdir::{REPOSITORY, Workdir};

/// The arguments that make this program run [`capture`] and [`drain`], as processes of their own.
pub const CAPTURE_COMMAND: &str = "capture";
pub const DRAIN_COMMAND: &str = "drain-captured";

/// The units of the captured ring. The guest has it as a disk, which is how the emulated host gets it.
const CAPTURE: &str = "ring.bin";
const CAPTURE_BYTES: u64 = 1 << 30;

const RELEASE: &str = "dcedff7";
const RUNS: usize = 9;

/// A ring is as large as each of two vCPUs gets, and is drained when it is half full.
const RING_UNITS: u32 = 64 << 10;

/// A greater commit word than this is that of an event, and a lesser one that of fetched words.
const MAX_COMMIT_OF_WORDS: u64 = 1 << 32;
/// The commit words of the two units of a context: a task's address, pid and stack, and then its name and the interrupt stack.
const TASK_UNIT: u64 = 1;
const NAME_UNIT: u64 = 2;

/// The second vCPU gets the same events as the first, with this bit flipped in the addresses of its tasks and stacks.
const SECOND_VCPU_BIT: u64 = 1 << 40;

/// Makes this program copy the ring to the guest's disk, if it has been started as the emulated host.
pub fn capture_if_in_emulated_host() {
    static DISK: LazyLock<File> = LazyLock::new(|| File::options().write(true).open("/dev/vda").unwrap());
    if std::process::id() == 1 {
        capture_with(|units| {
            let bytes = Vec::from_iter(units.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
            (&*DISK).write_all(&bytes).and_then(|()| DISK.sync_data()).unwrap();
        });
    }
}

/// Records two rounds of the three loops.
pub fn capture() {
    File::create(CAPTURE).unwrap().set_len(CAPTURE_BYTES).unwrap();
    let mut options = Options::new("vmlinuz");
    (options.host, options.engine, options.cpus) = (HostChoice::Emulated, Engine::Inline, Some(1));
    options.timeout = Some(Duration::from_secs(1800));
    options.append.push("nokaslr".into());
    options.disks.push(Disk::new(CAPTURE));
    options.copies.push(Copied { source: "load".into(), destination: None });
    options.command = "./load 2".split(' ').chain(crate::guests::ITERATIONS.split(' ')).map(Into::into).collect();
    Recording::prepare(&options).unwrap().run(Streams::new(io::sink())).unwrap();

    let bytes = std::fs::read(CAPTURE).unwrap();
    let units = bytes.chunks(size_of::<UnitWords>()).take_while(|unit| unit.iter().any(|&byte| byte != 0));
    std::fs::write(CAPTURE, &bytes[..units.map(<[u8]>::len).sum()]).unwrap();
}

/// Returns the captured units, with their ticks counted from just before the first event.
fn captured_units() -> Vec<UnitWords> {
    let bytes = std::fs::read(CAPTURE).unwrap();
    let (words, _) = bytes.as_chunks();
    let mut units = Vec::from_iter(words.as_chunks().0.iter().map(|unit: &[_; 4]| unit.map(u64::from_le_bytes)));
    let mut origin = None;
    for [_, ticks, ..] in units.iter_mut().filter(|[commit, ..]| *commit > MAX_COMMIT_OF_WORDS) {
        *ticks -= *origin.get_or_insert(*ticks - 1_000_000_000);
    }
    units
}

fn on_second_vcpu([commit, first, second, third]: UnitWords) -> UnitWords {
    let moved = |address: u64| address ^ SECOND_VCPU_BIT;
    match commit {
        TASK_UNIT => [commit, moved(first), second, moved(third)],
        NAME_UNIT => [commit, first, second, moved(third)],
        _ => [moved(commit), first, second, third],
    }
}

/// rustix has this call too, but its way to the vDSO crashes under callgrind.
fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) }, 0);
    Duration::new(time.tv_sec.try_into().unwrap(), time.tv_nsec.try_into().unwrap())
}

fn pin(thread: Option<Pid>, core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(thread, &cores).unwrap();
}

/// Gives each vCPU's thread a core of its own. Some schedulers would leave both on one, since each runs for under a millisecond.
fn pin_drain_threads() {
    for thread in std::fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap) {
        if let Some(cpu) = std::fs::read_to_string(thread.path().join("comm")).unwrap().trim().strip_prefix("drain") {
            pin(Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap()), cpu.parse().unwrap());
        }
    }
}

/// Drains the captured units into a file, once for each of these vCPUs. Prints the calls, and the nanoseconds that this took without
/// the filling of the rings.
pub fn drain(cpus: u16) {
    let plan = Plan::new(Kernel::read(&Image::parse(std::fs::read("vmlinuz").unwrap()).unwrap()).unwrap());
    let khz = tsc_khz();
    let time_unit = tsc_resolution(khz);
    let writer = Writer::new(File::create("drained.trace").unwrap(), &Header { cpus, ..Header::default() }).unwrap();
    let mut costs = Costs::default();
    (costs.entry, costs.exit, costs.word) = (15, 10, 1);
    let mut recorder =
        Recorder::new(&plan, Shape { cpus, units: RING_UNITS, khz: khz as u32, time_unit }, costs, writer);
    let units = captured_units();

    pin_drain_threads();
    let mut order = Vec::from_iter(0..cpus);
    let (began, mut filling) = (Instant::now(), Duration::ZERO);
    for batch in units.chunks(RING_UNITS as usize / 2) {
        let before = thread_time();
        // As with one vCPU, a ring is filled on the core that drains it.
        for &cpu in &order {
            pin(None, cpu.into());
            batch.iter().for_each(|&unit| recorder.push(cpu, if cpu == 0 { unit } else { on_second_vcpu(unit) }));
        }
        order.reverse();
        filling += thread_time() - before;
        recorder.drain();
    }
    let calls = recorder.finish();
    println!("{calls} {}", (began.elapsed() - filling).as_nanos());
}

/// Builds the first release with a patch that gives it the same command, and returns its binary.
fn build_release(workdir: &Workdir) -> String {
    let binary = workdir.shell(&format!(
        "tree=${{XDG_CACHE_HOME:-$HOME/.cache}}/guestgraph/{RELEASE}; mkdir -p \"$tree\"; cd \"$tree\"
         git -C '{REPOSITORY}' archive {RELEASE} | tar -x
         patch -s -p1 <'{REPOSITORY}/benches/figures/programs/{RELEASE}.patch'
         cargo build --quiet --release --locked --target-dir target; echo \"$tree/target/release/guestgraph\""
    ));
    binary.trim().into()
}

/// Compares draining on one core with the first release's, and with draining two vCPUs on two cores.
pub fn against_release(workdir: &Workdir) {
    let this_program = std::env::current_exe().unwrap().display().to_string();
    workdir.shell(&format!("'{this_program}' {CAPTURE_COMMAND}"));
    // The release cannot make its tracer without a machine.
    let release = File::options().read(true).write(true).open("/dev/kvm").map(|_| build_release(workdir));

    let nanos_per_call = |cores: &str, program: &str, cpus: u16| {
        let output = workdir.shell(&format!("taskset -c {cores} '{program}' {DRAIN_COMMAND} {cpus}"));
        let (calls, nanos) = output.trim().split_once(' ').unwrap();
        let calls: f64 = calls.parse().unwrap();
        assert_eq!(workdir.info("drained.trace").calls, calls);
        nanos.parse::<f64>().unwrap() / calls
    };
    let [mut one, mut two, mut released_one, mut released_two] = [(); 4].map(|()| Samples::default());
    for _ in 0..RUNS {
        one.push(nanos_per_call("0", &this_program, 1));
        two.push(nanos_per_call("0,1", &this_program, 2));
        if let Ok(release) = &release {
            released_one.push(nanos_per_call("0", release, 1));
            released_two.push(nanos_per_call("0,1", release, 2));
        }
    }

    print_row("draining to a file, two vCPUs on two cores", "ns a call", &two, "one on one", &one);
    match release {
        Ok(_) => {
            print_row("draining to a file, one vCPU on one core", "ns a call", &one, RELEASE, &released_one);
            print_row("draining to a file, two vCPUs on two cores", "ns a call", &two, RELEASE, &released_two);
        }
        Err(error) => println!("| draining by {RELEASE} | skipped, because /dev/kvm cannot be opened: {error} | | |"),
    }
}
