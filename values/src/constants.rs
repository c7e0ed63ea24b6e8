//! The names of the flags and constants in Linux's interface to programs. Their values come from its own headers, through the
//! `linux-raw-sys` crate. Flags are listed in the order that strace prints them in.

use guestgraph_graph::value::{Flag, Type};
use guestgraph_guest::{Architecture, FlagNames};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::*;
use linux_raw_sys::prctl::*;

/// Makes a list of the value and the name of each constant.
macro_rules! named {
    ($($name:ident)*) => { [$((i64::from($name), stringify!($name))),*] };
}

type Named<'a> = &'a [(i64, &'a str)];

const INT_SIZE: u8 = 4;

fn enumeration(constants: Named<'_>) -> Type {
    Type::Enum(INT_SIZE, constants.iter().map(|&(value, name)| (value, name.into())).collect())
}

/// Makes flags whose bits in `mask` hold one of `choices`, and whose other bits are each one of `bits`.
fn choice_and_bits(mask: u32, choices: Named<'_>, bits: Named<'_>) -> Type {
    let choices = choices.iter().map(|&(value, name)| Flag::new(mask.into(), value.cast_unsigned(), name));
    let bits = bits.iter().map(|&(value, name)| Flag::new(value.cast_unsigned(), value.cast_unsigned(), name));
    Type::Flags(INT_SIZE, choices.chain(bits).collect())
}

fn bits(bits: Named<'_>) -> Type {
    choice_and_bits(0, &[], bits)
}

/// Makes flags of this size from one of the kernel's own tables.
pub fn from_kernel(size: u8, names: &FlagNames) -> Type {
    Type::Flags(size, names.iter().map(|(bits, name)| Flag::new(*bits, *bits, name)).collect())
}

/// A kind of integer whose values have names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Constants {
    AccessAtFlags,
    AccessMode,
    AddressFamily,
    Advice,
    AtFlags,
    Clock,
    CloneFlags,
    DescriptorFlags,
    DirectoryFd,
    EpollFlags,
    EpollOperation,
    EventfdFlags,
    FcntlCommand,
    FileAdvice,
    FutexOperation,
    InotifyFlags,
    IoctlRequest,
    IpProtocol,
    LockOperation,
    MapFlags,
    MemfdFlags,
    MessageFlags,
    MountFlags,
    OpenFlags,
    PrctlOption,
    PriorityTarget,
    Protection,
    RandomFlags,
    RemapFlags,
    RenameFlags,
    Resource,
    Shutdown,
    Signal,
    SignalMaskChange,
    SocketFlags,
    SocketType,
    SyncFlags,
    TimerFlags,
    TimerfdFlags,
    UnlinkFlags,
    UnmountFlags,
    WaitOptions,
    Whence,
}

impl Constants {
    pub fn kind(self, architecture: Architecture) -> Type {
        crate::arch::adapt_flags(architecture, self.kind_on_x86_64())
    }

    fn kind_on_x86_64(self) -> Type {
        // Programs know these by names that the kernel's own headers do not give them.
        let socket_flags = [(O_CLOEXEC.into(), "SOCK_CLOEXEC"), (O_NONBLOCK.into(), "SOCK_NONBLOCK")];
        match self {
            Self::AccessAtFlags => bits(&named![AT_SYMLINK_NOFOLLOW AT_EACCESS AT_EMPTY_PATH]),
            Self::AccessMode => choice_and_bits(u32::MAX, &named![F_OK], &named![R_OK W_OK X_OK]),
            Self::AddressFamily => enumeration(&named![
                AF_UNSPEC AF_UNIX AF_INET AF_BRIDGE AF_INET6 AF_KEY AF_NETLINK AF_PACKET AF_RDS AF_CAN AF_TIPC AF_BLUETOOTH
                AF_ALG AF_NFC AF_VSOCK AF_KCM AF_SMC AF_XDP
            ]),
            Self::Advice => enumeration(&named![
                MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MADV_DONTNEED MADV_FREE MADV_REMOVE MADV_DONTFORK
                MADV_DOFORK MADV_MERGEABLE MADV_UNMERGEABLE MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_DONTDUMP MADV_DODUMP
                MADV_WIPEONFORK MADV_KEEPONFORK MADV_COLD MADV_PAGEOUT MADV_POPULATE_READ MADV_POPULATE_WRITE MADV_COLLAPSE
            ]),
            Self::AtFlags => {
                bits(&named![AT_SYMLINK_NOFOLLOW AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT AT_EMPTY_PATH AT_RECURSIVE])
            }
            Self::Clock => enumeration(&named![
                CLOCK_REALTIME CLOCK_MONOTONIC CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID CLOCK_MONOTONIC_RAW
                CLOCK_REALTIME_COARSE CLOCK_MONOTONIC_COARSE CLOCK_BOOTTIME CLOCK_REALTIME_ALARM CLOCK_BOOTTIME_ALARM CLOCK_TAI
            ]),
            Self::CloneFlags => {
                let flags = named![
                    CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_PTRACE CLONE_VFORK CLONE_PARENT CLONE_THREAD
                    CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS CLONE_PARENT_SETTID CLONE_CHILD_CLEARTID CLONE_UNTRACED
                    CLONE_CHILD_SETTID CLONE_NEWCGROUP CLONE_NEWUTS CLONE_NEWIPC CLONE_NEWUSER CLONE_NEWPID CLONE_NEWNET CLONE_IO
                ];
                let Type::Flags(size, mut flags) = bits(&flags) else { unreachable!("`bits` makes flags") };
                flags.push(Flag::new(CSIGNAL.into(), SIGCHLD.into(), "SIGCHLD"));
                Type::Flags(size, flags)
            }
            Self::DescriptorFlags => bits(&named![O_NONBLOCK O_DIRECT O_CLOEXEC]),
            Self::DirectoryFd => enumeration(&named![AT_FDCWD]),
            Self::EpollFlags => bits(&named![EPOLL_CLOEXEC]),
            Self::EpollOperation => enumeration(&named![EPOLL_CTL_ADD EPOLL_CTL_DEL EPOLL_CTL_MOD]),
            Self::EventfdFlags => bits(&named![EFD_SEMAPHORE EFD_CLOEXEC EFD_NONBLOCK]),
            Self::FcntlCommand => enumeration(&named![
                F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_SETOWN F_GETOWN F_OFD_GETLK F_OFD_SETLK
                F_OFD_SETLKW F_SETLEASE F_GETLEASE F_NOTIFY F_DUPFD_CLOEXEC F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS
            ]),
            Self::FileAdvice => enumeration(&named![
                POSIX_FADV_NORMAL POSIX_FADV_RANDOM POSIX_FADV_SEQUENTIAL POSIX_FADV_WILLNEED POSIX_FADV_DONTNEED
                POSIX_FADV_NOREUSE
            ]),
            Self::FutexOperation => enumeration(&named![
                FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP FUTEX_LOCK_PI FUTEX_UNLOCK_PI
                FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET FUTEX_WAIT_PRIVATE FUTEX_WAKE_PRIVATE FUTEX_REQUEUE_PRIVATE
                FUTEX_CMP_REQUEUE_PRIVATE FUTEX_WAKE_OP_PRIVATE FUTEX_LOCK_PI_PRIVATE FUTEX_UNLOCK_PI_PRIVATE
                FUTEX_WAIT_BITSET_PRIVATE FUTEX_WAKE_BITSET_PRIVATE
            ]),
            Self::InotifyFlags => bits(&named![IN_NONBLOCK IN_CLOEXEC]),
            Self::IoctlRequest => {
                let requests = named![
                    TCGETS TCSETS TCSETSW TCSETSF TCFLSH TIOCSCTTY TIOCGPGRP TIOCSPGRP TIOCGWINSZ TIOCSWINSZ TIOCNOTTY TIOCGPTN
                    TIOCSPTLCK FIONREAD FIONBIO FIOCLEX FIONCLEX FICLONE FS_IOC_GETFLAGS FS_IOC_SETFLAGS FS_IOC_FIEMAP BLKGETSIZE64
                    BLKSSZGET BLKFLSBUF BLKDISCARD
                ];
                choice_and_bits(u32::MAX, &requests, &[])
            }
            Self::IpProtocol => {
                enumeration(&[(IPPROTO_TCP as i64, "IPPROTO_TCP"), (IPPROTO_UDP as i64, "IPPROTO_UDP")])
            }
            Self::LockOperation => bits(&named![LOCK_SH LOCK_EX LOCK_NB LOCK_UN]),
            Self::MapFlags => choice_and_bits(
                MAP_TYPE,
                &named![MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE],
                &named![
                    MAP_FIXED MAP_ANONYMOUS MAP_32BIT MAP_NORESERVE MAP_POPULATE MAP_NONBLOCK MAP_GROWSDOWN MAP_DENYWRITE
                    MAP_EXECUTABLE MAP_LOCKED MAP_STACK MAP_HUGETLB MAP_SYNC MAP_FIXED_NOREPLACE
                ],
            ),
            Self::MemfdFlags => bits(&named![MFD_CLOEXEC MFD_ALLOW_SEALING MFD_HUGETLB MFD_NOEXEC_SEAL MFD_EXEC]),
            Self::MessageFlags => bits(&named![
                MSG_OOB MSG_PEEK MSG_DONTROUTE MSG_CTRUNC MSG_TRUNC MSG_DONTWAIT MSG_EOR MSG_WAITALL MSG_CONFIRM MSG_ERRQUEUE
                MSG_NOSIGNAL MSG_MORE MSG_CMSG_CLOEXEC
            ]),
            Self::MountFlags => choice_and_bits(
                MS_MGC_MSK,
                &named![MS_MGC_VAL],
                &named![
                    MS_RDONLY MS_NOSUID MS_NODEV MS_NOEXEC MS_SYNCHRONOUS MS_REMOUNT MS_MANDLOCK MS_DIRSYNC MS_NOSYMFOLLOW MS_NOATIME
                    MS_NODIRATIME MS_BIND MS_MOVE MS_REC MS_SILENT MS_POSIXACL MS_UNBINDABLE MS_PRIVATE MS_SLAVE MS_SHARED MS_RELATIME
                    MS_I_VERSION MS_STRICTATIME MS_LAZYTIME
                ],
            ),
            Self::OpenFlags => choice_and_bits(
                O_ACCMODE,
                &named![O_RDONLY O_WRONLY O_RDWR O_ACCMODE],
                &named![
                    O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC O_DSYNC O_DIRECT O_LARGEFILE O_NOFOLLOW O_NOATIME
                    O_CLOEXEC O_PATH O_TMPFILE O_DIRECTORY FASYNC
                ],
            ),
            Self::PrctlOption => enumeration(&named![
                PR_SET_PDEATHSIG PR_GET_PDEATHSIG PR_GET_DUMPABLE PR_SET_DUMPABLE PR_SET_KEEPCAPS PR_SET_NAME PR_GET_NAME
                PR_SET_SECCOMP PR_CAPBSET_READ PR_CAPBSET_DROP PR_SET_TIMERSLACK PR_SET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS
                PR_GET_NO_NEW_PRIVS PR_CAP_AMBIENT
            ]),
            Self::PriorityTarget => enumeration(&named![PRIO_PROCESS PRIO_PGRP PRIO_USER]),
            Self::Protection => choice_and_bits(
                u32::MAX,
                &named![PROT_NONE],
                &named![
                    PROT_READ PROT_WRITE PROT_EXEC PROT_SEM PROT_GROWSDOWN PROT_GROWSUP
                ],
            ),
            Self::RandomFlags => bits(&named![GRND_NONBLOCK GRND_RANDOM GRND_INSECURE]),
            Self::RemapFlags => bits(&named![MREMAP_MAYMOVE MREMAP_FIXED MREMAP_DONTUNMAP]),
            Self::RenameFlags => bits(&named![RENAME_NOREPLACE RENAME_EXCHANGE RENAME_WHITEOUT]),
            Self::Resource => enumeration(&named![
                RLIMIT_CPU RLIMIT_FSIZE RLIMIT_DATA RLIMIT_STACK RLIMIT_CORE RLIMIT_RSS RLIMIT_NPROC RLIMIT_NOFILE RLIMIT_MEMLOCK
                RLIMIT_AS RLIMIT_LOCKS RLIMIT_SIGPENDING RLIMIT_MSGQUEUE RLIMIT_NICE RLIMIT_RTPRIO RLIMIT_RTTIME
            ]),
            Self::Shutdown => enumeration(&named![SHUT_RD SHUT_WR SHUT_RDWR]),
            Self::Signal => enumeration(&named![
                SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM
                SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO
                SIGPWR SIGSYS
            ]),
            Self::SignalMaskChange => enumeration(&named![SIG_BLOCK SIG_UNBLOCK SIG_SETMASK]),
            Self::SocketFlags => bits(&socket_flags),
            Self::SocketType => {
                choice_and_bits(0xf, &named![SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_RDM SOCK_SEQPACKET], &socket_flags)
            }
            Self::SyncFlags => bits(&named![MS_ASYNC MS_INVALIDATE MS_SYNC]),
            Self::TimerFlags => bits(&named![TIMER_ABSTIME]),
            Self::TimerfdFlags => bits(&named![TFD_TIMER_ABSTIME TFD_TIMER_CANCEL_ON_SET TFD_CLOEXEC TFD_NONBLOCK]),
            Self::UnlinkFlags => bits(&named![AT_REMOVEDIR]),
            Self::UnmountFlags => bits(&named![MNT_FORCE MNT_DETACH MNT_EXPIRE UMOUNT_NOFOLLOW]),
            Self::WaitOptions => bits(&named![WNOHANG WEXITED WSTOPPED WCONTINUED WNOWAIT __WCLONE __WALL __WNOTHREAD]),
            Self::Whence => enumeration(&named![SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE]),
        }
    }
}

/// The flags with which `open` uses its mode.
pub const CREATING_FLAGS: u32 = O_CREAT | __O_TMPFILE;
/// The bit that both kinds of device have in their mode, and no other kind of file.
pub const DEVICE_MODE_BIT: u32 = S_IFCHR;
