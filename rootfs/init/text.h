/* The little that these programs do with strings. */
#pragma once

#include "syscall.h"

static long length(const char *text)
{
	long count = 0;

	while (text[count])
		count++;
	return count;
}

/* Returns what follows `prefix` in `text`, or NULL if `text` starts otherwise. */
static const char *after_prefix(const char *text, const char *prefix)
{
	while (*prefix)
		if (*text++ != *prefix++)
			return 0;
	return text;
}

static int equal(const char *one, const char *other)
{
	const char *rest = after_prefix(one, other);

	return rest && !*rest;
}

static const char *base_name(const char *path)
{
	const char *name = path;

	for (; *path; path++)
		if (*path == '/')
			name = path + 1;
	return name;
}

static long parse_number(const char *digits)
{
	long number = 0;

	while (*digits >= '0' && *digits <= '9')
		number = 10 * number + *digits++ - '0';
	return number;
}

/* The result lasts until the next call. */
static const char *format_number(unsigned long number)
{
	static char digits[24];
	char *first = digits + sizeof(digits) - 1;

	do
		*--first = '0' + number % 10;
	while (number /= 10);
	return first;
}

/* Puts the strings before the NULL in `parts` end to end, as far as they fit in `size` bytes. Returns their length. */
static long join_parts(char *into, long size, const char *const *parts)
{
	long count = 0;

	for (; *parts; parts++)
		for (const char *next = *parts; *next && count < size - 1; next++)
			into[count++] = *next;
	into[count] = 0;
	return count;
}

#define join(into, size, ...) join_parts(into, size, (const char *const[]){ __VA_ARGS__, 0 })

static char message[8192];

/* These write their arguments in one piece. */
#define print(...) sys(write, STDOUT, message, join(message, sizeof(message), __VA_ARGS__))
#define complain(...) sys(write, STDERR, message, join(message, sizeof(message), __VA_ARGS__))

/* Describes the negative result of a system call. */
static const char *error_text(long result)
{
	static const char *const known[] = {
		[EPERM] = "Operation not permitted", [ENOENT] = "No such file or directory",
		[ENOEXEC] = "Exec format error", [EAGAIN] = "Resource temporarily unavailable",
		[ENOMEM] = "Cannot allocate memory", [EACCES] = "Permission denied", [EBUSY] = "Device or resource busy",
		[EEXIST] = "File exists", [ENODEV] = "No such device", [ENOTDIR] = "Not a directory",
		[EINVAL] = "Invalid argument", [EROFS] = "Read-only file system", [ENOSYS] = "Function not implemented",
		[EKEYREJECTED] = "Key was rejected by service",
	};
	static char unknown[32];
	unsigned long error = -result;

	if (error < sizeof(known) / sizeof(*known) && known[error])
		return known[error];
	join(unknown, sizeof(unknown), "error ", format_number(error));
	return unknown;
}

static __attribute__((noreturn)) void exit_with(long status)
{
	for (;;)
		sys(exit, status);
}
