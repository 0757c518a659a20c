/* A seeded random program: random SEED ROUNDS THREADS.
 *
 * In each round, all ranks draw the same list of messages. Each rank starts its sends, takes its receives in every way
 * that MPI has, and checks every byte and every gap. Each thread runs a program of its own, on its own communicator. */
#include <pthread.h>
#include <stdint.h>

#include "check.h"

enum { MESSAGES = 24, GAP = 0x5a, LONGEST_BUFFERED = 20000, UNUSED_TAG = 30000 };

typedef enum { STANDARD, SYNCHRONOUS, BUFFERED, PERSISTENT, FREED, SEND_MODES } send_mode_t;
typedef enum { POSTED, CANCELLED_FIRST, RESTARTABLE, BLOCKING, PROBED, CLAIMED, RECEIVE_MODES } receive_mode_t;

/* `block` bytes every `stride` bytes. */
typedef struct {
    int block, stride;
} shape_t;

typedef struct {
    int from, to, len;
    shape_t send_shape, receive_shape;
    send_mode_t send_mode;
    receive_mode_t receive_mode;
    bool any_source, pauses;
    char *sent, *received;
} message_t;

static uint64_t seed;
static int rounds;

static int draw(uint64_t *state, int bound)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int)((*state >> 33) % (uint64_t)bound);
}

/* Every block size divides 96, and so every length. */
static shape_t draw_shape(uint64_t *state, int len)
{
    const int blocks[] = {1, 3, 4, 8, 16, 24, 96, len / 2, len / 96};
    const int block = blocks[draw(state, COUNT(blocks))];
    if (len == 0 || draw(state, 2)) return (shape_t){len, len};
    return (shape_t){block, block + 1 + draw(state, block < 8 ? 3 : 40)};
}

static message_t draw_message(uint64_t *state)
{
    message_t it = {.from = draw(state, size)};
    it.to = draw(state, size);
    it.len = 96 * draw(state, 1 << draw(state, 14));
    it.send_shape = draw_shape(state, it.len);
    it.receive_shape = draw_shape(state, it.len);
    it.send_mode = draw(state, SEND_MODES);
    if (it.send_mode == BUFFERED && it.len > LONGEST_BUFFERED) it.send_mode = STANDARD;
    it.receive_mode = draw(state, RECEIVE_MODES);
    it.any_source = draw(state, 2);
    it.pauses = draw(state, 60) == 0;
    return it;
}

static size_t span_of(shape_t shape, int len)
{
    return (len == 0 ? 0 : (size_t)(len / shape.block) * shape.stride) + 8;
}

/* A buffer of that shape with the message's bytes, or with a negative `content` with gaps only. */
static char *make_buffer(shape_t shape, int len, int content)
{
    char *bytes = memset(malloc(span_of(shape, len)), GAP, span_of(shape, len));
    for (int at = 0; at < len && content >= 0; at++)
        bytes[(size_t)(at / shape.block) * shape.stride + at % shape.block] = byte_of(content, at);
    return bytes;
}

static MPI_Datatype make_type(shape_t shape, int len)
{
    MPI_Datatype type;
    if (shape.block == len) MPI_Type_contiguous(len, MPI_BYTE, &type);
    else MPI_Type_vector(len / shape.block, shape.block, shape.stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void start_send(message_t *it, int tag, MPI_Comm comm, MPI_Request *request)
{
    MPI_Datatype type = make_type(it->send_shape, it->len);
    it->sent = make_buffer(it->send_shape, it->len, tag);
    switch (it->send_mode) {
    case SYNCHRONOUS:
        MPI_Issend(it->sent, 1, type, it->to, tag, comm, request);
        break;
    case BUFFERED:
        MPI_Bsend(it->sent, 1, type, it->to, tag, comm);
        break;
    case PERSISTENT:
        MPI_Send_init(it->sent, 1, type, it->to, tag, comm, request);
        break;
    default:
        MPI_Isend(it->sent, 1, type, it->to, tag, comm, request);
    }
    if (it->send_mode == PERSISTENT) MPI_Start(request);
    if (it->send_mode == FREED) MPI_Request_free(request);
    MPI_Type_free(&type);
}

/* Returns whether the receive was cancelled before it matched. */
static bool post_and_cancel(void *into, MPI_Datatype type, int source, int tag, MPI_Comm comm)
{
    MPI_Request request;
    MPI_Status status;
    int is_cancelled;
    MPI_Irecv(into, 1, type, source, tag, comm, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    return is_cancelled;
}

static void start_receive(message_t *it, int tag, MPI_Comm comm, MPI_Request *request)
{
    MPI_Datatype type = make_type(it->receive_shape, it->len);
    MPI_Status status;
    MPI_Message claimed;
    const int source = it->any_source ? MPI_ANY_SOURCE : it->from;
    char *into = it->received = make_buffer(it->receive_shape, it->len, -1);
    switch (it->receive_mode) {
    case CANCELLED_FIRST:
        CHECK(post_and_cancel(into, type, source, UNUSED_TAG, comm));
        if (post_and_cancel(into, type, source, tag, comm)) MPI_Irecv(into, 1, type, source, tag, comm, request);
        break;
    case RESTARTABLE:
        MPI_Recv_init(into, 1, type, source, tag, comm, request);
        MPI_Start(request);
        break;
    case PROBED:
        MPI_Probe(source, tag, comm, &status);
        CHECK(count_of(&status) == it->len && status.MPI_SOURCE == it->from);
        /* fall through */
    case BLOCKING:
        MPI_Recv(into, 1, type, source, tag, comm, &status);
        CHECK(status.MPI_SOURCE == it->from && status.MPI_TAG == tag);
        break;
    case CLAIMED:
        MPI_Mprobe(source, tag, comm, &claimed, &status);
        CHECK(count_of(&status) == it->len);
        MPI_Imrecv(into, 1, type, &claimed, request);
        break;
    default:
        MPI_Irecv(into, 1, type, source, tag, comm, request);
    }
    MPI_Type_free(&type);
}

static void complete_all(int how, int count, MPI_Request *requests)
{
    MPI_Status statuses[2 * MESSAGES];
    int indices[2 * MESSAGES];
    for (int done = 0; how == 0 && !done;) MPI_Testall(count, requests, &done, statuses);
    for (int index = 0; how == 1 && index != MPI_UNDEFINED;) MPI_Waitany(count, requests, &index, statuses);
    for (int done = 0; how == 2 && done != MPI_UNDEFINED;) MPI_Waitsome(count, requests, &done, indices, statuses);
    MPI_Waitall(count, requests, statuses);
    for (int n = 0; n < count; n++)
        if (requests[n] != MPI_REQUEST_NULL) MPI_Request_free(requests + n);
}

/* Messages with one envelope arrive in order, also for a receive of any tag. */
static void check_order(uint64_t *state, MPI_Comm comm)
{
    enum { BURST = 6 };
    MPI_Request sends[BURST];
    MPI_Status statuses[BURST];
    char *sent[BURST], *into = malloc(LONGEST);
    int lens[BURST];
    for (int n = 0; n < BURST; n++) {
        lens[n] = draw(state, 1 << draw(state, 18));
        MPI_Isend(sent[n] = filled(n, lens[n]), lens[n], MPI_BYTE, (rank + 1) % size, n, comm, sends + n);
    }
    for (int n = 0; n < BURST; n++) {
        MPI_Recv(into, LONGEST, MPI_BYTE, (rank + size - 1) % size, MPI_ANY_TAG, comm, statuses);
        CHECK(statuses->MPI_TAG == n && count_of(statuses) == lens[n] && holds(into, n, lens[n]));
    }
    MPI_Waitall(BURST, sends, statuses);
    for (int n = 0; n < BURST; n++) free(sent[n]);
    free(into);
}

static void run_round(uint64_t *state, MPI_Comm comm)
{
    message_t messages[MESSAGES];
    MPI_Request requests[2 * MESSAGES];
    for (int n = 0; n < MESSAGES; n++) {
        messages[n] = draw_message(state);
        requests[n] = requests[MESSAGES + n] = MPI_REQUEST_NULL;
    }
    /* Receives that cannot block may come before the sends, so that their messages are expected. */
    const bool posts_early = draw(state, 2);
    for (int n = 0; n < MESSAGES && posts_early; n++)
        if (messages[n].to == rank && messages[n].receive_mode < BLOCKING)
            start_receive(messages + n, n, comm, requests + MESSAGES + n);
    for (int n = 0; n < MESSAGES; n++) {
        if (messages[n].from != rank) continue;
        start_send(messages + n, n, comm, requests + n);
        if (messages[n].pauses) usleep(3000);
    }
    for (int n = MESSAGES - 1; n >= 0; n--) {
        if (messages[n].to != rank || messages[n].received) continue;
        start_receive(messages + n, n, comm, requests + MESSAGES + n);
        if (messages[n].pauses) usleep(3000);
    }
    complete_all(draw(state, 4), COUNT(requests), requests);
    /* After this, the freed sends have been received too. */
    MPI_Barrier(comm);
    for (int n = 0; n < MESSAGES; n++) {
        const message_t it = messages[n];
        char *expected = it.received ? make_buffer(it.receive_shape, it.len, n) : NULL;
        CHECK(!it.received || memcmp(it.received, expected, span_of(it.receive_shape, it.len)) == 0);
        free(expected);
        free(it.received);
        free(it.sent);
    }
    check_order(state, comm);
    MPI_Barrier(comm);
}

typedef struct {
    pthread_t id;
    MPI_Comm comm;
    uint64_t state;
} thread_t;

static void *run_program(void *argument)
{
    thread_t *thread = argument;
    for (int round = 0; round < rounds; round++) run_round(&thread->state, thread->comm);
    return NULL;
}

int main(int argc, char **argv)
{
    static char attached[16 << 20];
    static thread_t threads[8];
    if (argc != 4) return 2;
    seed = strtoull(argv[1], NULL, 10);
    rounds = atoi(argv[2]);
    const int count = atoi(argv[3]);
    int wanted = count > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(provided == wanted && count <= COUNT(threads));
    MPI_Buffer_attach(attached, sizeof attached);
    for (int n = 0; n < count; n++) {
        threads[n].state = seed * COUNT(threads) + n;
        MPI_Comm_dup(WORLD, &threads[n].comm);
    }
    for (int n = 1; n < count; n++) CHECK(pthread_create(&threads[n].id, NULL, run_program, threads + n) == 0);
    run_program(threads);
    for (int n = 1; n < count; n++) pthread_join(threads[n].id, NULL);
    for (int n = 0; n < count; n++) MPI_Comm_free(&threads[n].comm);
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
    return MPI_Finalize();
}
