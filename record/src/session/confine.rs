//! The seccomp filter on a process whose guest is running.
//!
//! A guest that took over the VMM could use the descriptors that it has, and start threads. It could not run a program,
//! reach the network or touch another process. It could open files only to read, unless the run has to make some: a
//! control socket, snapshots, or a flight recorder's next file.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

use crate::Error;

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors.
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_close, SYS_fcntl, SYS_fsync,
    SYS_fdatasync, SYS_sync, SYS_poll, SYS_ppoll, SYS_eventfd2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_stat,
    SYS_readlink, SYS_readlinkat, SYS_getcwd, SYS_getdents64,
    // The devices' I/O thread. Its epoll set is made before the filter goes on.
    SYS_epoll_wait, SYS_epoll_pwait,
    // Ending the file servers, and the process that looks after a control socket.
    SYS_shutdown, SYS_wait4,
    // Memory.
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk,
    // Threads, signals and time.
    SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_set_robust_list, SYS_rseq, SYS_gettid, SYS_getpid,
    SYS_getpgid, SYS_getpgrp, SYS_getrandom, SYS_exit, SYS_exit_group, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall, SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep,
];
const FOR_BRANCHES: &[c_long] = &[SYS_perf_event_open];
#[rustfmt::skip]
const FOR_FILES: &[c_long] = &[
    SYS_open, SYS_openat, SYS_access, SYS_faccessat, SYS_faccessat2, SYS_rename, SYS_link, SYS_linkat, SYS_unlink,
    SYS_flock, SYS_lstat,
];
const FOR_CONTROL: &[c_long] = &[SYS_bind, SYS_listen, SYS_accept4, SYS_setsockopt, SYS_recvfrom, SYS_sendto];

// An ioctl's type is the second byte of its number.
const IOCTL_TYPE_MASK: u64 = 0xff00;
const KVM_IOCTLS: u64 = 0xae00;
const PERF_IOCTLS: u64 = 0x2400;

/// The system calls that a run needs beyond those that every run does.
#[derive(Clone, Copy)]
pub struct Needs {
    /// It may open perf events for a branch source.
    pub branches: bool,
    /// It serves a control socket.
    pub control: bool,
    /// It creates files.
    pub files: bool,
}

fn filter(needs: Needs) -> Result<BpfProgram, seccompiler::BackendError> {
    let when = |argument, test, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
    };
    let bits = |flags: c_int| u64::from(flags.cast_unsigned());
    let masked = SeccompCmpOp::MaskedEq;
    let writing = bits(O_ACCMODE | O_CREAT | O_TRUNC);
    let mut rules = BTreeMap::from([
        (SYS_open, vec![when(1, masked(writing), 0)?]),
        (SYS_openat, vec![when(2, masked(writing), 0)?]),
        (SYS_clone, vec![when(0, masked(bits(CLONE_THREAD)), bits(CLONE_THREAD))?]),
        (SYS_prctl, vec![when(0, SeccompCmpOp::Eq, bits(PR_SET_NAME))?]),
        (SYS_tgkill, vec![when(0, SeccompCmpOp::Eq, std::process::id().into())?]),
    ]);
    // A terminal's settings can be read and changed, but TIOCSTI, which types on it, is not allowed.
    let types = [KVM_IOCTLS, PERF_IOCTLS].map(|kind| when(1, masked(IOCTL_TYPE_MASK), kind));
    let terminal =
        [TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, TIOCGWINSZ].map(|request| when(1, SeccompCmpOp::Eq, request));
    rules.insert(SYS_ioctl, types.into_iter().chain(terminal).collect::<Result<_, _>>()?);
    let lists =
        [(true, ALWAYS), (needs.branches, FOR_BRANCHES), (needs.control, FOR_CONTROL), (needs.files, FOR_FILES)];
    for (is_needed, calls) in lists {
        if is_needed {
            // A call with no rules is allowed whatever its arguments.
            rules.extend(calls.iter().map(|&call| (call, Vec::new())));
        }
    }
    // With this error a C library tries the older call, as it must for `clone3`, whose flags no filter can see.
    let refusal = SeccompAction::Errno(ENOSYS.cast_unsigned());
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

/// Confines every thread of this process, and those that it starts later. This cannot be undone.
pub fn confine(needs: Needs) -> Result<(), Error> {
    seccompiler::apply_filter_all_threads(&filter(needs).expect("the rules are well formed")).map_err(|cause| {
        let fix = guestgraph_wording::reword("turning off `Options::confine` runs without that");
        Error::lacking(format!("cannot confine the VMM with seccomp: {cause}"), fix)
    })
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use super::*;

    #[test]
    fn confined_thread_can_read_and_start_threads_but_not_write_a_file_run_a_program_or_make_a_socket() {
        let directory = tempfile::tempdir().unwrap();
        let confined = |control: bool| {
            seccompiler::apply_filter(&filter(Needs { branches: true, control, files: control }).unwrap()).unwrap();
            assert!(File::open(directory.path()).is_ok() && std::thread::spawn(|| ()).join().is_ok());
            assert_eq!(File::create(directory.path().join("file")).is_ok(), control);
            assert!(Command::new("true").status().is_err() && UnixDatagram::unbound().is_err());
        };
        std::thread::scope(|scope| [false, true].map(|control| scope.spawn(move || confined(control)).join().unwrap()));
    }
}
