//! What can be known about a guest without its help.
//!
//! ```
//! use guestgraph_guest::{Image, Kernel, builtin};
//!
//! let image = Image::parse(builtin::IMAGE.to_vec())?;
//! let kernel = Kernel::read(&image)?;
//! let traceable: Vec<&str> = kernel.sites().iter().map(|site| kernel.functions()[site.function].name()).collect();
//! assert!(traceable.contains(&"sys_read"));
//! # Ok::<(), guestgraph_guest::Error>(())
//! ```
//!
//! Addresses are those that the kernel was linked at, unless they say otherwise; KASLR moves them all by one slide.

#![forbid(unsafe_code)]

mod arch;
mod btf;
pub mod builtin;
pub mod command;
mod error;
mod functions;
mod image;
pub mod initramfs;
mod kallsyms;
mod kernel;
pub mod linux;
pub mod modules;
mod plumbing;
mod sites;
mod symbols;
pub mod tasks;

pub use arch::{RETURN, follows_call};
pub use error::Error;
pub use functions::{Function, FunctionId, Functions};
pub use image::Image;
pub use kernel::Kernel;
pub use plumbing::Plumbing;
pub use sites::{Exits, Prologue, Site};
