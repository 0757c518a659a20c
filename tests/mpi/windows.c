/* One-sided calls. Most cases run on each flavor of window in turn. */
#include <pthread.h>
#include <sys/resource.h>
#include <time.h>

#include "check.h"

#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)
enum { CELLS = 1 << 17, CREATED = 0, ALLOCATED, DYNAMIC, FLAVORS };

static MPI_Win win;
static long *cells;
/* Where each rank's cells start, in bytes. */
static MPI_Aint starts[64];

static MPI_Aint cell(int of, long index)
{
    return starts[of] + index * (MPI_Aint)sizeof(long);
}

static void on_each_flavor(void (*body)(void))
{
    const MPI_Aint len = CELLS * sizeof(long);
    for (int flavor = 0; flavor < FLAVORS; flavor++) {
        long *own = cells = malloc(len);
        MPI_Aint start = 0;
        if (flavor == CREATED) MPI_Win_create(cells, len, 1, MPI_INFO_NULL, WORLD, &win);
        if (flavor == ALLOCATED) MPI_Win_allocate(len, 1, MPI_INFO_NULL, WORLD, &cells, &win);
        if (flavor == DYNAMIC) {
            MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
            MPI_Win_attach(win, cells, len);
            MPI_Get_address(cells, &start);
        }
        memset(cells, 0, len);
        MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, WORLD);
        body();
        MPI_Win_free(&win);
        free(own);
    }
}

static MPI_Datatype every(int step, int count)
{
    MPI_Datatype type;
    MPI_Type_vector(count, 1, step, MPI_LONG, &type);
    MPI_Type_commit(&type);
    return type;
}

enum { FENCE, GROUPS, LOCK, LOCK_ALL, EPOCHS };

/* Each rank accesses the next. */
static void begin(int epoch)
{
    MPI_Group all, one;
    MPI_Barrier(WORLD);
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (epoch == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, NEXT, 0, win);
    if (epoch == LOCK_ALL) MPI_Win_lock_all(0, win);
    if (epoch != GROUPS) return;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &(int){PREVIOUS}, &one), MPI_Win_post(one, 0, win), MPI_Group_free(&one);
    MPI_Group_incl(all, 1, &(int){NEXT}, &one), MPI_Win_start(one, 0, win), MPI_Group_free(&one);
    MPI_Group_free(&all);
}

static void end(int epoch)
{
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (epoch == GROUPS) MPI_Win_complete(win), MPI_Win_wait(win);
    if (epoch == LOCK) MPI_Win_unlock(NEXT, win);
    if (epoch == LOCK_ALL) MPI_Win_unlock_all(win);
    if (epoch >= LOCK) MPI_Barrier(WORLD);
}

static void transfer(int epoch, int count, int origin_step, int target_step)
{
    static long out[CELLS], in[CELLS];
    MPI_Datatype origin = every(origin_step, count), target = every(target_step, count);
    memset(cells, 0, CELLS * sizeof(long));
    for (int at = 0; at < count; at++) out[at * origin_step] = 1000L * at + rank;
    begin(epoch), MPI_Put(out, 1, origin, NEXT, cell(NEXT, 1), 1, target, win), end(epoch);
    for (int at = 0; at < count * target_step; at++)
        CHECK(cells[1 + at] == (at % target_step ? 0 : 1000L * (at / target_step) + PREVIOUS));
    /* The second sees the first. */
    begin(epoch);
    MPI_Accumulate(out, 1, origin, NEXT, cell(NEXT, 1), 1, target, MPI_SUM, win);
    MPI_Get_accumulate(out, 1, origin, in, 1, origin, NEXT, cell(NEXT, 1), 1, target, MPI_SUM, win);
    end(epoch);
    for (int at = 0; at < count; at++) CHECK(in[at * origin_step] == 2 * out[at * origin_step]);
    begin(epoch), MPI_Get(in, 1, origin, NEXT, cell(NEXT, 1), 1, target, win), MPI_Type_free(&origin), end(epoch);
    for (int at = 0; at < count; at++) CHECK(in[at * origin_step] == 3 * out[at * origin_step]);
    MPI_Type_free(&target);
}

static void transfer_all(void)
{
    static const int counts[] = {1, 200, 3000, 40000};
    for (int round = 0; round < 4 * EPOCHS; round++)
        transfer(round % EPOCHS, counts[round / EPOCHS], 1 + (round + round / 4) % 2,
                 1 + (round / 2 + round / 8) % 2 * 2);
}

/* Operations that only the host has loops for, and the request forms. */
static void host_operations(void)
{
    typedef struct {
        double value;
        int rank;
    } pair_t;
    pair_t pairs[3] = {{rank + 1, rank}, {size - rank, rank}, {1, rank}}, seen[3];
    long double one = 1, sum;
    MPI_Request requests[2];
    MPI_Win_lock_all(0, win);
    MPI_Raccumulate(pairs, 3, MPI_DOUBLE_INT, 0, cell(0, 0), 3, MPI_DOUBLE_INT, MPI_MAXLOC, win, requests);
    MPI_Raccumulate(&one, 1, MPI_LONG_DOUBLE, 0, cell(0, 8), 1, MPI_LONG_DOUBLE, MPI_SUM, win, requests + 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Win_flush_all(win), MPI_Barrier(WORLD);
    MPI_Rget(seen, 3, MPI_DOUBLE_INT, 0, cell(0, 0), 3, MPI_DOUBLE_INT, win, requests);
    MPI_Rget_accumulate(NULL, 0, MPI_LONG_DOUBLE, &sum, 1, MPI_LONG_DOUBLE, 0, cell(0, 8), 1, MPI_LONG_DOUBLE,
                        MPI_NO_OP, win, requests + 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(seen[0].value == size && seen[0].rank == size - 1 && seen[1].rank == 0 && seen[2].rank == 0 && sum == size);
    MPI_Win_unlock_all(win);
}

enum { INCREMENTS = 100 };

/* One count is kept by fetch-and-add, and one by compare-and-swap. */
static void *increment(void *unused)
{
    for (long done = 0, last = -1, seen, guess = 0; done < INCREMENTS; done++, last = seen) {
        MPI_Fetch_and_op(&(long){1}, &seen, MPI_LONG, 0, cell(0, 0), MPI_SUM, win);
        MPI_Win_flush(0, win);
        CHECK(seen > last);
        for (long expected = -1; expected != guess; MPI_Win_flush_local(0, win)) {
            static __thread long desired;
            expected = guess, desired = guess + 1;
            MPI_Compare_and_swap(&desired, &expected, &guess, MPI_LONG, 0, cell(0, 1), win);
        }
    }
    return unused;
}

static void count_together(void)
{
    pthread_t other;
    int level;
    MPI_Query_thread(&level);
    const bool has_threads = level == MPI_THREAD_MULTIPLE;
    MPI_Win_lock_all(0, win);
    if (has_threads) pthread_create(&other, NULL, increment, NULL);
    increment(NULL);
    if (has_threads) pthread_join(other, NULL);
    MPI_Win_unlock_all(win), MPI_Barrier(WORLD);
    /* A third by reading and writing under the lock. */
    for (long done = 0, count; done < INCREMENTS; done++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&count, 1, MPI_LONG, 0, cell(0, 2), 1, MPI_LONG, win), MPI_Win_flush(0, win);
        count++;
        MPI_Put(&count, 1, MPI_LONG, 0, cell(0, 2), 1, MPI_LONG, win), MPI_Win_unlock(0, win);
    }
    MPI_Barrier(WORLD);
    CHECK(rank > 0 ||
          (cells[0] == size * INCREMENTS << has_threads && cells[1] == cells[0] && cells[2] == size * INCREMENTS));
}

static void everything(void)
{
    on_each_flavor(transfer_all), on_each_flavor(host_operations), on_each_flavor(count_together);
}

/* Rank 0 makes no MPI call until all others have locked its window, read it and added to it. */
static void serve_while_computing(void)
{
    long seen;
    while (rank == 0 && __atomic_load_n(cells, __ATOMIC_RELAXED) < size - 1) usleep(1000);
    if (rank == 0) return;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Get(cells, CELLS, MPI_LONG, 0, cell(0, 0), CELLS, MPI_LONG, win), MPI_Win_flush(0, win);
    MPI_Fetch_and_op(&(long){1}, &seen, MPI_LONG, 0, cell(0, 0), MPI_SUM, win), MPI_Win_unlock(0, win);
    CHECK(seen == cells[0]);
}

/* Rank 0 only tests for messages, which the others send when their locked updates are done. */
static void serve_while_testing(void)
{
    for (int other = 1; rank == 0 && other < size; other++) {
        MPI_Request request;
        MPI_Irecv(NULL, 0, MPI_BYTE, other, 0, WORLD, &request);
        for (int done = false; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    for (int round = 0; rank > 0 && round < 20; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Accumulate(&(long){1}, 1, MPI_LONG, 0, cell(0, 0), 1, MPI_LONG, MPI_SUM, win), MPI_Win_unlock(0, win);
    }
    if (rank > 0) MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
    else CHECK(cells[0] == 20 * (size - 1));
}

/* Rank 0 holds its lock for a while. The others sleep, and get it in the order in which they have asked. */
static void wait_in_turn(void)
{
    long turn;
    if (rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Barrier(WORLD);
    const clock_t before = clock();
    usleep(150000 * (rank ? rank : size + 1));
    if (rank > 0) MPI_Win_lock(rank % 2 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, win);
    MPI_Fetch_and_op(&(long){1}, &turn, MPI_LONG, 0, cell(0, 0), MPI_SUM, win), MPI_Win_unlock(0, win);
    MPI_Barrier(WORLD);
    CHECK(turn == rank && clock() - before < CLOCKS_PER_SEC / 8);
}

static void passive(void)
{
    on_each_flavor(serve_while_computing), on_each_flavor(serve_while_testing), on_each_flavor(wait_in_turn);
}

static void accumulate_often(void)
{
    enum { OFTEN = 1000000 };
    static const long one = 1;
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    begin(FENCE);
    for (int at = 0; rank == 1 && at < OFTEN; at++)
        MPI_Accumulate(&one, 1, MPI_LONG, 0, cell(0, 0), 1, MPI_LONG, MPI_SUM, win);
    end(FENCE);
    getrusage(RUSAGE_SELF, &after);
    CHECK((rank > 0 || cells[0] == OFTEN) && after.ru_maxrss - before.ru_maxrss < 48 << 10);
}

static void flood(void)
{
    on_each_flavor(accumulate_often);
}

static void make_mistakes(void)
{
    long value = 5;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    CHECK(MPI_Put(&value, 1, MPI_LONG, NEXT, cell(NEXT, 0), 1, MPI_LONG, win) == MPI_ERR_RMA_SYNC);
    CHECK(MPI_Win_unlock(NEXT, win) == MPI_ERR_RMA_SYNC && MPI_Win_flush(NEXT, win) == MPI_ERR_RMA_SYNC);
    CHECK(MPI_Win_complete(win) == MPI_ERR_RMA_SYNC && MPI_Win_wait(win) == MPI_ERR_RMA_SYNC);
    MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, win);
    CHECK(MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, win) == MPI_ERR_RMA_SYNC && MPI_Win_fence(0, win) == MPI_ERR_RMA_SYNC);
    /* Only the target knows what is attached to a dynamic window, so the flush may be the one to fail. */
    for (int count = 1; count < CELLS; count *= 100) {
        const MPI_Aint past = cell(NEXT, CELLS - count) + 1;
        int error = MPI_Put(cells + 1, count, MPI_LONG, NEXT, past, count, MPI_LONG, win);
        CHECK((error ? error : MPI_Win_flush(NEXT, win)) == MPI_ERR_RMA_RANGE);
        error = MPI_Get(cells + 1, count, MPI_LONG, NEXT, past, count, MPI_LONG, win);
        CHECK((error ? error : MPI_Win_flush(NEXT, win)) == MPI_ERR_RMA_RANGE);
    }
    CHECK(MPI_Put(&value, 1, MPI_LONG, NEXT, cell(NEXT, 0), 1, MPI_LONG, win) == MPI_SUCCESS);
    CHECK(MPI_Win_unlock(NEXT, win) == MPI_SUCCESS);
    MPI_Barrier(WORLD);
    CHECK(cells[0] == 5 && cells[CELLS - 1] == 0);
}

static void mistakes(void)
{
    on_each_flavor(make_mistakes);
}

/* Rank 2 dies with the lock of rank 0, and rank 1 asks for that lock. */
static void die_with_lock(void)
{
    static int flavor;
    char text[MPI_MAX_ERROR_STRING];
    if (flavor++ != atoi(getenv("TEST_FLAVOR"))) return;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    if (rank == 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Barrier(WORLD);
    if (rank == 2) usleep(100000), _exit(77);
    if (rank == 0) CHECK(MPI_Win_fence(0, win) != MPI_SUCCESS), pause();
    MPI_Error_string(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win), text, &(int){0});
    printf("%s\n", text);
    MPI_Error_string(MPI_Win_fence(0, win), text, &(int){0});
    printf("%s\n", text);
    fflush(stdout);
    MPI_Abort(WORLD, 42);
}

static void death(void)
{
    on_each_flavor(die_with_lock);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(everything), CASE(passive), CASE(flood), CASE(mistakes), CASE(death)};
    return run_case(argc, argv, cases, COUNT(cases));
}
