/* What init needs to know about arm64: how to call the kernel, and how to call the host. */
#pragma once

#include "../generic.h"

enum {
	SYS_dup3 = 24, SYS_fcntl = 25, SYS_ioctl = 29, SYS_mknodat = 33, SYS_mkdirat = 34, SYS_unlinkat = 35,
	SYS_symlinkat = 36, SYS_umount2 = 39, SYS_mount = 40, SYS_faccessat = 48, SYS_chdir = 49, SYS_chroot = 51,
	SYS_fchmodat = 53, SYS_fchownat = 54, SYS_fchown = 55, SYS_openat = 56, SYS_close = 57, SYS_pipe2 = 59,
	SYS_read = 63, SYS_write = 64, SYS_readv = 65, SYS_writev = 66, SYS_ppoll = 73, SYS_sync = 81, SYS_exit = 93,
	SYS_init_module = 105, SYS_delete_module = 106, SYS_clock_settime = 112, SYS_sched_setscheduler = 119,
	SYS_sched_yield = 124, SYS_kill = 129, SYS_rt_sigaction = 134, SYS_rt_sigprocmask = 135, SYS_setgid = 144,
	SYS_setuid = 146, SYS_setsid = 157, SYS_setgroups = 159, SYS_sethostname = 161, SYS_umask = 166, SYS_prctl = 167,
	SYS_socket = 198, SYS_clone = 220, SYS_execve = 221, SYS_mmap = 222, SYS_wait4 = 260, SYS_finit_module = 273,
	SYS_statx = 291,
};

static long syscall6(long a, long b, long c, long d, long e, long f, long number)
{
	__asm__(".long 0xaa0603e8"); /* mov x8, x6 */
	__asm__(".long 0xd4000001"); /* svc #0 */
}

/* This has the instruction that QEMU's plugin watches for. */
static void signal_plugin(long operation, void *buffer, long number, volatile long *answer, long key)
{
	__asm__(".long 0xd28cecff"); /* movz xzr, #0x6767 */
}
