/* Transfers of `n` bytes beside other work, in microseconds a round. */
#include "harness.h"

/* Nanoseconds of computing for each byte: several times as long as a copy takes. */
#define WORK_PER_BYTE 0.5

static double both_ways(long n, long rounds)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long round = 0; round < rounds; round++)
        MPI_Sendrecv(out, n, MPI_BYTE, 1 - rank, 0, in, n, MPI_BYTE, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
    return (now() - began) / rounds;
}

/* Each rank writes its boundary, swaps it with non-blocking calls, and reads what has come. */
static double halo(long n, long rounds)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        MPI_Request requests[2];
        MPI_Irecv(in, n, MPI_BYTE, 1 - rank, 0, pair, &requests[0]);
        write_lines(out, n);
        MPI_Isend(out, n, MPI_BYTE, 1 - rank, 0, pair, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        read_lines(in, n);
    }
    return (now() - began) / rounds;
}

/* A ping-pong of every other `block` of bytes, one way. */
static double every_other(long n, long rounds, int block)
{
    MPI_Datatype type;
    MPI_Type_vector(n / block, block, 2 * block, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    char *out = buffer(0, 2 * n), *in = buffer(1, 2 * n);
    const double began = now();
    for (long turn = 0; turn < 2 * rounds; turn++)
        if (turn % 2 == rank) MPI_Send(out, 1, type, 1 - rank, 0, pair);
        else MPI_Recv(in, 1, type, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
    MPI_Type_free(&type);
    return (now() - began) / (2 * rounds);
}

static double strided(long n, long rounds)
{
    return every_other(n, rounds, 64);
}

static double strided_doubles(long n, long rounds)
{
    return every_other(n, rounds, sizeof(double));
}

/* What a transfer adds to a round in which the `busy` rank computes, or with -1 sleeps as for I/O, between its start
 * and its wait. */
static double beside(long n, long rounds, int busy)
{
    char *bytes = buffer(0, n);
    double away = 0;
    const double began = now(), work = n * WORK_PER_BYTE / 1e3;
    for (long round = 0; round < rounds; round++) {
        MPI_Request request;
        if (rank == 0) MPI_Isend(bytes, n, MPI_BYTE, 1, 0, pair, &request);
        else MPI_Irecv(bytes, n, MPI_BYTE, 0, 0, pair, &request);
        away -= now();
        if (busy == rank) compute(work);
        if (busy == -1) usleep(work);
        away += now();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Barrier(pair);
    }
    return (now() - began - (busy == -1 ? away : rounds * work)) / rounds;
}

static double busy_sender(long n, long rounds)
{
    return beside(n, rounds, 0);
}

static double busy_receiver(long n, long rounds)
{
    return beside(n, rounds, 1);
}

static double both_asleep(long n, long rounds)
{
    return beside(n, rounds, -1);
}

const case_t overlap[] = {
    {"halo", "us", PAIR, halo},
    {"strided-doubles", "us", PAIR, strided_doubles},
    {"both-ways", "us", PAIR, both_ways},
    {"strided", "us", PAIR, strided},
    {"busy-sender", "us", PAIR, busy_sender},
    {"busy-receiver", "us", PAIR, busy_receiver},
    {"both-asleep", "us", PAIR, both_asleep},
    {0},
};
