/* Threads, sleeping, and the work that goes through the host. */
#include <pthread.h>

#include "check.h"

#define OTHER (1 - rank)
#define KINDS 4
#define THREADS 6

/* Completes both requests, by wait, waitany, waitsome or waitall. */
static void wait_by(int kind, MPI_Request requests[2])
{
    int indices[2], done = 0;
    if (kind == 0) MPI_Wait(&requests[0], MPI_STATUS_IGNORE), MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    while (kind == 1 && done != MPI_UNDEFINED) MPI_Waitany(2, requests, &done, MPI_STATUS_IGNORE);
    while (kind == 2 && done != MPI_UNDEFINED) MPI_Waitsome(2, requests, &done, indices, MPI_STATUSES_IGNORE);
    if (kind == 3) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);
}

/* One test, testany, testsome or testall. Says whether it has completed the first of the three requests. */
static bool test_by(int kind, MPI_Request requests[3])
{
    int indices[3] = {0}, done = -1;
    if (kind == 0) MPI_Test(requests, &done, MPI_STATUS_IGNORE);
    if (kind == 1) MPI_Testany(3, requests, indices, &done, MPI_STATUS_IGNORE);
    if (kind == 2) MPI_Testsome(3, requests, &done, indices, MPI_STATUSES_IGNORE);
    if (kind == 3) MPI_Testall(3, requests, &done, MPI_STATUSES_IGNORE);
    CHECK(done == (requests[0] == MPI_REQUEST_NULL) && indices[0] == (kind == 1 && !done ? MPI_UNDEFINED : 0));
    return done;
}

/* Beside a null request and an inactive one, a receive of ours and then a collective of the host's are only tested. */
static void tests(void)
{
    MPI_Request requests[3] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Recv_init(NULL, 0, MPI_INT, OTHER, 9, WORLD, &requests[2]);
    for (int kind = 0; kind < KINDS; kind++) {
        int in = -1, ranks[2];
        MPI_Irecv(&in, 1, MPI_INT, OTHER, 0, WORLD, requests);
        for (int again = 0; again < 1000; again++) CHECK(!test_by(kind, requests));
        MPI_Barrier(WORLD);
        MPI_Send(&kind, 1, MPI_INT, OTHER, 0, WORLD);
        while (!test_by(kind, requests)) continue;
        MPI_Iallgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, WORLD, requests);
        while (!test_by(kind, requests)) continue;
        CHECK(in == kind && ranks[OTHER] == OTHER);
    }
    MPI_Request_free(&requests[2]);
}

static void *lane(void *argument)
{
    MPI_Comm comm = *(MPI_Comm *)argument;
    char *in = malloc(LONGEST);
    for (int round = 0; round < 600; round++) {
        MPI_Request requests[2];
        int len = lengths[round % 5], sum;
        char *out = filled(round, len);
        MPI_Irecv(in, len, MPI_BYTE, OTHER, 0, comm, &requests[0]);
        if (round % 7) MPI_Issend(out, len, MPI_BYTE, OTHER, 0, comm, &requests[1]);
        else
            MPI_Send(out, len, MPI_BYTE, OTHER, 0, comm),
                MPI_Iallreduce(&round, &sum, 1, MPI_INT, MPI_SUM, comm, &requests[1]);
        wait_by(round % KINDS, requests);
        CHECK(holds(in, round, len) && (round % 7 || sum == 2 * round));
        free(out);
    }
    return NULL;
}

static void threads(void)
{
    pthread_t threads[THREADS];
    MPI_Comm comms[THREADS];
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, lane, &comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void await_sleep_of(int pid)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    /* Seen several times running, so that it is no passing lock. */
    for (int seen = 0; seen < 5; seen = state == 'S' ? seen + 1 : 0) {
        FILE *stat = fopen(path, "r");
        CHECK(stat && fscanf(stat, "%*d %*s %c", &state) == 1);
        fclose(stat);
        usleep(1000);
    }
}

/* Rank 0 answers only once it has seen rank 1 asleep in each kind of wait. */
static void sleeping(void)
{
    int pid = getpid();
    MPI_Bcast(&pid, 1, MPI_INT, 1, WORLD);
    for (int kind = 0; kind < KINDS + 3; kind++) {
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        if (rank == 0) await_sleep_of(pid);
        if (kind == KINDS + 2) MPI_Ibarrier(WORLD, &requests[0]);
        else if (rank == 0) MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
        else if (kind < KINDS) MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &requests[1]);
        else if (kind == KINDS)
            MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE), MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        else MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        wait_by(kind % KINDS, requests);
    }
}

/* The target waits in a barrier throughout. */
static void one_sided(void)
{
    static long cells[1000];
    MPI_Win window;
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, WORLD, &window);
    for (long at = 0; rank == 0 && at < COUNT(cells); at++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(&at, 1, MPI_LONG, 1, at, 1, MPI_LONG, window);
        MPI_Win_unlock(1, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    for (long at = 0; rank == 1 && at < COUNT(cells); at++) CHECK(cells[at] == at);
}

/* Rank 1 never has to wait for a message, and must still advance what rank 0 is waiting for. */
static void never_idle(void)
{
    for (int blocking = 0; blocking < 2; blocking++) {
        MPI_Comm copy;
        MPI_Request duplication, receive;
        MPI_Comm_idup(WORLD, &copy, &duplication);
        for (int done = 0; !done;) {
            if (rank == 0) {
                MPI_Test(&duplication, &done, MPI_STATUS_IGNORE);
                MPI_Send(&done, 1, MPI_INT, 1, 0, WORLD);
                usleep(20);
                continue;
            }
            if (blocking) usleep(300), MPI_Recv(&done, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            else
                usleep(300), MPI_Irecv(&done, 1, MPI_INT, 0, 0, WORLD, &receive), MPI_Wait(&receive, MPI_STATUS_IGNORE);
        }
        MPI_Wait(&duplication, MPI_STATUS_IGNORE);
    }
}

static int query(void *state, MPI_Status *status)
{
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_BYTE, *(int *)state);
}

static int release(void *state)
{
    return state ? MPI_SUCCESS : MPI_ERR_ARG;
}

static void *complete_soon(void *request)
{
    usleep(50000);
    MPI_Grequest_complete(*(MPI_Request *)request);
    return NULL;
}

/* A wait for all ends with requests of the host's own among ours, and when either kind fails. */
static void mixed(void)
{
    int words[2] = {0}, count = 5;
    pthread_t thread;
    MPI_Request requests[2], general;
    MPI_Status statuses[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Grequest_start(query, release, NULL, &count, &general);
    requests[0] = general;
    MPI_Send(words, 2, MPI_INT, OTHER, 0, WORLD);
    MPI_Irecv(words, 1, MPI_INT, OTHER, 0, WORLD, &requests[1]);
    for (int done = 0; !done;) MPI_Request_get_status(requests[1], &done, MPI_STATUS_IGNORE);
    CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS && statuses[0].MPI_ERROR == MPI_ERR_PENDING);
    pthread_create(&thread, NULL, complete_soon, &general);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_SUCCESS && count_of(&statuses[0]) == 5);
    pthread_join(thread, NULL);
    MPI_Ibcast(words, 2 - rank, MPI_INT, 0, WORLD, &requests[0]);
    CHECK((MPI_Waitall(1, requests, statuses) == MPI_SUCCESS) == (rank == 0));
}

static void *probe_and_receive(void *comm)
{
    MPI_Message message;
    int got = 0;
    MPI_Mprobe(1, 0, *(MPI_Comm *)comm, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&got, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    CHECK(got == 1);
    return NULL;
}

/* A communicator that is freed under a waiting thread lasts until that has done with it. */
static void freed_meanwhile(void)
{
    MPI_Comm first, handle, second;
    pthread_t thread;
    MPI_Comm_dup(WORLD, &first);
    handle = first;
    int number = MPI_Comm_c2f(first);
    if (rank == 0) pthread_create(&thread, NULL, probe_and_receive, &first), usleep(500000), MPI_Comm_free(&handle);
    MPI_Comm_dup(MPI_COMM_SELF, &second);
    CHECK(MPI_Comm_c2f(second) != number);
    MPI_Barrier(WORLD);
    if (rank == 0) pthread_join(thread, NULL);
    else MPI_Send(&rank, 1, MPI_INT, 0, 0, first);
}

/* The work is done by mca_coll_nested. */
static void duplicates(void)
{
    for (int round = 0; round < 20; round++) {
        MPI_Comm copy;
        MPI_Comm_dup(WORLD, &copy);
        MPI_Comm_free(&copy);
    }
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(tests),      CASE(threads), CASE(sleeping),        CASE(one_sided),
                            CASE(never_idle), CASE(mixed),   CASE(freed_meanwhile), CASE(duplicates)};
    return run_case(argc, argv, cases, COUNT(cases));
}
