/* Latency, rate, bandwidth and matching between two ranks. `n` is the length in bytes, unless a case says otherwise. */
#include "harness.h"

#include <pthread.h>

enum { LINE = 64, WINDOW = 64, LONG_WINDOW = 8, MOST_THREADS = 8 };

/* The sender writes, and the receiver reads, one byte in every `stride`. */
static double ping_pong(long n, long rounds, long stride)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long turn = 0; turn < 2 * rounds; turn++) {
        char wrong = 0;
        if (turn % 2 == rank) {
            for (long at = 0; at < n; at += stride) out[at] = (char)turn;
            MPI_Send(out, n, MPI_BYTE, 1 - rank, 0, pair);
        } else {
            MPI_Recv(in, n, MPI_BYTE, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
            for (long at = 0; at < n; at += stride) wrong |= in[at] ^ (char)turn;
        }
        if (wrong) require(false, "a message is damaged");
    }
    return (now() - began) / (2 * rounds);
}

static double latency(long n, long rounds)
{
    return ping_pong(n, rounds, n);
}

static double touched(long n, long rounds)
{
    return ping_pong(n, rounds, LINE);
}

/* Windows of non-blocking sends, each from a buffer of its own, and an answer to each window. Returns messages per us.
 */
static double stream(MPI_Comm comm, int tag, char *bytes, long n, int window, long rounds)
{
    MPI_Request requests[WINDOW];
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        for (int at = 0; at < window; at++)
            if (rank == 0)
                bytes[at * n] = (char)round, MPI_Isend(bytes + at * n, n, MPI_BYTE, 1, tag, comm, requests + at);
            else MPI_Irecv(bytes + at * n, n, MPI_BYTE, 0, tag, comm, requests + at);
        MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
        require(n == 0 || bytes[(window - 1) * n] == (char)round, "a message is damaged");
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, tag, comm, MPI_STATUS_IGNORE);
        else MPI_Send(NULL, 0, MPI_BYTE, 0, tag, comm);
    }
    return window * rounds / (now() - began);
}

static double rate(long n, long rounds)
{
    const int window = n > 64 << 10 ? LONG_WINDOW : WINDOW;
    return stream(pair, 0, buffer(0, window * n), n, window, rounds);
}

static double bandwidth(long n, long rounds)
{
    return rate(n, rounds) * n / 1e3;
}

typedef struct {
    pthread_t thread;
    MPI_Comm comm;
    int tag;
    long rounds;
} lane_t;

static void *run_lane(void *argument)
{
    const lane_t *lane = argument;
    char bytes[8 * WINDOW];
    stream(lane->comm, lane->tag, bytes, 8, WINDOW, lane->rounds);
    return NULL;
}

/* The rate of `n` threads on each rank together, at 8 bytes. Each lasts for several of the scheduler's turns. */
static double lanes(long n, long rounds, bool share)
{
    static MPI_Comm comms[MOST_THREADS];
    static int made;
    lane_t all[MOST_THREADS];
    require(n <= MOST_THREADS, "too many threads");
    while (made < n) MPI_Comm_dup(pair, comms + made++);
    const double began = now();
    for (int at = 0; at < n; at++) {
        all[at] = (lane_t){.comm = comms[share ? 0 : at], .tag = at, .rounds = 20 * rounds};
        pthread_create(&all[at].thread, NULL, run_lane, all + at);
    }
    for (int at = 0; at < n; at++) pthread_join(all[at].thread, NULL);
    return n * all->rounds * WINDOW / (now() - began);
}

static double threads(long n, long rounds)
{
    return lanes(n, rounds, false);
}

static double threads_sharing(long n, long rounds)
{
    return lanes(n, rounds, true);
}

/* Per match, among `n` tags that are received in the reverse of the order in which they are sent. */
static double match(long n, long rounds, int first_to_start)
{
    MPI_Request *requests = (MPI_Request *)buffer(0, n * sizeof *requests);
    long *values = (long *)buffer(1, n * sizeof *values);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        if (rank != first_to_start) MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, n, pair, MPI_STATUS_IGNORE);
        for (int at = 0; at < n; at++)
            if (rank == 0) values[at] = round + at, MPI_Isend(values + at, 1, MPI_LONG, 1, at, pair, requests + at);
            else MPI_Irecv(values + at, 1, MPI_LONG, 0, n - 1 - at, pair, requests + at);
        if (rank == first_to_start) MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, n, pair);
        MPI_Waitall(n, requests, MPI_STATUSES_IGNORE);
        require(values[rank * (n - 1)] == round, "a message has the wrong match");
        MPI_Barrier(pair);
    }
    return (now() - began) / (rounds * n);
}

static double posted(long n, long rounds)
{
    return match(n, rounds, 1);
}

static double unexpected(long n, long rounds)
{
    return match(n, rounds, 0);
}

const case_t transfers[] = {
    {"latency", "us", PAIR, latency},
    {"touched", "us", PAIR, touched},
    {"rate", "M/s", PAIR, rate},
    {"bandwidth", "GB/s", PAIR, bandwidth},
    {"posted", "us", PAIR, posted},
    {"unexpected", "us", PAIR, unexpected},
    {"threads", "M/s", THREADED_PAIR, threads},
    {"threads-sharing", "M/s", THREADED_PAIR, threads_sharing},
    {0},
};
