//! The messages between the recorder and the plugin.
//!
//! The control socket carries a [`Config`], and then lists of [`Change`]s, each of which is answered with [`Applied`]. Each
//! vCPU has a socket too, on which it sends the [`Reason`] why it has stopped, and waits for its [`Resume`].

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::{OwnedFd, RawFd};

use guestgraph_fetch::{Input, Program};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Cpu, Mmu, RamRegion};

/// A request of the guest's init has this as its fifth argument.
pub const REQUEST_KEY: u64 = 0x6772_6571;

/// One end of a socket.
pub struct Channel(BufReader<File>);

impl Channel {
    /// Takes the socket.
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(socket.into().into()))
    }

    /// Sends a message.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all(&postcard::to_stdvec(message).map_err(io::Error::other)?)
    }

    /// Waits for a message. Returns `None` once the other end has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        postcard::from_io((&mut self.0, &mut [])).ok().map(|(message, _)| message)
    }
}

/// What the plugin starts with. QEMU has inherited the descriptors.
#[derive(Serialize, Deserialize)]
pub struct Config {
    /// The guest's CPU.
    pub cpu: Cpu,
    /// The file that holds the guest's RAM.
    pub ram: RawFd,
    /// Where the guest sees the parts of that file.
    pub ram_regions: Vec<RamRegion>,
    /// The file that holds the rings.
    pub rings: RawFd,
    /// How many words may wait in a ring.
    pub ring_limit: u64,
    /// The socket of each vCPU.
    pub sockets: Vec<RawFd>,
    /// The lowest address of kernel code.
    pub kernel_start: u64,
    /// An instruction that the kernel runs early. Until [`Change::Start`], each that may be that one is reported.
    pub landmark: Option<Landmark>,
}

/// An address that KASLR may have moved.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Landmark {
    /// The link address.
    pub address: u64,
    /// The bits of it that stay as they are.
    pub fixed_bits: u64,
}

/// How the plugin finds the task that a vCPU is running.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tasks {
    /// This emits the address of the task, the base of its stack and the top of the vCPU's interrupt stack, and then the
    /// addresses of the pid, of the name and of the preempt count.
    pub program: Program,
    /// The size of a task's stack.
    pub stack_size: u64,
}

/// What a probe reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeKind {
    /// A function is entered. Its prologue has not begun.
    Entry,
    /// Any return in the kernel is taken. The probe's address means nothing.
    EveryReturn,
    /// Any other instruction is about to run.
    Inside,
}

/// How an armed probe reports a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// It stops its vCPU.
    Trap,
    /// It writes a record, with what the recipe of this number fetches.
    Buffered(u16),
}

/// A word that a probe fetches without a program.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Word {
    /// One of a program's inputs.
    Input(Input),
    /// The address of the instruction.
    Site,
}

/// What a probe fetches.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recipe {
    /// These come first in the record.
    pub words: Vec<Word>,
    /// What these emit follows.
    pub programs: Vec<Program>,
    /// Whether every vCPU has to look for its task again, because a stack may have passed to a new one.
    pub rereads_task: bool,
}

/// A change that the recorder makes.
#[derive(Serialize, Deserialize)]
pub enum Change {
    /// The kernel has been found, and probes may follow.
    Start(Mmu, Option<Tasks>),
    /// The recipe that has the next number, counting from 0.
    AddRecipe(Recipe),
    /// A probe with this id, at this address. It is not armed.
    AddProbe(u32, u64, ProbeKind),
    /// The probe is gone, and its id may be used again.
    RemoveProbe(u32),
    /// The probe is armed in this form, or is disarmed.
    SetProbe(u32, Option<Form>),
    /// The branches of this vCPU are recorded, or no longer are.
    SetStepping(u16, bool),
    /// The recorder has written to the guest's text.
    TextChanged,
}

/// The answer to a list of [`Change`]s.
#[derive(Serialize, Deserialize)]
pub struct Applied {
    /// Whether some of them take effect only once QEMU has dropped its translations. That can be asked for only on a vCPU's
    /// thread, so it is done when one next resumes, wakes or translates.
    pub needs_flush: bool,
}

/// Why a vCPU has stopped. Its ring has its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// It has reached a probe while the gate is closed.
    Gate,
    /// Its ring has no room.
    RingFull,
    /// It is about to run an instruction that may be the [`Config::landmark`].
    Landmark,
    /// It has reached the probe with this id, which is a trap.
    Probe(u32),
    /// The guest's init has a request.
    Request,
}

/// The answer to a vCPU that has stopped.
#[derive(Serialize, Deserialize)]
pub struct Resume {
    /// Whether the vCPU is to hit its probe again, in whichever form that has now.
    pub retry: bool,
}
