//! The commands that a guest in QEMU can run, and what it cannot have.

use guestgraph::{CommandErrorKind, Error, Options, Recording};

use super::{Guest, on_every_guest};
use crate::graph::named;
use crate::harness::{Desk, run};

fn dynamic_program_runs_under_its_root_with_a_share(guest: &Guest) {
    let desk = Desk::new();
    guest.compile(&desk, "steps", "");
    let libraries = format!("/usr/{}-linux-gnu", guest.compiler);
    if guest.architecture != "x86_64" {
        guest.record(&desk, "", "pid").exits(125).says("link it with -static");
        desk.shell(&format!("mkdir -p root/bin; cp -r {libraries}/lib root; ln -s lib root/lib64; cp steps root/bin"));
    }
    let (root, program) = if guest.architecture == "x86_64" { ("/", "./steps") } else { ("root", "steps") };
    desk.write("shared/from-host", "the host's text\n");
    let mut recorder = desk
        .recorder(&guest.kernel, &format!("--host qemu --root {root} --share shared:/mnt -l vfs_mkdir -- {program}"));
    let steps = ["cat /mnt/from-host", "write /mnt/from-guest the guest's text", "mkdir /private", "cat /absent"];
    assert_eq!(run(recorder.args(steps)).exits(4).says("No such file").stdout, "the host's text\n");
    assert_eq!(desk.shell("cat shared/from-guest"), "the guest's text");
    assert!(!desk.path("root/private").exists() && !named(&desk.calls(), "vfs_mkdir").is_empty());
}
on_every_guest!(dynamic_program_runs_under_its_root_with_a_share);

#[test]
fn guest_has_a_disk_and_a_terminal_and_the_hosts_time() {
    let guest = Guest::new("6.1-arm64");
    let desk = Desk::new();
    desk.shell(&format!("mke2fs -q -t ext4 disk 16M; cp '{}/busybox' .", crate::kernels::tree(&guest.kernel)));
    let script = "tty; mount -t ext4 /dev/vda /mnt; mkdir /mnt/made; date +%Y";
    let output = run(desk.recorder(&guest.kernel, "--tty --disk disk -l ext4_mkdir -- ./busybox sh -ec").arg(script))
        .exits(0)
        .stdout;
    assert_eq!(output, format!("/dev/pts/0\r\n{}\r\n", desk.shell("date -u +%Y").trim()));
    assert_eq!(desk.calls().len(), 1);
    assert!(desk.shell("PATH=$PATH:/sbin; e2fsck -fn disk >&2; debugfs -R ls disk").contains("made"));
}

#[test]
fn program_for_another_cpu_is_refused_before_anything_boots() {
    let (little, arm64) = (Guest::new("6.1-ppc64le"), Guest::new("6.1-arm64"));
    let desk = arm64.desk();
    desk.script("script", "#!/bin/sh\n");
    desk.record(&little.kernel, "-- true").exits(125).says("is a program for x86_64, and the kernel is for ppc64le");
    desk.record(&little.kernel, "--root / -- ./script").exits(125).says("/bin/sh is a program for x86_64");
    little.record(&desk, "", "pid").exits(125).says("is a program for arm64");
    Guest::new("6.12").record(&desk, "", "pid").exits(125).says("and the kernel is for x86_64");
    assert!(!desk.path("guestgraph.trace").exists());

    let mut options = Options::new(&arm64.kernel);
    options.command.push("true".into());
    let error = Recording::prepare(&options).err().unwrap();
    assert!(matches!(&error, Error::Command(cause) if cause.kind == CommandErrorKind::WrongArchitecture), "{error}");
}

#[test]
fn what_qemu_cannot_give_is_refused_with_the_reason() {
    let guest = Guest::new("6.1-arm64");
    let desk = guest.desk();
    guest.record(&desk, "--host native", "pid").exits(2).says("use --host qemu");
    guest.record(&desk, "--engine breakpoint", "pid").exits(2).says("puts no breakpoints");
    guest.record(&desk, "--branches lbr", "pid").exits(125).says("use step");
    desk.record("builtin", "--host qemu").exits(125).says("only Linux");
    let mut recorder = guest.recorder(&desk, "", "pid");
    run(recorder.env("PATH", "/absent").env("XDG_CACHE_HOME", "/absent")).exits(125).says("install QEMU 9.2 or later");
    assert!(!desk.path("guestgraph.trace").exists());
}
