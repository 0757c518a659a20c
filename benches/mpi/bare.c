/* What the two cores allow with no MPI at all: a ring of stamped cache lines in each direction. */
#include "harness.h"

#include <stdatomic.h>

enum { LINES = 1024 };

static struct {
    _Alignas(64) atomic_long stamp;
} (*rings)[LINES];
static long written, seen;

static void put(void)
{
    written++;
    atomic_store_explicit(&rings[rank][written % LINES].stamp, written, memory_order_release);
}

static void take(void)
{
    seen++;
    while (atomic_load_explicit(&rings[1 - rank][seen % LINES].stamp, memory_order_acquire) != seen) continue;
}

/* Microseconds for a window of `n` lines from rank 0, and one in answer. */
static double window(long n, long rounds)
{
    require(n <= LINES, "the window is too large");
    if (rings == NULL) rings = share(2 * sizeof *rings);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        for (long line = 0; line < n; line++) rank == 0 ? put() : take();
        rank == 0 ? take() : put();
    }
    return (now() - began) / rounds;
}

static double latency(long n, long rounds)
{
    return (void)n, window(1, rounds) / 2;
}

static double rate(long n, long rounds)
{
    return n / window(n, rounds);
}

const case_t bare[] = {{"bare-latency", "us", PAIR, latency}, {"bare-rate", "M/s", PAIR, rate}, {0}};
