/* What init needs to know about PowerPC, in either word size: how to call the kernel, and how to call the host. */
#pragma once

enum {
	SYS_exit = 1, SYS_read = 3, SYS_write = 4, SYS_close = 6, SYS_execve = 11, SYS_chdir = 12, SYS_mount = 21,
	SYS_setuid = 23, SYS_sync = 36, SYS_kill = 37, SYS_setgid = 46, SYS_umount2 = 52, SYS_ioctl = 54, SYS_fcntl = 55,
	SYS_umask = 60, SYS_chroot = 61, SYS_setsid = 66, SYS_sethostname = 74, SYS_setgroups = 81, SYS_mmap = 90,
	SYS_fchown = 95, SYS_wait4 = 114, SYS_clone = 120, SYS_init_module = 128, SYS_delete_module = 129,
	SYS_readv = 145, SYS_writev = 146, SYS_sched_setscheduler = 156, SYS_sched_yield = 158, SYS_prctl = 171,
	SYS_rt_sigaction = 173, SYS_rt_sigprocmask = 174, SYS_openat = 286, SYS_mkdirat = 287, SYS_mknodat = 288,
	SYS_fchownat = 289, SYS_unlinkat = 292, SYS_symlinkat = 295, SYS_fchmodat = 297, SYS_faccessat = 298,
	SYS_dup3 = 316, SYS_pipe2 = 317, SYS_socket = 326, SYS_finit_module = 353, SYS_statx = 383,
#if WORD_SIZE == 8
	SYS_clock_settime = 245, SYS_ppoll = 281,
#else
	/* These are the forms with 64-bit times. */
	SYS_clock_settime = 404, SYS_ppoll = 414,
#endif
};

enum { MAP_NORESERVE = 0x40 };
enum { TCGETS = 0x402c7413, TCSETS = 0x802c7414, TIOCSWINSZ = 0x80087467, TIOCINQ = 0x4004667f };
enum { TIOCSPTLCK = 0x80045431, TIOCGPTPEER = 0x20005441 };

/* The kernel gives an error as a positive number, and sets the summary overflow bit. */
static long syscall6(long a, long b, long c, long d, long e, long f, long number)
{
	__asm__(".long 0x7d204b78"); /* mr r0, r9 */
	__asm__(".long 0x44000002"); /* sc */
	__asm__(".long 0x40830008"); /* bns .+8 */
	__asm__(".long 0x7c6300d0"); /* neg r3, r3 */
}

/* This has the instruction that QEMU's plugin watches for. */
static void signal_plugin(long operation, void *buffer, long number, volatile long *answer, long key)
{
	__asm__(".long 0x2b806767"); /* cmplwi cr7, r0, 0x6767 */
}
