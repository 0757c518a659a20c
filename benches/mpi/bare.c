/* What the two cores allow with no MPI at all: no matching, no requests, no flow control, and one way of copying each.
 */
#include "harness.h"

#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { LINE = 64, LINES = 1024, AREA = 2 << 20, LONGEST_PIECE = 16 << 10, SHORTEST_PIECE = 4 << 10 };

/* In each direction, a ring of stamped cache lines, and an area that is gone through from end to end. */
static struct {
    struct {
        _Alignas(LINE) atomic_long stamp;
    } lines[LINES];
    _Alignas(4096) char area[AREA];
} * rings;
static long written, seen, offsets[2];

static void put(void)
{
    written++;
    atomic_store_explicit(&rings[rank].lines[written % LINES].stamp, written, memory_order_release);
}

static void take(void)
{
    seen++;
    while (atomic_load_explicit(&rings[1 - rank].lines[seen % LINES].stamp, memory_order_acquire) != seen) continue;
}

/* Microseconds for a window of `n` lines from rank 0, and one in answer. */
static double window(long n, long rounds)
{
    require(n <= LINES, "the window is too large");
    if (rings == NULL) rings = share(2 * sizeof *rings);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        for (long line = 0; line < n; line++) rank == 0 ? put() : take();
        rank == 0 ? take() : put();
    }
    return (now() - began) / rounds;
}

static double latency(long n, long rounds)
{
    return (void)n, window(1, rounds) / 2;
}

static double rate(long n, long rounds)
{
    return n / window(n, rounds);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void stream(char *into, const char *from, long len)
{
    for (long at = 0; at < len; at += 32)
        _mm256_stream_si256((void *)(into + at), _mm256_load_si256((void *)(from + at)));
    _mm_sfence();
}
#else
#define stream memcpy
#endif

typedef enum { PLAIN, STREAMED, CMA } method_t;

/* Moves one message through the sender's area, in pieces, so that the two copies overlap. */
static void through_area(int sender, char *bytes, long n, method_t method)
{
    const long piece = n / 8 > LONGEST_PIECE ? LONGEST_PIECE : n / 8 > SHORTEST_PIECE ? n / 8 : SHORTEST_PIECE;
    if (offsets[sender] + n > AREA) offsets[sender] = 0;
    for (long at = 0, len; at < n; at += len) {
        char *place = rings[sender].area + offsets[sender] + at;
        len = n - at < piece ? n - at : piece;
        if (rank != sender) take(), memcpy(bytes + at, place, len);
        else if (method == PLAIN) memcpy(place, bytes + at, len), put();
        else stream(place, bytes + at, len), put();
    }
    offsets[sender] += n;
}

/* The sender writes the first half into the receiver, which reads the second. Each knows the other's buffers already.
 */
static void by_halves(int sender, char *bytes, long n, const long theirs[3])
{
    const long start = rank == sender ? 0 : n / 2;
    const struct iovec near = {bytes + start, n / 2}, far = {(char *)theirs[rank == sender ? 2 : 1] + start, n / 2};
    rank == sender ? put() : take();
    const long moved = (rank == sender ? process_vm_writev : process_vm_readv)(theirs[0], &near, 1, &far, 1, 0);
    require(moved == n / 2, "cross-memory attach is refused");
    put(), take();
}

/* As `latency` and `touched` are. */
static double ping_pong(long n, long rounds, method_t method, long stride)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    long ours[] = {getpid(), (long)out, (long)in}, theirs[3];
    require(n % (8 * LINE) == 0 || n == 4 * LINE, "the length is no multiple of 512");
    require(n <= AREA, "the length is over 2 MiB");
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    MPI_Sendrecv(ours, 3, MPI_LONG, 1 - rank, 0, theirs, 3, MPI_LONG, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
    window(1, 1);
    const double began = now();
    for (long turn = 0; turn < 2 * rounds; turn++) {
        const int sender = turn % 2;
        char wrong = 0, *bytes = rank == sender ? out : in;
        for (long at = 0; at < n && rank == sender; at += stride) out[at] = (char)turn;
        method == CMA ? by_halves(sender, bytes, n, theirs) : through_area(sender, bytes, n, method);
        for (long at = 0; at < n && rank != sender; at += stride) wrong |= in[at] ^ (char)turn;
        if (wrong) require(false, "a message is damaged");
    }
    return (now() - began) / (2 * rounds);
}

#define PING_PONG(name, method, stride)                                                                                \
    static double name(long n, long rounds)                                                                            \
    {                                                                                                                  \
        return ping_pong(n, rounds, method, stride);                                                                   \
    }
PING_PONG(plain, PLAIN, n)
PING_PONG(streamed, STREAMED, n)
PING_PONG(cma, CMA, n)
PING_PONG(plain_touched, PLAIN, LINE)
PING_PONG(streamed_touched, STREAMED, LINE)
PING_PONG(cma_touched, CMA, LINE)

const case_t bare[] = {
    {"bare-latency", "us", PAIR, latency},
    {"bare-rate", "M/s", PAIR, rate},
    {"bare-plain", "us", PAIR, plain},
    {"bare-streamed", "us", PAIR, streamed},
    {"bare-cma", "us", PAIR, cma},
    {"bare-plain-touched", "us", PAIR, plain_touched},
    {"bare-streamed-touched", "us", PAIR, streamed_touched},
    {"bare-cma-touched", "us", PAIR, cma_touched},
    {0},
};
