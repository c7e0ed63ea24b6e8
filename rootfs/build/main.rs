//! Compiles the two programs that run inside guests: the built-in kernel, and the init of a generated initramfs.

mod cross;

use std::path::PathBuf;
use std::process::Command;

/// The built-in kernel is built as distributions build Linux, with NOP sites and with returns through a thunk.
const KERNEL_ARGUMENTS: &str =
    "@cflags -pg -mfentry -mrecord-mcount -mnop-mcount -mfunction-return=thunk-extern kernel.c";
/// The address of the mailbox is `Mailbox::ADDRESS`.
const INIT_ARGUMENTS: &str = "-std=gnu11 -Os -Wall -Wextra -Werror -ffreestanding -fno-pie -fno-stack-protector \
                              -nostdlib -static -no-pie -s -Wl,--section-start=.mailbox=0x10000000 -Iarch/x86_64 init.c";

fn out_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name)
}

/// Runs gcc in `directory` to make the file `output` in cargo's `OUT_DIR`. An error holds gcc's messages.
fn gcc(directory: &str, arguments: &str, output: &str) -> Result<(), String> {
    let mut command = Command::new("gcc");
    command.current_dir(directory).args(arguments.split_whitespace()).arg("-o").arg(out_path(output));
    let finished =
        command.output().map_err(|error| format!("cannot run gcc, which building guestgraph needs: {error}"))?;
    if !finished.status.success() {
        return Err(String::from_utf8_lossy(&finished.stderr).into());
    }
    Ok(())
}

fn compile() -> Result<(), String> {
    // BTF needs gcc 12. Without it the built-in kernel's tasks have no names.
    if gcc("toy", &format!("{KERNEL_ARGUMENTS} -gbtf"), "toy.elf").is_err() {
        gcc("toy", KERNEL_ARGUMENTS, "toy.elf")?;
    }
    gcc("init", INIT_ARGUMENTS, "init-x86_64")?;
    cross::TARGETS.into_iter().try_for_each(|target| {
        let path = out_path(&format!("init-{}", target.name));
        std::fs::write(path, cross::compile_init(target)?).map_err(|error| error.to_string())
    })
}

fn main() {
    println!("cargo::rerun-if-changed=toy");
    println!("cargo::rerun-if-changed=init");
    if let Err(messages) = compile() {
        panic!("{messages}");
    }
}
