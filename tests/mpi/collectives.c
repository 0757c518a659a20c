/* Collectives against what each rank can work out by itself, and their failures. TEST_SEED and TEST_ROUNDS vary a run.
 */
#include <dirent.h>
#include <pthread.h>
#include <stdint.h>
#include <time.h>

#include "check.h"

#define UNTOUCHED (-7)

static unsigned from_environment(const char *name, unsigned otherwise)
{
    return getenv(name) ? (unsigned)atoi(getenv(name)) : otherwise;
}

static unsigned hash(unsigned a, unsigned b, unsigned c, unsigned d)
{
    uint64_t bits = (((uint64_t)a * 1000003 + b) * 998244353 + c) * 2654435761u + d;
    bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15u;
    return (unsigned)(bits >> 40);
}

/* One collective on one rank. All ranks have the same `seed`, `count` and `root`. */
typedef struct {
    MPI_Comm comm;
    int rank, size, count, root;
    unsigned seed;
    bool is_in_place;
} round_t;

/* An array of ints, of which every `step`-th counts. */
typedef struct {
    int *ints, step;
    size_t len;
    MPI_Datatype type;
} array_t;

static MPI_Datatype spaced;

static array_t new_array(size_t len, bool has_gaps)
{
    array_t array = {malloc((2 * len + 1) * sizeof(int)), 1 + has_gaps, len, has_gaps ? spaced : MPI_INT};
    for (size_t at = 0; at < len * array.step; at++) array.ints[at] = UNTOUCHED;
    return array;
}

static void free_array(array_t array)
{
    for (size_t at = 0; array.step == 2 && at < array.len; at++) CHECK(array.ints[2 * at + 1] == UNTOUCHED);
    free(array.ints);
}

static void fill(array_t array, size_t start, int count, const round_t *it, int from, int to)
{
    for (int at = 0; at < count; at++) array.ints[(start + at) * array.step] = (int)hash(it->seed, from, to, at);
}

static void expect(array_t array, size_t start, int count, const round_t *it, int from, int to)
{
    for (int at = 0; at < count; at++)
        CHECK(array.ints[(start + at) * array.step] == (int)hash(it->seed, from, to, at));
}

/* Ranks differ in their types. */
static array_t any_array(const round_t *it, size_t len, int which)
{
    return new_array(len, hash(it->seed, it->rank, which, 1) % 3 == 0);
}

static void bcast(const round_t *it, bool is_other_form)
{
    array_t data = any_array(it, it->count, 0);
    MPI_Request request;
    if (it->rank == it->root) fill(data, 0, it->count, it, 0, 0);
    if (is_other_form)
        MPI_Ibcast(data.ints, it->count, data.type, it->root, it->comm, &request),
            MPI_Wait(&request, MPI_STATUS_IGNORE);
    else MPI_Bcast(data.ints, it->count, data.type, it->root, it->comm);
    expect(data, 0, it->count, it, 0, 0);
    free_array(data);
}

/* The blocks of a `v` form have any lengths, and lie in reverse order with a gap between them. */
static size_t lay_out(const round_t *it, bool is_v, int salt, int *counts, int *starts)
{
    size_t end = 0;
    for (int at = 0; at < it->size; at++) {
        const int other = is_v ? it->size - 1 - at : at;
        counts[other] = is_v ? it->count * (int)(hash(it->seed, other + salt, other * salt, 2) % 3) / 2 : it->count;
        starts[other] = (int)end;
        end += counts[other] + is_v;
    }
    return end;
}

static void gather(const round_t *it, bool is_v, bool to_all)
{
    int counts[it->size], starts[it->size];
    array_t all = any_array(it, lay_out(it, is_v, 0, counts, starts), 0), own = any_array(it, counts[it->rank], 1);
    const bool receives = to_all || it->rank == it->root;
    const void *input = it->is_in_place && receives ? MPI_IN_PLACE : own.ints;
    const int count = counts[it->rank];
    fill(input == MPI_IN_PLACE ? all : own, input == MPI_IN_PLACE ? starts[it->rank] : 0, count, it, it->rank, 0);
    const MPI_Datatype type = receives ? all.type : MPI_DATATYPE_NULL;
    if (is_v && to_all) MPI_Allgatherv(input, count, own.type, all.ints, counts, starts, type, it->comm);
    else if (is_v)
        MPI_Gatherv(input, count, own.type, all.ints, receives ? counts : NULL, starts, type, it->root, it->comm);
    else if (to_all) MPI_Allgather(input, count, own.type, all.ints, count, type, it->comm);
    else MPI_Gather(input, count, own.type, all.ints, count, type, it->root, it->comm);
    for (int from = 0; receives && from < it->size; from++) expect(all, starts[from], counts[from], it, from, 0);
    free_array(all), free_array(own);
}

static void scatter(const round_t *it, bool is_v)
{
    int counts[it->size], starts[it->size];
    array_t all = any_array(it, lay_out(it, is_v, 0, counts, starts), 0), own = any_array(it, counts[it->rank], 1);
    const bool is_root = it->rank == it->root;
    void *output = it->is_in_place && is_root ? MPI_IN_PLACE : own.ints;
    const int count = counts[it->rank];
    for (int to = 0; is_root && to < it->size; to++) fill(all, starts[to], counts[to], it, 0, to);
    const MPI_Datatype type = is_root ? all.type : MPI_DATATYPE_NULL;
    if (is_v)
        MPI_Scatterv(all.ints, is_root ? counts : NULL, starts, type, output, count, own.type, it->root, it->comm);
    else MPI_Scatter(all.ints, count, type, output, count, own.type, it->root, it->comm);
    if (output != MPI_IN_PLACE) expect(own, 0, count, it, 0, it->rank);
    free_array(all), free_array(own);
}

static void alltoall(const round_t *it, bool is_v)
{
    int counts[it->size], starts[it->size];
    /* Two ranks send each other the same count. */
    const size_t len = lay_out(it, is_v, it->rank, counts, starts);
    array_t into = any_array(it, len, 0), from = any_array(it, len, 1);
    for (int to = 0; to < it->size; to++) fill(it->is_in_place ? into : from, starts[to], counts[to], it, it->rank, to);
    const void *input = it->is_in_place ? MPI_IN_PLACE : from.ints;
    if (is_v) MPI_Alltoallv(input, counts, starts, from.type, into.ints, counts, starts, into.type, it->comm);
    else MPI_Alltoall(input, it->count, from.type, into.ints, it->count, into.type, it->comm);
    for (int other = 0; other < it->size; other++) expect(into, starts[other], counts[other], it, other, it->rank);
    free_array(into), free_array(from);
}

/* An int's halves are those of x -> a x + b, and two are composed. That is not commutative. */
static int compose(int left, int right)
{
    const unsigned a = (unsigned)left >> 16, b = left & 0xffff, c = (unsigned)right >> 16, d = right & 0xffff;
    return (int)(a * c << 16 | ((a * d + b) & 0xffff));
}

static void compose_all(void *left, void *right, int *count, MPI_Datatype *type)
{
    const int step = *type == MPI_INT ? 1 : 2;
    for (int at = 0; at < *count * step; at += step)
        ((int *)right)[at] = compose(((int *)left)[at], ((int *)right)[at]);
}

static MPI_Op composition;

static void reduce(const round_t *it, int form)
{
    const int which = hash(it->seed, 0, 0, 3) % 4, blocks = form == 3 ? it->size : 1, count = it->count;
    const MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_LXOR, composition}[which];
    const bool has_gaps = op == composition && it->seed % 2, receives = form != 0 || it->rank == it->root;
    array_t from = new_array((size_t)blocks * count, has_gaps), into = new_array((size_t)blocks * count, has_gaps);
    const void *input = it->is_in_place && receives ? MPI_IN_PLACE : from.ints;
    for (int to = 0; to < blocks; to++)
        fill(input == MPI_IN_PLACE ? into : from, (size_t)to * count, count, it, it->rank, to);
    MPI_Request request = MPI_REQUEST_NULL;
    if (form == 0) MPI_Reduce(input, receives ? into.ints : NULL, count, from.type, op, it->root, it->comm);
    if (form == 1) MPI_Allreduce(input, into.ints, count, from.type, op, it->comm);
    if (form == 2) MPI_Iallreduce(input, into.ints, count, from.type, op, it->comm, &request);
    if (form == 3) MPI_Reduce_scatter_block(input, into.ints, count, from.type, op, it->comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int at = 0, to = form == 3 ? it->rank : 0; receives && at < count; at++) {
        int all = (int)hash(it->seed, 0, to, at);
        for (int other = 1; other < it->size; other++) {
            const int next = (int)hash(it->seed, other, to, at);
            all = which == 0   ? all + next
                  : which == 1 ? (all > next ? all : next)
                  : which == 2 ? !all != !next
                               : compose(all, next);
        }
        CHECK(into.ints[at * into.step] == all);
    }
    free_array(from), free_array(into);
}

static void run_rounds(MPI_Comm comm, unsigned seed, unsigned rounds)
{
    static const int counts[] = {0, 1, 2, 29, 300, 2100, 9000, 70001};
    round_t it = {.comm = comm};
    MPI_Comm_rank(comm, &it.rank), MPI_Comm_size(comm, &it.size);
    for (unsigned round = 0; round < rounds; round++) {
        it.seed = hash(seed, round, 0, 0);
        it.count = counts[hash(it.seed, 0, 0, 4) % COUNT(counts)];
        if (it.count * it.size > 300000) it.count = 300000 / it.size;
        it.root = hash(it.seed, 0, 0, 5) % it.size;
        it.is_in_place = hash(it.seed, 0, 0, 6) % 3 == 0;
        const int which = (round + seed) % 15;
        if (which < 2) bcast(&it, which);
        else if (which < 6) gather(&it, which % 2, which >= 4);
        else if (which < 8) scatter(&it, which % 2);
        else if (which < 10) alltoall(&it, which % 2);
        else if (which < 14) reduce(&it, which - 10);
        else MPI_Barrier(comm);
    }
}

static void prepare(void)
{
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    MPI_Op_create(compose_all, false, &composition);
}

/* On all ranks, and then on two parts of every size up to 17, whose ranks are in no order. */
static void random_calls(void)
{
    const unsigned seed = from_environment("TEST_SEED", 1), rounds = from_environment("TEST_ROUNDS", 60);
    prepare();
    run_rounds(WORLD, seed, rounds);
    for (int part = 1; size <= 17 && part <= size / 2; part++) {
        MPI_Comm comm;
        const int place = (rank + (int)(seed + 3 * part)) % size;
        MPI_Comm_split(WORLD, place < part, part % 2 ? rank : (int)hash(seed, rank, part, 0), &comm);
        run_rounds(comm, seed + part, rounds);
        MPI_Comm_free(&comm);
    }
}

static void *run_on_copy(void *comm)
{
    run_rounds(*(MPI_Comm *)comm, 7, 90);
    return NULL;
}

static void threads(void)
{
    pthread_t all[3];
    MPI_Comm copies[3];
    prepare();
    for (int at = 0; at < 3; at++) MPI_Comm_dup(WORLD, copies + at);
    for (int at = 0; at < 3; at++) pthread_create(all + at, NULL, run_on_copy, copies + at);
    for (int at = 0; at < 3; at++) pthread_join(all[at], NULL);
}

/* Rank 0 starts them all before any other rank starts one. */
static void start_many(bool frees_early)
{
    enum { MANY = 100 };
    struct {
        double value;
        int rank;
    } pairs[MANY][2];
    MPI_Request requests[2 * MANY];
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int at = 0; at < MANY; at++) {
        for (int half = 0; half < 2; half++)
            pairs[at][half].value = (rank + at + half) % size, pairs[at][half].rank = rank;
        MPI_Iallreduce(MPI_IN_PLACE, pairs[at], 2, MPI_DOUBLE_INT, MPI_MINLOC, copy, requests + at);
        MPI_Ibarrier(copy, requests + MANY + at);
    }
    if (frees_early) MPI_Comm_free(&copy);
    for (int to = 1; rank == 0 && to < size; to++) MPI_Ssend(NULL, 0, MPI_INT, to, 0, WORLD);
    MPI_Barrier(WORLD);
    MPI_Waitall(2 * MANY, requests, MPI_STATUSES_IGNORE);
    for (int at = 0; at < MANY; at++) CHECK(pairs[at][1].value == 0 && (pairs[at][1].rank + at + 1) % size == 0);
    if (!frees_early) MPI_Comm_free(&copy);
}

static void outstanding(void)
{
    start_many(true);
}

/* The host's own collectives hold no reference to their communicator, and crash on any PML if it is freed early. */
static void outstanding_on_host(void)
{
    start_many(false);
}

/* Prints a digest of sums whose bits depend on their order, while ranks come late by chance. */
static void sums(void)
{
    static double terms[50000], all[50000];
    unsigned digest = 0;
    srand((unsigned)getpid());
    for (int round = 0; round < 24; round++) {
        const int count = (int[]){1, 40, 3000, 50000}[round % 4];
        MPI_Request request = MPI_REQUEST_NULL;
        for (int at = 0; at < count; at++)
            terms[at] = 1.0 / (1 + hash(round, rank, at, 0)) * (1 << hash(round, rank, at, 1) % 30);
        usleep(rand() % 2 * (rand() % 2000));
        if (round % 3) MPI_Allreduce(terms, all, count, MPI_DOUBLE, MPI_SUM, WORLD);
        else MPI_Iallreduce(terms, all, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (size_t at = 0; at < count * sizeof *all; at++) digest = digest * 31 + ((unsigned char *)all)[at];
    }
    printf("%x\n", digest);
}

static int entries_of(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static long resident_kib(void)
{
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * (sysconf(_SC_PAGESIZE) >> 10);
}

static void use_copies(int count, int times)
{
    MPI_Comm copies[count];
    const int descriptors = entries_of("/proc/self/fd");
    for (int time = 0; time < times; time++) {
        for (int at = 0, sum = 1; at < count; at++, sum = 1) {
            MPI_Comm_dup(WORLD, copies + at);
            MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, copies[at]);
            CHECK(sum == size);
        }
        CHECK(entries_of("/proc/self/fd") < descriptors + 16);
        for (int at = 0; at < count; at++) MPI_Comm_free(copies + at);
    }
}

static void communicators(void)
{
    use_copies(1, 100);
    const long before = resident_kib();
    use_copies(1, 3000);
    CHECK(resident_kib() - before < 2 << 10);
    use_copies(1000, 2);
    CHECK(resident_kib() - before < 32 << 10);
}

/* A rank that waits in a collective answers a rendezvous, and takes hardly any CPU time. */
static void waiting(void)
{
    char *bytes = filled(rank, LONGEST);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Barrier(WORLD);
    const clock_t before = clock();
    if (rank == 0) usleep(600000), MPI_Ssend(bytes, LONGEST, MPI_BYTE, 1, 0, WORLD);
    if (rank == 1) MPI_Irecv(bytes, LONGEST, MPI_BYTE, 0, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(clock() - before < CLOCKS_PER_SEC / 5 && (rank > 1 || holds(bytes, 0, LONGEST)));
}

static void print_error(int error)
{
    char text[MPI_MAX_ERROR_STRING];
    CHECK(error != MPI_SUCCESS);
    MPI_Error_string(error, text, &(int){0});
    printf("%s\n", text);
    fflush(stdout);
}

static void other_collective(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    print_error(rank == 1 ? MPI_Allreduce(MPI_IN_PLACE, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD) : MPI_Barrier(WORLD));
}

static void other_root(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    print_error(MPI_Bcast(&(int){0}, 1, MPI_INT, (rank + 1) % size, WORLD));
}

/* The last rank leaves with a status that a shell hides from the launcher. */
static void death(void)
{
    MPI_Comm survivors;
    MPI_Request request;
    MPI_Comm_split(WORLD, rank == size - 1, 0, &survivors);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (rank == size - 1) usleep(100000), _exit(77);
    print_error(MPI_Allreduce(MPI_IN_PLACE, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD));
    MPI_Ibarrier(WORLD, &request);
    print_error(MPI_Wait(&request, MPI_STATUS_IGNORE));
    MPI_Barrier(survivors);
    if (rank == 0) usleep(200000), MPI_Abort(WORLD, 42);
    pause();
}

int main(int argc, char **argv)
{
    const case_t cases[] = {
        CASE(random_calls), CASE(threads),          CASE(outstanding), CASE(sums),  CASE(communicators),
        CASE(waiting),      CASE(other_collective), CASE(other_root),  CASE(death), CASE(outstanding_on_host)};
    return run_case(argc, argv, cases, COUNT(cases));
}
