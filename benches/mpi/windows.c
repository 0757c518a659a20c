/* One-sided calls of `n` bytes from rank 0 to a window that rank 1 has allocated, in microseconds for a call and its
 * flush. Rank 1 waits in a barrier meanwhile. */
#include "harness.h"

enum { LONGEST = 1 << 20 };

/* It is kept from call to call, as a program's is. */
static MPI_Win window(long n)
{
    static MPI_Win made;
    static char *memory;
    require(n <= LONGEST, "the window is too short");
    if (memory == NULL) MPI_Win_allocate(LONGEST, 1, MPI_INFO_NULL, pair, &memory, &made);
    return made;
}

#define TIMED(name, call)                                                                                              \
    static double name(long n, long rounds)                                                                            \
    {                                                                                                                  \
        const MPI_Win win = window(n);                                                                                 \
        char *bytes = buffer(0, 2 * n);                                                                                \
        MPI_Win_lock_all(0, win);                                                                                      \
        const double began = now();                                                                                    \
        for (long round = 0; rank == 0 && round < rounds; round++) {                                                   \
            call;                                                                                                      \
            MPI_Win_flush(1, win);                                                                                     \
        }                                                                                                              \
        const double time = (now() - began) / rounds;                                                                  \
        MPI_Win_unlock_all(win);                                                                                       \
        MPI_Barrier(pair);                                                                                             \
        return time;                                                                                                   \
    }

TIMED(put, MPI_Put(bytes, n, MPI_BYTE, 1, 0, n, MPI_BYTE, win))
TIMED(get, MPI_Get(bytes, n, MPI_BYTE, 1, 0, n, MPI_BYTE, win))
TIMED(accumulate, MPI_Accumulate(bytes, n / sizeof(long), MPI_LONG, 1, 0, n / sizeof(long), MPI_LONG, MPI_SUM, win))
TIMED(fetch_and_op, MPI_Fetch_and_op(bytes, bytes + sizeof(long), MPI_LONG, 1, 0, MPI_SUM, win))

/* Each rank puts to the other, and a fence follows. */
static double fence(long n, long rounds)
{
    const MPI_Win win = window(n);
    char *bytes = buffer(0, n);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        MPI_Put(bytes, n, MPI_BYTE, 1 - rank, 0, n, MPI_BYTE, win);
        MPI_Win_fence(round + 1 == rounds ? MPI_MODE_NOSUCCEED : 0, win);
    }
    return (now() - began) / rounds;
}

const case_t windows[] = {
    {"put", "us", PAIR, put},
    {"get", "us", PAIR, get},
    {"accumulate", "us", PAIR, accumulate},
    {"fetch-and-op", "us", PAIR, fetch_and_op},
    {"fence", "us", PAIR, fence},
    {0},
};
