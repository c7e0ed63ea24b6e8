/*
 * Makes requests of the host. rootfs/src/command/request.rs is the other end.
 *
 * A direct request makes no system call, and so stays out of the trace. But it needs a privilege that a kernel may not
 * give, as under lockdown. The request is then put in a mailbox, and the host is signalled through the console's driver.
 */
#pragma once

#include "syscall.h"

enum {
	REQUEST_START, REQUEST_STOP, REQUEST_STDOUT, REQUEST_STDERR, REQUEST_STDIN, REQUEST_EXIT, REQUEST_MUST_END,
	REQUEST_WINDOW_SIZE, REQUEST_FIND_MODULE, REQUEST_READ_MODULE, REQUEST_PARSE_TRACE, REQUEST_BEGIN_TRACE,
	REQUEST_END_TRACE, REQUEST_TIME,
};

/* The host reads and writes no more than this in one request. */
enum { BUFFER_BYTES = 65536, PAGE_BYTES = 4096 };

/* The host clears `pending` when it answers. The linker puts this at an address that the host knows. */
#define MAILBOX_PENDING 0x6775657374726571L
static volatile struct {
	long pending, operation, address, number, answer;
} mailbox __attribute__((section(".mailbox")));

/* A signal is lost if another process raises the line first. Only this program ever does. */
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

/* Sends the first `count` bytes of a buffer of BUFFER_BYTES. Returns the length of the answer that replaces them. */
static long ask(long operation, volatile char *buffer, long count)
{
	/* The host writes without the kernel's knowledge, so each page must be present and ours alone. */
	for (long offset = 0; offset < BUFFER_BYTES; offset += PAGE_BYTES)
		buffer[offset] = buffer[offset];
	buffer[BUFFER_BYTES - 1] = buffer[BUFFER_BYTES - 1];
	return request(operation, (char *)buffer, count);
}

/* Keeping this permission would change the kernel's paths for a command's forks and context switches. */
static void give_up_direct_requests(void)
{
	if (has_direct_requests)
		allow_direct_requests(0);
}

static long open_console(void)
{
	return console = sys(open, "/dev/ttyS0", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
}

/* Lets a process other than init make requests. Returns a negative number if it may not. */
static long connect_helper(void)
{
	has_direct_requests = allow_direct_requests(1) == 0;
	return has_direct_requests ? 0 : open_console();
}

/* Opens the console, on which the host also rings its doorbell. Returns a negative number if no request gets through. */
static long connect_to_host(void)
{
	struct termios modes = { 0 };

	open_console();
	sys(ioctl, console, TCGETS, &modes);
	modes.local &= ~ECHO;
	sys(ioctl, console, TCSETS, &modes);
	has_direct_requests = allow_direct_requests(1) == 0;
	return request(REQUEST_MUST_END, 0, 0);
}
