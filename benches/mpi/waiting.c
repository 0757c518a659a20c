/* What waiting costs. Plain MPI, so that it runs on any stack.
 *
 *   mpirun -n 2 ./waiting one-sided iallreduce wake-up send-burst isend-burst
 *   mpirun -n 8 --oversubscribe ./waiting token pipes
 *
 * Each case prints its name and the median of its samples, in microseconds. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define SAMPLES 9
#define ROUNDS 10000

static int rank, size;

/* One clock for all ranks, which MPI_Wtime need not be. */
static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

/* Lock, put and unlock, against a rank that waits in a barrier. */
static double one_sided(void)
{
    static long cell;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
    double began = now();
    for (long round = 0; rank == 0 && round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(&round, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
        MPI_Win_unlock(1, window);
    }
    double took = now() - began;
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    return took / ROUNDS;
}

static double iallreduce(void)
{
    double began = now(), sum;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Request request;
        MPI_Iallreduce(&began, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return (now() - began) / ROUNDS;
}

/* From a send to the end of a receive that has waited for 100 ms. */
static double wake_up(void)
{
    double sent = 0;
    if (rank == 1) usleep(100000), sent = now(), MPI_Send(&sent, 1, MPI_DOUBLE, 0, 0, WORLD);
    if (rank == 0) MPI_Recv(&sent, 1, MPI_DOUBLE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    return now() - sent;
}

/* From the last of 64 small sends to its receive, while the sender computes for 2 s. */
static double burst(int blocking)
{
    enum { MANY = 64 };
    MPI_Request sends[MANY];
    double sent[MANY] = {0};
    for (int n = 0; n < MANY; n++) {
        sent[n] = now(), sends[n] = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Recv(sent + n, 1, MPI_DOUBLE, 1, 0, WORLD, MPI_STATUS_IGNORE);
        else if (blocking) MPI_Send(sent + n, 1, MPI_DOUBLE, 0, 0, WORLD);
        else MPI_Isend(sent + n, 1, MPI_DOUBLE, 0, 0, WORLD, sends + n);
    }
    while (rank == 1 && now() < sent[0] + 2e6) continue;
    MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE);
    return now() - sent[MANY - 1];
}

static double send_burst(void)
{
    return burst(1);
}

static double isend_burst(void)
{
    return burst(0);
}

/* One hop of a token round all ranks. */
static double token(void)
{
    double began = now();
    for (int round = 0; round < ROUNDS; round++) {
        if (rank > 0) MPI_Recv(NULL, 0, MPI_BYTE, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(NULL, 0, MPI_BYTE, (rank + 1) % size, 0, WORLD);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, size - 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    return (now() - began) / ROUNDS / size;
}

/* The same through blocking pipes, named in the current directory: what the kernel alone achieves. */
static double pipes(void)
{
    char own[32], next[32], byte = 0;
    snprintf(own, sizeof own, "token-%d", rank);
    snprintf(next, sizeof next, "token-%d", (rank + 1) % size);
    if (mkfifo(own, 0600) != 0) MPI_Abort(WORLD, 1);
    MPI_Barrier(WORLD);
    int in = open(own, O_RDWR), out = open(next, O_RDWR);
    MPI_Barrier(WORLD);
    unlink(own);
    double began = now();
    for (int round = 0; round < ROUNDS; round++)
        if ((rank > 0 && read(in, &byte, 1) != 1) || write(out, &byte, 1) != 1 ||
            (rank == 0 && read(in, &byte, 1) != 1))
            MPI_Abort(WORLD, 1);
    close(in), close(out);
    return (now() - began) / ROUNDS / size;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    const struct {
        const char *name;
        double (*sample)(void);
    } cases[] = {
        {"one-sided", one_sided},     {"iallreduce", iallreduce}, {"wake-up", wake_up}, {"send-burst", send_burst},
        {"isend-burst", isend_burst}, {"token", token},           {"pipes", pipes}};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int arg = 1; arg < argc; arg++)
        for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
            if (strcmp(argv[arg], cases[c].name) != 0) continue;
            double samples[SAMPLES];
            for (int s = 0; s < SAMPLES; s++) MPI_Barrier(WORLD), samples[s] = cases[c].sample();
            qsort(samples, SAMPLES, sizeof *samples, ascending);
            if (rank == 0) printf("%s %.3f\n", cases[c].name, samples[SAMPLES / 2]);
        }
    return MPI_Finalize();
}
