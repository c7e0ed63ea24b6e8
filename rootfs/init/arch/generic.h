/* The numbers that Linux's asm-generic headers give, and that PowerPC has its own of. */
#pragma once

enum { MAP_NORESERVE = 0x4000 };
enum { TCGETS = 0x5401, TCSETS = 0x5402, TIOCSWINSZ = 0x5414, TIOCINQ = 0x541b };
enum { TIOCSPTLCK = 0x40045431, TIOCGPTPEER = 0x5441 };
