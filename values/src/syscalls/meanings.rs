//! What the arguments of system calls mean, where their types and names in the kernel do not say.

use crate::constants::Constants::{self, *};

/// What one argument is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Named(Constants),
    Mode,
    Hex,
    Address,
    String,
    /// An array of strings that ends at a NULL.
    Strings,
    /// A buffer that the kernel reads, whose length is the next argument.
    Input,
    /// An array of `struct iovec` that the kernel reads, whose length is the next argument.
    InputVector,
    /// Something of the pointer's own type that the kernel reads, although it is not `const`.
    InputValue,
    /// A buffer that the kernel fills, whose length is the result.
    Output,
    /// A string that the kernel writes.
    OutputString,
    /// Something of the pointer's own type that the kernel writes.
    OutputValue,
    /// Two descriptors that the kernel writes.
    OutputPair,
    /// A socket address that the kernel writes, whose length the next argument points to.
    OutputAddress,
}

use Meaning::*;

/// Each row has the kernel's names for some system calls, the position of an argument from 0, and what it is. Positions are
/// part of the ABI, while the names of parameters change.
const MEANINGS: &[(&str, usize, Meaning)] = &[
    ("open mq_open", 1, Named(OpenFlags)),
    ("openat open_by_handle_at", 2, Named(OpenFlags)),
    ("openat2", 2, InputValue),
    ("access", 1, Named(AccessMode)),
    ("faccessat faccessat2", 2, Named(AccessMode)),
    ("faccessat2", 3, Named(AccessAtFlags)),
    ("newfstatat utimensat fchmodat2", 3, Named(AtFlags)),
    ("fchownat linkat execveat", 4, Named(AtFlags)),
    ("statx", 2, Named(AtFlags)),
    ("unlinkat", 2, Named(UnlinkFlags)),
    ("renameat2", 4, Named(RenameFlags)),
    ("utimensat futimesat", 2, Address),
    ("utimes", 1, Address),
    ("umask", 0, Mode),
    ("flock", 1, Named(LockOperation)),
    ("fcntl", 1, Named(FcntlCommand)),
    ("ioctl", 1, Named(IoctlRequest)),
    ("fadvise64", 3, Named(FileAdvice)),
    ("dup3", 2, Named(DescriptorFlags)),
    ("pipe2", 1, Named(DescriptorFlags)),
    ("pipe pipe2", 0, OutputPair),
    ("eventfd2", 1, Named(EventfdFlags)),
    ("timerfd_create timerfd_settime", 1, Named(TimerfdFlags)),
    ("inotify_init1", 0, Named(InotifyFlags)),
    ("epoll_create1", 0, Named(EpollFlags)),
    ("epoll_ctl", 1, Named(EpollOperation)),
    ("memfd_create", 1, Named(MemfdFlags)),
    ("write pwrite64 sendto mq_timedsend", 1, Input),
    ("setxattr lsetxattr fsetxattr add_key", 2, Input),
    ("sethostname setdomainname", 0, Input),
    ("writev pwritev pwritev2", 1, InputVector),
    ("read pread64 readlink recvfrom mq_timedreceive listxattr llistxattr flistxattr", 1, Output),
    ("readlinkat getxattr lgetxattr fgetxattr", 2, Output),
    ("getrandom", 0, Output),
    ("getrandom", 2, Named(RandomFlags)),
    ("getcwd", 0, OutputString),
    ("mount", 3, Named(MountFlags)),
    ("mount", 4, String),
    ("umount", 1, Named(UnmountFlags)),
    ("fsconfig", 3, String),
    ("mmap mprotect pkey_mprotect", 2, Named(Protection)),
    ("mmap", 3, Named(MapFlags)),
    ("mmap", 5, Hex),
    ("mremap", 3, Named(RemapFlags)),
    ("madvise", 2, Named(Advice)),
    ("msync", 2, Named(SyncFlags)),
    ("execveat", 0, Named(DirectoryFd)),
    ("execve", 1, Strings),
    ("execveat", 2, Strings),
    ("setns", 1, Named(CloneFlags)),
    ("clone", 1, Address),
    ("wait4", 2, Named(WaitOptions)),
    ("waitid", 3, Named(WaitOptions)),
    ("rt_sigprocmask", 0, Named(SignalMaskChange)),
    ("futex", 1, Named(FutexOperation)),
    ("futex", 3, Address),
    ("prctl", 0, Named(PrctlOption)),
    ("getpriority setpriority", 0, Named(PriorityTarget)),
    ("getrlimit setrlimit", 0, Named(Resource)),
    ("prlimit64", 1, Named(Resource)),
    ("setrlimit setitimer sched_setparam", 1, InputValue),
    ("sched_setscheduler", 2, InputValue),
    ("getresuid getresgid", 0, OutputValue),
    ("getresuid getresgid", 1, OutputValue),
    ("getresuid getresgid", 2, OutputValue),
    ("nanosleep settimeofday", 0, InputValue),
    ("nanosleep", 1, Address),
    ("clock_nanosleep", 1, Named(TimerFlags)),
    ("clock_nanosleep", 3, Address),
    ("ppoll", 2, InputValue),
    ("select pselect6 io_getevents io_pgetevents", 4, InputValue),
    ("socket socketpair", 0, Named(AddressFamily)),
    ("socket socketpair", 1, Named(SocketType)),
    ("socket", 2, Named(IpProtocol)),
    ("socketpair", 3, OutputPair),
    ("accept4", 3, Named(SocketFlags)),
    ("accept accept4 getsockname getpeername", 1, OutputAddress),
    ("recvfrom", 4, OutputAddress),
    ("accept accept4 getsockname getpeername", 2, OutputValue),
    ("recvfrom", 5, OutputValue),
    ("sendto recvfrom", 3, Named(MessageFlags)),
    ("sendmsg recvmsg", 2, Named(MessageFlags)),
    ("shutdown", 1, Named(Shutdown)),
    ("setsockopt", 3, Input),
];

/// What the argument at `position` of the system call `name` is, if its type and its name do not say.
pub fn meaning(name: &str, position: usize) -> Option<Meaning> {
    let mut rows = MEANINGS.iter().filter(|&&(_, own, _)| own == position);
    rows.find(|(names, ..)| names.split(' ').any(|own| own == name)).map(|&(.., meaning)| meaning)
}
