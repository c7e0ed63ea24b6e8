/* The system calls that init needs. It has no C library, so that it is the same few kilobytes on every host. */
#pragma once

#include "abi.h"

enum { STDIN, STDOUT, STDERR, STREAM_COUNT };
enum { ENOENT = 2, ENOEXEC = 8, EAGAIN = 11 };
enum { O_RDWR = 02, O_NOCTTY = 0400, O_NONBLOCK = 04000, O_CLOEXEC = 02000000, F_SETFL = 4 };
enum { SIGKILL = 9, SIGPIPE = 13, SIGCHLD = 17, SIG_SETMASK = 2, WNOHANG = 1 };
enum { POLLIN = 1, POLLOUT = 4, SCHED_FIFO = 1, SCHED_RESET_ON_FORK = 0x40000000 };
enum { MS_RDONLY = 1, MS_REMOUNT = 32, MS_BIND = 4096 };
enum { AF_INET = 2, SOCK_DGRAM = 2, SIOCSIFFLAGS = 0x8914, IFF_UP = 1 };
enum { TCGETS = 0x5401, TCSETS = 0x5402, ECHO = 010, TIOCMBIS = 0x5416, TIOCMBIC = 0x5417, TIOCM_OUT1 = 0x2000 };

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
	char rest[20];
};

struct ifreq {
	char name[16];
	short flags;
	char rest[22];
};

/* sys(NAME, ARGUMENT...) makes a system call. The arguments that are left out are 0. */
#define sys(...) sys_padded(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define sys_padded(name, a, b, c, d, e, ...) syscall5(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))
