//! Tests the tracer's rules against a scripted target, with no VM.
//!
//! Each test says what a synthetic kernel does, call by call, and then reads the trace back from its bytes. The script is
//! therefore the truth that the trace is compared with.

mod arming;
mod branches;
mod control;
mod events;
mod kexec;
mod modules;
mod names;
mod order;
mod patching;
mod plans;
mod programs;
mod script;
mod standby;
mod subtrees;
mod tasks;
mod values;
