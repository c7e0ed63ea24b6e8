/* The CPU's cycle counter, which is the TSC on x86-64. This is a macro, so that reading it is never a traced call. */
#pragma once

#ifdef __x86_64__
#define read_cycle_counter() __builtin_ia32_rdtsc()
#else
/* No figure for another CPU is in cycles. */
#define read_cycle_counter() 0
#endif
