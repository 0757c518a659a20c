/* Programs that count on buffering, or in which one end of a transfer is outside MPI. */
#include "check.h"

static char in[16 << 20];

static void send_all_then_receive(int count)
{
    for (int n = 0; n < count; n++) MPI_Send(&n, 1, MPI_INT, 1 - rank, 0, WORLD);
    for (int n = 0, got; n < count; n++) {
        MPI_Recv(&got, 1, MPI_INT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(got == n);
    }
}

/* Field cases 55 and 56. */
static void sends_first(void)
{
    for (int round = 0; round < 20; round++) {
        send_all_then_receive(20000);
        MPI_Barrier(WORLD);
    }
    send_all_then_receive(30000);
    send_all_then_receive(300000);
}

static void send_and_leave(const char *flag, int count, int len, bool has_barrier)
{
    MPI_Request requests[64];
    char *bytes = filled(count, len);
    for (int n = 0; n < count && rank == 0; n++) MPI_Isend(bytes, len, MPI_BYTE, 1, n, WORLD, requests + n);
    for (int n = 0; n < count && rank == 1; n++) MPI_Irecv(in + n * len, len, MPI_BYTE, 0, n, WORLD, requests + n);
    if (has_barrier) MPI_Barrier(WORLD);
    if (rank == 0) await_flag(flag);
    for (int n = 0; n < count; n++) MPI_Wait(requests + n, MPI_STATUS_IGNORE);
    for (int n = 0; n < count && rank == 1; n++) CHECK(holds(in + n * len, count, len));
    if (rank == 1) raise_flag(flag);
    free(bytes);
}

/* The first message to a peer, of a vector type at both ends. */
static void send_vector_and_leave(void)
{
    enum { BLOCKS = 1 << 20 };
    MPI_Datatype type;
    MPI_Request request;
    char *bytes = filled(1, 8 * BLOCKS);
    MPI_Type_vector(BLOCKS, 4, 8, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    if (rank == 0) MPI_Isend(bytes, 1, type, 1, 0, WORLD, &request);
    else MPI_Irecv(in, 1, type, 0, 0, WORLD, &request);
    MPI_Type_free(&type);
    if (rank == 0) await_flag("vector");
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int at = 0; at < 8 * BLOCKS && rank == 1; at++) CHECK(in[at] == (at % 8 < 4 ? bytes[at] : 0));
    if (rank == 1) raise_flag("vector");
    free(bytes);
}

/* Field case 57: the sender stays away until all has arrived. */
static void absent_sender(void)
{
    send_vector_and_leave();
    send_and_leave("many", 64, 32 << 10, false);
    send_and_leave("long", 1, sizeof in, true);
}

/* Field case 58. It prints the fewest tests that a transfer has needed. */
static void rare_tests(void)
{
    char *bytes = filled(0, sizeof in);
    int fewest = 1 << 30;
    for (int round = 0; round < 5; round++) {
        MPI_Request request;
        int tests = 0;
        MPI_Barrier(WORLD);
        if (rank == 0) {
            MPI_Send(bytes, sizeof in, MPI_BYTE, 1, 0, WORLD);
            continue;
        }
        MPI_Irecv(in, sizeof in, MPI_BYTE, 0, 0, WORLD, &request);
        for (int done = 0; !done; tests++) {
            usleep(2000);
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        }
        CHECK(holds(in, 0, sizeof in));
        fewest = tests < fewest ? tests : fewest;
    }
    if (rank == 1) printf("%d\n", fewest);
}

/* Field case 61. */
static void first_bsends(void)
{
    static char attached[100 + MPI_BSEND_OVERHEAD];
    MPI_Buffer_attach(attached, sizeof attached);
    for (int n = 0; n < 10; n++) {
        if (rank == 0) MPI_Bsend(filled(n, 100), 100, MPI_BYTE, 1, 0, WORLD);
        else MPI_Recv(in, 100, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(rank == 0 || holds(in, n, 100));
    }
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
    MPI_Barrier(WORLD);
}

/* Field case 52. Rank 1 exits without finalizing after its sends have returned. */
static void sudden_exit(void)
{
    MPI_Barrier(WORLD);
    for (int n = 0; n < 10 && rank == 1; n++) MPI_Send(filled(n, 8), 8, MPI_BYTE, 0, n, WORLD);
    if (rank == 1) _exit(77);
    for (int n = 0; n < 10; n++) {
        MPI_Recv(in, 8, MPI_BYTE, 1, n, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, n, 8));
    }
    puts("all have arrived");
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

/* Field case 53. A job that has been spawned and disconnected dies, while its parents receive from any source. */
static void dead_stranger(void)
{
    MPI_Comm parent, across;
    char self[4096] = "";
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) {
        MPI_Send(in, 1, MPI_BYTE, 0, 0, parent);
        MPI_Comm_disconnect(&parent);
        await_flag("posted");
        _exit(77);
    }
    CHECK(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
    /* The shell hides the death from the launcher, which would end both jobs. */
    char *words[] = {"-c", "\"$0\" dead_stranger; cd $TEST_FLAGS; touch died; exec sleep 600", self, NULL};
    MPI_Comm_spawn("sh", words, 1, MPI_INFO_NULL, 0, WORLD, &across, MPI_ERRCODES_IGNORE);
    if (rank == 0) MPI_Recv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, 0, across, MPI_STATUS_IGNORE);
    MPI_Comm_disconnect(&across);
    if (rank == 1) {
        await_flag("died");
        sleep(2);
        MPI_Send(in, 1, MPI_BYTE, 0, 0, WORLD);
        MPI_Send(in, 1, MPI_BYTE, 0, 0, WORLD);
        pause();
    }
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, &request);
    raise_flag("posted");
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Recv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    puts("all have arrived");
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

/* Rank 2 dies before it has exchanged a message with rank 0, which receives from any source. */
static void dead_member(void)
{
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 2) _exit(77);
    if (rank == 1) pause();
    MPI_Error_string(MPI_Recv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE), text, &(int){0});
    puts(text);
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(sends_first), CASE(absent_sender), CASE(rare_tests), CASE(first_bsends),
                            CASE(sudden_exit), CASE(dead_stranger), CASE(dead_member)};
    return run_case(argc, argv, cases, COUNT(cases));
}
