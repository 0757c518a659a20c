/* A runtime with an event loop of its own. Each rank passes a token round a ring, a hundred times.
 *
 *   cc epoll.c $(pkg-config --cflags --libs estafet) -o epoll
 *   estafet run -n 4 ./epoll
 */
#include <estafet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { LAPS = 100 };

typedef struct {
    estafet_endpoint *endpoint;
    uint32_t rank, left_rank, left, right;
    int token, laps;
    estafet_callback send, receive;
} ring_t;

static void check(estafet_code code)
{
    if (code == ESTAFET_OK) return;
    fprintf(stderr, "%s\n", estafet_last_error());
    exit(1);
}

static void check_status(const ring_t *ring, const estafet_status *status)
{
    if (status->code != ESTAFET_OK) estafet_explain(ring->endpoint, status);
    check(status->code);
}

static void pass_token(ring_t *ring)
{
    const estafet_buffer buffer = {.data = &ring->token, .len = sizeof ring->token};
    ring->token++;
    check(
        estafet_isend(ring->endpoint, ring->right, (estafet_envelope){.source = ring->rank}, &buffer, 0, &ring->send));
}

static void await_token(ring_t *ring)
{
    const estafet_buffer buffer = {.data = &ring->token, .len = sizeof ring->token};
    const estafet_envelope envelope = {.source = ring->left_rank};
    check(estafet_irecv(ring->endpoint, ring->left, envelope, &buffer, &ring->receive));
}

/* Rank 0 ends a lap when the token is back, and the others when they have passed it on. */
static void sent(estafet_callback *callback, const estafet_status *status)
{
    ring_t *ring = callback->user_data;
    check_status(ring, status);
    if (ring->rank == 0 || ++ring->laps < LAPS) await_token(ring);
}

static void received(estafet_callback *callback, const estafet_status *status)
{
    ring_t *ring = callback->user_data;
    check_status(ring, status);
    if (ring->rank != 0 || ++ring->laps < LAPS) pass_token(ring);
}

int main(void)
{
    ring_t ring = {.send = {.run = sent, .user_data = &ring}, .receive = {.run = received, .user_data = &ring}};
    check(estafet_open(&(estafet_options){.version = ESTAFET_API_VERSION}, &ring.endpoint));
    check(estafet_join(ring.endpoint));
    const uint32_t size = estafet_size(ring.endpoint);
    ring.rank = estafet_rank(ring.endpoint);
    ring.left_rank = (ring.rank + size - 1) % size;
    check(estafet_find_peer(ring.endpoint, NULL, ring.left_rank, &ring.left));
    check(estafet_find_peer(ring.endpoint, NULL, (ring.rank + 1) % size, &ring.right));

    int descriptor, loop = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN};
    check(estafet_descriptor(ring.endpoint, &descriptor));
    if (epoll_ctl(loop, EPOLL_CTL_ADD, descriptor, &event) != 0) return 1;

    if (ring.rank == 0) pass_token(&ring);
    else await_token(&ring);
    while (ring.laps < LAPS) {
        /* The runtime's own descriptors would be in this set too. */
        epoll_wait(loop, &event, 1, estafet_arm(ring.endpoint));
        estafet_poll(ring.endpoint);
    }
    if (ring.rank == 0) printf("the token has made %d hops\n", ring.token);
    check(estafet_close(ring.endpoint));
    return 0;
}
