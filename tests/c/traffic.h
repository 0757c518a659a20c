/* Checked traffic between two ranks. */
#include "check.h"

static inline estafet_endpoint *join(void)
{
    estafet_endpoint *endpoint;
    OK(estafet_open(&(estafet_options){.version = ESTAFET_API_VERSION}, &endpoint));
    OK(estafet_join(endpoint));
    return endpoint;
}

/* Swaps `len` bytes with the other rank, through `memory`, which has room for twice that. */
static inline void swap(estafet_endpoint *endpoint, int tag, char *memory, size_t len)
{
    const uint32_t rank = estafet_rank(endpoint);
    uint32_t peer;
    estafet_status status;
    estafet_callback callback = {.run = keep_status, .user_data = &status};
    memset(memory, (int)(len + rank), 2 * len);
    OK(estafet_find_peer(endpoint, NULL, 1 - rank, &peer));
    OK(estafet_irecv(endpoint, peer, from(1 - rank, tag), &(estafet_buffer){.data = memory + len, .len = len},
                     &callback));
    OK(estafet_send(endpoint, peer, from(rank, tag), &(estafet_buffer){.data = memory, .len = len}, 0, NULL));
    OK(estafet_wait(endpoint, has_run, &callback, -1, 0));
    CHECK(status.code == ESTAFET_OK && status.len == len);
    for (size_t at = 0; at < len; at += 61) CHECK(memory[len + at] == (char)(len + 1 - rank));
}

#define LONGEST (1 << 20)

static inline void swap_each_size(estafet_endpoint *endpoint, int tag)
{
    char *memory = malloc(2 * LONGEST);
    for (size_t len = 1; len <= LONGEST; len *= 4) swap(endpoint, tag, memory, len);
    free(memory);
}
