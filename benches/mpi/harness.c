/* Sampling. A virtual machine's cores may move apart at any time, so each sample comes with their distance. */
#include "harness.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

enum { SAMPLES = 4, SAMPLE_MICROSECONDS = 12000, BOUNCES = 1000, PAGE = 4096 };

int rank, size;
MPI_Comm pair;
double init_time, init_memory;
/* A word for each of the pair to write, on lines of their own. */
static struct {
    _Alignas(256) atomic_long count;
} * words;

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

void compute(double microseconds)
{
    for (double began = now(); now() - began < microseconds;) continue;
}

void require(bool holds, const char *what)
{
    if (!holds) fprintf(stderr, "rank %d: %s\n", rank, what), MPI_Abort(WORLD, 1);
}

char *buffer(int which, size_t len)
{
    static char *kept[2];
    static size_t lens[2];
    if (len >= lens[which]) {
        free(kept[which]);
        kept[which] = aligned_alloc(PAGE, lens[which] = (len / PAGE + 1) * PAGE);
        require(kept[which] != NULL, "out of memory");
        memset(kept[which], 1, lens[which]);
    }
    return kept[which];
}

void write_lines(char *bytes, long len)
{
    for (long at = 0; at < len; at += 64) bytes[at]++;
}

void read_lines(const char *bytes, long len)
{
    for (long at = 0; at < len; at += 64) (void)((const volatile char *)bytes)[at];
}

void *share(size_t len)
{
    char name[32];
    snprintf(name, sizeof name, "/estafet-bench-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, pair);
    int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    require(file >= 0 && ftruncate(file, len) == 0, "cannot share memory");
    void *shared = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MPI_Barrier(pair);
    shm_unlink(name);
    return shared;
}

/* Nanoseconds, one way. */
static double distance(void)
{
    double began = 0;
    if (words == NULL) words = share(PAGE);
    MPI_Barrier(pair);
    for (int bounce = -BOUNCES / 10; bounce < BOUNCES; bounce++) {
        const long own = atomic_load(&words[rank].count);
        if (bounce == 0) began = now();
        while (atomic_load(&words[1 - rank].count) < own + rank) continue;
        atomic_store_explicit(&words[rank].count, own + 1, memory_order_release);
    }
    return (now() - began) * 1e3 / (2 * BOUNCES);
}

/* It warms up, too. */
static long count_rounds(const case_t *it, long n, MPI_Comm comm)
{
    for (long rounds = 1;; rounds *= 4) {
        MPI_Barrier(comm);
        double began = now();
        it->run(n, rounds);
        double took = now() - began;
        MPI_Bcast(&took, 1, MPI_DOUBLE, 0, comm);
        if (rounds > 1 && took > SAMPLE_MICROSECONDS / 4)
            return (it->kind == CROWD ? 8 : 1) + (long)(rounds * SAMPLE_MICROSECONDS / took);
    }
}

static void sample(const char *word, const case_t *it)
{
    const bool is_pair = it->kind == PAIR || it->kind == THREADED_PAIR;
    const long n = strchr(word, ':') ? atol(strchr(word, ':') + 1) : 0;
    if (is_pair && rank > 1) return;
    const long rounds = it->kind == ONCE ? 1 : count_rounds(it, n, is_pair ? pair : WORLD);
    for (int taken = 0; taken < (it->kind == ONCE ? 1 : SAMPLES); taken++) {
        const double before = is_pair ? distance() : (MPI_Barrier(WORLD), 0);
        double value = it->run(n, rounds);
        const double after = is_pair ? distance() : 0;
        if (it->kind == CROWD) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, WORLD);
        const bool has_moved = before > 1.5 * after || after > 1.5 * before;
        if (rank == 0 && !has_moved) printf("%s %.5g %s %.0f\n", word, value, it->unit, (before + after) / 2);
    }
}

static const case_t *find(const char *word)
{
    const case_t *const tables[] = {transfers, bare, bare_tcp, overlap, crowding, waiting, collectives, windows};
    const size_t len = strcspn(word, ":");
    for (size_t table = 0; table < sizeof tables / sizeof *tables; table++)
        for (const case_t *it = tables[table]; it->name; it++)
            if (strlen(it->name) == len && strncmp(it->name, word, len) == 0) return it;
    fprintf(stderr, "there is no case %s\n", word);
    exit(2);
}

/* The other ranks keep off the CPUs, whatever their stack does while it waits. */
static void rest(void)
{
    MPI_Request barrier;
    MPI_Ibarrier(WORLD, &barrier);
    for (int done = 0; rank > 1 && !done; usleep(500000)) MPI_Test(&barrier, &done, MPI_STATUS_IGNORE);
    MPI_Wait(&barrier, MPI_STATUS_IGNORE);
}

static double memory(void)
{
    char line[128];
    long total = 0, part;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, "Pss_Anon: %ld", &part) == 1 || sscanf(line, "Pss_Shmem: %ld", &part) == 1) total += part;
    if (file) fclose(file);
    return total / 1024.0;
}

int main(int argc, char **argv)
{
    int wanted = MPI_THREAD_SINGLE, provided;
    for (int arg = 1; arg < argc; arg++)
        if (find(argv[arg])->kind == THREADED_PAIR) wanted = MPI_THREAD_MULTIPLE;
    const double began = now(), before = memory();
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    init_time = (now() - began) / 1e3, init_memory = memory() - before;
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    require(provided >= wanted && size > 1, "it needs two ranks, and some cases need threads");
    MPI_Comm_split(WORLD, rank < 2, rank, &pair);
    for (int arg = 1; arg < argc; arg++) {
        sample(argv[arg], find(argv[arg]));
        if (find(argv[arg])->kind == PAIR) rest();
    }
    return MPI_Finalize();
}
