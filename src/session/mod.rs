//! One run on a KVM that this process has open, from boot to the finished trace.

mod command;
mod console;
mod controller;
mod recorder;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use guestgraph_graph::{End, Writer};
use guestgraph_guest::command::{REQUEST_PORT, Request};
use guestgraph_vmm::{self as vmm, Boot, Host, Machine, Monitor, PhysAddr, Speed, Step, Stop, Vcpu, Vm};

use self::command::Command;
use self::console::Console;
use self::controller::{Controller, Sources};
use self::recorder::Recorder;
use crate::control::Inbox;
use crate::plan::Plan;
use crate::{Error, Outcome, Streams};

/// How soon Ctrl-C and the time limit are noticed.
const POLL: Duration = Duration::from_millis(50);

/// A panic on one thread ends the run, and is passed on when that thread is joined.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Session<'a> {
    /// One lock for all vCPUs, which puts their events in one order. Nothing that can block on the user's streams
    /// holds it.
    recorder: Mutex<Recorder<'a>>,
    console: Mutex<Console>,
    command: Option<Command>,
    deadline: Option<Instant>,
    interrupt: Arc<AtomicBool>,
    /// Why we stopped the machine, if we did, and the command's exit status.
    verdict: OnceLock<(End, Option<u8>)>,
}

pub fn run(plan: &Plan, host: &Host, speed: Speed, streams: Streams, inbox: Option<&Inbox>) -> Result<Outcome, Error> {
    let Streams { trace, stdout, stderr, mut notices, stdin, interrupt } = streams;
    let mut sources = Sources::new(plan, host, speed);
    let launch = sources.for_launch(&mut notices)?;
    let (cmdline, cpus) = (&plan.header.cmdline, plan.header.cpus);
    let boot = Boot { kernel: &plan.image, initrd: &plan.initrd, cmdline, cpus, memory: plan.memory };
    let machine = Machine::new(host, &boot)?;
    if plan.may_branch() {
        machine.offer_lbr(host);
    }
    let (vm, (on_begin, begun)) = (&machine.vm().clone(), channel());
    let open_trace = || Writer::new(trace, &plan.header).map_err(Error::Trace);
    let recorder = Recorder::new(plan, vm, speed, plan.may_branch().then_some(on_begin), open_trace)?;

    let (console, command) = if plan.has_command() {
        let stderr = command::Shared::new(stderr);
        let copy = plan.verbose.then(|| Box::new(stderr.clone()) as _);
        (Console::copying_lines(copy), Some(Command::new(vm, stdin, command::Shared::new(stdout), stderr)))
    } else {
        (Console::attached(vm, plan.is_linux(), stdin, stdout), None)
    };
    let deadline = plan.timeout.and_then(|timeout| recorder.started().checked_add(timeout));
    let (recorder, console) = (Mutex::new(recorder), Mutex::new(console));
    let session = Session { recorder, console, command, deadline, interrupt, verdict: OnceLock::new() };

    let controller = Controller { session: &session, vm, sources, held: plan.hold };
    let stop = thread::scope(|scope| {
        let control =
            move || begun.recv().map_or(Ok(()), |()| controller.run(launch, inbox)).inspect_err(|_| _ = vm.stop());
        let controller = scope.spawn(control);
        // Even after a panic, or the scope would wait for the controller for ever.
        let stop = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| machine.run(&session)));
        lock(&session.recorder).give_up_beginning();
        inbox.into_iter().for_each(Inbox::close);
        let (stop, controlled) = stop
            .and_then(|stop| Ok((stop, controller.join()?)))
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        controlled.and(stop.map_err(Error::from))
    });

    let mut recorder = session.recorder.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut console = session.console.into_inner().unwrap_or_else(PoisonError::into_inner);
    if let Some(line) = console.end_line() {
        recorder.log(line);
    }
    let (end, exit_status) = match stop {
        Ok(Stop::Requested) => session.verdict.into_inner().unwrap_or_default(),
        Ok(Stop::Reset | Stop::TripleFault) if console.saw_panic() => (End::Panic, None),
        Ok(Stop::PowerOff | Stop::Reset) => (End::Poweroff, None),
        Ok(Stop::TripleFault) => (End::Crash, None),
        Err(_) => (End::Unknown, None),
    };
    let outcome = recorder.finish(end, exit_status);
    stop?;
    Ok(console.explain(outcome?))
}

impl Session<'_> {
    fn end(&self, vm: &Vm, end: End, exit_status: Option<u8>) {
        self.verdict.get_or_init(|| (end, exit_status));
        vm.stop();
    }

    fn serve(&self, command: &Command, vcpu: &mut Vcpu<'_>) -> Result<(), vmm::Error> {
        let [what, address, number] = vcpu.arguments();
        let answer = match Request::decode(what, address, number) {
            Some(Request::Start) => return lock(&self.recorder).begin(),
            Some(Request::Stop) => {
                lock(&self.recorder).end()?;
                None
            }
            Some(Request::Exit(status)) => {
                self.end(vcpu.vm(), End::Exit, Some(status));
                None
            }
            Some(Request::Stdout(buffer)) => command.stdout.relay(vcpu, buffer),
            Some(Request::Stderr(buffer)) => command.stderr.relay(vcpu, buffer),
            Some(Request::Stdin(buffer)) => command.supply_input(vcpu, buffer),
            None => None,
        };
        vcpu.set_result(answer.map_or(u64::MAX, |count| count as u64));
        Ok(())
    }
}

impl Monitor for Session<'_> {
    fn console(&self, byte: u8) {
        let line = lock(&self.console).put(byte);
        if let Some(line) = line {
            lock(&self.recorder).log(line);
        }
    }

    fn port_write(&self, vcpu: &mut Vcpu<'_>, port: u16) -> Result<(), vmm::Error> {
        match &self.command {
            Some(command) if port == REQUEST_PORT => self.serve(command, vcpu),
            _ => lock(&self.recorder).port_write(vcpu, port),
        }
    }

    fn memory_write(&self, _: &Vcpu<'_>, address: PhysAddr, bytes: &[u8]) -> Result<(), vmm::Error> {
        lock(&self.recorder).memory_write(address, bytes)
    }

    fn stepped(&self, vcpu: &Vcpu<'_>, step: Step) -> Result<(), vmm::Error> {
        lock(&self.recorder).stepped(vcpu, step)
    }

    fn woken(&self, _: &Vm, cpu: u16) -> Result<(), vmm::Error> {
        lock(&self.recorder).woken(cpu)
    }

    fn msr_write(&self, vcpu: &mut Vcpu<'_>, index: u32, value: u64) -> Result<(), vmm::Error> {
        lock(&self.recorder).msr_write(vcpu, index, value)
    }

    fn tick(&self, vm: &Vm) -> Result<Duration, vmm::Error> {
        let left = self.deadline.map_or(POLL, |deadline| deadline.saturating_duration_since(Instant::now()));
        if self.interrupt.load(Ordering::Relaxed) {
            self.end(vm, End::Interrupted, None);
        } else if left.is_zero() {
            self.end(vm, End::Timeout, None);
        }
        Ok(lock(&self.recorder).tick()?.unwrap_or(POLL).min(left).min(POLL))
    }
}
