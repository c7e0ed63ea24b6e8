/*
 * Makes requests of the host. rootfs/src/command/request.rs is the other end.
 *
 * Under QEMU a request is an instruction that the plugin watches for, and that otherwise does nothing. Under KVM a direct
 * request is port I/O. Neither makes a system call, and so both stay out of the trace. But port I/O needs a privilege that
 * a kernel may not give, as under lockdown. The request is then put in a mailbox, and the host is signalled through the
 * console's driver.
 */
#pragma once

#include "syscall.h"

enum {
	REQUEST_START, REQUEST_STOP, REQUEST_STDOUT, REQUEST_STDERR, REQUEST_STDIN, REQUEST_EXIT, REQUEST_MUST_END,
	REQUEST_WINDOW_SIZE, REQUEST_FIND_MODULE, REQUEST_READ_MODULE, REQUEST_PARSE_TRACE, REQUEST_BEGIN_TRACE,
	REQUEST_END_TRACE, REQUEST_TIME,
	/* The index of a share is added to this one. */
	REQUEST_SHARE,
};

/* The host reads and writes no more than this in one request, other than for a share. */
enum { BUFFER_BYTES = 65536, PAGE_BYTES = 4096 };

/* This tells a request from another program's use of the same instruction. */
enum { PLUGIN_KEY = 0x67726571 };

static int console;

static long request_of_plugin(long operation, void *buffer, long number)
{
	volatile long answer = -1;

	signal_plugin(operation, buffer, number, &answer, PLUGIN_KEY);
	return answer;
}

static long open_console(void)
{
	return console = sys(openat, AT_FDCWD, "/.guestgraph/console", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
}

#ifdef HAS_KVM_REQUESTS

/* The host clears `pending` when it answers. The linker puts this at an address that the host knows. */
#define MAILBOX_PENDING 0x6775657374726571L
static volatile struct {
	long pending, operation, address, number, answer;
} mailbox __attribute__((section(".mailbox")));

/* A signal is lost if another process raises the line first. Only this program ever does. */
#define MAX_SIGNALS 16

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

static long (*request)(long operation, void *buffer, long number) = request_by_mailbox;

/* Returns whether this process can make requests without the console. */
static int choose_requests(void)
{
	if (request_of_plugin(REQUEST_MUST_END, 0, 0) >= 0)
		request = request_of_plugin;
	else if (allow_direct_requests(1) == 0)
		request = request_directly;
	return request != request_by_mailbox;
}

/* Keeping this permission would change the kernel's paths for a command's forks and context switches. */
static void give_up_direct_requests(void)
{
	if (request == request_directly)
		allow_direct_requests(0);
}

#else

#define request request_of_plugin
#define choose_requests() 1
#define give_up_direct_requests()

#endif

/* The host writes without the kernel's knowledge, so each page of a buffer must be present and ours alone. */
static void touch_pages(volatile char *buffer, long size)
{
	for (long offset = 0; offset < size; offset += PAGE_BYTES)
		buffer[offset] = buffer[offset];
	buffer[size - 1] = buffer[size - 1];
}

/* Sends the first `count` bytes of a buffer of BUFFER_BYTES. Returns the length of the answer that replaces them. */
static long ask(long operation, volatile char *buffer, long count)
{
	touch_pages(buffer, BUFFER_BYTES);
	return request(operation, (char *)buffer, count);
}

/* Lets a process other than init make requests. Returns a negative number if it may not. */
static long connect_helper(void)
{
	return choose_requests() ? 0 : open_console();
}

/* Opens the console, on which the host also rings its doorbell. Returns a negative number if no request gets through. */
static long connect_to_host(void)
{
	struct termios modes = { 0 };

	open_console();
	sys(ioctl, console, TCGETS, &modes);
	modes.local &= ~ECHO;
	sys(ioctl, console, TCSETS, &modes);
	(void)choose_requests();
	return request(REQUEST_MUST_END, 0, 0);
}
