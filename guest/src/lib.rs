//! Reads what a tracer needs to know about a guest kernel, from its image and from its memory.
//!
//! ```no_run
//! use guestgraph_guest::{Capability, Image, Kernel};
//!
//! let image = Image::parse(std::fs::read("vmlinuz")?)?;
//! let kernel = Kernel::read(&image)?;
//! for site in kernel.sites() {
//!     println!("{:#x} {}", site.address, kernel.functions()[site.function].name());
//! }
//! if let Err(missing) = kernel.capabilities().check(Capability::Modules) {
//!     println!("{}; {}", missing.reason, missing.fix);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The crate opens no files. It works on the bytes that it is given.
//!
//! Addresses are those that the kernel was linked at, unless a comment says otherwise. KASLR moves them all by the
//! same distance, which is called the slide.
//!
//! Everything that differs by CPU is behind [`Arch`]. What a kernel supports, and why it does not support the rest, is
//! in [`Capabilities`].

#![forbid(unsafe_code)]

mod arch;
pub mod btf;
mod capabilities;
mod data_model;
mod detours;
mod error;
pub mod events;
mod functions;
mod hooks;
mod image;
mod inferred;
mod kallsyms;
mod kernel;
pub mod linux;
pub mod loaded;
mod memory;
mod module_file;
mod object_code;
pub mod printk;
mod sites;
mod special_code;
mod symbols;
pub mod tasks;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod types;
mod variables;
mod warnings;

pub use arch::{Arch, Architecture};
pub use capabilities::{Capabilities, Capability, Finding, Missing};
pub use data_model::{ByteOrder, DataModel};
pub use detours::{Detour, MovedInstruction, Springboard, Unprobeable};
pub use error::Error;
pub use functions::{Function, FunctionId, Functions, SourceFiles};
pub use guestgraph_wording::reword;
pub use hooks::{Hook, HookKind, HookSite};
pub use image::decompress::decompress;
pub use image::{Bundled, Image};
pub use kernel::{Kernel, Reading};
pub use memory::{Memory, MemoryReader};
pub use module_file::ModuleFile;
pub use object_code::{ObjectCode, Target};
pub use sites::{AddedSites, Exits, Probing, Prologue, Site};
pub use special_code::SpecialCode;
pub use types::{TypeError, Types};
pub use variables::{FlagNames, Variables};
pub use warnings::WarningTitles;
