//! What a session needs of the machine that runs its guest, which is either our own VMM or QEMU.

use std::io;
use std::time::{Duration, Instant};

use guestgraph_rootfs::command::Buffer;
use guestgraph_tracer::{Setup, Target, Tracer};

use crate::Error;
use crate::branch_tracers::VcpuTracers;
use crate::plan::TracingPlan;

/// What any thread can do to a running machine. `guestgraph_vmm::Vm` describes each method.
pub trait Controls: Send + Sync {
    fn stop(&self);
    fn has_stopped(&self) -> bool;
    fn request_tick(&self);
    fn set_held(&self, is_held: bool);
    fn is_held(&self) -> bool;
    fn set_throttled(&self, is_throttled: bool);
    fn disk_requests(&self) -> u64;
    fn send_console_input(&self, bytes: &[u8]) -> usize;
    fn send_sysrq(&self, key: u8) -> bool;
    fn console_is_open(&self) -> bool;
}

/// Implements [`Controls`] for a type that has methods of the same names.
macro_rules! forward_controls {
    ($vm:ty) => {
        forward_controls!($vm:
            stop(); has_stopped() -> bool; request_tick(); set_held(is_held: bool); is_held() -> bool;
            set_throttled(is_throttled: bool); disk_requests() -> u64; send_console_input(bytes: &[u8]) -> usize;
            send_sysrq(key: u8) -> bool; console_is_open() -> bool;
        );
    };
    ($vm:ty: $($name:ident($($argument:ident: $kind:ty)?) $(-> $result:ty)?;)*) => {
        impl Controls for $vm {
            $(fn $name(&self $(, $argument: $kind)?) $(-> $result)? {
                <$vm>::$name(self $(, $argument)?)
            })*
        }
    };
}

forward_controls!(guestgraph_vmm::Vm);
forward_controls!(guestgraph_qemu::Vm);

/// The memory of the process that has made a request of the host.
pub trait Caller {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;
    fn write(&self, address: u64, bytes: &[u8]) -> Option<()>;

    fn read_buffer(&self, buffer: Buffer) -> Option<Vec<u8>> {
        let mut bytes = vec![0; buffer.len];
        self.read(buffer.address, &mut bytes).map(|()| bytes)
    }
}

/// What a one-shot trap in a booting Linux is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Recording begins. A guest that has a command needs this only for its boot, since its init says when that starts.
    Begin,
    /// The first module is being loaded, and recording has not begun. The tracer has to watch that from standby.
    FirstModule,
}

/// The part of a recording's lifecycle that depends on the machine.
pub trait Backend<'a>: Send {
    type Error: Into<Error>;
    type Target: Target<Error = Self::Error, BranchTracers = VcpuTracers> + Send;

    /// Returns the error for a request to the host's kernel that has failed.
    fn system_error(what: &'static str, cause: io::Error) -> Self::Error;

    fn pause(&self) -> <Self::Target as Target>::Pause;

    /// Returns what a tracer is made from. It fails if the running kernel has not been found. The trace's times count from `epoch`.
    fn make_target(&self, tracing: &'a TracingPlan, epoch: Instant) -> Result<(Self::Target, Setup<'a>), Self::Error>;

    /// Takes out a trap that is no longer needed.
    fn remove_tripwire(&mut self, _: Purpose, _: Option<&mut Tracer<'a, Self::Target>>) {}

    /// Arms the first probes, while the machine is paused.
    fn start(&self, tracer: &mut Tracer<'a, Self::Target>, _: &TracingPlan) -> Result<(), Self::Error> {
        tracer.begin()
    }

    /// Does the work that no stop prompts. Says how soon this should be called again, if sooner than usual.
    fn tick(tracer: &mut Tracer<'a, Self::Target>) -> Result<Option<Duration>, Self::Error>;

    /// Takes what a drain has to leave in the rings for as long as the machine runs.
    fn drain_for_good(_: &mut Tracer<'a, Self::Target>) {}
}
