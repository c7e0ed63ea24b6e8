/* The system calls that init needs. It has no C library, so that it is the same few kilobytes on every host. */
#pragma once

#include "abi.h"

enum { STDIN, STDOUT, STDERR, STREAM_COUNT };
enum {
	EPERM = 1, ENOENT = 2, ENOEXEC = 8, EAGAIN = 11, ENOMEM = 12, EACCES = 13, EBUSY = 16, EEXIST = 17, ENODEV = 19,
	ENOTDIR = 20, EINVAL = 22, EROFS = 30, ENOSYS = 38, EKEYREJECTED = 129,
};
enum { O_RDWR = 02, O_NOCTTY = 0400, O_NONBLOCK = 04000, O_CLOEXEC = 02000000, F_SETFL = 4, F_DUPFD_CLOEXEC = 1030 };
enum { AT_FDCWD = -100, X_OK = 1, PR_SET_NAME = 15, CLOCK_REALTIME = 0 };
enum { AT_STATX_FORCE_SYNC = 0x2000, STATX_MODE = 2 };
enum { PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20 };
enum { SIGINT = 2, SIGQUIT = 3, SIGKILL = 9, SIGPIPE = 13, SIGCHLD = 17, SIG_BLOCK = 0, SIG_SETMASK = 2, WNOHANG = 1 };
enum { POLLIN = 1, POLLOUT = 4, SCHED_FIFO = 1, SCHED_RESET_ON_FORK = 0x40000000 };
enum { MS_RDONLY = 1, MS_REMOUNT = 32, MS_MOVE = 8192 };
enum { AF_INET = 2, SOCK_DGRAM = 2, SIOCSIFFLAGS = 0x8914, IFF_UP = 1 };
enum { TIOCSCTTY = 0x540e, TIOCMBIS = 0x5416, TIOCMBIC = 0x5417, TIOCM_OUT1 = 0x2000, ECHO = 010, IUTF8 = 040000 };

#define SIGNAL_BIT(signal) (1L << ((signal) - 1))

/* The kernel's set has 64 bits. The signals that init uses are all in its first word. */
struct sigset {
	long words[8 / sizeof(long)];
};

struct sigaction {
	void (*handler)(void);
	long flags;
	void (*restorer)(void);
	struct sigset mask;
};

#ifndef EMPTY_SIGNAL_HANDLER
/* The handler does nothing but interrupt a system call. It returns through the vDSO. */
static void on_child(void)
{
}
#define EMPTY_SIGNAL_HANDLER { .handler = on_child }
#endif

struct pipe {
	int reader, writer;
};

struct iovec {
	void *base;
	long length;
};

struct pollfd {
	int fd;
	short events, revents;
};

struct termios {
	unsigned input, output, control, local;
	char rest[28];
};

struct winsize {
	unsigned short rows, columns, width, height;
};

/* Each member has 64 bits. The only architecture with shorter words is big-endian, so the last word is the lowest. */
#define LOW_WORD (8 / sizeof(long) - 1)
struct timespec {
	long seconds[8 / sizeof(long)], nanoseconds[8 / sizeof(long)];
};

struct statx {
	unsigned char unused_before[136];
	unsigned int device_major, device_minor;
	unsigned long unused_after[112 / sizeof(long)];
};

struct ifreq {
	char name[16];
	short flags;
	char rest[22];
};

/* sys(NAME, ARGUMENT...) makes a system call. The arguments that are left out are 0. */
#define sys(...) sys_padded(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define sys_padded(name, a, b, c, d, e, f, ...) \
	syscall6((long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f), SYS_##name)
