//! Commands that run in the host's own root, with live folders, modules, variables and users.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use crate::graph::named;
use crate::harness::{BINARY, Desk, Finished, Running, run, source, stay_on_this_machine};
use crate::kernels::{assert_healthy, debian, on_cloud_kernels};

/// Runs `programs/environment.sh`, and checks what it leaves on the host. `reader` is the function that the kernel reads a
/// file in a share with.
pub fn check_root_and_shares(kernel: &str, reader: &str) -> Desk {
    let (desk, outside) = (Desk::new(), Desk::new());
    for name in ["kept", "directory/file", "live"] {
        outside.write(name, format!("{}\n", name.rsplit('/').next().unwrap()));
    }
    let outside_path = outside.path("").display().to_string();
    desk.shell(&format!(
        "mkdir many; (cd many; seq -f 'a-file-with-a-long-name-%g' 1000 | xargs touch); echo before >live
         ln -s '{outside_path}' to-outside; mkdir '{outside_path}/fixed'; cp live '{outside_path}/fixed'"
    ));
    let _listeners = [&desk, &outside].map(|desk| UnixListener::bind(desk.path("socket")).unwrap());

    let options =
        format!("-l {reader},__x64_sys_ppoll --root / --share . --share {outside_path}/fixed:/fixed:ro --env");
    let mut command = desk.recorder(kernel, &options);
    command.args(["GIVEN=a b=c", "--", &source("tests/e2e/programs/environment.sh"), &outside_path]);
    let mut recorder = Running::with(&mut command, |command| command.stdin(Stdio::piped()));
    recorder.await_output("waiting");
    desk.shell("md5sum -c made/sum");
    for (desk, name) in [(&desk, "live"), (&desk, "later"), (&outside, "live"), (&outside, "fixed/live")] {
        desk.write(name, "after\n");
    }
    recorder.type_in("\n");
    assert_eq!(recorder.finish().exits(0).stdout, "waiting\npassed\n");
    assert_healthy(&desk.ended("exit"));

    assert_eq!(
        outside.shell("find . -type f | sort; cat kept"),
        "./directory/file\n./fixed/live\n./kept\n./live\nkept\n"
    );
    assert_eq!(desk.shell("ls made; cat made/cut made/mapped"), "cut\nlarge\nmapped\npipe\nrenamed\nsum\n0123mapped");
    desk.shell("cmp made/renamed/link made/large; [ made/renamed/hard -ef made/sum ]");
    let cut = desk.path("made/cut").metadata().unwrap();
    assert_eq!(
        (cut.mode() & 0o7777, cut.mtime(), cut.uid()),
        (0o750, 1_000_000_000, rustix::process::getuid().as_raw())
    );
    assert!(desk.path("made/pipe").metadata().unwrap().file_type().is_fifo());
    assert!(desk.calls().iter().any(|call| reader.starts_with(&call.name)));
    desk
}

/// On Linux 6.1, FUSE is a module that has been loaded before the command starts.
fn root_and_shares_are_live_and_confined(kernel: &str) {
    let is_module = fs::read_link(kernel).unwrap().to_str().unwrap().contains("-6.1.");
    let desk =
        check_root_and_shares(kernel, if is_module { "fuse_file_read_iter[fuse]" } else { "fuse_file_read_iter" });
    let relayed = |options: &str| {
        let lines = desk.dump::<serde_json::Value>(&format!("jsonl {options}"));
        lines.iter().filter(|line| line["pid"] == 1).count()
    };
    assert_eq!(relayed(""), 0);
    desk.run("replay -g __x64_sys_ppoll").exits(0).says("--relay shows those");
    assert!(relayed("--relay") > 0 && relayed("--pid 1") == relayed("--relay"));
}
on_cloud_kernels!(root_and_shares_are_live_and_confined, quick on 6.1);

#[test]
fn mistakes_in_the_environment_show_before_anything_boots() {
    let (desk, kernel) = (Desk::new(), debian("6.1"));
    desk.write("folder/file", "");
    let other_modules = format!("--modules {} -- true", crate::kernels::tree(&debian("6.12")));
    for (options, status, reason) in [
        ("--root /", 2, "--root is the root of a command; give one after `--`"),
        ("--root absent -- true", 125, "absent: No such file"),
        ("--root folder -- true", 127, "true: command not found under"),
        ("--share folder/file -- true", 125, "a single file goes in with --copy"),
        ("--share folder:/tmp/.. -- true", 125, "only --root can be the guest's root"),
        ("--share /dev/pts:/pts -- true", 2, "the host's /dev is never exported"),
        ("--user no-such-user -- true", 125, "names no user and group in /etc/passwd"),
        ("--env A,B -- true", 2, "give --env once for each variable"),
        ("--modules folder -- true", 125, "folder holds no modules for 6.1."),
        (&other_modules, 125, ", only for 6.12."),
    ] {
        desk.record(&kernel, options).exits(status).says(reason);
    }
    desk.record("folder", "-- true").exits(125).says("it is a directory with no arch/x86/boot/bzImage");
    // Away from its modules, this kernel has neither driver.
    fs::copy(&kernel, desk.path("vmlinuz")).unwrap();
    if !desk.path("/lib/modules").read_dir().is_ok_and(|mut installed| installed.next().is_some()) {
        desk.record("vmlinuz", "--share . -- true")
            .exits(125)
            .says("CONFIG_VIRTIO_FS=y")
            .says("CONFIG_9P_FS=y")
            .says("--modules");
    }
    assert!(!desk.path("guestgraph.trace").exists());
}

/// Records a line as a user would type it after `record -k KERNEL`.
fn typed(desk: &Desk, kernel: &str, line: &str) -> Finished {
    let mut shell = Command::new("sh");
    shell.current_dir(desk.path("")).env("LANG", "C.UTF-8");
    run(shell.args(["-c", &format!("exec \"$0\" record --timeout 900s -k \"$1\" {line}"), BINARY, kernel]))
}

fn python_finds_its_libraries(kernel: &str) {
    let line = "--root / -- /usr/bin/python3 -c 'import ctypes, sqlite3; print(6*7)'";
    assert_eq!(typed(&Desk::new(), kernel, line).exits(0).stdout, "42\n");
}
on_cloud_kernels!(python_finds_its_libraries);

fn shell_line_runs_on_the_hosts_own_tools(kernel: &str) {
    let line = r#"--root / -- bash -c 'echo ab | grep -P "a(?=b)"; timeout --foreground 5 true'"#;
    assert_eq!(typed(&Desk::new(), kernel, line).exits(0).stdout, "ab\n");
}
on_cloud_kernels!(shell_line_runs_on_the_hosts_own_tools);

fn what_gcc_builds_in_a_share_is_there_afterwards(kernel: &str) {
    let desk = Desk::new();
    desk.write("rep.c", "#include <stdio.h>\nint main(void) { return puts(\"ran\") < 0; }\n");
    typed(&desk, kernel, "--root / --share . -- sh -c 'gcc rep.c -o rep && ./rep >out.txt'").exits(0);
    assert_eq!(desk.shell("[ -O rep ] && [ -O out.txt ]; ./rep; cat out.txt"), "ran\nran\n");
}
on_cloud_kernels!(what_gcc_builds_in_a_share_is_there_afterwards);

fn write_to_the_root_stays_in_the_guest(kernel: &str) {
    let before = fs::read("/etc/motd").ok();
    assert_eq!(
        typed(&Desk::new(), kernel, "--root / -- sh -c 'echo x >/etc/motd; cat /etc/motd'").exits(0).stdout,
        "x\n"
    );
    assert_eq!(fs::read("/etc/motd").ok(), before);
}
on_cloud_kernels!(write_to_the_root_stays_in_the_guest);

fn write_to_a_share_outlasts_a_panic(kernel: &str) {
    let desk = Desk::new();
    desk.shell("mkdir out");
    let finished =
        typed(&desk, kernel, "--share out:/out -- sh -c 'echo a >/out/f; sync; echo c >/proc/sysrq-trigger'");
    assert!(!finished.exits(126).stderr.contains("may be lost"));
    assert_eq!(desk.shell("cat out/f"), "a\n");
}
on_cloud_kernels!(write_to_a_share_outlasts_a_panic);

fn desk_with_disk() -> Desk {
    let desk = Desk::new();
    desk.shell("PATH=$PATH:/usr/sbin; mke2fs -Fqt ext4 d.img 16M");
    desk
}

fn disk_can_be_mounted_although_its_driver_is_a_module(kernel: &str) {
    typed(&desk_with_disk(), kernel, "--disk d.img -- mount /dev/vda /mnt").exits(0);
}
on_cloud_kernels!(disk_can_be_mounted_although_its_driver_is_a_module);

fn module_that_modprobe_loads_is_traced_from_its_init(kernel: &str) {
    let desk = Desk::new();
    typed(&desk, kernel, "-g '*[dummy]' -- modprobe dummy").exits(0);
    assert_eq!(named(&desk.calls(), "dummy_init_module").len(), 1);
}
on_cloud_kernels!(module_that_modprobe_loads_is_traced_from_its_init);

fn kernel_loads_a_module_by_itself(kernel: &str) {
    let desk = Desk::new();
    typed(&desk, kernel, "--root / -- ip link add v0 type veth").exits(0);
    assert!(desk.run("report -g veth_newlink -D 1").exits(0).stdout.contains("veth_newlink"));
}
on_cloud_kernels!(kernel_loads_a_module_by_itself);

fn module_that_was_loaded_before_the_command_is_traced(kernel: &str) {
    for engine in ["", "--engine breakpoint"] {
        let desk = desk_with_disk();
        typed(
            &desk,
            kernel,
            &format!("{engine} --disk d.img -g '*[virtio_blk]' -- dd if=/dev/vda of=/dev/null count=1"),
        )
        .exits(0);
        let calls = desk.calls();
        assert!(named(&calls, "virtblk_done").iter().any(|call| call.module.as_deref() == Some("virtio_blk")));
        assert!(
            calls.iter().any(|call| call.name.starts_with("virtio_queue_rq"))
                && calls.iter().all(|call| !call.inferred)
        );
        assert_eq!(desk.ended("exit")["gaps"], 0);
    }
}
on_cloud_kernels!(module_that_was_loaded_before_the_command_is_traced);

fn variables_are_set_and_passed_on(kernel: &str) {
    let stdout = typed(&Desk::new(), kernel, "--env FOO=1 --env LANG -- env").exits(0).stdout;
    assert!(stdout.contains("FOO=1\n") && stdout.contains("LANG=C.UTF-8\n"), "{stdout}");
}
on_cloud_kernels!(variables_are_set_and_passed_on);

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn make_runs_as_another_user_beside_a_copy_and_many_shares() {
    let desk = Desk::new();
    desk.write("work/Makefile", "out: in\n\t@cat /copied/note /share*/name >$@; id -un >>$@\nin:\n\t@touch $@\n");
    desk.write("note", "note\n");
    let mut options = "-l vfs_mkdir --root / --user nobody --share work:/build --copy note:/copied/".to_owned();
    for number in 1..=9 {
        desk.write(&format!("{number}/name"), number.to_string());
        options += &format!(" --share {number}:/share{number}:ro");
    }
    let finished = typed(&desk, &debian("6.12"), &format!("{options} -- sh -c 'cd /build; make && make -q'")).exits(0);
    assert!(!finished.stderr.contains("make:"), "{}", finished.stderr);
    assert_eq!(desk.shell("[ -O work/out ]; cat work/out"), "note\n123456789nobody\n");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn root_other_than_the_hosts_has_its_own_programs_and_the_kernels_modules() {
    let desk = Desk::new();
    desk.shell("mkdir -p root/bin; cp $(command -v busybox) root/bin; ln -s /bin/busybox root/bin/sh");
    let script =
        "busybox ls /lib/modules/*/modules.order >/dev/null; /sbin/modprobe dummy; [ ! -e /usr/lib ]; echo $PWD";
    assert_eq!(
        typed(&desk, &debian("6.12"), &format!("-l vfs_mkdir --root root -- sh -ec '{script}'")).exits(0).stdout,
        "/\n"
    );
    assert_eq!(desk.shell("ls -A root"), "bin\n");
}

/// The test runner has a machine whose KVM can run Linux, whatever this one's can do.
pub fn check_on_the_native_host(kernel: &str) {
    stay_on_this_machine();
    let desk = Desk::new();
    let script = r#"
        mkdir -p out; "$0" record --timeout 900s --host native -k "$1" -l vfs_mkdir --root / --share out --tty -- \
            sh -ec 'modprobe dummy; ip link add v0 type veth; echo x >/etc/motd; tty >out/file; mkdir out/made' </dev/null
        "$0" info; ls out; cat out/file
        echo 'trace -g vfs_mkdir mkdir /x' | "$0" shell --timeout 900s --host native -k "$1" -- sh"#;
    let mut runner = Command::new(std::path::Path::new(BINARY).with_file_name("guestgraph-test-runner"));
    let stdout =
        run(runner.current_dir(desk.path("")).args(["/bin/sh", "-ec", script, BINARY, kernel])).exits(0).stdout;
    assert!(stdout.contains("host            native\n") && stdout.contains("file\nmade\n/dev/pts/0\n"), "{stdout}");
    assert!(!stdout.contains("recorded 0 calls") && !stdout.contains("Landlock"), "{stdout}");
}

fn everything_works_on_the_native_host(kernel: &str) {
    check_on_the_native_host(kernel);
}
on_cloud_kernels!(everything_works_on_the_native_host);
