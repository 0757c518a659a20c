/* A host that forks three ranks itself, and stands in for their launcher. */
#include "check.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { RANKS = 3 };

static struct {
    pthread_barrier_t barrier;
    size_t lens[RANKS];
    char values[RANKS][4096];
} *store;
/* Its indexes have drifted by this much. */
static uint32_t drift;

static const char *put(void *rank, const char *key, const void *value, size_t len)
{
    CHECK(key[0] != '\0' && len <= sizeof *store->values);
    memcpy(store->values[*(uint32_t *)rank], value, store->lens[*(uint32_t *)rank] = len);
    return NULL;
}

static const char *fence(void *rank, uint64_t timeout_ms)
{
    CHECK(rank != NULL && timeout_ms == 120000);
    pthread_barrier_wait(&store->barrier);
    return NULL;
}

static const char *get(void *own, const char *job, uint32_t rank, const char *key, void *value, size_t *len,
                       uint64_t ms)
{
    (void)own, (void)key, (void)ms;
    if (strcmp(job, "trio") != 0) return "there is no such job";
    memcpy(value, store->values[(rank + drift) % RANKS], *len = store->lens[(rank + drift) % RANKS]);
    return NULL;
}

static void run(uint32_t rank)
{
    const estafet_launcher launcher = {"the test's store", "trio", rank, RANKS, &rank, put, fence, get};
    estafet_endpoint *endpoint;
    uint32_t peer, word = rank;
    const estafet_buffer buffer = {.data = &word, .len = sizeof word};
    OK(estafet_open(&(estafet_options){ESTAFET_API_VERSION, .launcher = &launcher}, &endpoint));
    /* Rank 2 is about to, and the news comes before anybody listens. */
    if (rank == 0) OK(estafet_report_death(endpoint, NULL, 2));
    OK(estafet_join(endpoint));
    if (rank == 2) _exit(0);
    if (rank == 1) {
        drift = 1;
        FAILS(
            estafet_find_peer(endpoint, NULL, 0, &peer), ESTAFET_LAUNCHER_FAILED,
            "the test's store was asked for \"estafet-address\" of rank 0, and returned \"estafet-address\" of rank 1");
        drift = 0;
        FAILS(estafet_find_peer(endpoint, "duo", 0, &peer), ESTAFET_LAUNCHER_FAILED, "there is no such job");
    } else {
        FAILS(estafet_recv(endpoint, ESTAFET_ANY_SOURCE, from(ESTAFET_ANY_SOURCE, 5), &buffer, NULL), ESTAFET_PEER_LOST,
              "rank 2 (pid ");
    }
    OK(estafet_find_peer(endpoint, NULL, 1 - rank, &peer));
    OK(estafet_send(endpoint, peer, from(rank, 1), &buffer, 0, NULL));
    OK(estafet_recv(endpoint, peer, from(1 - rank, 1), &buffer, NULL));
    CHECK(word == 1 - rank);
    OK(estafet_close(endpoint));
    exit(0);
}

int main(void)
{
    pthread_barrierattr_t shared;
    store = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&store->barrier, &shared, RANKS);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (fork() == 0) run(rank);
    for (int status; wait(&status) > 0;) CHECK(status == 0);
    return 0;
}
