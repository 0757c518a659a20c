/* Collectives of `n` bytes between the pair, in microseconds a call. Input is written and output read each round. */
#include "harness.h"

#define TIMED(name, call)                                                                                              \
    static double name(long n, long rounds)                                                                            \
    {                                                                                                                  \
        char *out = buffer(0, 2 * n + 8), *in = buffer(1, 2 * n + 8);                                                  \
        const double began = now();                                                                                    \
        for (long round = 0; round < rounds; round++) {                                                                \
            write_lines(out, n);                                                                                       \
            call;                                                                                                      \
            read_lines(in, n);                                                                                         \
        }                                                                                                              \
        return (now() - began) / rounds;                                                                               \
    }

TIMED(barrier, MPI_Barrier(pair))
/* The root changes, so that one call cannot run ahead into the next. */
TIMED(bcast, MPI_Bcast(round % 2 == rank ? out : in, n, MPI_BYTE, round % 2, pair))
TIMED(sum, MPI_Allreduce(out, in, n / sizeof(long), MPI_LONG, MPI_SUM, pair))
TIMED(allgather, MPI_Allgather(out, n, MPI_BYTE, in, n, MPI_BYTE, pair))
TIMED(transpose, MPI_Alltoall(out, n, MPI_BYTE, in, n, MPI_BYTE, pair))

const case_t collectives[] = {
    {"barrier", "us", PAIR, barrier},         {"bcast", "us", PAIR, bcast},
    {"pair-allreduce", "us", PAIR, sum},      {"allgather", "us", PAIR, allgather},
    {"pair-alltoall", "us", PAIR, transpose}, {0},
};
