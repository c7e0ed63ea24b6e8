//! Each mistake is reported with its cause and its fix, and nothing is booted or written.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use guestgraph::Error;
use guestgraph::bts::{self, Source};
use guestgraph::control::Control;

use crate::harness::{BINARY, Desk, NO_DETOURS, run};
use crate::images::bzimage;
use crate::kernels::debian;

/// Checks that `command` exits with `status` and says all of `words`, and that it makes no output and no trace.
#[track_caller]
fn refuses(desk: &Desk, command: &mut Command, status: i32, words: &[&str]) {
    let mut finished = run(command).exits(status);
    for phrase in words {
        finished = finished.says(phrase);
    }
    assert_eq!(finished.stdout, "");
    assert!(!desk.path("guestgraph.trace").exists());
}

#[test]
fn no_kvm() {
    let desk = Desk::new();
    let recorder = |options| {
        let mut command = desk.recorder("builtin", options);
        command.env("GUESTGRAPH_KVM", "/dev/absent");
        command
    };
    refuses(&desk, &mut recorder("--host native"), 125, &["/dev/absent does not exist", "modprobe", "--host emulated"]);
    refuses(
        &desk,
        recorder("").env("GUESTGRAPH_QEMU", "absent-qemu"),
        125,
        &["modprobe", "absent-qemu is not installed"],
    );
    refuses(&desk, recorder("--host native").env("GUESTGRAPH_KVM", "/dev/null"), 125, &["not a usable KVM"]);

    run(&mut recorder("-g sys_read")).exits(0).says("/dev/absent does not exist; using the emulated host\n");
    assert_eq!(desk.ended("poweroff")["host"], "emulated");
}

#[test]
fn no_permission() {
    let desk = Desk::new();
    desk.shell(&format!("chmod 777 . && cp '{BINARY}' guestgraph && touch kvm && chmod 0 kvm"));
    let mut command = Command::new(desk.path("guestgraph"));
    command
        .current_dir(desk.path(""))
        .env("GUESTGRAPH_KVM", "kvm")
        .args(["record", "-k", "builtin", "--host", "native"]);
    if rustix::process::geteuid().is_root() {
        command.uid(65534);
    }
    refuses(&desk, &mut command, 125, &["no permission to open kvm", "usermod -aG kvm"]);
}

#[test]
fn no_emulated_host() {
    let desk = Desk::new();
    let recorder = |options: &str| desk.recorder("builtin", &format!("--host emulated {options}"));
    refuses(
        &desk,
        recorder("").env("GUESTGRAPH_QEMU", "/absent"),
        125,
        &["/absent is not installed", "qemu-system-x86"],
    );
    refuses(
        &desk,
        recorder("").env("XDG_CACHE_HOME", desk.path("cache")).env("GUESTGRAPH_HOST_ROOT", "/absent"),
        125,
        &["no kernel for the emulated host", "scripts/setup"],
    );
    fs::copy(debian("6.1"), desk.path("alone")).unwrap();
    refuses(&desk, &mut recorder("--host-kernel alone"), 125, &["alone: its modules are not installed"]);
    desk.script("qemu", "#!/bin/sh\necho 'no such accelerator' >&2\n");
    refuses(&desk, recorder("").env("GUESTGRAPH_QEMU", "./qemu"), 125, &["stopped before", "no such accelerator"]);
}

#[test]
fn files_that_cannot_be_traced() {
    let desk = Desk::new();
    desk.build_kernel("no-tables", NO_DETOURS);
    desk.build_kernel("no-symbols", "-pg -mfentry -mrecord-mcount -s");
    let mut arm_elf = fs::read(desk.path("no-tables")).unwrap();
    const E_MACHINE_OFFSET: usize = 18;
    const EM_AARCH64: u8 = 183;
    arm_elf[E_MACHINE_OFFSET] = EM_AARCH64;
    desk.write("arm-elf", arm_elf);
    desk.write("arm-image", [&[0; 0x38][..], b"ARM\x64", &[0; 100]].concat());
    desk.write("i386", bzimage(&[], false));
    desk.write("text", "hello\n");
    desk.write("empty", "");
    desk.write("cut", &fs::read(debian("6.12")).unwrap()[..1 << 20]);
    desk.shell("truncate -s 3G huge");
    desk.shell("echo text | cpio -o -H newc | gzip >initrd");
    for (file, cause, fix) in [
        ("absent", "cannot read absent", "No such file"),
        (".", "cannot read .", "directory"),
        ("huge", "cannot read huge", "larger than 2 GiB"),
        ("text", "text is not a kernel", "give a bzImage"),
        ("empty", "it is empty", "give a bzImage"),
        ("initrd", "an initramfs", "--initrd"),
        (BINARY, "a user-space program", "give a bzImage"),
        ("i386", "a kernel for 32-bit x86", "amd64"),
        ("cut", "damaged or incomplete", "fetch or build it again"),
        ("no-tables", "no mcount sites", "CONFIG_FUNCTION_TRACER"),
        ("no-symbols", "no symbols", "CONFIG_KALLSYMS"),
        ("arm-image", "no symbols", "CONFIG_KALLSYMS"),
    ] {
        refuses(&desk, &mut desk.recorder(file, ""), 125, &[cause, fix]);
        refuses(&desk, desk.command("list -k").arg(file), 125, &[cause, fix]);
    }
    refuses(&desk, &mut desk.recorder("arm-elf", ""), 125, &["QEMU can boot only Linux"]);
    // QEMU's plugin needs no sites.
    assert!(desk.run("list -k arm-elf").exits(0).stdout.lines().any(|name| name == "scenario_pattern"));
}

#[test]
fn patterns_that_match_nothing() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    for (filter, words) in [
        ("-g vfs_raed", "no traceable function matches 'vfs_raed' (did you mean vfs_read?)"),
        ("-l vfs_read,sys_mkdir", "__x64_sys_mkdir"),
        ("-n zzz*", "`guestgraph list`"),
        ("-g strncpy_from_user", "strncpy_from_user has no mcount site"),
        ("-g setup_arch", "setup_arch is in init text"),
        ("--boot -g early_cpu_init", "early_cpu_init has no mcount site"),
        ("-l vfs_read -n vfs_*", "-n hides every function"),
    ] {
        refuses(&desk, &mut desk.recorder(&kernel, &format!("{filter} -- true")), 2, &[words]);
    }
}

#[test]
fn commands_and_files_that_cannot_go_in() {
    let desk = Desk::new();
    let kernel = debian("6.12");
    desk.write("data", "");
    desk.script("orphan", "#!/no/such/shell\n");
    desk.compile_here("greet", "-DLIBRARY -shared -fPIC -o libgreet.so");
    desk.compile_here("greet", "-L. -lgreet -o greet");
    for (options, status, words) in [
        ("-- no-such-command", 127, "no-such-command: command not found"),
        ("-- ./absent", 127, "./absent: command not found"),
        ("-- ./data", 125, "chmod +x"),
        ("-- ./orphan", 125, "needs \"/no/such/shell\""),
        ("-- ./greet", 125, "needs libgreet.so"),
        ("--copy absent -- true", 125, "absent into the guest: No such file"),
        ("--copy data:/proc/data -- true", 125, "mounted over it"),
        ("--copy data:/d --copy orphan:/d -- true", 125, "another --copy"),
        ("--copy data", 2, "give one after `--`"),
        ("--initrd absent", 125, "cannot read absent"),
        ("-m 64M -- true", 125, "64 MiB is too little memory for this kernel and its files; use -m 1"),
        ("-o absent/trace -- true", 125, "cannot write absent/trace"),
    ] {
        refuses(&desk, &mut desk.recorder(&kernel, options), status, &[words]);
    }
}

#[test]
fn wrong_usage() {
    let desk = Desk::new();
    for (line, words) in [
        ("record -k builtin --cpus 9", "from 1 to 8"),
        ("record -k builtin --cpus 0", "from 1 to 8"),
        ("record -k builtin:nonsense", "forever"),
        ("record -k builtin -- true", "is not Linux"),
        ("record -k builtin -D 0", "-D 1"),
        ("record -k builtin -m lots", "512M"),
        ("record -k builtin --timeout soon", "30s"),
        ("record -k builtin --engine none -g hanoi", "nothing to filter"),
    ] {
        refuses(&desk, &mut desk.command(line), 2, &[words]);
    }
    refuses(&desk, &mut desk.command("replay"), 125, &["cannot read guestgraph.trace"]);
    refuses(&desk, desk.command("info").arg(BINARY), 125, &["is not a guestgraph trace"]);
    desk.record("builtin", "-o other").exits(0);
    refuses(&desk, &mut desk.command("replay other -g sys_raed"), 2, &["did you mean sys_read?"]);
    refuses(&desk, &mut desk.command("replay other --cpu 2"), 2, &["no vCPU 2"]);
}

#[test]
fn users_own_text_is_not_reworded() {
    let desk = Desk::new();
    refuses(&desk, &mut desk.recorder("builtin", "-g `Options::memory`"), 2, &["matches '`Options::memory`'"]);
    let words = ["cannot write absent/`Options::ring`: ", "; choose another place with -o\n"];
    refuses(&desk, &mut desk.recorder("builtin", "-o absent/`Options::ring`"), 125, &words);
}

/// The machine refuses a command line that is too long, which happens inside the host that it runs on.
fn machine_error_keeps_its_variant_and_message(host: &str) {
    let desk = Desk::new();
    let mut recorder = desk.recorder("builtin", &format!("--host {host} --append {}", "x".repeat(100_000)));
    let words =
        ["the run has failed error=Machine(MachineError { kind: Load,", "\nguestgraph: cannot load the guest: "];
    refuses(&desk, recorder.env("GUESTGRAPH_LOG", "guestgraph_record::recording=info"), 125, &words);
}

#[test]
fn machine_error_on_the_native_host() {
    machine_error_keeps_its_variant_and_message("native");
}

#[test]
fn machine_error_on_the_emulated_host() {
    machine_error_keeps_its_variant_and_message("emulated");
}

fn refused_requests_keep_their_variants(host: &str) {
    let desk = Desk::new();
    let recorder =
        desk.controlled(&mut desk.recorder("builtin:forever", &format!("--host {host} --control socket --hold")));
    let control = Control::connect(desk.path("socket"));
    control.attach(Some(Source::Step), Some(0)).unwrap();

    let clash = control.attach(Some(Source::Pt), Some(0)).unwrap_err();
    assert!(
        matches!(clash, Error::Branches(bts::Error::Clash { wanted: Source::Pt, running: Source::Step })),
        "{clash:?}"
    );
    assert!(matches!(control.pause(Some(7), None), Err(Error::Usage(_))));
    assert!(matches!(control.detach(Some(1), None), Err(Error::Control(_))));
    desk.run("ctl socket snapshot -o window").exits(2).says("saves the window of --ring, and this run has none");
    control.stop().unwrap();
    recorder.finish().exits(0);
}

#[test]
fn refused_requests_on_the_native_host() {
    refused_requests_keep_their_variants("native");
}

#[test]
fn refused_requests_on_the_emulated_host() {
    refused_requests_keep_their_variants("emulated");
}
