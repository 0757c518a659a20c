/* What waiting costs, between ranks 0 and 1, and what starting does. */
#include "harness.h"

#include <sys/resource.h>
#include <time.h>

/* The ranks take turns to compute for `n` microseconds. What a turn takes beyond that is the cost of sleeping and
 * waking. */
static double turns(long n, long rounds)
{
    const double began = now();
    for (long turn = 0; turn < 2 * rounds; turn++)
        if (turn % 2 == rank) compute(n), MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, 0, pair);
        else MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
    return (now() - began) / (2 * rounds);
}

/* From a send to the end of a receive that has waited for `n` milliseconds. */
static double wake_up(long n, long rounds)
{
    double sent = 0;
    (void)rounds;
    if (rank == 1) usleep(n * 1000), sent = now(), MPI_Send(&sent, 1, MPI_DOUBLE, 0, 0, pair);
    if (rank == 0) MPI_Recv(&sent, 1, MPI_DOUBLE, 1, 0, pair, MPI_STATUS_IGNORE);
    return now() - sent;
}

/* The share of a CPU that such a wait takes. */
static double idle(long n, long rounds)
{
    const clock_t used = clock();
    wake_up(n, rounds);
    return 100.0 * (clock() - used) / CLOCKS_PER_SEC / (n / 1e3);
}

/* The larger growth of either rank, when `n` sends of 1 KiB outrun a receiver that probes for another tag at first. */
static double flood(long n, long rounds)
{
    struct rusage before, after;
    char *bytes = buffer(0, 1024);
    int found;
    (void)rounds;
    getrusage(RUSAGE_SELF, &before);
    for (double began = now(); rank == 0 && now() - began < 1e6;) MPI_Iprobe(1, 1, pair, &found, MPI_STATUS_IGNORE);
    for (long count = 0; count < n && rank < 2; count++)
        if (rank == 0) MPI_Recv(bytes, 1024, MPI_BYTE, 1, 0, pair, MPI_STATUS_IGNORE);
        else MPI_Send(bytes, 1024, MPI_BYTE, 0, 0, pair);
    getrusage(RUSAGE_SELF, &after);
    double growth = (after.ru_maxrss - before.ru_maxrss) / 1024.0;
    MPI_Allreduce(MPI_IN_PLACE, &growth, 1, MPI_DOUBLE, MPI_MAX, pair);
    return growth;
}

/* Lock, put and unlock, against a rank that waits in a barrier. */
static double one_sided(long n, long rounds)
{
    MPI_Win window;
    MPI_Win_create(buffer(1, n), n, 1, MPI_INFO_NULL, pair, &window);
    const double began = now();
    for (long round = 0; rank == 0 && round < rounds; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(buffer(0, n), n, MPI_BYTE, 1, 0, n, MPI_BYTE, window);
        MPI_Win_unlock(1, window);
    }
    const double took = now() - began;
    MPI_Barrier(pair);
    MPI_Win_free(&window);
    return took / rounds;
}

static double iallreduce(long n, long rounds)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        MPI_Request request;
        MPI_Iallreduce(out, in, n / sizeof(int), MPI_INT, MPI_SUM, pair, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return (now() - began) / rounds;
}

/* From the last of 64 small sends to its receive, while the sender goes on to compute for `n` milliseconds. */
static double burst(long n, bool blocking)
{
    enum { MANY = 64 };
    MPI_Request sends[MANY];
    double sent[MANY] = {0};
    for (int at = 0; at < MANY; at++) {
        sent[at] = now(), sends[at] = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Recv(sent + at, 1, MPI_DOUBLE, 1, 0, pair, MPI_STATUS_IGNORE);
        else if (rank == 1 && blocking) MPI_Send(sent + at, 1, MPI_DOUBLE, 0, 0, pair);
        else if (rank == 1) MPI_Isend(sent + at, 1, MPI_DOUBLE, 0, 0, pair, sends + at);
    }
    if (rank == 1) compute(n * 1e3);
    MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE);
    return now() - sent[MANY - 1];
}

static double send_burst(long n, long rounds)
{
    return (void)rounds, burst(n, true);
}

static double isend_burst(long n, long rounds)
{
    return (void)rounds, burst(n, false);
}

static double mean(double value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    return value / size;
}

static double start_up(long n, long rounds)
{
    return (void)n, (void)rounds, mean(init_time);
}

static double start_up_memory(long n, long rounds)
{
    return (void)n, (void)rounds, mean(init_memory);
}

const case_t waiting[] = {
    {"start-up", "ms", ONCE, start_up},
    {"start-up-memory", "MiB", ONCE, start_up_memory},
    {"turns", "us", PAIR, turns},
    {"wake-up", "us", ONCE, wake_up},
    {"idle", "%", ONCE, idle},
    {"flood", "MiB", ONCE, flood},
    {"one-sided", "us", PAIR, one_sided},
    {"iallreduce", "us", PAIR, iallreduce},
    {"send-burst", "us", ONCE, send_burst},
    {"isend-burst", "us", ONCE, isend_burst},
    {0},
};
