/*
 * Carries a file system's requests to the host's file server, on a machine that has no device for that. Each share has a
 * process, which the kernel's driver sees as a FUSE daemon or as a 9p server at the other end of two pipes.
 */
#pragma once

#include "request.h"
#include "text.h"

/* The options of the share's mount name these descriptors. */
enum { DRIVER_INPUT = 100, DRIVER_OUTPUT };

/* A message is at most a mebibyte of data with a header. */
static volatile unsigned char share_message[(1 << 20) + 8192];

/* The relay's own ends, which for FUSE are one descriptor. */
static long requests_from_driver, replies_to_driver;

static long move_descriptor(long from, long to)
{
	long result = from < 0 ? from : sys(dup3, from, to, O_CLOEXEC);

	sys(close, from);
	return result;
}

static long connect_fuse(const char *device)
{
	requests_from_driver = replies_to_driver = DRIVER_INPUT;
	return move_descriptor(sys(openat, AT_FDCWD, device, O_RDWR), DRIVER_INPUT);
}

static long connect_9p(void)
{
	struct pipe requests = { 0 }, replies = { 0 };
	long result = sys(pipe2, &requests, O_CLOEXEC);

	if (result < 0 || (result = sys(pipe2, &replies, O_CLOEXEC)) < 0)
		return result;
	requests_from_driver = requests.reader;
	replies_to_driver = replies.writer;
	move_descriptor(replies.reader, DRIVER_INPUT);
	return move_descriptor(requests.writer, DRIVER_OUTPUT);
}

/* Once the driver has its descriptors, nothing else may keep them open, or it would not notice the end of its relay. */
static void disconnect_driver(void)
{
	sys(close, DRIVER_INPUT);
	sys(close, DRIVER_OUTPUT);
}

/* A 9p message starts with its length, in four bytes with the lowest first. It may come in pieces. */
static long read_9p_request(void)
{
	unsigned long filled = 0, wanted = 4;

	while (filled < wanted && wanted <= sizeof(share_message)) {
		long count = sys(read, requests_from_driver, share_message + filled, wanted - filled);

		if (count <= 0)
			return -EINVAL;
		filled += count;
		if (filled == 4)
			wanted = share_message[0] | share_message[1] << 8 | share_message[2] << 16;
	}
	return filled;
}

/* Starts the process for the share with this index. */
static long start_share_relay(long index)
{
	int is_fuse = requests_from_driver == replies_to_driver;
	long child = sys(clone, SIGCHLD);

	if (child && !is_fuse) {
		sys(close, requests_from_driver);
		sys(close, replies_to_driver);
	}
	if (child)
		return child;

	sys(setsid);
	touch_pages((volatile char *)share_message, sizeof(share_message));
	for (;;) {
		long count = is_fuse ? sys(read, DRIVER_INPUT, share_message, sizeof(share_message)) : read_9p_request();

		if (count < 0)
			exit_with(0);
		count = request(REQUEST_SHARE + index, (char *)share_message, count);
		if (count > 0)
			sys(write, replies_to_driver, share_message, count);
	}
}
