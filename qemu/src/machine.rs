//! Starting a machine, and running it to its end.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use guestgraph_plugin::protocol::{Channel, Config, Landmark, Reason, Resume};
use guestgraph_plugin::ring::{Parked, RING_WORDS, Rings};
use guestgraph_plugin::{Cpu, Ram};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::Value;

use crate::board::Board;
use crate::{Error, Launch, Process, Program, Vm, lock};

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));

/// The guest to boot, and the size of its machine.
pub struct Boot<'a> {
    /// The kind of its vCPUs.
    pub cpu: Cpu,
    /// A kernel in a format that QEMU loads for that kind.
    pub kernel: &'a [u8],
    /// The initramfs, which may be empty.
    pub initrd: &'a [u8],
    /// The kernel's command line.
    pub cmdline: &'a str,
    /// The number of vCPUs.
    pub cpus: u16,
    /// The bytes of RAM. A board that cannot have that many gets the next size up.
    pub memory: u64,
    /// The disks.
    pub disks: &'a [Disk],
    /// How many bytes may wait in each vCPU's ring, as far as it has room.
    pub ring_bytes: usize,
    /// See [`Config::kernel_start`].
    pub kernel_start: u64,
    /// See [`Config::landmark`].
    pub landmark: Option<Landmark>,
}

/// A raw image, and whether the guest is forbidden to write to it.
pub type Disk = (File, bool);

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The guest has powered off or reset its machine, or has told it of a panic.
    ByGuest,
    /// An x86 vCPU has reset the machine by a triple fault.
    TripleFault,
    /// QEMU has ended by itself.
    QemuEnded,
    /// [`Vm::stop`] was called.
    Requested,
}

/// Watches a running machine. The methods are called on several threads, concurrently.
pub trait Monitor: Sync {
    /// The guest sent a byte to its console.
    fn console(&self, byte: u8);

    /// This vCPU has stopped, and goes on when this returns. Returns whether it is to hit its probe again.
    fn stopped(&self, cpu: u16, reason: Reason, state: Parked) -> Result<bool, Error>;

    /// Runs on the thread of [`Machine::run`], first at the start. Returns the longest time until the next call.
    fn tick(&self) -> Result<Duration, Error>;
}

/// A QEMU that is ready to run its guest's first instruction.
pub struct Machine {
    vm: Arc<Vm>,
    process: Process,
    /// The end of this socket ends QEMU, which a confined process could not kill.
    control: UnixStream,
    vcpus: Vec<Channel>,
    replies: BufReader<File>,
    /// Only QEMU's log tells a triple fault from any other reset.
    log: File,
}

/// A file reads and writes with the system calls that a confined process may make.
fn as_file(socket: &UnixStream) -> io::Result<File> {
    Ok(OwnedFd::from(socket.try_clone()?).into())
}

fn zeros(len: u64) -> io::Result<File> {
    let file = Launch::anonymous_file(&[])?;
    file.set_len(len)?;
    Ok(file)
}

impl Machine {
    /// Starts QEMU, and has it load the guest. QEMU is killed when the thread that calls this ends.
    pub fn new(program: &Program, boot: &Boot<'_>) -> Result<Self, Error> {
        let mut machine = Self::spawn(program, boot).map_err(|cause| Error::System { what: "start QEMU", cause })?;
        // QEMU greets before it makes the machine, and answers a command only afterwards.
        machine.vm.command("qmp_capabilities");
        if !(&mut machine.replies).lines().map_while(Result::ok).any(|line| line.starts_with("{\"return\"")) {
            return Err(Error::Failed(machine.process.kill()));
        }
        Ok(machine)
    }

    fn spawn(program: &Program, boot: &Boot<'_>) -> io::Result<Self> {
        let board = Board::of(boot.cpu);
        let memory = boot.memory.next_multiple_of(board.memory_step);
        let (ram, rings) = (zeros(memory)?, zeros(Rings::file_len(boot.cpus))?);

        let mut launch = Launch::new(&program.path);
        let (control, control_number) = launch.socket()?;
        let (monitor, monitor_number) = launch.socket()?;
        let (console, console_number) = launch.socket()?;
        let (vcpus, sockets): (Vec<_>, _) = (0..boot.cpus).map(|_| launch.socket()).collect::<Result<_, _>>()?;
        let (plugin, ram_path) = (launch.file(PLUGIN)?, launch.path_of(&ram)?);
        let log = Launch::anonymous_file(&[])?;
        let log_path = launch.path_of(&log)?;
        launch
            .option("-d", "cpu_reset")
            .option("-D", log_path)
            .option("-machine", format!("{},memory-backend=ram", board.machine))
            .option("-action", "shutdown=pause,panic=pause")
            // With one thread for all vCPUs, one that waits for the recorder would stop the others.
            .option("-accel", "tcg,thread=multi")
            .option("-cpu", board.cpu)
            .option("-m", format!("{memory}B"))
            .option("-smp", boot.cpus.to_string())
            .option("-object", format!("memory-backend-file,id=ram,share=on,size={memory},mem-path={ram_path}"))
            .option("-plugin", format!("file={plugin},control={control_number}"))
            .option("-chardev", format!("socket,id=monitor,fd={monitor_number}"))
            .option("-mon", "monitor,mode=control")
            .option("-chardev", format!("socket,id=console,mux=on,fd={console_number}"))
            .option("-serial", "chardev:console")
            .linux(boot.kernel, boot.initrd, boot.cmdline)?;
        program.firmware.iter().for_each(|directory| _ = launch.option("-L", directory));
        boot.disks.iter().try_for_each(|(image, is_read_only)| launch.disk(image, *is_read_only))?;
        launch.command.arg("-S");

        let mut channel = Channel::new(control.try_clone()?);
        channel.send(&Config {
            cpu: boot.cpu,
            ram: launch.inherit(&ram)?,
            ram_regions: board.ram_regions(memory),
            rings: launch.inherit(&rings)?,
            ring_limit: (boot.ring_bytes / size_of::<u64>()).min(RING_WORDS) as u64,
            sockets,
            kernel_start: boot.kernel_start,
            landmark: boot.landmark,
        })?;
        console.set_nonblocking(true)?;
        let vm = Vm {
            cpu: boot.cpu,
            kernel_start: boot.kernel_start,
            ram: Ram::new(ram, board.ram_regions(memory))?,
            rings: Rings::new(rings)?,
            state: Mutex::default(),
            state_changed: Default::default(),
            control: Mutex::new(channel),
            monitor: Mutex::new(as_file(&monitor)?),
            console: as_file(&console)?,
            console_is_open: false.into(),
            last_states: Default::default(),
            disk_requests: (!boot.disks.is_empty()).then(AtomicU64::default),
            share_requests: 0.into(),
        };
        Ok(Self {
            vm: vm.into(),
            control,
            vcpus: vcpus.into_iter().map(Channel::new).collect(),
            replies: BufReader::new(as_file(&monitor)?),
            log,
            process: launch.spawn()?,
        })
    }

    /// The handle that other threads reach the machine through.
    pub fn vm(&self) -> &Arc<Vm> {
        &self.vm
    }

    /// Runs the guest until the machine stops. QEMU has ended when this returns.
    pub fn run(self, monitor: &impl Monitor) -> Result<Stop, Error> {
        let Self { vm, mut process, control, vcpus, replies, log } = self;
        let vm = &*vm;
        let stop = thread::scope(|scope| {
            let end_qemu = OnDrop(|| {
                vm.stop();
                _ = control.shutdown(std::net::Shutdown::Both);
            });
            scope.spawn(|| read_replies(vm, replies));
            scope.spawn(|| read_console(vm, monitor));
            let servers = Vec::from_iter(
                (0..).zip(vcpus).map(|(cpu, channel)| scope.spawn(move || serve_vcpu(vm, cpu, channel, monitor))),
            );
            vm.command("cont");
            let stop = supervise(vm, monitor);
            _ = vm.last_states.set((0..vm.rings().len() as u16).map(|cpu| vm.parked(cpu)).collect());
            drop(end_qemu);
            let join = |server: thread::ScopedJoinHandle<'_, _>| {
                server.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            servers.into_iter().try_for_each(join).and(stop)
        })?;
        match process.wait() {
            Ok(status) if stop == Stop::QemuEnded => Err(Error::Failed(format!(" ({status}){}", process.kill()))),
            _ if BufReader::new(log).lines().map_while(Result::ok).any(|line| line == "Triple fault") => {
                Ok(Stop::TripleFault)
            }
            _ => Ok(stop),
        }
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn supervise(vm: &Vm, monitor: &impl Monitor) -> Result<Stop, Error> {
    loop {
        if let Some(stop) = vm.wait_for_tick(monitor.tick()?) {
            return Ok(stop);
        }
    }
}

fn serve_vcpu(vm: &Vm, cpu: u16, mut channel: Channel, monitor: &impl Monitor) -> Result<(), Error> {
    while let Some((reason, parked)) = channel.receive::<Reason>().zip(vm.rings()[usize::from(cpu)].parked()) {
        // If the monitor fails or panics, the machine must not wait for this thread.
        let stop_machine = OnDrop(|| vm.stop());
        lock(&vm.state).waiting_vcpus += 1;
        let retry = reason == Reason::Gate || monitor.stopped(cpu, reason, parked)?;
        std::mem::forget(stop_machine);
        // A vCPU of a machine that has stopped gets no answer, and so runs no further.
        let Some(mut state) = vm.wait_at_gate() else { continue };
        state.waiting_vcpus -= 1;
        drop(state);
        // This fails only if QEMU has ended.
        _ = channel.send(&Resume { retry });
    }
    Ok(())
}

/// Passes on the console's output. Its end is QEMU's.
fn read_console(vm: &Vm, monitor: &impl Monitor) {
    let _end = OnDrop(|| vm.end(Stop::QemuEnded));
    let mut bytes = [0; 4096];
    loop {
        match (&vm.console).read(&mut bytes) {
            Ok(count @ 1..) => bytes[..count].iter().for_each(|&byte| monitor.console(byte)),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                _ = poll(&mut [PollFd::new(&vm.console, PollFlags::IN)], None);
            }
            _ => return,
        }
    }
}

/// Of all that QEMU's monitor says, only the guest's end and the statistics of the disks are of use.
fn read_replies(vm: &Vm, replies: BufReader<File>) {
    for reply in replies.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str::<Value>(&line).ok()) {
        if reply["event"] == "GUEST_PANICKED" || (reply["event"] == "SHUTDOWN" && reply["data"]["guest"] == true) {
            vm.end(Stop::ByGuest);
        }
        if let (Some(disks), Some(count)) = (reply["return"].as_array(), &vm.disk_requests) {
            let operations =
                disks.iter().flat_map(|disk| ["rd_operations", "wr_operations"].map(|name| &disk["stats"][name]));
            count.store(operations.filter_map(Value::as_u64).sum(), Ordering::Relaxed);
        }
    }
}
