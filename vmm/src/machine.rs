//! Building a machine, and running it to its end.

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Scope, ScopedJoinHandle};

use kvm_ioctls::{VcpuFd, VmFd};

use crate::arch::{self, boot};
use crate::devices::virtio::VirtioDevice;
use crate::devices::virtio::block::{Block, Disk};
use crate::devices::virtio::io_thread::IoThread;
use crate::devices::virtio::share::{Share, ShareDevice};
use crate::gate::Gate;
use crate::memory::Ram;
use crate::runner::Runner;
use crate::slots::MemorySlots;
use crate::{Error, Host, Monitor, Stop, Vm};

/// The most vCPUs that a machine can have.
pub const MAX_CPUS: u16 = 8;
/// The most disks that a machine can have.
pub const MAX_DISKS: usize = 4;
/// The most shares that a machine can have.
pub const MAX_SHARES: usize = arch::machine::MAX_VIRTIO_DEVICES - MAX_DISKS;

/// The guest to boot, and the size of its machine.
#[derive(Clone, Copy)]
pub struct Boot<'a> {
    /// A bzImage, or an ELF kernel whose entry point is a physical address.
    pub kernel: &'a [u8],
    /// The initramfs, which may be empty.
    pub initrd: &'a [u8],
    /// The kernel's command line.
    pub cmdline: &'a str,
    /// The number of vCPUs, from 1 to [`MAX_CPUS`].
    pub cpus: u16,
    /// The bytes of RAM, which must be whole pages.
    pub memory: u64,
}

/// A machine that is ready to run its guest's first instruction.
pub struct Machine {
    vcpus: Vec<VcpuFd>,
    /// A machine with no virtio device has no I/O thread.
    io_thread: Option<IoThread>,
    vm: Arc<Vm>,
}

impl Machine {
    /// Builds the machine and loads the guest.
    pub fn new(host: &Host, boot: &Boot<'_>, disks: Vec<Disk>, shares: Vec<Share>) -> Result<Self, Error> {
        if !(1..=MAX_CPUS).contains(&boot.cpus) || disks.len() > MAX_DISKS || shares.len() > MAX_SHARES {
            let limits = format!("it can have from 1 to {MAX_CPUS} vCPUs, {MAX_DISKS} disks and {MAX_SHARES} shares");
            return Err(Error::load(limits));
        }
        let fd = Arc::new(host.kvm.create_vm().map_err(Error::system("create a VM"))?);
        let ram = Ram::new(boot.memory)?;
        let memory_slots = MemorySlots::new(&fd, &ram, host.kvm.get_nr_memslots())?;
        arch::machine::create_kvm_devices(&fd)?;

        let mut vcpus = Vec::new();
        let mut duplicates = Vec::new();
        for index in 0..boot.cpus {
            let vcpu = fd.create_vcpu(index.into()).map_err(Error::system("create a vCPU"))?;
            arch::machine::configure_vcpu(&host.kvm, &vcpu, index, boot.cpus)?;
            duplicates.push(duplicate_vcpu(&fd, &vcpu)?);
            vcpus.push(vcpu);
        }

        let mut virtio_devices: Vec<Box<dyn VirtioDevice>> = Vec::new();
        let disk_requests = Arc::default();
        for disk in disks {
            virtio_devices.push(Box::new(Block::new(disk, Arc::clone(&disk_requests))?));
        }
        for share in shares {
            virtio_devices.push(Box::new(ShareDevice::new(share, Arc::clone(&disk_requests))));
        }
        boot::prepare(&ram, &vcpus[0], boot, virtio_devices.len())?;
        let (devices, queues) = arch::machine::attach_devices(&fd, &ram, virtio_devices)?;
        let io_thread = if queues.is_empty() { None } else { Some(IoThread::new(queues)?) };

        let vm = Vm {
            gate: Gate::new(duplicates)?,
            devices,
            memory_slots: Mutex::new(memory_slots),
            cpus: boot.cpus,
            disk_requests,
            prefaults_ram: false.into(),
            spare_vcpu: OnceLock::new(),
            fd,
            ram,
        };
        Ok(Self { vcpus, vm: Arc::new(vm), io_thread })
    }

    /// Gives the vCPUs a last-branch record, if the host has one. That cannot be done once they have run.
    pub fn enable_branch_records(&self, host: &Host) -> Result<(), Error> {
        self.vcpus.iter().try_for_each(|vcpu| arch::machine::enable_branch_records(&host.kvm, vcpu))
    }

    /// The handle that other threads reach the machine through.
    pub fn vm(&self) -> &Arc<Vm> {
        &self.vm
    }

    /// Runs each vCPU on a thread of its own, and the devices on one more, until the machine stops. Every request for a disk
    /// or a share that the guest has made is complete when this returns.
    pub fn run(self, monitor: &impl Monitor) -> Result<Stop, Error> {
        let vm = &*self.vm;
        thread::scope(|scope| {
            let io_stopper = self.io_thread.as_ref().map(IoThread::stopper);
            let mut io_thread = None;
            let mut vcpu_threads = Vec::new();
            let start_and_supervise = || {
                let _stop = StopOnDrop(vm);
                if let Some(io) = self.io_thread {
                    let thread = spawn(scope, vm, "io".into(), move || io.run());
                    io_thread = Some(thread.map_err(Error::system("start the I/O thread"))?);
                }
                for (index, fd) in (0..).zip(self.vcpus) {
                    let thread =
                        spawn(scope, vm, format!("vcpu{index}"), move || Runner { vm, index, fd, monitor }.run());
                    vcpu_threads.push(thread.map_err(Error::system("start a vCPU's thread"))?);
                }
                supervise(vm, monitor)
            };
            let stop = start_and_supervise();
            let vcpus_ended = vcpu_threads.into_iter().map(join).reduce(Result::and).unwrap_or(Ok(()));
            // The I/O thread is stopped last, when no vCPU can announce another request.
            drop(io_stopper);
            let io_ended = io_thread.map_or(Ok(()), join);
            vcpus_ended.and(io_ended).and(stop)
        })
    }
}

/// Calls [`Monitor::tick`] until the machine stops.
fn supervise(vm: &Vm, monitor: &impl Monitor) -> Result<Stop, Error> {
    loop {
        vm.gate.kick_stepped_vcpus();
        if let Some(stop) = vm.gate.wait_for_stop(monitor.tick(vm)?) {
            return Ok(stop);
        }
    }
}

type MachineThread<'scope> = ScopedJoinHandle<'scope, Result<(), Error>>;

/// Starts a thread whose end stops the machine.
fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    vm: &'scope Vm,
    name: String,
    work: impl FnOnce() -> Result<(), Error> + Send + 'scope,
) -> std::io::Result<MachineThread<'scope>> {
    thread::Builder::new().name(name).spawn_scoped(scope, move || {
        let _stop = StopOnDrop(vm);
        work()
    })
}

/// Waits for the thread, and passes on its panic if it had one.
fn join(thread: MachineThread<'_>) -> Result<(), Error> {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// However one of the machine's threads ends, the others must not wait for it.
struct StopOnDrop<'a>(&'a Vm);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn duplicate_vcpu(vm: &VmFd, vcpu: &VcpuFd) -> Result<VcpuFd, Error> {
    // SAFETY: `vcpu` keeps its descriptor open for the length of this borrow.
    let fd = unsafe { BorrowedFd::borrow_raw(vcpu.as_raw_fd()) };
    let fd = fd.try_clone_to_owned().map_err(Error::system("duplicate a vCPU's descriptor"))?;
    // SAFETY: the descriptor is a vCPU of this VM, and nothing else owns it.
    unsafe { vm.create_vcpu_from_rawfd(fd.into_raw_fd()) }.map_err(Error::system("map a vCPU's state"))
}
