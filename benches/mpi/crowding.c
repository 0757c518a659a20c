/* Patterns among all ranks, for when they outnumber the cores, in microseconds. */
#include "harness.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

/* One hop of a token round all ranks. */
static double token(long n, long rounds)
{
    char *bytes = buffer(0, n);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        if (rank > 0) MPI_Recv(bytes, n, MPI_BYTE, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(bytes, n, MPI_BYTE, (rank + 1) % size, 0, WORLD);
        if (rank == 0) MPI_Recv(bytes, n, MPI_BYTE, size - 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    return (now() - began) / rounds / size;
}

/* The same through blocking pipes, named in the current directory: what the kernel alone achieves. */
static double pipes(long n, long rounds)
{
    char own[32], next[32], *bytes = buffer(0, n);
    snprintf(own, sizeof own, "token-%d", rank);
    snprintf(next, sizeof next, "token-%d", (rank + 1) % size);
    require(mkfifo(own, 0600) == 0, "cannot make a pipe here");
    MPI_Barrier(WORLD);
    const int in = open(own, O_RDWR), out = open(next, O_RDWR);
    MPI_Barrier(WORLD);
    unlink(own);
    const double began = now();
    for (long round = 0; round < rounds; round++)
        require((rank == 0 || read(in, bytes, n) == n) && write(out, bytes, n) == n &&
                    (rank > 0 || read(in, bytes, n) == n),
                "a pipe has failed");
    close(in), close(out);
    return (now() - began) / rounds / size;
}

/* One turn of every rank on its core: the least that a round of any collective can take. */
static double turn(long n, long rounds)
{
    (void)n;
    const double began = now();
    for (long round = 0; round < rounds; round++) sched_yield();
    return (now() - began) / rounds;
}

static double allreduce(long n, long rounds)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long round = 0; round < rounds; round++) MPI_Allreduce(out, in, n / sizeof(int), MPI_INT, MPI_SUM, WORLD);
    return (now() - began) / rounds;
}

static double alltoall(long n, long rounds)
{
    char *out = buffer(0, n * size), *in = buffer(1, n * size);
    const double began = now();
    for (long round = 0; round < rounds; round++) MPI_Alltoall(out, n, MPI_BYTE, in, n, MPI_BYTE, WORLD);
    return (now() - began) / rounds;
}

/* Links ranks 0 and 1 to all others, and takes a CPU for each of the two, for the cases that follow. */
static double connect_all(long n, long rounds)
{
    (void)n, (void)rounds;
    const double began = now();
    for (int hub = 0; hub < 2; hub++)
        for (int other = 2; other < size; other++)
            if (rank == hub || rank == other)
                MPI_Sendrecv(NULL, 0, MPI_BYTE, hub + other - rank, 0, NULL, 0, MPI_BYTE, hub + other - rank, 0, WORLD,
                             MPI_STATUS_IGNORE);
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    for (int cpu = 0, seen = 0, count = CPU_COUNT(&cpus); rank < 2 && count > 1 && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && seen++ != rank) CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    return now() - began;
}

const case_t crowding[] = {
    {"token", "us", CROWD, token},
    {"pipes", "us", CROWD, pipes},
    {"turn", "us", CROWD, turn},
    {"allreduce", "us", CROWD, allreduce},
    {"alltoall", "us", CROWD, alltoall},
    {"connect-all", "us", ONCE, connect_all},
    {0},
};
