/* Whole jobs: how they start, flood, spawn, fail and end. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

static char in[LONGEST];

/* With the linear algorithm and a rotating root, each root connects to every rank on demand. */
static void cold_gather(void)
{
    enum { LEN = 8192 };
    char *all = malloc((size_t)size * LEN);
    for (int root = 0; root < size; root++) {
        char *mine = filled(rank + root, LEN);
        MPI_Gather(mine, LEN, MPI_BYTE, all, LEN, MPI_BYTE, root, WORLD);
        for (int from = 0; from < size && rank == root; from++) CHECK(holds(all + from * LEN, from + root, LEN));
        free(mine);
    }
}

static void cold_alltoall(void)
{
    enum { LEN = 8192 };
    char *out = malloc((size_t)size * LEN), *all = malloc((size_t)size * LEN);
    for (int at = 0; at < size * LEN; at++) out[at] = byte_of(rank + 3 * (at / LEN), at % LEN);
    MPI_Alltoall(out, LEN, MPI_BYTE, all, LEN, MPI_BYTE, WORLD);
    for (int from = 0; from < size; from++) CHECK(holds(all + from * LEN, from + 3 * rank, LEN));
}

/* Field case 29. */
static void flood(void)
{
    struct rusage before, after;
    long words[128] = {0};
    getrusage(RUSAGE_SELF, &before);
    int found = 0;
    for (double began = MPI_Wtime(); rank == 0 && MPI_Wtime() - began < 5;)
        MPI_Iprobe(1, 2, WORLD, &found, MPI_STATUS_IGNORE);
    for (long n = 0; n < 2000000; n++) {
        for (int i = 0; i < 128 && rank == 1; i++) words[i] = n + i;
        if (rank == 1) MPI_Send(words, 128, MPI_LONG, 0, 1, WORLD);
        else MPI_Recv(words, 128, MPI_LONG, 1, 1, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 128; i++) CHECK(words[i] == n + i);
    }
    getrusage(RUSAGE_SELF, &after);
    CHECK(!found && after.ru_maxrss - before.ru_maxrss < 16 << 10);
    MPI_Barrier(WORLD);
}

/* Field case 54. The sender makes no call that waits: it paces itself by a counter in a file that both have mapped. */
static void freed_sends(void)
{
    enum { MANY = 300000, AHEAD = 200 };
    static int words[8];
    char path[] = "/tmp/estafet-test-XXXXXX";
    int file = rank == 0 ? mkstemp(path) : -1;
    CHECK(rank != 0 || ftruncate(file, sizeof(int)) == 0);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, WORLD);
    int *received = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    MPI_Barrier(WORLD);
    CHECK(received != MAP_FAILED && (rank != 0 || unlink(path) == 0));
    MPI_Datatype type;
    MPI_Type_vector(4, 1, 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    for (int n = 0; n < MANY; n++) {
        MPI_Request request;
        if (rank == 1) {
            MPI_Recv(words, 4, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            __atomic_store_n(received, n, __ATOMIC_RELAXED);
            continue;
        }
        while (n - __atomic_load_n(received, __ATOMIC_RELAXED) > AHEAD) sched_yield();
        MPI_Isend(words, 1, type, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    getrusage(RUSAGE_SELF, &after);
    CHECK(after.ru_maxrss - before.ru_maxrss < 16 << 10);
    MPI_Barrier(WORLD);
}

/* Field case 30. */
static void last_first(void)
{
    enum { MANY = 10000, LEN = 200 };
    static MPI_Request sends[MANY];
    for (int tag = 0; tag < MANY; tag++) MPI_Isend(filled(tag, LEN), LEN, MPI_BYTE, 1 - rank, tag, WORLD, &sends[tag]);
    for (int tag = MANY - 1; tag >= 0; tag--) {
        MPI_Recv(in, LEN, MPI_BYTE, 1 - rank, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, tag, LEN));
    }
    MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE);
}

/* Field case 44: plain, buffered and freed sends, with messages that nobody reads coming the other way. */
static void early_finalize(void)
{
    static char attached[2 * LONGEST];
    MPI_Request freed;
    if (rank == 0) {
        MPI_Buffer_attach(attached, sizeof attached);
        MPI_Send(filled(0, 8), 8, MPI_BYTE, 1, 0, WORLD);
        MPI_Bsend(filled(1, LONGEST), LONGEST, MPI_BYTE, 1, 1, WORLD);
        MPI_Isend(filled(2, LONGEST), LONGEST, MPI_BYTE, 1, 2, WORLD, &freed);
        MPI_Request_free(&freed);
        MPI_Irecv(in, 1, MPI_BYTE, 1, 8, WORLD, &freed);
        return;
    }
    MPI_Send(in, 8, MPI_BYTE, 0, 9, WORLD);
    MPI_Isend(filled(3, LONGEST), LONGEST, MPI_BYTE, 0, 9, WORLD, &freed);
    MPI_Request_free(&freed);
    sleep(2);
    for (int tag = 0; tag < 3; tag++) {
        MPI_Recv(in, LONGEST, MPI_BYTE, 0, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, tag, tag ? LONGEST : 8));
    }
}

static void spawn(void)
{
    MPI_Comm parent, across, merged;
    char self[4096] = "";
    MPI_Comm_get_parent(&parent);
    across = parent;
    CHECK(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
    if (parent == MPI_COMM_NULL)
        MPI_Comm_spawn(self, (char *[]){"spawn", NULL}, size, MPI_INFO_NULL, 0, WORLD, &across, MPI_ERRCODES_IGNORE);
    int child = parent != MPI_COMM_NULL, sum = 0;
    MPI_Sendrecv(filled(child, LONGEST), LONGEST, MPI_BYTE, rank, 0, in, LONGEST, MPI_BYTE, rank, 0, across,
                 MPI_STATUS_IGNORE);
    MPI_Intercomm_merge(across, child, &merged);
    MPI_Allreduce(&child, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(holds(in, !child, LONGEST) && sum == size);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&across);
}

/* The even ranks accept and the odd ones connect, so that neither side's members come first in the job. */
static void halves(void)
{
    MPI_Comm half, across;
    char port[MPI_MAX_PORT_NAME];
    const int side = rank % 2;
    MPI_Comm_split(WORLD, side, rank, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    for (int round = 0; round < 100; round++) {
        int mine = rank + round, sum = 0, theirs[size / 2];
        (side == 0 ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, half, &across);
        MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, across);
        MPI_Allgather(&mine, 1, MPI_INT, theirs, 1, MPI_INT, across);
        for (int n = 0; n < size / 2; sum -= theirs[n++]) CHECK(theirs[n] == 2 * n + !side + round);
        CHECK(sum == 0);
        MPI_Barrier(across);
        MPI_Comm_disconnect(&across);
    }
    if (rank == 0) MPI_Close_port(port);
    MPI_Comm_free(&half);
}

/* Rank 1 is killed. Rank 0 prints the string of the error that it gets. */
static void death(void)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGKILL);
    MPI_Irecv(in, 1, MPI_BYTE, 0, 0, WORLD, &requests[0]);
    MPI_Irecv(in + 1, 1, MPI_BYTE, 1, 0, WORLD, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS && statuses[0].MPI_ERROR == MPI_ERR_PENDING);
    CHECK(MPI_Send(in, LONGEST, MPI_BYTE, 1, 0, WORLD) == statuses[1].MPI_ERROR &&
          class_of(statuses[1].MPI_ERROR) == MPI_ERR_OTHER);
    MPI_Error_string(statuses[1].MPI_ERROR, text, &(int){0});
    printf("%s\n", text);
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

/* The same, with the default error handler. */
static void abandoned(void)
{
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGKILL);
    MPI_Recv(in, 1, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 0 cuts the link with the command in TEST_CUT, and prints the string of the error that it gets. */
static void cut(void)
{
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (rank == 1) pause();
    CHECK(system(getenv("TEST_CUT")) == 0);
    MPI_Error_string(MPI_Recv(in, 1, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE), text, &(int){0});
    printf("%s\n", text);
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

/* A burst of sends, and then rank 0 stays out of MPI until rank 1 has made a file in the current directory. */
static void burst(void)
{
    enum { MANY = 64 };
    MPI_Request sends[MANY];
    for (int blocking = 0; blocking < 2; blocking++) {
        const char *flag = blocking ? "sent" : "isent";
        MPI_Barrier(WORLD);
        for (int n = 0; n < MANY; n++) {
            if (rank == 1) MPI_Recv(in, 8, MPI_BYTE, 0, n, WORLD, MPI_STATUS_IGNORE);
            else if (blocking) MPI_Send(in, 8, MPI_BYTE, 1, n, WORLD);
            else MPI_Isend(in, 8, MPI_BYTE, 1, n, WORLD, sends + n);
        }
        if (rank == 1) CHECK(fclose(fopen(flag, "w")) == 0);
        while (access(flag, F_OK) != 0) continue;
        if (rank == 0 && !blocking) MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE);
    }
}

static void nothing(void)
{
}

/* One message of 4 KiB each way round a ring, for tests of the settings. */
static void ring(void)
{
    MPI_Sendrecv(filled(1, 4096), 4096, MPI_BYTE, (rank + 1) % size, 0, in, 4096, MPI_BYTE, (rank + size - 1) % size, 0,
                 WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(in, 1, 4096));
}

int main(int argc, char **argv)
{
    const case_t cases[] = {
        CASE(cold_gather), CASE(cold_alltoall), CASE(flood),     CASE(last_first), CASE(early_finalize),
        CASE(spawn),       CASE(death),         CASE(ring),      CASE(cut),        CASE(burst),
        CASE(nothing),     CASE(halves),        CASE(abandoned), CASE(freed_sends)};
    return run_case(argc, argv, cases, COUNT(cases));
}
