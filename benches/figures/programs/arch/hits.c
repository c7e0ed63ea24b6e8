/*
 * The built-in kernel, with a scenario that times a probed call against two port writes, and against a call that
 * makes those. Each makes two VM exits. It prints the ticks of the cycle counter that each loop took.
 */
static void hits(void);
#define FURTHER_SCENARIO { "hits", hits, false },
#include "cycle_counter.h"
#include "kernel.c"

#define UNUSED_PORT 0xed
#define ROUNDS 22
#define ITERATIONS 2000

/* These are the instructions that a probed call of an empty function takes. */
void write_twice(void);
asm(".pushsection .text; write_twice: out %al, $0xed; out %al, $0xed; ret; .popsection");

static notrace void hits(void)
{
	for (int round = 0; round < ROUNDS; round++) {
		uint64_t start = read_cycle_counter();

		for (int i = 0; i < ITERATIONS; i++)
			do_nothing();

		uint64_t middle = read_cycle_counter();

		for (int i = 0; i < ITERATIONS; i++) {
			outb(UNUSED_PORT, 0);
			outb(UNUSED_PORT, 0);
		}

		uint64_t end = read_cycle_counter();

		for (int i = 0; i < ITERATIONS; i++)
			write_twice();

		report("called", read_cycle_counter() - end);
		report("probed", middle - start);
		report("bare", end - middle);
	}
}
