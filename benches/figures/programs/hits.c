/* The built-in kernel, timing a probed call against two bare port writes. It prints the TSC ticks of each loop. */
static void hits(void);
#define FURTHER_SCENARIO { "hits", hits, false },
#include "kernel.c"

#define UNUSED_PORT 0xed

static notrace void hits(void)
{
	for (int round = 0; round < 22; round++) {
		uint64_t start = __builtin_ia32_rdtsc();

		for (int i = 0; i < 2000; i++)
			do_nothing();

		uint64_t middle = __builtin_ia32_rdtsc();

		for (int i = 0; i < 2000; i++) {
			outb(UNUSED_PORT, 0);
			outb(UNUSED_PORT, 0);
		}

		uint64_t end = __builtin_ia32_rdtsc();

		report("probed", middle - start);
		report("bare", end - middle);
	}
}
