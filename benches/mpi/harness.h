/* Benchmarks in plain MPI, so that they run on any stack. `cargo xtask compare` runs them on several in turn.
 *
 *   mpicc -O2 -o bench benches/mpi/[a-z]*.c -lpthread
 *   mpirun -n 2 --bind-to core ./bench latency:8 bandwidth:65536
 *
 * Each sample is one line: the case, its value and unit, and the nanoseconds that a bare cache line took between
 * ranks 0 and 1 around it, or 0 where that does not apply. */
#ifndef HARNESS_H
#define HARNESS_H

#define _GNU_SOURCE
#include <mpi.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

typedef enum {
    /* Between ranks 0 and 1, on cores of their own. Any others wait. */
    PAIR,
    /* The same, under MPI_THREAD_MULTIPLE. */
    THREADED_PAIR,
    /* Among all ranks, wherever they run. The slowest counts. */
    CROWD,
    /* The same, for a case that is long enough with one round. */
    ONCE,
} kind_t;

/* `run` repeats its pattern that many `rounds`, and returns its figure on rank 0. `n` follows the colon. */
typedef struct {
    const char *name, *unit;
    kind_t kind;
    double (*run)(long n, long rounds);
} case_t;

/* Each ends with a case that has no name. */
extern const case_t transfers[], bare[], bare_tcp[], overlap[], crowding[], waiting[], collectives[], windows[];

extern int rank, size;
/* What MPI_Init has taken, in milliseconds and in MiB of this rank's own memory and its part of what is shared. */
extern double init_time, init_memory;
/* Ranks 0 and 1. */
extern MPI_Comm pair;

/* Microseconds, on one clock for all ranks of a machine, which MPI_Wtime need not be. */
double now(void);
void compute(double microseconds);
/* One of two buffers, which are kept from call to call. */
char *buffer(int which, size_t len);
/* Both touch one byte in each cache line. */
void write_lines(char *bytes, long len);
void read_lines(const char *bytes, long len);
/* Zeroed memory that the pair shares, for good. Both must call it. */
void *share(size_t len);
void require(bool holds, const char *what);

#endif
