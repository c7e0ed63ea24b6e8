/* The pseudo-terminal that a command gets in place of pipes. */
#pragma once

#include "request.h"
#include "setup.h"

enum { END_OF_FILE_KEY = 'D' & 0x1f };

/* The command's side. Init keeps it open, so that the terminal does not hang up if the command closes it for a while. */
static int terminal = -1;

static int has_terminal(void)
{
	return terminal >= 0;
}

/* The kernel signals the foreground job only if the size is a new one. */
static void update_window_size(void)
{
	long size = has_terminal() ? request(REQUEST_WINDOW_SIZE, 0, 0) : -1;
	struct winsize window = { .rows = size >> 16, .columns = size };

	if (size >= 0)
		sys(ioctl, terminal, TIOCSWINSZ, &window);
}

/* Makes one terminal for all three standard streams. The relay's ends do not block. */
static void make_terminal(int command_ends[STREAM_COUNT], int relay_ends[STREAM_COUNT])
{
	const char *failure = "the guest cannot make a terminal, which takes CONFIG_UNIX98_PTYS=y";
	int master = require(sys(openat, AT_FDCWD, "/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC), failure), locked = 0;
	struct termios modes = { 0 };

	sys(ioctl, master, TIOCSPTLCK, &locked);
	terminal = require(sys(ioctl, master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), failure);
	sys(ioctl, terminal, TCGETS, &modes);
	modes.input |= IUTF8;
	sys(ioctl, terminal, TCSETS, &modes);
	update_window_size();
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		command_ends[stream] = terminal;
	relay_ends[STDIN] = sys(fcntl, master, F_DUPFD_CLOEXEC, STREAM_COUNT);
	relay_ends[STDOUT] = master;
	relay_ends[STDERR] = -1;
}

/*
 * A terminal has no end. So once the host's input has ended, Ctrl-D is typed whenever all else has been read. Once would
 * not do, because a shell loses one that was typed before it changed the terminal's mode.
 */
static void type_end_of_file(int master)
{
	char key = END_OF_FILE_KEY;
	struct iovec vector = { .base = &key, .length = 1 };
	int unread = 0;

	sys(ioctl, terminal, TIOCINQ, &unread);
	if (!unread)
		sys(writev, master, &vector, 1);
}
