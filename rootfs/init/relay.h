/*
 * Relays the command's standard streams between the host and its pipes, or its terminal.
 *
 * This runs while the trace is recorded, so it uses readv and writev, which few people trace.
 */
#pragma once

#include "request.h"
#include "syscall.h"
#include "terminal.h"

/* The relay polls its end of each stream's pipe, and then the doorbell. A closed stream's descriptor is -1. */
enum { DOORBELL = STREAM_COUNT, POLLED_COUNT };
static struct pollfd polled[POLLED_COUNT];

static char output[BUFFER_BYTES], input[PAGE_BYTES];
/* These bound the bytes of `input` that have come from the host and have not yet gone into the pipe. */
static long input_start, input_end;

static long read_into_output(int fd)
{
	struct iovec vector = { .base = output, .length = sizeof(output) };

	return sys(readv, fd, &vector, 1);
}

static void close_stream(int stream)
{
	sys(close, polled[stream].fd);
	polled[stream].fd = -1;
}

/* Returns whether there may be more. */
static int relay_output(int stream)
{
	long operation = stream == STDOUT ? REQUEST_STDOUT : REQUEST_STDERR;
	long count = read_into_output(polled[stream].fd);

	if (count == -EAGAIN)
		return 0;
	if (count > 0 && request(operation, output, count) >= 0)
		return 1;
	/* If nobody reads the host's end any more, the command gets the SIGPIPE or the hangup that it would get there. */
	close_stream(stream);
	if (has_terminal())
		close_stream(STDIN);
	return 0;
}

/* Moves input until the host has none or the pipe is full. In the second case it asks to be told when there is room. */
static void relay_input(void)
{
	polled[STDIN].events = 0;
	while (polled[STDIN].fd >= 0) {
		if (input_start == input_end) {
			touch_pages(input, sizeof(input));
			long count = request(REQUEST_STDIN, input, sizeof(input));

			if (count < 0)
				close_stream(STDIN);
			if (count <= 0)
				return;
			input_start = 0;
			input_end = count;
		}

		struct iovec vector = { .base = input + input_start, .length = input_end - input_start };
		long count = sys(writev, polled[STDIN].fd, &vector, 1);

		if (count == -EAGAIN) {
			polled[STDIN].events = POLLOUT;
			return;
		}
		if (count < 0)
			close_stream(STDIN);
		else
			input_start += count;
	}
}

/* Takes over the relay's end of each pipe, and passes on the input that the host has already. */
static void relay_start(const int relay_ends[STREAM_COUNT])
{
	for (int index = 0; index < POLLED_COUNT; index++) {
		polled[index].fd = index == DOORBELL ? console : relay_ends[index];
		polled[index].events = POLLIN;
	}
	relay_input();
}

/*
 * Sleeps until a stream is ready or a signal comes that is not blocked, and then relays what is ready. Returns whether
 * the host wants the run to end. The host rings the doorbell for that, and when it has input or a new window size:
 * it types a newline.
 */
static int relay_once(const struct sigset *blocked)
{
	struct timespec interval = { .seconds = { [LOW_WORD] = 1 } };
	int input_has_ended = has_terminal() && polled[STDIN].fd < 0;

	if (sys(ppoll, polled, POLLED_COUNT, input_has_ended ? &interval : 0, blocked, sizeof(*blocked)) == 0)
		type_end_of_file(polled[STDOUT].fd);
	if (polled[DOORBELL].revents) {
		read_into_output(polled[DOORBELL].fd);
		update_window_size();
	}
	/* Any other event means that the command has closed its input. */
	if (polled[STDIN].revents & ~POLLOUT)
		close_stream(STDIN);
	if (polled[STDIN].revents || polled[DOORBELL].revents)
		relay_input();
	for (int stream = STDOUT; stream <= STDERR; stream++)
		if (polled[stream].revents)
			relay_output(stream);
	return polled[DOORBELL].revents && request(REQUEST_MUST_END, 0, 0) > 0;
}

/* This many reads empty any pipe or terminal. The bound is for background jobs, which could write for ever. */
#define MAX_LAST_READS 64

static void relay_remaining_output(void)
{
	for (int stream = STDOUT; stream <= STDERR; stream++)
		for (int reads = 0; reads < MAX_LAST_READS && polled[stream].fd >= 0 && relay_output(stream); reads++)
			;
}
