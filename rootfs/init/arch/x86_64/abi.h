/* What init needs to know about x86-64: how to call the kernel, how to call the host, and how a signal returns. */
#pragma once

#include "../generic.h"

enum {
	SYS_read = 0, SYS_write = 1, SYS_close = 3, SYS_mmap = 9, SYS_rt_sigaction = 13, SYS_rt_sigprocmask = 14,
	SYS_ioctl = 16, SYS_readv = 19, SYS_writev = 20, SYS_sched_yield = 24, SYS_socket = 41, SYS_clone = 56,
	SYS_execve = 59, SYS_exit = 60, SYS_wait4 = 61, SYS_kill = 62, SYS_fcntl = 72, SYS_chdir = 80, SYS_fchown = 93,
	SYS_umask = 95, SYS_setuid = 105, SYS_setgid = 106, SYS_setsid = 112, SYS_setgroups = 116,
	SYS_sched_setscheduler = 144, SYS_prctl = 157, SYS_chroot = 161, SYS_sync = 162, SYS_mount = 165,
	SYS_umount2 = 166, SYS_sethostname = 170, SYS_ioperm = 173, SYS_init_module = 175, SYS_delete_module = 176,
	SYS_clock_settime = 227, SYS_openat = 257, SYS_mkdirat = 258, SYS_mknodat = 259, SYS_fchownat = 260,
	SYS_unlinkat = 263, SYS_symlinkat = 266, SYS_fchmodat = 268, SYS_faccessat = 269, SYS_ppoll = 271, SYS_dup3 = 292,
	SYS_pipe2 = 293, SYS_finit_module = 313, SYS_statx = 332,
};

static inline long syscall6(long a, long b, long c, long d, long e, long f, long number)
{
	register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = f;

	asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory");
	return number;
}

/* The kernel starts a program with argc on top of its stack, and then argv and the environment. */
asm(".globl _start\n"
    "_start: movq %rsp, %rdi; call start");

enum { SA_RESTORER = 0x04000000 };

/* The handler does nothing but interrupt a system call. The restorer calls rt_sigreturn. */
void on_child(void), return_from_signal(void);
asm("on_child: ret\n"
    "return_from_signal: movl $15, %eax; syscall");

#define EMPTY_SIGNAL_HANDLER { .handler = on_child, .flags = SA_RESTORER, .restorer = return_from_signal }

/* This NOP is the instruction that QEMU's plugin watches for. */
static inline void signal_plugin(long operation, void *buffer, long number, volatile long *answer, long key)
{
	register long r8 asm("r8") = key;

	asm volatile("nopl 0x67676767(%%rax)" : : "D"(operation), "S"(buffer), "d"(number), "c"(answer), "r"(r8) : "memory");
}

/* guestgraph's own VMM runs only this architecture, and has two other ways for a request to reach it. */
#define HAS_KVM_REQUESTS

/* A write to this port exits to the host, which reads the request from the registers and answers in %rax. */
#define REQUEST_PORT 0xe6

/* Gives this process the right to use that port, or takes it away. Returns a negative error number on failure. */
static inline long allow_direct_requests(int allowed)
{
	return syscall6(REQUEST_PORT, 1, allowed, 0, 0, 0, SYS_ioperm);
}

static long request_directly(long operation, void *buffer, long number)
{
	long answer;

	asm volatile("outb %%al, %1"
		     : "=a"(answer)
		     : "N"(REQUEST_PORT), "D"(operation), "S"(buffer), "d"(number)
		     : "memory");
	return answer;
}
