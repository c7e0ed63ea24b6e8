/*
 * Makes requests of the host. rootfs/src/command/request.rs is the other end.
 *
 * A direct request makes no system call, and so stays out of the trace. But it needs a privilege that a kernel may not
 * give, as under lockdown. The request is then put in a mailbox, and the host is signalled through the console's driver.
 */
#pragma once

#include "syscall.h"

enum {
	REQUEST_START, REQUEST_STOP, REQUEST_STDOUT, REQUEST_STDERR, REQUEST_STDIN, REQUEST_EXIT, REQUEST_MUST_END
};

/* The host clears `pending` when it answers. The linker puts this at an address that the host knows. */
#define MAILBOX_PENDING 0x6775657374726571L
static volatile struct {
	long pending, operation, address, number, answer;
} mailbox __attribute__((section(".mailbox")));

/* A signal is lost if another process raises the line first. Only init and its child, before its exec, ever do. */
#define MAX_SIGNALS 16

static int console, has_direct_requests;

static long request_by_mailbox(long operation, void *buffer, long number)
{
	int line = TIOCM_OUT1;

	mailbox.operation = operation;
	mailbox.address = (long)buffer;
	mailbox.number = number;
	mailbox.answer = -1;
	mailbox.pending = MAILBOX_PENDING;
	for (int signals = 0; mailbox.pending && signals < MAX_SIGNALS; signals++) {
		sys(ioctl, console, TIOCMBIC, &line);
		sys(ioctl, console, TIOCMBIS, &line);
	}
	return mailbox.answer;
}

static long request(long operation, void *buffer, long number)
{
	return (has_direct_requests ? request_directly : request_by_mailbox)(operation, buffer, number);
}

/* Opens the console, on which the host also rings its doorbell. Returns a negative number if no request gets through. */
static long connect_to_host(void)
{
	struct termios modes = { 0 };

	console = sys(open, "/dev/ttyS0", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
	sys(ioctl, console, TCGETS, &modes);
	modes.local &= ~ECHO;
	sys(ioctl, console, TCSETS, &modes);
	has_direct_requests = allow_direct_requests(1) == 0;
	return request(REQUEST_MUST_END, 0, 0);
}
