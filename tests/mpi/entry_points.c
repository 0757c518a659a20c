/* Every way into a PML, between two ranks. */
#include <limits.h>
#include <stddef.h>

#include "check.h"

#define OTHER (1 - rank)

static char in[LONGEST], attached[4 * LONGEST];

static void modes(void)
{
    int (*const blocking[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend,
                                                                                    MPI_Rsend};
    int (*const starting[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    MPI_Buffer_attach(attached, sizeof attached);
    for (int way = 0; way < 12; way++)
        for (int l = 0; l < COUNT(lengths); l++) {
            MPI_Request receive, send = MPI_REQUEST_NULL;
            MPI_Status status;
            MPI_Recv_init(in, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
            char *out = filled(way, lengths[l]);
            if (way >= 8) starting[way - 4](out, lengths[l], MPI_BYTE, OTHER, way, WORLD, &send);
            for (int round = 0; round < 3; round++) {
                memset(in, 0, sizeof in);
                MPI_Start(&receive);
                MPI_Barrier(WORLD);
                if (way < 4) blocking[way](out, lengths[l], MPI_BYTE, OTHER, way, WORLD);
                else if (way < 8) starting[way - 4](out, lengths[l], MPI_BYTE, OTHER, way, WORLD, &send);
                else MPI_Startall(1, &send);
                MPI_Wait(&send, MPI_STATUS_IGNORE);
                MPI_Waitall(1, &receive, &status);
                CHECK(status.MPI_SOURCE == OTHER && status.MPI_TAG == way && count_of(&status) == lengths[l]);
                CHECK(holds(in, way, lengths[l]));
            }
            if (way >= 8) MPI_Request_free(&send);
            MPI_Request_free(&receive);
            free(out);
        }
    /* A buffered send ends without its receive, and a synchronous one does not. */
    char *out = filled(1, LONGEST);
    MPI_Request send;
    int done;
    MPI_Bsend(out, LONGEST, MPI_BYTE, OTHER, 1, WORLD);
    memset(out, 0, LONGEST);
    MPI_Issend(out, 1, MPI_BYTE, OTHER, 2, WORLD, &send);
    MPI_Barrier(WORLD);
    MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Recv(in, LONGEST, MPI_BYTE, OTHER, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(!done && holds(in, 1, LONGEST));
    MPI_Recv(in, 1, MPI_BYTE, OTHER, 2, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Buffer_detach(&out, &done);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Bsend(in, LONGEST, MPI_BYTE, OTHER, 1, WORLD)) == MPI_ERR_BUFFER);
}

/* Records of 25 bytes, so that pieces and fragments end inside elements. */
static void datatypes(void)
{
    typedef struct {
        char letter;
        double number;
        int untouched;
        long double wide;
    } record;
    MPI_Datatype loose, type, shifted;
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){0, offsetof(record, number), offsetof(record, wide)},
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_LONG_DOUBLE}, &loose);
    MPI_Buffer_attach(attached, sizeof attached);
    for (int n = 0; n < 40000; n = n * 3 + 1) {
        record *out = calloc((size_t)n + 1, sizeof *out), *got = calloc((size_t)n + 1, sizeof *got);
        for (int i = 0; i < n; i++) out[i] = (record){(char)i, i + 0.5, 7, i * 3.0L};
        MPI_Request requests[2];
        MPI_Type_create_resized(loose, 0, sizeof(record), &type);
        MPI_Type_commit(&type);
        MPI_Irecv(got, n, type, OTHER, 0, WORLD, &requests[0]);
        (n % 2 ? MPI_Isend : MPI_Ibsend)(out, n, type, OTHER, 0, WORLD, &requests[1]);
        MPI_Type_free(&type);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < n; i++)
            CHECK(got[i].letter == (char)i && got[i].number == i + 0.5 && got[i].wide == i * 3.0L && !got[i].untouched);
        MPI_Barrier(WORLD);
        free(out), free(got);
    }
    /* One piece that does not start at the buffer's address, against a strided receive. */
    char *out = filled(0, 1000);
    MPI_Type_create_hindexed(1, (int[]){500}, (MPI_Aint[]){100}, MPI_BYTE, &shifted);
    MPI_Type_vector(500, 1, 2, MPI_BYTE, &type);
    MPI_Type_commit(&shifted), MPI_Type_commit(&type);
    MPI_Sendrecv(out, 1, shifted, OTHER, 0, in, 1, type, OTHER, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 500; i++) CHECK(in[2 * i] == out[100 + i] && in[2 * i + 1] == 0);
    MPI_Buffer_detach(&out, &(int){0});
}

/* Field case 49: elements of 32 bytes, among others and alone, in many short instances and in one long one. */
static void wide_elements(void)
{
    typedef struct {
        int number;
        long double _Complex wide;
    } record;
    enum { MANY = 20000 };
    MPI_Datatype loose, one, all, column;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, offsetof(record, wide)},
                           (MPI_Datatype[]){MPI_INT, MPI_C_LONG_DOUBLE_COMPLEX}, &loose);
    MPI_Type_create_resized(loose, 0, sizeof(record), &one);
    MPI_Type_contiguous(MANY, one, &all);
    MPI_Type_create_hvector(MANY, 1, sizeof(record), MPI_C_LONG_DOUBLE_COMPLEX, &column);
    MPI_Type_commit(&one), MPI_Type_commit(&all), MPI_Type_commit(&column);
    record *out = calloc(MANY, sizeof *out), *got = malloc(MANY * sizeof *got);
    for (int i = 0; i < MANY; i++) out[i] = (record){i + 1, i + 0.5L};
    /* The shorter message ends in the middle of the long instance. */
    for (int sent = MANY; sent > 0; sent -= 12345)
        for (int is_long = 0; is_long < 2; is_long++) {
            memset(got, 0, MANY * sizeof *got);
            MPI_Sendrecv(out, sent, one, OTHER, 0, got, is_long ? 1 : MANY, is_long ? all : one, OTHER, 0, WORLD,
                         MPI_STATUS_IGNORE);
            for (int i = 0; i < MANY; i++)
                CHECK(i < sent ? got[i].number == i + 1 && got[i].wide == out[i].wide : got[i].number == 0);
        }
    memset(got, 0, MANY * sizeof *got);
    MPI_Sendrecv(&out->wide, 1, column, OTHER, 0, &got->wide, 1, column, OTHER, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < MANY; i++) CHECK(got[i].number == 0 && got[i].wide == out[i].wide);
}

/* Field case 50: a wildcard receive is cancelled after its message has come, behind other completions or not. */
static void late_cancels(void)
{
    enum { OTHERS = 20 };
    for (int round = 0; round < 2 * COUNT(lengths); round++) {
        const int len = lengths[round / 2], others = round % 2 * OTHERS;
        int cancelled;
        MPI_Request receive, requests[OTHERS];
        MPI_Status status;
        if (rank == 1) {
            for (int i = 0; i < others; i++) MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
            MPI_Send(filled(round, len), len, MPI_BYTE, 0, 0, WORLD);
        } else {
            MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < others; i++) MPI_Irecv(NULL, 0, MPI_BYTE, 1, 1, WORLD, requests + i);
            MPI_Irecv(in, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, &receive);
            MPI_Cancel(&receive);
            MPI_Wait(&receive, &status);
            MPI_Test_cancelled(&status, &cancelled);
            if (cancelled) {
                MPI_Iprobe(1, 0, WORLD, &cancelled, MPI_STATUS_IGNORE);
                CHECK(cancelled);
                MPI_Recv(in, LONGEST, MPI_BYTE, 1, 0, WORLD, &status);
            }
            CHECK(count_of(&status) == len && holds(in, round, len));
            MPI_Waitall(others, requests, MPI_STATUSES_IGNORE);
        }
        MPI_Barrier(WORLD);
    }
}

/* Field case 51: a matched probe's message goes into a type of few blocks, or many. */
static void strided_claims(void)
{
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    for (int blocks = 1; blocks <= 128; blocks *= 2) {
        int out[128], got[256] = {0};
        MPI_Datatype type;
        MPI_Request send;
        MPI_Message message;
        MPI_Type_vector(blocks, 1, 2, MPI_INT, &type);
        MPI_Type_commit(&type);
        for (int i = 0; i < blocks; i++) out[i] = i + 1;
        MPI_Isend(out, blocks, MPI_INT, OTHER, 0, copy, &send);
        MPI_Mprobe(MPI_ANY_SOURCE, 0, copy, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(got, 1, type, &message, MPI_STATUS_IGNORE);
        for (int i = 0; i < blocks; i++) CHECK(got[2 * i] == i + 1 && got[2 * i + 1] == 0);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Type_free(&type);
    }
    MPI_Comm_free(&copy);
}

static void probes(void)
{
    for (int way = 0; way < 4; way++)
        for (int l = 0; l < COUNT(lengths); l++) {
            MPI_Request send, receive;
            MPI_Message message;
            MPI_Status status;
            int found = 0;
            char *out = filled(l, lengths[l]);
            MPI_Isend(out, lengths[l], MPI_BYTE, OTHER, l, WORLD, &send);
            if (way == 0) MPI_Probe(OTHER, MPI_ANY_TAG, WORLD, &status);
            if (way == 2) MPI_Mprobe(MPI_ANY_SOURCE, l, WORLD, &message, &status);
            while (way == 1 && !found) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
            while (way == 3 && !found) MPI_Improbe(OTHER, l, WORLD, &found, &message, &status);
            CHECK(status.MPI_SOURCE == OTHER && status.MPI_TAG == l && count_of(&status) == lengths[l]);
            MPI_Iprobe(OTHER, l, WORLD, &found, MPI_STATUS_IGNORE);
            CHECK(found == (way < 2));
            if (way < 2) MPI_Recv(in, LONGEST, MPI_BYTE, OTHER, l, WORLD, &status);
            if (way == 2) MPI_Mrecv(in, LONGEST, MPI_BYTE, &message, &status);
            if (way == 3) MPI_Imrecv(in, LONGEST, MPI_BYTE, &message, &receive), MPI_Wait(&receive, &status);
            CHECK(count_of(&status) == lengths[l] && holds(in, l, lengths[l]));
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            MPI_Barrier(WORLD);
            free(out);
        }
}

static bool ends_cancelled(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

/* Field case 36. */
static void cancels(void)
{
    MPI_Request request;
    for (int to = 0; to < 2; to++)
        for (int l = 0; l < COUNT(lengths); l++) {
            MPI_Issend(in, lengths[l], MPI_BYTE, to, 1, WORLD, &request);
            CHECK(ends_cancelled(&request));
            MPI_Irecv(in, lengths[l], MPI_BYTE, to, 2, WORLD, &request);
            CHECK(ends_cancelled(&request));
        }
    for (int round = 0; round < 1000; round++) {
        int len = lengths[round % 5], cancelled, theirs, found;
        char *out = filled(round, len);
        if (rank == 0) MPI_Issend(out, len, MPI_BYTE, 1, 3, WORLD, &request);
        else MPI_Irecv(in, len, MPI_BYTE, 0, 3, WORLD, &request);
        for (int i = 0; i < round % 23; i++) MPI_Iprobe(OTHER, 4, WORLD, &found, MPI_STATUS_IGNORE);
        cancelled = ends_cancelled(&request);
        MPI_Sendrecv(&cancelled, 1, MPI_INT, OTHER, 5, &theirs, 1, MPI_INT, OTHER, 5, WORLD, MPI_STATUS_IGNORE);
        CHECK(cancelled == theirs && (cancelled || rank == 0 || holds(in, round, len)));
        free(out);
    }
}

/* Field case 34. */
static void truncation(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int way = 0; way < 8; way++)
        for (int l = 1; l < COUNT(lengths); l++) {
            const int room = way & 1 ? lengths[l] / 2 : 0, posted = way & 2, by_waitall = way & 4;
            MPI_Request requests[2];
            MPI_Status statuses[2];
            char *out = filled(l, lengths[l]);
            memset(in, 0x55, sizeof in);
            if (posted) MPI_Irecv(in, room, MPI_BYTE, OTHER, 1, WORLD, &requests[0]);
            MPI_Barrier(WORLD);
            MPI_Isend(out, lengths[l], MPI_BYTE, OTHER, 1, WORLD, &requests[1]);
            if (!posted)
                MPI_Probe(OTHER, 1, WORLD, MPI_STATUS_IGNORE),
                    MPI_Irecv(in, room, MPI_BYTE, OTHER, 1, WORLD, &requests[0]);
            if (by_waitall)
                CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS && statuses[0].MPI_ERROR == MPI_ERR_TRUNCATE);
            else CHECK(class_of(MPI_Wait(&requests[0], MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
            CHECK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE) == MPI_SUCCESS && holds(in, l, room));
            for (int at = room; at < LONGEST; at++) CHECK(in[at] == 0x55);
            MPI_Sendrecv(out, lengths[l], MPI_BYTE, OTHER, 1, in, LONGEST, MPI_BYTE, OTHER, 1, WORLD,
                         MPI_STATUS_IGNORE);
            CHECK(holds(in, l, lengths[l]));
            free(out);
        }
}

/* Field case 38. */
static void largest_tag(void)
{
    int *bound, known;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &known);
#ifdef OPEN_MPI
    CHECK(*bound == INT_MAX);
#endif
    /* The others keep bits of a libfabric tag for themselves. */
    CHECK(known && *bound >= (1 << 19) - 1);
    for (int to_self = 0; to_self < 2; to_self++)
        for (int l = 0; l < COUNT(lengths); l++) {
            MPI_Status status;
            char *out = filled(l, lengths[l]);
            int peer = to_self ? rank : OTHER;
            MPI_Sendrecv(out, lengths[l], MPI_BYTE, peer, *bound, in, LONGEST, MPI_BYTE, peer,
                         l % 2 ? *bound : MPI_ANY_TAG, WORLD, &status);
            CHECK(status.MPI_TAG == *bound && holds(in, l, lengths[l]));
            free(out);
        }
}

/* Context numbers are used again at once, also past a pending receive and a message that nobody took. */
static void communicators(void)
{
    for (int round = 0; round < 200; round++) {
        MPI_Comm copy, half, across;
        MPI_Request pending;
        int got = -1, late = -1, found;
        MPI_Comm_split(WORLD, 0, -rank, &copy);
        MPI_Iprobe(MPI_ANY_SOURCE, 3, copy, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        MPI_Irecv(&late, 1, MPI_INT, rank, 2, copy, &pending);
        MPI_Barrier(copy);
        MPI_Send(&round, 1, MPI_INT, rank, 3, copy);
        MPI_Send(&round, 1, MPI_INT, rank, 2, copy);
        MPI_Comm_free(&copy);
        MPI_Comm_split(WORLD, rank, 0, &half);
        MPI_Intercomm_create(half, 0, WORLD, OTHER, 1, &across);
        MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &got, 1, MPI_INT, 0, 0, across, MPI_STATUS_IGNORE);
        MPI_Wait(&pending, MPI_STATUS_IGNORE);
        CHECK(got == OTHER && late == round);
        MPI_Comm_free(&across), MPI_Comm_free(&half);
    }
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(modes),       CASE(wide_elements), CASE(late_cancels), CASE(strided_claims),
                            CASE(datatypes),   CASE(probes),        CASE(cancels),      CASE(truncation),
                            CASE(largest_tag), CASE(communicators)};
    return run_case(argc, argv, cases, COUNT(cases));
}
