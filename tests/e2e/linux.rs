//! Whole runs of Debian's kernels, with workloads whose calls are known.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use serde_json::Value;

use crate::graph::{Call, assert_times_nest, by_task, named, outline};
use crate::harness::{Desk, Running, run};
use crate::kernels::{assert_healthy, debian};

#[test]
fn mkdir_example_from_the_readme_gives_one_whole_tree() {
    let desk = Desk::new();
    desk.record(&debian("6.12"), "-g __x64_sys_mkdir -- mkdir /x").exits(0);
    let text = desk.run("replay --no-irqs").exits(0).stdout;
    let lines: Vec<&str> = text.lines().filter(|line| line.contains("mkdir-")).collect();
    assert!(lines[0].ends_with("|  __x64_sys_mkdir() {") && lines[lines.len() - 1].contains("|  }"), "{text}");

    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_eq!(calls.iter().filter(|call| call.depth == 0).count(), 1);
    assert_eq!(named(&calls, "vfs_mkdir")[0].calling_function(), "do_mkdirat");
    assert!(calls.iter().all(|call| call.comm.as_deref() == Some("mkdir") && !call.inferred && !call.open));
    assert!(info["kernel_release"].as_str().unwrap().starts_with("6.12."));
    assert_healthy(&info);
}

fn sleeping_and_migrating_calls_balance(series: &str, engine: &str) {
    const TASKS: usize = 3;
    const ROUNDS: usize = 20;
    let desk = Desk::new();
    desk.compile("migrate", "migrate", "");
    let options = format!("--engine {engine} --cpus 2 -g __x64_sys_nanosleep,__x64_sys_sched_setaffinity");
    let options = format!("{options} -- ./migrate {TASKS} {ROUNDS}");
    let pids = desk.record(&debian(series), &options).exits(0).stdout;
    assert_eq!(pids.lines().count(), TASKS);
    assert_migrations_balance(&desk, &pids, ["__x64_sys_sched_setaffinity", "__x64_sys_nanosleep"], ROUNDS);
}

/// Checks the trace of programs/migrate.c, which has printed `pids`. The roots are the functions of its two system calls.
pub fn assert_migrations_balance(desk: &Desk, pids: &str, roots: [&str; 2], rounds: usize) {
    let calls = desk.calls();
    assert_healthy(&desk.ended("exit"));
    assert!(calls.iter().all(|call| !call.inferred && !call.open));
    assert_times_nest(&calls);

    let tasks = by_task(&calls);
    assert_eq!(
        BTreeSet::from_iter(tasks.values().map(|task| task[0].pid.unwrap().to_string())),
        pids.lines().map(String::from).collect()
    );
    assert_eq!(tasks.len(), pids.lines().count());
    for task in tasks.values() {
        let syscalls: Vec<&[&Call]> = task.chunk_by(|_, next| next.depth > 0).collect();
        assert_eq!(syscalls.len(), 2 * rounds);
        for (round, pair) in (0..).zip(syscalls.chunks(2)) {
            let (moving, sleeping) = (pair[0], pair[1]);
            assert_eq!([&moving[0].name, &sleeping[0].name], roots);
            // The program moves to the other CPU in each round. From the second round on, it arrives inside the call.
            assert_eq!((moving[moving.len() - 1].cpu, sleeping[0].cpu), (round % 2, round % 2));
            assert!(round == 0 || moving[0].cpu != round % 2);
            assert!(round == 0 || moving.iter().any(|call| call.name.starts_with("finish_task_switch")));
        }
    }
}

#[test]
fn linux_6_1_sleeping_and_migrating_calls_balance() {
    sleeping_and_migrating_calls_balance("6.1", "inline");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn linux_6_12_sleeping_and_migrating_calls_balance() {
    sleeping_and_migrating_calls_balance("6.12", "breakpoint");
}

/// Both rings are busy here, so they are drained on a thread each.
#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn busy_tasks_that_migrate_keep_every_call_on_its_vcpu() {
    const ROUNDS: usize = 30;
    const CALLS: usize = 300;
    let desk = Desk::new();
    desk.compile("migrate", "migrate", "");
    let pids = desk
        .record(&debian("6.12"), &format!("--engine inline --cpus 2 -- ./migrate 5 {ROUNDS} {CALLS}"))
        .exits(0)
        .stdout;
    assert_healthy(&desk.ended("exit"));

    let expected = Vec::from_iter((0..ROUNDS * CALLS).map(|call| call / CALLS % 2));
    assert_eq!(pids.lines().count(), 5);
    for pid in pids.lines() {
        let calls: Vec<Call> = desk.dump(&format!("jsonl --pid {pid} --no-irqs -g __x64_sys_access"));
        assert!(calls.iter().all(|call| !call.inferred && !call.open));
        assert_times_nest(&calls);
        assert_eq!(Vec::from_iter(named(&calls, "do_faccessat").iter().map(|call| usize::from(call.cpu))), expected);
    }
    // The index is made from what each thread has seen, and must agree with one pass over the whole.
    let (mut indexed, verified) = (desk.info(), desk.json("info --json -v --verify"));
    indexed.as_object_mut().unwrap().remove("unverified");
    assert_eq!(indexed, verified);
}

/// The failing `mount` makes the kernel start a thread for `modprobe`, which exits since there is no such program.
const FORKING: &str = "echo /absent >/proc/sys/kernel/modprobe
                       ls / >/dev/null; mount -t absent none /tmp 2>/dev/null; sleep 0.2; mkdir /x; true";

/// Checks that timer interrupts do not crowd out the guest's work.
///
/// The breakpoint engine slows the guest's clock, so work outweighs interrupts on any host. The inline engine leaves
/// the clock alone. The share of interrupts then depends on the host's speed, so only the rate of ticks is checked.
fn assert_ticks_leave_room_for_work(calls: &[Call], info: &Value) {
    const TICK_NS: u64 = 4_000_000;
    const OTHER_TIMERS: u64 = 50;
    let work = calls.iter().filter(|call| !call.irq).count();
    assert!(work > 20_000, "{work} of {} calls are work", calls.len());
    if info["engine"] == "breakpoint" {
        assert!(2 * work >= calls.len(), "{work} of {} calls are work", calls.len());
    } else {
        let [cpus, began, end] = ["cpus", "recording_began_ns", "end_ns"].map(|field| info[field].as_u64().unwrap());
        let (ticks, length) = (named(calls, "hrtimer_interrupt").len() as u64, end - began);
        assert!(ticks <= cpus * length / TICK_NS + OTHER_TIMERS, "{ticks} ticks in {length} ns");
        assert_eq!(info["clock_dilation"], 1.0);
    }
}

/// Checks that a task's inferred returns are those of `do_task_dead` and of the calls that lead to it.
///
/// A list of names would not do. Any kernel thread may exit while a command runs, such as one of the crypto self-tests
/// that Linux 6.12 starts during boot and does not wait for.
fn assert_only_the_calls_it_exits_in_have_no_return(task: &[&Call]) {
    let inferred = Vec::from_iter(task.iter().copied().filter(|call| call.inferred));
    let is_one_stack = inferred.iter().enumerate().all(|(depth, call)| call.depth == depth);
    assert!(is_one_stack && inferred.last().is_none_or(|call| call.name == "do_task_dead"), "{}", outline(inferred));
}

/// Checks what must hold for any unfiltered trace of [`FORKING`], whether or not its tasks have names.
fn assert_whole(desk: &Desk) -> Vec<Call> {
    let (calls, info) = (desk.calls(), desk.ended("exit"));
    assert_healthy(&info);
    assert_times_nest(&calls);
    assert_ticks_leave_room_for_work(&calls, &info);
    assert_eq!((&info["overruns"], &info["unprobed"]), (&0.into(), &Value::Array(Vec::new())));
    assert!(named(&calls, "hrtimer_interrupt").iter().chain(&named(&calls, "irq_enter_rcu")).all(|call| call.irq));
    assert_eq!(named(&calls, "__x64_sys_mkdir").iter().map(|call| call.irq).collect::<Vec<_>>(), [false]);

    assert!(named(&calls, "do_exit").iter().filter(|call| call.inferred).count() >= 3);
    assert!(named(&calls, "call_usermodehelper_exec_async").iter().any(|call| call.inferred));
    for task in by_task(&calls).into_values() {
        assert_only_the_calls_it_exits_in_have_no_return(&task);
        let count = |name| task.iter().filter(|call| call.name == name).count();
        assert!(count("schedule_tail") <= 1 && count("do_exit") <= 1, "two tasks were taken for one");
    }
    calls
}

fn unfiltered_guest_finishes(series: &str, engine: &str) {
    let desk = Desk::new();
    run(desk.recorder(&debian(series), &format!("--engine {engine} --cpus 2 -- busybox sh -c")).arg(FORKING)).exits(0);
    let calls = assert_whole(&desk);

    let mut tasks_of_pid = BTreeMap::<_, BTreeSet<_>>::new();
    for call in &calls {
        tasks_of_pid.entry(call.pid.unwrap()).or_default().insert(call.task);
    }
    assert!(tasks_of_pid.iter().all(|(&pid, tasks)| tasks.len() == 1 || (pid == 0 && tasks.len() <= 2)));
    // A task keeps its frames across exec, and takes the new name.
    let exec = named(&calls, "__x64_sys_execve")[0];
    assert_eq!((exec.comm.as_deref(), exec.open, exec.inferred), (Some("init"), false, false));
    assert!(calls.iter().any(|call| call.task == exec.task && call.comm.as_deref() == Some("busybox")));
    // A forked child starts with an empty stack.
    assert!(named(&calls, "schedule_tail").iter().all(|call| call.depth == usize::from(series != "6.1")));
}

#[test]
fn linux_6_1_unfiltered_guest_finishes() {
    unfiltered_guest_finishes("6.1", "breakpoint");
}

#[test]
fn linux_6_12_unfiltered_guest_finishes() {
    unfiltered_guest_finishes("6.12", "inline");
}

#[test]
fn elf_kernel_without_btf_or_a_table_of_returns_is_traced() {
    let desk = Desk::new();
    let image = guestgraph_guest::Image::parse(std::fs::read(debian("6.12")).unwrap()).unwrap();
    let mut vmlinux = image.into_qemu_bootable().unwrap();
    // Renaming a section hides it. The last occurrence of each name is the one in the table of section names.
    for name in [&b"\0.BTF\0"[..], b"\0.return_sites\0"] {
        let at = vmlinux.windows(name.len()).rposition(|bytes| bytes == name).unwrap();
        vmlinux[at + 2] = b'-';
    }
    desk.write("vmlinux", vmlinux);
    run(desk.recorder("vmlinux", "--cpus 2 -- busybox sh -c").arg(FORKING)).exits(0);
    assert!(assert_whole(&desk).iter().all(|call| call.pid.is_some() && call.comm.is_some()));
    assert_eq!(desk.info()["engine"], "inline");
}

/// Writes `initrd`, an initramfs such as a user would make, whose init is a shell on the console.
fn make_own_initramfs(desk: &Desk) {
    desk.script("root/init", "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nmkdir /first\nexec sh\n");
    desk.shell(
        "mkdir root/bin; cp $(command -v busybox) root/bin; cd root; find . | cpio -o -H newc | gzip >../initrd",
    );
}

#[test]
fn own_initramfs_is_recorded_from_its_first_process_until_it_powers_off_or_reboots() {
    for (series, ending) in [("6.1", "poweroff"), ("6.12", "reboot")] {
        let desk = Desk::new();
        make_own_initramfs(&desk);
        desk.write("keys", format!("mkdir /second; echo $((6 * 7)); {ending} -f\n"));
        let keys = Stdio::from(std::fs::File::open(desk.path("keys")).unwrap());
        let mut recorder =
            desk.recorder(&debian(series), "--initrd initrd -l __x64_sys_mkdir,run_init_process,kernel_execve");
        let console = Running::with(&mut recorder, |command| command.stdin(keys)).finish().exits(0).stdout;
        assert!(console.contains("Linux version") && console.contains("\n42\r\n"), "{console}");
        assert_healthy(&desk.ended("poweroff"));
        let calls = desk.calls();
        assert_eq!((&*calls[0].name, calls[0].pid), ("kernel_execve", Some(1)));
        assert_eq!(named(&calls, "__x64_sys_mkdir").len(), 2);
    }
}

#[test]
fn panic_ends_the_run_with_the_log_and_the_output_so_far() {
    let desk = Desk::new();
    let mut recorder = desk.recorder(&debian("6.1"), "-l panic -- sh -c");
    let finished =
        run(recorder.arg("echo before; echo c >/proc/sysrq-trigger")).exits(126).says("sysrq triggered crash");
    assert_eq!(finished.stdout, "before\n");
    desk.ended("panic");
    assert!(desk.calls()[0].open);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn eight_vcpus_come_up_with_kaslr_and_mitigations_on() {
    let desk = Desk::new();
    let script = "nproc; hexdump -s 0x211 -n 1 -e '\"%d\\n\"' /sys/kernel/boot_params/data; \
                  cat /sys/devices/system/cpu/vulnerabilities/spectre_v1";
    let output =
        run(desk.recorder(&debian("6.12"), "--cpus 8 -l __x64_sys_execve -- sh -c").arg(script)).exits(0).stdout;
    let [cpus, loadflags, spectre] = output.lines().collect::<Vec<_>>()[..] else { panic!("{output}") };
    // The decompressor sets this bit of `loadflags` when it has randomised the kernel.
    const KASLR_FLAG: u8 = 2;
    assert_eq!((cpus, loadflags.parse::<u8>().unwrap() & KASLR_FLAG), ("8", KASLR_FLAG));
    assert!(spectre.starts_with("Mitigation"));
    assert_healthy(&desk.ended("exit"));
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn cpu_that_comes_online_under_a_slowed_clock_shares_the_guests_time() {
    let desk = Desk::new();
    let switch = "/sys/devices/system/cpu/cpu1/online";
    let script = format!("echo 0 >{switch}; echo 1 >{switch}; taskset 2 cat /proc/uptime; taskset 1 cat /proc/uptime");
    let output = run(desk.recorder(&debian("6.12"), "--engine breakpoint --cpus 2 -- busybox sh -c").arg(script))
        .exits(0)
        .stdout;
    let uptimes: Vec<f64> = output.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    assert!(uptimes[0] <= uptimes[1], "{uptimes:?}");
    let info = desk.ended("exit");
    assert_healthy(&info);
    assert!(info["clock_dilation"].as_f64().unwrap() >= 1.0);
}

#[test]
fn guest_kernel_serves_as_the_host_kernel_when_none_is_cached() {
    let desk = Desk::new();
    let mut recorder = desk.recorder(&debian("6.12"), "--host emulated -g __x64_sys_getpid -- sh -c true");
    run(recorder.env("XDG_CACHE_HOME", desk.path("cache"))).exits(0);
    // The pattern names an alias, and the trace has the name that the kernel itself shows.
    assert_eq!(desk.calls()[0].name, "__do_sys_getpid");
}

#[test]
fn the_least_memory_that_is_accepted_is_enough() {
    let (desk, kernel) = (Desk::new(), debian("6.12"));
    let refusal = desk.record(&kernel, "-m 16M -- true").exits(125).stderr;
    let least = refusal.split_once("use -m ").unwrap().1.split(' ').next().unwrap();
    desk.record(&kernel, &format!("-m {least} -l __x64_sys_execve -- true")).exits(0).says("recorded 1 calls");
}
